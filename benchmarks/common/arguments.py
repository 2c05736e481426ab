"""Command-line arguments that several benchmarks accept."""

from argparse import ArgumentParser
from pathlib import Path

from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES


def add_data_argument(parser: ArgumentParser) -> None:
    """Add the positional argument `data_directory`."""
    parser.add_argument("data_directory", type=Path, metavar="DATA", help="the directory of benchmark data sets")


def add_bundle_argument(parser: ArgumentParser) -> None:
    """Add the option `bundle`."""
    parser.add_argument("--bundle", default="default", help="bundle name or path (default: %(default)s)")


def add_bundles_argument(parser: ArgumentParser) -> None:
    """Add the option `bundles`."""
    parser.add_argument(
        "--bundles", nargs="+", default=SHIPPED_BUNDLE_NAMES, help="bundle names or paths (default: the shipped ones)"
    )


def add_lfw_argument(parser: ArgumentParser) -> None:
    """Add `--no-lfw`, which sets `include_lfw` to False."""
    parser.add_argument(
        "--no-lfw", dest="include_lfw", action="store_false", help="skip the test set LFW; pass it while tuning"
    )


def add_count_argument(parser: ArgumentParser, option: str, default: int, description: str) -> None:
    """Add the integer `option`, with `description` and `default` as its help."""
    parser.add_argument(option, type=int, default=default, metavar="N", help=f"{description} (default: {default})")

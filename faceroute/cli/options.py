"""Options that several commands share, and the functions that resolve their values."""

from collections.abc import Iterable
from contextlib import closing, nullcontext
from pathlib import Path
from pkgutil import resolve_name

import click

from faceroute import parts
from faceroute.bundle.files import read_bundle
from faceroute.bundle.model import Bundle
from faceroute.errors import InvalidConfig, InvalidDataset
from faceroute.gallery.bundles import read_active_bundle
from faceroute.quality.liveness import Liveness, load_liveness_check
from faceroute.storage.database import Database
from faceroute.verifier import select_shipped_bundle

PATH = click.Path(path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)


def _connect_cluster(context: click.Context, parameter: click.Parameter, address: str | None) -> None:
    if address is not None:
        from faceroute.cluster import connect

        context.with_resource(connect(address))


bundle = click.option(
    "--bundle",
    "bundle_name",
    metavar="NAME",
    help="The bundle to use: `default`, `offline` or a directory. Write `./default` for a directory of that name. "
    "Without this option, it is the gallery's bundle. If there is no gallery it is `default`, or `offline` when the "
    "models of `default` are unavailable.",
)
fmr = click.option(
    "--fmr",
    type=float,
    metavar="RATE",
    help="The target false-match rate, as a fraction.  [default: the bundle's or the config's, 0.001 as shipped]",
)
search_rate = click.option(
    "--rate",
    "search_rate",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="RATE",
    help="The target probability that a search names anyone for a person who is not enrolled.  "
    "[default: the server's false-match rate]",
)
route = click.option("--route", metavar="NAME", help="Let this route decide alone, at the same false-match rate.")
liveness = click.option(
    "--liveness",
    "liveness_name",
    metavar="NAME",
    help="Check that the photo shows a live face, with `passive`, an installed plugin, or `MODULE:FUNCTION`.  "
    "[default: no check]",
)
scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    expose_value=False,
    callback=_connect_cluster,
    help="Process the photos on this Dask cluster, such as `tcp://HOST:8786`.  [default: on this machine]",
)
enrolled_count = click.option(
    "--enrol",
    "enrolled_count",
    type=click.IntRange(1),
    metavar="N",
    help="The number of photos to enrol per subject. The others are probes.  [default: half, and at most 5]",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def validate_output_path(output_path: Path, input_paths: Iterable[Path | None]) -> None:
    """Raise `InvalidDataset` if writing `output_path` would overwrite one of `input_paths`."""
    if output_path.resolve() in {path.resolve() for path in input_paths if path}:
        raise InvalidDataset(f"{output_path} is an input file; choose another output path")


def resolve_bundle(name: str | None, database: Database | None = None) -> Bundle:
    """Return the bundle `name`, or else the gallery's, or else the best available shipped one.

    The gallery is in `database`, or by default in the configured database. No master key is needed.
    """
    if name:
        return read_bundle(name)
    with nullcontext(database) if database else closing(Database()) as open_database:
        return read_active_bundle(open_database) or read_bundle(select_shipped_bundle())


def resolve_liveness_check(name: str | None) -> Liveness | None:
    """Return the liveness check `name`, which is an installed plugin or MODULE:FUNCTION, or None if it is empty.

    Raises `InvalidConfig` if the check cannot be imported or is not callable.
    """
    if not name:
        return None
    is_import_path = ":" in name or "." in name
    if name in parts.list_names("liveness") or not is_import_path:
        return load_liveness_check(name)
    try:
        function = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InvalidConfig(f"--liveness {name} cannot be imported: {error}") from error
    if not callable(function):
        raise InvalidConfig(f"--liveness {name} is not a function")
    return function

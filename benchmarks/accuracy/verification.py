"""Error rates of the shipped bundles, of each route and of the baselines, on LFW and on held-out subjects."""

from argparse import ArgumentParser, Namespace

from benchmarks.common.arguments import add_bundles_argument, add_data_argument, add_lfw_argument
from benchmarks.common.datasets import read_cfp_pairs, read_held_out_half, read_lfw_pairs
from benchmarks.common.tables import print_table
from faceroute.bundle.files import read_bundle
from faceroute.datasets.pairs import ListedPair
from faceroute.datasets.photos import Sample, read_dataset
from faceroute.evaluation.evaluate import evaluate_bundle
from faceroute.evaluation.tables import build_routes_table, build_summary_table, build_systems_table


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)
    add_lfw_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    data_directory = arguments.data_directory
    protocols: dict[str, tuple[list[Sample], list[ListedPair] | None]] = {
        "MUCT": (read_held_out_half(data_directory, "muct"), None),
        "faces96": (read_held_out_half(data_directory, "faces96"), None),
        "MFR2": (read_dataset(data_directory / "mfr2"), None),
        "CFP frontal-frontal": read_cfp_pairs(data_directory, "FF"),
        "CFP frontal-profile": read_cfp_pairs(data_directory, "FP"),
    }
    if arguments.include_lfw:
        protocols["LFW"] = read_lfw_pairs(data_directory)
    for bundle_name in arguments.bundles:
        for protocol_name, (samples, pairs) in protocols.items():
            evaluation = evaluate_bundle(read_bundle(bundle_name), samples, pairs)
            for build_table in (build_summary_table, build_routes_table, build_systems_table):
                print_table(f"{bundle_name} on {protocol_name}", build_table(evaluation))

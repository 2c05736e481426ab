"""Train the `published` and `classic` route pools on 60 subjects of a data set, and test them on its held-out half."""

from argparse import ArgumentParser, Namespace

from benchmarks.common.arguments import add_data_argument
from benchmarks.common.datasets import read_calibration_half, read_held_out_half, select_subjects
from benchmarks.common.tables import print_table
from faceroute.evaluation.evaluate import evaluate_bundle
from faceroute.evaluation.tables import build_routes_table, build_systems_table
from faceroute.training.config import read_config
from faceroute.training.train import train_bundle

TRAINING_SUBJECT_COUNT = 60


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    for dataset_name in ("muct", "faces96"):
        calibration_half = read_calibration_half(arguments.data_directory, dataset_name)
        training_samples = select_subjects(calibration_half, slice(TRAINING_SUBJECT_COUNT))
        test_samples = read_held_out_half(arguments.data_directory, dataset_name)
        for config_name in ("published", "classic"):
            bundle = train_bundle(training_samples, read_config(config_name)).build_bundle()
            evaluation = evaluate_bundle(bundle, test_samples)
            for build_table in (build_routes_table, build_systems_table):
                print_table(f"{config_name} on {dataset_name}: {bundle.provenance}", build_table(evaluation))

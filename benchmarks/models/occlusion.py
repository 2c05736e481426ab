"""Fit the occlusion measure on FairFace `train`, overwrite its shipped weights, and run the `occlusion` benchmark."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from benchmarks.common.arguments import add_count_argument
from benchmarks.common.datasets import read_fairface
from benchmarks.common.tables import print_table
from benchmarks.quality import occlusion
from faceroute.arrays import Array
from faceroute.faces.face import REGIONS
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.quality.occlusion import WEIGHTS_PATH

TRAINING_OCCLUDERS = ("mask", "sunglasses", "patch")
# A region is labelled visible below the first occluded fraction, and occluded above the second. Others are skipped.
MAX_VISIBLE_FRACTION = 0.08
MIN_OCCLUDED_FRACTION = 0.35
HIDDEN_UNIT_COUNT = 32
EPOCH_COUNT = 25


def add_arguments(parser: ArgumentParser) -> None:
    occlusion.add_arguments(parser)
    add_count_argument(parser, "--training-faces", 2000, "training photos; the shipped weights use the default")


def run_benchmark(arguments: Namespace) -> None:
    test_sets = occlusion.build_test_sets(arguments.data_directory, arguments.faces)
    samples = read_fairface(arguments.data_directory, "train")[: arguments.training_faces]
    extractor = Extractor(ExtractorConfig("yunet"))
    examples = occlusion.build_examples(samples, extractor, TRAINING_OCCLUDERS, is_training=True)
    np.savez(WEIGHTS_PATH, allow_pickle=False, **fit_weights(examples, TRAINING_OCCLUDERS))
    print_table(
        "Fitted on patches only, so that all four occluders are unseen",
        occlusion.build_auc_table(test_sets, fit_weights(examples, ["patch"])),
    )
    occlusion.print_shipped_table(test_sets)


def fit_weights(example_set: occlusion.ExampleSet, occluder_names: Sequence[str]) -> dict[str, Array]:
    """Fit a classifier for each region on the unoccluded faces and on `occluder_names`, and stack their weights."""
    examples = [example for name in (occlusion.UNOCCLUDED, *occluder_names) for example in example_set[name]]
    appearances = np.array([example.appearance for example in examples])
    fractions = np.array([example.occluded_fractions for example in examples])
    classifiers = [fit_region_classifier(appearances[:, index], fractions[:, index]) for index in range(len(REGIONS))]
    return {
        "hidden": np.array([classifier.coefs_[0] for classifier in classifiers], np.float16),
        "hidden_bias": np.array([classifier.intercepts_[0] for classifier in classifiers], np.float16),
        "output": np.array([classifier.coefs_[1][:, 0] for classifier in classifiers], np.float16),
        "output_bias": np.array([classifier.intercepts_[1][0] for classifier in classifiers], np.float16),
    }


def fit_region_classifier(appearances: Array, occluded_fractions: Array) -> MLPClassifier:
    """Return a classifier whose positive class is a visible region."""
    is_visible = occluded_fractions < MAX_VISIBLE_FRACTION
    is_labelled = is_visible | (occluded_fractions > MIN_OCCLUDED_FRACTION)
    classifier = MLPClassifier(
        HIDDEN_UNIT_COUNT, alpha=0.03, learning_rate_init=0.003, max_iter=EPOCH_COUNT, random_state=0
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Early stopping is intended.
        return classifier.fit(appearances[is_labelled], is_visible[is_labelled])

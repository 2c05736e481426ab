"""Train the shipped bundles, and overwrite them in the package."""

from argparse import ArgumentParser, Namespace

import numpy as np

from benchmarks.common.arguments import add_data_argument
from benchmarks.common.datasets import read_shipped_training_set
from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES, SHIPPED_BUNDLES_DIRECTORY, write_bundle
from faceroute.calibration.minimum_offsets import MinimumOffsets, load_shipped_offsets
from faceroute.datasets.photos import Sample
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.recognizers.contracts import View, format_spec_key
from faceroute.training.config import read_config
from faceroute.training.features import extract_sample_features
from faceroute.training.progress import Progress
from faceroute.training.train import train_bundle

# The shipped bundles have no base bundle, and their training set is large enough for few augmented copies per photo.
CONFIG_OVERRIDES = {"base": None, "degraded_copies": 2, "varied_copies": 3}
# FairFace has no identity labels, and shows some subjects twice. Impostor pairs almost never reach this SFace cosine.
DUPLICATE_COSINE_THRESHOLD = 0.58


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument(
        "--bundles", nargs="+", choices=SHIPPED_BUNDLE_NAMES, default=SHIPPED_BUNDLE_NAMES, help="default: all"
    )


def run_benchmark(arguments: Namespace) -> None:
    # `offline` has only the small network, whose own fit leaves too little margin for greyscale faces in harsh light.
    # It therefore gets the minimum offsets that `faceroute train` applies.
    minimum_offsets = {"default": MinimumOffsets.create_zero(), "offline": load_shipped_offsets()}
    samples = remove_duplicate_subjects(read_shipped_training_set(arguments.data_directory))
    for name in arguments.bundles:
        config = read_config(name).model_copy(update=CONFIG_OVERRIDES)
        training = train_bundle(samples, config, progress=Progress(visible=True), minimum_offsets=minimum_offsets[name])
        write_bundle(training.build_bundle(), SHIPPED_BUNDLES_DIRECTORY / name, replace=True)
        print(
            f"{name}: the safety margin for an unseen data source is {training.safety_margin:.2f} standard deviations"
        )


def remove_duplicate_subjects(samples: list[Sample]) -> list[Sample]:
    """Drop the later photo of each model-labelled duplicate among FairFace's calibration samples.

    Such a pair would otherwise count as a false match.
    """
    view = View(format_spec_key({"part": "sface", "int8": True}))
    candidates = [sample for sample in samples if sample.source == "fairface" and sample.role == "calibration"]
    extractor = Extractor(ExtractorConfig("yunet", [view]))
    features = extract_sample_features(candidates, extractor, [view], progress=Progress(visible=True))
    cosines = features.descriptors[view] @ features.descriptors[view].T
    is_duplicate = np.triu(cosines > DUPLICATE_COSINE_THRESHOLD, 1).any(axis=0)
    duplicates = set(features.select_rows(np.flatnonzero(is_duplicate)).samples)
    return [sample for sample in samples if sample not in duplicates]

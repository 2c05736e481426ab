"""AUC of the occlusion measure for separating occluded from unoccluded faces.

The measure is fitted on FairFace `train` with masks, sunglasses and patches (see `fit-occlusion`). It is tested on
other subjects, and also with scarves and hands. Each occluder is drawn on the photo, and the face is detected again.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.common.arguments import add_count_argument, add_data_argument
from benchmarks.common.datasets import read_fairface, select_random_samples
from benchmarks.common.tables import Rows, print_table
from benchmarks.quality.occluders import occlude_face
from faceroute.arrays import Array
from faceroute.datasets.photos import SAMPLE_FACES, Sample, read_dataset
from faceroute.faces.face import CROP_SIZE, REGIONS, Face
from faceroute.faces.photo import Photo, compute_reduction
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.quality.occlusion import WEIGHTS_PATH, compute_faceness, extract_appearance
from faceroute.training.augmentation import jitter_face

UNOCCLUDED = "unoccluded"
TEST_OCCLUDERS = ("mask", "sunglasses", "scarf", "hand")
GREYSCALE_PROBABILITY = 0.3


class Example(NamedTuple):
    """One face. Both arrays have a row for each of `REGIONS`."""

    appearance: Array
    occluded_fractions: Array


#: By occluder name, or `UNOCCLUDED`.
ExampleSet = dict[str, list[Example]]


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_count_argument(parser, "--faces", 150, "test photos from each data set")


def run_benchmark(arguments: Namespace) -> None:
    print_shipped_table(build_test_sets(arguments.data_directory, arguments.faces))


def print_shipped_table(test_sets: dict[str, ExampleSet]) -> None:
    print_table("The shipped measure", build_auc_table(test_sets, dict(np.load(WEIGHTS_PATH))))


def build_test_sets(data_directory: Path, photo_count: int) -> dict[str, ExampleSet]:
    """Return examples from `photo_count` random photos of each data set, by data set and detector."""
    extractors = {name: Extractor(ExtractorConfig(name)) for name in ("yunet", "mtcnn")}
    orl = read_dataset(SAMPLE_FACES)
    cases = [
        ("ORL", "yunet", orl),
        ("ORL", "mtcnn", orl),
        ("MUCT", "yunet", read_dataset(data_directory / "muct")),
        ("FairFace val", "yunet", read_fairface(data_directory, "val")),
        ("Yale B", "yunet", read_dataset(data_directory / "yaleb")),
    ]
    return {
        f"{title}, {detector_name}": build_examples(
            select_random_samples(samples, photo_count), extractors[detector_name], TEST_OCCLUDERS
        )
        for title, detector_name, samples in cases
    }


def build_examples(
    samples: Sequence[Sample], extractor: Extractor, occluder_names: Sequence[str], is_training: bool = False
) -> ExampleSet:
    """Return an example of each face without an occluder, and with each occluder under which it is still detected.

    With `is_training`, another seed is used, and the photos are augmented.
    """
    rng = np.random.default_rng(1 if is_training else 0)
    examples: ExampleSet = {name: [] for name in (UNOCCLUDED, *occluder_names)}
    for sample in samples:
        photo = Photo(sample.path)
        if is_training and rng.random() < GREYSCALE_PROBABILITY:
            photo = Photo(cv2.cvtColor(photo.get_pixels(), cv2.COLOR_RGB2GRAY))
        face = detect_downscaled_face(photo, extractor)
        if face is None:
            continue
        unoccluded_faces = [face]
        if is_training:
            # Copies with altered lighting keep the classifier from labelling a shadow as an occluder.
            unoccluded_faces.append(jitter_face(face, rng))
        for unoccluded_face in unoccluded_faces:
            examples[UNOCCLUDED].append(Example(extract_appearance(unoccluded_face), np.zeros(len(REGIONS))))
        for name in occluder_names:
            pixels, coverage = occlude_face(face, name, rng)
            occluded_face = extractor.extract_probe(Photo(pixels)).face
            if occluded_face:
                fractions = compute_occluded_fractions(occluded_face, coverage)
                examples[name].append(Example(extract_appearance(occluded_face), fractions))
    return examples


def detect_downscaled_face(photo: Photo, extractor: Extractor) -> Face | None:
    """Detect the face in `photo`. A large face is detected again in a reduced copy, which is cheaper to draw on."""
    face = extractor.extract_probe(photo).face
    if face is None:
        return None
    reduction = compute_reduction(face.scale)
    if reduction > 1:
        return extractor.extract_probe(Photo(photo.get_pixels(reduction))).face
    return face


def compute_occluded_fractions(face: Face, coverage: Array) -> Array:
    """Return the mean of `coverage`, which is in photo coordinates, over each of `REGIONS`."""
    crop_coverage = cv2.warpAffine(coverage, face.to_photo, (CROP_SIZE, CROP_SIZE), flags=cv2.WARP_INVERSE_MAP)
    return np.array([crop_coverage[region].mean() for region in REGIONS.values()])


def compute_occlusion_scores(examples: list[Example], weights: dict[str, Array]) -> Array:
    appearances = np.array([example.appearance for example in examples])
    return 1 - compute_faceness(appearances, weights).mean(axis=1)


def build_auc_table(test_sets: dict[str, ExampleSet], weights: dict[str, Array]) -> Rows:
    """Tabulate the AUC and the detection rate for each occluder, for the measure with the given `weights`."""
    yield [
        "Faces",
        "Unoccluded faces; their median",
        *(f"{name.capitalize()}: AUC (detected)" for name in TEST_OCCLUDERS),
    ]
    for title, examples in test_sets.items():
        unoccluded_scores = compute_occlusion_scores(examples[UNOCCLUDED], weights)
        row = [title, f"{len(unoccluded_scores)}; {np.median(unoccluded_scores):.3f}"]
        for name in TEST_OCCLUDERS:
            occluded_scores = compute_occlusion_scores(examples[name], weights)
            scores = np.concatenate([unoccluded_scores, occluded_scores])
            is_occluded = np.arange(len(scores)) >= len(unoccluded_scores)
            detection_rate = len(occluded_scores) / len(unoccluded_scores)
            row.append(f"{roc_auc_score(is_occluded, scores):.3f} ({detection_rate:.0%})")
        yield row

"""faceroute's PCA and LDA against OpenCV's Eigenfaces and Fisherfaces, on ORL's pixels with equal component counts.

Photos 1 to 5 of each subject are enrolled. A prediction maps the pixels of one photo to a subject.
OpenCV's recognizers need a contrib wheel: run `make test-opencv`, then set PYTHONPATH=.peers/cv2-contrib-5.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from benchmarks.common.arguments import add_count_argument
from benchmarks.common.tables import Rows, print_table
from faceroute.arrays import Array
from faceroute.cluster import limit_to_one_thread
from faceroute.datasets.photos import SAMPLE_FACES, read_dataset
from faceroute.recognizers.reducers.linear import merge_linear_reducers
from faceroute.recognizers.scorer import Scorer
from faceroute.training.config import RouteConfig
from faceroute.training.train import fit_scorer

EIGENFACE_COUNT = 80
ENROLLED_PHOTO_COUNT = 5

ReducerSpec = dict[str, Any]
#: Maps a greyscale image to a subject label.
Predictor = Callable[[Array], int]


def add_arguments(parser: ArgumentParser) -> None:
    add_count_argument(parser, "--rounds", 9, "timing rounds, in which the two libraries alternate")


@limit_to_one_thread
def run_benchmark(arguments: Namespace) -> None:
    if not hasattr(cv2, "face"):
        raise SystemExit("cv2.face is unavailable: run `make test-opencv`, then set PYTHONPATH=.peers/cv2-contrib-5")
    print_table("One prediction among 40 subjects", build_comparison_table(cv2.face, arguments.rounds))


def flatten_images(images: Array) -> Array:
    return images.reshape(len(images), -1).astype(np.float32)


def fit_pixel_scorer(reducers: list[ReducerSpec], images: Array, labels: Array) -> Scorer:
    route = RouteConfig.model_validate({"descriptor": "grey", "reducers": reducers, "matcher": "nearest"})
    return fit_scorer("compared", route, flatten_images(images), labels, np.ones(len(labels), bool), seed=0)


def fit_distance_predictor(reducers: list[ReducerSpec], images: Array, labels: Array) -> Predictor:
    """Combine faceroute's projection with OpenCV's decision rule: the nearest photo by Euclidean distance."""
    (projection,) = merge_linear_reducers(fit_pixel_scorer(reducers, images, labels).reducers)
    references = projection.transform(flatten_images(images))

    def predict_label(image: Array) -> int:
        differences = references - projection.transform(flatten_images(image[None]))
        return labels[(differences**2).sum(axis=1).argmin()]

    return predict_label


def fit_route_predictor(reducers: list[ReducerSpec], images: Array, labels: Array) -> Predictor:
    """Predict as a route of a bundle does: the nearest photo by cosine, normalized against a cohort."""
    scorer = fit_pixel_scorer(reducers, images, labels)
    rows_by_label = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    templates = scorer.compute_embeddings(flatten_images(images), rows_by_label)

    def predict_label(image: Array) -> int:
        return int(scorer.compute_scores(scorer.compute_embeddings(flatten_images(image[None])), templates).argmax())

    return predict_label


def fit_opencv_predictor(recognizer: Any, images: Array, labels: Array) -> Predictor:
    """Train `recognizer`, which is a `cv2.face.FaceRecognizer`."""
    recognizer.train(list(images), labels)
    return lambda image: recognizer.predict(image)[0]


def fit_predictor_pairs(opencv_face: Any, images: Array, labels: Array) -> dict[str, tuple[Predictor, Predictor]]:
    """Return faceroute's and OpenCV's predictor for each method. `opencv_face` is the module `cv2.face`."""
    subject_count = len(np.unique(labels))
    eigenface_pca = {"part": "pca", "components": EIGENFACE_COUNT}
    # With N photos of C subjects, Fisherfaces keep N - C principal components, and then C - 1 discriminants.
    fisherface_pca = {"part": "pca", "components": len(images) - subject_count}
    default_lda = {"part": "lda", "components": subject_count - 1}
    published_lda = default_lda | {"shrinkage": 0, "whiten": False}
    eigenfaces = fit_opencv_predictor(opencv_face.EigenFaceRecognizer.create(EIGENFACE_COUNT), images, labels)
    fisherfaces = fit_opencv_predictor(opencv_face.FisherFaceRecognizer.create(), images, labels)
    return {
        "PCA by distance; Eigenfaces": (fit_distance_predictor([eigenface_pca], images, labels), eigenfaces),
        "PCA as a route; Eigenfaces": (fit_route_predictor([eigenface_pca], images, labels), eigenfaces),
        "LDA as published, by distance; Fisherfaces": (
            fit_distance_predictor([fisherface_pca, published_lda], images, labels),
            fisherfaces,
        ),
        "LDA with faceroute's defaults, as a route; Fisherfaces": (
            fit_route_predictor([fisherface_pca, default_lda], images, labels),
            fisherfaces,
        ),
    }


def measure_mean_milliseconds(predict_label: Predictor, probes: Array) -> float:
    start_time = time.perf_counter()
    for probe in probes:
        predict_label(probe)
    return 1000 * (time.perf_counter() - start_time) / len(probes)


def build_comparison_table(opencv_face: Any, round_count: int) -> Rows:
    samples = read_dataset(SAMPLE_FACES)
    images = np.array([cv2.imread(str(sample.path), cv2.IMREAD_GRAYSCALE) for sample in samples])
    _, labels = np.unique([sample.subject_id for sample in samples], return_inverse=True)
    is_enrolled = np.array([int(sample.path.stem) <= ENROLLED_PHOTO_COUNT for sample in samples])
    probes = images[~is_enrolled]
    predictor_pairs = fit_predictor_pairs(opencv_face, images[is_enrolled], labels[is_enrolled])
    yield ["Method", "faceroute's rank-1", "OpenCV's", "faceroute's ms", "OpenCV's", "Times faster"]
    for method, predictors in predictor_pairs.items():
        row = [method]
        for predict_label in predictors:
            predictions = np.array([predict_label(probe) for probe in probes])
            row.append(f"{np.mean(predictions == labels[~is_enrolled]):.1%}")
        timings = []
        for _ in range(round_count):
            timings.append([measure_mean_milliseconds(predictor, probes) for predictor in predictors])
        faceroute_ms, opencv_ms = np.median(timings, axis=0)
        yield [*row, f"{faceroute_ms:.3f}", f"{opencv_ms:.3f}", f"{opencv_ms / faceroute_ms:.1f}"]

"""Firefly thresholding against the exact Kapur optimum, and against the denoising filters of Lahiri and Roy."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from scipy.signal import wiener

from benchmarks.common.arguments import add_count_argument, add_data_argument
from benchmarks.common.datasets import select_random_samples
from benchmarks.common.tables import Rows, print_table
from faceroute.arrays import Array
from faceroute.datasets.photos import SAMPLE_FACES, read_dataset
from faceroute.recognizers.descriptors.firefly import Kapur

THRESHOLD_COUNTS = range(2, 6)
#: The standard deviation of the added Gaussian noise, in grey levels.
NOISE_DEVIATION = 20
OPTIMUM_TOLERANCE = 1e-12


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_count_argument(parser, "--photos", 200, "photos from each data set")


def run_benchmark(arguments: Namespace) -> None:
    directories = {
        "ORL": SAMPLE_FACES,
        "MUCT": arguments.data_directory / "muct",
        "Yale B": arguments.data_directory / "yaleb",
    }
    images = {title: read_random_images(directory, arguments.photos) for title, directory in directories.items()}
    print_table("Entropy relative to the exact optimum", build_entropy_table(images))
    print_table("Similarity to the original photo, on ORL", build_fidelity_table(images["ORL"]))


def read_random_images(directory: Path, count: int) -> list[Array]:
    samples = select_random_samples(read_dataset(directory), count)
    return [np.asarray(cv2.imread(str(sample.path), cv2.IMREAD_GRAYSCALE)) for sample in samples]


def compute_optimality_gap(image: Array, threshold_count: int) -> float:
    """Return the fraction of the optimal entropy that the firefly search misses."""
    kapur = Kapur(image)
    firefly_entropy = kapur.compute_entropy(kapur.search_with_firefly(threshold_count))
    optimal_entropy = kapur.compute_entropy(kapur.search_exactly(threshold_count))
    return float(1 - firefly_entropy / optimal_entropy)


def build_entropy_table(images_by_dataset: dict[str, list[Array]]) -> Rows:
    yield ["Photos", "Thresholds", "Mean gap", "Maximum gap", "Optimum found"]
    for title, images in images_by_dataset.items():
        for threshold_count in THRESHOLD_COUNTS:
            gaps = np.array([compute_optimality_gap(image, threshold_count) for image in images])
            yield [
                f"{title}, {len(images)}",
                str(threshold_count),
                f"{gaps.mean():.4%}",
                f"{gaps.max():.4%}",
                f"{(gaps < OPTIMUM_TOLERANCE).mean():.0%}",
            ]


def segment_image(image: Array, threshold_count: int) -> Array:
    kapur = Kapur(image)
    return kapur.segment_image(kapur.search_with_firefly(threshold_count))


def build_fidelity_table(images: list[Array]) -> Rows:
    """Compare each filter's output with the original image, for the original and for a noisy copy as its input."""
    filters: dict[str, Callable[[Array], Array]] = {
        "Gaussian, 5 x 5": lambda image: cv2.GaussianBlur(image, (5, 5), 0),
        "Bilateral, 5 wide": lambda image: cv2.bilateralFilter(image, 5, 50, 50),
        "Adaptive (Wiener), 5 x 5": lambda image: wiener(image.astype(float), 5),
    }
    for count in THRESHOLD_COUNTS:
        filters[f"Firefly, {count} thresholds"] = partial(segment_image, threshold_count=count)
    rng = np.random.default_rng(0)
    noisy_images = [rng.normal(image, NOISE_DEVIATION).round().clip(0, 255).astype(np.uint8) for image in images]
    yield ["Method", "MSE", "PSNR, dB", f"MSE from noise of {NOISE_DEVIATION} levels", "PSNR, dB"]
    for name, apply_filter in filters.items():
        row = [name]
        for inputs in (images, noisy_images):
            mse = np.zeros(len(images))
            for index, original in enumerate(images):
                mse[index] = ((apply_filter(inputs[index]) - original.astype(float)) ** 2).mean()
            psnr = 10 * np.log10(255**2 / mse)
            row += [f"{mse.mean():.0f}", f"{psnr.mean():.1f}"]
        yield row

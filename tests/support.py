"""Shared test helpers: the ORL faces, image degradations, and wrappers for the CLI and the audit trail."""

import io
import os
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from faceroute.bundle.files import write_bundle
from faceroute.cli import main
from faceroute.datasets.photos import SAMPLE_FACES as ORL
from faceroute.datasets.photos import read_dataset
from faceroute.faces.photo import Photo
from faceroute.selector.cascade import RATES, RouteThresholds

ROOT = Path(__file__).parents[1]
RELEASED_DIRECTORY = ROOT / "tests" / "released"
BLANK_IMAGE = np.full((120, 100), 128, np.uint8)
#: The thresholds of a route whose impostor z-scores have the standard normal distribution.
NORMAL_THRESHOLDS = RouteThresholds(np.interp(-np.log10(RATES), (2, 3, 4, 5), (2.33, 3.09, 3.72, 4.26)), -1, 0.1, 1000)


def get_photo_path(subject, number=1):
    return ORL / f"s{subject}" / f"{number}.png"


def load_pixels(subject, number=1):
    return np.array(Image.open(get_photo_path(subject, number)))


def list_samples(first, last):
    """Return the samples of the ORL subjects from `first` to `last`, inclusive."""
    return [sample for sample in read_dataset(ORL) if first <= int(sample.subject_id[1:]) <= last]


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def compose_scene(size, *placements):
    """Return a plain canvas of `size` with a face pasted for each (pixels, scale, left, top) in `placements`."""
    canvas = Image.new("L", size, 60)
    for face, scale, left, top in placements:
        canvas.paste(Image.fromarray(face).resize((round(92 * scale), round(112 * scale))), (left, top))
    return np.array(canvas)


def add_mask(face):
    """Cover the nose and mouth of an ORL `face`, whose nose is at about two thirds of its height."""
    return cv2.ellipse(face.copy(), (46, 92), (38, 28), 0, 0, 360, 190, -1)


def darken_face(face):
    """Return `face` below `Gate.clear_recognisability`, but still usable."""
    return face // 9


def compress_heavily(face, quality):
    return np.array(Image.open(io.BytesIO(encode_image(face, "JPEG", quality=quality))))


#: Degradations under which impostors match each other unless quality is taken into account.
DEGRADATIONS = {
    "sideways": lambda face: np.rot90(np.pad(face, 20, mode="edge")).copy(),
    "upside down": lambda face: np.rot90(np.pad(face, 20, mode="edge"), 2).copy(),
    "negative": lambda face: 255 - face,
    "overexposed and heavily compressed": lambda face: compress_heavily(face // 4 + 150, 8),
    "small, blurred and low-contrast": lambda face: compress_heavily(
        cv2.GaussianBlur(cv2.resize(face, None, fx=0.45, fy=0.45), (0, 0), 1) // 4, 30
    ),
    "masked": add_mask,
    "dark glasses": lambda face: cv2.rectangle(face.copy(), (10, 42), (82, 64), 18, -1),
}


def list_decisions(gallery, *subject, **filters):
    """Return the audit rows of decisions, without those of enrolments and other events."""
    return [row for row in gallery.audit(*subject, **filters) if row["bundle"]]


def extract_untreated_probe(verifier, image):
    return verifier.extractor.extract_untreated_probe(Photo(image))


def write_offset_bundle(bundle, offset, directory):
    """Write a copy of `bundle` with `offset` added to every threshold, and return `directory`."""
    thresholds = {name: route_thresholds.apply_offset(offset) for name, route_thresholds in bundle.thresholds.items()}
    write_bundle(replace(bundle, thresholds=thresholds), directory)
    return directory


def run_cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def share_caches(source_directory, home_directory):
    """Link the model and feature caches of `source_directory` into `home_directory`, and return the latter."""
    home_directory.mkdir(exist_ok=True)
    for name in ("models", "cache"):
        (source_directory / name).mkdir(exist_ok=True)
        (home_directory / name).symlink_to(source_directory / name)
    return home_directory


def skip_unavailable(reason):
    """Skip the test for a missing dependency, or fail it in CI, where every dependency must be installed."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)

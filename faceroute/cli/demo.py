"""The `demo` command, which runs on a temporary gallery of the sample faces."""

import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.cli.output import print_table
from faceroute.datasets.photos import SAMPLE_FACES
from faceroute.faces.photo import Photo
from faceroute.gallery.gallery import Gallery
from faceroute.gallery.opening import open_gallery
from faceroute.gallery.records import AttemptLimits
from faceroute.terminal import show_progress_bar
from faceroute.verifier import select_shipped_bundle

ENROLLED_SUBJECTS = range(1, 21)
IMPOSTOR_SUBJECTS = range(21, 41)
CLAIMED_SUBJECT = 7
REFERENCE_PHOTO_NUMBERS = range(1, 6)
PROBE_PHOTO_NUMBERS = range(6, 11)
CLASSICAL_ROUTE_FMR = 1e-2
#: Pads a sample face of 112 x 92 pixels to a square of 152 pixels.
PADDING = ((20, 20), (30, 30), (0, 0))
PADDED_SIZE = (152, 152)


def _roll_image(pixels: Array) -> Array:
    rotation = cv2.getRotationMatrix2D((76, 76), 35, 1)
    return cv2.warpAffine(pixels, rotation, PADDED_SIZE, borderMode=cv2.BORDER_REPLICATE)


def _darken_image(pixels: Array) -> Array:
    noise = np.random.default_rng(0).normal(0, 2.5, pixels.shape)
    return np.clip(pixels * 0.14 + noise, 0, 255).astype(np.uint8)


def _blur_and_reduce_contrast(pixels: Array) -> Array:
    downscaled = cv2.resize(pixels, None, fx=0.12, fy=0.12, interpolation=cv2.INTER_AREA)
    return cv2.resize(downscaled, PADDED_SIZE) // 4


class Example(NamedTuple):
    """One row of the first table: a photo of `subject`, changed by `transform`."""

    caption: str
    subject: int
    transform: Callable[[Array], Array]


EXAMPLES = [
    Example("genuine", CLAIMED_SUBJECT, np.copy),
    Example("genuine, in dim light", CLAIMED_SUBJECT, _darken_image),
    Example("genuine, rotated 35 deg", CLAIMED_SUBJECT, _roll_image),
    Example("genuine, rotated 90 deg", CLAIMED_SUBJECT, np.rot90),
    Example("impostor", IMPOSTOR_SUBJECTS[0], np.copy),
    Example("impostor, rotated 90 deg", IMPOSTOR_SUBJECTS[1], np.rot90),
    Example("impostor, dark and blurred", IMPOSTOR_SUBJECTS[2], _blur_and_reduce_contrast),
]


@click.command("demo")
def run_demo() -> None:
    """Demonstrate the treatments and routes on the sample faces.

    It uses a temporary gallery, so your own gallery and ledger are unchanged.
    """
    bundle_name = select_shipped_bundle()
    limits = AttemptLimits(per_subject=10**6)  # The impostor attempts must not lock a subject.
    subject_count = len(ENROLLED_SUBJECTS)
    click.echo(
        f"Enrolling {subject_count} subjects with the {bundle_name} bundle. "
        "ORL faces, by AT&T Laboratories Cambridge.\n"
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        open_gallery(Path(directory, "demo.sqlite"), bundle_name, limits=limits, recheck_share=0) as gallery,
    ):
        for subject in ENROLLED_SUBJECTS:
            gallery.enrol(str(subject), [_get_photo_path(subject, number) for number in REFERENCE_PHOTO_NUMBERS])
        print_table(_build_example_table(gallery), f"Each of these claims to be subject {CLAIMED_SUBJECT}")
        with show_progress_bar("Fitting the classical routes") as progress:
            gallery.refresh(progress=progress)
        print_table(
            _build_route_table(gallery), "Each route alone, on other photos of the enrolled subjects and on impostors"
        )
    click.echo(
        f"pca, lda and ilda were fitted to the {subject_count} subjects. So few cannot support a false-match rate of "
        f"1 in 1,000,\nso those routes run at 1 in {1 / CLASSICAL_ROUTE_FMR:.0f}."
    )
    photo_arguments = shlex.join(str(_get_photo_path(CLAIMED_SUBJECT, number)) for number in (2, 1))
    click.echo(f"\nNext, with these photos or your own:\n  faceroute verify {photo_arguments}")


def _build_example_table(gallery: Gallery) -> list[list[str]]:
    rows = [["Photo", "Recognisability", "Pose", "Treatments", "Route", "ms", "Decision"]]
    # A warm-up, because the first verification also adapts the thresholds to the gallery.
    gallery.verify(_get_photo_path(CLAIMED_SUBJECT, 1), str(CLAIMED_SUBJECT))
    for example in EXAMPLES:
        pixels = Photo(_get_photo_path(example.subject, PROBE_PHOTO_NUMBERS[0])).get_pixels()
        result = gallery.verify(example.transform(np.pad(pixels, PADDING, mode="edge")), str(CLAIMED_SUBJECT))
        rows.append(
            [
                example.caption,
                f"{result.quality.recognisability:.2f}" if result.quality else "-",
                f"{result.quality.pose:.0f} deg" if result.quality else "-",
                ", ".join(result.treatments) or "-",
                result.route or "-",
                f"{result.milliseconds:.1f}",
                result.decision,
            ]
        )
    return rows


def _build_route_table(gallery: Gallery) -> list[list[str]]:
    verifier = gallery.verifier
    genuine_attempts = []
    for subject in ENROLLED_SUBJECTS:
        paths = [_get_photo_path(subject, number) for number in PROBE_PHOTO_NUMBERS]
        genuine_attempts += [(verifier.probe(path), str(subject)) for path in paths if path.exists()]
    impostor_attempts = []
    for impostor in IMPOSTOR_SUBJECTS:
        probe = verifier.probe(_get_photo_path(impostor, 1))
        impostor_attempts += [(probe, str(subject)) for subject in ENROLLED_SUBJECTS]

    rows = [["Route", "False-match rate", "Genuine accepted", "Impostors accepted", "ms for the route"]]
    for name, route in verifier.bundle.routes.items():
        fmr = CLASSICAL_ROUTE_FMR if route.gallery_projection else verifier.fmr
        row = [name, f"1 in {1 / fmr:,.0f}"]
        for attempts in (genuine_attempts, impostor_attempts):
            match_count = sum(bool(gallery.verify(probe, claimed_id, fmr, name)) for probe, claimed_id in attempts)
            row.append(f"{match_count} of {len(attempts)}")
        row.append(f"{verifier.bundle.estimate_cost([name]):.1f}")
        rows.append(row)
    return rows


def _get_photo_path(subject: int, photo_number: int) -> Path:
    return SAMPLE_FACES / f"s{subject}" / f"{photo_number}.png"

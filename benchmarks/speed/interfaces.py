"""Median latency of each feature through the library, HTTP and the command line, on small and large inputs.

The faces are from the London set, on which nothing was tuned for speed. A command's time includes Python's start-up.
"""

import subprocess
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cv2
import numpy as np

import faceroute
from benchmarks.common.arguments import add_bundle_argument, add_data_argument
from benchmarks.common.datasets import group_paths_by_subject, read_held_out_half
from benchmarks.common.isolation import NO_LOCKOUT_LIMITS, use_temporary_home
from benchmarks.common.peers import FACEROUTE_EXECUTABLE
from benchmarks.common.tables import Rows, print_table
from benchmarks.common.timing import measure_milliseconds
from benchmarks.speed.server import encode_request, run_faceroute_server, send_request
from benchmarks.video.synthesis import BACKGROUND_LEVEL, render_approaches, write_video
from faceroute.arrays import Array

SUBJECT_COUNT = 40
REPEAT_COUNT = 7
COMMAND_REPEAT_COUNT = 3
FRAME_SHAPE_4K = (2160, 3840, 3)
SMALL_PORTRAIT_SIZE = 160
SMALL_PORTRAIT_REGION = np.s_[700 : 700 + SMALL_PORTRAIT_SIZE, 2500 : 2500 + SMALL_PORTRAIT_SIZE]
NOISE_DEVIATION = 3

Call = Callable[[], object]


class Feature(NamedTuple):
    """One feature on one input. A call is None if the feature is not measured through that interface."""

    name: str
    library_call: Call
    http_call: Call | None
    command_call: Call | None


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundle_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    paths_by_subject = group_paths_by_subject(read_held_out_half(arguments.data_directory, "london"))
    references = [paths[-1] for paths in paths_by_subject.values()][:SUBJECT_COUNT]
    with (
        use_temporary_home() as home,
        faceroute.open_gallery(bundle=arguments.bundle, limits=NO_LOCKOUT_LIMITS) as gallery,
    ):
        for path in references:
            gallery.enrol(path.parent.name, path)
        inputs = write_inputs(min(references[0].parent.iterdir()), home)
        with run_faceroute_server(home) as server, server.open_connection() as connection:
            print_table(arguments.bundle, build_latency_table(gallery, connection, references[0], inputs))


def write_inputs(portrait_path: Path, output_directory: Path) -> dict[str, Path]:
    """Derive photos of several sizes and a video from the photo at `portrait_path`. Return their paths by title."""
    portrait = np.asarray(cv2.imread(str(portrait_path)))
    rng = np.random.default_rng(0)

    def write_noisy_photo(file_name: str, pixels: Array) -> Path:
        path = output_directory / file_name
        noise = rng.normal(0, NOISE_DEVIATION, (*pixels.shape[:2], 1))
        cv2.imwrite(str(path), (pixels + noise).clip(0, 255).astype(np.uint8))
        return path

    empty_frame = np.full(FRAME_SHAPE_4K, BACKGROUND_LEVEL, np.uint8)
    small_face_frame = empty_frame.copy()
    small_face_frame[SMALL_PORTRAIT_REGION] = cv2.resize(
        portrait, (SMALL_PORTRAIT_SIZE, SMALL_PORTRAIT_SIZE), interpolation=cv2.INTER_AREA
    )
    return {
        "200 px JPEG": write_noisy_photo("small.jpg", cv2.resize(portrait, (200, 200), interpolation=cv2.INTER_AREA)),
        "12 MP JPEG": write_noisy_photo("large.jpg", cv2.resize(portrait, (3464, 3464))),
        "2 MP PNG": write_noisy_photo("large.png", cv2.resize(portrait, (1414, 1414))),
        "4K frame, small face": write_noisy_photo("far.jpg", small_face_frame),
        "4K frame, no face": write_noisy_photo("empty.jpg", empty_frame),
        "4 s of 720p": write_video(output_directory / "clip.mp4", render_approaches([portrait[..., ::-1]])),
    }


def run_command(*arguments: object) -> None:
    subprocess.run([FACEROUTE_EXECUTABLE, *map(str, arguments)], capture_output=True, check=False)


def format_median_milliseconds(call: Call | None, repeat_count: int) -> str:
    """Time `call`, whether it returns or raises `faceroute.Error`. Return an empty cell if `call` is None."""
    if call is None:
        return ""

    def run_call() -> None:
        with suppress(faceroute.Error):
            call()

    return f"{median(measure_milliseconds(run_call) for _ in range(repeat_count)):.1f}"


def build_latency_table(
    gallery: faceroute.Gallery, connection: HTTPConnection, reference: Path, inputs: dict[str, Path]
) -> Rows:
    """Time each feature on each of `inputs`, which show the enrolled subject of `reference`."""
    subject_id = reference.parent.name
    liveness_verifier = faceroute.load(gallery.verifier.bundle, liveness="passive")
    new_subject_indices = count()

    def build_http_call(path: str, **fields: str | Path) -> Call:
        return partial(send_request, connection, encode_request(path, fields, allows_error=True))

    def enrol_and_erase(photo: Path) -> None:
        gallery.erase(gallery.enrol(f"new {next(new_subject_indices)}", photo).subject.id)

    def iterate_features(probe: Path) -> Iterator[Feature]:
        yield Feature(
            "Verify a subject",
            partial(gallery.verify, probe, subject_id),
            build_http_call("/v1/verify", probe=probe, subject=subject_id),
            partial(run_command, "verify", probe, "--subject", subject_id),
        )
        yield Feature(
            "Identify",
            partial(gallery.identify, probe),
            build_http_call("/v1/identify", probe=probe),
            partial(run_command, "identify", probe),
        )
        yield Feature(
            "Liveness",
            partial(liveness_verifier.verify, probe, reference),
            None,
            partial(run_command, "verify", probe, reference, "--liveness", "passive"),
        )
        if probe.suffix == ".mp4":
            return
        yield Feature(
            "Quality",
            partial(gallery.verifier.probe, probe),
            build_http_call("/v1/quality", photo=probe),
            partial(run_command, "quality", probe),
        )
        yield Feature(
            "Every face",
            partial(gallery.verifier.faces, probe),
            build_http_call("/v1/faces", photo=probe),
            partial(run_command, "faces", probe),
        )
        yield Feature("Enrol and erase", partial(enrol_and_erase, probe), None, None)

    yield ["Feature", "Input", "Library ms", "HTTP ms", "Command ms"]
    for title, input_path in inputs.items():
        for feature in iterate_features(input_path):
            yield [
                feature.name,
                title,
                format_median_milliseconds(feature.library_call, REPEAT_COUNT),
                format_median_milliseconds(feature.http_call, REPEAT_COUNT),
                format_median_milliseconds(feature.command_call, COMMAND_REPEAT_COUNT),
            ]

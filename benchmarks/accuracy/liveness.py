"""Attack acceptance rate and live rejection rate of the passive liveness check and of the challenge."""

import math
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from numpy.random import Generator

import faceroute
from benchmarks.common.arguments import add_bundles_argument, add_data_argument
from benchmarks.common.datasets import read_held_out_half, read_pointing04
from benchmarks.common.isolation import NO_LOCKOUT_LIMITS, open_temporary_gallery
from benchmarks.common.tables import Rows, print_table
from faceroute.arrays import Array
from faceroute.errors import NoUsableFace
from faceroute.faces.photo import Photo
from faceroute.pipeline.attempt import check_probe

MAX_FRAME_COUNT = 300
CHALLENGES_PER_SESSION = 8
MAX_PITCH_DEGREES = 15
#: The position of the session number in a Pointing'04 file name.
SESSION_CHARACTER_INDEX = 8
#: The yaw angles of Pointing'04 that serve as each requested direction.
YAWS_BY_DIRECTION = {None: [0], "left": [-30, -45], "right": [30, 45]}
YAW_SIGNS = {None: 0, "left": 1, "right": -1}

#: Returns a frame for the requested direction: "left", "right", or None for frontal.
FrameSource = Callable[[str | None], Path | Array]
#: The photos of one recording session, by yaw in degrees.
Session = dict[int, list[Path]]
Item = TypeVar("Item")


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    for bundle_name in arguments.bundles:
        print_table(f"{bundle_name}: passive", build_passive_table(arguments.data_directory, bundle_name))
        print_table(f"{bundle_name}: challenge", build_challenge_table(arguments.data_directory, bundle_name))


def measure_pass_rates(verifier: faceroute.Verifier, paths: Sequence[Path]) -> tuple[float, float]:
    """Return the fraction of frames that pass: of all sampled frames, and of those that pass the quality gate."""
    stride = math.ceil(len(paths) / MAX_FRAME_COUNT)
    probes = [verifier.probe(path) for path in paths[::stride]]
    pass_count = sum(not check_probe(probe, verifier.liveness) for probe in probes)
    usable_count = sum(not probe.reasons for probe in probes)
    return pass_count / len(probes), pass_count / usable_count


def build_passive_table(data_directory: Path, bundle_name: str) -> Rows:
    verifier = faceroute.load(bundle_name, liveness="passive")
    yield ["Set", "Attacks that pass", "The same, of usable frames", "Usable live frames rejected"]
    for name in ("prints", "phones", "close-screens"):
        directory = data_directory / "liveness" / name
        attack_rate, usable_attack_rate = measure_pass_rates(verifier, sorted(directory.glob("attack/**/*.jpg")))
        _, usable_live_rate = measure_pass_rates(verifier, sorted(directory.glob("live/**/*.jpg")))
        yield [name, f"{attack_rate:.1%}", f"{usable_attack_rate:.1%}", f"{1 - usable_live_rate:.1%}"]
    muct_paths = [sample.path for sample in read_held_out_half(data_directory, "muct")]
    _, usable_live_rate = measure_pass_rates(verifier, muct_paths)
    yield ["MUCT", "", "", f"{1 - usable_live_rate:.1%}"]


def build_challenge_table(data_directory: Path, bundle_name: str) -> Rows:
    rng = np.random.default_rng(0)
    outcomes = defaultdict(list)
    with open_temporary_gallery(bundle_name, limits=NO_LOCKOUT_LIMITS) as gallery:
        for run_challenges in (run_session_challenges, run_print_challenges):
            for label, passed in run_challenges(gallery, data_directory, rng):
                outcomes[label].append(passed)
    yield ["Response", "Passed"]
    for label, passes in outcomes.items():
        yield [label, f"{sum(passes)} of {len(passes)}"]


def run_session_challenges(
    gallery: faceroute.Gallery, data_directory: Path, rng: Generator
) -> Iterator[tuple[str, bool]]:
    """Yield the label and outcome of genuine and forged responses that are built from Pointing'04."""
    sessions = read_sessions(data_directory)
    for (subject_id, _), session in sessions.items():
        gallery.enrol(subject_id, session[0][1], replace=True)
        other_sessions = [other for (other_id, _), other in sessions.items() if other_id != subject_id]
        genuine_source = partial(sample_session_frame, session, rng)
        for _ in range(CHALLENGES_PER_SESSION):
            yield "Genuine head turns", run_challenge(gallery, subject_id, genuine_source)
            still_source = partial(render_rotated_print, Photo(sample_item(session[0], rng)).get_pixels(), rng)
            yield "A still photo, rotated in perspective", run_challenge(gallery, subject_id, still_source)
            yield "A wrong order", run_challenge(gallery, subject_id, genuine_source, order_shift=1)
            impostor_source = partial(sample_session_frame, sample_item(other_sessions, rng), rng)
            yield "Another subject from midway", run_challenge(gallery, subject_id, genuine_source, impostor_source)


def run_print_challenges(
    gallery: faceroute.Gallery, data_directory: Path, rng: Generator
) -> Iterator[tuple[str, bool]]:
    """Yield the label and outcome of responses that consist of random frames of one printed photo from NUAA."""
    for directory in sorted(data_directory.glob("liveness/prints/attack/*")):
        paths = sorted(directory.iterdir())
        subject_id = f"print {directory.name}"
        try:
            gallery.enrol(subject_id, paths[0])
        except NoUsableFace:
            continue
        for _ in range(CHALLENGES_PER_SESSION):
            yield "NUAA's prints", run_challenge(gallery, subject_id, partial(sample_print_frame, paths, rng))


def run_challenge(
    gallery: faceroute.Gallery,
    subject_id: str,
    source: FrameSource,
    second_half_source: FrameSource | None = None,
    order_shift: int = 0,
) -> bool:
    """Request a challenge, respond with frames from `source`, and return whether the result is a match.

    `second_half_source` replaces `source` after the middle frame. `order_shift` rotates the order of the directions.
    """
    challenge = gallery.challenge(subject_id)
    directions: list[str | None] = [None]
    for direction in np.roll(challenge.turns, order_shift):
        directions += [direction, None]
    frames = []
    for index, direction in enumerate(directions):
        if second_half_source and index > len(directions) / 2:
            frames.append(second_half_source(direction))
        else:
            frames.append(source(direction))
    return bool(gallery.verify(faceroute.Clip(frames), subject_id, challenge=challenge.id))


def read_sessions(data_directory: Path) -> dict[tuple[str, str], Session]:
    """Return Pointing'04's photos within `MAX_PITCH_DEGREES`, by subject id and session number."""
    sessions: dict[tuple[str, str], Session] = {}
    for photo in read_pointing04(data_directory):
        session = sessions.setdefault((photo.subject_id, photo.path.name[SESSION_CHARACTER_INDEX]), {})
        if abs(photo.pitch) <= MAX_PITCH_DEGREES:
            session.setdefault(photo.yaw, []).append(photo.path)
    return sessions


def sample_item(items: Sequence[Item], rng: Generator) -> Item:
    return items[int(rng.integers(len(items)))]


def sample_session_frame(session: Session, rng: Generator, direction: str | None) -> Path:
    yaw = sample_item(YAWS_BY_DIRECTION[direction], rng)
    return sample_item(session[yaw], rng)


def sample_print_frame(paths: Sequence[Path], rng: Generator, direction: str | None) -> Path:
    return sample_item(paths, rng)


def render_rotated_print(pixels: Array, rng: Generator, direction: str | None) -> Array:
    """Project `pixels` as a flat print with a yaw of 20 to 60 degrees in `direction`, and a small pitch and roll."""
    height, width = pixels.shape[:2]
    corners = np.array([[-width, -height, 0], [width, -height, 0], [width, height, 0], [-width, height, 0]]) / 2
    yaw = YAW_SIGNS[direction] * rng.uniform(20, 60)
    pitch = rng.normal(0, 6)
    roll = rng.normal(0, 4)
    rotated_corners = corners @ cv2.Rodrigues(np.radians([pitch, yaw, roll]))[0]
    projected_corners = rotated_corners[:, :2] / (1 + rotated_corners[:, 2:] / (1.5 * width))
    centre = np.array([width / 2, height / 2])
    source = (corners[:, :2] + centre).astype(np.float32)
    target = (projected_corners + centre).astype(np.float32)
    return cv2.warpPerspective(pixels, cv2.getPerspectiveTransform(source, target), (width, height))

"""The timed attempts, in short rounds. Half of them are genuine, and half are impostor attempts."""

import random
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common.datasets import group_paths_by_subject, read_held_out_half, read_lfw_pairs
from benchmarks.common.peers import Attempt

Rounds = list[list[Attempt]]

ENROLLED_PHOTO_COUNT = 5
LFW_ROUND_SIZE = 20
PHONE_WIDTH = 3000
PHONE_HEIGHT = 4000
# With this noise (a standard deviation in grey levels) and JPEG quality, a file has about 3 MB, as a phone's does.
PHONE_NOISE_DEVIATION = 4
PHONE_JPEG_QUALITY = 92


def split_into_rounds(attempts: Sequence[Attempt], round_size: int) -> Rounds:
    return [list(attempts[start : start + round_size]) for start in range(0, len(attempts), round_size)]


def flatten_rounds(rounds: Rounds) -> list[Attempt]:
    return [attempt for attempts in rounds for attempt in attempts]


def build_muct_rounds(data_directory: Path, subject_count: int, probes_per_subject: int = 5) -> Rounds:
    """Return one round for each of `subject_count` random held-out subjects.

    A round has the subject's own probes, whose lighting differs from the enrolment's, then the previous subject's.
    """
    paths_by_subject = group_paths_by_subject(read_held_out_half(data_directory, "muct"))
    eligible = [paths for paths in paths_by_subject.values() if len(paths) >= ENROLLED_PHOTO_COUNT + probes_per_subject]
    rng = random.Random(0)
    selected = rng.sample(eligible, subject_count)
    probes = [rng.sample(paths[ENROLLED_PHOTO_COUNT:], probes_per_subject) for paths in selected]
    rounds = []
    for index, paths in enumerate(selected):
        references = tuple(paths[:ENROLLED_PHOTO_COUNT])
        genuine_attempts = [Attempt(probe, references, is_genuine=True) for probe in probes[index]]
        impostor_attempts = [Attempt(probe, references, is_genuine=False) for probe in probes[index - 1]]
        rounds.append(genuine_attempts + impostor_attempts)
    return rounds


def build_lfw_rounds(data_directory: Path, pair_count: int) -> Rounds:
    """Return `pair_count` random official pairs, alternating between genuine and impostor pairs."""
    _, pairs = read_lfw_pairs(data_directory)
    attempts = [
        Attempt(pair.probe.path, (pair.reference.path,), pair.probe.subject_id == pair.reference.subject_id)
        for pair in pairs
    ]
    rng = random.Random(0)
    genuine_attempts = rng.sample([attempt for attempt in attempts if attempt.is_genuine], pair_count // 2)
    impostor_attempts = rng.sample([attempt for attempt in attempts if not attempt.is_genuine], pair_count // 2)
    interleaved = []
    for genuine_attempt, impostor_attempt in zip(genuine_attempts, impostor_attempts, strict=True):
        interleaved += [genuine_attempt, impostor_attempt]
    return split_into_rounds(interleaved, LFW_ROUND_SIZE)


def build_phone_rounds(data_directory: Path, subject_count: int, output_directory: Path) -> Rounds:
    """Return MUCT rounds whose probes are upscaled to 12 megapixels and written to `output_directory`."""
    rounds = build_muct_rounds(data_directory, subject_count, probes_per_subject=1)
    noise = np.random.default_rng(0).normal(0, PHONE_NOISE_DEVIATION, (PHONE_HEIGHT, PHONE_WIDTH, 1))
    integer_noise = noise.round().astype(np.int16)
    for path in {attempt.probe for attempt in flatten_rounds(rounds)}:
        pixels = np.asarray(cv2.imread(str(path)))
        upscaled = cv2.resize(pixels, (PHONE_WIDTH, PHONE_HEIGHT), interpolation=cv2.INTER_CUBIC)
        noisy = (upscaled + integer_noise).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(output_directory / path.name), noisy, [cv2.IMWRITE_JPEG_QUALITY, PHONE_JPEG_QUALITY])
    for attempts in rounds:
        attempts[:] = [attempt._replace(probe=output_directory / attempt.probe.name) for attempt in attempts]
    return rounds

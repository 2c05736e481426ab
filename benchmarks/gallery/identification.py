"""Open-set identification with one enrolled photo per subject: identification rate and false positives."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from joblib import cpu_count

import faceroute
from benchmarks.common.arguments import add_bundle_argument, add_count_argument, add_data_argument
from benchmarks.common.datasets import exclude_profiles, group_paths_by_subject, read_fairface, read_held_out_half
from benchmarks.common.isolation import open_temporary_gallery
from benchmarks.common.tables import Rows, print_table
from faceroute.calibration.intervals import compute_wilson_interval
from faceroute.datasets.photos import Sample, read_dataset
from faceroute.errors import NoUsableFace

TARGET_FPIR = 1e-3
MATED_PROBES_PER_SUBJECT = 2
MAX_NON_MATED_PROBES_PER_SUBJECT = 20
MAX_NON_MATED_PROBE_COUNT = 3000


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundle_argument(parser)
    add_count_argument(parser, "--distractors", 40_000, "FairFace faces to enrol in addition to MUCT's subjects")


def run_benchmark(arguments: Namespace) -> None:
    print_table(
        f"{arguments.bundle}, at an FPIR of {TARGET_FPIR:g}. A retake counts as a miss",
        build_identification_table(arguments.data_directory, arguments.bundle, arguments.distractors),
    )


def build_identification_table(data_directory: Path, bundle_name: str, distractor_count: int) -> Rows:
    distractors = read_fairface(data_directory, "train")[::-1][:distractor_count]
    cases: list[tuple[str, list[Sample], int, list[Sample]]] = [
        ("LFW", read_dataset(data_directory / "lfw"), 500, []),
        ("CFP frontal", read_held_out_half(data_directory, "cfp"), 200, []),
        ("faces96", read_held_out_half(data_directory, "faces96"), 40, []),
        ("MUCT among FairFace", read_held_out_half(data_directory, "muct"), 50, distractors),
    ]
    yield ["Set", "Subjects", "Identified (95%)", "Of those, by the fast route", "Misidentified", "False positives"]
    for title, samples, enrolled_count, case_distractors in cases:
        with open_temporary_gallery(bundle_name) as gallery:
            yield [title, *measure_identification(gallery, samples, enrolled_count, case_distractors)]


def try_enrolment(gallery: faceroute.Gallery, subject_id: str, path: Path) -> bool:
    """Enrol the photo at `path`, and return whether it had a usable face."""
    try:
        gallery.enrol(subject_id, path)
    except NoUsableFace:
        return False
    return True


def interleave_photos(paths_by_subject: Sequence[list[Path]]) -> list[Path]:
    """Return every subject's first photo, then every subject's second photo, and so on."""
    interleaved = []
    for index in range(MAX_NON_MATED_PROBES_PER_SUBJECT):
        interleaved += [paths[index] for paths in paths_by_subject if index < len(paths)]
    return interleaved


def measure_identification(
    gallery: faceroute.Gallery, samples: Iterable[Sample], enrolled_count: int, distractors: Sequence[Sample]
) -> list[str]:
    """Enrol `enrolled_count` random subjects and the `distractors`. The other subjects supply the non-mated probes."""
    paths = group_paths_by_subject(exclude_profiles(samples))
    subject_ids = np.random.default_rng(0).permutation(sorted(paths)).tolist()
    enrolled_ids: list[str] = []
    for subject_id in subject_ids:
        if len(enrolled_ids) == enrolled_count:
            break
        if len(paths[subject_id]) > 1 and try_enrolment(gallery, subject_id, paths[subject_id][0]):
            enrolled_ids.append(subject_id)

    mated_probes = []
    expected_ids = []
    for subject_id in enrolled_ids:
        for path in paths[subject_id][1:][-MATED_PROBES_PER_SUBJECT:]:
            mated_probes.append(path)
            expected_ids.append(subject_id)
    non_mated_paths = [paths[subject_id] for subject_id in subject_ids if subject_id not in enrolled_ids]
    non_mated_probes = interleave_photos(non_mated_paths)[:MAX_NON_MATED_PROBE_COUNT]

    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(lambda sample: try_enrolment(gallery, sample.subject_id, sample.path), distractors))
        results = list(pool.map(lambda path: gallery.identify(path, TARGET_FPIR), mated_probes))
        false_positive_count = sum(pool.map(lambda path: bool(gallery.identify(path, TARGET_FPIR)), non_mated_probes))

    correct = [result for result, expected in zip(results, expected_ids, strict=True) if result.subject == expected]
    fast_route_count = sum(result.route != gallery.verifier.routes[-1] for result in correct)
    return [
        f"{gallery.status().subjects:,}",
        str(compute_wilson_interval(len(correct), len(results))),
        f"{fast_route_count / len(correct):.0%}",
        str(sum(map(bool, results)) - len(correct)),
        f"{false_positive_count} of {len(non_mated_probes):,}",
    ]

"""The `calls` section of the `speed` benchmark: the latency of each library call against OpenCV."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common.peers import OPENCV, Attempt, Worker, build_faceroute_system
from benchmarks.common.tables import Rows
from benchmarks.speed.workloads import build_lfw_rounds, build_muct_rounds, flatten_rounds, split_into_rounds

SUBJECT_COUNT = 90
PROBES_PER_SUBJECT = 2
ROUND_SIZE = 12


class Case(NamedTuple):
    #: None if the case only prepares the gallery for a later one.
    title: str | None
    #: The adapter's method.
    method: str
    attempts: list[Attempt]


def build_cases(data_directory: Path, lfw_pair_count: int) -> list[Case]:
    muct = flatten_rounds(build_muct_rounds(data_directory, SUBJECT_COUNT, PROBES_PER_SUBJECT))
    lfw = flatten_rounds(build_lfw_rounds(data_directory, lfw_pair_count))
    genuine_muct = [attempt for attempt in muct if attempt.is_genuine]
    first_enrolments = []
    further_enrolments = []
    for references in dict.fromkeys(attempt.references for attempt in muct):
        first_enrolments.append(Attempt(references[0], references, is_genuine=True))
        further_enrolments += [Attempt(photo, references, is_genuine=True) for photo in references[1:]]
    return [
        Case("Verify against a template, MUCT", "verify", muct),
        Case("The same, genuine attempts only", "verify", genuine_muct),
        Case("Verify against a template, LFW", "verify", lfw),
        Case("Verify two photos, MUCT", "compare", muct),
        Case("The same, genuine pairs only", "compare", genuine_muct),
        Case("Enrol one photo", "enrol", first_enrolments),
        Case(None, "enrol", further_enrolments),
        Case(f"Identify among {SUBJECT_COUNT}", "identify", genuine_muct),
    ]


def build_call_table(data_directory: Path, bundle_names: Sequence[str], lfw_pair_count: int) -> Rows:
    cases = build_cases(data_directory, lfw_pair_count)
    yield ["Bundle", "Call", "Correct", "Mean ms", "Times OpenCV"]
    for bundle_name in bundle_names:
        with Worker(build_faceroute_system(bundle_name)) as faceroute_worker, Worker(OPENCV) as opencv_worker:
            for case in cases:
                cells = measure_case(case, faceroute_worker, opencv_worker)
                if case.title:
                    yield [bundle_name, case.title, *cells]


def measure_case(case: Case, faceroute_worker: Worker, opencv_worker: Worker) -> list[str]:
    """Return faceroute's accuracy, mean latency and speed-up. The workers alternate by round.

    The latencies exclude the first round, which is a warm-up, and attempts for which either worker had no template.
    """
    faceroute_outcomes = []
    opencv_outcomes = []
    for attempts in split_into_rounds(case.attempts, ROUND_SIZE):
        faceroute_outcomes += faceroute_worker.run_attempts(attempts, case.method)
        opencv_outcomes += opencv_worker.run_attempts(attempts, case.method)
    matched = np.array([outcome.matched for outcome in faceroute_outcomes])
    accuracy = np.mean(matched == [attempt.is_genuine for attempt in case.attempts])
    faceroute_ms = np.array([outcome.milliseconds for outcome in faceroute_outcomes[ROUND_SIZE:]])
    opencv_ms = np.array([outcome.milliseconds for outcome in opencv_outcomes[ROUND_SIZE:]])
    is_timed = ~np.isnan(faceroute_ms) & ~np.isnan(opencv_ms)
    mean_ms = faceroute_ms[is_timed].mean()
    return [f"{accuracy:.1%}", f"{mean_ms:.2f}", f"{opencv_ms[is_timed].mean() / mean_ms:.2f}"]

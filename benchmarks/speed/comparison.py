"""faceroute against OpenCV's YuNet and SFace, DeepFace and face_recognition, on the same photos in one run.

`make bench` creates the peers' environments and runs this. Each system verifies a probe's JPEG bytes against a
precomputed template, at its own default threshold. The systems alternate on one core in short rounds, so that drift
in CPU speed affects all of them equally.
"""

import compileall
import os
import subprocess
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

import faceroute
from benchmarks.common.arguments import add_bundles_argument, add_count_argument, add_data_argument
from benchmarks.common.isolation import use_temporary_home
from benchmarks.common.peers import (
    DEEPFACE,
    FACE_RECOGNITION,
    FACEROUTE_EXECUTABLE,
    OPENCV,
    Attempt,
    Outcome,
    System,
    Worker,
    build_environment,
    build_faceroute_system,
    pin_to_cores,
    select_cores,
)
from benchmarks.common.tables import Rows, print_table
from benchmarks.common.timing import measure_milliseconds
from benchmarks.speed.chart import draw_chart
from benchmarks.speed.library_calls import build_call_table
from benchmarks.speed.throughput import print_http_tables
from benchmarks.speed.workloads import Rounds, build_lfw_rounds, build_muct_rounds, build_phone_rounds, flatten_rounds
from faceroute.evaluation.metrics import count_errors

SECTIONS = ("muct", "lfw", "phone", "calls", "start", "http")
OPTIONAL_PEERS = (DEEPFACE, FACE_RECOGNITION)
#: The longer dimension in pixels to which the peers also downscale 12-megapixel photos.
DOWNSCALED_SIZE = 640
# face_recognition would take most of the run time, so it runs in only one of this many rounds.
FACE_RECOGNITION_ROUND_STRIDE = 6
WARM_UP_ATTEMPT_COUNT = 2
#: Replaces a missing score, and is lower than any real one.
MISSING_SCORE = -1e9


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="default: all")
    add_bundles_argument(parser)
    libraries = [peer.library for peer in OPTIONAL_PEERS]
    parser.add_argument(
        "--peers", nargs="*", choices=libraries, default=libraries, help="peers other than OpenCV (default: all)"
    )
    parser.add_argument(
        "--forced", nargs="*", default=["dcnn"], help="routes of the first bundle to run alone (default: dcnn)"
    )
    add_count_argument(parser, "--muct-subjects", 30, "subjects of MUCT, with ten attempts each; at most 90")
    add_count_argument(parser, "--lfw-pairs", 400, "pairs of LFW; at most 6000")
    add_count_argument(parser, "--phone-subjects", 10, "subjects with 12-megapixel probes, with two attempts each")
    add_count_argument(parser, "--starts", 5, "cold starts of each system")
    parser.add_argument(
        "--http-seconds", type=float, default=5, help="duration of each HTTP load, on the first bundle (default: 5)"
    )
    parser.add_argument("--chart", type=Path, help="an image file for a bar chart of the LFW table")


def run_benchmark(arguments: Namespace) -> None:
    os.sched_setaffinity(0, select_cores(2))
    cv2.setNumThreads(-1)  # The `http` section times the library in this process with OpenCV's default threads.
    with use_temporary_home() as home, threadpool_limits(1):
        run_sections(arguments, home)


def run_sections(arguments: Namespace, home: Path) -> None:
    data_directory = arguments.data_directory
    bundle_names = arguments.bundles
    peers = [OPENCV, *(peer for peer in OPTIONAL_PEERS if peer.library in arguments.peers)]
    faceroute_systems = [build_faceroute_system(name) for name in bundle_names]
    faceroute_systems += [build_faceroute_system(bundle_names[0], route) for route in arguments.forced]
    for name in bundle_names:
        faceroute.load(name)  # Model files are prepared once per machine; no worker's peak memory should include that.
    muct_rounds = build_muct_rounds(data_directory, arguments.muct_subjects)

    if "muct" in arguments.sections:
        rows = build_decision_table(muct_rounds, peers + faceroute_systems)
        print_table("MUCT frames, 480x640, five photos enrolled", rows)
    if "lfw" in arguments.sections:
        table = list(
            build_decision_table(build_lfw_rounds(data_directory, arguments.lfw_pairs), peers + faceroute_systems)
        )
        print_table("LFW pairs, 250x250", table)
        if arguments.chart:
            title = f"From JPEG to decision on one core, on {arguments.lfw_pairs:,} LFW pairs"
            draw_chart(table, title, arguments.chart)
    if "phone" in arguments.sections:
        downscaling_peers = [
            System(f"{peer.label} at {DOWNSCALED_SIZE} px", peer.library, {"max_size": DOWNSCALED_SIZE})
            for peer in peers
        ]
        rounds = build_phone_rounds(data_directory, arguments.phone_subjects, home)
        print_table("12-megapixel JPEGs", build_decision_table(rounds, peers + downscaling_peers + faceroute_systems))
    if "calls" in arguments.sections:
        print_table("Each call, on one core", build_call_table(data_directory, bundle_names, arguments.lfw_pairs))
    if "start" in arguments.sections:
        rows = build_cold_start_table(muct_rounds[0][0], peers, bundle_names, arguments.starts)
        print_table("From a cold process to one decision", rows)
    if "http" in arguments.sections:
        print_http_tables(flatten_rounds(muct_rounds), bundle_names[0], arguments.http_seconds, home)


def run_rounds(rounds: Rounds, systems: Sequence[System]) -> tuple[dict[str, dict[Attempt, Outcome]], dict[str, float]]:
    """Return the outcome of each attempt, and the peak memory in MiB, both by system label."""
    outcomes: dict[str, dict[Attempt, Outcome]] = defaultdict(dict)
    warm_up = [attempt._replace(probe=attempt.references[0]) for attempt in rounds[0][:WARM_UP_ATTEMPT_COUNT]]
    with ExitStack() as stack:
        workers = {system.label: stack.enter_context(Worker(system)) for system in systems}
        for worker in workers.values():
            worker.run_attempts(warm_up)
        for round_index, attempts in enumerate(rounds):
            for system in systems:
                if system.library == FACE_RECOGNITION.library and round_index % FACE_RECOGNITION_ROUND_STRIDE != 0:
                    continue
                outcomes[system.label].update(zip(attempts, workers[system.label].run_attempts(attempts), strict=True))
        return outcomes, {label: worker.peak_megabytes for label, worker in workers.items()}


def build_decision_table(rounds: Rounds, systems: Sequence[System]) -> Rows:
    """Tabulate each system's accuracy, latency and memory, and its speed-up over each variant of OpenCV."""
    baseline_labels = [system.label for system in systems if system.library == OPENCV.library]
    outcomes_by_label, peak_megabytes = run_rounds(rounds, systems)
    yield [
        "System",
        "Genuine accepts",
        "False matches",
        "No face or retake",
        "Best accuracy",
        "Mean ms",
        "Genuine / impostor ms",
        "p99 ms",
        "Peak MB",
        *(f"Times {label}" for label in baseline_labels),
    ]
    for system in systems:
        outcomes = outcomes_by_label[system.label]
        is_genuine = np.array([attempt.is_genuine for attempt in outcomes])
        matched, scores, milliseconds = np.array(list(outcomes.values()), float).T
        _, false_match_counts, false_reject_counts = count_errors(np.nan_to_num(scores, nan=MISSING_SCORE), is_genuine)
        best_accuracy = 1 - (false_match_counts + false_reject_counts).min() / len(outcomes)
        yield [
            system.label,
            f"{matched[is_genuine].sum():.0f}/{is_genuine.sum()}",
            f"{matched[~is_genuine].sum():.0f}/{(~is_genuine).sum()}",
            str(np.isnan(scores).sum()),
            f"{best_accuracy:.1%}",
            f"{np.nanmean(milliseconds):.2f}",
            f"{np.nanmean(milliseconds[is_genuine]):.1f} / {np.nanmean(milliseconds[~is_genuine]):.1f}",
            f"{np.nanquantile(milliseconds, 0.99):.1f}",
            f"{peak_megabytes[system.label]:.0f}",
            *(f"{compute_speedup(outcomes, outcomes_by_label[label]):.1f}" for label in baseline_labels),
        ]


def compute_speedup(outcomes: dict[Attempt, Outcome], baseline: dict[Attempt, Outcome]) -> float:
    """Return the total time of `baseline` divided by that of `outcomes`, over the attempts that both completed."""
    pairs = np.array([(baseline[attempt].milliseconds, outcome.milliseconds) for attempt, outcome in outcomes.items()])
    baseline_total, system_total = pairs[~np.isnan(pairs).any(axis=1)].sum(axis=0)
    return baseline_total / system_total


def build_cold_start_table(
    attempt: Attempt, peers: Sequence[System], bundle_names: Sequence[str], start_count: int
) -> Rows:
    """Time a new process that decides `attempt`. An additional first start fills the page cache and is not counted."""
    # pip has compiled the peers' bytecode, but it does not do so for an editable install.
    compileall.compile_dir(Path(faceroute.__file__).parent, quiet=1)
    commands = {peer.label: peer.worker_command for peer in peers}
    commands["faceroute verify"] = [FACEROUTE_EXECUTABLE, "verify"]
    for name in bundle_names:
        commands[f"faceroute verify --bundle {name}"] = [FACEROUTE_EXECUTABLE, "verify", "--bundle", name]
    run_process = partial(subprocess.run, env=build_environment(), stdout=subprocess.DEVNULL, check=True)
    durations = defaultdict(list)
    for _ in range(1 + start_count):
        for label, command in commands.items():
            pinned_command = pin_to_cores(2, [*command, attempt.probe, attempt.references[0]])
            durations[label].append(measure_milliseconds(partial(run_process, pinned_command)) / 1000)
    median_seconds = {label: median(seconds[1:]) for label, seconds in durations.items()}
    baseline_label = DEEPFACE.label if DEEPFACE in peers else OPENCV.label
    yield ["Process", "Median seconds", f"Fraction of {baseline_label}'s"]
    for label, seconds in median_seconds.items():
        yield [label, f"{seconds:.2f}", f"{seconds / median_seconds[baseline_label]:.2f}"]

"""Time and memory of `train`, `evaluate` and `enrol --from`, starting from an empty feature cache.

The baseline is OpenCV embedding every photo three times on one core, extrapolated from an evenly spaced sample.
Each command also runs on a tenth of its input, to show how time and memory grow. `make bench-batch` creates OpenCV's
environment and runs this.
"""

import csv
import subprocess
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import psutil

from benchmarks.common.arguments import add_bundle_argument, add_count_argument, add_data_argument
from benchmarks.common.datasets import read_fairface, read_lfw_pairs
from benchmarks.common.isolation import use_temporary_home
from benchmarks.common.peers import FACEROUTE_EXECUTABLE, OPENCV, Attempt, Worker, build_environment, pin_to_cores
from benchmarks.common.tables import Rows, print_table
from faceroute.datasets.photos import read_dataset

OPENCV_PASS_COUNT = 3
MEMORY_POLL_INTERVAL_SECONDS = 0.2
# `enrol --from` exits with 3 if the quality of some photos is too low for enrolment.
SUCCESSFUL_EXIT_CODES = (0, 3)

Item = TypeVar("Item")


class Job(NamedTuple):
    """The arguments of a `faceroute` command, and the photos that it reads."""

    arguments: list[object]
    photos: list[Path]


class ResourceUsage(NamedTuple):
    seconds: float
    #: The peak of the summed resident set sizes of a process and its descendants, in MiB.
    peak_megabytes: float


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument("--sections", nargs="+", choices=JOB_BUILDERS, default=list(JOB_BUILDERS), help="default: all")
    add_bundle_argument(parser)
    add_count_argument(parser, "--photos", 2500, "photos to train on and to enrol; at least 1200")
    add_count_argument(parser, "--pairs", 6000, "pairs of LFW to evaluate")
    add_count_argument(parser, "--sample", 150, "photos that OpenCV embeds")


def run_benchmark(arguments: Namespace) -> None:
    print_table("From an empty feature cache", build_usage_table(arguments))


def select_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` evenly spaced elements of `items`."""
    return [items[index] for index in np.unique(np.linspace(0, len(items) - 1, count).astype(int))]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def build_training_job(data_directory: Path, photo_count: int, output_directory: Path) -> Job:
    """Take `photo_count` photos from MUCT (2,475 photos), then CFP, Yale B and FairFace. LFW is for testing only."""
    rows = []
    for name in ("muct", "cfp", "yaleb"):
        rows += [(sample.path, f"{name}/{sample.subject_id}", name) for sample in read_dataset(data_directory / name)]
    if photo_count > len(rows):
        rows += [(sample.path, sample.subject_id, sample.source) for sample in read_fairface(data_directory, "train")]
    rows = rows[:photo_count]
    csv_path = write_csv(output_directory / "photos.csv", ("path", "person", "source"), rows)
    return Job(["train", csv_path, "--out", output_directory / "bundle"], [path for path, _, _ in rows])


def build_evaluation_job(data_directory: Path, pair_count: int, output_directory: Path) -> Job:
    _, all_pairs = read_lfw_pairs(data_directory)
    pairs = select_evenly(all_pairs, pair_count)
    rows = [(pair.probe.path, pair.reference.path, pair.fold) for pair in pairs]
    csv_path = write_csv(output_directory / "pairs.csv", ("probe", "reference", "fold"), rows)
    photos = {pair.probe.path for pair in pairs} | {pair.reference.path for pair in pairs}
    return Job(["evaluate", data_directory / "lfw", "--pairs", csv_path], sorted(photos))


def build_enrolment_job(data_directory: Path, photo_count: int, output_directory: Path) -> Job:
    """Enrol `photo_count` subjects with one photo each."""
    photos = [sample.path for sample in read_fairface(data_directory, "train")[:photo_count]]
    csv_path = write_csv(output_directory / "subjects.csv", ("id", "photo"), enumerate(photos))
    return Job(["enrol", "--from", csv_path], photos)


JOB_BUILDERS = {"train": build_training_job, "evaluate": build_evaluation_job, "enrol": build_enrolment_job}


def measure_command(command_arguments: Sequence[object], log_path: Path) -> ResourceUsage:
    """Run `faceroute` with `command_arguments` on two cores. Raise `SystemExit` with its output if it fails."""
    command = pin_to_cores(2, [FACEROUTE_EXECUTABLE, *command_arguments])
    environment = build_environment()
    peak_bytes = 0
    start_time = time.perf_counter()
    with log_path.open("w") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        time.sleep(MEMORY_POLL_INTERVAL_SECONDS)
    if process.returncode not in SUCCESSFUL_EXIT_CODES:
        raise SystemExit(log_path.read_text())
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 2**20)


def estimate_opencv_seconds(photos: Sequence[Path], sample_size: int) -> float:
    """Return OpenCV's time for `OPENCV_PASS_COUNT` passes over `photos`, extrapolated from `sample_size` of them."""
    attempts = [Attempt(path, (photos[0],), is_genuine=False) for path in select_evenly(photos, sample_size)]
    with Worker(OPENCV) as worker:
        mean_milliseconds = np.mean([outcome.milliseconds for outcome in worker.run_attempts(attempts)])
    return float(OPENCV_PASS_COUNT * len(photos) * mean_milliseconds / 1000)


def build_usage_table(arguments: Namespace) -> Rows:
    yield [
        "Command",
        "Photos",
        "Seconds",
        "Peak MB",
        "OpenCV three times, seconds",
        "Fraction of that",
        "Growth: time, memory",
    ]
    for name in arguments.sections:
        full_size = arguments.pairs if name == "evaluate" else arguments.photos
        previous_usage = None
        for size in (full_size // 10, full_size):
            with use_temporary_home() as home:
                job = JOB_BUILDERS[name](arguments.data_directory.resolve(), size, home)
                usage = measure_command([*job.arguments, "--bundle", arguments.bundle], home / "log")
            opencv_seconds = estimate_opencv_seconds(job.photos, arguments.sample)
            growth = ""
            if previous_usage:
                time_growth = usage.seconds / previous_usage.seconds
                memory_growth = usage.peak_megabytes / previous_usage.peak_megabytes
                growth = f"{time_growth:.1f}, {memory_growth:.1f}"
            previous_usage = usage
            yield [
                name,
                str(len(job.photos)),
                f"{usage.seconds:.0f}",
                f"{usage.peak_megabytes:.0f}",
                f"{opencv_seconds:.0f}",
                f"{usage.seconds / opencv_seconds:.2f}",
                growth,
            ]

"""Latency of verification by subject id and of identification, in a small and in a large gallery.

Twenty subjects are from MUCT. The others are synthetic: permutations of those subjects' templates, which are stored
and searched like real ones but have an empty crop. 100,000 subjects take 3.5 GB in the temporary directory.
"""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean

import faceroute
from benchmarks.common.arguments import add_bundle_argument, add_count_argument, add_data_argument
from benchmarks.common.datasets import group_paths_by_subject, read_held_out_half
from benchmarks.common.isolation import NO_LOCKOUT_LIMITS
from benchmarks.common.tables import Rows, print_table
from benchmarks.common.timing import measure_milliseconds
from benchmarks.gallery.synthetic_subjects import add_synthetic_subjects
from faceroute.datasets.photos import SAMPLE_FACES

REAL_SUBJECT_COUNT = 20
SMALL_GALLERY_SIZE = 100
PROBES_PER_SUBJECT = 9
WARM_UP_CALL_COUNT = 5
NON_MATED_PHOTO = SAMPLE_FACES / "s1" / "1.png"


@dataclass
class GalleryRun:
    """A populated gallery and its measurements."""

    gallery: faceroute.Gallery
    size: int
    startup_seconds: float
    find_seconds: float = 0.0
    verify_milliseconds: list[float] = field(default_factory=list)
    identify_milliseconds: list[float] = field(default_factory=list)
    identified_count: int = 0


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundle_argument(parser)
    add_count_argument(parser, "--subjects", 100_000, "subjects in the large gallery")
    parser.add_argument("--databases", nargs=2, metavar="URL", help="two empty databases (default: SQLite files)")


def run_benchmark(arguments: Namespace) -> None:
    all_paths = group_paths_by_subject(read_held_out_half(arguments.data_directory, "muct"))
    paths_by_subject = dict(list(all_paths.items())[:REAL_SUBJECT_COUNT])
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        databases = arguments.databases or (f"{directory}/small", f"{directory}/large")
        runs = []
        for size, database in zip((SMALL_GALLERY_SIZE, arguments.subjects), databases, strict=True):
            gallery = faceroute.open_gallery(database, arguments.bundle, limits=NO_LOCKOUT_LIMITS, recheck_share=0)
            stack.enter_context(gallery)
            populate_gallery(gallery, paths_by_subject, size)
            runs.append(GalleryRun(gallery, size, measure_startup_seconds(database)))
        measure_latencies(runs, paths_by_subject)
    print_table(f"`{arguments.bundle}`, from JPEG bytes to the stored decision.", build_latency_table(runs))


def populate_gallery(gallery: faceroute.Gallery, paths_by_subject: dict[str, list[Path]], size: int) -> None:
    """Enrol the first photo of each real subject, and add synthetic subjects up to a total of `size`."""
    for subject_id, paths in paths_by_subject.items():
        gallery.enrol(subject_id, paths[0])
    source_photos = [paths[0] for paths in paths_by_subject.values()]
    add_synthetic_subjects(gallery, source_photos, NON_MATED_PHOTO, range(len(source_photos), size))


def measure_startup_seconds(database: str) -> float:
    """Return the duration of a Python process that opens `database` and runs one identification."""
    program = "import faceroute, sys; faceroute.open_gallery(sys.argv[1]).identify(sys.argv[2])"
    command = [sys.executable, "-c", program, database, str(NON_MATED_PHOTO)]
    return measure_milliseconds(partial(subprocess.run, command, check=True)) / 1000


def measure_latencies(runs: list[GalleryRun], paths_by_subject: dict[str, list[Path]]) -> None:
    """Record the measurements in `runs`. The galleries alternate, so that drift in CPU speed affects both equally."""
    for run in runs:
        run.find_seconds = measure_milliseconds(partial(run.gallery.find, "SYNTHETIC 77")) / 1000
    probes = []
    for subject_id, paths in paths_by_subject.items():
        probes += [(subject_id, path.read_bytes()) for path in paths[1 : 1 + PROBES_PER_SUBJECT]]
    for subject_id, probe in probes:
        for run in runs:
            run.verify_milliseconds.append(measure_milliseconds(partial(run.gallery.verify, probe, subject_id)))
    for _, probe in probes:
        for run in runs:
            start_time = time.perf_counter()
            result = run.gallery.identify(probe)
            run.identify_milliseconds.append((time.perf_counter() - start_time) * 1000)
            if result:
                run.identified_count += 1


def build_latency_table(runs: list[GalleryRun]) -> Rows:
    yield [
        "Subjects",
        "Verify, ms",
        f"Against {SMALL_GALLERY_SIZE}",
        "Identify, ms",
        "Against verify",
        "Identified",
        "Start-up, s",
        "Find, s",
    ]
    baseline_ms = mean(runs[0].verify_milliseconds[WARM_UP_CALL_COUNT:])
    for run in runs:
        verify_ms = mean(run.verify_milliseconds[WARM_UP_CALL_COUNT:])
        identify_ms = mean(run.identify_milliseconds[WARM_UP_CALL_COUNT:])
        yield [
            f"{run.size:,}",
            f"{verify_ms:.2f}",
            f"{verify_ms / baseline_ms:.2f}x",
            f"{identify_ms:.1f}",
            f"{identify_ms / verify_ms:.1f}x",
            f"{run.identified_count / len(run.identify_milliseconds):.0%}",
            f"{run.startup_seconds:.1f}",
            f"{run.find_seconds:.2f}",
        ]

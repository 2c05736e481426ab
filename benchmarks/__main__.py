"""Run a benchmark, or rebuild a shipped model. `python -m benchmarks NAME --help` lists the arguments of NAME."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"


class Benchmark(NamedTuple):
    #: Relative to this package. It defines `add_arguments(parser)` and `run_benchmark(arguments)`.
    module: str
    summary: str


BENCHMARKS = {
    "accuracy": Benchmark("accuracy.verification", "error rates of the shipped bundles, their routes and baselines"),
    "false-matches": Benchmark("accuracy.false_matches", "FMR by data set, quality band, group and template size"),
    "degradations": Benchmark("accuracy.degradations", "FMR on degraded photos and on probes that an impostor selects"),
    "treatments": Benchmark("accuracy.treatments", "accuracy gain and latency of treatments"),
    "pools": Benchmark("accuracy.pools", "the published and classic route pools, trained on one data set"),
    "liveness": Benchmark("accuracy.liveness", "error rates of the passive check and the challenge"),
    "pose": Benchmark("quality.pose", "error of the pose estimate"),
    "occlusion": Benchmark("quality.occlusion", "AUC of the occlusion measure"),
    "papers": Benchmark("papers.methods", "the papers' routes on ORL, MUCT and Yale B"),
    "eigenfaces": Benchmark("papers.eigenfaces", "PCA and LDA against OpenCV's Eigenfaces and Fisherfaces"),
    "firefly": Benchmark("papers.firefly", "firefly thresholding against the exact optimum and denoising filters"),
    "identification": Benchmark("gallery.identification", "identification rate and false positives"),
    "adapted-thresholds": Benchmark("gallery.adapted_thresholds", "error rates with thresholds adapted to a gallery"),
    "refresh": Benchmark("gallery.refresh", "error rates before and after `Gallery.refresh`"),
    "gallery-scale": Benchmark("gallery.scale", "latency with 100 and 100,000 subjects"),
    "crashes": Benchmark("gallery.crashes", "durability of writes under SIGKILL"),
    "tracking": Benchmark("video.tracking", "identification in video: accuracy, time per frame and memory"),
    "edge": Benchmark("video.edge", "decisions and network traffic of edge devices against photo upload"),
    "speed": Benchmark("speed.comparison", "latency, start-up and throughput against other libraries"),
    "batch": Benchmark("speed.batch", "time and memory of `train`, `evaluate` and `enrol --from`"),
    "interfaces": Benchmark("speed.interfaces", "latency of each feature in Python, over HTTP and in the CLI"),
    "load": Benchmark("speed.load", "soak and overload tests of the HTTP service"),
    "build-bundles": Benchmark("models.bundles", "rebuild the shipped bundles"),
    "train-quality": Benchmark("models.quality_networks", "retrain the recognisability or the tilt network"),
    "measure-ranges": Benchmark("models.quantization_ranges", "remeasure the activation ranges of the 8-bit networks"),
    "fit-pose": Benchmark("models.pose", "refit the pose models"),
    "fit-occlusion": Benchmark("models.occlusion", "refit the occlusion measure"),
}


def format_benchmark_list() -> str:
    """Return the name and summary of every benchmark, under the name of its sub-package."""
    lines_by_group: dict[str, list[str]] = {}
    for name, benchmark in BENCHMARKS.items():
        group = benchmark.module.partition(".")[0]
        lines_by_group.setdefault(group, [f"{group}:"]).append(f"  {name:<20}{benchmark.summary}")
    return "\n\n".join("\n".join(lines) for lines in lines_by_group.values())


def main(command_line: Sequence[str]) -> None:
    """Import and run the benchmark that `command_line[0]` names, with the remaining arguments."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        usage="%(prog)s NAME ...",
        description=__doc__,
        epilog=format_benchmark_list(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="one of the names below")
    name = parser.parse_args(command_line[:1]).name

    sys.path.append(str(TESTS_DIRECTORY))  # `crashes` and `edge` import the test suite's helper modules.
    module = import_module(f"benchmarks.{BENCHMARKS[name].module}")
    benchmark_parser = argparse.ArgumentParser(
        prog=f"{parser.prog} {name}", description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    module.add_arguments(benchmark_parser)
    arguments = benchmark_parser.parse_args(command_line[1:])

    import cv2

    cv2.setNumThreads(1)
    module.run_benchmark(arguments)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The papers' methods on ORL, MUCT and Yale B: the tables of docs/reference/papers.md."""

import math
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.common.arguments import add_data_argument
from benchmarks.common.datasets import read_held_out_half, select_subjects
from benchmarks.common.tables import Rows, print_table
from faceroute.datasets.photos import SAMPLE_FACES, Sample, read_dataset
from faceroute.evaluation.compare import REMOVED_FRACTIONS, RouteResult, compare_routes
from faceroute.evaluation.evaluate import evaluate_bundle
from faceroute.evaluation.grid import set_dimensions
from faceroute.quality.measures import compute_angle_from_frontal
from faceroute.training.config import RouteConfig, read_config
from faceroute.training.train import train_bundle

#: The samples of each data set, by title.
Datasets = dict[str, list[Sample]]

ENROLLED_PHOTO_COUNT = 5
# From the camera axis. At larger angles half of the face is black, and detection failures dominate the result.
MAX_LIGHT_ANGLE_DEGREES = 50
# Half of ORL or Yale B has too few subjects to support a stricter target.
SELECTION_TARGET_FMR = 0.01
#: By config name, overrides that each replace one component of the config's routes.
ROUTE_VARIANTS: dict[str, list[dict[str, object]]] = {
    "reduction": [
        {"descriptor": {"part": "resnet50", "stages": 4, "side": 224}},
        {"descriptor": "gabor"},
        {"descriptor": "hog"},
        {"descriptor": "lbp"},
        {"reducers": ["svd"]},
        {"reducers": ["pca", "lda"]},
        {"matcher": "knn"},
        {"matcher": "perceptron"},
    ],
    "survey": [],
    "firefly": [{"descriptor": "face_parts"}],
    "backup": [],
}


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    parser.add_argument("--subjects", type=int, metavar="N", help="subjects from each data set (default: all)")


def run_benchmark(arguments: Namespace) -> None:
    datasets = read_datasets(arguments.data_directory, arguments.subjects)
    for title in arguments.tables:
        print_table(title, TABLES[title](datasets))


def parse_light_angle(sample: Sample) -> float:
    """Return the degrees between light source and camera axis from a Yale B file name, or infinity if it has none."""
    match = re.search(r"A([+-]\d+)E([+-]\d+)", sample.path.name)
    return compute_angle_from_frontal(int(match[1]), int(match[2])) if match else math.inf


def read_datasets(data_directory: Path, max_subject_count: int | None) -> Datasets:
    yale = read_dataset(data_directory / "yaleb")
    yale.sort(key=lambda sample: (sample.subject_id, parse_light_angle(sample)))
    datasets = {
        "ORL": read_dataset(SAMPLE_FACES),
        "MUCT": read_held_out_half(data_directory, "muct"),
        "Yale B": [sample for sample in yale if round(parse_light_angle(sample)) <= MAX_LIGHT_ANGLE_DEGREES],
    }
    return {title: select_subjects(samples, slice(max_subject_count)) for title, samples in datasets.items()}


def format_result(result: RouteResult) -> str:
    """Return the rank-1 rate and the equal error rate, in per cent."""
    return f"{100 * result.rank_one.count / result.rank_one.total:.1f} / {100 * result.equal_error:.1f}"


def iterate_paper_routes() -> Iterator[tuple[str, RouteConfig]]:
    """Yield each route of the papers' configs, followed by its variants, with the name of the config."""
    for config_name, overrides in ROUTE_VARIANTS.items():
        for route in read_config(config_name).routes.values():
            yield config_name, route
            for override in overrides:
                yield config_name, RouteConfig.model_validate(route.model_dump() | override)


def build_routes_table(datasets: Datasets, protocol: str) -> Rows:
    named_routes = list(iterate_paper_routes())
    routes = [route for _, route in named_routes]
    comparisons = {
        title: compare_routes(samples, routes, "mtcnn", protocol=protocol, enrolled=ENROLLED_PHOTO_COUNT, sweep=False)
        for title, samples in datasets.items()
    }
    yield ["Config", "Route", *datasets, "Bytes, on MUCT"]
    for config_name, route in named_routes:
        results = {}
        for title, comparison in comparisons.items():
            results[title] = next(result for result in comparison.routes if result.route == route)
        cells = [format_result(result) for result in results.values()]
        yield [config_name, f"`{results['ORL'].name}`", *cells, f"{results['MUCT'].bytes:,}"]
    failures = [f"{comparison.without_face} of {comparison.photos:,}" for comparison in comparisons.values()]
    yield ["", "Photos without a face", *failures, ""]


def build_sweep_table(
    datasets: Datasets, config_name: str, route_name: str, protocol: str, enrolled_count: int = ENROLLED_PHOTO_COUNT
) -> Rows:
    """Remove increasing fractions of a route's dimensions, starting from the maximum that PCA can keep."""
    config = read_config(config_name)
    yield ["Set", "Dimensions", *(f"{fraction:.0%}" for fraction in (0, *REMOVED_FRACTIONS)), "ms at 0%, at 50%"]
    for title, samples in datasets.items():
        route = set_dimensions(config.routes[route_name], len(samples))
        comparison = compare_routes(samples, [route], config.detector, protocol=protocol, enrolled=enrolled_count)
        sweep = comparison.routes[1:]
        latencies = f"{sweep[0].milliseconds:.2f}, {sweep[-1].milliseconds:.2f}"
        yield [title, str(sweep[0].dimensions), *map(format_result, sweep), latencies]


def build_selection_table(datasets: Datasets) -> Rows:
    """Train `classic` on every second subject, and test it on the others. The `pools` benchmark covers MUCT."""
    config = read_config("classic").model_copy(update={"base": None, "fmr": SELECTION_TARGET_FMR})
    header = ["System"]
    metrics_by_dataset = []
    for title in ("ORL", "Yale B"):
        bundle = train_bundle(select_subjects(datasets[title], slice(0, None, 2)), config).build_bundle()
        metrics_by_dataset.append(evaluate_bundle(bundle, select_subjects(datasets[title], slice(1, None, 2))).systems)
        header += [f"{title}: false matches", f"{title}: false rejects"]
    yield header
    for system in metrics_by_dataset[0]:
        row = [system]
        for metrics in metrics_by_dataset:
            row += [f"{metrics[system].fmr.rate:.1%}", f"{metrics[system].fnmr.rate:.1%}"]
        yield row


TABLES: dict[str, Callable[[Datasets], Rows]] = {
    "selection": build_selection_table,
    "routes": partial(build_routes_table, protocol="closed-set"),
    "routes-unseen": partial(build_routes_table, protocol="unseen"),
    "resnet-sweep": partial(build_sweep_table, config_name="reduction", route_name="resnet", protocol="closed-set"),
    "dcnn-sweep": partial(build_sweep_table, config_name="default", route_name="dcnn", protocol="unseen"),
    "dcnn-sweep-one-photo": partial(
        build_sweep_table, config_name="default", route_name="dcnn", protocol="unseen", enrolled_count=1
    ),
}

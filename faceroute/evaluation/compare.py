"""Measure the errors, latency and template size of each route in a grid, and sweep the dimensions of the best ones."""

import math
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean, median
from typing import Any

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.intervals import Rate, SubjectBootstrap
from faceroute.cluster import limit_to_one_thread
from faceroute.datasets.photos import Sample
from faceroute.datasets.split import count_subjects
from faceroute.errors import InvalidDataset
from faceroute.evaluation.grid import format_component_name, format_route_name, get_route_components, set_dimensions
from faceroute.evaluation.metrics import compute_bootstrap_rate, compute_equal_error_rate
from faceroute.evaluation.protocols import PROTOCOLS, Fold, build_enrolment_trials
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.recognizers.contracts import View
from faceroute.recognizers.scorer import Scorer
from faceroute.selector.policy import Costs
from faceroute.training.config import RouteConfig
from faceroute.training.features import extract_sample_features
from faceroute.training.progress import SILENT_PROGRESS, Progress
from faceroute.training.scoring import Pairs, sample_pairs
from faceroute.training.timing import TIMED_PHOTO_COUNT, measure_costs
from faceroute.training.train import fit_scorer
from faceroute.training.trials import Trials

#: The score of a comparison that lacks a face or whose result is not finite.
FAILURE_SCORE = np.float32(-1e9)
REMOVED_FRACTIONS = (0.1, 0.2, 0.3, 0.4, 0.5)
# A less accurate route joins the Pareto front only if it costs at most this fraction of the next more accurate one.
MAX_COST_RATIO = 0.8
MAX_PARETO_ROUTES = 4
FLOAT32_BYTES = 4


@dataclass(frozen=True)
class RouteResult:
    """The measurements of one route. The field names are keys of `compare --json`."""

    route: RouteConfig
    #: The fraction of dimensions that the sweep removed, or None outside the sweep.
    removed: float | None
    dimensions: int
    equal_error: float
    rank_one: Rate
    #: From an aligned face to its score against one template.
    milliseconds: float
    #: The size of one subject's template in float32.
    bytes: int

    @property
    def name(self) -> str:
        return format_route_name(self.route)

    @property
    def descriptor(self) -> str:
        return format_component_name(get_route_components(self.route)[0])

    def get_sort_key(self) -> tuple[float, int, int]:
        """Return a key that sorts by equal error rate, then rank-1 accuracy, then size, with the best route first."""
        return self.equal_error, -self.rank_one.count, self.bytes


@dataclass(frozen=True)
class GridResult:
    """The measurements of a grid of routes. The field names are keys of `compare --json`."""

    protocol: str
    detector: str
    people: int
    photos: int
    without_face: int
    #: From a photo's bytes to the aligned face, which every route needs.
    face_milliseconds: float
    #: Each descriptor's routes from best to worst, followed by its sweep.
    by_descriptor: dict[str, list[RouteResult]]

    @property
    def routes(self) -> list[RouteResult]:
        return [result for results in self.by_descriptor.values() for result in results]

    def find_pareto_front(self) -> list[RouteResult]:
        """Return the most accurate route and the best ones that are substantially cheaper, least accurate first."""
        candidates = [min(results, key=RouteResult.get_sort_key) for results in self.by_descriptor.values()]
        front = []
        max_cost = math.inf
        for result in sorted(candidates, key=lambda candidate: (candidate.equal_error, candidate.milliseconds)):
            cost = self.face_milliseconds + result.milliseconds
            if cost <= max_cost:
                front.append(result)
                max_cost = MAX_COST_RATIO * cost
        return front[:MAX_PARETO_ROUTES][::-1]

    def as_dict(self) -> dict[str, Any]:
        """Return the output of `compare --json`."""
        front = self.find_pareto_front()
        routes = [
            {
                "name": result.name,
                **vars(result),
                "route": result.route.model_dump(mode="json", include={"descriptor", "reducers", "matcher"}),
                "rank_one": result.rank_one.rate,
                "rank_one_interval": [result.rank_one.low, result.rank_one.high],
                "rank_one_counts": [result.rank_one.count, result.rank_one.total],
                "trade_off": result in front,
            }
            for result in self.routes
        ]
        return {name: value for name, value in vars(self).items() if name != "by_descriptor"} | {"routes": routes}


@limit_to_one_thread
def compare_routes(
    samples: Sequence[Sample],
    routes: Sequence[RouteConfig],
    detector: str,
    *,
    protocol: str = "unseen",
    enrolled: int | None = None,
    sweep: bool = True,
    seed: int = 0,
    progress: Progress = SILENT_PROGRESS,
) -> GridResult:
    """Fit and measure each of `routes` on the faces that `detector` finds in `samples`, reporting to `progress`.

    `protocol` is a key of `PROTOCOLS`, and `enrolled` is as in `build_enrolment_trials`. With `sweep`, each
    descriptor's best route is measured again with fewer dimensions. `seed` seeds the folds and the sampling. Raise
    `InvalidDataset` if there are too few faces.
    """
    views = sorted({View(route.get_descriptor_specs()[0]) for route in routes})
    extractor = Extractor(ExtractorConfig(detector, views))
    features = extract_sample_features(samples, extractor, views, progress=progress)
    progress.print_skipped(features.unreadable)
    if not features.has_face.any():
        raise InvalidDataset("no face was found in any photo")
    folds = PROTOCOLS[protocol](build_enrolment_trials(features, enrolled), seed)
    costs = measure_costs(extractor, {}, features)
    measure_route = partial(_measure_route, folds=folds, costs=costs, seed=seed)

    by_descriptor: dict[str, list[RouteResult]] = {}
    for route in progress.track_items(routes, len(routes), "Comparing routes"):
        result = measure_route(route)
        by_descriptor.setdefault(result.descriptor, []).append(result)
    for results in by_descriptor.values():
        results.sort(key=RouteResult.get_sort_key)
    if sweep:
        for results in progress.track_items(by_descriptor.values(), len(by_descriptor), "Removing dimensions"):
            results.extend(_sweep_dimensions(results[0], measure_route))
    return GridResult(
        protocol=protocol,
        detector=detector,
        people=count_subjects(features.samples),
        photos=len(features),
        without_face=int((~features.has_face).sum()),
        face_milliseconds=costs.face,
        by_descriptor=by_descriptor,
    )


def _sweep_dimensions(best: RouteResult, measure_route: Callable[[RouteConfig], RouteResult]) -> list[RouteResult]:
    # PCA yields no more dimensions than it has photos, so the sweep starts from the number that it actually yields.
    full = measure_route(set_dimensions(best.route, best.dimensions))
    results = [replace(full, removed=0.0)]
    for fraction in REMOVED_FRACTIONS:
        dimensions = max(1, round((1 - fraction) * full.dimensions))
        results.append(replace(measure_route(set_dimensions(best.route, dimensions)), removed=fraction))
    return results


def _measure_route(route: RouteConfig, folds: Sequence[Fold], costs: Costs, seed: int) -> RouteResult:
    view = View(route.get_descriptor_specs()[0])
    # All folds have the same features.
    subject_ids = folds[0].trials.subject_ids
    vectors = folds[0].trials.features.descriptors[view]
    equal_error_rates = []
    rank_one_masks = []
    probe_subjects = []
    widths = []
    for fold in folds:
        trials = fold.trials
        rows = fold.fitting_rows
        scorer = fit_scorer("compared", route, vectors[rows], subject_ids[rows], np.ones(len(rows), bool), seed)
        probes = scorer.compute_embeddings(vectors)
        templates = scorer.compute_embeddings(vectors, trials.templates)
        pairs = sample_pairs(trials, partial(_score_tile, scorer, probes, templates, trials), seed)
        weights = pairs.weights * _get_counted_mask(pairs, trials)
        equal_error_rates.append(compute_equal_error_rate(pairs.values[0], pairs.genuine, weights))
        rank_one_masks.append(_get_rank_one_mask(pairs))
        probe_subjects.append(subject_ids[pairs.probes[pairs.genuine]])
        # The last column of an embedding is its cohort mean.
        widths.append((probes.shape[1] - 1, templates.shape[1] - 1))

    subjects = np.concatenate(probe_subjects)
    bootstrap = SubjectBootstrap(trials.subject_count, seed)
    rank_one = compute_bootstrap_rate(
        np.concatenate(rank_one_masks), subjects, subjects, np.ones(len(subjects)), bootstrap
    )
    dimensions, template_width = min(widths)
    return RouteResult(
        route=route,
        removed=None,
        dimensions=dimensions,
        equal_error=mean(equal_error_rates),
        rank_one=rank_one,
        milliseconds=costs.descriptors[view.descriptor] + _time_scoring(scorer, vectors[rows[:1]], templates[:1]),
        bytes=FLOAT32_BYTES * template_width,
    )


def _score_tile(
    scorer: Scorer, probes: Array, templates: Array, trials: Trials, rows: Array, columns: Array
) -> tuple[Array, Array]:
    """Score a tile for `sample_pairs`. Each probe's best pair is exempt from sampling, so rank-1 accuracy is exact."""
    scores = scorer.compute_scores(probes[rows], templates[columns])
    has_face = trials.features.has_face
    is_valid = has_face[rows, None] & has_face[trials.first_rows[columns]] & np.isfinite(scores)
    scores = np.where(is_valid, scores, FAILURE_SCORE)
    return scores[None], is_valid & (scores == scores.max(axis=1, keepdims=True))


def _get_counted_mask(pairs: Pairs, trials: Trials) -> Array:
    """Return the pairs that count. A photo without a face counts as a false reject, but never as a true reject."""
    has_face = trials.features.has_face
    return pairs.genuine | (has_face[pairs.probes] & has_face[trials.first_rows[pairs.templates]])


def _get_rank_one_mask(pairs: Pairs) -> Array:
    """Return, for each genuine pair, whether it scores strictly higher than all impostor pairs of its probe."""
    max_impostor_scores = np.full(pairs.probes.max() + 1, FAILURE_SCORE)
    np.maximum.at(max_impostor_scores, pairs.probes[~pairs.genuine], pairs.values[0, ~pairs.genuine])
    return pairs.values[0, pairs.genuine] > max_impostor_scores[pairs.probes[pairs.genuine]]


def _time_scoring(scorer: Scorer, vector: Array, template: Array) -> float:
    """Return the median milliseconds to reduce one descriptor `vector` and score it against one `template`."""
    seconds = timeit.repeat(
        lambda: scorer.compute_scores(scorer.compute_embeddings(vector), template), number=1, repeat=TIMED_PHOTO_COUNT
    )
    return 1000 * median(seconds)

"""Score the pairs of many trials, and run a cascade on the stored scores.

Millions of comparisons are reduced to a weighted sample. It contains every genuine pair, every impostor pair near or
above a threshold, and a random sample of the other impostor pairs.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from faceroute.arrays import Array
from faceroute.calibration.model import Evidence
from faceroute.recognizers.route import Route, RouteFeatures
from faceroute.selector.cascade import Cascade, CascadeRun
from faceroute.training.trials import Trials

IMPOSTOR_SAMPLE_SIZE = 300_000
MAX_PAIRS_PER_TILE = 500_000
MAX_TEMPLATES_PER_TILE = 3000
CASCADE_BATCH_SIZE = 4096
# The thresholds at the highest FMR lie above this z-score, so training retains every impostor pair that reaches it.
MIN_RETAINED_Z_SCORE = 1.9

#: Takes P probe rows and T template indices. Returns K x P x T values, and a P x T mask of the pairs that are exempt
#: from sampling.
TileScorer = Callable[[Array, Array], tuple[Array, Array]]


class PreparedRoute(NamedTuple):
    """A route with its features of every probe and every template of some trials."""

    route: Route
    probes: RouteFeatures
    templates: RouteFeatures


PreparedRoutes = Mapping[str, PreparedRoute]


@dataclass(frozen=True)
class Pairs:
    """A weighted sample of comparisons. The last axis of every array is the pair."""

    #: Row indices in the trials' features.
    probes: Array
    #: Indices in the trials' templates.
    templates: Array
    genuine: Array
    #: The number of comparisons that each pair represents.
    weights: Array
    #: K x pairs.
    values: Array

    def __len__(self) -> int:
        return len(self.probes)

    def __getitem__(self, selection: Array | slice) -> "Pairs":
        return Pairs(*(array[..., selection] for array in vars(self).values()))

    def replace_weights(self, weights: Array) -> "Pairs":
        return replace(self, weights=weights)

    def subsample_pairs(self, max_count: int, seed: int, importance: Array | float = 1.0) -> "Pairs":
        """Return at most about `max_count` pairs, reweighted to represent the same comparisons.

        A pair is drawn with a probability proportional to its weight times `importance`, using `seed`.
        """
        if len(self) <= max_count:
            return self
        priorities = self.weights * importance
        probabilities = np.minimum(1, max_count * priorities / priorities.sum())
        is_drawn = np.random.default_rng(seed).random(len(self)) < probabilities
        return self[is_drawn].replace_weights(self.weights[is_drawn] / probabilities[is_drawn])


def sample_pairs(
    trials: Trials, score_tile: TileScorer, seed: int = 0, impostor_sample_size: int = IMPOSTOR_SAMPLE_SIZE
) -> Pairs:
    """Score `trials` with `score_tile`, and return a weighted sample of the pairs.

    It has all genuine pairs, the comparable pairs that `score_tile` exempts, and about `impostor_sample_size` others,
    drawn with `seed`. A photo is never compared with a template that contains a copy of it.
    """
    random = np.random.default_rng(seed)
    pair_count = sum(len(probes) * len(templates) for probes, templates in trials.blocks)
    probability = min(1.0, impostor_sample_size / max(1, pair_count))
    _, photo_ids = np.unique(trials.features.content_hashes, return_inverse=True)
    membership = _build_membership_matrix(trials, photo_ids)
    chunks = []
    non_exempt_count = 0
    for probes, templates in _iterate_tiles(trials):
        values, is_exempt = score_tile(probes, templates)
        genuine = trials.subject_ids[probes, None] == trials.subject_ids[trials.first_rows[templates]]
        is_valid = ~membership[photo_ids[probes]][:, templates].toarray()
        is_exempt = (is_exempt & trials.get_comparable_mask(probes[:, None], templates)) | genuine
        non_exempt_count += int((is_valid & ~is_exempt).sum())
        is_drawn = random.random(is_valid.shape, np.float32) < probability
        rows, columns = np.nonzero(is_valid & (is_exempt | is_drawn))
        chunks.append(
            (
                probes[rows],
                templates[columns],
                genuine[rows, columns],
                is_exempt[rows, columns],
                values[:, rows, columns],
            )
        )
    probes, templates, genuine, is_exempt, values = (
        np.concatenate(arrays, axis=-1) for arrays in zip(*chunks, strict=True)
    )
    sampled_weight = non_exempt_count / max(1, (~is_exempt).sum())
    return Pairs(probes, templates, genuine, np.where(is_exempt, 1.0, sampled_weight), values)


def _build_membership_matrix(trials: Trials, photo_ids: Array) -> sparse.csr_array:
    """Return a photos x templates matrix that is true where the template contains the photo."""
    rows = photo_ids[np.concatenate(trials.templates)]
    columns = np.repeat(np.arange(len(trials.templates)), trials.template_sizes)
    shape = (photo_ids.max() + 1, len(trials.templates))
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _iterate_tiles(trials: Trials) -> Iterator[tuple[Array, Array]]:
    for probes, templates in trials.blocks:
        for columns in np.array_split(templates, math.ceil(len(templates) / MAX_TEMPLATES_PER_TILE)):
            tile_count = min(len(probes), 1 + len(probes) * len(columns) // MAX_PAIRS_PER_TILE)
            for rows in np.array_split(probes, tile_count):
                yield rows, columns


@dataclass(frozen=True)
class ScoredTrials:
    """Trials with their sampled pairs. `pairs.values` has two rows for each of `routes`: the z-score, then the LLR."""

    trials: Trials
    routes: list[str]
    pairs: Pairs

    def get_evidence(self, route: str, rows: Array | slice = slice(None)) -> Evidence:
        """Return the z-scores and LLRs of `route` for the pairs `rows`."""
        index = 2 * self.routes.index(route)
        return Evidence(self.pairs.values[index, rows], self.pairs.values[index + 1, rows])

    def select_comparable(self) -> "ScoredTrials":
        """Return a copy with only the pairs of `Trials.get_comparable_mask`."""
        return replace(self, pairs=self.pairs[self.trials.get_comparable_mask(self.pairs.probes, self.pairs.templates)])

    def run_cascade(self, cascade: Cascade) -> Iterator[CascadeRun]:
        """Run `cascade` on the stored scores, and yield the finished run of each batch of pairs, in order."""
        for start in range(0, max(1, len(self.pairs)), CASCADE_BATCH_SIZE):
            batch = ScoredTrials(self.trials, self.routes, self.pairs[start : start + CASCADE_BATCH_SIZE])
            run = CascadeRun(cascade, self.trials.build_selector_inputs(batch.pairs.probes, batch.pairs.templates))
            for route_name, rows in run.iterate_routes():
                run.add_evidence(batch.get_evidence(route_name, rows))
            yield run


def prepare_route(trials: Trials, route: Route) -> PreparedRoute:
    """Return `route` with its features of the probes and templates of `trials`."""
    return PreparedRoute(route, *trials.compute_route_features(route))


def prepare_routes(trials: Trials, routes: Mapping[str, Route]) -> dict[str, PreparedRoute]:
    """Return each of `routes` prepared for `trials`, by name."""
    return {name: prepare_route(trials, route) for name, route in routes.items()}


def score_trials(
    trials: Trials,
    prepared: PreparedRoutes,
    retained_z_scores: Mapping[str, float],
    seed: int = 0,
    impostor_sample_size: int = IMPOSTOR_SAMPLE_SIZE,
) -> ScoredTrials:
    """Score `trials` with every route of `prepared`, and sample the pairs as `sample_pairs` does.

    An impostor pair is exempt from sampling if any route's z-score reaches that route's `retained_z_scores`.
    """
    cutoffs = np.array([retained_z_scores.get(name, np.inf) for name in prepared])[:, None, None]

    # Consecutive tiles have the same templates, and copying those would cost as much as comparing them.
    @lru_cache(maxsize=1)
    def select_templates(index_bytes: bytes) -> list[RouteFeatures]:
        return [templates[np.frombuffer(index_bytes, np.intp)] for _, _, templates in prepared.values()]

    def score_tile(probe_rows: Array, template_rows: Array) -> tuple[Array, Array]:
        values = np.empty((2 * len(prepared), len(probe_rows), len(template_rows)), np.float32)
        templates = select_templates(template_rows.tobytes())
        for index, (route, probes, _) in enumerate(prepared.values()):
            evidence = route.compute_evidence(probes[probe_rows], templates[index])
            values[2 * index] = evidence.z_score
            values[2 * index + 1] = evidence.llr
        return values, np.logical_or.reduce(values[::2] >= cutoffs)

    return ScoredTrials(trials, list(prepared), sample_pairs(trials, score_tile, seed, impostor_sample_size))

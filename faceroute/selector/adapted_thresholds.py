"""Thresholds adapted to a gallery: each route's offset from the bundle's, estimated on the enrolled subjects."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.adaptation import (
    ImpostorTail,
    compute_normal_thresholds,
    estimate_common_level,
    exclude_outliers,
    find_isolated_pairs,
    find_subgroups,
    get_duplicate_threshold,
    get_max_threshold,
    select_distinct,
)
from faceroute.calibration.intervals import SubjectBootstrap
from faceroute.errors import UnsupportedRate
from faceroute.selector.cascade import (
    RATES,
    Plan,
    RouteThresholds,
    build_cascade_plan,
    build_single_route_plan,
    find_strongest_route,
)

MEASURED_RATES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5)
#: No threshold falls under the bundle's own for this many times the target FMR, whatever the subjects' scores are.
MAX_RELAXATION_FACTOR = 10
#: The key of the whole cascade in `AdaptedThresholds.shifts`.
CASCADE = ""
#: Fewer distinct faces than this give no usable estimate of the impostor scores.
MIN_DISTINCT_SUBJECTS = 10


@dataclass(frozen=True)
class AdaptedThresholds:
    """The offsets at several FMRs. The field names are stored as JSON in the database, so they must not change."""

    rates: list[float] = field(default_factory=list)
    #: For each of `rates`, by `CASCADE` or the name of a route that decides alone: each route's shift, as a z-score.
    shifts: list[dict[str, dict[str, float]]] = field(default_factory=list)
    #: For each of `rates`, how many comparisons among the subjects the adapted cascade would accept.
    false_matches: list[int] = field(default_factory=list)
    #: The number of distinct subjects that were compared.
    people: int = 0
    #: For each of `rates`, the accepted and the total comparisons within the most similar subgroup, if one was found.
    subgroup_false_matches: list[list[int]] = field(default_factory=list)

    @classmethod
    def from_scores(
        cls,
        z_scores: Mapping[str, Array],
        thresholds: Mapping[str, RouteThresholds],
        bundle_fmr: float,
        fitted_routes: Collection[str],
        links: Array | None = None,
        is_sample: bool = False,
    ) -> Self:
        """Measure the shifts from each route's subjects x subjects `z_scores`, at `MEASURED_RATES` and `bundle_fmr`.

        `links` is a boolean matrix of the pairs that are known to show one face. No threshold falls where a route in
        `fitted_routes` may accept, nor if the subjects are only a sample (`is_sample`), which can miss a subgroup.
        With fewer than `MIN_DISTINCT_SUBJECTS` distinct faces, nothing is shifted and `people` is 0.
        """
        strongest = find_strongest_route(thresholds)
        assert strongest
        strictest_rate = thresholds[strongest].strictest_rate
        duplicate_threshold = get_duplicate_threshold(
            thresholds[strongest].get_threshold(strictest_rate), strictest_rate
        )
        is_duplicate = z_scores[strongest] >= duplicate_threshold
        distinct = select_distinct(is_duplicate if links is None else is_duplicate | links)
        if len(distinct) < MIN_DISTINCT_SUBJECTS:
            return cls()
        z_scores = {name: scores[np.ix_(distinct, distinct)] for name, scores in z_scores.items()}
        rates = sorted({*MEASURED_RATES, min(bundle_fmr, MEASURED_RATES[0])}, reverse=True)
        impostors = _ImpostorScores(
            z_scores, thresholds, strongest, rates, list(thresholds) if is_sample else fitted_routes
        )

        shifts = []
        false_matches = []
        subgroup_false_matches = []
        for rate in rates:
            by_plan = {}
            looser_rate = min(RATES[0], MAX_RELAXATION_FACTOR * rate)
            is_accepted = np.zeros(z_scores[strongest].shape, bool)
            for name in z_scores:
                with suppress(UnsupportedRate):
                    plan = build_single_route_plan(thresholds, rate, [name])
                    loosest = build_single_route_plan(thresholds, looser_rate, [name])
                    by_plan[name] = impostors.compute_shifts(plan, loosest, rate)
            with suppress(UnsupportedRate):
                plan = build_cascade_plan(thresholds, rate)
                by_plan[CASCADE] = impostors.compute_shifts(plan, build_cascade_plan(thresholds, looser_rate), rate)
                is_accepted = _compute_excess(z_scores, _apply_offsets(plan, by_plan[CASCADE])) >= 0
            shifts.append(by_plan)
            false_matches.append(int(is_accepted.sum() - is_accepted.trace()))
            subgroup_false_matches.append(impostors.count_subgroup_matches(is_accepted))
        return cls(rates, shifts, false_matches, len(distinct), subgroup_false_matches)

    def adjust_plan(self, plan: Plan, rate: float, single_route: bool) -> Plan:
        """Return `plan` with the offsets for the FMR `rate`. Between two measured rates, the higher offset applies.

        `single_route` means that each route of `plan` decides alone.
        """
        measured = list(zip(self.rates, self.shifts, strict=True))
        looser = [shifts for measured_rate, shifts in measured if measured_rate >= rate]
        stricter = [shifts for measured_rate, shifts in measured if measured_rate <= rate]
        neighbours = [*looser[-1:], *stricter[:1]]
        offsets = {}
        for name in plan.routes:
            key = name if single_route else CASCADE
            offsets[name] = max((shifts.get(key, {}).get(name, 0) for shifts in neighbours), default=0)
        return _apply_offsets(plan, offsets)


class _ImpostorScores:
    """The z-scores among distinct subjects, and the estimates that all plans share.

    An increase follows the typical subjects only, so that a few planted faces cannot cause one. A decrease must hold
    for all subjects.
    """

    def __init__(
        self,
        z_scores: Mapping[str, Array],
        thresholds: Mapping[str, RouteThresholds],
        strongest: str,
        rates: list[float],
        never_lowered: Collection[str],
    ) -> None:
        self._z_scores = z_scores
        self._thresholds = thresholds
        self._strongest = strongest
        self._rates = rates
        self._never_lowered = never_lowered
        scores = z_scores[strongest]
        self._bootstrap = SubjectBootstrap(len(scores))
        typical = select_distinct(find_isolated_pairs(scores, thresholds[strongest].get_threshold(RATES[0])))
        if len(typical) < MIN_DISTINCT_SUBJECTS:
            typical = np.arange(len(scores))
        typical = typical[exclude_outliers(scores[np.ix_(typical, typical)])]
        self._typical_pairs = np.ix_(typical, typical)
        self._typical = {name: route_scores[self._typical_pairs] for name, route_scores in z_scores.items()}
        self._subgroups = find_subgroups(self._typical[strongest])
        self._common_level = estimate_common_level(self._typical[strongest])
        self._single_route_tails = {
            name: (
                ImpostorTail.from_excess(self._typical[name], rates[0]),
                ImpostorTail.from_excess(z_scores[name], rates[0]),
            )
            for name in z_scores
        }
        self._min_shifts = {name: self._estimate_min_shifts(name) for name in z_scores}

    def compute_shifts(self, plan: Plan, loosest: Plan, rate: float) -> dict[str, float]:
        """Return the shift of each route that can accept in `plan`. None falls under its threshold in `loosest`."""
        accepting = {name: accept for name, accept in zip(plan.routes, plan.accept, strict=True) if accept < math.inf}
        observed, bounded = self._estimate_common_shifts(plan, rate)
        may_fall = not any(name in self._never_lowered for name in accepting)
        common = 0.0
        if observed > 0:
            common = observed
        elif may_fall:
            common = min(0, bounded)
        lowest = dict(zip(loosest.routes, loosest.accept, strict=True))
        shifts = {
            name: max(common, self._min_shifts[name][rate], min(0, lowest.get(name, accept) - accept))
            for name, accept in accepting.items()
        }
        # An earlier route that does not accept escalates, so only the last one's threshold can lock users out. A weak
        # route that was requested alone has no bound, since it may need a larger rise to keep its rate.
        last = plan.routes[-1]
        if last == self._strongest or len(plan.routes) > 1:
            max_shift = get_max_threshold(accepting[last], rate, self._common_level) - accepting[last]
            shifts[last] = min(shifts[last], max_shift)
        return shifts

    def count_subgroup_matches(self, is_accepted: Array) -> list[int]:
        """Return the accepted and the total comparisons in the subgroup with the highest rate; [] without subgroups."""
        typical = is_accepted[self._typical_pairs]
        selections = [typical[subgroup.pair_counts > 0] for subgroup in self._subgroups]
        counts = [[int(selection.sum()), len(selection)] for selection in selections]
        return max(counts, key=lambda count: count[0] / count[1], default=[])

    def _estimate_common_shifts(self, plan: Plan, rate: float) -> tuple[float, float]:
        """Return the shift of all routes at which the typical subjects meet `rate`, and its upper bound on all."""
        if len(plan.routes) == 1:
            typical_tail, full_tail = self._single_route_tails[plan.routes[0]]
            offset = plan.accept[0]
        else:
            excess = _compute_excess(self._z_scores, plan)
            typical_tail = ImpostorTail.from_excess(excess[self._typical_pairs], rate)
            full_tail = ImpostorTail.from_excess(excess, rate)
            offset = 0
        return typical_tail.compute_observed_offset(rate) - offset, full_tail.compute_offset_bound(
            rate, self._bootstrap
        ) - offset

    def _estimate_min_shifts(self, name: str) -> dict[float, float]:
        """Return by rate the least shift that the route needs, on all subjects and on each subgroup.

        A subgroup is small, so its estimate is noisy. It stops a fall, but a rise follows it less one standard error.
        """
        scores = self._typical[name]
        shipped = np.array([self._thresholds[name].get_threshold(rate) for rate in self._rates])
        shifts = [compute_normal_thresholds(scores, self._rates) - shipped]
        for subgroup in self._subgroups:
            shifts.append(np.minimum(0, subgroup.estimate_thresholds(scores, self._rates) - shipped))
            shifts.append(subgroup.estimate_thresholds(scores, self._rates, standard_errors=-1) - shipped)
        return dict(zip(self._rates, np.max(shifts, axis=0).tolist(), strict=True))


def _compute_excess(z_scores: Mapping[str, Array], plan: Plan) -> Array:
    """Return, for each comparison, the most by which any route's z-score exceeds its threshold in `plan`."""
    return np.max([z_scores[name] - accept for name, accept in zip(plan.routes, plan.accept, strict=True)], axis=0)


def _apply_offsets(plan: Plan, offsets: Mapping[str, float]) -> Plan:
    accept = tuple(threshold + offsets.get(name, 0) for name, threshold in zip(plan.routes, plan.accept, strict=True))
    return replace(plan, accept=accept)

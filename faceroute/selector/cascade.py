"""The cascade: each route's thresholds at a target FMR, and the escalation from one route to the next.

The target bounds the probability that any route would accept an impostor if all routes saw every probe. So it holds
however an impostor influences the routing. The code works on arrays, so that it serves one verification and an
evaluation of millions alike.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.model import LLR_LIMIT, Evidence
from faceroute.errors import UnknownRoute, UnsupportedRate
from faceroute.selector.decision import reaches_threshold
from faceroute.selector.model import is_easy
from faceroute.selector.policy import RoutingPolicy

#: The FMRs at which a bundle stores thresholds, from loose to strict.
RATES = np.logspace(-2, -5, 61)
_NEGATED_RATES = (-RATES).tolist()


@dataclass(frozen=True)
class RouteThresholds:
    """The calibrated thresholds of one route."""

    #: For each of `RATES`, the z-score from which the route accepts. It is infinite where the data were insufficient.
    thresholds: Array
    #: At or under this LLR, the route rejects without escalating.
    reject_llr: float
    #: The fraction of the target FMR that the route may use when a stronger route follows it.
    fmr_fraction: float
    #: The number of subjects that the thresholds were fitted on.
    subject_count: int
    #: Like `thresholds`, but fitted for all routes together and indexed by the FMR of the whole cascade. Routes mostly
    #: accept the same impostors, so these are lower than separate budgets allow. Infinite where not measured.
    joint: Array = field(default_factory=lambda: np.full(len(RATES), np.inf))
    #: Replaces `reject_llr`, if it is higher, for comparisons that satisfy `is_easy`.
    easy_reject_llr: float = -math.inf

    @cached_property
    def strictest_rate(self) -> float:
        """The lowest FMR for which the route has a threshold, or 1 if it has none."""
        return float(RATES[np.isfinite(self.thresholds)].min(initial=1.0))

    def get_threshold(self, rate: float) -> float:
        """Return the z-score from which the route alone accepts at the FMR `rate`, or infinity if there is none."""
        return look_up_threshold(self.thresholds, rate)

    def apply_offset(self, offset: float) -> "RouteThresholds":
        """Return a copy whose acceptance thresholds are higher by the z-score `offset`."""
        return replace(self, thresholds=self.thresholds + offset, joint=self.joint + offset)


@dataclass(frozen=True)
class Plan:
    """The routes of a cascade from weak to strong, with their thresholds at one target FMR."""

    routes: tuple[str, ...]
    #: The z-score from which each route accepts.
    accept: tuple[float, ...]
    #: The LLR up to which each route rejects. A route with an infinite value decides every comparison that reaches it.
    reject: tuple[float, ...]
    #: By route, a higher `reject` for comparisons that satisfy `is_easy`.
    easy_reject: Mapping[str, float] = field(default_factory=dict)


def find_strongest_route(thresholds: Mapping[str, RouteThresholds], fmr: float = RATES[0]) -> str | None:
    """Return the last route in `thresholds` that can decide alone at `fmr`, or None if no route can.

    The default `fmr` is the loosest stored rate, at which every route that can decide alone has a threshold.
    """
    for name in reversed(list(thresholds)):
        if thresholds[name].get_threshold(fmr) < math.inf:
            return name
    return None


def build_cascade_plan(
    thresholds: Mapping[str, RouteThresholds], fmr: float, suspended_routes: Collection[str] = ()
) -> Plan:
    """Return the plan that divides `fmr` among the routes. Raises `UnsupportedRate` if no plan can meet it.

    `suspended_routes` are skipped, and their part of the FMR stays unused. The last route is never skipped.
    """
    plan = _build_full_plan(thresholds, fmr)
    indices = [
        index for index, name in enumerate(plan.routes) if name not in suspended_routes or name == plan.routes[-1]
    ]
    routes = tuple(plan.routes[index] for index in indices)
    return Plan(
        routes,
        accept=tuple(plan.accept[index] for index in indices),
        reject=tuple(plan.reject[index] for index in indices),
        easy_reject={name: thresholds[name].easy_reject_llr for name in routes},
    )


def _build_full_plan(thresholds: Mapping[str, RouteThresholds], fmr: float) -> Plan:
    """Use the joint thresholds if there are any. Otherwise each route stays within its fraction of `fmr`.

    The cascade then ends at the strongest route that has a threshold for the FMR that the earlier ones leave.
    """
    _validate_fmr(fmr)
    names = tuple(thresholds)
    if look_up_threshold(thresholds[names[-1]].joint, fmr) < math.inf:
        accept = [look_up_threshold(thresholds[name].joint, fmr) for name in names]
        reject = [thresholds[name].reject_llr for name in names[:-1]]
        return Plan(names, tuple(accept), (*reject, math.inf))
    # If no final route has a threshold for what the earlier ones leave, it gets all of `fmr` and they get none.
    for early_fmr in (fmr, 0.0):
        for route_count in range(len(names), 0, -1):
            *early_routes, final_route = (thresholds[name] for name in names[:route_count])
            accept = [route.get_threshold(early_fmr * route.fmr_fraction) for route in early_routes]
            used_fraction = sum(
                route.fmr_fraction
                for route, threshold in zip(early_routes, accept, strict=True)
                if threshold < math.inf
            )
            final_threshold = final_route.get_threshold(fmr * (1 - used_fraction))
            if final_threshold < math.inf:
                reject = [route.reject_llr for route in early_routes]
                return Plan(names[:route_count], (*accept, final_threshold), (*reject, math.inf))
    best_calibrated = min(thresholds.values(), key=lambda route: route.strictest_rate)
    raise _create_unsupported_error("this bundle", best_calibrated, fmr)


def build_single_route_plan(thresholds: Mapping[str, RouteThresholds], fmr: float, routes: Collection[str]) -> Plan:
    """Return a plan in which each of `routes` decides alone, with all of `fmr`.

    Raises `UnknownRoute`, or `UnsupportedRate` if one of them has no threshold at `fmr`.
    """
    _validate_fmr(fmr)
    for name in routes:
        if name not in thresholds:
            raise UnknownRoute(f"there is no route {name!r} in this bundle; it has {', '.join(thresholds)}")
        if thresholds[name].get_threshold(fmr) == math.inf:
            raise _create_unsupported_error(f"route {name}", thresholds[name], fmr)
    names = tuple(name for name in thresholds if name in routes)
    return Plan(names, tuple(thresholds[name].get_threshold(fmr) for name in names), (math.inf,) * len(names))


def look_up_threshold(curve: Array, rate: float) -> float:
    """Return the threshold for `rate` from `curve`, which has one for each of `RATES`. It rounds to the stricter."""
    index = bisect_left(_NEGATED_RATES, -rate * (1 + 1e-9))
    return float(curve[index]) if index < len(RATES) else math.inf


def _validate_fmr(fmr: float) -> None:
    if not 0 < fmr < 1:
        raise UnsupportedRate(f"fmr must be a rate between 0 and 1, such as 0.001; it is {fmr!r}")


def _create_unsupported_error(description: str, route: RouteThresholds, fmr: float) -> UnsupportedRate:
    # The number of impostor comparisons grows with the square of the number of subjects.
    if route.strictest_rate < 1:
        required_count = route.subject_count * math.sqrt(route.strictest_rate / fmr)
        supported = f"down to {route.strictest_rate:.1e}"
    else:
        required_count = math.sqrt(3 / fmr)
        supported = "for no rate"
    suffix = f"; no bundle stores thresholds under {RATES[-1]:g}" if fmr < RATES[-1] else ""
    return UnsupportedRate(
        f"{description} does not support a false-match rate of {fmr:g}: its {route.subject_count:,} calibration "
        f"subjects give evidence {supported}. That rate needs about {required_count:,.0f} calibration subjects, "
        f"{max(1, required_count - route.subject_count):,.0f} more{suffix}"
    )


@dataclass(frozen=True)
class Cascade:
    """The thresholds of a sequence of routes, and the policy that selects among them."""

    plan: Plan
    policy: RoutingPolicy


class CascadeRun:
    """The state of N comparisons on their way through a cascade. Every array has one row for each comparison.

    The caller scores the rows that `iterate_routes` yields, and passes each route's scores to `add_evidence`.
    """

    def __init__(self, cascade: Cascade, inputs: Array) -> None:
        """Select the routes for each of the N rows of selector `inputs`."""
        count = len(inputs)
        self._plan = cascade.plan
        self._inputs = inputs
        self._route_index = 0
        self._rows = np.arange(0)
        #: N x routes: which routes have run or are still to run.
        self.route_mask = cascade.policy.select_routes(inputs)
        #: The index, in the plan's routes, of the latest route that ran; then its scores, threshold and verdict.
        self.route_index = np.zeros(count, np.intp)
        self.z_score = np.zeros(count)
        self.llr = np.zeros(count)
        self.threshold = np.full(count, np.inf)
        self.accepted = np.zeros(count, bool)

    @property
    def is_finished(self) -> bool:
        """Whether no comparison escalates beyond the current route."""
        return not self.route_mask[:, self._route_index + 1 :].any()

    def iterate_routes(self) -> Iterator[tuple[str, Array]]:
        """Yield the name of each route that some comparisons reach, with the indices of those comparisons."""
        for index, route_name in enumerate(self._plan.routes):
            rows = self.route_mask[:, index].nonzero()[0]
            if len(rows):
                self._route_index = index
                self._rows = rows
                yield route_name, rows

    def add_evidence(self, evidence: Evidence) -> None:
        """Take the current route's `evidence` for its rows. The comparisons that it decides do not escalate."""
        index = self._route_index
        rows = self._rows
        accepted, decided = apply_route_thresholds(self._plan, index, evidence, self._inputs[rows])
        self.route_index[rows] = index
        self.z_score[rows] = evidence.z_score
        self.llr[rows] = np.fmax(evidence.llr, -LLR_LIMIT)
        self.threshold[rows] = self._plan.accept[index]
        self.accepted[rows] = accepted
        self.route_mask[rows[decided], index + 1 :] = False


def apply_route_thresholds(plan: Plan, index: int, evidence: Evidence, inputs: Array) -> tuple[Array, Array]:
    """Return masks of the comparisons that the route at `index` accepts, and of those that it decides either way.

    `evidence` and the selector `inputs` have one row for each comparison.
    """
    accepted = reaches_threshold(evidence.z_score, plan.accept[index])
    decided = accepted | (evidence.llr <= plan.reject[index])
    easy_reject_llr = plan.easy_reject.get(plan.routes[index], -math.inf)
    if easy_reject_llr > -math.inf and not decided.all():
        decided |= (evidence.llr <= easy_reject_llr) & is_easy(inputs)
    return accepted, decided

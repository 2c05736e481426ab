"""Routing policies, which select the routes for a comparison, and the measured costs that they weigh."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, product
from typing import Any, Protocol

import numpy as np

from faceroute.arrays import Array
from faceroute.quality.vector import MEASURES
from faceroute.recognizers.contracts import View
from faceroute.selector.model import DECIDED_OUTPUT, FALSE_EARLY_REJECT_OUTPUT, NOT_ACCEPTED_OUTPUT, Forest

#: The assumed fraction of attempts that are genuine.
GENUINE_PRIOR = 0.75


class RoutingPolicy(Protocol):
    def select_routes(self, inputs: Array) -> Array:
        """Return an N x routes mask of the routes to run in order, for N rows of `build_selector_inputs`."""


class MinExpectedLossPolicy:
    """Selects the chain of routes with the lowest expected loss in milliseconds.

    A chain may end at any route, so the forest determines which route is the strongest for a given quality.
    """

    def __init__(
        self,
        forest: Forest,
        forest_routes: Sequence[str],
        routes: Sequence[str],
        estimate_cost: Callable[[list[str]], float],
        error_cost: float,
    ) -> None:
        """Precompute the cost of every chain of `routes`, which are some of the `forest_routes` that `forest` covers.

        `estimate_cost` returns the milliseconds of a list of routes, and `error_cost` is that of a false reject.
        """
        self._error_cost = GENUINE_PRIOR * error_cost
        route_indices = [forest_routes.index(route) for route in routes]
        outputs = np.arange(len(forest.priors)).reshape(3, -1)[:, route_indices]
        is_useful = _find_undominated_routes(forest, outputs, [estimate_cost([route]) for route in routes])
        routes = list(compress(routes, is_useful))
        self._forest = forest.select_outputs(outputs[:, is_useful].ravel())
        columns = np.arange(3 * len(routes)).reshape(3, -1)
        self._decided_columns = columns[DECIDED_OUTPUT]
        self._not_accepted_columns = columns[NOT_ACCEPTED_OUTPUT]
        self._early_reject_columns = columns[FALSE_EARLY_REJECT_OUTPUT]

        # Each row is one non-empty subset of the useful routes.
        chains = np.array(list(product((False, True), repeat=len(routes)))[1:])
        self._masks = np.zeros((len(chains), len(is_useful)), bool)
        self._masks[:, is_useful] = chains
        marginal_costs = np.zeros(chains.shape, np.float32)
        for chain, chain_costs in zip(chains, marginal_costs, strict=True):
            chain_routes = list(compress(routes, chain))
            chain_costs[chain] = np.diff([estimate_cost(chain_routes[:end]) for end in range(len(chain_routes) + 1)])
        self._total_costs = marginal_costs.sum(axis=1)
        self._escalation_costs = marginal_costs[:, 1:]
        self._chains = chains.astype(np.float32)
        # A route can reject early only if another follows it in the chain.
        remaining_counts = self._chains[:, ::-1].cumsum(axis=1)[:, ::-1]
        self._can_reject_early = self._chains * (remaining_counts > 1)

    def select_routes(self, inputs: Array) -> Array:
        probabilities = self._forest.predict_probabilities(inputs)
        # A route decides nearly all that a weaker one would, so a step is reached if the best earlier step fails.
        decided = probabilities[:, None, self._decided_columns[:-1]] * self._chains[:, :-1]
        decided_earlier = np.maximum.accumulate(decided, axis=2)
        milliseconds = self._total_costs - (decided_earlier * self._escalation_costs).sum(axis=2)
        # The routes' failures to accept are neither nested nor independent, so the geometric mean of both is used.
        log_not_accepted = np.log(probabilities[:, None, self._not_accepted_columns] + 1e-9) * self._chains
        not_accepted = np.exp((log_not_accepted.min(axis=2) + log_not_accepted.sum(axis=2)) / 2)
        rejected_early = probabilities[:, self._early_reject_columns] @ self._can_reject_early.T
        losses = milliseconds + self._error_cost * (not_accepted + rejected_early)
        return self._masks[losses.argmin(axis=1)]


def _find_undominated_routes(forest: Forest, outputs: Array, costs: Sequence[float]) -> Array:
    """Return a mask without each route that a later one beats in cost and in both priors. That saves tree lookups."""
    utilities = np.column_stack(
        [forest.priors[outputs[DECIDED_OUTPUT]], -forest.priors[outputs[NOT_ACCEPTED_OUTPUT]], np.negative(costs)]
    )
    return np.array([not (utilities[index + 1 :] > row).all(axis=1).any() for index, row in enumerate(utilities)])


class FixedRangesPolicy:
    """Selects one route, by the first rule whose ranges contain the probe's quality (Kumar, Agrawal and Sharma).

    If no rule applies, it selects the last route.
    """

    def __init__(
        self, rules: Sequence[Mapping[str, Any]], routes: Sequence[str], measures: Sequence[str] = MEASURES
    ) -> None:
        self._measures = measures
        self._rules = [rule for rule in rules if rule["route"] in routes]
        self._routes = list(routes)

    def select_routes(self, inputs: Array) -> Array:
        route_indices = np.full(len(inputs), len(self._routes) - 1)
        for rule in reversed(self._rules):
            is_in_range = np.ones(len(inputs), bool)
            for measure, (minimum, maximum) in rule["within"].items():
                values = inputs[:, self._measures.index(measure)]
                is_in_range &= (minimum <= values) & (values <= maximum)
            route_indices[is_in_range] = self._routes.index(rule["route"])
        return route_indices[:, None] == np.arange(len(self._routes))


@dataclass(frozen=True)
class Costs:
    """Milliseconds on one core for one probe against a stored template. The field names are the keys of costs.json."""

    #: Decoding, detection, alignment and quality estimation, which every probe needs.
    face: float
    #: Detecting the landmarks again for the flipped crop.
    second_view: float
    descriptors: dict[str, float]
    #: By route, from descriptors to evidence.
    scoring: dict[str, float]
    #: One trial of each treatment. `face` includes none.
    treatments: dict[str, float] = field(default_factory=dict)

    def sum_route_costs(self, routes: Sequence[str], views: Mapping[str, Iterable[View]]) -> float:
        """Return the milliseconds for all `routes` on one probe. `views` lists each route's; shared ones count once."""
        needed_views = sorted({view for route in routes for view in views[route]})
        descriptor_cost = sum(self.descriptors[view.descriptor] for view in needed_views)
        flipping_cost = self.second_view if any(view.mirrored for view in needed_views) else 0
        return descriptor_cost + flipping_cost + sum(self.scoring[route] for route in routes)

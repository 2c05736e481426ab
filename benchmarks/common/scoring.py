"""Score probes against templates with every route of a bundle."""

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.selector.cascade import Plan
from faceroute.selector.decision import reaches_threshold
from faceroute.training.trials import Trials


class AllRoutesScorer:
    """Compares rows of `trials.features` with templates of `trials`, on every route of `bundle`.

    `faceroute.evaluation` reports what the selector decides. This class ignores the selector, to give an upper bound
    on the accepts that holds for any choice of routes.
    """

    def __init__(self, bundle: Bundle, trials: Trials) -> None:
        self._routes = bundle.routes
        self._features = {name: trials.compute_route_features(route) for name, route in bundle.routes.items()}

    def compute_z_scores(self, probe_rows: Array, template_indices: Array) -> dict[str, Array]:
        """Return a probes x templates array of z-scores for each route."""
        return {
            name: self._routes[name].compute_evidence(probes[probe_rows], templates[template_indices]).z_score
            for name, (probes, templates) in self._features.items()
        }

    def compute_accept_mask(self, plan: Plan, probe_rows: Array, template_indices: Array) -> Array:
        """Return a probes x templates mask of the pairs that at least one route of `plan` accepts."""
        z_scores = self.compute_z_scores(probe_rows, template_indices)
        accepted = np.zeros((len(probe_rows), len(template_indices)), bool)
        for name, threshold in zip(plan.routes, plan.accept, strict=True):
            accepted |= reaches_threshold(z_scores[name], threshold)
        return accepted

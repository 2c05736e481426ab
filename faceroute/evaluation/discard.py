"""Error-versus-discard curves: how well each quality measure predicts a route's errors (Schlett et al. 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faceroute.arrays import Array
from faceroute.evaluation.protocols import Attempts

INITIAL_ERROR_RATE = 0.05
MAX_DISCARDED_FRACTION = 0.2
MIN_GENUINE_PAIRS = 20
# For these measures a value near zero is best. For the others, higher is better.
BEST_NEAR_ZERO = (
    "pose",
    "yaw",
    "pitch",
    "roll",
    "tilt",
    "noise",
    "clipping",
    "clutter",
    "blocking",
    "occlusion",
    "mesh_pose",
    "mesh_yaw",
    "mesh_pitch",
)


@dataclass(frozen=True)
class DiscardCurve:
    """The error rate among the remaining pairs after each fraction of the lowest-quality pairs is discarded."""

    discarded_fractions: Array
    error_rates: Array

    @property
    def relative_area(self) -> float:
        """The area under the curve, relative to discarding at random. Below 1, the measure predicts errors."""
        random_area = self.error_rates[0] * self.discarded_fractions[-1]
        return float(np.trapezoid(self.error_rates, self.discarded_fractions) / random_area)


def compute_error_versus_discard(quality: Array, errors: Array) -> DiscardCurve:
    """Return the curve of the mask `errors` when pairs are discarded in increasing order of `quality`."""
    fractions = np.linspace(0, MAX_DISCARDED_FRACTION, 21)
    # Pairs of equal quality are discarded together, because the measure cannot distinguish them.
    error_rates = [errors[quality >= np.quantile(quality, fraction)].mean() for fraction in fractions]
    return DiscardCurve(fractions, np.array(error_rates))


def compute_discard_curves(attempts: Attempts, measures: Sequence[str]) -> dict[str, dict[str, DiscardCurve]]:
    """Return the curves of `attempts` by measure and then by route, or no curves if there are too few genuine pairs.

    `measures` names all columns of the quality vector. The lowest-scoring `INITIAL_ERROR_RATE` of the genuine pairs
    count as errors. The quality of a pair is the worse of its probe's and its template's.
    """
    rows = np.flatnonzero(attempts.pairs.genuine & attempts.has_faces)
    if len(rows) < MIN_GENUINE_PAIRS:
        return {}
    errors_by_route = {}
    for route in attempts.scored.routes:
        z_scores = attempts.scored.get_evidence(route, rows).z_score
        errors_by_route[route] = z_scores <= np.quantile(z_scores, INITIAL_ERROR_RATE)
    # The selector's inputs start with the probe's quality vector, followed by the template's.
    inputs = attempts.scored.trials.build_selector_inputs(attempts.pairs.probes[rows], attempts.pairs.templates[rows])
    curves = {}
    for column, measure in enumerate(measures):
        values = inputs[:, [column, column + len(measures)]]
        if measure in BEST_NEAR_ZERO:
            values = -np.abs(values)
        quality = values.min(axis=1)
        curves[measure] = {
            route: compute_error_versus_discard(quality, errors) for route, errors in errors_by_route.items()
        }
    return curves

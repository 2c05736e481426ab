"""The decision rule. Verification, identification and evaluation all call it, on scalars or on arrays."""

from enum import IntEnum

import numpy as np

from faceroute.arrays import Array
from faceroute.quality.gate import Gate


class Outcome(IntEnum):
    """What the rule concludes for one comparison. The last two are answered with a retake."""

    MATCH = 0
    NO_MATCH = 1
    #: The score is under the threshold, but the probe is too poor for that to show an impostor.
    INCONCLUSIVE = 2
    #: Neither side is clearly recognisable, so the score has no meaning.
    NOT_COMPARABLE = 3


def reaches_threshold(z_score: Array | float, threshold: Array | float) -> Array:
    """Return whether `z_score` is at least `threshold`. A score that is not finite never is."""
    return np.isfinite(z_score) & (z_score >= threshold)


def decide_outcomes(
    gate: Gate,
    *,
    z_score: Array | float,
    threshold: Array | float,
    llr: Array | float,
    probe_recognisability: Array | float,
    probe_yaw: Array | float,
    reference_recognisability: Array | float,
) -> Array:
    """Return the `Outcome` value of each comparison. The arguments are broadcast against each other.

    `z_score`, `threshold` and the base-10 `llr` are those of the route that decides. `probe_yaw` is in degrees. Quality
    can turn a match or a non-match into a retake, and can never produce a match.
    """
    is_inconclusive = gate.is_rejection_inconclusive(probe_recognisability, probe_yaw, llr)
    rejection = np.where(is_inconclusive, Outcome.INCONCLUSIVE.value, Outcome.NO_MATCH.value)
    outcome = np.where(reaches_threshold(z_score, threshold), Outcome.MATCH.value, rejection)
    is_comparable = gate.is_comparable(probe_recognisability, reference_recognisability)
    return np.where(is_comparable, outcome, Outcome.NOT_COMPARABLE.value)

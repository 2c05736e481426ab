"""Map a route's raw scores to two common scales: a z-score among impostors, and a log-likelihood ratio (LLR).

Two poor photos are similar whoever they show, so the expected impostor score rises as the quality of both sides falls.
No coefficient of a quality covariate is negative. So a poor photo, or an edge device that reports poor quality, can
lower a z-score and can never raise one.
"""

from dataclasses import dataclass

import numpy as np

from faceroute.arrays import Array
from faceroute.quality.vector import RECOGNISABILITY_COLUMN, YAW_COLUMN

#: No data set can support odds beyond a million to one.
LLR_LIMIT = 6.0
# The columns of `build_calibration_inputs`. The cohort mean of each of the route's scorers follows them.
RECOGNISABILITY_INPUT = 0
YAW_INPUT = 1
PHOTO_COUNT_INPUT = 2
FIRST_COHORT_MEAN_INPUT = 3


def build_calibration_inputs(quality: Array) -> Array:
    """Return the N rows that calibration reads, from the N x M `quality` vectors of probes."""
    rows = np.zeros((len(quality), FIRST_COHORT_MEAN_INPUT), np.float32)
    rows[:, RECOGNISABILITY_INPUT] = quality[:, RECOGNISABILITY_COLUMN]
    rows[:, YAW_INPUT] = np.abs(quality[:, YAW_COLUMN])
    return rows


def build_template_inputs(quality: Array) -> Array:
    """Return the one row that calibration reads for a template, from the `quality` vectors of its photos."""
    row = np.add.reduce(build_calibration_inputs(quality)) / len(quality)
    row[PHOTO_COUNT_INPUT] = 1 - 1 / len(quality)
    return row


@dataclass(frozen=True)
class PiecewiseLinearBasis:
    """Maps inputs to covariates. Each basis function reads one input column, and rises from 0 at `start` to 1 at `end`.

    Several functions of one input can represent any monotonic effect. Bundles store the field names.
    """

    columns: Array
    start: Array
    end: Array

    def __call__(self, inputs: Array) -> Array:
        """Return a row of covariates for each row of `inputs`, starting with a constant 1."""
        rows = np.ones((len(inputs), 1 + len(self.columns)), np.float32)
        rows[:, 1:] = np.minimum(np.maximum((inputs[:, self.columns] - self.start) / (self.end - self.start), 0), 1)
        return rows


@dataclass(frozen=True)
class Evidence:
    """Calibrated scores, as two arrays of one shape with an entry for each comparison."""

    #: Standard deviations above the impostor scores of this quality. Acceptance thresholds are on this scale.
    z_score: Array
    #: The base-10 log-likelihood ratio.
    llr: Array


@dataclass(frozen=True)
class Calibration:
    """The fitted mapping from one route's raw scores to `Evidence`. Bundles store the field names."""

    #: The standard deviation of raw impostor scores.
    scale: Array
    #: The expected impostor score is `probe_covariates @ location @ reference_covariates`, in units of `scale`.
    location: Array
    #: The LLR is two linear segments that meet at zero. These are the log-slopes below and above that point, its
    #: z-score, and the lowest value that the LLR can approach.
    odds: Array
    #: Two rows of coefficients, for the probe's covariates and the reference's, that change the log-slope below zero.
    #: A low score is weaker evidence for a poor photo than for a good one; evidence for a match ignores quality.
    doubt: Array

    def compute_evidence(self, scores: Array, probe_covariates: Array, reference_covariates: Array) -> Evidence:
        """Calibrate P x R raw `scores`, given a row of covariates for each of the P probes and R references."""
        z_scores = scores / self.scale - probe_covariates @ self.location @ reference_covariates.T
        log_slope_below, log_slope_above, zero_crossing, min_llr = self.odds.tolist()
        probe_terms = (probe_covariates @ self.doubt[0])[:, None]
        log_slope_below = log_slope_below + probe_terms + reference_covariates @ self.doubt[1]
        slopes = np.exp(np.where(z_scores < zero_crossing, log_slope_below, log_slope_above))
        return Evidence(z_scores, soft_clip_llr(slopes * (z_scores - zero_crossing), min_llr))


def soft_clip_llr(llr: Array, min_llr: float) -> Array:
    """Compress `llr` monotonically into the range from `min_llr` to `LLR_LIMIT`. Moderate values barely change."""
    fractions_of_limit = np.maximum(llr / min_llr, llr / LLR_LIMIT)
    return llr / np.sqrt(np.sqrt(1 + np.square(np.square(fractions_of_limit))))

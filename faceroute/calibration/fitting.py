"""Fit a calibration to weighted comparisons: coefficients, fusion weights and thresholds. Serving never imports it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, ndtri

from faceroute.arrays import Array
from faceroute.calibration.intervals import ZERO_ERROR_UPPER_BOUND, SubjectBootstrap

#: The width, in standard deviations, over which the quantile loss is smoothed.
SMOOTHING_WIDTH = 0.1
# The ridge penalties are divided by the number of subjects, so that a fit to few stays near its initial value.
LOCATION_PENALTY = 1.0
SLOPE_PENALTY = 1.0
#: About one genuine attempt in a thousand has no similarity at all, because of a wrong face or a wrong file.
MIN_LLR = -3.0
FUSION_WEIGHT_GRID = (0, 0.05, 0.1, 0.2, 0.4, 0.7, 1, 1.5, 2.5, 5)

#: However many photos two subjects have, they count for at most this many independent trials in each direction.
TRIALS_PER_PAIR = 10
#: A set of comparisons can estimate a threshold only at an FMR that allows this many false matches among them.
MIN_ERROR_COUNT = 30
MAX_CANDIDATE_THRESHOLDS = 400
#: `supports_target_fmr` assumes the best case. A reliable estimate needs this many times as many trials.
SAMPLE_SIZE_MARGIN = 4


@dataclass(frozen=True)
class CovariatePairs:
    """The covariates of both sides of N comparisons, and the weight of each comparison."""

    probes: Array
    references: Array
    weights: Array
    subject_count: int

    def predict_impostor_scores(self, location: Array) -> Array:
        """Return the expected impostor score of each comparison under the coefficients `location`."""
        return np.einsum("nk,nk->n", self.probes @ location.astype(np.float32), self.references)


def compute_weighted_quantile(values: Array, weights: Array, fraction: float) -> float:
    """Return the smallest of `values` at which the cumulative `weights` reach `fraction` of their total."""
    return float(np.quantile(values, fraction, weights=weights, method="inverted_cdf"))


def estimate_impostor_scale(scores: Array, weights: Array) -> float:
    """Return the standard deviation of a normal distribution with the upper tail of `scores`, where thresholds lie."""
    spread = compute_weighted_quantile(scores, weights, 0.99) - compute_weighted_quantile(scores, weights, 0.5)
    return max(1e-6, spread / float(ndtri(0.99)))


def fit_location(
    excess: Array, pairs: CovariatePairs, rates: Array | float, lower_bounds: Array, upper_bounds: Array
) -> Array:
    """Return `Calibration.location`, by quantile regression, so that only the fraction `rates` of impostors exceed it.

    `excess` is each pair's score above the threshold for good photos, in standard deviations. Each coefficient stays
    between its entries in `lower_bounds` and `upper_bounds`.
    """
    weights = pairs.weights / pairs.weights.sum()
    penalty = LOCATION_PENALTY / pairs.subject_count

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        location = parameters.reshape(lower_bounds.shape)
        expected = pairs.predict_impostor_scores(location)
        offsets = location - lower_bounds
        residuals = (excess - expected) / SMOOTHING_WIDTH
        loss = weights @ (expected + SMOOTHING_WIDTH * np.logaddexp(0, residuals) / rates)
        derivatives = weights * (1 - expit(residuals) / rates)
        gradient = (pairs.probes * derivatives[:, None]).T @ pairs.references + penalty * offsets
        return loss + penalty * (offsets**2).sum() / 2, gradient.ravel()

    bounds = Bounds(lower_bounds.ravel(), upper_bounds.ravel())
    return _minimize_loss(compute_loss, lower_bounds.ravel(), bounds).reshape(lower_bounds.shape)


def fit_log_odds(z_scores: Array, genuine: Array, pairs: CovariatePairs) -> tuple[Array, Array]:
    """Return `Calibration.odds` and `Calibration.doubt`, by logistic regression of the mask `genuine` on `z_scores`.

    The genuine and the impostor `pairs` must have equal total weight.
    """
    weights = pairs.weights / pairs.weights.sum()
    signs = np.where(genuine, 1, -1) * math.log(10)
    covariates = np.hstack([pairs.probes[:, 1:], pairs.references[:, 1:]])
    penalty = SLOPE_PENALTY / pairs.subject_count

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        log_slope_below, log_slope_above, zero_crossing = parameters[:3]
        coefficients = parameters[3:]
        is_below = z_scores < zero_crossing
        slopes = np.exp(np.where(is_below, log_slope_below + covariates @ coefficients, log_slope_above))
        llr = slopes * (z_scores - zero_crossing)
        derivatives = -weights * signs * expit(-signs * llr)
        odds_gradient = [derivatives @ (llr * is_below), derivatives @ (llr * ~is_below), -derivatives @ slopes]
        coefficient_gradient = (derivatives * llr * is_below) @ covariates + penalty * coefficients
        loss = weights @ np.logaddexp(0, -signs * llr) + penalty * (coefficients @ coefficients) / 2
        return loss, np.append(odds_gradient, coefficient_gradient)

    # The bounds keep the odds finite where the genuine and impostor scores of a few subjects do not overlap.
    lower_bounds, upper_bounds = np.transpose([(-3, 1), (-3, 1), (0, 6), *[(-2, 2)] * covariates.shape[1]])
    initial = np.append([0, 0, 2.5], np.zeros(covariates.shape[1]))
    fitted = _minimize_loss(compute_loss, initial, Bounds(lower_bounds, upper_bounds))
    return np.append(fitted[:3], MIN_LLR), np.insert(fitted[3:].reshape(2, -1), 0, 0, axis=1)


def fit_fusion(scores: Array, genuine: Array, weights: Array, sources: Array, rate: float) -> Array:
    """Return a weight for each row of the scorers x pairs `scores`. The weights sum to one.

    They minimize the false rejects at the threshold that meets the FMR `rate` on every data source. They do not depend
    on quality, or a caller could shift them to the scorer that favours an impostor.
    """
    impostor_rows = [np.flatnonzero(~genuine & (sources == source)) for source in np.unique(sources[~genuine])]

    def count_false_rejects(fusion_weights: Array) -> float:
        fused = fusion_weights @ scores
        threshold = max(compute_weighted_quantile(fused[rows], weights[rows], 1 - rate) for rows in impostor_rows)
        # A soft count still ranks the candidates where no genuine pair is rejected.
        deficit = (threshold - fused[genuine]) / estimate_impostor_scale(fused[~genuine], weights[~genuine])
        return float(weights[genuine] @ expit(2 * deficit))

    best = np.ones(len(scores))
    for index in range(len(scores) - 1):
        candidates = [np.where(np.arange(len(best)) == index, weight, best) for weight in FUSION_WEIGHT_GRID]
        best = min(candidates, key=count_false_rejects)
    return best / best.sum()


def _minimize_loss(compute_loss: Callable[[Array], tuple[float, Array]], initial: Array, bounds: Bounds) -> Array:
    options = {"maxiter": 200, "ftol": 1e-7}
    return minimize(compute_loss, initial, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


def supports_target_fmr(subject_count: int, rate: float) -> bool:
    """Return whether `subject_count` subjects could support the FMR `rate`, with `TRIALS_PER_PAIR` trials per pair."""
    return subject_count * (subject_count - 1) * TRIALS_PER_PAIR * rate >= ZERO_ERROR_UPPER_BOUND


def fit_thresholds(
    scores: Array,
    subject_indices: tuple[Array, Array],
    weights: Array,
    rates: Array,
    confidence: float,
    bootstrap: SubjectBootstrap,
) -> Array:
    """Return, for each of `rates`, the lowest threshold at which the FMR's upper `confidence` bound meets it.

    `scores` are impostor scores, `subject_indices` holds the two subjects of each, and `weights` the number of
    comparisons that each represents. A score at or above a threshold is accepted. A threshold is infinite where the
    comparisons are too few to support its rate.
    """
    first, second = subject_indices
    total_weight = weights.sum()
    if total_weight * rates.max() < ZERO_ERROR_UPPER_BOUND:
        return np.full(len(rates), np.inf)
    order = np.argsort(-scores, kind="stable")
    accepted_weights = np.append(0, weights[order].cumsum())
    # Each candidate threshold is the number of highest scores that it accepts.
    max_rank = min(int(np.searchsorted(accepted_weights, total_weight * rates.max())), len(scores) - 1)
    ranks = np.unique(np.geomspace(1, max_rank + 1, MAX_CANDIDATE_THRESHOLDS).round().astype(int) - 1)
    increments = np.split(order[: ranks[-1]], ranks[:-1])
    errors = np.cumsum([bootstrap.sum_weights(first[rows], second[rows], weights[rows]) for rows in increments], axis=0)
    resampled_rates = errors / np.maximum(bootstrap.sum_impostor_weights(first, second, weights), 1)
    # With few errors the bootstrap underestimates the variance, so the rule of three is a lower limit.
    min_bounds = (accepted_weights[ranks] + ZERO_ERROR_UPPER_BOUND) / total_weight
    upper_bounds = np.maximum(np.quantile(resampled_rates, confidence, axis=1), min_bounds)
    selected = np.searchsorted(upper_bounds, rates, side="right") - 1
    # Just above the highest score that must be rejected, so that ties with it are rejected too.
    return np.where(selected >= 0, np.nextafter(scores[order[ranks[selected]]], np.inf), np.inf).astype(float)


def estimate_safety_margin(source_thresholds: Sequence[float]) -> float:
    """Return the most by which one data source's threshold exceeds those of all the others.

    `source_thresholds` are the z-scores that each source needs. An unseen source may exceed them by as much again.
    """
    gaps = [threshold - max(np.delete(source_thresholds, index)) for index, threshold in enumerate(source_thresholds)]
    return max(0.0, *gaps)

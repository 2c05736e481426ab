"""Standard metrics of biometric accuracy on weighted pairs.

All arrays have one value per pair. `genuine` is the mask of the genuine pairs, `weights` is the number of comparisons
that each pair represents, and `llr` is a base-10 log-likelihood ratio.
"""

import math
from dataclasses import replace

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.intervals import Rate, SubjectBootstrap, compute_wilson_interval

MIN_PAIRS_PER_RELIABILITY_BIN = 3


def compute_bootstrap_rate(
    errors: Array, probe_subjects: Array, reference_subjects: Array, weights: Array, bootstrap: SubjectBootstrap
) -> Rate:
    """Return the weighted rate of the mask `errors`, with a 95% interval from `bootstrap` over the pairs' subjects.

    The interval always contains the Wilson interval, because a bootstrap has zero variance if there are no errors.
    """
    wilson = compute_wilson_interval(round(weights[errors].sum()), round(weights.sum()))
    if wilson.low is None or wilson.high is None:
        return wilson
    totals = bootstrap.sum_weights(probe_subjects, reference_subjects, weights)
    error_totals = bootstrap.sum_weights(probe_subjects[errors], reference_subjects[errors], weights[errors])
    low, high = np.quantile(error_totals[totals > 0] / totals[totals > 0], [0.025, 0.975]).tolist()
    return replace(wilson, low=min(low, wilson.low), high=max(high, wilson.high))


def count_errors(scores: Array, genuine: Array, weights: Array | None = None) -> tuple[Array, Array, Array]:
    """Return increasing thresholds, and the weighted counts of false matches and of false rejects at each.

    The first threshold accepts all `scores`, the last rejects all, and the others lie midway between distinct scores.
    """
    if weights is None:
        weights = np.ones(len(scores))
    distinct_scores, indices = np.unique(scores, return_inverse=True)
    false_rejects = np.r_[0, np.bincount(indices, weights * genuine).cumsum()]
    true_rejects = np.r_[0, np.bincount(indices, weights * ~genuine).cumsum()]
    midpoints = (distinct_scores[1:] + distinct_scores[:-1]) / 2
    thresholds = np.r_[distinct_scores[0] - 1, midpoints, distinct_scores[-1]]
    return thresholds, true_rejects[-1] - true_rejects, false_rejects


def compute_equal_error_rate(scores: Array, genuine: Array, weights: Array) -> float:
    """Return the minimum, over all thresholds on `scores`, of the larger of the FMR and the false reject rate."""
    _, false_matches, false_rejects = count_errors(scores, genuine, weights)
    return float(np.maximum(false_matches / false_matches[0], false_rejects / false_rejects[-1]).min())


def compute_fold_accuracy(scores: Array, genuine: Array, folds: Array) -> float:
    """Return the mean accuracy over `folds`, each at the threshold on `scores` that is best on all other folds."""
    accuracies = []
    for fold in np.unique(folds):
        in_fold = folds == fold
        thresholds, false_matches, false_rejects = count_errors(scores[~in_fold], genuine[~in_fold])
        threshold = thresholds[(false_matches + false_rejects).argmin()]
        accuracies.append(np.mean((scores[in_fold] > threshold) == genuine[in_fold]))
    return float(np.mean(accuracies))


def balance_class_weights(genuine: Array, weights: Array) -> Array:
    """Return `weights` scaled to sum to 1, with equal totals for the `genuine` pairs and the impostor pairs."""
    balanced = weights / np.bincount(genuine, weights, minlength=2)[genuine.astype(int)]
    return balanced / (balanced.sum() or 1)


def compute_cllr(llr: Array, genuine: Array, weights: Array) -> float | None:
    """Return the cost of `llr` in bits (Brümmer and du Preez 2006), or None unless both classes are present.

    A perfect system costs 0, and one that always gives an LLR of zero costs 1.
    """
    if genuine.all() or not genuine.any():
        return None
    losses = np.logaddexp(0, np.where(genuine, -llr, llr) * math.log(10)) / math.log(2)
    return float(balance_class_weights(genuine, weights) @ losses)


def compute_reliability(llr: Array, genuine: Array, weights: Array) -> tuple[Array, Array]:
    """Return the mean of `llr` and the observed log-likelihood ratio in bins of width 0.5.

    A bin is omitted unless it has `MIN_PAIRS_PER_RELIABILITY_BIN` pairs of each class.
    """
    balanced = balance_class_weights(genuine, weights)
    bin_ids = np.round(llr * 2)
    predicted = []
    observed = []
    for bin_id in np.unique(bin_ids):
        in_bin = bin_ids == bin_id
        genuine_weights = balanced[in_bin & genuine]
        impostor_weights = balanced[in_bin & ~genuine]
        if min(len(genuine_weights), len(impostor_weights)) >= MIN_PAIRS_PER_RELIABILITY_BIN:
            predicted.append(np.average(llr[in_bin], weights=balanced[in_bin]))
            observed.append(math.log10(genuine_weights.sum() / impostor_weights.sum()))
    return np.array(predicted), np.array(observed)


def compute_weighted_mean(values: Array, weights: Array) -> float | None:
    """Return the mean of `values` under `weights`, or None if all weights are zero."""
    return float(values @ weights / weights.sum()) if weights.any() else None

"""Confidence intervals for error rates: Wilson's for independent trials, and a bootstrap over subjects."""

import math
from dataclasses import dataclass

import numpy as np

from faceroute.arrays import Array

#: The rule of three: zero errors in N trials bound the rate by 3 / N, with 95% confidence.
ZERO_ERROR_UPPER_BOUND = 3
RESAMPLE_COUNT = 200
PAIR_BATCH_SIZE = 20_000


@dataclass(frozen=True)
class Rate:
    """`count` of `total`, with a confidence interval. All three figures are None when `total` is zero."""

    count: int
    total: int
    rate: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.rate is None or self.low is None or self.high is None:
            return "-"
        return f"{format_percent(self.rate)} ({format_percent(self.low)} to {format_percent(self.high)})"


def format_percent(rate: float) -> str:
    """Return the fraction `rate` as a percentage, with more decimals for a small value."""
    decimals = 0
    if 0 < rate < 1:
        decimals = 3 if rate < 0.01 else 2
    return f"{100 * rate:.{decimals}f}%"


def compute_wilson_interval(count: int, total: int, z_score: float = 1.96) -> Rate:
    """Return Wilson's score interval for `count` events in `total` independent trials. The default is 95%."""
    if not total:
        return Rate(0, 0)
    z_squared = z_score**2
    centre = (count + z_squared / 2) / (total + z_squared)
    half_width = z_score * math.sqrt(count * (total - count) / total + z_squared / 4) / (total + z_squared)
    rate = count / total
    low = min(rate, max(0.0, centre - half_width))
    high = max(rate, min(1.0, centre + half_width))
    return Rate(count, total, rate, low, high)


class SubjectBootstrap:
    """Resamples subjects instead of comparisons, because the errors on one subject's photos are correlated.

    In every method, `first` and `second` are the indices of the two subjects of each pair.
    """

    def __init__(self, subject_count: int, seed: int = 0) -> None:
        probabilities = np.full(subject_count, 1 / subject_count)
        draws = np.random.default_rng(seed).multinomial(subject_count, probabilities, RESAMPLE_COUNT)
        #: Subjects x resamples: how often each subject was drawn.
        self.draws = np.ascontiguousarray(draws.T, np.float32)

    def compute_pair_draws(self, first: Array, second: Array) -> Array:
        """Return pairs x resamples counts: the product of both subjects' counts, or for a genuine pair its one's."""
        return self.draws[first] * np.where((first == second)[:, None], np.float32(1), self.draws[second])

    def sum_weights(self, first: Array, second: Array, weights: Array) -> Array:
        """Return the total of the pairs' `weights` in each resample."""
        totals = np.zeros(RESAMPLE_COUNT)
        for start in range(0, len(weights), PAIR_BATCH_SIZE):
            batch = slice(start, start + PAIR_BATCH_SIZE)
            totals += weights[batch].astype(np.float32) @ self.compute_pair_draws(first[batch], second[batch])
        return totals

    def sum_impostor_weights(self, first: Array, second: Array, weights: Array) -> Array:
        """Approximate `sum_weights`, much faster, for impostor pairs that cover nearly all pairs of subjects."""
        first_weights = np.bincount(first, weights, len(self.draws))
        second_weights = np.bincount(second, weights, len(self.draws))
        # A subject is never paired with themselves, however often they were drawn.
        diagonal = first_weights * second_weights
        totals = (first_weights @ self.draws) * (second_weights @ self.draws) - diagonal @ self.draws**2
        return totals * weights.sum() / max(weights.sum() ** 2 - diagonal.sum(), 1e-9)

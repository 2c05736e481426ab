"""Estimate the impostor score distribution among a gallery's subjects, from which its thresholds are adapted.

Every score matrix here is subjects x subjects: one photo of each subject against every template. Its diagonal is
ignored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.intervals import ZERO_ERROR_UPPER_BOUND, SubjectBootstrap

CONFIDENCE = 0.95
#: At most this fraction of the subjects are excluded as outliers, or `MIN_OUTLIER_LIMIT` of them if that is more.
MAX_OUTLIER_FRACTION = 0.1
MIN_OUTLIER_LIMIT = 3
#: This many pairs may match without raising a threshold. They may be twins, or two poor enrolments of one subject.
TOLERATED_PAIRS = 2
#: An outlier is in more than a third of the most similar pairs. At least this many pairs are examined.
MIN_SIMILAR_PAIR_COUNT = 12
#: Two ids evidently show one face if they match at this false-match rate.
DUPLICATE_FMR = 1e-5
#: Two ids may show one face if their z-score exceeds all other z-scores of both by this margin.
ISOLATION_MARGIN = 1.5
#: Subgroups are sought at these fractions of the subjects, with at least this many in each half of a random split.
SUBGROUP_FRACTIONS = (0.05, 0.1, 0.2)
MIN_SUBGROUP_HALF = 6
MIN_SUBJECTS_FOR_SUBGROUPS = 48
SPLIT_COUNT = 10
CLUSTERING_ITERATIONS = 3
#: A threshold rises at most to the one for an FMR this many times stricter.
MAX_RISE_FACTOR = 10
#: The same limit where all subjects score high.
MAX_COMMON_RISE_FACTOR = 300
#: The quantile of the subjects' median impostor scores that counts as common to all of them.
COMMON_LEVEL_QUANTILE = 0.1


def get_normal_threshold(rate: float) -> float:
    """Return the z-score that a fraction `rate` of standard normal scores exceeds."""
    return -NormalDist().inv_cdf(rate)


def get_duplicate_threshold(threshold: float, rate: float) -> float:
    """Return the z-score for `DUPLICATE_FMR`, extrapolated from a route's `threshold` at its strictest `rate`."""
    return get_normal_threshold(DUPLICATE_FMR) + max(0.0, threshold - get_normal_threshold(rate))


def select_distinct(is_duplicate: Array) -> Array:
    """Return the indices of one id per face, given a boolean subjects x subjects matrix of duplicate pairs.

    An id is dropped only for a duplicate that is kept, so a chain of pairs does not collapse into one subject.
    """
    is_duplicate = is_duplicate | is_duplicate.T
    is_kept = np.zeros(len(is_duplicate), bool)
    for index, row in enumerate(is_duplicate):
        is_kept[index] = not (row & is_kept).any()
    return np.flatnonzero(is_kept)


def find_isolated_pairs(z_scores: Array, threshold: float) -> Array:
    """Return a boolean matrix of the pairs that reach `threshold` while neither id resembles any third.

    They are twins or duplicates with a poor photo, and say nothing about other subjects' impostors.
    """
    symmetric = np.maximum(z_scores, z_scores.T)
    np.fill_diagonal(symmetric, -np.inf)
    second_best = np.partition(symmetric, -2, axis=1)[:, -2]
    return (symmetric >= threshold) & (symmetric >= np.maximum.outer(second_best, second_best) + ISOLATION_MARGIN)


@dataclass(frozen=True)
class Subgroup:
    """The `subject_count` subjects who resemble each other most."""

    subject_count: int
    #: Subjects x subjects: in how many random splits each pair was selected.
    pair_counts: Array

    def estimate_thresholds(self, z_scores: Array, rates: Sequence[float], standard_errors: float = 0) -> list[float]:
        """Return the subgroup's threshold for each of `rates`, with its spread moved by `standard_errors`."""
        relative_error = 1 / math.sqrt(math.comb(self.subject_count, 2))
        scores = np.repeat(z_scores.ravel(), self.pair_counts.ravel())
        return fit_normal_thresholds(scores, rates, 1 + standard_errors * relative_error)


def find_subgroups(z_scores: Array) -> list[Subgroup]:
    """Return the most similar subgroup of each size, the smallest first.

    The densest cluster is found in a random half of the subjects, and its members are then selected in the other half
    by their scores against it. So no pair is selected for its own score, and the selected pairs estimate the
    subgroup's impostor scores without bias. The list is empty under `MIN_SUBJECTS_FOR_SUBGROUPS` subjects.
    """
    subject_count = len(z_scores)
    if subject_count < MIN_SUBJECTS_FOR_SUBGROUPS:
        return []
    symmetric = ((z_scores + z_scores.T) / 2).astype(np.float32)
    np.fill_diagonal(symmetric, np.median(symmetric))
    sizes = {max(MIN_SUBGROUP_HALF, round(fraction * subject_count / 2)) for fraction in SUBGROUP_FRACTIONS}
    generator = np.random.default_rng(0)
    subgroups = []
    for size in sorted(sizes):
        counts = np.zeros(z_scores.shape, np.intp)
        for _ in range(SPLIT_COUNT):
            halves = np.array_split(generator.permutation(subject_count), 2)
            for training, held_out in (halves, halves[::-1]):
                cluster = training[_find_densest_cluster(symmetric[np.ix_(training, training)], size)]
                members = held_out[np.argsort(symmetric[np.ix_(held_out, cluster)].sum(axis=1))[-size:]]
                counts[np.ix_(members, members)] += 1
        np.fill_diagonal(counts, 0)
        subgroups.append(Subgroup(2 * size, counts))
    return subgroups


def _find_densest_cluster(similarity: Array, size: int) -> Array:
    """Return the indices of `size` subjects with a high mean similarity, by mean shift from every subject."""
    affinity = similarity
    for _ in range(CLUSTERING_ITERATIONS):
        members = np.argpartition(affinity, -size, axis=1)[:, -size:]
        membership = np.zeros_like(similarity)
        np.put_along_axis(membership, members, 1, axis=1)
        affinity = membership @ similarity
    return members[(affinity * membership).sum(axis=1).argmax()]


def estimate_common_level(z_scores: Array) -> float:
    """Return the median impostor z-score that nearly every subject reaches, or 0 if that is negative."""
    subject_count = len(z_scores)
    by_subject = z_scores[~np.eye(subject_count, dtype=bool)].reshape(subject_count, -1)
    return max(0.0, float(np.quantile(np.median(by_subject, axis=1), COMMON_LEVEL_QUANTILE)))


def get_max_threshold(bundle_threshold: float, rate: float, common_level: float) -> float:
    """Return the z-score above which no gallery may raise `bundle_threshold`, the shipped one for `rate`.

    Scores among imported subjects say nothing about the genuine scores of the others, so they justify a bounded rise
    only. A `common_level` comes from the camera or the population, lifts genuine scores too, and extends the bound.
    """
    ceiling = min(
        get_normal_threshold(rate / MAX_RISE_FACTOR) + common_level, get_normal_threshold(rate / MAX_COMMON_RISE_FACTOR)
    )
    return ceiling + max(0.0, bundle_threshold - get_normal_threshold(rate))


def exclude_outliers(z_scores: Array) -> Array:
    """Return the indices of the subjects to keep. A face made to resemble everyone must not raise the threshold."""
    subject_count = len(z_scores)
    is_kept = np.ones(subject_count, bool)
    pair_scores = np.triu(np.maximum(z_scores, z_scores.T), 1)
    pair_count = max(MIN_SIMILAR_PAIR_COUNT, subject_count // 4)
    for _ in range(max(MIN_OUTLIER_LIMIT, int(MAX_OUTLIER_FRACTION * subject_count))):
        top_pairs = np.argpartition(pair_scores, -pair_count, axis=None)[-pair_count:]
        occurrences = np.bincount(np.concatenate(np.unravel_index(top_pairs, pair_scores.shape)))
        if occurrences.max() <= pair_count / 3:
            break
        outlier = occurrences.argmax()
        is_kept[outlier] = False
        pair_scores[outlier] = 0
        pair_scores[:, outlier] = 0
    return np.flatnonzero(is_kept)


def compute_normal_thresholds(z_scores: Array, rates: Sequence[float]) -> list[float]:
    """Return the threshold for each of `rates` if the impostor scores were normal. Twenty subjects show no tail.

    The spread is that of the upper half, so that a face which resembles no other has no effect. It is widened for few
    subjects, because the estimate is noisy, and a low one adds more false matches than a high one removes.
    """
    return fit_normal_thresholds(z_scores[~np.eye(len(z_scores), dtype=bool)], rates, 1 + 1 / len(z_scores))


def fit_normal_thresholds(impostor_scores: Array, rates: Sequence[float], spread_factor: float = 1) -> list[float]:
    """Return the threshold for each of `rates`, from the median and `spread_factor` times the upper spread."""
    median = float(np.median(impostor_scores))
    spread = math.sqrt(np.mean(np.square(impostor_scores[impostor_scores >= median] - median))) * spread_factor
    return [median + spread * get_normal_threshold(rate) for rate in rates]


@dataclass(frozen=True)
class ImpostorTail:
    """The largest excesses of an impostor score over its threshold, in descending order, with the subjects of each.

    Two subjects are compared once in each direction, and count as one pair.
    """

    excesses: Array
    first: Array
    second: Array
    subject_count: int

    @classmethod
    def from_excess(cls, excess: Array, loosest_rate: float) -> "ImpostorTail":
        """Keep enough of the matrix `excess` to estimate offsets at the FMR `loosest_rate` and at stricter ones."""
        subject_count = len(excess)
        values = np.where(np.eye(subject_count, dtype=bool), -np.inf, excess).ravel()
        length = 2 * TOLERATED_PAIRS + 1 + math.ceil(loosest_rate * subject_count * (subject_count - 1))
        indices = np.argpartition(-values, length)[:length]
        indices = indices[np.argsort(-values[indices])]
        return cls(values[indices], indices // subject_count, indices % subject_count, subject_count)

    @property
    def pair_count(self) -> int:
        return self.subject_count * (self.subject_count - 1) // 2

    def compute_observed_offset(self, rate: float) -> float:
        """Return the threshold offset at which these subjects meet the FMR `rate`."""
        return self._get_rejecting_offset(int(2 * max(TOLERATED_PAIRS, rate * self.pair_count)))

    def compute_offset_bound(self, rate: float, bootstrap: SubjectBootstrap) -> float:
        """Return the offset at which their population meets `rate` with `CONFIDENCE`; infinity if they are too few."""
        max_errors = int(2 * (rate * self.pair_count - ZERO_ERROR_UPPER_BOUND))
        if max_errors < 0:
            return math.inf
        errors = bootstrap.compute_pair_draws(self.first[:max_errors], self.second[:max_errors]).cumsum(axis=0)
        attempts = self.subject_count**2 - np.square(bootstrap.draws).sum(axis=0)
        upper_bounds = np.quantile(errors / attempts, CONFIDENCE, axis=1)
        return self._get_rejecting_offset(int(np.count_nonzero(upper_bounds <= rate)))

    def _get_rejecting_offset(self, rank: int) -> float:
        """Return the smallest offset that rejects the comparison at `rank`."""
        return float(np.nextafter(self.excesses[rank], np.inf))

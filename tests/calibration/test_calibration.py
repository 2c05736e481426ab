"""Threshold fitting and score calibration, on distributions with known parameters."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from faceroute.calibration.fitting import (
    CovariatePairs,
    estimate_impostor_scale,
    estimate_safety_margin,
    fit_fusion,
    fit_location,
    fit_log_odds,
    fit_thresholds,
)
from faceroute.calibration.intervals import SubjectBootstrap, compute_wilson_interval
from faceroute.calibration.model import Calibration
from faceroute.evaluation.metrics import compute_cllr, compute_reliability

SUBJECT_COUNT = 200
PROBE_SUBJECTS, REFERENCE_SUBJECTS = np.nonzero(~np.eye(SUBJECT_COUNT, dtype=bool))
PAIR_COUNT = len(PROBE_SUBJECTS)
TARGET_FMRS = np.array([1e-2, 1e-3])


def fit_all_pair_thresholds(scores, target_fmrs=TARGET_FMRS, seed=0):
    subjects = (PROBE_SUBJECTS, REFERENCE_SUBJECTS)
    bootstrap = SubjectBootstrap(SUBJECT_COUNT, seed)
    return fit_thresholds(scores, subjects, np.ones(PAIR_COUNT), target_fmrs, 0.95, bootstrap)


def generate_pairs(pair_count):
    """Return pairs whose covariates are a constant and a random indicator of low quality."""
    is_low_quality = np.random.default_rng(1).integers(0, 2, (2, pair_count))
    probes, references = np.dstack([np.ones((2, pair_count)), is_low_quality]).astype(np.float32)
    return CovariatePairs(probes, references, np.ones(pair_count), subject_count=100_000)


def generate_labelled_scores():
    """Return pairs, their genuine labels, normal scores with means 3 and 0, and the exact LLR of each score."""
    genuine = np.arange(200_000) % 2 == 0
    scores = np.random.default_rng(3).normal(3.0 * genuine)
    return generate_pairs(200_000), genuine, scores, (3 * scores - 4.5) / np.log(10)


@pytest.mark.parametrize(
    "distribution", [stats.norm(), stats.t(3), stats.expon(), stats.uniform(), stats.binom(3000, 0.2)]
)
def test_thresholds_meet_the_target_fmr_without_being_too_strict(distribution):
    """The binomial distribution has ties."""
    thresholds = [
        fit_all_pair_thresholds(distribution.rvs(PAIR_COUNT, random_state=seed).astype(float), seed=seed)
        for seed in range(10)
    ]
    fmr_ratios = distribution.sf(thresholds) / TARGET_FMRS
    assert (fmr_ratios <= 1).mean() >= 0.95
    assert np.median(fmr_ratios) > 0.4


def test_thresholds_meet_the_target_fmr_for_new_subjects_when_scores_depend_on_the_subject():
    """A bootstrap cannot draw rare subjects who are not in the sample, so its 95% bound covers about 90%."""
    fmr_ratios = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        effects = rng.normal(0, 0.5, SUBJECT_COUNT)
        scores = effects[PROBE_SUBJECTS] + effects[REFERENCE_SUBJECTS] + rng.normal(size=PAIR_COUNT)
        fmr_ratios.append(stats.norm(0, np.sqrt(1.5)).sf(fit_all_pair_thresholds(scores, seed=seed)) / TARGET_FMRS)
    assert (np.array(fmr_ratios) <= 1).mean() >= 0.85
    assert np.max(fmr_ratios) < 1.7


def test_an_fmr_with_too_few_comparisons_has_an_infinite_threshold():
    scores = np.random.default_rng(0).normal(size=PAIR_COUNT)
    supported, unsupported = fit_all_pair_thresholds(scores, np.array([3.1, 2.9]) / PAIR_COUNT)
    assert scores.max() < supported < np.inf
    assert unsupported == np.inf


def test_a_weighted_sample_gives_the_thresholds_of_all_comparisons():
    scores = np.random.default_rng(0).normal(size=PAIR_COUNT)
    is_sampled = (scores > 2) | (np.arange(PAIR_COUNT) % 7 == 0)
    subjects = (PROBE_SUBJECTS[is_sampled], REFERENCE_SUBJECTS[is_sampled])
    weights = np.where(scores[is_sampled] > 2, 1.0, 7.0)
    bootstrap = SubjectBootstrap(SUBJECT_COUNT)
    thresholds = fit_thresholds(scores[is_sampled], subjects, weights, TARGET_FMRS, 0.95, bootstrap)
    assert thresholds == pytest.approx(fit_all_pair_thresholds(scores), abs=0.02)


@given(st.lists(st.floats(0, 10), min_size=3, max_size=8))
def test_the_safety_margin_covers_any_held_out_source(source_thresholds):
    shortfalls = []
    for index, threshold in enumerate(source_thresholds):
        other_thresholds = source_thresholds[:index] + source_thresholds[index + 1 :]
        shortfalls.append(threshold - max(other_thresholds))
    assert estimate_safety_margin(source_thresholds) == max(shortfalls) >= 0


@pytest.fixture(scope="module")
def location_data():
    """Pairs, and their scores minus the threshold for an FMR of 0.005. Two low-quality photos score 1.5 higher."""
    pairs = generate_pairs(400_000)
    scores = np.random.default_rng(2).normal(1.5 * pairs.probes[:, 1] * pairs.references[:, 1])
    return pairs, scores - stats.norm.isf(0.005)


def test_the_location_rises_for_pairs_of_two_low_quality_photos(location_data):
    pairs, excess = location_data
    location = fit_location(excess, pairs, 0.005, np.zeros((2, 2)), np.full((2, 2), np.inf))
    assert location == pytest.approx(np.diag([0, 1.5]), abs=0.08)


def test_the_location_never_falls_below_its_lower_bound(location_data):
    pairs, excess = location_data
    upper_bound = np.full((2, 2), np.inf)
    assert fit_location(excess - pairs.probes[:, 1], pairs, 0.005, np.zeros((2, 2)), upper_bound).min() == 0
    assert fit_location(excess, pairs, 0.005, np.diag([0, 2.0]), upper_bound)[1, 1] == 2


def test_the_scale_is_the_standard_deviation_of_normal_scores():
    scores = np.random.default_rng(0).normal(5, 3, 200_000)
    assert estimate_impostor_scale(scores, np.ones(200_000)) == pytest.approx(3, rel=0.02)


def test_fitted_llrs_equal_the_exact_ones():
    pairs, genuine, scores, exact_llrs = generate_labelled_scores()
    calibration = Calibration(np.array(1), np.zeros((2, 2)), *fit_log_odds(scores, genuine, pairs))
    rows = np.flatnonzero(np.abs(exact_llrs) < 1)[:500]
    evidence = calibration.compute_evidence(scores[rows, None], pairs.probes[rows], pairs.references[:1])
    assert np.abs(evidence.llr[:, 0] - exact_llrs[rows]).mean() < 0.03


def test_exact_llrs_lie_on_the_diagonal_of_the_reliability_diagram():
    pairs, genuine, _, exact_llrs = generate_labelled_scores()
    predicted, observed = compute_reliability(exact_llrs, genuine, pairs.weights)
    assert np.abs(predicted - observed)[np.abs(predicted) < 2].max() < 0.2


def test_cllr_penalizes_overconfidence_and_is_1_without_evidence():
    pairs, genuine, _, exact_llrs = generate_labelled_scores()
    assert compute_cllr(exact_llrs, genuine, pairs.weights) < compute_cllr(3 * exact_llrs, genuine, pairs.weights)
    assert compute_cllr(np.zeros_like(exact_llrs), genuine, pairs.weights) == pytest.approx(1)


def test_a_low_score_is_weaker_evidence_for_a_low_quality_probe():
    pairs = generate_pairs(200_000)
    genuine = np.arange(200_000) % 2 == 0
    scores = np.random.default_rng(4).normal(np.where(pairs.probes[:, 1] > 0, 2.0, 5.0) * genuine)
    _, coefficients = fit_log_odds(scores, genuine, pairs)
    assert coefficients[0, 1] < -1
    assert abs(coefficients[1, 1]) < abs(coefficients[0, 1]) / 10


@pytest.mark.parametrize(("source_offset", "expected_weight"), [(0, 0.5), (6, 0)])
def test_fusion_drops_a_scorer_that_matches_the_impostors_of_one_source(source_offset, expected_weight):
    genuine = np.arange(40_000) % 4 == 0
    sources = np.arange(40_000) // 20_000
    scores = np.random.default_rng(5).normal(3.0 * genuine, size=(2, 40_000))
    scores[0] += source_offset * sources
    assert fit_fusion(scores, genuine, np.ones(40_000), sources, 0.01)[0] == pytest.approx(expected_weight, abs=0.1)


@given(st.integers(1, 5000), st.floats(0, 1))
def test_wilson_intervals_equal_those_of_scipy(total, fraction):
    actual = compute_wilson_interval(round(fraction * total), total)
    expected = stats.binomtest(actual.count, total).proportion_ci(method="wilson")
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high), abs=1e-4)


def test_the_fast_sum_of_impostor_weights_equals_the_general_one():
    probe_subjects, reference_subjects = np.nonzero(~np.eye(30, dtype=bool))
    arguments = (probe_subjects, reference_subjects, np.full(len(probe_subjects), 2.0))
    bootstrap = SubjectBootstrap(30)
    np.testing.assert_allclose(bootstrap.sum_impostor_weights(*arguments), bootstrap.sum_weights(*arguments), rtol=1e-4)

"""Accuracy metrics, each checked against an independently derived value."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve

from faceroute.calibration.intervals import SubjectBootstrap
from faceroute.evaluation.discard import compute_error_versus_discard
from faceroute.evaluation.metrics import compute_bootstrap_rate, compute_equal_error_rate, compute_fold_accuracy

SCORE_LISTS = st.lists(st.integers(0, 9), min_size=1)


def test_each_fold_is_evaluated_at_the_threshold_of_the_other_folds():
    scores = np.array([0, 2, 0, 2, 5, 7.0])
    genuine = np.array([False, True] * 3)
    assert compute_fold_accuracy(scores, genuine, np.repeat([0, 1, 2], 2)) == pytest.approx((1 + 1 + 0.5) / 3)


@given(SCORE_LISTS, SCORE_LISTS)
def test_the_equal_error_rate_agrees_with_scikit_learn(genuine_scores, impostor_scores):
    scores = np.array(genuine_scores + impostor_scores, float)
    genuine = np.arange(len(scores)) < len(genuine_scores)
    false_match_rates, true_accept_rates, _ = roc_curve(genuine, scores, drop_intermediate=False)
    expected = np.maximum(false_match_rates, 1 - true_accept_rates).min()
    assert compute_equal_error_rate(scores, genuine, np.ones(len(scores))) == pytest.approx(expected)


def test_discarding_by_a_perfect_measure_removes_all_errors():
    quality = np.arange(1000)
    curve = compute_error_versus_discard(quality, errors=quality < 50)
    assert curve.error_rates[0] == 0.05
    assert not curve.error_rates[curve.discarded_fractions > 0.05].any()


def test_errors_concentrated_in_one_subject_give_a_wider_interval():
    subjects = np.repeat(np.arange(50), 50)
    attempt_indices = np.tile(np.arange(50), 50)
    weights = np.ones(len(subjects))
    bootstrap = SubjectBootstrap(50)
    concentrated = compute_bootstrap_rate(subjects == 0, subjects, subjects, weights, bootstrap)
    uniform = compute_bootstrap_rate(attempt_indices == 0, subjects, subjects, weights, bootstrap)
    assert concentrated.rate == uniform.rate == 0.02
    assert concentrated.high > 1.5 * uniform.high

"""Thresholds that are adapted to a gallery's impostor scores, on synthetic score matrices."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from support import NORMAL_THRESHOLDS

from faceroute.selector.adapted_thresholds import AdaptedThresholds
from faceroute.selector.cascade import build_cascade_plan

THRESHOLDS = {"only": NORMAL_THRESHOLDS}


def compute_threshold(z_scores, **options):
    """Return the adapted threshold for an FMR of 1e-3. Without adaptation it is 3.09."""
    adapted = AdaptedThresholds.from_scores({"only": z_scores}, THRESHOLDS, 1e-3, (), **options)
    return adapted.adjust_plan(build_cascade_plan(THRESHOLDS, 1e-3), 1e-3, single_route=False).accept[0]


def generate_scores(subject_count, impostor_mean, seed=0):
    """Return a symmetric matrix of normal impostor z-scores, with genuine scores of 9 on the diagonal."""
    upper = np.triu(np.random.default_rng(seed).normal(impostor_mean, 1, (subject_count, subject_count)), 1)
    return upper + upper.T + 9 * np.eye(subject_count)


def test_20_subjects_are_enough_to_raise_the_threshold():
    actual_fmrs = [norm.sf(compute_threshold(generate_scores(20, 1, seed)) - 1) for seed in range(100)]
    assert np.mean(actual_fmrs) == pytest.approx(1e-3, rel=0.25)


def test_only_a_large_gallery_lowers_the_threshold():
    assert compute_threshold(generate_scores(50, -0.5)) == pytest.approx(3.09, abs=0.01)
    assert 2.59 < compute_threshold(generate_scores(400, -0.5)) < 2.8


def test_the_threshold_never_falls_below_the_one_for_ten_times_the_fmr():
    assert compute_threshold(generate_scores(400, -5)) == pytest.approx(2.33)


@settings(max_examples=15)
@given(st.sampled_from([20, 50, 150]), st.integers(0, 99), st.floats(-0.5, 1))
def test_duplicates_twins_and_outliers_barely_change_the_threshold(subject_count, seed, impostor_mean):
    clean_scores = generate_scores(subject_count, impostor_mean, seed)
    duplicate_scores = clean_scores[0]
    twin_scores = np.where(np.arange(subject_count) == 1, 4.1, clean_scores[1])
    contaminated_scores = np.pad(clean_scores, (0, 4), constant_values=-3)
    for index, scores in ((-1, duplicate_scores), (-2, twin_scores), (-3, 4.0)):
        contaminated_scores[index, :subject_count] = scores
        contaminated_scores[:subject_count, index] = scores
    assert compute_threshold(contaminated_scores) == pytest.approx(compute_threshold(clean_scores), abs=0.35)


@pytest.mark.parametrize("subgroup_size", [40, 60])
def test_the_threshold_holds_for_the_most_similar_subgroup(subgroup_size):
    z_scores = generate_scores(400, -0.7)
    z_scores[:subgroup_size, :subgroup_size] += 1.2
    assert norm.sf(compute_threshold(z_scores) - 0.5) < 1.5e-3


def test_a_sample_of_a_larger_gallery_never_lowers_the_threshold():
    assert compute_threshold(generate_scores(400, -2), is_sample=True) == pytest.approx(3.09, abs=0.01)


@pytest.mark.parametrize("imported_count", [10, 60, 300])
def test_no_import_raises_the_threshold_above_the_one_for_a_tenth_of_the_fmr(imported_count):
    z_scores = generate_scores(60 + imported_count, 0)
    z_scores[60:, 60:] = 3.5 + z_scores[60:, 60:] / 5
    assert 3.09 <= compute_threshold(z_scores) < 3.8


def test_the_subgroup_fmr_is_reported_when_the_overall_fmr_meets_the_target():
    z_scores = generate_scores(400, -1)
    z_scores[:30, :30] += 3
    adapted = AdaptedThresholds.from_scores({"only": z_scores}, THRESHOLDS, 1e-3, ())
    index = adapted.rates.index(1e-3)
    match_count, comparison_count = adapted.subgroup_false_matches[index]
    assert adapted.false_matches[index] / adapted.people**2 < 1e-3 < match_count / comparison_count / 10


def test_linked_ids_are_not_impostors_whatever_their_score():
    distinct_scores = generate_scores(30, 0)
    links = np.kron(np.ones((3, 3)), np.eye(30)).astype(bool)
    z_scores = np.where(links, 3.9, np.tile(distinct_scores, (3, 3)))
    assert compute_threshold(z_scores, links=links) == compute_threshold(distinct_scores)

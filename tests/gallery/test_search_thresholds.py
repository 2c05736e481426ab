"""The formulas for the threshold and the minimum score gap of a search."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import NORMAL_THRESHOLDS

from faceroute.gallery.search import compute_min_gap, compute_search_threshold


@given(st.floats(-12, -1), st.floats(0, 3))
def test_an_extrapolated_threshold_is_finite_and_monotonic(offline, exponent, exponent_decrease):
    thresholds = offline.bundle.thresholds["fusion"]
    threshold = compute_search_threshold(thresholds, 10**exponent)
    assert threshold <= compute_search_threshold(thresholds, 10 ** (exponent - exponent_decrease)) < math.inf


@pytest.mark.parametrize("subject_count", [20, 100, 3000])
def test_the_minimum_gap_meets_the_fpir_for_normal_scores(subject_count):
    scores = np.random.default_rng(0).normal(size=(3000, subject_count))
    ranked = np.partition(scores, [-5, -1])
    gaps = ranked[:, -1] - ranked[:, -5]
    assert np.mean(gaps >= compute_min_gap(NORMAL_THRESHOLDS, 0.01, subject_count)) <= 0.0125

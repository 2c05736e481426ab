"""The routing policies, the cascade and its thresholds, and the forest that the selector evaluates."""

import math
from dataclasses import replace

import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st

from faceroute.calibration.model import Evidence
from faceroute.errors import UnsupportedRate
from faceroute.quality.vector import MEASURES
from faceroute.selector.cascade import RATES, Cascade, CascadeRun, Plan, RouteThresholds, build_cascade_plan
from faceroute.selector.model import Forest
from faceroute.selector.policy import FixedRangesPolicy, MinExpectedLossPolicy
from faceroute.training.config import SelectorConfig, read_config
from faceroute.training.selector import convert_booster, fit_booster

ROUTES = ("cheap", "medium", "strong")
COSTS = {"cheap": 1, "medium": 4, "strong": 20}
SELECTOR_INPUTS = np.zeros((1, 1))


def build_policy(decision_probabilities, false_reject_probabilities=(0.999, 0.999, 0.001), error_cost=1000):
    """Return a policy whose forest predicts constant probabilities for `ROUTES`."""
    probabilities = np.array([*decision_probabilities, *false_reject_probabilities, 1e-9, 1e-9, 1e-9])
    logits = np.log(probabilities / (1 - probabilities))
    forest = Forest(np.zeros((9, 1, 1), int), np.zeros((9, 1, 1)), np.zeros((9, 1, 2)), logits)
    return MinExpectedLossPolicy(
        forest, ROUTES, ROUTES, lambda routes: sum(COSTS[route] for route in routes), error_cost
    )


def build_thresholds(min_fmr=1e-5, fmr_fraction=0.2):
    """Return thresholds of -log10(FMR), which are infinite below `min_fmr`."""
    thresholds = np.where(min_fmr * 0.999 <= RATES, -np.log10(RATES), np.inf)
    return RouteThresholds(thresholds, -2.0, fmr_fraction, subject_count=50)


def get_accept_thresholds(plan):
    return dict(zip(plan.routes, plan.accept, strict=True))


@pytest.mark.parametrize(
    ("decision_probabilities", "expected_mask"),
    [
        ((0.9, 0.99, 0.99), [True, True, True]),
        ((0.9, 0.9, 0.99), [True, False, True]),
        ((0.1, 0.9, 0.99), [False, True, True]),
        ((0.01, 0.1, 0.99), [False, False, True]),
    ],
)
def test_a_route_is_selected_only_if_it_lowers_the_expected_loss(decision_probabilities, expected_mask):
    assert build_policy(decision_probabilities).select_routes(SELECTOR_INPUTS).tolist() == [expected_mask]


def test_the_last_route_is_skipped_if_an_earlier_one_is_more_accurate():
    policy = build_policy((0.01, 0.5, 0.1), (0.999, 0.001, 0.9))
    assert policy.select_routes(SELECTOR_INPUTS).tolist() == [[False, True, False]]


@pytest.mark.parametrize(("error_cost", "is_strong_selected"), [(1, False), (1e5, True)])
def test_the_error_cost_trades_accuracy_against_latency(error_cost, is_strong_selected):
    policy = build_policy((0.5, 0.5, 0.9), (0.1, 0.1, 0.01), error_cost)
    assert policy.select_routes(SELECTOR_INPUTS)[0, -1] == is_strong_selected


def run_cascade(z_scores):
    """Run every route on its `z_scores`. Return the finished run, and the rows that reached each route."""
    cascade = Cascade(Plan(ROUTES, (4, 4, 3), (-1, -1, math.inf)), build_policy((0.9, 0.99, 0.99)))
    run = CascadeRun(cascade, np.zeros((len(z_scores["cheap"]), 1)))
    rows_by_route = {}
    for route, rows in run.iterate_routes():
        rows_by_route[route] = rows.tolist()
        z_score = np.array(z_scores[route])[rows]
        run.add_evidence(Evidence(z_score, z_score - 2))
    return run, rows_by_route


def test_the_cascade_stops_at_the_first_route_that_decides():
    run, rows_by_route = run_cascade({"cheap": [5, 0, 2, 2], "medium": [9, 9, 5, 2], "strong": [0, 9, 0, 2.9]})
    assert rows_by_route == {"cheap": [0, 1, 2, 3], "medium": [2, 3], "strong": [3]}
    assert run.accepted.tolist() == [True, False, True, False]
    assert run.route_index.tolist() == [0, 0, 1, 2]


def test_a_score_that_is_not_finite_escalates_and_never_matches():
    run, rows_by_route = run_cascade({"cheap": [np.nan], "medium": [np.inf], "strong": [np.nan]})
    assert rows_by_route == {route: [0] for route in ROUTES}
    assert run.accepted.tolist() == [False]
    assert run.route_index.tolist() == [2]
    assert np.isfinite(run.llr).all()


@given(
    st.floats(1e-5, 0.5),
    st.lists(st.tuples(st.sampled_from([1, 1e-3, 1e-4, 1e-5]), st.floats(0.01, 0.2)), max_size=4),
    st.sets(st.sampled_from("0123")),
)
def test_the_sum_of_the_routes_fmrs_never_exceeds_the_target(fmr, early_route_settings, suspended_routes):
    thresholds = {str(index): build_thresholds(*settings) for index, settings in enumerate(early_route_settings)}
    thresholds["last"] = build_thresholds()
    plan = build_cascade_plan(thresholds, fmr, suspended_routes)
    assert sum(10.0**-threshold for threshold in plan.accept) <= fmr * (1 + 1e-6)
    assert math.isfinite(plan.accept[-1])
    assert plan.reject[-1] == math.inf
    assert not suspended_routes & set(plan.routes)


@given(st.floats(1e-5, 0.5), st.lists(st.floats(0.01, 0.2), max_size=4), st.sets(st.sampled_from([*"0123", "last"])))
def test_suspending_routes_changes_no_threshold_of_the_others(fmr, fmr_fractions, suspended_routes):
    thresholds = {str(index): build_thresholds(fmr_fraction=fraction) for index, fraction in enumerate(fmr_fractions)}
    thresholds["last"] = build_thresholds()
    before = get_accept_thresholds(build_cascade_plan(thresholds, fmr))
    after = get_accept_thresholds(build_cascade_plan(thresholds, fmr, suspended_routes))
    assert after.items() <= before.items()
    assert "last" in after


def test_joint_thresholds_replace_the_fmr_fractions_at_the_rates_that_have_them():
    joint = np.where(RATES >= 0.999e-3, 3.1, np.inf)
    thresholds = {
        "early": replace(build_thresholds(), joint=joint + 0.3),
        "last": replace(build_thresholds(), joint=joint),
    }
    assert build_cascade_plan(thresholds, 1e-3).accept == pytest.approx((3.4, 3.1))
    assert build_cascade_plan(thresholds, 1e-4).accept == pytest.approx((4.7, 4.1))


def test_a_route_without_a_threshold_for_its_fmr_never_accepts():
    plan = build_cascade_plan({"early": build_thresholds(min_fmr=1e-3), "last": build_thresholds()}, 1e-3)
    assert plan.accept == (math.inf, pytest.approx(3))


def test_an_unsupported_fmr_is_rejected_with_the_required_subject_count():
    with pytest.raises(UnsupportedRate, match="about 500 calibration subjects, 450 more"):
        build_cascade_plan({"only": build_thresholds(min_fmr=1e-3)}, 1e-5)


@pytest.mark.parametrize(
    ("pose", "contrast", "expected_route"), [(5, 0.3, "pca"), (25, 0.3, "lda"), (5, 0.2, "lda"), (50, 0.3, "ilda")]
)
def test_fixed_ranges_select_costlier_routes_for_lower_quality(pose, contrast, expected_route):
    config = read_config("classic")
    quality = dict.fromkeys(MEASURES, 0) | {"pose": pose, "entropy": 7.1, "contrast": contrast}
    policy = FixedRangesPolicy(config.model_dump()["selector"]["ranges"], list(config.routes))
    expected_mask = [name == expected_route for name in config.routes]
    assert policy.select_routes(np.array([list(quality.values())])).tolist() == [expected_mask]


@given(st.integers(0, 10_000), st.integers(1, 5))
def test_the_forest_predicts_what_xgboost_does(seed, depth):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(300, 6)).round(1).astype(np.float32)
    labels = inputs[:, 0] * inputs[:, 1] + inputs[:, 2] > rng.normal(size=300)
    booster, prior = fit_booster(inputs, labels, np.ones(300), SelectorConfig(trees=6, depth=depth), seed)
    probabilities = convert_booster(booster, prior, depth).predict_probabilities(inputs)[:, 0]
    np.testing.assert_allclose(probabilities, booster.predict(xgboost.DMatrix(inputs)), atol=1e-5)

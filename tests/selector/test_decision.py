"""Properties of the decision rule, for any scores and any quality."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from faceroute.quality.gate import Gate
from faceroute.selector.decision import Outcome, decide_outcomes

GATE = Gate()
RECOGNISABILITIES = st.floats(0, 1) | st.sampled_from([GATE.clear_recognisability, 1.0, math.nan])
COMPARISONS = st.fixed_dictionaries(
    {
        "z_score": st.floats(-10, 10) | st.sampled_from([math.nan, math.inf, -math.inf]),
        "threshold": st.floats(-10, 10) | st.just(math.inf),
        "llr": st.floats(-10, 10) | st.just(math.nan),
        "probe_recognisability": RECOGNISABILITIES,
        "probe_yaw": st.floats(-90, 90),
        "reference_recognisability": RECOGNISABILITIES,
    }
)
BATCHES = st.lists(COMPARISONS, min_size=5, max_size=20)
MATCHING_COMPARISON = {
    "z_score": 4,
    "threshold": 3,
    "llr": 2,
    "probe_recognisability": 0.9,
    "probe_yaw": 0,
    "reference_recognisability": 0.9,
}


def stack_columns(comparisons):
    return {name: np.array([comparison[name] for comparison in comparisons]) for name in MATCHING_COMPARISON}


@pytest.mark.parametrize(
    ("changes", "expected_outcome"),
    [
        ({}, Outcome.MATCH),
        ({"z_score": 3}, Outcome.MATCH),
        ({"z_score": 2.9}, Outcome.NO_MATCH),
        ({"z_score": math.inf}, Outcome.NO_MATCH),
        ({"z_score": 2, "probe_recognisability": 0.5}, Outcome.INCONCLUSIVE),
        ({"z_score": 2, "probe_yaw": -60}, Outcome.INCONCLUSIVE),
        ({"z_score": 0, "llr": -2, "probe_recognisability": 0.5}, Outcome.NO_MATCH),
        ({"probe_recognisability": 0.7, "reference_recognisability": 0.7}, Outcome.NOT_COMPARABLE),
    ],
)
def test_the_outcome_follows_from_score_and_quality(changes, expected_outcome):
    assert decide_outcomes(GATE, **MATCHING_COMPARISON | changes) == expected_outcome


@pytest.mark.parametrize("name", ["z_score", "threshold", "probe_recognisability", "reference_recognisability"])
@given(comparisons=BATCHES)
def test_nan_never_matches(name, comparisons):
    columns = stack_columns([MATCHING_COMPARISON, *comparisons]) | {name: math.nan}
    assert (decide_outcomes(GATE, **columns) != Outcome.MATCH).all()


@given(BATCHES)
def test_quality_never_produces_a_match_below_the_threshold(comparisons):
    columns = stack_columns(comparisons)
    is_match = decide_outcomes(GATE, **columns) == Outcome.MATCH
    assert (columns["z_score"][is_match] >= columns["threshold"][is_match]).all()


@given(BATCHES)
def test_scalars_and_arrays_give_the_same_outcomes(comparisons):
    scalar_outcomes = [decide_outcomes(GATE, **comparison).item() for comparison in comparisons]
    assert decide_outcomes(GATE, **stack_columns(comparisons)).tolist() == scalar_outcomes

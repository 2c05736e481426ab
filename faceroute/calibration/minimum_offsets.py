"""The minimum threshold offsets for poor photos and for data sources that calibration has not seen.

A few dozen subjects from one camera are too few to estimate either. protection.json holds the calibration of `tiny` on
the shipped bundles' subjects, with no discount on the gain of filters. Serving applies one, which leaves a margin.
"""

import json
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.model import (
    FIRST_COHORT_MEAN_INPUT,
    PHOTO_COUNT_INPUT,
    RECOGNISABILITY_INPUT,
    YAW_INPUT,
    PiecewiseLinearBasis,
)

SHIPPED_OFFSETS_PATH = Path(__file__).with_name("protection.json")

RECOGNISABILITY_KNOTS = (0.96, 0.92, 0.88, 0.84, 0.79, 0.7, 0.4)
#: The input column, start and end of each basis function. Five landmarks hardly resolve a yaw beyond 50 degrees.
QUALITY_BASIS = (
    *((RECOGNISABILITY_INPUT, *knots) for knots in pairwise(RECOGNISABILITY_KNOTS)),
    (YAW_INPUT, 20, 50),
)
#: In a row of covariates, the constant and the covariates of quality.
QUALITY_COVARIATES = slice(0, 1 + len(QUALITY_BASIS))


def build_basis(min_cohort_means: Array, max_cohort_means: Array) -> PiecewiseLinearBasis:
    """Return a route's basis: quality, the photo count, and each scorer's cohort mean over the given range."""
    ranges = zip(min_cohort_means, np.maximum(max_cohort_means, min_cohort_means + 1e-4), strict=True)
    cohort_basis = [(FIRST_COHORT_MEAN_INPUT + index, *limits) for index, limits in enumerate(ranges)]
    columns, start, end = np.array([*QUALITY_BASIS, (PHOTO_COUNT_INPUT, 0, 1), *cohort_basis], np.float32).T
    return PiecewiseLinearBasis(columns.astype(np.int64), start.copy(), end.copy())


@dataclass(frozen=True)
class MinimumOffsets:
    """Lower bounds for the terms of a calibration that raise its thresholds."""

    #: The `QUALITY_COVARIATES` block of `Calibration.location`, without the constant term.
    location: Array
    #: The same block of `Calibration.doubt`.
    llr_penalty: Array
    #: The z-score to add to thresholds, for a population that is more similar than any in calibration.
    safety_margin: float

    @classmethod
    def create_zero(cls) -> "MinimumOffsets":
        """Return offsets that impose no bound."""
        size = QUALITY_COVARIATES.stop
        return cls(np.zeros((size, size)), np.zeros((2, size)), 0.0)


@cache
def load_shipped_offsets() -> MinimumOffsets:
    """Return the offsets in protection.json."""
    stored = json.loads(SHIPPED_OFFSETS_PATH.read_bytes())
    return MinimumOffsets(np.array(stored["location"]), np.array(stored["doubt"]), stored["unseen_site"])

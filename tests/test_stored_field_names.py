"""The field names of these records are keys in bundles, databases and responses, so a rename breaks stored data."""

from dataclasses import fields

import pytest

from faceroute import AttemptLimits, Identification, Quality, Result, Step
from faceroute.calibration.model import Calibration, PiecewiseLinearBasis
from faceroute.quality.gate import Gate
from faceroute.recognizers.gallery_projection import GalleryProjection
from faceroute.selector.adapted_thresholds import AdaptedThresholds
from faceroute.selector.model import Forest
from faceroute.selector.policy import Costs

FIELD_NAMES = {
    Gate: (
        "least_face_size least_exposure most_exposure least_contrast least_sharpness least_recognisability "
        "clear_recognisability trusted_recognisability trusted_yaw trusted_llr"
    ),
    Calibration: "scale location odds doubt",
    PiecewiseLinearBasis: "columns start end",
    Forest: "columns splits leaves priors",
    GalleryProjection: "mean projection",
    Costs: "face second_view descriptors scoring treatments",
    AdaptedThresholds: "rates shifts false_matches people subgroup_false_matches",
    AttemptLimits: "per_subject per_key seconds",
    Result: "decision reasons reason_codes llr route steps quality treatments fmr milliseconds id bundle",
    Step: "route llr score threshold outcome milliseconds",
    Quality: (
        "pose entropy contrast yaw pitch roll difference_entropy sharpness noise eye_distance face_size exposure "
        "clipping evenness saturation coverage clutter confidence blocking recognisability tilt"
    ),
    Identification: (
        "decision subject reasons reason_codes llr route quality treatments box rate extrapolated searched "
        "milliseconds id bundle"
    ),
}


@pytest.mark.parametrize("record_class", FIELD_NAMES)
def test_the_stored_field_names_are_unchanged(record_class):
    assert [field.name for field in fields(record_class)] == FIELD_NAMES[record_class].split()

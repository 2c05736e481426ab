"""The quality gate."""

from dataclasses import asdict, replace

import cv2
import numpy as np
import pytest
from support import load_pixels

from faceroute.quality.gate import Gate

FACE = load_pixels(5)


@pytest.fixture(scope="module")
def good_quality(offline):
    return offline.probe(FACE).quality


def test_the_field_names_are_those_in_stored_bundles():
    """They are also sent to edge devices."""
    assert list(asdict(Gate())) == [
        "least_face_size",
        "least_exposure",
        "most_exposure",
        "least_contrast",
        "least_sharpness",
        "least_recognisability",
        "clear_recognisability",
        "trusted_recognisability",
        "trusted_yaw",
        "trusted_llr",
    ]


def test_a_good_face_needs_no_retake(offline, good_quality):
    assert offline.bundle.gate.get_retake_reasons(good_quality) == ()


@pytest.mark.parametrize(
    ("measures", "expected_text"),
    [
        ({"face_size": 15}, "move closer"),
        ({"exposure": 0.01}, "add light"),
        ({"exposure": 0.99}, "direct light"),
        ({"contrast": 0.01}, "clean the lens"),
        ({"recognisability": 0.2}, "nothing covering the face"),
        ({"recognisability": 0.2, "exposure": 0.1}, "add light"),
        ({"recognisability": np.nan}, "cannot be recognised"),
        ({"sharpness": 0.01}, "hold still"),
        ({"sharpness": np.nan}, "hold still"),
    ],
)
def test_an_unusable_face_gets_one_reason_with_advice(offline, good_quality, measures, expected_text):
    (reason,) = offline.bundle.gate.get_retake_reasons(replace(good_quality, **measures))
    assert expected_text in reason.message


def test_a_heavily_blurred_photo_is_a_retake_that_reports_its_quality(default):
    result = default.verify(cv2.GaussianBlur(np.pad(FACE, 30), (0, 0), 6), FACE)
    assert result.decision == "retake"
    assert "blurred" in result.reasons[0]
    assert result.quality is not None

"""Alignment of a detected face to the crop."""

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import extract_untreated_probe, load_pixels

from faceroute.faces.face import CROP_LANDMARKS, estimate_crop_transform


def compute_roll_error(face, expected_degrees):
    """Measure the roll on the crop's vertical axis, which a horizontal flip does not change."""
    return abs(expected_degrees - np.degrees(np.arctan2(-face.to_photo[0, 1], face.to_photo[1, 1])))


@given(st.floats(-3, 3), st.floats(0.1, 30), st.floats(-500, 5000), st.floats(-500, 5000))
def test_alignment_recovers_any_similarity_transform(angle, scale, x, y):
    cosine = scale * np.cos(angle)
    sine = scale * np.sin(angle)
    expected = np.array([[cosine, -sine, x], [sine, cosine, y]])
    landmarks = CROP_LANDMARKS @ expected[:, :2].T + expected[:, 2]
    np.testing.assert_allclose(estimate_crop_transform(landmarks), expected, atol=1e-6)


def test_the_upright_pass_reduces_the_roll_error_of_the_flipped_crop(default):
    improvements = []
    for subject in range(1, 7):
        padded = cv2.copyMakeBorder(load_pixels(subject), 40, 40, 50, 50, cv2.BORDER_REPLICATE)
        rotated = cv2.warpAffine(padded, cv2.getRotationMatrix2D((96, 96), -25, 1), (192, 192))
        face = extract_untreated_probe(default, rotated).face
        flipped_face = face.align_flipped_face(default.extractor.detector)
        improvements.append(compute_roll_error(face, 25) - compute_roll_error(flipped_face, 25))
    assert np.mean(improvements) > 2

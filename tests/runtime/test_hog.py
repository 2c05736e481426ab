"""HOG gives the values that stored bundles were fitted on, with any OpenCV wheel."""

from pathlib import Path

import numpy as np
import pytest
from support import load_pixels

from faceroute.faces.hog import HogExtractor

#: The output of OpenCV 5.1's contrib `HOGDescriptor` for the top left corner of `load_pixels(1)`.
EXPECTED_PATH = Path(__file__).with_name("opencv_hog.npz")


@pytest.mark.parametrize(
    ("descriptor", "width", "height", "block_stride", "bin_count", "signed"),
    [("face_parts", 48, 32, 8, 9, False), ("texture", 80, 96, 16, 16, True), ("hog", 80, 96, 8, 9, False)],
)
def test_features_equal_those_of_opencv_5(descriptor, width, height, block_stride, bin_count, signed):
    extractor = HogExtractor((width, height), block_stride, bin_count, signed)
    with np.load(EXPECTED_PATH) as expected:
        # Platforms approximate the arctangent differently.
        np.testing.assert_allclose(
            extractor.compute_features(load_pixels(1)[:height, :width]), expected[descriptor], atol=1e-3
        )


def test_a_uniform_image_gives_zeros():
    features = HogExtractor((48, 32), 8, 9).compute_features(np.full((32, 48), 200, np.uint8))
    np.testing.assert_array_equal(features, np.zeros(540))

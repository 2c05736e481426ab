"""The twenty image statistics of Din et al. The paper names them but gives no formulas, so these are ours."""

import math
from typing import ClassVar

import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.faces.face import Face
from faceroute.recognizers.descriptors.pixels import FACE_REGION

#: The number of grey levels in the co-occurrence statistics.
GREY_LEVEL_COUNT = 16


class Statistics:
    """Twenty values from 0 to 1.

    The first sixteen are the mean and the standard deviation of colour (hue), grey, luminosity, brightness, saturation,
    Gabor response, homogeneity and Sobel response. The last four are contrast, edge density, energy and entropy.
    """

    models: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        kernel = cv2.getGaborKernel((13, 13), 3, math.pi / 2, 8, 1, math.pi / 2, cv2.CV_32F)
        self._gabor_kernel = kernel / np.abs(kernel).sum() * 2

    def describe(self, face: Face) -> Array:
        rgb = face.crop[FACE_REGION] / np.float32(255)
        grey = face.grey[FACE_REGION]
        hue, saturation, brightness = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV))
        luminosity = grey / np.float32(255)
        levels = (grey // (256 // GREY_LEVEL_COUNT)).astype(np.int32)
        level_differences = np.diff(levels)
        feature_maps = (
            (hue / 360 + 0.5) % 1,  # Skin is reddish, so the hue's wrap-around is moved from red to cyan.
            rgb.mean(axis=2),
            luminosity,
            brightness,
            saturation,
            np.abs(cv2.filter2D(luminosity, -1, self._gabor_kernel)),
            1 / (1 + level_differences**2),
            np.hypot(cv2.Sobel(luminosity, -1, 1, 0), cv2.Sobel(luminosity, -1, 0, 1)) / math.hypot(4, 4),
        )
        moments = []
        for feature_map in feature_maps:
            moments += [feature_map.mean(), feature_map.std()]

        # The co-occurrence distribution of horizontally adjacent grey levels, without its zeros.
        _, pair_counts = np.unique(levels[:, 1:] * GREY_LEVEL_COUNT + levels[:, :-1], return_counts=True)
        pair_probabilities = pair_counts / level_differences.size
        contrast = math.sqrt((level_differences**2).mean()) / (GREY_LEVEL_COUNT - 1)
        edge_density = cv2.Canny(grey, 50, 150).mean() / 255
        energy = pair_probabilities @ pair_probabilities
        entropy = -pair_probabilities @ np.log(pair_probabilities) / math.log(GREY_LEVEL_COUNT**2)
        return np.array([*moments, contrast, edge_density, energy, entropy], np.float32)

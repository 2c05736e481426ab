"""The faceness of each facial region (Lahiri and Roy 2021), as a measure of occlusion."""

import hashlib
import io
from pathlib import Path
from typing import ClassVar

import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.faces.face import REGIONS, Face, compute_region_gradients, extract_patches

WEIGHTS_PATH = Path(__file__).with_name("faceness.npz")
#: The number of columns and rows of cells in each region.
CELL_GRID_SIZE = (6, 4)
#: The area of the crop to which colour and detail are normalized.
NORMALIZATION_REGION = np.s_[24:104, 28:84]


class Occlusion:
    """A `Measure` of how much of a face is covered. The faceness of a region is the probability that it is visible."""

    names: ClassVar[tuple[str, ...]] = ("occlusion", *(f"faceness_{region}" for region in REGIONS))

    def __init__(self) -> None:
        content = WEIGHTS_PATH.read_bytes()
        self.models = (hashlib.sha256(content).hexdigest(),)
        self._weights = {name: array.astype(np.float32) for name, array in np.load(io.BytesIO(content)).items()}

    def measure(self, face: Face) -> list[float]:
        """Return 1 minus the mean faceness, which is 0 for an unoccluded `face`, and then each region's faceness."""
        faceness = compute_faceness(extract_appearance(face), self._weights)
        return [1 - float(faceness.mean()), *faceness.tolist()]


def compute_faceness(appearances: Array, weights: dict[str, Array]) -> Array:
    """Return the faceness of each region, from 0 to 1, for `appearances` from `extract_appearance`.

    `weights` holds a perceptron with one hidden layer for each region. Leading batch axes are preserved.
    """
    hidden = np.maximum((appearances[..., None, :] @ weights["hidden"])[..., 0, :] + weights["hidden_bias"], 0)
    logits = (hidden * weights["output"]).sum(axis=-1) + weights["output_bias"]
    return 0.5 + 0.5 * np.tanh(logits / 2)


def extract_appearance(face: Face) -> Array:
    """Return a row for each region of `face`: its HOG features, and each cell's luminance, chroma and detail.

    Luminance and chroma are relative to the face's mean, so that skin colour is not mistaken for occlusion.
    """
    colours = cv2.cvtColor(cv2.blur(np.log(face.crop + np.float32(8)), (2, 2)), cv2.COLOR_RGB2YCrCb)
    mean_colour = np.array(cv2.mean(colours[NORMALIZATION_REGION])[:3], np.float32)
    colours = (colours - mean_colour) * np.array([1, 4, 4], np.float32)
    detail = np.abs(cv2.Laplacian(colours[..., 0], -1, ksize=3))
    log_detail = np.log(detail / (detail[NORMALIZATION_REGION].mean() + 1e-3) + 0.05) / 2
    patches = extract_patches(np.dstack([colours, log_detail]))
    cells = [cv2.resize(patch, CELL_GRID_SIZE, interpolation=cv2.INTER_AREA).ravel() for patch in patches]
    return np.hstack([compute_region_gradients(face.grey), np.stack(cells)])

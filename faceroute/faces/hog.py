"""Histograms of oriented gradients (Dalal and Triggs 2005).

OpenCV 5 has `HOGDescriptor` only in its contrib wheels, which any other OpenCV wheel overwrites. Stored bundles were
fitted on that implementation's values, so its weighting, normalization and element order are reproduced here.
That includes gamma correction, which is on by default in OpenCV 5 and off in OpenCV 4.
"""

import math

import cv2
import numpy as np

from faceroute.arrays import Array

CELL_SIZE = 8
BLOCK_SIZE = 2 * CELL_SIZE
GAUSSIAN_SIGMA = BLOCK_SIZE / 4
L2_HYS_THRESHOLD = 0.2


class HogExtractor:
    """HOG with square-root gamma correction, blocks of 2 x 2 cells and L2-Hys normalization. Thread-safe.

    `image_size` is (width, height) and `block_stride` is the distance between blocks, in pixels. The `bin_count`
    orientation bins span 360 degrees if `signed`, and otherwise 180.
    """

    def __init__(self, image_size: tuple[int, int], block_stride: int, bin_count: int, signed: bool = False) -> None:
        width, height = image_size
        self._bin_count = bin_count
        self._bins_per_radian = np.float32(bin_count / (math.tau if signed else math.pi))
        self._row_weights = _compute_cell_weights(height, block_stride)
        self._column_weights = _compute_cell_weights(width, block_stride)
        self._pixel_offsets = np.arange(width * height) * bin_count
        # Indexed by an unwrapped bin number, which is in [-1, 2 * bin_count].
        self._lower_bins = np.arange(3 * bin_count) % bin_count
        self._upper_bins = (self._lower_bins + 1) % bin_count

    def compute_features(self, image: Array) -> Array:
        """Return the float32 vector of a uint8 grayscale `image` of `image_size`.

        Its elements are ordered by block column, block row, cell column, cell row and orientation bin.
        """
        height, width = image.shape
        # The spatial weights are separable, so pooling is one matrix product for each axis.
        rows = self._row_weights @ self._compute_votes(image).reshape(height, -1)
        cells = self._column_weights @ rows.reshape(len(rows), width, self._bin_count)
        cells = cells.reshape(len(rows) // 2, 2, -1, 2, self._bin_count)
        blocks = cells.transpose(2, 0, 3, 1, 4).reshape(-1, 4 * self._bin_count)
        clipped = np.minimum(_normalize_blocks(blocks, epsilon=0.1 * blocks.shape[1]), L2_HYS_THRESHOLD)
        return _normalize_blocks(clipped, epsilon=1e-3).ravel()

    def _compute_votes(self, image: Array) -> Array:
        """Split each pixel's gradient magnitude between its two nearest bins. Return pixels x bins, flattened."""
        corrected = np.sqrt(image, dtype=np.float32)
        gradient_x = cv2.Sobel(corrected, cv2.CV_32F, 1, 0, ksize=1)
        gradient_y = cv2.Sobel(corrected, cv2.CV_32F, 0, 1, ksize=1)
        magnitudes, angles = cv2.cartToPolar(gradient_x, gradient_y)
        positions = angles.ravel() * self._bins_per_radian - np.float32(0.5)
        lower_positions = np.floor(positions)
        upper_votes = magnitudes.ravel() * (positions - lower_positions)
        bins = lower_positions.astype(np.intp)
        votes = np.zeros(image.size * self._bin_count, np.float32)
        votes[self._pixel_offsets + self._lower_bins[bins]] = magnitudes.ravel() - upper_votes
        votes[self._pixel_offsets + self._upper_bins[bins]] = upper_votes
        return votes


def _compute_cell_weights(length: int, block_stride: int) -> Array:
    """Return the weight of each of `length` pixels along one axis, with a row for each cell of each block."""
    offsets = np.arange(BLOCK_SIZE)
    gaussian = np.exp(-((offsets - BLOCK_SIZE / 2) ** 2) / (2 * GAUSSIAN_SIGMA**2))
    cell_positions = (offsets + 0.5) / CELL_SIZE - 0.5
    interpolation = np.maximum(0, 1 - np.abs(cell_positions - np.arange(2)[:, None]))
    block_starts = range(0, length - BLOCK_SIZE + 1, block_stride)
    weights = np.zeros((len(block_starts), 2, length), np.float32)
    for index, start in enumerate(block_starts):
        weights[index, :, start : start + BLOCK_SIZE] = gaussian * interpolation
    return weights.reshape(-1, length)


def _normalize_blocks(blocks: Array, epsilon: float) -> Array:
    return blocks / (np.sqrt(np.einsum("ij,ij->i", blocks, blocks))[:, None] + np.float32(epsilon))

"""Hand-crafted descriptors of local texture: oriented gradients, local binary patterns and Gabor wavelets."""

import math
from typing import ClassVar

import cv2
import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.faces.face import Face, compute_region_gradients
from faceroute.faces.hog import HogExtractor
from faceroute.recognizers.contracts import validate_range
from faceroute.recognizers.descriptors.pixels import FACE_REGION

#: The size of `FACE_REGION`. All sizes here are in pixels.
REGION_HEIGHT = 96
REGION_WIDTH = 80

#: The row and column offsets of a pixel's neighbours, clockwise, in units of `LBP_RADIUS`.
LBP_NEIGHBOUR_OFFSETS = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))
LBP_RADIUS = 2
LBP_CELL_SIZE = 16
LBP_BIN_COUNT = 59
#: Interpolation between equal pixels can exceed their value by a rounding error, which must not set a bit.
INTERPOLATION_TOLERANCE = 1e-3

GABOR_FREQUENCY_COUNT = 5
GABOR_ORIENTATION_COUNT = 8
GABOR_IMAGE_SIZE = 64
GABOR_CELL_SIZE = 8
#: Those of the 8 x 8 cells that lie on the face.
GABOR_FACE_CELLS = np.s_[1:, 1:-1]


class Texture:
    """Fast variants of HOG and LBP, concatenated.

    Without `patterns` it is HOG alone, at about a third of the cost. Bundles store the option's name.
    """

    models: ClassVar[tuple[str, ...]] = ()

    def __init__(self, patterns: bool = True) -> None:
        self._includes_lbp = patterns
        self._hog = HogExtractor((REGION_WIDTH, REGION_HEIGHT), block_stride=16, bin_count=16, signed=True)
        self._lbp_histogram = LbpHistogram()

    def describe(self, face: Face) -> Array:
        image = cv2.GaussianBlur(face.grey[FACE_REGION], (3, 3), 0)
        # The square roots keep a few large bins from dominating the distance.
        hog_features = unit_length(np.sqrt(self._hog.compute_features(image)))
        if not self._includes_lbp:
            return hog_features
        lbp_features = unit_length(np.sqrt(self._compute_lbp_histograms(image)))
        return unit_length(np.concatenate([hog_features, lbp_features]))

    def _compute_lbp_histograms(self, image: Array) -> Array:
        """Return the cell histograms of `image`, with each pixel's neighbours on a square."""
        margin = LBP_RADIUS
        padded = cv2.copyMakeBorder(image, margin, margin, margin, margin, cv2.BORDER_REPLICATE)
        codes = np.zeros_like(image)
        for row_offset, column_offset in LBP_NEIGHBOUR_OFFSETS:
            top = margin * (1 + row_offset)
            left = margin * (1 + column_offset)
            # Adding `codes` to itself shifts it left by one bit.
            codes += codes + (padded[top : top + REGION_HEIGHT, left : left + REGION_WIDTH] > image)
        return self._lbp_histogram.count_codes(codes)


class LbpHistogram:
    """Counts the uniform local binary patterns in each cell of the face region."""

    def __init__(self) -> None:
        self._bin_lookup_table = _build_bin_lookup_table()
        cell_rows, cell_columns = np.mgrid[:REGION_HEIGHT, :REGION_WIDTH] // LBP_CELL_SIZE
        cell_indices = cell_rows * (REGION_WIDTH // LBP_CELL_SIZE) + cell_columns
        # For each pixel, the index of its cell's first bin.
        self._bin_offsets = (cell_indices * LBP_BIN_COUNT).astype(np.uint16)
        self._total_bin_count = int(self._bin_offsets[-1, -1]) + LBP_BIN_COUNT

    def count_codes(self, codes: Array) -> Array:
        """Return the concatenated float32 cell histograms of `codes`, a 96 x 80 image of 8-bit patterns."""
        bin_indices = self._bin_offsets + cv2.LUT(codes, self._bin_lookup_table)
        return np.bincount(bin_indices.ravel(), minlength=self._total_bin_count).astype(np.float32)


def _build_bin_lookup_table() -> Array:
    """Return each 8-bit pattern's bin. The 58 with at most two transitions have one each; the rest share the last."""
    codes = np.arange(256)
    rotated_codes = codes >> 1 | (codes & 1) << 7
    is_uniform = np.array([transitions.bit_count() <= 2 for transitions in (codes ^ rotated_codes).tolist()])
    return np.where(is_uniform, is_uniform.cumsum() - 1, LBP_BIN_COUNT - 1).astype(np.uint8)


class Hog:
    """HOG as published (Dalal and Triggs 2005): nine unsigned orientations, 8-pixel cells and overlapping blocks."""

    models: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._hog = HogExtractor((REGION_WIDTH, REGION_HEIGHT), block_stride=8, bin_count=9)

    def describe(self, face: Face) -> Array:
        return unit_length(self._hog.compute_features(face.grey[FACE_REGION]))


class CircularLbp:
    """Circular LBP (Ahonen, Hadid and Pietikäinen 2006): eight neighbours at `radius` pixels, and a histogram per cell.

    Bundles store the option's name.
    """

    models: ClassVar[tuple[str, ...]] = ()

    def __init__(self, radius: float = 2) -> None:
        validate_range("radius", radius, 1, 8)
        angles = np.arange(8) * math.tau / 8
        self._margin = math.ceil(radius) + 1
        padded_centre = np.array([REGION_WIDTH - 1, REGION_HEIGHT - 1]) / 2 + self._margin
        self._shifted_centres = (padded_centre + radius * np.c_[np.cos(angles), np.sin(angles)]).tolist()
        self._histogram = LbpHistogram()

    def describe(self, face: Face) -> Array:
        return unit_length(np.sqrt(self._histogram.count_codes(self.compute_codes(face.grey[FACE_REGION]))))

    def compute_codes(self, grey: Array) -> Array:
        """Return the 8-bit pattern of each pixel of `grey`, a 96 x 80 uint8 image."""
        image = grey.astype(np.float32)
        # OpenCV 4 and 5 extrapolate the top right corner differently, so `getRectSubPix` must stay inside the image.
        margin = self._margin
        padded = cv2.copyMakeBorder(image, margin, margin, margin, margin, cv2.BORDER_REPLICATE)
        codes = np.zeros_like(grey)
        for centre in self._shifted_centres:
            neighbours = cv2.getRectSubPix(padded, (REGION_WIDTH, REGION_HEIGHT), centre)
            codes += codes + (neighbours > image + INTERPOLATION_TOLERANCE)
        return codes


class FaceParts:
    """Oriented gradients of the hair, eyes, nose, mouth and beard, as five slices of equal length and norm."""

    models: ClassVar[tuple[str, ...]] = ()

    def describe(self, face: Face) -> Array:
        return unit_length(unit_length(compute_region_gradients(face.grey)).ravel())


class Gabor:
    """The response magnitudes of 40 Gabor wavelets, averaged over cells (Liu and Wechsler 2002).

    There are eight orientations at each of five wavelengths, from 4 to 16 pixels of a 64-pixel face.
    """

    models: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        self._wavelet_spectra = []
        for frequency_index in range(GABOR_FREQUENCY_COUNT):
            wavelength = 4 * math.sqrt(2) ** frequency_index
            for orientation_index in range(GABOR_ORIENTATION_COUNT):
                angle = math.pi * orientation_index / GABOR_ORIENTATION_COUNT
                self._wavelet_spectra.append(_compute_gabor_spectrum(wavelength, angle))

    def describe(self, face: Face) -> Array:
        # The maps are stacked vertically, so that one `resize` averages the cells of all of them.
        stacked_maps = self.compute_magnitudes(face.grey).reshape(-1, GABOR_IMAGE_SIZE)
        scale = 1 / GABOR_CELL_SIZE
        cell_means = cv2.resize(stacked_maps, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        grid_size = GABOR_IMAGE_SIZE // GABOR_CELL_SIZE
        face_cells = cell_means.reshape(-1, grid_size, grid_size)[:, *GABOR_FACE_CELLS]
        # Each wavelet's map is normalized separately, because faces have far more energy at low frequencies.
        return unit_length(unit_length(np.sqrt(face_cells).reshape(len(face_cells), -1)).ravel())

    def compute_magnitudes(self, grey: Array) -> Array:
        """Return the 40 x 64 x 64 response magnitudes of the image `grey`, by frequency and then by orientation."""
        image = cv2.resize(grey, (GABOR_IMAGE_SIZE, GABOR_IMAGE_SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)
        # One forward transform serves all wavelets.
        spectrum = cv2.dft(image, flags=cv2.DFT_COMPLEX_OUTPUT)
        responses = np.stack([cv2.idft(spectrum * wavelet, flags=cv2.DFT_SCALE) for wavelet in self._wavelet_spectra])
        return np.abs(responses.view(np.complex64)[..., 0])


def _compute_gabor_spectrum(wavelength: float, angle: float) -> Array:
    """Return a wavelet's spectrum, a Gaussian around its frequency, repeated for the real and imaginary channels.

    `wavelength` is in pixels and `angle` in radians. The envelope's standard deviation is half the wavelength.
    """
    frequencies = np.fft.fftfreq(GABOR_IMAGE_SIZE) * wavelength
    x_frequencies, y_frequencies = np.meshgrid(frequencies, frequencies)
    squared_distances = (x_frequencies - math.cos(angle)) ** 2 + (y_frequencies - math.sin(angle)) ** 2
    gain = np.exp(-(math.pi**2) / 2 * squared_distances)
    gain[0, 0] = 0  # Without a DC component, the response does not depend on the mean brightness.
    return np.dstack([gain, gain]).astype(np.float32)

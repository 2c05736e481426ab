"""Descriptors of the face's pixels: raw, illumination-normalized, or as their lowest spatial frequencies."""

from typing import ClassVar

import cv2
import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.faces.face import Face
from faceroute.recognizers.contracts import validate_integer

#: The 96 x 80 pixels of the crop from forehead to chin, without the corners that show the background.
FACE_REGION = np.s_[16:112, 16:96]
GAMMA_LOOKUP_TABLE = ((np.arange(256) + 4) ** 0.2).astype(np.float32)


def downscale_face(face: Face) -> Array:
    """Return the `FACE_REGION` of `face` as a 48 x 40 uint8 greyscale image."""
    return cv2.resize(face.grey[FACE_REGION], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


class Pixels:
    """Illumination-normalized pixels, after Tan and Triggs (2010)."""

    models: ClassVar[tuple[str, ...]] = ()

    def describe(self, face: Face) -> Array:
        # Gamma compression turns illumination from a factor into an offset, which the band-pass filter then removes.
        image = cv2.LUT(downscale_face(face), GAMMA_LOOKUP_TABLE)
        filtered = (cv2.GaussianBlur(image, (0, 0), 0.7) - cv2.GaussianBlur(image, (0, 0), 2.0)).ravel()
        return unit_length(np.tanh(filtered / (np.abs(filtered).mean() + 1e-6)))


class Grey:
    """Greyscale pixels, as Eigenfaces use them. Only the global brightness and contrast are normalized."""

    models: ClassVar[tuple[str, ...]] = ()

    def describe(self, face: Face) -> Array:
        pixels = downscale_face(face).astype(np.float32).ravel()
        return unit_length(pixels - pixels.mean())


class Dct:
    """The lowest `block` x `block` coefficients of the discrete cosine transform, except the DC coefficient.

    Bundles store the option's name.
    """

    models: ClassVar[tuple[str, ...]] = ()

    def __init__(self, block: int = 16) -> None:
        self._block_size = validate_integer("block", block, 2, 40)

    def describe(self, face: Face) -> Array:
        coefficients = cv2.dct(downscale_face(face).astype(np.float32))
        return unit_length(coefficients[: self._block_size, : self._block_size].ravel()[1:])

"""A photo that can be sampled at any position and scale, and decodes no more pixels than that needs."""

import math
from collections.abc import Callable
from copy import copy

import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.faces.decode import PhotoSource, decode_image, read_source

#: Upsampling by this factor loses nothing that a recognizer uses, and often saves a second decode.
MAX_UPSAMPLING_FACTOR = 1.12


def compute_reduction(scale: float) -> int:
    """Return the largest power of two by which a photo may be downscaled before it is sampled every `scale` pixels."""
    return 1 << max(0, int(math.log2(scale * MAX_UPSAMPLING_FACTOR)))


class Photo:
    """An image as a pyramid of RGB levels, each of which is decoded or computed on first use.

    `source` is a path, bytes, a binary file, a Pillow image, or a uint8 array in RGB, RGBA or greyscale. `name`
    identifies it in error messages, unless it is a path. The constructor raises `UnreadablePhoto` for invalid data
    and `PhotoTooLarge` past a size limit.

    Coordinates are pixels at full size, after the EXIF orientation is applied. A level is identified by its
    reduction: the power of two by which its width and height are smaller than the photo's.
    """

    def __init__(self, source: PhotoSource, name: str = "the photo") -> None:
        content, name = read_source(source, name)
        if isinstance(content, bytes):
            self._content = content
            pixels, reduction = decode_image(content, name)
        else:
            self._content = b""
            pixels = content
            reduction = 1
        #: The photo's name in error messages.
        self.name = name
        #: The height in pixels, rounded up to a multiple of the reduction at which the photo was first decoded.
        self.height: int = pixels.shape[0] * reduction
        #: The width in pixels, rounded like `height`.
        self.width: int = pixels.shape[1] * reduction
        self._min_reduction = 1
        self._original: Photo | None = None
        self._levels = {reduction: pixels}

    @property
    def original(self) -> "Photo":
        """The photo before any call of `filtered`."""
        return self._original or self

    def select_reduction(self, scale: float) -> int:
        """Return the reduction of the level from which the photo is sampled every `scale` pixels."""
        return max(self._min_reduction, compute_reduction(scale))

    def get_pixels(self, reduction: int = 1) -> Array:
        """Return the level `reduction`, a power of two, as height x width x 3 uint8 RGB. It must not be modified.

        A filtered photo returns unfiltered pixels for a higher resolution than it was filtered at. Decoding a new
        level can raise the same errors as the constructor.
        """
        if reduction < self._min_reduction:
            return self.original.get_pixels(reduction)
        if reduction not in self._levels:
            if reduction < min(self._levels):
                pixels, actual_reduction = decode_image(self._content, self.name, reduction)
                self._levels[actual_reduction] = pixels
                return self.get_pixels(reduction)
            larger_level = self.get_pixels(reduction // 2)
            height = max(1, larger_level.shape[0] // 2)
            width = max(1, larger_level.shape[1] // 2)
            # Even dimensions keep OpenCV on its fast path, and the factor exactly two.
            trimmed = larger_level[: 2 * height, : 2 * width]
            self._levels[reduction] = cv2.resize(trimmed, (width, height), interpolation=cv2.INTER_AREA)
        return self._levels[reduction]

    def decode_at_scale(self, scale: float) -> None:
        """Decode the level for sampling every `scale` pixels now, so that smaller levels need no separate decode."""
        reduction = self.select_reduction(scale)
        if reduction < min(self._levels):
            self.get_pixels(reduction)

    def filtered(self, change: Callable[[Array], Array], reduction: int, window: Array | None = None) -> "Photo":
        """Return a copy of the photo, with the image filter `change` applied to its level `reduction`.

        `change` receives a height x width x 3 uint8 RGB array, and returns an array of the same shape. The copy is
        never sampled at a higher resolution than that level. To save time on a large photo, `window` limits the
        filter to the bounding box of an N x 2 array of (x, y) points.
        """
        pixels = self.get_pixels(reduction).copy()
        region = pixels
        if window is not None:
            corners = np.array([window.min(0), window.max(0)]) / reduction
            (left, top), (right, bottom) = corners.clip(0).astype(int)
            region = pixels[top : bottom + 1, left : right + 1]
        if region.size:
            region[:] = change(region)
        result = copy(self)
        result._levels = {reduction: pixels}
        result._min_reduction = reduction
        result._original = self.original
        return result

    def warp_region(self, to_photo: Array, width: int, height: int, border: int = cv2.BORDER_REPLICATE) -> Array:
        """Return a `height` x `width` x 3 uint8 RGB image, sampled from the photo without aliasing.

        `to_photo` is a 2 x 3 similarity transform: the output pixel (x, y) lies at `to_photo @ (x, y, 1)`. `border`
        is the OpenCV border mode for positions outside the photo.
        """
        (xx, xy, left), (yx, yy, top) = to_photo.tolist()
        reduction = self.select_reduction(math.hypot(xx, yx))
        half_block = (reduction - 1) / 2  # A pixel of a level lies at the centre of the block that it averages.
        to_level = np.divide([[xx, xy, left - half_block], [yx, yy, top - half_block]], reduction)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(self.get_pixels(reduction), to_level, (width, height), flags=flags, borderMode=border)

"""Recognise a stored photo by its pixels.

Crops of one photo differ between releases, bundles and CPUs: the header changes, the window moves by whole pixels, the
reduction may double, and a treatment may have filtered the pixels. So the faces are correlated at the best offset.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.faces.detection import Detection
from faceroute.faces.face import Face
from faceroute.gallery.crops import MAX_RECOGNISABILITY_KEY, REDUCTION_KEY, decode_crop, extract_window

#: The Pearson correlation from which a photo is the stored one. Consecutive video frames reach 0.994. A filtered crop
#: needs a margin, because another bundle may choose other treatments.
MIN_CORRELATION = 0.998
MIN_FILTERED_CORRELATION = 0.985
#: As fractions of the face's size: the size of the compared square, and the largest offset between two detections.
PATCH_FRACTION = 0.7
MAX_OFFSET_FRACTION = 0.2
#: In pixels. The blur suppresses the noise and thin lines that treatments and compression change.
BLUR_SIGMA = 0.7


@dataclass(frozen=True)
class CropPixels:
    """A crop's luminance, and the face's position in it. One of its pixels spans `reduction` pixels of the photo."""

    luminance: Array
    detection: Detection
    reduction: int
    is_filtered: bool

    @classmethod
    def from_crop(cls, crop: bytes) -> Self:
        """Decode a stored `crop` of any release."""
        header, pixels, detection = decode_crop(crop)
        luminance = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        return cls(luminance, detection, header[REDUCTION_KEY], MAX_RECOGNISABILITY_KEY in header)

    def extract_square(self, reduction: int, size: float) -> Array:
        """Return the blurred square of `size` pixels around the face at `reduction`, clipped to the crop."""
        scale = self.reduction / reduction
        image = cv2.resize(self.luminance, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        centre = self.detection.points.mean(axis=0) * scale
        left, top = np.clip(centre - size / 2, 0, None).astype(int)
        right, bottom = np.clip(centre + size / 2, 0, None).astype(int)
        return cv2.GaussianBlur(image.astype(np.float32), (0, 0), BLUR_SIGMA)[top:bottom, left:right]


def extract_versions(face: Face) -> list[CropPixels]:
    """Return the pixels around `face` in the original photo, and also after filtering if a treatment filtered them."""
    versions = []
    for photo in dict.fromkeys([face.photo.original, face.photo]):
        pixels, detection, reduction = extract_window(face, photo)
        luminance = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        versions.append(CropPixels(luminance, detection, reduction, photo is not face.photo.original))
    return versions


def is_same_photo(stored: CropPixels, versions: Sequence[CropPixels]) -> bool:
    """Return whether `stored` was cut from the photo for which `extract_versions` returned `versions`."""
    min_correlation = MIN_FILTERED_CORRELATION if stored.is_filtered else MIN_CORRELATION
    return any(_correlate_faces(stored, version) >= min_correlation for version in versions)


def _correlate_faces(first: CropPixels, second: CropPixels) -> float:
    """Return the highest correlation of the face in `first` with the pixels near the face in `second`."""
    reduction = max(first.reduction, second.reduction)
    if reduction > 2 * min(first.reduction, second.reduction):
        return 0.0
    face_size = math.sqrt(first.detection.box[2:].prod()) * first.reduction / reduction
    patch = first.extract_square(reduction, PATCH_FRACTION * face_size)
    region = second.extract_square(reduction, (PATCH_FRACTION + 2 * MAX_OFFSET_FRACTION) * face_size)
    if not patch.size or patch.shape[0] > region.shape[0] or patch.shape[1] > region.shape[1]:
        return 0.0
    return float(cv2.matchTemplate(region, patch, cv2.TM_CCOEFF_NORMED).max())

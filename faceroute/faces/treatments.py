"""Treatments preprocess a photo before it is scored. Each yields candidate faces; the most recognisable is kept."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Protocol

import cv2
import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.faces.detection import Detector
from faceroute.faces.face import INNER_FACE, Face
from faceroute.faces.photo import Photo
from faceroute.faces.tiny_network import EMBEDDING_LENGTH, TINY_SHA256, TinyNetwork

if TYPE_CHECKING:
    from faceroute.quality.vector import Quality

#: The largest detection pass of a treatment, in pixels. It still finds the portrait of an ID card on an A4 page.
MAX_SEARCH_PASS_SIZE = 640
#: `Straighten` corrects a tilt below this, and `Turn` a larger one.
MAX_TILT_DEGREES = 60
#: The mean grey level to which `Brighten` raises a face.
TARGET_GREY_LEVEL = 120
#: Standard deviations of the Gaussian blur, in crop pixels. Chroma carries little detail, and most of the noise.
LUMINANCE_SIGMA = 0.6
CHROMA_SIGMA = 2.0
#: Fine lines cover about a fifth of a document, so this percentile of the black-hat transform is their amplitude.
LINE_AMPLITUDE_PERCENTILE = 88
#: Red, green and blue of skin, relative to its luminance. The ratios differ little between light and dark skin.
SKIN_RGB_RATIOS = np.array([1.17, 0.95, 0.8], np.float32)
LUMINANCE_WEIGHTS = (0.299, 0.587, 0.114)
#: A face lacks skin colour if red exceeds blue by less than this fraction of green, which approximates luminance.
MIN_RED_EXCESS = 0.08
#: A cosine that the `tiny` embeddings of two different subjects practically never reach.
MIN_GHOST_SIMILARITY = 0.55


class Treatment(Protocol):
    """A plugin that preprocesses a degraded photo, in the entry-point group `faceroute.treatments`.

    The constructor takes the options from the config as keyword arguments. Threads share one instance. A treatment
    never receives the other photo of a comparison, so it cannot add attempts.
    """

    @property
    def models(self) -> tuple[str, ...]:
        """The hexadecimal SHA-256 of each model file that the treatment runs. It may be a plain attribute."""

    def treat(self, photo: Photo, face: Face | None, quality: "Quality | None", detector: Detector) -> Iterable[Face]:
        """Return or yield candidate faces from `photo`, the most promising first, or none if it does not apply.

        `face` is the best face so far and `quality` its quality; both are None if no face was detected. `detector`
        is the bundle's detector. Create candidates with `Face.filtered`, `Face.redetected` and `Face.found`, and
        modify no argument. faceroute keeps the most recognisable face.
        """


class Turn:
    """Finds a face that is sideways or upside down."""

    models: ClassVar[tuple[str, ...]] = ()

    def treat(self, photo: Photo, face: Face | None, quality: "Quality | None", detector: Detector) -> Iterator[Face]:
        """Yield the face at each multiple of 90 degrees, nearest to the estimated roll first, and then between them."""
        roll = quality.roll if quality else 90
        for quarter_turns in sorted((1, -1, 2), key=lambda count: abs(math.remainder(90 * count - roll, 360))):
            candidate = Face.found(photo, detector, quarter_turns=quarter_turns, largest_side=MAX_SEARCH_PASS_SIZE)
            if candidate:
                yield candidate
        # Halfway between two multiples of 90 degrees, the detector is poor at both.
        if face:
            if abs(roll) > MAX_TILT_DEGREES / 2:
                yield face.redetected(detector, roll)
            return
        for diagonal in (0.5, -0.5, 1.5, -1.5):
            candidate = Face.found(photo, detector, quarter_turns=diagonal, largest_side=MAX_SEARCH_PASS_SIZE // 2)
            if candidate:
                yield candidate


class Straighten:
    """Corrects the landmarks of a face with a large roll, which detectors locate inaccurately."""

    models: ClassVar[tuple[str, ...]] = ()

    def treat(self, photo: Photo, face: Face | None, quality: "Quality | None", detector: Detector) -> Iterator[Face]:
        """Yield `face`, detected again in a window that cancels `quality.roll`."""
        if face and quality and quality.tilt < MAX_TILT_DEGREES:
            yield face.redetected(detector, quality.roll)


class Brighten:
    """Raises a dark face to a normal exposure and denoises it. Gain alone would amplify the noise."""

    models: ClassVar[tuple[str, ...]] = ()

    def treat(self, photo: Photo, face: Face | None, quality: "Quality | None", detector: Detector) -> Iterator[Face]:
        """Yield `face` brightened, or without one, the face that is detected in the brightened `photo`."""
        if face:
            scale = face.scale / photo.select_reduction(face.scale)
            brighten = partial(_brighten_pixels, mean_level=face.grey[INNER_FACE].mean(), scale=scale)
            yield face.filtered(brighten).redetected(detector)
            return
        reduction = photo.select_reduction(max(photo.width, photo.height) / MAX_SEARCH_PASS_SIZE)
        brightened = photo.filtered(lambda pixels: _brighten_pixels(pixels, pixels.mean(), 1), reduction)
        candidate = Face.found(brightened, detector, largest_side=MAX_SEARCH_PASS_SIZE)
        if candidate:
            yield candidate


class Descreen:
    """Removes the fine lines that ID cards print over the portrait."""

    models: ClassVar[tuple[str, ...]] = ()

    def treat(self, photo: Photo, face: Face | None, quality: "Quality | None", detector: Detector) -> Iterator[Face]:
        """Yield `face` without dark lines, and then without light lines."""
        if face:
            yield face.filtered(_remove_dark_lines).redetected(detector)
            yield face.filtered(_remove_light_lines)


class Recolour:
    """Gives a grey or tinted face the hue of skin, which the networks expect. Its luminance is kept."""

    models: ClassVar[tuple[str, ...]] = ()

    def treat(self, photo: Photo, face: Face | None, quality: "Quality | None", detector: Detector) -> Iterator[Face]:
        """If `face` lacks skin colour, yield it recoloured, and then also without dark lines."""
        if not face:
            return
        red, green, blue, _ = cv2.mean(face.crop[INNER_FACE])
        if red - blue < MIN_RED_EXCESS * green or green > red:
            recoloured = face.filtered(partial(cv2.transform, m=np.outer(SKIN_RGB_RATIOS, LUMINANCE_WEIGHTS)))
            yield recoloured.redetected(detector)
            # Such a portrait is usually on an ID card, and no quality measure detects faint lines.
            yield recoloured.filtered(_remove_dark_lines).redetected(detector)


class SkipGhost:
    """Ignores the ghost image, a faded copy of the portrait on many ID cards, which would be a competing face."""

    models: ClassVar[tuple[str, ...]] = (TINY_SHA256,)

    def __init__(self) -> None:
        self._network = TinyNetwork()

    def treat(self, photo: Photo, face: Face | None, quality: "Quality | None", detector: Detector) -> Iterator[Face]:
        """If `face` and its one or two competing faces show the same subject, yield each, by descending contrast."""
        if not face or not 0 < len(face.competing_faces) <= 2:
            return
        detections = (face.detection, *face.competing_faces)
        candidates = [Face.from_detection(photo, detection).redetected(detector) for detection in detections]
        embeddings = unit_length(np.stack([self._network(candidate)[:EMBEDDING_LENGTH] for candidate in candidates]))
        if (embeddings @ embeddings.T).min() > MIN_GHOST_SIMILARITY:
            yield from sorted(candidates, key=lambda candidate: -candidate.grey.std())


def _brighten_pixels(pixels: Array, mean_level: float, scale: float) -> Array:
    """Raise `mean_level` to `TARGET_GREY_LEVEL`, and denoise. One crop pixel spans `scale` of `pixels`.

    It computes in floats, since a dark photo has too few grey levels to be rounded twice.
    """
    gain = np.float32(max(1, TARGET_GREY_LEVEL / max(mean_level, 1)))
    ycrcb = cv2.cvtColor(pixels * gain, cv2.COLOR_RGB2YCrCb)
    denoised = cv2.GaussianBlur(ycrcb, (0, 0), CHROMA_SIGMA * scale)
    denoised[..., 0] = cv2.GaussianBlur(ycrcb[..., 0], (0, 0), LUMINANCE_SIGMA * scale)
    return cv2.convertScaleAbs(np.maximum(cv2.cvtColor(denoised, cv2.COLOR_YCrCb2RGB), 0))


def _remove_dark_lines(pixels: Array) -> Array:
    """Fill thin dark details, by no more than the lines' amplitude, so that the eyes and the mouth keep theirs."""
    details = cv2.morphologyEx(pixels, cv2.MORPH_BLACKHAT, np.ones((3, 3), np.uint8))
    margin = len(details) // 4
    green_sample = details[margin : len(details) - margin : 3, ::3, 1]
    amplitude = int(np.percentile(green_sample, LINE_AMPLITUDE_PERCENTILE))
    return cv2.add(pixels, np.minimum(details, amplitude))


def _remove_light_lines(pixels: Array) -> Array:
    return 255 - _remove_dark_lines(255 - pixels)

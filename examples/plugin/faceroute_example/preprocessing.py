"""Components that run before recognition: a detector, a quality measure, a treatment and a liveness check."""

import cv2
import numpy as np

from faceroute import parts
from faceroute.arrays import Array
from faceroute.faces.detection import Detection, Detector
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.quality.vector import Quality


class EqualisedDetector:
    """Runs the installed detector `inner` on the image after histogram equalization."""

    def __init__(self, inner: str = "mtcnn") -> None:
        self._inner = parts.build("detectors", {"part": inner})
        self.sure = self._inner.sure
        self.models = self._inner.models

    def detect(self, image: Array) -> list[Detection]:
        grey = cv2.equalizeHist(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
        return self._inner.detect(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB))


class Symmetry:
    """The correlation of a face with its mirror image. Yaw, side lighting and occlusion lower it."""

    names = ("symmetry",)
    models = ()

    def measure(self, face: Face) -> tuple[float]:
        centred = face.grey - face.grey.mean()
        correlation = (centred * centred[:, ::-1]).sum() / (np.square(centred).sum() + 1)
        return (float(correlation),)


class Positive:
    """Inverts a film negative. The selector learns which photos benefit from this treatment."""

    models = ()

    def treat(self, photo: Photo, face: Face | None, quality: Quality | None, detector: Detector) -> list[Face]:
        treated_face = Face.found(photo.filtered(cv2.bitwise_not, reduction=1), detector)
        return [treated_face] if treated_face else []


class Colourful:
    """Rejects a greyscale print, AND NO OTHER ATTACK: a colour print or a screen passes.

    `least` is the minimum mean range of a pixel's three channels, from 0 to 255.
    """

    def __init__(self, least: float = 5.0) -> None:
        self._min_chroma = least

    def __call__(self, pixels: Array, box: tuple[int, int, int, int]) -> bool:
        left, top, width, height = box
        chroma = np.ptp(pixels[top : top + height, left : left + width], axis=2)
        return bool(chroma.mean() >= self._min_chroma)

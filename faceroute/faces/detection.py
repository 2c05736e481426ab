"""The interface of a face detector, and the detections that it returns."""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import cv2
import numpy as np

from faceroute.arrays import Array


@dataclass(frozen=True)
class Detection:
    """The position of one face in an image. Coordinates are in pixels, with x to the right and y down."""

    #: A float array of the bounding box's x, y, width and height. It may extend past the image.
    box: Array
    #: A 5 x 2 float array of landmarks as (x, y): left eye, right eye, nose tip, left and right mouth corner.
    #: Left and right are the viewer's.
    points: Array
    #: The detector's confidence that this is a face, from 0 to 1.
    confidence: float
    #: The clockwise rotation of the detector's input within the photo, in degrees. A detector leaves it at 0.
    angle: float = 0.0

    @property
    def size(self) -> float:
        """The geometric mean of the box's width and height, in pixels."""
        return (self.box.item(2) * self.box.item(3)) ** 0.5

    @property
    def centre(self) -> Array:
        """The (x, y) of the centre of the box."""
        return self.box[:2] + self.box[2:] / 2

    def apply_transform(self, scale: float, offset: Array, angle: float = 0.0) -> "Detection":
        """Return this detection in the coordinates of a transformed image.

        The image is scaled by `scale`, rotated `angle` degrees clockwise about its origin, and then translated by
        `offset`, which is (x, y) in pixels.
        """
        if not angle:
            box = self.box * scale
            box[:2] += offset
            return Detection(box, self.points * scale + offset, self.confidence, self.angle)
        matrix = scale * _build_rotation_matrix(angle).T
        # The box stays axis-aligned, so width and height swap if the rotation is nearer to 90 degrees than to 0.
        is_near_upright = abs(matrix[0, 0]) >= abs(matrix[0, 1])
        box_size = scale * (self.box[2:] if is_near_upright else self.box[:1:-1])
        box = np.append(self.centre @ matrix + offset - box_size / 2, box_size)
        return Detection(box, self.points @ matrix + offset, self.confidence, self.angle + angle)

    def flip_horizontally(self, width: int) -> "Detection":
        """Return this detection in the horizontal flip of an image that is `width` pixels wide."""
        box = self.box.copy()
        box[0] = width - 1 - box[0] - box[2]
        # The left and right landmarks swap.
        landmarks = self.points[[1, 0, 2, 4, 3]] * (-1, 1) + (width - 1, 0)
        return Detection(box, landmarks, self.confidence)


class Detector(Protocol):
    """A plugin that finds faces, in the entry-point group `faceroute.detectors`.

    The constructor takes no arguments. Threads share one instance. faceroute scales and pads the photo, and may call
    `detect` several times for one photo, at different sizes and rotations.
    """

    #: The confidence threshold, from 0 to 1. A detection below it causes another detection pass, and is ignored if
    #: the same pass has a detection that reaches it.
    sure: ClassVar[float]
    #: The hexadecimal SHA-256 of each model file that the detector runs. A bundle does not load with other files.
    models: ClassVar[tuple[str, ...]]

    def detect(self, image: Array) -> list[Detection]:
        """Return the faces in `image`, in any order and in its pixel coordinates. The list is empty if there are none.

        `image` is a height x width x 3 uint8 RGB array, whose height and width are multiples of 32. It must not be
        modified.
        """


@dataclass(frozen=True)
class DetectionPasses:
    """How a photo is scaled for a detector. A detector without the attribute `passes` gets these defaults."""

    #: The longer dimension of the image in the first pass, in pixels.
    first_pass_size: int = 160
    #: If a face has this size in a pass, in pixels, any other face of its size is assumed to be detected too.
    min_conclusive_face_size: int = 36
    #: Whether the flipped crop is wider, and has its landmarks detected in a window that cancels the face's roll.
    upright: bool = False


_DEFAULT_PASSES = DetectionPasses()


def get_detection_passes(detector: Detector) -> DetectionPasses:
    """Return the attribute `passes` of `detector`, or the defaults if it has none."""
    return getattr(detector, "passes", _DEFAULT_PASSES)


def suppress_non_maxima(boxes: Array, confidences: Array, max_overlap: float) -> Array:
    """Return the indices of the `boxes` that non-maximum suppression keeps, by descending `confidences`.

    `boxes` is N x 4, as x, y, width and height. `max_overlap` is the threshold on intersection over union.
    """
    return np.asarray(cv2.dnn.NMSBoxes(boxes.tolist(), confidences.tolist(), 0.0, max_overlap), dtype=np.intp)


def _build_rotation_matrix(degrees: float) -> Array:
    """Return the 2 x 2 matrix of a rotation that is clockwise in image coordinates."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    return np.array([[cosine, -sine], [sine, cosine]])

"""The YuNet detector (Wu, Peng and Yu 2023)."""

from functools import lru_cache
from typing import ClassVar

import numpy as np

from faceroute.arrays import Array
from faceroute.faces.detection import Detection, DetectionPasses, suppress_non_maxima
from faceroute.runtime.models import YUNET, Network, prepare_model

MIN_CONFIDENCE = 0.6
#: Anchors belong to the same face if their boxes differ by less than this fraction of its height.
MAX_BOX_DIFFERENCE = 0.2


class YuNet:
    """A `Detector`. The constructor raises `ModelUnavailable` if the model cannot be read or downloaded."""

    sure: ClassVar[float] = 0.8
    models: ClassVar[tuple[str, ...]] = (YUNET.sha256,)

    def __init__(self) -> None:
        model = prepare_model(YUNET.resolve_path(), YUNET.sha256, _convert_model)
        self._network = Network(model, dynamic_input_size=True)

    def detect(self, image: Array) -> list[Detection]:
        """Return the faces in the uint8 RGB `image`, by descending confidence."""
        outputs = self._network(image[None])[0]
        squared_confidences = outputs[0] * outputs[1]
        (indices,) = (squared_confidences > MIN_CONFIDENCE**2).nonzero()
        if not len(indices):
            return []
        confidences = np.sqrt(squared_confidences.take(indices))

        # Each column is an anchor: its box's centre (2) and log size (2), and its landmarks (10), in strides.
        strides, origins = _build_anchors(*image.shape[:2])
        coordinates = outputs[2:].take(indices, axis=1)
        np.exp(coordinates[2:4], out=coordinates[2:4])
        coordinates = coordinates * strides.take(indices) + origins.take(indices, axis=1)
        coordinates[:2] -= coordinates[2:4] / 2
        boxes = coordinates[:4].T

        detections = []
        for index in suppress_non_maxima(boxes, confidences, max_overlap=0.3).tolist():
            # Several anchors detect each face, and their mean has less variance than the most confident one.
            differences = np.maximum.reduce(np.abs(boxes - boxes[index]), axis=1)
            is_same_face = differences < MAX_BOX_DIFFERENCE * boxes[index, 3]
            mean = coordinates @ is_same_face / np.count_nonzero(is_same_face)
            detections.append(Detection(mean[:4], mean[4:].reshape(5, 2), confidences.item(index)))
        return detections


class QuickYuNet(YuNet):
    """YuNet with a smaller first pass on every photo, and a more accurate flipped crop for the hard ones."""

    passes: ClassVar[DetectionPasses] = DetectionPasses(first_pass_size=128, min_conclusive_face_size=20, upright=True)


@lru_cache(maxsize=64)
def _build_anchors(height: int, width: int) -> tuple[Array, Array]:
    """Return the stride of each of the N anchors, and the 14 x N origins of their centres, sizes and landmarks."""
    levels = []
    for stride in (8, 16, 32):
        y, x = np.mgrid[0:height:stride, 0:width:stride]
        levels.append([x.ravel(), y.ravel(), np.full(x.size, stride)])
    x, y, strides = np.hstack(levels).astype(np.float32)
    zeros = np.zeros_like(x)
    landmark_origins = [x, y] * 5
    return strides, np.array([x, y, zeros, zeros, *landmark_origins])


def _convert_model(content: bytes) -> bytes:
    from faceroute.runtime.graphs import prepare_yunet  # `onnx` is slow to import, and needed only on a cache miss.

    return prepare_yunet(content)

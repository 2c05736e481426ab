"""The MTCNN detector (Zhang, Zhang, Li and Qiao 2016): a proposal, a refinement and an output network."""

from functools import lru_cache, partial
from importlib.metadata import distribution
from pathlib import Path
from typing import ClassVar

import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.faces.detection import Detection, DetectionPasses, suppress_non_maxima
from faceroute.runtime.models import Network, prepare_model, validate_checksum

STAGE_SHA256 = {
    "pnet": "ea6b0c3e685ebee3165326ad6484acc95f2ef78f1c94fbf40a55704fa989f7b5",
    "rnet": "cb00e6460f3c98b0bfafaba3c0a0ded4bdf6e62cee7174d969e8670d7e757fee",
    "onet": "94f6ea2f4cf985275ee958cdd762d17b6009348a4fb9d8c6be39ba73ffd22ca3",
}
#: The receptive field of the proposal network, in pixels.
CELL_SIZE = 12
MIN_FACE_SIZE = 28
PYRAMID_SCALE_FACTOR = 0.709


class Mtcnn:
    """A `Detector` whose weights come with the package `mtcnn`, so that it needs no download."""

    sure: ClassVar[float] = 0.95
    models: ClassVar[tuple[str, ...]] = tuple(STAGE_SHA256.values())
    #: Of two proposals with a higher intersection over union, only the more confident is refined.
    max_proposal_overlap: ClassVar[float] = 0.6

    def __init__(self) -> None:
        self._proposal_network = _load_network("pnet")
        self._refinement_network = _load_network("rnet")
        self._output_network = _load_network("onet")

    def detect(self, image: Array) -> list[Detection]:
        """Return the faces in the uint8 RGB `image`, by descending confidence."""
        max_refinement_count, max_output_count = self._get_candidate_limits(max(image.shape))
        boxes = self._propose_boxes(image)[:max_refinement_count]
        boxes, _, _ = _run_stage(
            self._refinement_network, image, boxes, input_size=24, min_confidence=0.5, max_overlap=0.4
        )
        boxes, landmarks, confidences = _run_stage(
            self._output_network, image, boxes[:max_output_count], input_size=48, min_confidence=0.7, max_overlap=0.3
        )
        return [
            Detection(box, face_landmarks.reshape(2, 5).T, float(confidence))
            for box, face_landmarks, confidence in zip(boxes, landmarks, confidences, strict=True)
        ]

    def _get_candidate_limits(self, image_size: int) -> tuple[int, int]:
        """Return the maximum candidate counts of the second and third stages, whose cost is per candidate."""
        factor = max(1, round(image_size / 160))
        return 12 * factor, 3 * factor

    def _propose_boxes(self, image: Array) -> Array:
        """Run the proposal network on an image pyramid. Return N x 4 boxes, by descending confidence."""
        level_outputs = [np.empty((6, 0), np.float32)]
        grids = []
        scale = CELL_SIZE / MIN_FACE_SIZE
        level = image
        while min(image.shape[:2]) * scale >= CELL_SIZE:
            level_size = (round(image.shape[1] * scale), round(image.shape[0] * scale))
            interpolation = cv2.INTER_AREA if level is image else cv2.INTER_LINEAR
            level = cv2.resize(level, level_size, interpolation=interpolation)
            output = self._proposal_network(level[None])[0]
            level_outputs.append(output.reshape(6, -1))
            grids.append((*output.shape[1:], scale))
            scale *= PYRAMID_SCALE_FACTOR
        outputs = np.concatenate(level_outputs, axis=1)
        confidences = _compute_face_probability(outputs[4], outputs[5])
        (indices,) = (confidences > 0.5).nonzero()
        boxes = _apply_box_offsets(_build_cell_boxes(tuple(grids))[indices], outputs[:4, indices].T)
        return boxes[suppress_non_maxima(boxes, confidences[indices], self.max_proposal_overlap)]


class QuickMtcnn(Mtcnn):
    """MTCNN with a smaller first pass, in which it refines only a few distinct candidates."""

    passes: ClassVar[DetectionPasses] = DetectionPasses(first_pass_size=128)
    max_proposal_overlap: ClassVar[float] = 0.4

    def _get_candidate_limits(self, image_size: int) -> tuple[int, int]:
        if image_size <= self.passes.first_pass_size:
            return 4, 2
        return super()._get_candidate_limits(image_size)


@lru_cache(maxsize=8)
def _build_cell_boxes(grids: tuple[tuple[int, int, float], ...]) -> Array:
    """Return the box of every cell in image coordinates. `grids` has each level's row count, column count and scale."""
    boxes = [np.empty((0, 4))]
    for row_count, column_count, scale in grids:
        y, x = np.indices((row_count, column_count)).reshape(2, -1)
        boxes.append(np.column_stack([2 * x, 2 * y, np.full((len(x), 2), CELL_SIZE)]) / scale)
    return np.vstack(boxes)


def _run_stage(
    network: Network, image: Array, boxes: Array, input_size: int, min_confidence: float, max_overlap: float
) -> tuple[Array, Array, Array]:
    """Return the boxes that `network` confirms, their landmarks (all x, then all y) and descending confidences."""
    if not len(boxes):
        return boxes, boxes, boxes
    sizes = boxes[:, 2:].max(axis=1, keepdims=True).clip(min=2)
    squares = np.hstack([boxes[:, :2] + (boxes[:, 2:] - sizes) / 2, sizes, sizes])
    outputs = network(np.stack([_extract_patch(image, square, input_size) for square in squares]))
    confidences = _compute_face_probability(outputs[:, -2], outputs[:, -1])
    boxes = _apply_box_offsets(squares, outputs[:, :4])
    indices = suppress_non_maxima(boxes, confidences, max_overlap)
    indices = indices[confidences[indices] > min_confidence]
    landmark_offsets = outputs[:, 4:-2]
    landmarks = squares[:, :2].repeat(landmark_offsets.shape[1] // 2, axis=1) + landmark_offsets * sizes - 1
    return boxes[indices], landmarks[indices], confidences[indices]


def _extract_patch(image: Array, square: Array, size: int) -> Array:
    """Sample the box `square` at twice `size` and then halve it, which keeps large faces from aliasing."""
    scale = square[2] / (2 * size)
    to_image = np.array([[scale, 0, square[0]], [0, scale, square[1]]])
    doubled = cv2.warpAffine(image, to_image, (2 * size, 2 * size), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return cv2.resize(doubled, (size, size), interpolation=cv2.INTER_AREA)


def _apply_box_offsets(boxes: Array, offsets: Array) -> Array:
    """Move the left, top, right and bottom edges of `boxes` by `offsets`, which are fractions of each box's size."""
    sizes = boxes[:, 2:]
    return np.hstack([boxes[:, :2] + offsets[:, :2] * sizes, sizes * (1 + offsets[:, 2:] - offsets[:, :2])])


def _compute_face_probability(background_logit: Array, face_logit: Array) -> Array:
    return 0.5 + 0.5 * np.tanh((face_logit - background_logit) / 2)


def _load_network(stage: str) -> Network:
    # Importing `mtcnn` would import TensorFlow; only its files are needed.
    path = Path(str(distribution("mtcnn").locate_file(f"mtcnn/assets/weights/{stage}.lz4")))
    sha256 = STAGE_SHA256[stage]
    model = prepare_model(validate_checksum(path, sha256), sha256, partial(_convert_model, stage))
    return Network(model, dynamic_input_size=True)


def _convert_model(stage: str, content: bytes) -> bytes:
    from faceroute.runtime.graphs import prepare_mtcnn  # `onnx` is slow to import, and needed only on a cache miss.

    return prepare_mtcnn(stage, content)

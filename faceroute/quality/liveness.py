"""Distinguish a live face from a print or a screen, with Minivision's MiniFASNet or a caller's check."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Final

import cv2
import numpy as np

from faceroute import parts
from faceroute.arrays import Array
from faceroute.faces.face import Box, Face
from faceroute.quality.reasons import Reason
from faceroute.runtime.models import MINIFASNET_NEAR, MINIFASNET_WIDE, HubModel, Network, prepare_model

Liveness = Callable[[Array, Box], bool]
"""A liveness check: a callable `check(pixels, box)` that returns whether a live person was in front of the camera.

`pixels` is the full photo as height x width x 3 uint8 RGB, with its EXIF orientation applied and without any
treatment. It must not be modified. `box` is the face's x, y, width and height in `pixels`. For a clip, the check
receives the frame that is scored. False gives the decision `retake`, with the reason code `liveness_failed`.

Pass the callable as `liveness=`, or register a class in the entry-point group `faceroute.liveness` and pass its name.
That class is constructed without arguments, and threads share one instance.
"""

PASSIVE: Final = "passive"
NOT_LIVE = Reason("liveness_failed", "the liveness check failed", "show your own face to the camera")
TOO_CLOSE = Reason(
    "face_too_close", "the liveness check needs to see more around the face", "step back from the camera"
)

INPUT_SIZE = 80
#: Each network, and the size of its input window as a multiple of the face's size.
WINDOW_RATIOS = ((MINIFASNET_NEAR, 2.7), (MINIFASNET_WIDE, 4.0))
#: The photo's shorter dimension as a multiple of the face's size. The networks detect the edge of a print or screen.
MIN_CONTEXT_RATIO = 1.5
MIN_LIVE_PROBABILITY = 0.68
#: Outside the interval between these two, the first network's probability is used without the second's.
CONCLUSIVE_SPOOF_PROBABILITY = 0.05
CONCLUSIVE_LIVE_PROBABILITY = 0.98


class Passive:
    """The `Liveness` check `passive`: a cascade of two MiniFASNet networks. Thread-safe.

    The constructor raises `ModelUnavailable` if their weights cannot be read or downloaded.
    """

    def __init__(self) -> None:
        self._networks = [(load_minifasnet(model), window_ratio) for model, window_ratio in WINDOW_RATIOS]

    def __call__(self, pixels: Array, box: Box) -> bool:
        """Return whether the face at `box` in the RGB `pixels` has enough context around it, and is live."""
        return _has_context(pixels, box) and self.estimate_live_probability(pixels, box) >= MIN_LIVE_PROBABILITY

    def estimate_live_probability(self, pixels: Array, box: Box, quarter_turns: int = 0) -> float:
        """Return the probability that the face at `box` in the RGB `pixels` is live.

        The face has a clockwise roll of `quarter_turns` times 90 degrees, which is undone first.
        """
        probabilities = []
        for network, window_ratio in self._networks:
            window = np.rot90(_extract_window(pixels, box, window_ratio), quarter_turns)
            logits = network(np.ascontiguousarray(window[None]))[0]
            # The softmax of class 1, which is "live". Clipping prevents overflow.
            probabilities.append(1 / np.exp((logits - logits[1]).clip(max=50)).sum().item())
            if not CONCLUSIVE_SPOOF_PROBABILITY < probabilities[0] < CONCLUSIVE_LIVE_PROBABILITY:
                break
        return sum(probabilities) / len(probabilities)


def get_liveness_reasons(check: Liveness, faces: Sequence[Face]) -> tuple[Reason, ...]:
    """Return the reason why `check` rejects a face, or no reason if it passes.

    `faces` holds that face in one or more frames, the scored frame first. Only `Passive` reads the others.
    """
    scored_face = faces[0]
    pixels = scored_face.photo.original.get_pixels()
    if not isinstance(check, Passive):
        return () if check(pixels, scored_face.box) else (NOT_LIVE,)
    if not _has_context(pixels, scored_face.box):
        return (TOO_CLOSE,)
    probabilities = [
        check.estimate_live_probability(face.photo.original.get_pixels(), face.box, round(face.roll / 90))
        for face in faces
    ]
    # The other frames must not outweigh a scored frame that is conclusively a spoof.
    is_live = np.mean(probabilities) >= MIN_LIVE_PROBABILITY and probabilities[0] > CONCLUSIVE_SPOOF_PROBABILITY
    return () if is_live else (NOT_LIVE,)


def has_liveness_failure(reason_codes: Sequence[str]) -> bool:
    """Return whether `reason_codes` includes a liveness failure, which counts as a failed attempt."""
    return NOT_LIVE.code in reason_codes


def load_liveness_check(check: Liveness | str | None) -> Liveness | None:
    """Return the installed check that the string `check` names, or any other `check` unchanged."""
    return load_installed_check(check) if isinstance(check, str) else check


@cache
def load_installed_check(name: str) -> Liveness:
    """Return the process's one instance of the check `name`. Raise `InvalidConfig` if none is installed."""
    return parts.build("liveness", {"part": name})


def load_minifasnet(model: HubModel) -> Network:
    """Return the network with the weights `model`. Raise `ModelUnavailable` if they cannot be read or downloaded."""
    return Network(prepare_model(model.resolve_path(), model.sha256, _convert_model))


def _has_context(pixels: Array, box: Box) -> bool:
    return min(pixels.shape[:2]) >= MIN_CONTEXT_RATIO * (box[2] * box[3]) ** 0.5


def _extract_window(pixels: Array, box: Box, window_ratio: float) -> Array:
    """Return a square around `box`, shrunk and shifted to lie within `pixels`, as in the networks' training."""
    x, y, width, height = box
    photo_size = pixels.shape[1::-1]
    size = max(1, min(int(window_ratio * (width * height) ** 0.5), *photo_size))
    left, top = np.clip([x + (width - size) // 2, y + (height - size) // 2], 0, np.subtract(photo_size, size))
    return cv2.resize(pixels[top : top + size, left : left + size], (INPUT_SIZE, INPUT_SIZE))


def _convert_model(content: bytes) -> bytes:
    # `onnx` is slow to import, and needed only on a cache miss.
    from faceroute.runtime.minifasnet import prepare_minifasnet

    return prepare_minifasnet(content)

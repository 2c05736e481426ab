"""Run the network `tiny` in 8-bit integers. One run gives both the embedding and the quality estimator's inputs."""

from functools import cache
from pathlib import Path

import cv2

from faceroute.arrays import Array
from faceroute.faces.face import Face
from faceroute.runtime.models import Network, prepare_model, validate_checksum

TINY_WEIGHTS_PATH = Path(__file__).parents[1] / "data" / "tiny.onnx"
TINY_SHA256 = "893ca19b8640239bfd9736d057d619bc8c47eea0ed11ad8a9e16a55f5cf54d6b"
INPUT_SIZE = 80
EMBEDDING_LENGTH = 128
#: The index and feature map size of each pooled layer. Early layers respond to noise and colour, and late ones to
#: facial features.
POOLED_LAYERS = ((3, 20), (12, 10), (21, 10), (38, 5))


class TinyNetwork:
    """All instances share one session, and cache its output in the face. Thread-safe."""

    def __init__(self) -> None:
        self._network = _load_shared_network()

    def __call__(self, face: Face, interpolation: int = cv2.INTER_LINEAR) -> Array:
        """Return the unnormalized embedding of `face`, followed by the mean of each channel of `POOLED_LAYERS`.

        `interpolation` is the OpenCV method that downscales the crop.
        """
        key = f"tiny {interpolation}"
        if key not in face.cache:
            face.cache[key] = self._network(downscale_crop(face, interpolation)[None])[0]
        return face.cache[key]


def downscale_crop(face: Face, interpolation: int = cv2.INTER_AREA) -> Array:
    """Return the crop of `face` at `INPUT_SIZE`, resized with the OpenCV method `interpolation`."""
    return cv2.resize(face.crop, (INPUT_SIZE, INPUT_SIZE), interpolation=interpolation)


@cache
def _load_shared_network() -> Network:
    """Load the session once for the quality estimator, the descriptor and the other components that run it."""
    path = validate_checksum(TINY_WEIGHTS_PATH, TINY_SHA256)
    return Network(prepare_model(path, TINY_SHA256, _quantize_model, "int8-pooled"))


def _quantize_model(content: bytes) -> bytes:
    # `onnx` is slow to import, and needed only on a cache miss.
    from faceroute.runtime.quantization import quantize_network

    return quantize_network(content, "tiny", pixel_step=1 / 127.5, pooled_layers=POOLED_LAYERS)

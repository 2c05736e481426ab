"""Descriptors that run a network that faceroute ships or downloads.

Each raises `ModelUnavailable` if its model file cannot be read or downloaded, or has the wrong checksum.
"""

from functools import cached_property, partial
from typing import ClassVar

import cv2

from faceroute.arrays import Array, unit_length
from faceroute.faces.face import Face
from faceroute.faces.tiny_network import EMBEDDING_LENGTH, TINY_SHA256, TINY_WEIGHTS_PATH, TinyNetwork, downscale_crop
from faceroute.recognizers.contracts import validate_integer
from faceroute.runtime.models import RESNET50, SFACE, Network, prepare_model, validate_checksum


class Tiny:
    """Our small network, distilled from SFace.

    `int8` runs it in 8-bit integers, and `bilinear` downscales the crop faster. Each changes the vectors slightly. With
    both, it reuses the output that the quality estimator has already computed. Bundles store the options' names.
    """

    models: ClassVar[tuple[str, ...]] = (TINY_SHA256,)

    def __init__(self, int8: bool = False, bilinear: bool = False) -> None:
        self._interpolation = cv2.INTER_LINEAR if bilinear else cv2.INTER_AREA
        self._network = TinyNetwork() if int8 else Network(validate_checksum(TINY_WEIGHTS_PATH, TINY_SHA256))

    def describe(self, face: Face) -> Array:
        if isinstance(self._network, TinyNetwork):
            return unit_length(self._network(face, self._interpolation)[:EMBEDDING_LENGTH])
        batch = cv2.dnn.blobFromImage(downscale_crop(face, self._interpolation), 1 / 127.5, mean=(127.5, 127.5, 127.5))
        return unit_length(self._network(batch)[0])


class SFace:
    """SFace (Zhong et al. 2021), the large network.

    `int8` is faster, and changes the vectors slightly. Bundles store the option's name.
    """

    models: ClassVar[tuple[str, ...]] = (SFACE.sha256,)

    def __init__(self, int8: bool = False) -> None:
        if int8:
            self._model = prepare_model(SFACE.resolve_path(), SFACE.sha256, _quantize_sface, "int8")
        else:
            self._model = prepare_model(SFACE.resolve_path(), SFACE.sha256, _prepare_sface)

    @cached_property
    def _network(self) -> Network:
        """It is loaded on first use, because a command that decides one pair seldom needs it."""
        return Network(self._model)

    def describe(self, face: Face) -> Array:
        # On tightly cropped photos, SFace reads a replicated border as part of the head. A black border improves its
        # accuracy by about one percentage point.
        return unit_length(self._network(face.crop_with_black_border()[None])[0])


class ResNet50:
    """Pooled features of ResNet-50 (He et al. 2016), which was trained on ImageNet and never on identities.

    It runs the first `stages` of the four stages. The last gives nearly the same output for every face, so the default
    omits it. `side` is the input size in pixels, and the cost grows with its square. Bundles store the options' names.
    """

    models: ClassVar[tuple[str, ...]] = (RESNET50.sha256,)

    def __init__(self, stages: int = 3, side: int = 160) -> None:
        self._input_size = validate_integer("side", side, 32, 448)
        convert = partial(_prepare_resnet, stage_count=validate_integer("stages", stages, 1, 4))
        self._network = Network(prepare_model(RESNET50.resolve_path(), RESNET50.sha256, convert, f"stages{stages}"))

    def describe(self, face: Face) -> Array:
        batch = cv2.resize(face.crop, (self._input_size, self._input_size))[None]
        return unit_length(self._network(batch).ravel())


# These conversions import `onnx` lazily, because it is slow to import and their results are cached on disk.


def _prepare_sface(published_model: bytes) -> bytes:
    from faceroute.runtime.graphs import prepare_sface

    return prepare_sface(published_model)


def _quantize_sface(published_model: bytes) -> bytes:
    from faceroute.runtime.quantization import quantize_network

    return quantize_network(published_model, "sface", pixel_step=1 / 128)


def _prepare_resnet(published_model: bytes, stage_count: int) -> bytes:
    from faceroute.runtime.graphs import prepare_resnet

    return prepare_resnet(published_model, stage_count)

"""A descriptor for any ONNX face model that maps the ArcFace crop to one vector (Deng et al. 2019)."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import onnx

from faceroute.arrays import Array, unit_length
from faceroute.errors import InvalidConfig, ModelUnavailable
from faceroute.faces.face import CROP_SIZE, Face
from faceroute.runtime.models import Network, resolve_model_path

#: ONNX operators that leave the pixel values unchanged.
VALUE_PRESERVING_OPERATORS = ("Identity", "Transpose", "Cast")
SCALING_OPERATORS = ("Sub", "Add", "Mul", "Div")
MIN_EMBEDDING_LENGTH = 16


class ArcFace:
    """Runs the ONNX model `file`, a path or a name in the model directory.

    `channels` is "rgb" or "bgr". `values` are the model's input values for black and for white, which are otherwise
    inferred from its graph. Raise `InvalidConfig` for an invalid option, and `ModelUnavailable` if the file is missing
    or is not a face recognizer. Bundles store the options' names.
    """

    def __init__(self, file: str, channels: str = "rgb", values: Sequence[float] | None = None) -> None:
        content = resolve_model_path(file).read_bytes()
        self.models = (hashlib.sha256(content).hexdigest(),)
        self.input_format = InputFormat.from_model(content, file, channels, values)
        try:
            self._network = Network(content)
            dummy_crops = np.full((1, CROP_SIZE, CROP_SIZE, 3), 100, np.uint8)
            output = self._network(self.input_format.build_batch(dummy_crops))
        except Exception as error:  # ONNX Runtime's errors have no other common base class.
            raise ModelUnavailable(f"{file} is not a face recognizer that ONNX Runtime can run: {error}") from error
        if output.size < MIN_EMBEDDING_LENGTH or output.shape[:2] != (1, output.size):
            raise ModelUnavailable(
                f"{file} is not a face recognizer: its output has the shape {output.shape}, not one vector per face"
            )

    def describe(self, face: Face) -> Array:
        # These models were trained with black pixels outside the photo.
        batch = self.input_format.build_batch(face.crop_with_black_border()[None])
        return unit_length(self._network(batch).ravel().astype(np.float32))


@dataclass(frozen=True)
class InputFormat:
    """The size, layout and pixel range of a model's input."""

    #: The width and height, in pixels.
    size: int
    channels_first: bool
    is_bgr: bool
    black_value: float
    white_value: float
    dtype: np.dtype[np.generic]
    #: Whether the batch size is fixed at one.
    has_fixed_batch_size: bool

    @classmethod
    def from_model(
        cls, content: bytes, name: str, channels: str = "rgb", values: Sequence[float] | None = None
    ) -> "InputFormat":
        """Return the input format of the serialized ONNX model `content`, which error messages call `name`.

        `channels`, `values` and the errors are as in `ArcFace`.
        """
        if channels not in ("rgb", "bgr"):
            raise InvalidConfig(f'{name}: channels must be "rgb" or "bgr", got {channels!r}')
        if values is not None and np.shape(values) != (2,):
            raise InvalidConfig(f"{name}: values must be two numbers such as [-1, 1], got {values!r}")
        try:
            graph = onnx.load_from_string(content).graph
        except Exception as error:  # Protobuf raises its own error type.
            raise ModelUnavailable(f"{name} is not an ONNX model, or is corrupt: {error}") from error
        initializer_names = {tensor.name for tensor in graph.initializer}
        inputs = [tensor for tensor in graph.input if tensor.name not in initializer_names]
        shapes = [_get_shape(tensor) for tensor in inputs]
        match shapes:
            case [[1 | None as batch_size, 3, height, width]] if height == width:
                channels_first = True
            case [[1 | None as batch_size, height, width, 3]] if height == width:
                channels_first = False
            case _:
                raise ModelUnavailable(
                    f"{name} is not a face recognizer: its inputs have the shapes {shapes}, not one square colour image"
                )

        dtype = onnx.helper.tensor_dtype_to_np_dtype(inputs[0].type.tensor_type.elem_type)
        takes_raw_pixels = dtype == np.uint8 or _has_input_scaling(graph, inputs[0].name)
        default_values = (0, 255) if takes_raw_pixels else (-1, 1)
        black_value, white_value = values or default_values
        return cls(
            size=height or CROP_SIZE,
            channels_first=channels_first,
            is_bgr=channels == "bgr",
            black_value=black_value,
            white_value=white_value,
            dtype=dtype,
            has_fixed_batch_size=batch_size == 1,
        )

    def build_batch(self, crops: Array) -> Array:
        """Return the model's input tensor for N aligned uint8 RGB `crops`."""
        interpolation = cv2.INTER_AREA if self.size < CROP_SIZE else cv2.INTER_LINEAR
        batch = np.stack([cv2.resize(crop, (self.size, self.size), interpolation=interpolation) for crop in crops])
        if self.is_bgr:
            batch = batch[..., ::-1]
        batch = batch * np.float32((self.white_value - self.black_value) / 255) + np.float32(self.black_value)
        if self.channels_first:
            batch = batch.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(batch, self.dtype)


def _get_shape(tensor: onnx.ValueInfoProto) -> list[int | None]:
    """Return the shape of `tensor`, with None for a dynamic dimension."""
    return [dimension.dim_value or None for dimension in tensor.type.tensor_type.shape.dim]


def _has_input_scaling(graph: onnx.GraphProto, input_name: str) -> bool:
    """Return whether `graph` starts by scaling raw pixels, as models converted from MXNet do, including SFace."""
    tensor_name = input_name
    for node in graph.node:
        if tensor_name in node.input:
            if node.op_type not in VALUE_PRESERVING_OPERATORS:
                return node.op_type in SCALING_OPERATORS
            tensor_name = node.output[0]
    return False

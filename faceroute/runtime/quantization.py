"""Quantize a face network to 8-bit integers, from its third layer on.

ONNX Runtime's quantizer uses one scale for each activation tensor, which costs these narrow networks accuracy, and
leaves PRelu in floats, which cancels the speed-up for SFace. Here each channel has a scale, folded into the filters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from faceroute.arrays import Array
from faceroute.runtime.graphs import Graph, Weights, dequantize_weights, rewrite_prelu, serialize_model
from faceroute.runtime.models import HAS_UINT8_MAX_OPERATOR

RANGES_DIRECTORY = Path(__file__).parents[1] / "data" / "ranges"
#: AVX2 adds pairs of products in 16 bits. Weights of 7 bits cannot overflow that, so all CPUs give the same result.
MAX_WEIGHT = 63
MAX_DEPTHWISE_WEIGHT = 127
#: For each tensor of the float network: rows of the minimum, maximum and mean of each channel on real faces.
Ranges = Mapping[str, Array]


@dataclass
class Layer:
    """A convolution with square filters and "same" padding. With `slopes`, a rectifier follows."""

    filters: Array
    bias: Array
    stride: int
    #: The name in the float graph of the tensor before the rectifier.
    linear: str
    #: The name in the float graph of the tensor that the next layer reads.
    output: str
    #: For each channel, the rectifier's slope below zero.
    slopes: Array | None = None
    #: The name of an earlier layer's output that is added to this layer's.
    shortcut: str | None = None


@dataclass
class Dense:
    """A fully connected layer. `matrix` is outputs x channels x positions."""

    matrix: Array
    bias: Array


@dataclass(frozen=True)
class _QuantizedTensor:
    """A uint8 tensor whose value q in channel c represents `scales[c] * (q - zero_point)`."""

    name: str
    scales: Array
    zero_point: int
    #: The mean of each channel in the float network.
    means: Array


def quantize_network(
    content: bytes, network_name: str, pixel_step: float, pooled_layers: Sequence[tuple[int, int]] = ()
) -> bytes:
    """Return the ONNX model `content` quantized, for N x H x W x 3 uint8 RGB. Its output is N x D floats.

    `network_name` selects the activation ranges in `RANGES_DIRECTORY`. The float network expects its input as
    `(pixel - 127.5) * pixel_step`. `pooled_layers` lists layers by index and feature map size; the mean quantized
    value of each of their channels is appended to the output.
    """
    layers, dense = read_layers(*dequantize_weights(content))
    with np.load(RANGES_DIRECTORY / f"{network_name}.npz") as arrays:
        ranges = {name: rows.astype(np.float64) for name, rows in arrays.items()}
    graph = Graph()
    outputs: dict[str, _QuantizedTensor] = {}
    for index, layer in enumerate(layers[1:], 1):
        scales, zero_point = _compute_quantization_parameters(layer, layers[index + 1 :], ranges, outputs)
        if index == 1:
            tensor = _add_float_stem(graph, layers[0], layer, pixel_step, scales, zero_point)
        else:
            source = outputs[layers[index - 1].output]
            tensor = _add_convolution(graph, source, layer.filters, layer.bias, layer.stride, scales, zero_point)
        if layer.shortcut:
            tensor = _add_shortcut(graph, tensor, outputs[layer.shortcut].name, zero_point)
        elif layer.slopes is not None and layer.slopes.any():
            linear = _QuantizedTensor(tensor, scales, zero_point, np.zeros(len(scales)))
            tensor, scales = _add_prelu(graph, linear, layer.slopes)
        outputs[layer.output] = _QuantizedTensor(tensor, scales, zero_point, ranges[layer.output][2])
    output_name = _add_dense_layer(graph, outputs[layers[-1].output], dense)
    if pooled_layers:
        means = [_add_channel_means(graph, outputs[layers[index].output], size) for index, size in pooled_layers]
        output_name = graph.add_node("Concat", output_name, *means, axis=1)
    return serialize_model(rewrite_prelu(graph.nodes, graph.weights), graph.weights, output_name)


def _compute_quantization_parameters(
    layer: Layer, later_layers: Sequence[Layer], ranges: Ranges, outputs: Mapping[str, _QuantizedTensor]
) -> tuple[Array, int]:
    """Return the scale of each channel, and the zero point, for the output of `layer` before its rectifier."""
    if layer.shortcut:
        return outputs[layer.shortcut].scales, outputs[layer.shortcut].zero_point
    if layer.slopes is None:
        # All tensors that are summed along one chain of shortcuts have the same scales.
        summed_names = [layer.output]
        for later_layer in later_layers:
            if later_layer.shortcut in summed_names:
                summed_names += [later_layer.linear, later_layer.output]
        max_magnitudes = np.abs([ranges[name][:2] for name in summed_names]).max(axis=(0, 1))
        return max_magnitudes / 127 + 1e-9, 128
    minima, maxima = ranges[layer.linear][:2]
    if not layer.slopes.any():
        return np.maximum(maxima, 1e-6) / 255, 0  # Saturation at zero implements the ReLU.
    is_negated = layer.slopes > 1  # See `_add_prelu`.
    negative_range, positive_range = np.where(is_negated, [maxima, -minima], [-minima, maxima]).clip(min=1e-6)
    positive_range = np.maximum(positive_range, -layer.slopes * negative_range)
    zero_point = round(255 * float(np.median(negative_range / (negative_range + positive_range))))
    scales = np.maximum(negative_range / zero_point, positive_range / (255 - zero_point))
    return scales * np.where(is_negated, -1, 1), zero_point


def _add_float_stem(
    graph: Graph, first_layer: Layer, second_layer: Layer, pixel_step: float, scales: Array, zero_point: int
) -> str:
    """Add the first two layers in floats. They take small differences, which 8 bits would lose in a dark photo."""
    assert first_layer.slopes is not None
    tensor = graph.add_node("Transpose", "pixels", perm=[0, 3, 1, 2])
    tensor = graph.add_node("Cast", tensor, to=TensorProto.FLOAT)
    tensor = graph.add_node("Sub", tensor, np.float32(127.5))
    tensor = graph.add_node("Mul", tensor, np.float32(pixel_step))
    tensor = _add_float_convolution(graph, tensor, first_layer, np.ones(len(first_layer.bias)))
    slopes = first_layer.slopes.astype(np.float32)[:, None, None]
    tensor = graph.add_node("PRelu", tensor, slopes) if slopes.any() else graph.add_node("Relu", tensor)
    tensor = _add_float_convolution(graph, tensor, second_layer, 1 / scales)
    return graph.add_node("QuantizeLinear", tensor, np.float32(1), np.uint8(zero_point))


def _add_float_convolution(graph: Graph, input_name: str, layer: Layer, gains: Array) -> str:
    filters = (layer.filters * gains[:, None, None, None]).astype(np.float32)
    bias = (layer.bias * gains).astype(np.float32)
    return graph.add_node("Conv", input_name, filters, bias, **_get_convolution_attributes(filters, layer.stride))


def _add_convolution(
    graph: Graph, source: _QuantizedTensor, filters: Array, bias: Array, stride: int, scales: Array, zero_point: int
) -> str:
    """Add an integer convolution of `source`, whose output is quantized with `scales` and `zero_point`."""
    is_depthwise = filters.shape[1] == 1
    input_axis_shape = (-1, 1, 1, 1) if is_depthwise else (1, -1, 1, 1)
    quantized_filters, filter_scales, mean_errors = _quantize_weights(
        filters * source.scales.reshape(input_axis_shape) / scales[:, None, None, None],
        (source.means / source.scales).reshape(input_axis_shape),
        MAX_DEPTHWISE_WEIGHT if is_depthwise else MAX_WEIGHT,
    )
    quantized_bias = ((bias / scales - mean_errors) / filter_scales).round().clip(-(2**30), 2**30).astype(np.int32)
    # The operator takes a scale and a zero point for each of its input, its filters and its output.
    return graph.add_node(
        "QLinearConv",
        source.name,
        np.float32(1),
        np.uint8(source.zero_point),
        quantized_filters,
        filter_scales.astype(np.float32),
        np.zeros(len(quantized_filters), np.int8),
        np.float32(1),
        np.uint8(zero_point),
        quantized_bias,
        **_get_convolution_attributes(filters, stride),
    )


def _get_convolution_attributes(filters: Array, stride: int) -> dict[str, Any]:
    group_count = len(filters) if filters.shape[1] == 1 else 1
    return {"group": group_count, "strides": [stride] * 2, "pads": [filters.shape[2] // 2] * 4}


def _add_shortcut(graph: Graph, input_name: str, shortcut_name: str, zero_point: int) -> str:
    """Add the sum of two tensors. They and their sum have the same scales and `zero_point`."""
    parameters = (np.float32(1), np.uint8(zero_point))
    return graph.add_node(
        "QLinearAdd", input_name, *parameters, shortcut_name, *parameters, *parameters, domain="com.microsoft"
    )


def _add_prelu(graph: Graph, source: _QuantizedTensor, slopes: Array) -> tuple[str, Array]:
    """Add PRelu as `max(x, a*x)`, and return the name and the scales of its output.

    That form needs `a <= 1`, so a channel with a larger slope is negated in `source`, and uses `1/a`.
    """
    gains = np.maximum(slopes, 1)
    filters = (slopes / gains**2).reshape(-1, 1, 1, 1)
    product = _add_convolution(graph, source, filters, np.zeros(len(slopes)), 1, source.scales, source.zero_point)
    if HAS_UINT8_MAX_OPERATOR:
        output_name = graph.add_node("Max", source.name, product)
    else:
        operands = [graph.add_node("Cast", name, to=TensorProto.INT32) for name in (source.name, product)]
        output_name = graph.add_node("Cast", graph.add_node("Max", *operands), to=TensorProto.UINT8)
    return output_name, source.scales * gains


def _add_dense_layer(graph: Graph, source: _QuantizedTensor, dense: Dense) -> str:
    quantized_matrix, row_scales, mean_errors = _quantize_weights(
        dense.matrix * source.scales[:, None], (source.means / source.scales)[:, None], MAX_WEIGHT
    )
    # Integer convolutions keep channels last; reading them in that order saves a transposition at run time.
    channels_last_matrix = quantized_matrix.transpose(2, 1, 0).reshape(-1, len(quantized_matrix))
    tensor = graph.add_node("Transpose", source.name, perm=[0, 2, 3, 1])
    tensor = graph.add_node("Flatten", tensor)
    tensor = graph.add_node("MatMulInteger", tensor, channels_last_matrix, np.uint8(source.zero_point))
    tensor = graph.add_node("Cast", tensor, to=TensorProto.FLOAT)
    tensor = graph.add_node("Mul", tensor, row_scales.astype(np.float32))
    return graph.add_node("Add", tensor, (dense.bias - mean_errors).astype(np.float32))


def _add_channel_means(graph: Graph, source: _QuantizedTensor, size: int) -> str:
    """Average a `size` x `size` feature map by a row of ones. Integer pooling would round small means to zero."""
    position_count = size * size
    tensor = graph.add_node("Transpose", source.name, perm=[0, 2, 3, 1])
    tensor = graph.add_node("Reshape", tensor, np.array([0, position_count, -1]))
    tensor = graph.add_node("MatMulInteger", np.ones((1, position_count), np.uint8), tensor)
    tensor = graph.add_node("Flatten", tensor)
    tensor = graph.add_node("Cast", tensor, to=TensorProto.FLOAT)
    return graph.add_node("Div", tensor, np.float32(position_count))


def _quantize_weights(weights: Array, mean_inputs: Array, max_weight: int) -> tuple[Array, Array, Array]:
    """Return `weights` as int8 within `max_weight`, and for each output its scale and its mean rounding error."""
    input_axes = tuple(range(1, weights.ndim))
    scales = np.abs(weights).max(axis=input_axes, keepdims=True).clip(min=1e-6) / max_weight
    quantized = (weights / scales).round()
    mean_errors = ((quantized * scales - weights) * mean_inputs).sum(axis=input_axes)
    return quantized.astype(np.int8), scales.ravel(), mean_errors


def read_layers(nodes: Sequence[NodeProto], weights: Weights) -> tuple[list[Layer], Dense]:
    """Return the convolutions and the final dense layer of `nodes`, with batch normalization folded in.

    The nodes that scale the input are ignored.
    """
    layers: list[Layer] = []
    dense = None
    norm_before_dense = None
    for node in nodes:
        parameters = [weights[name].astype(np.float64) for name in node.input if name in weights]
        if node.op_type == "Conv":
            filters = parameters[0]
            bias = parameters[1] if len(parameters) > 1 else np.zeros(len(filters))
            stride = helper.get_node_attr_value(node, "strides")[0]
            layers.append(Layer(filters, bias, stride, node.output[0], node.output[0]))
        elif node.op_type in ("Relu", "PRelu"):
            layers[-1].slopes = parameters[0].ravel() if parameters else np.zeros(len(layers[-1].bias))
            layers[-1].output = node.output[0]
        elif node.op_type == "Add":
            (layers[-1].shortcut,) = set(node.input) - {layers[-1].output}
            layers[-1].output = node.output[0]
        elif node.op_type == "Gemm":
            matrix, bias = parameters
            dense = Dense(matrix.reshape(len(matrix), len(layers[-1].bias), -1), bias)
            if norm_before_dense:
                gain, shift = norm_before_dense
                dense = Dense(dense.matrix * gain[:, None], dense.bias + dense.matrix.sum(axis=2) @ shift)
        elif node.op_type == "BatchNormalization":
            scale, offset, mean, variance = parameters
            gain = scale / np.sqrt(variance + helper.get_node_attr_value(node, "epsilon"))
            shift = offset - mean * gain
            if dense:
                dense = Dense(dense.matrix * gain[:, None, None], dense.bias * gain + shift)
            elif layers[-1].slopes is None:
                layer = layers[-1]
                layer.filters = layer.filters * gain[:, None, None, None]
                layer.bias = layer.bias * gain + shift
                layer.linear = node.output[0]
                layer.output = node.output[0]
            else:
                norm_before_dense = (gain, shift)
    assert dense is not None
    return layers, dense

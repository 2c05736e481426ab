"""Build and rewrite the ONNX graphs of YuNet, SFace, MTCNN and ResNet-50, so that they run fast on ONNX Runtime.

Each `prepare_` function takes the `content` of a published model file, and returns a serialized ONNX model.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import joblib
import numpy as np
import onnx
import safetensors.numpy
from onnx import NodeProto, TensorProto, helper, numpy_helper

from faceroute.arrays import Array

Weights = dict[str, Array]
YUNET_STRIDES = (8, 16, 32)
YUNET_HEADS = ("cls", "obj", "bbox", "kps")
#: For each convolution of each stage: the kernel size and padding of the max pooling that follows it, or None.
MTCNN_POOLING: dict[str, list[tuple[int, str] | None]] = {
    "pnet": [(2, "SAME_UPPER"), None, None],
    "rnet": [(3, "SAME_UPPER"), (3, "VALID"), None],
    "onet": [(3, "SAME_UPPER"), (3, "VALID"), (2, "SAME_UPPER"), None],
}
RESNET_BLOCK_COUNTS = (3, 4, 6, 3)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass
class Graph:
    """An ONNX graph under construction."""

    nodes: list[NodeProto] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)

    def add_node(self, operator: str, *inputs: str | Array | np.generic, domain: str = "", **attributes: Any) -> str:
        """Append a node and return the name of its output. Each of `inputs` is a tensor's name, or a new weight."""
        output_name = f"t{len(self.nodes)}"
        input_names = []
        for index, node_input in enumerate(inputs):
            if isinstance(node_input, str):
                input_names.append(node_input)
            else:
                weight_name = f"{output_name}/{index}"
                self.weights[weight_name] = np.asarray(node_input)
                input_names.append(weight_name)
        self.nodes.append(helper.make_node(operator, input_names, [output_name], domain=domain, **attributes))
        return output_name


def prepare_yunet(content: bytes) -> bytes:
    """Return YuNet for 1 x H x W x 3 uint8 RGB.

    Its output has a column for each anchor: class probability, objectness, box (4) and landmarks (10).
    """
    nodes, weights = dequantize_weights(content)
    first_filters = nodes[0].input[1]
    weights[first_filters] = weights[first_filters][:, ::-1]  # It was trained on BGR.
    producers = {node.output[0]: node for node in nodes}
    heads_by_stride = {}
    backbone_length = len(nodes)
    for stride in YUNET_STRIDES:
        heads = [_find_head_convolutions(f"{head}_{stride}", producers) for head in YUNET_HEADS]
        heads_by_stride[stride] = heads
        # The backbone ends where the first of the twelve heads begins.
        backbone_length = min(backbone_length, *(nodes.index(pointwise) for pointwise, _ in heads))
    nodes = nodes[:backbone_length]
    for stride, heads in heads_by_stride.items():
        nodes += _fuse_heads(heads, weights, stride)
        nodes.append(helper.make_node("Reshape", [nodes[-1].output[0], "flat_shape"], [f"columns_{stride}"]))
    weights |= {"flat_shape": np.array([0, 0, -1]), "split_sizes": np.array([2, 14])}
    nodes += [
        helper.make_node("Concat", [f"columns_{stride}" for stride in YUNET_STRIDES], ["columns"], axis=2),
        helper.make_node("Split", ["columns", "split_sizes"], ["logits", "coordinates"], axis=1),
        helper.make_node("Sigmoid", ["logits"], ["probabilities"]),
        helper.make_node("Concat", ["probabilities", "coordinates"], ["anchors"], axis=1),
    ]
    return serialize_graph(nodes, weights, "input", "anchors")


def _find_head_convolutions(output_name: str, producers: Mapping[str, NodeProto]) -> tuple[NodeProto, NodeProto]:
    """Return the pointwise and the depthwise convolution that precede the tensor `output_name`."""
    node = producers[output_name]
    while node.op_type != "Conv":
        node = producers[node.input[0]]
    return producers[node.input[0]], node


def _fuse_heads(heads: Sequence[tuple[NodeProto, NodeProto]], weights: Weights, stride: int) -> list[NodeProto]:
    """Return one pair of convolutions that computes the four `heads` of a level, and add its weights to `weights`."""
    pointwise_nodes, depthwise_nodes = zip(*heads, strict=True)
    pointwise_output = f"pointwise_{stride}"
    depthwise_output = f"depthwise_{stride}"
    pointwise_weights = _concatenate_weights(pointwise_nodes, weights, pointwise_output)
    depthwise_weights = _concatenate_weights(depthwise_nodes, weights, depthwise_output)
    channel_count = len(weights[depthwise_weights[0]])
    return [
        helper.make_node("Conv", [pointwise_nodes[0].input[0], *pointwise_weights], [pointwise_output]),
        helper.make_node(
            "Conv", [pointwise_output, *depthwise_weights], [depthwise_output], group=channel_count, pads=[1] * 4
        ),
    ]


def _concatenate_weights(convolutions: Sequence[NodeProto], weights: Weights, prefix: str) -> tuple[str, str]:
    """Add the concatenated filters and biases of `convolutions` to `weights`, and return their names."""
    filters_name = f"{prefix}/filters"
    bias_name = f"{prefix}/bias"
    weights[filters_name] = np.concatenate([weights[node.input[1]] for node in convolutions])
    weights[bias_name] = np.concatenate([weights[node.input[2]] for node in convolutions])
    return filters_name, bias_name


def prepare_sface(content: bytes) -> bytes:
    """Return SFace for N x 112 x 112 x 3 uint8 RGB. Its output is N x 128."""
    nodes, weights = dequantize_weights(content)
    return serialize_graph(rewrite_prelu(nodes, weights), weights, "data", "fc1")


def rewrite_prelu(nodes: Sequence[NodeProto], weights: Weights) -> list[NodeProto]:
    """Return `nodes` with each PRelu as `a*x + (1-a)*relu(x)`. `weights` is updated in place.

    The products are 1x1 depthwise convolutions. PRelu itself makes ONNX Runtime leave its blocked memory layout,
    which costs more than they do. Where a convolution follows, the factor `1-a` is folded into its filters, which
    saves one of the two.
    """
    rewritten = []
    for node, next_node in zip(nodes, [*nodes[1:], None], strict=True):
        if node.op_type != "PRelu" or weights[node.input[1]].ndim != 3:
            rewritten.append(node)
            continue
        input_name = node.input[0]
        output_name = node.output[0]
        slopes = weights[node.input[1]].reshape(-1, 1, 1, 1)
        relu_gains = 1 - slopes
        relu_term = f"{output_name}/relu"
        rewritten.append(helper.make_node("Relu", [input_name], [relu_term]))
        if next_node and next_node.op_type == "Conv" and np.abs(relu_gains).min() > 1e-3:
            filters = weights[next_node.input[1]]
            is_depthwise = filters.shape[1] == 1
            weights[next_node.input[1]] = filters * (relu_gains if is_depthwise else relu_gains.swapaxes(0, 1))
            slopes = slopes / relu_gains
        else:
            gains_name = f"{output_name}/relu_gains"
            scaled_relu = f"{output_name}/scaled_relu"
            weights[gains_name] = relu_gains
            rewritten.append(helper.make_node("Conv", [relu_term, gains_name], [scaled_relu], group=len(slopes)))
            relu_term = scaled_relu
        slopes_name = f"{output_name}/slopes"
        linear_term = f"{output_name}/linear"
        weights[slopes_name] = slopes
        rewritten += [
            helper.make_node("Conv", [input_name, slopes_name], [linear_term], group=len(slopes)),
            helper.make_node("Add", [linear_term, relu_term], [output_name]),
        ]
    return rewritten


def serialize_graph(nodes: Sequence[NodeProto], weights: Weights, input_name: str, output_name: str) -> bytes:
    """Return a model that passes NHWC uint8 images to the tensor `input_name` of `nodes`, as NCHW floats."""
    input_nodes = [
        helper.make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Cast", ["planes"], [input_name], to=TensorProto.FLOAT),
    ]
    return serialize_model([*input_nodes, *nodes], weights, output_name)


def serialize_model(nodes: Sequence[NodeProto], weights: Weights, output_name: str) -> bytes:
    """Return a model of `nodes` from the NHWC uint8 input "pixels" to the float tensor `output_name`."""
    input_names = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "faceroute",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["n", "height", "width", 3])],
        [helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items() if name in input_names],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def dequantize_weights(content: bytes) -> tuple[list[NodeProto], Weights]:
    """Return the nodes and weights of the ONNX model `content`, with block-quantized and float16 weights as float32.

    The nodes that only convert weights are evaluated and omitted.
    """
    graph = onnx.load_from_string(content).graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            values, scales, zero_points = (weights[name].astype(np.float32) for name in node.input)
            axis = helper.get_node_attr_value(node, "axis")
            blocks = np.arange(values.shape[axis]) // helper.get_node_attr_value(node, "block_size")
            weights[node.output[0]] = (values - zero_points.take(blocks, axis)) * scales.take(blocks, axis)
        elif node.op_type == "Cast" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]].astype(np.float32)
        elif node.op_type == "Reshape" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]].reshape(weights[node.input[1]])
        else:
            nodes.append(node)
    return nodes, weights


def prepare_mtcnn(stage: str, content: bytes) -> bytes:
    """Return the MTCNN network `stage` for N x H x W x 3 uint8 RGB.

    Axis 1 of its output has the box offsets (4), the landmarks (10, for `onet` only) and the class logits (2).
    `content` is a pickle, so the caller must have verified its checksum.
    """
    parameters = (np.asarray(array, np.float32) for array in joblib.load(io.BytesIO(content)))
    graph = Graph()
    tensor = graph.add_node("Sub", "image", np.float32(127.5))
    tensor = graph.add_node("Mul", tensor, np.float32(1 / 128))
    for pooling in MTCNN_POOLING[stage]:
        tensor = graph.add_node("Conv", tensor, next(parameters).transpose(3, 2, 0, 1), next(parameters))
        tensor = graph.add_node("PRelu", tensor, next(parameters).reshape(-1, 1, 1))
        if pooling:
            kernel_size, padding = pooling
            tensor = graph.add_node("MaxPool", tensor, kernel_shape=[kernel_size] * 2, strides=[2, 2], auto_pad=padding)
    if stage != "pnet":
        tensor = graph.add_node("Transpose", tensor, perm=[0, 3, 2, 1])
        tensor = graph.add_node("Flatten", tensor)
        tensor = graph.add_node("Gemm", tensor, next(parameters), next(parameters))
        tensor = graph.add_node("PRelu", tensor, next(parameters))

    # The remaining parameters are the matrix and the bias of each head. All heads run as one node.
    head_parameters = list(parameters)
    matrix = np.concatenate(head_parameters[::2], axis=-1)
    bias = np.concatenate(head_parameters[1::2])
    if stage == "pnet":
        tensor = graph.add_node("Conv", tensor, matrix.transpose(3, 2, 0, 1), bias)
    else:
        tensor = graph.add_node("Gemm", tensor, matrix, bias)
    return serialize_graph(rewrite_prelu(graph.nodes, graph.weights), graph.weights, "image", tensor)


def prepare_resnet(content: bytes, stage_count: int) -> bytes:
    """Return the first `stage_count` stages of ResNet-50 for N x H x W x 3 uint8 RGB.

    Its output is N x C x 1 x 1, the mean of each channel.
    """
    mean, std = 255 * np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)[..., None, None]
    graph = Graph(weights=safetensors.numpy.load(content) | {"mean": mean, "std": std})
    tensor = graph.add_node("Sub", "image", "mean")
    tensor = graph.add_node("Div", tensor, "std")
    tensor = graph.add_node("Relu", _add_resnet_convolution(graph, tensor, "resnet.embedder.embedder", stride=2))
    tensor = graph.add_node("MaxPool", tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, block_count in enumerate(RESNET_BLOCK_COUNTS[:stage_count]):
        for block in range(block_count):
            stride = 2 if stage > 0 and block == 0 else 1
            tensor = _add_resnet_bottleneck(graph, tensor, f"resnet.encoder.stages.{stage}.layers.{block}", stride)
    tensor = graph.add_node("GlobalAveragePool", tensor)
    return serialize_graph(graph.nodes, graph.weights, "image", tensor)


def _add_resnet_convolution(graph: Graph, input_name: str, layer_name: str, stride: int = 1) -> str:
    filters_name = f"{layer_name}.convolution.weight"
    padding = graph.weights[filters_name].shape[-1] // 2
    tensor = graph.add_node("Conv", input_name, filters_name, strides=[stride] * 2, pads=[padding] * 4)
    norm_names = [f"{layer_name}.normalization.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
    return graph.add_node("BatchNormalization", tensor, *norm_names)


def _add_resnet_bottleneck(graph: Graph, input_name: str, block_name: str, stride: int) -> str:
    branch = graph.add_node("Relu", _add_resnet_convolution(graph, input_name, f"{block_name}.layer.0"))
    branch = graph.add_node("Relu", _add_resnet_convolution(graph, branch, f"{block_name}.layer.1", stride))
    branch = _add_resnet_convolution(graph, branch, f"{block_name}.layer.2")
    shortcut = input_name
    if f"{block_name}.shortcut.convolution.weight" in graph.weights:
        shortcut = _add_resnet_convolution(graph, input_name, f"{block_name}.shortcut", stride)
    return graph.add_node("Relu", graph.add_node("Add", branch, shortcut))

"""Build an ONNX graph from MiniFASNet's published weights. PyTorch is too large a dependency for reading them."""

import io
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np

from faceroute.arrays import Array
from faceroute.runtime.graphs import Graph, Weights, rewrite_prelu, serialize_graph

STORAGE_DTYPES = {"FloatStorage": "<f4", "LongStorage": "<i8"}
#: ONNX Runtime's fast convolutions need a multiple of this many channels, and these networks are pruned to any count.
CHANNEL_BLOCK_SIZE = 16


def prepare_minifasnet(content: bytes) -> bytes:
    """Return a serialized ONNX model from the state dict file `content`, for N x 80 x 80 x 3 uint8 RGB.

    Its output is N x 3 logits, of which the second is "live".
    """
    weights = {name.removeprefix("module."): array for name, array in read_state_dict(content).items()}
    weights["conv1.conv.weight"] = weights["conv1.conv.weight"][:, ::-1]  # It was trained on BGR.
    graph = Graph()
    tensor = _add_layer(graph, weights, "image", "conv1", stride=2)
    tensor = _add_layer(graph, weights, tensor, "conv2_dw")
    for stage in (3, 4, 5):
        tensor = _add_bottleneck(graph, weights, tensor, f"conv_{stage - 1}{stage}", stride=2)
        block = 0
        while f"conv_{stage}.model.{block}.conv.conv.weight" in weights:
            branch = _add_bottleneck(graph, weights, tensor, f"conv_{stage}.model.{block}")
            tensor = graph.add_node("Add", tensor, branch)
            block += 1
    tensor = _add_layer(graph, weights, tensor, "conv_6_sep")
    tensor = _add_layer(graph, weights, tensor, "conv_6_dw")
    tensor = graph.add_node("Flatten", tensor)
    # The embedding layer and the classifier are both linear, so they run as one.
    matrix, bias = _fold_batch_norm(weights, "linear.weight", "bn")
    classifier = weights["prob.weight"]
    tensor = graph.add_node("Gemm", tensor, (classifier @ matrix).T, classifier @ bias)
    return serialize_graph(rewrite_prelu(graph.nodes, graph.weights), graph.weights, "image", tensor)


def _fold_batch_norm(weights: Weights, filters_name: str, norm_name: str) -> tuple[Array, Array]:
    """Return the filters and the bias that equal `filters_name` followed by the batch normalization `norm_name`."""
    scale = weights[f"{norm_name}.weight"] / np.sqrt(weights[f"{norm_name}.running_var"] + 1e-5)
    bias = weights[f"{norm_name}.bias"] - scale * weights[f"{norm_name}.running_mean"]
    return (weights[filters_name].T * scale).T, bias


def _add_layer(graph: Graph, weights: Weights, input_name: str, layer_name: str, stride: int = 1) -> str:
    """Add a convolution and its PRelu, if it has one, with the channels padded to `CHANNEL_BLOCK_SIZE`."""
    filters, bias = _fold_batch_norm(weights, f"{layer_name}.conv.weight", f"{layer_name}.bn")
    output_count, input_count, kernel_size, _ = filters.shape
    output_padding = -output_count % CHANNEL_BLOCK_SIZE
    # The filters of a depthwise layer, and those that read the RGB image, keep their input channels.
    input_padding = -input_count % CHANNEL_BLOCK_SIZE if input_count > 3 else 0
    tensor = graph.add_node(
        "Conv",
        input_name,
        np.pad(filters, ((0, output_padding), (0, input_padding), (0, 0), (0, 0))),
        np.pad(bias, (0, output_padding)),
        strides=[stride] * 2,
        pads=[1 if kernel_size == 3 else 0] * 4,
        group=output_count + output_padding if input_count == 1 else 1,
    )
    slopes = weights.get(f"{layer_name}.prelu.weight")
    if slopes is None:
        return tensor
    return graph.add_node("PRelu", tensor, np.pad(slopes, (0, output_padding)).reshape(-1, 1, 1))


def _add_bottleneck(graph: Graph, weights: Weights, input_name: str, block_name: str, stride: int = 1) -> str:
    """Add an inverted bottleneck and its squeeze-and-excitation module, if it has one."""
    tensor = _add_layer(graph, weights, input_name, f"{block_name}.conv")
    tensor = _add_layer(graph, weights, tensor, f"{block_name}.conv_dw", stride)
    tensor = _add_layer(graph, weights, tensor, f"{block_name}.project")
    module_name = f"{block_name}.se_module"
    if f"{module_name}.fc1.weight" not in weights:
        return tensor
    excitation = graph.add_node("GlobalAveragePool", tensor)
    for index, activation in ((1, "Relu"), (2, "Sigmoid")):
        filters, bias = _fold_batch_norm(weights, f"{module_name}.fc{index}.weight", f"{module_name}.bn{index}")
        excitation = graph.add_node(activation, graph.add_node("Conv", excitation, filters, bias))
    return graph.add_node("Mul", tensor, excitation)


def _get_tensor_location(storage: tuple[str, str], offset: int, shape: tuple[int, ...], *_: Any) -> tuple[Any, ...]:
    return storage, offset, shape


class _StateDictUnpickler(pickle.Unpickler):
    """Resolves only an allow-list of globals, so a file can run no code. A tensor loads as (storage, offset, shape)."""

    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": _get_tensor_location, **STORAGE_DTYPES}
        if name not in allowed_globals:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a state dict")
        return allowed_globals[name]

    def persistent_load(self, storage_id: Any) -> tuple[str, str]:
        _, dtype, key, *_ = storage_id
        return key, dtype


def read_state_dict(content: bytes) -> Weights:
    """Return the arrays in `content` by name. Raise `pickle.UnpicklingError` if it refers to any other object.

    `content` is in PyTorch's legacy format: five pickles, and then each storage's element count and elements.
    """
    file = io.BytesIO(content)
    *_, tensors, storage_keys = [_StateDictUnpickler(file).load() for _ in range(5)]
    dtypes = {key: np.dtype(dtype) for (key, dtype), _, _ in tensors.values()}
    storages = {}
    for key in storage_keys:
        element_count = int.from_bytes(file.read(8), "little")
        storages[key] = np.frombuffer(file.read(element_count * dtypes[key].itemsize), dtypes[key])
    return {
        name: storages[key][offset : offset + int(np.prod(shape))].reshape(shape)
        for name, ((key, _), offset, shape) in tensors.items()
    }

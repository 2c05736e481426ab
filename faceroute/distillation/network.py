"""The small network in PyTorch, with import and export of its ONNX weights. Every export reuses the shipped graph."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from faceroute.errors import ModelUnavailable
from faceroute.faces.tiny_network import TINY_WEIGHTS_PATH

# The input channels, output channels, hidden channels and stride of each `InvertedResidual`.
BLOCKS = [
    (32, 48, 96, 2),
    *[(48, 48, 96, 1)] * 2,
    (48, 96, 192, 2),
    *[(96, 96, 288, 1)] * 5,
    (96, 160, 384, 2),
    *[(160, 160, 480, 1)] * 2,
]


class Convolution(nn.Module):
    """A convolution with batch normalization. A 1 x 1 kernel is stored as a matrix, because Muon trains only those."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.kernel_shape = (out_channels, in_channels // groups, kernel_size, kernel_size)
        self.stride = stride
        self.padding = kernel_size // 2
        self.groups = groups
        stored_shape = self.kernel_shape[:2] if kernel_size == 1 else self.kernel_shape
        self.weight = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(stored_shape)))
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, inputs: Tensor) -> Tensor:
        kernel = self.weight.view(self.kernel_shape)
        outputs = nn.functional.conv2d(inputs, kernel, stride=self.stride, padding=self.padding, groups=self.groups)
        return self.norm(outputs)


class InvertedResidual(nn.Module):
    """A pointwise expansion, a depthwise convolution and a pointwise projection, as in MobileNetV2."""

    def __init__(self, in_channels: int, out_channels: int, hidden_channels: int, stride: int) -> None:
        super().__init__()
        self.has_skip_connection = stride == 1 and in_channels == out_channels
        self.layers = nn.Sequential(
            Convolution(in_channels, hidden_channels),
            nn.ReLU(inplace=True),
            Convolution(hidden_channels, hidden_channels, 3, stride, groups=hidden_channels),
            nn.ReLU(inplace=True),
            Convolution(hidden_channels, out_channels),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.layers(inputs)
        return inputs + outputs if self.has_skip_connection else outputs


class Student(nn.Module):
    """Maps N x 3 x 80 x 80 RGB values in [-1, 1] to N x `embedding_size` embeddings."""

    def __init__(self, embedding_size: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            Convolution(3, 32, 3, 2),
            nn.ReLU(inplace=True),
            Convolution(32, 32, 3, groups=32),
            nn.ReLU(inplace=True),
            *(InvertedResidual(*block) for block in BLOCKS),
            Convolution(160, 256),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Linear(256 * 5 * 5, embedding_size)
        self.norm = nn.BatchNorm1d(embedding_size)

    def forward(self, faces: Tensor) -> Tensor:
        return self.norm(self.head(self.body(faces).flatten(1)))

    def list_convolutions(self) -> list[Convolution]:
        """Return the convolutions in execution order."""
        return [module for module in self.modules() if isinstance(module, Convolution)]

    def list_head_tensors(self) -> list[Tensor]:
        """Return the head's tensors in the input order of ONNX's Gemm and BatchNormalization."""
        norm = self.norm
        return [self.head.weight, self.head.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var]


@torch.no_grad()
def load_weights(student: Student, path: Path, faces: Tensor, with_head: bool) -> None:
    """Load the ONNX file `path` into `student`, including the last layer if `with_head` is true and its shape matches.

    In the file, each batch normalization is folded into its convolution. It is unfolded with the statistics of the
    batch `faces`, which should resemble the training views. Raise `ModelUnavailable` if the file is not ONNX or has a
    different architecture.
    """
    try:
        graph = onnx.load_from_string(path.read_bytes()).graph
    except Exception as error:  # Either protobuf's DecodeError or an OSError.
        raise ModelUnavailable(f"{path} cannot be read as ONNX: {error}") from error
    if list(graph.node) != list(onnx.load(TINY_WEIGHTS_PATH).graph.node):
        raise ModelUnavailable(f"{path} has a different architecture; start from a file that `faceroute distill` wrote")
    tensors = [
        torch.from_numpy(numpy_helper.to_array(initializer).astype(np.float32)).to(faces.device)
        for initializer in _list_initializers(graph)
    ]
    hooks = []
    for layer in student.list_convolutions():
        kernel, bias, *tensors = tensors
        # Batch normalization cancels any scale, but the learning rate is tuned for filters of about unit norm.
        filter_norms = kernel.flatten(1).norm(dim=1).clamp(min=1e-6)
        layer.weight.copy_((kernel / filter_norms.view(-1, 1, 1, 1)).view_as(layer.weight))
        hooks.append(layer.norm.register_forward_pre_hook(partial(_unfold_batch_norm, filter_norms, bias)))
    student.eval()
    student(faces)
    for hook in hooks:
        hook.remove()
    if with_head and tensors[0].shape == student.head.weight.shape:
        for target, value in zip(student.list_head_tensors(), tensors, strict=True):
            target.copy_(value)


@torch.no_grad()
def export_student(student: Student) -> bytes:
    """Return `student` in ONNX format, with each batch normalization of the body folded into its convolution."""
    tensors = []
    for layer in student.list_convolutions():
        norm = layer.norm
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        tensors.append(layer.weight.view(layer.kernel_shape) * scale.view(-1, 1, 1, 1))
        tensors.append(norm.bias - norm.running_mean * scale)
    tensors += student.list_head_tensors()
    model = onnx.load(TINY_WEIGHTS_PATH)
    for initializer, tensor in zip(_list_initializers(model.graph), tensors, strict=True):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(initializer.data_type)
        initializer.CopyFrom(numpy_helper.from_array(tensor.detach().cpu().numpy().astype(dtype), initializer.name))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = student.head.out_features
    return model.SerializeToString()


def _list_initializers(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Return the initializers of `graph` in order of use. Matrices are stored as float16 and used through a Cast."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    ordered = []
    for node in graph.node:
        if node.op_type == "Cast":
            initializers[node.output[0]] = initializers[node.input[0]]
        else:
            ordered += [initializers[name] for name in node.input if name in initializers]
    return ordered


def _unfold_batch_norm(scale: Tensor, bias: Tensor, norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    """Give `norm` the statistics of `inputs`, and the parameters with which it computes `scale` * x + `bias`."""
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.bias.copy_(scale * mean + bias)

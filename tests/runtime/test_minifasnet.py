"""The conversion of MiniFASNet's weights to an ONNX graph."""

import io
import pickle

import cv2
import numpy as np
import pytest
from support import load_pixels, skip_unavailable

from faceroute.runtime.minifasnet import prepare_minifasnet, read_state_dict
from faceroute.runtime.models import Network

try:
    import torch
    from torch.nn import functional
except ImportError:
    torch = None


class ReferenceNetwork:
    """MiniFASNet's architecture in PyTorch, with unaligned channel counts. Running it draws its random weights."""

    def __init__(self):
        torch.manual_seed(0)
        self.state_dict = {}

    def draw_weights(self, name, *shape, low=-1.0, high=1.0):
        return self.state_dict.setdefault(f"module.{name}", torch.empty(shape).uniform_(low, high))

    def apply_batch_norm(self, x, name):
        channel_count = x.shape[1]
        mean = self.draw_weights(f"{name}.running_mean", channel_count)
        variance = self.draw_weights(f"{name}.running_var", channel_count, low=1, high=4)
        self.state_dict[f"module.{name}.num_batches_tracked"] = torch.tensor(7)
        scale = self.draw_weights(f"{name}.weight", channel_count)
        return functional.batch_norm(x, mean, variance, scale, self.draw_weights(f"{name}.bias", channel_count))

    def apply_layer(self, x, name, channel_count, kernel_size, stride=1, is_depthwise=False, has_prelu=True):
        group_count = channel_count if is_depthwise else 1
        filter_shape = (channel_count, x.shape[1] // group_count, kernel_size, kernel_size)
        filters = self.draw_weights(f"{name}.conv.weight", *filter_shape)
        x = functional.conv2d(x, filters, stride=stride, padding=1 if kernel_size == 3 else 0, groups=group_count)
        x = self.apply_batch_norm(x, f"{name}.bn")
        if not has_prelu:
            return x
        return functional.prelu(x, self.draw_weights(f"{name}.prelu.weight", channel_count, high=0.5))

    def apply_bottleneck(self, x, name, stride=1, has_excitation=False):
        x = self.apply_layer(x, f"{name}.conv", 13, 1)
        x = self.apply_layer(x, f"{name}.conv_dw", 13, 3, stride, is_depthwise=True)
        x = self.apply_layer(x, f"{name}.project", 16, 1, has_prelu=False)
        if not has_excitation:
            return x
        excitation = x.mean((2, 3), keepdim=True)
        for index, channel_count, activation in ((1, 4, torch.relu), (2, 16, torch.sigmoid)):
            filters = self.draw_weights(f"{name}.se_module.fc{index}.weight", channel_count, excitation.shape[1], 1, 1)
            excitation = functional.conv2d(excitation, filters)
            excitation = activation(self.apply_batch_norm(excitation, f"{name}.se_module.bn{index}"))
        return x * excitation

    def compute_logits(self, rgb_image):
        x = torch.tensor(rgb_image[..., ::-1].transpose(2, 0, 1)[None].astype(np.float32))
        x = self.apply_layer(x, "conv1", 16, 3, stride=2)
        x = self.apply_layer(x, "conv2_dw", 16, 3, is_depthwise=True)
        for stage in (3, 4, 5):
            x = self.apply_bottleneck(x, f"conv_{stage - 1}{stage}", stride=2)
            x = x + self.apply_bottleneck(x, f"conv_{stage}.model.0")
            x = x + self.apply_bottleneck(x, f"conv_{stage}.model.1", has_excitation=True)
        x = self.apply_layer(x, "conv_6_sep", 32, 1)
        x = self.apply_layer(x, "conv_6_dw", 32, 5, is_depthwise=True, has_prelu=False).flatten(1)
        embedding = self.apply_batch_norm(x @ self.draw_weights("linear.weight", 8, 32).T, "bn")
        return (embedding @ self.draw_weights("prob.weight", 3, 8).T).numpy()


def test_the_graph_gives_the_same_logits_as_pytorch():
    if torch is None:
        skip_unavailable("PyTorch is not installed")
    image = cv2.resize(np.dstack([load_pixels(1), load_pixels(2), load_pixels(3)]), (80, 80))
    reference = ReferenceNetwork()
    expected_logits = reference.compute_logits(image)
    file = io.BytesIO()
    torch.save(reference.state_dict, file, _use_new_zipfile_serialization=False)
    network = Network(prepare_minifasnet(file.getvalue()))
    assert network(image[None]) == pytest.approx(expected_logits, rel=1e-3, abs=1e-3)


def test_a_weights_file_that_refers_to_a_function_is_rejected():
    with pytest.raises(pickle.UnpicklingError):
        read_state_dict(pickle.dumps(print))

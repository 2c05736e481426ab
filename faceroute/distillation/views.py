"""Sample augmented views of a set of faces. The teacher labels each view, so augmentation may change the identity."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from faceroute.faces.face import CROP_SIZE
from faceroute.faces.tiny_network import INPUT_SIZE

# OpenCV's INTER_AREA as a matrix, so that the student is trained with the same downscaling as in inference.
RESIZE_MATRIX = torch.from_numpy(
    cv2.resize(np.eye(CROP_SIZE, dtype=np.float32), (CROP_SIZE, INPUT_SIZE), interpolation=cv2.INTER_AREA)
)


class ViewSampler:
    """Augments `crops`, which is N x 112 x 112 x 3 uint8 RGB, on the device of that tensor."""

    def __init__(self, crops: Tensor) -> None:
        self._crops = crops
        self._resize_matrix = RESIZE_MATRIX.to(crops.device)

    def sample_batch(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return `batch_size` views twice: as crops for the teacher, and downscaled and degraded for `Student`."""
        with self._crops.device:
            indices = torch.randint(len(self._crops), (2, batch_size))
            first, second = self._crops[indices].permute(0, 1, 4, 2, 3) / 255
            views = _jitter_colours(_jitter_geometry(_blend_faces(first, second)))
            degraded = _degrade_views(self._resize_matrix @ views @ self._resize_matrix.T)
        return (views * 255).round().byte().permute(0, 2, 3, 1), degraded * 2 - 1


def _blend_faces(first: Tensor, second: Tensor) -> Tensor:
    """Blend 30% of `first` with `second` uniformly, and another 30% through a smooth mask."""
    mode = _sample_uniform(first)
    uniform_weights = _sample_uniform(first, 0.2, 0.8)
    mask_weights = torch.sigmoid(3 * _sample_smooth_noise(first, 1, 4))
    weights = torch.where(mode < 0.3, uniform_weights, mask_weights)
    return torch.lerp(first, second, weights * (mode < 0.6))


def _jitter_geometry(views: Tensor) -> Tensor:
    """Flip at random, rotate by about 2 degrees, scale by 3.5%, translate by 1%, and apply a mild elastic warp."""
    sigmas = torch.tensor([[math.radians(2)], [0.035], [0.02], [0.02]])
    angle, log_scale, shift_x, shift_y = torch.randn(4, len(views)) * sigmas
    cosine = angle.cos() * log_scale.exp()
    sine = angle.sin() * log_scale.exp()
    flip = torch.randn(len(views)).sign()
    matrices = torch.stack([cosine * flip, -sine, shift_x, sine * flip, cosine, shift_y], dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, views.shape, align_corners=False)
    warp = 0.012 * _sample_smooth_noise(views, 2, 5).permute(0, 2, 3, 1)
    return functional.grid_sample(views, grid + warp, padding_mode="border", align_corners=False)


def _jitter_colours(views: Tensor) -> Tensor:
    """Vary the gamma, colour cast and illumination, and convert 12% of the views to greyscale."""
    gamma = _sample_uniform(views, -0.3, 0.3).exp()
    colour_cast = 0.05 * torch.randn(len(views), 3, 1, 1)
    relit = (views**gamma * (colour_cast + 0.15 * _sample_smooth_noise(views, 1, 2)).exp()).clamp(0, 1)
    grey = (relit * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(dim=1, keepdim=True)
    return torch.where(_sample_uniform(views) < 0.12, grey, relit)


def _degrade_views(views: Tensor) -> Tensor:
    """Blur 10% of the views, sharpen 25% and add noise to 25%, so that the student becomes invariant to these."""
    mode = _sample_uniform(views)
    blurred = functional.avg_pool2d(views, 3, 1, 1, count_include_pad=False)
    # A positive weight of the blurred image blurs, and a negative one sharpens.
    signs = (mode < 0.1).float() - (mode > 0.75).float()
    filtered = torch.lerp(views, blurred, _sample_uniform(views) * signs)
    noise = torch.randn_like(views) * _sample_uniform(views, 0, 0.04) * (_sample_uniform(views) < 0.25)
    return (filtered + noise).clamp(0, 1)


def _sample_uniform(views: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """Return one value in [`low`, `high`) per view, in a shape that broadcasts with `views`."""
    return torch.empty(len(views), 1, 1, 1).uniform_(low, high)


def _sample_smooth_noise(views: Tensor, channel_count: int, knot_count: int) -> Tensor:
    """Return one image per view, interpolated from `knot_count` x `knot_count` standard normal values."""
    knots = torch.randn(len(views), channel_count, knot_count, knot_count)
    return functional.interpolate(knots, views.shape[2:], mode="bilinear", align_corners=True)

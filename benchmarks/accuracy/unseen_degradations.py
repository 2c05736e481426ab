"""Degradations for testing only: nothing in faceroute may be trained or calibrated on them.

Each function takes RGB `pixels`, the 2 x 3 affine map `crop_to_photo` from the aligned 112 x 112 crop to those
pixels, and a random generator. Lengths are in crop pixels, so the severity does not depend on the photo's resolution.
"""

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter, ImageOps

from faceroute.arrays import Array
from faceroute.faces.face import CROP_SIZE
from faceroute.training.augmentation import Degradation, compute_crop_scale

#: In homogeneous crop coordinates.
FACE_CENTRE = (56, 66, 1)


def add_watermark(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    output = pixels.copy()
    scale = compute_crop_scale(crop_to_photo)
    colour = [float(rng.choice([0, 255]))] * 3
    line_spacing = int(rng.integers(14, 40))
    for y in range(10, CROP_SIZE, line_spacing):
        origin = (crop_to_photo @ (0, y, 1)).astype(int).tolist()
        cv2.putText(output, "SPECIMEN 0123", origin, cv2.FONT_HERSHEY_SIMPLEX, scale / 2, colour, max(1, round(scale)))
    return output


def add_wire_mesh(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    y, x = np.indices(pixels.shape[:2]) / (compute_crop_scale(crop_to_photo) * rng.uniform(10, 30))
    wire_mask = np.minimum((x + y) % 1, (x - y) % 1) < rng.uniform(0.06, 0.2)
    return np.where(wire_mask[..., None], np.uint8(rng.integers(256)), pixels)


def add_glare(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    centre = crop_to_photo @ (*rng.uniform(25, 90, 2), 1)
    radius = compute_crop_scale(crop_to_photo) * rng.uniform(15, 50)
    return pixels + 300 * _compute_radial_falloff(pixels, centre, radius)


def add_vignette(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    radius = compute_crop_scale(crop_to_photo) * rng.uniform(25, 70)
    return pixels * _compute_radial_falloff(pixels, crop_to_photo @ FACE_CENTRE, radius)


def _compute_radial_falloff(pixels: Array, centre: Array, radius: float) -> Array:
    """Return a height x width x 1 Gaussian that is 1 at `centre` and 1/e at the distance `radius`."""
    y, x = np.indices(pixels.shape[:2])
    return np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / radius**2)[..., None]


def apply_zoom_blur(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    centre = (crop_to_photo @ FACE_CENTRE).tolist()
    zoomed = [
        cv2.warpAffine(pixels, cv2.getRotationMatrix2D(centre, 0, zoom), pixels.shape[1::-1])
        for zoom in np.linspace(1, rng.uniform(1.08, 1.4), 8)
    ]
    return np.mean(zoomed, axis=0)


def warp_perspective(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    corners = np.array([[0, 0, 1], [CROP_SIZE, 0, 1], [CROP_SIZE, CROP_SIZE, 1], [0, CROP_SIZE, 1]])
    displaced_corners = corners + np.pad(rng.normal(0, 9, (4, 2)), ((0, 0), (0, 1)))
    source = (corners @ crop_to_photo.T).astype(np.float32)
    target = (displaced_corners @ crop_to_photo.T).astype(np.float32)
    return cv2.warpPerspective(pixels, cv2.getPerspectiveTransform(source, target), pixels.shape[1::-1])


def erode_or_dilate(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    kernel_size = 2 + int(compute_crop_scale(crop_to_photo) * rng.uniform(0, 4))
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    if rng.random() < 0.5:
        return cv2.erode(pixels, kernel)
    return cv2.dilate(pixels, kernel)


def apply_halftone(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    y, x = np.indices(pixels.shape[:2]) / max(0.5, compute_crop_scale(crop_to_photo) * rng.uniform(0.4, 1))
    thresholds = 127 + 120 * (np.sin(x) * np.sin(y))[..., None]
    return np.where(pixels > thresholds, np.uint8(255), np.uint8(0))


def apply_clahe(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    clahe = cv2.createCLAHE(rng.uniform(3, 20))
    return cv2.merge([clahe.apply(channel) for channel in cv2.split(pixels)])


def drop_channel(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    output = pixels.copy()
    output[..., rng.integers(3)] = 0
    return output


def compress_webp(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    _, content = cv2.imencode(".webp", pixels, [cv2.IMWRITE_WEBP_QUALITY, int(rng.integers(1, 6))])
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR))


def add_double_exposure(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    shift = (compute_crop_scale(crop_to_photo) * rng.uniform(-18, 18, 2)).astype(int).tolist()
    return cv2.addWeighted(pixels, 0.55, np.roll(pixels, shift, (0, 1)), 0.45, 0)


def shift_scanlines(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    scale = compute_crop_scale(crop_to_photo)
    band_height = max(1, int(scale * rng.uniform(1, 8)))
    shift_deviation = scale * rng.uniform(1, 6)
    bands = np.split(pixels, range(band_height, len(pixels), band_height))
    return np.vstack([np.roll(band, int(rng.normal(0, shift_deviation)), 1) for band in bands])


def add_chromatic_aberration(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    shift = 1 + int(compute_crop_scale(crop_to_photo) * rng.uniform(1, 7))
    return np.dstack([np.roll(pixels[..., channel], shift * (channel - 1), 1) for channel in range(3)])


def apply_colour_map(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    return cv2.applyColorMap(pixels, int(rng.choice([cv2.COLORMAP_JET, cv2.COLORMAP_HOT, cv2.COLORMAP_OCEAN])))


def equalize_histogram(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    return np.asarray(ImageOps.equalize(Image.fromarray(pixels)))


def apply_edge_filter(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    edge_filter = [ImageFilter.CONTOUR, ImageFilter.EMBOSS, ImageFilter.FIND_EDGES][rng.integers(3)]
    return cv2.addWeighted(np.asarray(Image.fromarray(pixels).filter(edge_filter)), 0.8, pixels, 0.2, 0)


def apply_median_blur(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    return cv2.medianBlur(pixels, 3 + 2 * int(compute_crop_scale(crop_to_photo) * rng.uniform(0.5, 5)))


def dither_to_one_bit(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    return np.asarray(Image.fromarray(pixels).convert("1").convert("RGB"))


def add_impulse_noise(pixels: Array, crop_to_photo: Array, rng: Generator) -> Array:
    draws = rng.random((*pixels.shape[:2], 1))
    probability = rng.uniform(0.01, 0.12)
    with_white_pixels = np.where(draws > 1 - probability, np.uint8(255), pixels)
    return np.where(draws < probability, np.uint8(0), with_white_pixels)


#: By the effect that each one simulates. The order determines which mixture gets which degradation.
UNSEEN_DEGRADATIONS: dict[str, Degradation] = {
    "lettering": add_watermark,
    "fence": add_wire_mesh,
    "glare": add_glare,
    "vignette": add_vignette,
    "zoom blur": apply_zoom_blur,
    "tilted print": warp_perspective,
    "ink bleed": erode_or_dilate,
    "halftone": apply_halftone,
    "local contrast": apply_clahe,
    "dead channel": drop_channel,
    "video call": compress_webp,
    "double exposure": add_double_exposure,
    "torn lines": shift_scanlines,
    "colour fringes": add_chromatic_aberration,
    "thermal": apply_colour_map,
    "equalised": equalize_histogram,
    "sketch": apply_edge_filter,
    "painted": apply_median_blur,
    "fax": dither_to_one_bit,
    "speckle": add_impulse_noise,
}

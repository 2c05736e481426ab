"""Augment photos: degrade them as cameras, scanners and impostors do, or jitter them for supervised reducers.

The order of random draws in each function determines the trained bundles and the entries of the feature cache.
"""

import math
from collections.abc import Callable, Mapping

import cv2
import numpy as np
from numpy.random import Generator

from faceroute.arrays import Array
from faceroute.faces.detection import Detection
from faceroute.faces.face import CROP_SIZE, Face
from faceroute.faces.photo import Photo, compute_reduction

#: Takes RGB pixels, the 2 x 3 affine map from the aligned crop to those pixels, and a generator. Returns the pixels
#: degraded with a random strength.
Degradation = Callable[[Array, Array, Generator], Array]

#: In homogeneous coordinates of the aligned crop.
FACE_CENTRE = (56, 66, 1)
PAPER_GREY_LEVEL = 225


def degrade_face(face: Face, degradations: list[Degradation], random: Generator) -> Photo:
    """Return the whole photo of `face` after `degradations`, which are applied in order and seeded by `random`.

    Their strength is relative to the face, so it does not depend on the photo's resolution.
    """
    reduction = compute_reduction(face.scale)
    pixels = face.photo.original.get_pixels(reduction)
    to_pixels = face.to_photo / reduction
    # With one generator per degradation, a seed gives the same parameters for photos of any size.
    for degradation, child_random in zip(degradations, random.spawn(len(degradations)), strict=True):
        degraded = degradation(pixels, to_pixels, child_random)
        # A larger result is the photo on a page, at its original scale. A smaller result is the photo downscaled.
        to_pixels = to_pixels * min(1, math.sqrt(degraded.size / pixels.size))
        pixels = clip_to_uint8(degraded)
    return Photo(pixels)


def sample_degradations(
    degradations: Mapping[str, Degradation], random: Generator, max_count: int = 4
) -> list[Degradation]:
    """Draw 1 to `max_count` distinct values of `degradations` with `random`, and return them in the mapping's order."""
    indices = random.choice(len(degradations), random.integers(1, max_count + 1), replace=False)
    return [degradation for index, degradation in enumerate(degradations.values()) if index in indices]


def clip_to_uint8(values: Array) -> Array:
    """Return `values` rounded and clipped to [0, 255], as a contiguous uint8 array."""
    if values.dtype != np.uint8:
        values = values.round().clip(0, 255)
    return np.ascontiguousarray(values, np.uint8)


def compute_crop_scale(to_pixels: Array) -> float:
    """Return the number of photo pixels that one crop pixel spans under the affine map `to_pixels`."""
    return math.hypot(*to_pixels[:, 0])


def _get_size(pixels: Array) -> tuple[int, int]:
    """Return (width, height), which is OpenCV's order."""
    return pixels.shape[1], pixels.shape[0]


def _sample_colour(random: Generator) -> Array:
    if random.random() < 0.7:
        return random.uniform(0, 255) + random.normal(0, 35, 3)
    return random.uniform(0, 40, 3)


def _sample_smooth_noise(pixels: Array, to_pixels: Array, knot_count: int, random: Generator) -> Array:
    """Return a height x width x 1 field with `knot_count` random values across the face, aligned with the face."""
    knots = random.standard_normal((knot_count, knot_count), np.float32)
    spacing = CROP_SIZE / (knot_count - 1)
    to_field = to_pixels * (spacing, spacing, 1)
    field = cv2.warpAffine(knots, to_field, _get_size(pixels), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    return field[..., None]


def _draw_occluder(pixels: Array, to_pixels: Array, random: Generator, centre: Array, radii: Array) -> Array:
    """Draw a textured blob of one colour. `centre` and `radii` are in pixels of the aligned crop."""
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    vertices = np.column_stack([np.cos(angles), np.sin(angles)])
    vertices = np.sign(vertices) * np.abs(vertices) ** random.uniform(0.3, 1) * random.uniform(0.9, 1.1, (12, 1))
    outline = np.column_stack([centre + vertices * radii, np.ones(12)]) @ to_pixels.T
    mask = cv2.fillPoly(np.zeros(pixels.shape[:2], np.uint8), [outline.astype(np.int32)], (1,))[..., None]
    colour = _sample_colour(random)
    texture = _sample_smooth_noise(pixels, to_pixels, int(random.integers(3, 40)), random) * random.uniform(0, 25)
    opacity = np.float32(min(1, random.uniform(0.6, 2)))
    return pixels + mask * opacity * (colour.astype(np.float32) + texture - pixels)


def _draw_mask(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    centre = np.array([56, random.uniform(88, 106)])
    radii = random.uniform((34, 26), (48, 32))
    return _draw_occluder(pixels, to_pixels, random, centre, radii)


def _draw_sunglasses(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    lens_seed = random.integers(2**32)
    lens_offset = random.uniform(16, 20)
    radii = random.uniform((13, 7), (22, 15))
    for x in (56 - lens_offset, 56 + lens_offset):
        pixels = _draw_occluder(pixels, to_pixels, np.random.default_rng(lens_seed), np.array([x, 53]), radii)
    return pixels


def _draw_patch(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    centre = random.uniform(10, 102, 2)
    radii = random.uniform(8, 45, 2)
    return _draw_occluder(pixels, to_pixels, random, centre, radii)


def _draw_strokes(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Simulate strands of hair, scratches or a stamp."""
    endpoints = random.uniform(0, CROP_SIZE, (random.integers(2, 14), 2, 2))
    strokes = np.insert(endpoints, 2, 1, axis=2) @ to_pixels.T
    width = max(1, round(compute_crop_scale(to_pixels) * random.uniform(0.7, 4)))
    colour = _sample_colour(random).tolist()
    return cv2.polylines(pixels.copy(), list(strokes.astype(np.int32)), False, colour, width)


def _add_shadow(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    illumination = _sample_smooth_noise(pixels, to_pixels, int(random.integers(2, 6)), random)
    return pixels * np.exp(illumination * random.uniform(0.1, 1.1) - 0.3)


def _apply_rotation(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    degrees = random.choice([random.uniform(-45, 45), random.uniform(-180, 180), 90.0 * int(random.integers(1, 4))])
    matrix = cv2.getRotationMatrix2D((to_pixels @ FACE_CENTRE).tolist(), degrees, 1)
    border = cv2.BORDER_REPLICATE if random.random() < 0.5 else cv2.BORDER_CONSTANT
    return cv2.warpAffine(pixels, matrix, _get_size(pixels), borderMode=border)


def _apply_roll(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    matrix = cv2.getRotationMatrix2D((to_pixels @ FACE_CENTRE).tolist(), random.normal(0, 20), 1)
    return cv2.warpAffine(pixels, matrix, _get_size(pixels))


def _apply_affine_warp(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    linear = np.eye(2) + random.normal(0, 0.18, (2, 2))
    centre = to_pixels @ FACE_CENTRE
    return cv2.warpAffine(pixels, np.column_stack([linear, centre - linear @ centre]), _get_size(pixels))


def _apply_elastic_warp(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Simulate uneven glass and beauty filters, at a random spatial frequency."""
    knot_count = int(random.choice([5, 6, 8, 11, 16]))
    amplitude = compute_crop_scale(to_pixels) * random.uniform(10, 45) / knot_count
    y, x = np.indices(pixels.shape[:2], np.float32)
    source_x = x + amplitude * _sample_smooth_noise(pixels, to_pixels, knot_count, random)[..., 0]
    source_y = y + amplitude * _sample_smooth_noise(pixels, to_pixels, knot_count, random)[..., 0]
    return cv2.remap(pixels, source_x, source_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _apply_radial_warp(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Bulge, pinch or twist part of the face, as a wide lens at close range or a curved mirror does."""
    y, x = np.indices(pixels.shape[:2], np.float32)
    centre_x, centre_y = (to_pixels @ (*random.normal((56, 66), 10), 1)).tolist()
    radius = compute_crop_scale(to_pixels) * random.uniform(20, 70)
    falloff = np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / radius**2)
    log_scale = random.uniform(-0.9, 0.9)
    twist_radians = random.uniform(-1, 1)
    if random.random() >= 0.3:
        twist_radians = 0.0
    offsets = x - centre_x + 1j * (y - centre_y)
    sources = complex(centre_x, centre_y) + offsets * np.exp(complex(log_scale, twist_radians) * falloff)
    return cv2.remap(pixels, sources.real, sources.imag, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _apply_tone_curves(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Map each channel through a random curve, which need not be monotonic."""
    knots = np.linspace(0, 255, random.integers(3, 7))
    sigma = random.uniform(3, 110)
    curves = [np.interp(np.arange(256), knots, knots + random.normal(0, sigma, len(knots))) for _ in range(3)]
    return cv2.LUT(pixels, clip_to_uint8(np.dstack(curves)))


def _add_shifted_copies(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Simulate reflections and artistic filters by adding or subtracting shifted copies."""
    weights = random.uniform(-1.2, 0.6, random.integers(1, 4)).astype(np.float32)
    sigma = compute_crop_scale(to_pixels) * random.uniform(1, 9)
    shifts = np.round(random.normal(0, sigma, (len(weights), 2))).astype(int)
    differences = [np.roll(pixels, shift.tolist(), (0, 1)) - pixels.astype(np.float32) for shift in shifts]
    return pixels + np.tensordot(weights, differences, 1)


def _remove_colour(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _apply_tint(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    return pixels * np.exp(random.normal(-0.1, 0.4, 3)).astype(np.float32)


def _clip_highlights(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Simulate a sensor that clips before white balance, so that the highlights change colour."""
    return np.minimum(pixels * np.float32(random.uniform(1, 2.2)), random.uniform(170, 300, 3).astype(np.float32))


def _mix_channels(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    matrix = np.eye(3)[random.permutation(3)] + random.normal(0, random.uniform(0, 0.7), (3, 3))
    return cv2.transform(pixels, matrix + (1 - matrix.sum(axis=1, keepdims=True)) / 3)


def _invert_tones(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Invert all values or, with probability 0.5, only those above a threshold (solarization)."""
    threshold = max(0, random.uniform(-200, 200))
    return np.where(pixels >= threshold, 255 - pixels, pixels)


def _apply_gamma(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    return 255 * (pixels / np.float32(255)) ** math.exp(random.uniform(-1.5, 1.5))


def _reduce_contrast(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    contrast = random.uniform(0.08, 0.6)
    return pixels * np.float32(contrast) + (1 - contrast) * random.uniform(60, 255)


def _increase_contrast(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    pivot = random.uniform(0, 1.2) * float(pixels.mean())
    return (pixels - np.float32(pivot)) * math.exp(random.uniform(0.3, 1.8)) + pivot


def _quantize_tones(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    step = np.float32(255 / random.integers(1, 7))
    return np.round(pixels / step) * step


def _add_stripes(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    y, x = np.indices(pixels.shape[:2], np.float32) / (compute_crop_scale(to_pixels) * random.uniform(0.4, 4))
    angle = random.uniform(0, math.pi)
    return pixels + random.uniform(2, 50) * np.sin(x * math.cos(angle) + y * math.sin(angle))[..., None]


def _apply_gaussian_blur(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    return cv2.GaussianBlur(pixels, (0, 0), compute_crop_scale(to_pixels) * random.uniform(0.5, 4))


def _apply_motion_blur(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    radius = 1 + int(compute_crop_scale(to_pixels) * random.uniform(0, 11))
    angle = random.uniform(0, math.pi)
    x = round(radius * math.cos(angle))
    y = round(radius * math.sin(angle))
    size = 2 * radius + 1
    kernel = cv2.line(np.zeros((size, size), np.float32), (radius - x, radius - y), (radius + x, radius + y), (1,))
    return cv2.filter2D(pixels, -1, kernel / kernel.sum())


def _apply_unsharp_mask(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    amount = random.uniform(0.3, 6)
    return cv2.addWeighted(pixels, 1 + amount, _apply_gaussian_blur(pixels, to_pixels, random), -amount, 0)


def _reduce_exposure(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    darkened = 255 * (pixels / np.float32(255)) ** random.uniform(1, 1.5) * random.uniform(0.1, 0.45)
    return darkened + random.uniform(0, 3) * random.standard_normal(pixels.shape, np.float32)


def _reduce_resolution(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    scale = min(1.0, random.uniform(14, 56) / (compute_crop_scale(to_pixels) * CROP_SIZE))
    size = [max(8, round(length * scale)) for length in _get_size(pixels)]
    downscaled = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    if random.random() < 0.4:
        return downscaled
    # After upscaling, the image size no longer reveals the low resolution.
    interpolation = cv2.INTER_NEAREST if random.random() < 0.3 else cv2.INTER_LINEAR
    return cv2.resize(downscaled, _get_size(pixels), interpolation=interpolation)


def _add_noise(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    channel_count = 3 if random.random() < 0.6 else 1
    sigma = random.uniform(2, 40)
    return pixels + random.standard_normal((*pixels.shape[:2], channel_count), np.float32) * sigma


def _apply_jpeg_compression(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    _, content = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(3, 30))])
    return cv2.cvtColor(np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR)), cv2.COLOR_BGR2RGB)


def _draw_security_lines(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Draw the thin, wavy lines that ID cards print over the portrait, horizontally or vertically."""
    axis_order = random.choice([-1, 1])
    y, x = np.indices(pixels.shape[:2], np.float32)[::axis_order] / compute_crop_scale(to_pixels)
    amplitude = random.uniform(0, 8)
    pixels_per_radian = random.uniform(5, 20)
    spacing = random.uniform(3, 10)
    phase = (y + amplitude * np.sin(x / pixels_per_radian)) / spacing % 1
    darkening = np.float32(random.choice([1, 1, -1]) * random.uniform(6, 35))
    on_line = phase < random.uniform(0.1, 0.3)
    return pixels - darkening * on_line[..., None]


def _apply_duotone(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Simulate a print in one ink on tinted paper."""
    ink = random.uniform(0, 80, 3)
    paper = random.uniform(195, 255, 3)
    return (ink + (paper - ink) / 255 * _remove_colour(pixels, to_pixels, random)).astype(np.float32)


def _add_ghost_image(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Put a faded, smaller copy beside the portrait, on a page that may be much larger than both."""
    height, width = pixels.shape[:2]
    scale = random.uniform(0.7, 1)
    opacity = random.uniform(0.35, 0.7)
    grey = _remove_colour(pixels, to_pixels, random)
    ghost = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    page_height = int(height * random.uniform(1, 2))
    page_width = int(width * random.uniform(2, 3.5))
    page = np.full((page_height, page_width, 3), PAPER_GREY_LEVEL, np.float32)
    page[:height, :width] = pixels
    page[: len(ghost), width : width + ghost.shape[1]] += opacity * (ghost - np.float32(PAPER_GREY_LEVEL))
    return page


def _simulate_id_card(pixels: Array, to_pixels: Array, random: Generator) -> Array:
    """Print the portrait on an ID card, which may be rotated by a multiple of 90 degrees."""
    is_tinted = random.random() < 0.5
    is_rotated = random.random() < 0.25
    portrait = _apply_duotone(pixels, to_pixels, random) if is_tinted else pixels
    portrait = _draw_security_lines(portrait, to_pixels, random)
    padding = ((0, len(pixels) // 2), (0, 2 * pixels.shape[1]), (0, 0))
    card = np.pad(portrait, padding, constant_values=PAPER_GREY_LEVEL)
    quarter_turns = int(random.integers(1, 4))
    return np.rot90(card, quarter_turns) if is_rotated else card


#: In the order of the imaging pipeline: scene, camera position, colour, lens, sensor, file. The keys are part of the
#: feature cache's keys.
DEGRADATIONS: dict[str, Degradation] = {
    "mask": _draw_mask,
    "dark glasses": _draw_sunglasses,
    "patch": _draw_patch,
    "scribble": _draw_strokes,
    "shadow": _add_shadow,
    "warp": _apply_elastic_warp,
    "lens": _apply_radial_warp,
    "turn": _apply_rotation,
    "stretch": _apply_affine_warp,
    "burnt highlights": _clip_highlights,
    "false colour": _mix_channels,
    "grey": _remove_colour,
    "tint": _apply_tint,
    "tone curves": _apply_tone_curves,
    "negative": _invert_tones,
    "gamma": _apply_gamma,
    "washed out": _reduce_contrast,
    "harsh": _increase_contrast,
    "posterised": _quantize_tones,
    "stripes": _add_stripes,
    "echoes": _add_shifted_copies,
    "blur": _apply_gaussian_blur,
    "shake": _apply_motion_blur,
    "oversharpened": _apply_unsharp_mask,
    "dark": _reduce_exposure,
    "small": _reduce_resolution,
    "noise": _add_noise,
    "compressed": _apply_jpeg_compression,
}
PRINT_DEGRADATIONS: dict[str, Degradation] = {"duotone": _apply_duotone, "security lines": _draw_security_lines}
#: Calibration excludes the non-rigid warps. The same warp of two faces can give two high-quality photos of one new
#: identity. No quality measure detects that, so fitting to it would only raise the threshold for all photos.
CALIBRATION_DEGRADATIONS = PRINT_DEGRADATIONS | {
    name: degradation for name, degradation in DEGRADATIONS.items() if name not in ("warp", "lens")
}
#: The degradations that treatments correct. They are oversampled when the treatment policy is trained.
TREATABLE_DEGRADATIONS = PRINT_DEGRADATIONS | {
    "ghost": _add_ghost_image,
    "lean": _apply_roll,
    "turn": _apply_rotation,
    "grey": _remove_colour,
    "dark": _reduce_exposure,
}
CARD_DEGRADATIONS: dict[str, Degradation] = {"card": _simulate_id_card}


def jitter_face(face: Face, random: Generator) -> Face:
    """Return a copy of `face` with small changes of pose, illumination and alignment, drawn with `random`.

    Such copies give a discriminant within-class variation, even from one photo per subject.
    """
    y, x = np.mgrid[:CROP_SIZE, :CROP_SIZE].astype(np.float32)
    normalized_x = x / 56 - 1
    normalized_y = y / 56 - 1.2
    head_depth = np.exp(-2.5 * normalized_x**2 - 1.5 * normalized_y**2)
    nose_depth = np.exp(-30 * normalized_x**2 - 15 * normalized_y**2)
    depth = head_depth + 0.5 * nose_depth - 0.9

    warp = cv2.resize(random.normal(0, 1.1, (5, 5, 2)), (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_CUBIC)
    parallax = depth[..., None] * random.normal(0, (7, 4))
    sources = np.dstack([x, y]) + warp + parallax + random.normal(0, 1, 2)
    warped = cv2.remap(face.crop, sources.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    shading_basis = np.dstack([normalized_x, normalized_y, *(20 * gradient for gradient in np.gradient(depth))])
    illumination = np.exp(shading_basis @ random.normal(0, 0.3, 4) + random.normal(-0.1, 0.2))
    gamma = math.exp(random.normal(0, 0.25))
    relit = clip_to_uint8(255 * (warped / 255) ** gamma * illumination[..., None])

    blurred = cv2.GaussianBlur(relit, (0, 0), random.uniform(0.1, 1.2))
    column_step = random.choice([-1, 1])  # -1 flips the crop horizontally.
    crop = clip_to_uint8(blurred[:, ::column_step] + random.normal(0, random.uniform(0, 4), blurred.shape))
    detection = Detection(np.array([0.0, 0, CROP_SIZE, CROP_SIZE]), face.detection.points, face.detection.confidence)
    return Face(Photo(crop), detection, np.eye(2, 3), crop, cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY))

"""Synthetic occluders with a random colour, shape and size. Their coordinates are pixels of the aligned crop.

Each `_draw_*` function sets `coverage` to 1 where the occluder lies, and scales its brightness through `texture`.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from faceroute.arrays import Array
from faceroute.faces.face import CROP_SIZE, Face

# The canvas extends beyond the crop, so that an occluder does not end at the crop's border.
CANVAS_MARGIN = 24
CANVAS_SIZE = CROP_SIZE + 2 * CANVAS_MARGIN
CANVAS_SHAPE = (CANVAS_SIZE, CANVAS_SIZE)
CANVAS_CENTRE = (CANVAS_SIZE / 2, CANVAS_SIZE / 2)
CANVAS_TO_CROP = np.array([[1, 0, -CANVAS_MARGIN], [0, 1, -CANVAS_MARGIN], [0, 0, 1]])
MIDLINE_X = 56
CHEEKS_AND_NOSE = np.s_[62:80, 36:76]
SKIN_COLOUR_PROBABILITY = 0.3


def occlude_face(face: Face, occluder_name: str, rng: Generator) -> tuple[Array, Array]:
    """Draw one of `OCCLUDERS` on the photo of `face`. Return the pixels, and each pixel's coverage from 0 to 1."""
    coverage: Array = np.zeros(CANVAS_SHAPE, np.float32)
    texture = np.ones(CANVAS_SHAPE, np.float32)
    OCCLUDERS[occluder_name](coverage, texture, rng)
    colour = _sample_colour(face, occluder_name, rng)
    shading = cv2.resize(rng.normal(1, rng.uniform(0, 0.15), (4, 4)), CANVAS_SHAPE, interpolation=cv2.INTER_CUBIC)
    noise = rng.normal(0, rng.uniform(0, 4), (*CANVAS_SHAPE, 1))
    overlay = colour * (texture * shading)[..., None] + noise

    rotation = np.vstack([cv2.getRotationMatrix2D(CANVAS_CENTRE, rng.normal(0, 3), 1), [0, 0, 1]])
    canvas_to_photo = face.to_photo @ CANVAS_TO_CROP @ rotation
    pixels = face.photo.get_pixels()
    overlay = cv2.warpAffine(overlay.astype(np.float32), canvas_to_photo, pixels.shape[1::-1])
    coverage = cv2.warpAffine(coverage, canvas_to_photo, pixels.shape[1::-1])
    opacity = coverage[..., None]
    if occluder_name == "sunglasses":
        opacity = opacity * rng.uniform(0.8, 1.1)
    blended = pixels + opacity.clip(max=1) * (overlay - pixels)
    return blended.clip(0, 255).astype(np.uint8), coverage


def _sample_colour(face: Face, occluder_name: str, rng: Generator) -> Array:
    """Return an RGB colour, which is grey if the photo is greyscale."""
    if occluder_name == "hand" or rng.random() < SKIN_COLOUR_PROBABILITY:
        colour = np.median(face.crop[CHEEKS_AND_NOSE], axis=(0, 1)) * rng.uniform(0.9, 1.1)
    else:
        colour = rng.uniform(0, 255, 3)
        if occluder_name == "sunglasses":
            colour *= rng.uniform(0, 0.5)
    is_greyscale = not np.ptp(face.crop, axis=2).any()
    return np.full(3, colour.mean()) if is_greyscale else colour


def _to_canvas(crop_points: object) -> Array:
    return (np.array(crop_points) + CANVAS_MARGIN).round().astype(np.int32)


def _draw_line(
    image: Array, start: tuple[float, float], end: tuple[float, float], value: float, width: int = 1
) -> None:
    cv2.line(image, _to_canvas(start).tolist(), _to_canvas(end).tolist(), value, width)


def _draw_mask(coverage: Array, texture: Array, rng: Generator) -> None:
    top_y = rng.uniform(58, 78)
    half_width = rng.uniform(28, 44)
    chin_y = rng.uniform(106, 124)
    strap_y = top_y + rng.uniform(0, 12)
    chin_half_width = half_width * rng.uniform(0.4, 1)
    half_outline = [(0, top_y), (half_width, strap_y), (half_width, 96), (chin_half_width, chin_y)]
    right_outline = [(MIDLINE_X + x, y) for x, y in half_outline]
    left_outline = [(MIDLINE_X - x, y) for x, y in reversed(half_outline)]
    cv2.fillPoly(coverage, [_to_canvas(right_outline + left_outline)], 1)
    for sign in (-1, 1):
        _draw_line(coverage, (MIDLINE_X + sign * half_width, strap_y), (MIDLINE_X + sign * 48, 56), 1)
    pleat_count = rng.integers(5)
    for pleat_y in rng.uniform(top_y, chin_y, pleat_count):
        _draw_line(texture, (0, pleat_y), (CROP_SIZE, pleat_y), rng.uniform(0.7, 0.95))


def _draw_sunglasses(coverage: Array, texture: Array, rng: Generator) -> None:
    lens_radii = np.array([rng.integers(12, 19), rng.integers(7, 15)])
    eye_y = rng.uniform(49, 55)
    is_rectangular = rng.random() < 0.4
    for eye_x in (38, 74):
        centre = _to_canvas((eye_x, eye_y))
        if is_rectangular:
            cv2.rectangle(coverage, (centre - lens_radii).tolist(), (centre + lens_radii).tolist(), 1, cv2.FILLED)
        else:
            cv2.ellipse(coverage, centre.tolist(), lens_radii.tolist(), 0, 0, 360, 1, cv2.FILLED)
        if rng.random() < 0.3:
            highlight_centre = centre + rng.integers(-6, 7, 2)
            cv2.circle(texture, highlight_centre.tolist(), int(rng.integers(1, 4)), 3, cv2.FILLED)
    _draw_line(coverage, (12, eye_y - 3), (100, eye_y - 3), 1, int(rng.integers(1, 4)))


def _draw_patch(coverage: Array, texture: Array, rng: Generator) -> None:
    """Draw a textured convex polygon at any position, so that each region's classifier sees arbitrary occluders."""
    centre = rng.uniform((30, 5), (82, 110))
    offsets = rng.uniform(-1, 1, (12, 2)) * rng.uniform((25, 14), (65, 36))
    cv2.fillConvexPoly(coverage, cv2.convexHull(_to_canvas(centre + offsets)), 1)
    noise = cv2.resize(rng.standard_normal(rng.integers(3, 70, 2)), CANVAS_SHAPE, interpolation=cv2.INTER_CUBIC)
    rotation = cv2.getRotationMatrix2D(CANVAS_CENTRE, rng.uniform(0, 180), 1)
    noise = cv2.warpAffine(noise, rotation, CANVAS_SHAPE, borderMode=cv2.BORDER_REFLECT)
    texture += rng.uniform(0, 0.5) * np.tanh(noise * rng.uniform(0, 4))


def _draw_scarf(coverage: Array, texture: Array, rng: Generator) -> None:
    """Draw a chequered scarf across the lower face."""
    y, x = np.indices(CANVAS_SHAPE) - CANVAS_MARGIN
    top_y = rng.uniform(66, 82) + 3 * np.sin(x / rng.uniform(6, 20))
    coverage[(y > top_y) & (np.abs(x - MIDLINE_X) < 52)] = 1
    period = rng.integers(4, 12)
    texture -= rng.uniform(0.1, 0.3) * ((x + y) // period % 2 + (x - y) // period % 2)


def _draw_hand(coverage: Array, texture: Array, rng: Generator) -> None:
    """Draw four fingers with dark outlines over the mouth."""
    top_y = rng.uniform(72, 84)
    slant = rng.uniform(-14, 6)
    for finger_index in range(4):
        y = top_y + 11 * finger_index
        tip = (rng.uniform(20, 34), y + slant)
        base = (125, y - slant)
        _draw_line(coverage, tip, base, 1, 12)
        _draw_line(texture, tip, base, 0.65, 12)
        _draw_line(texture, tip, base, 1, 8)


OCCLUDERS: dict[str, Callable[[Array, Array, Generator], None]] = {
    "mask": _draw_mask,
    "sunglasses": _draw_sunglasses,
    "patch": _draw_patch,
    "scarf": _draw_scarf,
    "hand": _draw_hand,
}

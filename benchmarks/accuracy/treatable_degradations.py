"""Degradations that treatments should correct, each with a random severity. They share no code with training.

Each function takes a photo's RGB `pixels`, the `box` of its face and a random generator.
"""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from faceroute.arrays import Array
from faceroute.faces.face import Box

TreatableDegradation = Callable[[Array, Box, Generator], Array]
Colour = tuple[int, int, int]

UNDEGRADED = "Undegraded"
CARD_WIDTH = 1000
CARD_HEIGHT = 630
PORTRAIT_WIDTH = 297
PORTRAIT_HEIGHT = 380
PORTRAIT_REGION = np.s_[130 : 130 + PORTRAIT_HEIGHT, 50 : 50 + PORTRAIT_WIDTH]
GHOST_PORTRAIT_REGION = np.s_[290:610, 700:950]
INK_COLOURS = ((25, 30, 75), (60, 35, 20), (20, 20, 20))


def rotate_in_plane(pixels: Array, box: Box, rng: Generator, min_degrees: float, max_degrees: float) -> Array:
    height, width = pixels.shape[:2]
    angle = rng.uniform(min_degrees, max_degrees) * rng.choice([-1, 1])
    return cv2.warpAffine(pixels, cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1), (width, height))


def rotate_by_right_angles(pixels: Array, box: Box, rng: Generator) -> Array:
    return np.rot90(pixels, int(rng.integers(1, 4)))


def underexpose_with_noise(pixels: Array, box: Box, rng: Generator) -> Array:
    return pixels * rng.uniform(0.12, 0.18) + rng.normal(0, 2.5, pixels.shape)


def render_card(pixels: Array, box: Box, rng: Generator, ink_colour: Colour | None = None) -> Array:
    """Return an ID card with the face as its portrait, which is monochrome if `ink_colour` is given."""
    x, y, width, height = box
    patch_size = (round(1.25 * height), round(1.6 * height))
    patch = cv2.getRectSubPix(pixels, patch_size, (x + width / 2, y + 0.45 * height))
    portrait = cv2.resize(patch, (PORTRAIT_WIDTH, PORTRAIT_HEIGHT))
    paper_colour = rng.uniform(215, 240, 3)
    if ink_colour:
        luminance = cv2.cvtColor(portrait, cv2.COLOR_RGB2GRAY)[..., None]
        portrait = ink_colour + (paper_colour - ink_colour) * luminance / 255
    card = np.full((CARD_HEIGHT, CARD_WIDTH, 3), paper_colour, np.uint8)
    card[PORTRAIT_REGION] = portrait
    for line_index, text in enumerate(("STAFF PASS", "Number 0123456", "Valid until 2031")):
        cv2.putText(card, text, (400, 90 + 80 * line_index), cv2.FONT_HERSHEY_SIMPLEX, 1.2, (20, 20, 20), 2)
    rows, columns = np.indices(card.shape[:2])
    security_line_mask = (rows + 9 * np.sin(columns / 30)) % 13 < 2
    return card - np.where(security_line_mask, 15.0, 0.0)[..., None]


def render_tinted_card(pixels: Array, box: Box, rng: Generator) -> Array:
    return render_card(pixels, box, rng, INK_COLOURS[rng.integers(len(INK_COLOURS))])


def render_rotated_card(pixels: Array, box: Box, rng: Generator) -> Array:
    return rotate_by_right_angles(render_card(pixels, box, rng), box, rng)


def render_card_with_ghost_portrait(pixels: Array, box: Box, rng: Generator) -> Array:
    """Return a card with a second, translucent, greyscale copy of the portrait."""
    card = render_card(pixels, box, rng)
    ghost_portrait = cv2.resize(card[PORTRAIT_REGION], (250, 320)).mean(axis=2, keepdims=True)
    card[GHOST_PORTRAIT_REGION] += rng.uniform(0.4, 0.8) * (ghost_portrait - card[GHOST_PORTRAIT_REGION])
    return card


def render_card_on_table(pixels: Array, box: Box, rng: Generator) -> Array:
    rotation = cv2.getRotationMatrix2D((CARD_WIDTH / 2, CARD_HEIGHT / 2), rng.uniform(-25, 25), 0.8)
    transform = rotation + np.array([[0, 0, 300], [0, 0, 285]])
    return cv2.warpAffine(render_card(pixels, box, rng), transform, (1600, 1200), borderValue=(110, 75, 45))


def render_card_on_page(pixels: Array, box: Box, rng: Generator) -> Array:
    """Return an A4 page with a card on it, as scanned at 200 dpi."""
    page = np.full((2339, 1654, 3), 250.0)
    page[150:575, 200:874] = cv2.resize(render_card(pixels, box, rng), (674, 425), interpolation=cv2.INTER_AREA)
    return page


TREATABLE_DEGRADATIONS: dict[str, TreatableDegradation] = {
    UNDEGRADED: lambda pixels, box, rng: pixels,
    "Rotated 10 to 45 degrees": partial(rotate_in_plane, min_degrees=10, max_degrees=45),
    "Rotated 45 to 180 degrees": partial(rotate_in_plane, min_degrees=45, max_degrees=180),
    "Sideways or upside down": rotate_by_right_angles,
    "Underexposed and noisy": underexpose_with_noise,
    "ID card": render_card,
    "Tinted card": render_tinted_card,
    "Rotated card": render_rotated_card,
    "Card with a ghost portrait": render_card_with_ghost_portrait,
    "Card on a table": render_card_on_table,
    "Card on an A4 page": render_card_on_page,
}

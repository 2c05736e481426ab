"""Synthesize 720p videos by pasting photos onto a grey background."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from faceroute.arrays import Array

FRAME_WIDTH = 1280
FRAME_HEIGHT = 720
FRAMES_PER_SECOND = 15
BACKGROUND_LEVEL = 125
#: The height in pixels of a photo whose subject stands directly in front of the camera.
NEAR_HEIGHT = 700
EMPTY_FRAME_COUNT = 5


class Placement(NamedTuple):
    """An RGB photo, with its height and horizontal centre in frame pixels. It is centred vertically."""

    pixels: Array
    height: float = NEAR_HEIGHT
    centre_x: int = FRAME_WIDTH // 2


def render_frame(*placements: Placement) -> Array:
    """Return an RGB frame with `placements` drawn from back to front."""
    frame = np.full((FRAME_HEIGHT, FRAME_WIDTH, 3), BACKGROUND_LEVEL, np.uint8)
    for placement in placements:
        scale = placement.height / len(placement.pixels)
        resized = cv2.resize(placement.pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        height, width = resized.shape[:2]
        top = (FRAME_HEIGHT - height) // 2
        left = placement.centre_x - width // 2
        frame[top : top + height, left : left + width] = resized
    return frame


def render_approaches(photos: Iterable[Array]) -> Iterator[Array]:
    """For each of `photos`, yield empty frames, then frames in which it grows from a tenth of `NEAR_HEIGHT` to all."""
    for photo in photos:
        yield from repeat(render_frame(), EMPTY_FRAME_COUNT)
        for distance in np.arange(10, -2, -0.2):
            yield render_frame(Placement(photo, NEAR_HEIGHT / max(1, distance)))


def render_queue(photos: Iterable[Array], frames_per_photo: int) -> Iterator[Array]:
    """Yield `frames_per_photo` identical frames of each of `photos`, with no gap between them."""
    for photo in photos:
        yield from repeat(render_frame(Placement(photo)), frames_per_photo)


def write_video(path: Path, frames: Iterable[Array]) -> Path:
    """Encode the RGB `frames` as MPEG-4 with a constant quantizer, and return `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", FRAMES_PER_SECOND, options={"qmin": "3", "qmax": "3"})
        stream.codec_context.width = FRAME_WIDTH
        stream.codec_context.height = FRAME_HEIGHT
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path

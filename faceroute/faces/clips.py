"""A clip: a short video, or frames in memory, that serves as one probe."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial

import numpy as np

from faceroute.errors import PhotoTooLarge, UnreadablePhoto
from faceroute.faces.budget import LARGE_PIXELS
from faceroute.faces.containers import SIGNATURE_LENGTH, detect_container
from faceroute.faces.decode import PhotoSource, read_source, validate_byte_count
from faceroute.faces.photo import Photo
from faceroute.faces.video import MIN_FRAME_INTERVAL_SECONDS, Video

MAX_CLIP_FRAMES = 1800
MAX_CLIP_PIXELS = 2 * 10**9
#: In frames per second.
DEFAULT_CLIP_RATE = 10.0
# Recordings in other containers change their frame size as the bandwidth changes.
FIXED_SIZE_DEMUXERS = ("mov", "avi")


def open_video(path: str | os.PathLike[str]) -> Video:
    """Open the video file at `path`, of any length. Raise `UnreadablePhoto` or `PhotoTooLarge` as `Video` does."""
    try:
        return Video(open(path, "rb"), os.fspath(path))
    except OSError as error:
        raise UnreadablePhoto(f"{os.fspath(path)}: {error.strerror or error}") from error


def is_video_file(path: str) -> bool:
    """Return whether `path` is a regular file with a video signature. Reading a pipe would consume its first bytes."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return detect_container(file.read(SIGNATURE_LENGTH)) is not None
    return False


class Clip:
    """A sequence of frames that is used as one probe, and counts as one attempt.

    `frames` is an iterable in time order. Each frame is a path, bytes, a binary file, a Pillow image or a uint8
    array, and is decoded when it is used; an iterator can therefore be used once. `rate` is in frames per second.
    A video file needs no `Clip`: pass it like a photo.

    The constructor raises `UnreadablePhoto` if `frames` is a path or bytes, or if `rate` is not positive. A clip may
    have 1,800 frames, 16 megapixels per frame and 2,000 megapixels in total; using a larger one raises
    `PhotoTooLarge`.
    """

    def __init__(self, frames: Iterable[PhotoSource], rate: float = DEFAULT_CLIP_RATE) -> None:
        if isinstance(frames, str | bytes | os.PathLike):
            raise UnreadablePhoto(
                f"frames must be an iterable of images, got {type(frames).__name__}; "
                "pass a video file like a photo, without Clip"
            )
        if not rate > 0:
            raise UnreadablePhoto(f"rate must be a positive number of frames per second, got {rate!r}")
        self._frames = frames
        self._rate = rate

    def iterate_frames(self, name: str) -> Iterator[tuple[float, Photo]]:
        """Yield at most ten frames a second, each after its timestamp in seconds.

        Raise `UnreadablePhoto` for invalid data and `PhotoTooLarge` past a limit. `name` identifies the clip in them.
        """
        return self._read_frames(name, MIN_FRAME_INTERVAL_SECONDS)

    def read_challenge_frames(self, name: str) -> Iterator[tuple[float, Photo]]:
        """Like `iterate_frames`, but skip no frame, since an application may capture only one frame of each pose."""
        return self._read_frames(name, 0)

    def _read_frames(self, name: str, min_interval_seconds: float) -> Iterator[tuple[float, Photo]]:
        pixel_count = 0
        min_timestamp = 0.0
        for index, frame in enumerate(self._frames):
            _validate_length(name, index + 1, pixel_count)
            timestamp = index / self._rate
            if timestamp < min_timestamp:
                continue
            min_timestamp = timestamp + min_interval_seconds
            # A camera's driver may reuse one buffer for every frame.
            photo = Photo(frame.copy() if isinstance(frame, np.ndarray) else frame, f"frame {index + 1} of {name}")
            if photo.width * photo.height > LARGE_PIXELS:  # Tracking keeps several frames of each face in memory.
                raise PhotoTooLarge(f"{name} has frames of more than {LARGE_PIXELS // 10**6} megapixels")
            pixel_count += photo.width * photo.height
            _validate_length(name, index + 1, pixel_count)
            yield timestamp, photo
        if not pixel_count:
            raise UnreadablePhoto(f"{name} has no frames")


class VideoClip(Clip):
    """A clip that decodes `content`, the bytes of a video file."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def read_challenge_frames(self, name: str) -> Iterator[tuple[float, Photo]]:
        """The same as `iterate_frames`: a file's timestamps are real, and a head turn spans several samples."""
        return self.iterate_frames(name)

    def iterate_frames(self, name: str) -> Iterator[tuple[float, Photo]]:
        """As `Clip.iterate_frames`. A truncated file, or one with too many packets, raises before the first frame."""
        validate_byte_count(self._content, name)
        with closing(Video(io.BytesIO(self._content), name)) as video:
            video.validate_complete()
            frame_pixels = video.decoder.frame_pixels if video.demuxer in FIXED_SIZE_DEMUXERS else 0
            packet_count = video.decoder.count_packets(MAX_CLIP_FRAMES + 1)
            _validate_length(name, packet_count, packet_count * frame_pixels)
        with closing(Video(io.BytesIO(self._content), name, partial(_validate_length, name))) as video:
            yield from iterate_video_frames(video)


def iterate_video_frames(video: Video) -> Iterator[tuple[float, Photo]]:
    """Yield each frame that `video` selects, after its timestamp in seconds."""
    while (pixels := video.read()) is not None:
        yield video.timestamp, Photo(pixels)


def read_photo_or_clip(source: PhotoSource | Clip, name: str) -> tuple[Photo | Clip, str]:
    """Return `source` as a clip if it is one or has a video signature, or else as a photo; and its name for errors.

    That name is the path if `source` is one, or else `name`. Raise the same errors as `Photo`.
    """
    if isinstance(source, Clip):
        return source, name
    content, name = read_source(source, name)
    if isinstance(content, bytes) and detect_container(content):
        return VideoClip(content), name
    return Photo(content, name), name


def _validate_length(name: str, frame_count: int, pixel_count: int) -> None:
    if frame_count > MAX_CLIP_FRAMES or pixel_count > MAX_CLIP_PIXELS:
        raise PhotoTooLarge(
            f"{name} is too long for one attempt: the limits are {MAX_CLIP_FRAMES:,} frames and "
            f"{MAX_CLIP_PIXELS // 10**6:,} megapixels in total"
        )

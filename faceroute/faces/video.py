"""Decode video with PyAV. It is slow to import, so it is imported only when a video is opened."""

import errno
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from faceroute.arrays import Array
from faceroute.errors import PhotoTooLarge, UnreadablePhoto
from faceroute.faces.containers import FORMAT_NAMES, SIGNATURE_LENGTH, detect_container, is_truncated
from faceroute.faces.decode import apply_orientation

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

MAX_FRAME_PIXELS = 4096 * 2304
MAX_SAMPLE_ASPECT_RATIO = 4
#: Frames that follow sooner than this are skipped. A face hardly changes in that time.
MIN_FRAME_INTERVAL_SECONDS = 0.095
#: For a stream that declares neither frame durations nor a plausible frame rate.
DEFAULT_FRAME_RATE = 30
MAX_FRAME_RATE = 240
#: A timestamp that goes back by more than this starts a new timeline, as in concatenated MPEG-TS files.
DISCONTINUITY_SECONDS = 1.0
#: A few undecodable packets are normal, as where a recording starts between keyframes.
MAX_INVALID_PACKET_FRACTION = 0.2

# FFmpeg refuses a larger frame before it allocates it. It counts row padding, hence the margin.
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS * 9 // 8), "threads": "1"}
# No protocol is named "none", so a demuxer can open no file or address other than its input.
FILE_OPTIONS = {"protocol_whitelist": "none", "max_streams": "64"}

#: Receives the number of frames, and of pixels, that have been decoded so far. It raises to stop decoding.
LimitCheck = Callable[[int, int], None]


class Decoder:
    """Decodes the main video stream of a file or a camera, within `MAX_FRAME_PIXELS`. Use it from one thread.

    `source` is a binary file or a URL, `demuxer` its FFmpeg format, and `options` are FFmpeg's. `timeout_seconds`
    applies to opening a URL and to each read. Errors identify the video as `name`, and never contain `source`,
    which may hold a password. Every method raises `UnreadablePhoto` for invalid data or failed I/O, and
    `PhotoTooLarge` for a frame past the limit.
    """

    def __init__(
        self,
        source: str | IO[bytes],
        name: str,
        demuxer: str | None,
        options: dict[str, str],
        timeout_seconds: float | None = None,
    ) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self._name = name
        self._is_live = isinstance(source, str)
        self._reformatter = VideoReformatter()
        self._orientation: int | None = None
        with self._translate_errors(), ExitStack() as cleanup:
            self._container = av.open(source, "r", demuxer, options | DECODER_OPTIONS, timeout=timeout_seconds)
            cleanup.callback(self._container.close)
            self._stream = _select_stream(self._container, name)
            self._codec = self._stream.codec_context
            self._codec.options = dict(DECODER_OPTIONS)
            self._codec.thread_count = 1
            self._validate_frame_size(self._codec.width, self._codec.height)
            cleanup.pop_all()

    @property
    def frame_pixels(self) -> int:
        """The pixel count of the latest frame; before the first, the one that the header declares."""
        return self._codec.width * self._codec.height

    def count_packets(self, max_count: int) -> int:
        """Consume the stream without decoding it, and return its number of packets, at most `max_count`."""
        packet_count = 0
        with self._translate_errors():
            for packet in self._container.demux(self._stream):
                if packet.size:
                    packet_count += 1
                if packet_count == max_count:
                    break
        return packet_count

    def decode_frames(self, check_limits: LimitCheck | None = None) -> Iterator["VideoFrame"]:
        """Yield every frame in presentation order, and call `check_limits` after each packet.

        A packet that yields no frame, such as one that an edit list hides, still costs a decode and counts as one.
        """
        packet_count = 0
        invalid_count = 0
        frame_count = 0
        pixel_count = 0
        with self._translate_errors():
            for packet in self._container.demux(self._stream):
                if not packet.size:  # It would flush the decoder.
                    continue
                frames = self._decode_packet(packet)
                packet_count += 1
                if frames is None:
                    invalid_count += 1
                    frames = []
                frame_count += len(frames)
                pixel_count += max(self.frame_pixels, sum(frame.width * frame.height for frame in frames))
                if check_limits:
                    check_limits(max(packet_count, frame_count), pixel_count)
                yield from frames
            delayed_frames = self._decode_packet(None) or []
        yield from delayed_frames
        if not (frame_count or delayed_frames):
            raise UnreadablePhoto(f"{self._name} is corrupt: no frame can be decoded")
        if invalid_count > MAX_INVALID_PACKET_FRACTION * packet_count:
            raise UnreadablePhoto(f"{self._name} is corrupt: {invalid_count} of {packet_count} packets are invalid")

    def add_timestamps(self, frames: Iterator["VideoFrame"]) -> Iterator[tuple[float, float, "VideoFrame"]]:
        """Yield each frame after its start and end, in seconds from the start of the file. Neither ever decreases."""
        import av

        time_base = float(self._stream.time_base)
        frame_rate = float(self._stream.guessed_rate or 0)
        if not 0 < frame_rate <= MAX_FRAME_RATE:
            frame_rate = DEFAULT_FRAME_RATE
        origin = None if self._container.start_time is None else self._container.start_time / av.time_base
        start = 0.0
        end = 0.0
        for frame in frames:
            if frame.best_effort_timestamp is None:
                start = end
            else:
                timestamp = frame.best_effort_timestamp * time_base
                if origin is None or timestamp - origin < start - DISCONTINUITY_SECONDS:
                    origin = timestamp - end
                start = max(start, timestamp - origin)
            duration_seconds = frame.duration * time_base if frame.duration > 0 else 1 / frame_rate
            end = max(end, start + duration_seconds)
            yield start, end, frame

    def convert_frame(self, frame: "VideoFrame") -> Array:
        """Return `frame` as a player shows it: height x width x 3 in RGB, with square pixels, rotated and mirrored."""
        width, height = self._get_display_size(frame)
        with self._translate_errors():
            pixels = self._reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        return np.ascontiguousarray(apply_orientation(pixels, self._orientation or 1))

    def close(self) -> None:
        """Release the demuxer and the decoder."""
        self._container.close()

    def _decode_packet(self, packet: Any) -> list["VideoFrame"] | None:
        """Return the frames that `packet` completes, or None if it is invalid. A `packet` of None flushes."""
        import av

        try:
            frames = self._codec.decode(packet)
        except av.FFmpegError as error:
            self._validate_frame_size(self._codec.width, self._codec.height)
            # Past `max_pixels`, dav1d returns ERANGE, and FFmpeg's decoders reset the size and return EINVAL.
            if error.errno == errno.ERANGE or (error.errno == errno.EINVAL and not self.frame_pixels):
                raise self._create_size_error() from None
            return None
        for frame in frames:
            self._validate_frame_size(frame.width, frame.height)
            if self._orientation is None:
                self._orientation = _get_orientation(frame)
        return frames

    def _get_display_size(self, frame: "VideoFrame") -> tuple[int, int]:
        ratio = float(self._stream.sample_aspect_ratio or self._codec.sample_aspect_ratio or 1)
        if not 1 / MAX_SAMPLE_ASPECT_RATIO <= ratio <= MAX_SAMPLE_ASPECT_RATIO:
            raise UnreadablePhoto(
                f"{self._name} has a sample aspect ratio of {ratio:g}; "
                f"it must be between 1/{MAX_SAMPLE_ASPECT_RATIO} and {MAX_SAMPLE_ASPECT_RATIO}"
            )
        scale = min(1, math.sqrt(MAX_FRAME_PIXELS / (frame.width * ratio * frame.height)))
        return max(1, round(frame.width * ratio * scale)), max(1, round(frame.height * scale))

    def _validate_frame_size(self, width: int, height: int) -> None:
        if width * height > MAX_FRAME_PIXELS:
            raise self._create_size_error()

    def _create_size_error(self) -> PhotoTooLarge:
        return PhotoTooLarge(f"{self._name} has frames of more than {MAX_FRAME_PIXELS / 1e6:.1f} megapixels")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, OSError) as error:
            # The original error's text includes the URL, so it is not chained.
            cause = "timed out" if isinstance(error, av.ExitError) else error.strerror
            problem = "cannot be read" if self._is_live else "is corrupt or unsupported"
            raise UnreadablePhoto(f"{self._name} {problem}: {cause}") from None


class Video:
    """A file's frames, at most ten a second. They are selected by timestamp, independently of the machine's speed.

    It takes ownership of the seekable `file`. Errors are those of `Decoder`, and identify it as `name`. `check_limits`
    is called as decoding proceeds.
    """

    def __init__(self, file: IO[bytes], name: str, check_limits: LimitCheck | None = None) -> None:
        #: The start time of the frame that was decoded last, in seconds.
        self.timestamp = 0.0
        #: The end time of that frame, in seconds.
        self.now = 0.0
        #: The number of frames that were decoded, including skipped ones.
        self.frames_read = 0
        with ExitStack() as resources:
            resources.enter_context(file)
            container_format = detect_container(file.read(SIGNATURE_LENGTH))
            if container_format is None:
                raise UnreadablePhoto(f"{name} is not a video in a known format ({FORMAT_NAMES})")
            self.demuxer = container_format.demuxer
            self._name = f"{name} ({container_format.name} video)"
            self._is_truncated = is_truncated(file, container_format)
            file.seek(0)
            try:
                self.decoder = Decoder(file, self._name, self.demuxer, FILE_OPTIONS)
            except UnreadablePhoto:
                self.validate_complete()
                raise
            resources.callback(self.decoder.close)
            self._frames = self.decoder.add_timestamps(self.decoder.decode_frames(check_limits))
            self._resources = resources.pop_all()

    def read(self) -> Array | None:
        """Return the next selected frame in RGB, or None at the end. A truncated file raises at its end instead."""
        min_timestamp = self.timestamp + MIN_FRAME_INTERVAL_SECONDS if self.frames_read else 0
        for start, end, frame in self._frames:
            self.frames_read += 1
            self.timestamp = start
            self.now = end
            if start >= min_timestamp:
                return self.decoder.convert_frame(frame)
        self.validate_complete()
        return None

    def validate_complete(self) -> None:
        """Raise `UnreadablePhoto` if the file is shorter than it declares."""
        if self._is_truncated:
            raise UnreadablePhoto(f"{self._name} is corrupt: the file is truncated")

    def close(self) -> None:
        """Close the decoder and the file."""
        self._frames = iter(())
        self._resources.close()


def _select_stream(container: "InputContainer", name: str) -> "VideoStream":
    """Return the first video stream that is not cover art, and make the demuxer skip the others."""
    from av.stream import Discard, Disposition

    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise UnreadablePhoto(f"{name} is corrupt, or has no video stream")
    if streams[0].codec_context is None:
        raise UnreadablePhoto(f"{name} uses an unsupported codec; convert it to H.264")
    for stream in container.streams:
        if stream.index != streams[0].index:
            stream.discard = Discard.all
    return streams[0]


def _get_orientation(frame: "VideoFrame") -> int:
    """Return the EXIF orientation, from 1 to 8, that is nearest to the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(a) >= abs(b):
        return {(False, False): 1, (True, False): 2, (True, True): 3, (False, True): 4}[a < 0, d < 0]
    return {(False, False): 5, (True, False): 6, (True, True): 7, (False, True): 8}[c < 0, b < 0]

"""Sources of RGB frames: cameras and video files. Each source has its own clock."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from faceroute.arrays import Array
from faceroute.errors import CameraDown, Error, NoFrames
from faceroute.faces.clips import open_video
from faceroute.faces.containers import CONTAINER_FORMATS
from faceroute.faces.video import MIN_FRAME_INTERVAL_SECONDS, Decoder, Video

#: How long `Camera.read` waits for a frame.
FRAME_TIMEOUT_SECONDS = 10
#: FFmpeg's timeout for opening a stream, and for each read from it.
IO_TIMEOUT_SECONDS = 5
#: The delays between attempts to reconnect a camera. The last is repeated.
RECONNECT_DELAYS_SECONDS = (0.2, 0.5, 1, 2, 5)
#: FFmpeg's default analysis of a slow stream would exceed `IO_TIMEOUT_SECONDS`. The duration is in microseconds.
STREAM_OPTIONS = {"analyzeduration": "2000000", "fpsprobesize": "0"}
PIPE_DEMUXERS = ("mjpeg", "mpjpeg", "jpeg_pipe", "nut", *(container.demuxer for container in CONTAINER_FORMATS))

logger = logging.getLogger("faceroute")


class Camera:
    """A live source. A thread drains the driver's buffer continuously, since stale frames show the previous subject.

    `connect` opens the decoder, and `name` identifies the camera in messages. With `reconnects`, a lost connection is
    retried indefinitely. Raise `NoFrames` if the first connection fails.
    """

    def __init__(self, connect: Callable[[], Decoder], name: str, reconnects: bool = True) -> None:
        from av.logging import Capture

        try:
            with Capture():  # FFmpeg's messages can contain the URL, and the host application may log them.
                decoder = connect()
        except Error as error:
            raise NoFrames(f"{name} cannot be opened; check that it is connected, and not in use ({error})") from None
        #: The number of frames that `read` has returned.
        self.frames_read = 0
        self._last_read_time = 0.0
        self._connect = connect
        self._name = name
        self._reconnects = reconnects
        self._frame_requested = threading.Event()
        self._closed = threading.Event()
        # None in the queue means that the reader thread has stopped.
        self._frame_queue: SimpleQueue[Array | None] = SimpleQueue()
        self._failure_count = 0
        self._reader_thread = threading.Thread(target=self._run_reader, args=(decoder,), daemon=True)
        self._reader_thread.start()

    @property
    def now(self) -> float:
        """The monotonic time, in seconds."""
        return time.monotonic()

    def read(self) -> Array:
        """Wait for a new frame and return it in RGB. Calls are spaced `MIN_FRAME_INTERVAL_SECONDS` apart.

        If none arrives within `FRAME_TIMEOUT_SECONDS`, raise `CameraDown`, after which a later call may succeed, or
        `NoFrames` if the camera does not reconnect.
        """
        time.sleep(max(0, self._last_read_time + MIN_FRAME_INTERVAL_SECONDS - self.now))
        self._last_read_time = self.now
        while not self._frame_queue.empty():  # A frame that arrived after the previous call timed out is stale.
            self._frame_queue.get()
        self._frame_requested.set()
        frame = None
        if self._reader_thread.is_alive():
            with suppress(Empty):
                frame = self._frame_queue.get(timeout=FRAME_TIMEOUT_SECONDS)
        if frame is not None:
            self.frames_read += 1
            return frame
        if self._reconnects:
            raise CameraDown(f"{self._name} sent no frame within {FRAME_TIMEOUT_SECONDS} s, and is being reopened")
        raise NoFrames(f"{self._name} sends no more frames")

    def close(self) -> None:
        """Stop the reader thread, which closes the decoder. Wait at most one second for that."""
        self._closed.set()
        self._reader_thread.join(1)

    def _run_reader(self, decoder: Decoder | None) -> None:
        """Forward frames from `decoder`, and then from new connections, until the camera is closed."""
        from av.logging import Capture

        while True:
            cause = "the stream ended"
            try:
                with Capture() as messages, closing(decoder or self._connect()) as open_decoder:
                    self._forward_frames(open_decoder, messages.clear)
            except Error as error:
                cause = str(error)
            decoder = None
            delay_index = min(self._failure_count, len(RECONNECT_DELAYS_SECONDS) - 1)
            if not self._reconnects or self._closed.wait(RECONNECT_DELAYS_SECONDS[delay_index]):
                break
            if not self._failure_count:
                logger.warning("%s disconnected, and is being reopened: %s", self._name.capitalize(), cause)
            self._failure_count += 1
        self._frame_queue.put(None)

    def _forward_frames(self, decoder: Decoder, discard_messages: Callable[[], None]) -> None:
        """Decode every frame, but convert and queue one only while `read` is waiting."""
        for frame in decoder.decode_frames():
            if self._closed.is_set():
                return
            discard_messages()
            self._failure_count = 0
            if self._frame_requested.is_set():
                pixels = decoder.convert_frame(frame)
                self._frame_requested.clear()
                self._frame_queue.put(pixels)


Source = Video | Camera


def open_source(name: str) -> Source:
    """Open a video file or a camera, and return a source of frames for `Door`. Call its `close()` when done.

    `name` is a video file's path, a camera index such as "0", a device such as "/dev/video0", a named pipe, or the URL
    of a stream. A camera or a stream that disconnects is reopened. No message or log contains the URL.

    Raises `NoFrames` if the source does not exist or a camera cannot be opened, and `UnreadablePhoto` or
    `PhotoTooLarge` for a file that cannot be decoded.
    """
    if "://" in name:
        return Camera(partial(_open_stream, name), "the stream")
    path = Path(name).expanduser()
    if path.is_file():
        return open_video(path)
    if name.isdecimal():
        return Camera(partial(_open_camera_by_index, int(name)), f"camera {name}")
    if path.is_fifo():
        options = STREAM_OPTIONS | {"protocol_whitelist": "file", "format_whitelist": ",".join(PIPE_DEMUXERS)}
        return Camera(partial(Decoder, f"file:{path}", name, None, options), name, reconnects=False)
    if path.is_char_device():
        return Camera(partial(_open_device, str(path), "v4l2"), name)
    # `name` may be a mistyped URL, whose user information or query can hold a password.
    redacted_name = name.rpartition("@")[2].partition("?")[0]
    raise NoFrames(f"there is no video file or camera {redacted_name}")


def _open_stream(url: str) -> Decoder:
    """Open `url` with only the protocols that its scheme needs, so that a response cannot refer to a local file."""
    scheme, _, address = url.partition("://")
    scheme = scheme.lower()
    if scheme in ("http", "https"):
        protocols = "http,https,httpproxy,tcp,tls,crypto"
    else:
        protocols = f"{scheme},rtp,udp,tcp,tls,crypto"
    options = STREAM_OPTIONS | {"protocol_whitelist": protocols, "rtsp_flags": "prefer_tcp"}
    demuxer = "rtsp" if scheme in ("rtsp", "rtsps") else None
    return Decoder(f"{scheme}://{address}", "the stream", demuxer, options, IO_TIMEOUT_SECONDS)


def _open_camera_by_index(index: int) -> Decoder:
    if sys.platform == "darwin":  # Few cameras support AVFoundation's default of 29.97 frames per second.
        return _open_device(f"{index}:none", "avfoundation", framerate="30")
    if sys.platform == "win32":
        from av.device import enumerate_input_devices

        cameras = [device for device in enumerate_input_devices("dshow") if "video" in device.media_types]
        if index >= len(cameras):
            raise NoFrames(f"the camera index must be less than the number of cameras, {len(cameras)}, got {index}")
        return _open_device(f"video={cameras[index].name}", "dshow")
    return _open_device(f"/dev/video{index}", "v4l2")


def _open_device(device: str, demuxer: str, **options: str) -> Decoder:
    return Decoder(device, device, demuxer, STREAM_OPTIONS | options, IO_TIMEOUT_SECONDS)

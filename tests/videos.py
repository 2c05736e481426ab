"""Render moving sample faces as frames and as video files."""

import io
import struct

import av
import cv2
import numpy as np
from support import compose_scene, load_pixels

DEFAULT_FRAME_RATE = 10
CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".avi": "avi", ".mkv": "matroska", ".webm": "webm"}
ENCODER_OPTIONS = {
    "libx264": {"preset": "superfast", "crf": "18"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "b": "2M"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "b": "2M"},
}
#: The two sample subjects who were photographed facing both directions, and their photo for each pose.
POSE_PHOTO_NUMBERS = {26: {None: 9, "left": 5, "right": 2}, 4: {None: 2, "left": 10, "right": 6}}
EMPTY_FRAME = compose_scene((640, 360))


def render_standing_subjects(*positions):
    """Return a 640 x 360 frame. Each of `positions` is a subject's number, the face's scale, and its centre's x."""
    placements = [
        (load_pixels(subject, 2), scale, round(x - 46 * scale), round(180 - 56 * scale))
        for subject, scale, x in positions
    ]
    return compose_scene((640, 360), *placements)


def render_approach(subject):
    """Return 3 empty frames, 20 in which `subject` approaches the camera, and 10 in which they stand still."""
    approaching = [render_standing_subjects((subject, 2 / distance, 320)) for distance in np.linspace(9, 1, 20)]
    standing = [render_standing_subjects((subject, 2, 320))] * 10
    return [EMPTY_FRAME] * 3 + approaching + standing


def write_video(path, frames, codec="mpeg4", rate=DEFAULT_FRAME_RATE, **settings):
    """Encode grey or RGB `frames` to `path`, whose suffix selects the container. `settings` go to `encode_video`."""
    path.write_bytes(encode_video(frames, CONTAINERS[path.suffix], codec, rate, **settings))
    return path


def encode_video(
    frames,
    container_format="mp4",
    codec="mpeg4",
    rate=DEFAULT_FRAME_RATE,
    *,
    frame_indices=None,
    muxer_options=None,
    audio_seconds=0,
    configure_stream=None,
):
    """Return a video file's bytes. `frame_indices` are the timestamps, in units of 1 / `rate` seconds."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format, container_options=muxer_options or {}) as container:
        stream = container.add_stream(codec, rate, options=ENCODER_OPTIONS.get(codec, {"qmax": "3"}))
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.thread_count = 1
        if configure_stream:
            configure_stream(stream)
        if audio_seconds:
            audio = container.add_stream("libopus", 48_000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000 * audio_seconds), np.int16), layout="mono")
            silence.sample_rate = 48_000
            silence.pts = 0
            container.mux(audio.encode(silence) + audio.encode())
        for index, image in zip(frame_indices or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "gray" if image.ndim == 2 else "rgb24")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def add_rotation_tag(mp4):
    """Return `mp4` with a track matrix for 90 degrees clockwise, as a phone in portrait orientation writes it."""
    matrix = struct.pack(">9i", 0, 0x10000, 0, -0x10000, 0, 0, 0, 0, 0x40000000)
    offset = mp4.index(b"tkhd") + 44
    return mp4[:offset] + matrix + mp4[offset + len(matrix) :]


def render_turned_head(subject, turn):
    """Return a frame of `subject`, 26 or 4, facing "left", "right" or, if `turn` is None, the camera."""
    enlarged = cv2.resize(load_pixels(subject, POSE_PHOTO_NUMBERS[subject][turn]), None, fx=2, fy=2)
    return np.pad(enlarged, ((40, 40), (70, 70)), mode="edge")


def render_head_turns(turns, subject):
    """Return a frame of `subject` for each of `turns`, with a frontal frame before and after each."""
    poses = [None]
    for turn in turns:
        poses += [turn, None]
    return [render_turned_head(subject, pose) for pose in poses]

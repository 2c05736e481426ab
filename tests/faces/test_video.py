"""Video files as recorders, editors and browsers write them."""

import io
import socket
import struct
import subprocess
import sys
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import encode_image, get_photo_path
from videos import EMPTY_FRAME, encode_video, render_standing_subjects

from faceroute import errors
from faceroute.faces import clips
from faceroute.faces.clips import VideoClip, iterate_video_frames
from faceroute.faces.photo import Photo
from faceroute.faces.video import Video

FACE = render_standing_subjects((22, 2, 320))
NOISE_FRAMES = list(np.random.default_rng(0).integers(0, 256, (20, 48, 64), np.uint8))
FRAGMENTED_OPTIONS = {"movflags": "frag_keyframe+empty_moov"}
#: Like MediaRecorder, the muxer then writes no duration, no index and no segment size.
LIVE_OPTIONS = {"live": "1"}
FILES_WITH_DECLARED_SIZES = {
    "mp4": encode_video(NOISE_FRAMES),
    "mp4 with the index first": encode_video(NOISE_FRAMES, muxer_options={"moov_size": "2000"}),
    "fragmented mp4": encode_video(NOISE_FRAMES, muxer_options=FRAGMENTED_OPTIONS),
    "mkv": encode_video(NOISE_FRAMES, "matroska"),
    "webm": encode_video(NOISE_FRAMES, "webm", "libvpx"),
    "live webm": encode_video(NOISE_FRAMES, "webm", "libvpx", muxer_options=LIVE_OPTIONS),
    "avi": encode_video(NOISE_FRAMES, "avi"),
}


def read_upload(content):
    return list(VideoClip(content).iterate_frames("the upload"))


def read_file(content):
    with closing(Video(io.BytesIO(content), "the file")) as video:
        return list(iterate_video_frames(video))


def get_timestamps(content):
    return [timestamp for timestamp, _ in read_upload(content)]


def encode_size_change(container_format, codec, second_shape):
    """Return a file whose header declares 64x48, and whose last two frames have `second_shape`."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as output:
        stream = None
        index = 0
        for frames in (NOISE_FRAMES, [np.zeros(second_shape, np.uint8)] * 2):
            with av.open(io.BytesIO(encode_video(frames, container_format, codec))) as source:
                stream = stream or output.add_stream_from_template(source.streams.video[0], opaque=True)
                for packet in source.demux():
                    if packet.size:
                        packet.pts = packet.dts = round(index / 10 / packet.time_base)
                        packet.stream = stream
                        output.mux(packet)
                        index += 1
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("container_format", "codec"),
    [
        ("mp4", "libx264"),
        ("mp4", "libx265"),
        ("webm", "libvpx-vp9"),
        ("mpegts", "libx264"),
        ("mpeg", "mpeg1video"),
        ("vob", "mpeg2video"),
        ("mpeg2video", "mpeg2video"),
        ("h264", "libx264"),
        ("hevc", "libx265"),
        ("asf", "wmv2"),
        ("flv", "flv"),
        ("ogg", "libvpx"),
        ("ivf", "libvpx"),
        ("yuv4mpegpipe", "rawvideo"),
    ],
)
def test_each_format_gives_its_pixels_and_timestamps(container_format, codec):
    frames = read_upload(encode_video([FACE] * 10, container_format, codec, 25))
    assert [timestamp for timestamp, _ in frames] == pytest.approx([0, 0.12, 0.24, 0.36], abs=0.005)
    assert np.abs(frames[-1][1].get_pixels()[..., 0] - FACE.astype(int)).mean() < 3


def test_a_camcorder_transport_stream_is_read():
    assert (
        len(read_upload(encode_video(NOISE_FRAMES, "mpegts", "libx264", muxer_options={"mpegts_m2ts_mode": "1"}))) == 20
    )


@pytest.mark.parametrize("format", ["BMP", "GIF", "TIFF", "PPM"])
def test_an_image_whose_bytes_imitate_a_transport_stream_is_a_photo(format):
    content = encode_image(np.full((200, 200), 0x47, np.uint8), format)
    source, _ = clips.read_photo_or_clip(content, "the upload")
    assert isinstance(source, Photo)


def test_a_video_passed_as_a_photo_is_rejected_with_its_format():
    with pytest.raises(errors.UnreadablePhoto, match=r"is a video \(WMV\)"):
        Photo(encode_video(NOISE_FRAMES, "asf", "wmv2"))


@pytest.mark.parametrize("name", FILES_WITH_DECLARED_SIZES)
def test_a_complete_file_gives_every_frame(name):
    assert get_timestamps(FILES_WITH_DECLARED_SIZES[name]) == pytest.approx([index / 10 for index in range(20)])


@pytest.mark.parametrize("read_video", [read_upload, read_file])
@pytest.mark.parametrize("fraction", [0.3, 0.9])
@pytest.mark.parametrize("name", FILES_WITH_DECLARED_SIZES)
def test_a_truncated_file_is_reported(name, fraction, read_video):
    content = FILES_WITH_DECLARED_SIZES[name]
    with pytest.raises(errors.UnreadablePhoto, match="truncated"):
        read_video(content[: int(fraction * len(content))])


def test_data_after_the_last_box_is_ignored():
    assert len(read_upload(FILES_WITH_DECLARED_SIZES["mp4"] + b"a trailer that a phone appends")) == 20


def test_a_trimmed_mp4_starts_at_its_edit_point():
    levels = [np.full((48, 64), 10 * index, np.uint8) for index in range(20)]
    frames = read_upload(encode_video(levels, frame_indices=range(-10, 10)))
    assert [timestamp for timestamp, _ in frames] == pytest.approx([index / 10 for index in range(10)])
    assert frames[0][1].get_pixels().mean() == pytest.approx(100, abs=3)


@pytest.mark.parametrize(
    ("container_format", "muxer_options"), [("mp4", FRAGMENTED_OPTIONS), ("webm", LIVE_OPTIONS), ("matroska", None)]
)
def test_audio_that_is_longer_than_the_video_is_not_truncation(container_format, muxer_options):
    codec = "libvpx" if container_format == "webm" else "mpeg4"
    content = encode_video(NOISE_FRAMES, container_format, codec, muxer_options=muxer_options, audio_seconds=6)
    assert len(read_upload(content)) == 20


@pytest.mark.parametrize("container_format", ["mp4", "matroska", "avi"])
def test_dropped_frames_and_a_variable_rate_keep_their_timestamps(container_format):
    content = encode_video(
        NOISE_FRAMES[:8], container_format, rate=30, frame_indices=[0, 15, 30, 240, 241, 242, 243, 300]
    )
    assert get_timestamps(content) == pytest.approx([0, 0.5, 1, 8, 8.1, 10], abs=0.002)


def test_time_continues_across_concatenated_recordings():
    recording = encode_video(NOISE_FRAMES, "mpegts", "libx264")
    assert get_timestamps(recording * 2) == pytest.approx([index / 10 for index in range(40)])


@pytest.mark.parametrize("container_format", ["mp4", "matroska", "mpegts"])
def test_non_square_pixels_are_made_square(container_format):
    def set_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    content = encode_video([FACE[:, ::2]] * 3, container_format, "libx264", configure_stream=set_ratio)
    assert np.abs(read_upload(content)[0][1].get_pixels()[..., 0] - FACE.astype(int)).mean() < 3


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_the_display_matrix_is_applied(quarter_turns, is_mirrored):
    stored = render_standing_subjects((22, 2, 150))
    content = encode_video(
        [stored] * 2, configure_stream=lambda stream: stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)
    )
    expected = np.rot90(stored, quarter_turns)
    if is_mirrored:
        expected = np.fliplr(expected)
    assert np.abs(read_upload(content)[-1][1].get_pixels()[..., 0] - expected.astype(int)).mean() < 1.5


def test_a_stream_may_change_its_size():
    frames = read_upload(encode_size_change("webm", "libvpx", (96, 128)))
    assert [frame.width for _, frame in frames] == [64] * 20 + [128] * 2


@pytest.mark.parametrize("shape", [(2400, 4096), (3000, 4000)])
def test_a_stream_that_grows_past_the_frame_limit_is_rejected(shape):
    with pytest.raises(errors.PhotoTooLarge, match=r"9\.4 megapixels"):
        read_file(encode_size_change("webm", "libvpx", shape))


@pytest.mark.parametrize(("container_format", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mjpeg")])
def test_a_stream_that_starts_past_the_frame_limit_is_rejected(container_format, codec):
    with pytest.raises(errors.PhotoTooLarge, match=r"9\.4 megapixels"):
        read_upload(encode_video([np.zeros((3000, 4000), np.uint8)], container_format, codec))


def test_the_pixel_limit_counts_decoded_frames(monkeypatch):
    content = encode_size_change("webm", "libvpx", (480, 640))
    monkeypatch.setattr(clips, "MAX_CLIP_PIXELS", 2 * 480 * 640)
    with pytest.raises(errors.PhotoTooLarge, match="too long"):
        read_upload(content)


def test_too_many_frames_are_rejected_before_the_first_is_used():
    frames = [np.zeros((16, 16), np.uint8)] * 1801
    assert len(read_upload(encode_video(frames[1:], "matroska", rate=30))) == 600
    with pytest.raises(errors.PhotoTooLarge, match="1,800 frames"):
        next(VideoClip(encode_video(frames, "matroska", rate=30)).iterate_frames("the upload"))


def test_a_file_with_only_audio_is_rejected():
    buffer = io.BytesIO()
    with av.open(buffer, "w", "ogg") as container:
        stream = container.add_stream("libopus", 48_000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4800), np.int16), layout="mono")
        silence.sample_rate = 48_000
        container.mux(stream.encode(silence) + stream.encode())
    with pytest.raises(errors.UnreadablePhoto, match="no video stream"):
        read_upload(buffer.getvalue())


def test_an_upload_cannot_select_the_sdp_demuxer():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as reserved:
        reserved.bind(("127.0.0.1", 0))
        description = f"\nv=0\nc=IN IP4 127.0.0.1\nm=video {reserved.getsockname()[1]} RTP/AVP 26\n".encode()
        av.logging.set_level(av.logging.DEBUG)
        try:
            with av.logging.Capture() as messages, pytest.raises(errors.UnreadablePhoto, match="WebM/MKV"):
                read_upload(b"\x1a\x45\xdf\xa3" + description)
        finally:
            av.logging.set_level(None)
    assert {component for _, component, _ in messages} - {""} == {"matroska,webm"}


def test_an_mp4_cannot_refer_to_another_file(tmp_path):
    content = encode_video(NOISE_FRAMES, "mov")
    (tmp_path / "other.mov").write_bytes(content)
    # The data reference becomes an alias, which says that the samples are in another file.
    path = b"other.mov\0"
    record = bytes(10 + 28 + 12 + 64 + 16) + struct.pack(">hh", 1, 1) + bytes(16)
    record += struct.pack(">hh", 2, len(path)) + path + struct.pack(">hh", -1, 0)
    entry = struct.pack(">I4sI", 12 + len(record), b"alis", 0) + record
    offset = content.rindex(b"dref") + 12
    referring = bytearray(content[:offset] + entry + content[offset + 12 :])
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size_offset = content.rindex(box_type) - 4
        (box_size,) = struct.unpack_from(">I", content, size_offset)
        struct.pack_into(">I", referring, size_offset, box_size + len(entry) - 12)
    (tmp_path / "referring.mov").write_bytes(referring)
    with pytest.raises(errors.UnreadablePhoto), closing(clips.open_video(tmp_path / "referring.mov")) as video:
        video.read()


@given(name=st.sampled_from(list(FILES_WITH_DECLARED_SIZES)), data=st.data())
def test_a_corrupt_file_gives_frames_in_order_or_an_error_that_names_it(name, data):
    content = bytearray(FILES_WITH_DECLARED_SIZES[name])
    for index in data.draw(st.lists(st.integers(-900, 900), min_size=1, max_size=4)):
        content[index] = data.draw(st.integers(0, 255))
    try:
        timestamps = get_timestamps(bytes(content))
    except (errors.UnreadablePhoto, errors.PhotoTooLarge) as error:
        assert "the upload" in str(error)
    else:
        assert timestamps
        assert timestamps == sorted(set(timestamps))


def test_a_browser_recording_is_verified(offline):
    recording = encode_video([EMPTY_FRAME, FACE, FACE], "webm", "libvpx", muxer_options=LIVE_OPTIONS, audio_seconds=1)
    assert offline.verify(recording, get_photo_path(22))


def test_reading_a_photo_does_not_import_pyav():
    program = (
        "import sys\nfrom faceroute.faces.clips import read_photo_or_clip\n"
        "read_photo_or_clip(sys.argv[1], '')\nprint('av' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, get_photo_path(22)], text=True).strip() == "False"

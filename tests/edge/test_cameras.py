"""Live sources: network cameras on loopback, and a named pipe."""

import logging
import os
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile

import av
import numpy as np
import pytest
from support import encode_image
from videos import encode_video

from faceroute.edge import frames
from faceroute.errors import NoFrames

IMAGE = np.full((48, 64, 3), (200, 100, 50), np.uint8)
MJPEG_PART = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + encode_image(IMAGE, "JPEG") + b"\r\n"
Y4M_HEADER = b"YUV4MPEG2 W64 H64 F30:1 Cmono\n"
DARK_Y4M_FRAME = b"FRAME\n" + bytes([40]) * 64 * 64
BRIGHT_Y4M_FRAME = b"FRAME\n" + bytes([200]) * 64 * 64


@contextmanager
def serve_stream(content_type, chunks):
    """Yield the URL, with a password, of a server that responds to each request with `chunks`, 20 ms apart."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            with suppress(OSError):
                for chunk in chunks:
                    self.wfile.write(chunk)
                    time.sleep(0.02)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://admin:SECRET@127.0.0.1:{server.server_port}/live"
        finally:
            server.shutdown()


class StallingRtspCamera(socketserver.StreamRequestHandler):
    """Sends H.264 over the RTSP connection for two seconds, then stays connected and sends nothing."""

    def handle(self):
        self.server.connection_count += 1
        with suppress(OSError):
            while request := b"".join(takewhile(bytes.strip, self.rfile)):
                self.send_response(request)
                if request.startswith(b"PLAY"):
                    self.send_frames(40 if self.server.connection_count == 1 else 200)
                    self.rfile.read()

    def send_response(self, request):
        description = b"v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"
        body = description if request.startswith(b"DESCRIBE") else b""
        headers = [
            b"RTSP/1.0 200 OK",
            re.search(rb"CSeq: \d+", request)[0],
            b"Session: 1",
            b"Transport: RTP/AVP/TCP;unicast;interleaved=0-1",
            b"Content-Length: %d" % len(body),
        ]
        self.wfile.write(b"\r\n".join(headers) + b"\r\n\r\n" + body)

    def send_frames(self, grey_level):
        keyframe = encode_video([np.full((48, 64), grey_level, np.uint8)], "h264", "libx264")
        units = re.split(b"\x00{2,3}\x01", keyframe)[1:]
        for frame_index in range(100):
            for unit_index, unit in enumerate(units):
                sequence_number = frame_index * len(units) + unit_index
                packet = struct.pack(">BBHII", 0x80, 96, sequence_number, 9000 * frame_index, 1) + unit
                self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            time.sleep(0.02)


class DisconnectingHttpCamera(BaseHTTPRequestHandler):
    """Sends 150 frames and disconnects. They are dark on the first connection, and bright on later ones."""

    def do_GET(self):
        self.server.connection_count += 1
        frame = DARK_Y4M_FRAME if self.server.connection_count == 1 else BRIGHT_Y4M_FRAME
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(Y4M_HEADER)
            for _ in range(150):
                self.wfile.write(frame)
                time.sleep(0.005)


@pytest.fixture
def pipe_camera(tmp_path):
    """A camera on a named pipe that has sent bright frames and now sends dark ones, and an event that ends them."""
    pipe_path = tmp_path / "camera.y4m"
    os.mkfifo(pipe_path)
    backlog_written = threading.Event()
    stop = threading.Event()

    def write_frames():
        with suppress(BrokenPipeError), pipe_path.open("wb", buffering=0) as pipe:
            pipe.write(Y4M_HEADER)
            # This exceeds the pipe's capacity, so it completes only if the camera drains the pipe.
            pipe.writelines([BRIGHT_Y4M_FRAME] * 100 + [DARK_Y4M_FRAME] * 100)
            backlog_written.set()
            while not stop.is_set():
                pipe.write(DARK_Y4M_FRAME)
                time.sleep(0.005)

    threading.Thread(target=write_frames, daemon=True).start()
    with closing(frames.open_source(str(pipe_path))) as camera:
        assert backlog_written.wait(20)
        yield camera, stop
        stop.set()


@pytest.fixture
def ffmpeg_log(caplog):
    """The log of a host application that has enabled all of FFmpeg's messages."""
    caplog.set_level(logging.DEBUG)
    av.logging.set_level(av.logging.DEBUG)
    yield caplog
    av.logging.set_level(None)


@pytest.mark.parametrize(
    ("content_type", "chunk"),
    [
        ("multipart/x-mixed-replace; boundary=frame", MJPEG_PART),
        ("video/mp2t", encode_video([IMAGE] * 10, "mpegts", "libx264")),
    ],
    ids=["mjpeg", "mpegts"],
)
def test_an_http_stream_gives_rgb_frames_without_logging_its_password(content_type, chunk, ffmpeg_log):
    with serve_stream(content_type, [chunk] * 500) as url, closing(frames.open_source(url)) as camera:
        np.testing.assert_allclose(camera.read(), IMAGE, atol=4)
    assert "SECRET" not in ffmpeg_log.text


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_an_unresponsive_camera_times_out_without_showing_its_password(scheme, monkeypatch, ffmpeg_log):
    monkeypatch.setattr(frames, "IO_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"{scheme}://admin:SECRET@127.0.0.1:{listener.getsockname()[1]}/live"
        with pytest.raises(NoFrames, match="cannot be opened") as raised:
            frames.open_source(url)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value)) + ffmpeg_log.text


def test_an_rtsp_camera_that_stalls_is_reopened(monkeypatch, ffmpeg_log):
    monkeypatch.setattr(frames, "IO_TIMEOUT_SECONDS", 2)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), StallingRtspCamera) as server:
        server.daemon_threads = True
        server.connection_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with closing(frames.open_source(f"rtsp://admin:SECRET@127.0.0.1:{server.server_address[1]}/live")) as camera:
            assert any(camera.read().mean() > 150 for _ in range(60))
        server.shutdown()
    assert "being reopened" in ffmpeg_log.text
    assert "SECRET" not in ffmpeg_log.text


def test_a_stream_cannot_refer_to_a_local_file(tmp_path):
    (tmp_path / "private.ts").write_bytes(encode_video([IMAGE] * 10, "mpegts", "libx264"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{tmp_path}/private.ts\n#EXT-X-ENDLIST\n"
    with serve_stream("application/vnd.apple.mpegurl", [playlist.encode()]) as url, pytest.raises(NoFrames):
        frames.open_source(url)


def test_an_http_camera_that_disconnects_is_reopened():
    with ThreadingHTTPServer(("127.0.0.1", 0), DisconnectingHttpCamera) as server:
        server.connection_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with closing(frames.open_source(f"http://admin:SECRET%40pw@127.0.0.1:{server.server_port}/live")) as camera:
            assert camera.read().max() < 100
            assert any(camera.read().max() > 100 for _ in range(60))
        server.shutdown()


@pytest.mark.parametrize("prefix", ["rtsp://", "http://", "rtsp:/"])
def test_the_cli_does_not_print_the_password_of_an_unreachable_camera(prefix):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        command = [sys.executable, "-m", "faceroute", "edge", f"{prefix}admin:SECRET%40pw@{address}/live"]
        command += ["--no-liveness", "--key", "k", "--server", f"http://{address}"]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert "SECRET" not in process.stdout + process.stderr


def test_a_camera_returns_the_current_frame_and_not_a_buffered_one(pipe_camera):
    camera, _ = pipe_camera
    assert camera.read().max() < 100


def test_the_end_of_a_pipe_raises_no_frames(pipe_camera):
    camera, stop = pipe_camera
    stop.set()
    with pytest.raises(NoFrames):
        while True:
            camera.read()

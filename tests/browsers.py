"""A real browser, whose simulated camera shows a still image."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from support import skip_unavailable


@contextmanager
def launch_chromium(video_path, pixels):
    """Yield a browser whose camera shows the greyscale `pixels`, which are written to `video_path`."""
    executable = shutil.which("chromium")
    if not executable:
        skip_unavailable("Chromium is not installed")
    header = f"YUV4MPEG2 W{pixels.shape[1]} H{pixels.shape[0]} F10:1 Ip A1:1 C420jpeg\nFRAME\n"
    video_path.write_bytes(header.encode() + pixels.tobytes() + b"\x80" * (pixels.size // 2))
    camera_arguments = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-video-capture={video_path}"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=camera_arguments) as browser,
    ):
        yield browser

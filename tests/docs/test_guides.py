"""Run the commands and code of the README, the quickstart and the guides on the sample faces."""

import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import urllib3
from browsers import launch_chromium
from support import (
    BLANK_IMAGE,
    ORL,
    ROOT,
    compose_scene,
    encode_image,
    get_photo_path,
    load_pixels,
    run_cli,
    skip_unavailable,
)
from videos import render_head_turns, render_turned_head

import faceroute

STARTUP_TIMEOUT_SECONDS = 120
FINGER_SDK_SOURCE = """
import numpy as np
def enrol(scans): return scans[0]
def score(scan, template): return -float(np.linalg.norm(np.frombuffer(scan) - np.frombuffer(template)))
"""


@pytest.fixture(autouse=True)
def working_directory(fresh_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def run_command(capsys):
    """A function that runs one shell line and returns its output. Python code runs in this process, for speed."""

    def run_line(line):
        program, *arguments = shlex.split(line)
        if program == "faceroute":
            result = run_cli(*arguments)
            assert result.exit_code == 0, result.output
            return result.stdout
        if program == "python":
            runpy.run_path(*arguments, run_name="__main__")
            return capsys.readouterr().out
        return subprocess.check_output(line, shell=True, text=True)

    return run_line


def read_code_blocks(page_path, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page_path).read_text(encoding="utf-8"), re.DOTALL)


def read_commands(page_path):
    return "".join(read_code_blocks(page_path, "sh")).splitlines()


def prepare_guide(file_name):
    """Write each Python block of a guide to the file that its first line names, and return the guide's commands."""
    page_path = f"docs/guides/{file_name}"
    for code in read_code_blocks(page_path, "python"):
        write_file(code.partition("\n")[0].removeprefix("# "), code.encode())
    return read_commands(page_path)


def write_file(path, content):
    """Write `content`, which is bytes or the path of a file to copy."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.read_bytes())


def write_dataset(directory, subject_numbers):
    for subject_number in subject_numbers:
        for photo_number in (1, 2):
            write_file(
                f"{directory}/s{subject_number}/{photo_number}.png", get_photo_path(subject_number, photo_number)
            )


def simulate_finger_scan(subject_number, scan_number):
    finger = np.random.default_rng(subject_number).normal(size=24)
    noise = np.random.default_rng([subject_number, scan_number]).normal(0, 0.7, 24)
    return (finger + noise).tobytes()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server_command(line, port):
    """Run the shell command `line` for the duration of the block, which starts once `port` accepts connections."""
    with subprocess.Popen(line, shell=True, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while not is_listening(port):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)


def test_readme_example_prints_a_match(run_command):
    write_file("badge.jpg", get_photo_path(7, 1))
    write_file("door.jpg", get_photo_path(7, 2))
    (code,) = read_code_blocks("README.md", "python")
    write_file("example.py", code.encode())
    assert run_command("python example.py").startswith("match ")


def test_quickstart_verifies_and_identifies_through_every_interface(run_command, monkeypatch):
    if not shutil.which("curl"):
        skip_unavailable("curl is not installed")
    for subject_number, photo_number in ((7, 1), (7, 2), (7, 3), (8, 1)):
        photo_path = get_photo_path(subject_number, photo_number)
        write_file(Path("faceroute/data/orl", photo_path.relative_to(ORL)), photo_path)
    port = find_free_port()
    commands = [line.replace("8000", str(port)) for line in read_commands("docs/quickstart.md")]
    compare, enrol, verify, identify, export_key, serve, send_request = commands

    assert "match by" in run_command(compare)
    run_command(enrol)
    assert "match by" in run_command(verify)
    assert "ada" in run_command(identify)

    (code,) = read_code_blocks("docs/quickstart.md", "python")
    write_file("example.py", code.encode())
    assert run_command("python example.py") == "welcome\nNone\n"

    monkeypatch.setenv("FACEROUTE_API_KEY", run_command(f"{export_key}; printenv FACEROUTE_API_KEY").strip())
    with run_server_command(f"exec {serve.removesuffix('&')} --workers 1", port):
        assert json.loads(run_command(send_request))["decision"] == "match"


class LoginApplication:
    """A client of the login guide's application, in which `ada` is sample subject 26."""

    def __init__(self, port, audit_command):
        self.url = f"http://127.0.0.1:{port}"
        self.audit_command = audit_command

    def post_form(self, path, *fields):
        return urllib3.request("POST", f"{self.url}/{path}", fields=fields, retries=False, timeout=60)

    def log_in(self, render_frames):
        """Answer a challenge with `render_frames(turns)`, and return the status. Only 200 may start a session."""
        response = self.post_form("challenge", ("name", "ada"))
        if response.status == 200:
            challenge = response.json()
            frames = [("frame", ("frame.png", encode_image(frame))) for frame in render_frames(challenge["turns"])]
            response = self.post_form("login", ("name", "ada"), ("challenge", challenge["id"]), *frames)
        has_session = not response.headers.get("Set-Cookie", "session=;").startswith("session=;")
        assert has_session == (response.status == 200)
        return response.status

    def log_in_from_browser(self, camera_frame):
        """Submit the page with a camera that shows `camera_frame`, and return the response's text."""
        with launch_chromium(Path("camera.y4m").absolute(), camera_frame) as browser:
            page = browser.new_context(permissions=["camera"]).new_page()
            page.goto(self.url)
            page.get_by_placeholder("Name").fill("ada")
            with page.expect_response("**/login", timeout=90_000) as response:
                page.keyboard.press("Enter")
            return response.value.text()


@pytest.fixture
def login_application(run_command, models):
    write_file("ada-1.jpg", get_photo_path(26, 1))
    write_file("ada-2.jpg", get_photo_path(26, 3))
    port = find_free_port()
    enrol, serve, audit = (line.replace("5000", str(port)) for line in prepare_guide("flask-login.md"))
    run_command(enrol)
    with run_server_command(serve, port):
        yield LoginApplication(port, audit)


def test_login_accepts_and_records_a_genuine_response(login_application, run_command):
    assert login_application.log_in(lambda turns: render_head_turns(turns, 26)) == 200
    assert ",match," in run_command(login_application.audit_command)


def test_login_rejects_invalid_requests(login_application):
    assert login_application.post_form("challenge", ("name", "nobody")).status == 401
    assert login_application.log_in(lambda turns: []) == 401


def test_login_locks_the_subject_after_ten_failures(login_application):
    still_frame = render_turned_head(26, None)
    assert login_application.log_in(lambda turns: render_head_turns(turns, 4)) == 401
    assert "liveness check failed" in login_application.log_in_from_browser(still_frame)
    for _ in range(8):
        assert login_application.log_in(lambda turns: [still_frame]) == 401
    assert login_application.log_in(lambda turns: render_head_turns(turns, 26)) == 429


def test_deepface_guide_verifies_detects_and_identifies(run_command):
    write_dataset("my_db", range(5, 10))
    write_file("today.jpg", get_photo_path(5, 3))
    write_file("badge.jpg", get_photo_path(5, 4))
    group_photo = compose_scene((500, 300), (load_pixels(5), 2, 30, 30), (load_pixels(8), 2, 280, 30))
    write_file("team.jpg", encode_image(group_photo))
    output = "".join(map(run_command, prepare_guide("from-deepface.md")))
    assert "verified: True" in output
    assert output.count("face at") == 2
    assert re.findall(r"candidate: (\w+)", output)[::3] == ["s5"]
    assert "identified: s5" in output


def test_training_guide_deploys_a_bundle_and_rolls_back(run_command, local_gallery):
    write_dataset("photos", range(11, 19))
    write_dataset("others", range(21, 25))
    write_file("door.jpg", get_photo_path(5, 3))
    local_gallery.enrol("ada", [get_photo_path(5, 1), get_photo_path(5, 2)])
    initial_fingerprint = local_gallery.status().bundle
    *commands, roll_back = prepare_guide("training.md")

    output = "".join(map(run_command, commands))
    trained_bundle = faceroute.load("site").bundle
    assert "too few comparisons to judge" in output
    assert "match by" in output
    assert trained_bundle.provenance["base"] == initial_fingerprint, "train must build on the gallery's bundle"
    assert local_gallery.status().bundle == trained_bundle.fingerprint
    for report_name in ("before.html", "after.html"):
        assert "Accuracy against latency" in Path(report_name).read_text("utf-8")
    run_command(roll_back)
    assert local_gallery.status().bundle == initial_fingerprint


def test_multimodal_guide_asks_for_a_finger_only_if_the_face_is_inconclusive(run_command):
    write_file("finger_sdk.py", FINGER_SDK_SOURCE.encode())
    write_dataset("faces", range(1, 41))
    for subject_number in range(1, 41):
        for scan_number in (1, 2):
            write_file(
                f"fingers/s{subject_number}/{scan_number}.bin", simulate_finger_scan(subject_number, scan_number)
            )
    *training_commands, decision_command = prepare_guide("multimodal.md")
    assert "selective" in "".join(map(run_command, training_commands))

    def run_attempt(photo, finger_scan):
        write_file("door.jpg", photo)
        write_file("door.bin", finger_scan)
        return run_command(decision_command).strip()

    write_file("badge.jpg", get_photo_path(5, 3))
    write_file("badge.bin", simulate_finger_scan(5, 3))
    assert run_attempt(get_photo_path(5, 4), simulate_finger_scan(5, 4)) == "match after face"
    assert run_attempt(get_photo_path(6, 4), simulate_finger_scan(6, 4)).startswith("no_match")
    assert run_attempt(encode_image(BLANK_IMAGE), simulate_finger_scan(6, 4)).startswith("no_match after face, finger")

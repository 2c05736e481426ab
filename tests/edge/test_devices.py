"""`faceroute edge` and `Door`, against a real server."""

import json
import os
import socket
import threading
from contextlib import closing
from importlib.metadata import EntryPoint

import cv2
import numpy as np
import pytest
from edge_devices import (
    EMPTY_FRAME_LEVEL,
    NO_LOCKOUT_ARGUMENTS,
    CountingProxy,
    Transaction,
    decode_photo,
    run_edge_devices,
    write_lossless_video,
)
from servers import API_KEY, encode_base64, run_server
from support import compose_scene, get_photo_path, load_pixels, run_cli, share_caches
from videos import render_approach, render_standing_subjects, write_video

import faceroute
from faceroute import parts
from faceroute.client import Client
from faceroute.edge.door import Door
from faceroute.edge.frames import open_source

EMPTY_FRAME = np.full((112, 92, 3), EMPTY_FRAME_LEVEL, np.uint8)
#: Two frames per window.
FRAME_RATE = 4
#: The subjects who are enrolled while the devices of `device_results` are running.
NEW_SUBJECT_IDS = ("8", "10")


def load_frame(subject, photo_number=2):
    return decode_photo(get_photo_path(subject, photo_number).read_bytes())


def encode_camera_photo(subject, photo_number):
    """Return a 480 x 640 JPEG of a sample face with sensor noise, which is about as large as MUCT's files."""
    scene = compose_scene((480, 640), (load_pixels(subject, photo_number), 2.5, 125, 160))[..., None]
    noise = np.random.default_rng(0).normal(0, 4, (640, 480, 3))
    _, jpeg = cv2.imencode(".jpg", (scene + noise).clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 94])
    return jpeg.tobytes()


def parse_events(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def fetch_audit_rows(server, query=""):
    return [json.loads(line) for line in server.send_request(f"/v1/audit{query}").body.splitlines()]


def is_bright(pixels, box):
    """A liveness check that passes the sample faces and fails darkened ones."""
    return pixels.shape == EMPTY_FRAME.shape and box[2] > 40 and pixels.max() > 150


class BrightnessCheck:
    __call__ = staticmethod(is_bright)


@pytest.fixture(scope="module")
def server(tmp_path_factory, home):
    """A server with three subjects, one of them suspended. The environment holds its URL and an edge key."""
    server_home = share_caches(home, tmp_path_factory.mktemp("edge"))
    with run_server(server_home) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEROUTE_HOME", str(server_home))
        patch.setenv("FACEROUTE_SERVER", server.url)
        patch.setenv("FACEROUTE_EDGE_KEY", run_cli("keys", "create", "device", "--role", "edge").stdout.strip())
        with Client(server.url, API_KEY) as admin:
            for subject_id, subject in {"ada": 5, "sales/émile": 6, "suspended": 7}.items():
                admin.enrol(subject_id, get_photo_path(subject))
            admin.suspend("suspended")
        yield server


@pytest.fixture
def edge_key(server):
    return os.environ["FACEROUTE_EDGE_KEY"]


@pytest.fixture
def run_device(server, tmp_path):
    """A function that runs `faceroute edge` on a video of `frames`, and returns the CLI result and the events."""

    def run_on_frames(frames, *arguments):
        result = run_cli("edge", write_lossless_video(tmp_path / "vidéo 1%d.avi", frames, FRAME_RATE), *arguments)
        return result, parse_events(result)

    return run_on_frames


def test_the_best_frame_of_the_window_is_verified(run_device):
    genuine = load_frame(5)
    frames = [EMPTY_FRAME, cv2.GaussianBlur(genuine, (0, 0), 2), genuine, genuine // 5, load_frame(6)]
    result, (event,) = run_device(frames, "--no-liveness", "--badge", "ada", "--window", "1")
    assert (result.exit_code, event["open"], event["subject"], event["frame"]) == (0, True, "ada", 2)


def test_an_event_has_the_id_of_its_ledger_row(run_device, server):
    _, (event,) = run_device([load_frame(5)], "--no-liveness", "--badge", "ada")
    assert fetch_audit_rows(server, "?key=device")[-1]["id"] == event["id"]


@pytest.mark.parametrize(
    ("frames", "exit_code", "decision"),
    [([load_frame(8)], 1, "no_match"), ([EMPTY_FRAME] * 3, 3, "retake")],
    ids=["impostor", "no face"],
)
def test_a_failed_verification_has_the_exit_code_of_verify(run_device, frames, exit_code, decision):
    result, (event,) = run_device(frames, "--no-liveness", "--badge", "ada")
    assert (result.exit_code, event["open"], event["decision"]) == (exit_code, False, decision)


def test_a_badge_file_may_have_a_bom_crlf_blank_lines_and_padding(run_device, tmp_path):
    (tmp_path / "badges").write_bytes("\ufeffada\r\n\r\n sales/émile \r\nada".encode())
    frames = [load_frame(subject) for subject in (5, 5, 6, 6, 5, 5)]
    _, events = run_device(frames, "--no-liveness", "--badges", tmp_path / "badges")
    assert [event["subject"] for event in events if event["open"]] == ["ada", "sales/émile", "ada"]
    assert [event["code"] for event in events] == [None] * 3


def test_the_device_continues_after_a_refused_badge(run_device, tmp_path):
    (tmp_path / "badges").write_text("nobody\nsuspended\nada\n")
    frames = [load_frame(subject) for subject in (5, 5, 7, 7, 5, 5)]
    _, events = run_device(frames, "--no-liveness", "--badges", tmp_path / "badges")
    assert [(event["open"], event["code"]) for event in events] == [
        (False, "unknown_subject"),
        (False, "subject_suspended"),
        (True, None),
    ]


def test_a_video_that_ends_before_the_badges_is_an_error(run_device, tmp_path):
    (tmp_path / "badges").write_text("ada\nada\n")
    result, events = run_device([load_frame(5)] * 2, "--no-liveness", "--badges", tmp_path / "badges")
    assert (result.exit_code, len(events)) == (2, 1)
    assert "ended before the badges" in result.stderr


def test_without_badges_each_track_is_identified_once(run_device):
    frames = [EMPTY_FRAME, *[load_frame(5)] * 5, EMPTY_FRAME, EMPTY_FRAME, *[load_frame(8)] * 2, EMPTY_FRAME]
    _, events = run_device([*frames, load_frame(6)], "--no-liveness")
    assert [(event["decision"], event["subject"]) for event in events] == [
        ("identified", "ada"),
        ("unknown", None),
        ("identified", "sales/émile"),
    ]


def test_identification_without_any_face_has_the_exit_code_of_a_retake(run_device):
    result, _ = run_device([EMPTY_FRAME], "--no-liveness")
    assert result.exit_code == 3


def test_a_liveness_plugin_is_selected_by_name(run_device, monkeypatch):
    plugin = EntryPoint("bright", "test_devices:BrightnessCheck", "faceroute.liveness")
    monkeypatch.setitem(parts.list_installed()["liveness"], "bright", plugin)
    _, (event,) = run_device([load_frame(5)], "--liveness", "bright", "--badge", "ada")
    assert event["open"]


def test_a_liveness_failure_is_a_retake_that_the_server_counts(run_device, server):
    arguments = ("--liveness", "test_devices:is_bright", "--badge", "ada")
    run_device([load_frame(5)], *arguments)  # The match resets the subject's count of failed attempts.
    _, (event,) = run_device([load_frame(5) // 2], *arguments)
    assert (event["open"], event["decision"]) == (False, "retake")
    assert "liveness" in event["reasons"][0]
    row = fetch_audit_rows(server, "?subject=ada")[-1]
    assert (row["id"], row["reasons"], row["failed_attempts"]) == (event["id"], event["reasons"], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--liveness", ""], "printed photo"),
        (["--liveness", "test_devices:is_bright", "--no-liveness"], "either"),
        (["--liveness", "absent"], "not among the installed"),
        (["--no-liveness", "--key", "wrong"], "valid API key"),
        (["--no-liveness", "--key", "“fr_x”"], "copy it again"),
        (["--no-liveness", "--window", "nan"], "must be numbers"),
        (["--no-liveness", "--key", API_KEY], "needs an edge key"),
        (["--no-liveness", "--server", "faces:8000"], "https://"),
    ],
)
def test_a_misconfigured_device_does_not_start(run_device, arguments, message):
    result, events = run_device([load_frame(5)], "--badge", "ada", *arguments)
    assert (result.exit_code, events) == (2, [])
    assert message in result.stderr


def test_a_device_does_not_start_without_the_default_liveness_models(run_device, monkeypatch, tmp_path):
    monkeypatch.setenv("FACEROUTE_MODELS", str(tmp_path))
    result, events = run_device([load_frame(5)], "--badge", "ada")
    assert (result.exit_code, events) == (2, [])
    assert "MiniFASNet" in result.stderr
    assert "--no-liveness" in result.stderr


def test_each_approaching_subject_and_a_tailgater_get_one_event_each(server, tmp_path):
    frames = [
        *render_approach(5),
        *[render_standing_subjects((5, 2, 320))] * 100,
        *render_approach(6),
        *[render_standing_subjects((6, 2, 320), (38, 1.3, 540))] * 10,
    ]
    events = parse_events(run_cli("edge", write_video(tmp_path / "camera.mp4", frames), "--no-liveness"))
    assert [(event["subject"], event["others"]) for event in events] == [("ada", 0), ("sales/émile", 0), (None, 1)]
    assert events[0]["frame"] <= 33
    assert events[2]["box"][0] > 450


def test_retries_on_much_better_frames_share_one_rate_and_one_event(server, tmp_path):
    distant_frames = [cv2.GaussianBlur(render_standing_subjects((8, 0.55, 320)), (0, 0), 0.7)] * 12
    video_path = write_video(tmp_path / "camera.mp4", distant_frames + render_approach(8)[-14:])
    initial_row_count = len(fetch_audit_rows(server))
    events = parse_events(run_cli("edge", video_path, "--no-liveness"))
    rates = [row["fmr"] for row in fetch_audit_rows(server)[initial_row_count:]]
    assert len(events) == 1
    assert len(rates) >= 2
    assert sum(rates) <= 1.0001e-3


@pytest.mark.parametrize(
    ("file_name", "message"), [("notes.avi", "not a video"), ("absent.avi", "no video file or camera")]
)
def test_the_error_for_an_invalid_source_names_it(server, tmp_path, file_name, message):
    (tmp_path / "notes.avi").write_text("no video")
    result = run_cli("edge", tmp_path / file_name, "--no-liveness")
    assert result.exit_code == 2
    assert message in result.stderr
    assert file_name in result.stderr


def test_only_an_edge_key_may_use_the_edge_endpoints(server, edge_key):
    verification_key = run_cli("keys", "create", "app").stdout.strip()
    for key in (API_KEY, verification_key):
        assert server.send_request("/v1/edge/bundle", key=key).status == 403
        assert server.send_form("/v1/edge/features", key=key, features=b"").status == 403
    assert server.send_request("/v1/edge/bundle", key=edge_key).status == 200


def test_an_edge_key_may_use_no_other_endpoint(server, edge_key):
    for path, operations in server.document["paths"].items():
        if path in ("/healthz", "/v1/key") or "/edge/" in path:
            continue
        for method in operations:
            response = server.send_request(path.replace("{id}", "ada"), method=method.upper(), key=edge_key)
            assert response.status == 403, (method, path)


def test_an_edge_key_cannot_be_given_access_to_scores(server):
    assert "cannot see scores" in run_cli("keys", "create", "scored", "--role", "edge", "--scores").stderr


def test_a_photo_is_rejected_as_a_feature_packet(server, edge_key):
    response = server.send_request("/v1/edge/features", {"features": encode_base64(get_photo_path(5))}, key=edge_key)
    assert response.status_and_code == (400, "invalid_features")


@pytest.mark.parametrize("arguments", [["--badge", "ada"], []], ids=["verification", "identification"])
def test_an_unreachable_server_gives_an_unavailable_event(run_device, arguments):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        result, (event,) = run_device([load_frame(5)], "--no-liveness", "--server", url, *arguments)
    assert (event["open"], event["decision"], event["code"]) == (False, "unavailable", "unreachable")
    assert result.exit_code == 2
    assert "accepts nobody" in result.stderr


def test_a_device_recovers_after_a_server_timeout(server, edge_key, tmp_path):
    resume = threading.Event()
    video_path = write_lossless_video(tmp_path / "camera.avi", [load_frame(5)] * 6, FRAME_RATE)
    with (
        closing(CountingProxy(server.port, 1, resume)) as proxy,
        closing(open_source(str(video_path))) as source,
        Client(proxy.url, edge_key, timeout=2) as client,
    ):
        events = Door(client, None).check_badges(source, ["ada"] * 3)
        assert next(events).decision == "match"
        assert next(events).decision == "unavailable"
        resume.set()
        assert next(events)


def build_transactions(subjects, claimed_subjects=None):
    """Return a one-frame transaction for each of `subjects`. Without `claimed_subjects`, they are identifications."""
    transactions = []
    for index, subject in enumerate(subjects):
        claimed_id = str(claimed_subjects[index]) if claimed_subjects else None
        transactions.append(Transaction(str(subject), claimed_id, [encode_camera_photo(subject, 2 + index % 6)]))
    return transactions


@pytest.fixture(scope="module")
def device_results(tmp_path_factory, home, models):
    """The outcomes and byte counts of three devices that run during two enrolments and a bundle migration."""
    transactions_by_device = [
        build_transactions([5, 6, 6, 7, 5, 7, 8, 5, 8, 6, 7, 8], [5, 5, 6, 7, 5, 7, 8, 5, 6, 6, 7, 8]),
        build_transactions([7, 5, 9, 6, 7, 6, 10, 5, 8, 7, 6, 5], [7, 5, 7, 6, 7, 6, 10, 10, 8, 7, 6, 5]),
        build_transactions([6, 9, 5, 7, 10, 11, 8, 5]),
    ]
    new_subjects = {subject_id: [encode_camera_photo(int(subject_id), 1)] for subject_id in NEW_SUBJECT_IDS}
    server_home = share_caches(home, tmp_path_factory.mktemp("devices"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEROUTE_HOME", str(server_home))
        with run_server(server_home, *NO_LOCKOUT_ARGUMENTS) as server, faceroute.open_gallery() as gallery:
            for subject in (5, 6, 7):
                gallery.enrol(str(subject), encode_camera_photo(subject, 1))
            return run_edge_devices(server, gallery, transactions_by_device, new_subjects, "default")


def list_accepted(outcomes):
    return [outcome for outcome in outcomes if outcome.event["open"]]


def test_devices_get_the_same_decisions_as_uploads(device_results):
    for outcomes, _ in device_results:
        assert [outcome.event for outcome in outcomes if not outcome.agrees_with_pixel_upload] == []


def test_devices_transfer_at_most_a_twentieth_of_the_photos_bytes(device_results):
    transferred_bytes = sum(byte_count for _, byte_count in device_results)
    photo_bytes = sum(len(outcome.photo) for outcomes, _ in device_results for outcome in outcomes)
    assert 20 * transferred_bytes <= photo_bytes


def test_devices_accept_only_genuine_attempts(device_results):
    for outcomes, _ in device_results:
        assert all(outcome.event["subject"] == outcome.transaction.subject for outcome in list_accepted(outcomes))


def test_each_device_accepts_subjects_before_and_after_a_bundle_migration(device_results):
    for outcomes, _ in device_results:
        assert len({outcome.event["bundle"] for outcome in list_accepted(outcomes)}) == 2


def test_each_device_accepts_a_subject_who_was_enrolled_while_it_ran(device_results):
    for outcomes, _ in device_results:
        assert any(outcome.transaction.subject in NEW_SUBJECT_IDS for outcome in list_accepted(outcomes))

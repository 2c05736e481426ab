"""Model downloads, against scripted mock servers on loopback."""

import base64
import hashlib
import os
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from urllib3.util import retry

import faceroute
from faceroute.errors import InvalidConfig, ModelUnavailable, StorageUnavailable
from faceroute.runtime.models import MINIFASNET_NEAR, SFACE, YUNET, GitHubModel, HubModel, has_default_models

CONTENT = b"weights" * 1000
MODEL = HubModel("team/net", "net.onnx", hashlib.sha256(CONTENT).hexdigest())
NO_RESPONSE = None


def build_response(status=200, body=CONTENT, **headers):
    return status, {"Content-Length": len(body)} | headers, body


def truncate_response(body=CONTENT):
    return 200, {"Content-Length": len(body)}, body[:100]


class ScriptedHandler(BaseHTTPRequestHandler):
    """Sends the server's `responses` in order, and repeats the last."""

    def do_GET(self):
        self.server.requests.append(self.headers)
        self.server.paths.append(self.path)
        response = self.server.responses.pop(0) if len(self.server.responses) > 1 else self.server.responses[0]
        if response is not NO_RESPONSE:
            status, headers, body = response
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start_server(*responses):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler))
            server.responses = list(responses)
            server.requests = []
            server.paths = []
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            return server

        yield start_server


@pytest.fixture(autouse=True)
def hub(start_server, tmp_path, monkeypatch):
    server = start_server(build_response())
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("FACEROUTE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("FACEROUTE_MODELS", "HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    return server


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Record urllib3's retry delays in seconds, without waiting."""
    recorded = []

    class RecordingClock:
        time = time.time
        sleep = recorded.append

    monkeypatch.setattr(retry, "time", RecordingClock)
    return recorded


@pytest.mark.parametrize(
    "failure",
    [
        truncate_response(),
        (200, {}, CONTENT[:100]),
        (200, {"Transfer-Encoding": "chunked"}, b"ff\r\nwei"),
        build_response(503),
        build_response(429, **{"Retry-After": "soon"}),
        NO_RESPONSE,
    ],
    ids=["content-length", "close-delimited", "chunked", "503", "invalid-retry-after", "no-response"],
)
def test_transient_failures_are_retried(hub, failure):
    hub.responses = [failure, failure, build_response()]
    assert MODEL.read_bytes() == CONTENT


def test_a_persistent_interruption_is_reported_as_such(hub):
    hub.responses = [truncate_response()]
    with pytest.raises(ModelUnavailable, match="was interrupted"):
        MODEL.read_bytes()
    assert len(hub.requests) == 4


@pytest.mark.parametrize(("status", "expected_request_count"), [(404, 1), (403, 1), (503, 4), (429, 4)])
def test_only_transient_statuses_are_retried(hub, status, expected_request_count):
    hub.responses = [build_response(status)]
    with pytest.raises(ModelUnavailable, match=f"HTTP status {status}"):
        MODEL.read_bytes()
    assert len(hub.requests) == expected_request_count


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=7'}, 7),
        ({"RateLimit": '"resolvers";r=0;t=280'}, 30),
        ({"Retry-After": "5"}, 5),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, 30),
    ],
)
def test_the_requested_delay_is_honoured_within_a_bound(hub, delays, headers, expected_seconds):
    hub.responses = [build_response(429, **headers), build_response()]
    assert MODEL.read_bytes() == CONTENT
    assert delays == [expected_seconds]


def test_the_token_is_not_sent_across_redirects(hub, start_server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_example\n")
    cdn = start_server(truncate_response(), build_response())
    hub.responses = [build_response(307, Location="/cache"), build_response(302, Location=cdn.url)]
    assert MODEL.read_bytes() == CONTENT
    sent_tokens = [headers["Authorization"] for headers in hub.requests + cdn.requests]
    assert sent_tokens == ["Bearer hf_example", None, None, None]


def test_the_token_is_not_sent_to_github(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_example")
    monkeypatch.setenv("FACEROUTE_GITHUB_RAW", hub.url)
    assert GitHubModel("team/net", "net.onnx", MODEL.sha256).read_bytes() == CONTENT
    assert "Authorization" not in hub.requests[0]


def test_a_github_download_is_retried_after_a_rate_limit(hub, monkeypatch):
    monkeypatch.setenv("FACEROUTE_GITHUB_RAW", hub.url)
    hub.responses = [build_response(429, **{"Retry-After": "0"}), build_response()]
    assert replace(MINIFASNET_NEAR, sha256=MODEL.sha256).download_file() == CONTENT
    assert len(hub.paths) == 2
    assert hub.paths[0].endswith("/anti_spoof_models/2.7_80x80_MiniFASNetV2.pth")


def test_a_github_download_with_a_wrong_checksum_is_rejected_without_a_retry(hub, monkeypatch):
    monkeypatch.setenv("FACEROUTE_GITHUB_RAW", hub.url)
    with pytest.raises(ModelUnavailable, match="SHA-256"):
        MINIFASNET_NEAR.download_file()
    assert len(hub.requests) == 1


def test_offline_mode_forbids_a_github_download(hub, monkeypatch):
    monkeypatch.setenv("FACEROUTE_GITHUB_RAW", hub.url)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ModelUnavailable, match="HF_HUB_OFFLINE"):
        MINIFASNET_NEAR.download_file()
    assert not hub.requests


def test_an_expired_token_does_not_block_a_public_model(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    hub.responses = [build_response(401), build_response()]
    assert MODEL.read_bytes() == CONTENT


def test_a_malformed_token_is_not_quoted(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_first\nhf_second")
    with pytest.raises(InvalidConfig, match="HF_TOKEN") as raised:
        MODEL.read_bytes()
    assert "hf_first" not in str(raised.value)


def test_a_redirect_loop_ends(hub):
    hub.responses = [build_response(302, Location="/again")]
    with pytest.raises(ModelUnavailable, match="too many redirects"):
        MODEL.read_bytes()


def test_the_proxy_variable_is_honoured(hub, start_server, monkeypatch):
    proxy = start_server(build_response())
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ada:p%40ss@"))
    monkeypatch.setenv("no_proxy", "")
    assert MODEL.read_bytes() == CONTENT
    assert proxy.requests[0]["Proxy-Authorization"] == f"Basic {base64.b64encode(b'ada:p@ss').decode()}"
    assert not hub.requests


def test_an_unreachable_host_gets_one_request_until_it_recovers(hub, delays):
    hub.responses = [NO_RESPONSE]
    with pytest.raises(ModelUnavailable, match="after retries"):
        MODEL.read_bytes()
    hub.requests.clear()
    delays.clear()
    with pytest.raises(ModelUnavailable, match="still unreachable"):
        MODEL.read_bytes()
    assert len(hub.requests) == 1
    assert not delays
    hub.responses = [build_response()]
    assert MODEL.read_bytes() == CONTENT


def test_an_unreachable_host_gets_full_retries_after_an_hour(hub, tmp_path):
    hub.responses = [NO_RESPONSE]
    with pytest.raises(ModelUnavailable):
        MODEL.read_bytes()
    for path in (tmp_path / "home/models").iterdir():
        os.utime(path, (time.time() - 3601,) * 2)
    hub.responses = [NO_RESPONSE, build_response()]
    assert MODEL.read_bytes() == CONTENT


def test_an_interrupted_download_does_not_select_the_offline_bundle(hub, models, default):
    yunet, sface = ((models / model.file_name).read_bytes() for model in (YUNET, SFACE))
    hub.responses = [build_response(body=yunet), truncate_response(sface), build_response(body=sface)]
    assert faceroute.load().bundle.fingerprint == default.bundle.fingerprint


def test_a_model_that_cannot_be_saved_does_not_select_the_offline_bundle(hub, models, tmp_path):
    hub.responses = [build_response(body=(models / YUNET.file_name).read_bytes())]
    (tmp_path / "home").touch()
    with pytest.raises(StorageUnavailable, match=r"cannot be saved.*FACEROUTE_MODELS"):
        faceroute.load()


def test_the_availability_check_queries_the_hub_only_on_request(hub):
    assert not has_default_models()
    assert not hub.requests
    assert has_default_models(query_hub=True)
    hub.responses = [build_response(503)]
    assert not has_default_models(query_hub=True)


def test_local_models_are_available_without_the_hub(hub, models, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MODELS", str(models))
    assert has_default_models(query_hub=True)
    assert not hub.requests

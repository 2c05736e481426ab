"""The service during start-up, shutdown, overload and database failures."""

import hashlib
import json
import os
import re
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from servers import API_KEY, encode_base64, read_response, run_server, wait_until
from support import compose_scene, encode_image, get_photo_path, load_pixels, run_cli

from faceroute.api.limits import (
    MAX_BUFFERED_BYTES,
    MAX_REQUEST_BYTES,
    MAX_REQUESTS_PER_KEY,
    Overloaded,
    WeightedSemaphore,
)
from faceroute.api.worker import DeadlineSocket
from faceroute.client import Client, ServiceError

VERIFY_BODY = json.dumps(
    {"probe": encode_base64(get_photo_path(5, 2)), "reference": encode_base64(get_photo_path(5))}
).encode()
requires_linux = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux's prlimit and /proc")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("service")) as server:
        yield server


def begin_verification(connection):
    """Send all but the last byte of a verification request."""
    headers = {
        "Authorization": f"Bearer {API_KEY}",
        "Content-Type": "application/json",
        "Content-Length": len(VERIFY_BODY),
    }
    connection.request("POST", "/v1/verify", VERIFY_BODY[:-1], headers)
    return connection


def finish_verification(connection):
    connection.send(VERIFY_BODY[-1:])
    return read_response(connection)


def get_peak_memory_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def test_a_content_length_above_the_limit_is_rejected_before_the_body(server):
    response = server.send_request("/v1/verify", b"", **{"Content-Length": str(10**9)})
    assert response.status_and_code == (413, "request_entity_too_large")


def test_a_chunked_body_above_the_limit_is_rejected(server):
    chunks = (bytes(2**20) for _ in range(MAX_REQUEST_BYTES // 2**20 + 20))
    assert server.send_request("/v1/verify", chunks).status_and_code == (413, "request_entity_too_large")


def test_an_unauthorized_large_upload_gets_its_error_response(server):
    assert server.send_request("/v1/verify", bytes(30 * 2**20), key="wrong").status_and_code == (401, "unauthorized")


def test_a_small_file_with_too_many_pixels_is_rejected(server):
    png = encode_image(load_pixels(5))
    header = png[12:16] + struct.pack(">II", 30_000, 30_000) + png[24:29]
    oversized_png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    assert server.send_form("/v1/quality", photo=oversized_png).status_and_code == (413, "photo_too_large")


def test_a_48_megapixel_portrait_verifies(server):
    portrait = encode_image(compose_scene((6000, 8000), (load_pixels(5, 2), 40, 1100, 1600)), "JPEG")
    assert server.send_form("/v1/verify", probe=portrait, reference=get_photo_path(5))["decision"] == "match"


@requires_linux
def test_concurrent_large_uploads_use_bounded_memory(server):
    body = b"x" * (MAX_BUFFERED_BYTES // 4)
    client_count = 24
    initial_peak_bytes = get_peak_memory_bytes(server.worker_pids[0])
    with ThreadPoolExecutor(client_count) as pool:
        responses = list(
            pool.map(lambda _: server.send_request("/v1/quality", body, content_type="image/png"), range(client_count))
        )
    assert {response.status for response in responses} - {503} == {400}
    assert (
        get_peak_memory_bytes(server.worker_pids[0]) - initial_peak_bytes
        < 3 * MAX_BUFFERED_BYTES
        < client_count * len(body)
    )


def test_a_key_at_its_request_limit_gets_503_while_admitted_requests_complete(server):
    with ExitStack() as stack:
        connections = [
            begin_verification(stack.enter_context(server.connect())) for _ in range(MAX_REQUESTS_PER_KEY + 1)
        ]
        (rejected_socket,), _, _ = select.select([connection.sock for connection in connections], [], [], 15)
        admitted_connections = [connection for connection in connections if connection.sock is not rejected_socket]
        with ThreadPoolExecutor(100) as pool:
            responses = list(pool.map(lambda _: server.send_request("/v1/verify", VERIFY_BODY), range(100)))
        assert {response.status_and_code for response in responses} == {(503, "overloaded")}
        assert {response.headers["Retry-After"] for response in responses} == {"1"}
        assert server.send_request("/healthz").status == 200
        decisions = [finish_verification(connection)["decision"] for connection in admitted_connections]
        assert decisions == ["match"] * MAX_REQUESTS_PER_KEY
    assert server.send_request("/v1/verify", VERIFY_BODY).status == 200


def test_the_semaphore_grants_units_in_fifo_order():
    semaphore = WeightedSemaphore(3, timeout_seconds=30)
    granted_units = []

    def acquire_units(units):
        with semaphore.acquire(units):
            granted_units.append(units)

    threads = [threading.Thread(target=acquire_units, args=(units,)) for units in (3, 1)]
    with semaphore.acquire(2):
        threads[0].start()
        wait_until(lambda: semaphore.waiter_count == 1)
        threads[1].start()
        wait_until(lambda: semaphore.waiter_count == 2)
    for thread in threads:
        thread.join()
    assert granted_units == [3, 1]


def test_the_semaphore_times_out_without_losing_units():
    semaphore = WeightedSemaphore(1, timeout_seconds=0.01)
    for _ in range(2):
        with semaphore.acquire(), pytest.raises(Overloaded), semaphore.acquire():
            pass


@requires_linux
def test_a_full_disk_gives_503_and_never_a_match(server):
    assert server.send_form("/v1/subjects/ada/photos", photo=get_photo_path(5)).status == 200
    worker_pid = server.worker_pids[0]
    limits = resource.prlimit(worker_pid, resource.RLIMIT_FSIZE)
    resource.prlimit(worker_pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        assert_storage_is_unavailable(server)
        wait_until(lambda: server.send_request("/healthz").status == 503)
    finally:
        resource.prlimit(worker_pid, resource.RLIMIT_FSIZE, limits)
    assert_service_recovers(server)


def test_a_database_outage_gives_503_and_never_a_match(fresh_home, postgres, postgres_server):
    with run_server(fresh_home, FACEROUTE_DATABASE_URL=postgres) as server:
        assert server.send_form("/v1/subjects/ada/photos", photo=get_photo_path(5)).status == 200
        postgres_server.stop()
        try:
            assert_storage_is_unavailable(server)
            for path in ("/healthz", "/v1/audit", "/v1/subjects/ada"):
                assert server.send_request(path).status_and_code == (503, "storage_unavailable")
        finally:
            postgres_server.start()
        assert_service_recovers(server)


def test_a_worker_that_restarts_during_a_database_outage_recovers(fresh_home, postgres, postgres_server):
    with run_server(fresh_home, FACEROUTE_DATABASE_URL=postgres) as server:
        assert server.send_form("/v1/subjects/ada/photos", photo=get_photo_path(5)).status == 200
        postgres_server.stop()
        try:
            os.kill(server.worker_pids[0], signal.SIGKILL)
            wait_until(lambda: "a worker cannot start yet" in server.log)
        finally:
            postgres_server.start()
        assert server.send_form("/v1/verify", probe=get_photo_path(5, 2), subject="ada")["decision"] == "match"


def assert_storage_is_unavailable(server):
    for response in (
        server.send_form("/v1/verify", probe=get_photo_path(5, 2), subject="ada"),
        server.send_form("/v1/identify", probe=get_photo_path(5)),
        server.send_request(
            "/v1/verify/batch", {"items": [{"probe": encode_base64(get_photo_path(5, 2)), "subject": "ada"}]}
        ),
        server.send_form("/v1/subjects/bob/photos", photo=get_photo_path(6)),
        server.send_request("/v1/subjects/ada", method="DELETE"),
    ):
        assert response.status_and_code == (503, "storage_unavailable") and response.headers["Retry-After"]


def assert_service_recovers(server):
    assert server.send_form("/v1/verify", probe=get_photo_path(5, 2), subject="ada")["decision"] == "match"
    assert server.send_request("/v1/subjects/bob").status == 404 and len(server.worker_pids) == 1


def test_only_the_first_start_prints_a_key_and_only_its_hash_is_stored(fresh_home):
    with run_server(fresh_home, FACEROUTE_API_KEY="") as server:
        secret = re.search(r"API key: (\S+)", server.log)[1]
        assert [server.send_request("/v1/routes", key=key).status for key in (secret, API_KEY, " ")] == [200, 401, 401]
    stored_paths = [path for path in fresh_home.iterdir() if path.is_file() and path.name != "log.txt"]
    assert stored_paths
    assert not any(secret.encode() in path.read_bytes() for path in stored_paths)
    with run_server(fresh_home) as server:
        assert "API key" not in server.log
        assert server.send_request("/v1/routes", key=secret).status == 200


def test_shutdown_completes_pending_requests_and_then_closes_the_port(fresh_home):
    with run_server(fresh_home) as server, server.connect() as connection:
        connection.request("GET", "/healthz")
        assert read_response(connection).status == 200
        begin_verification(connection)
        server.process.terminate()
        wait_until(lambda: "Handling signal: term" in server.log)
        time.sleep(0.2)
        assert finish_verification(connection)["decision"] == "match"
        connection.close()
        assert server.process.wait(60) == 0
    with pytest.raises(ServiceError) as error:
        Client(server.url, API_KEY).verify(get_photo_path(5), get_photo_path(5))
    assert error.value.code == "unreachable"


def test_the_key_file_of_version_0_1_is_an_admin_key(fresh_home):
    (fresh_home / "api-key.sha256").write_text(hashlib.sha256(b"the old key").hexdigest())
    with run_server(fresh_home, FACEROUTE_API_KEY="") as server:
        assert "API key" not in server.log
        assert server.send_request("/v1/verify?fmr=0.01", VERIFY_BODY, key="the old key")["llr"] > 0


def test_a_custom_liveness_function_runs_on_each_probe(fresh_home):
    (fresh_home / "check.py").write_text("def is_large(pixels, box):\n    return box[2] > 150")
    large_face = encode_image(compose_scene((400, 450), (load_pixels(5, 2), 3, 50, 50)))
    with run_server(fresh_home, "--liveness", "check:is_large", PYTHONPATH=fresh_home) as server:
        assert server.send_form("/v1/verify", probe=large_face, reference=get_photo_path(5))["llr"] > 0
        assert "liveness" in server.send_request("/v1/verify", VERIFY_BODY)["reasons"][0]


@pytest.mark.parametrize(
    ("option", "expected_text"), [("--fmr=1e-9", "does not support"), ("--liveness=no.such:check", "import")]
)
def test_an_invalid_option_aborts_start_up_before_a_key_is_created(fresh_home, option, expected_text):
    command = [sys.executable, "-m", "faceroute", "serve", "--port", "0", "--bundle", "offline", option]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 2 and expected_text in process.stderr and not process.stdout


def test_connections_with_incomplete_headers_block_no_request_and_time_out(server):
    with ExitStack() as stack:
        slow_sockets = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 30)) for _ in range(200)
        ]
        for slow_socket in slow_sockets:
            slow_socket.sendall(b"POST /v1/verify HTTP/1.1\r\nHost: ")
        assert server.send_request("/v1/verify", VERIFY_BODY)["decision"] == "match"
        with suppress(ConnectionError):
            while not select.select(slow_sockets[-1:], [], [], 1)[0]:
                slow_sockets[-1].sendall(b"x")
            assert slow_sockets[-1].recv(1) == b""


def test_stalled_uploads_do_not_block_another_key(server, monkeypatch):
    monkeypatch.setenv("FACEROUTE_HOME", str(server.home))
    other_key = run_cli("keys", "create", "other").stdout.strip()
    with ExitStack() as stack:
        for _ in range(6):
            headers = {"Authorization": f"Bearer {API_KEY}", "Content-Length": MAX_REQUEST_BYTES}
            stack.enter_context(server.connect()).request("POST", "/v1/verify", b"{", headers)
        assert server.send_request("/v1/verify", VERIFY_BODY, key=other_key)["decision"] == "match"


def test_a_connection_queued_during_start_up_gets_tcp_nodelay():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Gunicorn also sets it after listen().
        with DeadlineSocket.from_socket(listener.accept()[0]) as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

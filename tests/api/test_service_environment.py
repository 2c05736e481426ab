"""The service beside other packages, a host application's metrics, and a cleanup of shared memory."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import API_KEY, run_server, wait_until
from support import get_photo_path

import faceroute
from faceroute.runtime.models import SFACE, YUNET

NOISY_CHECK = """
import os, threading, warnings
import cv2

os.write(2, b"native output at import\\n")

def check(pixels, box):
    cv2.imread("missing.png")
    os.write(2, b"native output \\xff\\n")
    warnings.warn("a Python warning")
    thread = threading.Thread(target=int, args=["private " + "text"])
    thread.start()
    thread.join()
    return True
"""

HOST_APPLICATION = """
import json, os, sys
import flask, faceroute, faceroute.api
from prometheus_client import REGISTRY, Counter, generate_latest, multiprocess

Counter("host_logins", "Logins.").inc()
app = flask.Flask("host")
app.register_blueprint(faceroute.api.blueprint(faceroute.open_gallery(bundle="offline")))
client = app.test_client()
client.get("/healthz")
service_metrics = client.get("/metrics", headers={"Authorization": f"Bearer {os.environ['FACEROUTE_API_KEY']}"}).text
registry = multiprocess.MultiProcessCollector(None) if "PROMETHEUS_MULTIPROC_DIR" in os.environ else REGISTRY
json.dump([service_metrics, generate_latest(registry).decode()], sys.stdout)
"""


def get_sample_value(exposition, name, **labels):
    samples = [sample for family in text_string_to_metric_families(exposition) for sample in family.samples]
    (value,) = [sample.value for sample in samples if sample.name == name and sample.labels == labels]
    return value


def run_host_application(**environment):
    environment = os.environ | {"FACEROUTE_API_KEY": API_KEY} | environment
    command = [sys.executable, "-c", HOST_APPLICATION]
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def test_library_output_reaches_the_log_as_json(fresh_home):
    (fresh_home / "noisy.py").write_text(NOISY_CHECK)
    with run_server(fresh_home, "--liveness", "noisy:check", PYTHONPATH=fresh_home) as server:
        response = server.send_form("/v1/verify", probe=get_photo_path(5, 2), reference=get_photo_path(5))
        assert response["decision"] == "match"
    records = [json.loads(line) for line in server.log.splitlines()]
    library_lines = [record["text"] for record in records if record["message"] == "library output"]
    assert {"native output at import", "native output \ufffd"} <= set(library_lines)
    assert any("missing.png" in line for line in library_lines)
    assert any("a Python warning" in record["message"] for record in records)
    assert any(record.get("exception") == "ValueError" for record in records)
    assert "private text" not in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_service_uses_only_unlinked_files_in_shared_memory(fresh_home):
    with run_server(fresh_home) as server:
        targets = [os.readlink(path) for path in Path(f"/proc/{server.process.pid}/fd").iterdir()]
    shared_files = [Path(target) for target in targets if target.startswith("/dev/shm/")]
    assert shared_files
    assert all(path.parent == Path("/dev/shm") and path.name.endswith("(deleted)") for path in shared_files)


def test_metrics_survive_a_worker_restart(fresh_home):
    with run_server(fresh_home) as server:
        server.send_request("/v1/key")
        os.kill(server.worker_pids[0], signal.SIGKILL)
        wait_until(lambda: len(server.worker_pids) == 2)
        server.send_request("/v1/key")
        exposition = server.send_request("/metrics").body
        endpoint = server.document["paths"]["/v1/key"]["get"]["operationId"]
    assert get_sample_value(exposition, "faceroute_requests_total", endpoint=endpoint, status="200") == 2
    assert get_sample_value(exposition, "faceroute_request_seconds_count", endpoint=endpoint) == 2
    assert get_sample_value(exposition, "faceroute_request_seconds_bucket", endpoint=endpoint, le="8.0") == 2


@pytest.mark.parametrize("multiprocess_mode", [False, True])
def test_metrics_do_not_mix_with_those_of_a_host_application(fresh_home, tmp_path, multiprocess_mode):
    environment = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)} if multiprocess_mode else {}
    service_metrics, host_metrics = run_host_application(**environment)
    assert "faceroute_requests_total{" in service_metrics and "host_logins" not in service_metrics
    assert "host_logins_total" in host_metrics and "faceroute" not in host_metrics


def test_metrics_are_summed_over_the_processes_of_a_host_application(fresh_home, tmp_path):
    run_host_application(PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    service_metrics, _ = run_host_application(PROMETHEUS_MULTIPROC_DIR=str(tmp_path))
    (requests,) = [
        family for family in text_string_to_metric_families(service_metrics) if family.name.endswith("requests")
    ]
    assert sorted(sample.value for sample in requests.samples) == [1, 2]


def test_another_package_named_multipart_does_not_shadow_the_parser(fresh_home):
    (fresh_home / "multipart").mkdir()
    (fresh_home / "multipart" / "__init__.py").touch()
    with run_server(fresh_home, PYTHONPATH=fresh_home) as server:
        response = server.send_form("/v1/verify", probe=get_photo_path(5, 2), reference=get_photo_path(5))
        assert response["decision"] == "match"


def test_a_gallery_on_the_fallback_bundle_logs_when_the_default_models_become_available(
    fresh_home, tmp_path, monkeypatch, models
):
    monkeypatch.setenv("FACEROUTE_MODELS", str(tmp_path))
    faceroute.open_gallery().close()
    (fresh_home / "sitecustomize.py").write_text(
        "import faceroute.api.server\nfaceroute.api.server.MODEL_POLL_INTERVAL_SECONDS = 0.1"
    )
    with run_server(fresh_home, PYTHONPATH=fresh_home) as server:
        assert "now available" not in server.log
        for model in (YUNET, SFACE):
            shutil.copy(models / model.file_name, tmp_path)
        wait_until(lambda: "now available. Run: faceroute move default" in server.log)

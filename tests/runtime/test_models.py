"""Model files, against a mock of the hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from support import get_photo_path, load_pixels

import faceroute
from faceroute.errors import InvalidConfig, ModelUnavailable
from faceroute.recognizers.descriptors.networks import SFace, Tiny
from faceroute.runtime.graphs import dequantize_weights, prepare_sface, serialize_graph
from faceroute.runtime.models import SFACE, YUNET, HubModel, Network, prepare_model

CONTENT = b"weights" * 1000
MODEL = HubModel("team/net", "net.onnx", hashlib.sha256(CONTENT).hexdigest())


@pytest.fixture
def publish_model(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "hub"))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("FACEROUTE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("FACEROUTE_MODELS")

    def publish_model(model, content):
        path = tmp_path / "hub" / model.repository / "resolve/main" / model.file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    yield publish_model
    server.shutdown()
    server.server_close()


def test_a_model_is_downloaded_once(publish_model):
    hub_path = publish_model(MODEL, CONTENT)
    assert MODEL.read_bytes() == CONTENT
    hub_path.unlink()
    assert MODEL.read_bytes() == CONTENT


def test_a_corrupt_download_is_rejected_and_not_saved(publish_model, tmp_path):
    publish_model(MODEL, CONTENT[:-1])
    with pytest.raises(ModelUnavailable, match="SHA-256"):
        MODEL.read_bytes()
    assert not list(tmp_path.glob("home/models/*"))


def test_a_wrong_file_in_the_models_directory_is_rejected(tmp_path, monkeypatch):
    (tmp_path / MODEL.file_name).write_bytes(b"something else")
    monkeypatch.setenv("FACEROUTE_MODELS", str(tmp_path))
    with pytest.raises(ModelUnavailable, match="SHA-256"):
        MODEL.read_bytes()


def test_a_corrupt_cached_model_is_rebuilt(tmp_path):
    source_path = tmp_path / "model"
    source_path.write_bytes(CONTENT)
    prepare_model(source_path, MODEL.sha256, bytes.upper).write_bytes(b"corrupt")
    assert prepare_model(source_path, MODEL.sha256, bytes.upper).read_bytes() == CONTENT.upper()


def test_the_default_bundle_comes_from_the_hub(publish_model, models, default):
    for model in (YUNET, SFACE):
        publish_model(model, (models / model.file_name).read_bytes())
    assert faceroute.load().bundle.fingerprint == default.bundle.fingerprint


def test_without_the_hub_the_offline_bundle_is_used_and_logged_in_one_line(publish_model, caplog):
    verifier = faceroute.load()
    (line,) = caplog.messages
    assert "offline" in line
    assert "FACEROUTE_MODELS" in line
    assert "\n" not in line
    assert verifier.verify(get_photo_path(5, 1), get_photo_path(5, 2))


def test_a_named_bundle_never_falls_back(publish_model):
    with pytest.raises(ModelUnavailable, match="could not download"):
        faceroute.load("default")


def test_rewritten_sface_computes_what_the_published_one_does(models):
    crop = np.random.default_rng(0).integers(0, 256, (2, 112, 112, 3), np.uint8)
    original_network = Network(serialize_graph(*dequantize_weights(SFACE.read_bytes()), "data", "fc1"))
    np.testing.assert_allclose(Network(prepare_sface(SFACE.read_bytes()))(crop), original_network(crop), atol=1e-4)


@pytest.mark.parametrize("descriptor", [Tiny, SFace])
def test_integer_networks_agree_with_float_ones_also_in_dim_light(default, descriptor):
    faces = [default.probe(load_pixels(subject) // divisor).face for subject in (1, 2) for divisor in (1, 3)]
    float_descriptor = descriptor()
    integer_descriptor = descriptor(int8=True)
    assert min(float_descriptor.describe(face) @ integer_descriptor.describe(face) for face in faces) > 0.975


def test_an_available_execution_provider_is_accepted(monkeypatch):
    monkeypatch.setenv("FACEROUTE_PROVIDERS", "CPUExecutionProvider")
    assert faceroute.load("offline").verify(get_photo_path(5, 1), get_photo_path(5, 2))


def test_an_unavailable_execution_provider_is_rejected_by_name(monkeypatch):
    monkeypatch.setenv("FACEROUTE_PROVIDERS", "AbacusExecutionProvider,CPUExecutionProvider")
    with pytest.raises(InvalidConfig, match="names AbacusExecutionProvider, but"):
        faceroute.load("offline")


def test_the_runtime_writes_no_telemetry_to_the_users_home(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name.startswith("FACEROUTE_")}
    command = [sys.executable, "-m", "faceroute", "quality", "--bundle", "offline", get_photo_path(5)]
    subprocess.run(command, env=environment | {"HOME": str(tmp_path)}, check=True, capture_output=True)
    assert not list(tmp_path.iterdir())

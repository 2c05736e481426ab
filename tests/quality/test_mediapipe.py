"""The extra `mediapipe`, with the model that `fetch_landmarker.py` assembles."""

import re
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import get_photo_path, load_pixels, skip_unavailable

from faceroute import parts
from faceroute.errors import InvalidConfig, ModelUnavailable
from faceroute.quality import landmarker
from faceroute.testing import check_part


@pytest.fixture(scope="module")
def installed_mediapipe(models):
    if not find_spec("mediapipe") or not (models / "face_landmarker.task").exists():
        skip_unavailable("the extra mediapipe or its model is not installed")


@pytest.fixture(scope="module")
def measure_mesh(installed_mediapipe, offline):
    plugin = parts.build("measures", {"part": "mediapipe"})
    return lambda image: dict(zip(plugin.names, plugin.measure(offline.probe(image).face), strict=True))


def test_the_measure_satisfies_the_contract(installed_mediapipe):
    check_part("measures", "mediapipe")


def test_a_horizontal_flip_negates_yaw(measure_mesh):
    assert measure_mesh(load_pixels(1, 6))["mesh_yaw"] > 10
    assert measure_mesh(load_pixels(1, 6)[:, ::-1].copy())["mesh_yaw"] < -10


def test_a_lowered_head_has_negative_pitch(measure_mesh):
    assert measure_mesh(get_photo_path(1, 3))["mesh_pitch"] < -10


def test_closed_eyes_score_lower_than_open_eyes(measure_mesh):
    assert measure_mesh(get_photo_path(26, 6))["eyes_open"] < 0.22 < measure_mesh(get_photo_path(1, 8))["eyes_open"]


def test_the_extra_installs_no_second_opencv(installed_mediapipe):
    assert len({package.name for package in distributions() if package.name.startswith("opencv")}) == 1


def test_the_native_library_has_no_network_code(installed_mediapipe):
    (library,) = Path(find_spec("mediapipe").origin).parent.rglob("libmediapipe.*")
    assert not re.search(rb"getaddrinfo|SSL_connect|play\.googleapis", library.read_bytes())


def test_an_invalid_model_file_is_rejected(installed_mediapipe):
    with pytest.raises(ModelUnavailable, match="not a face landmarker"):
        parts.build("measures", {"part": "mediapipe", "file": str(get_photo_path(1))})


def test_an_unsupported_release_is_rejected(monkeypatch):
    monkeypatch.setattr(landmarker, "SUPPORTED_RELEASE", "0.0")
    with pytest.raises(InvalidConfig, match=r"faceroute\[mediapipe\]"):
        parts.build("measures", {"part": "mediapipe"})

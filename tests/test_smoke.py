"""One test through each dependency. `make test-lowest` runs this file on the oldest supported versions."""

import shutil

import numpy as np
import pytest
from servers import run_server
from support import RELEASED_DIRECTORY, encode_image, get_photo_path, load_pixels, run_cli
from videos import add_rotation_tag, render_standing_subjects, write_video

import faceroute
from faceroute import parts

#: The key of the ORL gallery in `database-2.sqlite`.
MASTER_KEY = "A9qoDhGeCjX8x2EkUyr3AIqMzCvW3_m6LO_7ovAMHwI"


def test_a_shipped_bundle_accepts_a_genuine_probe_and_rejects_an_impostor(verifier):
    assert verifier.verify(get_photo_path(5, 2), get_photo_path(5))
    assert not verifier.verify(get_photo_path(8), get_photo_path(5))


def test_the_strongest_routes_verify_a_jpeg(verifier):
    for route in verifier.routes[-2:]:
        assert verifier.verify(encode_image(load_pixels(5, 2), "JPEG"), get_photo_path(5), route=route)


@pytest.mark.parametrize("name", ["dct", "face_parts", "firefly", "gabor", "hog", "lbp", "statistics", "texture"])
def test_classical_descriptors_give_finite_features(offline, name):
    features = parts.build("descriptors", {"part": name}).describe(offline.probe(get_photo_path(5)).face)
    assert np.isfinite(features).all()
    assert features.any()


def test_a_video_with_a_rotation_tag_is_decoded_upright(offline, tmp_path):
    rotated_frame = np.rot90(render_standing_subjects((5, 2, 320))).copy()
    video_path = write_video(tmp_path / "clip.mp4", [rotated_frame] * 3)
    assert abs(offline.probe(add_rotation_tag(video_path.read_bytes())).quality.roll) < 20


def test_an_old_database_migrates(fresh_home, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)
    path = shutil.copyfile(RELEASED_DIRECTORY / "database-2.sqlite", tmp_path / "old.sqlite")
    with faceroute.open_gallery(path, create=False) as gallery:
        assert len(gallery.subjects()) == 2


def test_the_service_enrols_and_verifies(fresh_home):
    with run_server(fresh_home) as server:
        assert server.send_form("/v1/subjects/ada/photos", photo=get_photo_path(5)).status == 200
        assert server.send_form("/v1/verify", probe=get_photo_path(5, 2), subject="ada")["decision"] == "match"


def test_training_writes_a_usable_bundle(create_dataset, tmp_path):
    result = run_cli("train", create_dataset(1, 8, photos=3), "--bundle", "offline", "--out", tmp_path / "trained")
    assert result.exit_code == 0
    assert faceroute.load(tmp_path / "trained").verify(get_photo_path(25, 2), get_photo_path(25))


def test_evaluation_writes_a_report(create_dataset, tmp_path):
    report_path = tmp_path / "report.html"
    result = run_cli("evaluate", create_dataset(1, 8, photos=3), "--bundle", "offline", "--report", report_path)
    assert result.exit_code == 0
    assert report_path.is_file()

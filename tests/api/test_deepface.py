"""The endpoints that are compatible with DeepFace's API."""

import re

import pytest
from servers import encode_base64
from support import BLANK_IMAGE, compose_scene, encode_image, get_photo_path, load_pixels

GENUINE_PAIR = {"img1": encode_base64(get_photo_path(5, 2)), "img2": encode_base64(get_photo_path(5))}
BLANK_PHOTO = encode_base64(encode_image(BLANK_IMAGE))
IGNORED_OPTIONS = {"model_name": "Facenet", "detector_backend": "opencv", "distance_metric": "cosine", "align": "True"}


@pytest.fixture(scope="module")
def genuine_response(server):
    probe = encode_image(compose_scene((400, 300), (load_pixels(5, 2), 2, 200, 40)))
    return server.send_form("/verify", img1=probe, img2=get_photo_path(5), anti_spoofing="False", **IGNORED_OPTIONS)


def test_a_genuine_pair_is_verified_within_the_distance_threshold(genuine_response):
    assert genuine_response["verified"] is True
    assert 0 <= genuine_response["distance"] <= genuine_response["threshold"]
    assert genuine_response["confidence"] > 50
    assert genuine_response["time"] > 0


def test_an_impostor_pair_exceeds_the_distance_threshold(server):
    probe = "data:image/jpeg;base64," + encode_base64(get_photo_path(9))
    response = server.send_request("/verify", IGNORED_OPTIONS | GENUINE_PAIR | {"img1": probe})
    assert response["verified"] is False
    assert response["distance"] > response["threshold"]
    assert response["confidence"] < 50


def test_the_facial_area_has_the_subjects_right_eye_on_the_left(genuine_response):
    area = genuine_response["facial_areas"]["img1"]
    assert 190 < area["x"] < area["right_eye"][0] < area["left_eye"][0] < area["x"] + area["w"] <= 400


def test_a_photo_without_a_face_is_named_in_the_error(server):
    response = server.send_request("/verify", GENUINE_PAIR | {"img2": BLANK_PHOTO})
    assert response.status == 400
    assert "img2: no face" in response["error"]


def test_anti_spoofing_is_not_ignored(server):
    # These photos are cropped too tightly for the check. If its weights are missing, the error names the model.
    response = server.send_request("/verify", GENUINE_PAIR | {"anti_spoofing": True})
    assert response.status >= 400
    assert re.search("liveness|MiniFASNet", response["error"])


@pytest.mark.parametrize("false_value", [False, "False", 0, ""])
def test_without_enforce_detection_blank_photos_do_not_match(server, false_value):
    fields = {"img1": BLANK_PHOTO, "img2": BLANK_PHOTO, "enforce_detection": false_value}
    response = server.send_request("/verify", fields)
    assert response["verified"] is False
    assert response["distance"] > response["threshold"]

"""Videos, frames and large photos over HTTP, and the OpenAPI document."""

import pytest
from openapi_spec_validator import validate
from PIL import Image
from servers import encode_base64
from support import encode_image, get_photo_path
from videos import encode_video, render_standing_subjects

from faceroute.api.app import create_app

REFERENCE = encode_base64(get_photo_path(22))
EMPTY_FRAME = encode_image(Image.new("L", (16, 16)))


@pytest.fixture
def client(local_gallery):
    client = create_app(local_gallery).test_client()
    client.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {local_gallery.keys.create('application', 'verify')}"
    return client


def test_the_openapi_document_is_valid(server):
    validate(server.document)


def test_a_data_url_may_list_codecs(server):
    recording = encode_video([render_standing_subjects((22, 2, 320))] * 3, "webm", "libvpx", audio_seconds=1)
    probe = "data:video/webm;codecs=vp8,opus;base64," + encode_base64(recording)
    assert server.send_request("/v1/verify", {"probe": probe, "reference": REFERENCE})["decision"] == "match"


def test_a_form_may_repeat_frame_1800_times(server):
    frames = [EMPTY_FRAME] * 1799 + [get_photo_path(22, 2)]
    assert server.send_form("/v1/verify", frame=frames, reference=get_photo_path(22))["decision"] == "match"


@pytest.mark.parametrize(
    ("frame_count", "code", "expected_text"), [(1800, "unreadable_photo", "frame 1 of"), (1801, "bad_request", "1800")]
)
def test_json_frames_as_data_urls_reach_the_decoder_up_to_the_limit(server, frame_count, code, expected_text):
    frames = ["data:image/png;base64,AAAA"] * frame_count
    response = server.send_request("/v1/verify", {"frame": frames, "reference": REFERENCE})
    assert response.status_and_code == (400, code)
    assert expected_text in response["error"]["message"]


def test_each_request_has_a_pixel_budget_for_large_photos(client, monkeypatch):
    monkeypatch.setattr("faceroute.faces.budget.LARGE_PIXELS", 20_000)
    monkeypatch.setattr("faceroute.api.spec.MAX_REQUEST_PIXELS", 50_000)
    large_photo = {"photo": encode_base64(encode_image(Image.new("L", (200, 200))))}
    results = client.post("/v1/quality/batch", json={"items": [large_photo, large_photo, {"photo": REFERENCE}]}).json[
        "results"
    ]
    assert [result.get("error", {}).get("code") for result in results] == [None, "photo_too_large", None]
    assert client.post("/v1/quality", json=large_photo).status_code == 200

"""Every reason has a stable code, in every interface."""

import json

import pytest
from PIL import Image
from support import BLANK_IMAGE, compose_scene, get_photo_path, load_pixels, run_cli

import faceroute

TWO_FACES = compose_scene((320, 160), (load_pixels(1), 1, 30, 20), (load_pixels(2), 1, 190, 20))


@pytest.mark.parametrize(("image", "expected_code"), [(BLANK_IMAGE, "no_face"), (TWO_FACES, "multiple_faces")])
def test_a_retake_has_a_code_for_each_reason(offline, image, expected_code):
    result = offline.verify(image, get_photo_path(1))
    assert result.reason_codes == (expected_code,)
    assert len(result.reasons) == 1


def test_codes_of_both_images_are_in_the_order_of_the_reasons(offline):
    result = offline.verify(TWO_FACES, BLANK_IMAGE)
    assert result.reason_codes == ("multiple_faces", "no_face")
    assert [reason.partition(":")[0] for reason in result.reasons] == ["probe", "reference"]


def test_a_match_has_no_reason_codes(offline):
    assert offline.verify(get_photo_path(1, 2), get_photo_path(1)).reason_codes == ()


def test_a_liveness_failure_has_its_code_and_counts_as_a_failed_attempt(fresh_home):
    with faceroute.open_gallery(bundle="offline") as gallery:
        gallery.enrol("ada", get_photo_path(1))
    with faceroute.open_gallery(liveness=lambda image, box: False) as gallery:
        assert gallery.verify(get_photo_path(1, 2), "ada").reason_codes == ("liveness_failed",)
        assert gallery.subject("ada").failed_attempts == 1


def test_a_search_has_reason_codes(local_gallery):
    local_gallery.enrol("ada", get_photo_path(1))
    assert local_gallery.identify(BLANK_IMAGE).reason_codes == ["no_face"]
    local_gallery.suspend("ada")
    assert local_gallery.identify(get_photo_path(1)).reason_codes == ["subject_suspended"]


def test_the_command_prints_reason_codes_in_json(fresh_home, tmp_path):
    Image.fromarray(BLANK_IMAGE).save(tmp_path / "blank.png")
    output = run_cli("verify", tmp_path / "blank.png", get_photo_path(1), "--bundle", "offline", "--json").stdout
    assert json.loads(output)["reason_codes"] == ["no_face"]

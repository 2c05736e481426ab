"""Photos that are preprocessed before they are scored."""

import json
import math
from itertools import permutations

import cv2
import numpy as np
import pytest
from PIL import Image
from support import BLANK_IMAGE, darken_face, encode_image, get_photo_path, load_pixels, run_cli

from faceroute.quality.documents import DOCUMENT_ADVICE
from faceroute.storage.route_summary import summarize_ledger
from faceroute.testing import check_part

SUBJECTS = (22, 24, 27, 30, 33, 38)
TREATMENTS = ("turn", "straighten", "brighten", "descreen", "recolour", "skip_ghost")


def load_padded_face(subject, photo_number=2):
    """Return a sample photo at twice its size, padded to 320 x 320."""
    enlarged = cv2.resize(load_pixels(subject, photo_number), None, fx=2, fy=2)
    return np.pad(enlarged, ((48, 48), (68, 68)), mode="edge")


def rotate_clockwise(face, degrees):
    return np.array(Image.fromarray(face).rotate(-degrees, Image.Resampling.BILINEAR))


def darken_with_noise(face):
    return (face * 0.13 + np.random.default_rng(0).normal(0, 2.5, face.shape)).clip(0, 255).astype(np.uint8)


def render_id_card(face, ghost=None):
    """Return a tinted card with `face`, fine lines and text, and optionally the faded portrait `ghost`."""
    card = np.full((420, 760), 228.0)
    card[60:380, 20:340] = face
    if ghost is not None:
        card[90:410, 420:740] += 0.7 * (ghost - 228.0)
    card[::9] -= 14
    printed = cv2.putText(card.clip(0, 255).astype(np.uint8), "STAFF PASS 0123456789", (330, 40), 0, 0.8, 0, 2)
    return (printed[..., None] * (0.85, 0.92, 1)).astype(np.uint8)


def compute_box_offset(box):
    """Return the centre of `box` relative to that of a 320 x 320 image, as a complex number."""
    x, y, width, height = box
    return complex(x + width / 2 - 160, y + height / 2 - 160)


TREATABLE_DEGRADATIONS = {
    "sideways": lambda face: np.rot90(face).copy(),
    "upside down": lambda face: face[::-1, ::-1].copy(),
    "roll of 35 degrees": lambda face: rotate_clockwise(face, 35),
    "roll of -130 degrees": lambda face: rotate_clockwise(face, -130),
    "dark and noisy": darken_with_noise,
    "card": render_id_card,
    "rotated card": lambda face: np.rot90(render_id_card(face), 3).copy(),
    "card with a ghost image": lambda face: render_id_card(face, face),
}


@pytest.fixture(scope="module")
def clean_probes(default):
    return [default.probe(get_photo_path(subject)) for subject in SUBJECTS]


@pytest.fixture(scope="module", params=TREATABLE_DEGRADATIONS)
def treated_probes(request, default):
    degrade = TREATABLE_DEGRADATIONS[request.param]
    return [default.probe(degrade(load_padded_face(subject))) for subject in SUBJECTS]


def test_a_treated_photo_matches_only_its_subject_as_probe_and_as_reference(default, treated_probes, clean_probes):
    for probes, references in ((treated_probes, clean_probes), (clean_probes, treated_probes)):
        for index, probe in enumerate(probes):
            matches = [bool(default.verify(probe, reference)) for reference in references]
            assert np.flatnonzero(matches).tolist() == [index]


def test_impostors_with_the_same_treatment_do_not_match(default, treated_probes):
    assert not any(default.verify(*pair) for pair in permutations(treated_probes, 2))


@pytest.mark.parametrize("degrees", [-35, 28, 90, 180, -90])
def test_roll_and_box_refer_to_the_untreated_photo(verifier, degrees):
    upright = verifier.probe(load_padded_face(24))
    rotated = verifier.probe(rotate_clockwise(load_padded_face(24), degrees))
    assert abs(math.remainder(rotated.quality.roll - upright.quality.roll - degrees, 360)) < 8
    expected_offset = compute_box_offset(upright.box) * np.exp(1j * np.radians(degrees))
    assert abs(compute_box_offset(rotated.box) - expected_offset) < 20


@pytest.mark.parametrize("degrees", [35, -45, 135])
def test_a_small_face_with_a_diagonal_roll_is_detected(default, degrees):
    for subject in (5, 12, 31):
        face = np.pad(load_pixels(subject, 6), ((20, 20), (30, 30)), mode="edge")
        assert default.verify(rotate_clockwise(face, degrees), face)


def test_another_subject_is_not_skipped_as_a_ghost_image(default):
    card = render_id_card(load_padded_face(22), load_padded_face(30))
    assert "several faces" in default.probe(card).reasons[0]


def test_treatments_do_not_depend_on_the_reference(verifier):
    sideways = np.rot90(load_padded_face(22))
    genuine = verifier.verify(sideways, verifier.template(get_photo_path(22)))
    impostor = verifier.verify(sideways, verifier.template(get_photo_path(30)))
    assert genuine.treatments[0] == "turn"
    assert genuine.treatments == impostor.treatments
    assert genuine.quality == impostor.quality


def test_a_document_gets_advice_for_documents(default):
    reasons = default.probe(render_id_card(cv2.GaussianBlur(load_padded_face(22), (0, 0), 14))).reasons
    assert reasons
    assert all(reason.endswith(DOCUMENT_ADVICE) for reason in reasons)


def test_a_blank_image_gets_no_advice_for_documents(default):
    assert DOCUMENT_ADVICE not in default.probe(BLANK_IMAGE).reasons[0]


def test_a_sideways_photo_can_be_enrolled(local_gallery):
    local_gallery.enrol("ada", np.rot90(load_padded_face(22, 1)))
    assert local_gallery.verify(get_photo_path(22, 2), "ada")


def test_a_treatment_is_recorded_in_the_ledger(local_gallery):
    local_gallery.enrol("ada", np.rot90(load_padded_face(22, 1)))
    local_gallery.verify(get_photo_path(22, 2), "ada")
    result = local_gallery.verify(np.rot90(load_padded_face(22), 2), "ada")
    assert result
    local_gallery.ledger.record_truth(result.id, same_person=True)
    assert list(local_gallery.audit())[-1]["treatments"] == list(result.treatments)
    summaries = {summary.treatment: summary for summary in summarize_ledger(local_gallery.ledger).treatments}
    assert summaries["turn"].share == 0.5
    assert summaries["turn"].accuracy.rate == 1
    assert "turn" in run_cli("routes").output


def test_evaluate_reports_baselines_with_no_treatment_and_with_every_treatment(create_dataset):
    directory = create_dataset(21, 28, 4)
    for path in directory.glob("*/4.png"):
        subject = int(path.parent.name[1:])
        path.write_bytes(encode_image(np.rot90(load_padded_face(subject, 4))))
    report = json.loads(run_cli("evaluate", directory, "--bundle", "offline", "--json").stdout)
    assert report["systems"]["no treatments"]["fnmr"] >= 0.5
    assert report["systems"]["selector"]["fnmr"] < 0.25
    assert report["systems"]["every treatment"]["fnmr"] < 0.25
    assert report["treatments"]["turn"]["applied"] == 0.25
    assert report["treatments"]["turn"]["accuracy"] > 0.85


@pytest.mark.parametrize("name", TREATMENTS)
def test_a_built_in_treatment_satisfies_the_contract(name):
    check_part("treatments", name)


def test_the_recognisability_of_a_filtered_face_is_discounted(offline):
    probe = offline.probe(darken_face(load_pixels(5, 9)))
    assert "brighten" in probe.treatments
    assert offline.extractor.measure_quality(probe.face).recognisability - probe.recognisability == pytest.approx(0.1)

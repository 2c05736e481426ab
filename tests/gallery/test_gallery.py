"""Enrolment, verification and identification."""

import math
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BLANK_IMAGE, get_photo_path, load_pixels

import faceroute
from faceroute import errors


def test_enrolment_and_erasure_take_effect_immediately_in_another_process(gallery, database):
    probe = get_photo_path(5, 3)
    with faceroute.open_gallery(database) as other:
        assert other.subjects() == []
        assert other.identify(probe).decision == "unknown"

        enrolment = gallery.enrol("ada", [get_photo_path(5, 1), get_photo_path(5, 2)])
        assert other.subjects() == [enrolment.subject] == [other.subject("ada")]
        assert other.verify(probe, "ada")
        assert not other.verify(get_photo_path(6), "ada")
        assert other.identify(probe).subject == "ada"

        gallery.erase("ada")
        assert other.subjects() == []
        assert other.identify(probe).searched == 0
        with pytest.raises(errors.UnknownSubject):
            other.verify(probe, "ada")


def test_an_enrolment_drops_unusable_photos(local_gallery):
    enrolment = local_gallery.enrol("ada", [get_photo_path(5, 1), BLANK_IMAGE, get_photo_path(5, 2)])
    assert (enrolment.added, enrolment.look_alikes) == (2, [])
    assert enrolment.dropped[0].startswith("photo 2: no face")


def test_a_photo_is_stored_once(gallery):
    gallery.enrol("ada", get_photo_path(5, 1))
    enrolment = gallery.enrol("ada", [get_photo_path(5, 1), get_photo_path(5, 2), get_photo_path(5, 2).read_bytes()])
    assert (enrolment.added, enrolment.duplicates, enrolment.subject.photos) == (1, 2, 2)
    assert gallery.enrol("ada", get_photo_path(5, 2)).subject == enrolment.subject


def test_replace_deletes_the_stored_photos(gallery):
    gallery.enrol("ada", [get_photo_path(5, 1), get_photo_path(5, 2)])
    assert gallery.enrol("ada", get_photo_path(5, 3), replace=True).subject.photos == 1
    assert gallery.enrol("ada", get_photo_path(5, 1)).added == 1


@pytest.mark.parametrize(
    ("subject_id", "photos", "replace"),
    [
        ("ada", [get_photo_path(8)], False),
        ("ada", [get_photo_path(5, 2), get_photo_path(8)], False),
        ("ada", [get_photo_path(6)], True),
        ("new", [get_photo_path(7), get_photo_path(6)], False),
    ],
)
def test_a_photo_of_another_subject_is_rejected_and_nothing_changes(local_gallery, subject_id, photos, replace):
    subject = local_gallery.enrol("ada", get_photo_path(5)).subject
    with pytest.raises(errors.DifferentPerson, match=r"s[678]" if subject_id == "new" else r"s[68]"):
        local_gallery.enrol(subject_id, photos, replace)
    assert local_gallery.subjects() == [subject]


def test_one_mismatch_among_several_matching_photos_is_dropped(local_gallery):
    local_gallery.enrol("ada", get_photo_path(5))
    enrolment = local_gallery.enrol("ada", [get_photo_path(6), *(get_photo_path(5, number) for number in (2, 3, 4))])
    assert enrolment.added == 3
    assert enrolment.dropped == [f"{get_photo_path(6)}: it does not match the other photos"]


@pytest.mark.parametrize(
    ("degraded", "expected_message"),
    [
        (cv2.resize(load_pixels(5), None, fx=0.4, fy=0.4), "closer"),
        (cv2.GaussianBlur(load_pixels(5), (0, 0), 1.7), "blurred"),
    ],
    ids=["small", "blurred"],
)
def test_enrolment_is_stricter_than_verification(local_gallery, degraded, expected_message):
    assert local_gallery.verifier.probe(degraded).reasons == ()
    with pytest.raises(errors.NoUsableFace, match=expected_message):
        local_gallery.enrol("ada", degraded)
    assert local_gallery.subjects() == []


def test_an_unreadable_photo_aborts_the_enrolment(local_gallery):
    with pytest.raises(errors.UnreadablePhoto):
        local_gallery.enrol("ada", [get_photo_path(5), b"hello"])
    assert local_gallery.subjects() == []


def test_skip_unreadable_drops_an_unreadable_photo(local_gallery):
    (message,) = local_gallery.enrol("ada", [get_photo_path(5), b"hello"], skip_unreadable=True).dropped
    assert message.startswith("photo 2 is not an image")


def test_a_subject_has_at_most_30_photos(local_gallery):
    noise = np.random.default_rng(0).normal(0, 2, (31, *load_pixels(5).shape))
    photos = list(np.clip(load_pixels(5) + noise, 0, 255).astype(np.uint8))
    assert local_gallery.enrol("ada", photos).dropped == ["photo 31: a subject keeps at most 30 photos"]
    with pytest.raises(errors.TooManyPhotos):
        local_gallery.enrol("ada", get_photo_path(5, 3))


def test_parallel_enrolments_lose_no_photo_and_link_duplicates(gallery):
    subject_ids = ["ada", "ada", "ada", "alias", "bo"]
    photos = [get_photo_path(5, 1), get_photo_path(5, 2), get_photo_path(5, 3), get_photo_path(5, 1), get_photo_path(6)]
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(gallery.enrol, subject_ids, photos))
    subjects = [(subject.id, subject.photos, subject.look_alikes) for subject in gallery.subjects()]
    assert subjects == [("ada", 3, ["alias"]), ("alias", 1, ["ada"]), ("bo", 1, [])]


def test_erasing_a_duplicate_deletes_its_link(gallery):
    gallery.enrol("ada", get_photo_path(5))
    assert gallery.enrol("alias", get_photo_path(5)).look_alikes == ["ada"]
    gallery.erase("alias")
    assert gallery.subject("ada").look_alikes == []


def test_ids_with_special_characters_can_be_read_paginated_and_erased(gallery):
    ids = ["../a/b", "two  spaces", "%2F?#", "'; DROP TABLE subjects; --", "José", "김민준", "=1+1", "x" * 200, "..."]
    probe = gallery.verifier.probe(get_photo_path(5))
    for subject_id in ids:
        gallery.enrol(subject_id, probe)
    assert gallery.subject(unicodedata.normalize("NFD", " José ")).id == "José"
    erased_ids = []
    while page := gallery.subjects(after=erased_ids[-1] if erased_ids else None, limit=4):
        for subject in page:
            gallery.erase(subject.id)
            erased_ids.append(subject.id)
    assert erased_ids == sorted(ids)


def test_an_invalid_id_is_rejected(local_gallery):
    for subject_id in ("", " ", ".", "..", "a\0b", "a\nb", "\ud800", "x" * 201, 7, None):
        with pytest.raises(errors.InvalidSubject):
            local_gallery.enrol(subject_id, get_photo_path(5))


def test_a_listed_id_names_the_same_subject(local_gallery):
    probe = local_gallery.verifier.probe(get_photo_path(5))

    @given(st.text(max_size=210))
    def check_round_trip(text):
        listed_id = None
        with suppress(errors.InvalidSubject):
            listed_id = local_gallery.enrol(text, probe).subject.id
        if listed_id is not None:
            assert local_gallery.subject(listed_id.encode().decode()).id == listed_id
            local_gallery.erase(listed_id)

    check_round_trip()


def test_a_suspended_subject_does_not_match_until_resumed(gallery):
    gallery.enrol("ada", get_photo_path(5))
    assert gallery.suspend("ada").suspended
    with pytest.raises(errors.SubjectSuspended):
        gallery.verify(get_photo_path(5), "ada")
    assert gallery.identify(get_photo_path(5)).decision == "unknown"
    assert not gallery.resume("ada").suspended
    assert gallery.verify(get_photo_path(5), "ada")


def test_a_duplicate_of_a_suspended_subject_is_linked(gallery):
    gallery.enrol("ada", get_photo_path(5))
    gallery.suspend("ada")
    assert gallery.enrol("alias", get_photo_path(5)).look_alikes == ["ada"]


@pytest.fixture
def small_gallery(local_gallery):
    """Subjects 1 to 12 without subject 2, whose erasure moves another subject's row in the index."""
    for subject in range(1, 13):
        local_gallery.enrol(str(subject), get_photo_path(subject))
    local_gallery.erase("2")
    return local_gallery


def test_identification_names_enrolled_subjects_and_no_impostor(small_gallery):
    subject_ids = [small_gallery.identify(np.fliplr(load_pixels(subject))).subject for subject in (1, 2, 12)]
    assert subject_ids == ["1", None, "12"]
    assert not any(small_gallery.identify(get_photo_path(subject)) for subject in range(20, 35))


def test_an_identification_reports_whether_its_threshold_is_extrapolated(small_gallery):
    result = small_gallery.identify(get_photo_path(5))
    assert (result.rate, result.searched, result.extrapolated, result.route) == (1e-3, 11, False, "fusion")
    assert small_gallery.identify(get_photo_path(5), 1e-5).extrapolated
    assert not small_gallery.identify(get_photo_path(5), 1e-200)


def test_identification_without_a_face_is_a_retake(local_gallery):
    local_gallery.enrol("ada", get_photo_path(5))
    result = local_gallery.identify(BLANK_IMAGE)
    assert not result
    assert result.decision == "retake"
    assert result.reasons[0].startswith("probe: no face")


@pytest.mark.parametrize("rate", [0, 1, math.nan])
def test_an_invalid_search_rate_is_rejected(local_gallery, rate):
    with pytest.raises(errors.UnsupportedRate):
        local_gallery.identify(get_photo_path(5), rate)


def test_an_enrolled_photo_scores_as_its_template_does(local_gallery):
    verifier = local_gallery.verifier
    local_gallery.enrol("ada", get_photo_path(7))
    for route in ("tiny", "fusion"):
        actual = local_gallery.verify(get_photo_path(7, 9), "ada", route=route)
        expected = verifier.verify(get_photo_path(7, 9), verifier.template(get_photo_path(7)), route=route)
        assert actual.steps[0].score == pytest.approx(expected.steps[0].score, abs=0.05)


def test_a_liveness_check_applies_to_every_operation(fresh_home):
    photo = get_photo_path(5)
    with faceroute.open_gallery(bundle="offline", liveness=lambda pixels, box: False) as gallery:
        gallery.enrol("ada", photo)
        for result in (gallery.verify(photo, "ada"), gallery.compare(photo, photo), gallery.identify(photo)):
            assert result.decision == "retake"
            assert "liveness" in result.reasons[0]

"""Repeating an import changes nothing, and enrols no erased subject."""

import json
import shutil

import pytest
from support import extract_untreated_probe, get_photo_path, load_pixels, run_cli

from faceroute import errors
from faceroute.quality.gate import ENROLMENT_LIMITS


@pytest.fixture
def import_list(local_gallery, tmp_path):
    """Return a function that imports CSV text whose photos are a.png, a2.png (one subject) and b.png (another)."""
    for name, path in (("a", get_photo_path(5)), ("a2", get_photo_path(5, 2)), ("b", get_photo_path(8))):
        shutil.copy(path, tmp_path / f"{name}.png")

    def import_text(text, *options):
        (tmp_path / "subjects.csv").write_text(text, "utf-8")
        return run_cli("enrol", "--from", tmp_path / "subjects.csv", *options)

    return import_text


def read_state(gallery):
    return gallery.subjects(), list(gallery.audit())


def count_photos(gallery):
    return {subject.id: subject.photos for subject in gallery.subjects()}


@pytest.mark.parametrize("options", [(), ("--replace",)])
def test_a_repeated_import_changes_nothing(local_gallery, import_list, options):
    text = "id,name,photo,team\nE1,Ada,a.png,x\nE1,Ada,a2.png,x\nE2,Bo,b.png,y\n"
    assert import_list(text, *options).exit_code == 0
    state = read_state(local_gallery)
    assert import_list(text, *options).exit_code == 0
    assert read_state(local_gallery) == state


def test_a_photo_is_recognised_whichever_treatments_its_crop_had(local_gallery):
    images = [load_pixels(5, 1), load_pixels(5, 2), load_pixels(5, 3) // 3]
    local_gallery.enrol("ada", [extract_untreated_probe(local_gallery.verifier, image) for image in images])
    assert local_gallery.subject("ada").photos == 3
    repeated = local_gallery.enrol("ada", [*images, load_pixels(5, 4)])
    assert (repeated.added, repeated.duplicates) == (1, 3)


def test_photos_are_recognised_after_a_bundle_migration(local_gallery, models):
    subjects = {str(index): [get_photo_path(index, 1), get_photo_path(index, 2)] for index in (3, 5, 8)}
    for subject_id, paths in subjects.items():
        local_gallery.enrol(subject_id, paths)
    local_gallery.move("default")
    state = read_state(local_gallery)
    for subject_id, paths in subjects.items():
        local_gallery.enrol(subject_id, paths)
    assert read_state(local_gallery) == state


def test_a_repeated_replacement_keeps_a_stored_photo_that_now_fails_a_quality_check(local_gallery, monkeypatch):
    images = [load_pixels(5, 1), load_pixels(5, 2) // 3]
    subject = local_gallery.enrol("ada", images).subject
    monkeypatch.setitem(ENROLMENT_LIMITS, "least_exposure", 0.35)
    repeated = local_gallery.enrol("ada", images, replace=True)
    assert (subject.photos, len(repeated.dropped), repeated.subject) == (2, 1, subject)


def test_a_subject_stored_under_their_name_keeps_it(local_gallery, import_list):
    local_gallery.enrol("Ada Li", get_photo_path(5))
    state = read_state(local_gallery)
    result = import_list("id,name,photo,team\nE1,Ada  Li,a.png,x\n", "--json")
    (outcome,) = json.loads(result.stdout)
    assert (result.exit_code, outcome["subject"], outcome["listed_as"]) == (0, "Ada Li", "E1")
    assert read_state(local_gallery) == state


def test_a_subject_with_the_same_name_is_enrolled_under_the_listed_id(local_gallery, import_list):
    local_gallery.enrol("Ada", get_photo_path(5))
    assert import_list("id,name,photo\nE2,Ada,b.png\nE1,Ada,a.png\n").exit_code == 0
    assert count_photos(local_gallery) == {"Ada": 1, "E2": 1}


@pytest.mark.parametrize(("stored_id", "listed_id"), [("1001", "1001.0"), ("1001.0", "1001"), ("1001.0", "1001.0")])
def test_an_integer_id_written_as_a_decimal_is_the_same_subject(local_gallery, import_list, stored_id, listed_id):
    local_gallery.enrol(stored_id, get_photo_path(5))
    assert import_list(f"id,photo\n{listed_id},a2.png\n").exit_code == 0
    assert count_photos(local_gallery) == {stored_id: 2}


@pytest.mark.parametrize(("stored_id", "listed_id"), [("007", "7"), ("Ada", "ADA"), ("Name", "E1")])
def test_a_similar_id_needs_a_stored_photo_to_be_the_same_subject(local_gallery, import_list, stored_id, listed_id):
    local_gallery.enrol(stored_id, get_photo_path(5))
    result = import_list(f"id,name,photo\n{listed_id},Name,a2.png\n")
    assert result.exit_code == 3
    assert repr(stored_id) in result.output
    assert count_photos(local_gallery) == {stored_id: 1}
    assert import_list(f"id,name,photo\n{listed_id},Name,a.png\n{listed_id},Name,a2.png\n").exit_code == 0
    assert count_photos(local_gallery) == {stored_id: 2}


def test_an_id_in_scientific_notation_stops_the_import(local_gallery, import_list):
    result = import_list("id,photo\nE2,b.png\n1.001E+03,a.png\n")
    assert result.exit_code == 2
    assert "line 3" in result.stderr
    assert local_gallery.subjects() == []


@pytest.mark.parametrize("erased_id", ["17", "17.0", "0017", "Ada Li"])
def test_an_import_stops_before_it_enrols_an_erased_subject(local_gallery, import_list, erased_id):
    text = "id,name,photo\n16,Bo,b.png\n17,Ada Li,a.png\n"
    local_gallery.enrol(erased_id, get_photo_path(5))
    local_gallery.erase(erased_id)
    result = import_list(text)
    assert result.exit_code == 2
    assert repr(erased_id) in result.stderr
    assert "--include-erased" in result.stderr
    assert local_gallery.subjects() == []
    assert import_list(text, "--include-erased").exit_code == 0
    assert import_list(text).exit_code == 0
    assert count_photos(local_gallery) == {"16": 1, "17": 1}


def test_a_directory_with_an_erased_subject_is_not_imported(local_gallery, create_dataset):
    directory = create_dataset(5, 6, photos=1)
    run_cli("enrol", "--from", directory)
    local_gallery.erase("s5")
    assert run_cli("enrol", "--from", directory).exit_code == 2
    assert count_photos(local_gallery) == {"s6": 1}


def test_an_erased_id_can_be_enrolled_explicitly(gallery):
    gallery.enrol("ada", get_photo_path(5))
    gallery.erase("ada")
    with pytest.raises(errors.InvalidSubject, match="erased"):
        gallery.enrol("ada", get_photo_path(5), allow_erased=False)
    assert gallery.enrol("bo", get_photo_path(8), allow_erased=False).added == 1
    assert gallery.enrol("ada", get_photo_path(5)).added == 1
    assert gallery.enrol("ada", get_photo_path(5, 2), allow_erased=False).added == 1


def test_an_erasure_names_the_ids_that_still_show_the_face(local_gallery):
    for subject_id, path in (
        ("ada", get_photo_path(5)),
        ("second", get_photo_path(5, 2)),
        ("third", get_photo_path(5, 3)),
        ("bo", get_photo_path(8)),
    ):
        local_gallery.enrol(subject_id, path)
    assert local_gallery.erase("ada") == ["second", "third"]
    assert "still enrolled as third" in run_cli("subjects", "erase", "second", "--yes").output
    assert local_gallery.erase("bo") == []


def test_escape_characters_in_a_list_do_not_reach_the_terminal(import_list):
    result = import_list("id,photo\nE\x1b[2J,a.png\nE2,\x1b]0;title\x07.png\n")
    assert result.exit_code == 3
    assert not {"\x1b", "\x07"} & set(result.output)

"""Bulk enrolment from CSV files and flat directories."""

import shutil

import pytest
from support import get_photo_path, run_cli

from faceroute import errors

AMBIGUOUS_LIST = "Employee ID,Badge Number,Photo\nE1,77,a.png\n"


@pytest.fixture
def enrol_from_csv(local_gallery, tmp_path):
    """A function that runs `enrol --from` on a CSV file, which may list the photos a.png and b.png."""
    shutil.copy(get_photo_path(5), tmp_path / "a.png")
    shutil.copy(get_photo_path(8), tmp_path / "b.png")

    def run_enrolment(text, *options, encoding="utf-8"):
        (tmp_path / "subjects.csv").write_text(text, encoding)
        return run_cli("enrol", "--from", tmp_path / "subjects.csv", *options)

    return run_enrolment


def list_subject_details(gallery):
    return [(subject.id, subject.name, subject.fields) for subject in gallery.subjects()]


@pytest.mark.parametrize("headings", ["id,name,photo", "Employee ID,Full Name,Photo File", "Staff No.,Name,Image"])
@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig")])
def test_subjects_with_the_same_name_are_enrolled_by_id(enrol_from_csv, local_gallery, headings, delimiter, encoding):
    text = f"{headings},Department\nE1001,Zoë Li,a.png,Sales\nE  2,Zoë Li,b.png,\n"
    enrol_from_csv(text.replace(",", delimiter), encoding=encoding)
    assert list_subject_details(local_gallery) == [("E  2", "Zoë Li", {}), ("E1001", "Zoë Li", {"department": "Sales"})]


def test_an_ambiguous_id_column_is_rejected(enrol_from_csv, local_gallery):
    result = enrol_from_csv(AMBIGUOUS_LIST)
    assert result.exit_code == 2
    assert "--id-column" in result.stderr
    assert list_subject_details(local_gallery) == []


def test_the_id_column_option_resolves_an_ambiguity(enrol_from_csv, local_gallery):
    enrol_from_csv(AMBIGUOUS_LIST, "--id-column", "Badge Number")
    assert list_subject_details(local_gallery) == [("77", None, {"employee_id": "E1"})]


def test_a_flat_directory_uses_file_stems_as_ids(local_gallery, tmp_path):
    directory = tmp_path / "flat"
    directory.mkdir()
    shutil.copy(get_photo_path(5), directory / "E1001.jpg")
    shutil.copy(get_photo_path(8), directory / "j.doe.PNG")
    assert run_cli("enrol", "--from", directory).exit_code == 0
    assert [subject.id for subject in local_gallery.subjects()] == ["E1001", "j.doe"]


@pytest.mark.parametrize("subject_id", ["\u200b", "\u3164 \ufeff", "\u2060\u00ad"])
def test_an_id_of_invisible_characters_is_rejected(local_gallery, subject_id):
    with pytest.raises(errors.InvalidSubject):
        local_gallery.enrol(subject_id, get_photo_path(5))

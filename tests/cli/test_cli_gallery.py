"""The commands that use a gallery."""

import codecs
import csv
import io
import json
import shutil

import pytest
from click.testing import CliRunner
from support import BLANK_IMAGE, encode_image, get_photo_path, run_cli

from faceroute.cli import main

FORMULA_ID = '=HYPERLINK("x","é");@SUM(1)'
GENUINE_PROBE = get_photo_path(5, 3)
IMPOSTOR_PROBE = get_photo_path(6)


def run_json_command(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def get_photo_counts():
    return {subject["id"]: subject["photos"] for subject in run_json_command("subjects", "list")}


def enrol_ada():
    result = run_cli("enrol", "ada", get_photo_path(5, 1), get_photo_path(5, 2), "--bundle", "offline")
    assert result.stdout == "Enrolled ada: 2 photos added\n"


@pytest.fixture
def blank_photo(tmp_path):
    path = tmp_path / "blank.png"
    path.write_bytes(encode_image(BLANK_IMAGE))
    return path


@pytest.fixture
def selected_database(database, monkeypatch):
    """Point the commands at an empty SQLite or PostgreSQL database."""
    monkeypatch.setenv("FACEROUTE_DATABASE_URL", database)


@pytest.fixture
def enrolled_subject(selected_database):
    """Enrol the subject `ada` in each type of database."""
    enrol_ada()


@pytest.fixture
def sqlite_subject(fresh_home):
    """Enrol the subject `ada` in the default SQLite database."""
    enrol_ada()


def test_enrol_exits_with_3_and_lists_an_unusable_photo(selected_database, blank_photo):
    result = run_cli("enrol", "ada", get_photo_path(5, 1), blank_photo, get_photo_path(5, 2), "--bundle", "offline")
    assert result.exit_code == 3
    assert "blank.png: no face" in result.stdout
    assert "2 photos added" in result.stdout


@pytest.mark.parametrize("command", [["identify"], ["verify", "--subject", "ada"]], ids=["identify", "verify"])
def test_the_exit_status_follows_the_decision(enrolled_subject, blank_photo, command):
    exit_statuses = [run_cli(*command, probe).exit_code for probe in (GENUINE_PROBE, IMPOSTOR_PROBE, blank_photo)]
    assert exit_statuses == [0, 1, 3]


def test_unlock_clears_the_failed_attempts(enrolled_subject, blank_photo):
    run_cli("identify", IMPOSTOR_PROBE)
    for probe in (IMPOSTOR_PROBE, blank_photo):
        run_cli("verify", probe, "--subject", "ada")
    assert run_json_command("subjects", "show", "ada")["failed_attempts"] == 1
    run_cli("unlock", "--subject", "ada")
    assert run_json_command("subjects", "show", "ada")["failed_attempts"] == 0


def test_feedback_on_a_subjects_verification_counts_towards_accuracy(enrolled_subject):
    decision_id = run_json_command("verify", GENUINE_PROBE, "--subject", "ada")["id"]
    assert run_cli("feedback", decision_id, "same").exit_code == 0
    assert sum(route["accuracy"]["count"] for route in run_json_command("routes")["routes"]) == 1


def test_a_suspended_subject_cannot_be_verified_until_resumed(enrolled_subject):
    assert "suspended" in run_cli("subjects", "suspend", "ada").stdout
    assert run_cli("verify", GENUINE_PROBE, "--subject", "ada").exit_code == 2
    assert "active" in run_cli("subjects", "resume", "ada").stdout
    assert run_cli("verify", GENUINE_PROBE, "--subject", "ada").exit_code == 0


def test_enroll_with_replace_discards_the_earlier_photos(enrolled_subject):
    assert run_cli("enroll", "ada", get_photo_path(5, 4), "--replace").exit_code == 0
    assert get_photo_counts() == {"ada": 1}
    assert run_cli("identify", get_photo_path(5, 4)).stdout.startswith("identified ada\n")


def test_erase_needs_confirmation(enrolled_subject):
    for user_input in ("", "n\n"):
        result = CliRunner().invoke(main, ["subjects", "erase", "ada"], input=user_input)
        assert result.exit_code == 2
        assert "nobody was erased" in result.stderr
    assert get_photo_counts() == {"ada": 2}
    assert run_cli("subjects", "erase", "ada", "--yes").exit_code == 0
    assert get_photo_counts() == {}


@pytest.fixture
def import_directory(create_dataset):
    """A dataset of subjects s3 to s6 with one input error of each type."""
    directory = create_dataset(3, 6, photos=2)
    (directory / "s3/corrupt.jpg").write_text("not a photo")
    (directory / "s4/blank.png").write_bytes(encode_image(BLANK_IMAGE))
    (directory / "empty").mkdir()
    shutil.copy(get_photo_path(14), directory / "s6/impostor.png")
    shutil.copy(get_photo_path(7), directory / "unlabelled.png")
    shutil.copytree(directory / "s5", directory / "s5_duplicate")
    return directory


@pytest.fixture
def first_import_result(fresh_home, import_directory):
    return run_cli("enrol", "--from", import_directory, "--bundle", "offline")


def test_bulk_enrolment_lists_every_skipped_input(first_import_result):
    assert first_import_result.exit_code == 3
    assert "Enrolling: 5/5" in first_import_result.stderr
    for expected_notice in (
        "corrupt.jpg is not an image",
        "blank.png: no face",
        "impostor.png",
        "unlabelled.png",
        "empty holds no",
        "seems to be enrolled as",
    ):
        assert expected_notice in first_import_result.stdout
    assert first_import_result.stdout.endswith("Enrolled 4 subjects: 8 photos added, 2 subjects refused\n")


def test_a_repeated_enrolment_adds_only_new_photos(first_import_result, import_directory):
    (import_directory / "s6/impostor.png").unlink()
    outcomes = {outcome["subject"]: outcome for outcome in run_json_command("enrol", "--from", import_directory)}
    assert {subject: outcome["added"] for subject, outcome in outcomes.items() if outcome["added"]} == {"s6": 2}
    assert outcomes["s5"]["duplicates"] == 2
    assert outcomes["s5"]["look_alikes"] == ["s5_duplicate"]
    assert run_cli("enrol", "s6", import_directory / "s6").stdout == "Enrolled s6: 0 photos added, 2 already there\n"


def test_bulk_replacement_keeps_the_photos_of_a_subject_with_an_unreadable_file(first_import_result, import_directory):
    (import_directory / "s6/impostor.png").unlink()
    (import_directory / "s3/2.png").write_text("corrupt")
    assert "s3: REFUSED" in run_cli("enrol", "--from", import_directory, "--replace").stdout
    assert get_photo_counts() == dict.fromkeys(["s3", "s4", "s5", "s6", "s5_duplicate"], 2)


@pytest.fixture
def spreadsheet_import_result(fresh_home, tmp_path):
    """The result of enrolling `FORMULA_ID` and `007` from a spreadsheet export that also lists a missing photo."""
    rows = [
        ["Staff"],
        ["Photo", "Name"],
        [get_photo_path(5), FORMULA_ID],
        [get_photo_path(6), "007"],
        ["missing.jpg", "007"],
    ]
    list_path = tmp_path / "subjects.csv"
    with list_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    return run_cli("enrol", "--from", list_path, "--bundle", "offline")


@pytest.fixture
def decision_ids(spreadsheet_import_result):
    """The ids of a match against `FORMULA_ID` and of a non-match against `007`."""
    probe = get_photo_path(5, 2)
    return [run_json_command("verify", probe, "--subject", subject_id)["id"] for subject_id in (FORMULA_ID, "007")]


def read_audit_csv():
    return list(csv.DictReader(io.StringIO(run_cli("audit").stdout_bytes.decode("utf-8-sig"))))


def test_enrolment_from_a_spreadsheet_reports_a_missing_photo(spreadsheet_import_result):
    assert "missing.jpg: No such file" in spreadsheet_import_result.stdout


def test_the_audit_csv_lists_enrolments_and_decisions_in_order(decision_ids):
    assert run_cli("audit").stdout_bytes.startswith(codecs.BOM_UTF8 + b"time,")
    rows = read_audit_csv()
    assert [row["decision"] for row in rows] == ["enrolled", "enrolled", "match", "no_match"]
    assert [row["id"] for row in rows[2:]] == decision_ids
    assert json.loads(rows[2]["steps"])[-1]["outcome"] == "match"


def test_the_audit_escapes_ids_in_csv_but_not_in_json(decision_ids):
    assert [row["subject"] for row in read_audit_csv()[2:]] == ["'" + FORMULA_ID.replace(";", ";'"), "'007"]
    assert [row["subject"] for row in run_json_command("audit")[2:]] == [FORMULA_ID, "007"]


def test_the_audit_filters_by_subject_time_and_key(decision_ids):
    subject_rows = run_json_command("audit", "--subject", "007", "--since", "2020-01-01T08:00+01:00")
    assert [row["id"] for row in subject_rows[1:]] == decision_ids[1:]
    assert run_json_command("audit", "--until", read_audit_csv()[0]["time"]) == []
    assert run_json_command("audit", "--key", "unknown") == []


@pytest.fixture
def backup_path(sqlite_subject, postgres, monkeypatch, tmp_path):
    """A backup of an SQLite gallery. The commands then use an empty PostgreSQL database."""
    path = tmp_path / "backup"
    assert run_cli("backup", path).exit_code == 0
    monkeypatch.setenv("FACEROUTE_DATABASE_URL", postgres)
    return path


def test_a_backup_restores_into_postgresql_only_with_its_master_key(backup_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FACEROUTE_MASTER_KEY", "another key, of more than thirty-two characters")
        assert "master key" in run_cli("restore", backup_path).stderr
    assert run_cli("restore", backup_path).exit_code == 0
    assert run_cli("verify", GENUINE_PROBE, "--subject", "ada").exit_code == 0


def test_restore_rejects_a_database_that_is_not_empty(backup_path):
    assert run_cli("restore", backup_path).exit_code == 0
    assert "not empty" in run_cli("restore", backup_path).stderr


def get_verification_bundles():
    """Return the bundle fingerprints of a verification against a photo and of one against a subject."""
    return {
        run_json_command("verify", GENUINE_PROBE, *reference_arguments)["bundle"]
        for reference_arguments in ([get_photo_path(5)], ["--subject", "ada"])
    }


def test_verify_uses_the_gallerys_bundle_through_a_migration_and_rollback(sqlite_subject, models):
    offline_fingerprint = run_json_command("status")["bundle"]
    assert get_verification_bundles() == {offline_fingerprint}
    status = run_json_command("move", "default")
    assert status["bundle_name"] == "default"
    assert status["previous"] == offline_fingerprint
    assert get_verification_bundles() == {status["bundle"]}
    assert f"1 subject on the bundle offline ({offline_fingerprint})" in run_cli("rollback").stdout


def test_verify_fails_without_the_models_of_the_gallerys_bundle(sqlite_subject, models, monkeypatch, tmp_path):
    assert run_cli("move", "default").exit_code == 0
    monkeypatch.setenv("FACEROUTE_MODELS", str(tmp_path))
    assert run_cli("verify", GENUINE_PROBE, get_photo_path(5)).exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["verify", get_photo_path(5)], "either a REFERENCE"),
        (["verify", get_photo_path(5), get_photo_path(5), "--subject", "ada"], "either a REFERENCE"),
        (["enrol", get_photo_path(5)], "an ID and its photos"),
        (["enrol", get_photo_path(5), get_photo_path(5, 2)], "ID comes first"),
        (["enrol", "--from", get_photo_path(5).parent], "one subdirectory per subject"),
        (["enrol", "ada", get_photo_path(5), "--field", "Sales"], "expected KEY=VALUE"),
        (["unlock"], "pass --subject or --key"),
        (["audit", "--since", "01/02/2027"], "expected an ISO 8601 time"),
        (["restore", "nonexistent"], "No such file"),
        (["status"], "no gallery"),
        (["subjects", "list"], "no gallery"),
        (["identify", get_photo_path(5)], "no gallery"),
        (["refresh"], "no gallery"),
    ],
)
def test_a_usage_error_is_reported_and_creates_no_gallery(fresh_home, arguments, expected_message):
    result = run_cli(*arguments)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
    assert not (fresh_home / "master.key").exists()

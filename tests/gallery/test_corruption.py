"""Corruption is reported and contained, and an unavailable database gives no decision."""

import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from databases import execute_sql
from support import get_photo_path, list_decisions, run_cli

import faceroute
from faceroute import errors
from faceroute.gallery.backup import backup, restore

#: The table, its encrypted column and its row id column; the reported id; and whether it can be repaired.
CORRUPTIONS = [
    (("templates", "sealed", "subject"), "ada", True),
    (("templates", "sealed_sketch", "subject"), "ada", True),
    (("crops", "sealed", "subject"), "ada", False),
    (("subjects", "sealed_id", "number"), "(damaged record 1)", False),
    (("subject_keys", "sealed", "subject"), "(damaged record 1)", False),
]


@pytest.fixture(params=CORRUPTIONS, ids=lambda corruption: ".".join(corruption[0][:2]))
def corruption(request, local_gallery):
    """Flip one bit of the subject "ada", beside the intact "bo". Return the expected id and repairability."""
    (table, column, row_id_column), reported_id, is_repairable = request.param
    local_gallery.enrol("ada", get_photo_path(5))
    local_gallery.enrol("bo", get_photo_path(8))
    database = local_gallery.ledger.database
    ((value,),) = execute_sql(database, f"SELECT {column} FROM faceroute_{table} WHERE {row_id_column} = 1")
    statement = f"UPDATE faceroute_{table} SET {column} = :value WHERE {row_id_column} = 1"
    execute_sql(database, statement, value=value[:-1] + bytes([value[-1] ^ 1]))
    return reported_id, is_repairable


@contextmanager
def simulate_full_disk():
    """Make every write to a file by this process fail."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def assert_unavailable(gallery):
    for method, arguments in (
        (gallery.verify, (get_photo_path(5), "ada")),
        (gallery.identify, (get_photo_path(5),)),
        (gallery.enrol, ("bo", get_photo_path(6))),
        (gallery.erase, ("ada",)),
        (gallery.compare, (get_photo_path(5), get_photo_path(5))),
    ):
        with pytest.raises(errors.StorageUnavailable):
            method(*arguments)


def test_a_corrupt_subject_affects_no_other(corruption):
    with faceroute.open_gallery() as gallery:
        assert gallery.identify(get_photo_path(8, 2)).subject == "bo"
        gallery.enrol("cy", get_photo_path(9))
        assert {"bo", "cy"} <= {subject.id for subject in gallery.subjects()}


def test_a_corrupt_subject_is_reported(local_gallery, corruption, tmp_path):
    assert [(item.subject, item.repairable) for item in local_gallery.check()] == [corruption]
    for command in (["check"], ["status"], ["backup", tmp_path / "backup"]):
        result = run_cli(*command)
        assert result.exit_code == 3
        assert "DAMAGED" in result.stdout


def test_a_corrupt_subject_is_repaired_or_can_be_enrolled_again(local_gallery, corruption):
    _, is_repairable = corruption
    assert run_cli("check", "--repair", "--erase-lost").exit_code == 0
    assert local_gallery.check() == []
    if not is_repairable:
        local_gallery.enrol("ada", get_photo_path(5))
    assert local_gallery.verify(get_photo_path(5, 2), "ada")


def test_a_template_copied_to_another_subject_is_never_scored(local_gallery):
    local_gallery.enrol("impostor", get_photo_path(5))
    local_gallery.enrol("ada", get_photo_path(6))
    statement = "UPDATE faceroute_templates SET sealed = (SELECT sealed FROM faceroute_templates ORDER BY subject)"
    execute_sql(local_gallery.ledger.database, statement)
    with pytest.raises(errors.StorageUnavailable, match="damaged"):
        local_gallery.verify(get_photo_path(5), "ada")
    local_gallery.erase("ada")


def test_a_backup_with_one_flipped_bit_replaces_nothing(local_gallery, tmp_path):
    local_gallery.enrol("ada", get_photo_path(5))
    backup(tmp_path / "backup")
    local_gallery.enrol("bo", get_photo_path(8))
    content = (tmp_path / "backup").read_bytes()
    for offset in (0, 30, len(content) - 1, *np.random.default_rng(0).integers(len(content), size=7)):
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 4
        (tmp_path / "corrupt").write_bytes(corrupt_content)
        with pytest.raises(errors.InvalidBackup):
            restore(tmp_path / "corrupt", replace=True)
    assert [subject.id for subject in local_gallery.subjects()] == ["ada", "bo"]


def test_a_file_that_is_not_a_whole_backup_replaces_nothing(local_gallery, tmp_path):
    backup(tmp_path / "backup")
    local_gallery.enrol("ada", get_photo_path(5))
    (tmp_path / "truncated").write_bytes((tmp_path / "backup").read_bytes()[:500_000])
    (tmp_path / "empty").touch()
    for path in (tmp_path / "truncated", tmp_path / "empty", tmp_path / "missing", get_photo_path(5)):
        with pytest.raises(errors.InvalidBackup):
            restore(path, replace=True)
    assert local_gallery.subject("ada")


def test_no_write_is_acknowledged_once_the_file_is_deleted(local_gallery, fresh_home):
    local_gallery.enrol("ada", get_photo_path(5))
    (fresh_home / "faceroute.sqlite").unlink()
    with pytest.raises(errors.StorageUnavailable, match="deleted"):
        local_gallery.enrol("bo", get_photo_path(8))


def test_a_full_disk_gives_no_decision_until_there_is_space(local_gallery):
    local_gallery.enrol("ada", get_photo_path(5))
    with simulate_full_disk():
        queued_result = local_gallery.compare(get_photo_path(5), get_photo_path(5))
        with pytest.raises(errors.StorageUnavailable):
            local_gallery.ledger.flush()
        assert_unavailable(local_gallery)
    result = local_gallery.verify(get_photo_path(5), "ada")
    assert result
    assert [row["id"] for row in list_decisions(local_gallery)] == [queued_result.id, result.id]
    assert [subject.id for subject in local_gallery.subjects()] == ["ada"]


def test_a_stopped_postgres_gives_no_decision_until_it_starts(postgres, postgres_server, fresh_home):
    with faceroute.open_gallery(postgres, "offline") as gallery:
        gallery.enrol("ada", get_photo_path(5))
        postgres_server.stop()
        try:
            assert_unavailable(gallery)
        finally:
            postgres_server.start()
        assert gallery.verify(get_photo_path(5), "ada")
        assert gallery.enrol("bo", get_photo_path(6)).added == 1


def test_a_frozen_postgres_gives_no_decision_until_it_continues(postgres, postgres_server, fresh_home):
    with faceroute.open_gallery(postgres, "offline") as gallery:
        gallery.enrol("ada", get_photo_path(5))
        with postgres_server.freeze_server(), pytest.raises(errors.StorageUnavailable):
            gallery.verify(get_photo_path(5, 2), "ada")
        assert gallery.verify(get_photo_path(5, 2), "ada")

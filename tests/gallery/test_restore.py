"""A restore never undoes an erasure, a suspension, a revocation or a rotation of the master key."""

import pytest
from databases import execute_sql
from support import get_photo_path, run_cli

import faceroute
from faceroute import errors
from faceroute.gallery import key_rotation
from faceroute.gallery.backup import backup, restore


@pytest.fixture
def create_backup(tmp_path):
    def write_backup(gallery):
        path = tmp_path / f"backup-{len(list(tmp_path.glob('backup-*')))}"
        backup(path, gallery.ledger.database.location)
        return path

    return write_backup


def list_ids(gallery):
    return [subject.id for subject in gallery.subjects()]


def delete_retired_keys(home_directory):
    for path in home_directory.glob("master.key.old-*"):
        path.unlink()


def interrupt_rotation(gallery, monkeypatch):
    def raise_interrupt(completed_count, subject_count):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(key_rotation, "REENCRYPTION_BATCH_SIZE", 1)
        gallery.rotate_master_key(raise_interrupt)
    assert gallery.status().changing_key


def test_decisions_and_their_audit_rows_survive_two_restores(gallery, database, create_backup):
    gallery.enrol("ada", get_photo_path(5))
    gallery.enrol("bo", get_photo_path(8))
    secrets = {name: gallery.keys.create(name, "verify") for name in ("revoked", "valid")}
    erased_decision = gallery.verify(get_photo_path(5, 2), "ada")
    backup_path = create_backup(gallery)
    gallery.erase("ada")
    gallery.suspend("bo")
    gallery.keys.revoke("revoked")
    gallery.ledger.suspend_route(gallery.status().bundle, "tiny", "too many disagreements")
    gallery.rotate_master_key()
    audit_rows = list(gallery.audit())[-4:]
    for _ in range(2):
        report = restore(backup_path, database, replace=True)
        assert (report.erased_subjects, report.suspended_subjects) == (["ada"], ["bo"])
        assert (report.revoked_keys, report.suspended_routes, report.reencrypted) == (["revoked"], ["tiny"], True)
    assert [(subject.id, subject.suspended) for subject in gallery.subjects()] == [("bo", True)]
    assert not gallery.keys.authenticate(secrets["revoked"]) and gallery.keys.authenticate(secrets["valid"])
    assert gallery.ledger.get_suspensions() == {"tiny": "too many disagreements"}
    assert list(gallery.audit())[-6:-2] == audit_rows
    assert erased_decision.id not in [row["id"] for row in gallery.audit()]
    assert gallery.subject_service.select_erased_ids(["ada", "bo"]) == {"ada"}


def test_decisions_survive_the_restore_of_a_backup_that_predates_their_objects(local_gallery, create_backup):
    empty_backup = create_backup(local_gallery)
    local_gallery.enrol("ada", get_photo_path(5))
    local_gallery.enrol("bo", get_photo_path(8))
    for name in ("revoked", "valid"):
        local_gallery.keys.create(name, "verify")
    full_backup = create_backup(local_gallery)
    local_gallery.erase("ada")
    local_gallery.suspend("bo")
    local_gallery.keys.revoke("revoked")
    restore(empty_backup, replace=True)
    restore(full_backup, replace=True)
    assert [(subject.id, subject.suspended) for subject in local_gallery.subjects()] == [("bo", True)]
    assert [key.name for key in local_gallery.keys.list()] == ["valid"]


def test_an_erasure_concerns_only_the_enrolments_before_it(local_gallery, create_backup):
    local_gallery.enrol("ada", get_photo_path(5))
    first_backup = create_backup(local_gallery)
    local_gallery.erase("ada")
    local_gallery.enrol("ada", get_photo_path(8))
    second_backup = create_backup(local_gallery)
    assert restore(first_backup, replace=True).erased_subjects == ["ada"]
    assert restore(second_backup, replace=True).erased_subjects == []
    assert local_gallery.verify(get_photo_path(8, 2), "ada")


def test_replaced_photos_return_and_the_suspension_stays(local_gallery, create_backup):
    local_gallery.enrol("ada", [get_photo_path(5, 1), get_photo_path(5, 2)])
    backup_path = create_backup(local_gallery)
    local_gallery.enrol("ada", get_photo_path(5, 3), replace=True)
    local_gallery.suspend("ada")
    restore(backup_path, replace=True)
    assert [(subject.photos, subject.suspended) for subject in local_gallery.subjects()] == [(2, True)]


def test_a_revoked_key_stays_invalid_when_its_name_is_reused(local_gallery, create_backup):
    revoked_secret = local_gallery.keys.create("door", "verify")
    first_backup = create_backup(local_gallery)
    local_gallery.keys.revoke("door")
    valid_secret = local_gallery.keys.create("door", "verify")
    second_backup = create_backup(local_gallery)
    restore(first_backup, replace=True)
    assert not local_gallery.keys.authenticate(revoked_secret)
    restore(second_backup, replace=True)
    assert local_gallery.keys.authenticate(valid_secret)


@pytest.mark.parametrize("has_common_origin", [False, True])
def test_another_gallery_is_matched_by_id_and_not_by_row_number(
    local_gallery, create_backup, tmp_path, has_common_origin
):
    origin_backup = create_backup(local_gallery)
    restore(origin_backup, replace=True)
    if has_common_origin:
        restore(origin_backup, tmp_path / "other.sqlite")
    with faceroute.open_gallery(tmp_path / "other.sqlite", "offline") as other_gallery:
        for subject_id, orl_subject in (("cy", 9), ("di", 12), ("ada", 5), ("bo", 8)):
            other_gallery.enrol(subject_id, get_photo_path(orl_subject))
        other_gallery.keys.create("door", "verify")
        backup_path = create_backup(other_gallery)
    local_gallery.enrol("ada", get_photo_path(5))
    local_gallery.enrol("bo", get_photo_path(8))
    local_gallery.erase("ada")
    local_gallery.suspend("bo")
    restore(backup_path, replace=True)
    suspension_by_id = {subject.id: subject.suspended for subject in local_gallery.subjects()}
    assert suspension_by_id == {"bo": True, "cy": False, "di": False}
    assert [row["subject"] for row in local_gallery.audit(decision="suspended")] == ["bo"]
    assert [key.name for key in local_gallery.keys.list()] == ["door"]
    assert local_gallery.identify(get_photo_path(9, 2)).searched == 3


@pytest.mark.parametrize("target", ["same", "empty", "unfinished rotation"])
def test_a_restored_gallery_needs_only_the_current_master_key(
    local_gallery, create_backup, fresh_home, monkeypatch, target
):
    for subject_id, orl_subject in (("ada", 5), ("bo", 8), ("erased", 9)):
        local_gallery.enrol(subject_id, get_photo_path(orl_subject))
    local_gallery.erase("erased")
    interrupt_rotation(local_gallery, monkeypatch)
    backup_path = create_backup(local_gallery)
    local_gallery.rotate_master_key()
    if target == "unfinished rotation":
        interrupt_rotation(local_gallery, monkeypatch)
    else:
        local_gallery.rotate_master_key()
    database = fresh_home / "empty.sqlite" if target == "empty" else None
    restore(backup_path, database, replace=target != "empty")
    delete_retired_keys(fresh_home)
    with faceroute.open_gallery(database) as restored:
        assert list_ids(restored) == ["ada", "bo"] and restored.verify(get_photo_path(8, 2), "bo")
        assert restored.check() == [] and not restored.status().changing_key
        assert restored.subject_service.select_erased_ids(["erased"]) == {"erased"}


def test_the_retired_master_key_alone_replaces_nothing(local_gallery, create_backup, fresh_home, monkeypatch):
    backup_path = create_backup(local_gallery)
    retired_secret = (fresh_home / "master.key").read_text()
    local_gallery.enrol("ada", get_photo_path(5))
    local_gallery.rotate_master_key()
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", retired_secret)
    with pytest.raises(errors.MasterKeyError, match="nothing was restored"):
        restore(backup_path, replace=True)
    assert list_ids(local_gallery) == ["ada"]


def test_an_unused_gallery_is_replaced_without_its_master_key(local_gallery, create_backup, tmp_path, monkeypatch):
    local_gallery.enrol("ada", get_photo_path(5))
    with monkeypatch.context() as patch:
        patch.setenv("FACEROUTE_MASTER_KEY", "x" * 44)
        faceroute.open_gallery(tmp_path / "unused.sqlite", "offline").close()
    restore(create_backup(local_gallery), tmp_path / "unused.sqlite", replace=True)
    with faceroute.open_gallery(tmp_path / "unused.sqlite") as restored:
        assert list_ids(restored) == ["ada"]


def test_a_corrupt_subject_is_repaired_and_stays_suspended(local_gallery, create_backup):
    local_gallery.enrol("ada", get_photo_path(5))
    backup_path = create_backup(local_gallery)
    local_gallery.suspend("ada")
    execute_sql(local_gallery.ledger.database, "UPDATE faceroute_subject_keys SET sealed = :zeros", zeros=bytes(5000))
    restore(backup_path, replace=True)
    assert local_gallery.check() == [] and local_gallery.subject("ada").suspended


def test_an_unreadable_database_is_left_unchanged(local_gallery, create_backup, tmp_path):
    content = b"not a database" * 1000
    (tmp_path / "corrupt.sqlite").write_bytes(content)
    with pytest.raises(errors.StorageUnavailable, match="restore into an empty one"):
        restore(create_backup(local_gallery), tmp_path / "corrupt.sqlite", replace=True)
    assert (tmp_path / "corrupt.sqlite").read_bytes() == content


def test_the_command_lists_what_it_applied_again(local_gallery, create_backup):
    local_gallery.enrol("ada", get_photo_path(5))
    local_gallery.keys.create("door", "verify")
    backup_path = create_backup(local_gallery)
    local_gallery.erase("ada")
    local_gallery.keys.revoke("door")
    output = run_cli("restore", backup_path, "--replace").stdout
    assert "Subjects erased again (1): ada\nAPI keys revoked again (1): door\n" in output

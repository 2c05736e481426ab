"""The saved index gives the results of the subjects' own rows, and does not outlive what it copies."""

import random
from contextlib import suppress

import pytest
from databases import execute_sql, read_sqlite_files
from support import get_photo_path

import faceroute
from faceroute import errors
from faceroute.gallery import index
from faceroute.gallery.backup import backup, restore
from faceroute.gallery.store import Store
from faceroute.storage.encryption import KEY_PADDING, KeyRing

ORL_SUBJECTS = (1, 2, 3, 4, 5, 7, 8, 9, 10)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(index, "BLOCK_SIZE", 4)
    monkeypatch.setattr(index, "MIN_UNSAVED_COUNT", 2)


@pytest.fixture
def populated(gallery):
    """Its subjects have the row ids 1 to 9, so the first two blocks are complete and saved."""
    enrol_subjects(gallery)
    gallery.prepare_search()
    assert set(read_blocks(gallery)) == {0, 1}
    return gallery


def enrol_subjects(gallery):
    for orl_subject in ORL_SUBJECTS:
        gallery.enrol(f"s{orl_subject}", get_photo_path(orl_subject))


def read_blocks(gallery):
    return dict(execute_sql(gallery.ledger.database, "SELECT block, sealed FROM faceroute_index_blocks"))


def query_index(gallery):
    """Return the ids that two searches by text find, and those that one search by photo finds."""
    text_matches = [[subject.id for subject in gallery.find(text).subjects] for text in ("", "ada")]
    return text_matches, [candidate.subject for candidate in gallery.candidates(get_photo_path(2, 2), 20)]


def query_index_after_restart(gallery):
    with faceroute.open_gallery(gallery.ledger.database.location) as restarted:
        return query_index(restarted)


def test_a_new_process_decrypts_only_the_subjects_that_are_in_no_block(populated, monkeypatch):
    decrypted_row_ids = []
    original_method = Store.decrypt_subject

    def decrypt_subject(store, row):
        decrypted_row_ids.append(row.row_id)
        return original_method(store, row)

    monkeypatch.setattr(Store, "decrypt_subject", decrypt_subject)
    with faceroute.open_gallery(populated.ledger.database.location) as restarted:
        restarted.prepare_search()
        assert decrypted_row_ids == [8, 9]
        assert query_index(restarted) == query_index(populated)
        assert restarted.identify(get_photo_path(2, 2), rate=0.05).subject == "s2"


def test_after_any_changes_a_new_process_gives_the_results_of_a_running_one(populated):
    generator = random.Random(0)
    changes = [
        lambda number: populated.erase(f"s{number}"),
        lambda number: populated.enrol(f"s{number}", get_photo_path(number, generator.randint(1, 3))),
        lambda number: populated.enrol(f"s{number}", get_photo_path(number), replace=True),
        lambda number: populated.describe(f"s{number}", name=generator.choice(["Ada", "Bo", ""])),
    ]
    for step in range(16):
        with suppress(errors.UnknownSubject, errors.NoUsableFace, errors.DifferentPerson):
            generator.choice(changes)(generator.choice(ORL_SUBJECTS))
        if step % 4 == 3:
            assert query_index_after_restart(populated) == query_index(populated)


@pytest.mark.parametrize("operation", ["erase", "replace"])
def test_deleted_photos_leave_no_byte_in_a_block(fresh_home, local_gallery, operation):
    enrol_subjects(local_gallery)
    ciphertext = read_blocks(local_gallery)[0].removeprefix(KEY_PADDING)
    with faceroute.open_gallery() as other_gallery:
        if operation == "erase":
            other_gallery.erase("s2")
        else:
            other_gallery.enrol("s2", get_photo_path(2, 2), replace=True)
            other_gallery.ledger.database.truncate_wal()
    content = read_sqlite_files(fresh_home)
    assert not any(ciphertext[offset : offset + 24] in content for offset in range(0, len(ciphertext) - 24, 500))


def test_a_block_from_before_an_erasure_cannot_be_saved(populated):
    store = Store(populated.ledger.database, KeyRing())
    state = store.get_state()
    vectors = populated.verifier.probe(get_photo_path(2)).embedding[None]
    stale_block = index.IndexBlock(0, state.active_bundle, state.revision, [(2, "s2", "s2")], vectors)
    populated.erase("s2")
    assert not index.write_block(store, stale_block)
    assert 0 not in read_blocks(populated)


def test_a_corrupt_block_is_rebuilt_and_saved_again(populated):
    statement = "UPDATE faceroute_index_blocks SET sealed = :ciphertext WHERE block = 0"
    execute_sql(populated.ledger.database, statement, ciphertext=read_blocks(populated)[1])
    assert query_index_after_restart(populated) == query_index(populated)
    assert read_blocks(populated)[0] != read_blocks(populated)[1]


@pytest.mark.parametrize("operation", ["rotate", "move"])
def test_a_key_rotation_or_a_move_replaces_every_block(populated, twin_bundle, operation):
    old_blocks = read_blocks(populated)
    if operation == "rotate":
        populated.rotate_master_key()
    else:
        populated.move(twin_bundle)
    new_blocks = read_blocks(populated)
    assert set(new_blocks) >= {0, 1}
    assert set(new_blocks.values()).isdisjoint(old_blocks.values())
    text_matches, photo_matches = query_index(populated)
    assert len(photo_matches) == len(ORL_SUBJECTS)
    assert query_index_after_restart(populated) == (text_matches, photo_matches)


def test_a_restore_deletes_every_block(populated, database, twin_bundle, tmp_path):
    expected = query_index(populated)
    backup(tmp_path / "backup", database)
    populated.move(twin_bundle)
    restore(tmp_path / "backup", database, replace=True)
    assert not read_blocks(populated)
    assert query_index_after_restart(populated) == expected

"""Rotate the master key while the gallery serves. After an interruption, the gallery opens and the rotation resumes."""

import time
from contextlib import suppress

from faceroute.errors import DamagedSubject, MasterKeyError
from faceroute.gallery.erasure import reencrypt_hash_keys
from faceroute.gallery.records import OnProgress
from faceroute.gallery.store import Store
from faceroute.storage.database import BATCH_PAUSE_SECONDS
from faceroute.storage.encryption import MasterKey
from faceroute.storage.repository import Repository

REENCRYPTION_BATCH_SIZE = 200
#: One pass completes an unfinished rotation, one moves to the newest key, and one allows for a concurrent rotation.
MAX_PASS_COUNT = 3


def rotate_master_key(store: Store, progress: OnProgress | None = None) -> None:
    """Encrypt the gallery under the newest key. If it is under that key already, a new one is generated first."""
    for _ in range(MAX_PASS_COUNT):
        new_key = _start_rotation(store)
        _complete_rotation(store, new_key, progress)
        store.database.truncate_wal()
        if new_key.check == store.key_ring.newest.check:
            return
    raise MasterKeyError(f"another process changed the master key during each of {MAX_PASS_COUNT} passes; try again")


def reencrypt_gallery(store: Store, repository: Repository, new_key: MasterKey) -> None:
    """Encrypt the whole gallery under `new_key` in the caller's transaction, which must lock the gallery's row."""
    row_ids = _reencrypt_batch(store, repository, new_key, after_row_id=0)
    while row_ids:
        row_ids = _reencrypt_batch(store, repository, new_key, row_ids[-1])
    _activate_key(store, repository, new_key)


def _start_rotation(store: Store) -> MasterKey:
    """Record the gallery's next master key, and return it."""
    key_ring = store.key_ring
    with store.begin_change() as (repository, state):
        key_ring.reload_keys()
        active_keys = key_ring.get_active_keys(state)
        # A gallery can be under two keys only, so an unfinished rotation is completed first.
        if state.next_key_check:
            return active_keys[0]
        if state.key_check == key_ring.newest.check:
            key_ring.generate_key()
        repository.set_key_checks(state.key_check, key_ring.newest.check)
        return key_ring.newest


def _complete_rotation(store: Store, new_key: MasterKey, progress: OnProgress | None) -> None:
    """Encrypt the subjects' keys under `new_key`, one transaction for each batch, and then activate it."""
    with store.database.connect() as repository:
        subject_count = repository.count_subjects()
    after_row_id = 0
    completed_count = 0
    while True:
        with store.begin_change() as (repository, state):
            if state.next_key_check != new_key.check:  # Another process has finished it, or a backup was restored.
                return
            row_ids = _reencrypt_batch(store, repository, new_key, after_row_id)
            if not row_ids:
                _activate_key(store, repository, new_key)
                repository.insert_event("master_key_changed", None)
                return
        after_row_id = row_ids[-1]
        completed_count += len(row_ids)
        if progress:
            progress(completed_count, max(completed_count, subject_count))
        time.sleep(BATCH_PAUSE_SECONDS)


def _reencrypt_batch(store: Store, repository: Repository, new_key: MasterKey, after_row_id: int) -> list[int]:
    """Encrypt the keys of the next subjects after `after_row_id` under `new_key`, and return their row ids."""
    rows = repository.list_subjects_after(after_row_id, REENCRYPTION_BATCH_SIZE)
    for row in rows:
        with suppress(DamagedSubject):
            id_digest = new_key.compute_id_digest(store.decrypt_subject(row).decrypt_id())
            encrypted_key = new_key.encrypt_subject_key(id_digest, store.key_ring.decrypt_subject_key(row))
            repository.set_subject_key(row.row_id, id_digest, encrypted_key)
    return [row.row_id for row in rows]


def _activate_key(store: Store, repository: Repository, new_key: MasterKey) -> None:
    reencrypt_hash_keys(store, repository, new_key)
    repository.set_key_checks(new_key.check, None)
    # These two are caches under the old key.
    repository.delete_adaptation()
    repository.delete_index_blocks()

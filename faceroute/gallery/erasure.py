"""Erase a subject, and keep a record by which their id is recognised after they are gone.

That record is a keyed hash of the id. It cannot be recomputed once the id is deleted, so its key is a random one that
is encrypted under the master key. A restore merges the keys of two databases, so a gallery can have several.
"""

import hmac
import logging
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from faceroute.errors import DamagedSubject, InvalidSubject, MasterKeyError
from faceroute.gallery.bundle_migration import delete_orphaned_templates
from faceroute.gallery.bundles import delete_fitted_bundles
from faceroute.gallery.index import Index
from faceroute.gallery.store import Store, create_unknown_subject_error, validate_subject_id
from faceroute.runtime.files import expire_cache
from faceroute.storage.encryption import ID_HASH_KEY_LABEL, KEY_BYTES, MasterKey
from faceroute.storage.ledger import complete_erasures
from faceroute.storage.repository import Repository
from faceroute.storage.repository.gallery import GalleryState
from faceroute.storage.repository.restore import ErasureRow, HashKeyRow

logger = logging.getLogger("faceroute")


@dataclass(frozen=True)
class IdHasher:
    hash_keys: list[bytes]

    def compute_hashes(self, subject_id: str) -> list[str]:
        """Return the hexadecimal HMAC of the normalized `subject_id` under each key. New records store the first."""
        with suppress(InvalidSubject):  # Releases before 0.5 accepted ids that have no normal form.
            subject_id = validate_subject_id(subject_id)
        return [hmac.digest(hash_key, subject_id.encode(), "sha256").hex() for hash_key in self.hash_keys]


def erase_subject(store: Store, index: Index, subject: str | int, key_name: str | None) -> None:
    """Delete all data of the id or row id `subject`. None of it is decrypted, so it may be corrupt.

    The first transaction deletes the subject. Further ones delete a long history from the ledger; if they are
    interrupted, the next erasure or any open gallery completes them. For a row id, no hash of the id is recorded.
    Raises `UnknownSubject` unless the subject exists or their erasure was interrupted.
    """
    subject_id = subject if isinstance(subject, str) else None
    with store.begin_change() as (repository, state):
        row_id = subject if isinstance(subject, int) else store.find_row_id(repository, subject)
        rows = [] if row_id is None else repository.list_subjects([row_id])
        row = rows[0] if rows else None
        was_erased = row is None and subject_id is not None and is_erased(store, repository, subject_id)
        is_bundle_deleted = False
        if row:
            record_erasure(store, repository, row.row_id, row.created, subject_id, time.time())
            is_bundle_deleted = delete_subject(repository, state, row.row_id)
            index.delete_saved_block(repository, row.row_id)
            repository.insert_event("erased", key_name, detail=f"subject number {row.row_id}")
    if row:
        index.evict_subject(row.row_id)
    if is_bundle_deleted:
        logger.warning("An erased subject was part of a refreshed bundle, so that bundle is gone. Refresh again.")
    # These steps run for an unknown subject too, so that a second call completes an interrupted one.
    was_pending = complete_erasures(store.database)
    if is_bundle_deleted or was_erased:
        delete_orphaned_templates(store)
    expire_cache()
    store.database.truncate_wal()
    if not (row or (was_erased and was_pending)):
        raise create_unknown_subject_error()


def record_erasure(
    store: Store, repository: Repository, row_id: int, created: float, subject_id: str | None, erasure_time: float
) -> None:
    """Record that the subject `row_id`, enrolled at `created`, is erased, with a hash of `subject_id` if it is given.

    A restore erases this enrolment again, and any other under `subject_id` up to `erasure_time`, in Unix seconds.
    """
    gallery_id = repository.get_state().id
    id_hash = None if subject_id is None else ensure_id_hasher(store, repository).compute_hashes(subject_id)[0]
    erasure_id = f"{gallery_id}/{row_id}/{created!r}"
    repository.insert_erasure(ErasureRow(erasure_id, gallery_id, row_id, created, id_hash, erasure_time))


def delete_subject(repository: Repository, state: GalleryState, row_id: int) -> bool:
    """Delete the subject `row_id`, what was fitted to them, and the first batch of their ledger rows.

    `state` is the gallery's state before this change. Returns whether a refitted bundle was deleted with them.
    """
    # Deleting the subject first waits for any decision that is being stored, and blocks the next.
    repository.delete_subject(row_id, state.revision + 1)
    repository.delete_subject_history(row_id)
    repository.delete_adaptation()
    return delete_fitted_bundles(repository, state, row_id)


def is_erased(store: Store, repository: Repository, subject_id: str) -> bool:
    """Return whether a subject with `subject_id` was erased, and no subject has been enrolled under it since.

    Erasures by releases before 0.7 recorded no hash of the id, and give False. An invalid id raises `InvalidSubject`.
    """
    if store.find_row_id(repository, subject_id) is not None:
        return False
    id_hashes = load_id_hasher(store, repository).compute_hashes(subject_id)
    return bool(id_hashes) and repository.has_erasure(id_hashes)


def select_erased_ids(store: Store, subject_ids: Iterable[str]) -> set[str]:
    """Return those of `subject_ids` for which `is_erased` holds."""
    with store.database.begin_snapshot() as repository:
        hasher = load_id_hasher(store, repository)
        erased_hashes = {erasure.id_hash for erasure in repository.list_erasures()}
        return {
            subject_id
            for subject_id in subject_ids
            if erased_hashes.intersection(hasher.compute_hashes(subject_id))
            and store.find_row_id(repository, subject_id) is None
        }


def load_id_hasher(store: Store, repository: Repository) -> IdHasher:
    """Return a hasher with every stored key that can be decrypted. It has no key before the first erasure."""
    return IdHasher(list(_decrypt_hash_keys(store, repository).values()))


def ensure_id_hasher(store: Store, repository: Repository) -> IdHasher:
    """Return a hasher with at least one key, creating one if necessary. The gallery's row must be locked."""
    hasher = load_id_hasher(store, repository)
    if hasher.hash_keys:
        return hasher
    hash_key = secrets.token_bytes(KEY_BYTES)
    master_key = store.key_ring.get_active_keys(repository.get_state())[0]
    _write_hash_key(repository, secrets.token_hex(16), hash_key, master_key)
    return IdHasher([hash_key])


def reencrypt_hash_keys(store: Store, repository: Repository, master_key: MasterKey) -> None:
    """Encrypt every stored hash key under `master_key`, in the caller's transaction."""
    for key_id, hash_key in _decrypt_hash_keys(store, repository).items():
        _write_hash_key(repository, key_id, hash_key, master_key)


def _write_hash_key(repository: Repository, key_id: str, hash_key: bytes, master_key: MasterKey) -> None:
    encrypted_key = master_key.cipher.encrypt(ID_HASH_KEY_LABEL, hash_key)
    repository.upsert_hash_key(HashKeyRow(key_id, master_key.check, encrypted_key))


def _decrypt_hash_keys(store: Store, repository: Repository) -> dict[str, bytes]:
    hash_keys = {}
    for row in repository.list_hash_keys():
        try:
            cipher = store.key_ring.get_key(row.key_check).cipher
            hash_keys[row.id] = cipher.decrypt(ID_HASH_KEY_LABEL, row.encrypted_key)
        except (DamagedSubject, MasterKeyError):
            logger.warning("The id hash key %s is corrupt; ids erased under it are not recognised.", row.id)
    return hash_keys

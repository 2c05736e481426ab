"""Back up and restore a gallery. A backup is an SQLite file, whatever the source database, and is encrypted alike."""

import hashlib
import os
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from faceroute.errors import InvalidBackup, MasterKeyError, NoGallery, StorageUnavailable
from faceroute.gallery.bundle_migration import delete_orphaned_templates
from faceroute.gallery.erasure import reencrypt_hash_keys
from faceroute.gallery.integrity import check_gallery
from faceroute.gallery.key_rotation import reencrypt_gallery
from faceroute.gallery.records import Corruption
from faceroute.gallery.security_decisions import RestoreReport, apply_security_decisions, read_security_decisions
from faceroute.gallery.store import Store
from faceroute.gallery.upgrade import upgrade_templates
from faceroute.runtime.files import stage_atomic_write
from faceroute.storage.database import Database, Location
from faceroute.storage.encryption import KeyRing
from faceroute.storage.ledger import complete_erasures
from faceroute.storage.repository import Repository

#: A SHA-256 checksum follows the last page of the file, where SQLite does not read.
CHECKSUM_BYTES = 32
MIN_PAGE_BYTES = 512
MAX_CORRUPTIONS_IN_MESSAGE = 5


def backup(path: str | os.PathLike[str], database: Location = None) -> list[Corruption]:
    """Write a consistent snapshot of `database` to the new file `path`, while the gallery serves.

    The master key is not in the backup. Returns the items that are corrupt in the gallery, and so in the backup;
    without the master key it cannot check them. Raises `NoGallery`, or `InvalidBackup` if `path` cannot be created.
    """
    path = Path(path).expanduser()
    if path.exists():
        raise InvalidBackup(f"{path} exists; name a new file")
    try:
        with closing(Database(database)) as source, stage_atomic_write(path) as temporary_path:
            if not _has_gallery(source):
                raise NoGallery("this database holds no gallery to back up")
            corruptions = _write_snapshot(source, temporary_path)
            with temporary_path.open("rb+") as file:
                file.write(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise InvalidBackup(f"{path} cannot be written: {error.strerror}") from error
    return corruptions


def restore(path: str | os.PathLike[str], database: Location = None, replace: bool = False) -> RestoreReport:
    """Load the backup at `path` into an empty `database`, or with `replace`, over whatever `database` holds.

    The erasures, suspensions and revocations in `database` are applied again and their audit rows are kept. The gallery
    ends under the current master key. All of this is one transaction, and the backup is checked before it starts.

    Returns what was applied again. Raises `InvalidBackup` if the backup is corrupt or `database` is not empty,
    `MasterKeyError` if the key of either is missing, and `StorageUnavailable` if `database` cannot be read or written.
    """
    path = Path(path).expanduser()
    with tempfile.TemporaryDirectory() as directory, closing(_open_backup(path, Path(directory, "backup"))) as source:
        source_store = Store(source, KeyRing())
        try:
            source_store.key_ring.get_active_keys(source_store.get_state())
        except MasterKeyError as error:
            raise MasterKeyError(f"{error}. Give the backup's key in FACEROUTE_OLD_MASTER_KEY") from error
        corruptions = check_gallery(source_store)
        # With a correct checksum, the gallery was corrupt before the backup, and its intact part is worth restoring.
        if corruptions and (replace or not _has_checksum(path)):
            descriptions = "; ".join(map(str, corruptions[:MAX_CORRUPTIONS_IN_MESSAGE]))
            raise InvalidBackup(f"{path} is damaged, so nothing was restored ({descriptions})")
        try:
            with closing(Database(database)) as target:
                return _restore_database(source, Store(target, source_store.key_ring), replace)
        except StorageUnavailable as error:
            raise StorageUnavailable(
                f"{error}. If that database is corrupt, restore into an empty one, and then repeat the erasures, "
                "suspensions and revocations made since the backup"
            ) from error


def _has_gallery(database: Database) -> bool:
    with database.connect() as repository:
        return repository.find_state() is not None


def _has_checksum(path: Path) -> bool:
    """Releases before 0.5 wrote no checksum."""
    return path.stat().st_size % MIN_PAGE_BYTES == CHECKSUM_BYTES


def _write_snapshot(source: Database, path: Path) -> list[Corruption]:
    with closing(Database(path)) as copy:
        with copy.begin_transaction() as repository, source.begin_snapshot(long_running=True) as snapshot:
            repository.copy_rows(snapshot)
        complete_erasures(copy)
        copy.truncate_wal()
        with suppress(MasterKeyError):
            return check_gallery(Store(copy, KeyRing()))
    return []


def _open_backup(path: Path, copy_path: Path) -> Database:
    """Verify the backup at `path`, and open a copy of it at `copy_path`, since opening can migrate it."""
    try:
        shutil.copyfile(path, copy_path)
        if _has_checksum(copy_path) and not _strip_checksum(copy_path):
            raise InvalidBackup(f"{path} is damaged: it does not match its checksum. Nothing was restored")
        database = Database(copy_path)
        if _has_gallery(database) and not database.check_integrity(full=False):
            return database
    except (OSError, StorageUnavailable) as error:
        raise InvalidBackup(f"{path} cannot be read as a backup: {getattr(error, 'strerror', error)}") from error
    database.close()
    raise InvalidBackup(f"{path} is damaged, or is not a gallery's backup")


def _strip_checksum(path: Path) -> bool:
    """Remove the checksum from the end of the file `path`, and return whether it was correct."""
    with path.open("rb+") as file:
        content_length = file.seek(-CHECKSUM_BYTES, os.SEEK_END)
        checksum = file.read()
        file.truncate(content_length)
        file.seek(0)
        return hashlib.file_digest(file, "sha256").digest() == checksum


def _restore_database(source: Database, store: Store, replace: bool) -> RestoreReport:
    with store.database.begin_exclusive_transaction() as repository, source.begin_snapshot() as snapshot:
        if not replace and not repository.is_empty():
            raise InvalidBackup("the database is not empty; restore into a new one, or pass --replace")
        report = _replace_gallery(store, repository, snapshot)
    complete_erasures(store.database)
    delete_orphaned_templates(store)
    upgrade_templates(store)
    store.database.truncate_wal()
    return report


def _replace_gallery(store: Store, repository: Repository, snapshot: Repository) -> RestoreReport:
    """Replace the gallery in `store` by the one in the backup's `snapshot`, in the transaction of `repository`."""
    backup_state = snapshot.get_state()
    previous_state = repository.find_state(lock=True)
    master_key = store.key_ring.newest
    previous_deletions = []
    try:
        if previous_state and previous_state.id == backup_state.id:
            # The newest key in this process's environment may be one that the gallery has retired.
            master_key = store.key_ring.get_active_keys(previous_state)[0]
            previous_deletions = repository.list_deletions(after_revision=0)
        elif previous_state and repository.list_hash_keys():
            store.key_ring.get_active_keys(previous_state)  # Without its key, its erasures could not be recognised.
        decisions = read_security_decisions(store, repository)
    except MasterKeyError as error:
        raise MasterKeyError(
            f"nothing was restored, because the gallery to be replaced cannot be decrypted ({error}). Give its current "
            "master key, with the backup's in FACEROUTE_OLD_MASTER_KEY, or restore into an empty database"
        ) from error

    repository.delete_replaceable_rows()
    repository.copy_rows(snapshot)
    # The revision never decreases, so running servers notice the restore, and no row id is used twice.
    repository.set_revision(max(previous_state.revision if previous_state else 0, backup_state.revision))
    known_erasure_ids = {erasure.id for erasure in snapshot.list_erasures()}
    report = apply_security_decisions(store, repository, decisions, backup_state, known_erasure_ids)
    # These rows keep the gallery from moving to a bundle that was fitted to an erased subject.
    repository.merge_deletions(previous_deletions)
    report.reencrypted = backup_state.key_check != master_key.check or backup_state.next_key_check is not None
    if report.reencrypted:
        reencrypt_gallery(store, repository, master_key)
    else:
        reencrypt_hash_keys(store, repository, master_key)
    repository.mark_restored()
    repository.insert_event("restored", None)
    return report

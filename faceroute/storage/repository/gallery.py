"""Queries on the gallery's own row, its bundles, its adaptation and its saved index."""

from typing import NamedTuple

from sqlalchemy import select

from faceroute.errors import StorageUnavailable
from faceroute.storage.repository.base import PrecompiledStatement, Queries, select_fields
from faceroute.storage.schema import adaptation, bundles, gallery, index_blocks


class GalleryState(NamedTuple):
    """The gallery's row. Bundles are given by fingerprint."""

    id: str
    #: The check value of the master key, and during a rotation that of the next one.
    key_check: bytes
    active_bundle: str
    next_key_check: bytes | None = None
    revision: int = 0
    #: The revision of the latest restore.
    restore_revision: int | None = None
    previous_bundle: str | None = None
    #: The target of an unfinished bundle migration.
    target_bundle: str | None = None
    #: The name of the shipped bundle whose models were unavailable when the gallery was created.
    preferred_bundle: str | None = None
    #: JSON.
    attempt_limits: str | None = None

    def was_restored_after(self, revision: int) -> bool:
        """Return whether a restore has replaced the gallery since `revision`."""
        return (self.restore_revision or 0) > revision


class BundleRow(NamedTuple):
    """A stored bundle, without its archive."""

    fingerprint: str
    name: str
    #: The fingerprint of the bundle that it was refitted from.
    base: str | None = None
    #: If it holds parameters fitted to the gallery's subjects, the revision at which they were read.
    fitted_revision: int | None = None
    #: Whether it may have templates that a release before 0.5 wrote.
    needs_upgrade: bool = False


class AdaptationRow(NamedTuple):
    bundle: str
    revision: int
    fitted_subject_count: int
    #: JSON.
    thresholds: str
    encrypted_projections: bytes


class IndexBlockRow(NamedTuple):
    block_id: int
    bundle: str
    revision: int
    ciphertext: bytes


SELECT_STATE = PrecompiledStatement(select_fields(GalleryState, gallery))
LOCK_STATE = PrecompiledStatement(select_fields(GalleryState, gallery).with_for_update())
INCREMENT_REVISION = gallery.update().values(revision=gallery.c.revision + 1)


class GalleryQueries(Queries):
    def find_state(self, lock: bool = False) -> GalleryState | None:
        """Return the gallery's row, or None if the database has no gallery. `lock` blocks every other change."""
        return self._fetch_precompiled(GalleryState, LOCK_STATE if lock else SELECT_STATE)

    def get_state(self, lock: bool = False) -> GalleryState:
        """Return the row of a gallery that is known to exist. `lock` blocks every other change."""
        state = self.find_state(lock)
        if state is None:
            raise StorageUnavailable("the database no longer holds a gallery")
        return state

    def insert_state(self, state: GalleryState) -> None:
        self.connection.execute(gallery.insert(), state._asdict())

    def increment_revision(self) -> None:
        self.connection.execute(INCREMENT_REVISION)

    def set_revision(self, revision: int) -> None:
        self._update_state(revision=revision)

    def mark_restored(self) -> None:
        """Increment the revision, and record it as that of the latest restore."""
        self._update_state(revision=gallery.c.revision + 1, restore_revision=gallery.c.revision + 1)

    def set_attempt_limits(self, limits_json: str) -> None:
        self._update_state(attempt_limits=limits_json)

    def set_health_check_time(self, time: float) -> None:
        self._update_state(health_check_time=time)

    def set_key_checks(self, key_check: bytes, next_key_check: bytes | None) -> None:
        self._update_state(key_check=key_check, next_key_check=next_key_check)

    def set_bundle_roles(self, active: str, previous: str | None, target: str | None) -> None:
        self._update_state(active_bundle=active, previous_bundle=previous, target_bundle=target)

    def clear_preferred_bundle(self) -> None:
        self._update_state(preferred_bundle=None)

    def get_bundles(self) -> dict[str, BundleRow]:
        """Return every stored bundle, by fingerprint."""
        return {row.fingerprint: row for row in self._fetch_all(BundleRow, select_fields(BundleRow, bundles))}

    def find_bundle_archive(self, fingerprint: str) -> bytes | None:
        return self.connection.scalar(select(bundles.c.archive).where(bundles.c.fingerprint == fingerprint))

    def insert_bundle(self, row: BundleRow, archive: bytes) -> None:
        self.connection.execute(bundles.insert(), row._asdict() | {"archive": archive})

    def set_bundle_archive(self, fingerprint: str, archive: bytes) -> None:
        self.connection.execute(bundles.update().where(bundles.c.fingerprint == fingerprint).values(archive=archive))

    def mark_bundle_upgraded(self, fingerprint: str) -> None:
        statement = bundles.update().where(bundles.c.fingerprint == fingerprint)
        self.connection.execute(statement.values(needs_upgrade=False))

    def delete_bundle(self, fingerprint: str) -> None:
        self.connection.execute(bundles.delete().where(bundles.c.fingerprint == fingerprint))

    def find_adaptation_revision(self, fingerprint: str) -> int | None:
        """Return the revision at which the stored adaptation of the bundle `fingerprint` was measured, if any."""
        return self.connection.scalar(select(adaptation.c.revision).where(adaptation.c.bundle == fingerprint))

    def find_adaptation(self, fingerprint: str) -> AdaptationRow | None:
        query = select_fields(AdaptationRow, adaptation).where(adaptation.c.bundle == fingerprint)
        return self._fetch_first(AdaptationRow, query)

    def replace_adaptation(self, row: AdaptationRow) -> None:
        self.delete_adaptation()
        self.connection.execute(adaptation.insert(), row._asdict())

    def delete_adaptation(self) -> None:
        self.connection.execute(adaptation.delete())

    def list_index_block_ids(self, fingerprint: str) -> list[int]:
        query = select(index_blocks.c.block_id).where(index_blocks.c.bundle == fingerprint)
        return list(self.connection.scalars(query))

    def find_index_block(self, block_id: int) -> IndexBlockRow | None:
        query = select_fields(IndexBlockRow, index_blocks).where(index_blocks.c.block_id == block_id)
        return self._fetch_first(IndexBlockRow, query)

    def replace_index_block(self, row: IndexBlockRow) -> None:
        self.delete_index_block(row.block_id)
        self.connection.execute(index_blocks.insert(), row._asdict())

    def delete_index_block(self, block_id: int) -> None:
        self.connection.execute(index_blocks.delete().where(index_blocks.c.block_id == block_id))

    def delete_index_blocks(self) -> None:
        self.connection.execute(index_blocks.delete())

    def _update_state(self, **values: object) -> None:
        self.connection.execute(gallery.update().values(**values))

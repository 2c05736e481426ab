"""Queries that copy a whole database, and those on the records of security decisions, which outlast a restore."""

import json
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Table, literal, select

from faceroute.storage import schema
from faceroute.storage.repository.base import STREAM_BATCH_SIZE, Queries, select_fields
from faceroute.storage.schema import RETAINED_TABLES, api_key_snapshots, erased_subjects, id_hash_keys, suspended_ids


class HashKeyRow(NamedTuple):
    """A key for hashing subject ids, encrypted under the master key with the check value `key_check`."""

    id: str
    key_check: bytes
    encrypted_key: bytes


class ErasureRow(NamedTuple):
    """The record of one erasure. For one by a release before 0.7, `created`, `id_hash` and `time` are None."""

    id: str
    gallery_id: str
    row_id: int
    #: When the subject was enrolled.
    created: float | None
    id_hash: str | None
    time: float | None
    #: For a release before 0.7, the restore after which `row_id` was assigned, if it was the latest one.
    restore_revision: int | None = None


class RestoreQueries(Queries):
    def is_empty(self) -> bool:
        return not any(self._has_rows(select(literal(1)).select_from(table)) for table in _list_data_tables())

    def delete_replaceable_rows(self) -> None:
        """Empty every table except those in `RETAINED_TABLES`."""
        for table in reversed(_list_data_tables()):
            if table not in RETAINED_TABLES:
                self.connection.execute(table.delete())

    def copy_rows(self, source: "RestoreQueries") -> None:
        """Insert all rows of `source`, which must be a snapshot. The saved index is a cache, and is left out."""
        for table in _list_data_tables():
            if table is schema.index_blocks:
                continue
            with source.connection.execute(select(table), execution_options={"yield_per": STREAM_BATCH_SIZE}) as result:
                for batch in result.partitions():
                    rows = [dict(zip(table.c.keys(), row, strict=True)) for row in batch]
                    if table in RETAINED_TABLES:
                        self._insert_missing(table, rows)
                    else:
                        self.connection.execute(table.insert(), rows)

    def list_hash_keys(self) -> list[HashKeyRow]:
        return self._fetch_all(HashKeyRow, select_fields(HashKeyRow, id_hash_keys).order_by(id_hash_keys.c.id))

    def upsert_hash_key(self, row: HashKeyRow) -> None:
        self._upsert_row(id_hash_keys, row._asdict(), ["key_check", "encrypted_key"])

    def list_erasures(self) -> list[ErasureRow]:
        """Return the record of every erasure, the oldest first."""
        return self._fetch_all(ErasureRow, select_fields(ErasureRow, erased_subjects).order_by(erased_subjects.c.time))

    def has_erasure(self, id_hashes: Collection[str]) -> bool:
        """Return whether an erasure was recorded under any of `id_hashes`."""
        return self._has_rows(select(erased_subjects.c.id).where(erased_subjects.c.id_hash.in_(id_hashes)))

    def insert_erasure(self, row: ErasureRow) -> None:
        self._insert_missing(erased_subjects, [row._asdict()])

    def list_suspended_id_hashes(self) -> list[str]:
        return list(self.connection.scalars(select(suspended_ids.c.id_hash)))

    def insert_suspended_id_hashes(self, id_hashes: Collection[str]) -> None:
        self._insert_missing(suspended_ids, [{"id_hash": id_hash} for id_hash in id_hashes])

    def delete_suspended_id_hashes(self, id_hashes: Collection[str]) -> None:
        self.connection.execute(suspended_ids.delete().where(suspended_ids.c.id_hash.in_(id_hashes)))

    def list_api_key_snapshots(self, gallery_id: str, after_revision: int) -> list[list[str]]:
        """Return the hashes of the valid API keys at each migration to format 6 after `after_revision`."""
        query = select(api_key_snapshots.c.hashes).where(
            api_key_snapshots.c.gallery_id == gallery_id, api_key_snapshots.c.revision > after_revision
        )
        return [json.loads(hashes) for hashes in self.connection.scalars(query)]


def _list_data_tables() -> list[Table]:
    """Return all tables but the version table, each after those that it refers to."""
    return [table for table in schema.metadata.sorted_tables if table is not schema.schema_version]

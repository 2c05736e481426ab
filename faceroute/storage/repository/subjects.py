"""Queries on subjects, and on their keys, crops, templates and duplicate links."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    BindParameter,
    Column,
    ColumnElement,
    Select,
    bindparam,
    exists,
    func,
    null,
    or_,
    select,
    true,
    tuple_,
)

from faceroute.storage.repository.base import (
    STREAM_BATCH_SIZE,
    PrecompiledStatement,
    Queries,
    select_fields,
    split_row_ids,
)
from faceroute.storage.schema import (
    bundles,
    crops,
    deletions,
    duplicate_links,
    gallery,
    subject_keys,
    subjects,
    templates,
)


class SubjectRow(NamedTuple):
    """A subject with their encrypted key, and with the state of the gallery that the same statement read."""

    row_id: int
    id_digest: bytes
    encrypted_id: bytes
    encrypted_details: bytes | None
    #: The revision at which the photos, templates or details last changed.
    revision: int
    photo_count: int
    is_suspended: bool
    created: float
    updated: float
    failure_count: int
    failure_expiry: float
    #: Whether the subject has a duplicate link. Most have none, which saves a query.
    has_links: bool
    #: None only in a corrupt database.
    encrypted_key: bytes | None
    active_bundle: str
    gallery_revision: int
    key_check: bytes
    next_key_check: bytes | None
    #: These belong to `active_bundle`. Each is None unless the query's `TemplateColumns` include it.
    encrypted_template: bytes | None
    encrypted_index_vector: bytes | None
    encrypted_probe: bytes | None


class SubjectLockout(NamedTuple):
    """The columns that decide whether a subject may make an attempt."""

    is_suspended: bool
    failure_count: int
    failure_expiry: float


class TemplateRow(NamedTuple):
    """The encrypted fields are None if the bundle can use none of the subject's crops."""

    subject_row_id: int
    bundle: str
    encrypted_template: bytes | None = None
    encrypted_index_vector: bytes | None = None
    encrypted_probe: bytes | None = None


class LinkRow(NamedTuple):
    subject_row_id: int
    other_row_id: int
    is_other_suspended: bool


class RevisionRow(NamedTuple):
    """The revision at which a subject was changed or deleted."""

    row_id: int
    revision: int


#: Which columns of the active bundle's template a query on subjects reads.
TemplateColumns = Literal["none", "template", "index_vector", "template_and_probe"]


def _select_subjects(*template_columns: Column[Any]) -> Select[Any]:
    """Return the SELECT behind every `SubjectRow`. The outer joins make SQLite start from the subjects' indexes."""
    tables = subjects.outerjoin(subject_keys).outerjoin(gallery, true())
    if template_columns:
        is_active = (templates.c.subject_row_id == subjects.c.row_id) & (templates.c.bundle == gallery.c.active_bundle)
        tables = tables.outerjoin(templates, is_active)
    columns: dict[str, ColumnElement[Any]] = {
        **dict(subjects.c.items()),
        **{column.key: column for column in template_columns},
        "has_links": exists().where(duplicate_links.c.subject_row_id == subjects.c.row_id).label("has_links"),
        "encrypted_key": subject_keys.c.encrypted_key,
        "active_bundle": gallery.c.active_bundle,
        "gallery_revision": gallery.c.revision,
        "key_check": gallery.c.key_check,
        "next_key_check": gallery.c.next_key_check,
    }
    fields = [columns[name] if name in columns else null().label(name) for name in SubjectRow._fields]
    return select(*fields).select_from(tables)


_ROW_IDS: BindParameter[list[int]] = bindparam("row_ids", expanding=True)
_HAS_ROW_ID = subjects.c.row_id == bindparam("subject_row_id")
_HAS_DIGEST = subjects.c.id_digest == bindparam("digest")
SELECT_SUBJECTS: dict[TemplateColumns, Select[Any]] = {
    "none": _select_subjects(),
    "template": _select_subjects(templates.c.encrypted_template),
    "index_vector": _select_subjects(templates.c.encrypted_index_vector),
    "template_and_probe": _select_subjects(templates.c.encrypted_template, templates.c.encrypted_probe),
}
SELECT_BY_DIGEST = PrecompiledStatement(SELECT_SUBJECTS["template"].where(_HAS_DIGEST))
SELECT_BY_ROW_IDS = {
    name: PrecompiledStatement(query.where(subjects.c.row_id.in_(_ROW_IDS)).order_by(subjects.c.row_id))
    for name, query in SELECT_SUBJECTS.items()
}
SELECT_ROW_ID = PrecompiledStatement(select(subjects.c.row_id).where(_HAS_DIGEST))
SELECT_REVISION = PrecompiledStatement(select(subjects.c.revision).where(_HAS_ROW_ID))
SELECT_CHANGES = PrecompiledStatement(
    select_fields(RevisionRow, subjects).where(subjects.c.revision > bindparam("after"))
)
SELECT_DELETIONS = PrecompiledStatement(
    select_fields(RevisionRow, deletions).where(deletions.c.revision > bindparam("after"))
)
SELECT_LINKS = PrecompiledStatement(
    select(duplicate_links.c.subject_row_id, duplicate_links.c.other_row_id, subjects.c.is_suspended)
    .join(subjects, subjects.c.row_id == duplicate_links.c.other_row_id)
    .where(duplicate_links.c.subject_row_id.in_(_ROW_IDS))
)
LOCK_SUBJECT = PrecompiledStatement(select_fields(SubjectLockout, subjects).where(_HAS_ROW_ID).with_for_update())
#: The parameters of each execution name the columns to set.
UPDATE_SUBJECT = PrecompiledStatement(subjects.update().where(_HAS_ROW_ID))


class SubjectQueries(Queries):
    def find_subject(self, id_digest: bytes) -> SubjectRow | None:
        """Return the subject with `id_digest` and their template."""
        return self._fetch_precompiled(SubjectRow, SELECT_BY_DIGEST, digest=id_digest)

    def find_row_id(self, id_digest: bytes) -> int | None:
        rows = SELECT_ROW_ID.execute(self.connection, {"digest": id_digest})
        return rows[0][0] if rows else None

    def find_subject_revision(self, row_id: int) -> int | None:
        rows = SELECT_REVISION.execute(self.connection, {"subject_row_id": row_id})
        return rows[0][0] if rows else None

    def list_subjects(self, row_ids: Collection[int], columns: TemplateColumns = "none") -> list[SubjectRow]:
        """Return those of the subjects `row_ids` who exist, by ascending row id."""
        rows: list[SubjectRow] = []
        for batch in split_row_ids(row_ids):
            rows += map(SubjectRow._make, SELECT_BY_ROW_IDS[columns].execute(self.connection, {"row_ids": batch}))
        return rows

    def list_subjects_after(self, row_id: int, limit: int) -> list[SubjectRow]:
        """Return the `limit` subjects who follow `row_id`, by ascending row id."""
        query = SELECT_SUBJECTS["none"].where(subjects.c.row_id > row_id).order_by(subjects.c.row_id).limit(limit)
        return self._fetch_all(SubjectRow, query)

    def stream_subjects(self) -> Iterator[SubjectRow]:
        """Yield every subject, without holding all in memory. It needs a transaction."""
        options = {"yield_per": STREAM_BATCH_SIZE}
        with self.connection.execute(SELECT_SUBJECTS["none"], execution_options=options) as rows:
            yield from map(SubjectRow._make, rows)

    def count_subjects(self) -> int:
        return self._count_subjects(true())

    def count_suspended_subjects(self) -> int:
        return self._count_subjects(subjects.c.is_suspended)

    def has_subjects(self, min_count: int) -> bool:
        """Return whether there are at least `min_count` subjects. It reads no more rows than that."""
        return self._has_rows(select(subjects.c.row_id).offset(min_count - 1))

    def list_row_ids(self, lock: bool = False) -> list[int]:
        """Return the row id of every subject, in ascending order. `lock` locks all of their rows."""
        query = select(subjects.c.row_id).order_by(subjects.c.row_id)
        return list(self.connection.scalars(query.with_for_update() if lock else query))

    def list_suspended_row_ids(self) -> list[int]:
        return self._list_row_ids(subjects.c.is_suspended)

    def list_locked_row_ids(self, min_failure_count: int, min_expiry: float, max_expiry: float) -> list[int]:
        is_current = subjects.c.failure_expiry.between(min_expiry, max_expiry)
        return self._list_row_ids((subjects.c.failure_count >= min_failure_count) & is_current)

    def list_linked_row_ids(self) -> list[int]:
        return list(self.connection.scalars(select(duplicate_links.c.subject_row_id).distinct()))

    def list_latest_distinct_row_ids(self, max_row_id: int, limit: int) -> list[int]:
        """Return the most recently changed subjects up to `max_row_id`, except any linked to an earlier subject."""
        later_duplicates = select(duplicate_links.c.subject_row_id).where(
            duplicate_links.c.other_row_id < duplicate_links.c.subject_row_id
        )
        query = select(subjects.c.row_id).where(
            subjects.c.row_id <= max_row_id, subjects.c.row_id.not_in(later_duplicates)
        )
        return list(self.connection.scalars(query.order_by(subjects.c.revision.desc()).limit(limit)))

    def sample_subjects(self, limit: int) -> list[RevisionRow]:
        """Return the first `limit` subjects by the keyed hash of their ids, an order that no caller can influence."""
        query = select_fields(RevisionRow, subjects).order_by(subjects.c.id_digest).limit(limit)
        return self._fetch_all(RevisionRow, query)

    def list_changes(self, after_revision: int) -> list[RevisionRow]:
        """Return the subjects who were created or changed after `after_revision`."""
        rows = SELECT_CHANGES.execute(self.connection, {"after": after_revision})
        return [RevisionRow._make(row) for row in rows]

    def list_deletions(self, after_revision: int) -> list[RevisionRow]:
        """Return the subjects who were deleted after `after_revision`."""
        rows = SELECT_DELETIONS.execute(self.connection, {"after": after_revision})
        return [RevisionRow._make(row) for row in rows]

    def insert_subject(
        self, row_id: int, id_digest: bytes, encrypted_id: bytes, encrypted_key: bytes, created: float
    ) -> None:
        """Insert a subject without photos."""
        subject = {
            "row_id": row_id,
            "id_digest": id_digest,
            "encrypted_id": encrypted_id,
            "revision": row_id,
            "photo_count": 0,
            "is_suspended": False,
            "created": created,
            "updated": created,
            "failure_count": 0,
            "failure_expiry": 0,
        }
        self.connection.execute(subjects.insert(), subject)
        self.connection.execute(subject_keys.insert(), {"subject_row_id": row_id, "encrypted_key": encrypted_key})

    def lock_subject(self, row_id: int) -> SubjectLockout | None:
        """Lock the subject's row, and return their lockout state, or None if they do not exist."""
        return self._fetch_precompiled(SubjectLockout, LOCK_SUBJECT, subject_row_id=row_id)

    def set_subject_failures(self, row_id: int, failure_count: int, expiry: float) -> None:
        self._update_subject(row_id, failure_count=failure_count, failure_expiry=expiry)

    def set_suspended(self, row_id: int, is_suspended: bool) -> None:
        self._update_subject(row_id, is_suspended=is_suspended)

    def set_details(self, row_id: int, encrypted_details: bytes, revision: int) -> None:
        self._update_subject(row_id, encrypted_details=encrypted_details, revision=revision)

    def set_photo_count(self, row_id: int, photo_count: int, revision: int, updated: float) -> None:
        self._update_subject(row_id, photo_count=photo_count, revision=revision, updated=updated)

    def set_subject_revision(self, row_id: int, revision: int) -> None:
        self._update_subject(row_id, revision=revision)

    def set_subject_key(self, row_id: int, id_digest: bytes, encrypted_key: bytes) -> None:
        """Set the two values that depend on the master key."""
        self._update_subject(row_id, id_digest=id_digest)
        statement = subject_keys.update().where(subject_keys.c.subject_row_id == row_id)
        self.connection.execute(statement, {"encrypted_key": encrypted_key})

    def delete_subject(self, row_id: int, revision: int) -> None:
        """Delete the subject and every row that refers to them by a foreign key, as of `revision`."""
        self.connection.execute(subjects.delete().where(subjects.c.row_id == row_id))
        self.connection.execute(deletions.insert(), {"row_id": row_id, "revision": revision})

    def merge_deletions(self, rows: Sequence[RevisionRow]) -> None:
        """Add `rows` to the recorded deletions, and remove the record of any subject who exists."""
        self._insert_missing(deletions, [row._asdict() for row in rows])
        self.connection.execute(deletions.delete().where(deletions.c.row_id.in_(select(subjects.c.row_id))))

    def list_crops(self, row_id: int) -> list[bytes]:
        """Return the subject's encrypted crops, in the order of enrolment."""
        query = select(crops.c.encrypted_crop).where(crops.c.subject_row_id == row_id).order_by(crops.c.position)
        return list(self.connection.scalars(query))

    def insert_crops(self, row_id: int, first_position: int, encrypted_crops: Sequence[bytes]) -> None:
        rows = [
            {"subject_row_id": row_id, "position": position, "encrypted_crop": crop}
            for position, crop in enumerate(encrypted_crops, first_position)
        ]
        if rows:
            self.connection.execute(crops.insert(), rows)

    def delete_crops(self, row_id: int) -> None:
        self.connection.execute(crops.delete().where(crops.c.subject_row_id == row_id))

    def list_templates(self, row_id: int) -> list[TemplateRow]:
        """Return the subject's templates for all bundles."""
        query = select_fields(TemplateRow, templates).where(templates.c.subject_row_id == row_id)
        return self._fetch_all(TemplateRow, query)

    def insert_templates(self, rows: Sequence[TemplateRow]) -> None:
        self.connection.execute(templates.insert(), [row._asdict() for row in rows])

    def delete_templates(self, row_id: int, fingerprints: Collection[str] | None = None) -> None:
        """Delete the subject's templates for the bundles `fingerprints`, or by default for all bundles."""
        statement = templates.delete().where(templates.c.subject_row_id == row_id)
        if fingerprints is not None:
            statement = statement.where(templates.c.bundle.in_(fingerprints))
        self.connection.execute(statement)

    def set_missing_probe(self, row_id: int, fingerprint: str, encrypted_probe: bytes) -> None:
        """Store `encrypted_probe` with the subject's template for the bundle `fingerprint`, unless it has one."""
        statement = templates.update().where(
            templates.c.subject_row_id == row_id,
            templates.c.bundle == fingerprint,
            templates.c.encrypted_probe.is_(None),
        )
        self.connection.execute(statement, {"encrypted_probe": encrypted_probe})

    def list_pending_row_ids(self, fingerprint: str) -> list[int]:
        """Return the subjects who have no template row for the bundle `fingerprint`."""
        return self._list_row_ids(_build_pending_condition(fingerprint))

    def count_pending_subjects(self, fingerprint: str) -> int:
        """Return the number of subjects who have no template row for the bundle `fingerprint`."""
        return self._count_subjects(_build_pending_condition(fingerprint))

    def list_unusable_row_ids(self, fingerprint: str) -> list[int]:
        """Return the subjects of whom the bundle `fingerprint` can use no crop."""
        query = select(templates.c.subject_row_id).where(
            templates.c.bundle == fingerprint, templates.c.encrypted_index_vector.is_(None)
        )
        return list(self.connection.scalars(query))

    def has_orphaned_templates(self) -> bool:
        """Return whether any template belongs to a bundle that is no longer stored."""
        return self._has_rows(_select_orphaned_templates())

    def delete_orphaned_templates(self, limit: int) -> None:
        primary_key = tuple_(templates.c.subject_row_id, templates.c.bundle)
        self.connection.execute(templates.delete().where(primary_key.in_(_select_orphaned_templates().limit(limit))))

    def list_links(self, row_ids: Collection[int]) -> list[LinkRow]:
        """Return the duplicate links that start at any of the subjects `row_ids`."""
        rows: list[LinkRow] = []
        for batch in split_row_ids(row_ids):
            rows += map(LinkRow._make, SELECT_LINKS.execute(self.connection, {"row_ids": batch}))
        return rows

    def insert_links(self, row_id: int, other_row_ids: Collection[int]) -> None:
        """Link the subject `row_id` to each of `other_row_ids` but itself, in both directions."""
        rows = []
        for other_row_id in set(other_row_ids) - {row_id}:
            rows.append({"subject_row_id": row_id, "other_row_id": other_row_id})
            rows.append({"subject_row_id": other_row_id, "other_row_id": row_id})
        self._insert_missing(duplicate_links, rows)

    def delete_links(self, row_id: int) -> None:
        condition = or_(duplicate_links.c.subject_row_id == row_id, duplicate_links.c.other_row_id == row_id)
        self.connection.execute(duplicate_links.delete().where(condition))

    def _list_row_ids(self, condition: ColumnElement[bool]) -> list[int]:
        return list(self.connection.scalars(select(subjects.c.row_id).where(condition)))

    def _count_subjects(self, condition: ColumnElement[bool]) -> int:
        return self.connection.execute(select(func.count()).select_from(subjects).where(condition)).scalar_one()

    def _update_subject(self, row_id: int, **values: object) -> None:
        UPDATE_SUBJECT.execute(self.connection, {"subject_row_id": row_id, **values})


def _build_pending_condition(fingerprint: str) -> ColumnElement[bool]:
    query = select(templates.c.bundle).where(
        templates.c.subject_row_id == subjects.c.row_id, templates.c.bundle == fingerprint
    )
    return ~query.exists()


def _select_orphaned_templates() -> Select[Any]:
    query = select(templates.c.subject_row_id, templates.c.bundle).correlate(None)
    return query.where(templates.c.bundle.not_in(select(bundles.c.fingerprint)))

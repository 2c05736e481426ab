"""Read, change and erase enrolled subjects."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from faceroute.errors import DamagedSubject, Error, InvalidConfig
from faceroute.gallery.active_bundle import BundleCache
from faceroute.gallery.duplicates import find_stored_duplicates
from faceroute.gallery.erasure import erase_subject, load_id_hasher, select_erased_ids
from faceroute.gallery.records import Found, Subject, SubjectState
from faceroute.gallery.search import Searcher
from faceroute.gallery.store import (
    MAX_RETRY_COUNT,
    ConcurrentChange,
    Store,
    SubjectDetails,
    create_unknown_subject_error,
    validate_details,
)
from faceroute.gallery.verification import Lockout
from faceroute.storage.repository import Repository
from faceroute.storage.repository.subjects import SubjectRow

READ_BATCH_SIZE = 1000


@dataclass(frozen=True)
class SubjectService:
    """Implements the methods of `Gallery` that read or change subjects without new photos.

    `key_name` is the API key that the ledger names for a change.
    """

    store: Store
    bundles: BundleCache
    lockout: Lockout
    searcher: Searcher

    def get_subject(self, subject_id: str) -> Subject:
        with self.store.database.connect() as repository:
            row_id = self.store.get_row_id(repository, subject_id)
        return self.load_subject(row_id)

    def load_subject(self, row_id: int) -> Subject:
        with self.store.database.begin_snapshot() as repository:
            subjects = self._load_subjects(repository, [row_id])
        if not subjects:
            raise create_unknown_subject_error()
        return subjects[0]

    def find_subjects(self, text: str, state: SubjectState | None, after_id: str, limit: int) -> Found:
        if state not in (None, *get_args(SubjectState)):
            raise InvalidConfig(f"state must be one of {', '.join(get_args(SubjectState))}, got {state!r}")
        with self.store.database.begin_snapshot() as repository:
            row_ids = set(self._list_row_ids(repository, state)) if state else None
            page, total = self.searcher.index.find_by_text(repository, text, row_ids, after_id, limit)
            subjects = []
            for start in range(0, len(page), READ_BATCH_SIZE):
                subjects += self._load_subjects(repository, page[start : start + READ_BATCH_SIZE])
        return Found(sorted(subjects, key=lambda subject: subject.id), total)

    def update_details(
        self, subject_id: str, name: str | None, fields: Mapping[str, str], key_name: str | None
    ) -> None:
        """Set `name` unless it is None, and merge `fields` into the stored ones."""
        with self.store.begin_change() as (repository, state):
            record = self.store.get_subject(repository, subject_id)
            old_details = record.decrypt_details()
            details = validate_details(old_details.name if name is None else name, {**old_details.fields, **fields})
            if details != old_details:
                repository.set_details(record.row.row_id, record.encrypt_details(details), state.revision + 1)
                repository.insert_event("described", key_name, record.row.row_id)

    def suspend_subject(self, subject_id: str, key_name: str | None) -> None:
        with self.store.database.begin_transaction() as repository:
            row_id = self._lock_subject(repository, subject_id)
            repository.set_suspended(row_id, True)
            repository.insert_event("suspended", key_name, row_id)

    def resume_subject(self, subject_id: str, key_name: str | None) -> None:
        with self.store.database.begin_transaction() as repository:
            row_id = self._lock_subject(repository, subject_id)
            repository.set_suspended(row_id, False)
            # Otherwise a later restore would suspend the id again.
            repository.delete_suspended_id_hashes(load_id_hasher(self.store, repository).compute_hashes(subject_id))
            repository.insert_event("resumed", key_name, row_id)

    def clear_attempts(self, subject_id: str, key_name: str | None) -> None:
        with self.store.database.begin_transaction() as repository:
            row_id = self._lock_subject(repository, subject_id)
            repository.set_subject_failures(row_id, 0, 0)
            repository.insert_event("unlocked", key_name, row_id)

    def erase_subject(self, subject_id: str, key_name: str | None) -> list[str]:
        """Erase `subject_id`, and return the sorted ids that show the same face and remain enrolled."""
        duplicate_ids = self._find_duplicate_ids(subject_id)
        try:
            erase_subject(self.store, self.searcher.index, subject_id, key_name)
        finally:
            # What was fitted to the subject must leave this process's memory too.
            self.bundles.evict_refitted_bundle()
        return duplicate_ids

    def select_erased_ids(self, subject_ids: Iterable[str]) -> set[str]:
        """Return those of `subject_ids` that were erased, by release 0.7 or later, and not enrolled again."""
        return select_erased_ids(self.store, subject_ids)

    def _lock_subject(self, repository: Repository, subject_id: str) -> int:
        row_id = self.store.get_row_id(repository, subject_id)
        if not repository.lock_subject(row_id):
            raise create_unknown_subject_error()
        return row_id

    def _list_row_ids(self, repository: Repository, state: SubjectState) -> list[int]:
        if state == "suspended":
            return repository.list_suspended_row_ids()
        if state == "enrolled_twice":
            return repository.list_linked_row_ids()
        limits = self.lockout.limits
        now = time.time()
        return repository.list_locked_row_ids(limits.per_subject, now, now + limits.max_expiry_seconds)

    def _load_subjects(self, repository: Repository, row_ids: Sequence[int]) -> list[Subject]:
        rows = repository.list_subjects(row_ids, "index_vector")
        links = repository.list_links([row.row_id for row in rows if row.has_links])
        linked_rows = repository.list_subjects({link.other_row_id for link in links})
        ids_by_row_id = {row.row_id: self.store.get_display_id(row) for row in linked_rows}
        linked_ids = defaultdict[int, list[str]](list)
        for link in links:
            linked_ids[link.subject_row_id].append(ids_by_row_id[link.other_row_id])
        return [self._to_subject(row, sorted(linked_ids[row.row_id])) for row in rows]

    def _to_subject(self, row: SubjectRow, linked_ids: list[str]) -> Subject:
        try:
            record = self.store.decrypt_subject(row)
            record.decrypt_index_vector()
            subject_id = record.decrypt_id()
            details = record.decrypt_details()
            is_corrupt = False
        except DamagedSubject:
            subject_id = self.store.get_display_id(row)
            details = SubjectDetails(None, {})
            is_corrupt = True
        failure_count = self.lockout.count_failures(row)
        return Subject(
            id=subject_id,
            photos=row.photo_count,
            suspended=row.is_suspended,
            created=row.created,
            updated=row.updated,
            failed_attempts=failure_count,
            locked_until=row.failure_expiry if failure_count >= self.lockout.limits.per_subject else None,
            look_alikes=linked_ids,
            needs_photos=row.encrypted_index_vector is None,
            name=details.name,
            fields=details.fields,
            damaged=is_corrupt,
        )

    def _find_duplicate_ids(self, subject_id: str) -> list[str]:
        """Return the ids that are linked to `subject_id`, and the duplicates that earlier releases left unlinked."""
        with self.store.database.connect() as repository:
            row_id = self.store.find_row_id(repository, subject_id)
        if row_id is None:
            return []
        row_ids = set[int]()
        # An erasure must not depend on the bundle or its models. Without them, only the stored links are reported.
        with suppress(Error):
            row_ids = self._search_duplicates(row_id)
        with self.store.database.begin_snapshot() as repository:
            row_ids |= {link.other_row_id for link in repository.list_links([row_id])}
            rows = repository.list_subjects(row_ids - {row_id})
        return sorted(self.store.get_display_id(row) for row in rows)

    def _search_duplicates(self, row_id: int) -> set[int]:
        for _ in range(MAX_RETRY_COUNT):
            with suppress(ConcurrentChange):
                verifier = self.bundles.get_search_verifier()
                return find_stored_duplicates(self.searcher, verifier.bundle, verifier.extractor, row_id)
        return set()

"""Validate subject ids, look subjects up by them, and decrypt their rows."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from faceroute.bundle.model import Bundle
from faceroute.errors import DamagedSubject, InvalidSubject, StorageUnavailable, UnknownSubject
from faceroute.pipeline.template import Template
from faceroute.storage.database import Database
from faceroute.storage.encryption import (
    CROP_LABEL,
    DETAILS_LABEL,
    INDEX_VECTOR_LABEL,
    PROBE_LABEL,
    SUBJECT_ID_LABEL,
    TEMPLATE_LABEL,
    Cipher,
    KeyRing,
)
from faceroute.storage.repository import Repository
from faceroute.storage.repository.gallery import GalleryState
from faceroute.storage.repository.subjects import SubjectRow

MAX_ID_LENGTH = 200
MAX_FIELDS = 20
MAX_LOOKUP_COUNT = 10
#: Of concurrent changes to one subject, at least one succeeds in each round, so this many can overlap.
MAX_RETRY_COUNT = 64
#: Characters that render as blank although their Unicode category is a letter or a symbol.
BLANK_CHARACTERS = "\u115f\u1160\u2800\u3164\uffa0"
#: The Unicode categories of control characters, surrogates, and line and paragraph separators.
UNPRINTABLE_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
#: An emoji can end in a variation selector or a tag from this code point on, which is part of it.
FIRST_TAG_CODE_POINT = 0xE0000
# The keys of the stored JSON of a subject's details.
NAME_KEY = "name"
FIELDS_KEY = "fields"


class ConcurrentChange(Exception):
    """The active bundle or the subject changed during an operation that depends on them. The operation is retried."""


class SubjectDetails(NamedTuple):
    """A subject's display name and free-form fields."""

    name: str | None
    fields: dict[str, str]


@dataclass(frozen=True)
class SubjectRecord:
    """A subject's row, with the cipher of their key. Decrypting a corrupt value raises `DamagedSubject`."""

    row: SubjectRow
    cipher: Cipher

    def decrypt_id(self) -> str:
        return self.cipher.decrypt(SUBJECT_ID_LABEL, self.row.encrypted_id).decode()

    def decrypt_details(self) -> SubjectDetails:
        if not self.row.encrypted_details:
            return SubjectDetails(None, {})
        details = json.loads(self.cipher.decrypt(DETAILS_LABEL, self.row.encrypted_details))
        return SubjectDetails(details[NAME_KEY], details[FIELDS_KEY])

    def encrypt_details(self, details: SubjectDetails) -> bytes:
        content = json.dumps({NAME_KEY: details.name, FIELDS_KEY: details.fields})
        return self.cipher.encrypt(DETAILS_LABEL, content.encode())

    def decrypt_template(self, bundle: Bundle) -> Template | None:
        """Return the template for `bundle`, or None if it can use none of the subject's crops.

        Raises `ConcurrentChange` unless `bundle` was the active one when the row was read.
        """
        if self.row.active_bundle != bundle.fingerprint:
            raise ConcurrentChange
        content = self._decrypt_for_bundle(TEMPLATE_LABEL, self.row.encrypted_template)
        return None if content is None else Template.from_bytes(content, bundle)

    def decrypt_index_vector(self) -> bytes | None:
        return self._decrypt_for_bundle(INDEX_VECTOR_LABEL, self.row.encrypted_index_vector)

    def decrypt_probe(self) -> bytes | None:
        # Releases 0.5 and 0.6 stored an empty value if they could not make a missing probe.
        return self._decrypt_for_bundle(PROBE_LABEL, self.row.encrypted_probe or None)

    def _decrypt_for_bundle(self, label: str, ciphertext: bytes | None) -> bytes | None:
        if ciphertext is None:
            return None
        return self.cipher.decrypt(label.format(fingerprint=self.row.active_bundle), ciphertext)


@dataclass(frozen=True)
class Store:
    """A gallery's database, together with the master keys that decrypt it."""

    database: Database
    key_ring: KeyRing

    def get_state(self) -> GalleryState:
        with self.database.connect() as repository:
            return repository.get_state()

    @contextmanager
    def begin_change(self) -> Iterator[tuple[Repository, GalleryState]]:
        """Yield a durable transaction that no other change overlaps, and the gallery's state before it.

        The revision of this change is that of the state plus one.
        """
        with self.database.begin_transaction() as repository:
            yield repository, repository.get_state(lock=True)
            repository.increment_revision()

    def find_row_id(self, repository: Repository, subject_id: str, state: GalleryState | None = None) -> int | None:
        """Return the row id of `subject_id`, or None if it is not enrolled. An invalid id raises `InvalidSubject`.

        A caller in a snapshot or in a change passes its `state`, which cannot change during the lookup.
        """
        spellings = [_compose_id(subject_id)]
        with suppress(InvalidSubject):
            spellings.append(validate_subject_id(subject_id))
        master_keys = self.key_ring.get_active_keys(state or repository.get_state())
        for _ in range(MAX_LOOKUP_COUNT):
            for spelling in dict.fromkeys(spellings):
                # A rotation moves rows from the last key to the first, so this order cannot miss one.
                for master_key in reversed(master_keys):
                    row_id = repository.find_row_id(master_key.compute_id_digest(spelling))
                    if row_id is not None:
                        return row_id
            # A rotation that began during the lookup may have changed the row's digest.
            searched_keys = master_keys
            master_keys = self.key_ring.get_active_keys(state or repository.get_state())
            if master_keys == searched_keys:
                return None
        raise StorageUnavailable(f"the master key changed during each of {MAX_LOOKUP_COUNT} lookups; try again")

    def get_row_id(self, repository: Repository, subject_id: str) -> int:
        """Return the row id of `subject_id`. Raises `UnknownSubject` if it is not enrolled."""
        row_id = self.find_row_id(repository, subject_id)
        if row_id is None:
            raise create_unknown_subject_error()
        return row_id

    def get_subject(self, repository: Repository, subject_id: str) -> SubjectRecord:
        """Return the record of `subject_id`, with their template. Raises `UnknownSubject` or `DamagedSubject`."""
        # The newest key and the id as it was given nearly always find the row, in one query.
        row = repository.find_subject(self.key_ring.newest.compute_id_digest(_compose_id(subject_id)))
        rows = [row] if row else repository.list_subjects([self.get_row_id(repository, subject_id)], "template")
        if not rows:
            raise create_unknown_subject_error()
        return self.decrypt_subject(rows[0])

    def decrypt_subject(self, row: SubjectRow) -> SubjectRecord:
        """Return the record of `row`. Raises `DamagedSubject` if the subject's key is corrupt."""
        return SubjectRecord(row, Cipher(self.key_ring.decrypt_subject_key(row)))

    def decrypt_subjects(self, rows: Iterable[SubjectRow]) -> list[SubjectRecord]:
        """Return the records of `rows`, without the subjects whose keys are corrupt."""
        records = []
        for row in rows:
            with suppress(DamagedSubject):
                records.append(self.decrypt_subject(row))
        return records

    def get_display_id(self, row: SubjectRow) -> str:
        """Return the id of the subject in `row`, or a placeholder with their row id if it cannot be decrypted."""
        with suppress(DamagedSubject):
            return self.decrypt_subject(row).decrypt_id()
        return format_corrupt_id(row.row_id)

    def load_crops(self, subject: str | int) -> tuple[SubjectRecord | None, list[bytes]]:
        """Return the record and the crops of the id or row id `subject`, or None and no crops if it is not enrolled.

        Raises `DamagedSubject` if the key or a crop is corrupt.
        """
        with self.database.begin_snapshot() as repository:
            row_id = (
                subject if isinstance(subject, int) else self.find_row_id(repository, subject, repository.get_state())
            )
            rows = [] if row_id is None else repository.list_subjects([row_id], "template")
            if not rows:
                return None, []
            record = self.decrypt_subject(rows[0])
            encrypted_crops = repository.list_crops(record.row.row_id)
        return record, [record.cipher.decrypt(CROP_LABEL, crop) for crop in encrypted_crops]


def validate_subject_id(subject_id: str) -> str:
    """Return `subject_id` in normal form: NFC, without invisible characters at either end.

    Raises `InvalidSubject` if it is blank, "." or "..", longer than `MAX_ID_LENGTH`, or has a control character.
    """
    subject_id = _compose_id(subject_id)
    start = 0
    end = len(subject_id)
    while start < end and _is_invisible(subject_id[start]):
        start += 1
    while start < end and _is_invisible(subject_id[end - 1]) and ord(subject_id[end - 1]) < FIRST_TAG_CODE_POINT:
        end -= 1
    if all(_is_invisible(character) or unicodedata.category(character) == "Mn" for character in subject_id):
        start = end
    return _compose_id(subject_id[start:end])


def validate_details(name: str | None, fields: Mapping[str, str]) -> SubjectDetails:
    """Return `name` and `fields` as they are stored: stripped, and without empty fields. Raises `InvalidSubject`."""
    texts = [name or "", *fields, *fields.values()]
    if len(fields) > MAX_FIELDS or not all(isinstance(text, str) and len(text) <= MAX_ID_LENGTH for text in texts):
        raise InvalidSubject(
            f"a subject has a name and up to {MAX_FIELDS} fields, each a string of up to {MAX_ID_LENGTH} characters"
        )
    if _has_unprintable_character("".join(texts)):
        raise InvalidSubject("a subject's name and fields must not contain control characters or line breaks")
    stripped_fields = {key.strip(): value.strip() for key, value in fields.items() if key.strip() and value.strip()}
    return SubjectDetails((name or "").strip() or None, stripped_fields)


def format_corrupt_id(row_id: int) -> str:
    """Return the text that stands for the id of the subject `row_id` if that cannot be decrypted."""
    return f"(damaged record {row_id})"


def create_unknown_subject_error() -> UnknownSubject:
    """The message omits the id, because errors reach logs, from which an erasure cannot delete it."""
    return UnknownSubject("no subject is enrolled under this id")


def create_retry_limit_error() -> StorageUnavailable:
    """Return the error for an operation that raised `ConcurrentChange` `MAX_RETRY_COUNT` times."""
    return StorageUnavailable(
        f"the subject or the bundle changed during each of {MAX_RETRY_COUNT} attempts; try again, "
        "and run `faceroute check` if the error persists"
    )


def _compose_id(subject_id: str) -> str:
    """Return `subject_id` in NFC, without whitespace at either end. Releases before 0.5 stored ids in this form."""
    # A browser cannot put "." or ".." in the path of a URL.
    if not isinstance(subject_id, str) or subject_id.strip() in ("", ".", ".."):
        raise InvalidSubject('a subject\'s id must be visible text, and not "." or ".."')
    subject_id = subject_id.strip()
    # Composition shortens a string at most fourfold, so a longer one is rejected without it.
    if len(subject_id) <= 4 * MAX_ID_LENGTH:
        subject_id = unicodedata.normalize("NFC", subject_id)
    if len(subject_id) > MAX_ID_LENGTH:
        raise InvalidSubject(f"a subject's id may have at most {MAX_ID_LENGTH} characters, got {len(subject_id)}")
    if _has_unprintable_character(subject_id):
        raise InvalidSubject("a subject's id must not contain control characters or line breaks")
    return subject_id


def _has_unprintable_character(text: str) -> bool:
    return not UNPRINTABLE_CATEGORIES.isdisjoint(map(unicodedata.category, text))


def _is_invisible(character: str) -> bool:
    return character.isspace() or character in BLANK_CHARACTERS or unicodedata.category(character) == "Cf"

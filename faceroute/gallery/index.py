"""The search index: every subject's id, name and index vector, in memory.

A copy is saved in the database, so that a new process need not read and decrypt every subject's rows. It is saved in
blocks, each for a range of row ids and encrypted under the master key. A missing or corrupt block is rebuilt from the
subjects' rows. Deleting a subject's photos deletes their block.
"""

import heapq
import json
import logging
import sys
import threading
import unicodedata
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.errors import DamagedSubject, StorageUnavailable
from faceroute.gallery.store import ConcurrentChange, Store
from faceroute.gallery.templates import VECTOR_DTYPE, get_search_routes, select_index_scorer
from faceroute.pipeline.probe import Probe
from faceroute.storage.encryption import INDEX_BLOCK_LABEL, KEY_PADDING
from faceroute.storage.repository import Repository
from faceroute.storage.repository.gallery import GalleryState, IndexBlockRow
from faceroute.storage.repository.subjects import SubjectRow

#: The number of consecutive row ids in a block. It is part of the stored format.
BLOCK_SIZE = 1024
#: A block is saved again once this many of its subjects would have to be read from their rows.
MIN_UNSAVED_COUNT = 64
READ_BATCH_SIZE = 200
# The keys of a block's JSON header.
SUBJECTS_KEY = "subjects"
SHAPE_KEY = "shape"
#: Characters that users type in a plain form, although Unicode does not decompose them.
PLAIN_CHARACTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "\u0131": "i", "\u2019": "'"})

logger = logging.getLogger("faceroute")


class IndexBlock(NamedTuple):
    """The part of the index for one range of row ids, as it was for the bundle `fingerprint` at `revision`."""

    block_id: int
    fingerprint: str
    revision: int
    #: Each subject's row id, id and search text. Subjects who have an index vector come first.
    subjects: list[tuple[int, str, str]]
    vectors: Array


class Index:
    """Threads may share one. Each query first reads whatever has changed in the database."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._reset_contents("")

    def find_by_text(
        self, repository: Repository, text: str, row_ids: Container[int] | None, after_id: str, limit: int
    ) -> tuple[list[int], int]:
        """Find the subjects, among `row_ids` if given, whose id or name contains each word of `text`.

        Returns the row ids of the first `limit` whose ids follow `after_id`, and the total number of matches.
        """
        with self._lock:
            self._synchronize_contents(repository)
            matches = [row_id for row_id in self._subject_ids if row_ids is None or row_id in row_ids]
            for word in _fold_text(text).split():
                matches = [row_id for row_id in matches if word in self._search_texts[row_id]]
            remaining = ((self._subject_ids[row_id], row_id) for row_id in matches)
            page = heapq.nsmallest(limit, (entry for entry in remaining if entry[0] > after_id))
            return [row_id for _, row_id in page], len(matches)

    def find_nearest(
        self, repository: Repository, bundle: Bundle, route_name: str, probe: Probe, limit: int
    ) -> tuple[list[int], int]:
        """Return the row ids of the `limit` subjects who score highest against `probe`, and the number scored.

        Index vectors of releases before 0.5 cover only the strongest route. Another route then scores no subject.
        Raises `ConcurrentChange` unless `bundle` is the active one.
        """
        route = bundle.routes[route_name]
        scorer_index = select_index_scorer(route)
        embedding = probe.get_route_features(route).embeddings[scorer_index]
        columns = _get_route_columns(bundle, route_name)
        with self._lock:
            self._synchronize_contents(repository)
            if bundle.fingerprint != self._fingerprint:
                raise ConcurrentChange
            subject_count = len(self._vector_row_ids)
            if not subject_count or columns.stop > self._vector_width:
                return [], 0
            scores = route.scorers[scorer_index].compute_scores(embedding, self._vectors[:subject_count, columns])[0]
            positions = np.argpartition(-scores, min(limit, subject_count) - 1)[:limit]
            return [self._vector_row_ids[position] for position in positions], subject_count

    def synchronize_and_save(self) -> None:
        """Read the changes in the database, and call `save_blocks`."""
        with self._store.database.begin_snapshot() as repository, self._lock:
            self._synchronize_contents(repository)
        self.save_blocks()

    def save_blocks(self) -> None:
        """Save each block with enough unsaved changes, except the last, incomplete one. Call it in no transaction."""
        with self._lock:
            block_ids = [block_id for block_id, count in self._unsaved_counts.items() if count >= MIN_UNSAVED_COUNT]
        for block_id in block_ids:
            with self._lock:
                if block_id >= self._revision // BLOCK_SIZE:
                    continue
                block = self._extract_block(block_id)
                unsaved_count = self._unsaved_counts[block_id]
            with suppress(StorageUnavailable):  # A later call tries again.
                if write_block(self._store, block):
                    with self._lock:
                        self._unsaved_counts -= Counter({block_id: unsaved_count})

    def delete_saved_block(self, repository: Repository, row_id: int) -> None:
        """Delete the saved block of the subject `row_id`, in the transaction that deletes their photos."""
        repository.delete_index_block(row_id // BLOCK_SIZE)
        with self._lock:
            self._unsaved_counts[row_id // BLOCK_SIZE] += MIN_UNSAVED_COUNT

    def evict_subject(self, row_id: int) -> None:
        """Remove the subject `row_id` from memory."""
        with self._lock:
            self._remove_subject(row_id)

    def _reset_contents(self, fingerprint: str) -> None:
        self._fingerprint = fingerprint
        self._revision = -1
        self._subject_ids: dict[int, str] = {}
        self._search_texts: dict[int, str] = {}
        self._vectors = np.empty((0, 0), np.float32)
        #: The length of the shortest index vector.
        self._vector_width = sys.maxsize
        #: The subject in each used row of `_vectors`, and the inverse mapping.
        self._vector_row_ids: list[int] = []
        self._vector_positions: dict[int, int] = {}
        #: By block id.
        self._unsaved_counts = Counter[int]()

    def _synchronize_contents(self, repository: Repository) -> None:
        state = repository.get_state()
        if state.revision <= self._revision:
            return
        # A first synchronization that failed may have loaded some blocks already.
        if self._revision < 0 or state.active_bundle != self._fingerprint or state.was_restored_after(self._revision):
            self._reset_contents(state.active_bundle)
        changes = repository.list_changes(self._revision)
        block_revisions = self._load_blocks(repository, state, len(changes)) if self._revision < 0 else {}
        row_ids = [row_id for row_id, revision in changes if revision > block_revisions.get(row_id // BLOCK_SIZE, -1)]
        for start in range(0, len(row_ids), READ_BATCH_SIZE):
            for row in repository.list_subjects(row_ids[start : start + READ_BATCH_SIZE], "index_vector"):
                self._add_subject(row)
        self._unsaved_counts.update(row_id // BLOCK_SIZE for row_id in row_ids)
        for row_id, _ in repository.list_deletions(self._revision):
            if row_id in self._subject_ids:
                self._unsaved_counts[row_id // BLOCK_SIZE] += MIN_UNSAVED_COUNT
                self._remove_subject(row_id)
        self._revision = state.revision

    def _load_blocks(self, repository: Repository, state: GalleryState, subject_count: int) -> dict[int, int]:
        """Add the contents of the saved blocks, and return the revision of each, by block id."""
        block_revisions = {}
        for block_id in repository.list_index_block_ids(state.active_bundle):
            block = _read_block(self._store, repository, state, block_id)
            if block is None:
                continue
            block_revisions[block_id] = block.revision
            self._subject_ids |= {row_id: subject_id for row_id, subject_id, _ in block.subjects}
            self._search_texts |= {row_id: search_text for row_id, _, search_text in block.subjects}
            row_ids = [row_id for row_id, _, _ in block.subjects[: len(block.vectors)]]
            self._append_vectors(row_ids, block.vectors, subject_count)
        return block_revisions

    def _extract_block(self, block_id: int) -> IndexBlock:
        block_range = range(block_id * BLOCK_SIZE, (block_id + 1) * BLOCK_SIZE)
        row_ids = [row_id for row_id in block_range if row_id in self._subject_ids]
        row_ids.sort(key=lambda row_id: row_id not in self._vector_positions)
        positions = [self._vector_positions[row_id] for row_id in row_ids if row_id in self._vector_positions]
        vectors = self._vectors[positions, : self._vector_width if positions else 0]
        subjects = [(row_id, self._subject_ids[row_id], self._search_texts[row_id]) for row_id in row_ids]
        return IndexBlock(block_id, self._fingerprint, self._revision, subjects, vectors)

    def _add_subject(self, row: SubjectRow) -> None:
        self._remove_subject(row.row_id)
        try:
            record = self._store.decrypt_subject(row)
            subject_id = record.decrypt_id()
            self._subject_ids[row.row_id] = subject_id
            self._search_texts[row.row_id] = _fold_text(f"{subject_id} {record.decrypt_details().name or ''}")
            index_vector = record.decrypt_index_vector()
            if index_vector is not None:
                self._append_vectors([row.row_id], np.frombuffer(index_vector, VECTOR_DTYPE)[None])
        except DamagedSubject:
            self._subject_ids[row.row_id] = self._store.get_display_id(row)
            self._search_texts.setdefault(row.row_id, _fold_text(self._subject_ids[row.row_id]))
            logger.warning(
                "The record of subject number %d is damaged, and is skipped. Run `faceroute check`.", row.row_id
            )

    def _append_vectors(self, row_ids: list[int], vectors: Array, expected_count: int = 0) -> None:
        """Append the `vectors` of the subjects `row_ids`, and reserve memory for `expected_count` subjects."""
        if not row_ids:
            return
        start = len(self._vector_row_ids)
        end = start + len(row_ids)
        width = min(self._vector_width, vectors.shape[1])
        self._vector_width = width
        if end > len(self._vectors):
            # In column-major order, a search reads only the memory of its own route's columns.
            enlarged = np.zeros((max(end, expected_count) * 5 // 4 + 64, width), np.float32, order="F")
            enlarged[:start, : self._vectors.shape[1]] = self._vectors[:start, :width]
            self._vectors = enlarged
        self._vectors[start:end, :width] = vectors[:, :width]
        self._vector_positions.update(zip(row_ids, range(start, end), strict=True))
        self._vector_row_ids += row_ids

    def _remove_subject(self, row_id: int) -> None:
        """Remove the subject `row_id`, and move the last vector into the position of theirs."""
        self._subject_ids.pop(row_id, None)
        self._search_texts.pop(row_id, None)
        position = self._vector_positions.pop(row_id, None)
        if position is None:
            return
        last_row_id = self._vector_row_ids.pop()
        last_position = len(self._vector_row_ids)
        if last_row_id != row_id:
            self._vector_row_ids[position] = last_row_id
            self._vector_positions[last_row_id] = position
            self._vectors[position] = self._vectors[last_position]
        self._vectors[last_position] = 0


def write_block(store: Store, block: IndexBlock) -> bool:
    """Save `block` and return True, or return False if its subjects or the bundle have changed since its revision."""
    header = json.dumps({SUBJECTS_KEY: block.subjects, SHAPE_KEY: block.vectors.shape})
    content = header.encode() + b"\n" + block.vectors.astype(VECTOR_DTYPE).tobytes()
    label = INDEX_BLOCK_LABEL.format(fingerprint=block.fingerprint, block_id=block.block_id, revision=block.revision)
    with store.database.begin_transaction(durable=False) as repository:
        state = repository.get_state(lock=True)
        if state.active_bundle != block.fingerprint or state.was_restored_after(block.revision) or state.next_key_check:
            return False
        changes = repository.list_changes(block.revision) + repository.list_deletions(block.revision)
        if any(change.row_id // BLOCK_SIZE == block.block_id for change in changes):
            return False
        # Like a subject's key, a block must leave no trace once it is deleted.
        ciphertext = KEY_PADDING + store.key_ring.get_key(state.key_check).cipher.encrypt(label, content)
        repository.replace_index_block(IndexBlockRow(block.block_id, block.fingerprint, block.revision, ciphertext))
    return True


def _read_block(store: Store, repository: Repository, state: GalleryState, block_id: int) -> IndexBlock | None:
    """Return the saved block `block_id`, or None if it is missing or corrupt."""
    row = repository.find_index_block(block_id)
    if row is None:
        return None
    label = INDEX_BLOCK_LABEL.format(fingerprint=row.bundle, block_id=block_id, revision=row.revision)
    try:
        content = store.key_ring.get_key(state.key_check).cipher.decrypt(label, row.ciphertext[len(KEY_PADDING) :])
    except DamagedSubject:
        return None
    header_length = content.index(b"\n")
    header = json.loads(content[:header_length])
    vectors = np.frombuffer(content, VECTOR_DTYPE, offset=header_length + 1).reshape(header[SHAPE_KEY])
    return IndexBlock(block_id, row.bundle, row.revision, header[SUBJECTS_KEY], vectors)


def _get_route_columns(bundle: Bundle, route_name: str) -> slice:
    """Return the part of an index vector that belongs to `route_name`: a scorer's vector and its cohort mean."""
    route_names = get_search_routes(bundle)
    widths = [1 + bundle.template_widths[name][select_index_scorer(bundle.routes[name])] for name in route_names]
    position = route_names.index(route_name)
    return slice(sum(widths[:position]), sum(widths[: position + 1]))


def _fold_text(text: str) -> str:
    """Return `text` without case and accents."""
    if text.isascii():
        return text.lower()
    characters = unicodedata.normalize("NFKD", text.casefold())
    unaccented = "".join(character for character in characters if not unicodedata.combining(character))
    return unaccented.translate(PLAIN_CHARACTERS)

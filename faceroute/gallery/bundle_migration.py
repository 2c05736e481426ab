"""Migrate a gallery to another bundle while it continues to serve.

The target bundle is stored first. Each subject then gets a template for it beside the one in use, and one transaction
switches over. The remaining work is always read from the database, so resuming and rolling back use the same code.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from faceroute.cluster import limit_to_one_thread
from faceroute.errors import DamagedSubject, MoveRefused
from faceroute.gallery.bundles import LoadedBundle, PackedBundle, assign_bundle_roles, load_bundle, store_bundle
from faceroute.gallery.crops import decode_crop_probe
from faceroute.gallery.records import OnProgress
from faceroute.gallery.store import Store
from faceroute.gallery.templates import compute_templates
from faceroute.storage.database import BATCH_PAUSE_SECONDS
from faceroute.storage.repository.subjects import TemplateRow
from faceroute.verifier import Verifier

TEMPLATE_BATCH_SIZE = 8
DELETION_BATCH_SIZE = 200
MAX_IDS_IN_MESSAGE = 20
#: Each pass computes the templates of the subjects who changed during the previous one.
MAX_PASS_COUNT = 1000


class _SubjectTemplates(NamedTuple):
    row_id: int
    #: The subject's revision when their crops were read.
    revision: int
    rows: list[TemplateRow]


def start_migration(store: Store, packed: PackedBundle) -> None:
    """Store the bundle `packed`, and make it the migration target."""
    delete_orphaned_templates(store)
    fingerprint = packed.bundle.fingerprint
    with store.begin_change() as (repository, state):
        store_bundle(repository, state.id, packed)
        assign_bundle_roles(repository, state.active_bundle, state.previous_bundle, fingerprint)
        # An upgrade or a refit of the fallback bundle is not a decision against the default one.
        if fingerprint == state.active_bundle or repository.get_bundles()[fingerprint].name != "offline":
            repository.clear_preferred_bundle()


def start_rollback(store: Store) -> None:
    """Cancel a pending migration to a new bundle, or else make the previous bundle the migration target."""
    with store.begin_change() as (repository, state):
        if not (state.previous_bundle or state.target_bundle):
            raise MoveRefused(
                f"cannot roll back: there is no earlier bundle than {state.active_bundle}, and no move is pending"
            )
        target = state.previous_bundle if state.target_bundle in (None, state.previous_bundle) else None
        assign_bundle_roles(repository, state.active_bundle, state.previous_bundle, target)


@limit_to_one_thread
def complete_migration(store: Store, leave_behind: bool, progress: OnProgress | None) -> None:
    """Compute the missing templates for the migration target, if there is one, and make it the active bundle.

    Raises `MoveRefused` if the migration is cancelled meanwhile, or if the target can use no photo of some subject
    and `leave_behind` is not set.
    """
    target = store.get_state().target_bundle
    if target:
        _migrate_subjects(store, load_bundle(store.database, target), leave_behind, progress)
    delete_orphaned_templates(store)


def rebuild_templates(store: Store, loaded: LoadedBundle, row_ids: Sequence[int]) -> None:
    """Replace all templates of the subjects `row_ids` by ones computed from their crops for the active bundle."""
    for start in range(0, len(row_ids), TEMPLATE_BATCH_SIZE):
        batch = row_ids[start : start + TEMPLATE_BATCH_SIZE]
        results = [_compute_subject_templates(store, loaded, row_id) for row_id in batch]
        _write_templates(store, loaded.fingerprint, results, replace_all=True)


def delete_orphaned_templates(store: Store) -> None:
    """Delete the templates of bundles that are no longer stored, one transaction for each batch."""
    while True:
        with store.database.connect() as repository:
            if not repository.has_orphaned_templates():
                return
        with store.begin_change() as (repository, _):
            repository.delete_orphaned_templates(DELETION_BATCH_SIZE)
        time.sleep(BATCH_PAUSE_SECONDS)


def _migrate_subjects(store: Store, target: LoadedBundle, leave_behind: bool, progress: OnProgress | None) -> None:
    from joblib import cpu_count

    Verifier(target.bundle, extractor=target.extractor)  # It raises if the bundle could not serve.
    # The other half of the cores continues to serve.
    with ThreadPoolExecutor(max(1, cpu_count() // 2)) as pool:
        for _ in range(MAX_PASS_COUNT):
            if _activate_target(store, target.fingerprint, leave_behind):
                return
            with store.database.connect() as repository:
                row_ids = repository.list_pending_row_ids(target.fingerprint)
            for start in range(0, len(row_ids), TEMPLATE_BATCH_SIZE):
                batch = row_ids[start : start + TEMPLATE_BATCH_SIZE]
                results = list(pool.map(partial(_compute_subject_templates, store, target), batch))
                if not _write_templates(store, target.fingerprint, results, replace_all=False):
                    break
                if progress:
                    progress(start + len(batch), len(row_ids))
    raise MoveRefused(
        f"subjects changed during each of {MAX_PASS_COUNT} passes; "
        "pause enrolments, then finish the move with `faceroute move`"
    )


def _compute_subject_templates(store: Store, loaded: LoadedBundle, row_id: int) -> _SubjectTemplates | None:
    """Return None if the subject was erased. A subject with a corrupt key or crop gets empty templates."""
    try:
        record, crops = store.load_crops(row_id)
    except DamagedSubject:
        with store.database.connect() as repository:
            revision = repository.find_subject_revision(row_id)
        empty_rows = [TemplateRow(row_id, bundle.fingerprint) for bundle in loaded.lineage]
        return None if revision is None else _SubjectTemplates(row_id, revision, empty_rows)
    if record is None:
        return None
    probes = [decode_crop_probe(loaded.extractor, crop) for crop in crops]
    rows = [template.to_row(row_id, record.cipher) for template in compute_templates(loaded.lineage, probes)]
    return _SubjectTemplates(row_id, record.row.revision, rows)


def _write_templates(
    store: Store, fingerprint: str, results: list[_SubjectTemplates | None], replace_all: bool
) -> bool:
    """Store `results`, and return True, if the bundle `fingerprint` is still the active or the target one.

    Subjects who have changed meanwhile are skipped. With `replace_all`, the subjects' other templates are deleted,
    and every process reads the new ones.
    """
    with store.begin_change() as (repository, state):
        if fingerprint not in (state.active_bundle, state.target_bundle):
            return False
        for result in results:
            if result is None or repository.find_subject_revision(result.row_id) != result.revision:
                continue
            if replace_all:
                repository.delete_templates(result.row_id)
                repository.set_subject_revision(result.row_id, state.revision + 1)
            else:
                repository.delete_templates(result.row_id, [row.bundle for row in result.rows])
            repository.insert_templates(result.rows)
    return True


def _activate_target(store: Store, target: str, leave_behind: bool) -> bool:
    """Switch to the bundle `target` if every subject has a template for it, and return whether it is now active."""
    with store.begin_change() as (repository, state):
        if state.active_bundle == target:
            return True
        if state.target_bundle != target:
            raise MoveRefused("the move was cancelled by a rollback, another move or an erasure")
        if repository.count_pending_subjects(target):
            return False
        unusable_row_ids = [] if leave_behind else repository.list_unusable_row_ids(target)
        if unusable_row_ids:
            rows = repository.list_subjects(sorted(unusable_row_ids)[:MAX_IDS_IN_MESSAGE])
            subject_ids = ", ".join(repr(store.get_display_id(row)) for row in rows)
            raise MoveRefused(
                f"the new bundle can use no photo of {len(unusable_row_ids)} subjects ({subject_ids}); give them new "
                "photos and move again, or leave them behind until they have some"
            )
        assign_bundle_roles(repository, target, state.active_bundle, None)
        repository.delete_index_blocks()
    return True

"""Read a database's security decisions before a restore, and apply them to the restored gallery.

A backup can predate a subject or a key that a later backup contains. So the records in the schema's `RETAINED_TABLES`
stay in the database through any number of restores, whether or not they apply to the backup being restored.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from faceroute.errors import DamagedSubject
from faceroute.gallery.erasure import delete_subject, ensure_id_hasher, load_id_hasher, record_erasure
from faceroute.gallery.keys import revoke_key
from faceroute.gallery.store import Store, format_corrupt_id
from faceroute.storage.repository import Repository
from faceroute.storage.repository.gallery import GalleryState
from faceroute.storage.repository.ledger import Event, LedgerRow, RouteSuspension
from faceroute.storage.repository.subjects import SubjectRow

#: A restore keeps the ledger rows of these events.
RETAINED_EVENTS: tuple[Event, ...] = ("erased", "suspended", "resumed", "key_revoked", "master_key_changed", "restored")


@dataclass
class RestoreReport:
    """How a restored gallery differs from its backup. Each list is sorted."""

    #: The ids of the subjects who were erased again.
    erased_subjects: list[str] = field(default_factory=list)
    #: The ids of the subjects who were suspended again.
    suspended_subjects: list[str] = field(default_factory=list)
    #: The names of the API keys that were revoked again.
    revoked_keys: list[str] = field(default_factory=list)
    #: The names of the routes that were suspended again.
    suspended_routes: list[str] = field(default_factory=list)
    #: Whether the backup was under an earlier master key than the restored gallery is.
    reencrypted: bool = False


@dataclass(frozen=True)
class SubjectSummary:
    row_id: int
    #: Unix seconds. With `row_id`, it identifies one enrolment even if the id cannot be decrypted.
    created: float
    is_suspended: bool
    #: None if the record is corrupt.
    subject_id: str | None

    @property
    def display_id(self) -> str:
        return self.subject_id or format_corrupt_id(self.row_id)


@dataclass(frozen=True)
class SecurityDecisions:
    """What a restore needs from the tables that it replaces."""

    #: The subjects who are suspended or have a row in `events`.
    subjects: list[SubjectSummary]
    events: list[LedgerRow]
    route_suspensions: list[RouteSuspension]


def read_security_decisions(store: Store, repository: Repository) -> SecurityDecisions:
    """Read the decisions from the database to be replaced, and record the hashes of its suspended ids.

    The gallery's row must be locked. Raises `MasterKeyError` if subjects must be decrypted and their key is missing.
    """
    # A suspension locks only the subject's row, and must not commit between this read and the restore.
    repository.list_row_ids(lock=True)
    events = repository.list_events(RETAINED_EVENTS)
    row_ids = {*repository.list_suspended_row_ids(), *(event.subject for event in events if event.subject)}
    subjects = [_summarize_subject(store, row) for row in repository.list_subjects(row_ids)]
    suspended_ids = [subject.subject_id for subject in subjects if subject.is_suspended and subject.subject_id]
    if suspended_ids:
        hasher = ensure_id_hasher(store, repository)
        repository.insert_suspended_id_hashes([hasher.compute_hashes(subject_id)[0] for subject_id in suspended_ids])
    return SecurityDecisions(subjects, events, repository.list_route_suspensions(lock=True))


def apply_security_decisions(
    store: Store,
    repository: Repository,
    decisions: SecurityDecisions,
    backup_state: GalleryState,
    known_erasure_ids: set[str],
) -> RestoreReport:
    """Apply `decisions` and the retained records to the restored gallery, in the caller's transaction.

    `known_erasure_ids` are the ids of the backup's own erasure records. Those erasures precede the backup, so they
    concern none of its subjects.
    """
    subjects = [_summarize_subject(store, row) for row in repository.stream_subjects()]
    erased = _apply_erasures(store, repository, subjects, backup_state, known_erasure_ids)
    remaining = [subject for subject in subjects if subject not in erased]
    restored_row_ids = _match_subjects(decisions.subjects, remaining)
    suspended_row_ids = {restored_row_ids.get(subject.row_id) for subject in decisions.subjects if subject.is_suspended}
    suspended = _apply_suspensions(store, repository, remaining, suspended_row_ids)
    events = [event._replace(subject=restored_row_ids.get(event.subject or 0)) for event in decisions.events]
    repository.merge_ledger_rows(events)
    return RestoreReport(
        erased_subjects=sorted(subject.display_id for subject in erased),
        suspended_subjects=sorted(subject.display_id for subject in suspended),
        revoked_keys=_apply_revocations(repository, backup_state),
        suspended_routes=_apply_route_suspensions(repository, decisions.route_suspensions),
    )


def _summarize_subject(store: Store, row: SubjectRow) -> SubjectSummary:
    subject_id = None
    with suppress(DamagedSubject):
        subject_id = store.decrypt_subject(row).decrypt_id()
    return SubjectSummary(row.row_id, row.created, row.is_suspended, subject_id)


def _match_subjects(previous: list[SubjectSummary], restored: list[SubjectSummary]) -> dict[int, int]:
    """Map the row id of each `previous` subject to that of the same subject in `restored`, if there is one."""
    row_ids_by_id = {subject.subject_id: subject.row_id for subject in restored if subject.subject_id}
    enrolments = {(subject.row_id, subject.created) for subject in restored}
    matches = {}
    for subject in previous:
        if (subject.row_id, subject.created) in enrolments:
            matches[subject.row_id] = subject.row_id
        elif subject.subject_id in row_ids_by_id:
            matches[subject.row_id] = row_ids_by_id[subject.subject_id]
    return matches


def _apply_erasures(
    store: Store,
    repository: Repository,
    subjects: list[SubjectSummary],
    backup_state: GalleryState,
    known_erasure_ids: set[str],
) -> set[SubjectSummary]:
    erasures = [erasure for erasure in repository.list_erasures() if erasure.id not in known_erasure_ids]
    erased_enrolments = {(erasure.row_id, erasure.created) for erasure in erasures}
    latest_erasure_times = {erasure.id_hash: erasure.time for erasure in erasures if erasure.id_hash and erasure.time}
    # Releases before 0.7 recorded only the row id, which identifies a subject within one gallery's history.
    erased_row_ids = {
        erasure.row_id
        for erasure in erasures
        if erasure.created is None
        and erasure.gallery_id == backup_state.id
        and erasure.restore_revision in (None, backup_state.restore_revision or 0)
    }
    hasher = load_id_hasher(store, repository)
    erased = set()
    for subject in subjects:
        id_hashes = hasher.compute_hashes(subject.subject_id) if subject.subject_id else []
        is_id_erased = any(latest_erasure_times.get(id_hash, -1) >= subject.created for id_hash in id_hashes)
        is_enrolment_erased = (subject.row_id, subject.created) in erased_enrolments
        if not (is_id_erased or is_enrolment_erased or subject.row_id in erased_row_ids):
            continue
        if subject.row_id in erased_row_ids:
            # The backup supplies the id that the record lacks. The time excludes any later enrolment under that id.
            record_erasure(store, repository, subject.row_id, subject.created, subject.subject_id, subject.created)
        delete_subject(repository, repository.get_state(), subject.row_id)
        repository.increment_revision()
        erased.add(subject)
    return erased


def _apply_suspensions(
    store: Store, repository: Repository, subjects: list[SubjectSummary], suspended_row_ids: set[int | None]
) -> list[SubjectSummary]:
    suspended_hashes = set(repository.list_suspended_id_hashes())
    hasher = load_id_hasher(store, repository)
    suspended = []
    for subject in subjects:
        id_hashes = suspended_hashes.intersection(hasher.compute_hashes(subject.subject_id or ""))
        if id_hashes:  # From here on, the subject's own row holds the state.
            repository.delete_suspended_id_hashes(id_hashes)
        if (id_hashes or subject.row_id in suspended_row_ids) and not subject.is_suspended:
            repository.set_suspended(subject.row_id, True)
            suspended.append(subject)
    return suspended


def _apply_revocations(repository: Repository, backup_state: GalleryState) -> list[str]:
    revoked_hashes = set(repository.list_revoked_hashes())
    later_snapshots = repository.list_api_key_snapshots(backup_state.id, backup_state.revision)
    names = []
    for key in repository.list_api_keys():
        if key.hash in revoked_hashes or not all(key.hash in snapshot for snapshot in later_snapshots):
            revoke_key(repository, key)
            names.append(key.name)
    return sorted(names)


def _apply_route_suspensions(repository: Repository, suspensions: list[RouteSuspension]) -> list[str]:
    restored = {(suspension.bundle, suspension.route) for suspension in repository.list_route_suspensions()}
    missing = [suspension for suspension in suspensions if (suspension.bundle, suspension.route) not in restored]
    for suspension in missing:
        repository.suspend_route(suspension)
    return sorted({suspension.route for suspension in missing})

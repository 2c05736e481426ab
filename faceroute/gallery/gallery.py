"""The public interface of a gallery. Each method delegates to one of its services."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from faceroute.faces.clips import Clip
from faceroute.gallery.active_bundle import BundleCache
from faceroute.gallery.audit import read_audit_rows
from faceroute.gallery.enrolment import EnrolmentRequest, EnrolmentService
from faceroute.gallery.identification import IdentificationService, validate_search_rate
from faceroute.gallery.index import Index
from faceroute.gallery.keys import Keys
from faceroute.gallery.maintenance import MaintenanceService
from faceroute.gallery.records import (
    AttemptLimits,
    Caller,
    Candidate,
    Challenge,
    Corruption,
    Enrolment,
    Found,
    OnProgress,
    Status,
    Subject,
    SubjectState,
)
from faceroute.gallery.search import Searcher
from faceroute.gallery.store import Store, validate_details, validate_subject_id
from faceroute.gallery.subjects import SubjectService
from faceroute.gallery.verification import Lockout, VerificationService
from faceroute.monitor import Monitor
from faceroute.pipeline.probe import RemoteProbe
from faceroute.results import Identification, Passage, Result
from faceroute.verifier import PhotoOrProbe, Verifier

if TYPE_CHECKING:
    from faceroute.edge.bundle import DoorBundle


class Gallery:
    """A database of enrolled subjects, which `open_gallery` returns. Threads may share one; each process opens its own.

    A `caller` is named in the ledger, and its failed attempts are counted. The HTTP service, not this class, enforces
    its role. Any method raises `StorageUnavailable` if the database cannot be used. A method that takes a subject's id
    raises `InvalidSubject` if the id is invalid and, apart from `enrol`, `UnknownSubject` if it is not enrolled. A
    `progress` function is called with the number of subjects that are done, and their total number.
    """

    def __init__(
        self, store: Store, bundles: BundleCache, monitor: Monitor, limits: AttemptLimits, search_rate: float | None
    ) -> None:
        #: The ledger of the gallery's decisions.
        self.ledger = monitor.ledger
        #: The limits on failed attempts.
        self.limits = limits
        #: The API keys.
        self.keys = Keys(store)
        self._store = store
        self._bundles = bundles
        self._monitor = monitor
        self._index = Index(store)
        lockout = Lockout(store.database, limits)
        searcher = Searcher(store, self._index)
        default_rate = None if search_rate is None else validate_search_rate(search_rate)
        # The services are for other modules of this package, and are not part of the documented interface.
        self.verification_service = VerificationService(store, bundles, monitor, lockout)
        self.identification_service = IdentificationService(store, bundles, monitor, lockout, searcher, default_rate)
        self.enrolment_service = EnrolmentService(store, bundles, monitor, searcher)
        self.subject_service = SubjectService(store, bundles, lockout, searcher)
        self.maintenance_service = MaintenanceService(store, bundles, self.ledger, searcher)

    @property
    def verifier(self) -> Verifier:
        """The verifier of the active bundle. Reading this property queries the database."""
        return self._bundles.get_general_verifier()

    @property
    def search_rate(self) -> float:
        """The default `rate` of `identify`."""
        return self.identification_service.default_rate or self._bundles.get_active_bundle().verifier.fmr

    @property
    def door_bundle(self) -> "DoorBundle":
        """The part of the active bundle that an edge device needs."""
        return self._bundles.get_active_bundle().door_bundle

    def door_probe(self, packet: bytes, caller: Caller | None = None) -> RemoteProbe:
        """Parse the `packet` of an edge device, and return a probe for `verify` or `identify`.

        Those raise `FeaturesNeeded` if it lacks features that they need. Raises `WrongBundle` if the packet is for
        another bundle, and `LivenessRequired` if the gallery or `caller` requires a check that the device did not run.
        """
        from faceroute.edge.packet import EdgeProbe  # It imports pydantic, which would slow every command down.

        active = self._bundles.get_active_bundle()
        needs_liveness = bool(active.verifier.liveness or (caller and caller.liveness))
        return EdgeProbe.from_packet(active.verifier.extractor, active.door_bundle, packet, needs_liveness)

    def enrol(
        self,
        subject: str,
        photos: Iterable[PhotoOrProbe] | PhotoOrProbe,
        replace: bool = False,
        *,
        skip_unreadable: bool = False,
        allow_erased: bool = True,
        name: str | None = None,
        fields: Mapping[str, str] | None = None,
        caller: Caller | None = None,
    ) -> Enrolment:
        """Create the subject with the id `subject` from `photos`, or add to their photos, and return an `Enrolment`.

        For an enrolled subject, each new photo must pass the identity and liveness checks of `verify` against the
        photos that were stored before the call. A photo that the subject already has is skipped. With `replace`, the
        stored photos that are not among `photos` are deleted. `name` and `fields` are as in `describe`.

        Raises `DifferentPerson` if the photos show someone else, `NoUsableFace` if none passes the other checks, and
        `TooManyPhotos` if the subject has 30 already. A file that is not an image raises `UnreadablePhoto`, or with
        `skip_unreadable` is left out. Without `allow_erased`, the id of an erased subject raises `InvalidSubject`.
        """
        validate_subject_id(subject)
        validate_details(name, fields or {})
        request = EnrolmentRequest(subject, replace, skip_unreadable, allow_erased, caller)
        summary = self.enrolment_service.enrol_subject(request, photos)
        if name is not None or fields:
            self.subject_service.update_details(subject, name, fields or {}, _get_key_name(caller))
        enrolled = self.subject_service.load_subject(summary.row_id)
        return Enrolment(enrolled, summary.added_count, summary.duplicate_count, summary.dropped, enrolled.look_alikes)

    def subject(self, subject: str) -> Subject:
        """Return the `Subject` with the id `subject`."""
        return self.subject_service.get_subject(subject)

    def subjects(self, after: str | None = None, limit: int = 100) -> list[Subject]:
        """Return up to `limit` subjects in the order of their ids. For the next page, pass the last id as `after`."""
        return self.find(after=after, limit=limit).subjects

    def find(
        self, text: str = "", state: SubjectState | None = None, after: str | None = None, limit: int = 100
    ) -> Found:
        """Return a page of the subjects whose id or name contains every word of `text`, and their total number.

        Case and accents are ignored. `state` is "locked", "suspended" or "enrolled_twice", and any other raises
        `InvalidConfig`. `after` and `limit` are as in `subjects`.
        """
        return self.subject_service.find_subjects(text, state, after or "", limit)

    def describe(
        self,
        subject: str,
        name: str | None = None,
        fields: Mapping[str, str] | None = None,
        caller: Caller | None = None,
    ) -> Subject:
        """Set the display `name` and the free-form `fields`, such as a department, of `subject`, and return them.

        A value that is not given stays, and "" removes one. Raises `InvalidSubject` for more than 20 fields, or for a
        text that has more than 200 characters or a control character.
        """
        self.subject_service.update_details(subject, name, fields or {}, _get_key_name(caller))
        return self.subject(subject)

    def verify(
        self,
        probe: PhotoOrProbe,
        subject: str,
        fmr: float | None = None,
        route: str | None = None,
        caller: Caller | None = None,
        challenge: str | None = None,
    ) -> Result:
        """Decide whether `probe` shows the subject with the id `subject`, and return the `Result`.

        The decision and the count of failed attempts are stored before it returns. `fmr` and `route` are as in
        `Verifier.verify`. With the id of a `challenge`, `probe` is a clip in which the subject makes its turns.

        Raises `SubjectSuspended`, `TooManyAttempts`, `InvalidChallenge`, `LivenessRequired` if `caller` requires a
        challenge and none is given, `NoUsableFace` if the subject needs new photos, and what `Verifier.verify` raises.
        """
        return self.verification_service.verify_subject(probe, subject, fmr, route, caller, challenge)

    def challenge(self, subject: str, caller: Caller | None = None) -> Challenge:
        """Return a `Challenge`: head turns for `subject` to make on camera within 60 seconds.

        `verify` takes the response, once and from the same `caller`. Raises `SubjectSuspended` or `TooManyAttempts`.
        """
        return self.verification_service.issue_challenge(subject, _get_key_name(caller))

    def compare(
        self,
        probe: PhotoOrProbe,
        reference: PhotoOrProbe,
        fmr: float | None = None,
        route: str | None = None,
        caller: Caller | None = None,
    ) -> Result:
        """Decide whether `probe` and `reference` show one person, as `Verifier.verify` does, and return the `Result`.

        No subject is involved, so no failure is counted, and the ledger's row is queued.
        """
        return self.verification_service.compare_photos(probe, reference, fmr, route, caller)

    def identify(self, probe: PhotoOrProbe, rate: float | None = None, caller: Caller | None = None) -> Identification:
        """Search all subjects for the face in `probe`, and return the `Identification`.

        `rate` is the probability that a search for someone who is not enrolled names any subject, by default
        `search_rate`. Raises `UnsupportedRate` unless it is between 0 and 1.
        """
        return self.identification_service.identify_probe(probe, rate, caller)

    def identify_each(
        self, video: str | os.PathLike[str] | Clip, rate: float | None = None, caller: Caller | None = None
    ) -> Iterator[Passage]:
        """Yield a `Passage` for each person in `video`, as they leave the view. A file may have any length.

        Each person is one search at `rate`, as in `identify`.
        """
        return self.identification_service.identify_tracks(video, rate, caller)

    def candidates(self, probe: PhotoOrProbe, k: int = 5) -> list[Candidate]:
        """Return the `k` subjects who are most similar to `probe`, the best first.

        It is not a decision, and keeps no false-match rate. Raises `NoUsableFace` if the probe needs a retake, and
        `InvalidConfig` unless `k` is from 1 to 1000.
        """
        return self.identification_service.list_candidates(probe, k)

    def suspend(self, subject: str, caller: Caller | None = None) -> Subject:
        """Suspend `subject`, and return them. Until `resume`, `verify` raises and `identify` gives "unknown"."""
        self.subject_service.suspend_subject(subject, _get_key_name(caller))
        return self.subject(subject)

    def resume(self, subject: str, caller: Caller | None = None) -> Subject:
        """End the suspension of `subject`, and return them."""
        self.subject_service.resume_subject(subject, _get_key_name(caller))
        return self.subject(subject)

    def erase(self, subject: str, caller: Caller | None = None) -> list[str]:
        """Destroy the key, photos, templates and ledger rows of `subject`, and everything that was fitted to them.

        Returns the sorted ids that show the same face and remain enrolled.
        """
        return self.subject_service.erase_subject(subject, _get_key_name(caller))

    def clear_attempts(self, subject: str | None = None, key: str | None = None, caller: Caller | None = None) -> None:
        """Clear the failed attempts of `subject`, of the API key named `key`, or of both. Raises `UnknownKey`."""
        if subject is not None:
            self.subject_service.clear_attempts(subject, _get_key_name(caller))
        if key is not None:
            self.keys.clear_attempts(key, _get_key_name(caller))

    def audit(
        self,
        subject: str | None = None,
        key: str | None = None,
        since: float | None = None,
        until: float | None = None,
        decision: str | None = None,
        newest_first: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Return an iterator over the ledger's rows as dictionaries, the oldest first unless `newest_first` is set.

        `subject`, the API key's name `key` and `decision` select rows by these columns. The period, in Unix seconds,
        includes `since` and excludes `until`.
        """
        self.ledger.flush()
        return read_audit_rows(self._store, subject, key, since, until, decision, newest_first)

    def status(self, query_hub: bool = False) -> Status:
        """Return the gallery's `Status`: its size, bundle, measured false-match rate and known corruption.

        If the gallery was created on `offline` as a fallback, `newer_bundle` is "default" once that bundle's models
        are on this machine. With `query_hub`, it is also enough that the hub offers them.
        """
        return self.maintenance_service.get_status(query_hub)

    def check(
        self, repair: bool = False, erase_lost: bool = False, progress: OnProgress | None = None
    ) -> list[Corruption]:
        """Read everything that is stored, and return the items that are corrupt.

        With `repair`, corrupt templates are computed again from the photos. With `erase_lost`, subjects who cannot be
        repaired are erased. Neither are then in the returned list.
        """
        return self.maintenance_service.check_integrity(repair, erase_lost, progress)

    def prepare_search(self) -> None:
        """Load the search index now, so that the first search need not."""
        self._index.synchronize_and_save()

    def check_health(self) -> None:
        """Raise `StorageUnavailable` unless a decision could be stored now. It writes at most once a second."""
        self.maintenance_service.check_health()

    def rotate_master_key(self, progress: OnProgress | None = None) -> None:
        """Encrypt the gallery under a new master key, while it serves. After an interruption, call it again.

        Raises `MasterKeyError` if the new key cannot be written, or if a key that is needed is not available.
        """
        self.maintenance_service.rotate_master_key(progress)

    def move(
        self,
        bundle: str | os.PathLike[str] | None = None,
        *,
        leave_behind: bool = False,
        progress: OnProgress | None = None,
    ) -> Status:
        """Migrate the gallery to `bundle`, or without it resume an unfinished move, and return the new `Status`.

        Every process continues to serve, and all switch at once. Raises `MoveRefused` if the bundle can use no photo
        of some subject, unless `leave_behind` is set; such a subject then needs new photos.
        """
        return self.maintenance_service.migrate_bundle(bundle, leave_behind, progress)

    def roll_back(self, *, leave_behind: bool = False, progress: OnProgress | None = None) -> Status:
        """Cancel an unfinished move, or else move to the previous bundle, and return the new `Status`.

        Later enrolments and erasures stay. `leave_behind` is as in `move`. Raises `MoveRefused` if there is no
        previous bundle.
        """
        return self.maintenance_service.roll_back_bundle(leave_behind, progress)

    def refresh(self, out: str | os.PathLike[str] | None = None, *, progress: OnProgress | None = None) -> Status:
        """Refit the classical routes to the subjects, move to the resulting bundle, and return the new `Status`.

        The new directory `out` gets a copy that works without the gallery. Raises `InvalidDataset` if the bundle has
        no classical route, or if fewer than 20 subjects have two photos.
        """
        return self.maintenance_service.refit_bundle(out, progress)

    def close(self) -> None:
        """Wait for queued rechecks, write queued ledger rows and cached results, and close the database."""
        self.maintenance_service.save_caches()
        self._monitor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _get_key_name(caller: Caller | None) -> str | None:
    return caller.name if caller else None

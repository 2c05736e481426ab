"""Verify a claimed identity, under limits on how much a caller can learn from repeated attempts.

A decision is made first and counted afterwards, in the transaction that stores it. If a limit was reached in between,
the decision is discarded, even a match. So parallel attempts cannot exceed a limit.
"""

import math
import secrets
import time
from dataclasses import dataclass

from faceroute.errors import (
    FeaturesNeeded,
    InvalidChallenge,
    LivenessRequired,
    NoUsableFace,
    SubjectSuspended,
    TooManyAttempts,
)
from faceroute.faces.clips import Clip, read_photo_or_clip
from faceroute.gallery import challenges
from faceroute.gallery.active_bundle import BundleCache, convert_outdated_probe
from faceroute.gallery.records import AttemptLimits, Caller, Challenge
from faceroute.gallery.store import (
    MAX_RETRY_COUNT,
    ConcurrentChange,
    Store,
    SubjectRecord,
    create_retry_limit_error,
    create_unknown_subject_error,
)
from faceroute.monitor import Monitor
from faceroute.pipeline.probe import Probe, RemoteProbe
from faceroute.pipeline.template import Template
from faceroute.quality.liveness import PASSIVE, Liveness, has_liveness_failure, load_liveness_check
from faceroute.results import Identification, Result
from faceroute.storage.database import Database
from faceroute.storage.repository import Repository
from faceroute.storage.repository.access import FailureCounter
from faceroute.storage.repository.ledger import LedgerRow
from faceroute.storage.repository.subjects import SubjectLockout, SubjectRow
from faceroute.verifier import PhotoOrProbe, Verifier

#: Enough feature requests for one probe to pass through every step of a shipped cascade.
MAX_REQUESTS_PER_SUBJECT = 3
#: The stored name of the counter of a key's unsuccessful searches. No key can have such a name.
SEARCH_COUNTER_NAME = "{key_name}/searches"

Failures = FailureCounter | SubjectLockout | SubjectRow


@dataclass(frozen=True)
class Lockout:
    """Counts the failed attempts of subjects and API keys, and refuses attempts past `limits`."""

    database: Database
    limits: AttemptLimits

    def count_failures(self, failures: Failures) -> int:
        """Return the number of `failures` that have not expired."""
        if failures.failure_count and 0 < failures.failure_expiry - time.time() <= self.limits.max_expiry_seconds:
            return failures.failure_count
        return 0

    def check_subject(self, subject: SubjectLockout | SubjectRow) -> None:
        """Raise `SubjectSuspended` or `TooManyAttempts` unless `subject` may make an attempt."""
        if subject.is_suspended:
            raise SubjectSuspended("this subject is suspended")
        self._check_limit(subject, self.limits.per_subject, "subject")

    def check_key(self, counter: FailureCounter | None) -> None:
        """Raise `TooManyAttempts` unless the API key with this `counter` may make an attempt."""
        if counter:
            self._check_limit(counter, self.limits.per_key, "key")

    def compute_search_rate_factor(self, key_name: str | None) -> float:
        """Return the factor, at most 1, on the target rate of the next search by the API key `key_name`.

        Passers-by cause unsuccessful searches, so a lockout would let them disable an edge device. Past the limit,
        searches become stricter instead, so quickly that all further ones add up to at most the rates of the limit's.
        """
        if not key_name:
            return 1.0
        with self.database.connect() as repository:
            counter = repository.find_failure_counter(SEARCH_COUNTER_NAME.format(key_name=key_name))
        failure_count = self.count_failures(counter) if counter else 0
        return (self.limits.per_key / max(self.limits.per_key, failure_count)) ** 2

    def record_refusal(self, row_id: int, key_name: str | None, refusal: Exception) -> None:
        """Write the `refusal` of an attempt on the subject `row_id` to the ledger, unless they have been erased."""
        with self.database.begin_transaction(durable=False) as repository:
            if repository.lock_subject(row_id):
                repository.insert_event("refused", key_name, row_id, str(refusal))

    def record_decision(
        self, result: Result | Identification, row_id: int | None, key_name: str | None, is_failure: bool
    ) -> None:
        """Store `result` for the subject `row_id`, if any, and update the failure counts in the same transaction.

        `is_failure` holds if the probe was scored and did not pass, even if the decision is a retake. A match clears
        the subject's count, but not that of the key `key_name`. Raises `SubjectSuspended`, `TooManyAttempts` or
        `UnknownSubject`, and stores nothing, if the subject or the key may no longer make the attempt.
        """
        row = LedgerRow.from_result(result, key_name, row_id)
        with self.database.begin_transaction(durable=False) as repository:
            if row_id is not None:
                failure_count = self._count_subject_attempt(repository, row_id, bool(result), is_failure)
                row = row._replace(failed_attempts=failure_count)
            if key_name and isinstance(result, Result):
                self._count_key_attempt(repository, key_name, is_failure)
            elif key_name and is_failure:
                self._count_failed_search(repository, key_name)
            repository.insert_ledger_row(row)

    def record_barred_search(self, result: Identification, row_id: int, key_name: str | None) -> None:
        """Store the `result` of a search that found the subject `row_id`, who may not pass. Only the key is charged."""
        with self.database.begin_transaction(durable=False) as repository:
            is_enrolled = repository.lock_subject(row_id) is not None
            if key_name:
                self._count_failed_search(repository, key_name)
            repository.insert_ledger_row(LedgerRow.from_result(result, key_name, row_id if is_enrolled else None))

    def reserve_feature_request(self, row_id: int, key_name: str | None) -> str | None:
        """Record that an edge device may be asked for more features. Return the request's id, or None past a limit.

        Such a request is not an attempt, but it reveals that a cheap route nearly accepted the subject `row_id`. Past
        the limit, the device must send all features before any is scored, which costs bytes and locks nobody out.
        """
        with self.database.begin_transaction(durable=False) as repository:
            if not repository.lock_subject(row_id):
                raise create_unknown_subject_error()
            now = time.time()
            repository.delete_expired_feature_requests(now, now + self.limits.max_expiry_seconds)
            subject_count, key_count = repository.count_feature_requests(row_id, key_name)
            max_subject_count = min(MAX_REQUESTS_PER_SUBJECT, self.limits.per_subject)
            if subject_count >= max_subject_count or key_count >= self.limits.per_key:
                return None
            request_id = secrets.token_hex(8)
            repository.insert_feature_request(request_id, row_id, key_name, now + self.limits.seconds)
            return request_id

    def release_feature_request(self, request_id: str) -> None:
        """Delete the reservation `request_id`, since no request was sent."""
        with self.database.begin_transaction(durable=False) as repository:
            repository.delete_feature_request(request_id)

    def clear_feature_requests(self, row_id: int) -> None:
        """Delete all requests that concern the subject `row_id`, who has matched."""
        with self.database.begin_transaction(durable=False) as repository:
            repository.delete_subject_feature_requests(row_id)

    def _count_subject_attempt(self, repository: Repository, row_id: int, is_match: bool, is_failure: bool) -> int:
        """Lock the subject, check them, update their failure count, and return it."""
        subject = repository.lock_subject(row_id)
        if subject is None:
            raise create_unknown_subject_error()
        self.check_subject(subject)
        if is_failure:
            counter = self._add_failure(subject)
            repository.set_subject_failures(row_id, counter.failure_count, counter.failure_expiry)
            return counter.failure_count
        if is_match and subject.failure_count:
            repository.set_subject_failures(row_id, 0, 0)
        return 0 if is_match else self.count_failures(subject)

    def _count_key_attempt(self, repository: Repository, key_name: str, is_failure: bool) -> None:
        if is_failure:
            counter = repository.lock_failure_counter(key_name)
            self.check_key(counter)
            repository.set_failure_counter(key_name, self._add_failure(counter))
        else:
            self.check_key(repository.find_failure_counter(key_name))

    def _count_failed_search(self, repository: Repository, key_name: str) -> None:
        name = SEARCH_COUNTER_NAME.format(key_name=key_name)
        repository.set_failure_counter(name, self._add_failure(repository.lock_failure_counter(name)))

    def _add_failure(self, failures: Failures) -> FailureCounter:
        failure_count = self.count_failures(failures)
        expiry = failures.failure_expiry if failure_count else time.time() + self.limits.seconds
        return FailureCounter(failure_count + 1, expiry)

    def _check_limit(self, failures: Failures, limit: int, holder: str) -> None:
        if self.count_failures(failures) >= limit:
            wait_seconds = max(1, math.ceil(failures.failure_expiry - time.time()))
            raise TooManyAttempts(
                f"this {holder} has too many failed attempts; wait {wait_seconds} s, or have an admin clear them",
                wait_seconds,
            )


@dataclass(frozen=True)
class VerificationService:
    """Implements `verify`, `compare` and `challenge` of `Gallery`."""

    store: Store
    bundles: BundleCache
    monitor: Monitor
    lockout: Lockout

    def verify_subject(
        self,
        probe: PhotoOrProbe,
        subject_id: str,
        fmr: float | None,
        route: str | None,
        caller: Caller | None,
        challenge_id: str | None,
    ) -> Result:
        key_name = caller.name if caller else None
        required_liveness = caller.liveness if caller else None
        if challenge_id is not None:
            probe = self._evaluate_challenge(probe, subject_id, challenge_id, key_name)
            if required_liveness != PASSIVE:
                required_liveness = None

        row_id, verifier, template = self._load_claim(subject_id, key_name)
        liveness = resolve_required_liveness(required_liveness, probe)
        if template is None:
            raise NoUsableFace("the gallery's bundle can use none of this subject's photos; enrol new ones")
        request_id = self._reserve_feature_request(probe, row_id, key_name)
        try:
            attempt = verifier.run_attempt(
                convert_outdated_probe(verifier, probe),
                template,
                fmr,
                route,
                suspended_routes=self.monitor.get_suspended_routes(verifier.bundle.fingerprint),
                liveness=liveness,
            )
            self._record_result(attempt.result, row_id, key_name)
        except Exception as error:
            # The reservation stays only if the device is now asked for more features because of a score.
            if request_id and not (isinstance(error, FeaturesNeeded) and error.inconclusive):
                self.lockout.release_feature_request(request_id)
            raise
        if isinstance(probe, RemoteProbe) and attempt.result:
            self.lockout.clear_feature_requests(row_id)
        elif request_id:
            self.lockout.release_feature_request(request_id)
        self.monitor.sample_recheck(attempt)
        return attempt.result

    def compare_photos(
        self, probe: PhotoOrProbe, reference: PhotoOrProbe, fmr: float | None, route: str | None, caller: Caller | None
    ) -> Result:
        verifier = self.bundles.get_general_verifier()
        attempt = verifier.run_attempt(
            convert_outdated_probe(verifier, probe),
            convert_outdated_probe(verifier, reference),
            fmr,
            route,
            suspended_routes=self.monitor.get_suspended_routes(verifier.bundle.fingerprint),
            liveness=resolve_required_liveness(caller.liveness if caller else None, probe),
        )
        self.monitor.record_attempt(attempt, caller.name if caller else None)
        return attempt.result

    def issue_challenge(self, subject_id: str, key_name: str | None) -> Challenge:
        record = self._admit_attempt(subject_id, key_name)
        return challenges.issue_challenge(self.store.database, record.row.row_id, key_name)

    def _admit_attempt(self, subject_id: str, key_name: str | None) -> SubjectRecord:
        """Return the subject's record. A lockout raises before any scoring, so the response time reveals no score."""
        with self.store.database.connect() as repository:
            record = self.store.get_subject(repository, subject_id)
            key_counter = repository.find_failure_counter(key_name) if key_name else None
        try:
            self.lockout.check_subject(record.row)
            self.lockout.check_key(key_counter)
        except (SubjectSuspended, TooManyAttempts) as refusal:
            self.lockout.record_refusal(record.row.row_id, key_name, refusal)
            raise
        return record

    def _load_claim(self, subject_id: str, key_name: str | None) -> tuple[int, Verifier, Template | None]:
        """Admit the attempt, and return the subject's row id, and a verifier and their template for one bundle."""
        for _ in range(MAX_RETRY_COUNT):
            record = self._admit_attempt(subject_id, key_name)
            active = self.bundles.get_active_bundle(record.row.active_bundle)
            try:
                verifier = active.get_adapted_verifiers(record.row.gallery_revision).for_subjects
                return record.row.row_id, verifier, record.decrypt_template(verifier.bundle)
            except ConcurrentChange:
                continue
        raise create_retry_limit_error()

    def _reserve_feature_request(self, probe: PhotoOrProbe, row_id: int, key_name: str | None) -> str | None:
        """Reserve a request before an incomplete `probe` is scored, so that parallel calls cannot exceed the limit."""
        if not (isinstance(probe, RemoteProbe) and probe.missing_features):
            return None
        request_id = self.lockout.reserve_feature_request(row_id, key_name)
        if request_id is None:
            raise FeaturesNeeded(list(probe.missing_features), inconclusive=True)
        return request_id

    def _record_result(self, result: Result, row_id: int, key_name: str | None) -> None:
        is_failure = not result and (bool(result.steps) or has_liveness_failure(result.reason_codes))
        try:
            self.lockout.record_decision(result, row_id, key_name, is_failure)
        except (SubjectSuspended, TooManyAttempts) as refusal:
            self.lockout.record_refusal(row_id, key_name, refusal)
            raise

    def _evaluate_challenge(
        self, response: PhotoOrProbe, subject_id: str, challenge_id: str, key_name: str | None
    ) -> Probe:
        clip = None if isinstance(response, Probe) else read_photo_or_clip(response, "the probe")[0]
        if not isinstance(clip, Clip):
            raise InvalidChallenge("a challenge is answered with a video or with frames, not with one photo")
        record = self._admit_attempt(subject_id, key_name)
        turns = challenges.consume_challenge(self.store.database, challenge_id, record.row.row_id, key_name)
        return challenges.evaluate_response(self.bundles.get_general_verifier(), clip, turns)


def resolve_required_liveness(required_liveness: str | None, probe: PhotoOrProbe) -> Liveness | None:
    """Return the check to run on `probe` for an API key with `required_liveness`. An edge device runs its own.

    Raises `LivenessRequired` if the key requires a challenge.
    """
    if not required_liveness or isinstance(probe, RemoteProbe):
        return None
    if required_liveness != PASSIVE:
        raise LivenessRequired("this key may only verify a subject who answers a challenge")
    return load_liveness_check(PASSIVE)

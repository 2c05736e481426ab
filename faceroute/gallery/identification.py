"""Identify a face among all subjects. A fast route searches first, and the strongest only if that is inconclusive.

If one id of a face is suspended, the search names none of them.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from faceroute.bundle.model import Bundle
from faceroute.errors import (
    InvalidConfig,
    NoUsableFace,
    SubjectSuspended,
    TooManyAttempts,
    UnknownSubject,
    UnsupportedRate,
)
from faceroute.faces.clips import Clip, iterate_video_frames, open_video
from faceroute.gallery.active_bundle import BundleCache, convert_outdated_probe
from faceroute.gallery.records import Caller, Candidate
from faceroute.gallery.search import CANDIDATE_LIST_SIZES, Searcher, SearchResult
from faceroute.gallery.store import MAX_RETRY_COUNT, ConcurrentChange, Store, create_retry_limit_error
from faceroute.gallery.templates import get_search_routes
from faceroute.gallery.verification import Lockout, resolve_required_liveness
from faceroute.monitor import Monitor
from faceroute.pipeline.attempt import check_probe, get_outcome_reasons
from faceroute.pipeline.probe import Probe, RemoteProbe
from faceroute.pipeline.tracking import track_subjects
from faceroute.quality.liveness import has_liveness_failure
from faceroute.quality.reasons import Reason, get_codes, get_messages
from faceroute.results import Identification, Passage, generate_decision_id
from faceroute.selector.decision import Outcome, decide_outcomes
from faceroute.verifier import PhotoOrProbe

MAX_CANDIDATE_COUNT = 1000
#: The fast route's fraction of a search's target rate.
FAST_ROUTE_FRACTION = 0.1


@dataclass(frozen=True)
class IdentificationService:
    """Implements `identify`, `identify_each` and `candidates` of `Gallery`."""

    store: Store
    bundles: BundleCache
    monitor: Monitor
    lockout: Lockout
    searcher: Searcher
    #: None means the verifier's FMR.
    default_rate: float | None

    def identify_probe(self, source: PhotoOrProbe, rate: float | None, caller: Caller | None) -> Identification:
        key_name = caller.name if caller else None
        liveness = resolve_required_liveness(caller.liveness if caller else None, source)
        for _ in range(MAX_RETRY_COUNT):
            try:
                verifier = self.bundles.get_search_verifier()
                start_time = time.perf_counter()
                search_rate = validate_search_rate((self.default_rate or verifier.fmr) if rate is None else rate)
                search_rate *= self.lockout.compute_search_rate_factor(key_name)
                probe = verifier.resolve_probe(convert_outdated_probe(verifier, source), "the probe")
                source = probe  # A retry cannot read an open file again.
                reasons = check_probe(probe, verifier.liveness or liveness)
                search = SearchResult() if reasons else self._run_cascade(verifier.bundle, probe, search_rate)
                break
            except ConcurrentChange:
                continue
        else:
            raise create_retry_limit_error()

        if not reasons and not search.matches:
            reasons = _get_inconclusive_reasons(verifier.bundle, probe, search)
        unidentified = Identification(
            decision="retake" if reasons else "unknown",
            subject=None,
            reasons=list(get_messages(reasons)),
            reason_codes=list(get_codes(reasons)),
            llr=None,
            route=None if reasons else search.route,
            quality=probe.quality,
            treatments=list(probe.treatments),
            box=probe.box,
            rate=search_rate,
            extrapolated=search.is_extrapolated,
            searched=search.subject_count,
            milliseconds=(time.perf_counter() - start_time) * 1000,
            id=generate_decision_id(),
            bundle=verifier.bundle.fingerprint,
        )
        if search.matches:
            return self._record_match(unidentified, search, caller)
        is_failure = not reasons or search.subject_count > 0 or has_liveness_failure(unidentified.reason_codes)
        self.lockout.record_decision(unidentified, None, key_name, is_failure)
        return unidentified

    def identify_tracks(
        self, video: str | os.PathLike[str] | Clip, rate: float | None, caller: Caller | None
    ) -> Iterator[Passage]:
        extractor = self.bundles.get_active_bundle().verifier.extractor
        with ExitStack() as stack:
            if isinstance(video, Clip):
                frames = video.iterate_frames("the clip")
            else:
                frames = iterate_video_frames(stack.enter_context(closing(open_video(video))))
            for track in track_subjects(extractor, frames):
                identification = self.identify_probe(track.extract_probe(extractor), rate, caller)
                yield Passage(
                    **vars(identification),
                    first_seen=round(track.first_seen, 2),
                    last_seen=round(track.latest.timestamp, 2),
                    others=track.others,
                )

    def list_candidates(self, source: PhotoOrProbe, count: int) -> list[Candidate]:
        if not 1 <= count <= MAX_CANDIDATE_COUNT:
            raise InvalidConfig(f"k must be from 1 to {MAX_CANDIDATE_COUNT}, got {count}")
        for _ in range(MAX_RETRY_COUNT):
            try:
                verifier = self.bundles.get_search_verifier()
                probe = verifier.resolve_probe(convert_outdated_probe(verifier, source), "the probe")
                source = probe  # A retry cannot read an open file again.
                if probe.reasons:
                    raise NoUsableFace("; ".join(probe.reasons))
                bundle = verifier.bundle
                with self.store.database.begin_snapshot() as repository:
                    candidates, _ = self.searcher.score_candidates(
                        repository, bundle, bundle.strongest_route, probe, count + CANDIDATE_LIST_SIZES[0]
                    )
            except ConcurrentChange:
                continue
            return [Candidate(scored.record.decrypt_id(), scored.z_score, scored.llr) for scored in candidates[:count]]
        raise create_retry_limit_error()

    def _run_cascade(self, bundle: Bundle, probe: Probe, rate: float) -> SearchResult:
        """Search with the fast route unless it is suspended, and then with the strongest if that is still needed."""
        strongest_route, *fast_routes = get_search_routes(bundle)
        rate_fractions = {}
        # Asking an edge device for more features would tell it that the fast route nearly found someone.
        if not isinstance(probe, RemoteProbe):
            suspended_routes = self.monitor.get_suspended_routes(bundle.fingerprint)
            rate_fractions = {name: FAST_ROUTE_FRACTION for name in fast_routes if name not in suspended_routes}
        rate_fractions[strongest_route] = 1 - FAST_ROUTE_FRACTION * len(fast_routes)
        for route_name, fraction in rate_fractions.items():
            probe.get_route_features(bundle.routes[route_name])  # The networks run before a connection is taken.
            with self.store.database.begin_snapshot() as repository:
                search = self.searcher.search_route(repository, bundle, route_name, probe, fraction * rate)
            if _is_conclusive(search, bundle.thresholds[route_name].reject_llr):
                break
        return search

    def _record_match(
        self, unidentified: Identification, search: SearchResult, caller: Caller | None
    ) -> Identification:
        """Record and return the result for the best match: `identified`, or `unknown` if the subject may not pass."""
        key_name = caller.name if caller else None
        best_match = search.matches[0]
        suspended_row_ids = search.suspended_matches + search.suspended_links
        if suspended_row_ids:
            barred_row_id = suspended_row_ids[0]
            code = SubjectSuspended.code
            cause = "this subject is suspended"
            if barred_row_id != best_match.row_id:
                cause = "another id with the same face is suspended"
        else:
            subject_id = best_match.record.decrypt_id()
            identified = replace(unidentified, decision="identified", subject=subject_id, llr=best_match.llr)
            try:
                self.lockout.record_decision(identified, best_match.row_id, key_name, is_failure=False)
                return identified
            except UnknownSubject:  # The subject was erased during the search.
                self.lockout.record_decision(unidentified, None, key_name, is_failure=True)
                return unidentified
            except (SubjectSuspended, TooManyAttempts) as refusal:
                barred_row_id = best_match.row_id
                code = refusal.code
                cause = str(refusal)
        barred = replace(unidentified, reasons=[f"a subject was found, but {cause}"], reason_codes=[code])
        self.lockout.record_barred_search(barred, barred_row_id, key_name)
        # The reason reveals that the face is enrolled, so only an admin sees it.
        return barred if caller is None or caller.role == "admin" else unidentified


def validate_search_rate(rate: float) -> float:
    """Return `rate` as a float. Raises `UnsupportedRate` unless it is in the open interval (0, 1)."""
    if not 0 < float(rate) < 1:
        raise UnsupportedRate(f"rate must lie between 0 and 1, such as 0.001; got {rate!r}")
    return float(rate)


def _is_conclusive(search: SearchResult, reject_llr: float) -> bool:
    """Return whether a fast route's `search` makes that of the strongest route unnecessary."""
    if search.matches:
        # Where the fast route's threshold is extrapolated, the strongest route may have a measured one.
        return not (search.is_extrapolated or search.resembles_suspended)
    if not search.subject_count:
        return False
    # A search needs more evidence than one comparison does, so it can reject at a higher LLR.
    return search.best_llr <= min(0, reject_llr + math.log10(search.subject_count) / 2)


def _get_inconclusive_reasons(bundle: Bundle, probe: Probe, search: SearchResult) -> tuple[Reason, ...]:
    """Return the reason for a retake if `probe` is too poor for a `search` without a match to show an impostor.

    The search counts as one rejected comparison with its best LLR, against a clearly recognisable reference.
    """
    assert probe.quality
    outcome = decide_outcomes(
        bundle.gate,
        z_score=0.0,
        threshold=math.inf,
        llr=search.best_llr,
        probe_recognisability=probe.recognisability,
        probe_yaw=probe.quality.yaw,
        reference_recognisability=1.0,
    )
    return get_outcome_reasons(Outcome(outcome.item()), probe)

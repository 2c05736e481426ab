"""An edge device: it tracks faces, selects frames, sends their features, and emits the server's decisions as events."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from faceroute.arrays import Array
from faceroute.client import Client, ServiceError
from faceroute.edge.bundle import DoorBundle
from faceroute.edge.frames import Source
from faceroute.edge.packet import Answer, EdgeDecision, Packet
from faceroute.edge.transactions import SUFFICIENT_QUALITY_SCORE, TIME_TOLERANCE_SECONDS, TIMEOUT_SECONDS, Transaction
from faceroute.errors import CameraDown, Error, NoFrames, UnreadablePhoto, WrongBundle
from faceroute.faces.face import Box
from faceroute.faces.photo import Photo
from faceroute.faces.video import Video
from faceroute.pipeline.attempt import check_probe
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.tracking import Track, Tracker
from faceroute.quality.liveness import PASSIVE, Liveness, has_liveness_failure, load_liveness_check
from faceroute.quality.reasons import get_codes, get_messages

RESPONSE_ADAPTER = TypeAdapter(Answer)
VERIFICATION_DECISIONS = ("match", "no_match", "retake")
IDENTIFICATION_DECISIONS = ("identified", "unknown", "retake")
UNEXPECTED_RESPONSE_CODE = "unexpected_reply"

#: How long a face must have stopped improving before a frame below `SUFFICIENT_QUALITY_SCORE` is sent.
WINDOW_SECONDS = 0.5


# The field names are the keys of the JSON that `faceroute edge` prints, and must not change.
@dataclass(frozen=True)
class Event:
    """The outcome for one badge or one tracked face. It is true only for the decisions "match" and "identified".

    `as_dict()` returns the fields for JSON, together with that truth value as `open`.
    """

    #: "match" or "no_match" for a badge, "identified" or "unknown" without one, or "retake". "refused" means that the
    #: server rejected the badge or the key, and "unavailable" that another error prevented a decision.
    decision: EdgeDecision | Literal["refused", "unavailable"]
    #: The subject id on the badge, or that of the identified subject.
    subject: str | None = None
    #: Why a retake is needed, or the error's message.
    reasons: tuple[str, ...] = ()
    #: The error code, if the decision is "refused" or "unavailable".
    code: str | None = None
    #: The id of the decision in the server's ledger, if the server decided.
    id: str | None = None
    #: The fingerprint of the bundle that was used.
    bundle: str | None = None
    #: The index of the selected frame, from 0: among all frames of a video, or among those read from a camera.
    frame: int | None = None
    #: The face's x, y, width and height in that frame, in pixels.
    box: Box | None = None
    #: The largest number of other faces that were in view together with this one.
    others: int = 0
    #: When the event was created, in Unix seconds.
    time: float = field(default_factory=time.time)
    #: A stable code for each of `reasons`.
    reason_codes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.decision in ("match", "identified")

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values, with the event's truth value as `open`."""
        return {"open": bool(self)} | vars(self)


@dataclass(frozen=True)
class LoadedEdgeBundle:
    """The server's edge bundle, with its components loaded on this device."""

    bundle: DoorBundle
    extractor: Extractor
    #: How often the server's first route needed each tuple of feature indices. That route depends on the reference,
    #: which the device does not have, so the device starts with the most frequent tuple.
    initial_request_counts: Counter[tuple[int, ...]] = field(default_factory=Counter)


class Door:
    """An edge device that sends face features to the server and yields its decisions. It is not thread-safe.

    `client` is a `Client` with an edge key. `liveness` is the name of an installed check, or a function
    `(pixels, box) -> bool`; with None, a printed photo is accepted. The best frame of a face is sent once its quality
    suffices, or has not improved for `window` seconds. `search_rate` replaces the server's false-positive
    identification rate. Raises `InvalidConfig` or `ModelUnavailable` if the liveness check cannot be loaded.
    """

    def __init__(
        self,
        client: Client,
        liveness: Liveness | str | None = PASSIVE,
        window: float = WINDOW_SECONDS,
        search_rate: float | None = None,
    ) -> None:
        self._client = client
        self._liveness = load_liveness_check(liveness)
        self._window_seconds = window
        self._search_rate = search_rate
        self._loaded: LoadedEdgeBundle | None = None

    def synchronize_bundle(self) -> LoadedEdgeBundle:
        """Fetch the server's edge bundle, load its components, and return both. The other methods do so as needed.

        Raises `ServiceError`, `InvalidBundle`, `InvalidConfig` or `ModelUnavailable`, and then keeps the previous one.
        """
        bundle = DoorBundle.from_response(self._client.door_bundle())
        self._loaded = LoadedEdgeBundle(bundle, bundle.build_extractor())
        return self._loaded

    def check_badges(self, source: Source, badges: Iterable[str]) -> Iterator[Event]:
        """Yield one `Event` for each subject id in `badges`, by verifying the nearest face in the next frames.

        `source` is a result of `open_source`. Each badge gets one attempt. Raises `NoFrames` if `source` ends first,
        and `UnreadablePhoto` if it cannot be decoded. Any other `Error` becomes a "refused" or "unavailable" event.
        """
        for claimed_id in badges:
            start_time = source.now
            try:
                event = self._verify_claim(source, claimed_id)
            except Error as error:
                # The test is for the exact type, because the subclass `CameraDown` is temporary.
                if type(error) in (NoFrames, UnreadablePhoto):
                    raise
                event = build_error_event(error, claimed_id)
            yield event
            if isinstance(source, Video):
                # In a video, each claim consumes at least one window of frames.
                _skip_frames(source, start_time, self._window_seconds)

    def identify(self, source: Source) -> Iterator[Event]:
        """Yield an `Event` for each face that appears in `source`, a result of `open_source`, until that ends.

        A face is sent again when a much better frame arrives, and all its attempts share the search rate. A face that
        is reported as rejected and is then identified gives a second event. Server errors become "refused" or
        "unavailable" events, and a disconnected camera is waited for. Raises `UnreadablePhoto` if a video cannot be
        decoded, and `NoFrames` when a pipe is closed.
        """
        while not self._loaded:
            try:
                self.synchronize_bundle()
            except Error as error:
                yield build_error_event(error)
                if not _skip_frames(source, source.now, TIMEOUT_SECONDS):
                    return
        yield from self._identify_tracks(source)

    @property
    def _current(self) -> LoadedEdgeBundle:
        """The loaded bundle. Any attempt replaces it if the server has migrated to another."""
        assert self._loaded
        return self._loaded

    def _identify_tracks(self, source: Source) -> Iterator[Event]:
        """Track the faces in `source`, and advance each one's transaction after every frame."""
        tracker = Tracker(self._current.extractor)
        transactions: dict[Track, Transaction] = {}
        pending_events: dict[Track, Event] = {}
        while True:
            pixels = _read_frame(source)
            if pixels is None:
                ended_tracks = tracker.tracks
            else:
                tracker.extractor = self._current.extractor
                ended_tracks = tracker.process_frame(Photo(pixels), source.now, source.frames_read - 1)
            for track in dict.fromkeys([*ended_tracks, *tracker.tracks]):
                if track not in transactions:
                    transactions[track] = Transaction(track, self._current.bundle.shares)
                has_ended = track in ended_tracks
                event = self._advance_transaction(transactions[track], pending_events, source, has_ended)
                if event is not None:
                    yield event
                if has_ended:
                    del transactions[track]
            if pixels is None:
                return

    def _advance_transaction(
        self, transaction: Transaction, pending_events: dict[Track, Event], source: Source, has_ended: bool
    ) -> Event | None:
        """Make any attempt that is due, and return the event to emit now, if there is one.

        A failed attempt's event stays in `pending_events` while a much better frame may still arrive. `has_ended` tells
        whether the track has ended.
        """
        track = transaction.track
        if transaction.is_due(math.inf if has_ended else source.now, self._window_seconds):
            pending_events[track] = self._attempt_best_frame(transaction, None)

        has_timed_out = has_ended or transaction.has_stopped_improving(source.now, TIMEOUT_SECONDS)
        has_outcome = transaction.is_reported or track in pending_events
        if has_timed_out and track.is_confirmed and not has_outcome:
            # A face without a usable frame also gets an event, which is usually a retake.
            pending_events[track] = self._attempt_best_frame(transaction, None)

        if track in pending_events and (transaction.is_accepted or has_timed_out or not transaction.may_improve):
            return _release_event(transaction, pending_events.pop(track))
        return None

    def _verify_claim(self, source: Source, claimed_id: str) -> Event:
        """Make one attempt on the nearest face. After a failure, the subject can repeat the claim."""
        loaded = self._loaded or self.synchronize_bundle()
        track, last_photo = self._track_nearest_face(source, loaded.extractor)
        if last_photo is None:
            raise NoFrames("the video ended before the badges did")
        if track:
            return self._attempt_best_frame(Transaction(track, fmr_fractions=[1]), claimed_id)
        # A rotated or very dark face needs the detection passes that a single photo gets.
        event = self._request_decision(loaded.extractor.extract_probe(last_photo), claimed_id, 1)
        return replace(event, frame=source.frames_read - 1)

    def _track_nearest_face(self, source: Source, extractor: Extractor) -> tuple[Track | None, Photo | None]:
        """Read frames until the nearest face has one to send, or a timeout. Return its track and the last frame."""
        start_time = source.now
        tracker = Tracker(extractor)
        nearest_track = None
        last_photo = None
        while not _has_elapsed(source, start_time, max(self._window_seconds, TIMEOUT_SECONDS)):
            pixels = source.read()
            if pixels is None:
                break
            last_photo = Photo(pixels)
            tracker.process_frame(last_photo, source.now, source.frames_read - 1)
            nearest_track = max(tracker.tracks, key=lambda track: track.cumulative_size, default=nearest_track)
            if nearest_track and self._is_ready_to_verify(nearest_track, source, start_time):
                break
        return nearest_track, last_photo

    def _is_ready_to_verify(self, track: Track, source: Source, start_time: float) -> bool:
        """Return whether the best frame of `track` suffices, or has stopped improving a window after `start_time`."""
        if track.best.probe.retake_reasons:
            return False
        if track.best.quality_score >= SUFFICIENT_QUALITY_SCORE:
            return True
        is_improving = track.improvement_timestamp > max(track.first_seen, source.now - self._window_seconds / 4)
        return _has_elapsed(source, start_time, self._window_seconds) and not is_improving

    def _attempt_best_frame(self, transaction: Transaction, claimed_id: str | None) -> Event:
        """Verify the track's best frame against `claimed_id`, or identify it for None, and update `transaction`."""
        track = transaction.track
        frame_index = track.best.frame_index
        probe = track.extract_probe(self._current.extractor, require_single_face=claimed_id is not None)
        try:
            event = self._request_decision(probe, claimed_id, transaction.fmr_fractions[transaction.attempt_count])
        except Error as error:
            event = build_error_event(error, claimed_id)
        if event.decision == "retake" and not event.id:
            # Nothing was sent, so no attempt is used. The subject may still follow the advice.
            track.reset_best_frame()
        elif event.code:
            transaction.record_error()
        else:
            transaction.record_decision(is_accepted=bool(event))
        return replace(event, frame=frame_index, box=probe.box, others=track.others)

    def _request_decision(self, probe: Probe, claimed_id: str | None, fmr_fraction: float) -> Event:
        """Submit `probe`. If the server has migrated to another bundle, load that and submit it once more."""
        try:
            return self._submit_probe(probe, claimed_id, fmr_fraction)
        except ServiceError as error:
            if error.code != WrongBundle.code or not probe.face:
                raise
        extractor = self.synchronize_bundle().extractor
        return self._submit_probe(extractor.convert_probe(probe), claimed_id, fmr_fraction)

    def _submit_probe(self, probe: Probe, claimed_id: str | None, fmr_fraction: float) -> Event:
        """Return a retake if `probe` fails the quality gate or the liveness check, and otherwise the server's event."""
        reasons = check_probe(probe, self._liveness)
        if reasons:
            response = Answer("retake", reasons=get_messages(reasons), reason_codes=get_codes(reasons))
            if has_liveness_failure(response.reason_codes):
                # The server records a liveness failure, and counts it as a failed attempt.
                assert probe.quality
                packet = Packet(probe.quality, live=False, features={}, treatments=probe.treatments, spoofed=True)
                response = replace(response, id=self._send_packet(packet, claimed_id, fmr_fraction).id)
        else:
            response = self._exchange_features(probe, claimed_id, fmr_fraction)

        expected_decisions = IDENTIFICATION_DECISIONS if claimed_id is None else VERIFICATION_DECISIONS
        if response.decision == "more" or response.decision not in expected_decisions:
            raise ServiceError(
                f"the server's decision must be one of {', '.join(expected_decisions)}, got {response.decision}",
                UNEXPECTED_RESPONSE_CODE,
            )
        return Event(
            decision=response.decision,
            subject=response.subject if claimed_id is None else claimed_id,
            reasons=response.reasons,
            id=response.id,
            bundle=self._current.bundle.fingerprint,
            reason_codes=response.reason_codes,
        )

    def _exchange_features(self, probe: Probe, claimed_id: str | None, fmr_fraction: float) -> Answer:
        """Send the features that the server most often needs first, and add those it requests until it decides."""
        assert probe.quality is not None
        features = self._current.bundle.features
        request_counts = self._current.initial_request_counts
        initial_indices = max(request_counts, key=request_counts.__getitem__, default=())
        sent_indices = set(initial_indices)
        while True:
            vectors = {index: features[index].compute_vector(probe) for index in sorted(sent_indices)}
            packet = Packet(probe.quality, self._liveness is not None, vectors, probe.treatments)
            response = self._send_packet(packet, claimed_id, fmr_fraction)
            # Indices outside the bundle are ignored, so a faulty server cannot keep this loop running.
            requested_indices = tuple(index for index in range(len(features)) if index in response.needs)
            if response.decision != "more" or sent_indices.issuperset(requested_indices):
                break
            sent_indices.update(requested_indices)
            if not response.unsure:
                initial_indices = requested_indices
        if initial_indices:
            request_counts[initial_indices] += 1
        return response

    def _send_packet(self, packet: Packet, claimed_id: str | None, fmr_fraction: float) -> Answer:
        content = packet.to_bytes(self._current.bundle)
        response = self._client.send_features(content, claimed_id, self._search_rate, fmr_fraction)
        try:
            return RESPONSE_ADAPTER.validate_python(response)
        except ValidationError:
            raise ServiceError("the response is not from a faceroute server", UNEXPECTED_RESPONSE_CODE) from None


def build_error_event(error: Error, claimed_id: str | None = None) -> Event:
    """Return the event for `error` and any `claimed_id`: "refused" for a server's 4xx error, else "unavailable"."""
    is_refused = (
        isinstance(error, ServiceError) and error.code != UNEXPECTED_RESPONSE_CODE and 400 <= (error.status or 0) < 500
    )
    return Event(
        decision="refused" if is_refused else "unavailable",
        subject=claimed_id,
        reasons=(str(error),),
        code=error.code,
        reason_codes=(error.code,),
    )


def _release_event(transaction: Transaction, event: Event) -> Event | None:
    """Return `event` to be emitted, or None if it is a failure and `transaction` has already emitted an event."""
    if transaction.is_reported and not event:
        return None
    transaction.is_reported = True
    return replace(event, others=transaction.track.others)


def _read_frame(source: Source) -> Array | None:
    """Return the next frame of `source`, or None at its end. It waits for a disconnected camera to reconnect."""
    while True:
        with suppress(CameraDown):
            return source.read()


def _skip_frames(source: Source, start_time: float, seconds: float) -> bool:
    """Discard frames until `seconds` after `start_time`. Return False if `source` ends first."""
    while not _has_elapsed(source, start_time, seconds):
        if _read_frame(source) is None:
            return False
    return True


def _has_elapsed(source: Source, start_time: float, seconds: float) -> bool:
    """Return whether `seconds` have passed since `start_time`, on the clock of `source`."""
    return source.now - start_time + TIME_TOLERANCE_SECONDS >= seconds

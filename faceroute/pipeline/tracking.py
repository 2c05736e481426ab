"""Track faces across frames, and keep each track's best frame. Only quality selects it, so a track is one attempt."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from faceroute.arrays import Array
from faceroute.faces.face import CROP_SIZE, Face
from faceroute.faces.locate import COMPETING_FACE_SIZE_RATIO
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.quality.gate import MULTIPLE_FACES

#: The detector's input size in pixels. It detects a face of a thirtieth of the frame's width.
DETECTION_SIZE = 320
MAX_FACES_PER_FRAME = 8
#: A track ends after this long without an observation.
TRACK_TIMEOUT_SECONDS = 1.5
#: Without embeddings to compare, a face continues a track by position, and only within this interval.
POSITION_TIMEOUT_SECONDS = 0.5
#: The cosine from which a face continues a track. Consecutive frames of one subject are far above it, and impostors
#: almost never reach it.
MIN_TRACK_SIMILARITY = 0.6
#: A smaller increase of the quality score is noise.
MIN_QUALITY_GAIN = 0.02
#: A track that is shorter and never usable is treated as a false detection.
MIN_TRACK_SECONDS = 1.0
#: How many frames, beside the best one, a track keeps for the liveness check.
LIVENESS_FRAME_COUNT = 4


@dataclass(frozen=True)
class Observation:
    """One face in one frame."""

    probe: Probe
    face: Face
    #: In seconds from the start of the video.
    timestamp: float
    frame_index: int
    #: The quality estimator's unit embedding. None if the face is not clearly recognisable.
    embedding: Array | None
    #: The sizes, in pixels, of the other faces in the frame.
    other_face_sizes: tuple[float, ...]

    @property
    def quality_score(self) -> float:
        """From 0 to 1. It penalizes a small face or a profile, which can be recognisable and still score low."""
        assert self.probe.quality
        quality = self.probe.quality
        framing = math.cos(math.radians(quality.yaw)) * min(1, quality.face_size / CROP_SIZE)
        return quality.recognisability * math.sqrt(framing) * (0.5 if self.probe.retake_reasons else 1)

    @property
    def has_competing_face(self) -> bool:
        """Whether another face in the frame is about as large."""
        return max(self.other_face_sizes, default=0) >= COMPETING_FACE_SIZE_RATIO * self.face.detection.size


@dataclass(eq=False)
class Track:
    """The observations of one subject, from entering the view to leaving it."""

    #: In seconds from the start of the video.
    first_seen: float
    best: Observation
    latest: Observation
    latest_with_embedding: Observation | None = None
    #: The timestamp at which the best quality score last rose by `MIN_QUALITY_GAIN`, and its value then.
    improvement_timestamp: float = 0
    improvement_score: float = -1
    #: The largest number of other faces that were in view at once.
    others: int = 0
    liveness_faces: deque[Face] = field(default_factory=lambda: deque(maxlen=LIVENESS_FRAME_COUNT))
    #: The sum of the face's size over all frames. It is largest for the subject who is nearest for longest.
    cumulative_size: float = 0

    @property
    def is_confirmed(self) -> bool:
        """Whether the track has a usable frame, or has lasted too long to be a false detection."""
        return not self.best.probe.retake_reasons or self.latest.timestamp - self.first_seen >= MIN_TRACK_SECONDS

    def add_observation(self, observation: Observation) -> None:
        """Extend the track by `observation`, which must be its latest."""
        self.latest = observation
        self.others = max(self.others, len(observation.other_face_sizes))
        if observation.embedding is not None:
            self.latest_with_embedding = observation
        self.cumulative_size += observation.face.detection.size
        if observation.quality_score > self.best.quality_score:
            self.best = observation
        if self.best.quality_score >= self.improvement_score + MIN_QUALITY_GAIN:
            self.improvement_timestamp = observation.timestamp
            self.improvement_score = self.best.quality_score
        if not observation.probe.retake_reasons and observation.quality_score > 0.9 * self.best.quality_score:
            self.liveness_faces.append(observation.face)

    def reset_best_frame(self) -> None:
        """Discard all frames but the latest, as when the subject has been asked to stand elsewhere."""
        self.best = self.latest
        self.improvement_timestamp = self.latest.timestamp
        self.improvement_score = self.latest.quality_score
        self.liveness_faces.clear()

    def extract_probe(self, extractor: Extractor, require_single_face: bool = False) -> Probe:
        """Return the treated probe of the best frame. With `require_single_face`, a competing face causes a retake."""
        face = self.best.face
        probe = extractor.apply_treatments(extractor.measure_face(face))
        reasons = probe.retake_reasons
        if require_single_face and self.best.has_competing_face:
            reasons = (MULTIPLE_FACES, *reasons)
        other_frames = [other for other in self.liveness_faces if other is not face]
        return replace(probe, retake_reasons=reasons, other_frames=other_frames)

    def compute_affinity(self, observation: Observation) -> float:
        """Return a positive value if `observation` may continue the track. Similarity outweighs position."""
        references = (self.latest_with_embedding, self.best)
        embeddings = [reference.embedding for reference in references if reference and reference.embedding is not None]
        if embeddings and observation.embedding is not None:
            similarity = max(float(embedding @ observation.embedding) for embedding in embeddings)
            if similarity >= MIN_TRACK_SIMILARITY:
                return 1 + similarity + self._compute_proximity(observation) / 10
        elif observation.timestamp - self.latest.timestamp <= POSITION_TIMEOUT_SECONDS:
            return self._compute_proximity(observation)
        return 0

    def _compute_proximity(self, observation: Observation) -> float:
        """Return 1 for the position and size of the latest observation, falling to 0 as either differs."""
        previous = self.latest.face.detection
        current = observation.face.detection
        displacement = math.dist(previous.centre, current.centre) / previous.size
        return max(0, 1 - displacement - abs(math.log2(current.size / previous.size)))


class Tracker:
    """Assigns the faces of successive frames to tracks. It is not thread-safe, and its memory use is bounded."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor = extractor
        #: The tracks that have not ended.
        self.tracks: list[Track] = []

    def detect_observations(self, photo: Photo, timestamp: float, frame_index: int) -> list[Observation]:
        """Return an observation for each face in the frame `photo`, the largest first. `timestamp` is in seconds."""
        size = min(DETECTION_SIZE, 32 * math.ceil(max(photo.width, photo.height) / 32))
        probes = self.extractor.extract_all_probes(photo, [size], MAX_FACES_PER_FRAME)
        observations = []
        for probe in probes:
            assert probe.face
            other_sizes = tuple(other.face.detection.size for other in probes if other.face and other is not probe)
            embedding = None
            if not probe.retake_reasons and probe.recognisability >= self.extractor.gate.clear_recognisability:
                embedding = self.extractor.quality_estimator.compute_embedding(probe.face)
            observations.append(Observation(probe, probe.face, timestamp, frame_index, embedding, other_sizes))
        return observations

    def process_frame(self, photo: Photo, timestamp: float, frame_index: int = 0) -> list[Track]:
        """Update the tracks with the next frame, at `timestamp` seconds. Return the tracks that have ended."""
        ended = [track for track in self.tracks if timestamp - track.latest.timestamp > TRACK_TIMEOUT_SECONDS]
        self.tracks = [track for track in self.tracks if track not in ended]
        unassigned = dict(enumerate(self.detect_observations(photo, timestamp, frame_index)))
        candidates = []
        for track in self.tracks:
            for index, observation in unassigned.items():
                candidates.append((track.compute_affinity(observation), track, index))

        continued: set[Track] = set()
        for affinity, track, index in sorted(candidates, key=lambda candidate: -candidate[0]):
            if affinity > 0 and index in unassigned and track not in continued:
                track.add_observation(unassigned.pop(index))
                continued.add(track)
        for observation in unassigned.values():
            track = Track(timestamp, observation, observation)
            track.add_observation(observation)
            self.tracks.append(track)
        return ended


def track_subjects(extractor: Extractor, frames: Iterable[tuple[float, Photo]]) -> Iterator[Track]:
    """Yield each confirmed track in `frames` when it ends. A frame is a timestamp in seconds and a photo."""
    tracker = Tracker(extractor)
    for frame_index, (timestamp, photo) in enumerate(frames):
        yield from (track for track in tracker.process_frame(photo, timestamp, frame_index) if track.is_confirmed)
    yield from (track for track in tracker.tracks if track.is_confirmed)


def extract_clip_probe(extractor: Extractor, frames: Iterable[tuple[float, Photo]]) -> Probe:
    """Return the probe of the best frame of the subject who is nearest for longest in `frames`."""
    last_photo = deque[Photo](maxlen=1)

    def read_frames() -> Iterator[tuple[float, Photo]]:
        for timestamp, photo in frames:
            last_photo.append(photo)
            yield timestamp, photo

    track = max(track_subjects(extractor, read_frames()), key=lambda track: track.cumulative_size, default=None)
    if track:
        return track.extract_probe(extractor, require_single_face=True)
    # A rotated, very dark or very small face needs the detection passes that a single photo gets.
    return extractor.extract_probe(last_photo[0])

"""Detect the head turns in a challenge response. A rotating head shows parallax, and a rotating flat photo does not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.tracking import Observation, Track, Tracker

#: The subject's own left and right.
Turn = Literal["left", "right"]
#: The nose's displacement across the plane of eyes and mouth, in eye distances, that counts as a turn. It corresponds
#: to about 20 degrees of yaw.
MIN_TURN_DISPLACEMENT = 0.15
#: Within this displacement, the head faces the camera again.
MAX_FRONTAL_DISPLACEMENT = 0.1
#: A steeply rotated photo biases the detector's landmarks. So for a face under this fraction of its initial aspect
#: ratio, the required displacement grows by `FORESHORTENING_PENALTY` times the difference.
MIN_ASPECT_FRACTION = 0.75
FORESHORTENING_PENALTY = 0.4


@dataclass(frozen=True)
class ChallengeResponse:
    """The head turns that a clip shows, and the frames to verify."""

    turns: list[Turn]
    #: The best frame, which is compared with the subject's template.
    probe: Probe
    #: The first frame, the last, and the best of each turn and each return. All must show the subject in `probe`.
    key_frames: list[Probe]


def detect_head_turns(
    extractor: Extractor, frames: Iterable[tuple[float, Photo]], max_turn_count: int
) -> ChallengeResponse | None:
    """Return the turns in `frames`, or None if no frame has a single usable face.

    The first usable frame must be frontal. Reading stops once there are more than `max_turn_count` turns.
    """
    track = None
    frontal_offsets: list[float] = []
    peak_displacement = 0.0
    # The successive poses, each with its best observation. None is the frontal pose.
    poses: list[tuple[Turn | None, Observation]] = []
    for observation in _iterate_usable_observations(extractor, frames):
        nose_offset, aspect_ratio = _measure_face_geometry(observation)
        if not track:
            track = Track(observation.timestamp, observation, observation)
            first_observation = observation
            frontal_offset = nose_offset
            initial_aspect_ratio = aspect_ratio
        track.add_observation(observation)

        displacement = abs(nose_offset - frontal_offset)
        foreshortening = max(0, MIN_ASPECT_FRACTION - aspect_ratio / initial_aspect_ratio)
        min_displacement = MIN_TURN_DISPLACEMENT + FORESHORTENING_PENALTY * foreshortening
        # A head never returns to its exact starting pose, so a clear retreat from the peak also counts as a return.
        is_turned = bool(poses and poses[-1][0])
        peak_displacement = max(peak_displacement, displacement) if is_turned else displacement
        is_between_poses = MAX_FRONTAL_DISPLACEMENT < displacement < min_displacement
        if is_between_poses and peak_displacement - displacement < MAX_FRONTAL_DISPLACEMENT:
            continue

        pose: Turn | None = None
        if displacement < min_displacement:
            # One frame is a noisy estimate of the frontal offset, so all frontal frames are averaged.
            frontal_offsets.append(nose_offset)
            frontal_offset = float(np.mean(frontal_offsets))
        else:
            pose = "left" if nose_offset > frontal_offset else "right"
        if not poses or poses[-1][0] != pose:
            poses.append((pose, observation))
        elif observation.quality_score > poses[-1][1].quality_score:
            poses[-1] = pose, observation
        if len(poses) > 2 * max_turn_count + 1:
            break

    if not track:
        return None
    key_observations = [first_observation, track.latest, *(observation for _, observation in poses)]
    key_frames = list(dict.fromkeys(observation.probe for observation in key_observations))
    return ChallengeResponse([pose for pose, _ in poses if pose], track.extract_probe(extractor), key_frames)


def _iterate_usable_observations(extractor: Extractor, frames: Iterable[tuple[float, Photo]]) -> Iterator[Observation]:
    """Yield the largest face of each frame, if it passes the quality gate and has no competing face."""
    tracker = Tracker(extractor)
    for timestamp, photo in frames:
        observations = tracker.detect_observations(photo, timestamp, 0)
        if observations and not observations[0].probe.retake_reasons and not observations[0].has_competing_face:
            yield observations[0]


def _measure_face_geometry(observation: Observation) -> tuple[float, float]:
    """Return the nose's offset to the viewer's right in eye distances, and the face's width over its height.

    The offset is measured along the face's own axes, so no affine transform of a flat image changes it.
    """
    left_eye, right_eye, nose, left_corner, right_corner = observation.face.detection.points
    eye_centre = (left_eye + right_eye) / 2
    mouth_centre = (left_corner + right_corner) / 2
    # The mouth's width is about five sixths of the eye distance.
    horizontal_axis = (right_eye - left_eye + 1.2 * (right_corner - left_corner)) / 2
    axes = np.column_stack([horizontal_axis, mouth_centre - eye_centre])
    width, height = np.linalg.norm(axes, axis=0).tolist()
    return float(np.linalg.lstsq(axes, nose - eye_centre)[0][0]), width / max(height, 1e-6)

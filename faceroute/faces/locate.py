"""Find the subject's face in a photo. The first detection pass is on a small copy; larger ones follow if needed.

The size of a pass is the longer dimension of the detector's input. Its scale is photo pixels per input pixel.
"""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from faceroute.faces.detection import Detection, Detector, get_detection_passes
from faceroute.faces.photo import Photo

LATER_PASS_SIZES = (320, 640, 1280, 2560)
MAX_PASS_SIZE = LATER_PASS_SIZES[-1]
#: A face that needs this pass is so small that its crop needs the highest resolution. The photo is then decoded once,
#: for all remaining passes.
SMALL_FACE_PASS_SIZE = 640
#: A face with fewer pixels in the detector's input has imprecise landmarks, and is detected again.
MIN_PRECISE_FACE_SIZE = 36
#: The extent of the window in which a face is detected again, as a multiple of the face's size.
REFINEMENT_WINDOW_RATIO = 1.7
#: The extent of the padded pass, as a multiple of the photo's. It finds a face that fills the whole photo.
PADDED_PASS_RATIO = 1.6
#: The minimum size of the subject's face, as a fraction of the largest face's size.
MIN_SUBJECT_SIZE_RATIO = 0.65
#: The minimum size of a competing face, as a fraction of the subject's. In a portrait, the reciprocal applies.
COMPETING_FACE_SIZE_RATIO = 0.8
#: A photo is a portrait if the subject is this near its centre and this large, as fractions of its dimensions.
MAX_PORTRAIT_OFFSET = 0.12
MIN_PORTRAIT_FACE_FRACTION = 1 / 3
#: The width and height of a detector's input are multiples of this.
INPUT_ALIGNMENT = 32


def locate_face(
    photo: Photo, detector: Detector, quarter_turns: float = 0, max_pass_size: int = MAX_PASS_SIZE
) -> tuple[Detection | None, list[Detection]]:
    """Return the subject's face in `photo`, or None, and the competing faces that could be the subject instead.

    The search assumes a clockwise roll of `quarter_turns` times 90 degrees. It skips those of `LATER_PASS_SIZES`
    that exceed `max_pass_size`.
    """
    centre = ((photo.width - 1) / 2, (photo.height - 1) / 2)
    extent = max(photo.width, photo.height)
    if quarter_turns % 2 == 0:
        rotated_size = (photo.width, photo.height)
    elif quarter_turns % 2 == 1:
        rotated_size = (photo.height, photo.width)
    else:
        rotated_size = (extent, extent)

    passes = get_detection_passes(detector)
    best_face = None
    best_scale = 0.0
    best_competing_faces: list[Detection] = []
    has_small_face = False
    for pass_size, padding_ratio in _iterate_passes(passes.first_pass_size, min(2 * extent - 1, max_pass_size)):
        if has_small_face and padding_ratio > 1:
            continue
        if pass_size == SMALL_FACE_PASS_SIZE:
            photo.decode_at_scale(extent / max_pass_size)
        scale = extent * padding_ratio / pass_size
        width = _align_input_length(rotated_size[0] * padding_ratio / scale)
        height = _align_input_length(rotated_size[1] * padding_ratio / scale)
        detections = _detect_in_window(photo, detector, centre, scale, width, height, 90 * quarter_turns)
        if not detections:
            continue
        face, competing_faces = _select_subject(detections, photo, detector.sure)
        if best_face is None or face.confidence >= min(detector.sure, best_face.confidence):
            best_face = face
            best_scale = scale
            best_competing_faces = competing_faces
        if face.confidence >= detector.sure:
            if has_small_face or face.size / scale >= passes.min_conclusive_face_size:
                break
            has_small_face = True
        elif pass_size > passes.first_pass_size and best_face.size > extent / 5:
            break  # A large face with low confidence means a poor photo, and more pixels will not help.
    if best_face and best_face.size / best_scale < MIN_PRECISE_FACE_SIZE:
        best_face = refine_detection(photo, detector, best_face)
    return best_face, best_competing_faces


def locate_all_faces(photo: Photo, detector: Detector, pass_sizes: Sequence[int]) -> list[Detection]:
    """Return the faces in `photo` from one pass for each of `pass_sizes`, by descending size.

    Faces below the confidence threshold of `detector` are included only if no face reaches it.
    """
    centre = ((photo.width - 1) / 2, (photo.height - 1) / 2)
    extent = max(photo.width, photo.height)
    photo.decode_at_scale(extent / max(pass_sizes))
    faces: list[Detection] = []
    for pass_size in pass_sizes:
        scale = extent / pass_size
        width = _align_input_length(photo.width / scale)
        height = _align_input_length(photo.height / scale)
        for face in _detect_in_window(photo, detector, centre, scale, width, height, 0):
            is_new = all(math.dist(face.centre, other.centre) > max(face.size, other.size) / 2 for other in faces)
            if is_new:
                is_imprecise = face.size / scale < MIN_PRECISE_FACE_SIZE
                faces.append(refine_detection(photo, detector, face) if is_imprecise else face)
    confident_faces = [face for face in faces if face.confidence >= detector.sure]
    return sorted(confident_faces or faces, key=lambda face: -face.size)


def refine_detection(
    photo: Photo, detector: Detector, face: Detection, angle: float | None = None, flip: bool = False
) -> Detection:
    """Detect `face` again in a window around it. Return the new detection, or `face` if there is none.

    The window is rotated clockwise by `angle` degrees, which defaults to `face.angle`. With `flip`, the detector
    gets the window flipped horizontally, so that its errors differ from those in `face`.
    """
    if angle is None:
        angle = face.angle
    pass_size = get_detection_passes(detector).first_pass_size
    scale = face.size * REFINEMENT_WINDOW_RATIO / pass_size
    candidates = _detect_in_window(photo, detector, face.centre.tolist(), scale, pass_size, pass_size, angle, flip)
    return find_same_face(candidates, face)


def find_same_face(candidates: list[Detection], face: Detection) -> Detection:
    """Return the most confident of `candidates` within a quarter of `face.size` of its centre, or else `face`."""
    nearby = [candidate for candidate in candidates if math.dist(candidate.centre, face.centre) < face.size / 4]
    return max(nearby, key=lambda candidate: candidate.confidence, default=face)


def _iterate_passes(first_pass_size: int, max_pass_size: int) -> Iterator[tuple[int, float]]:
    """Yield the size of each pass, and the extent that it covers as a multiple of the photo's."""
    yield first_pass_size, 1.0
    yield first_pass_size, PADDED_PASS_RATIO
    for pass_size in LATER_PASS_SIZES:
        if pass_size <= max_pass_size:
            yield pass_size, 1.0


def _align_input_length(length: float) -> int:
    """Round `length` up to a multiple of `INPUT_ALIGNMENT`, with a tolerance for floating-point error."""
    return INPUT_ALIGNMENT * math.ceil(length / INPUT_ALIGNMENT - 1e-9)


def _detect_in_window(
    photo: Photo,
    detector: Detector,
    centre: Sequence[float],
    scale: float,
    width: int,
    height: int,
    angle: float,
    flip: bool = False,
) -> list[Detection]:
    """Run `detector` on a `width` x `height` window at `centre`. Return its detections in photo coordinates."""
    cosine = scale * math.cos(math.radians(angle))
    sine = scale * math.sin(math.radians(angle))
    half_width = (width - 1) / 2
    half_height = (height - 1) / 2
    left = centre[0] - cosine * half_width + sine * half_height
    top = centre[1] - sine * half_width - cosine * half_height
    to_photo = np.array([[cosine, -sine, left], [sine, cosine, top]])
    window = photo.warp_region(to_photo, width, height, cv2.BORDER_CONSTANT)
    origin = to_photo[:, 2]
    if flip:
        flipped_faces = detector.detect(cv2.flip(window, 1))
        return [face.flip_horizontally(width).apply_transform(scale, origin, angle) for face in flipped_faces]
    return [face.apply_transform(scale, origin, angle) for face in detector.detect(window)]


def _select_subject(
    detections: list[Detection], photo: Photo, confidence_threshold: float
) -> tuple[Detection, list[Detection]]:
    """Return the most central of the large faces, and its competing faces.

    No match score is used, so that a group photo is one attempt.
    """
    faces = [face for face in detections if face.confidence >= confidence_threshold] or detections
    if len(faces) == 1:
        return faces[0], []
    photo_size = np.array([photo.width, photo.height])
    max_face_size = max(face.size for face in faces)
    candidates = [face for face in faces if face.size >= MIN_SUBJECT_SIZE_RATIO * max_face_size]
    subject = min(candidates, key=lambda face: math.dist(face.centre, photo_size / 2))
    is_centred = np.abs(subject.centre / photo_size - 0.5).max() < MAX_PORTRAIT_OFFSET
    is_portrait = is_centred and subject.size > MIN_PORTRAIT_FACE_FRACTION * photo_size.max()
    size_ratio = 1 / COMPETING_FACE_SIZE_RATIO if is_portrait else COMPETING_FACE_SIZE_RATIO
    min_competing_size = subject.size * size_ratio
    return subject, [face for face in faces if face is not subject and face.size >= min_competing_size]

"""Pose and eye state from MediaPipe's face mesh. It needs the extra `mediapipe`."""

import hashlib
import math
import weakref
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from faceroute.arrays import Array
from faceroute.errors import InvalidConfig, ModelUnavailable
from faceroute.faces.face import CROP_SIZE, Face
from faceroute.quality.measures import compute_angle_from_frontal
from faceroute.runtime.models import resolve_model_path

#: Its library has no network code. Releases from 0.10.35 on do, and 1.5.0 states that it reports usage to Google.
SUPPORTED_RELEASE = "0.10.31"
#: In crop pixels. MediaPipe detects the face again, which needs the whole head. A gallery stores this much.
WINDOW_MARGIN = 40
WINDOW_SIZE = CROP_SIZE + 2 * WINDOW_MARGIN
WINDOW_TO_CROP = np.array([[1, 0, -WINDOW_MARGIN], [0, 1, -WINDOW_MARGIN], [0, 0, 1]])
#: Mesh vertices of the eye corners, the mouth corner and the cheek, on the viewer's left and right.
LEFT_VERTICES = [33, 133, 61, 234]
RIGHT_VERTICES = [263, 362, 291, 454]
FOREHEAD_VERTICES = [10, 151]
CHIN_VERTICES = [152, 175]
#: For each eye: the two corners, the upper lid and the lower lid.
EYE_VERTICES = ([33, 133, 159, 145], [263, 362, 386, 374])


class Landmarker:
    """A `Measure` that runs the MediaPipe model `file`, which is a path or a name in the models directory.

    The constructor raises `InvalidConfig` unless `SUPPORTED_RELEASE` of MediaPipe is installed, and
    `ModelUnavailable` if `file` is missing or invalid.
    """

    names = ("mesh_found", "mesh_pose", "mesh_yaw", "mesh_pitch", "eyes_open")

    def __init__(self, file: str = "face_landmarker.task") -> None:
        self._mediapipe = _import_mediapipe()
        self._model = resolve_model_path(file).read_bytes()
        self.models = (hashlib.sha256(self._model).hexdigest(),)
        # A MediaPipe landmarker processes one image at a time, so each active thread takes one from this pool.
        self._pool = SimpleQueue[Any]()
        try:
            self._pool.put(self._create_landmarker())
        except (RuntimeError, ValueError) as error:
            raise ModelUnavailable(f"{file} is not a face landmarker that MediaPipe can run: {error}") from error

    def measure(self, face: Face) -> tuple[float, ...]:
        """Return 1, the pose, yaw and pitch of `face` in degrees, and the aspect ratio of its more open eye.

        If no mesh is detected, the pose is 90 and the other values are 0. Raise `ModelUnavailable` for a 2D mesh.
        """
        meshes = self._detect_meshes(face.photo.warp_region(face.to_photo @ WINDOW_TO_CROP, WINDOW_SIZE, WINDOW_SIZE))
        if not meshes:
            return 0, 90, 0, 0, 0
        mesh = np.array([(vertex.x, vertex.y, vertex.z) for vertex in meshes[0]])
        if not mesh[:, 2].any():
            raise ModelUnavailable("the landmarker's mesh has no depth; use Google's face_landmarker.task")
        vertical_axis = (mesh[CHIN_VERTICES] - mesh[FOREHEAD_VERTICES]).sum(axis=0)
        horizontal_axis = (mesh[RIGHT_VERTICES] - mesh[LEFT_VERTICES]).sum(axis=0)
        # x points right, y down and z away from the camera, so this is the outward normal of the face.
        x, y, z = np.cross(vertical_axis, horizontal_axis)
        yaw = math.degrees(math.atan2(-x, abs(z)))
        pitch = math.degrees(math.atan2(-y, math.hypot(x, z)))
        eye_aspect_ratio = max(_compute_eye_aspect_ratio(*mesh[vertices]) for vertices in EYE_VERTICES)
        return 1, compute_angle_from_frontal(yaw, pitch), yaw, pitch, eye_aspect_ratio

    def _detect_meshes(self, pixels: Array) -> list[Any]:
        try:
            landmarker = self._pool.get_nowait()
        except Empty:
            landmarker = self._create_landmarker()
        try:
            return landmarker.detect(self._mediapipe.Image(self._mediapipe.ImageFormat.SRGB, pixels)).face_landmarks
        finally:
            self._pool.put(landmarker)

    def _create_landmarker(self) -> Any:
        tasks = self._mediapipe.tasks
        options = tasks.vision.FaceLandmarkerOptions(tasks.BaseOptions(model_asset_buffer=self._model))
        landmarker = tasks.vision.FaceLandmarker.create_from_options(options)
        weakref.finalize(self, _close_landmarker, landmarker)
        return landmarker


def _close_landmarker(landmarker: Any) -> None:
    """Close `landmarker` once. At exit, the thread that `close` needs is gone, and `__del__` would print the error."""
    with suppress(RuntimeError):
        landmarker.close()
    landmarker.close = lambda: None


def _compute_eye_aspect_ratio(first_corner: Array, second_corner: Array, upper_lid: Array, lower_lid: Array) -> float:
    return math.dist(upper_lid, lower_lid) / math.dist(first_corner, second_corner)


def _import_mediapipe() -> Any:
    """Check the installed version before any of its code runs, and then import it."""
    try:
        installed_version = version("mediapipe")
    except PackageNotFoundError:
        installed_version = "none"
    if installed_version != SUPPORTED_RELEASE:
        raise InvalidConfig(
            f"the measure mediapipe needs MediaPipe {SUPPORTED_RELEASE}, which sends no usage metrics, and "
            f"{installed_version} is installed: pip install 'faceroute[mediapipe]'"
        )
    return import_module("mediapipe")

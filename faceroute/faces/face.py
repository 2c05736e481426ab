"""Align a detected face to the 112 x 112 crop that the recognizers expect, and define the regions of that crop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import mul

import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.faces.detection import Detection, Detector, get_detection_passes
from faceroute.faces.hog import HogExtractor
from faceroute.faces.locate import MAX_PASS_SIZE, find_same_face, locate_face, refine_detection
from faceroute.faces.photo import Photo

#: x, y, width and height, in pixels.
Box = tuple[int, int, int, int]
CROP_SIZE = 112
#: The ArcFace landmark layout, which SFace and `tiny` were trained on.
CROP_LANDMARKS = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
COMPLEX_CROP_LANDMARKS = [complex(*landmark) for landmark in CROP_LANDMARKS]
_CROP_CENTROID = complex(*CROP_LANDMARKS.mean(axis=0))
_CENTRED_CROP_LANDMARKS = [landmark - _CROP_CENTROID for landmark in COMPLEX_CROP_LANDMARKS]

#: The window of the upright detection pass: its extent as a multiple of the crop's, and its size in pixels.
UPRIGHT_WINDOW_RATIO = 1.6
UPRIGHT_WINDOW_SIZE = 160
_CONTEXT_MIN = -0.6 * CROP_SIZE
_CONTEXT_MAX = 1.55 * CROP_SIZE
#: The corners of the area that components may read, a little over twice the crop's extent. Each column is a point
#: in homogeneous crop coordinates.
CONTEXT_CORNERS = np.array(
    [
        [_CONTEXT_MIN, _CONTEXT_MAX, _CONTEXT_MAX, _CONTEXT_MIN],
        [_CONTEXT_MIN, _CONTEXT_MIN, _CONTEXT_MAX, _CONTEXT_MAX],
        [1, 1, 1, 1],
    ]
)
#: From the brows to the mouth and from cheek to cheek, which excludes hair and background.
INNER_FACE = np.s_[36:100, 28:84]
FLIP_TRANSFORM = np.array([[-1, 0, CROP_SIZE - 1], [0, 1, 0], [0, 0, 1]])
#: Enlarges the cropped area by 7% about the centre of the face.
WIDEN_TRANSFORM = np.array([[1.07, 0, -0.07 * 56], [0, 1.07, -0.07 * 68], [0, 0, 1]])
REGIONS = {
    "hair": np.s_[0:34, 20:92],
    "eyes": np.s_[38:66, 20:92],
    "nose": np.s_[58:84, 36:76],
    "mouth": np.s_[80:104, 32:80],
    "beard": np.s_[94:112, 26:86],
}
#: The width and height to which each of `REGIONS` is resized.
PATCH_SIZE = (48, 32)
_PATCH_HOG = HogExtractor(PATCH_SIZE, block_stride=8, bin_count=9)


def estimate_crop_transform(landmarks: Array) -> Array:
    """Return the 2 x 3 similarity transform from crop to photo coordinates, for the 5 x 2 `landmarks` of a face.

    Its inverse maps `landmarks` to `CROP_LANDMARKS` with the minimum squared error. In complex numbers a rotation
    with a scale is one factor, so the least-squares solution is a quotient.
    """
    complex_landmarks = [complex(x, y) for x, y in landmarks.tolist()]
    centroid = sum(complex_landmarks) / len(complex_landmarks)
    conjugates = [(landmark - centroid).conjugate() for landmark in complex_landmarks]
    squared_norm = sum([abs(conjugate) ** 2 for conjugate in conjugates])
    factor = squared_norm / sum(map(mul, conjugates, _CENTRED_CROP_LANDMARKS))
    offset = centroid - factor * _CROP_CENTROID
    return np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]])


@dataclass(frozen=True)
class Face:
    """A detected face, aligned so that its landmarks lie at fixed positions of a 112 x 112 crop.

    Descriptors, measures and treatments receive one, and must not modify its arrays.
    """

    #: The photo that contains the face. A gallery stores only about twice the crop's extent, so a plugin should
    #: read no further.
    photo: Photo
    #: The bounding box, landmarks and confidence, in the coordinates of `photo`.
    detection: Detection
    #: The 2 x 3 affine transform from crop coordinates to the coordinates of `photo`.
    to_photo: Array
    #: The aligned face, as 112 x 112 x 3 uint8 RGB. Outside the photo, its border pixels are replicated.
    crop: Array
    #: The luminance of `crop`, as 112 x 112 uint8.
    grey: Array
    #: Other faces in the photo that are large enough to be the subject instead.
    competing_faces: Sequence[Detection] = ()
    #: Network outputs that several components read, so that each network runs once. It is empty in a copy from
    #: `dataclasses.replace`.
    cache: dict[str, Array] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_detection(
        cls,
        photo: Photo,
        detection: Detection,
        crop_transform: Array | None = None,
        competing_faces: Sequence[Detection] = (),
    ) -> "Face":
        """Return the face at `detection` in `photo`, aligned by its landmarks.

        `crop_transform` is a 3 x 3 matrix from this crop's coordinates to those of the standard crop, which can flip
        or widen it. `competing_faces` is stored as it is.
        """
        to_photo = estimate_crop_transform(detection.points)
        if crop_transform is not None:
            to_photo = to_photo @ crop_transform
        crop = photo.warp_region(to_photo, CROP_SIZE, CROP_SIZE)
        return cls(photo, detection, to_photo, crop, cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), competing_faces)

    @classmethod
    def found(
        cls, photo: Photo, detector: Detector, *, quarter_turns: float = 0, largest_side: int = MAX_PASS_SIZE
    ) -> "Face | None":
        """Search `photo` with `detector`, and return the subject's face, or None if no face is detected.

        The subject is the most central of the large faces. The search assumes a clockwise roll of `quarter_turns`
        times 90 degrees. `largest_side` limits the longer dimension of the later detection passes, in pixels.
        """
        detection, competing_faces = locate_face(photo, detector, quarter_turns, largest_side)
        if detection is None:
            return None
        return cls.from_detection(photo, detection, competing_faces=competing_faces)

    def redetected(self, detector: Detector, angle: float | None = None) -> "Face":
        """Return this face aligned again, with the landmarks that `detector` finds in a window around it.

        The window is rotated clockwise by `angle` degrees, or by default as in the previous detection. If the face
        is not detected in it, the landmarks stay the same.
        """
        detection = refine_detection(self.photo, detector, self.detection, angle)
        return Face.from_detection(self.photo, detection, competing_faces=self.competing_faces)

    def filtered(self, change: Callable[[Array], Array]) -> "Face":
        """Return this face with the same landmarks, after the image filter `change` is applied around it.

        `change` receives a height x width x 3 uint8 RGB array, which covers about twice the crop's extent at about
        the crop's resolution, and returns an array of the same shape.
        """
        reduction = self.photo.select_reduction(self.scale)
        photo = self.photo.filtered(change, reduction, (self.to_photo @ CONTEXT_CORNERS).T)
        return Face.from_detection(photo, self.detection, competing_faces=self.competing_faces)

    @property
    def scale(self) -> float:
        """The number of photo pixels per crop pixel, along one axis."""
        return math.hypot(self.to_photo.item(0, 0), self.to_photo.item(1, 0))

    @property
    def roll(self) -> float:
        """The clockwise rotation of the crop within the photo, from -180 to 180 degrees."""
        return math.degrees(math.atan2(self.to_photo.item(1, 0), self.to_photo.item(0, 0)))

    @property
    def box(self) -> Box:
        """The bounding box as x, y, width and height, rounded to pixels and clipped to the photo."""
        box = self.detection.box
        corners = np.clip([box[:2], box[:2] + box[2:]], 0, (self.photo.width, self.photo.height))
        (left, top), (right, bottom) = corners.round().astype(int).tolist()
        return left, top, right - left, bottom - top

    @property
    def is_inside_photo(self) -> bool:
        """Whether the crop lies inside the photo, with a margin for interpolation."""
        (xx, xy, left), (yx, yy, top) = self.to_photo.tolist()
        centre_x = left + (xx + xy) * CROP_SIZE / 2
        centre_y = top + (yx + yy) * CROP_SIZE / 2
        radius = (abs(xx) + abs(xy)) * (CROP_SIZE / 2 + 2) + 1
        return bool(radius < centre_x < self.photo.width - radius and radius < centre_y < self.photo.height - radius)

    def crop_with_black_border(self) -> Array:
        """Return `crop` with black pixels outside the photo, instead of replicated ones."""
        if self.is_inside_photo:
            return self.crop
        return self.photo.warp_region(self.to_photo, CROP_SIZE, CROP_SIZE, cv2.BORDER_CONSTANT)

    def align_flipped_face(self, detector: Detector) -> "Face":
        """Return this face flipped horizontally.

        `detector` finds its landmarks again, so that the alignment errors of the two crops are independent.
        """
        if get_detection_passes(detector).upright:
            detection = _detect_upright_face(self.photo, detector, self.detection, self.to_photo)
            return Face.from_detection(self.photo, detection, WIDEN_TRANSFORM @ FLIP_TRANSFORM)
        detection = refine_detection(self.photo, detector, self.detection, flip=True)
        return Face.from_detection(self.photo, detection, FLIP_TRANSFORM)


def create_dummy_face() -> Face:
    """Return a face with a synthetic crop, to warm up a descriptor or to get the length of its output."""
    pixels = (np.arange(CROP_SIZE**2 * 3) % 251).astype(np.uint8).reshape(CROP_SIZE, CROP_SIZE, 3)
    detection = Detection(np.array([0.0, 0.0, CROP_SIZE, CROP_SIZE]), CROP_LANDMARKS, 1.0)
    return Face.from_detection(Photo(pixels), detection)


def extract_patches(image: Array) -> list[Array]:
    """Return each of `REGIONS` of the 112 x 112 `image`, resized to `PATCH_SIZE`."""
    return [cv2.resize(image[region], PATCH_SIZE) for region in REGIONS.values()]


def compute_region_gradients(grey: Array) -> Array:
    """Return a row of HOG features for each of `REGIONS` of the 112 x 112 uint8 image `grey`."""
    return np.stack([_PATCH_HOG.compute_features(patch) for patch in extract_patches(grey)])


def _detect_upright_face(photo: Photo, detector: Detector, detection: Detection, to_photo: Array) -> Detection:
    """Repeat `detection` in a flipped window that cancels its roll, since landmarks underestimate a large roll."""
    scale = CROP_SIZE * UPRIGHT_WINDOW_RATIO / UPRIGHT_WINDOW_SIZE
    origin = (CROP_SIZE - 1 - scale * (UPRIGHT_WINDOW_SIZE - 1)) / 2
    window_to_photo = to_photo @ [[scale, 0, origin], [0, scale, origin], [0, 0, 1]]
    window = photo.warp_region(window_to_photo, UPRIGHT_WINDOW_SIZE, UPRIGHT_WINDOW_SIZE, cv2.BORDER_CONSTANT)
    matrix = window_to_photo[:, :2].T
    offset = window_to_photo[:, 2]
    candidates = []
    for flipped in detector.detect(cv2.flip(window, 1)):
        candidate = flipped.flip_horizontally(UPRIGHT_WINDOW_SIZE)
        top_left = candidate.centre @ matrix + offset - detection.box[2:] / 2
        box = np.append(top_left, detection.box[2:])
        candidates.append(Detection(box, candidate.points @ matrix + offset, candidate.confidence))
    return find_same_face(candidates, detection)

"""Compute the built-in quality measures of a face, including its pose."""

import json
import math
from importlib.resources import files

import cv2
import numpy as np

from faceroute.arrays import Array
from faceroute.faces.face import COMPLEX_CROP_LANDMARKS, CROP_SIZE, INNER_FACE, Face
from faceroute.quality.vector import Quality

#: In homogeneous crop coordinates, with a column for each corner.
CROP_CORNERS = np.array([[0, CROP_SIZE, CROP_SIZE, 0], [0, 0, CROP_SIZE, CROP_SIZE], [1, 1, 1, 1]])
FACE_CENTRE = np.array([56.0, 66, 1])

#: The thumbnail covers twice the crop's extent, at a resolution so low that blur and noise do not change it.
THUMBNAIL_SIZE = 16
THUMBNAIL_TO_CROP = np.array([[14.0, 0, -49], [0, 14, -56], [0, 0, 1]])
#: The thumbnail's top row, and its outer columns down to the ears.
BACKGROUND_MASK = np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
BACKGROUND_MASK[0] = 1
BACKGROUND_MASK[:9, [0, -1]] = 1

#: Grey levels below the first, and from the second on, are clipped.
BLACK_LEVEL = 8
WHITE_LEVEL = 248
SMOOTHING_KERNEL = cv2.getGaussianKernel(5, 1.0, cv2.CV_32F)
#: A lookup table of n * log2(n), for each count n that a histogram bin can have.
N_LOG_N = np.arange(CROP_SIZE**2) * np.log2(np.arange(CROP_SIZE**2).clip(min=1))
#: Immerkær's kernel (1996) cancels smooth shading. `NOISE_GAIN` is its mean absolute response to unit noise.
NOISE_KERNEL = np.array([[1, -2, 1], [-2, 4, -2], [1, -2, 1]], np.float32)
NOISE_GAIN = 6 * math.sqrt(2 / math.pi)

#: Third differences vanish on smooth shading and peak at a step. The cap keeps real edges from dominating.
THIRD_DIFFERENCE_KERNEL = np.array([[-1], [3], [-3], [1]], np.float32)
MAX_THIRD_DIFFERENCE = 40
JPEG_BLOCK_SIZE = 8
MAX_BLOCKING_WINDOW_SIZE = 64


def measure_quality(face: Face, pose_model: Array, recognisability: float, tilt: float) -> Quality:
    """Return the built-in measures of `face`.

    `pose_model` is a matrix like that of `load_shipped_pose_model`. `recognisability` and the signed `tilt`, in
    degrees clockwise, come from the quality estimator.
    """
    grey = np.ascontiguousarray(face.grey[INNER_FACE])
    means, deviations = cv2.meanStdDev(grey)
    mean = means.item()
    deviation = deviations.item()
    histogram = np.bincount(grey.ravel())
    left_mean = cv2.mean(grey[:, : grey.shape[1] // 2])[0]
    right_mean = 2 * mean - left_mean
    half_levels = (left_mean + 1, right_mean + 1)
    # Smoothing first keeps noise from being measured as detail.
    laplacian = cv2.Laplacian(cv2.sepFilter2D(grey, cv2.CV_32F, SMOOTHING_KERNEL, SMOOTHING_KERNEL), cv2.CV_32F)
    mean_rgb = cv2.mean(face.crop[INNER_FACE])[:3]
    landmarks = face.detection.points
    pose, yaw, pitch = estimate_pose(compute_pose_features(landmarks, face.to_photo), pose_model)
    # In uint8, negative differences wrap around, and so stay distinct from positive ones.
    differences = (grey[:, 1:] - grey[:, :-1]).ravel()
    return Quality(
        pose=pose,
        entropy=_compute_entropy(histogram, grey.size),
        contrast=deviation / 127.5,
        yaw=yaw,
        pitch=pitch,
        roll=math.remainder(face.roll + tilt, 360),
        difference_entropy=_compute_entropy(np.bincount(differences), differences.size),
        sharpness=cv2.norm(laplacian) / math.sqrt(grey.size) / (deviation + 1),
        noise=cv2.norm(cv2.filter2D(grey, cv2.CV_16S, NOISE_KERNEL), cv2.NORM_L1) / grey.size / NOISE_GAIN,
        eye_distance=math.dist(*landmarks[:2].tolist()),
        face_size=face.scale * CROP_SIZE,
        exposure=mean / 255,
        clipping=(sum(histogram[:BLACK_LEVEL].tolist()) + sum(histogram[WHITE_LEVEL:].tolist())) / grey.size,
        evenness=min(half_levels) / max(half_levels),
        saturation=(max(mean_rgb) - min(mean_rgb)) / (max(mean_rgb) + 1),
        coverage=1.0 if face.is_inside_photo else _measure_coverage(face),
        clutter=_measure_clutter(face),
        confidence=face.detection.confidence,
        blocking=_measure_blocking(face),
        recognisability=recognisability,
        tilt=abs(tilt),
    )


def _measure_blocking(face: Face) -> float:
    """Return the strength of JPEG's block grid, at any offset. It reads the photo, since alignment blurs the grid."""
    reduction = face.photo.select_reduction(face.scale)
    pixels = face.photo.get_pixels(reduction)
    size = min(MAX_BLOCKING_WINDOW_SIZE, *pixels.shape[:2]) // JPEG_BLOCK_SIZE * JPEG_BLOCK_SIZE
    if size < 2 * JPEG_BLOCK_SIZE:
        return 0.0
    centre_x, centre_y = (face.to_photo @ FACE_CENTRE).tolist()
    left = max(0, min(int(centre_x / reduction - size / 2), pixels.shape[1] - size))
    top = max(0, min(int(centre_y / reduction - size / 2), pixels.shape[0] - size))
    grey = cv2.cvtColor(pixels[top : top + size, left : left + size], cv2.COLOR_RGB2GRAY)

    # With the transpose beside the window, one vertical filter covers both directions.
    both_directions = cv2.hconcat([grey, cv2.transpose(grey)])
    responses = cv2.convertScaleAbs(cv2.filter2D(both_directions, cv2.CV_16S, THIRD_DIFFERENCE_KERNEL))
    capped = cv2.threshold(responses, MAX_THIRD_DIFFERENCE, 0, cv2.THRESH_TRUNC)[1]
    # These sums alternate between the window's rows and its columns. Each direction has 8 phases of the grid.
    line_sums = cv2.reduce(capped.reshape(-1, size), 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel().tolist()
    phase_sums = [sum(line_sums[start :: 2 * JPEG_BLOCK_SIZE]) for start in range(2 * JPEG_BLOCK_SIZE)]
    row_sums = phase_sums[::2]
    column_sums = phase_sums[1::2]
    peak = max(row_sums) + max(column_sums)
    baseline = min(row_sums) + min(column_sums)
    return (peak - baseline) / (baseline + 2 * grey.size / JPEG_BLOCK_SIZE)


def _measure_coverage(face: Face) -> float:
    crop_polygon = (face.to_photo @ CROP_CORNERS).T.astype(np.float32)
    photo_polygon = (CROP_CORNERS[:2].T / CROP_SIZE * (face.photo.width, face.photo.height)).astype(np.float32)
    intersection_area, _ = cv2.intersectConvexConvex(crop_polygon, photo_polygon)
    return min(1.0, intersection_area / cv2.contourArea(crop_polygon))


def _measure_clutter(face: Face) -> float:
    thumbnail = face.photo.warp_region(face.to_photo @ THUMBNAIL_TO_CROP, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    means, deviations = cv2.meanStdDev(thumbnail, mask=BACKGROUND_MASK)
    return sum(deviations.ravel().tolist()) / (sum(means.ravel().tolist()) + 30)


def _compute_entropy(histogram: Array, sample_count: int) -> float:
    return max(0.0, math.log2(sample_count) - np.add.reduce(N_LOG_N.take(histogram)).item() / sample_count)


def load_shipped_pose_model(detector: str) -> Array:
    """Return the 11 x 2 linear map from `compute_pose_features` to yaw and pitch, for the detector named `detector`.

    A detector for which none was fitted gets YuNet's.
    """
    models = json.loads(files(__package__).joinpath("pose.json").read_bytes())
    return np.array(models.get(detector, models["yunet"]))


def compute_pose_features(landmarks: Array, to_photo: Array) -> Array:
    """Return the (x, y) alignment residual of each of the 5 x 2 `landmarks` in crop pixels, and then a constant 1.

    `to_photo` is the alignment's transform from crop to photo coordinates. The residuals depend on the pose.
    """
    (cosine, _, left), (sine, _, top) = to_photo.tolist()
    factor = complex(cosine, sine)
    offset = complex(left, top)
    residuals: list[float] = []
    for (x, y), crop_landmark in zip(landmarks.tolist(), COMPLEX_CROP_LANDMARKS, strict=True):
        residual = (complex(x, y) - offset) / factor - crop_landmark
        residuals += (residual.real, residual.imag)
    return np.array([*residuals, 1.0])


def estimate_pose(features: Array, model: Array) -> tuple[float, float, float]:
    """Return the angle from frontal, the yaw and the pitch in degrees, by applying `model` to the pose `features`."""
    yaw, pitch = (features @ model).tolist()
    yaw = min(90.0, max(-90.0, yaw))
    pitch = min(90.0, max(-90.0, pitch))
    return compute_angle_from_frontal(yaw, pitch), yaw, pitch


def compute_angle_from_frontal(yaw: float, pitch: float) -> float:
    """Return the out-of-plane rotation that `yaw` and `pitch` combine to. All three are in degrees."""
    return math.degrees(math.acos(math.cos(math.radians(yaw)) * math.cos(math.radians(pitch))))

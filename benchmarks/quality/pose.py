"""Mean absolute error of the pose estimate on Pointing'04, by leave-one-subject-out cross-validation."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge

from benchmarks.common.arguments import add_data_argument
from benchmarks.common.datasets import read_fairface, read_pointing04
from benchmarks.common.tables import Rows, print_table
from faceroute import parts
from faceroute.arrays import Array
from faceroute.faces.detection import Detection
from faceroute.faces.face import estimate_crop_transform
from faceroute.faces.locate import locate_face
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.quality.measures import compute_angle_from_frontal, compute_pose_features, estimate_pose

#: For each detector, the detector on whose landmarks its pose model is fitted.
TRAINING_DETECTORS = {"yunet": "yunet", "yunet-quick": "yunet", "mtcnn": "mtcnn", "mtcnn-quick": "mtcnn"}
# No subject of Pointing'04 smiles. These detectors follow the mouth corners, so a model fitted on Pointing'04 alone
# would estimate a smile as a downward pitch. FairFace photos, labelled with a pitch of 0, correct that.
SMILE_SENSITIVE_DETECTORS = ("mtcnn",)
ZERO_PITCH_PHOTO_COUNT = 1000
MAX_TRAINING_PITCH_DEGREES = 60
#: The operating range, in which errors are reported.
MAX_YAW_DEGREES = 60
MAX_PITCH_DEGREES = 30
# Landmarks stop moving towards full profile. At full weight, those photos would bias the fit in the operating range.
OUT_OF_RANGE_WEIGHT = 0.2
RIDGE_ALPHA = 400


@dataclass(frozen=True)
class PoseDataset:
    """One detector's output on Pointing'04. Each detected face has two consecutive rows: original, then flipped."""

    features: Array
    #: Ground-truth yaw and pitch in degrees.
    angles: Array
    subject_ids: Array
    #: The photos in the operating range in which no face was detected.
    missed_count: int


@dataclass(frozen=True)
class DetectorData:
    """The data on which the pose model of one detector is fitted and tested."""

    detector_name: str
    training_set: PoseDataset
    test_set: PoseDataset
    zero_pitch_features: Array | None


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument(
        "--mediapipe",
        action="store_true",
        help="compare MediaPipe's face mesh with the shipped estimate, on every second photo in the operating range",
    )


def run_benchmark(arguments: Namespace) -> None:
    if arguments.mediapipe:
        print_mediapipe_comparison(arguments.data_directory)
    else:
        print_table("Mean absolute error", build_detector_table(arguments.data_directory))


def is_in_operating_range(angles: Array) -> Array:
    """Return a mask of the (yaw, pitch) pairs along the last axis of `angles` that are in the operating range."""
    return np.asarray((np.abs(angles) <= (MAX_YAW_DEGREES, MAX_PITCH_DEGREES)).all(axis=-1))


def compute_landmark_features(detection: Detection) -> Array:
    return compute_pose_features(detection.points, estimate_crop_transform(detection.points))


def build_pose_dataset(data_directory: Path, detector_name: str) -> PoseDataset:
    detector = parts.build("detectors", {"part": detector_name})
    features = []
    angles = []
    subject_ids = []
    missed_count = 0
    for path, subject_id, yaw, pitch in read_pointing04(data_directory):
        if abs(pitch) > MAX_TRAINING_PITCH_DEGREES:
            continue
        photo = Photo(path)
        detection, _ = locate_face(photo, detector)
        if detection:
            flipped_detection = detection.flip_horizontally(photo.width)
            features += [compute_landmark_features(detection), compute_landmark_features(flipped_detection)]
            angles += [(yaw, pitch), (-yaw, pitch)]
            subject_ids += [subject_id, subject_id]
        elif is_in_operating_range(np.array([yaw, pitch])):
            missed_count += 1
    return PoseDataset(np.array(features), np.array(angles), np.array(subject_ids), missed_count)


def extract_zero_pitch_features(data_directory: Path, detector_name: str) -> Array:
    """Return the pose features of FairFace photos, in which subjects often smile and the mean pitch is about 0."""
    detector = parts.build("detectors", {"part": detector_name})
    features = []
    for sample in read_fairface(data_directory, "train")[:ZERO_PITCH_PHOTO_COUNT]:
        detection, _ = locate_face(Photo(sample.path), detector)
        if detection:
            features.append(compute_landmark_features(detection))
    return np.array(features)


def load_detector_data(data_directory: Path) -> Iterator[DetectorData]:
    """Yield the data of each detector in `TRAINING_DETECTORS`."""
    datasets = {name: build_pose_dataset(data_directory, name) for name in TRAINING_DETECTORS}
    zero_pitch = {name: extract_zero_pitch_features(data_directory, name) for name in SMILE_SENSITIVE_DETECTORS}
    for name, training_name in TRAINING_DETECTORS.items():
        yield DetectorData(name, datasets[training_name], datasets[name], zero_pitch.get(training_name))


def fit_pose_model(features: Array, angles: Array, zero_pitch_features: Array | None = None) -> Array:
    """Return the D x 2 linear map from `features` to `angles`. `zero_pitch_features` add examples for pitch only."""
    weights = np.where(is_in_operating_range(angles), 1.0, OUT_OF_RANGE_WEIGHT)
    ridge = Ridge(alpha=RIDGE_ALPHA, fit_intercept=False)
    model = ridge.fit(features, angles, weights).coef_.T
    if zero_pitch_features is not None:
        pitches = np.concatenate([angles[:, 1], np.zeros(len(zero_pitch_features))])
        weights = np.concatenate([weights, np.ones(len(zero_pitch_features))])
        model[:, 1] = ridge.fit(np.vstack([features, zero_pitch_features]), pitches, weights).coef_
    return model.round(4)


def prepend_pose_angle(angles: Array) -> Array:
    """Convert rows of (yaw, pitch) to rows of (angle from frontal, yaw, pitch)."""
    return np.array([(compute_angle_from_frontal(yaw, pitch), yaw, pitch) for yaw, pitch in angles])


def format_mean_errors(estimates: Array, true_angles: Array) -> list[str]:
    """Format the mean absolute error of each column of `estimates`: angle from frontal, yaw and pitch."""
    errors = np.abs(estimates - prepend_pose_angle(true_angles))
    return [f"{error:.1f}°" for error in errors.mean(axis=0)]


def build_detector_table(data_directory: Path) -> Rows:
    yield ["Detector", "Photos", "Missed", "Pose angle", "Yaw", "Pitch"]
    for data in load_detector_data(data_directory):
        training_set = data.training_set
        test_set = data.test_set
        estimates = []
        true_angles = []
        for subject_id in np.unique(test_set.subject_ids):
            training_mask = training_set.subject_ids != subject_id
            model = fit_pose_model(
                training_set.features[training_mask], training_set.angles[training_mask], data.zero_pitch_features
            )
            test_mask = (test_set.subject_ids == subject_id) & is_in_operating_range(test_set.angles)
            for row in np.flatnonzero(test_mask)[::2]:  # The stride skips the flipped copies.
                estimates.append(estimate_pose(test_set.features[row], model))
                true_angles.append(test_set.angles[row])
        yield [
            data.detector_name,
            str(len(estimates)),
            str(test_set.missed_count),
            *format_mean_errors(np.array(estimates), np.array(true_angles)),
        ]


def predict_by_cross_validation(features: Array, angles: Array, subject_ids: Array) -> Array:
    """Return each row's yaw and pitch as estimated by a model that was fitted on the other subjects."""
    estimates = np.empty(angles.shape)
    for subject_id in np.unique(subject_ids):
        test_mask = subject_ids == subject_id
        estimates[test_mask] = features[test_mask] @ fit_pose_model(features[~test_mask], angles[~test_mask])
    return estimates


def print_mediapipe_comparison(data_directory: Path) -> None:
    """The shipped model was fitted on these subjects and the mesh was not, so both are also cross-validated."""
    extractor = Extractor(ExtractorConfig("yunet", measure_specs=[{"part": "mediapipe"}]))
    photos = [
        photo for photo in read_pointing04(data_directory) if is_in_operating_range(np.array([photo.yaw, photo.pitch]))
    ][::2]
    measured_photos = []
    shipped_estimates = []
    mesh_estimates = []
    landmark_features = []
    for photo in photos:
        probe = extractor.extract_probe(Photo(photo.path))
        measures = vars(probe.quality) if probe.quality else {}
        if probe.face and measures["mesh_found"]:
            measured_photos.append(photo)
            shipped_estimates.append((measures["yaw"], measures["pitch"]))
            mesh_estimates.append((measures["mesh_yaw"], measures["mesh_pitch"]))
            landmark_features.append(compute_pose_features(probe.face.detection.points, probe.face.to_photo))
    angles = np.array([(photo.yaw, photo.pitch) for photo in measured_photos])
    subject_ids = np.array([photo.subject_id for photo in measured_photos])
    mesh_features = np.column_stack([mesh_estimates, np.ones(len(mesh_estimates))])
    estimates_by_method = {
        "five landmarks, as shipped": np.array(shipped_estimates),
        "five landmarks, refitted": predict_by_cross_validation(np.array(landmark_features), angles, subject_ids),
        "mesh, unmodified": np.array(mesh_estimates),
        "mesh, refitted": predict_by_cross_validation(mesh_features, angles, subject_ids),
    }
    rows = [["Estimate", "Pose angle", "Yaw", "Pitch"]]
    for method, estimates in estimates_by_method.items():
        rows.append([method, *format_mean_errors(prepend_pose_angle(estimates), angles)])
    print_table(f"{len(measured_photos)} of {len(photos)} photos have a face and a mesh", rows)

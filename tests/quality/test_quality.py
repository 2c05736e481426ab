"""The built-in quality measures, and the measure `occlusion`."""

import math

import cv2
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import compress_heavily, extract_untreated_probe, load_pixels

from faceroute import parts
from faceroute.faces.photo import Photo

FACE = load_pixels(5)
NOISE = np.random.default_rng(0).normal(0, 12, FACE.shape)


@pytest.mark.parametrize(
    ("modified_face", "decreasing_measures", "increasing_measures"),
    [
        (cv2.GaussianBlur(FACE, (0, 0), 2), ["sharpness", "difference_entropy"], []),
        (FACE // 3, ["exposure", "contrast", "entropy"], []),
        ((FACE + NOISE).clip(0, 255).astype(np.uint8), [], ["noise"]),
        ((FACE * np.linspace(0.3, 1, 92)).astype(np.uint8), ["evenness"], []),
        (cv2.resize(FACE, None, fx=0.5, fy=0.5), ["eye_distance", "face_size"], []),
        (cv2.convertScaleAbs(FACE, alpha=1.7), [], ["clipping", "exposure"]),
        ((FACE[..., None] * [1, 0.8, 0.6]).astype(np.uint8), [], ["saturation"]),
        (np.pad(FACE, 80, constant_values=50), ["clutter"], ["coverage"]),
    ],
    ids=["blur", "dark", "noise", "lateral light", "small", "overexposed", "colour", "padded"],
)
def test_each_measure_responds_to_its_cause(verifier, modified_face, decreasing_measures, increasing_measures):
    before = vars(extract_untreated_probe(verifier, FACE).quality)
    after = vars(extract_untreated_probe(verifier, modified_face).quality)
    assert all(after[name] < 0.95 * before[name] for name in decreasing_measures)
    assert all(after[name] > 1.05 * before[name] for name in increasing_measures)


@pytest.mark.parametrize("grid_offset", [0, 3])
def test_blocking_detects_heavy_jpeg_compression_at_any_grid_offset(verifier, grid_offset):
    def measure_blocking(jpeg_quality):
        return verifier.probe(compress_heavily(FACE, jpeg_quality)[grid_offset:, grid_offset:]).quality.blocking

    assert measure_blocking(85) < 1
    assert measure_blocking(8) > 2


def test_a_horizontal_flip_negates_yaw_and_preserves_pose(verifier):
    faces = [load_pixels(1, photo_number) for photo_number in range(1, 11)]
    originals = [verifier.probe(face).quality for face in faces]
    flips = [verifier.probe(face[:, ::-1]).quality for face in faces]
    yaws = [quality.yaw for quality in originals]
    assert np.ptp(yaws) > 30
    assert np.corrcoef(yaws, [quality.yaw for quality in flips])[0, 1] < -0.8
    assert np.mean([abs(original.pose - flip.pose) for original, flip in zip(originals, flips, strict=True)]) < 10


def test_an_in_plane_rotation_changes_roll_and_not_pose(verifier):
    roll_changes = []
    pose_changes = []
    for subject in range(1, 11):
        padded = np.pad(load_pixels(subject), 40, mode="edge")
        rotated = cv2.warpAffine(padded, cv2.getRotationMatrix2D((86, 96), -15, 1), padded.shape[::-1])
        before = verifier.probe(padded).quality
        after = verifier.probe(rotated).quality
        roll_changes.append(after.roll - before.roll)
        pose_changes.append(after.pose - before.pose)
    # YuNet's landmarks follow only a fraction of a roll; MTCNN's follow all of it.
    min_roll_change = 2 if verifier.extractor.detector_name.startswith("yunet") else 10
    assert min_roll_change < np.mean(roll_changes) < 20
    assert abs(np.mean(pose_changes)) < 12


def draw_mask(image, landmarks, eye_distance, rng):
    mouth_centre = landmarks[3:].sum(axis=0) // 2
    cv2.ellipse(image, mouth_centre, (eye_distance, eye_distance * 2 // 3), 0, 0, 360, rng.uniform(0, 255), -1)


def draw_sunglasses(image, landmarks, eye_distance, rng):
    for eye in landmarks[:2]:
        cv2.circle(image, eye, eye_distance * 2 // 5, rng.uniform(0, 60), -1)


@pytest.mark.parametrize(
    ("draw_occluder", "occluded_region", "visible_region"),
    [(draw_mask, "mouth", "eyes"), (draw_sunglasses, "eyes", "mouth")],
)
def test_occlusion_detects_the_occluded_region(offline, draw_occluder, occluded_region, visible_region):
    measure = parts.build("measures", {"part": "occlusion"})
    rng = np.random.default_rng(0)
    clean_rows = []
    occluded_rows = []
    for subject in range(1, 41, 2):
        image = load_pixels(subject)
        face = offline.extractor.extract_probe(Photo(image)).face
        clean_rows.append(measure.measure(face))
        landmarks = face.detection.points
        draw_occluder(image, landmarks.astype(int), int(math.dist(*landmarks[:2])), rng)
        occluded_face = offline.extractor.extract_probe(Photo(image)).face
        if occluded_face:
            occluded_rows.append(measure.measure(occluded_face))
    assert len(occluded_rows) >= 12
    labels = [0] * len(clean_rows) + [1] * len(occluded_rows)
    assert roc_auc_score(labels, np.array(clean_rows + occluded_rows)[:, 0]) >= 0.9
    medians = dict(zip(measure.names, np.median(occluded_rows, axis=0), strict=True))
    assert medians[f"faceness_{occluded_region}"] < 0.5 <= medians[f"faceness_{visible_region}"]

"""Train one of the two learned quality measures, and overwrite its shipped weights.

It needs PyTorch: pip install '.[distill]'. FairFace photos get random mixtures of degradations and pass through the
real detectors, so no identity labels are needed. The target of `recognisability` is the cosine between the SFace
embeddings of the degraded and the original photo. FairFace's faces are upright, so the target of `tilt` follows from
the applied rotation. Afterwards, put the printed digest in `RECOGNISABILITY_SHA256` or `TILT_SHA256` in
faceroute/quality/estimator.py, and run `build-bundles`.
"""

import hashlib
import math
from argparse import ArgumentParser, Namespace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from benchmarks.common.arguments import add_data_argument
from benchmarks.common.datasets import read_fairface, read_shipped_training_set
from faceroute import parts
from faceroute.arrays import Array
from faceroute.faces.detection import Detection, Detector
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.faces.tiny_network import TinyNetwork
from faceroute.quality.estimator import RECOGNISABILITY_WEIGHTS_PATH, TILT_WEIGHTS_PATH, build_perceptron_inputs
from faceroute.recognizers.descriptors.networks import SFace
from faceroute.training.augmentation import DEGRADATIONS, degrade_face, sample_degradations

#: Assigned to photos in round-robin order.
DETECTOR_NAMES = ("yunet-quick", "yunet-quick", "yunet", "mtcnn")
#: One entry for each degraded copy of a photo. Single degradations give each one's effect, and mixtures their sum.
MAX_DEGRADATION_COUNTS = (1, 1, 4, 4)
# Detectors also fire on rocks and leaves. Crops at a random position in the photo simulate those false detections.
FALSE_DETECTION_PROBABILITY = 0.15
#: For each rotated copy of a photo, the standard deviation of its angle in degrees.
ROTATION_DEVIATIONS = (4, 15, 30, 120)
NON_GEOMETRIC_DEGRADATIONS = {
    name: degradation for name, degradation in DEGRADATIONS.items() if name not in ("turn", "stretch", "warp", "lens")
}
#: A face further than this from the centre of a rotated photo is not the one whose rotation is known.
MAX_CENTRE_DISTANCE_PIXELS = 50
TILT_PHOTO_COUNT = 9000
PHOTOS_PER_TASK = 32
HIDDEN_UNIT_COUNT = 128
EPOCH_COUNT = 24
BATCH_SIZE = 256
VALIDATION_FRACTION = 0.05


class Models(NamedTuple):
    tiny: TinyNetwork
    sface: SFace
    detectors: list[Detector]


class Example(NamedTuple):
    inputs: Array
    targets: list[float]


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    parser.add_argument("measure", choices=("recognisability", "tilt"), help="the measure to train")


def run_benchmark(arguments: Namespace) -> None:
    training_set = read_shipped_training_set(arguments.data_directory)
    calibration_paths = {sample.path for sample in training_set if sample.role != "fit"}
    fairface = read_fairface(arguments.data_directory, "train")
    paths = [sample.path for sample in fairface if sample.path not in calibration_paths]
    if arguments.measure == "recognisability":
        build_examples = build_recognisability_examples
        weights_path = RECOGNISABILITY_WEIGHTS_PATH
    else:
        build_examples = build_tilt_examples
        weights_path = TILT_WEIGHTS_PATH
        paths = paths[:TILT_PHOTO_COUNT]

    load_models()  # Prepares the model files once, before the worker processes need them.
    with get_context("spawn").Pool() as pool:
        examples_by_photo = pool.starmap(build_examples, enumerate(paths), PHOTOS_PER_TASK)
    examples = [example for photo_examples in examples_by_photo for example in photo_examples]
    inputs = np.array([example.inputs for example in examples], np.float32)
    targets = np.array([example.targets for example in examples], np.float32)
    np.savez(weights_path, allow_pickle=False, **train_perceptron(inputs, targets))
    print(hashlib.sha256(weights_path.read_bytes()).hexdigest())


@cache
def load_models() -> Models:
    cv2.setNumThreads(1)  # Spawned worker processes do not inherit this setting.
    detectors = [parts.build("detectors", {"part": name}) for name in DETECTOR_NAMES]
    return Models(TinyNetwork(), SFace(int8=True), detectors)


def detect_face(photo: Photo, photo_index: int) -> Face | None:
    return Face.found(photo, load_models().detectors[photo_index % len(DETECTOR_NAMES)])


def build_example(face: Face, targets: list[float]) -> Example:
    return Example(build_perceptron_inputs(load_models().tiny(face)), targets)


def build_recognisability_examples(photo_index: int, path: Path) -> list[Example]:
    """Return an example for the photo and for each degraded copy with a detected face. `photo_index` is the seed."""
    original = detect_face(Photo(path), photo_index)
    if original is None:
        return []
    rng = np.random.default_rng(photo_index)
    mixtures = [sample_degradations(DEGRADATIONS, rng, max_count) for max_count in MAX_DEGRADATION_COUNTS]
    faces = [detect_face(degrade_face(original, mixture, rng), photo_index) for mixture in mixtures]
    if rng.random() < FALSE_DETECTION_PROBABILITY:
        faces.append(simulate_false_detection(original, rng))
    sface = load_models().sface
    original_embedding = sface.describe(original)
    examples = [build_example(original, [1])]
    for face in faces:
        if face:
            cosine = float(sface.describe(face) @ original_embedding)
            examples.append(build_example(face, [max(0, cosine)]))
    return examples


def build_tilt_examples(photo_index: int, path: Path) -> list[Example]:
    """Return an example for each rotated copy with a detected face. `photo_index` is the seed.

    The targets are the cosine and sine of the roll that remains in the aligned crop, mapped to [0, 1].
    """
    original = detect_face(Photo(path), photo_index)
    if original is None:
        return []
    rng = np.random.default_rng(photo_index)
    examples = []
    for deviation in ROTATION_DEVIATIONS:
        degradations = sample_degradations(NON_GEOMETRIC_DEGRADATIONS, rng, 2) if rng.random() < 0.5 else []
        pixels = degrade_face(original, degradations, rng).get_pixels()
        height, width = pixels.shape[:2]
        centre = (width / 2, height / 2)
        angle = rng.normal(0, deviation)
        rotation = cv2.getRotationMatrix2D(centre, -angle, rng.uniform(0.7, 1))
        # Reflected borders leave no straight edge from which the network could read the angle.
        rotated_pixels = cv2.warpAffine(pixels, rotation, (width, height), borderMode=cv2.BORDER_REFLECT)
        face = detect_face(Photo(rotated_pixels), photo_index)
        if face and math.dist(face.detection.centre, centre) < MAX_CENTRE_DISTANCE_PIXELS:
            tilt = math.radians(angle - face.roll)
            examples.append(build_example(face, [0.5 + math.cos(tilt) / 2, 0.5 + math.sin(tilt) / 2]))
    return examples


def simulate_false_detection(face: Face, rng: Generator) -> Face:
    """Return a crop of the same photo whose landmarks are randomly scaled, rotated and translated."""
    complex_offsets = (face.detection.points - face.detection.centre) @ (1, 1j)
    scale = rng.uniform(0.15, 0.8)
    rotation = np.exp(2j * np.pi * rng.random())
    centre = complex(*rng.uniform(0, face.photo.width, 2))
    landmarks = complex_offsets * scale * rotation + centre
    detection = Detection(face.detection.box, np.column_stack([landmarks.real, landmarks.imag]), 1.0)
    return Face.from_detection(face.photo, detection)


def train_perceptron(inputs: Array, targets: Array) -> dict[str, Array]:
    """Train a perceptron with one hidden layer and sigmoid outputs, print its validation error, and return its weights.

    The last `VALIDATION_FRACTION` of the rows, and any incomplete batch before them, are the validation set.
    """
    import torch
    from torch import nn

    torch.manual_seed(0)
    mean = inputs.mean(axis=0)
    deviation = inputs.std(axis=0) + 1e-3
    input_tensor = torch.tensor((inputs - mean) / deviation)
    target_tensor = torch.tensor(targets.clip(0, 1))
    hidden_layer = nn.Linear(len(mean), HIDDEN_UNIT_COUNT)
    output_layer = nn.Linear(HIDDEN_UNIT_COUNT, targets.shape[1])
    network = nn.Sequential(nn.Dropout(0.05), hidden_layer, nn.ReLU(), output_layer)
    batch_count = int(len(inputs) * (1 - VALIDATION_FRACTION)) // BATCH_SIZE
    training_count = batch_count * BATCH_SIZE
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=EPOCH_COUNT * batch_count)
    for _ in range(EPOCH_COUNT):
        for rows in torch.randperm(training_count).view(batch_count, BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(network(input_tensor[rows]), target_tensor[rows]).backward()
            optimizer.step()
            scheduler.step()

    with torch.no_grad():
        errors = network.eval()(input_tensor[training_count:]).sigmoid() - target_tensor[training_count:]
        print(f"{len(inputs):,} examples; validation RMSE: {errors.square().mean() ** 0.5:.3f}")
        # Fold the standardization of the inputs into the hidden layer.
        hidden_weights = hidden_layer.weight.numpy() / deviation
        return {
            "hidden": hidden_weights,
            "hidden_bias": hidden_layer.bias.numpy() - hidden_weights @ mean,
            "output": output_layer.weight.numpy().squeeze(),
            "output_bias": output_layer.bias.numpy(),
        }

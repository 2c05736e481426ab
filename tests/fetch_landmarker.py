"""Write a face landmarker for the tests to the directory in the first argument, without Google's model page.

Google's wheel of MediaPipe 0.10.21 holds the earlier, 468-vertex mesh. It is only unzipped, never installed.
Users take `face_landmarker.task` from the model page.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
from mediapipe.tasks.metadata.schema_py_generated import Model, ModelT

PIP_ARGUMENTS = [
    "--python-version=3.11",
    "--platform=manylinux_2_28_x86_64",
    "--only-binary=:all:",
    "mediapipe==0.10.21",
]
ORIGINAL_OUTPUT_LENGTH = 468 * 3
PADDED_OUTPUT_LENGTH = 478 * 3


def add_iris_outputs(content):
    """Pad the mesh with ten vertices at zero. Without them, MediaPipe would read it as two-dimensional."""
    model = ModelT.InitFromObj(Model.GetRootAs(content))
    for tensor in model.subgraphs[0].tensors:
        if tensor.shape is None or ORIGINAL_OUTPUT_LENGTH not in tensor.shape:
            continue
        tensor.shape = np.where(tensor.shape == ORIGINAL_OUTPUT_LENGTH, PADDED_OUTPUT_LENGTH, tensor.shape)
        weights = model.buffers[tensor.buffer].data
        if weights is not None and len(weights):
            padding = len(weights) // ORIGINAL_OUTPUT_LENGTH * (PADDED_OUTPUT_LENGTH - ORIGINAL_OUTPUT_LENGTH)
            model.buffers[tensor.buffer].data = np.pad(weights, (0, padding))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write_landmarker(output_path):
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = ["--quiet", "--no-deps", "--dest", temporary_directory]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, *PIP_ARGUMENTS], check=True)
        with zipfile.ZipFile(next(Path(temporary_directory).glob("*.whl"))) as wheel:
            detector = wheel.read("mediapipe/modules/face_detection/face_detection_short_range.tflite")
            mesh = add_iris_outputs(wheel.read("mediapipe/modules/face_landmark/face_landmark.tflite"))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(output_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("face_detector.tflite"), detector)
        archive.writestr(zipfile.ZipInfo("face_landmarks_detector.tflite"), mesh)


if __name__ == "__main__":
    task_path = Path(sys.argv[1], "face_landmarker.task")
    if not task_path.exists():
        write_landmarker(task_path)

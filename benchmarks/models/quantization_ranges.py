"""Measure the activation ranges with which the networks are quantized to 8 bits, and overwrite the shipped ranges.

The inputs are faces of FairFace `train`, a third of them degraded. Existing bundles depend on the shipped ranges, so
new ranges need a new component option.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from benchmarks.common.arguments import add_data_argument
from benchmarks.common.datasets import read_fairface
from faceroute.arrays import Array
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.faces.tiny_network import TINY_WEIGHTS_PATH, downscale_crop
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.runtime.graphs import dequantize_weights, serialize_graph
from faceroute.runtime.models import SFACE
from faceroute.runtime.quantization import RANGES_DIRECTORY, read_layers
from faceroute.training.augmentation import DEGRADATIONS, degrade_face

PHOTO_COUNT = 400
DEGRADED_PHOTO_STRIDE = 3
DEGRADATION_NAMES = ("blur", "noise", "dark", "small", "compressed")
# Outlier faces drive a channel far beyond its typical range, so a range is a high quantile times a headroom factor.
RANGE_QUANTILE = 0.97
HEADROOM_FACTOR = 1.25
#: All axes of an NCHW tensor except the channel axis.
REDUCED_AXES = (0, 2, 3)


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    faces = extract_faces(arguments.data_directory)
    RANGES_DIRECTORY.mkdir(exist_ok=True)
    sface_ranges = measure_ranges(SFACE.read_bytes(), "data", [face.crop_with_black_border() for face in faces])
    np.savez(RANGES_DIRECTORY / "sface.npz", allow_pickle=False, **sface_ranges)
    tiny_inputs = [downscale_crop(face) / 127.5 - 1 for face in faces]
    tiny_ranges = measure_ranges(TINY_WEIGHTS_PATH.read_bytes(), "face", tiny_inputs)
    np.savez(RANGES_DIRECTORY / "tiny.npz", allow_pickle=False, **tiny_ranges)


def extract_faces(data_directory: Path) -> list[Face]:
    extractor = Extractor(ExtractorConfig("yunet"))
    rng = np.random.default_rng(0)
    faces = []
    for index, sample in enumerate(read_fairface(data_directory, "train")[:PHOTO_COUNT]):
        face = extractor.extract_probe(Photo(sample.path)).face
        if face and index % DEGRADED_PHOTO_STRIDE == 0:
            degradation = DEGRADATIONS[DEGRADATION_NAMES[index % len(DEGRADATION_NAMES)]]
            face = extractor.extract_probe(degrade_face(face, [degradation], rng)).face
        if face:
            faces.append(face)
    return faces


def measure_ranges(onnx_content: bytes, input_name: str, images: list[Array]) -> dict[str, Array]:
    """Run the network `onnx_content` with float weights, feeding each of `images` to its input `input_name`.

    Return a 3 x channels array for each layer's tensors, by tensor name: lower bound, upper bound and mean.
    """
    nodes, weights = dequantize_weights(onnx_content)
    layers = read_layers(nodes, weights)[0]
    tensor_names = list(dict.fromkeys(name for layer in layers for name in (layer.linear, layer.output)))
    model = onnx.load_from_string(serialize_graph(nodes, weights, input_name, nodes[-1].output[0]))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.FLOAT
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in tensor_names)
    session = onnxruntime.InferenceSession(model.SerializeToString())

    statistics: dict[str, list[list[Array]]] = {name: [] for name in tensor_names}
    for image in images:
        tensors = session.run(tensor_names, {"pixels": image[None].astype(np.float32)})
        for name, tensor in zip(tensor_names, tensors, strict=True):
            statistics[name].append([tensor.min(REDUCED_AXES), tensor.max(REDUCED_AXES), tensor.mean(REDUCED_AXES)])

    ranges = {}
    for name in tensor_names:
        minima, maxima, means = np.array(statistics[name]).swapaxes(0, 1)
        lower_bound = HEADROOM_FACTOR * np.quantile(minima, 1 - RANGE_QUANTILE, axis=0)
        upper_bound = HEADROOM_FACTOR * np.quantile(maxima, RANGE_QUANTILE, axis=0)
        ranges[name] = np.array([lower_bound, upper_bound, means.mean(axis=0)], np.float16)
    return ranges

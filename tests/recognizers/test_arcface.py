"""A user's ArcFace-style ONNX file as a descriptor. The test files are variants of the shipped network and SFace."""

import hashlib
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import get_photo_path, list_samples, run_cli

import faceroute
from faceroute.errors import InvalidBundle, InvalidConfig, ModelUnavailable
from faceroute.faces.photo import Photo
from faceroute.faces.tiny_network import TINY_WEIGHTS_PATH
from faceroute.recognizers.descriptors.arcface import ArcFace
from faceroute.recognizers.descriptors.networks import SFace, Tiny
from faceroute.runtime.graphs import prepare_sface
from faceroute.runtime.models import SFACE, YUNET

CONFIG_TEMPLATE = """
detector = "mtcnn"
fmr = 0.05
degraded_copies = 0
[routes.custom]
descriptor = {{ part = "arcface", file = "{file}" }}
"""
INITIALIZERS = {"offset": np.float32(127.5), "scale": np.float32(1 / 127.5), "bgr_order": np.array([2, 1, 0])}
SCALING_NODES = [("Sub", ["offset"], {}), ("Mul", ["scale"], {})]


def build_model(prefix_nodes=(), input_shape=("n", 3, 80, 80), input_type=TensorProto.FLOAT):
    """Return the shipped network with a new input, serialized.

    Each of `prefix_nodes` is an operator, the names of its `INITIALIZERS` and its attributes. They run first.
    """
    model = onnx.load(TINY_WEIGHTS_PATH)
    tensor_names = [*(f"stage{index}" for index in range(len(prefix_nodes))), "face"]
    for index, (operator, initializer_names, attributes) in enumerate(prefix_nodes):
        inputs = [tensor_names[index], *initializer_names]
        model.graph.node.insert(index, helper.make_node(operator, inputs, [tensor_names[index + 1]], **attributes))
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in INITIALIZERS.items())
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info(tensor_names[0], input_type, input_shape))
    return model.SerializeToString()


def build_truncated_model(output_name):
    """Return the shipped network with the intermediate tensor `output_name` as its output, serialized."""
    model = onnx.load(TINY_WEIGHTS_PATH)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None))
    return model.SerializeToString()


@pytest.fixture
def load_descriptor(tmp_path):
    def load_from_bytes(content, **options):
        (tmp_path / "custom.onnx").write_bytes(content)
        return ArcFace(str(tmp_path / "custom.onnx"), **options)

    return load_from_bytes


@pytest.fixture(scope="module")
def face(offline):
    """A tinted face, with enough margin that its crop lies inside the photo."""
    padded = np.pad(Photo(get_photo_path(5)).get_pixels(), ((40, 40), (40, 40), (0, 0)), "edge")
    return offline.extractor.extract_probe(Photo((padded * [1, 0.7, 0.5]).astype(np.uint8))).face


@pytest.fixture(scope="module")
def trained_bundle(tmp_path_factory):
    """The directory of a bundle that was trained with a custom.onnx that no longer exists, and that file's content."""
    directory = tmp_path_factory.mktemp("custom")
    for sample in list_samples(1, 30):
        if int(sample.path.stem) <= 4:
            subject_directory = directory / "photos" / sample.subject_id
            subject_directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(sample.path, subject_directory)
    content = build_model(SCALING_NODES)
    model_path = directory / "custom.onnx"
    model_path.write_bytes(content)
    config_path = directory / "custom.toml"
    config_path.write_text(CONFIG_TEMPLATE.format(file=model_path.as_posix()))
    options = ["--config", config_path, "--out", directory / "bundle", "--bundle", "offline"]
    result = run_cli("train", directory / "photos", *options)
    assert result.exit_code == 0, result.output
    model_path.unlink()
    return directory / "bundle", content


@pytest.fixture
def model_directory(trained_bundle, tmp_path, monkeypatch):
    """An empty directory in `FACEROUTE_MODELS`."""
    monkeypatch.setenv("FACEROUTE_MODELS", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("model_arguments", "options"),
    [
        (([],), {}),
        (([], (1, 3, 80, 80)), {}),
        (([("Identity", [], {}), *SCALING_NODES],), {}),
        (([("Transpose", [], {"perm": [0, 3, 1, 2]})], ("n", 80, 80, 3)), {}),
        (([("Cast", [], {"to": TensorProto.FLOAT})], ("n", 3, 80, 80), TensorProto.FLOAT16), {}),
        (([("Gather", ["bgr_order"], {"axis": 1})],), {"channels": "bgr"}),
        (([("Relu", [], {}), *SCALING_NODES],), {"values": [0, 255]}),
    ],
    ids=["unchanged", "fixed batch size", "raw pixels", "channels last", "float16", "bgr", "explicit values"],
)
def test_the_input_format_follows_the_graph_and_the_options(load_descriptor, face, model_arguments, options):
    descriptor = load_descriptor(build_model(*model_arguments), **options)
    assert descriptor.describe(face) @ Tiny().describe(face) > 0.99


def test_the_sface_file_gives_the_vector_of_the_built_in_descriptor(load_descriptor, face, models):
    descriptor = load_descriptor(prepare_sface(SFACE.read_bytes()))
    assert descriptor.describe(face) @ SFace().describe(face) > 0.98


@pytest.mark.parametrize(
    ("build_content", "message"),
    [
        (lambda: b"", "not a face recognizer"),
        (lambda: get_photo_path(1).read_bytes(), "not an ONNX model"),
        (lambda: TINY_WEIGHTS_PATH.read_bytes()[:100_000], "corrupt"),
        (lambda: build_model([], ("n", 1, 80, 80)), "not one square colour image"),
        (lambda: build_model([], ("n", 3, 112, 96)), "not one square colour image"),
        (lambda: build_model([("NoSuchOperator", [], {})]), "that ONNX Runtime can run"),
        (lambda: build_truncated_model("/13/Add_output_0"), r"shape \(1, 160, 5, 5\), not one vector"),
    ],
    ids=["empty", "photo", "truncated", "greyscale", "not square", "unknown operator", "feature map"],
)
def test_the_error_for_an_invalid_model_names_the_file_and_the_cause(load_descriptor, build_content, message):
    with pytest.raises(ModelUnavailable, match=f"custom.onnx.*{message}"):
        load_descriptor(build_content())


def test_a_detector_model_is_rejected(models):
    with pytest.raises(ModelUnavailable, match="not a face recognizer"):
        ArcFace(YUNET.file_name)


@pytest.mark.parametrize(("option", "value"), [("channels", "grey"), ("values", 255), ("values", [0, 1, 2])])
def test_an_invalid_option_is_rejected(option, value):
    with pytest.raises(InvalidConfig, match=f"{option} must be"):
        ArcFace(str(TINY_WEIGHTS_PATH), **{option: value})


def test_a_trained_bundle_verifies_with_its_file_from_the_model_directory(trained_bundle, model_directory):
    bundle_directory, content = trained_bundle
    (model_directory / "custom.onnx").write_bytes(content)
    verifier = faceroute.load(bundle_directory)
    assert hashlib.sha256(content).hexdigest() in verifier.bundle.models
    results = [verifier.verify(get_photo_path(subject, 2), get_photo_path(35, 1)) for subject in (35, 36)]
    assert [(result.decision, result.route) for result in results] == [("match", "custom"), ("no_match", "custom")]


def test_a_trained_bundle_rejects_another_file_of_the_same_name(trained_bundle, model_directory):
    bundle_directory, _ = trained_bundle
    shutil.copy(TINY_WEIGHTS_PATH, model_directory / "custom.onnx")
    with pytest.raises(InvalidBundle, match="other model files"):
        faceroute.load(bundle_directory)


def test_the_error_for_a_missing_file_names_the_model_directory(trained_bundle, model_directory):
    bundle_directory, _ = trained_bundle
    with pytest.raises(ModelUnavailable, match=f"put custom.onnx in {model_directory}"):
        faceroute.load(bundle_directory)

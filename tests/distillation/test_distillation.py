"""Distillation, tested with runs of a few steps."""

import re
import shutil
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from support import ORL, list_samples, run_cli, skip_unavailable

from faceroute.distillation.crops import extract_aligned_crops, split_training_and_validation
from faceroute.distillation.teacher import Teacher
from faceroute.distillation.validation import ValidationResult, summarize_comparison
from faceroute.faces.tiny_network import TINY_WEIGHTS_PATH
from faceroute.recognizers.descriptors.arcface import InputFormat
from faceroute.training.progress import SILENT_PROGRESS

# The shipped network is the teacher, because it needs no download.
FAST_OPTIONS = ["--teacher", TINY_WEIGHTS_PATH, "--detector", "mtcnn", "--batch", 16]


def compute_embeddings(model_path, crops):
    return Teacher({"part": "arcface", "file": str(model_path)})(crops)


def parse_losses(result):
    return [float(loss) for loss in re.findall(r"loss (\S+)", result.stderr)]


@pytest.fixture(scope="module")
def torch():
    if not find_spec("torch"):
        skip_unavailable("PyTorch is not installed; `make test EXTRAS=dev,distill` installs it")
    import torch

    torch.set_num_threads(1)
    return torch


@pytest.fixture(scope="module")
def crops():
    return extract_aligned_crops([sample.path for sample in list_samples(1, 10)[::4]], "mtcnn", SILENT_PROGRESS)


@pytest.fixture(scope="module")
def network_inputs(torch, crops):
    """`crops` as they are preprocessed for inference."""
    return torch.from_numpy(InputFormat.from_model(TINY_WEIGHTS_PATH.read_bytes(), "tiny").build_batch(crops))


def test_loading_and_exporting_preserves_the_shipped_embeddings(torch, crops, tmp_path):
    from faceroute.distillation import network, views

    student = network.Student(128)
    _, faces = views.ViewSampler(torch.from_numpy(crops)).sample_batch(32)
    network.load_weights(student, TINY_WEIGHTS_PATH, faces, with_head=True)
    model_path = tmp_path / "exported.onnx"
    model_path.write_bytes(network.export_student(student))
    cosines = (compute_embeddings(model_path, crops) * compute_embeddings(TINY_WEIGHTS_PATH, crops)).sum(axis=1)
    assert cosines.min() > 0.999


def test_training_downscales_crops_like_inference(torch, crops, network_inputs):
    from faceroute.distillation.views import RESIZE_MATRIX

    downscaled = RESIZE_MATRIX @ torch.from_numpy(crops).permute(0, 3, 1, 2).float() @ RESIZE_MATRIX.T
    np.testing.assert_allclose(downscaled, (network_inputs + 1) * 127.5, atol=0.51)


def test_the_export_agrees_with_pytorch_at_another_embedding_size(torch, crops, network_inputs, tmp_path):
    from faceroute.distillation import network

    student = network.Student(512)
    with torch.no_grad():
        for _ in range(20):  # This moves the batch normalization statistics away from their initial values.
            student(network_inputs[:8])
        expected = torch.nn.functional.normalize(student.eval()(network_inputs)).numpy()
    model_path = tmp_path / "exported.onnx"
    model_path.write_bytes(network.export_student(student))
    assert (compute_embeddings(model_path, crops) * expected).sum(axis=1).min() > 0.999


@pytest.fixture(scope="module")
def scratch_run(torch, tmp_path_factory):
    """One `faceroute distill` from random weights, on 20 subjects with 3 photos each."""
    directory = tmp_path_factory.mktemp("distill")
    dataset_path = directory / "photos"
    for subject in range(1, 21):
        ignore = shutil.ignore_patterns("[4-9].png", "10.png")
        shutil.copytree(ORL / f"s{subject}", dataset_path / f"s{subject}", ignore=ignore)
    model_path = directory / "student.onnx"
    result = run_cli("distill", dataset_path, "--out", model_path, "--start", "scratch", "--views", 320, *FAST_OPTIONS)
    assert result.exit_code == 0, result.output
    return SimpleNamespace(dataset_path=dataset_path, model_path=model_path, result=result)


def test_the_loss_decreases_over_ten_checkpoints(scratch_run):
    losses = parse_losses(scratch_run.result)
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 0.1


def test_a_run_holds_out_a_fifth_of_the_subjects(scratch_run):
    assert "Training on 48 faces" in scratch_run.result.stderr
    assert "on 4 held-out subjects" in scratch_run.result.stdout


def test_a_short_run_is_not_recommended(scratch_run):
    assert "Keep the shipped" in scratch_run.result.stdout


def test_a_run_resumes_from_its_output(scratch_run, tmp_path):
    model_path = tmp_path / "resumed.onnx"
    options = ["--out", model_path, "--start", scratch_run.model_path, "--views", 32, *FAST_OPTIONS]
    result = run_cli("distill", scratch_run.dataset_path, *options)
    assert parse_losses(result)[0] < parse_losses(scratch_run.result)[0] - 0.1
    assert model_path.read_bytes() != scratch_run.model_path.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param(["--out", TINY_WEIGHTS_PATH], "exists", id="existing output"),
        pytest.param(["--teacher", "missing.onnx"], "missing.onnx was not found", id="missing teacher"),
        pytest.param(["--start", ORL / "s1/1.png"], "cannot be read as ONNX", id="invalid initial weights"),
        pytest.param(["--judge-on", "DATA"], "at least 16 faces", id="empty training set"),
    ],
)
def test_an_invalid_run_reports_the_cause_and_writes_nothing(torch, create_dataset, tmp_path, options, message):
    dataset_path = create_dataset(1, 20, photos=2)
    options = [dataset_path if option == "DATA" else option for option in options]
    result = run_cli("distill", dataset_path, "--out", tmp_path / "student.onnx", *FAST_OPTIONS, *options)
    assert result.exit_code == 2, result.output
    assert message in result.stderr
    assert not (tmp_path / "student.onnx").exists()


def test_training_and_validation_subjects_are_disjoint():
    training_paths, validation_samples = split_training_and_validation(ORL, None, seed=0)
    training_subjects = {path.parent.name for path in training_paths}
    validation_subjects = {sample.subject_id for sample in validation_samples}
    assert len(training_subjects) == 32
    assert len(validation_subjects) == 8
    assert training_subjects.isdisjoint(validation_subjects)


def test_training_photos_need_no_labels_with_a_separate_validation_set(create_dataset):
    training_paths, validation_samples = split_training_and_validation(ORL / "s9", create_dataset(1, 4), seed=0)
    assert len(training_paths) == 9
    assert len(validation_samples) == 40


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([0.1, 0.08, 0.12, 0.1], "are better"),
        ([0.4, 0, 0, 0], "do not differ significantly"),
        ([0, 0, 0, 0], "do not differ significantly"),
        ([-0.1, -0.1, -0.1, -0.1], "are worse"),
    ],
)
def test_only_a_significant_difference_from_the_best_shipped_result_counts(differences, expected):
    best_rates = np.full(4, 0.5)
    shipped = [ValidationResult(best_rates - 0.3, 1), ValidationResult(best_rates, 1)]
    assert expected in summarize_comparison(ValidationResult(best_rates + differences, 1), shipped)

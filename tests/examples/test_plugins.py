"""The example plugin, installed with pip: its contract tests, and its components in a bundle and a gallery."""

import json
import pickle
import runpy
import shutil
import subprocess
import sys
from importlib.metadata import EntryPoint

import numpy as np
import pytest
from support import BLANK_IMAGE, ROOT, get_photo_path, list_decisions, list_samples, load_pixels, run_cli

import faceroute
from faceroute import parts
from faceroute.bundle.files import write_bundle
from faceroute.errors import InvalidConfig
from faceroute.multimodal import Policy, Runner
from faceroute.multimodal.policy import Curve, MatcherTerms, Term
from faceroute.testing import ContractViolation, check_modality, check_part
from faceroute.training.config import read_config
from faceroute.training.train import train_bundle

EXAMPLE_DIRECTORY = ROOT / "examples" / "plugin"
EXAMPLE_TESTS = runpy.run_path(str(EXAMPLE_DIRECTORY / "tests" / "test_contracts.py"))


@pytest.fixture(scope="module", autouse=True)
def installed_plugin(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE_DIRECTORY, directory / "source")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", directory / "packages"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory / "packages")
        parts.list_installed.cache_clear()
        yield
    parts.list_installed.cache_clear()


@pytest.fixture(scope="module")
def bundle_path(installed_plugin, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundles") / "example"
    config = read_config(EXAMPLE_DIRECTORY / "example.toml")
    samples = [sample for sample in list_samples(1, 24) if int(sample.path.stem) <= 3]
    write_bundle(train_bundle(samples, config.override_settings(degraded_copies=0)).build_bundle(), directory)
    return directory


@pytest.mark.parametrize("component_type", EXAMPLE_TESTS["COMPONENT_NAMES"])
def test_an_example_component_satisfies_its_contract(component_type):
    EXAMPLE_TESTS["test_component_satisfies_its_contract"](component_type)


def test_the_example_modality_satisfies_its_contract():
    EXAMPLE_TESTS["test_modality_satisfies_its_contract"]()


def test_the_face_modality_satisfies_its_contract():
    samples = {
        "enrolment": [get_photo_path(31)],
        "genuine": get_photo_path(31),
        "impostor": get_photo_path(35),
        "failed": BLANK_IMAGE,
    }
    check_modality("face", **samples, bundle="offline")


def test_a_runner_loads_a_modality_by_name():
    term = Term(evidence=Curve(x=(-2, 9), y=(-2, 9)), weight=Curve(x=(0,), y=(1,)))
    matcher = MatcherTerms(name="keys", settles=1, running=term, closing=term)
    policy = Policy(fmr=0.01, closing_rule="lr", matchers=[matcher], accept_early=3, reject_early=-3, accept=2)
    runner = Runner(policy, {"keys": "rhythm"})
    templates = {"keys": runner.modalities["keys"].template([[0.1] * 8])}
    assert runner.verify(templates, lambda _: [0.1] * 8) and not runner.verify(templates, lambda _: [0.3] * 8)


@pytest.mark.parametrize(
    ("component_type", "method", "faulty_method", "requirement"),
    [
        ("descriptors", "describe", lambda _, face: face.grey[::8, ::8].ravel(), "float32"),
        ("descriptors", "describe", lambda _, face: np.random.random(9).astype("f4"), "same output"),
        ("descriptors", "describe", lambda _, face: face.grey.sort() or np.ones(3), "not modify the face"),
        ("measures", "measure", lambda _, face: (1.0 if face.grey.any() else np.nan,), "black photo"),
        ("measures", "measure", lambda _, face: (1, 2), "each of its `names`"),
        ("matchers", "compare", lambda _, probes, templates: 1 - probes @ templates.T, "genuine pairs higher"),
        ("reducers", "transform", lambda _, rows: (rows - rows.mean(axis=0))[:, :64], "alone as in a batch"),
        ("detectors", "detect", lambda _, image: [], "find one face"),
        ("liveness", "__call__", lambda *_: 0.01, "not a score"),
    ],
)
def test_a_contract_violation_names_the_requirement(monkeypatch, component_type, method, faulty_method, requirement):
    name = EXAMPLE_TESTS["COMPONENT_NAMES"][component_type]
    monkeypatch.setattr(parts.load_component_class(component_type, name), method, faulty_method)
    with pytest.raises(ContractViolation, match=requirement):
        check_part(component_type, name)


@pytest.fixture(scope="module")
def example_verifier(bundle_path):
    return faceroute.load(bundle_path)


@pytest.fixture(scope="module")
def restored_template(example_verifier):
    template = example_verifier.template([get_photo_path(31), get_photo_path(31, 2)])
    return faceroute.Template.from_bytes(template.to_bytes(), example_verifier.bundle)


@pytest.fixture(scope="module")
def results(example_verifier, restored_template):
    return [example_verifier.verify(get_photo_path(subject, 3), restored_template) for subject in range(31, 41)]


def test_a_template_stores_the_mean_of_a_plugin_measure(example_verifier, restored_template):
    values = [example_verifier.probe(get_photo_path(31, number)).quality.symmetry for number in (1, 2)]
    assert restored_template.quality_row[0, -1] == np.mean(values)


def test_a_plugin_measure_selects_the_route(results):
    assert all((result.route == "edges") == (result.quality.symmetry >= 0.6) for result in results)
    assert {result.route for result in results} == {"edges", "tiny"}


def test_a_result_with_a_plugin_measure_can_be_pickled(results):
    assert pickle.loads(pickle.dumps(results[0])) == results[0]


def test_the_quality_command_reports_a_plugin_measure(bundle_path, results):
    (report,) = json.loads(run_cli("quality", get_photo_path(31, 3), "--bundle", bundle_path, "--json").stdout)
    assert report["quality"]["symmetry"] == results[0].as_dict()["quality"]["symmetry"]


def test_a_gallery_migrates_to_a_bundle_with_a_measure(bundle_path, local_gallery):
    local_gallery.enrol("ann", get_photo_path(31))
    local_gallery.move(bundle_path)
    local_gallery.enrol("bob", get_photo_path(35))
    results = [local_gallery.verify(get_photo_path(31), "ann"), local_gallery.verify(get_photo_path(35), "bob")]
    assert all(results)
    assert [row["quality"]["symmetry"] for row in list_decisions(local_gallery)] == [
        result.quality.symmetry for result in results
    ]


def test_a_non_finite_measure_is_rejected(bundle_path, monkeypatch):
    symmetry = parts.load_component_class("measures", "symmetry")
    monkeypatch.setattr(symmetry, "measure", lambda *_: (np.nan,))
    with pytest.raises(InvalidConfig, match="finite number for each of symmetry"):
        faceroute.load(bundle_path).verify(get_photo_path(31), get_photo_path(31))


def test_a_measure_with_a_built_in_name_is_rejected(monkeypatch):
    symmetry = parts.load_component_class("measures", "symmetry")
    monkeypatch.setattr(symmetry, "names", ("yaw",))
    with pytest.raises(InvalidConfig, match="'yaw', which is taken"):
        read_config(EXAMPLE_DIRECTORY / "example.toml")


def test_a_liveness_check_is_loaded_by_name():
    verifier = faceroute.load("offline", liveness="colourful")
    tinted = load_pixels(31)[..., None] * (1, 0.85, 0.7)
    assert verifier.verify(tinted.astype(np.uint8), get_photo_path(31))
    assert "liveness" in verifier.verify(get_photo_path(31), get_photo_path(31)).reasons[0]


def test_an_unknown_liveness_check_is_rejected_with_the_installed_names():
    with pytest.raises(InvalidConfig, match=r"installed liveness: .*colourful"):
        faceroute.load("offline", liveness="nonexistent")


def test_a_plugin_takes_precedence_over_a_built_in_component_of_the_same_name(monkeypatch):
    entry_point = EntryPoint("hog", "faceroute_example.recognizing:Edges", "faceroute.descriptors")
    monkeypatch.setitem(parts.list_installed()["descriptors"], "hog", entry_point)
    assert parts.load_component_class("descriptors", "hog").__name__ == "Edges"

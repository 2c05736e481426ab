"""Reading, writing and fingerprinting bundles."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import faceroute
from faceroute.bundle.files import SHIPPED_BUNDLE_NAMES, SHIPPED_BUNDLES_DIRECTORY, read_bundle, write_bundle
from faceroute.errors import InvalidBundle
from faceroute.quality.estimator import TinyEstimator
from faceroute.training.config import RouteConfig, read_config


@pytest.fixture
def bundle_directory(tmp_path):
    return shutil.copytree(SHIPPED_BUNDLES_DIRECTORY / "offline", tmp_path / "copy")


def test_a_read_write_round_trip_keeps_the_fingerprint(tmp_path):
    bundle = read_bundle("default")
    write_bundle(bundle, tmp_path / "rewritten")
    assert read_bundle(tmp_path / "rewritten").fingerprint == bundle.fingerprint


@pytest.mark.parametrize("name", SHIPPED_BUNDLE_NAMES)
def test_a_shipped_bundle_has_the_routes_of_its_config(name):
    routes = read_bundle(name).config["routes"]
    assert {route: RouteConfig(**spec) for route, spec in routes.items()} == read_config(name).routes


@pytest.mark.parametrize("name", SHIPPED_BUNDLE_NAMES)
def test_a_shipped_bundle_contains_no_pickle(name):
    assert sorted(path.name for path in (SHIPPED_BUNDLES_DIRECTORY / name).iterdir()) == [
        "arrays.npz",
        "bundle.json",
        "costs.json",
    ]
    assert all(
        array.dtype.kind in "fiu"
        for array in np.load(SHIPPED_BUNDLES_DIRECTORY / name / "arrays.npz", allow_pickle=False).values()
    )


@pytest.mark.parametrize("file_name", ["arrays.npz", "bundle.json", "costs.json"])
def test_a_truncated_file_is_detected(bundle_directory, file_name):
    path = bundle_directory / file_name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InvalidBundle, match="damaged"):
        faceroute.load(bundle_directory)


@pytest.mark.parametrize(
    ("edit", "message"), [({"format": 7}, "upgrade faceroute"), ({"order": ["pca"]}, "fingerprint")]
)
def test_an_edited_or_newer_bundle_is_rejected(bundle_directory, edit, message):
    path = bundle_directory / "bundle.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(InvalidBundle, match=message):
        faceroute.load(bundle_directory)


def test_every_parameter_of_a_decision_changes_the_fingerprint():
    bundle = read_bundle("offline")
    tiny = bundle.routes["tiny"]
    changed_route = replace(tiny, basis=replace(tiny.basis, end=tiny.basis.end - 0.01))
    variants = [
        replace(bundle, routes=bundle.routes | {"tiny": changed_route}),
        replace(bundle, gate=replace(bundle.gate, clear_recognisability=0.5)),
        replace(bundle, thresholds=bundle.thresholds | {"tiny": bundle.thresholds["tiny"].apply_offset(0.1)}),
        replace(bundle, models=bundle.models[1:]),
    ]
    assert len({variant.fingerprint for variant in (bundle, *variants)}) == 5


def test_the_costs_do_not_change_the_fingerprint():
    bundle = read_bundle("offline")
    assert replace(bundle, costs=replace(bundle.costs, face=99)).fingerprint == bundle.fingerprint


def test_a_bundle_lists_the_models_of_its_quality_estimator():
    assert set(TinyEstimator.models) <= set(read_bundle("offline").models)


def test_a_bundle_that_names_no_estimator_uses_tiny_whatever_the_default_is(tmp_path):
    bundle = read_bundle("offline")
    config = {key: value for key, value in bundle.config.items() if key != "quality_estimator"}
    write_bundle(replace(bundle, config=config), tmp_path / "unnamed")
    # Other modules copy the default when they are imported, so it must be changed in a new process.
    script = """
import sys
from faceroute.quality import estimator
estimator.ESTIMATORS["other"] = type("OtherEstimator", (estimator.TinyEstimator,), {})
estimator.DEFAULT_ESTIMATOR = "other"
import faceroute
from faceroute.pipeline.extractor import ExtractorConfig
assert ExtractorConfig("any").quality_estimator == "other"
print(type(faceroute.load(sys.argv[1]).extractor.quality_estimator).__name__)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "unnamed"], text=True)
    assert output.strip() == "TinyEstimator"


def test_an_unknown_estimator_is_rejected_with_the_known_names(tmp_path):
    bundle = read_bundle("offline")
    write_bundle(replace(bundle, config=bundle.config | {"quality_estimator": "huge"}), tmp_path / "unknown")
    with pytest.raises(faceroute.Error, match=r"quality_estimator must be one of .*tiny.*, got 'huge'"):
        faceroute.load(tmp_path / "unknown")


def test_a_directory_without_a_bundle_is_rejected(tmp_path):
    with pytest.raises(InvalidBundle, match="not a bundle"):
        faceroute.load(tmp_path)


def test_a_bundle_is_overwritten_only_with_replace(bundle_directory):
    bundle = read_bundle("default")
    with pytest.raises(InvalidBundle, match="--replace"):
        write_bundle(bundle, bundle_directory)
    write_bundle(bundle, bundle_directory, replace=True)
    assert read_bundle(bundle_directory).fingerprint == bundle.fingerprint


def test_a_directory_with_other_files_is_never_overwritten(bundle_directory):
    bundle = read_bundle("default")
    (bundle_directory / "notes.txt").write_text("user data")
    with pytest.raises(InvalidBundle, match="other files"):
        write_bundle(bundle, bundle_directory, replace=True)
    assert (bundle_directory / "notes.txt").read_text() == "user data"

"""A policy records the bundle and route of its face scores."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import get_photo_path, list_samples, run_cli

import faceroute
from faceroute.datasets.score_source import ScoreSource
from faceroute.datasets.scores import write_scores
from faceroute.errors import InvalidDataset, InvalidPolicy
from faceroute.multimodal import FaceModality, Policy, Runner
from faceroute.multimodal.score_files import read_scores

RELEASED_POLICIES = [Path(__file__).parent / "released" / f"policy-{version}.json" for version in ("0.3.0", "0.6.0")]
SCORE_ROWS = [("a/1", "a", "a/1", "a/0", "a", "5"), ("a/1", "a", "a/1", "b/0", "b", "-3")] * 3


def build_policy(source):
    """Return a policy for one face matcher with this source."""
    policy = Policy.load(RELEASED_POLICIES[-1])
    return policy.model_copy(update={"matchers": (policy.matchers[0].model_copy(update={"source": source}),)})


def get_face_llr(runner, probe):
    template = runner.modalities["face"].template([get_photo_path(35)])
    return runner.verify({"face": template}, lambda _: probe).comparisons["face"].llr


def replace_last_thresholds(verifier, finite_count):
    """Return a bundle whose last route has thresholds only for the `finite_count` loosest rates."""
    name = verifier.routes[-1]
    route_thresholds = verifier.bundle.thresholds[name]
    thresholds = np.where(
        np.arange(len(route_thresholds.thresholds)) < finite_count, route_thresholds.thresholds, np.inf
    )
    new_route_thresholds = replace(route_thresholds, thresholds=thresholds, joint=np.full_like(thresholds, np.inf))
    return replace(verifier.bundle, thresholds=verifier.bundle.thresholds | {name: new_route_thresholds})


@pytest.fixture(scope="module")
def photo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    for sample in list_samples(1, 30):
        if int(sample.path.stem) <= 3:
            (directory / sample.subject_id).mkdir(exist_ok=True)
            shutil.copy(sample.path, directory / sample.subject_id)
    return directory


@pytest.mark.parametrize(("file_name", "route"), [("face.csv", "tiny"), ("face.txt", None)])
def test_evaluate_and_fuse_record_the_source(offline, photo_directory, tmp_path, file_name, route):
    options = ["--route", route] if route else []
    arguments = [photo_directory, "--bundle", "offline", "--json", "--scores", tmp_path / file_name, *options]
    assert run_cli("evaluate", *arguments).exit_code == 0
    assert run_cli("fuse", tmp_path / file_name, "--fmr", 0.05, "--out", tmp_path / "policy.json").exit_code == 0
    (matcher,) = Policy.load(tmp_path / "policy.json").matchers
    assert matcher.source == ScoreSource(offline.bundle.fingerprint, route, None if route else offline.fmr)


def test_another_bundle_is_rejected(offline, twin_bundle):
    policy = build_policy(FaceModality(offline).get_source())
    with pytest.raises(InvalidPolicy, match=f"from bundle {offline.bundle.fingerprint}, but the verifier has"):
        Runner(policy, {"face": FaceModality(faceroute.load(twin_bundle))})


def test_the_recorded_route_scores_the_face(offline):
    runner = Runner(build_policy(ScoreSource(offline.bundle.fingerprint, "pca")), {"face": FaceModality(offline)})
    expected = offline.verify(get_photo_path(35, 2), offline.template(get_photo_path(35)), route="pca").steps[-1].llr
    assert get_face_llr(runner, get_photo_path(35, 2)) == pytest.approx(expected, abs=1e-3)


def test_the_recorded_cascade_scores_the_face(offline):
    runner = Runner(build_policy(ScoreSource(offline.bundle.fingerprint, fmr=1e-2)), {"face": FaceModality(offline)})
    expected = offline.verify(get_photo_path(35, 2), offline.template(get_photo_path(35)), fmr=1e-2).llr
    assert get_face_llr(runner, get_photo_path(35, 2)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("route", "full_strength"), [("pca", None), (None, False)])
def test_another_route_is_rejected(offline, route, full_strength):
    policy = build_policy(ScoreSource(offline.bundle.fingerprint, "tiny"))
    with pytest.raises(InvalidPolicy, match="'tiny'"):
        Runner(policy, {"face": FaceModality(offline, route=route)}, full_strength=full_strength)


@pytest.mark.parametrize(("finite_count", "route_index"), [(0, -2), (1, -1)])
def test_full_strength_uses_the_strongest_route_with_any_threshold(offline, finite_count, route_index):
    verifier = faceroute.load(replace_last_thresholds(offline, finite_count), fmr=1e-3)
    face = FaceModality(verifier)
    comparison = face.compare(get_photo_path(35, 2), face.template([get_photo_path(35)]), full_strength=True)
    expected = offline.verify(get_photo_path(35, 2), get_photo_path(35), fmr=1e-2, route=offline.routes[route_index])
    assert comparison.llr == pytest.approx(expected.steps[-1].llr, abs=1e-3)


def test_scores_from_two_bundles_in_one_file_are_rejected(tmp_path):
    for bundle in ("first", "second"):
        write_scores(SCORE_ROWS, tmp_path / f"{bundle}.csv", ScoreSource(bundle, "tiny"))
    (tmp_path / "both.csv").write_text((tmp_path / "first.csv").read_text() + (tmp_path / "second.csv").read_text())
    with pytest.raises(InvalidDataset, match="several sources"):
        read_scores([tmp_path / "both.csv"])


def test_overwriting_a_score_file_removes_its_source(tmp_path):
    write_scores(SCORE_ROWS, tmp_path / "face.txt", ScoreSource("first", "tiny"))
    write_scores(SCORE_ROWS, tmp_path / "face.txt")
    assert not read_scores([tmp_path / "face.txt"]).sources


@pytest.mark.parametrize("path", RELEASED_POLICIES, ids=lambda path: path.stem)
def test_a_format_1_policy_decides_as_its_release_did(path):
    assert json.loads(path.read_text())["format"] == 1
    scores = np.array([[6, 0], [0, 0], [2, 2], [1, 1], [np.nan, 6], [-2, 3], [np.nan, np.nan]])
    outcomes = Policy.load(path).decide_attempts(
        len(scores), lambda index, rows: (scores[rows, index], np.full(len(rows), np.nan))
    )
    assert outcomes.is_match.tolist() == [True, False, True, False, True, True, False]
    assert outcomes.matcher_counts.tolist() == [1, 2, 2, 2, 2, 2, 2]


def test_a_policy_without_a_source_runs_with_a_warning(offline, caplog):
    runner = Runner(build_policy(None), {"face": FaceModality(offline)})
    assert get_face_llr(runner, get_photo_path(35, 2)) > 0
    assert "records no bundle or route for 'face'" in caplog.text

"""Fitting, saving and running fusion policies, and the face modality."""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import pytest
from support import BLANK_IMAGE, ROOT, get_photo_path, run_cli

from faceroute.errors import InvalidPolicy, InvalidTemplate, UnsupportedRate
from faceroute.multimodal import Comparison, FaceModality, Policy, Runner
from faceroute.multimodal.fitting import fit
from faceroute.multimodal.policy import Curve, MatcherTerms, Term
from faceroute.multimodal.rules import compute_fusion_terms
from faceroute.multimodal.score_files import Scores

EMPTY_TEMPLATES = dict.fromkeys("abc", b"")
#: A genuine probe for subject 5, an impostor probe, an image without a face, and bytes that are not an image.
FACE_SAMPLES = [get_photo_path(5, 2), get_photo_path(8), BLANK_IMAGE, b"not a photo"]


def generate_scores(subject_count, seed, genuine_means=(4.5, 4, 3)):
    """Return unit-variance Gaussian scores of the matchers a, b and c for every ordered pair of subjects."""
    real_subjects, claimed_subjects = np.divmod(np.arange(subject_count**2), subject_count)
    noise = np.random.default_rng(seed).normal(size=(subject_count**2, 3))
    values = noise + np.outer(real_subjects == claimed_subjects, genuine_means)
    return Scores(("a", "b", "c"), values, np.full_like(values, np.nan), real_subjects, claimed_subjects)


def apply_policy(policy, scores, costs=None):
    return policy.decide_attempts(len(scores.values), scores.get_matcher_scores, costs)


def remove_scores(scores, matcher_indices):
    values = scores.values.copy()
    values[:, matcher_indices] = np.nan
    return replace(scores, values=values)


@dataclass
class StubModality:
    """A modality whose sample is its own LLR."""

    cost: float = 1

    def quality(self, sample):
        return sample / 10

    def compare(self, sample, template, *, full_strength=False):
        return Comparison(sample)


@pytest.fixture(scope="module")
def policy():
    return fit(generate_scores(200, 0), 1e-3).policy()


@pytest.fixture(scope="module")
def borderline_scores():
    """Scores that are shifted so that many attempts are near the threshold."""
    scores = generate_scores(100, 2)
    return replace(scores, values=scores.values + 1.5)


def test_the_fmr_holds_on_new_subjects_even_if_each_impostor_chooses_the_order(policy):
    scores = generate_scores(400, 1)
    matches_by_order = [apply_policy(policy, scores, list(costs)).is_match for costs in permutations([1, 1e3, 1e6])]
    assert np.any(matches_by_order, axis=0)[~scores.is_genuine].mean() <= 1e-3


def test_genuine_attempts_match_after_few_matchers(policy):
    scores = generate_scores(400, 1)
    outcomes = apply_policy(policy, scores)
    assert outcomes.is_match[scores.is_genuine].mean() > 0.98
    assert outcomes.matcher_counts[scores.is_genuine].mean() < 1.8


@pytest.mark.parametrize("matcher_indices", [[0], [1], [2], [0, 1], [0, 2], [1, 2]])
def test_withholding_scores_never_creates_a_match(policy, borderline_scores, matcher_indices):
    complete_matches = apply_policy(policy, borderline_scores).is_match
    assert 0.1 < complete_matches.mean() < 0.9
    partial_matches = apply_policy(policy, remove_scores(borderline_scores, matcher_indices)).is_match
    assert not (partial_matches & ~complete_matches).any()


@pytest.mark.parametrize("matcher_index", [0, 1, 2])
def test_two_matchers_can_match_without_the_third(policy, borderline_scores, matcher_index):
    assert apply_policy(policy, remove_scores(borderline_scores, [matcher_index])).is_match.any()


def test_an_attempt_without_scores_never_matches(policy, borderline_scores):
    assert not apply_policy(policy, remove_scores(borderline_scores, [0, 1, 2])).is_match.any()


def test_missing_training_scores_do_not_lower_the_threshold():
    training_scores = generate_scores(250, 3)
    training_scores.values[np.random.default_rng(0).random(training_scores.values.shape) < 0.3] = np.nan
    test_scores = generate_scores(400, 4)
    outcomes = apply_policy(fit(training_scores, 1e-2).policy(), test_scores)
    assert outcomes.is_match[~test_scores.is_genuine].mean() <= 1e-2


def test_a_matcher_has_a_low_weight_at_qualities_where_it_is_uninformative():
    scores = generate_scores(200, 5, (5, 2.5, 2.5))
    qualities = np.random.default_rng(0).random(200)[scores.real_subjects]
    scores.values[scores.is_genuine & (qualities < 0.3), 0] -= 5
    scores.qualities[:, 0] = qualities
    term = fit(scores, 1e-2).rules["lr"][0]
    low_quality_llr, high_quality_llr, unknown_quality_llr = term(np.full(3, 5.0), np.array([0, 1, np.nan]))
    assert unknown_quality_llr == low_quality_llr < high_quality_llr / 2


def test_every_rule_has_a_lower_fnmr_than_the_best_single_matcher():
    fitted_fusion = fit(generate_scores(200, 6, (3.5, 3, 3)), 1e-3)
    test_scores = generate_scores(300, 7, (3.5, 3, 3))
    fnmr_by_rule = {}
    for rule, terms in fitted_fusion.rules.items():
        threshold = fitted_fusion.compute_threshold(compute_fusion_terms(terms, fitted_fusion.held_out).sum(axis=1))
        genuine_totals = compute_fusion_terms(terms, test_scores[test_scores.is_genuine]).sum(axis=1)
        fnmr_by_rule[rule] = (genuine_totals <= threshold).mean()
    single_matcher_fnmr = fnmr_by_rule.pop("best_single")
    assert len(fnmr_by_rule) == 5
    assert max(fnmr_by_rule.values()) < single_matcher_fnmr / 3


@pytest.mark.parametrize("fmr", [1e-5, 0, 1, float("nan")])
def test_an_unsupported_fmr_is_rejected(fmr):
    with pytest.raises(UnsupportedRate):
        fit(generate_scores(60, 0), fmr)


@pytest.mark.parametrize("rule", ["weighted_sum", "fisher", "lr", "lr_svm"])
def test_a_single_rule_policy_meets_the_fmr_with_every_matcher(rule, tmp_path):
    fit(generate_scores(120, 0), 1e-2).build_single_rule_policy(rule).save(tmp_path / "policy.json")
    scores = generate_scores(200, 1)
    outcomes = apply_policy(Policy.load(tmp_path / "policy.json"), scores)
    assert outcomes.is_match[~scores.is_genuine].mean() <= 1e-2
    assert outcomes.is_match[scores.is_genuine].mean() > 0.98
    assert (outcomes.matcher_counts == 3).all()


@pytest.mark.parametrize(
    ("samples", "expected_decision", "expected_order"),
    [
        ({"c": 9, "a": 9}, "match", "c"),
        ({"c": 2, "a": 9}, "match", "ca"),
        ({"a": 2, "b": 2}, "match", "cab"),
        ({"c": 0, "a": 0, "b": 0}, "no_match", "cab"),
        ({"a": float("inf"), "b": float("nan")}, "retake", "cab"),
    ],
)
def test_the_runner_captures_in_order_of_cost_until_it_can_decide(samples, expected_decision, expected_order):
    term = Term(evidence=Curve(x=(-2, 9), y=(-2, 9)), weight=Curve(x=(0,), y=(1,)))
    matchers = [MatcherTerms(name=name, settles=0.5, running=term, closing=term) for name in "abc"]
    policy = Policy(fmr=1e-3, closing_rule="lr", matchers=matchers, accept_early=3, reject_early=-4.5, accept=1)
    runner = Runner(policy, {"a": StubModality(1e3), "b": StubModality(1e6), "c": StubModality(1)})
    captured_names = []

    def capture_sample(name):
        captured_names.append(name)
        return samples.get(name)

    verdict = runner.verify(EMPTY_TEMPLATES, capture_sample)
    assert verdict.decision == expected_decision
    assert bool(verdict) == (expected_decision == "match")
    assert captured_names == list(verdict.comparisons) == list(expected_order)


@pytest.mark.parametrize(
    ("at_hand", "expected_prefix"), [({"a": 4, "b": 9}, "b"), ({"a": 9, "b": 4}, "a"), ({"a": 0, "b": None}, "ac")]
)
def test_the_best_captured_sample_is_compared_first(policy, at_hand, expected_prefix):
    runner = Runner(policy, {"a": StubModality(), "b": StubModality(), "c": StubModality(1e-3)})
    verdict = runner.verify(EMPTY_TEMPLATES, lambda name: 9, at_hand)
    assert verdict
    assert "".join(verdict.comparisons).startswith(expected_prefix)
    assert ("c" in verdict.comparisons) == ("c" in expected_prefix)


def test_the_runner_rejects_modalities_that_differ_from_the_policy(policy):
    with pytest.raises(InvalidPolicy, match="not for a"):
        Runner(policy, {"a": StubModality()})


def test_the_runner_captures_nothing_without_templates(policy):
    assert Runner(policy, dict.fromkeys("abc", StubModality())).verify({}, pytest.fail).decision == "retake"


@pytest.fixture
def policy_path(policy, tmp_path):
    policy.save(tmp_path / "policy.json")
    return tmp_path / "policy.json"


def test_a_saved_policy_loads_unchanged(policy, policy_path):
    assert Policy.load(policy_path) == policy


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [({"format": 3}, "newer"), ({"accept": float("nan")}, "finite"), ({"matchers": []}, "at least")],
)
def test_an_invalid_policy_file_is_rejected(policy_path, overrides, expected_message):
    policy_path.write_text(json.dumps(json.loads(policy_path.read_text()) | overrides))
    with pytest.raises(InvalidPolicy, match=expected_message):
        Policy.load(policy_path)


def test_loading_a_policy_has_no_side_effects(policy_path, tmp_path):
    script = (
        "import sys, threading; from faceroute.multimodal import Policy; Policy.load('policy.json');"
        "assert not {'flask', 'sklearn', 'faceroute.training'} & set(sys.modules); assert threading.active_count() == 1"
    )
    environment = os.environ | dict.fromkeys(["HOME", "FACEROUTE_HOME"], str(tmp_path / "home"))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert os.listdir(tmp_path) == ["policy.json"]


@pytest.fixture(scope="module")
def compare_face(offline):
    """A function that compares a sample with subject 5 at full strength."""
    modality = FaceModality(offline)
    template = modality.template([get_photo_path(5)])
    return lambda sample: modality.compare(sample, template, full_strength=True)


@pytest.fixture(scope="module")
def face_comparisons(compare_face):
    return [compare_face(sample) for sample in FACE_SAMPLES]


def test_the_face_llr_is_positive_for_a_genuine_probe_and_negative_for_an_impostor(face_comparisons):
    genuine, impostor = face_comparisons[:2]
    assert genuine.llr > 0 > impostor.llr


def test_a_full_strength_face_llr_is_that_of_the_strongest_route(offline, face_comparisons):
    expected = offline.verify(FACE_SAMPLES[0], get_photo_path(5), route=offline.routes[-1])
    assert face_comparisons[0].llr == pytest.approx(expected.llr, abs=1e-3)


def test_a_failed_face_capture_has_reasons_and_no_llr(face_comparisons):
    for comparison in face_comparisons[2:]:
        assert comparison.llr is None
        assert comparison.reasons


def test_the_face_quality_equals_that_of_the_comparison(offline, face_comparisons):
    qualities = [FaceModality(offline).quality(sample) for sample in FACE_SAMPLES]
    assert qualities == [comparison.quality for comparison in face_comparisons]


def test_the_face_modality_is_thread_safe(compare_face, face_comparisons):
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(compare_face, FACE_SAMPLES * 2)) == face_comparisons * 2


def test_a_corrupt_face_template_is_rejected(offline):
    with pytest.raises(InvalidTemplate):
        FaceModality(offline).compare(get_photo_path(5), b"not a template")


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("example")


@pytest.fixture(scope="module")
def example_output(example_directory):
    """The lines that examples/face_and_finger.py prints. It writes its files to `example_directory`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples/face_and_finger.py"))["main"](example_directory)
    return output.getvalue().splitlines()


@pytest.fixture
def example_score_paths(example_output, example_directory):
    return [example_directory / "face.txt", example_directory / "finger.txt"]


def test_the_example_asks_for_a_finger_only_when_the_face_is_insufficient(example_output):
    notice, *lines = example_output
    assert "simulated" in notice
    genuine_lines = lines[::3]
    withheld_face_lines = lines[1::3]
    impostor_lines = lines[2::3]
    assert sum(" match " in line and line.endswith("for: face") for line in genuine_lines) >= 7
    assert all(line.endswith("face, finger") for line in withheld_face_lines)
    assert all("no_match" in line for line in impostor_lines)


def test_fuse_fits_a_policy_on_real_face_scores(example_score_paths, example_directory, tmp_path):
    result = run_cli("fuse", *example_score_paths, "--fmr", 0.01, "--json", "--out", tmp_path / "policy.json")
    report = json.loads(result.stdout)
    assert report["fmr"] <= 0.01
    assert report["fnmr"] <= 0.1
    assert 1 <= report["mean_matchers"] < 1.5
    expected_order = Policy.load(example_directory / "policy.json").order_matchers()
    assert Policy.load(tmp_path / "policy.json").order_matchers() == expected_order


def test_fuse_rejects_an_fmr_that_the_scores_cannot_support(example_score_paths):
    result = run_cli("fuse", *example_score_paths)
    assert result.exit_code == 2
    assert "cannot support fmr=0.001" in result.stderr


def test_fuse_does_not_overwrite_a_score_file(example_score_paths):
    result = run_cli("fuse", *example_score_paths, "--out", example_score_paths[0])
    assert result.exit_code == 2
    assert "is an input" in result.stderr

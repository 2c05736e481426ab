"""The `Verifier`, with the shipped bundles and on subjects who are not in their training data."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, fields
from itertools import permutations

import numpy as np
import pytest
from PIL import Image
from support import BLANK_IMAGE, DEGRADATIONS, compose_scene, get_photo_path, list_samples, load_pixels

import faceroute
from faceroute import errors
from faceroute.bundle.files import read_bundle
from faceroute.datasets.pairs import ListedPair
from faceroute.datasets.photos import read_dataset
from faceroute.evaluation.evaluate import Evaluation, evaluate_bundle
from faceroute.evaluation.protocols import build_all_pairs_trials, score_all_pairs
from faceroute.recognizers.descriptors.networks import SFace, Tiny
from faceroute.training.features import CLEAN, extract_sample_features

WIDE_SHOT = compose_scene((900, 600), (load_pixels(5), 2, 500, 300))


@pytest.fixture(scope="module")
def template(verifier):
    return verifier.template([get_photo_path(5, 2), get_photo_path(5, 3)])


@pytest.fixture(scope="module")
def match(verifier, template):
    return verifier.verify(get_photo_path(5, 1), template)


def test_a_genuine_probe_matches(match):
    assert match
    assert (match.decision, match.reasons, match.fmr) == ("match", (), 1e-3)
    assert match.llr > 1


def test_the_last_step_is_the_one_that_decided(match):
    last_step = match.steps[-1]
    assert (last_step.route, last_step.llr) == (match.route, match.llr)
    assert last_step.score >= last_step.threshold


def test_the_duration_of_a_result_includes_its_steps(match):
    assert 0 < sum(step.milliseconds for step in match.steps) < match.milliseconds


def test_a_result_has_the_quality_of_the_probe(match):
    assert 0 <= match.quality.pose < 45
    assert 5 < match.quality.entropy < 8
    assert 0 < match.quality.contrast < 1


def test_a_result_serializes_to_strict_json(match):
    assert json.loads(json.dumps(match.as_dict(), allow_nan=False))["route"] == match.route


def test_an_impostor_does_not_match(verifier):
    result = verifier.verify(get_photo_path(8), get_photo_path(5))
    assert not result
    assert result.decision == "no_match"
    assert result.llr < 0


def test_paths_bytes_arrays_probes_and_templates_give_the_same_result(verifier):
    path = get_photo_path(5)
    pixels = load_pixels(5)
    reference_path = get_photo_path(5, 2)
    probes = [path, str(path), path.read_bytes(), pixels, np.dstack([pixels] * 3), verifier.probe(pixels)]
    references = [
        verifier.probe(reference_path),
        verifier.template(reference_path),
        verifier.template([reference_path]),
    ]
    results = [verifier.verify(probe, reference_path) for probe in probes]
    results += [verifier.verify(pixels, reference) for reference in references]
    assert len({(result.decision, result.route, result.llr) for result in results}) == 1


@pytest.mark.parametrize("role", ["probe", "reference"])
def test_a_photo_without_a_face_gives_a_retake_that_names_its_role(verifier, role):
    photos = {"probe": get_photo_path(5), "reference": get_photo_path(5), role: BLANK_IMAGE}
    result = verifier.verify(**photos)
    assert not result
    assert (result.decision, result.llr, result.route, result.steps) == ("retake", None, None, ())
    assert result.reasons[0].startswith(f"{role}: no face")
    assert (result.quality is None) == (role == "probe")


def test_a_template_drops_unusable_photos(offline):
    template = offline.template([get_photo_path(5), BLANK_IMAGE, get_photo_path(5, 2)])
    assert template.photo_count == 2
    assert template.dropped[0].startswith("photo 2: no face")


@pytest.mark.parametrize("photos", [[BLANK_IMAGE], []])
def test_a_template_requires_a_usable_photo(offline, photos):
    with pytest.raises(errors.NoUsableFace):
        offline.template(photos)


def test_an_unreadable_photo_raises_an_error_that_names_its_role(offline):
    with pytest.raises(faceroute.Error, match="the reference is not an image"):
        offline.verify(BLANK_IMAGE, b"hello")


def test_a_shipped_bundle_has_the_documented_routes(verifier):
    assert {"pca", "lda", "ilda", "tiny", "fusion"} <= set(verifier.routes)


def test_every_route_can_decide_alone(verifier):
    # These photos have high quality, because the classical routes accept no pair of lower quality.
    reference = get_photo_path(28)
    for route in verifier.routes:
        genuine_result = verifier.verify(reference, reference, route=route)
        assert genuine_result
        assert [step.route for step in genuine_result.steps] == [route]
        assert not verifier.verify(get_photo_path(10), reference, route=route)


def test_descriptors_are_computed_on_demand_and_once(default, monkeypatch):
    reference = default.template([get_photo_path(5, 2)])
    calls = []

    def record_calls(network_class):
        original = network_class.describe

        def describe_face(self, face):
            calls.append(network_class)
            return original(self, face)

        monkeypatch.setattr(network_class, "describe", describe_face)

    record_calls(Tiny)
    record_calls(SFace)
    probe = default.probe(get_photo_path(5, 1))
    assert not calls
    assert default.verify(probe, reference)
    assert SFace not in calls
    for route in ("tiny", "dcnn", "fusion", "fusion"):
        default.verify(probe, reference, route=route)
    assert (calls.count(Tiny), calls.count(SFace)) == (1, 2)  # SFace also runs on the flipped crop.


def test_a_nan_descriptor_never_matches(offline, monkeypatch):
    monkeypatch.setattr(Tiny, "describe", lambda self, face: np.full(128, np.nan, np.float32))
    result = offline.verify(get_photo_path(5), get_photo_path(5), route="tiny")
    assert json.loads(json.dumps(result.as_dict(), allow_nan=False))["decision"] == "no_match"


def test_a_lower_fmr_raises_every_threshold(verifier):
    loose, medium, strict = (verifier.bundle.build_cascade(fmr).plan for fmr in (1e-2, 1e-3, 1e-4))
    assert loose.routes == medium.routes == strict.routes == verifier.routes
    assert (np.array(loose.accept) <= medium.accept).all()
    assert (np.array(medium.accept) <= strict.accept).all()
    assert loose.accept[-1] < medium.accept[-1] < strict.accept[-1]


def test_a_result_has_the_requested_fmr(verifier):
    assert verifier.verify(get_photo_path(5), get_photo_path(5, 2), fmr=1e-4).fmr == 1e-4


@pytest.mark.parametrize("fmr", [0, 1, -1e-3, float("nan"), 1e-8])
def test_an_unsupported_fmr_is_rejected(offline, fmr):
    with pytest.raises(errors.UnsupportedRate):
        offline.verify(get_photo_path(5), get_photo_path(5), fmr=fmr)


def test_an_unknown_route_is_rejected_with_the_known_names(offline):
    with pytest.raises(errors.UnknownRoute, match="tiny"):
        offline.verify(get_photo_path(5), get_photo_path(5), route="dcnn")


def test_templates_and_probes_of_another_bundle_are_rejected(offline, twin_bundle):
    other_verifier = faceroute.load(twin_bundle)
    with pytest.raises(errors.WrongBundle):
        other_verifier.verify(get_photo_path(5), offline.template([get_photo_path(5)]))
    with pytest.raises(errors.WrongBundle):
        other_verifier.verify(offline.probe(get_photo_path(5)), get_photo_path(5))


@pytest.mark.parametrize("method_name", ["probe", "template"])
def test_probes_and_templates_are_immutable(offline, method_name):
    record = getattr(offline, method_name)(get_photo_path(5))
    for field in fields(record):
        with pytest.raises(FrozenInstanceError):
            setattr(record, field.name, None)


def assert_templates_equal(verifier, actual, expected):
    probe = verifier.probe(get_photo_path(5, 1))
    for route in (None, *verifier.routes):
        assert verifier.verify(probe, actual, route=route).llr == verifier.verify(probe, expected, route=route).llr
    assert actual.to_bytes() == expected.to_bytes()


def test_a_template_round_trips_through_bytes(verifier, template):
    assert_templates_equal(verifier, faceroute.Template.from_bytes(template.to_bytes(), verifier.bundle), template)


@pytest.mark.parametrize("is_used", [False, True])
def test_a_template_round_trips_through_pickle(verifier, is_used):
    template = verifier.template([get_photo_path(5, 2), BLANK_IMAGE, get_photo_path(5, 3)])
    if is_used:
        verifier.verify(get_photo_path(5), template)
    unpickled = pickle.loads(pickle.dumps(template))
    assert unpickled.dropped == template.dropped != ()
    assert_templates_equal(verifier, unpickled, template)


def test_template_bytes_of_another_bundle_are_rejected(template, twin_bundle):
    with pytest.raises(errors.WrongBundle):
        faceroute.Template.from_bytes(template.to_bytes(), read_bundle(twin_bundle))


def test_corrupt_template_bytes_are_rejected(verifier, template):
    content = template.to_bytes()
    for corrupt in (b"", b"[]\n", content[:-4], content[:-1], content + bytes(4), get_photo_path(5).read_bytes()):
        with pytest.raises(errors.InvalidTemplate):
            faceroute.Template.from_bytes(corrupt, verifier.bundle)


def test_a_template_whose_vectors_have_other_widths_is_rejected(offline):
    header_line, _, body = offline.template(get_photo_path(5)).to_bytes().partition(b"\n")
    header = json.loads(header_line)
    header["widths"]["pca"][0] -= 1
    header["widths"]["tiny"][0] += 1
    with pytest.raises(errors.InvalidTemplate, match="lengths"):
        faceroute.Template.from_bytes(json.dumps(header).encode() + b"\n" + body, offline.bundle)


def test_a_probe_has_the_coordinates_of_its_face_and_eyes(offline):
    probe = offline.probe(WIDE_SHOT)
    x, y, width, height = probe.box
    left_eye, right_eye = probe.eyes
    assert 490 < x < left_eye[0] < right_eye[0] < x + width < 700
    assert 300 < y < left_eye[1] < y + height < 540


def test_a_probe_without_a_face_has_no_box(offline):
    assert offline.probe(BLANK_IMAGE).box is None


def test_a_liveness_check_receives_the_pixels_and_the_box_on_every_attempt(fresh_home):
    calls = []

    def pass_second_attempt(pixels, box):
        calls.append((pixels.shape, box))
        return len(calls) > 1

    verifier = faceroute.load("offline", liveness=pass_second_attempt)
    probe = verifier.probe(WIDE_SHOT)
    assert [verifier.verify(probe, get_photo_path(5)).decision for _ in range(2)] == ["retake", "match"]
    assert calls[0] == ((600, 900, 3), probe.box)


def test_parallel_calls_equal_serial_ones(verifier, template):
    def verify_subject(subject):
        result = verifier.verify(get_photo_path(subject, 2), template)
        return result.decision, result.llr

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(verify_subject, range(1, 19))) == list(map(verify_subject, range(1, 19)))


def test_verify_and_evaluate_give_the_same_decisions(verifier, create_dataset):
    directory = create_dataset(5, 7, photos=3)
    for subject, degradation in ((5, "masked"), (6, "dark glasses"), (7, "overexposed and heavily compressed")):
        Image.fromarray(DEGRADATIONS[degradation](load_pixels(subject, 4))).save(directory / f"s{subject}" / "4.png")
    samples = read_dataset(directory)
    pairs = [ListedPair(probe, reference, "1") for probe, reference in permutations(samples, 2)]
    probes = {sample: verifier.probe(sample.path) for sample in samples}
    results = [verifier.verify(probes[pair.probe], probes[pair.reference]) for pair in pairs]
    decisions = evaluate_bundle(verifier.bundle, samples, pairs).decisions
    assert {result.decision for result in results} == {"match", "no_match", "retake"}
    assert decisions.matched.tolist() == [result.decision == "match" for result in results]
    assert decisions.retake.tolist() == [result.decision == "retake" for result in results]


def compute_all_pair_metrics(verifier, samples, condition):
    features = extract_sample_features(samples, verifier.extractor, verifier.bundle.all_views, [condition])
    attempts = score_all_pairs(verifier.bundle, build_all_pairs_trials(features), 1e-3)
    return Evaluation(verifier.bundle, attempts, 1e-3).metrics


def test_the_error_rates_on_undegraded_photos_meet_their_targets(verifier):
    metrics = compute_all_pair_metrics(verifier, list_samples(1, 40), CLEAN)
    assert metrics.fmr.total > 5000
    assert metrics.fmr.rate <= 1e-3
    assert metrics.fnmr.rate < 0.05


@pytest.mark.parametrize("condition", ["blur", "noise", "dark", "small", "compressed"])
def test_the_fmr_holds_when_probe_and_reference_have_the_same_degradation(verifier, condition):
    samples = [sample for sample in list_samples(1, 40) if int(sample.path.stem) <= 3]
    metrics = compute_all_pair_metrics(verifier, samples, condition)
    assert metrics.fmr.total > 100  # Many degraded photos are retakes.
    assert metrics.fmr.rate <= 1.5e-3


@pytest.mark.parametrize("bundle_arguments", ["", "'offline'"])
def test_verification_uses_no_database_service_or_training_module(fresh_home, bundle_arguments):
    script = f"""
import sys
import faceroute

def report_connection(event, arguments):
    if event == "sqlite3.connect":
        print("connected to", arguments)

sys.addaudithook(report_connection)
assert faceroute.load({bundle_arguments}).verify(*sys.argv[1:])
forbidden = "flask sklearn xgboost scipy sqlalchemy psycopg faceroute.storage faceroute.training".split()
print(*set(forbidden) & set(sys.modules))
"""
    command = [sys.executable, "-c", script, get_photo_path(5), get_photo_path(5, 2)]
    assert subprocess.check_output(command, text=True).split() == []
    assert not list(fresh_home.glob("*.sqlite"))


@pytest.mark.parametrize(("reference_subject", "expected_decision"), [(7, "match"), (2, "no_match")])
def test_an_easy_pair_is_decided_without_sface(default, reference_subject, expected_decision, monkeypatch):
    monkeypatch.setattr(SFace, "describe", lambda *_: pytest.fail("SFace ran"))
    result = default.verify(get_photo_path(7, 2), get_photo_path(reference_subject, 1))
    assert (result.decision, result.route) == (expected_decision, "tiny")


def test_every_scorer_of_a_shipped_fusion_has_a_positive_weight(verifier):
    assert (verifier.bundle.routes["fusion"].fusion > 0).all()

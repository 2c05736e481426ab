"""Neither a degraded photo nor the quality that an edge device reports lets an impostor match."""

from dataclasses import replace
from functools import partial
from itertools import permutations, product

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DEGRADATIONS,
    RELEASED_DIRECTORY,
    add_mask,
    darken_face,
    extract_untreated_probe,
    get_photo_path,
    list_samples,
    load_pixels,
)

import faceroute
from faceroute import errors
from faceroute.arrays import unit_length
from faceroute.bundle.files import read_bundle
from faceroute.calibration.minimum_offsets import QUALITY_COVARIATES, load_shipped_offsets
from faceroute.edge.bundle import DoorBundle
from faceroute.edge.packet import QUALITY_RANGES, EdgeProbe, Packet
from faceroute.evaluation.evaluate import Evaluation
from faceroute.evaluation.protocols import build_all_pairs_trials, score_all_pairs
from faceroute.multimodal.face import FaceModality
from faceroute.training.features import extract_sample_features

ARBITRARY_QUALITY = st.fixed_dictionaries(
    {name: st.floats(minimum, min(maximum, 400)) for name, (minimum, maximum) in QUALITY_RANGES.items()}
)
EDGE_CALLER = faceroute.Caller("door", "edge", False)


class EdgeSimulator:
    """Creates probes from packets, as the server does for an edge device."""

    def __init__(self, verifier):
        self.extractor = verifier.extractor
        self.bundle = DoorBundle.from_bundle(verifier.bundle, verifier.extractor)

    def compute_features(self, probe):
        return {index: feature.compute_vector(probe) for index, feature in enumerate(self.bundle.features)}

    def draw_random_features(self, rng):
        return {
            index: unit_length(rng.standard_normal(feature.length, np.float32))
            for index, feature in enumerate(self.bundle.features)
        }

    def create_probe(self, features, quality, **reported_measures):
        packet = Packet(replace(quality, **reported_measures), True, features)
        return EdgeProbe.from_packet(self.extractor, self.bundle, packet.to_bytes(self.bundle))


@pytest.fixture(scope="module", params=["default", "offline", "bundle-3"])
def any_verifier(request, home):
    if request.param == "bundle-3":
        return faceroute.load(RELEASED_DIRECTORY / "bundle-3")
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def clean_templates(verifier):
    return [verifier.template([get_photo_path(subject, 2), get_photo_path(subject, 3)]) for subject in range(1, 21)]


def compute_median_recognisability(verifier, degrade):
    probes = [extract_untreated_probe(verifier, degrade(load_pixels(subject))) for subject in range(1, 13)]
    return np.median([probe.recognisability for probe in probes])


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_impostors_with_the_same_degradation_do_not_match(any_verifier, degradation):
    probes = [any_verifier.probe(DEGRADATIONS[degradation](load_pixels(subject))) for subject in range(1, 41)]
    pairs = list(permutations(probes, 2))
    # Each pair is compared in both orders, so one of the 780 may match at an FMR of 1e-3.
    assert sum(bool(any_verifier.verify(*pair)) for pair in pairs) <= 1.5 * any_verifier.fmr * len(pairs)


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_a_degraded_impostor_does_not_match_a_clean_reference(verifier, clean_templates, degradation):
    probes = [verifier.probe(DEGRADATIONS[degradation](load_pixels(subject))) for subject in range(21, 41)]
    assert not any(verifier.verify(probe, template) for probe, template in product(probes, clean_templates))


def test_recognisability_is_high_for_clean_photos(verifier):
    assert 0.85 < compute_median_recognisability(verifier, np.asarray) <= 1


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_recognisability_is_low_for_degraded_photos(verifier, degradation):
    assert compute_median_recognisability(verifier, DEGRADATIONS[degradation]) < 0.75


def test_natural_textures_are_not_recognisable(offline):
    """A detector can report a texture as a face, as MTCNN does with some rocks."""
    face = offline.probe(get_photo_path(5)).face
    rng = np.random.default_rng(0)
    for _ in range(20):
        octaves = [cv2.resize(rng.normal(0, 80 / size**0.5, (size, size, 1)), (112, 112)) for size in (4, 12, 40, 112)]
        texture = (sum(octaves)[..., None] + rng.uniform(70, 160, 3)).clip(0, 255).astype(np.uint8)
        quality = offline.extractor.measure_quality(replace(face, crop=texture))
        assert quality.recognisability < offline.bundle.gate.least_recognisability


def test_a_comparison_of_two_poor_photos_is_not_scored(verifier):
    poor = extract_untreated_probe(verifier, darken_face(load_pixels(5, 9)))
    assert not poor.reasons
    assert poor.recognisability < verifier.bundle.gate.clear_recognisability
    result = verifier.verify(poor, poor)
    assert result.decision == "retake"
    assert result.steps == ()
    assert "clearly recognisable" in result.reasons[0]


def test_a_comparison_is_scored_if_either_photo_is_recognisable(verifier):
    poor = extract_untreated_probe(verifier, darken_face(load_pixels(5, 9)))
    good = extract_untreated_probe(verifier, load_pixels(5, 2))
    assert verifier.verify(poor, good).steps
    assert verifier.verify(good, poor).steps


def test_a_template_drops_a_poor_photo_if_another_is_recognisable(offline):
    poor = extract_untreated_probe(offline, darken_face(load_pixels(5, 9)))
    template = offline.template([poor, get_photo_path(5, 2)])
    assert template.photo_count == 1
    assert template.dropped[0].startswith("photo 1: the face is not clearly recognisable")


@pytest.mark.parametrize("degradation", [name for name in DEGRADATIONS if name not in ("sideways", "upside down")])
def test_enrolment_rejects_a_degraded_photo(local_gallery, degradation):
    with pytest.raises(errors.NoUsableFace):
        local_gallery.enrol("ada", DEGRADATIONS[degradation](load_pixels(5)))


@pytest.mark.parametrize("photo_path", [get_photo_path(5, 2), get_photo_path(8)], ids=["genuine", "impostor"])
def test_no_reported_quality_scores_higher_than_the_best_quality(any_verifier, photo_path):
    template = any_verifier.template(get_photo_path(5))
    edge = EdgeSimulator(any_verifier)
    original = any_verifier.probe(photo_path)
    create_probe = partial(edge.create_probe, edge.compute_features(original), original.quality)
    best_probe = create_probe(recognisability=1, yaw=0)

    @given(ARBITRARY_QUALITY)
    def check_scores(measures):
        probe = create_probe(**measures)
        for route in any_verifier.routes:
            score = template.score_probe(any_verifier.bundle, route, probe)
            best_score = template.score_probe(any_verifier.bundle, route, best_probe)
            assert score.z_score <= best_score.z_score + 1e-5
            assert score.llr <= max(0, best_score.llr) + 1e-5
        assert not any_verifier.verify(probe, template) or any_verifier.verify(best_probe, template)

    check_scores()


@pytest.mark.parametrize(
    "bundle", ["default", "offline", RELEASED_DIRECTORY / "bundle-1", RELEASED_DIRECTORY / "bundle-3"]
)
def test_no_quality_coefficient_is_negative(bundle):
    quality_indices = slice(1, QUALITY_COVARIATES.stop)
    for route in read_bundle(bundle).routes.values():
        assert route.calibration.location[quality_indices].min() >= 0
        assert route.calibration.location[:, quality_indices].min() >= 0


def test_a_bundle_from_an_earlier_release_gets_the_shipped_minimum_offsets():
    expected_offsets = load_shipped_offsets().location[1:]
    for route in read_bundle(RELEASED_DIRECTORY / "bundle-3").routes.values():
        assert route.calibration.location[QUALITY_COVARIATES, QUALITY_COVARIATES][1:] == pytest.approx(expected_offsets)


@pytest.mark.parametrize("reported_quality", ["worst", "best"])
def test_random_features_from_an_edge_device_do_not_match(any_verifier, reported_quality):
    gate = any_verifier.bundle.gate
    worst_measures = {
        "face_size": gate.least_face_size,
        "exposure": gate.least_exposure,
        "contrast": gate.least_contrast,
        "sharpness": gate.least_sharpness,
        "recognisability": gate.least_recognisability,
        "noise": 1e3,
        "yaw": 90,
        **dict.fromkeys(("entropy", "evenness", "saturation", "coverage", "confidence", "difference_entropy"), 0),
    }
    measures = worst_measures if reported_quality == "worst" else {"recognisability": 1}
    edge = EdgeSimulator(any_verifier)
    quality = any_verifier.probe(get_photo_path(5)).quality
    rng = np.random.default_rng(0)
    probes = [edge.create_probe(edge.draw_random_features(rng), quality, **measures) for _ in range(10)]
    templates = [any_verifier.template(get_photo_path(subject, 2)) for subject in range(1, 16)]
    results = [any_verifier.verify(probe, template) for probe, template in product(probes, templates)]
    assert all(result.steps for result in results)
    assert sum(map(bool, results)) <= any_verifier.fmr * len(results)


@pytest.fixture
def create_borderline_probe(local_gallery):
    """Enrol "ada", and return a factory of probes with a positive LLR below the threshold, for any reported quality.

    Their features interpolate between a genuine probe and an impostor's.
    """
    verifier = local_gallery.verifier
    local_gallery.enrol("ada", get_photo_path(5))
    template = verifier.template(get_photo_path(5))
    edge = EdgeSimulator(verifier)
    genuine_probe = verifier.probe(get_photo_path(5, 2))
    genuine = edge.compute_features(genuine_probe)
    impostor = edge.compute_features(verifier.probe(get_photo_path(8)))
    for weight in np.linspace(0, 1, 41):
        features = {index: unit_length(weight * genuine[index] + (1 - weight) * impostor[index]) for index in genuine}
        create_probe = partial(edge.create_probe, features, genuine_probe.quality)
        if verifier.verify(create_probe(), template).llr > 0:
            break
    return create_probe


def test_a_borderline_probe_of_good_quality_is_no_match(local_gallery, create_borderline_probe):
    assert local_gallery.verify(create_borderline_probe(), "ada", caller=EDGE_CALLER).decision == "no_match"
    assert local_gallery.subject("ada").failed_attempts == 1


def test_an_inconclusive_rejection_is_a_retake_that_counts_as_an_attempt(local_gallery, create_borderline_probe):
    result = local_gallery.verify(create_borderline_probe(yaw=70), "ada", caller=EDGE_CALLER)
    assert (result.decision, result.llr, result.route) == ("retake", None, None)
    assert result.steps
    assert "look straight at the camera" in result.reasons[0]
    assert local_gallery.subject("ada").failed_attempts == 1


def test_an_inconclusive_rejection_locks_a_key_for_verification_only(local_gallery, create_borderline_probe):
    local_gallery.verify(create_borderline_probe(), "ada", caller=EDGE_CALLER)
    local_gallery.verify(create_borderline_probe(yaw=70), "ada", caller=EDGE_CALLER)
    with faceroute.open_gallery(limits=faceroute.AttemptLimits(per_key=2)) as gallery:
        assert gallery.identify(create_borderline_probe(yaw=70), caller=EDGE_CALLER).decision == "retake"
        with pytest.raises(errors.TooManyAttempts):
            gallery.verify(get_photo_path(5, 2), "ada", caller=EDGE_CALLER)


def test_an_inconclusive_rejection_keeps_its_llr_for_multimodal_fusion(local_gallery, create_borderline_probe):
    template = local_gallery.verifier.template(get_photo_path(5)).to_bytes()
    modality = FaceModality(local_gallery.verifier)
    assert modality.compare(create_borderline_probe(yaw=70), template, full_strength=True).llr is not None


def test_a_retake_before_scoring_does_not_count_as_an_attempt(local_gallery, create_borderline_probe):
    assert local_gallery.verify(create_borderline_probe(exposure=0), "ada").decision == "retake"
    assert local_gallery.subject("ada").failed_attempts == 0


def test_evaluation_decides_poor_photos_as_the_verifier_does(offline, tmp_path):
    samples = []
    for sample in list_samples(1, 8)[::5]:
        pixels = cv2.imread(str(sample.path), cv2.IMREAD_GRAYSCALE)
        for variant in (pixels, add_mask(pixels)):
            path = tmp_path / f"{len(samples)}.png"
            cv2.imwrite(str(path), variant)
            samples.append(replace(sample, path=path))
    trials = build_all_pairs_trials(extract_sample_features(samples, offline.extractor, offline.bundle.all_views))
    evaluation = Evaluation(offline.bundle, score_all_pairs(offline.bundle, trials, 1e-3), 1e-3)
    probes = [offline.probe(sample.path) for sample in samples]
    pairs = evaluation.attempts.pairs
    expected_decisions = [
        offline.verify(probes[probe_index], probes[template_index]).decision
        for probe_index, template_index in zip(pairs.probes, pairs.templates, strict=True)
    ]
    assert set(expected_decisions) == {"match", "no_match", "retake"}
    decisions = np.select([evaluation.decisions.matched, evaluation.decisions.retake], ["match", "retake"], "no_match")
    assert decisions.tolist() == expected_decisions

"""Training from scratch and from a base bundle, on real faces."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from support import darken_face, encode_image, get_photo_path, list_samples, load_pixels

import faceroute
from faceroute.bundle.files import read_bundle, write_bundle
from faceroute.calibration.minimum_offsets import QUALITY_COVARIATES, load_shipped_offsets
from faceroute.datasets.photos import Sample
from faceroute.datasets.split import FRACTIONS_WITH_FITTING, count_subjects, split_subjects
from faceroute.errors import InvalidDataset, UnsupportedRate
from faceroute.evaluation.evaluate import evaluate_bundle
from faceroute.quality.gate import Gate
from faceroute.quality.vector import MEASURES
from faceroute.selector.cascade import RATES
from faceroute.training.config import Config, RouteConfig, read_config
from faceroute.training.features import CLEAN, Features
from faceroute.training.inheritance import inherit_speed_options
from faceroute.training.scoring import sample_pairs
from faceroute.training.thresholds import fit_threshold_curve
from faceroute.training.train import train_bundle
from faceroute.training.trials import build_training_trials

SYNTHETIC_ROW_COUNT = 1000
SYNTHETIC_SUBJECT_COUNT = 200


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def inherited_training():
    """Training on 20 subjects, who are too few to fit any route."""
    return train_bundle(list_samples(1, 20), read_config("offline"))


@pytest.fixture(scope="module")
def inherited_bundle(inherited_training, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundles") / "inherited"
    write_bundle(inherited_training.build_bundle(), directory)
    return read_bundle(directory)


@pytest.fixture(scope="module")
def scratch_training():
    """Training of all routes from scratch on 30 subjects, at a target FMR that so few subjects can support."""
    # Pixel-based routes lose accuracy if only one photo of a pair is filtered, so treatments are disabled.
    settings = {"base": None, "fmr": 0.02, "degraded_copies": 1, "varied_copies": 1, "treatments": []}
    return train_bundle(list_samples(1, 30), read_config("offline").model_copy(update=settings))


@pytest.fixture(scope="module")
def scratch_directory(scratch_training, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundles") / "scratch"
    write_bundle(scratch_training.build_bundle(), directory)
    return directory


@pytest.fixture(scope="module")
def scratch_evaluation(scratch_directory):
    return evaluate_bundle(read_bundle(scratch_directory), list_samples(31, 40))


def test_a_config_without_a_base_inherits_no_route(scratch_training):
    assert scratch_training.inherited == []


def test_a_bundle_trained_from_scratch_verifies_unseen_subjects(scratch_evaluation):
    assert scratch_evaluation.metrics.fmr.rate <= 0.02
    assert scratch_evaluation.metrics.fnmr.rate < 0.1


def test_each_route_trained_from_scratch_accepts_most_genuine_attempts(scratch_training, scratch_evaluation):
    for route in scratch_training.routes:
        assert scratch_evaluation.systems[f"{route} alone"].fnmr.rate < 0.5, route


def test_training_measures_descriptor_costs(scratch_training):
    assert scratch_training.costs.descriptors['{"part": "tiny"}'] > 0


def test_fitted_routes_get_more_than_the_shipped_safety_margin(scratch_training):
    assert scratch_training.safety_margin > load_shipped_offsets().safety_margin > 0


def test_fitted_routes_get_at_least_the_shipped_minimum_offsets(scratch_training):
    minimum = load_shipped_offsets().location
    assert minimum.sum() > 1
    for route in scratch_training.routes.values():
        location = route.calibration.location[QUALITY_COVARIATES, QUALITY_COVARIATES]
        # The first element is the intercept, which has no minimum.
        assert (location >= minimum - 1e-6).ravel()[1:].all()


def test_a_route_fitted_on_few_subjects_can_reach_its_rejection_llr(scratch_directory):
    bundle = read_bundle(scratch_directory)
    min_llr = bundle.routes["tiny"].calibration.odds[-1]
    assert min_llr < bundle.thresholds["tiny"].reject_llr < 0


def test_writing_a_bundle_preserves_its_fingerprint(scratch_training, scratch_directory):
    assert scratch_training.build_bundle().fingerprint == read_bundle(scratch_directory).fingerprint


def test_the_miss_budget_changes_the_fingerprint(scratch_training, scratch_directory):
    assert scratch_training.build_bundle(0.05).fingerprint != read_bundle(scratch_directory).fingerprint


def test_a_bundle_rejects_a_target_fmr_that_its_subjects_cannot_support(scratch_directory):
    with pytest.raises(UnsupportedRate, match=r"13 calibration subjects.*needs about \d+"):
        faceroute.load(scratch_directory).verify(get_photo_path(1), get_photo_path(2), fmr=1e-4)


def test_the_same_seed_and_costs_give_identical_files(scratch_training, scratch_directory, tmp_path):
    repeated = train_bundle(list_samples(1, 30), scratch_training.config, scratch_training.costs)
    write_bundle(repeated.build_bundle(), tmp_path / "repeated")
    assert read_files(tmp_path / "repeated") == read_files(scratch_directory)


def test_a_small_dataset_inherits_every_route_with_its_calibration(inherited_bundle, offline):
    assert inherited_bundle.provenance["inherited"] == list(offline.bundle.routes)
    for name, base_route in offline.bundle.routes.items():
        location = inherited_bundle.routes[name].calibration.location
        np.testing.assert_array_equal(location, base_route.calibration.location)


def test_inherited_thresholds_are_never_below_those_of_the_base(inherited_bundle, offline):
    for name, base_thresholds in offline.bundle.thresholds.items():
        assert (inherited_bundle.thresholds[name].thresholds >= base_thresholds.thresholds).all()
        assert (inherited_bundle.thresholds[name].joint >= base_thresholds.joint).all()


def test_inherited_routes_are_about_as_accurate_as_the_base(inherited_bundle, offline):
    metrics = evaluate_bundle(inherited_bundle, list_samples(21, 40)).metrics
    base_metrics = evaluate_bundle(offline.bundle, list_samples(21, 40)).metrics
    assert metrics.fmr.rate <= min(1e-3, base_metrics.fmr.rate)
    assert metrics.fnmr.rate <= base_metrics.fnmr.rate + 0.03


def test_a_new_route_fitted_on_a_small_dataset_only_escalates():
    config = read_config("offline")
    custom_route = RouteConfig(descriptor="pixels", reducers=[{"part": "pca", "components": 20}])
    config = config.model_copy(update={"routes": {"custom": custom_route, "tiny": config.routes["tiny"]}})
    plan = train_bundle(list_samples(1, 20), config).build_bundle().build_cascade(1e-3).plan
    assert plan.routes == ("custom", "tiny")
    assert plan.accept[0] == np.inf
    assert plan.reject[0] == -np.inf


def test_a_larger_miss_budget_increases_the_rejection_llr(inherited_training):
    strict_llr = inherited_training.build_bundle(1e-4).thresholds["tiny"].reject_llr
    lenient_llr = inherited_training.build_bundle(1e-2).thresholds["tiny"].reject_llr
    assert strict_llr < min(lenient_llr, 0)


def test_a_ranges_selector_runs_one_route_that_depends_on_the_probe(scratch_directory, tmp_path):
    bundle = read_bundle(scratch_directory)
    selector = read_config("classic").model_dump(mode="json")["selector"] | {"kind": "ranges"}
    write_bundle(replace(bundle, config=bundle.config | {"selector": selector}), tmp_path / "ranges")
    verifier = faceroute.load(tmp_path / "ranges")
    paths = [get_photo_path(subject) for subject in range(1, 41)]
    results = [verifier.verify(path, path) for path in paths if verifier.probe(path).recognisability >= 0.96]
    assert all(result and len(result.steps) == 1 for result in results)
    assert len({result.route for result in results}) > 1


def test_a_dataset_without_a_recognisable_photo_is_rejected(tmp_path):
    samples = []
    for index, sample in enumerate(list_samples(1, 12)[::4]):
        path = tmp_path / f"{index}.jpg"
        pixels = darken_face(load_pixels(sample.subject_id[1:], sample.path.stem))
        path.write_bytes(encode_image(pixels, "JPEG", quality=30))
        samples.append(replace(sample, path=path))
    with pytest.raises(InvalidDataset, match="clearly recognisable"):
        train_bundle(samples, read_config("offline"))


def test_a_dataset_with_too_few_subjects_is_rejected_with_the_required_count():
    with pytest.raises(InvalidDataset, match=r"needs 8 subjects.*has 3"):
        train_bundle(list_samples(1, 3), Config(routes={"tiny": RouteConfig(descriptor="tiny")}))


PHOTO_COUNTS = st.lists(st.integers(2, 5), min_size=10, max_size=80)


def create_samples(photo_counts):
    samples = []
    for subject, photo_count in enumerate(photo_counts):
        samples += [Sample(Path(f"{subject}/{number}"), str(subject)) for number in range(photo_count)]
    return samples


@given(PHOTO_COUNTS, st.integers(0, 99))
def test_a_split_gives_each_subject_exactly_one_role(photo_counts, seed):
    samples = create_samples(photo_counts)
    split = split_subjects(samples, FRACTIONS_WITH_FITTING, seed)
    assert Counter(sample for role_samples in split.values() for sample in role_samples) == Counter(samples)
    assert sum(map(count_subjects, split.values())) == len(photo_counts)


@given(PHOTO_COUNTS, st.integers(0, 99))
def test_a_split_follows_the_requested_fractions(photo_counts, seed):
    split = split_subjects(create_samples(photo_counts), FRACTIONS_WITH_FITTING, seed)
    for role, fraction in FRACTIONS_WITH_FITTING.items():
        assert abs(count_subjects(split[role]) - fraction * len(photo_counts)) <= 1


def test_a_subject_with_two_roles_is_rejected():
    samples = [Sample(Path("1"), "ann", role="fit"), Sample(Path("2"), "ann", role="selector")]
    with pytest.raises(InvalidDataset, match="'ann'"):
        split_subjects(samples, FRACTIONS_WITH_FITTING, 0)


@pytest.fixture(scope="module", params=range(3))
def synthetic_scores(request):
    """A seed, trials and pairs. The z-scores are standard normal, plus 1 for the darkest tenth of the probes."""
    seed = request.param
    random = np.random.default_rng(seed)
    quality = random.random((SYNTHETIC_ROW_COUNT, len(MEASURES)))
    features = Features(
        samples=create_samples([SYNTHETIC_ROW_COUNT // SYNTHETIC_SUBJECT_COUNT] * SYNTHETIC_SUBJECT_COUNT),
        conditions=np.full(SYNTHETIC_ROW_COUNT, CLEAN),
        content_hashes=np.arange(SYNTHETIC_ROW_COUNT),
        has_face=np.ones(SYNTHETIC_ROW_COUNT, bool),
        usable=np.ones(SYNTHETIC_ROW_COUNT, bool),
        quality=quality,
        treatments_applied=np.zeros((SYNTHETIC_ROW_COUNT, 0)),
        treatment_attempt_counts=np.zeros((SYNTHETIC_ROW_COUNT, 0)),
        descriptors={},
        gate=Gate(clear_recognisability=0),
    )
    trials = build_training_trials(features, seed)
    exposure = quality[:, MEASURES.index("exposure")]
    means = np.where(exposure <= np.quantile(exposure, 0.1), 1.0, 0.0)

    def sample_z_scores(probes, templates):
        z_scores = random.normal(means[probes, None], 1, (len(probes), len(templates)))
        return z_scores[None], z_scores > 2

    return seed, trials, sample_pairs(trials, sample_z_scores, seed, impostor_sample_size=50_000)


def test_sampled_impostor_weights_sum_to_the_number_of_comparisons(synthetic_scores):
    _, trials, pairs = synthetic_scores
    expected = SYNTHETIC_ROW_COUNT * len(trials.templates) * (1 - 1 / SYNTHETIC_SUBJECT_COUNT)
    assert pairs.weights[~pairs.genuine].sum() == pytest.approx(expected)


def test_thresholds_hold_in_a_quality_band_where_impostors_score_higher(synthetic_scores):
    seed, trials, pairs = synthetic_scores
    thresholds = fit_threshold_curve(trials, pairs, read_config("offline").override_settings(seed=seed)).thresholds
    is_supported = RATES >= 1e-3
    target_fmrs = RATES[is_supported]
    actual_fmrs = norm.sf(thresholds - 1)[is_supported]
    assert (actual_fmrs <= target_fmrs).all()
    assert (actual_fmrs > target_fmrs / 4).all()


def inherit_route_options(route_name, descriptor):
    config = read_config("default")
    routes = config.model_dump()["routes"]
    routes[route_name]["descriptor"] = descriptor
    inherited_config, _ = inherit_speed_options(config.override_settings(routes=routes, detector="yunet"))
    return inherited_config.routes[route_name]


def test_a_descriptor_inherits_unset_speed_options_from_the_base():
    assert inherit_route_options("tiny", "tiny") == read_config("default").routes["tiny"]


def test_an_explicit_speed_option_overrides_the_base():
    assert inherit_route_options("dcnn", {"part": "sface", "int8": False}).descriptor.int8 is False


@pytest.fixture(scope="module")
def fusion_verifier(tmp_path_factory):
    """A verifier whose route `fusion` is configured with a network and a very weak route."""
    routes = {
        "weak": RouteConfig(descriptor="statistics"),
        "tiny": RouteConfig(descriptor="tiny"),
        "fusion": RouteConfig(fuses=["weak", "tiny"], mirrored=True),
    }
    config = Config(detector="mtcnn", fmr=0.02, degraded_copies=1, routes=routes)
    directory = tmp_path_factory.mktemp("bundles") / "fusion"
    write_bundle(train_bundle(list_samples(1, 30), config).build_bundle(), directory)
    return faceroute.load(directory)


def test_a_fusion_omits_a_scorer_with_zero_weight(fusion_verifier):
    assert [scorer.name for scorer in fusion_verifier.bundle.routes["fusion"].scorers] == ["tiny"]


def test_a_fusion_with_an_omitted_scorer_still_verifies(fusion_verifier):
    assert fusion_verifier.verify(get_photo_path(37, 2), get_photo_path(37, 1), route="fusion")
    assert not fusion_verifier.verify(get_photo_path(32, 2), get_photo_path(37, 1), route="fusion")

"""`faceroute compare`: route grids, protocols, the dimension sweep and the proposed config."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import BLANK_IMAGE, ORL, get_photo_path, list_samples, run_cli

import faceroute
from faceroute import parts
from faceroute.calibration.intervals import compute_wilson_interval
from faceroute.datasets.photos import read_dataset
from faceroute.errors import InvalidConfig, InvalidDataset
from faceroute.evaluation.compare import GridResult, RouteResult, compare_routes
from faceroute.evaluation.grid import CLASSICAL_DESCRIPTORS, MATCHERS, REDUCERS, build_route_grid, format_route_name
from faceroute.evaluation.proposal import MIN_TRAINING_SUBJECTS, list_network_descriptors, propose_config
from faceroute.evaluation.protocols import PROTOCOLS, build_enrolment_trials
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.recognizers.contracts import View
from faceroute.recognizers.scorer import Scorer
from faceroute.training.config import read_config
from faceroute.training.features import extract_sample_features

(PIXEL_ROUTE,) = build_route_grid(["pixels"], ["none"], ["cosine"])
PIXEL_VIEW = View(PIXEL_ROUTE.get_descriptor_specs()[0])
GRID_OPTIONS = [
    "--detector=mtcnn",
    "--descriptor=pixels",
    "--descriptor=tiny",
    "--reducer=pca(components=20)",
    "--matcher=svm",
]
PLUGIN_SOURCE = """
class Subsample:
    supervised = False

    def fit(self, vectors, subject_ids):
        pass

    def transform(self, vectors):
        return vectors[:, ::96]
"""


@pytest.fixture(scope="module")
def features(home):
    extractor = Extractor(ExtractorConfig("mtcnn", [PIXEL_VIEW]))
    return extract_sample_features(list_samples(11, 20), extractor, [PIXEL_VIEW])


@pytest.fixture(scope="module")
def command_run(home, tmp_path_factory):
    """The paths and JSON rows of one `faceroute compare` on the smallest dataset that `--write-config` accepts."""
    directory = tmp_path_factory.mktemp("compare")
    dataset_path = directory / "photos"
    for subject in range(1, MIN_TRAINING_SUBJECTS + 1):
        ignore = shutil.ignore_patterns("[789].png", "10.png")
        shutil.copytree(ORL / f"s{subject}", dataset_path / f"s{subject}", ignore=ignore)
    plot_path = directory / "out/plot.png"
    config_path = directory / "best.toml"
    arguments = ["compare", dataset_path, *GRID_OPTIONS, "--plot", plot_path, "--write-config", config_path]
    rows = json.loads(run_cli(*arguments, "--json").stdout)["routes"]
    return SimpleNamespace(
        arguments=arguments, dataset_path=dataset_path, plot_path=plot_path, config_path=config_path, rows=rows
    )


def test_write_config_requires_enough_subjects(create_dataset, tmp_path):
    dataset_path = create_dataset(2, MIN_TRAINING_SUBJECTS, photos=6)
    result = run_cli("compare", dataset_path, *GRID_OPTIONS, "--write-config", tmp_path / "best.toml")
    assert f"needs {MIN_TRAINING_SUBJECTS} subjects" in result.stderr


def test_the_sweep_removes_up_to_half_of_the_dimensions(command_run):
    assert [row["removed"] for row in command_run.rows] == [None, 0, 0.1, 0.2, 0.3, 0.4, 0.5] * 2
    assert [row["dimensions"] for row in command_run.rows] == [20, 20, 18, 16, 14, 12, 10] * 2


def test_each_route_reports_its_template_size_and_latency(command_run):
    for row in command_run.rows:
        assert row["bytes"] == 4 * row["dimensions"]
        assert row["milliseconds"] > 0


def test_the_network_is_more_accurate_than_pixels(command_run):
    pixels, tiny = (row for row in command_run.rows if row["removed"] is None)
    assert tiny["equal_error"] < pixels["equal_error"] < 0.4
    assert tiny["rank_one"] > 0.95


def test_the_plot_has_the_format_of_its_suffix(command_run):
    assert Image.open(command_run.plot_path).format == "PNG"


def test_existing_outputs_are_not_overwritten_without_replace(command_run):
    original = command_run.config_path.read_bytes()
    assert "--replace" in run_cli(*command_run.arguments).stderr
    assert command_run.config_path.read_bytes() == original


def test_the_written_config_has_the_pareto_front_and_the_base_network(command_run):
    assert len(read_config(command_run.config_path).routes) == 1 + sum(row["trade_off"] for row in command_run.rows)


def test_the_written_config_trains_a_bundle_that_verifies(command_run, tmp_path):
    bundle_path = tmp_path / "bundle"
    result = run_cli("train", command_run.dataset_path, "--config", command_run.config_path, "--out", bundle_path)
    assert result.exit_code == 0
    verifier = faceroute.load(bundle_path)
    accepted_count = 0
    for subject in range(31, 40):
        template = verifier.template([get_photo_path(subject, number) for number in range(1, 6)])
        accepted_count += bool(verifier.verify(get_photo_path(subject, 6), template))
        assert not verifier.verify(get_photo_path(40), template)
    assert accepted_count >= 7


def get_probe_rows(trials):
    ((probe_rows, _),) = trials.blocks
    return probe_rows


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_probe_is_used_for_fitting(features, protocol):
    for fold in PROTOCOLS[protocol](build_enrolment_trials(features), 0):
        assert not set(fold.fitting_rows) & set(get_probe_rows(fold.trials))


@pytest.mark.parametrize(("protocol", "expected_count"), [("unseen", 0), ("closed-set", 10)])
def test_only_the_closed_set_protocol_fits_on_test_subjects(features, protocol, expected_count):
    trials = build_enrolment_trials(features)
    for fold in PROTOCOLS[protocol](trials, 0):
        fitting_subjects = set(trials.subject_ids[fold.fitting_rows])
        test_subjects = set(trials.subject_ids[get_probe_rows(fold.trials)])
        assert len(fitting_subjects & test_subjects) == expected_count


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_probe_is_tested_exactly_once(features, protocol):
    trials = build_enrolment_trials(features)
    tested_rows = np.concatenate([get_probe_rows(fold.trials) for fold in PROTOCOLS[protocol](trials, 0)])
    assert sorted(tested_rows) == sorted(get_probe_rows(trials))


def test_rank_one_accuracy_agrees_with_a_nearest_mean_classifier(features, monkeypatch):
    # Without cohort normalization, the route selects the nearest mean of the centred vectors.
    def compute_raw_scores(scorer, probes, templates):
        return scorer.matcher.compare(probes[:, :-1], templates[:, :-1])

    monkeypatch.setattr(Scorer, "compute_scores", compute_raw_scores)
    comparison = compare_routes(
        features.samples, [PIXEL_ROUTE], "mtcnn", protocol="closed-set", enrolled=2, sweep=False
    )
    (result,) = comparison.routes

    vectors = features.descriptors[PIXEL_VIEW].reshape(10, 10, -1)
    vectors = vectors - vectors[:, :2].mean(axis=(0, 1))
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    means = vectors[:, :2].mean(axis=1)
    predicted_subjects = (vectors[:, 2:] @ means.T / np.linalg.norm(means, axis=1)).argmax(axis=2)
    is_correct = predicted_subjects == np.arange(10)[:, None]
    assert 0.5 < is_correct.mean() < 1
    assert (result.rank_one.count, result.rank_one.total) == (is_correct.sum(), is_correct.size)


@pytest.mark.parametrize(
    ("extra_content", "expected"),
    [(None, (0, 8, 8)), ("duplicate", (0, 8, 8)), ("unreadable", (0, 8, 8)), ("faceless", (1, 8, 9))],
)
def test_a_faceless_probe_counts_as_an_error_and_other_invalid_probes_are_ignored(
    create_dataset, extra_content, expected
):
    dataset_path = create_dataset(1, 4, photos=4)
    extra_path = dataset_path / "s1/7.png"
    if extra_content == "duplicate":
        shutil.copy(dataset_path / "s1/1.png", extra_path)
    elif extra_content == "unreadable":
        extra_path.write_text("not a photo")
    elif extra_content == "faceless":
        Image.fromarray(BLANK_IMAGE).save(extra_path)
    routes = build_route_grid(["tiny"], ["none"], ["cosine"])
    samples = read_dataset(dataset_path)
    comparison = compare_routes(samples, routes, "mtcnn", protocol="closed-set", enrolled=2, sweep=False)
    rank_one = comparison.routes[0].rank_one
    assert (comparison.without_face, rank_one.count, rank_one.total) == expected


@pytest.mark.parametrize(
    ("protocol", "subject_count", "message"), [("unseen", 4, "8 subjects"), ("closed-set", 1, "too few faces")]
)
def test_a_dataset_with_too_few_subjects_is_rejected(protocol, subject_count, message):
    with pytest.raises(InvalidDataset, match=message):
        compare_routes(list_samples(11, 10 + subject_count), [PIXEL_ROUTE], "mtcnn", protocol=protocol)


def test_the_sweep_appends_pca_to_a_plugin_reducer(features, tmp_path, monkeypatch):
    (tmp_path / "acme_subsample.py").write_text(PLUGIN_SOURCE)
    metadata_directory = tmp_path / "acme_subsample-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: acme-subsample\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[faceroute.reducers]\nsubsample = acme_subsample:Subsample\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(parts, "list_installed", parts.list_installed.__wrapped__)
    results = compare_routes(features.samples, build_route_grid(["pixels"], ["subsample"], ["cosine"]), "mtcnn").routes
    assert results[0].name == "pixels+subsample+cosine"
    assert results[-1].name == "pixels+subsample+pca(components=10)+cosine"


@pytest.fixture
def grid_result():
    """The comparison of four routes on 500 subjects, with made-up equal error rates and latencies."""
    by_descriptor = {}
    measurements = [("pixels", 0.2, 0.1), ("texture", 0.1, 0.3), ("tiny", 0.01, 2), ("gabor", 0.05, 9)]
    for descriptor, equal_error, milliseconds in measurements:
        (route,) = build_route_grid([descriptor], ["pca"], ["cosine"])
        result = RouteResult(route, None, 128, equal_error, compute_wilson_interval(9, 10), milliseconds, 512)
        by_descriptor[descriptor] = [result]
    return GridResult("unseen", "mtcnn", 500, 5000, 0, 2.0, by_descriptor)


def test_the_pareto_front_omits_less_accurate_routes_that_are_not_much_cheaper(grid_result):
    assert grid_result.find_pareto_front() == grid_result.by_descriptor["texture"] + grid_result.by_descriptor["tiny"]


def test_the_proposed_config_has_the_routes_of_the_pareto_front(grid_result):
    assert list(propose_config(grid_result).routes) == ["texture+pca+cosine", "tiny+pca+cosine"]


@pytest.mark.parametrize(("fmr", "expected_base"), [(None, "offline"), (0.01, None)])
def test_the_proposed_config_has_a_base_only_if_the_subjects_cannot_support_the_fmr(grid_result, fmr, expected_base):
    assert propose_config(replace(grid_result, people=40), fmr).base == expected_base


def test_equivalent_route_names_give_one_route_with_a_canonical_name():
    reducers = ["pca(whiten=0.5, components=9) + lda"] * 2
    (route,) = build_route_grid([" texture( patterns = false )"], reducers, ["svm()"])
    assert format_route_name(route) == "texture(patterns=false)+pca(components=9,whiten=0.5)+lda+svm"


def test_the_default_grid_is_valid():
    assert len(build_route_grid([*CLASSICAL_DESCRIPTORS, *list_network_descriptors("mtcnn")], REDUCERS, MATCHERS)) > 30


@pytest.mark.parametrize(
    ("descriptor", "reducer", "message"),
    [
        ("pixel", "pca", "not among the installed descriptors"),
        ("pixels+texture", "pca", "cannot parse"),
        ("pixels", "pca(components=9", "cannot parse"),
        ("pixels", "pca(9)", "cannot parse the options"),
        ("pixels", "pca(size=9)", "does not take"),
    ],
)
def test_an_invalid_grid_raises_an_error_that_names_the_cause(descriptor, reducer, message):
    with pytest.raises(InvalidConfig, match=message):
        build_route_grid([descriptor], [reducer], ["cosine"])

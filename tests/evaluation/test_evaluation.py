"""`faceroute evaluate`: decisions, metrics, exported scores and the report; and the recommendation of a bundle."""

import csv
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support import BLANK_IMAGE, encode_image, list_samples, run_cli, skip_unavailable

from faceroute.calibration.intervals import compute_wilson_interval
from faceroute.datasets.photos import read_dataset
from faceroute.evaluation.discard import compute_discard_curves
from faceroute.evaluation.evaluate import evaluate_bundle
from faceroute.evaluation.recommendation import recommend_bundle
from faceroute.evaluation.systems import SystemMetrics

SCRIPT_GROUP = "<script>document.title='ran'</script>"
COUNT_IMAGES_SCRIPT = """<script>
onload = () => document.body.append('rendered:', [...document.images].filter(image => image.naturalWidth).length)
</script>"""


def run_evaluate(dataset_path, *options):
    return json.loads(run_cli("evaluate", dataset_path, "--bundle", "offline", "--json", *options).stdout)


def test_an_evaluation_makes_the_same_decisions_as_the_verifier(verifier):
    evaluation = evaluate_bundle(verifier.bundle, list_samples(31, 36), enrolled=2)
    attempts = evaluation.attempts
    decisions = evaluation.decisions
    paths = [sample.path for sample in attempts.features.samples]
    probes = {row: verifier.probe(paths[row]) for row in set(attempts.pairs.probes)}
    templates = [verifier.template([paths[row] for row in rows]) for rows in attempts.scored.trials.templates]
    results = [
        verifier.verify(probes[row], templates[index])
        for row, index in zip(attempts.pairs.probes, attempts.pairs.templates, strict=True)
    ]
    assert len(results) == 48 * 6
    assert [bool(result) for result in results] == decisions.matched.tolist()
    assert [result.route for result in results] == [verifier.routes[index] for index in decisions.decided_by]
    np.testing.assert_allclose([result.llr for result in results], decisions.llr, atol=0.01)


@pytest.fixture(scope="module")
def invalid_photo_outputs(home, tmp_path_factory):
    """The JSON outputs before and after a faceless photo and an unreadable file are added to a dataset."""
    directory = tmp_path_factory.mktemp("photos")
    for sample in list_samples(31, 34):
        if int(sample.path.stem) <= 4:
            (directory / sample.subject_id).mkdir(exist_ok=True)
            shutil.copy(sample.path, directory / sample.subject_id)
    before = run_evaluate(directory, "--enrol", 2)
    (directory / "s31/98.png").write_bytes(encode_image(BLANK_IMAGE))
    (directory / "s31/99.jpg").write_text("not a photo")
    return before, run_evaluate(directory, "--enrol", 2)


def test_a_retake_counts_as_a_false_reject(invalid_photo_outputs):
    before, after = invalid_photo_outputs
    assert after["retakes"] == 1
    assert after["fnmr_counts"] == [count + 1 for count in before["fnmr_counts"]]


def test_a_retake_does_not_count_as_an_impostor_attempt(invalid_photo_outputs):
    before, after = invalid_photo_outputs
    assert after["fmr_counts"] == before["fmr_counts"] == [0, 24]


def test_an_unreadable_photo_is_listed(invalid_photo_outputs):
    _, output = invalid_photo_outputs
    assert "99.jpg" in output["unreadable"][0]


def test_route_fractions_sum_to_one(invalid_photo_outputs):
    _, output = invalid_photo_outputs
    assert sum(route["share"] for route in output["routes"].values()) == pytest.approx(1)


def test_the_output_includes_the_baselines(invalid_photo_outputs):
    _, output = invalid_photo_outputs
    assert {"selector", "tiny alone", "blind to quality", "oracle"} <= set(output["systems"])


def test_a_listed_genuine_pair_without_a_face_counts_against_the_accuracy(create_dataset, tmp_path):
    dataset_path = create_dataset(1, 10, photos=2)
    (dataset_path / "s10/2.png").write_bytes(encode_image(BLANK_IMAGE))
    folds = [f"s{subject} 1 2\ns{subject} 1 s{1 + subject % 10} 1" for subject in range(1, 11)]
    (tmp_path / "pairs.txt").write_text("10 1\n" + "\n".join(folds))
    output = run_evaluate(dataset_path, "--pairs", tmp_path / "pairs.txt")
    assert output["accuracy"] == pytest.approx(19 / 20)
    assert output["fnmr_counts"][1] == output["fmr_counts"][1] == 10


def test_discarding_heavily_compressed_photos_removes_errors(offline, create_dataset):
    dataset_path = create_dataset(31, 40, photos=6)
    for path in dataset_path.glob("*/6.png"):
        path.write_bytes(encode_image(Image.open(path), "JPEG", quality=2))
    attempts = evaluate_bundle(offline.bundle, read_dataset(dataset_path), enrolled=1).attempts
    assert compute_discard_curves(attempts, offline.bundle.measures)["blocking"]["tiny"].relative_area < 1


@pytest.fixture(scope="module")
def output_directory(home, tmp_path_factory):
    """All outputs for a dataset whose subject ids look like formulas and whose group name looks like HTML."""
    directory = tmp_path_factory.mktemp("outputs")
    with (directory / "list.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "person", "team"])
        for sample in list_samples(31, 40):
            group = SCRIPT_GROUP if sample.subject_id < "s36" else "others"
            writer.writerow([sample.path, f"={sample.subject_id} x", group])
    score_options = ["--scores", directory / "scores.csv", "--scores", directory / "scores.txt"]
    output = run_evaluate(directory / "list.csv", "--report", directory / "report.html", *score_options)
    (directory / "output.json").write_text(json.dumps(output))
    return directory


@pytest.fixture
def score_rows(output_directory):
    with (output_directory / "scores.csv").open() as file:
        return list(csv.DictReader(file))


def is_genuine(score_row):
    return score_row["probe_subject_id"] == score_row["bio_ref_subject_id"]


def test_group_metrics_count_only_the_pairs_within_a_group(output_directory):
    groups = json.loads((output_directory / "output.json").read_text())["groups"]["team"]
    assert {name: metrics["fmr_counts"][1] for name, metrics in groups.items()} == {SCRIPT_GROUP: 100, "others": 100}


def test_every_pair_is_exported(score_rows):
    assert len(score_rows) == 500
    assert sum(map(is_genuine, score_rows)) == 50


def test_the_four_column_format_agrees_with_the_csv_format(output_directory, score_rows):
    lines = (output_directory / "scores.txt").read_text().splitlines()
    for line, row in zip(lines, score_rows, strict=True):
        claimed_id, real_id, _, score = line.split()
        assert score == row["score"]
        assert (claimed_id == real_id) == is_genuine(row)


def test_exported_scores_separate_genuine_from_impostor_pairs(score_rows):
    assert np.mean([float(row["score"]) for row in score_rows if is_genuine(row)]) > 1
    assert np.mean([float(row["score"]) for row in score_rows if not is_genuine(row)]) < -1


def test_no_exported_cell_is_a_spreadsheet_formula(score_rows):
    assert not any(cell.startswith("=") for row in score_rows for cell in row.values())


def test_the_report_references_no_external_resource(output_directory):
    assert "://" not in (output_directory / "report.html").read_text()


@pytest.fixture(scope="module")
def report_dom(output_directory, tmp_path_factory):
    """The report's DOM after Chromium has loaded it, with the number of rendered images appended."""
    browser = shutil.which("chromium") or skip_unavailable("Chromium is not installed")
    directory = tmp_path_factory.mktemp("browser")
    # The report's Content-Security-Policy forbids scripts, so it is disabled in this copy.
    page = (output_directory / "report.html").read_text().replace("Content-Security-Policy", "x")
    page_path = directory / "page.html"
    page_path.write_text(page + COUNT_IMAGES_SCRIPT)
    command = [browser, "--headless", "--no-first-run", f"--user-data-dir={directory / 'profile'}"]
    command += [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", page_path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


def test_a_browser_renders_all_charts_of_the_report(report_dom):
    assert "rendered:5" in report_dom


def test_the_report_escapes_html_in_group_names(report_dom):
    assert "<title>faceroute on list.csv</title>" in report_dom
    assert "&lt;script&gt;document.title" in report_dom


def create_metrics(false_matches=1, impostor_attempts=5000, false_rejects=5, milliseconds=10.0):
    fmr = compute_wilson_interval(false_matches, impostor_attempts)
    fnmr = compute_wilson_interval(false_rejects, 500)
    return SystemMetrics(fmr, fnmr, 0.0, 0.0, None, None, milliseconds, {})


@pytest.mark.parametrize(
    ("new", "current", "expected"),
    [
        pytest.param({"milliseconds": 5}, {}, True, id="faster"),
        pytest.param({}, {}, False, id="identical"),
        pytest.param({"milliseconds": 5, "false_matches": 9}, {}, False, id="faster with more false matches"),
        pytest.param({"milliseconds": 5, "false_rejects": 15}, {}, False, id="faster with more false rejects"),
        pytest.param({}, {"false_rejects": 40}, True, id="fewer false rejects"),
        pytest.param({"false_rejects": 15}, {"false_matches": 50}, True, id="current bundle misses the target"),
        pytest.param({"milliseconds": 5, "false_matches": 0, "impostor_attempts": 0}, {}, False, id="no impostors"),
    ],
)
def test_a_bundle_is_recommended_by_false_matches_then_false_rejects_then_latency(new, current, expected):
    is_recommended, _ = recommend_bundle(create_metrics(**new), create_metrics(**current), 1e-3)
    assert is_recommended == expected

"""The commands that need no gallery."""

import json
import re

import click
import pytest
from support import BLANK_IMAGE, ORL, encode_image, get_photo_path, run_cli

import faceroute
from faceroute.cli import main

REFERENCE = get_photo_path(5)
GENUINE_PROBE = get_photo_path(5, 2)
IMPOSTOR_PROBE = get_photo_path(6)


@pytest.fixture
def blank_photo(tmp_path):
    path = tmp_path / "blank.png"
    path.write_bytes(encode_image(BLANK_IMAGE))
    return path


@pytest.fixture
def tiny_route_result(fresh_home):
    """The JSON result of a genuine verification by the route `tiny` of the `offline` bundle."""
    return run_json_command("verify", GENUINE_PROBE, REFERENCE, "--bundle", "offline", "--route", "tiny", "--fmr", 1e-4)


def run_json_command(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def iterate_commands(group):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield name, command
        if isinstance(command, click.Group):
            yield from iterate_commands(command)


def test_every_command_has_its_listed_name():
    for name, command in iterate_commands(main):
        assert command.name == name


def test_every_command_and_option_has_help():
    for name, command in iterate_commands(main):
        assert command.get_short_help_str(80).endswith("."), name
        assert not command.get_short_help_str(80).endswith("..."), name
        for parameter in command.params:
            assert isinstance(parameter, click.Argument) or parameter.help, (name, parameter.name)


def test_verify_exits_with_0_and_prints_the_route_for_a_match(fresh_home):
    result = run_cli("verify", GENUINE_PROBE, REFERENCE)
    assert result.exit_code == 0
    assert result.stdout.startswith("match by ")
    assert " ms" in result.stdout


def test_verify_exits_with_1_for_an_impostor(fresh_home):
    assert run_cli("verify", IMPOSTOR_PROBE, REFERENCE).exit_code == 1


def test_verify_exits_with_3_and_prints_the_reason_for_a_retake(fresh_home, blank_photo):
    result = run_cli("verify", blank_photo, REFERENCE)
    assert result.exit_code == 3
    assert "probe: no face" in result.stdout


def test_verify_records_decisions_but_not_errors_in_the_ledger(fresh_home, blank_photo):
    for probe in (GENUINE_PROBE, IMPOSTOR_PROBE, __file__, blank_photo):
        run_cli("verify", probe, REFERENCE)
    summary = run_json_command("routes")
    assert summary["decisions"] == 3
    assert summary["retakes"] == 1


def test_verify_applies_the_route_and_fmr_options(tiny_route_result):
    assert tiny_route_result["decision"] == "match"
    assert tiny_route_result["route"] == "tiny"
    assert tiny_route_result["fmr"] == 1e-4


def test_feedback_counts_towards_the_accuracy_of_the_route(tiny_route_result):
    assert run_cli("feedback", tiny_route_result["id"], "same").exit_code == 0
    (route,) = run_json_command("routes", "--bundle", "offline")["routes"]
    assert route["route"] == "tiny"
    assert route["accuracy"]["rate"] == 1


def test_routes_excludes_the_decisions_of_another_bundle(tiny_route_result):
    assert run_json_command("routes", "--bundle", "default")["routes"] == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["verify", __file__, REFERENCE], "test_cli.py is not an image"),
        (["verify", REFERENCE, REFERENCE, "--fmr", "1e-9"], "calibration subjects"),
        (["verify", REFERENCE, REFERENCE, "--route", "best"], "no route 'best'"),
        (["verify", REFERENCE, REFERENCE, "--bundle", "nonexistent"], "not a bundle"),
        (["verify", REFERENCE, "missing.jpg"], "missing.jpg: No such file"),
        (["evaluate", "nonexistent"], "does not exist"),
        (["train", ORL / "s5", "--out", "unused"], "one subdirectory per subject"),
        (["train", ORL, "--out", ORL / "s5"], "other files"),
        (["train", ORL, "--out", "unused", "--config", "nonexistent"], "published"),
        (["train", ORL, "--out", "unused", "--fmr", "2"], "fmr"),
        (["serve", "--fmr", "1e-9"], "calibration subjects"),
        (["feedback", "abc", "same"], "no decision"),
        (["routes", "--resume", "pca"], "is suspended"),
    ],
)
def test_an_error_exits_with_2_and_names_its_cause(fresh_home, arguments, expected_message):
    result = run_cli(*arguments)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


def test_quality_measures_the_readable_photos_and_reports_the_others(blank_photo):
    result = run_cli("quality", REFERENCE, "missing.jpg", blank_photo, "--json")
    face_report, blank_report = json.loads(result.stdout)
    assert face_report["usable"]
    assert {"pose", "entropy", "contrast"} <= set(face_report["quality"])
    assert blank_report["quality"] is None
    assert not blank_report["usable"]
    assert result.exit_code == 2
    assert "missing.jpg" in result.stderr


def test_quality_prints_the_measures_as_text():
    assert "entropy" in run_cli("quality", REFERENCE).stdout


def test_train_writes_a_bundle_and_compares_it_with_the_current_one(create_dataset, tmp_path):
    dataset_directory = create_dataset(1, 20)
    (dataset_directory / "s1/11.jpg").write_text("not a photo")
    bundle_directory = tmp_path / "bundle"
    result = run_cli(
        "train", dataset_directory, "--out", bundle_directory, "--config", "offline", "--miss-budget", 0.01
    )
    assert result.exit_code == 0
    assert "11.jpg is not an image" in result.stderr
    assert "Calibrating routes" in result.stderr
    assert "0.01 (written)" in result.stdout
    assert "Against the current bundle" in result.stdout
    assert faceroute.load(bundle_directory).verify(get_photo_path(30), get_photo_path(30, 2))


@pytest.mark.parametrize(("bundle_name", "route_count"), [("default", 6), ("offline", 5)])
def test_the_demo_shows_treatments_and_every_route(
    request, fresh_home, monkeypatch, tmp_path, bundle_name, route_count
):
    model_directory = request.getfixturevalue("models") if bundle_name == "default" else tmp_path
    monkeypatch.setenv("FACEROUTE_MODELS", str(model_directory))
    result = run_cli("demo")
    assert result.exit_code == 0
    assert f"the {bundle_name} bundle" in result.stdout

    lines = result.stdout.splitlines()
    assert {line.split()[-1] for line in lines if line.startswith("genuine")} == {"match"}
    assert {line.split()[-1] for line in lines if line.startswith("impostor")} == {"no_match", "retake"}
    assert "turn" in result.stdout
    assert "brighten" in result.stdout

    accepted_counts = [int(count) for count in re.findall(r"(\d+) of 98\b", result.stdout)]
    assert len(accepted_counts) == route_count
    assert min(accepted_counts) >= 55
    assert "run at 1 in 100" in result.stdout

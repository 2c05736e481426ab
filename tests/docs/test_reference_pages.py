"""Check that the generated references are current, and that the reference pages are complete."""

import re
import subprocess
import sys
from importlib.metadata import distribution

import pytest
from support import ROOT

import faceroute
from faceroute import errors
from faceroute.training.config import Config, RouteConfig, SelectorConfig, list_config_names


def read_reference(file_name):
    return (ROOT / "docs" / "reference" / file_name).read_text(encoding="utf-8")


def find_missing_names(names, text):
    """Return those of `names` that start no heading or code span in `text`, apart from a dotted prefix."""
    return [name for name in names if not re.search(rf"(## |`[\w.]*\b){name}\b", text)]


@pytest.fixture(scope="module")
def generated_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("reference")
    subprocess.run([sys.executable, ROOT / "docs" / "generate.py", output_directory], check=True)
    return output_directory


@pytest.mark.parametrize("file_name", ["python.md", "cli.md", "http.md"])
def test_generated_reference_matches_the_code(generated_directory, file_name):
    expected_text = (generated_directory / file_name).read_text(encoding="utf-8")
    assert read_reference(file_name) == expected_text, f"docs/reference/{file_name} is out of date; run `make docs`"


def test_python_reference_has_every_public_name_field_and_error():
    names = list(faceroute.__all__)
    for record in (faceroute.Result, faceroute.Step, faceroute.Quality):
        names += record.__annotations__
    names += [error.__name__ for error in errors.Error.__subclasses__() if error.__module__ == errors.__name__]
    assert find_missing_names(names, read_reference("python.md")) == []


def test_environment_reference_has_every_variable():
    variables = set()
    for source_path in (ROOT / "faceroute").rglob("*.py"):
        variables.update(re.findall(r"FACEROUTE_[A-Z_]+", source_path.read_text(encoding="utf-8")))
    assert find_missing_names(variables, read_reference("environment.md")) == []


def test_config_reference_has_every_shipped_config():
    assert find_missing_names(list_config_names(), read_reference("configs.md")) == []


def test_config_reference_has_every_key():
    keys = {*Config.model_fields, *RouteConfig.model_fields, *SelectorConfig.model_fields} - {"routes"}
    assert find_missing_names(keys, read_reference("configs.md")) == []


@pytest.mark.parametrize("component_type", ["detectors", "descriptors", "reducers", "matchers", "measures"])
def test_config_reference_has_every_component(component_type):
    names = distribution("faceroute").entry_points.select(group=f"faceroute.{component_type}").names
    assert names
    assert find_missing_names(names, read_reference("configs.md").replace('"', "`")) == []

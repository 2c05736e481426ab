"""Check the contributing guide against the checkout, and follow it in a copy."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib

from support import ORL, ROOT

PAGE_TEXT = (ROOT / "docs" / "guides" / "contributing.md").read_text(encoding="utf-8")
CHECK_SCRIPT = """
import faceroute, faceroute.testing
faceroute.testing.check_part("descriptors", "edges")
print(*faceroute.load("site").routes)
"""


def run_python(directory, *arguments):
    process = subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def split_file_block(code_block):
    """Return the path that the first line of `code_block` names in a comment, and the remaining lines."""
    return code_block.removeprefix("# ").split("\n", 1)


def test_a_route_needs_one_new_file_one_entry_point_and_one_config_line(tmp_path, create_dataset):
    shutil.copytree(ROOT / "faceroute", tmp_path / "faceroute", ignore=shutil.ignore_patterns("orl"))
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.move(create_dataset(9, 22, 5), tmp_path / ORL.relative_to(ROOT))
    code_blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE_TEXT, re.DOTALL))

    module_path, module_source = split_file_block(code_blocks["python"])
    assert not (tmp_path / module_path).exists()
    (tmp_path / module_path).write_text(module_source)

    config_path, config_line = split_file_block(code_blocks["toml"])
    assert config_line.count("\n") == 1
    (tmp_path / config_path).write_text(config_line + (tmp_path / config_path).read_text())

    group_header = "faceroute.descriptors =\n"
    setup_config = (ROOT / "setup.cfg").read_text().replace(group_header, group_header + code_blocks["ini"])
    (tmp_path / "setup.cfg").write_text(setup_config)
    run_python(tmp_path, "-c", "import setuptools; setuptools.setup()", "egg_info")

    training_output = run_python(tmp_path, "-m", *shlex.split(code_blocks["sh"]))
    assert re.search(r"^\W*edges\b", training_output, re.MULTILINE)
    assert run_python(tmp_path, "-c", CHECK_SCRIPT).split()[0] == "edges"


def test_named_source_files_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE_TEXT)
    assert paths
    for path in paths:
        assert (ROOT / "faceroute" / path).is_file() or (ROOT / path).is_file(), path


def test_named_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)", PAGE_TEXT)) <= set(targets)


def test_code_map_matches_the_import_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    expected_layers = [set(layer.split(" | ")) for layer in contracts[0]["layers"]]
    first_cells = re.findall(r"^\| (`.*?) \|", PAGE_TEXT, re.MULTILINE)
    assert [set(re.findall(r"`(\w+)(?:/|\.py)`", cell)) for cell in first_cells] == expected_layers

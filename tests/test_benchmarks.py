"""The benchmarks' entry point. No benchmark runs here, since most need data sets."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]
ENTRY_POINT = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / "__main__.py"))


@pytest.mark.parametrize("name", ENTRY_POINT["BENCHMARKS"])
def test_benchmark_imports_and_prints_its_help_without_data(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)
    with pytest.raises(SystemExit) as raised:
        ENTRY_POINT["main"]([name, "--help"])
    assert raised.value.code == 0
    assert f"python -m benchmarks {name} " in capsys.readouterr().out


def test_top_level_help_lists_every_benchmark_without_third_party_imports():
    # -S leaves site-packages off the import path, so importing any benchmark would fail.
    command = [sys.executable, "-S", "-m", "benchmarks", "--help"]
    output = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True).stdout
    first_words = {line.split()[0] for line in output.splitlines() if line.startswith("  ")}
    assert first_words >= set(ENTRY_POINT["BENCHMARKS"])

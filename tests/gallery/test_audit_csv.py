"""No cell of the audit's CSV is a formula, whichever separator a spreadsheet uses."""

import csv
import io
import json

import pytest
from support import BLANK_IMAGE, get_photo_path, run_cli

import faceroute


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_cell_starts_a_formula(local_gallery, separator):
    key_name = "=1;=2\t=3;\t@4\n+5"
    local_gallery.enrol("a;=1+1", get_photo_path(5), caller=faceroute.Caller(key_name, "admin", True))
    local_gallery.verify(get_photo_path(5, 2), "a;=1+1")
    csv_text = run_cli("audit").stdout_bytes.decode("utf-8-sig")
    cells = [cell for row in csv.reader(io.StringIO(csv_text), delimiter=separator) for cell in row]
    assert len(cells) >= 3
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "@"))]


def test_a_json_cell_keeps_its_value_without_a_literal_semicolon(local_gallery):
    local_gallery.enrol("ada", get_photo_path(5))
    result = local_gallery.verify(BLANK_IMAGE, "ada")
    row = list(csv.DictReader(io.StringIO(run_cli("audit").stdout_bytes.decode("utf-8-sig"))))[-1]
    assert ";" in result.reasons[0]
    assert ";" not in row["reasons"]
    assert json.loads(row["reasons"]) == list(result.reasons)

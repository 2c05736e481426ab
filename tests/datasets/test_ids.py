"""Subject ids in tables: encodings, number formats, letter case and spreadsheet escaping."""

import codecs
import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ORL

from faceroute.datasets.cells import escape_cell, unescape_cell
from faceroute.datasets.pairs import read_pairs
from faceroute.datasets.photos import Sample, read_dataset, read_multi_subject_dataset
from faceroute.datasets.scores import LabelIndex, read_score_file, write_scores
from faceroute.errors import InvalidDataset
from faceroute.multimodal.score_files import read_scores

SCORE_HEADER = "probe_subject_id,bio_ref_subject_id,score\n"
FORMULA = re.compile(r'[\s"]*[-=+@]')
CELL_TEXTS = st.text("a10 ';,\"=+-@\t\r\n", max_size=8)


@pytest.fixture
def write_table(tmp_path):
    def write_file(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_file


def get_subject_ids(path):
    return [sample.subject_id for sample in read_dataset(path)]


@pytest.mark.parametrize(
    ("byte_order_mark", "encoding"), [(codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")]
)
def test_utf16_with_a_byte_order_mark_is_read(tmp_path, byte_order_mark, encoding):
    (tmp_path / "table.txt").write_bytes(
        byte_order_mark + "path\tperson\r\na.jpg\tZoë\r\nb.jpg\t李\r\n".encode(encoding)
    )
    assert get_subject_ids(tmp_path / "table.txt") == ["Zoë", "李"]


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["1001", "1001.0", "1001,00"], ["1001"] * 3),
        (["007", "8.0"], ["007", "8"]),
        (["2.0", "2.1", "2.10"], ["2.0", "2.1", "2.10"]),
        (["1", "1.000"], ["1", "1.000"]),
    ],
)
def test_a_zero_fraction_is_removed_only_from_integer_ids(write_table, spellings, expected):
    rows = "".join(f"{index}.jpg;{spelling}\n" for index, spelling in enumerate(spellings))
    assert get_subject_ids(write_table(f"path;person\n{rows}")) == expected


@pytest.mark.parametrize(
    ("first", "second", "expected_message"),
    [
        ("Ada", "ADA", "differ only"),
        ("007", "7", "differ only"),
        ("Ada", "Ada.", "differ only"),
        ("Ada", "\uff21da", "differ only"),
        ("1001", "1.001", "differ only"),
        ("123456789012", "1.23457E+11", "scientific"),
    ],
)
def test_an_ambiguous_id_in_a_dataset_is_rejected_with_its_line(write_table, first, second, expected_message):
    with pytest.raises(InvalidDataset, match=f"line 3.*{expected_message}"):
        read_dataset(write_table(f"path,person\na.jpg,{first}\nb.jpg,{second}\n"))


def test_ambiguous_directory_names_are_rejected(tmp_path):
    for name in ("007", "7"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    with pytest.raises(InvalidDataset, match="differ only"):
        read_multi_subject_dataset(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        SCORE_HEADER + "Ada,Ada,9\nBo,Ada,1\nADA,Ada,8\n",
        "Ada Ada p 9\nAda Bo q 1\nAda ADA r 8\n",
        ",BO,ADA,CY\nAda,9,9,1\nBo,9,9,2\nCy,1,2,9\n",
    ],
)
def test_ids_that_differ_in_case_in_a_score_file_are_rejected(write_table, text):
    with pytest.raises(InvalidDataset, match="differ only in case"):
        read_scores([write_table(text)])


def test_ids_that_differ_in_case_between_score_files_are_rejected(write_table):
    face_path = write_table(SCORE_HEADER + "Ada,Ada,9\nBo,Ada,1\nBo,Bo,8\n", "face.csv")
    iris_path = write_table(SCORE_HEADER + "ADA,ADA,9\nBo,ADA,1\nBo,Bo,8\n", "iris.csv")
    with pytest.raises(InvalidDataset, match=r"iris.csv, line 2: 'ADA' and 'Ada' \(.*face.csv, line 2\)"):
        read_scores([face_path, iris_path])


@pytest.mark.parametrize(
    "text",
    [
        SCORE_HEADER + "1001.0,1001,9\n1002.0,1001,1\n1002.0,1002,8\n1003,1003.0,7\n",
        "1001 1001.0 p 9\n1001 1002.0 q 1\n1002 1002.0 q 8\n1003.0 1003 r 7\n1001 1003 r 1\n1002 1003 r 2\n",
        ",1002,1001,1003\n1001.0,1,9,2\n1002.0,8,1,2\n1003.0,1,2,7\n",
    ],
)
def test_a_score_with_a_zero_fraction_in_one_id_is_genuine(write_table, text):
    scores = read_scores([write_table(text)])
    assert sorted(scores.values[scores.is_genuine, 0]) == [7, 8, 9]


def test_matrix_ids_formatted_as_decimals_are_not_read_as_scores(write_table):
    with pytest.raises(InvalidDataset, match="subject ids or scores"):
        read_scores([write_table(",1.001,1.002,1.003\n1.001,9,1,2\n1.002,1,8,2\n1.003,1,2,7\n")])


def test_an_empty_first_cell_among_scores_is_a_missing_score(write_table):
    scores = read_scores([write_table(",1.5,2.5,0.1\n0.5,8.5,2.5,1\n1.25,2.25,7.5,1\n0.3,2,1,6.5\n")])
    np.testing.assert_array_equal(scores.values[scores.is_genuine, 0], [np.nan, 8.5, 7.5, 6.5])


def test_a_pair_list_resolves_a_zero_fraction(write_table):
    samples = [Sample(ORL / "s1" / f"{number}.png", "1001") for number in (1, 2)]
    pairs = read_pairs(write_table("1001.0,1.0,2.0\n1001,2,1\n"), samples, ORL)
    assert [(pair.reference, pair.probe) for pair in pairs] == [tuple(samples), tuple(reversed(samples))]


def test_a_pair_list_rejects_another_case_in_its_first_row(write_table):
    samples = [Sample(ORL / "s1" / f"{number}.png", "Ada") for number in (1, 2)]
    with pytest.raises(InvalidDataset, match=r"line 1.*no subject 'ADA'"):
        read_pairs(write_table("ADA,1.0,2.0\nAda,2,1\nAda,1,2\n"), samples, ORL)


def test_a_table_with_many_columns_is_read(write_table):
    headings = ",".join(f"column{index}" for index in range(30_000))
    (sample,) = read_dataset(write_table(f"path,person,{headings}\na.jpg,Ada,first\n"))
    assert len(sample.labels) == 30_000
    assert sample.labels[0] == ("column0", "first")


def test_empty_columns_after_a_matrix_are_ignored(write_table):
    text = "".join(row + "," * 30_000 + "\n" for row in ("9,1,2", "1,8,2", "1,2,7"))
    np.testing.assert_array_equal(read_scores([write_table(text)]).values[:, 0], [9, 1, 2, 1, 8, 2, 1, 2, 7])


@given(CELL_TEXTS, st.booleans())
def test_unescape_reverses_escape(text, formulas_only):
    assert unescape_cell(escape_cell(text, formulas_only)) == text


@given(CELL_TEXTS, st.booleans())
def test_no_part_of_an_escaped_cell_starts_a_formula(text, formulas_only):
    assert not any(map(FORMULA.match, re.split("[;\t\r\n]", escape_cell(text, formulas_only))))


@given(st.text(" '\"=+-@;,a1(", min_size=1, max_size=8))
def test_no_csv_cell_starts_a_formula_with_either_delimiter(subject_id):
    line = io.StringIO()
    csv.writer(line).writerow(["time", escape_cell(subject_id), "key"])
    for delimiter in ",;":
        cells = next(csv.reader([line.getvalue()], delimiter=delimiter))
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_exported_ids_are_escaped_and_read_back(tmp_path):
    subject_ids = ["a;=1+1", "=1+1", "'t Hooft", "007", "b;'=2"]
    rows = [
        ("photo", probe, "photo", "template", reference, "9" if probe == reference else "1")
        for probe in subject_ids
        for reference in subject_ids
    ]
    write_scores(rows, tmp_path / "scores.csv")
    with (tmp_path / "scores.csv").open(newline="") as file:
        cells = {row["probe_subject_id"] for row in csv.DictReader(file)}
    assert cells == {"a;'=1+1", "'=1+1", "''t Hooft", "007", "b;''=2"}
    label_index = LabelIndex()
    read_score_file(tmp_path / "scores.csv", label_index, None)
    assert set(label_index) == {*subject_ids, "photo"}

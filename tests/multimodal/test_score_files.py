"""Reading and joining score files."""

import numpy as np
import pytest

from faceroute.errors import InvalidDataset
from faceroute.multimodal.score_files import read_scores

MATRIX = [[9.5, 1.25, np.nan], [0.5, 8, 2], [3, 0, 7]]
#: The entries of `MATRIX` as (real id, claimed id, score).
ENTRIES = [("xyz"[row], "xyz"[column], MATRIX[row][column]) for row, column in np.ndindex(3, 3)]
BOB_CSV_HEADER = "probe_template_id,probe_subject_id,probe_key,bio_ref_template_id,bio_ref_subject_id,score,quality\n"


@pytest.mark.parametrize(
    "text",
    [
        ",x,y,z\nx,9.5,1.25,-1\ny,0.5,8,2\nz,3,0,7\n",
        "\ufeffScores;;;;\r\n\r\nid;z;y;x;\r\nx;;1,25;9,5;\r\ny;2;8;0,5;\r\nz;7;0;3;\r\n;;;;\r\n",
        ",0,1,2\n0,9.5,1.25,\n1,0.5,8,2\n2,3,0,7\n",
        "x\ty\tz\n9.5\t1.25\tNA\n0.5\t8\t2\n3\t0\t7\n",
        "0,1,2\n9.5,1.25,-1\n0.5,8,2\n3,0,7\n",
        "x,9.5,1.25,-1\ny,0.5,8,2\nz,3,0,7\n",
        "# made by a matcher\n 9.5e0  1.25 nan\n 0.5 8 2\n 3 0 7\n",
        "".join(f"{claimed} {real} {real}.png {score}\n" for real, claimed, score in reversed(ENTRIES)),
        BOB_CSV_HEADER
        + "".join(f"{real}1,{real},{real}1,{claimed}0,{claimed},{score},0.5\n" for real, claimed, score in ENTRIES),
    ],
)
def test_every_score_file_variant_gives_the_same_scores(tmp_path, text):
    (tmp_path / "scores.csv").write_bytes(text.encode())
    scores = read_scores([tmp_path / "scores.csv"])
    row_major_order = np.lexsort([scores.claimed_subjects, scores.real_subjects])
    np.testing.assert_array_equal(scores.values[row_major_order, 0], np.ravel(MATRIX))
    assert np.isfinite(scores.qualities).all() == ("quality" in text)


def test_the_first_row_and_column_of_a_symmetric_matrix_are_scores(tmp_path):
    (tmp_path / "scores").write_text("1,0.1,0.2\n0.1,1,0.3\n0.2,0.3,1\n")
    assert len(read_scores([tmp_path / "scores"]).values) == 9


def test_files_are_joined_by_subject_ids_and_probe_label(tmp_path):
    # -1 is a score here, because the file has another negative score.
    (tmp_path / "a.txt").write_text("x x p 5\nx x q 6\ny x p -1\ny x q -2\n")
    (tmp_path / "b.txt").write_text("y x q 0\nx x q 16\nx x p 15\n")
    scores = read_scores([tmp_path / "a.txt", tmp_path / "b.txt"])
    np.testing.assert_array_equal(scores.values, [[5, 15], [6, 16], [-1, np.nan], [-2, 0]])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "neither a matrix"),
        ("9,1,2\n1,9,text\n1,2,9\n", "line 2: 'text'"),
        ("9;1;2\n1;9;1,234\n1;2;9\n", "line 2: '1,234'"),
        (",x,y,z\nx,9,1,2\ny,1,9\nz,1,2,9\n", "line 3"),
        (",x,y,z\nx,9,1,2\ny,1,9,2\nz,1,2,9\nTotal,11,12,13\n", "'Total' on one axis only"),
        ("0,5,6\n5,0,7\n6,7,0\n", "distances"),
        ("x x p 5\ny x p -0.5\n" + "".join(f"y x {label} -1\n" for label in range(20)), "--missing"),
    ],
)
def test_an_invalid_or_ambiguous_file_is_rejected_with_its_cause(tmp_path, text, expected_message):
    (tmp_path / "scores").write_text(text)
    with pytest.raises(InvalidDataset, match=expected_message):
        read_scores([tmp_path / "scores"])

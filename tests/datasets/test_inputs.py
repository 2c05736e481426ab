"""Datasets, pair lists and score files, in the variants that editors and spreadsheets produce."""

import numpy as np
import pytest
from support import ORL, list_samples, run_cli

from faceroute.datasets.pairs import read_pairs
from faceroute.datasets.photos import read_dataset
from faceroute.errors import InvalidDataset
from faceroute.multimodal.score_files import read_scores


def write_table(directory, content):
    path = directory / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "path,person\na/1.jpg,Zoë\nb/1.jpg,007\n",
        "\ufeffPath;Person\r\na/1.jpg;Zoë\r\nb/1.jpg;007\r\n;\r\n",
        "Staff photos\n\nname\tfile\n007\tb/1.jpg\nZoë\ta\\1.jpg\n",
        'path, person\n"a/1.jpg", "Zoë" \n\nb/1.jpg,007,\nb/1.jpg,007',
        "sep=;\nperson\u00a0id;path\rZoe\u0308\0;a/1.jpg\r\u200b007\u00a0;b/1.jpg\r",
    ],
)
def test_every_csv_variant_gives_the_same_samples(tmp_path, text):
    samples = read_dataset(write_table(tmp_path, text))
    assert [(sample.subject_id, sample.path) for sample in samples] == [
        ("007", tmp_path / "b/1.jpg"),
        ("Zoë", tmp_path / "a/1.jpg"),
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("a/1.jpg,Ann\n", "heading row"),
        ("path,person\n", "contains no labelled photos"),
        ("path,person\na.jpg,\n", "line 2: the person cell is empty"),
        ("path,person\na.jpg,Lee, Ann\n", "line 2: more cells"),
        ("path,person\na.jpg,Ann\na.jpg,Bo\n", "line 3.*also listed for 'Ann'"),
        ("path,person\na.jpg,Ann\nb.jpg,ann\n", "line 3.*differ only in case"),
        ("path,person\na.jpg,O'Neil\nb.jpg,O\u2019Neil\n", "line 3.*apostrophe"),
        ("path,person,source\na.jpg,Ann,entrance\na.jpg,Ann,lobby\n", "line 3.*another source"),
        ("path,person\na.jpg,Ann\nTotal,\n", "line 3.*delete the row"),
        ("path,person,role\na.jpg,Ann,manager\n", "line 2.*role"),
        ("path,person,person\na.jpg,Ann,Bo\n", "more than one column"),
        ("path,person\na.jpg,Zoë\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_an_invalid_csv_is_rejected_with_its_cause(tmp_path, content, expected_message):
    with pytest.raises(InvalidDataset, match=expected_message):
        read_dataset(write_table(tmp_path, content))


def test_labels_are_normalized_but_paths_are_not(tmp_path):
    text = (
        "path,person,source,group,role\n"
        "a  1.jpg,Ann Lee,lobby,Women,held_out\n"
        "a2.jpg,Ann\u00a0Lee,Lobby.,Women,Held out\n"
        'a3.jpg,"Ann \n Lee",lobby,WOMEN,held-out\n'
    )
    samples = read_dataset(write_table(tmp_path, text))
    labels = {(sample.subject_id, sample.source, sample.group, sample.role) for sample in samples}
    assert labels == {("Ann Lee", "lobby", "Women", "held_out")}
    assert {sample.path.name for sample in samples} == {"a  1.jpg", "a2.jpg", "a3.jpg"}


@pytest.mark.parametrize(("file_name", "listed_name"), [("Zoe\u0308.jpg", "Zoë.jpg"), ("Zoë.jpg", "Zoe\u0308.jpg")])
def test_a_photo_path_resolves_in_either_unicode_form(tmp_path, file_name, listed_name):
    (tmp_path / file_name).touch()
    (sample,) = read_dataset(write_table(tmp_path, f"path,person\n{listed_name},Zoë\n"))
    assert sample.path.samefile(tmp_path / file_name)


@pytest.mark.parametrize("command", [["evaluate"], ["train", "--out", "unused"]])
@pytest.mark.parametrize(
    ("relative_path", "expected_message"),
    [(".", "pass {dataset}"), ("photos/s1", "one subdirectory per subject"), ("photos/s1/1.png", "one photo")],
)
def test_a_path_at_the_wrong_depth_is_rejected(create_dataset, tmp_path, command, relative_path, expected_message):
    dataset_directory = create_dataset(1, 2, photos=1)
    result = run_cli(*command, tmp_path / relative_path, "--bundle", "offline")
    assert result.exit_code == 2
    assert expected_message.format(dataset=dataset_directory) in result.stderr


def test_evaluate_lists_unreadable_photos(create_dataset):
    directory = create_dataset(1, 3, photos=2)
    (directory / "s1/empty.jpg").touch()
    (directory / "s2/unsupported.jxl").write_bytes(b"\xff\x0a" + bytes(50))
    (directory / "s3/broken_link.png").symlink_to(directory / "missing.png")
    result = run_cli("evaluate", directory, "--bundle", "offline", "--json")
    assert result.exit_code == 0
    skipped_lines = [line for line in result.stderr.splitlines() if line.startswith("Skipped")]
    for name, line in zip(("empty.jpg", "unsupported.jxl", "broken_link.png"), skipped_lines, strict=True):
        assert name in line


def test_a_directory_gives_only_its_photos_in_natural_order(tmp_path):
    photo_names = ["ann/10.JPG", "ann/2.png", "ann/trip/3.jpeg"]
    other_names = ["ann/._2.png", "ann/Thumbs.db", "notes.txt", ".git/x.png"]
    for name in photo_names + other_names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [(sample.subject_id, sample.path.name) for sample in read_dataset(tmp_path)] == [
        ("ann", "2.png"),
        ("ann", "10.JPG"),
        ("ann", "3.jpeg"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "1\t1\ns1\t1\t10\ns1\t2\ts2\t3\n",
        "s1 1 10\r\n\r\ns1 2 s2 3",
        "name,n1,other,n2\ns1,1,10,\ns1,2,s2,3.0\n",
        "name,imagenum1,imagenum2,\ns1,1,10,\ns1,2,s2,3\n",
        'Pairs for the audit;;;\n;;;\n"s1";"1";"10";""\n"s1";"2";"s2";"3"\n;;;\n',
        "Reference;Probe\ns1/1.png;s1/10.png\ns1/2.png;s2/3.png",
    ],
)
def test_every_pair_list_variant_gives_the_same_pairs(tmp_path, text):
    pairs = read_pairs(write_table(tmp_path, text), list_samples(1, 2), ORL)
    assert [(pair.reference.path, pair.probe.path) for pair in pairs] == [
        (ORL / "s1/1.png", ORL / "s1/10.png"),
        (ORL / "s1/2.png", ORL / "s2/3.png"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "s1 1 2\ns1 1 99",
        "s1 1 2\ns1 1",
        "Title\ns1 1\ns1 1 2\ns1 1 3",
        "Title\nunknown 1 2\ns1 1 2\ns1 1 3",
        "s1\t1\t2\ns1\t1\t\t2",
        "probe,reference\ns1/1.png,s3/1.png",
        "probe,reference,fold\ns1/1.png,s1/2.png,\ns1/1.png,s2/1.png,1",
        "probe,reference,fold\ns1/1.png,s1/2.png,n/a\ns1/1.png,s2/1.png,1\ns1/1.png,s2/2.png,2",
    ],
)
def test_an_invalid_pair_is_rejected_with_its_line_number(tmp_path, text):
    with pytest.raises(InvalidDataset, match="line 2"):
        read_pairs(write_table(tmp_path, text), list_samples(1, 2), ORL)


def test_fold_numbers_are_normalized(tmp_path):
    text = "probe,reference,fold\n" + "".join(f"s1/1.png,s1/2.png,{fold}\n" for fold in ("1", "1.0", "01", "2"))
    pairs = read_pairs(write_table(tmp_path, text), list_samples(1, 1), ORL)
    assert [pair.fold for pair in pairs] == ["1", "1", "1", "2"]


@pytest.mark.parametrize(
    ("first_line", "row_format"),
    [
        ("claimed_id,real_id,test_label,score\n", "{},{},photo 1,{}"),
        ("Finger scores;;;\n", "{};{};1;{}"),
        ("", "Ann {}\tAnn {}\t1\t{}"),
        ("b\tc\tphoto 2\tnan\n", "{}\t{}\t1\t{}"),
        ('"claimed_id" "real_id" "test_label" "score"\n', '"{}" "{}" "1" "{}"'),
        ("", "O'{} O\u2019{} 1 {}"),
    ],
)
def test_every_four_column_variant_gives_the_same_scores(tmp_path, first_line, row_format):
    matrix = np.arange(9).reshape(3, 3) / 8 + 5 * np.eye(3)
    lines = [row_format.format("abc"[column], "abc"[row], score) for (row, column), score in np.ndenumerate(matrix)]
    scores = read_scores([write_table(tmp_path, first_line + "\n".join(lines))])
    assert len(scores.shuffle_subjects(0)) == 3
    assert sorted(scores.values[scores.is_genuine, 0]) == [5, 5.5, 6]
    assert sorted(scores.values[np.isfinite(scores.values)]) == sorted(matrix.flat)

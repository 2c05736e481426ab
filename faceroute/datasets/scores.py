"""Read one matcher's score file, as a matrix or in either of bob's formats, and write bob's formats."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from faceroute.arrays import Array
from faceroute.datasets.cells import escape_cell, unescape_cell
from faceroute.datasets.ids import normalize_score_label, resolve_ids, strip_zero_fraction
from faceroute.datasets.score_matrix import parse_matrix
from faceroute.datasets.score_source import SOURCE_COLUMN, ScoreSource, get_sidecar_path, parse_source
from faceroute.datasets.score_values import detect_missing_marker, parse_number, parse_number_rows
from faceroute.datasets.tables import Row, read_rows, read_table, read_text
from faceroute.errors import InvalidDataset

COMMENT_START = re.compile("#(?!n/a)", re.IGNORECASE)
#: A square matrix that is four cells wide has at most a heading row and four rows of scores.
MAX_FOUR_COLUMN_MATRIX_ROWS = 5
#: The probe index of a matrix entry, which has no probe label.
NO_PROBE_INDEX = -1
BOB_CSV_HEADINGS = (
    "probe_template_id",
    "probe_subject_id",
    "probe_key",
    "bio_ref_template_id",
    "bio_ref_subject_id",
    "score",
)


class ScoreEntry(NamedTuple):
    """The unparsed cells of one line in either of bob's formats. An absent cell is an empty string."""

    line_number: int
    real_id: str
    claimed_id: str
    probe_label: str
    reference_label: str
    score: str
    quality: str


@dataclass(frozen=True)
class ScoreFile:
    """One matcher's scores, with one array row per attempt."""

    path: Path
    #: Shape (attempts, 3): the `LabelIndex` indices of the real subject, the claimed subject and the probe.
    keys: Array
    #: NaN where the score is missing.
    values: Array
    #: NaN where the file has no quality.
    qualities: Array
    #: None unless faceroute wrote the scores.
    source: ScoreSource | None


class LabelIndex(dict[str, int]):
    """Assigns consecutive indices to subject ids and probe labels. Labels with one normalized form share an index."""

    def __init__(self) -> None:
        super().__init__()
        self._subject_locations: dict[str, str] = {}

    def register_subjects(self, locations: dict[str, str]) -> dict[str, int]:
        """Return the index of each subject id in one file. `locations` maps each id to its first occurrence.

        Raises `InvalidDataset` if `resolve_ids` finds an id ambiguous, in this file or against an earlier one.
        """
        for label, location in locations.items():
            self._subject_locations.setdefault(normalize_score_label(label), location)
        subject_ids = resolve_ids(self._subject_locations)
        return {label: self[subject_ids[normalize_score_label(label)]] for label in locations}

    def __missing__(self, label: str) -> int:
        normalized_label = normalize_score_label(label)
        self[label] = len(self) if label == normalized_label else self[normalized_label]
        return self[label]


def read_score_file(path: Path, label_index: LabelIndex, missing_marker: float | None) -> ScoreFile:
    """Read the score file at `path`, and add its subject ids and probe labels to `label_index`.

    `missing_marker` is the value that marks a missing score. With None, `detect_missing_marker` determines it.

    Raises `InvalidDataset` if the file is malformed or ambiguous, lacks genuine or impostor scores, or contains
    distances.
    """
    sidecar_path = get_sidecar_path(path)
    source_texts = set(read_text(sidecar_path).split()) if sidecar_path.is_file() else set()
    if _is_bob_csv(path):
        keys, values, qualities = _convert_entries(path, _read_bob_csv(path, source_texts), label_index)
    else:
        rows = _read_data_rows(path)
        if _is_four_column_list(rows):
            keys, values, qualities = _convert_entries(path, _parse_four_columns(path, rows), label_index)
        else:
            keys, values, qualities = _convert_matrix(path, rows, label_index)
    if missing_marker is None:
        missing_marker = detect_missing_marker(path, values)
    values[~np.isfinite(values) | (values == missing_marker)] = np.nan
    _validate_scores(path, values, is_genuine=keys[:, 0] == keys[:, 1])
    return ScoreFile(path, keys, values, qualities, parse_source(path, source_texts))


def _validate_scores(path: Path, values: Array, is_genuine: Array) -> None:
    has_score = np.isfinite(values)
    genuine_scores = values[has_score & is_genuine]
    impostor_scores = values[has_score & ~is_genuine]
    if not len(genuine_scores) or not len(impostor_scores):
        raise InvalidDataset(
            f"{path} needs both genuine and impostor scores, "
            f"got {len(genuine_scores):,} genuine and {len(impostor_scores):,} impostor scores"
        )
    if np.median(genuine_scores) < np.quantile(impostor_scores, 0.25):
        raise InvalidDataset(
            f"{path}: genuine scores are lower than impostor scores; if they are distances, negate them"
        )


def _is_bob_csv(path: Path) -> bool:
    return "bio_ref_subject_id" in read_text(path)[:10_000].lower().replace(" ", "_")


def _read_bob_csv(path: Path, source_texts: set[str]) -> Iterator[ScoreEntry]:
    """Yield the entries, and add the values of `SOURCE_COLUMN` to `source_texts`."""
    for line_number, cells in read_table(path, ("probe_subject_id",), ("bio_ref_subject_id",)):
        if "score" not in cells:
            raise InvalidDataset(f"{path} needs a column with the heading score")
        if cells.get(SOURCE_COLUMN):
            source_texts.add(cells[SOURCE_COLUMN])
        yield ScoreEntry(
            line_number,
            real_id=unescape_cell(cells["probe_subject_id"]),
            claimed_id=unescape_cell(cells["bio_ref_subject_id"]),
            probe_label=unescape_cell(cells.get("probe_template_id") or cells.get("probe_key", "")),
            reference_label=cells.get("bio_ref_template_id", ""),
            score=cells["score"],
            quality=cells.get("quality") or cells.get("probe_quality", ""),
        )


def _read_data_rows(path: Path) -> list[Row]:
    """Return the rows of a matrix or four-column file, without comments, title rows and trailing empty columns."""

    def is_title(row: Row) -> bool:
        return sum(map(bool, row[1])) < 3

    rows = [(line_number, cells) for line_number, cells in read_rows(path) if not COMMENT_START.match(cells[0])]
    rows = list(dropwhile(is_title, rows))
    empty_column_count = min((_count_trailing_empty_cells(cells) for _, cells in rows), default=0)
    if empty_column_count:
        rows = [(line_number, cells[:-empty_column_count]) for line_number, cells in rows]
    if len(rows) < 3:
        raise InvalidDataset(f"{path} is neither a matrix of scores nor one of bob's score files")
    return rows


def _count_trailing_empty_cells(cells: list[str]) -> int:
    return next(count for count, cell in enumerate(reversed(cells)) if cell)


def _is_four_column_list(rows: list[Row]) -> bool:
    """Distinguish bob's four-column format from a matrix of that width, which is short and has numeric cells."""
    four_cell_row_count = sum(len(cells) == 4 for _, cells in rows)
    if 2 * four_cell_row_count <= len(rows):
        return False
    _, last_row = rows[-1]
    return len(rows) > MAX_FOUR_COLUMN_MATRIX_ROWS or any(parse_number(cell) is None for cell in last_row[1:3])


def _parse_four_columns(path: Path, rows: Iterable[Row]) -> Iterator[ScoreEntry]:
    for line_number, cells in rows:
        if cells[0] == "claimed_id":
            continue
        if len(cells) != 4:
            raise InvalidDataset(f"{path}, line {line_number}: expected 'claimed_id real_id test_label score'")
        claimed_id, real_id, probe_label = map(unquote, cells[:3])
        yield ScoreEntry(line_number, real_id, claimed_id, probe_label, reference_label="", score=cells[3], quality="")


def _convert_entries(path: Path, entries: Iterable[ScoreEntry], label_index: LabelIndex) -> tuple[Array, Array, Array]:
    """Return the `keys`, `values` and `qualities` of a `ScoreFile`, sorted by reference label."""
    entries = list(entries)
    first_line_numbers: dict[str, int] = {}
    for entry in entries:
        first_line_numbers.setdefault(entry.real_id, entry.line_number)
        first_line_numbers.setdefault(entry.claimed_id, entry.line_number)
    subject_indices = label_index.register_subjects(
        {subject_id: f"{path}, line {line_number}" for subject_id, line_number in first_line_numbers.items()}
    )
    entries.sort(key=lambda entry: entry.reference_label)
    key_rows = []
    for entry in entries:
        probe_index = label_index[strip_zero_fraction(entry.probe_label)]
        key_rows.append((subject_indices[entry.real_id], subject_indices[entry.claimed_id], probe_index))
    number_rows = [(entry.line_number, [entry.score, entry.quality]) for entry in entries]
    values, qualities = parse_number_rows(path, number_rows).reshape(-1, 2).T
    return np.array(key_rows, int).reshape(-1, 3), values, qualities


def _convert_matrix(path: Path, rows: list[Row], label_index: LabelIndex) -> tuple[Array, Array, Array]:
    """Return the `keys`, `values` and `qualities` of a `ScoreFile`, in row-major order."""
    real_ids, claimed_ids, matrix = parse_matrix(path, rows)
    subject_indices = label_index.register_subjects(dict.fromkeys([*real_ids, *claimed_ids], str(path)))
    real_indices = [subject_indices[subject_id] for subject_id in real_ids]
    claimed_indices = [subject_indices[subject_id] for subject_id in claimed_ids]
    key_grid = np.meshgrid(real_indices, claimed_indices, [NO_PROBE_INDEX], indexing="ij")
    return np.reshape(key_grid, (3, -1)).T, matrix.ravel(), np.full(matrix.size, np.nan)


def write_scores(rows: Iterable[tuple[str, ...]], path: Path, source: ScoreSource | None = None) -> None:
    """Write `rows`, which have the cells of `BOB_CSV_HEADINGS`, to `path`.

    The format is bob's CSV if the suffix is `.csv`, and otherwise bob's four columns. `source` is recorded in the
    CSV's `SOURCE_COLUMN`, or for four columns in the file at `get_sidecar_path`.
    """
    sidecar_path = get_sidecar_path(path)
    sidecar_path.unlink(missing_ok=True)
    source_text = source.to_text() if source else ""
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        if path.suffix.lower() == ".csv":
            writer = csv.writer(file)
            writer.writerow([*BOB_CSV_HEADINGS, SOURCE_COLUMN])
            for *labels, score in rows:
                writer.writerow([*(escape_cell(label, formulas_only=True) for label in labels), score, source_text])
            return
        for _, real_id, probe_key, _, claimed_id, score in rows:
            quoted_labels = [quote(label, errors="surrogateescape") for label in (claimed_id, real_id, probe_key)]
            print(*quoted_labels, score, file=file)
    # A device or a link to one, such as /dev/stdout, has no directory for a sidecar file.
    if source and path.is_file() and not path.is_symlink():
        sidecar_path.write_text(f"{source_text}\n", encoding="utf-8")

"""Parse a matrix of scores with one row per probe and one column per reference, with or without subject ids."""

from collections import Counter
from pathlib import Path

from faceroute.arrays import Array
from faceroute.datasets.ids import normalize_score_label, resolve_ids, strip_zero_fraction
from faceroute.datasets.score_values import parse_number, parse_number_rows
from faceroute.datasets.tables import Row
from faceroute.errors import InvalidDataset


def parse_matrix(path: Path, rows: list[Row]) -> tuple[list[str], list[str], Array]:
    """Return the subject ids of the rows, the subject ids of the columns, and the scores.

    `rows` come from the file at `path`. Unless the first row and the first column have subject ids in common, the
    matrix must be square and its diagonal is genuine. Raises `InvalidDataset` if it is malformed or ambiguous.
    """
    _, first_row = rows[0]
    modal_cell_count = Counter(len(cells) for _, cells in rows[1:]).most_common(1)[0][0]
    has_row_ids, has_column_ids = _detect_id_headers(rows, modal_cell_count)
    has_unexplained_empty_corner = not (first_row[0] or has_row_ids or has_column_ids)
    if has_unexplained_empty_corner and _have_common_values(first_row, [cells[0] for _, cells in rows]):
        raise InvalidDataset(
            f"{path}: the first row and column could be subject ids or scores; write ids as words or plain integers "
            "that do not repeat, or write NA in the empty first cell if it is a missing score"
        )

    data_rows = rows[1:] if has_column_ids else rows
    first_score_column = 1 if has_row_ids else 0
    column_count = modal_cell_count - first_score_column
    score_rows = [(line_number, cells[first_score_column:]) for line_number, cells in data_rows]
    for line_number, cells in score_rows:
        if len(cells) != column_count:
            raise InvalidDataset(f"{path}, line {line_number}: expected {column_count} scores, got {len(cells)}")
    scores = parse_number_rows(path, score_rows)

    row_labels = [normalize_score_label(cells[0]) for _, cells in data_rows] if has_row_ids else []
    column_labels = [normalize_score_label(cell) for cell in first_row[-column_count:]] if has_column_ids else []
    row_ids, column_ids = _resolve_axis_ids(path, row_labels, column_labels, len(score_rows), column_count)
    return row_ids, column_ids, scores


def _resolve_axis_ids(
    path: Path, row_labels: list[str], column_labels: list[str], row_count: int, column_count: int
) -> tuple[list[str], list[str]]:
    """Return the subject id of each row and of each column. Either list of labels may be empty."""
    subject_ids = resolve_ids(
        dict.fromkeys(row_labels, f"{path}, first column") | dict.fromkeys(column_labels, f"{path}, first row")
    )
    row_ids = [subject_ids[label] for label in row_labels]
    column_ids = [subject_ids[label] for label in column_labels]
    has_all_column_ids = len(column_ids) == column_count
    if has_all_column_ids and set(row_ids) & set(column_ids):
        # A misspelt id would turn a genuine score into an impostor score, and a row of totals into a subject.
        unmatched_ids = set(row_ids) ^ set(column_ids)
        if unmatched_ids:
            raise InvalidDataset(
                f"{path} has the id {min(unmatched_ids)!r} on one axis only; correct it, or use a bob format"
            )
        return row_ids, column_ids
    if row_count != column_count:
        raise InvalidDataset(
            f"{path} has {row_count} rows of {column_count} scores; "
            "a matrix must be square, or have the same subject ids on both axes"
        )
    if row_ids:
        return row_ids, row_ids
    if has_all_column_ids:
        return column_ids, column_ids
    generated_ids = [f"{index:09} of {column_count}" for index in range(column_count)]
    return generated_ids, generated_ids


def _have_common_values(first_row: list[str], first_column: list[str]) -> bool:
    """Return whether most cells of `first_row` contain a number that also occurs in `first_column`."""
    row_values = {parse_number(cell) for cell in first_row if cell}
    column_values = {parse_number(cell) for cell in first_column if cell}
    return 2 * len(row_values & column_values) >= len(first_row)


def _detect_id_headers(rows: list[Row], modal_cell_count: int) -> tuple[bool, bool]:
    """Return whether the first column contains subject ids, and whether the first row does."""
    corner, *first_row = rows[0][1]
    first_column = [cells[0] for _, cells in rows[1:]]
    is_corner_omitted = len(first_row) == modal_cell_count - 2
    can_have_both_headers = not corner or parse_number(corner) is None or is_corner_omitted
    if can_have_both_headers and _are_subject_ids(first_column) and _are_subject_ids(first_row):
        return True, True
    has_row_ids = len(rows) == modal_cell_count - 1 and _are_subject_ids(first_column)
    has_column_ids = len(rows) == modal_cell_count + 1 and _are_subject_ids(first_row)
    return has_row_ids, has_column_ids


def _are_subject_ids(cells: list[str]) -> bool:
    """Return whether most `cells` are non-numeric, or all are distinct and either non-numeric or integers."""
    text_count = sum(parse_number(cell) is None for cell in cells)
    if text_count > len(cells) / 2:
        return True
    integer_count = sum(strip_zero_fraction(cell).isdigit() for cell in cells)
    return text_count + integer_count == len(cells) and len(set(cells)) == len(cells)

"""Parse the numbers in a score file, and detect its marker for a missing score."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from faceroute.arrays import Array
from faceroute.datasets.tables import Row, normalize_text
from faceroute.errors import InvalidDataset

MISSING_SCORE_TEXTS = {"", "na", "n/a", "#n/a", "none", "null", "-"}
CONVENTIONAL_MISSING_MARKER = -1.0
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?")
# The comma in 1,234 may be a decimal separator or a thousands separator.
AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def parse_number(cell: str, has_decimal_comma: bool = True) -> float | None:
    """Return the number in `cell`, NaN for one of `MISSING_SCORE_TEXTS`, or None for any other text."""
    with suppress(ValueError):
        return float(cell)
    text = normalize_text(cell).lower().replace("\N{MINUS SIGN}", "-")
    if text in MISSING_SCORE_TEXTS:
        return math.nan
    try:
        return float(text.replace(",", ".") if has_decimal_comma else text)
    except ValueError:
        return None


def parse_number_rows(path: Path, rows: Sequence[Row]) -> Array:
    """Return the cells of `rows`, which come from the file at `path`, as a float matrix.

    If any cell has an unambiguous decimal comma, every comma is a decimal separator. Raises `InvalidDataset` for a
    cell that `parse_number` cannot parse.
    """
    has_decimal_comma = any(_has_unambiguous_decimal_comma(cells) for _, cells in rows)

    def parse_cell(line_number: int, cell: str) -> float:
        number = parse_number(cell, has_decimal_comma)
        if number is None:
            raise InvalidDataset(
                f"{path}, line {line_number}: {cell[:40]!r} is not an unambiguous number; use the format 1234.5"
            )
        return number

    def parse_row(line_number: int, cells: list[str]) -> Array:
        try:
            # Most rows contain only Python float literals, for which this is ten times faster.
            return np.fromiter(map(float, cells), float)
        except ValueError:
            return np.array([parse_cell(line_number, cell) for cell in cells])

    return np.array([parse_row(line_number, cells) for line_number, cells in rows])


def _has_unambiguous_decimal_comma(cells: list[str]) -> bool:
    return any(DECIMAL_COMMA.fullmatch(cell) and not AMBIGUOUS_COMMA.fullmatch(cell) for cell in cells if "," in cell)


def detect_missing_marker(path: Path, scores: Array) -> float:
    """Return the value that marks a missing score among the `scores` of the file at `path`, or NaN if none does.

    -1 is the marker if no other score is negative. Among cosines or LLRs it is an ordinary score. Raises
    `InvalidDataset` if other scores are negative but -1 is far more frequent than its ten nearest values.
    """
    marker_count = np.count_nonzero(scores == CONVENTIONAL_MISSING_MARKER)
    other_scores = scores[np.isfinite(scores) & (scores != CONVENTIONAL_MISSING_MARKER)]
    if marker_count == 0 or not (other_scores < 0).any():
        return CONVENTIONAL_MISSING_MARKER
    distinct_scores, counts = np.unique(other_scores, return_counts=True)
    nearest_indices = np.argsort(abs(distinct_scores - CONVENTIONAL_MISSING_MARKER))[:10]
    if marker_count > 10 + 3 * counts[nearest_indices].max():
        raise InvalidDataset(
            f"{path} has the value -1 {marker_count:,} times among other negative scores; "
            "pass '--missing -1' if it marks a missing score, or '--missing nan' if it is a real score"
        )
    return math.nan

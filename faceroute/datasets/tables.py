"""The reader of delimited text for datasets, pair lists, subject lists and score files.

`csv.Sniffer` is not used: it guesses from character frequencies, which title rows and decimal commas distort.
"""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path

from faceroute.errors import InvalidDataset

#: A line number and the cells of that line.
Row = tuple[int, list[str]]
#: A line number and the cells of that line, keyed by normalized heading.
Record = tuple[int, dict[str, str]]

# In order of priority. The comma is near the end because it may also be a decimal separator.
DELIMITERS = "\t;|, "
DELIMITER_DETECTION_ROW_COUNT = 100
# Tables for `str.translate`.
INVISIBLE_CHARACTERS = dict.fromkeys(
    map(ord, "\0\N{SOFT HYPHEN}\N{ZERO WIDTH SPACE}\N{LEFT-TO-RIGHT MARK}\N{BYTE ORDER MARK}")
)
APOSTROPHES = dict.fromkeys(map(ord, "\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"), "'")


def read_text(path: Path) -> str:
    """Return the text of a file in UTF-8, or in UTF-16 with a byte-order mark. Raise `InvalidDataset` otherwise."""
    try:
        content = path.read_bytes()
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        raise InvalidDataset(f"{path} is neither UTF-8 nor UTF-16 text; save it as 'CSV UTF-8' ({error})") from error
    except OSError as error:
        raise InvalidDataset(f"{path}: {error.strerror}") from error


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, without invisible characters, and with each run of whitespace as one space."""
    return " ".join(unicodedata.normalize("NFC", text.translate(INVISIBLE_CHARACTERS)).split())


def normalize_heading(cell: str) -> str:
    """Return the heading `cell` as normalized lower-case text, with underscores for spaces."""
    return normalize_text(cell).lower().replace(" ", "_")


def normalize_headings(cells: list[str]) -> list[str]:
    """Return `normalize_heading` of each of `cells`."""
    return [normalize_heading(cell) for cell in cells]


def parse_integer(cell: str) -> int | None:
    """Return the non-negative integer in `cell`, or None if it has another value.

    A zero fraction is accepted: pandas writes 3.0 for 3 in a column with missing values, and a spreadsheet may
    write 3,0.
    """
    match = re.fullmatch(r"(\d{1,18})([.,]0{1,2})?", cell)
    return int(match[1]) if match else None


def read_rows(path: Path, is_heading_row: Callable[[list[str]], bool] | None = None) -> list[Row]:
    """Return the non-blank rows of the file at `path`, or an empty list if no delimiter is detected.

    The delimiter is the first of `DELIMITERS` that produces a row for which `is_heading_row` is true. Without
    `is_heading_row`, it is the first that splits at least half of the lines into three or more cells.

    Raises `InvalidDataset` if the file is unreadable or malformed.
    """
    text = read_text(path)
    delimiter = _detect_delimiter(text, is_heading_row)
    if delimiter is None:
        return []
    try:
        return list(_parse_rows(text, delimiter))
    except csv.Error as error:
        raise InvalidDataset(f"{path} cannot be parsed as a table: {error}") from error


def _detect_delimiter(text: str, is_heading_row: Callable[[list[str]], bool] | None) -> str | None:
    for delimiter in DELIMITERS:
        try:
            first_rows = [cells for _, cells in islice(_parse_rows(text, delimiter), DELIMITER_DETECTION_ROW_COUNT)]
        except csv.Error:
            continue
        if is_heading_row:
            is_delimiter = any(map(is_heading_row, first_rows))
        else:
            is_delimiter = 2 * sum(len(cells) > 2 for cells in first_rows) >= len(first_rows)
        if is_delimiter:
            return delimiter
    return None


def _parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    lines: Iterator[str] = io.StringIO(text)
    if delimiter == " ":
        lines = (" ".join(line.split()) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells):
            yield reader.line_num, cells


def read_table(
    path: Path, *required_columns: tuple[str, ...], nullable_columns: Container[str] = ()
) -> Iterator[Record]:
    """Yield the data rows of the table at `path`, skipping title rows and repetitions of the heading row.

    Each of `required_columns` lists the accepted headings of one column, and its cells are keyed by the first of
    them. Those cells must not be empty unless that key is in `nullable_columns`.

    Raises `InvalidDataset` for a missing or duplicate heading, an empty required cell, or a cell without a column.
    """

    def is_heading_row(cells: list[str]) -> bool:
        return all(set(aliases) & set(normalize_headings(cells)) for aliases in required_columns)

    required_headings = [aliases[0] for aliases in required_columns]
    rows = list(dropwhile(lambda row: not is_heading_row(row[1]), read_rows(path, is_heading_row)))
    if not rows:
        raise InvalidDataset(f"{path} needs a heading row with the columns {' and '.join(required_headings)}")
    _, heading_cells = rows[0]
    column_indices = _index_columns(path, heading_cells, required_columns)
    for line_number, cells in rows:
        if cells == heading_cells:
            continue
        if any(cells[len(heading_cells) :]):
            raise InvalidDataset(
                f"{path}, line {line_number}: more cells than headings; quote any cell that contains the delimiter"
            )
        record = {heading: cells[index] if index < len(cells) else "" for heading, index in column_indices.items()}
        for heading in required_headings:
            if not normalize_text(record[heading]) and heading not in nullable_columns:
                raise InvalidDataset(
                    f"{path}, line {line_number}: the {heading} cell is empty; enter a value or delete the row"
                )
        yield line_number, record


def _index_columns(path: Path, heading_cells: list[str], required_columns: Sequence[tuple[str, ...]]) -> dict[str, int]:
    """Map each non-empty heading to its column index, with each required column under its first alias."""
    headings = normalize_headings(heading_cells)
    for aliases in required_columns:
        used_alias = next(alias for alias in aliases if alias in headings)
        headings[headings.index(used_alias)] = aliases[0]
    duplicates = sorted(heading for heading, count in Counter(headings).items() if heading and count > 1)
    if duplicates:
        raise InvalidDataset(f"{path} has more than one column with the heading {', '.join(duplicates)}")
    return {heading: index for index, heading in enumerate(headings) if heading}

"""Resolve the spellings of subject ids in tables, so that one subject never becomes two."""

import re
import unicodedata
from collections.abc import Mapping

from faceroute.datasets.tables import APOSTROPHES, normalize_text
from faceroute.errors import InvalidDataset

# pandas writes 1001.0 for 1001 in a column with missing values, and a spreadsheet may write 1001,00. Three zeros may be
# a thousands group.
INTEGER_AS_DECIMAL = re.compile(r"(\d+)[.,]0{1,2}")
DECIMAL = re.compile(r"\d+[.,]\d+")
GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([., ]\d{3})+")
SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?e\+\d\d", re.IGNORECASE)


def strip_zero_fraction(text: str) -> str:
    """Return `1001` for `1001.0` or `1001,00`, and any other `text` unchanged."""
    match = INTEGER_AS_DECIMAL.fullmatch(text)
    return match[1] if match else text


def normalize_score_label(label: str) -> str:
    """Return an id or probe label from a score file, normalized. Some programs write typographic apostrophes."""
    return normalize_text(label).translate(APOSTROPHES)


def get_comparison_key(subject_id: str) -> str:
    """Return a key shared by ids that differ only in case, spaces, apostrophes, a final period or number format."""
    key = normalize_text(unicodedata.normalize("NFKC", subject_id)).casefold().translate(APOSTROPHES).rstrip(".")
    key = strip_zero_fraction(key)
    if GROUPED_INTEGER.fullmatch(key):
        key = re.sub(r"\D", "", key)
    return key.lstrip("0") if key.isdecimal() else key


def resolve_ids(locations: Mapping[str, str]) -> dict[str, str]:
    """Map each spelling of an id to the subject id that it denotes.

    `locations` maps every spelling in a table to its first occurrence, such as "list.csv, line 3". `1001.0` resolves
    to `1001`, unless another id has a non-zero fraction, as in `2.0` and `2.1`.

    Raises `InvalidDataset` if two resolved ids share a `get_comparison_key`, because they may denote one subject or
    two, or if a spreadsheet has rounded an id to scientific notation.
    """
    has_fractions = any(DECIMAL.fullmatch(strip_zero_fraction(spelling)) for spelling in locations)
    subject_ids: dict[str, str] = {}
    first_spellings: dict[str, str] = {}
    for spelling, location in locations.items():
        if SCIENTIFIC_NOTATION.fullmatch(spelling):
            raise InvalidDataset(
                f"{location}: the id {spelling!r} is in scientific notation, so digits may be lost; "
                "format the column as text and export the file again"
            )
        subject_ids[spelling] = spelling if has_fractions else strip_zero_fraction(spelling)
        first_spelling = first_spellings.setdefault(get_comparison_key(spelling), spelling)
        if subject_ids[first_spelling] != subject_ids[spelling]:
            raise InvalidDataset(
                f"{location}: {spelling!r} and {first_spelling!r} ({locations[first_spelling]}) differ only in case, "
                "spaces, apostrophe, period or number format; use one spelling per subject, and distinct ids otherwise"
            )
    return subject_ids

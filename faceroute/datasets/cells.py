"""Escape text in the CSV files that faceroute writes, so that a spreadsheet keeps it as text, and reverse that."""

import re

FORMULA_START = re.compile(r"""[\s"]*[-=+@]|['\t\r]""")
# A spreadsheet rewrites 007 or 1-2, but preserves a word or a short integer.
PRESERVED_START = re.compile(r"[^\W\d]|[1-9]\d{0,10}$")
# A spreadsheet whose list separator is not a comma ignores the quoting, and starts a new cell after these characters.
SEPARATOR = r"(?<=[;\t\r\n])"
EMBEDDED_FORMULA = r"""(?=(?:[^\S\t\r\n]|["'])*[-=+@])"""
ESCAPE_POSITION = re.compile(SEPARATOR + EMBEDDED_FORMULA)
EMBEDDED_ESCAPE = re.compile(SEPARATOR + "'" + EMBEDDED_FORMULA)


def escape_cell(text: str, formulas_only: bool = False) -> str:
    """Return `text` with an apostrophe wherever a spreadsheet would parse a formula, a date or a number.

    With `formulas_only`, dates and numbers are unchanged, for files that other programs join by id.
    """
    needs_prefix = FORMULA_START.match(text) if formulas_only else text and not PRESERVED_START.match(text)
    return ("'" if needs_prefix else "") + ESCAPE_POSITION.sub("'", text)


def unescape_cell(cell: str) -> str:
    """Return the text from which `escape_cell` produced `cell`. An apostrophe before a letter is part of the text."""
    if "'" not in cell:
        return cell
    if cell.startswith("'") and not PRESERVED_START.match(cell, 1):
        cell = cell[1:]
    return EMBEDDED_ESCAPE.sub("", cell)

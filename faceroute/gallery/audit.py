"""Read the ledger's rows with each subject's id instead of their row id, and format them as CSV."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from faceroute.datasets.cells import escape_cell
from faceroute.gallery.store import Store
from faceroute.storage.repository.ledger import JSON_COLUMNS, LedgerFilter, LedgerRow

PAGE_SIZE = 1000
BOOLEAN_COLUMNS = ("same_person", "recheck_agreed")
#: The columns whose text a user chose, which a spreadsheet must not run as a formula.
USER_TEXT_COLUMNS = ("subject", "key", "route")
CSV_HEADINGS = [
    *("time", "subject", "key", "decision", "id", "bundle", "fmr", "route", "llr", "milliseconds", "reasons"),
    *("quality", "steps", "treatments", "same_person", "recheck_agreed", "failed_attempts", "searched"),
]


def read_audit_rows(
    store: Store,
    subject_id: str | None,
    key_name: str | None,
    since: float | None,
    until: float | None,
    decision: str | None,
    newest_first: bool,
) -> Iterator[dict[str, Any]]:
    """Return an iterator over the rows that `Gallery.audit` describes. An unknown `subject_id` raises immediately."""
    with store.database.connect() as repository:
        row_id = None if subject_id is None else store.get_row_id(repository, subject_id)
    # No stored value has an unprintable character, and PostgreSQL rejects some as parameters.
    if not f"{key_name or ''}{decision or ''}".isprintable():
        return iter([])
    row_filter = LedgerFilter(
        subject_row_id=row_id,
        key_name=key_name,
        since=None if since is None else float(since),
        until=None if until is None else float(until),
        decision=decision,
    )
    return _iterate_rows(store, row_filter, newest_first)


def format_csv_lines(rows: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """Yield the CSV lines of the audit `rows`, in UTF-8 with a byte order mark for Excel, and with times in UTC."""
    yield codecs.BOM_UTF8 + _format_line(CSV_HEADINGS)
    for row in rows:
        cells = {name: _format_json(value) if isinstance(value, list | dict) else value for name, value in row.items()}
        cells |= {name: escape_cell(row[name]) for name in USER_TEXT_COLUMNS if row[name]}
        cells["time"] = f"{datetime.fromtimestamp(row['time'], UTC):%Y-%m-%dT%H:%M:%SZ}"
        yield _format_line([cells[name] for name in CSV_HEADINGS])


def _iterate_rows(store: Store, row_filter: LedgerFilter, newest_first: bool) -> Iterator[dict[str, Any]]:
    """No transaction stays open between pages, so a slow reader blocks nothing."""
    last_row = None
    while True:
        with store.database.begin_snapshot(long_running=True) as repository:
            rows = repository.list_ledger_page(row_filter, last_row, newest_first, PAGE_SIZE)
            subjects = repository.list_subjects({row.subject for row in rows if row.subject})
        subject_ids = {subject.row_id: store.get_display_id(subject) for subject in subjects}
        for row in rows:
            yield _decode_row(row, subject_ids.get(row.subject) if row.subject else None)
        if len(rows) < PAGE_SIZE:
            return
        last_row = rows[-1]


def _decode_row(row: LedgerRow, subject_id: str | None) -> dict[str, Any]:
    values: dict[str, Any] = row._asdict() | {"subject": subject_id}
    values |= {name: json.loads(values[name]) for name in JSON_COLUMNS}
    values |= {name: bool(values[name]) for name in BOOLEAN_COLUMNS if values[name] is not None}
    return values


def _format_line(cells: list[Any]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(cells)
    return buffer.getvalue().encode()


def _format_json(value: list[Any] | dict[str, Any]) -> str:
    """Return `value` as JSON with no literal semicolon, at which some locales' spreadsheets would start a new cell."""
    return json.dumps(value).replace(";", "\\u003b")

"""The history of runs and the daily schedules, in SQLite."""

import sqlite3
from datetime import datetime, time, timedelta
from pathlib import Path

SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (started, operator, action, server, database, outcome, detail);
CREATE TABLE IF NOT EXISTS schedules (server, database, operator, due, PRIMARY KEY (server, database));
"""


class Journal:
    """The journal in the database file `path`. All times are local, because schedules are in local time."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=60, isolation_level=None)
        self._database.executescript(SCHEMA)

    def begin_run(self, operator: str, action: str, server: str = "", database: str = "") -> int | None:
        """Record a run and return its id. Its outcome is "unfinished" until `end_run`, so a killed run keeps that."""
        row = (_format_time(datetime.now()), operator, action, server, database)
        return self._database.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, 'unfinished', '')", row).lastrowid

    def end_run(self, run_id: int | None, outcome: str, detail: str = "") -> None:
        row = (outcome, " ".join(detail.split()), run_id)
        self._database.execute("UPDATE runs SET outcome = ?, detail = ? WHERE rowid = ?", row)

    def list_runs(self) -> list[list[str]]:
        return self._database.execute("SELECT * FROM runs ORDER BY rowid").fetchall()

    def add_schedule(self, server: str, database: str, operator: str, time_of_day: time) -> None:
        row = (server, database, operator, _get_next_run_time(time_of_day))
        self._database.execute("INSERT OR REPLACE INTO schedules VALUES (?, ?, ?, ?)", row)

    def remove_schedule(self, server: str, database: str) -> bool:
        query = "DELETE FROM schedules WHERE server = ? AND database = ?"
        return self._database.execute(query, (server, database)).rowcount > 0

    def list_schedules(self) -> list[list[str]]:
        return self._database.execute("SELECT * FROM schedules ORDER BY due").fetchall()

    def claim_schedule(self, server: str, database: str, due_time: str) -> bool:
        """Advance the schedule and return True if it is due. It is atomic, so only one concurrent caller gets True."""
        query = "UPDATE schedules SET due = ? WHERE server = ? AND database = ? AND due <= ?"
        row = (
            _get_next_run_time(datetime.fromisoformat(due_time).time()),
            server,
            database,
            _format_time(datetime.now()),
        )
        return self._database.execute(query, row).rowcount > 0

    def close(self) -> None:
        self._database.close()


def _get_next_run_time(time_of_day: time) -> str:
    now = datetime.now()
    today = datetime.combine(now, time_of_day)
    return _format_time(today if today > now else today + timedelta(days=1))


def _format_time(value: datetime) -> str:
    return value.isoformat(" ", "seconds")

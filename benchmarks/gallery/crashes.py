"""Durability under SIGKILL during enrolment, bundle migration and master key rotation.

It runs on SQLite and on a temporary PostgreSQL server, which it starts.
"""

import tempfile
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

from crash_injection import kill_repeatedly, write_twin_bundle
from postgres import Postgres

from benchmarks.common.arguments import add_count_argument
from benchmarks.common.tables import Rows, print_table
from faceroute.bundle.files import read_bundle

OPERATIONS = ("enrol", "move", "rotate")
#: The heading of each counter that `kill_repeatedly` returns.
COUNTER_HEADINGS = {
    "kills": "Kills",
    "acknowledged": "Acknowledged writes, all kept",
    "unacknowledged": "Stored but not acknowledged",
    "unfinished": "Interrupted and resumed",
}


def add_arguments(parser: ArgumentParser) -> None:
    add_count_argument(parser, "--kills", 50, "kills for each operation and database")


def run_benchmark(arguments: Namespace) -> None:
    print_table("A lost write or a partially stored subject aborts the run.", build_crash_table(arguments.kills))


def build_crash_table(kill_count: int) -> Rows:
    yield ["Database", "During", *COUNTER_HEADINGS.values()]
    with tempfile.TemporaryDirectory() as directory, closing(Postgres()) as server:
        bundles = ("default", "offline", write_twin_bundle(read_bundle("offline"), Path(directory, "twin")))
        for operation in OPERATIONS:
            databases = {"SQLite": f"{directory}/{operation}", "PostgreSQL": server.create_database()}
            for engine, database in databases.items():
                counters = kill_repeatedly(database, operation, bundles, kill_count)
                yield [engine, operation, *(str(counters[name]) for name in COUNTER_HEADINGS)]

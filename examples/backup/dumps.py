"""List and dump a PostgreSQL server's databases. libpq reads passwords from ~/.pgpass, so this code sees none."""

import os
import subprocess
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import psycopg
from psycopg.conninfo import make_conninfo
from pydantic import BaseModel


class DumpFailed(Exception):
    """A database could not be dumped."""


class Server(BaseModel, extra="forbid"):
    """The connection settings of a PostgreSQL server."""

    host: str
    port: int = 5432
    user: str

    def list_databases(self) -> list[str]:
        """Return the names of the databases that accept connections, sorted."""
        with psycopg.connect(self._build_connection_string("postgres")) as connection:
            query = "SELECT datname FROM pg_database WHERE datallowconn AND NOT datistemplate ORDER BY datname"
            return [name for (name,) in connection.execute(query)]

    def dump_database(self, database: str, output_directory: Path) -> Path:
        """Write a `pg_restore` archive atomically into `output_directory`. Return its path, or raise `DumpFailed`."""
        output_directory.mkdir(exist_ok=True)
        archive = output_directory / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{quote(database, safe='')}.dump"
        command = ["pg_dump", "--format=custom", "--compress=6", "--no-password", "--lock-wait-timeout=10min"]
        with (
            tempfile.TemporaryDirectory(".partial", dir=output_directory) as temporary_directory,
            Path(temporary_directory, "partial").open("wb") as file,
        ):
            process = subprocess.run(
                [*command, f"--dbname={self._build_connection_string(database)}"], stdout=file, stderr=subprocess.PIPE
            )
            if process.returncode:
                raise DumpFailed(
                    process.stderr.decode(errors="replace") or f"pg_dump exited with status {process.returncode}"
                )
            os.fsync(file.fileno())
            return Path(file.name).rename(archive)

    def _build_connection_string(self, database: str) -> str:
        # libpq would parse an unquoted database name such as "host=other" as a connection string.
        return make_conninfo(**self.model_dump(), dbname=database, connect_timeout=20)

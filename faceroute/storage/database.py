"""Open a database, and run units of work on it.

The engine is in autocommit mode, and a backend begins each transaction explicitly. A single read then costs one
statement, and the settings of a transaction take no further round trip. Like a `PrecompiledStatement`, and for the
same reason, BEGIN and COMMIT go directly to the driver. The pool rolls back whatever was not committed.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, Engine, QueuePool, create_engine, exc, make_url

from faceroute.errors import InvalidConfig, StorageUnavailable
from faceroute.runtime.files import get_state_directory, stage_atomic_write
from faceroute.storage.migrations import read_schema_version, upgrade_schema
from faceroute.storage.repository import Repository
from faceroute.storage.schema import SCHEMA_VERSION

#: A URL, or the path of an SQLite file. None means `FACEROUTE_DATABASE_URL`, or else the file in `FACEROUTE_HOME`.
Location = str | os.PathLike[str] | None

DEFAULT_FILE_NAME = "faceroute.sqlite"
FORMAT_1_FILE_NAME = "ledger.sqlite"
POSTGRESQL_URL_FORMAT = "postgresql://USER:PASSWORD@HOST:PORT/NAME"
MIN_SQLITE_VERSION = (3, 30)
BUSY_TIMEOUT_SECONDS = 10
CHECKPOINT_BYTES = 4 * 2**20
MIN_FREE_BYTES = 4 * 2**20
#: SQLite has one writer at a time, so a job of many transactions pauses between them to let decisions be stored.
BATCH_PAUSE_SECONDS = 0.02
ENGINE_OPTIONS = {"isolation_level": "AUTOCOMMIT", "hide_parameters": True}


class Database:
    """An SQLite or PostgreSQL database. Threads may share one; each process opens its own.

    Every database error is raised as `StorageUnavailable`. A transaction commits unless its block raises.
    """

    def __init__(self, location: Location = None) -> None:
        """Open the database at `location`, and create or migrate its schema.

        Raises `InvalidConfig` for an invalid `location`, and `StorageUnavailable` if it cannot be opened.
        """
        self._backend = _create_backend(location)
        self._driver_error: type[Exception] = self._backend.engine.dialect.loaded_dbapi.Error
        #: The SQLite file, or None for PostgreSQL.
        self.path = self._backend.path
        #: The string with which another process opens the same database. It can contain a password.
        self.location = self._backend.location
        with self.connect() as repository:
            is_current = read_schema_version(repository.connection) == SCHEMA_VERSION
        if not is_current:
            with self.begin_exclusive_transaction() as repository:
                upgrade_schema(repository.connection)

    @contextmanager
    def connect(self) -> Iterator[Repository]:
        """Yield a repository outside any transaction, so that each statement sees the latest state."""
        self._backend.check_available()
        try:
            with self._backend.engine.connect() as connection:
                try:
                    yield Repository(connection)
                except self._driver_error:
                    # SQLAlchemy has not seen this error, and does not know whether the connection still works.
                    connection.invalidate()
                    raise
        except (exc.DBAPIError, exc.TimeoutError, self._driver_error) as error:
            cause = getattr(error, "orig", error)
            raise StorageUnavailable(f"the database cannot be used: {self._backend.describe_error(cause)}") from error

    @contextmanager
    def begin_snapshot(self, long_running: bool = False) -> Iterator[Repository]:
        """Yield a repository whose reads all see one state. `long_running` extends PostgreSQL's timeouts."""
        with self.connect() as repository:
            self._backend.begin_snapshot(repository.connection, long_running)
            yield repository

    @contextmanager
    def begin_transaction(self, durable: bool = True, long_running: bool = False) -> Iterator[Repository]:
        """Yield a repository in a write transaction. `long_running` extends PostgreSQL's timeouts.

        Without `durable`, SQLite does not wait for the disk, so a power failure can undo the commit.
        """
        with self.connect() as repository:
            self._backend.begin_transaction(repository.connection, durable, long_running)
            yield repository
            repository.connection.connection.commit()
        self._backend.complete_commit()

    @contextmanager
    def begin_exclusive_transaction(self) -> Iterator[Repository]:
        """Yield a repository in a transaction that no other exclusive one overlaps, for when no row can be locked."""
        with self.begin_transaction(long_running=True) as repository:
            self._backend.lock_database(repository.connection)
            yield repository

    def truncate_wal(self) -> None:
        """Empty SQLite's write-ahead log, which still holds the old pages of deleted rows."""
        with self.connect() as repository:
            self._backend.truncate_wal(repository.connection)

    def check_integrity(self, full: bool = True) -> list[str]:
        """Return up to three errors in the structure of SQLite's file. Without `full`, indexes are not checked."""
        with self.connect() as repository:
            return self._backend.check_integrity(repository.connection, full)

    def check_free_space(self) -> None:
        """Raise `StorageUnavailable` if SQLite's disk is nearly full. Writes succeed until its log is full too."""
        if self.path and shutil.disk_usage(self.path.parent).free < MIN_FREE_BYTES:
            raise StorageUnavailable(f"the disk of {self.path} is full")

    def close(self) -> None:
        """Close the idle connections."""
        self._backend.engine.dispose()


class Backend:
    """What differs between database systems apart from SQL. Only the two `begin_` methods must be overridden."""

    engine: Engine
    location: str
    path: Path | None = None

    def begin_snapshot(self, connection: Connection, long_running: bool) -> None:
        raise NotImplementedError

    def begin_transaction(self, connection: Connection, durable: bool, long_running: bool) -> None:
        raise NotImplementedError

    def lock_database(self, connection: Connection) -> None:
        """Make the current write transaction exclusive."""

    def check_available(self) -> None:
        """Raise `StorageUnavailable` if no connection may be used."""

    def complete_commit(self) -> None:
        """Run after each write transaction."""

    def truncate_wal(self, connection: Connection) -> None:
        """Remove deleted rows from the write-ahead log, if the client controls it."""

    def check_integrity(self, connection: Connection, full: bool) -> list[str]:
        return []

    def describe_error(self, error: BaseException) -> str:
        """Return the first line of the driver's message. Further lines can quote values."""
        return str(error).partition("\n")[0]


class SqliteBackend(Backend):
    """An SQLite file in WAL mode, which overwrites deleted content."""

    path: Path

    def __init__(self, path: Path) -> None:
        if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
            raise StorageUnavailable(f"SQLite {sqlite3.sqlite_version} is too old; use 3.30 or later, or PostgreSQL")
        self.path = path
        self.location = str(path)
        with suppress(OSError):  # The file exists, or else SQLite reports the cause.
            path.touch(0o600, exist_ok=False)
        self._file_id = _get_file_id(self.location)
        # A `pool_size` of 0 is unlimited: each concurrent thread gets a connection.
        self.engine = create_engine(
            "sqlite://",
            paramstyle="named",
            creator=self._connect,
            poolclass=QueuePool,
            pool_size=0,
            pool_use_lifo=True,
            **ENGINE_OPTIONS,
        )

    def begin_snapshot(self, connection: Connection, long_running: bool) -> None:
        connection.connection.execute("BEGIN")

    def begin_transaction(self, connection: Connection, durable: bool, long_running: bool) -> None:
        synchronous = "FULL" if durable else "NORMAL"
        if connection.info.get("synchronous") != synchronous:
            connection.connection.execute(f"PRAGMA synchronous = {synchronous}")
            connection.info["synchronous"] = synchronous
        connection.connection.execute("BEGIN IMMEDIATE")

    def check_available(self) -> None:
        """Open connections would continue to write to a deleted file, and those writes would be lost."""
        if self._file_id and _get_file_id(self.location) != self._file_id:
            raise StorageUnavailable(f"{self.path} was deleted or replaced while it was open; restart the program")

    def complete_commit(self) -> None:
        """Check that the commit went to the files at `path`, and checkpoint the write-ahead log if it is large.

        Before version 3.51.3, SQLite can lose a transaction that commits just as a checkpoint starts (the WAL-reset
        bug). So automatic checkpoints are off, and this one runs under the writer's lock.
        """
        self.check_available()
        try:
            wal_bytes = os.stat(f"{self.location}-wal").st_size
        except OSError as error:
            with suppress(exc.DBAPIError), self.engine.connect() as connection:
                # Not every file system supports a write-ahead log.
                if connection.exec_driver_sql("PRAGMA journal_mode").scalar() != "wal":
                    return
            raise StorageUnavailable(f"{self.path}-wal was deleted while it was open; restart the program") from error
        if wal_bytes > CHECKPOINT_BYTES:
            with suppress(exc.DBAPIError), self.engine.connect() as writer, self.engine.connect() as checkpointer:
                writer.exec_driver_sql("BEGIN IMMEDIATE")
                checkpointer.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()

    def truncate_wal(self, connection: Connection) -> None:
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        # SQLite waits for readers and writers, but not for another checkpoint.
        while connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy:
            if time.monotonic() > deadline:
                raise StorageUnavailable(
                    "a long read, such as a backup, keeps deleted rows in SQLite's write-ahead log; try again"
                )
            time.sleep(0.01)

    def check_integrity(self, connection: Connection, full: bool) -> list[str]:
        result = connection.exec_driver_sql("PRAGMA integrity_check(3)" if full else "PRAGMA quick_check(3)")
        return [message for message in result.scalars() if message != "ok"]

    def describe_error(self, error: BaseException) -> str:
        message = super().describe_error(error)
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
            message += f" ({self.path}); set FACEROUTE_HOME to a writable directory, or set FACEROUTE_DATABASE_URL"
        return message

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
        connection.executescript(
            "PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; "
            f"PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = {CHECKPOINT_BYTES}"
        )
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            # This statement does not wait for a lock. The connection that holds the lock is making the same change.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
        return connection


def _get_file_id(path: str) -> tuple[int, int] | None:
    """Return the device and the inode of `path`, or None if it does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _create_backend(location: Location) -> Backend:
    address = os.fspath(location or os.environ.get("FACEROUTE_DATABASE_URL", "").strip() or _prepare_default_file())
    if "://" not in address:
        return SqliteBackend(Path(address).expanduser().absolute())
    system = address.partition("://")[0].partition("+")[0]
    if system in ("postgresql", "postgres"):
        from faceroute.storage.postgresql import PostgresBackend  # psycopg is slow to import.

        return PostgresBackend(address)
    with suppress(exc.ArgumentError, ValueError):
        path = make_url(address).database
        if system == "sqlite" and path:
            return _create_backend(path)
    # The URL can contain a password, so the message does not quote it.
    raise InvalidConfig(f"database must be a path, sqlite:///PATH or {POSTGRESQL_URL_FORMAT}")


def _prepare_default_file() -> Path:
    """Return the path of the default SQLite file. It starts as a copy of the ledger of release 0.1, if one exists."""
    path = get_state_directory() / DEFAULT_FILE_NAME
    ledger_path = path.with_name(FORMAT_1_FILE_NAME)
    if ledger_path.exists() and not path.exists():
        try:
            with (
                stage_atomic_write(path, replace=False) as temporary_path,
                closing(sqlite3.connect(ledger_path)) as ledger,
            ):
                temporary_path.touch(0o600)
                ledger.execute("VACUUM INTO ?", (str(temporary_path),))
        except (sqlite3.Error, OSError) as error:
            raise StorageUnavailable(f"{ledger_path} cannot be copied to {path}: {error}") from error
    return path

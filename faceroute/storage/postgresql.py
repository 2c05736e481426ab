"""The PostgreSQL backend. It connects directly or through PgBouncer, and detects a server that stops responding."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any, cast

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, Connection, create_engine, event, exc, func, make_url, select

from faceroute.errors import InvalidConfig
from faceroute.storage.database import ENGINE_OPTIONS, POSTGRESQL_URL_FORMAT, Backend

#: The default timeouts for a lock, and for the response to a statement from a server that is responsive.
LOCK_TIMEOUT_SECONDS = 3
STATEMENT_TIMEOUT_SECONDS = 60
#: Both timeouts during a migration, a backup, a restore or a scan of the ledger.
LONG_RUNNING_TIMEOUT_SECONDS = 3600
#: While a statement gives no response, the server gets a health check at this interval, on a second connection.
HEALTH_CHECK_INTERVAL_SECONDS = 2
HEALTH_CHECK_TIMEOUT_SECONDS = 3
SELECT_LOCK_WAIT = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND wait_event_type = 'Lock'"
# PgBouncer refuses settings at connection time, and may give each transaction another server connection. So each
# transaction makes its own settings.
BEGIN = """
    BEGIN ISOLATION LEVEL {isolation_level};
    SET LOCAL lock_timeout = '{lock_timeout_seconds}s'; SET LOCAL idle_in_transaction_session_timeout = '60s'
"""
#: The key of the advisory lock that exclusive transactions take. Every release must use the same one.
ADVISORY_LOCK_KEY = int.from_bytes(b"faceroot")
CONNECTION_DEFAULTS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "10",
    "client_encoding": "utf8",
}
POOL_OPTIONS = {"pool_size": 3, "max_overflow": 3, "pool_timeout": 4, "pool_use_lifo": True, "pool_pre_ping": True}


class PostgresBackend(Backend):
    """A PostgreSQL database. An invalid `address` raises `InvalidConfig`."""

    def __init__(self, address: str) -> None:
        url = _parse_url(address)
        self.location = url.render_as_string(hide_password=False)
        url = url.set(drivername="postgresql+psycopg", query={**CONNECTION_DEFAULTS, **url.query})
        self.engine = create_engine(url, **POOL_OPTIONS, **ENGINE_OPTIONS)
        event.listen(self.engine, "do_connect", _open_connection)
        event.listen(self.engine, "checkin", _reset_timeouts)

    def begin_snapshot(self, connection: Connection, long_running: bool) -> None:
        _begin_transaction(connection, "REPEATABLE READ", long_running)

    def begin_transaction(self, connection: Connection, durable: bool, long_running: bool) -> None:
        # The counts of failed attempts rely on this isolation level, whatever the server's default is.
        _begin_transaction(connection, "READ COMMITTED", long_running)

    def lock_database(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(ADVISORY_LOCK_KEY)))


class ResponseTimeout(psycopg.OperationalError):
    """The client stopped waiting for the response to a statement."""


class WatchedConnection(psycopg.Connection[Any]):
    """A connection that distinguishes a slow statement from a frozen server.

    A frozen server still acknowledges packets and enforces no timeout of its own, but it fails a health check.
    """

    #: None on the connection of a health check itself.
    open_health_check_connection: Callable[[], "WatchedConnection"] | None = None
    _statement_timeout_seconds: float = STATEMENT_TIMEOUT_SECONDS
    _lock_timeout_seconds: float = LOCK_TIMEOUT_SECONDS

    def set_timeouts(self, statement_seconds: float, lock_seconds: float) -> None:
        """Set how long to wait for a response from a responsive server, and how much of that for a lock."""
        self._statement_timeout_seconds = statement_seconds
        self._lock_timeout_seconds = lock_seconds

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._enforce_timeouts(gen), *arguments, **options)

    def _enforce_timeouts(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        responded_at = checked_at = time.monotonic()
        try:
            awaited_event = next(steps)
            while True:
                ready_event = yield awaited_event
                if ready_event:
                    responded_at = checked_at = time.monotonic()
                elif time.monotonic() - checked_at > HEALTH_CHECK_INTERVAL_SECONDS:
                    self._check_timeouts(time.monotonic() - responded_at)
                    checked_at = time.monotonic()
                awaited_event = steps.send(ready_event)
        except StopIteration as stop:
            return stop.value
        except ResponseTimeout:
            self.pgconn.finish()
            raise

    def _check_timeouts(self, elapsed_seconds: float) -> None:
        """Raise `ResponseTimeout` unless the statement may continue after `elapsed_seconds` with no response."""
        if elapsed_seconds > self._statement_timeout_seconds:
            raise ResponseTimeout(f"a statement exceeded the timeout of {self._statement_timeout_seconds:g} s")
        if self.open_health_check_connection is None:
            raise ResponseTimeout("the server did not respond to a health check")
        try:
            with closing(self.open_health_check_connection()) as connection:
                is_blocked = connection.execute(SELECT_LOCK_WAIT, [self.pgconn.backend_pid]).fetchone()
        except (psycopg.errors.ConnectionTimeout, ResponseTimeout) as error:
            raise ResponseTimeout("the server responds neither to a statement nor to a health check") from error
        except psycopg.Error:
            return  # An error response, such as to one connection too many, comes from a server that is not frozen.
        # Outside a transaction, the server has no lock timeout.
        if is_blocked and elapsed_seconds > self._lock_timeout_seconds:
            raise ResponseTimeout(f"a statement exceeded the lock timeout of {self._lock_timeout_seconds:g} s")


def _parse_url(address: str) -> URL:
    scheme, _, remainder = address.partition(":")
    try:
        try:
            return make_url(address)
        except ValueError:  # Several hosts with their ports, which only libpq can parse.
            settings = {name: str(value) for name, value in conninfo_to_dict(f"postgresql:{remainder}").items()}
            if not settings.get("port", "").replace(",", "0").isdecimal():
                raise
            return URL.create(scheme, query=settings)
    except (exc.ArgumentError, psycopg.Error, ValueError):
        # The URL can contain a password, so the message does not quote it.
        raise InvalidConfig(f"the database URL must have the format {POSTGRESQL_URL_FORMAT}") from None


def _open_connection(dialect: Any, record: Any, arguments: Any, settings: Any) -> WatchedConnection:
    # A prepared statement belongs to one server connection, and PgBouncer may use another for the next transaction.
    connect = partial(WatchedConnection.connect, *arguments, **settings, prepare_threshold=None)
    connection = connect()
    connection.open_health_check_connection = partial(
        connect, autocommit=True, connect_timeout=HEALTH_CHECK_TIMEOUT_SECONDS
    )
    return connection


def _reset_timeouts(connection: WatchedConnection | None, record: Any) -> None:
    if connection:
        connection.set_timeouts(STATEMENT_TIMEOUT_SECONDS, LOCK_TIMEOUT_SECONDS)


def _begin_transaction(connection: Connection, isolation_level: str, long_running: bool) -> None:
    lock_timeout_seconds = LOCK_TIMEOUT_SECONDS
    if long_running:
        lock_timeout_seconds = LONG_RUNNING_TIMEOUT_SECONDS
        driver_connection = cast(WatchedConnection, connection.connection.dbapi_connection)
        driver_connection.set_timeouts(LONG_RUNNING_TIMEOUT_SECONDS, lock_timeout_seconds)
    connection.connection.execute(
        BEGIN.format(isolation_level=isolation_level, lock_timeout_seconds=lock_timeout_seconds)
    )

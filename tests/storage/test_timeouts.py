"""PostgreSQL's timeouts distinguish a slow statement from a blocked one and from a frozen server."""

from contextlib import closing

import pytest
from databases import execute_sql
from postgres import PGBOUNCER
from support import skip_unavailable

from faceroute import errors
from faceroute.storage import postgresql
from faceroute.storage.database import Database

SLOW_QUERY = "SELECT 1 FROM pg_sleep(1)"


@pytest.fixture
def connected_database(postgres):
    with closing(Database(postgres)) as database:
        yield database


def test_a_slow_statement_completes(connected_database):
    assert execute_sql(connected_database, "SELECT 1 FROM pg_sleep(4.5)") == [(1,)]


def test_a_slow_statement_completes_through_pgbouncer(postgres, postgres_server):
    if not PGBOUNCER:
        skip_unavailable("PgBouncer is not installed")
    with postgres_server.start_pgbouncer(postgres) as url, closing(Database(url)) as database:
        assert execute_sql(database, "SELECT 1 FROM pg_sleep(2.5)") == [(1,)]


def test_only_a_long_running_operation_may_exceed_the_statement_timeout(connected_database, monkeypatch):
    monkeypatch.setattr(postgresql, "HEALTH_CHECK_INTERVAL_SECONDS", 0.4)
    monkeypatch.setattr(postgresql, "STATEMENT_TIMEOUT_SECONDS", 0.3)
    with connected_database.begin_snapshot(long_running=True) as repository:
        assert repository.connection.exec_driver_sql(SLOW_QUERY).scalar() == 1
    with pytest.raises(errors.StorageUnavailable, match="timeout"):
        execute_sql(connected_database, SLOW_QUERY)


def test_a_read_does_not_wait_indefinitely_for_a_table_lock(connected_database):
    with connected_database.begin_transaction() as repository:
        repository.connection.exec_driver_sql("LOCK TABLE faceroute_subjects")
        with pytest.raises(errors.StorageUnavailable, match="lock timeout"):
            execute_sql(connected_database, "SELECT number FROM faceroute_subjects")


def test_a_long_running_operation_detects_a_frozen_server(connected_database, postgres_server):
    with (
        pytest.raises(errors.StorageUnavailable, match="health check"),
        connected_database.begin_snapshot(long_running=True) as repository,
        postgres_server.freeze_server(),
    ):
        repository.count_subjects()

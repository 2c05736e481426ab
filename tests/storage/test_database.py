"""Opening a database, and the guarantees of its transactions."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from databases import execute_sql

from faceroute import errors
from faceroute.storage.database import CHECKPOINT_BYTES, Database
from faceroute.storage.repository.gallery import BundleRow

BUNDLE_ROW = BundleRow("fingerprint", "name")


@pytest.fixture
def opened_database(database):
    with closing(Database(database)) as opened:
        yield opened


@pytest.fixture
def sqlite_database(tmp_path):
    with closing(Database(tmp_path / "database.sqlite")) as opened:
        yield opened


def test_a_transaction_that_raises_is_rolled_back(opened_database):
    with pytest.raises(InterruptedError), opened_database.begin_transaction() as repository:
        repository.insert_bundle(BUNDLE_ROW, b"")
        raise InterruptedError
    with opened_database.connect() as repository:
        assert repository.get_bundles() == {}


def test_a_transaction_of_precompiled_statements_is_rolled_back(opened_database):
    with pytest.raises(InterruptedError), opened_database.begin_transaction() as repository:
        repository.insert_event("restored", None)
        raise InterruptedError
    with opened_database.begin_transaction() as repository:
        assert repository.list_events(["restored"]) == []


def test_a_failed_commit_releases_the_write_lock(sqlite_database):
    with (
        pytest.raises(errors.StorageUnavailable, match="FOREIGN KEY"),
        sqlite_database.begin_transaction() as repository,
    ):
        repository.connection.exec_driver_sql("PRAGMA defer_foreign_keys = ON")
        repository.insert_crops(1, 0, [b"of no subject"])
    with sqlite_database.begin_transaction() as repository:
        assert repository.list_crops(1) == []


def test_a_snapshot_does_not_see_a_later_commit(opened_database):
    with opened_database.begin_snapshot() as snapshot:
        assert snapshot.get_bundles() == {}
        with opened_database.begin_transaction() as repository:
            repository.insert_bundle(BUNDLE_ROW, b"")
        assert snapshot.get_bundles() == {}


def test_an_error_does_not_quote_the_parameters(opened_database):
    with pytest.raises(errors.StorageUnavailable) as raised, opened_database.begin_transaction() as repository:
        for _ in range(2):
            repository.insert_bundle(BundleRow("fingerprint", "confidential"), b"")
    assert "confidential" not in f"{raised.value} {raised.value.__cause__}"


def test_each_transaction_has_the_requested_durability(sqlite_database):
    levels = []
    for durable in (True, False, False, True):
        with sqlite_database.begin_transaction(durable) as repository:
            levels.append(repository.connection.exec_driver_sql("PRAGMA synchronous").scalar())
    assert levels == [2, 1, 1, 2]  # FULL is 2, and NORMAL is 1.


def test_a_large_write_ahead_log_is_checkpointed(sqlite_database):
    with sqlite_database.begin_transaction() as repository:
        repository.insert_bundle(BUNDLE_ROW, bytes(2 * CHECKPOINT_BYTES))
    assert sqlite_database.path.stat().st_size > 2 * CHECKPOINT_BYTES


def test_a_commit_to_a_deleted_write_ahead_log_is_an_error(sqlite_database):
    sqlite_database.path.with_name("database.sqlite-wal").unlink()
    with (
        pytest.raises(errors.StorageUnavailable, match="wal was deleted"),
        sqlite_database.begin_transaction() as repository,
    ):
        repository.insert_bundle(BUNDLE_ROW, b"")


def test_a_newer_format_is_refused(opened_database):
    execute_sql(opened_database, "UPDATE faceroute_format SET version_num = '99'")
    with pytest.raises(errors.StorageUnavailable, match="upgrade"):
        Database(opened_database.location)


def test_an_outdated_sqlite_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    with pytest.raises(errors.Error, match="SQLite"):
        Database(tmp_path / "database.sqlite")


@pytest.mark.parametrize("url", ["mysql://me:secret@/db", "postgresql://me:secret@:port/db", "sqlite://"])
def test_an_invalid_url_is_refused_without_quoting_its_password(url):
    with pytest.raises(errors.InvalidConfig) as raised:
        Database(url)
    assert "secret" not in str(raised.value)


def test_an_sqlite_ledger_imports_no_module_that_it_does_not_need(tmp_path):
    program = (
        "import sys, faceroute; faceroute.Ledger(sys.argv[1]).suspend_route('bundle', 'route', 'reason'); "
        "print(*{'alembic', 'cryptography', 'psycopg', 'sqlalchemy.dialects.postgresql'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "ledger.sqlite"], text=True)
    assert output.split() == []

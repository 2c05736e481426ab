"""A new database and a migrated one have the same schema, and neither touches a host application's tables."""

import re
import shutil
import sqlite3
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from databases import execute_sql
from support import RELEASED_DIRECTORY, get_photo_path

import faceroute
from faceroute.gallery.backup import backup, restore
from faceroute.storage import schema
from faceroute.storage.database import Database
from faceroute.storage.route_summary import summarize_ledger

FORMAT_1 = """
PRAGMA journal_mode = WAL;
CREATE TABLE decisions (
    id TEXT NOT NULL UNIQUE, time REAL NOT NULL, bundle TEXT NOT NULL, fmr REAL NOT NULL,
    decision TEXT NOT NULL, route TEXT, llr REAL, milliseconds REAL NOT NULL,
    reasons TEXT NOT NULL, quality TEXT NOT NULL, steps TEXT NOT NULL,
    same_person INTEGER, recheck_agreed INTEGER
);
CREATE INDEX rechecked ON decisions (bundle, route, time) WHERE recheck_agreed IS NOT NULL;
CREATE TABLE suspensions (
    bundle TEXT NOT NULL, route TEXT NOT NULL, time REAL NOT NULL, reason TEXT, PRIMARY KEY (bundle, route)
);
PRAGMA user_version = 1;
INSERT INTO decisions VALUES ('one', 5.5, 'b', 0.001, 'match', 'tiny', 3.5, 4.0, '[]', '{}', '[]', 1, 1);
INSERT INTO decisions VALUES ('two', 6.5, 'b', 0.001, 'retake', NULL, NULL, 2.0, '["why"]', 'null', '[]', NULL, NULL);
INSERT INTO suspensions VALUES ('b', 'lda', 1.0, 'overturned');
"""
#: Each released database, by kind and format.
RELEASED_DATABASES = [
    ("sqlite", 1),
    ("sqlite", 2),
    ("sqlite", 3),
    ("sqlite", 4),
    ("sqlite", 5),
    ("postgres", 3),
    ("postgres", 5),
]


def run_script(location, script):
    """Run `script` without opening the database through faceroute."""
    if "://" in location:
        with psycopg.connect(location) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(script)


def read_release_file(version, name):
    with tarfile.open(RELEASED_DIRECTORY / f"release-{version}.tar.xz") as archive:
        return archive.extractfile(f"./{name}").read()


def create_host_tables(location, names):
    for name in names:
        run_script(location, f"CREATE TABLE {name} (id INTEGER PRIMARY KEY); INSERT INTO {name} VALUES (7)")


def assert_host_tables_unchanged(database, names):
    for name in names:
        assert execute_sql(database, f"SELECT * FROM {name}") == [(7,)]


def describe_column(column, dialect_name):
    # Format 1 declared REAL for DOUBLE, which SQLite treats alike.
    column_type = str(column["type"]).replace("REAL", "DOUBLE") if dialect_name == "sqlite" else str(column["type"])
    return column["name"], column_type, column["nullable"], column["default"]


def describe_index(index):
    conditions = [
        re.sub(r"\s", "", str(value)) for value in index.get("dialect_options", {}).values() if value is not None
    ]
    return index["name"], index["column_names"], bool(index["unique"]), conditions


def describe_schema(location):
    """Open the database at `location`, and return the definition of each table."""
    with closing(Database(location)) as database, database.connect() as repository:
        inspector = sa.inspect(repository.connection)
        return {
            table: {
                "columns": [describe_column(column, inspector.dialect.name) for column in inspector.get_columns(table)],
                "indexes": sorted(map(describe_index, inspector.get_indexes(table))),
                "primary key": inspector.get_pk_constraint(table),
                "unique": sorted(map(str, inspector.get_unique_constraints(table))),
                "foreign keys": sorted(map(str, inspector.get_foreign_keys(table))),
            }
            for table in inspector.get_table_names()
        }


@pytest.fixture
def create_location(request, tmp_path):
    def create_empty_database(kind, name):
        if kind == "postgres":
            return request.getfixturevalue("postgres_server").create_database()
        return str(tmp_path / name)

    return create_empty_database


@pytest.fixture
def create_released_database(create_location, tmp_path):
    def create_database(kind, format_number):
        location = create_location(kind, "released.sqlite")
        if kind == "postgres":
            version = {3: "0.3.0", 5: "0.6.0"}[format_number]
            run_script(location, read_release_file(version, "postgresql/gallery.sql").decode())
        elif format_number == 1:
            run_script(location, FORMAT_1)
        elif format_number == 5:
            (tmp_path / "released.sqlite").write_bytes(read_release_file("0.6.0", "sqlite/gallery.sqlite"))
        else:
            shutil.copyfile(RELEASED_DIRECTORY / f"database-{format_number}.sqlite", location)
        return location

    return create_database


@pytest.mark.parametrize(("kind", "format_number"), RELEASED_DATABASES)
def test_a_migrated_schema_equals_a_new_one(create_released_database, create_location, kind, format_number):
    migrated = describe_schema(create_released_database(kind, format_number))
    assert migrated == describe_schema(create_location(kind, "new.sqlite"))


def test_every_table_and_index_has_the_prefix(database):
    tables = describe_schema(database)
    index_names = [index[0] for table in tables.values() for index in table["indexes"]]
    assert tables.keys() == schema.metadata.tables.keys()
    assert all(name.startswith("faceroute_") for name in [*tables, *index_names])


def test_concurrent_first_openings_create_the_schema_once(database):
    with ThreadPoolExecutor(3) as pool:
        for opened in list(pool.map(Database, [database] * 3)):
            assert execute_sql(opened, "SELECT * FROM faceroute_format") == [(schema.SCHEMA_VERSION,)]
            opened.close()


def test_a_gallery_leaves_the_tables_of_a_host_application_unchanged(database, tmp_path):
    host_tables = ["api_keys", "decisions", "subjects", "suspensions"]
    create_host_tables(database, host_tables)
    with faceroute.open_gallery(database, "offline") as gallery:
        gallery.keys.create("door", "verify")
        gallery.enrol("ada", get_photo_path(5))
        assert gallery.verify(get_photo_path(5, 2), "ada")
        backup(tmp_path / "backup", database)
        gallery.erase("ada")
        restore(tmp_path / "backup", database, replace=True)
        assert_host_tables_unchanged(gallery.ledger.database, host_tables)


@pytest.mark.parametrize(
    ("kind", "format_number", "host_tables"),
    [
        ("sqlite", 1, ["api_keys", "subjects", "challenges"]),
        ("sqlite", 3, ["challenges", "site", "revoked_keys"]),
        ("postgres", 3, ["challenges", "site", "revoked_keys"]),
    ],
)
def test_a_migration_leaves_the_tables_of_a_host_application_unchanged(
    create_released_database, kind, format_number, host_tables
):
    location = create_released_database(kind, format_number)
    create_host_tables(location, host_tables)
    with closing(Database(location)) as database:
        assert_host_tables_unchanged(database, host_tables)
        assert execute_sql(database, "SELECT id FROM faceroute_decisions")


@pytest.mark.parametrize("is_path_given", [False, True])
def test_a_format_1_ledger_opens_intact(fresh_home, offline, is_path_given):
    path = fresh_home / "ledger.sqlite"
    # While this connection is open, its rows are only in the write-ahead log.
    with closing(sqlite3.connect(path)) as connection:
        expected_rows = connection.executescript(FORMAT_1).execute("SELECT * FROM decisions").fetchall()
        ledger = faceroute.Ledger(path if is_path_given else None)
    with closing(ledger):
        assert (ledger.path == path) == is_path_given
        assert [row[:13] for row in execute_sql(ledger.database, "SELECT * FROM faceroute_decisions")] == expected_rows
        assert ledger.get_suspensions() == {"lda": "overturned"}
        ledger.record_truth("two", False)
        ledger.record_decision(offline.verify(get_photo_path(5), get_photo_path(5)))
        assert summarize_ledger(ledger).decisions == 3

"""The backup example, against a real service and a real PostgreSQL."""

import os
import runpy
import sqlite3
import subprocess
from contextlib import closing

import psycopg
import pytest
from click.testing import CliRunner
from postgres import find_postgres_binaries
from psycopg import sql
from servers import API_KEY, run_server
from support import BLANK_IMAGE, ROOT, encode_image, get_photo_path

from faceroute.client import Client

EXAMPLE_DIRECTORY = ROOT / "examples/backup"
PASSWORD = "correct-horse-battery"
SPECIAL_CHARACTER_NAME = "host=x ../'$(touch y)\"; é"
ROWS = [(number, "the same words again " * 10) for number in range(2000)]
OPERATOR_OPTIONS = ("--operator", "ada", "--photo", get_photo_path(1, 6))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("service")) as server, Client(server.url, API_KEY) as client:
        for orl_subject, name in ((1, "ada"), (2, "bob")):
            client.enrol(name, [get_photo_path(orl_subject, number) for number in range(1, 6)])
        yield server


@pytest.fixture(scope="module")
def databases(postgres_server):
    """Create three databases, and a role `backup_user` that needs a password and can read all but `locked`."""

    def open_connection(database="postgres"):
        return psycopg.connect(host=str(postgres_server.directory), user="postgres", dbname=database, autocommit=True)

    hba_path = postgres_server.directory / "data/pg_hba.conf"
    hba_path.write_text("local all backup_user scram-sha-256\n" + hba_path.read_text())
    with open_connection() as admin:
        admin.execute(f"SELECT pg_reload_conf(); CREATE ROLE backup_user LOGIN PASSWORD '{PASSWORD}'")
        for name in ("shop", SPECIAL_CHARACTER_NAME, "locked"):
            admin.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
            with open_connection(name) as database:
                database.execute("CREATE TABLE orders (id int, note text)")
                database.execute("INSERT INTO orders SELECT generate_series(0, %s), %s", (len(ROWS) - 1, ROWS[0][1]))
                if name != "locked":
                    database.execute("GRANT SELECT ON orders TO backup_user")


@pytest.fixture
def run_backup(service, databases, postgres_server, tmp_path, monkeypatch):
    (tmp_path / "settings.toml").write_text(
        f'service = "{service.url}"\noperators = ["ada"]\nfolder = "backups"\n'
        f'[servers.main]\nhost = "{postgres_server.directory}"\nuser = "backup_user"\n'
        f'[servers.down]\nhost = "{tmp_path}"\nuser = "backup_user"\n'
    )
    (tmp_path / "pgpass").touch(0o600)
    (tmp_path / "pgpass").write_text(f"*:*:*:backup_user:{PASSWORD}\n")
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "pgpass"))
    monkeypatch.setenv("FACEROUTE_API_KEY", API_KEY)
    monkeypatch.setenv("PATH", str(find_postgres_binaries()), prepend=os.pathsep)
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    main = runpy.run_path(str(EXAMPLE_DIRECTORY / "__main__.py"))["main"]
    original_umask = os.umask(0o022)

    def run_command(*arguments, stdin=None):
        argv = map(str, ("--settings", tmp_path / "settings.toml", *arguments))
        result = CliRunner().invoke(main, list(argv), stdin, catch_exceptions=False)
        assert PASSWORD not in result.output
        return result

    yield run_command
    os.umask(original_umask)


def list_archives(directory):
    return sorted(directory.glob("backups/*/*"))


def edit_settings(directory, old, new):
    settings = directory / "settings.toml"
    settings.write_text(settings.read_text().replace(old, new))


def make_schedules_overdue(directory):
    with closing(sqlite3.connect(directory / "backups/journal.sqlite")) as journal, journal:
        journal.execute("UPDATE schedules SET due = datetime(due, '-3 days')")


@pytest.mark.parametrize("name", ["shop", SPECIAL_CHARACTER_NAME])
def test_an_operators_dump_restores(run_backup, tmp_path, postgres, name):
    result = run_backup("now", "main", name, *OPERATOR_OPTIONS)
    (archive,) = list_archives(tmp_path)
    assert (result.exit_code, result.output) == (0, f"{archive}\n")
    assert archive.stat().st_size < sum(len(note) for _, note in ROWS) / 10
    assert archive.stat().st_mode & 0o077 == 0
    subprocess.run(["pg_restore", "--exit-on-error", "--dbname", postgres, archive], check=True)
    with psycopg.connect(postgres) as restored:
        assert restored.execute("SELECT * FROM orders ORDER BY id").fetchall() == ROWS
    assert archive.name in run_backup("report", *OPERATOR_OPTIONS).output


def test_server_and_database_are_selected_from_lists(run_backup, tmp_path):
    result = run_backup("now", *OPERATOR_OPTIONS, stdin="1\n1\n")
    assert all(name in result.output for name in ("main", "down", "shop", SPECIAL_CHARACTER_NAME))
    assert [archive.name.partition("-")[2][:6] for archive in list_archives(tmp_path)] == ["host%3"]


def test_an_unknown_database_is_rejected(run_backup):
    assert "choose from" in run_backup("now", "main", "dbname=shop", *OPERATOR_OPTIONS).output


def test_every_command_rejects_an_unverified_operator(run_backup, tmp_path, monkeypatch):
    (tmp_path / "blank.png").write_bytes(encode_image(BLANK_IMAGE))
    for operator, photo, expected_text in (
        ("ada", get_photo_path(3), "does not show ada"),
        ("bob", get_photo_path(2, 6), "not an operator"),
        ("ada", tmp_path / "blank.png", "no face"),
        ("ada", tmp_path / "settings.toml", "could not be checked"),
    ):
        for command in (["now", "main", "shop"], ["daily", "main", "shop", "--at", "02:30"], ["report"]):
            result = run_backup(*command, "--operator", operator, "--photo", photo)
            assert result.exit_code == 1 and expected_text in result.output and "shop" not in result.output
    with monkeypatch.context() as patch:
        patch.setenv("FACEROUTE_API_KEY", "not the key")
        assert run_backup("now", "main", "shop", *OPERATOR_OPTIONS).exit_code == 1
    report = run_backup("report", *OPERATOR_OPTIONS).output
    assert report.count("refused") == 13 and "shop" not in report
    assert not list_archives(tmp_path)


def test_a_failure_is_reported_and_leaves_no_file(run_backup, tmp_path):
    assert (
        run_backup("now", "main", "locked", *OPERATOR_OPTIONS).exit_code
        == run_backup("now", "down", "shop", *OPERATOR_OPTIONS).exit_code
        == 1
    )
    (tmp_path / "pgpass").write_text(f"*:*:*:backup_user:{PASSWORD}-mistyped\n")
    assert run_backup("now", "main", "shop", *OPERATOR_OPTIONS).exit_code == 1
    report = run_backup("report", *OPERATOR_OPTIONS).output
    assert all(
        expected_text in report
        for expected_text in ("permission denied", "No such file", "password authentication failed")
    )
    assert not list_archives(tmp_path)


@pytest.fixture
def schedule(run_backup):
    assert run_backup("daily", "main", "shop", "--at", "02:30", *OPERATOR_OPTIONS).exit_code == 0


def test_a_schedule_runs_once_when_it_is_due(run_backup, schedule, tmp_path):
    assert run_backup("due").exit_code == 0
    assert not list_archives(tmp_path)
    make_schedules_overdue(tmp_path)
    assert run_backup("due").exit_code == run_backup("due").exit_code == 0
    assert len(list_archives(tmp_path)) == 1


def test_the_schedule_of_a_removed_operator_fails(run_backup, schedule, tmp_path):
    make_schedules_overdue(tmp_path)
    edit_settings(tmp_path, '["ada"]', '["bob"]')
    assert run_backup("due").exit_code == 1
    edit_settings(tmp_path, '["bob"]', '["ada"]')
    assert "no longer list" in run_backup("report", *OPERATOR_OPTIONS).output
    assert not list_archives(tmp_path)


def test_a_cancelled_schedule_does_not_run(run_backup, schedule, tmp_path):
    make_schedules_overdue(tmp_path)
    assert run_backup("cancel", "main", "shop", *OPERATOR_OPTIONS).exit_code == run_backup("due").exit_code == 0
    assert not list_archives(tmp_path)


def test_a_password_in_the_settings_is_rejected_without_being_shown(run_backup, tmp_path):
    edit_settings(tmp_path, "[servers.down]", f'password = "{PASSWORD}"\n[servers.down]')
    result = run_backup("due")
    assert result.exit_code == 2 and "servers.main.password" in result.output

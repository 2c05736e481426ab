"""Back up PostgreSQL databases, for operators who pass face verification."""

import os
import tomllib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import click
import psycopg
from dumps import DumpFailed, Server
from journal import Journal
from pydantic import BaseModel, Field

import faceroute
from faceroute.cli.output import print_table, printable
from faceroute.client import Client


class Settings(BaseModel, extra="forbid", hide_input_in_errors=True):
    """The contents of settings.toml."""

    service: str
    operators: list[str]
    #: The output directory, for the dumps and the journal.
    folder: Path
    #: A server's name is also the name of its subdirectory.
    servers: dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], Server] = Field(min_length=1)


@dataclass(frozen=True)
class BackupTool:
    """The operations that the commands share."""

    settings: Settings
    journal: Journal

    def get_rejection_reason(self, operator: str, photo: Path, key: str) -> str | None:
        """Return why `operator` is rejected, or None if the service matches `photo` to that subject."""
        if operator not in self.settings.operators:
            return f"{operator} is not an operator"
        try:
            with Client(self.settings.service, key) as client:
                result = client.verify(photo, subject=operator)
        except faceroute.Error as error:
            return f"the face could not be checked: {error}"
        if result:
            return None
        return "; ".join(result.reasons) or f"the photo does not show {operator}"

    def back_up_database(self, operator: str, action: str, server: str, database: str) -> bool:
        """Dump `database`, record the run in the journal, and return whether it succeeded."""
        run_id = self.journal.begin_run(operator, action, server, database)
        try:
            # The operator or the server may have been removed from the settings since the backup was scheduled.
            if operator not in self.settings.operators or server not in self.settings.servers:
                raise DumpFailed(f"the settings no longer list both {operator} and {server}")
            archive = self.settings.servers[server].dump_database(database, self.settings.folder / server)
        except (DumpFailed, OSError) as error:
            self.journal.end_run(run_id, "failed", str(error))
            click.echo(printable(f"{server}, {database}: {' '.join(str(error).split())}"), err=True)
            return False
        self.journal.end_run(run_id, "done", f"{archive.name}, {archive.stat().st_size:,} bytes")
        click.echo(archive)
        return True

    def select_database(self, operator: str, server: str | None, database: str | None) -> tuple[str, str]:
        """Return the validated `server` and `database`, and prompt for either if it is None."""
        server = _select_name("server", list(self.settings.servers), server)
        try:
            databases = self.settings.servers[server].list_databases()
        except psycopg.Error as error:
            self.journal.end_run(self.journal.begin_run(operator, "list", server), "failed", str(error))
            raise click.ClickException(f"{server}: {error}") from error
        return server, _select_name("database", databases, database)


def _select_name(label: str, names: list[str], requested_name: str | None) -> str:
    if requested_name is None:
        rows = [[str(number), name] for number, name in enumerate(names, 1)]
        print_table([["", label.title()], *rows])
        return names[click.prompt("Number", type=click.IntRange(1, len(names))) - 1]
    if requested_name not in names:
        raise click.UsageError(printable(f"there is no {label} {requested_name}; choose from {', '.join(names)}"))
    return requested_name


@click.group(help=__doc__)
@click.option(
    "--settings", "settings_path", type=click.Path(path_type=Path), default=Path(__file__).with_name("settings.toml")
)
@click.pass_context
def main(context: click.Context, settings_path: Path) -> None:
    os.umask(0o077)
    try:
        settings = Settings.model_validate(tomllib.loads(settings_path.read_text("utf-8-sig")))
        settings.folder = settings_path.resolve().parent / settings.folder.expanduser()
        settings.folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise click.UsageError(f"{settings_path}: {error}") from error
    journal = context.with_resource(closing(Journal(settings.folder / "journal.sqlite")))
    context.obj = BackupTool(settings, journal)


def require_face_verification(command: Callable[..., None]) -> click.Command:
    """Register `command` as a subcommand that runs only if the operator passes face verification."""

    @main.command()
    @click.option("--operator", required=True, help="Your subject id.")
    @click.option("--photo", type=click.Path(path_type=Path), required=True, help="A current photo of you.")
    @click.pass_obj
    @wraps(command)
    def run_if_verified(tool: BackupTool, /, operator: str, photo: Path, **options: Any) -> None:
        key = os.environ.get("FACEROUTE_API_KEY")
        if not key:
            raise click.UsageError("set FACEROUTE_API_KEY to a key of the service")
        reason = tool.get_rejection_reason(operator, photo, key)
        if reason is not None:
            tool.journal.end_run(tool.journal.begin_run(operator, command.__name__), "refused", reason)
            raise click.ClickException(printable(f"refused: {reason}"))
        command(tool, operator, **options)

    return run_if_verified


@require_face_verification
@click.argument("server", required=False)
@click.argument("database", required=False)
def now(tool: BackupTool, operator: str, server: str | None, database: str | None) -> None:
    """Back up a database. If SERVER or DATABASE is omitted, select it from a list."""
    if not tool.back_up_database(operator, "now", *tool.select_database(operator, server, database)):
        raise SystemExit(1)


@require_face_verification
@click.argument("server", required=False)
@click.argument("database", required=False)
@click.option("--at", type=click.DateTime(["%H:%M", "%H:%M:%S"]), required=True, metavar="HH:MM", help="Local time.")
def daily(tool: BackupTool, operator: str, server: str | None, database: str | None, at: datetime) -> None:
    """Schedule a daily backup, which the command `due` runs."""
    server, database = tool.select_database(operator, server, database)
    tool.journal.add_schedule(server, database, operator, at.time())
    tool.journal.end_run(tool.journal.begin_run(operator, "daily", server, database), "done", f"at {at.time()}")
    _print_schedules(tool)


@require_face_verification
@click.argument("server")
@click.argument("database")
def cancel(tool: BackupTool, operator: str, server: str, database: str) -> None:
    """Delete a schedule."""
    if not tool.journal.remove_schedule(server, database):
        raise click.UsageError("there is no such schedule; `report` lists them")
    tool.journal.end_run(tool.journal.begin_run(operator, "cancel", server, database), "done")


@require_face_verification
def report(tool: BackupTool, operator: str) -> None:
    """Show runs, errors, rejected operators and schedules."""
    print_table(
        [["Started", "Operator", "Action", "Server", "Database", "Outcome", "Detail"], *tool.journal.list_runs()]
    )
    _print_schedules(tool)


@main.command()
@click.pass_obj
def due(tool: BackupTool) -> None:
    """Run the scheduled backups that are due. Call this from cron."""
    succeeded = [
        tool.back_up_database(operator, "due", server, database)
        for server, database, operator, due_time in tool.journal.list_schedules()
        if tool.journal.claim_schedule(server, database, due_time)
    ]
    if not all(succeeded):
        raise SystemExit(1)


def _print_schedules(tool: BackupTool) -> None:
    print_table([["Server", "Database", "Operator", "Next run"], *tool.journal.list_schedules()], "Schedules")


if __name__ == "__main__":
    main()

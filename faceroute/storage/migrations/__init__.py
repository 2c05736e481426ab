"""Create the schema in a new database, or migrate an earlier format to it with Alembic."""

import threading

from sqlalchemy import Connection, inspect, select

from faceroute.errors import StorageUnavailable
from faceroute.storage import schema

TABLE_PREFIX = "faceroute_"
#: Format 1 has no version table. These columns distinguish its tables from a host application's of the same names.
FORMAT_1_COLUMNS = {
    "decisions": [
        *("id", "time", "bundle", "fmr", "decision", "route", "llr", "milliseconds", "reasons", "quality", "steps"),
        *("same_person", "recheck_agreed"),
    ],
    "suspensions": ["bundle", "route", "time", "reason"],
}

# Alembic keeps the running migration in global variables.
_alembic_lock = threading.Lock()


def read_schema_version(connection: Connection) -> str | None:
    """Return the id of the database's latest migration, or None if it has no version table."""
    if not inspect(connection).has_table(schema.schema_version.name):
        return None
    return connection.scalar(select(schema.schema_version))


def upgrade_schema(connection: Connection) -> None:
    """Bring the database to `SCHEMA_VERSION` in the caller's transaction, which must be exclusive.

    Raises `StorageUnavailable` if the database has a newer format.
    """
    version = read_schema_version(connection)
    if version is None and not _is_format_1(connection):
        _create_schema(connection)
    elif version != schema.SCHEMA_VERSION:
        _run_migrations(connection)


def resolve_table_name(connection: Connection, name: str) -> str:
    """Return the current name of the table that formats 1 to 5 call `name`.

    A migration creates its tables with the prefix, since a host application may use the plain name. Tables that an
    earlier release created lack the prefix until migration 6.
    """
    return TABLE_PREFIX + name if inspect(connection).has_table(TABLE_PREFIX + name) else name


def _is_format_1(connection: Connection) -> bool:
    inspector = inspect(connection)
    return all(
        inspector.has_table(table) and [column["name"] for column in inspector.get_columns(table)] == column_names
        for table, column_names in FORMAT_1_COLUMNS.items()
    )


def _create_schema(connection: Connection) -> None:
    for table in schema.metadata.tables.values():
        for index in table.indexes:
            index.dialect_options[connection.dialect.name]["where"] = index.info.get("where")
    schema.metadata.create_all(connection)
    connection.execute(schema.schema_version.insert(), {"version_num": schema.SCHEMA_VERSION})


def _run_migrations(connection: Connection) -> None:
    # Alembic is slow to import, and a database needs it once.
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "faceroute.storage:migrations")
    try:
        with _alembic_lock:
            command.upgrade(config, "head")
    except CommandError as error:
        raise StorageUnavailable(f"the database has a newer format; upgrade faceroute to read it ({error})") from error

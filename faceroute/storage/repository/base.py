"""What the queries of all aggregates share."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from sqlalchemy import Boolean, Connection, Executable, Insert, Select, Table, Update, select
from sqlalchemy.sql.compiler import SQLCompiler

if TYPE_CHECKING:
    from sqlalchemy.dialects import sqlite

RowType = TypeVar("RowType", bound=NamedTuple)

#: SQLite before 3.32 allows 999 parameters in a statement.
PARAMETER_BATCH_SIZE = 500
STREAM_BATCH_SIZE = 200


class PrecompiledStatement:
    """A statement that is compiled once for each dialect, and runs on the driver's cursor of a pooled connection.

    It is for the statements of every decision. These run between neural networks, which evict the interpreter from the
    CPU's caches. A checkout and one query then take twice as long through `Connection.execute` (0.49 ms against
    0.23 ms), which made a verification 7% slower. It fires no engine event, and converts no type but booleans.
    """

    def __init__(self, statement: Select[Any] | Insert | Update) -> None:
        self._statement = statement
        #: The compiled statement and its constant parameters, by dialect name and parameter names.
        self._compilations: dict[tuple[str, ...], tuple[SQLCompiler, dict[str, Any]]] = {}
        columns = list(statement.selected_columns) if isinstance(statement, Select) else []
        self._boolean_indices = [index for index, column in enumerate(columns) if isinstance(column.type, Boolean)]

    def execute(self, connection: Connection, parameters: Mapping[str, Any]) -> list[list[Any]]:
        """Run the statement and return its rows. In an INSERT or an UPDATE, `parameters` name the columns to set."""
        cache_key = (connection.dialect.name, *parameters)
        if cache_key not in self._compilations:
            compiled = self._statement.compile(connection, column_keys=list(parameters))
            self._compilations[cache_key] = compiled, dict(compiled.params)
        compiled, constants = self._compilations[cache_key]
        cursor = connection.connection.cursor()
        if compiled.post_compile_params:  # A list for IN.
            expanded = compiled.construct_expanded_state(parameters)
            cursor.execute(expanded.statement, expanded.parameters)
        else:
            cursor.execute(compiled.string, {**constants, **parameters})
        rows = [list(row) for row in cursor.fetchall()] if cursor.description else []
        for row in rows:
            for index in self._boolean_indices:
                row[index] = bool(row[index])
        return rows


@dataclass
class Queries:
    """The base class of each aggregate's queries."""

    connection: Connection

    def _fetch_all(self, row_type: type[RowType], query: Executable) -> list[RowType]:
        return [row_type._make(row) for row in self.connection.execute(query).all()]

    def _fetch_first(self, row_type: type[RowType], query: Executable) -> RowType | None:
        row = self.connection.execute(query).first()
        return None if row is None else row_type._make(row)

    def _fetch_precompiled(
        self, row_type: type[RowType], query: PrecompiledStatement, **parameters: Any
    ) -> RowType | None:
        rows = query.execute(self.connection, parameters)
        return row_type._make(rows[0]) if rows else None

    def _has_rows(self, query: Select[Any]) -> bool:
        return self.connection.execute(query.limit(1)).first() is not None

    def _build_insert(self, table: Table) -> "sqlite.Insert":
        """Return an INSERT that accepts an ON CONFLICT clause. Both dialects have one, with the same interface."""
        return import_module(f"sqlalchemy.dialects.{self.connection.dialect.name}").insert(table)

    def _insert_missing(self, table: Table, rows: list[dict[str, Any]]) -> None:
        """Insert those of `rows` that violate no unique constraint."""
        if rows:
            self.connection.execute(self._build_insert(table).on_conflict_do_nothing(), rows)

    def _upsert_row(self, table: Table, row: dict[str, Any], updated_keys: Collection[str]) -> None:
        """Insert `row`, or if its primary key exists, set the columns `updated_keys`. Either locks the row."""
        statement = self._build_insert(table).values(row)
        changes = {table.c[key]: row[key] for key in updated_keys}
        self.connection.execute(statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes))


def select_fields(row_type: type[NamedTuple], table: Table) -> Select[Any]:
    """Return a SELECT of the columns of `table` whose keys are the fields of `row_type`, in that order."""
    return select(*[table.c[name] for name in row_type._fields])


def split_row_ids(row_ids: Collection[int]) -> Iterator[list[int]]:
    """Yield `row_ids` in ascending order, in batches that fit into one statement."""
    sorted_ids = sorted(row_ids)
    for start in range(0, len(sorted_ids), PARAMETER_BATCH_SIZE):
        yield sorted_ids[start : start + PARAMETER_BATCH_SIZE]

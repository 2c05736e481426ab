"""Direct access to a database, for tests that inspect or corrupt what is stored."""

from sqlalchemy import text


def execute_sql(database, statement, **parameters):
    """Run `statement` on the `Database` `database`, and return its rows as tuples."""
    with database.connect() as repository:
        result = repository.connection.execute(text(statement), parameters)
        return [tuple(row) for row in result] if result.returns_rows else []


def read_sqlite_files(home_directory):
    """Return the bytes of the default SQLite database and of its write-ahead log."""
    return b"".join(path.read_bytes() for path in home_directory.glob("faceroute.sqlite*"))

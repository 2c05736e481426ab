"""Alembic runs this file, inside the caller's transaction."""

from alembic import context

from faceroute.storage import schema

context.configure(connection=context.config.attributes["connection"], version_table=schema.schema_version.name)
context.run_migrations()

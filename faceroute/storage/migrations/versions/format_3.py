"""Add the requests for further features that were sent to edge devices."""

import sqlalchemy as sa
from alembic import op

from faceroute.storage.migrations import resolve_table_name

revision = "3"
down_revision = "2"
RowId = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    subjects = resolve_table_name(op.get_bind(), "subjects")
    op.create_table(
        "faceroute_questions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("subject", RowId, sa.ForeignKey(f"{subjects}.number", ondelete="CASCADE"), nullable=False),
        sa.Column("key", sa.Text),
        sa.Column("expires", sa.Double, nullable=False),
    )

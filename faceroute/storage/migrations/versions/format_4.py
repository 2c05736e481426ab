"""Add treatments, gallery adaptation, liveness, subject details, key rotation, and the ledger's retention classes."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from faceroute.storage.migrations import resolve_table_name

revision = "4"
down_revision = "3"
RowId = sa.BigInteger().with_variant(sa.Integer, "sqlite")
IS_AUDIT_ROW = "decision NOT IN ('retake', 'refused', 'unknown') AND (subject IS NOT NULL OR route IS NULL)"


def _add_column(table: str, column: sa.Column[Any]) -> None:
    op.add_column(resolve_table_name(op.get_bind(), table), column)


def upgrade() -> None:
    _add_column("decisions", sa.Column("treatments", sa.Text, nullable=False, server_default="[]"))
    _add_column("templates", sa.Column("sealed_probe", sa.LargeBinary))
    _add_column("subjects", sa.Column("sealed_details", sa.LargeBinary))
    _add_column("gallery", sa.Column("next_key_check", sa.LargeBinary))
    _add_column("gallery", sa.Column("wanted_bundle", sa.Text))
    _add_column("gallery", sa.Column("last_checked", sa.Double))
    _add_column("api_keys", sa.Column("liveness", sa.Text))
    op.execute(f"CREATE INDEX faceroute_lasting_by_time ON decisions (time) WHERE ({IS_AUDIT_ROW})")
    for name, condition in (("undecided", "subject IS NOT NULL"), ("anonymous", "subject IS NULL")):
        op.execute(
            f"CREATE INDEX faceroute_{name}_by_time ON decisions (time) WHERE NOT ({IS_AUDIT_ROW}) AND {condition}"
        )
    subjects = resolve_table_name(op.get_bind(), "subjects")
    op.create_table(
        "faceroute_challenges",
        sa.Column("subject", RowId, sa.ForeignKey(f"{subjects}.number", ondelete="CASCADE"), primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("hash", sa.Text, nullable=False, unique=True),
        sa.Column("turns", sa.Text, nullable=False),
        sa.Column("expires", sa.Double, nullable=False),
    )
    op.create_table(
        "faceroute_site",
        sa.Column("bundle", sa.Text, primary_key=True),
        sa.Column("through", sa.BigInteger, nullable=False),
        sa.Column("all_fitted", sa.Integer, nullable=False),
        sa.Column("thresholds", sa.Text, nullable=False),
        sa.Column("sealed_projections", sa.LargeBinary, nullable=False),
    )

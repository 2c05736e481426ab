"""Add the gallery and API keys to a ledger of format 1, and a subject and a key to each decision."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = None
RowId = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _create_subject_column(name: str = "subject") -> sa.Column[int]:
    return sa.Column(name, RowId, sa.ForeignKey("faceroute_subjects.number", ondelete="CASCADE"), primary_key=True)


def upgrade() -> None:
    op.create_table(
        "faceroute_gallery",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("key_check", sa.LargeBinary, nullable=False),
        sa.Column("changes", sa.BigInteger, nullable=False),
        sa.Column("restored", sa.BigInteger),
        sa.Column("active", sa.Text, nullable=False),
        sa.Column("previous", sa.Text),
        sa.Column("target", sa.Text),
        sa.Column("limits", sa.Text),
    )
    op.create_table(
        "faceroute_bundles",
        sa.Column("fingerprint", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("base", sa.Text),
        sa.Column("learned_through", sa.BigInteger),
        sa.Column("files", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "faceroute_subjects",
        sa.Column("number", RowId, primary_key=True, autoincrement=False),
        sa.Column("id_digest", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("sealed_id", sa.LargeBinary, nullable=False),
        sa.Column("changed", sa.BigInteger, nullable=False),
        sa.Column("photos", sa.Integer, nullable=False),
        sa.Column("suspended", sa.Boolean, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("updated", sa.Double, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("failures_expire", sa.Double, nullable=False),
        sa.Index("faceroute_ix_subjects_changed", "changed"),
    )
    op.create_table(
        "faceroute_subject_keys", _create_subject_column(), sa.Column("sealed", sa.LargeBinary, nullable=False)
    )
    op.create_table(
        "faceroute_crops",
        _create_subject_column(),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("sealed", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "faceroute_templates",
        _create_subject_column(),
        sa.Column("bundle", sa.Text, primary_key=True),
        sa.Column("sealed_sketch", sa.LargeBinary),
        sa.Column("sealed", sa.LargeBinary),
    )
    op.create_table(
        "faceroute_look_alikes",
        _create_subject_column(),
        _create_subject_column("other"),
        sa.Index("faceroute_ix_look_alikes_other", "other"),
    )
    op.create_table(
        "faceroute_erasures",
        sa.Column("changed", RowId, primary_key=True, autoincrement=False),
        sa.Column("number", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "faceroute_api_keys",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("hash", sa.Text, nullable=False, unique=True),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("scores", sa.Boolean, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
    )
    op.create_table(
        "faceroute_key_failures",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("failures_expire", sa.Double, nullable=False),
    )
    op.add_column("decisions", sa.Column("subject", sa.BigInteger))
    op.add_column("decisions", sa.Column("key", sa.Text))
    op.add_column("decisions", sa.Column("failed_attempts", sa.Integer))
    op.add_column("decisions", sa.Column("searched", sa.Integer))
    op.execute("CREATE INDEX faceroute_by_subject ON decisions (subject, time) WHERE subject IS NOT NULL")
    op.create_index("faceroute_by_time", "decisions", ["time"])

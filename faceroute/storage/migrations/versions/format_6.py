"""Prefix every table and index, and add the records of security decisions, pending erasures and template upgrades."""

import json

import sqlalchemy as sa
from alembic import op

from faceroute.storage.migrations import TABLE_PREFIX, resolve_table_name

revision = "6"
down_revision = "5"
FORMAT_5_TABLES = (
    *("gallery", "bundles", "subjects", "subject_keys", "crops", "templates", "look_alikes", "erasures", "site"),
    *("index_blocks", "api_keys", "key_failures", "questions", "challenges", "decisions", "suspensions"),
)
IS_AUDIT_ROW = "decision NOT IN ('retake', 'refused', 'unknown') AND (subject IS NOT NULL OR route IS NULL)"
#: By name: the table of each index, and the rest of its definition.
FORMAT_5_INDEXES = {
    "ix_subjects_changed": ("subjects", "(changed)"),
    "ix_look_alikes_other": ("look_alikes", "(other)"),
    "rechecked": ("decisions", "(bundle, route, time) WHERE recheck_agreed IS NOT NULL"),
    "by_subject": ("decisions", "(subject, time) WHERE subject IS NOT NULL"),
    "by_time": ("decisions", "(time)"),
    "lasting_by_time": ("decisions", f"(time) WHERE ({IS_AUDIT_ROW})"),
    "undecided_by_time": ("decisions", f"(time) WHERE NOT ({IS_AUDIT_ROW}) AND subject IS NOT NULL"),
    "anonymous_by_time": ("decisions", f"(time) WHERE NOT ({IS_AUDIT_ROW}) AND subject IS NULL"),
}


def upgrade() -> None:
    _rename_tables()
    _rename_indexes()
    _create_tables()
    _record_earlier_decisions()
    # Any stored bundle may have templates of releases before 0.5. They are encrypted, so the gallery upgrades them.
    op.add_column(
        "faceroute_bundles", sa.Column("needs_upgrade", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.execute("UPDATE faceroute_bundles SET needs_upgrade = TRUE")
    # Thresholds that format 5 adapted to a gallery can be wrong. The gallery measures them again.
    op.execute("DELETE FROM faceroute_site")


def _rename_tables() -> None:
    connection = op.get_bind()
    for name in FORMAT_5_TABLES:
        if resolve_table_name(connection, name) != name:
            continue
        inspector = sa.inspect(connection)
        constraints = [
            inspector.get_pk_constraint(name),
            *inspector.get_unique_constraints(name),
            *inspector.get_foreign_keys(name),
        ]
        # PostgreSQL names a constraint, and its index, after the table. In SQLite they have no names.
        for constraint in constraints:
            if constraint["name"]:
                old_name = constraint["name"]
                op.execute(f'ALTER TABLE {name} RENAME CONSTRAINT "{old_name}" TO "{TABLE_PREFIX}{old_name}"')
        op.rename_table(name, TABLE_PREFIX + name)


def _rename_indexes() -> None:
    """Create each index again under its new name, since SQLite cannot rename one."""
    inspector = sa.inspect(op.get_bind())
    for name, (table, definition) in FORMAT_5_INDEXES.items():
        if inspector.has_index(TABLE_PREFIX + table, name):
            op.drop_index(name)
        op.execute(f"CREATE INDEX IF NOT EXISTS {TABLE_PREFIX}{name} ON {TABLE_PREFIX}{table} {definition}")


def _create_tables() -> None:
    op.create_table(
        "faceroute_id_hash_keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("key_check", sa.LargeBinary, nullable=False),
        sa.Column("encrypted_key", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "faceroute_erased_subjects",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("gallery_id", sa.Text, nullable=False),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("restore_revision", sa.BigInteger),
        sa.Column("created", sa.Double),
        sa.Column("id_hash", sa.Text),
        sa.Column("time", sa.Double),
        sa.Index("faceroute_ix_erased_subjects_id_hash", "id_hash"),
    )
    op.create_table("faceroute_suspended_ids", sa.Column("id_hash", sa.Text, primary_key=True))
    op.create_table("faceroute_revoked_keys", sa.Column("hash", sa.Text, primary_key=True))
    op.create_table(
        "faceroute_api_key_snapshots",
        sa.Column("gallery_id", sa.Text, primary_key=True),
        sa.Column("revision", sa.BigInteger, primary_key=True),
        sa.Column("hashes", sa.Text, nullable=False),
    )
    op.create_table(
        "faceroute_pending_erasures", sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False)
    )


def _record_earlier_decisions() -> None:
    # Earlier formats identify an erased subject by row id alone. Two databases that were restored from one backup
    # assign the same row ids to different subjects, so a row id assigned after a restore is qualified by that restore.
    op.execute(
        """
        INSERT INTO faceroute_erased_subjects (id, gallery_id, number, restore_revision)
        SELECT gallery.id || '/' || CAST(erasures.changed AS TEXT), gallery.id, erasures.number,
            CASE WHEN erasures.number > coalesce(gallery.restored, 0) THEN coalesce(gallery.restored, 0) END
        FROM faceroute_erasures AS erasures CROSS JOIN faceroute_gallery AS gallery
        """
    )
    # Earlier formats keep no hash of a revoked API key. A key in an older backup was revoked unless it is listed here.
    connection = op.get_bind()
    hashes = connection.scalars(sa.text("SELECT hash FROM faceroute_api_keys ORDER BY hash")).all()
    connection.execute(
        sa.text("INSERT INTO faceroute_api_key_snapshots SELECT id, changes, :hashes FROM faceroute_gallery"),
        {"hashes": json.dumps(list(hashes))},
    )

"""The tables of the current database format.

Every table and index has the prefix `faceroute_`, so that a database can be shared with a host application. Column
names are part of the stored format. Where Python uses another name for a column, it is the column's `key`. Times are
Unix seconds.

A gallery's revision counts its changes, in the order of their commits. A subject's row id is the revision that
created the subject, so it is never reused.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    String,
    Table,
    Text,
    false,
    text,
)

#: The id of the newest migration.
SCHEMA_VERSION = "6"
#: In SQLite, only an INTEGER primary key is the row id of its table.
RowId = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()


def _create_subject_column(name: str = "subject", key: str = "subject_row_id", primary_key: bool = True) -> Column[int]:
    foreign_key = ForeignKey(subjects.c.row_id, ondelete="CASCADE")
    return Column(name, RowId, foreign_key, key=key, primary_key=primary_key, nullable=False)


#: Alembic's version table.
schema_version = Table(
    "faceroute_format",
    metadata,
    Column("version_num", String(32), nullable=False),
    PrimaryKeyConstraint("version_num", name="faceroute_format_pkc"),
)

# The gallery and what is derived from all of its subjects.

#: It has one row, or none before the gallery is created.
gallery = Table(
    "faceroute_gallery",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_check", LargeBinary, nullable=False),
    Column("changes", BigInteger, key="revision", nullable=False),
    Column("restored", BigInteger, key="restore_revision"),
    Column("active", Text, key="active_bundle", nullable=False),
    Column("previous", Text, key="previous_bundle"),
    Column("target", Text, key="target_bundle"),
    Column("limits", Text, key="attempt_limits"),
    Column("next_key_check", LargeBinary),
    Column("wanted_bundle", Text, key="preferred_bundle"),
    Column("last_checked", Double, key="health_check_time"),
)
bundles = Table(
    "faceroute_bundles",
    metadata,
    Column("fingerprint", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("base", Text),
    Column("learned_through", BigInteger, key="fitted_revision"),
    Column("files", LargeBinary, key="archive", nullable=False),
    Column("needs_upgrade", Boolean, nullable=False, server_default=false()),
)
adaptation = Table(
    "faceroute_site",
    metadata,
    Column("bundle", Text, primary_key=True),
    Column("through", BigInteger, key="revision", nullable=False),
    Column("all_fitted", Integer, key="fitted_subject_count", nullable=False),
    Column("thresholds", Text, nullable=False),
    Column("sealed_projections", LargeBinary, key="encrypted_projections", nullable=False),
)
index_blocks = Table(
    "faceroute_index_blocks",
    metadata,
    Column("block", Integer, key="block_id", primary_key=True, autoincrement=False),
    Column("bundle", Text, nullable=False),
    Column("through", BigInteger, key="revision", nullable=False),
    Column("sealed", LargeBinary, key="ciphertext", nullable=False),
)

# Subjects.

subjects = Table(
    "faceroute_subjects",
    metadata,
    Column("number", RowId, key="row_id", primary_key=True, autoincrement=False),
    Column("id_digest", LargeBinary, nullable=False, unique=True),
    Column("sealed_id", LargeBinary, key="encrypted_id", nullable=False),
    Column("changed", BigInteger, key="revision", nullable=False),
    Column("photos", Integer, key="photo_count", nullable=False),
    Column("suspended", Boolean, key="is_suspended", nullable=False),
    Column("created", Double, nullable=False),
    Column("updated", Double, nullable=False),
    Column("failures", Integer, key="failure_count", nullable=False),
    Column("failures_expire", Double, key="failure_expiry", nullable=False),
    Column("sealed_details", LargeBinary, key="encrypted_details"),
    Index("faceroute_ix_subjects_changed", "revision"),
)
subject_keys = Table(
    "faceroute_subject_keys",
    metadata,
    _create_subject_column(),
    Column("sealed", LargeBinary, key="encrypted_key", nullable=False),
)
crops = Table(
    "faceroute_crops",
    metadata,
    _create_subject_column(),
    Column("position", Integer, primary_key=True),
    Column("sealed", LargeBinary, key="encrypted_crop", nullable=False),
)
#: The encrypted columns are NULL if the bundle can use none of the subject's crops.
templates = Table(
    "faceroute_templates",
    metadata,
    _create_subject_column(),
    Column("bundle", Text, primary_key=True),
    Column("sealed_sketch", LargeBinary, key="encrypted_index_vector"),
    Column("sealed", LargeBinary, key="encrypted_template"),
    Column("sealed_probe", LargeBinary, key="encrypted_probe"),
)
#: Each link between two subjects with the same face has a row in either direction.
duplicate_links = Table(
    "faceroute_look_alikes",
    metadata,
    _create_subject_column(),
    _create_subject_column("other", "other_row_id"),
    Index("faceroute_ix_look_alikes_other", "other_row_id"),
)
#: The revision at which each subject was deleted, from which other processes update what they have cached.
deletions = Table(
    "faceroute_erasures",
    metadata,
    Column("changed", RowId, key="revision", primary_key=True, autoincrement=False),
    Column("number", BigInteger, key="row_id", nullable=False),
)

# Access control.

api_keys = Table(
    "faceroute_api_keys",
    metadata,
    Column("name", Text, primary_key=True),
    Column("hash", Text, nullable=False, unique=True),
    Column("role", Text, nullable=False),
    Column("scores", Boolean, nullable=False),
    Column("created", Double, nullable=False),
    Column("liveness", Text),
)
key_failures = Table(
    "faceroute_key_failures",
    metadata,
    Column("key", Text, key="counter_name", primary_key=True),
    Column("failures", Integer, key="failure_count", nullable=False),
    Column("failures_expire", Double, key="failure_expiry", nullable=False),
)
feature_requests = Table(
    "faceroute_questions",
    metadata,
    Column("id", Text, primary_key=True),
    _create_subject_column(primary_key=False),
    Column("key", Text, key="key_name"),
    Column("expires", Double, key="expiry", nullable=False),
)
challenges = Table(
    "faceroute_challenges",
    metadata,
    _create_subject_column(),
    Column("key", Text, key="key_name", primary_key=True),
    Column("hash", Text, nullable=False, unique=True),
    Column("turns", Text, nullable=False),
    Column("expires", Double, key="expiry", nullable=False),
)

# The ledger.

_IS_AUDIT_ROW = "decision NOT IN ('retake', 'refused', 'unknown') AND (subject IS NOT NULL OR route IS NULL)"
#: Each class of ledger rows is pruned separately, so that a flood of one cannot displace another. SQLite uses a partial
#: index only for a query with the identical condition, so the index and the query share this text.
RETENTION_CLASSES = {
    # Changes to the gallery, and decisions that named or rejected a subject.
    "lasting": f"({_IS_AUDIT_ROW})",
    # Other attempts on a subject.
    "undecided": f"NOT ({_IS_AUDIT_ROW}) AND subject IS NOT NULL",
    # Rows without a subject.
    "anonymous": f"NOT ({_IS_AUDIT_ROW}) AND subject IS NULL",
}


def _create_partial_index(name: str, columns: list[str], condition: str) -> Index:
    # With `postgresql_where`, SQLAlchemy would import that dialect in every process. It is set at creation.
    return Index(name, *columns, info={"where": text(condition)})


decisions = Table(
    "faceroute_decisions",
    metadata,
    Column("id", Text, nullable=False, unique=True),
    Column("time", Double, nullable=False),
    Column("bundle", Text, nullable=False),
    Column("fmr", Double, nullable=False),
    Column("decision", Text, nullable=False),
    Column("route", Text),
    Column("llr", Double),
    Column("milliseconds", Double, nullable=False),
    Column("reasons", Text, nullable=False),
    Column("quality", Text, nullable=False),
    Column("steps", Text, nullable=False),
    Column("same_person", Integer),
    Column("recheck_agreed", Integer),
    Column("subject", BigInteger),
    Column("key", Text),
    Column("failed_attempts", Integer),
    Column("searched", Integer),
    Column("treatments", Text, nullable=False, server_default="[]"),
    Index("faceroute_by_time", "time"),
    _create_partial_index("faceroute_by_subject", ["subject", "time"], "subject IS NOT NULL"),
    _create_partial_index("faceroute_rechecked", ["bundle", "route", "time"], "recheck_agreed IS NOT NULL"),
    *[_create_partial_index(f"faceroute_{name}_by_time", ["time"], where) for name, where in RETENTION_CLASSES.items()],
)
#: `reason` is NULL once the route is resumed, and `time` is that of the latest suspension or resumption.
route_suspensions = Table(
    "faceroute_suspensions",
    metadata,
    Column("bundle", Text, primary_key=True),
    Column("route", Text, primary_key=True),
    Column("time", Double, nullable=False),
    Column("reason", Text),
)
#: Erased subjects whose ledger rows are still being deleted.
pending_erasures = Table(
    "faceroute_pending_erasures",
    metadata,
    Column("number", BigInteger, key="row_id", primary_key=True, autoincrement=False),
)

# Security decisions.

id_hash_keys = Table(
    "faceroute_id_hash_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_check", LargeBinary, nullable=False),
    Column("encrypted_key", LargeBinary, nullable=False),
)
erased_subjects = Table(
    "faceroute_erased_subjects",
    metadata,
    Column("id", Text, primary_key=True),
    Column("gallery_id", Text, nullable=False),
    Column("number", BigInteger, key="row_id", nullable=False),
    Column("restore_revision", BigInteger),
    Column("created", Double),
    Column("id_hash", Text),
    Column("time", Double),
    Index("faceroute_ix_erased_subjects_id_hash", "id_hash"),
)
suspended_ids = Table("faceroute_suspended_ids", metadata, Column("id_hash", Text, primary_key=True))
revoked_keys = Table("faceroute_revoked_keys", metadata, Column("hash", Text, primary_key=True))
api_key_snapshots = Table(
    "faceroute_api_key_snapshots",
    metadata,
    Column("gallery_id", Text, primary_key=True),
    Column("revision", BigInteger, primary_key=True),
    Column("hashes", Text, nullable=False),
)
#: A restore adds the backup's rows to these tables, and deletes none.
RETAINED_TABLES = (id_hash_keys, erased_subjects, suspended_ids, revoked_keys, api_key_snapshots)

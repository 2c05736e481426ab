"""Queries on API keys and on what limits their attempts: failure counters, feature requests and challenges."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import bindparam, func, select

from faceroute.storage.repository.base import PrecompiledStatement, Queries, select_fields
from faceroute.storage.schema import api_keys, challenges, feature_requests, key_failures, revoked_keys


class ApiKeyRow(NamedTuple):
    name: str
    #: The hexadecimal SHA-256 of the secret.
    hash: str
    role: str
    scores: bool
    created: float
    liveness: str | None


class FailureCounter(NamedTuple):
    failure_count: int
    failure_expiry: float


SELECT_API_KEYS = select_fields(ApiKeyRow, api_keys)
SELECT_API_KEY = PrecompiledStatement(SELECT_API_KEYS.where(api_keys.c.hash == bindparam("secret_hash")))
_HAS_NAME = key_failures.c.counter_name == bindparam("name")
SELECT_COUNTER = PrecompiledStatement(select_fields(FailureCounter, key_failures).where(_HAS_NAME))
LOCK_COUNTER = PrecompiledStatement(select_fields(FailureCounter, key_failures).where(_HAS_NAME).with_for_update())
UPDATE_COUNTER = PrecompiledStatement(key_failures.update().where(_HAS_NAME))


class AccessQueries(Queries):
    def find_api_key(self, secret_hash: str) -> ApiKeyRow | None:
        return self._fetch_precompiled(ApiKeyRow, SELECT_API_KEY, secret_hash=secret_hash)

    def list_api_keys(self) -> list[ApiKeyRow]:
        """Return every stored key, the oldest first."""
        return self._fetch_all(ApiKeyRow, SELECT_API_KEYS.order_by(api_keys.c.created))

    def insert_api_key(self, row: ApiKeyRow) -> None:
        self.connection.execute(api_keys.insert(), row._asdict())

    def revoke_api_key(self, row: ApiKeyRow) -> None:
        """Delete the key, and record its hash so that no restore makes it valid again."""
        self._insert_missing(revoked_keys, [{"hash": row.hash}])
        self.connection.execute(api_keys.delete().where(api_keys.c.name == row.name))

    def list_revoked_hashes(self) -> list[str]:
        return list(self.connection.scalars(select(revoked_keys.c.hash)))

    def find_failure_counter(self, name: str) -> FailureCounter | None:
        return self._fetch_precompiled(FailureCounter, SELECT_COUNTER, name=name)

    def lock_failure_counter(self, name: str) -> FailureCounter:
        """Lock and return the counter `name`, which is created at zero if it does not exist."""
        counter = self._fetch_precompiled(FailureCounter, LOCK_COUNTER, name=name)
        if counter is None:
            # The upsert locks the row even if another transaction has just created it.
            self._upsert_row(key_failures, {"counter_name": name, **FailureCounter(0, 0)._asdict()}, ["counter_name"])
            counter = self.find_failure_counter(name)
            assert counter
        return counter

    def set_failure_counter(self, name: str, counter: FailureCounter) -> None:
        UPDATE_COUNTER.execute(self.connection, {"name": name, **counter._asdict()})

    def delete_failure_counters(self, names: Collection[str]) -> bool:
        """Delete the counters `names`, and return whether any existed."""
        return self.connection.execute(key_failures.delete().where(key_failures.c.counter_name.in_(names))).rowcount > 0

    def count_feature_requests(self, subject_row_id: int, key_name: str | None) -> tuple[int, int]:
        """Return the number of requests that concern the subject, and the number that were sent to the key."""
        query = select(
            func.count().filter(feature_requests.c.subject_row_id == subject_row_id),
            func.count().filter(feature_requests.c.key_name == key_name),
        )
        subject_count, key_count = self.connection.execute(query.select_from(feature_requests)).one()
        return subject_count, key_count

    def insert_feature_request(self, request_id: str, subject_row_id: int, key_name: str | None, expiry: float) -> None:
        row = {"id": request_id, "subject_row_id": subject_row_id, "key_name": key_name, "expiry": expiry}
        self.connection.execute(feature_requests.insert(), row)

    def delete_feature_request(self, request_id: str) -> None:
        self.connection.execute(feature_requests.delete().where(feature_requests.c.id == request_id))

    def delete_subject_feature_requests(self, subject_row_id: int) -> None:
        self.connection.execute(feature_requests.delete().where(feature_requests.c.subject_row_id == subject_row_id))

    def delete_expired_feature_requests(self, min_expiry: float, max_expiry: float) -> None:
        """Delete the requests whose expiry is outside [`min_expiry`, `max_expiry`]."""
        is_current = feature_requests.c.expiry.between(min_expiry, max_expiry)
        self.connection.execute(feature_requests.delete().where(~is_current))

    def upsert_challenge(self, subject_row_id: int, key_name: str, secret_hash: str, turns: str, expiry: float) -> str:
        """Store a challenge and return its turns. An existing one for the subject and the key keeps its turns."""
        row = {
            "subject_row_id": subject_row_id,
            "key_name": key_name,
            "hash": secret_hash,
            "turns": turns,
            "expiry": expiry,
        }
        self._upsert_row(challenges, row, ["hash", "expiry"])
        return self.connection.execute(select(challenges.c.turns).where(challenges.c.hash == secret_hash)).scalar_one()

    def consume_challenge(
        self, subject_row_id: int, key_name: str, secret_hash: str, min_expiry: float, max_expiry: float
    ) -> str | None:
        """Delete the matching challenge and return its turns. Of concurrent calls, only one finds it."""
        conditions = (
            challenges.c.hash == secret_hash,
            challenges.c.subject_row_id == subject_row_id,
            challenges.c.key_name == key_name,
            challenges.c.expiry.between(min_expiry, max_expiry),
        )
        turns = self.connection.scalar(select(challenges.c.turns).where(*conditions))
        is_deleted = self.connection.execute(challenges.delete().where(*conditions)).rowcount > 0
        return turns if is_deleted else None

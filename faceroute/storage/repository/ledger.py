"""Queries on the ledger: decisions, events and route suspensions."""

import getpass
import json
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Integer, cast, func, literal, or_, select, text, tuple_

from faceroute.results import Identification, Result, generate_decision_id
from faceroute.storage.repository.base import PrecompiledStatement, Queries, select_fields
from faceroute.storage.schema import RETENTION_CLASSES, decisions, pending_erasures, route_suspensions

#: The stored values of `decision` in rows that record something other than a decision.
Event = Literal[
    "refused",
    "enrolled",
    "described",
    "suspended",
    "resumed",
    "unlocked",
    "erased",
    "key_created",
    "key_revoked",
    "master_key_changed",
    "restored",
]
DECISIONS = ("match", "no_match", "retake", "identified", "unknown")
JSON_COLUMNS = ("reasons", "quality", "steps", "treatments")
ERASURE_BATCH_SIZE = 5000


class LedgerRow(NamedTuple):
    """A decision or an event. The fields in `JSON_COLUMNS` are JSON text, and `subject` is a row id."""

    id: str
    time: float
    bundle: str
    fmr: float
    decision: str
    route: str | None
    llr: float | None
    milliseconds: float
    reasons: str
    quality: str = "null"
    steps: str = "[]"
    same_person: int | None = None
    recheck_agreed: int | None = None
    subject: int | None = None
    key: str | None = None
    failed_attempts: int | None = None
    #: None unless the decision is an identification.
    searched: int | None = None
    treatments: str = "[]"

    @classmethod
    def from_result(
        cls, result: Result | Identification, key_name: str | None, subject_row_id: int | None = None
    ) -> "LedgerRow":
        """Return the row of the decision `result`, which the API key `key_name` requested."""
        fields = result.as_dict()
        return cls(
            id=result.id,
            time=time.time(),
            bundle=result.bundle,
            fmr=result.fmr if isinstance(result, Result) else result.rate,
            decision=result.decision,
            route=result.route,
            llr=result.llr,
            milliseconds=result.milliseconds,
            reasons=json.dumps(fields["reasons"]),
            quality=json.dumps(fields["quality"]),
            steps=json.dumps(fields.get("steps", [])),
            subject=subject_row_id,
            key=key_name,
            searched=fields.get("searched"),
            treatments=json.dumps(fields["treatments"]),
        )


class LedgerFilter(NamedTuple):
    """Selects ledger rows. A field that is None selects all. The period includes `since` and excludes `until`."""

    subject_row_id: int | None
    key_name: str | None
    since: float | None
    until: float | None
    decision: str | None


class RouteSuspension(NamedTuple):
    bundle: str
    route: str
    time: float
    reason: str


class DecisionTotals(NamedTuple):
    """Totals over the verifications with one route and one sequence of treatments. Retakes have no route."""

    route: str | None
    #: JSON.
    treatments: str
    decision_count: int
    milliseconds: float
    match_count: int
    genuine_count: int
    false_reject_count: int
    impostor_count: int
    false_match_count: int
    recheck_count: int
    agreement_count: int


class TrafficRow(NamedTuple):
    """The number of equal decisions in one interval of a period."""

    interval_index: int
    route: str | None
    decision: str
    is_identification: bool
    decision_count: int


INSERT_ROW = PrecompiledStatement(decisions.insert())
SELECT_SUSPENSIONS = select_fields(RouteSuspension, route_suspensions).where(route_suspensions.c.reason.is_not(None))


class LedgerQueries(Queries):
    def insert_ledger_row(self, row: LedgerRow) -> None:
        INSERT_ROW.execute(self.connection, row._asdict())

    def merge_ledger_rows(self, rows: Sequence[LedgerRow]) -> None:
        """Insert those of `rows` whose ids are not stored yet."""
        self._insert_missing(decisions, [row._asdict() for row in rows])

    def insert_event(
        self, event: Event, key_name: str | None, subject_row_id: int | None = None, detail: str | None = None
    ) -> None:
        """Record `event`, which the API key `key_name` caused. Without a key, the row names the local user."""
        reasons = [detail] if detail else []
        if not key_name:
            reasons.append(f"by the local user {_get_local_user()}")
        row = LedgerRow(
            id=generate_decision_id(),
            time=time.time(),
            bundle="",
            fmr=0,
            decision=event,
            route=None,
            llr=None,
            milliseconds=0,
            reasons=json.dumps(reasons),
            subject=subject_row_id,
            key=key_name,
        )
        self.insert_ledger_row(row)

    def set_ground_truth(self, decision_id: str, same_person: bool) -> bool:
        """Set the ground-truth label of the decision `decision_id`, and return whether the decision exists."""
        statement = decisions.update().where(decisions.c.id == decision_id).values(same_person=int(same_person))
        return self.connection.execute(statement).rowcount > 0

    def set_recheck(self, decision_id: str, agreed: bool) -> None:
        statement = decisions.update().where(decisions.c.id == decision_id).values(recheck_agreed=int(agreed))
        self.connection.execute(statement)

    def list_latest_rechecks(self, fingerprint: str, route: str, limit: int) -> list[bool]:
        """Return whether each of the latest rechecks since the route's last suspension or resumption agreed."""
        last_change = select(route_suspensions.c.time).where(
            route_suspensions.c.bundle == fingerprint, route_suspensions.c.route == route
        )
        query = select(decisions.c.recheck_agreed).where(
            decisions.c.bundle == fingerprint,
            decisions.c.route == route,
            decisions.c.recheck_agreed.is_not(None),
            decisions.c.time > func.coalesce(last_change.scalar_subquery(), 0),
        )
        query = query.order_by(decisions.c.time.desc()).limit(limit)
        return [bool(agreed) for agreed in self.connection.scalars(query)]

    def list_ledger_page(
        self, row_filter: LedgerFilter, after: LedgerRow | None, newest_first: bool, limit: int
    ) -> list[LedgerRow]:
        """Return the `limit` rows that follow `after` in the order of time and id. Pending erasures are left out."""
        is_visible = or_(decisions.c.subject.is_(None), decisions.c.subject.not_in(select(pending_erasures.c.row_id)))
        query = select_fields(LedgerRow, decisions).where(is_visible)
        if row_filter.subject_row_id is not None:
            query = query.where(decisions.c.subject == row_filter.subject_row_id)
        if row_filter.key_name is not None:
            query = query.where(decisions.c.key == row_filter.key_name)
        if row_filter.since is not None:
            query = query.where(decisions.c.time >= row_filter.since)
        if row_filter.until is not None:
            query = query.where(decisions.c.time < row_filter.until)
        if row_filter.decision is not None:
            query = query.where(decisions.c.decision == row_filter.decision)
        if after is not None:
            position = tuple_(decisions.c.time, decisions.c.id)
            last_position = tuple_(literal(after.time, decisions.c.time.type), literal(after.id))
            query = query.where(position < last_position if newest_first else position > last_position)
        if newest_first:
            query = query.order_by(decisions.c.time.desc(), decisions.c.id.desc())
        else:
            query = query.order_by(decisions.c.time, decisions.c.id)
        return self._fetch_all(LedgerRow, query.limit(limit))

    def list_events(self, events: Collection[Event]) -> list[LedgerRow]:
        return self._fetch_all(LedgerRow, select_fields(LedgerRow, decisions).where(decisions.c.decision.in_(events)))

    def find_earliest_time(self) -> float | None:
        return self.connection.scalar(select(func.min(decisions.c.time)))

    def find_time_from_end(self, offset: int, retention_class: str | None = None) -> float | None:
        """Return the time of the row that `offset` newer rows follow, among all rows or in `retention_class`."""
        query = select(decisions.c.time).order_by(decisions.c.time.desc()).limit(1).offset(offset)
        if retention_class:
            query = query.where(text(RETENTION_CLASSES[retention_class]))
        return self.connection.scalar(query)

    def aggregate_decisions(self, fingerprint: str | None, since: float) -> list[DecisionTotals]:
        """Return the totals of the verifications from `since` on, for the bundle `fingerprint` or for all."""
        is_match = decisions.c.decision == "match"
        is_genuine = decisions.c.same_person == 1
        is_impostor = decisions.c.same_person == 0
        query = select(
            decisions.c.route,
            decisions.c.treatments,
            func.count(),
            func.sum(decisions.c.milliseconds),
            func.count().filter(is_match),
            func.count().filter(is_genuine),
            func.count().filter(is_genuine, ~is_match),
            func.count().filter(is_impostor),
            func.count().filter(is_impostor, is_match),
            func.count(decisions.c.recheck_agreed),
            func.count().filter(decisions.c.recheck_agreed == 1),
        )
        query = query.where(_build_period_condition(fingerprint, since), decisions.c.searched.is_(None))
        return self._fetch_all(DecisionTotals, query.group_by(decisions.c.route, decisions.c.treatments))

    def count_traffic(self, fingerprint: str | None, since: float, interval_seconds: float) -> list[TrafficRow]:
        """Count the decisions in each interval from `since` on, for the bundle `fingerprint` or for all."""
        groups: list[ColumnElement[Any]] = [
            cast(func.floor((decisions.c.time - since) / interval_seconds), Integer).label("interval_index"),
            decisions.c.route,
            decisions.c.decision,
            decisions.c.searched.is_not(None).label("is_identification"),
        ]
        query = select(*groups, func.count()).where(_build_period_condition(fingerprint, since))
        return self._fetch_all(TrafficRow, query.group_by("interval_index", *groups[1:]))

    def delete_old_rows(self, retention_class: str, max_time: float, limit: int) -> int:
        """Delete up to `limit` rows of `retention_class` that are no newer than `max_time`, and return their count."""
        batch = select(decisions.c.id).where(text(RETENTION_CLASSES[retention_class]), decisions.c.time <= max_time)
        statement = decisions.delete().where(decisions.c.id.in_(batch.limit(limit).correlate(None)))
        return self.connection.execute(statement).rowcount

    def delete_subject_history(self, row_id: int) -> bool:
        """Delete up to `ERASURE_BATCH_SIZE` ledger rows of the erased subject `row_id`. Return whether none is left.

        While some are left, the subject is listed by `list_pending_erasures`.
        """
        # The upsert locks the row, so two processes never delete the same batch in different orders.
        self._upsert_row(pending_erasures, {"row_id": row_id}, ["row_id"])
        batch = select(decisions.c.id).where(decisions.c.subject == row_id).order_by(decisions.c.time)
        statement = decisions.delete().where(decisions.c.id.in_(batch.limit(ERASURE_BATCH_SIZE).correlate(None)))
        is_complete = self.connection.execute(statement).rowcount < ERASURE_BATCH_SIZE
        if is_complete:
            self.connection.execute(pending_erasures.delete().where(pending_erasures.c.row_id == row_id))
        return is_complete

    def list_pending_erasures(self) -> list[int]:
        """Return the row ids of the erased subjects who still have ledger rows."""
        return list(self.connection.scalars(select(pending_erasures.c.row_id)))

    def list_route_suspensions(self, lock: bool = False) -> list[RouteSuspension]:
        """Return the routes that are suspended, in all bundles. `lock` locks their rows."""
        return self._fetch_all(RouteSuspension, SELECT_SUSPENSIONS.with_for_update() if lock else SELECT_SUSPENSIONS)

    def suspend_route(self, suspension: RouteSuspension) -> None:
        self._upsert_row(route_suspensions, suspension._asdict(), ["time", "reason"])

    def resume_route(self, route: str) -> bool:
        """Resume `route` in every bundle, and return whether it was suspended in any."""
        statement = route_suspensions.update().where(
            route_suspensions.c.route == route, route_suspensions.c.reason.is_not(None)
        )
        return self.connection.execute(statement.values(reason=None, time=time.time())).rowcount > 0


def _build_period_condition(fingerprint: str | None, since: float) -> ColumnElement[bool]:
    condition = (decisions.c.time >= since) & decisions.c.decision.in_(DECISIONS)
    return condition if fingerprint is None else condition & (decisions.c.bundle == fingerprint)


@cache
def _get_local_user() -> str:
    with suppress(OSError, KeyError):
        return getpass.getuser()
    return "without a name"

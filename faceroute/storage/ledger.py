"""The ledger: one row for each decision. It holds no image and no template."""

import atexit
import logging
import math
import threading
import time
from typing import NamedTuple

from faceroute.errors import InvalidConfig, StorageUnavailable, UnknownDecision
from faceroute.results import Result, get_decision_age
from faceroute.runtime.files import expire_cache
from faceroute.storage.database import BATCH_PAUSE_SECONDS, Database, Location
from faceroute.storage.repository.ledger import LedgerRow, RouteSuspension
from faceroute.storage.schema import RETENTION_CLASSES

#: The default row limit of `serve`. Other programs have none, so that they never delete rows that the service keeps.
MAX_ROWS = 1_000_000
#: A decision younger than this may still be in the queue of another process.
MAX_QUEUE_SECONDS = 2.0
MAX_QUEUED_ROWS = 200
FLUSH_INTERVAL_SECONDS = 0.1
PRUNE_INTERVAL_SECONDS = 60.0
PRUNE_BATCH_SIZE = 2000
SUSPENSION_CACHE_SECONDS = 1.0

logger = logging.getLogger("faceroute")


class Ledger:
    """The record of decisions, with their ground truth and rechecks. Threads may share one; each process opens its own.

    Every method raises `StorageUnavailable` if the database cannot be used.
    """

    def __init__(self, path: Location = None) -> None:
        """Open the ledger in the database `path`: an SQLite file or a URL, by default the gallery's database."""
        self.database = Database(path)
        self.path = self.database.path

    def record_decision(self, result: Result, key_name: str | None = None) -> None:
        """Store `result`, which the API key `key_name` requested."""
        with self.database.begin_transaction(durable=False) as repository:
            repository.insert_ledger_row(LedgerRow.from_result(result, key_name))

    def record_truth(self, decision_id: str, same_person: bool) -> None:
        """Store whether the two sides of the decision `decision_id` showed one person. It replaces an earlier label.

        Raises `UnknownDecision` if the ledger has no such decision.
        """
        while not self._set_ground_truth(decision_id, same_person):
            if not -MAX_QUEUE_SECONDS < get_decision_age(decision_id) < MAX_QUEUE_SECONDS:
                raise UnknownDecision(f"the ledger has no decision with the id {decision_id[:64]!r}")
            time.sleep(BATCH_PAUSE_SECONDS)

    def record_recheck(self, decision_id: str, agreed: bool) -> None:
        """Store whether the strongest route `agreed` with the decision `decision_id`."""
        self.flush()
        with self.database.begin_transaction(durable=False) as repository:
            repository.set_recheck(decision_id, agreed)

    def get_latest_rechecks(self, fingerprint: str, route: str, max_count: int) -> list[bool]:
        """Return whether each of the latest `max_count` rechecks of `route` in the bundle `fingerprint` agreed.

        Only decisions since the route was last suspended or resumed count.
        """
        with self.database.connect() as repository:
            return repository.list_latest_rechecks(fingerprint, route, max_count)

    def suspend_route(self, fingerprint: str, route: str, reason: str) -> None:
        """Make every process avoid `route` of the bundle `fingerprint`, and store the `reason`."""
        with self.database.begin_transaction(durable=False) as repository:
            repository.suspend_route(RouteSuspension(fingerprint, route, time.time(), reason))

    def resume_route(self, route: str) -> bool:
        """Resume `route` in every bundle, and return whether it was suspended in any."""
        with self.database.begin_transaction(durable=False) as repository:
            return repository.resume_route(route)

    def get_suspensions(self, fingerprint: str | None = None) -> dict[str, str]:
        """Return the reason for each suspended route of the bundle `fingerprint`, or by default of all bundles."""
        with self.database.connect() as repository:
            suspensions = repository.list_route_suspensions()
        return {row.route: row.reason for row in suspensions if fingerprint in (None, row.bundle)}

    def get_suspended_routes(self, fingerprint: str) -> frozenset[str]:
        """Return the routes of the bundle `fingerprint` that the next decision must avoid."""
        return frozenset(self.get_suspensions(fingerprint))

    def flush(self) -> None:
        """Return once every recorded decision is in the database. This class writes each one immediately."""

    def close(self) -> None:
        """Close the database's connections."""
        self.database.close()

    def _set_ground_truth(self, decision_id: str, same_person: bool) -> bool:
        if not decision_id.isprintable():  # PostgreSQL rejects a NUL character.
            return False
        self.flush()
        with self.database.begin_transaction(durable=False) as repository:
            return repository.set_ground_truth(decision_id, same_person)


class _CachedSuspensions(NamedTuple):
    fingerprint: str
    #: By `time.monotonic`.
    expiry: float
    routes: frozenset[str]


class ServiceLedger(Ledger):
    """The ledger of a long-running process. `record_decision` queues rows, which a thread writes in batches."""

    def __init__(self, path: Location = None, max_rows: int | None = None, max_days: float | None = None) -> None:
        """Open the ledger in `path`. It keeps the newest `max_rows` of each retention class, none past `max_days`.

        Raises `InvalidConfig` unless each limit is None or positive.
        """
        if not all(limit is None or limit > 0 for limit in (max_rows, max_days)):
            raise InvalidConfig(f"ledger_rows and ledger_days must be positive, got {max_rows} and {max_days}")
        super().__init__(path)
        self._max_rows = max_rows
        self._max_days = max_days
        self._queue: list[LedgerRow] = []
        self._flush_lock = threading.Lock()
        self._has_flush_failed = False
        self._cached_suspensions = _CachedSuspensions("", -math.inf, frozenset())
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_background_tasks, name="faceroute-ledger", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def record_decision(self, result: Result, key_name: str | None = None) -> None:
        """Queue `result`. After a failed batch it is written immediately, so that the caller sees the error."""
        if self._has_flush_failed or len(self._queue) >= MAX_QUEUED_ROWS or self._stop_event.is_set():
            self.flush()
            super().record_decision(result, key_name)
        else:
            self._queue.append(LedgerRow.from_result(result, key_name))

    def get_suspended_routes(self, fingerprint: str) -> frozenset[str]:
        """Return the suspended routes of the bundle `fingerprint`, as of at most `SUSPENSION_CACHE_SECONDS` ago."""
        cached = self._cached_suspensions
        if cached.fingerprint != fingerprint or time.monotonic() > cached.expiry:
            routes = super().get_suspended_routes(fingerprint)
            cached = _CachedSuspensions(fingerprint, time.monotonic() + SUSPENSION_CACHE_SECONDS, routes)
            self._cached_suspensions = cached
        return cached.routes

    def flush(self) -> None:
        """Write the queued rows."""
        with self._flush_lock:
            batch = self._queue[:]
            if not batch:
                return
            try:
                with self.database.begin_transaction(durable=False) as repository:
                    # A commit can succeed although its response is lost. Its rows are then written again.
                    repository.merge_ledger_rows(batch)
            except StorageUnavailable:
                self._has_flush_failed = True
                raise
            del self._queue[: len(batch)]
            self._has_flush_failed = False

    def prune_rows(self) -> None:
        """Delete the rows that exceed `max_rows` or `max_days`. The background thread calls this once a minute."""
        for retention_class in RETENTION_CLASSES:
            max_time = self._find_prune_time(retention_class)
            # SQLite has one writer at a time, so pause between batches to let decisions be stored.
            while max_time is not None and not self._stop_event.wait(FLUSH_INTERVAL_SECONDS):
                self.flush()
                with self.database.begin_transaction(durable=False) as repository:
                    deleted_count = repository.delete_old_rows(retention_class, max_time, PRUNE_BATCH_SIZE)
                if deleted_count < PRUNE_BATCH_SIZE:
                    break

    def close(self) -> None:
        """Stop the background thread, write the queued rows, and close the database's connections."""
        atexit.unregister(self.close)
        self._stop_event.set()
        self._thread.join()
        try:
            self.flush()
        except StorageUnavailable as error:
            logger.error("%d decisions could not be written to the ledger: %s", len(self._queue), error)
        super().close()

    def _find_prune_time(self, retention_class: str) -> float | None:
        """Return the time up to which the rows of `retention_class` are to be deleted, or None if none is."""
        times: list[float | None] = []
        if self._max_days:
            times.append(time.time() - self._max_days * 86400)
        if self._max_rows:
            with self.database.connect() as repository:
                times.append(repository.find_time_from_end(self._max_rows, retention_class))
        return max((limit for limit in times if limit is not None), default=None)

    def _run_background_tasks(self) -> None:
        last_prune_time = time.monotonic()
        last_erasure_check_time = -math.inf
        is_error_logged = False
        while not self._stop_event.wait(FLUSH_INTERVAL_SECONDS):
            try:
                self.flush()
                if time.monotonic() - last_erasure_check_time > PRUNE_INTERVAL_SECONDS:
                    last_erasure_check_time = time.monotonic()
                    if complete_erasures(self.database, self._stop_event):
                        self.database.truncate_wal()
                if time.monotonic() - last_prune_time > PRUNE_INTERVAL_SECONDS:
                    last_prune_time = time.monotonic()
                    self.prune_rows()
                    expire_cache()
                is_error_logged = False
            except StorageUnavailable as error:
                if not is_error_logged:
                    logger.error("the ledger cannot be written, and will be retried: %s", error)
                is_error_logged = True


def complete_erasures(database: Database, stop_event: threading.Event | None = None) -> bool:
    """Delete the remaining ledger rows of erased subjects, one transaction for each batch, until `stop_event` is set.

    Returns whether any erasure was pending.
    """
    stop_event = stop_event or threading.Event()
    with database.connect() as repository:
        row_ids = repository.list_pending_erasures()
    for row_id in row_ids:
        is_complete = False
        while not is_complete and not stop_event.wait(BATCH_PAUSE_SECONDS):
            with database.begin_transaction(long_running=True) as repository:
                is_complete = repository.delete_subject_history(row_id)
    return bool(row_ids)

"""Monitor routes in production: record decisions, recheck a sample, and suspend a route that disagrees too often."""

import logging
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Self

from faceroute.calibration.intervals import compute_wilson_interval, format_percent
from faceroute.errors import FeaturesNeeded, InvalidConfig
from faceroute.pipeline.attempt import Attempt, compare_probe
from faceroute.selector.decision import Outcome

if TYPE_CHECKING:
    from faceroute.storage.ledger import Ledger

RECHECK_FRACTION = 0.02
DISAGREEMENT_BUDGET = 0.02
#: Each queued recheck holds two photos in memory. While the queue is full, further rechecks are skipped.
MAX_QUEUED_RECHECKS = 16
#: The number of a route's latest rechecks from which its disagreement rate is estimated.
RECHECK_WINDOW = 500
MIN_DISAGREEMENTS = 5
#: The rate is tested again after every disagreement, so each test must be stricter than the usual 95%.
SUSPENSION_Z_SCORE = 3.0

logger = logging.getLogger("faceroute")


class Monitor:
    """Rechecks the fraction `recheck_share` of cheaper routes' decisions with the strongest route, on a thread.

    A route is suspended once the lower confidence bound of its disagreement rate exceeds `disagreement_budget`.
    """

    def __init__(
        self,
        ledger: "Ledger",
        recheck_share: float = RECHECK_FRACTION,
        disagreement_budget: float = DISAGREEMENT_BUDGET,
    ) -> None:
        if not (0 <= recheck_share <= 1 and 0 <= disagreement_budget <= 1):
            raise InvalidConfig("recheck_share and disagreement_budget must lie between 0 and 1")
        self.ledger = ledger
        self._recheck_fraction = recheck_share
        self._disagreement_budget = disagreement_budget
        self._random = random.SystemRandom()
        self._queue_slots = threading.BoundedSemaphore(MAX_QUEUED_RECHECKS)
        self._executor = ThreadPoolExecutor(1, "faceroute-recheck")

    @classmethod
    def from_location(
        cls, ledger: "Ledger | str | os.PathLike[str] | bool", recheck_share: float, disagreement_budget: float
    ) -> Self:
        """Return a monitor on `ledger`: a `Ledger`, a path, a URL, or True for the default database."""
        from faceroute.storage.ledger import Ledger  # A verifier without a ledger should not import SQLAlchemy.

        if not isinstance(ledger, Ledger):
            ledger = Ledger(None if isinstance(ledger, bool) else ledger)
        return cls(ledger, recheck_share, disagreement_budget)

    @property
    def settings(self) -> tuple[str, float, float]:
        """The arguments of `from_location` with which another process gets an equivalent monitor."""
        return self.ledger.database.location, self._recheck_fraction, self._disagreement_budget

    def get_suspended_routes(self, fingerprint: str) -> frozenset[str]:
        """Return the routes of the bundle `fingerprint` that the next decision must avoid."""
        return self.ledger.get_suspended_routes(fingerprint)

    def record_attempt(self, attempt: Attempt, key_name: str | None = None) -> None:
        """Write the result of `attempt` to the ledger under the API key `key_name`, and sample it for a recheck."""
        self.ledger.record_decision(attempt.result, key_name)
        self.sample_recheck(attempt)

    def sample_recheck(self, attempt: Attempt) -> None:
        """Queue a recheck of `attempt` with probability `recheck_share`. Its result must be in the ledger already."""
        if attempt.recheck_cascade is None or self._random.random() >= self._recheck_fraction:
            return
        if self._queue_slots.acquire(blocking=False):
            self._executor.submit(self._recheck_attempt, attempt)

    def wait_for_rechecks(self) -> None:
        """Return once all rechecks queued so far are in the ledger."""
        self._executor.submit(lambda: None).result()

    def close(self) -> None:
        """Finish the queued rechecks, and close the ledger."""
        self._executor.shutdown()
        self.ledger.close()

    def _recheck_attempt(self, attempt: Attempt) -> None:
        result = attempt.result
        try:
            assert attempt.recheck_cascade and attempt.reference and result.route
            outcome, _ = compare_probe(attempt.bundle, attempt.recheck_cascade, attempt.probe, attempt.reference)
            agreed = (outcome is Outcome.MATCH) == bool(result)
            self.ledger.record_recheck(result.id, agreed)
            if not agreed:
                self._suspend_if_over_budget(result.bundle, result.route)
        except FeaturesNeeded:
            pass  # An edge device sent neither a photo nor the strongest route's features.
        except Exception:
            logger.exception("decision %s could not be rechecked", result.id)
        finally:
            self._queue_slots.release()

    def _suspend_if_over_budget(self, fingerprint: str, route: str) -> None:
        agreements = self.ledger.get_latest_rechecks(fingerprint, route, RECHECK_WINDOW)
        disagreement = compute_wilson_interval(agreements.count(False), len(agreements), SUSPENSION_Z_SCORE)
        if disagreement.count >= MIN_DISAGREEMENTS and (disagreement.low or 0) > self._disagreement_budget:
            reason = (
                f"the strongest route overturned {disagreement.count} of its last {disagreement.total} "
                f"rechecked decisions; the budget is {format_percent(self._disagreement_budget)}"
            )
            self.ledger.suspend_route(fingerprint, route, reason)
            logger.warning("route %s takes no more traffic: %s", route, reason)

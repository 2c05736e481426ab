"""Limits on the size of a request and on a worker's concurrency, and the semaphore that enforces the latter."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from faceroute.errors import Error
from faceroute.faces.decode import MAX_BYTES

#: Enough for two photos of the maximum size in base64.
MAX_REQUEST_BYTES = 3 * MAX_BYTES
MAX_BATCH_SIZE = 64
#: Counts large photos that are decoded at full resolution. A small file can take seconds, and a batch has many files.
MAX_REQUEST_PIXELS = 10**9

# The following limits apply to each worker process.
MAX_REQUESTS = 48
MAX_BUFFERED_BYTES = 4 * MAX_BYTES
# The limits per key are below the worker's, so that one key cannot starve the others.
MAX_REQUESTS_PER_KEY = 32
MAX_BUFFERED_BYTES_PER_KEY = MAX_REQUEST_BYTES
#: One request computes while another waits for the database. More would only keep more decoded photos in memory.
MAX_ACTIVE_REQUESTS = 2
QUEUE_TIMEOUT_SECONDS = 10.0


class Overloaded(Error):
    """A worker has no capacity for the request, which was not processed."""

    code = "overloaded"


class WeightedSemaphore:
    """FIFO semaphore with `capacity` units. `acquire` raises `Overloaded` after `timeout_seconds`.

    `threading.Semaphore` cannot acquire several units atomically, and does not guarantee FIFO order.
    """

    def __init__(self, capacity: int, timeout_seconds: float) -> None:
        self._available_units = capacity
        self._timeout_seconds = timeout_seconds
        self._queue: deque[tuple[int, threading.Event]] = deque()
        self._lock = threading.Lock()

    @property
    def waiter_count(self) -> int:
        """The number of threads that are queued in `acquire`."""
        return len(self._queue)

    @contextmanager
    def acquire(self, units: int = 1) -> Iterator[None]:
        """Hold `units` for the duration of the `with` block. Raise `Overloaded` on timeout."""
        self._wait_for_units(units)
        try:
            yield
        finally:
            with self._lock:
                self._available_units += units
                self._wake_waiters()

    def _wait_for_units(self, units: int) -> None:
        with self._lock:
            if not self._queue and units <= self._available_units:
                self._available_units -= units
                return
            granted = threading.Event()
            self._queue.append((units, granted))
        granted.wait(self._timeout_seconds)
        with self._lock:
            if not granted.is_set():
                self._queue.remove((units, granted))
                self._wake_waiters()
                raise Overloaded("the service is overloaded and did not process this request; retry it shortly")

    def _wake_waiters(self) -> None:
        while self._queue and self._queue[0][0] <= self._available_units:
            units, granted = self._queue.popleft()
            self._available_units -= units
            granted.set()

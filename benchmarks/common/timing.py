"""Measure the wall-clock time of a call."""

import time
from collections.abc import Callable


def measure_milliseconds(call: Callable[[], object]) -> float:
    """Return the duration of one invocation of `call`."""
    start_time = time.perf_counter()
    call()
    return (time.perf_counter() - start_time) * 1000

"""Process photos in parallel on the local cores or, inside `connect`, on the workers of a Dask cluster.

A worker receives the bytes of photos and an `ExtractorConfig`. It never receives a bundle, a database or a key.
"""

import logging
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial, wraps
from importlib.metadata import version
from typing import Any, ParamSpec, TypeVar
from uuid import uuid4

from threadpoolctl import threadpool_limits

from faceroute.errors import Error, InvalidConfig, ModelUnavailable
from faceroute.pipeline.extractor import Extractor

Item = TypeVar("Item")
ReturnValue = TypeVar("ReturnValue")
Parameters = ParamSpec("Parameters")

# Two jobs in flight per worker thread hide the network round trip.
JOBS_PER_WORKER_THREAD = 2
# The minimum shows demand to an autoscaling cluster that has no workers yet.
MIN_JOBS_IN_FLIGHT = 16
MAX_JOBS_IN_FLIGHT = 128

logger = logging.getLogger("faceroute")
_dask_client: ContextVar[Any] = ContextVar("dask_client", default=None)
_extractor_lock = threading.Lock()


class ClusterUnavailable(Error):
    """The Dask scheduler is unreachable, or its workers cannot reproduce this machine's results."""

    code = "cluster_unavailable"


@contextmanager
def connect(scheduler: str) -> Iterator[None]:
    """Within this context, run the calling thread's training, evaluation and enrolment on a Dask cluster.

    `scheduler` is the scheduler's address. Raise `ClusterUnavailable` if it is unreachable or Dask is not installed.
    """
    try:
        import distributed
    except ImportError as error:
        raise ClusterUnavailable("a cluster needs Dask: pip install 'faceroute[dask]'") from error
    try:
        client: Any = distributed.Client(scheduler, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ClusterUnavailable(f"cannot connect to a Dask scheduler at {scheduler!r}: {error}") from error
    with client:
        if not client.nthreads():
            logger.warning("The scheduler at %s has no workers yet; waiting for one.", scheduler)
        token = _dask_client.set(client)
        try:
            yield
        finally:
            _dask_client.reset(token)


def is_connected() -> bool:
    """Return whether the caller is inside `connect`."""
    return _dask_client.get() is not None


@contextmanager
def map_in_parallel(function: Callable[[Item], ReturnValue], items: Iterable[Item]) -> Iterator[Iterator[ReturnValue]]:
    """Provide an iterator over `function` of each of `items`, in order, computed on a thread pool.

    The pool is sized to saturate the local cores or the cluster. Leaving the context cancels the pending calls.
    """
    from joblib import cpu_count  # This import takes 50 ms, which must not delay a single verification.

    client = _dask_client.get()
    if client:
        job_count = JOBS_PER_WORKER_THREAD * sum(client.nthreads().values())
        thread_count = min(max(job_count, MIN_JOBS_IN_FLIGHT), MAX_JOBS_IN_FLIGHT)
    else:
        thread_count = cpu_count()
    executor = ThreadPoolExecutor(thread_count, initializer=_dask_client.set, initargs=(client,))
    try:
        yield executor.map(function, items)
    except BaseException:
        if client:
            client.close()  # This unblocks the threads that are waiting for a worker.
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def run_job(job: Callable[..., ReturnValue], extractor: Extractor, *arguments: object) -> ReturnValue:
    """Return `job(extractor, *arguments)`, computed on a worker if connected and otherwise locally.

    `job` is retried if a worker dies, so it must have no side effects. Its errors propagate. Raise
    `ClusterUnavailable` if the connection is lost, workers die repeatedly, or a worker has another version or models.
    """
    client = _dask_client.get()
    if not client:
        return job(extractor, *arguments)
    from distributed import KilledWorker

    # The scheduler stores the whole call, so no input is lost with a worker.
    call = partial(_run_on_worker, job, pickle.dumps(extractor.config), _describe_environment(extractor), arguments)
    try:
        result = client.submit(call, key=f"faceroute-{uuid4().hex}").result()
    except KilledWorker as error:
        raise ClusterUnavailable(f"several workers died on the same photos, possibly out of memory: {error}") from error
    except (CancelledError, OSError, ImportError, RuntimeError) as error:
        raise ClusterUnavailable(f"the cluster is disconnected, or cannot run faceroute: {error}") from error
    if isinstance(result, Error):
        raise result
    return result


def _describe_environment(extractor: Extractor) -> str:
    return f"faceroute {_read_version()} with the models {', '.join(digest[:12] for digest in extractor.models)}"


@lru_cache
def _read_version() -> str:
    return version("faceroute")


def _run_on_worker(
    job: Callable[..., ReturnValue], pickled_config: bytes, expected_environment: str, arguments: tuple[Any, ...]
) -> ReturnValue | Error:
    """Run `job` and return its result or its error. Dask would log a raised error with the photos in `arguments`."""
    try:
        with _extractor_lock:
            extractor = _load_extractor(pickled_config)
    except (InvalidConfig, ModelUnavailable) as error:
        return ClusterUnavailable(f"on a worker: {error}")
    environment = _describe_environment(extractor)
    if environment != expected_environment:
        return ClusterUnavailable(f"a worker has {environment}, but this machine has {expected_environment}")
    try:
        return job(extractor, *arguments)
    except Error as error:
        return error


@lru_cache(maxsize=2)
def _load_extractor(pickled_config: bytes) -> Extractor:
    extractor = Extractor(pickle.loads(pickled_config))
    threadpool_limits(1)  # Floating-point sums then have the same order as in a local run.
    return extractor


def limit_to_one_thread(function: Callable[Parameters, ReturnValue]) -> Callable[Parameters, ReturnValue]:
    """Decorate `function` so that it runs with one BLAS and OpenMP thread.

    On our small matrices more threads gain little, are many times slower beside another busy process, and make the
    order of floating-point sums nondeterministic.
    """

    # threadpoolctl's own decorator is untyped, so it would hide the signature of `function` from type checkers.
    @wraps(function)
    def call_with_limit(*args: Parameters.args, **kwargs: Parameters.kwargs) -> ReturnValue:
        with threadpool_limits(1):
            return function(*args, **kwargs)

    return call_with_limit

"""The service's Prometheus metrics, summed over its worker processes.

prometheus_client only formats them. Its metric classes sum over processes through one directory of files, which is
global to the process. With version 0.27, a counter in a private registry appeared in a host application's metrics, and
creating a histogram raised `FileNotFoundError` once that directory had been removed, as a cleanup of /dev/shm does.
"""

import os
import struct
import sys
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

BUCKET_SECONDS = (0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.125, 0.25, 0.5, 1, 2, 4, 8, float("inf"))
#: A histogram is the count of each bucket, not cumulative, followed by the sum of the durations in seconds.
HISTOGRAM_LENGTH = len(BUCKET_SECONDS) + 1
#: The three fields of a `Series`, then its histogram.
RECORD_FORMAT = struct.Struct(f"8s128s32s{HISTOGRAM_LENGTH}d")
#: In a host's `PROMETHEUS_MULTIPROC_DIR`. The host's collector reads only the files named *.db.
HOST_FILE_NAME = "faceroute-1.metrics"


class Series(NamedTuple):
    """("request", endpoint, HTTP status), or ("decision", route, decision)."""

    event_type: str
    source: str
    outcome: str


class MetricStore(Collector):
    """A duration histogram for each `Series`. Thread-safe.

    Each process overwrites only its own records in a shared file, so only appending a record needs a file lock.
    Without a shared file, the metrics are those of the calling process.
    """

    def __init__(self) -> None:
        self._file_descriptor: int | None = None
        self._reset_process_state()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._reset_process_state)

    def set_shared_file(self, file_descriptor: int) -> None:
        """Share metrics with the processes forked after this call, through `file_descriptor`, which may be unlinked."""
        self._file_descriptor = file_descriptor

    def record_duration(self, series: Series, seconds: float) -> None:
        """Count one event of `series` that took `seconds`. The series' next event repeats a failed write."""
        with self._lock:
            histogram = self._histograms[series]
            histogram[bisect_left(BUCKET_SECONDS, seconds)] += 1
            histogram[-1] += seconds
            with suppress(OSError):
                self._write_record(series, histogram)

    def format_metrics(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Yield the metric families, as prometheus_client's `Collector` interface requires."""
        requests = CounterMetricFamily("faceroute_requests", "Requests served.", labels=("endpoint", "status"))
        request_seconds = HistogramMetricFamily(
            "faceroute_request_seconds", "Duration of a request, including queueing.", labels=("endpoint",)
        )
        decisions = CounterMetricFamily(
            "faceroute_decisions", "Decisions, by the deciding route.", labels=("route", "decision")
        )
        decision_seconds = HistogramMetricFamily(
            "faceroute_decision_seconds", "Duration of a decision.", labels=("route", "decision")
        )
        histograms_by_series = defaultdict(list)
        for series, histogram in self._read_records():
            histograms_by_series[series].append(histogram)
        histograms_by_endpoint = defaultdict(list)
        for series, histograms in sorted(histograms_by_series.items()):
            labels = (series.source, series.outcome)
            event_count = sum(sum(histogram[:-1]) for histogram in histograms)
            if series.event_type == "request":
                requests.add_metric(labels, event_count)
                histograms_by_endpoint[series.source].extend(histograms)
            else:
                decisions.add_metric(labels, event_count)
                _add_histograms(decision_seconds, labels, histograms)
        for endpoint, histograms in histograms_by_endpoint.items():
            _add_histograms(request_seconds, (endpoint,), histograms)
        yield from (requests, request_seconds, decisions, decision_seconds)

    def _reset_process_state(self) -> None:
        self._lock = threading.Lock()
        self._histograms: dict[Series, list[float]] = defaultdict(lambda: [0.0] * HISTOGRAM_LENGTH)
        self._record_offsets: dict[Series, int] = {}

    def _open_shared_file(self) -> int | None:
        """Return the shared file's descriptor, or None. A host in multiprocess mode provides a directory for it."""
        host_directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        if self._file_descriptor is None and host_directory and sys.platform != "win32":
            with suppress(OSError):
                path = os.path.join(host_directory, HOST_FILE_NAME)
                self._file_descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        return self._file_descriptor

    def _write_record(self, series: Series, histogram: list[float]) -> None:
        file_descriptor = self._open_shared_file()
        if file_descriptor is None:
            return
        record = RECORD_FORMAT.pack(*(field.encode() for field in series), *histogram)
        if series in self._record_offsets:
            os.pwrite(file_descriptor, record, self._record_offsets[series])
        else:
            self._record_offsets[series] = _append_record(file_descriptor, record)

    def _read_records(self) -> list[tuple[Series, list[float]]]:
        with self._lock:
            file_descriptor = self._open_shared_file()
            if file_descriptor is None:
                return [(series, histogram.copy()) for series, histogram in self._histograms.items()]
        records = []
        for values in RECORD_FORMAT.iter_unpack(os.pread(file_descriptor, _get_end_offset(file_descriptor), 0)):
            fields = [field.rstrip(b"\0").decode(errors="ignore") for field in values[:-HISTOGRAM_LENGTH]]
            records.append((Series(*fields), list(values[-HISTOGRAM_LENGTH:])))
        return records


def _get_end_offset(file_descriptor: int) -> int:
    """Return the end of the last complete record. A full file system can leave a partial one after it."""
    return os.fstat(file_descriptor).st_size // RECORD_FORMAT.size * RECORD_FORMAT.size


def _append_record(file_descriptor: int, record: bytes) -> int:
    import fcntl  # Windows has no such module, and never shares a file.

    fcntl.lockf(file_descriptor, fcntl.LOCK_EX)
    try:
        offset = _get_end_offset(file_descriptor)
        if os.pwrite(file_descriptor, record, offset) < len(record):
            raise OSError("the metrics record was only partially written")
        return offset
    finally:
        fcntl.lockf(file_descriptor, fcntl.LOCK_UN)


def _add_histograms(family: HistogramMetricFamily, labels: tuple[str, ...], histograms: Iterable[list[float]]) -> None:
    *bucket_counts, total_seconds = (sum(column) for column in zip(*histograms, strict=True))
    bounds = [floatToGoString(bound) for bound in BUCKET_SECONDS]  # type: ignore[no-untyped-call]
    family.add_metric(labels, list(zip(bounds, accumulate(bucket_counts), strict=True)), total_seconds)


METRICS = MetricStore()

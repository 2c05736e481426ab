"""The service's log, which has one JSON object per line, and the recording of its metrics.

Erasing a subject cannot modify a log, so no record contains a request's path or fields, or an exception's text.
"""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TextIO

from pydantic_core import to_json

from faceroute.api.metrics import METRICS, Series
from faceroute.results import Identification, Result

logger = logging.getLogger("faceroute.http")
#: Gunicorn appends the client's request to these messages, so they are truncated to the prefix.
REDACTED_MESSAGE_PREFIXES = ("Invalid request", "Error handling request")

METRICS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STDERR_DESCRIPTOR = 2
MAX_LIBRARY_LINE_LENGTH = 1000


class JsonFormatter(logging.Formatter):
    """Formats a record and its `details` as one JSON object. An exception adds its type and traceback only."""

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if message.startswith(REDACTED_MESSAGE_PREFIXES):
            message = next(filter(message.startswith, REDACTED_MESSAGE_PREFIXES))
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "process": record.process,
            "message": message,
            **getattr(record, "details", {}),
        }
        if record.exc_info and record.exc_info[0]:
            fields |= {"exception": record.exc_info[0].__name__, "traceback": traceback.format_tb(record.exc_info[2])}
        return to_json(fields).decode()


def log_to_standard_error(stream: TextIO | None = None) -> None:
    """Send log records, Python warnings and threads' uncaught exceptions to `stream` (default `sys.stderr`) as JSON."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("faceroute").setLevel(logging.INFO)
    threading.excepthook = _log_thread_exception


def capture_library_output() -> Callable[[], None]:
    """Convert each line that this process writes directly to standard error into a JSON log record.

    OpenCV, FFmpeg, ONNX Runtime and the image codecs write there from native code. This starts a thread, so call it
    after any fork. Return a function that logs the pending lines and restores standard error.
    """
    log_stream = os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", encoding="utf-8")
    log_to_standard_error(log_stream)
    read_descriptor, write_descriptor = os.pipe()
    # Native code that holds the GIL would deadlock with the reader on a full pipe. Excess output is dropped.
    os.set_blocking(write_descriptor, False)
    os.dup2(write_descriptor, STDERR_DESCRIPTOR)
    os.close(write_descriptor)
    reader = threading.Thread(target=_log_library_lines, args=(read_descriptor,), daemon=True)
    reader.start()

    def restore_standard_error() -> None:
        with suppress(BlockingIOError):
            sys.stderr.flush()
        os.dup2(log_stream.fileno(), STDERR_DESCRIPTOR)
        reader.join(timeout=1)

    return restore_standard_error


def _log_library_lines(read_descriptor: int) -> None:
    with open(read_descriptor, encoding="utf-8", errors="replace") as pipe:
        while line := pipe.readline(MAX_LIBRARY_LINE_LENGTH):
            if line.strip():
                logger.warning("library output", extra={"details": {"text": line.strip()}})


def _log_thread_exception(arguments: threading.ExceptHookArgs) -> None:
    logger.error("uncaught exception in a thread", exc_info=arguments.exc_value)


def record_request_metrics(
    endpoint: str, status: int, seconds: float, decisions: Iterable[Result | Identification]
) -> None:
    """Count one request to `endpoint` that took `seconds` and ended with HTTP `status`, and its `decisions`."""
    METRICS.record_duration(Series("request", endpoint, str(status)), seconds)
    for decision in decisions:
        series = Series("decision", decision.route or "none", decision.decision)
        METRICS.record_duration(series, decision.milliseconds / 1000)

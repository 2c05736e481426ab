"""Run the application under Gunicorn."""

import ctypes
import gc
import os
import platform
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from threadpoolctl import threadpool_limits

from faceroute.api.app import create_app
from faceroute.api.limits import MAX_REQUESTS, MAX_REQUESTS_PER_KEY
from faceroute.api.metrics import METRICS
from faceroute.api.monitoring import capture_library_output, log_to_standard_error, logger
from faceroute.api.request_parsing import CHUNK_BYTES
from faceroute.api.worker import DRAIN_TIMEOUT, Worker
from faceroute.errors import StorageUnavailable
from faceroute.faces.face import create_dummy_face
from faceroute.gallery.gallery import Gallery
from faceroute.runtime.models import has_default_models
from faceroute.verifier import Verifier

#: Gunicorn queues requests while all threads are busy. Spare threads let an excess request get status 503 immediately.
THREAD_COUNT = MAX_REQUESTS + MAX_REQUESTS_PER_KEY
SHUTDOWN_TIMEOUT_SECONDS = 30
SEND_TIMEOUT_SECONDS = 20
#: Longer than the 60 s idle timeout of common load balancers, so that the load balancer closes an idle connection.
KEEP_ALIVE_SECONDS = 75
#: A busy worker closes one keep-alive connection after this many requests.
REBALANCE_REQUEST_INTERVAL = 50
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
M_ARENA_MAX = -8
SHARED_MEMORY_DIRECTORY = "/dev/shm"
MODEL_POLL_INTERVAL_SECONDS = 60


class Server(BaseApplication):  # type: ignore[misc]
    """Serves the socket `listener` with `worker_count` processes, from the call of `run` until a signal stops it.

    Each worker calls `open_gallery` after the fork, so that it inherits no inference session or database connection.
    With `poll_default_models`, each worker logs a warning once the models of the `default` bundle become available.
    """

    def __init__(
        self, open_gallery: Callable[[], Gallery], listener: socket.socket, worker_count: int, poll_default_models: bool
    ) -> None:
        self._open_gallery = open_gallery
        self._poll_default_models = poll_default_models
        self._gallery: Gallery | None = None
        self._restore_standard_error: Callable[[], None] | None = None
        # The files for metrics and heartbeats are unlinked at once, so a cleanup of the directory cannot affect them.
        directory = SHARED_MEMORY_DIRECTORY if os.access(SHARED_MEMORY_DIRECTORY, os.W_OK) else None
        with tempfile.TemporaryFile(dir=directory) as metrics_file:
            METRICS.set_shared_file(os.dup(metrics_file.fileno()))
        # Connections inherit this timeout. Without it, a client that does not read would block a thread indefinitely.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", SEND_TIMEOUT_SECONDS, 0))
        self._settings = {
            "bind": f"fd://{listener.detach()}",
            "workers": worker_count,
            "worker_class": Worker,
            "threads": THREAD_COUNT,
            "timeout": 120,
            "worker_tmp_dir": directory,
            "graceful_timeout": SHUTDOWN_TIMEOUT_SECONDS,
            "keepalive": KEEP_ALIVE_SECONDS,
            "limit_request_line": 8190,
            "control_socket_disable": True,
            "logger_class": JsonLogger,
            "pre_request": _rebalance_connections,
            "post_request": _drain_request_body,
            "worker_exit": lambda arbiter, worker: self._close_worker(),
        }
        super().__init__()

    def load_config(self) -> None:
        """Apply the settings. Gunicorn calls this in the constructor."""
        for name, value in self._settings.items():
            self.cfg.set(name, value)

    def load(self) -> Flask:
        """Open the gallery and return the application. Gunicorn calls this in each worker, after the fork."""
        self._restore_standard_error = capture_library_output()
        threadpool_limits(1)
        if GLIBC:
            # By default each thread has its own arena, and each arena retains the memory of the largest photo.
            GLIBC.mallopt(M_ARENA_MAX, 1)
        try:
            self._gallery = self._open_gallery()
            _warm_up_networks(self._gallery.verifier)
        except StorageUnavailable as error:
            # Gunicorn replaces a worker that exits, but stops the whole server for one that raises.
            logger.error("a worker cannot start yet: %s", error)
            time.sleep(1)
            raise SystemExit(1) from error
        app = create_app(self._gallery)
        _release_startup_memory()
        threading.Thread(target=_preload_search_index, args=(self._gallery,), daemon=True).start()
        if self._poll_default_models:
            threading.Thread(target=_announce_default_models, args=(self._gallery,), daemon=True).start()
        return app

    def _close_worker(self) -> None:
        if self._gallery:
            self._gallery.close()
        if self._restore_standard_error:
            self._restore_standard_error()


class JsonLogger(Logger):  # type: ignore[misc]
    """Sends Gunicorn's own log records to the JSON log."""

    def setup(self, cfg: Any) -> None:
        super().setup(cfg)
        log_to_standard_error()
        self.error_log.handlers.clear()
        self.error_log.propagate = True


def _warm_up_networks(verifier: Verifier) -> None:
    """Run every network once, so that the first request does not pay for its initialization."""
    face = create_dummy_face()
    verifier.extractor.measure_quality(face)
    for descriptor in verifier.extractor.descriptors.values():
        descriptor.describe(face)


def _preload_search_index(gallery: Gallery) -> None:
    with suppress(StorageUnavailable):
        gallery.prepare_search()


def _announce_default_models(gallery: Gallery) -> None:
    """Wait until the `default` bundle's models are available, then log the command that migrates the gallery."""
    while True:
        if has_default_models(query_hub=True):
            with suppress(StorageUnavailable):
                status = gallery.status()
                if status.on_fallback and not status.moving_to:
                    logger.warning("The models of the default bundle are now available. Run: faceroute move default")
                return
        time.sleep(MODEL_POLL_INTERVAL_SECONDS)


def _release_startup_memory() -> None:
    gc.collect()
    gc.freeze()  # Otherwise a full collection would traverse all start-up objects during a request.
    if GLIBC:
        GLIBC.malloc_trim(0)


def _rebalance_connections(worker: Any, request: Any) -> None:
    """Close a connection periodically, so that an idle worker can accept its replacement.

    Otherwise all keep-alive connections can remain on one worker.
    """
    active_connection_count = worker.nr_conns - len(worker.keepalived_conns)
    if worker.nr % REBALANCE_REQUEST_INTERVAL == 0 and active_connection_count > 1 and worker.cfg.workers > 1:
        request.force_close()


def _drain_request_body(worker: Any, request: Any, environ: dict[str, Any], response: Any) -> None:
    """Discard the unread part of the request's body, within `DRAIN_TIMEOUT`.

    Most clients read the response only after sending the whole body, and would otherwise get a connection reset
    instead of the error response.
    """
    connection = request.unreader.sock
    deadline = time.monotonic() + DRAIN_TIMEOUT.max_seconds
    connection.reset_timeout(DRAIN_TIMEOUT)
    try:
        while not request.body.failed and request.body.read(CHUNK_BYTES):
            if time.monotonic() > deadline:
                raise TimeoutError
    except OSError:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

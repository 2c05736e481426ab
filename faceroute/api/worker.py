"""A Gunicorn worker that keeps slow clients from exhausting its threads.

Gunicorn 27's `ThreadWorker` assigns a thread to a connection as soon as its first byte arrives, and has no timeout for
reading a request. With that class and 80 threads, 80 connections that sent incomplete headers left another client's
request unanswered for the whole 30 s of the measurement. Gunicorn's documented remedy is a buffering proxy, but
`faceroute serve` must be safe without one. This subclass overrides internals, so Gunicorn's major version is pinned.
"""

import select
import selectors
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from gunicorn.workers.gthread import ThreadWorker


class ReadTimeout(NamedTuple):
    """The total time that reads may block: `base_seconds`, plus one second per `min_bytes_per_second` received."""

    base_seconds: float
    min_bytes_per_second: float
    max_seconds: float


HEADER_TIMEOUT_SECONDS = 10
MAX_HEADER_BYTES = 2**15
BODY_TIMEOUT = ReadTimeout(base_seconds=10, min_bytes_per_second=50_000, max_seconds=120)
#: For a body that is read and discarded only so that the client receives the error response.
DRAIN_TIMEOUT = ReadTimeout(base_seconds=0.5, min_bytes_per_second=500_000, max_seconds=10)


class DeadlineSocket(socket.socket):
    """A socket whose reads share one timeout. With a timeout per read, a client could send single bytes forever."""

    @classmethod
    def from_socket(cls, accepted_socket: socket.socket) -> Self:
        """Take over the file descriptor of `accepted_socket`, which becomes unusable."""
        instance = cls(fileno=accepted_socket.detach())
        # A connection that was queued during start-up has not inherited TCP_NODELAY from the listener. Without it, each
        # response waits 40 ms for a delayed acknowledgement.
        instance.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return instance

    def reset_timeout(self, timeout: ReadTimeout) -> None:
        """Apply `timeout` to all reads from now on."""
        self._read_timeout = timeout
        self._received_bytes = 0
        self._blocked_seconds = 0.0

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        """Return up to `size` bytes. Raise `TimeoutError` once the reads have blocked for longer than the timeout."""
        base_seconds, min_bytes_per_second, max_seconds = self._read_timeout
        while True:
            with suppress(BlockingIOError):
                chunk = super().recv(size, flags | socket.MSG_DONTWAIT)
                if not flags:  # MSG_PEEK consumes nothing.
                    self._received_bytes += len(chunk)
                return chunk
            allowed_seconds = min(max_seconds, base_seconds + self._received_bytes / min_bytes_per_second)
            remaining_seconds = allowed_seconds - self._blocked_seconds
            if remaining_seconds <= 0:
                raise TimeoutError(f"reading the request timed out after {allowed_seconds:.1f} s")
            start_time = time.monotonic()
            poller = select.poll()
            poller.register(self, select.POLLIN)
            poller.poll(remaining_seconds * 1000)
            self._blocked_seconds += time.monotonic() - start_time


class Worker(ThreadWorker):  # type: ignore[misc]
    """Keeps a connection in the poller until its headers are complete, and only then assigns a thread to it.

    `enqueue_req`, `murder_pending` and `handle` override Gunicorn's methods, and `conn` is Gunicorn's `TConn`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: The monotonic deadline of each connection with incomplete headers, oldest first.
        self._header_deadlines: dict[Any, float] = {}

    def enqueue_req(self, conn: Any) -> None:
        """Submit `conn` to the thread pool if its headers are complete. Otherwise poll it, or close it on EOF."""
        if not isinstance(conn.sock, DeadlineSocket):
            conn.sock = DeadlineSocket.from_socket(conn.sock)
        conn.sock.reset_timeout(BODY_TIMEOUT)
        peeked, is_closed = _peek_socket(conn.sock)
        buffered = conn.parser.unreader.buf.getvalue() if conn.parser else b""
        received = buffered + peeked
        if b"\r\n\r\n" in received or len(received) >= MAX_HEADER_BYTES:
            if self._header_deadlines.pop(conn, None):
                self.poller.unregister(conn.sock)
                conn.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            conn.data_ready = True
            super().enqueue_req(conn)
        elif is_closed or self._is_readable_without_new_data(conn, len(peeked)):
            self._close_connection(conn)
        else:
            # The peeked bytes remain in the socket, so the low-water mark makes the poller wait for one more.
            conn.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(peeked) + 1)
            if conn not in self._header_deadlines:
                self._header_deadlines[conn] = time.monotonic() + HEADER_TIMEOUT_SECONDS
                self.poller.register(conn.sock, selectors.EVENT_READ, partial(self._handle_readable, conn))

    def murder_pending(self) -> None:
        """Close connections whose headers timed out; also the oldest at the connection limit, and all on shutdown."""
        now = time.monotonic()
        for conn, deadline in list(self._header_deadlines.items()):
            if deadline > now and self.nr_conns < self.worker_connections and self.alive:
                break
            self._close_connection(conn)

    def handle(self, conn: Any) -> Any:
        """Serve one request in a pool thread, and return whether to keep `conn` alive."""
        keep_alive = super().handle(conn)
        if not keep_alive:
            # Otherwise Gunicorn's main loop would block until the client closes, and delay every other request.
            with suppress(OSError):
                conn.sock.shutdown(socket.SHUT_RDWR)
        return keep_alive

    def _is_readable_without_new_data(self, conn: Any, peeked_byte_count: int) -> bool:
        """The poller reports a socket below its low-water mark only if the client has disconnected."""
        if conn not in self._header_deadlines:
            return False
        return bool(peeked_byte_count < conn.sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT))

    def _handle_readable(self, conn: Any, _: object) -> None:
        if conn in self._header_deadlines:
            self.enqueue_req(conn)

    def _close_connection(self, conn: Any) -> None:
        if self._header_deadlines.pop(conn, None):
            self.poller.unregister(conn.sock)
        self.nr_conns -= 1
        conn.close()


def _peek_socket(connection: socket.socket) -> tuple[bytes, bool]:
    """Return the available bytes, which remain for Gunicorn's parser, and whether the client has disconnected."""
    try:
        peeked = socket.socket.recv(connection, MAX_HEADER_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return b"", False
    except OSError:
        return b"", True
    return peeked, not peeked

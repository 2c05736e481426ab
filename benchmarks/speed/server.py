"""Run an HTTP server on loopback, and send it pre-encoded requests."""

import io
import json
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import psutil
from werkzeug.datastructures import FileStorage
from werkzeug.test import encode_multipart

from benchmarks.common.isolation import NO_LOCKOUT_ARGUMENTS
from benchmarks.common.peers import FACEROUTE_EXECUTABLE, build_environment, pin_to_cores

HOST = "127.0.0.1"
WORKER_COUNT = 2
STARTUP_TIMEOUT_SECONDS = 60
API_KEY = secrets.token_urlsafe(32)


class Request(NamedTuple):
    """A POST request. It is encoded in advance, so that the clients take little CPU time from the server."""

    path: str
    body: bytes
    headers: dict[str, str]
    allows_error: bool


@dataclass(frozen=True)
class Server:
    port: int
    #: The Gunicorn master process. Its children are the workers.
    process: psutil.Process

    def open_connection(self) -> AbstractContextManager[HTTPConnection]:
        return closing(HTTPConnection(HOST, self.port))


def encode_request(path: str, fields: Mapping[str, str | Path], allows_error: bool = False) -> Request:
    """Encode `fields` as a multipart form, in which each `Path` is a file part."""
    form = {
        name: FileStorage(io.BytesIO(value.read_bytes()), value.name) if isinstance(value, Path) else value
        for name, value in fields.items()
    }
    boundary, body = encode_multipart(form)
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}", "Authorization": f"Bearer {API_KEY}"}
    return Request(path, body, headers, allows_error)


def send_request(connection: HTTPConnection, request: Request) -> None:
    """Send `request` and parse the response. Raise `SystemExit` on a status other than 200, unless it is allowed."""
    connection.request("POST", request.path, request.body, request.headers)
    response = connection.getresponse()
    body = json.loads(response.read())
    if response.status != 200 and not request.allows_error:
        raise SystemExit(f"POST {request.path} returned status {response.status}: {body}")


@contextmanager
def run_server(
    build_command: Callable[[int], Sequence[str]], environment: Mapping[str, str], home: Path, min_worker_count: int
) -> Iterator[Server]:
    """Run the command that `build_command` returns for a free port, with `API_KEY` set and its log in `home`.

    Yield once it listens and has `min_worker_count` workers. Raise `SystemExit` if it exits or times out before that.
    """
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    log_path = home / "server.log"
    with log_path.open("w") as log:
        process = psutil.Popen(
            build_command(port), env={**environment, "FACEROUTE_API_KEY": API_KEY}, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            if len(process.children()) >= min_worker_count and process.net_connections("tcp"):
                break
            time.sleep(0.1)
        else:
            raise SystemExit(f"the server did not start:\n{log_path.read_text()}")
        yield Server(port, process)
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait()


def run_pinned_server(command: Sequence[object], port_option: str, home: Path) -> AbstractContextManager[Server]:
    """Run `command`, which starts `WORKER_COUNT` workers, on two cores. The port is appended to `port_option`."""
    return run_server(
        lambda port: pin_to_cores(2, [*command, f"{port_option}{port}"]), build_environment(), home, WORKER_COUNT
    )


def run_faceroute_server(home: Path) -> AbstractContextManager[Server]:
    """Run `faceroute serve` on two cores, with the gallery in `FACEROUTE_HOME` and no lockout."""
    command = [FACEROUTE_EXECUTABLE, "serve", "--workers", WORKER_COUNT, *NO_LOCKOUT_ARGUMENTS]
    return run_pinned_server(command, "--port=", home)

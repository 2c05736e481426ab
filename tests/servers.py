"""A real server on loopback, and an HTTP client that validates its responses."""

import base64
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection, HTTPMessage
from pathlib import Path

import jsonschema_rs
from urllib3 import encode_multipart_formdata

API_KEY = "a key for the tests"


@dataclass
class Response:
    status: int
    body: object
    headers: HTTPMessage

    def __getitem__(self, name):
        return self.body[name]

    @property
    def status_and_code(self):
        return self.status, self["error"]["code"]


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    home: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.home / "log.txt").read_text()

    @property
    def worker_pids(self):
        return [int(pid) for pid in re.findall(r"Booting worker with pid: (\d+)", self.log)]

    @cached_property
    def document(self):
        return self._send_unvalidated_request("GET", "/openapi.json", None, {}).body

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send_request(self, path, body=None, method=None, key=API_KEY, content_type="application/json", **headers):
        """Return the response, validated against the OpenAPI document. A dict `body` is sent as JSON."""
        method = method or ("GET" if body is None else "POST")
        headers["Content-Type"] = content_type
        if key:
            headers["Authorization"] = f"Bearer {key}"
        if isinstance(body, dict):
            body = json.dumps(body)
        response = self._send_unvalidated_request(method, path, body, headers)
        if response.status != 405:
            self._validate_response(method.lower(), path.partition("?")[0], response)
        return response

    def send_form(self, path, method="POST", key=API_KEY, **fields):
        """Send `fields` as a multipart form. Bytes and paths become file parts, and a list repeats its field."""
        parts = []
        for name, value in fields.items():
            items = value if isinstance(value, list) else [value]
            parts.extend((name, _encode_form_part(item)) for item in items)
        body, content_type = encode_multipart_formdata(parts)
        return self.send_request(path, body, method, key, content_type)

    def _validate_response(self, method, path, response):
        for path_template, operations in self.document["paths"].items():
            if re.fullmatch(path_template.replace("{id}", ".+"), path) and method in operations:
                documented_response = operations[method]["responses"][str(response.status)]
                if response.status != 204:
                    schema = documented_response["content"][response.headers.get_content_type()]["schema"]
                    jsonschema_rs.validate(schema | {"components": self.document["components"]}, response.body)

    def _send_unvalidated_request(self, method, path, body, headers):
        with self.connect() as connection:
            connection.request(method, path, body, headers)
            return read_response(connection)


def read_response(connection):
    response = connection.getresponse()
    content = response.read().decode()
    is_json = content and response.headers.get_content_type() == "application/json"
    body = json.loads(content, parse_constant=_reject_json_constant) if is_json else content
    return Response(response.status, body, response.headers)


def encode_base64(photo):
    return base64.b64encode(photo if isinstance(photo, bytes) else photo.read_bytes()).decode()


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.02)


@contextmanager
def run_server(home, *arguments, **environment):
    """Run `faceroute serve` with one worker and the offline bundle, unless `arguments` override them.

    On leaving the block, assert that the server exits with status 0 on SIGTERM.
    """
    command = [sys.executable, "-m", "faceroute", "serve", "--port", "0", "--workers", "1", "--bundle", "offline"]
    environment = os.environ | {"FACEROUTE_HOME": str(home), "FACEROUTE_API_KEY": API_KEY} | environment
    log_path = home / "log.txt"
    with log_path.open("w") as output:
        process = subprocess.Popen([*command, *arguments], env=environment, stdout=output, stderr=output)
    try:
        while not (url_match := re.search(r"http://127\.0\.0\.1:(\d+)", log_path.read_text())):
            assert process.poll() is None, log_path.read_text()
            time.sleep(0.05)
        server = Server(process, int(url_match[1]), home)
        assert server.send_request("/healthz", key=None).status == 200
        yield server
    finally:
        process.terminate()
        assert process.wait(60) == 0, log_path.read_text()


def _encode_form_part(value):
    if isinstance(value, Path):
        value = value.read_bytes()
    return ("사진 é.jpg", value) if isinstance(value, bytes) else value


def _reject_json_constant(constant):
    raise AssertionError(f"{constant} is not JSON")

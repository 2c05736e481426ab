"""The steps of one request: admission, authentication, parsing, the endpoint's handler, and logging."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from flask import Request, Response, request
from pydantic import BaseModel
from pydantic_core import to_json

from faceroute.api import limits, monitoring
from faceroute.api.access import Access, authenticate_caller, require_access
from faceroute.api.errors import build_error_response
from faceroute.api.limits import WeightedSemaphore
from faceroute.api.monitoring import logger
from faceroute.api.request_parsing import parse_fields, receive_body
from faceroute.api.schemas import ErrorBody
from faceroute.errors import InvalidSubject, StorageUnavailable
from faceroute.gallery.gallery import Gallery
from faceroute.gallery.records import Caller
from faceroute.results import Identification, Result

JSON_MEDIA_TYPE = "application/json"
ANONYMOUS_CALLER = Caller(name="", role="verify", scores=False)
REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9._=-]{1,128}")


@dataclass
class RequestContext:
    """The state of one request, which is the first argument of every handler."""

    gallery: Gallery
    #: The subject id in the path, or "" if the path has none.
    subject_id: str
    caller: Caller = ANONYMOUS_CALLER
    #: The handler appends its decisions, for the log and the metrics.
    decisions: list[Result | Identification] = field(default_factory=list)


@dataclass(frozen=True)
class Endpoint:
    """A handler, and what `declare_endpoint` records about it."""

    handler: Callable[..., Any]
    access: Access
    #: The models of the handler's `json` and `query` parameters. A handler has at most one of them.
    body_model: type[BaseModel] | None
    query_model: type[BaseModel] | None
    response_media_type: str
    error_body: type[ErrorBody]


class KeySemaphores:
    """The limits of one API key in one worker process."""

    def __init__(self) -> None:
        self.requests = WeightedSemaphore(limits.MAX_REQUESTS_PER_KEY, timeout_seconds=0)
        self.buffered_bytes = WeightedSemaphore(limits.MAX_BUFFERED_BYTES_PER_KEY, limits.QUEUE_TIMEOUT_SECONDS)


class Service:
    """Serves `gallery` within the limits of one worker process. Thread-safe."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._requests = WeightedSemaphore(limits.MAX_REQUESTS, timeout_seconds=0)
        self._buffered_bytes = WeightedSemaphore(limits.MAX_BUFFERED_BYTES, limits.QUEUE_TIMEOUT_SECONDS)
        self._active_requests = WeightedSemaphore(limits.MAX_ACTIVE_REQUESTS, limits.QUEUE_TIMEOUT_SECONDS)
        self._semaphores_by_key: dict[str, KeySemaphores] = {}

    def handle_request(self, endpoint: Endpoint, subject_id: str) -> Response:
        """Run `endpoint` on Flask's current request, log it, and return the response.

        `subject_id` is the id in the path, or "". Every exception becomes an error response.
        """
        start_time = time.perf_counter()
        context = RequestContext(self._gallery, subject_id)
        log_fields: dict[str, Any] = {"request_id": get_request_id(request), "endpoint": endpoint.handler.__name__}
        try:
            with ExitStack() as reservations:
                if endpoint.access is not Access.PUBLIC:
                    self._admit_request(context, endpoint.access, reservations)
                arguments = self._read_arguments(endpoint, context.caller, reservations)
                content = endpoint.handler(context, **arguments)
            response = _build_success_response(content, endpoint.response_media_type)
        except Exception as error:
            error_response = build_error_response(error)
            body = endpoint.error_body.from_code(error_response.code, error_response.message)
            response = build_json_response(body, error_response.status, error_response.headers)
            log_fields["error"] = error_response.code
            if error_response.status == 500:
                logger.exception("unexpected failure", extra={"details": log_fields})
            elif isinstance(error, StorageUnavailable):
                log_fields["cause"] = str(error)
        response.headers.extend([("X-Request-ID", log_fields["request_id"]), ("Cache-Control", "no-store")])
        _record_request(context, log_fields, response.status_code, time.perf_counter() - start_time)
        return response

    def _admit_request(self, context: RequestContext, access: Access, reservations: ExitStack) -> None:
        """Set `context.caller`, check its access, and count the request against its key's and the worker's limits."""
        with self._requests.acquire():
            authorization = request.environ.get("HTTP_AUTHORIZATION", "")
            context.caller = authenticate_caller(authorization, self._gallery.keys.authenticate)
            require_access(access, context.caller)
            if not context.subject_id.isascii():
                _check_path_encoding(request)
        reservations.enter_context(self._get_key_semaphores(context.caller).requests.acquire())
        reservations.enter_context(self._requests.acquire())

    def _read_arguments(self, endpoint: Endpoint, caller: Caller, reservations: ExitStack) -> dict[str, BaseModel]:
        """Return the keyword arguments of the endpoint's handler: `query`, `json`, or none."""
        if endpoint.query_model:
            return {"query": parse_fields(endpoint.query_model, request, b"")}
        if not endpoint.body_model:
            return {}
        key_bytes = self._get_key_semaphores(caller).buffered_bytes
        body = receive_body(
            request,
            lambda byte_count: reservations.enter_context(key_bytes.acquire(byte_count)),
            lambda byte_count: reservations.enter_context(self._buffered_bytes.acquire(byte_count)),
        )
        # Acquired after the upload, so that a slow client does not block the processing of other requests.
        reservations.enter_context(self._active_requests.acquire())
        return {"json": parse_fields(endpoint.body_model, request, body)}

    def _get_key_semaphores(self, caller: Caller) -> KeySemaphores:
        if caller.name not in self._semaphores_by_key:
            self._semaphores_by_key.setdefault(caller.name, KeySemaphores())  # Atomic, if two threads race.
        return self._semaphores_by_key[caller.name]


def get_request_id(request: Request) -> str:
    """Return the X-Request-ID of `request` if it is safe to echo in a header and a log, and otherwise a random id."""
    request_id = request.environ.get("HTTP_X_REQUEST_ID", "")
    return request_id if REQUEST_ID_PATTERN.fullmatch(request_id) else secrets.token_hex(16)


def build_json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a response with `content` as JSON. NumPy scalars become numbers; NaN and infinity become null."""
    body = to_json(content, inf_nan_mode="null", fallback=lambda numpy_scalar: numpy_scalar.item())
    return Response(body, status, headers, content_type=JSON_MEDIA_TYPE)


def _build_success_response(content: Any, media_type: str) -> Response:
    if content is None:
        return Response(status=204, content_type=JSON_MEDIA_TYPE)
    if media_type == JSON_MEDIA_TYPE:
        return build_json_response(content)
    return Response(content, content_type=media_type)


def _check_path_encoding(request: Request) -> None:
    """Reject invalid UTF-8 in the path. Werkzeug would replace it with U+FFFD, which makes distinct ids equal."""
    try:
        request.environ["PATH_INFO"].encode("latin-1").decode()
    except UnicodeError:
        raise InvalidSubject("the subject id in the path must be percent-encoded UTF-8") from None


def _record_request(context: RequestContext, log_fields: dict[str, Any], status: int, seconds: float) -> None:
    monitoring.record_request_metrics(log_fields["endpoint"], status, seconds, context.decisions)
    log_fields |= {
        "status": status,
        "milliseconds": round(seconds * 1000, 2),
        "key": context.caller.name or None,
        "decisions": [decision.id for decision in context.decisions],
    }
    logger.log(logging.INFO if status < 500 else logging.ERROR, "request", extra={"details": log_fields})

"""Read a request's body into memory, and parse it into the fields that a pydantic model validates.

spectree's Flask plugin is not used for this, because it parses with Flask's request object. With spectree 3.0 and
Flask 3.1, it does the following:

- It writes an upload of 600 kB to a temporary file. A photo must never reach the disk unencrypted.
- It accepts `{"fmr": 0.001, "fmr": 0.1}` as 0.1, and ignores `?fmr=0.0001` beside a JSON body, without an error.

Flask's parsing can be changed only for a whole application, which the blueprint may share with a host.
"""

import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, get_origin
from urllib.parse import parse_qsl

from flask import Request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import BadRequest, RequestEntityTooLarge
from werkzeug.wsgi import get_input_stream

from faceroute.api.limits import MAX_BATCH_SIZE, MAX_REQUEST_BYTES
from faceroute.api.multipart_parser import MultipartError, MultipartSegment, PushMultipartParser
from faceroute.faces.clips import MAX_CLIP_FRAMES

#: A body of at most one chunk needs no reservation, so small requests never queue behind large ones.
CHUNK_BYTES = 2**20
# Parsing a body of tiny values or percent escapes would take fifty times its size in memory, so they are counted first.
# JSON values are counted by their commas, and a frame's data URL can contain two more.
MAX_VALUE_COUNT = 4 * MAX_CLIP_FRAMES
MAX_ESCAPE_COUNT = 4_000_000
#: Field names from the client are truncated to this length in error messages.
MAX_QUOTED_NAME_LENGTH = 40

#: Reserves a number of bytes in a semaphore. It can block, or raise `Overloaded`.
ReserveBytes = Callable[[int], object]
FieldPairs = Iterable[tuple[str, Any]]


def receive_body(request: Request, reserve_key_bytes: ReserveBytes, reserve_worker_bytes: ReserveBytes) -> bytes:
    """Read the body of `request` into memory, and return it.

    `reserve_key_bytes` gets the whole Content-Length in advance, but `reserve_worker_bytes` only bytes that have
    arrived, so a stalled upload does not block other keys. Raise `RequestEntityTooLarge` above `MAX_REQUEST_BYTES`,
    and `BadRequest` if the body is truncated or times out.
    """
    declared_bytes = request.content_length or 0
    _check_body_size(declared_bytes)
    if declared_bytes > CHUNK_BYTES:
        reserve_key_bytes(declared_bytes)
    stream = get_input_stream(request.environ)
    body = io.BytesIO()
    received_bytes = 0
    try:
        while chunk := stream.read(CHUNK_BYTES):
            received_bytes += body.write(chunk)
            if received_bytes > max(declared_bytes, CHUNK_BYTES):  # Chunked transfer encoding has no Content-Length.
                _check_body_size(received_bytes)
                reserve_key_bytes(len(chunk))
            if received_bytes > CHUNK_BYTES:
                reserve_worker_bytes(len(chunk))
    except OSError as error:
        raise BadRequest(f"the body timed out or was truncated after {received_bytes:,} bytes") from error
    if received_bytes < declared_bytes:
        raise BadRequest(f"the body was truncated after {received_bytes:,} of {declared_bytes:,} bytes")
    return body.getvalue()


def parse_fields(model: type[BaseModel], request: Request, body: bytes) -> BaseModel:
    """Return the fields in `body` and in the query string of `request`, validated as `model`.

    Raise `BadRequest` for a malformed body, and for a missing, repeated, unknown or invalid field.
    """
    repeatable_names = _get_list_field_names(model)
    if not body:
        pairs: FieldPairs = ()
    elif request.mimetype == "multipart/form-data":
        pairs = _parse_multipart(body, request.mimetype_params.get("boundary", ""))
    elif request.is_json:
        pairs = _parse_json(body).items()
        repeatable_names = frozenset()
    elif request.mimetype == "application/x-www-form-urlencoded":
        pairs = _parse_urlencoded(body)
    else:
        raise BadRequest("the Content-Type must be multipart/form-data or application/json")
    pairs = [*pairs, *_parse_urlencoded(request.query_string)]
    if model.model_config.get("extra") != "forbid":
        pairs = [(name, value) for name, value in pairs if name in model.model_fields]
    try:
        return model.model_validate(_collect_fields(pairs, repeatable_names))
    except ValidationError as error:
        raise BadRequest(_format_validation_error(error, model)) from None


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_REQUEST_BYTES:
        raise RequestEntityTooLarge(f"the request is larger than the limit of {MAX_REQUEST_BYTES // 2**20} MiB")


@cache
def _get_list_field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(name for name, field in model.model_fields.items() if get_origin(field.annotation) is list)


def _collect_fields(pairs: FieldPairs, repeatable_names: Collection[str] = ()) -> dict[str, Any]:
    """Return `pairs` as a dict, with a list for each of `repeatable_names`. Reject any other repeated name."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in repeatable_names:
            fields.setdefault(name, []).append(value)
        elif name in fields:
            raise BadRequest(f"the field {name[:MAX_QUOTED_NAME_LENGTH]!r} is repeated; send it only once")
        else:
            fields[name] = value
    return fields


def _parse_multipart(body: bytes, boundary: str) -> Iterator[tuple[str, bytes | str]]:
    """Yield each part's name and content: bytes for a file or for invalid UTF-8, and otherwise a string."""
    try:
        with PushMultipartParser(boundary, max_segment_count=MAX_VALUE_COUNT) as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    segment = event
                    chunks = []
                elif event:
                    chunks.append(event)
                else:
                    content = b"".join(chunks)
                    yield segment.name or "", _decode_if_utf8(content) if segment.filename is None else content
    except MultipartError as error:
        raise BadRequest(f"the multipart form cannot be parsed: {error}") from error


def _decode_if_utf8(content: bytes) -> bytes | str:
    with suppress(UnicodeDecodeError):
        return content.decode()
    return content


def _parse_json(body: bytes) -> dict[str, Any]:
    if body.count(b",") > MAX_VALUE_COUNT:
        raise BadRequest(
            f"the body has too many values; the limits are {MAX_BATCH_SIZE} items per batch "
            f"and {MAX_CLIP_FRAMES:,} frames per clip"
        )
    try:
        parsed = json.loads(body, object_pairs_hook=_collect_fields)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the body must be a JSON object: {error}") from error
    if not isinstance(parsed, dict):
        raise BadRequest("the body must be a JSON object")
    return parsed


def _parse_urlencoded(content: bytes) -> FieldPairs:
    if not content:
        return ()
    if content.count(b"%") > MAX_ESCAPE_COUNT:
        raise BadRequest(f"the form has over {MAX_ESCAPE_COUNT:,} percent escapes; send it as multipart/form-data")
    try:
        return parse_qsl(content.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_VALUE_COUNT)
    except ValueError as error:
        raise BadRequest(f"the URL-encoded fields cannot be parsed: {error}") from error


def _format_validation_error(error: ValidationError, model: type[BaseModel]) -> str:
    # A misspelt name causes an unknown field and a missing one. The unknown field is more informative, so it is first.
    details = min(error.errors(include_input=False), key=lambda details: details["type"] != "extra_forbidden")
    name = ".".join(map(str, details["loc"]))[:MAX_QUOTED_NAME_LENGTH]
    if details["type"] == "extra_forbidden":
        hint = f"; the fields are {', '.join(model.model_fields)}" if len(details["loc"]) == 1 else ""
        return f"there is no field {name!r}{hint}"
    if details["type"] == "missing":
        return f"the field {name} is missing"
    cause = details["msg"].removeprefix("Value error, ")
    return f"{name}: {cause}" if name else cause

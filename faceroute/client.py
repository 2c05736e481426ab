"""A client for the HTTP API. It imports neither NumPy nor any model.

Example:
    with Client("http://127.0.0.1:8000", key) as client:
        client.enrol("ada", ["reference.jpg"])
        if client.verify("probe.jpg", subject="ada"):
            grant_access()
"""

import base64
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urlencode

import urllib3

from faceroute.errors import Error, UnreadablePhoto

Photo = str | os.PathLike[str] | bytes
FILE_FIELD_NAMES = ("probe", "reference", "photo", "features", "frame")


class ServiceError(Error):
    """The service returned an error response, or no complete response.

    `code` is the service's error code. It is "unreachable" if the connection failed or timed out, and
    "unexpected_reply" if the response was not faceroute's. `status` is the HTTP status, `request_id` identifies the
    request in the service's log, and `retry_after` is in seconds; each is None if the response did not provide it.
    """

    def __init__(
        self,
        message: str,
        code: str = "unreachable",
        status: int | None = None,
        request_id: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.request_id = request_id
        self.retry_after = retry_after


class JsonResponse(dict[str, Any]):
    """A JSON object whose fields are also attributes.

    A decision is true only if it is "match" or "identified". An error and an unusable photo's quality are false.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the response has no field {name!r}; its fields are {', '.join(self)}")
        return self[name]

    def __bool__(self) -> bool:
        if "decision" in self:
            return self["decision"] in ("match", "identified")
        return "error" not in self and self.get("usable", True)


class Client:
    """A client of the service at the base `url`, which authenticates with the API `key`.

    `timeout` is the limit in seconds for connecting and for each read. The client is thread-safe, reuses connections,
    and never retries a request. Use it as a context manager, or call `close`.

    A photo or a video is a file path or bytes, and a list of photos is the frames of a clip. A response is a dict whose
    fields are also attributes. Every request raises `ServiceError` if it fails, and `UnreadablePhoto` if a file cannot
    be read.
    """

    def __init__(self, url: str, key: str, timeout: float = 60) -> None:
        self._base_url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {key.strip()}"}
        self._pool = urllib3.PoolManager(maxsize=32, timeout=timeout, retries=False)

    def verify(
        self,
        probe: Photo | list[Photo],
        reference: Photo | None = None,
        *,
        subject: str | None = None,
        fmr: float | None = None,
        route: str | None = None,
        challenge: str | None = None,
    ) -> JsonResponse:
        """Compare `probe` with either a `reference` photo or the enrolled `subject`, and return the result.

        The result is true only for a match. `fmr` is the target false-match rate, by default the server's. `route`
        names a route that decides alone; it needs an admin key, as does an `fmr` above the server's. `challenge` is the
        id of the liveness challenge that `probe` responds to.
        """
        fields = {"reference": reference, "subject": subject, "fmr": fmr, "route": route, "challenge": challenge}
        return self._send_form("POST", "/v1/verify", [*_build_probe_fields(probe), *fields.items()])

    def challenge(self, subject: str) -> JsonResponse:
        """Create a liveness challenge for `subject`, and return its `id`, `turns` and `expires` (Unix seconds)."""
        return self._send_form("POST", "/v1/challenges", [("subject", subject)])

    def verify_batch(self, items: Iterable[Mapping[str, Any]]) -> list[JsonResponse]:
        """Verify up to 64 `items` in one request, and return their results in order.

        Each item maps the parameter names of `verify` to values, and its `probe` is one file. The result of an item
        that fails is false and has an `error` field.
        """
        encoded_items = [_encode_batch_item(item) for item in items]
        return self._request_json("POST", "/v1/verify/batch", json={"items": encoded_items}).results

    def identify(self, probe: Photo | list[Photo], rate: float | None = None) -> JsonResponse:
        """Search the gallery for `probe`, and return the identification, which is true only if it names a `subject`.

        `rate` is the target false-positive identification rate. The default is the server's, and a higher rate needs an
        admin key.
        """
        return self._send_form("POST", "/v1/identify", [*_build_probe_fields(probe), ("rate", rate)])

    def identify_each(self, video: Photo | list[Photo], rate: float | None = None) -> list[JsonResponse]:
        """Return an identification for each person in `video`. `rate` applies to each search, as in `identify`."""
        return self._send_form("POST", "/v1/identify/each", [*_build_probe_fields(video), ("rate", rate)]).people

    def faces(self, photo: Photo) -> list[JsonResponse]:
        """Return every face in `photo`, largest first, with its `quality`, `box`, `eyes` and `embedding`.

        This needs a key that may see scores.
        """
        return self._send_form("POST", "/v1/faces", [("photo", photo)]).faces

    def candidates(self, probe: Photo, k: int = 5) -> list[JsonResponse]:
        """Return the `k` subjects most similar to `probe`, best first, each with `subject`, `score` and `llr`.

        No threshold applies, so this is not an identification. It needs a key that may see scores.
        """
        return self._send_form("POST", "/v1/candidates", [("probe", probe), ("k", k)]).candidates

    def quality(self, photo: Photo) -> JsonResponse:
        """Return the `quality` of `photo` and any `reasons` to retake it. The response is true if it is `usable`."""
        return self._send_form("POST", "/v1/quality", [("photo", photo)])

    def feedback(self, decision_id: str, same_person: bool) -> None:
        """Report the ground truth of the decision `decision_id`: `same_person` is true for a genuine attempt."""
        self._request_json("POST", "/v1/feedback", json={"id": decision_id, "same_person": same_person})

    def enrol(self, subject: str, photos: Iterable[Photo] | Photo, replace: bool = False) -> JsonResponse:
        """Enrol the id `subject` with `photos`, or add them to it, and return the enrolment. This needs an admin key.

        With `replace`, the subject's existing photos are removed.
        """
        if isinstance(photos, str | os.PathLike | bytes):
            photos = [photos]
        fields = [("photo", photo) for photo in photos]
        return self._send_form("PUT" if replace else "POST", f"{_build_subject_path(subject)}/photos", fields)

    def subject(self, subject: str) -> JsonResponse:
        """Return the details and state of `subject`. This needs an admin key."""
        return self._request_json("GET", _build_subject_path(subject))

    def describe(self, subject: str, name: str | None = None, fields: Mapping[str, str] | None = None) -> JsonResponse:
        """Set the display `name` and custom `fields` of `subject`, and return the subject. This needs an admin key.

        An omitted value is unchanged, and an empty string removes a value.
        """
        details = {"name": name, "fields": dict(fields or {})}
        return self._request_json("POST", f"{_build_subject_path(subject)}/details", json=details)

    def subjects(self, find: str | None = None, state: str | None = None) -> Iterator[JsonResponse]:
        """Yield the enrolled subjects, requesting pages as needed. This needs an admin key.

        `find` selects subjects whose id or name contains all of its words. `state` selects those that are "locked",
        "suspended" or "enrolled_twice".
        """
        cursor = None
        while True:
            page = self._request_json("GET", f"/v1/subjects?{_encode_query(find=find, state=state, after=cursor)}")
            yield from page.subjects
            cursor = page.next
            if cursor is None:
                return

    def suspend(self, subject: str) -> JsonResponse:
        """Exclude `subject` from verification and identification, and return the subject. This needs an admin key."""
        return self._request_json("POST", f"{_build_subject_path(subject)}/suspend")

    def resume(self, subject: str) -> JsonResponse:
        """End the suspension of `subject`, and return the subject. This needs an admin key."""
        return self._request_json("POST", f"{_build_subject_path(subject)}/resume")

    def erase(self, subject: str) -> list[str]:
        """Erase `subject`, and return the ids of remaining subjects with the same face. This needs an admin key."""
        header = self._send_request("DELETE", _build_subject_path(subject)).headers.get("X-Linked-Subjects", "")
        return [unquote(linked_id) for linked_id in header.split(",") if linked_id]

    def clear_attempts(self, subject: str | None = None, key: str | None = None) -> None:
        """Clear the failed attempts of `subject`, of the API key named `key`, or both. This needs an admin key."""
        self._send_request("DELETE", f"/v1/attempts?{_encode_query(subject=subject, key=key)}")

    def audit(
        self,
        subject: str | None = None,
        key: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[JsonResponse]:
        """Yield the rows of the audit trail, oldest first. This needs an admin key.

        `subject` and `key` (the name of an API key) filter the rows. `since` and `until` bound their time, and are
        local time unless they have a time zone.
        """
        query = _encode_query(
            subject=subject,
            key=key,
            since=since.timestamp() if since else None,
            until=until.timestamp() if until else None,
        )
        response = self._send_request("GET", f"/v1/audit?{query}", preload_content=False)
        with response, self._convert_connection_errors():
            for line in response:
                yield json.loads(line, object_hook=JsonResponse)

    def routes(self) -> JsonResponse:
        """Return each route's traffic, mean duration and accuracy. This needs a key that may see scores."""
        return self._request_json("GET", "/v1/routes")

    def door_bundle(self) -> JsonResponse:
        """Return the components that an edge device must run. This needs an edge key."""
        return self._request_json("GET", "/v1/edge/bundle")

    def send_features(
        self, packet: bytes, subject: str | None = None, rate: float | None = None, share: float | None = None
    ) -> JsonResponse:
        """Send an edge device's feature `packet`, and return the decision or a request for more features.

        With `subject` the server verifies, and otherwise it identifies at `rate`. `share` is the fraction of the rate
        that this attempt uses. This needs an edge key. `faceroute.edge.door.Door` implements the whole protocol.
        """
        fields = {"features": packet, "subject": subject, "rate": rate, "share": share}
        return self._send_form("POST", "/v1/edge/features", fields.items())

    def close(self) -> None:
        """Close the pooled connections."""
        self._pool.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_form(self, method: str, path: str, fields: Iterable[tuple[str, Any]]) -> JsonResponse:
        parts: list[tuple[str, Any]] = []
        for name, value in _omit_none(fields):
            if name in FILE_FIELD_NAMES:
                parts.append((name, (name, _read_file(value), "application/octet-stream")))
            else:
                parts.append((name, str(value)))
        return self._request_json(method, path, fields=parts)

    def _request_json(self, method: str, path: str, **options: Any) -> JsonResponse:
        response = self._send_request(method, path, **options)
        try:
            return json.loads(response.data, object_hook=JsonResponse)
        except ValueError:
            raise _build_service_error(response) from None

    def _send_request(self, method: str, path: str, **options: Any) -> urllib3.BaseHTTPResponse:
        with self._convert_connection_errors():
            response = self._pool.request(method, self._base_url + path, headers=self._headers, **options)
            if response.status >= 300:
                raise _build_service_error(response)
            return response

    @contextmanager
    def _convert_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            raise ServiceError(f"no complete response from {self._base_url}: {error}") from error


def _build_service_error(response: urllib3.BaseHTTPResponse) -> ServiceError:
    try:
        error = response.json()["error"]
        message = error["message"]
        code = error["code"]
    except (ValueError, KeyError, TypeError):
        message = f"the response with status {response.status} is not from faceroute"
        code = "unexpected_reply"
    retry_header = response.headers.get("Retry-After", "")
    retry_after = int(retry_header) if retry_header.isdecimal() else None
    return ServiceError(message, code, response.status, response.headers.get("X-Request-ID"), retry_after)


def _read_file(source: Photo) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    try:
        return Path(source).read_bytes()
    except (OSError, TypeError) as error:
        raise UnreadablePhoto(f"a photo must be bytes or the path of a file: {error}") from error


def _encode_batch_item(item: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: base64.b64encode(_read_file(value)).decode() if name in FILE_FIELD_NAMES else value
        for name, value in _omit_none(item.items())
    }


def _build_probe_fields(probe: Photo | list[Photo]) -> list[tuple[str, Photo]]:
    if isinstance(probe, list):
        return [("frame", frame) for frame in probe]
    return [("probe", probe)]


def _omit_none(fields: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in fields if value is not None]


def _build_subject_path(subject_id: str) -> str:
    return f"/v1/subjects/{quote(subject_id, safe='')}"


def _encode_query(**fields: Any) -> str:
    return urlencode(_omit_none(fields.items()))

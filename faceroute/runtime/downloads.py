"""Download a file over HTTP, with retries, a size limit and a checksum."""

import hashlib
import re
import threading
from contextlib import suppress
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from faceroute.errors import ModelUnavailable

MAX_DOWNLOAD_BYTES = 256 * 2**20
MAX_RETRY_DELAY_SECONDS = 30
REACHABILITY_TIMEOUT_SECONDS = 1.5
TIMEOUT = urllib3.Timeout(connect=5, read=15)
RATE_LIMIT_RESET = re.compile(r";\s*t=([0-9]{1,9})")


class HostUnreachable(ModelUnavailable):
    """The retries were exhausted, and the last one received no HTTP response."""


class RateLimitRetry(urllib3.Retry):
    """Also reads the delay from the header `RateLimit: "resolvers";r=0;t=SECONDS`, which the hub sends with 429."""

    def get_retry_after(self, response: BaseHTTPResponse) -> float | None:
        """Return the delay that `response` requests in seconds, at most `MAX_RETRY_DELAY_SECONDS`, or None."""
        delay_seconds = None
        with suppress(exceptions.InvalidHeader):
            delay_seconds = super().get_retry_after(response)
        reset = RATE_LIMIT_RESET.search(response.headers.get("RateLimit", ""))
        if delay_seconds is None and reset and response.status == 429:
            delay_seconds = int(reset[1])
        return None if delay_seconds is None else min(delay_seconds, MAX_RETRY_DELAY_SECONDS)


RETRY_POLICY = RateLimitRetry(
    total=12,
    connect=2,
    read=3,
    status=3,
    other=2,
    redirect=5,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.5,
    raise_on_status=False,
)


def download_file(url: str, sha256: str, token: str = "") -> bytes:
    """Return the content at `url`, which must have the hexadecimal digest `sha256`.

    `token` is sent as a bearer token to `url` only, never to the target of a redirect.
    Raise `ModelUnavailable` on failure, as its subclass `HostUnreachable` if no response arrived.
    """
    try:
        return _fetch_content(url, sha256, token)
    except exceptions.MaxRetryError as error:
        raise HostUnreachable(f"could not download {url} after retries ({error.reason})") from error
    except (exceptions.HTTPError, ValueError) as error:
        raise ModelUnavailable(f"could not download {url} ({error})") from error


def is_reachable(url: str) -> bool:
    """Return whether one request for `url` gets a status below 400 within `REACHABILITY_TIMEOUT_SECONDS`."""
    status = get_status_code(url)
    return status is not None and status < 400


def get_status_code(url: str) -> int | None:
    """Return the HTTP status of one request for `url`, or None if none arrives in `REACHABILITY_TIMEOUT_SECONDS`."""
    statuses = []

    def record_status() -> None:
        with suppress(exceptions.HTTPError, ValueError), _send_request(url, {}, retries=False) as response:
            statuses.append(response.status)

    # Socket timeouts do not cover name resolution, and apply to each of a host's addresses in turn.
    thread = threading.Thread(target=record_status, daemon=True)
    thread.start()
    thread.join(REACHABILITY_TIMEOUT_SECONDS)
    return statuses[0] if statuses else None


def _fetch_content(url: str, sha256: str, token: str) -> bytes:
    """urllib3 retries a request until its headers arrive. A streamed body's errors are passed to the same `Retry`."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request_url = url
    retries: urllib3.Retry = RETRY_POLICY
    while True:
        with _send_request(request_url, headers, retries) as response:
            retries = response.retries or retries
            if location := response.get_redirect_location():
                retries = retries.increment("GET", request_url, response)
                request_url = urljoin(request_url, location)
                headers = {}
            elif response.status == 401 and headers:
                headers = {}  # The models are public, so an expired token must not block them.
            elif response.status != 200:
                raise ModelUnavailable(f"could not download {url} (HTTP status {response.status})")
            else:
                try:
                    return _read_body(response, url, sha256)
                except (exceptions.ProtocolError, exceptions.ReadTimeoutError, exceptions.SSLError) as error:
                    retries = _wait_before_retry(retries, url, error)


def _wait_before_retry(retries: urllib3.Retry, url: str, error: Exception) -> urllib3.Retry:
    try:
        retries = retries.increment("GET", url, error=error)
    except exceptions.MaxRetryError:
        raise ModelUnavailable(f"the download of {url} was interrupted, and so were its retries ({error})") from error
    retries.sleep()
    return retries


def _read_body(response: BaseHTTPResponse, url: str, sha256: str) -> bytes:
    content = response.read(MAX_DOWNLOAD_BYTES)
    if hashlib.sha256(content).hexdigest() == sha256:
        return content
    if len(content) < MAX_DOWNLOAD_BYTES:
        response.read(1)  # urllib3 may return a truncated body first, and raise on the next read.
        if "Content-Length" not in response.headers and not response.chunked:
            raise exceptions.ProtocolError(f"the connection closed after {len(content)} bytes")
    raise ModelUnavailable(f"{url} is corrupt or is another model: expected SHA-256 {sha256}")


def _send_request(url: str, headers: dict[str, str], retries: urllib3.Retry | bool) -> BaseHTTPResponse:
    return _create_pool_manager(url).request(
        "GET", url, headers=headers, retries=retries, timeout=TIMEOUT, redirect=False, preload_content=False
    )


def _create_pool_manager(url: str) -> urllib3.PoolManager:
    """Apply `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, which urllib3 does not read."""
    target = urlsplit(url)
    if target.scheme not in ("http", "https"):
        raise ValueError("the URL must start with https:// or http://")
    proxy_url = getproxies().get(target.scheme)
    if not proxy_url or proxy_bypass(target.netloc):
        return urllib3.PoolManager()
    proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
    credentials, _, address = proxy.netloc.rpartition("@")
    proxy_headers = urllib3.make_headers(proxy_basic_auth=unquote(credentials) or None)
    return urllib3.ProxyManager(f"{proxy.scheme}://{address}", proxy_headers=proxy_headers)

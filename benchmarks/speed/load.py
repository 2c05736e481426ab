"""The HTTP service under load, on loopback with the ORL faces.

soak   Mixed requests from 16 clients. It reports the workers' memory, and exits with 1 on a 5xx response or on a
       result that differs from that of a serial run.
flood  256 clients, far more than the service admits. It reports how quickly the excess requests are rejected.
"""

import os
import random
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.common.arguments import add_bundle_argument
from benchmarks.common.isolation import NO_LOCKOUT_ARGUMENTS, use_temporary_home
from benchmarks.common.tables import Rows, print_table
from benchmarks.speed.server import API_KEY, HOST, Server, run_server
from faceroute.client import Client, JsonResponse, ServiceError
from faceroute.datasets.photos import SAMPLE_FACES

DEFAULT_REQUEST_COUNTS = {"soak": 100_000, "flood": 5_000}
SOAK_CLIENT_COUNT = 16
FLOOD_CLIENT_COUNT = 256
MAX_DISTINCT_REQUEST_COUNT = 1000
SOAK_PHASE_COUNT = 10
GENUINE_PROBABILITY = 0.9
# Ranges of ORL's subject numbers. A transient subject is enrolled and erased during the run.
ENROLLED_SUBJECTS = range(1, 25)
PROBE_SUBJECTS = range(1, 33)
TRANSIENT_SUBJECTS = range(33, 41)
#: The response fields that must not depend on concurrent requests.
DETERMINISTIC_FIELDS = ("decision", "subject", "reasons", "quality", "photos")
SERVER_FAILURE = "5xx or no response"

Request = Callable[[], object]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scenario", choices=DEFAULT_REQUEST_COUNTS)
    parser.add_argument("--requests", type=int, metavar="N", help="default: 100,000 for soak, 5,000 for flood")
    add_bundle_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    request_count = arguments.requests or DEFAULT_REQUEST_COUNTS[arguments.scenario]
    # A lockout would make the results depend on the order of the requests.
    command = [sys.executable, "-m", "faceroute", "serve", "--bundle", arguments.bundle, *NO_LOCKOUT_ARGUMENTS]
    with (
        use_temporary_home() as home,
        run_server(lambda port: [*command, f"--port={port}"], os.environ, home, min_worker_count=1) as server,
        Client(f"http://{HOST}:{server.port}", API_KEY) as client,
    ):
        for subject in ENROLLED_SUBJECTS:
            client.enrol(f"s{subject}", [read_photo(subject, position) for position in (1, 2, 3)])
        if arguments.scenario == "soak":
            rows = build_soak_table(client, server, request_count)
        else:
            rows = build_flood_table(client, request_count)
        print_table(f"{arguments.scenario}, {arguments.bundle} bundle", rows)


def read_photo(subject: int, position: int) -> bytes:
    """Return the photo at the 1-based `position` among the sorted files of `subject`. Some subjects lack a file."""
    return sorted((SAMPLE_FACES / f"s{subject}").glob("*.png"))[position - 1].read_bytes()


def run_request(request: Request) -> object:
    """Return the deterministic fields of the response, the code of a 4xx error, or `SERVER_FAILURE`."""
    try:
        return select_deterministic_fields(request())
    except ServiceError as error:
        if error.status and error.status < 500:
            return error.code
        return SERVER_FAILURE


def select_deterministic_fields(response: object) -> object:
    if isinstance(response, list):
        return [select_deterministic_fields(item) for item in response]
    if isinstance(response, JsonResponse):
        return [response.get(name) for name in DETERMINISTIC_FIELDS]
    return response


def run_subject_lifecycle(client: Client, subject: int) -> list[object]:
    """Enrol `subject` under a new id, verify it, send feedback, and erase it."""
    subject_id = f"transient/{os.urandom(8).hex()}"
    added = client.enrol(subject_id, read_photo(subject, 1)).added
    result = client.verify(read_photo(subject, 2), subject=subject_id)
    client.feedback(result.id, True)
    client.erase(subject_id)
    return [added, result]


def sample_request(client: Client, rng: random.Random) -> Request:
    claimed_subject = rng.choice(ENROLLED_SUBJECTS)
    true_subject = claimed_subject if rng.random() < GENUINE_PROBABILITY else rng.choice(PROBE_SUBJECTS)
    probe = read_photo(true_subject, rng.randint(4, 9))
    truncated_probe = probe[:200]
    subject_id = f"s{claimed_subject}"
    batch = [{"probe": probe, "subject": batch_subject_id} for batch_subject_id in (subject_id, "s1", "nobody")]
    weighted_requests: list[tuple[Request, int]] = [
        (partial(client.verify, probe, subject=subject_id), 56),
        (partial(client.verify, probe, read_photo(claimed_subject, 1)), 5),
        (partial(client.identify, probe), 3),
        (partial(client.quality, probe), 15),
        (partial(client.verify_batch, batch), 1),
        (partial(client.subject, subject_id), 11),
        (partial(client.verify, truncated_probe, subject=subject_id), 4),
        (partial(client.verify, probe, subject="nobody"), 4),
        (partial(run_subject_lifecycle, client, rng.choice(TRANSIENT_SUBJECTS)), 1),
    ]
    requests, weights = zip(*weighted_requests, strict=True)
    return rng.choices(requests, weights)[0]


def record_expected_outcomes(client: Client, requests: list[Request]) -> list[tuple[object, object]]:
    """Run `requests` serially, with no transient subject enrolled and then with one for each client.

    The threshold of an identification rises with the gallery's size, so both outcomes of a request are valid.
    """
    smallest_gallery_outcomes = [run_request(request) for request in requests]
    for index in range(SOAK_CLIENT_COUNT):
        client.enrol(f"transient/{index}", read_photo(TRANSIENT_SUBJECTS[index % len(TRANSIENT_SUBJECTS)], 1))
    largest_gallery_outcomes = [run_request(request) for request in requests]
    for index in range(SOAK_CLIENT_COUNT):
        client.erase(f"transient/{index}")
    return list(zip(smallest_gallery_outcomes, largest_gallery_outcomes, strict=True))


def build_soak_table(client: Client, server: Server, request_count: int) -> Rows:
    """Yield cumulative counts after each phase. Raise `SystemExit` at the end if any request failed or differed."""
    rng = random.Random(0)
    requests = [sample_request(client, rng) for _ in range(min(request_count, MAX_DISTINCT_REQUEST_COUNT))]
    expected_outcomes = record_expected_outcomes(client, requests)
    phase_size = request_count // SOAK_PHASE_COUNT
    failure_count = 0
    mismatch_count = 0
    yield ["Requests", SERVER_FAILURE, "Different from the serial run", "Workers' memory"]
    with ThreadPoolExecutor(SOAK_CLIENT_COUNT) as pool:
        for phase in range(1, SOAK_PHASE_COUNT + 1):
            indices = rng.choices(range(len(requests)), k=phase_size)
            outcomes = pool.map(run_request, [requests[index] for index in indices])
            for index, outcome in zip(indices, outcomes, strict=True):
                if outcome == SERVER_FAILURE:
                    failure_count += 1
                if outcome not in expected_outcomes[index]:
                    mismatch_count += 1
            megabytes = sum(worker.memory_info().rss for worker in server.process.children()) / 1e6
            yield [f"{phase * phase_size:,}", str(failure_count), str(mismatch_count), f"{megabytes:.0f} MB"]
    if failure_count or mismatch_count:
        raise SystemExit(f"{failure_count} requests failed, and {mismatch_count} differed from the serial run")


def time_request(request: Request) -> tuple[str, float]:
    """Return the status and the latency in milliseconds. After an error, first wait as long as `Retry-After` says."""
    start_time = time.perf_counter()
    try:
        request()
    except ServiceError as error:
        milliseconds = 1000 * (time.perf_counter() - start_time)
        time.sleep(error.retry_after or 0)
        return f"{error.status} {error.code}", milliseconds
    return "200", 1000 * (time.perf_counter() - start_time)


def build_flood_table(client: Client, request_count: int) -> Rows:
    request = partial(client.verify, read_photo(1, 4), read_photo(1, 1))
    latencies_by_status = defaultdict(list)
    with ThreadPoolExecutor(FLOOD_CLIENT_COUNT) as pool:
        for status, milliseconds in pool.map(time_request, [request] * request_count):
            latencies_by_status[status].append(milliseconds)
    yield ["Status", "Requests", "Median", "99th percentile"]
    for status, latencies in sorted(latencies_by_status.items(), key=lambda item: -len(item[1])):
        median_ms, p99_ms = np.percentile(latencies, (50, 99))
        yield [status, f"{len(latencies):,}", f"{median_ms:.0f} ms", f"{p99_ms:.0f} ms"]

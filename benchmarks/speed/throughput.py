"""The `http` section of the `speed` benchmark. Each server has two workers, on the same two cores as the clients."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

import faceroute
from benchmarks.common.isolation import NO_LOCKOUT_LIMITS
from benchmarks.common.peers import ADAPTERS_DIRECTORY, DEEPFACE, Attempt, read_peak_megabytes
from benchmarks.common.tables import Rows, print_table
from benchmarks.common.timing import measure_milliseconds
from benchmarks.speed.server import (
    WORKER_COUNT,
    Request,
    Server,
    encode_request,
    run_faceroute_server,
    run_pinned_server,
    send_request,
)

CLIENT_COUNT = 8
MAX_SERIAL_CALL_COUNT = 100
SERIAL_ROUND_SIZE = 10
DEEPFACE_LABEL = "DeepFace, two photos"

Call = Callable[[], object]


class Throughput(NamedTuple):
    requests_per_second: float
    p99_milliseconds: float
    peak_worker_megabytes: float


class Variants(NamedTuple):
    """The same verifications as HTTP requests, as `Gallery` calls and as `Verifier` calls."""

    requests: list[Request]
    gallery_calls: list[Call]
    verifier_calls: list[Call]


def print_http_tables(attempts: Sequence[Attempt], bundle_name: str, load_seconds: float, home: Path) -> None:
    """Print throughput under `load_seconds` of load, and serial latency. `home` must be `FACEROUTE_HOME`."""
    throughputs = {DEEPFACE_LABEL: measure_deepface_throughput(attempts, load_seconds, home)}
    latency_rows = [["Call", "HTTP ms", "Gallery ms", "Verifier ms", "Times Gallery", "Times Verifier"]]
    with (
        faceroute.open_gallery(bundle=bundle_name, limits=NO_LOCKOUT_LIMITS) as gallery,
        run_faceroute_server(home) as server,
    ):
        for label, variants in prepare_variants(attempts, gallery, faceroute.load(bundle_name)).items():
            throughputs[f"faceroute, {label}"] = measure_throughput(server, variants.requests, load_seconds)
            http_ms, gallery_ms, verifier_ms = measure_serial_milliseconds(server, variants)
            values = (http_ms, gallery_ms, verifier_ms, http_ms / gallery_ms, http_ms / verifier_ms)
            latency_rows.append([label, *(f"{value:.2f}" for value in values)])
    print_table(
        f"HTTP on MUCT: {WORKER_COUNT} workers and {CLIENT_COUNT} clients on two cores",
        build_throughput_table(throughputs),
    )
    print_table("One client. The service and the Gallery record each decision; the Verifier does not", latency_rows)


def build_throughput_table(throughputs: dict[str, Throughput]) -> Rows:
    yield ["Server", "Requests per second", "p99 ms", "Worker's peak MB", "Times DeepFace"]
    for label, throughput in throughputs.items():
        speedup = throughput.requests_per_second / throughputs[DEEPFACE_LABEL].requests_per_second
        yield [label, *(f"{value:.0f}" for value in throughput), f"{speedup:.1f}"]


def prepare_variants(
    attempts: Sequence[Attempt], gallery: faceroute.Gallery, verifier: faceroute.Verifier
) -> dict[str, Variants]:
    """Enrol the references of `attempts`. Return the attempts as verifications by subject id, and of two photos."""
    templates = {}
    for references in dict.fromkeys(attempt.references for attempt in attempts):
        templates[references] = verifier.template(references)
        gallery.enrol(references[0].stem, references)
    by_subject = Variants([], [], [])
    two_photos = Variants([], [], [])
    for attempt in attempts:
        probe = attempt.probe.read_bytes()
        reference_path = attempt.references[0]
        subject_id = reference_path.stem
        by_subject.requests.append(encode_request("/v1/verify", {"probe": attempt.probe, "subject": subject_id}))
        by_subject.gallery_calls.append(partial(gallery.verify, probe, subject_id))
        by_subject.verifier_calls.append(partial(verifier.verify, probe, templates[attempt.references]))
        reference = reference_path.read_bytes()
        two_photos.requests.append(encode_request("/v1/verify", {"probe": attempt.probe, "reference": reference_path}))
        two_photos.gallery_calls.append(partial(gallery.compare, probe, reference))
        two_photos.verifier_calls.append(partial(verifier.verify, probe, reference))
    return {"by subject": by_subject, "two photos": two_photos}


def measure_throughput(server: Server, requests: Sequence[Request], load_seconds: float) -> Throughput:
    """Send `requests` repeatedly from `CLIENT_COUNT` threads for `load_seconds`."""

    def run_client(duration_seconds: float, client_index: int) -> list[float]:
        latencies = []
        client_requests = cycle(requests[client_index::CLIENT_COUNT])
        deadline = time.perf_counter() + duration_seconds
        with server.open_connection() as connection:
            while time.perf_counter() < deadline:
                latencies.append(measure_milliseconds(partial(send_request, connection, next(client_requests))))
        return latencies

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        # The first phase waits until the workers respond, and the second warms them up.
        for warm_up_seconds in (0.01, load_seconds / 4):
            list(pool.map(partial(run_client, warm_up_seconds), range(CLIENT_COUNT)))
        start_time = time.perf_counter()
        milliseconds = np.concatenate(list(pool.map(partial(run_client, load_seconds), range(CLIENT_COUNT))))
    return Throughput(
        requests_per_second=len(milliseconds) / (time.perf_counter() - start_time),
        p99_milliseconds=float(np.quantile(milliseconds, 0.99)),
        peak_worker_megabytes=max(map(read_peak_megabytes, server.process.children())),
    )


def measure_serial_milliseconds(server: Server, variants: Variants) -> list[float]:
    """Return the mean latency over HTTP, through the gallery and through the verifier, which alternate by round."""
    latencies: list[list[float]] = [[], [], []]
    with server.open_connection() as connection:
        http_calls: list[Call] = [partial(send_request, connection, request) for request in variants.requests]
        for start in range(0, min(len(http_calls), MAX_SERIAL_CALL_COUNT), SERIAL_ROUND_SIZE):
            for index, calls in enumerate((http_calls, variants.gallery_calls, variants.verifier_calls)):
                latencies[index].extend(map(measure_milliseconds, calls[start : start + SERIAL_ROUND_SIZE]))
    return [float(np.mean(milliseconds)) for milliseconds in latencies]


def measure_deepface_throughput(attempts: Sequence[Attempt], load_seconds: float, home: Path) -> Throughput:
    # DeepFace reads an empty form field as false.
    options = {"model_name": "SFace", "detector_backend": "yunet", "enforce_detection": ""}
    requests = []
    for index, attempt in enumerate(attempts):
        fields: dict[str, str | Path] = {"img1": attempt.probe, "img2": attempt.references[0], **options}
        # DeepFace occasionally fails to find the form in a request. Such a response counts as served, except for each
        # client's first request, which shows that the server works.
        requests.append(encode_request("/verify", fields, allows_error=index >= CLIENT_COUNT))
    command = [
        DEEPFACE.python_executable,
        "-m",
        "gunicorn",
        f"--workers={WORKER_COUNT}",
        "--no-control-socket",
        f"--chdir={ADAPTERS_DIRECTORY}",
        "with_deepface:create_app()",
    ]
    with run_pinned_server(command, "--bind=127.0.0.1:", home) as server:
        return measure_throughput(server, requests, load_seconds)

"""Run real edge device processes against a real server, and compare their events with uploads of the same frames."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from fractions import Fraction

import av
import cv2
import numpy as np
from servers import API_KEY

from faceroute.client import Client
from faceroute.edge.door import WINDOW_SECONDS

#: Uploads repeat the devices' failed attempts, so a lockout would make their decisions differ.
NO_LOCKOUT_ARGUMENTS = ("--subject-attempts", "1000000", "--key-attempts", "1000000")
EMPTY_FRAME_LEVEL = 90


@dataclass
class Transaction:
    #: The id of the subject who is in the frames.
    subject: str
    #: None at a device that identifies.
    claimed_id: str | None
    #: JPEG files. All transactions of one device have the same number.
    frames: list[bytes]


@dataclass
class Outcome:
    transaction: Transaction
    event: dict
    #: The JPEG file of the selected frame.
    photo: bytes
    #: Whether an upload of the pixels that the device saw gave the event's decision and subject.
    agrees_with_pixel_upload: bool = False
    #: Whether an upload of `photo` did.
    agrees_with_file_upload: bool = False


class CountingProxy:
    """A TCP proxy to the loopback port `server_port` that records the size of every chunk in either direction.

    After `decision_count` decisions, it holds further requests until the event `resume` is set.
    """

    def __init__(self, server_port, decision_count, resume):
        self._server_port = server_port
        self._remaining_decision_count = decision_count
        self._resume = resume
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.chunk_sizes = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self._resume.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve_connection, args=(client,), daemon=True).start()

    def _serve_connection(self, client):
        address = ("127.0.0.1", self._server_port)
        with client, socket.create_connection(address) as server, ThreadPoolExecutor(1) as pool:
            pool.submit(self._forward_chunks, server, client, is_request=False)
            self._forward_chunks(client, server, is_request=True)

    def _forward_chunks(self, source, sink, is_request):
        with suppress(OSError):
            while chunk := source.recv(65536):
                self.chunk_sizes.append(len(chunk))
                if not is_request:
                    self._remaining_decision_count -= chunk.count(b'"id":"')
                elif self._remaining_decision_count <= 0:
                    self._resume.wait()
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)


def decode_photo(photo):
    """Return the BGR pixels of the image file content `photo`."""
    return cv2.imdecode(np.frombuffer(photo, np.uint8), cv2.IMREAD_COLOR)


def write_lossless_video(path, frames, frame_rate):
    """Write the BGR `frames` at `frame_rate` per second, and return `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("huffyuv", Fraction(frame_rate).limit_denominator(1000))
        encoder = stream.codec_context
        encoder.pix_fmt = "rgb24"
        for index, frame in enumerate(frames):
            if index == 0:
                encoder.height, encoder.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())
    return path


def start_device(directory, name, transactions, server_url, key):
    """Start `faceroute edge` on a video in which each of `transactions` lasts one window, and return the process."""
    frame_rate = len(transactions[0].frames) / WINDOW_SECONDS
    video_path = write_lossless_video(directory / f"{name}.avi", _generate_frames(transactions), frame_rate)
    command = [sys.executable, "-m", "faceroute", "edge", video_path]
    command += ["--server", server_url, "--no-liveness", "--timeout", "600"]
    if transactions[0].claimed_id is not None:
        badges_path = directory / name
        badges_path.write_text("".join(f"{transaction.claimed_id}\n" for transaction in transactions))
        command += ["--badges", badges_path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"FACEROUTE_EDGE_KEY": key})


def run_edge_devices(server, gallery, transactions_by_device, new_subjects, next_bundle):
    """Run one device for each list of transactions. Return each one's outcomes and its total traffic in bytes.

    After every device's first event, `new_subjects`, a mapping from ids to photos, are enrolled and the gallery
    migrates to `next_bundle`. No device passes half of its transactions before both have finished, so new subjects may
    appear in the second half.
    """
    gallery_changed = threading.Event()
    with ExitStack() as stack:
        admin = stack.enter_context(Client(server.url, API_KEY))
        devices = []
        for index, transactions in enumerate(transactions_by_device):
            name = f"device{index}"
            proxy = stack.enter_context(closing(CountingProxy(server.port, len(transactions) // 2, gallery_changed)))
            key = gallery.keys.create(name, "edge")
            process = stack.enter_context(start_device(server.home, name, transactions, proxy.url, key))
            stack.callback(process.kill)
            devices.append((transactions, process, proxy))

        first_lines = [process.stdout.readline() for _, process, _ in devices]
        with ThreadPoolExecutor(1) as pool:
            migration = pool.submit(gallery.move, next_bundle)
            for subject_id, photos in new_subjects.items():
                admin.enrol(subject_id, photos)
            migration.result()
        gallery_changed.set()

        results = []
        all_outcomes = []
        for (transactions, process, proxy), first_line in zip(devices, first_lines, strict=True):
            outcomes = _parse_outcomes(transactions, [first_line, *process.stdout])
            results.append((outcomes, sum(proxy.chunk_sizes)))
            all_outcomes += outcomes
        _compare_with_uploads(admin, gallery, all_outcomes)
        gallery.roll_back()
        _compare_with_uploads(admin, gallery, all_outcomes)
    return results


def _generate_frames(transactions):
    """Yield the frames of `transactions`. An empty frame follows each one that has no claimed id."""
    for transaction in transactions:
        frames = [decode_photo(photo) for photo in transaction.frames]
        yield from frames
        if transaction.claimed_id is None:
            yield np.full_like(frames[0], EMPTY_FRAME_LEVEL)


def _parse_outcomes(transactions, output_lines):
    """Return an outcome for each of `transactions`, from the device's one line of JSON for each."""
    outcomes = []
    first_frame_index = 0
    for transaction, event in zip(transactions, map(json.loads, output_lines), strict=True):
        assert event["frame"] is not None, event
        frame_offset = event["frame"] - first_frame_index
        assert 0 <= frame_offset < len(transaction.frames), event
        outcomes.append(Outcome(transaction, event, transaction.frames[frame_offset]))
        first_frame_index += len(transaction.frames)
        if transaction.claimed_id is None:
            first_frame_index += 1
    return outcomes


def _compare_with_uploads(admin, gallery, outcomes):
    """Upload the frames of those `outcomes` that the active bundle decided, and record whether the results agree."""
    status = gallery.status()
    ledger_rows = {row["id"]: row for row in gallery.audit()}

    def has_same_result(outcome, photo):
        event = outcome.event
        claimed_id = outcome.transaction.claimed_id
        if claimed_id is not None:
            return admin.verify(photo, subject=claimed_id).decision == event["decision"]
        # The gallery has grown since the event. This rate gives each comparison the threshold that it had then.
        row = ledger_rows.get(event["id"])
        search_rate = row["fmr"] * status.subjects / row["searched"] if row else None
        response = admin.identify(photo, search_rate)
        return (response.decision, response.subject) == (event["decision"], event["subject"])

    for outcome in outcomes:
        if outcome.event["bundle"] == status.bundle:
            _, bitmap = cv2.imencode(".bmp", decode_photo(outcome.photo))
            outcome.agrees_with_pixel_upload = has_same_result(outcome, bitmap.tobytes())
            outcome.agrees_with_file_upload = has_same_result(outcome, outcome.photo)

"""Two edge-device processes against one server, on MUCT's frames, during enrolments and a bundle migration.

A transaction is one subject under one lighting, as MUCT's five cameras recorded it. Each transaction claims an
identity, and one claim in five is an impostor's. Nothing is timed. `tracking` measures identification without a claim.
"""

import random
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from edge_devices import Outcome, Transaction, run_edge_devices
from servers import run_server

import faceroute
from benchmarks.common.arguments import add_count_argument, add_data_argument
from benchmarks.common.datasets import group_paths_by_subject, read_held_out_half
from benchmarks.common.isolation import NO_LOCKOUT_ARGUMENTS, use_temporary_home
from benchmarks.common.tables import Rows, print_table

CAMERA_COUNT = 5
ENROLLED_PHOTO_COUNT = 2
IMPOSTOR_PROBABILITY = 0.2
#: Subjects that are enrolled during the run are claimed only after this fraction of a device's transactions.
LATE_CLAIM_FRACTION = 0.6
DEVICE_LABELS = ("First", "Second")

#: By subject id, the JPEG files of all cameras for each lighting. The first lighting is used for enrolment.
Recordings = dict[str, list[list[bytes]]]


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_count_argument(parser, "--subjects", 90, "subjects of MUCT")
    add_count_argument(parser, "--transactions", 100, "transactions at each device")
    parser.add_argument(
        "--bundles",
        nargs=2,
        default=["offline", "default"],
        help="the bundles before and after the migration (default: offline default)",
    )


def run_benchmark(arguments: Namespace) -> None:
    recordings = read_recordings(arguments.data_directory, arguments.subjects)
    print_table(
        "A device's bytes are its traffic in both directions, with HTTP and bundles. An upload's are the file alone.",
        build_device_table(recordings, arguments.transactions, arguments.bundles),
    )


def read_recordings(data_directory: Path, max_subject_count: int) -> Recordings:
    """Read the held-out subjects of MUCT that have a photo from every camera under each lighting."""
    recordings: Recordings = {}
    for subject_id, paths in group_paths_by_subject(read_held_out_half(data_directory, "muct")).items():
        if len(paths) % CAMERA_COUNT == 0 and len(recordings) < max_subject_count:
            photos = [path.read_bytes() for path in sorted(paths)]
            starts = range(0, len(photos), CAMERA_COUNT)
            recordings[subject_id] = [photos[start : start + CAMERA_COUNT] for start in starts]
    return recordings


def sample_transactions(
    recordings: Recordings, initial_ids: list[str], late_ids: list[str], count: int, rng: random.Random
) -> list[Transaction]:
    """Return `count` transactions that claim one of `initial_ids` or, towards the end, also one of `late_ids`."""
    transactions = []
    for index in range(count):
        claimable_ids = initial_ids + late_ids if index > LATE_CLAIM_FRACTION * count else initial_ids
        claimed_id = rng.choice(claimable_ids)
        true_id = claimed_id
        if rng.random() < IMPOSTOR_PROBABILITY:
            true_id = rng.choice([subject_id for subject_id in recordings if subject_id != claimed_id])
        transactions.append(Transaction(true_id, claimed_id, rng.choice(recordings[true_id][1:])))
    return transactions


def build_device_table(recordings: Recordings, transaction_count: int, bundle_names: Sequence[str]) -> Rows:
    """Three fifths of the subjects are enrolled before the run, one fifth during it, and one fifth never."""
    subject_ids = list(recordings)
    unenrolled_ids = subject_ids[0::5]
    late_ids = subject_ids[1::5]
    initial_ids = [subject_id for subject_id in subject_ids if subject_id not in unenrolled_ids + late_ids]
    rng = random.Random(0)
    transactions = [
        sample_transactions(recordings, initial_ids, late_ids, transaction_count, rng) for _ in DEVICE_LABELS
    ]
    enrolment_photos = {subject_id: recordings[subject_id][0][:ENROLLED_PHOTO_COUNT] for subject_id in subject_ids}
    with (
        use_temporary_home() as home,
        run_server(home, "--bundle", bundle_names[0], *NO_LOCKOUT_ARGUMENTS) as server,
        faceroute.open_gallery() as gallery,
    ):
        for subject_id in initial_ids:
            gallery.enrol(subject_id, enrolment_photos[subject_id])
        late_enrolments = {subject_id: enrolment_photos[subject_id] for subject_id in late_ids}
        results = run_edge_devices(server, gallery, transactions, late_enrolments, bundle_names[1])
    yield [
        "Device",
        "Attempts",
        "Accepted; for the wrong subject",
        "Same decision as an upload of the pixels; of the JPEG",
        "Bytes per attempt",
        "JPEG's bytes",
        "Times fewer",
    ]
    all_outcomes = []
    total_byte_count = 0
    for label, (outcomes, byte_count) in zip(DEVICE_LABELS, results, strict=True):
        yield [label, *summarize_outcomes(outcomes, byte_count)]
        all_outcomes += outcomes
        total_byte_count += byte_count
    yield ["Both", *summarize_outcomes(all_outcomes, total_byte_count)]


def summarize_outcomes(outcomes: list[Outcome], byte_count: int) -> list[str]:
    """Return the table cells for `outcomes`, whose transactions caused `byte_count` bytes of traffic."""
    accepted = [outcome for outcome in outcomes if outcome.event["open"]]
    false_accept_count = sum(outcome.event["subject"] != outcome.transaction.subject for outcome in accepted)
    pixel_agreement_count = sum(outcome.agrees_with_pixel_upload for outcome in outcomes)
    file_agreement_count = sum(outcome.agrees_with_file_upload for outcome in outcomes)
    jpeg_byte_count = sum(len(outcome.photo) for outcome in outcomes)
    return [
        str(len(outcomes)),
        f"{len(accepted)}; {false_accept_count}",
        f"{pixel_agreement_count}; {file_agreement_count}",
        f"{byte_count / len(outcomes):,.0f}",
        f"{jpeg_byte_count / len(outcomes):,.0f}",
        f"{jpeg_byte_count / byte_count:.1f}",
    ]

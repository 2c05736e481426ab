"""Kill a process that writes to a gallery, and check what it left. Run as a program, this module is that process."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from databases import execute_sql
from PIL import Image
from sqlalchemy import Engine, event

import faceroute
from faceroute.bundle.files import read_bundle, write_bundle
from faceroute.datasets.photos import SAMPLE_FACES
from faceroute.gallery import key_rotation
from faceroute.gallery.store import Store
from faceroute.storage.encryption import KeyRing
from faceroute.storage.repository.base import PrecompiledStatement
from faceroute.storage.repository.ledger import INSERT_ROW
from faceroute.storage.repository.subjects import UPDATE_SUBJECT

INITIAL_SUBJECT_COUNT = 9
MAX_WRITE_COUNT = 40
#: In a gallery's state, the key of the active bundle. The other keys are subject ids, with their photo counts.
BUNDLE_KEY = "bundle"


def get_subject_photo(subject_id):
    """Subject ids have the form "ROUND/NUMBER"."""
    return SAMPLE_FACES / f"s{int(subject_id.split('/')[1]) % 40 + 1}" / "1.png"


def write_twin_bundle(bundle, output_directory):
    """Write a copy of `bundle` that differs only in its fingerprint, and return `output_directory`."""
    write_bundle(replace(bundle, provenance=bundle.provenance | {"twin": output_directory.name}), output_directory)
    return output_directory


def kill_repeatedly(database, operation, bundles, kill_count):
    """Kill a process `kill_count` times during `operation`: "enrol", "rotate", or "move" among three `bundles`.

    Returns counts of what happened. A lost write or a partly written subject fails an assertion.
    """
    counts = Counter()
    with faceroute.open_gallery(database, bundles[0]) as gallery:
        if operation != "enrol":
            for number in range(INITIAL_SUBJECT_COUNT):
                gallery.enrol(f"first/{number}", get_subject_photo(f"first/{number}"))
        actual = _read_state(gallery)
        for round_index in range(kill_count):
            acknowledged, unacknowledged_key = _run_until_killed(database, operation, round_index, bundles)
            expected = actual | dict(acknowledged)
            actual = _read_state(gallery)
            differences = {key for key in {*actual, *expected} if actual.get(key, 0) != expected.get(key, 0)}
            assert differences <= {unacknowledged_key}, f"lost or unexpected writes: {differences}"
            _assert_subjects_intact(gallery, unacknowledged_key)
            status = gallery.status()
            counts["kills"] += 1
            counts["acknowledged"] += len(acknowledged)
            counts["unacknowledged"] += len(differences)
            counts["unfinished"] += bool(status.moving_to or status.changing_key)
        if operation == "rotate":
            gallery.rotate_master_key()
        status = gallery.move()
        assert status.moving_to is None
        assert not status.changing_key
        assert gallery.check() == []
        assert _read_state(gallery).keys() == actual.keys()
        _assert_subjects_intact(gallery, None)
    return counts


def _read_state(gallery):
    photo_counts = {subject.id: subject.photos for subject in gallery.subjects(limit=10**6)}
    return photo_counts | {BUNDLE_KEY: gallery.status().bundle}


def _run_until_killed(database, operation, round_index, bundles):
    """Return the keys and values of the writes that the process acknowledged, and the key of one that it had begun."""
    command = [sys.executable, __file__, database, operation, str(round_index), *map(str, bundles)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    acknowledged = []
    unacknowledged_key = None
    for phase, key, value in map(json.loads, process.stdout.splitlines()):
        unacknowledged_key = key if phase == "begin" else None
        if phase == "done":
            acknowledged.append((key, value))
    return acknowledged, unacknowledged_key


def _assert_subjects_intact(gallery, unacknowledged_key):
    store = Store(gallery.ledger.database, KeyRing())
    bundle = gallery.verifier.bundle
    subject_ids = [subject.id for subject in gallery.subjects(limit=10**6)]
    for subject_id in subject_ids:
        record, crops = store.load_crops(subject_id)
        assert record.row.photo_count == len(crops) == record.decrypt_template(bundle).photo_count > 0
    for subject_id in {*subject_ids[-2:], unacknowledged_key} & set(subject_ids):
        assert gallery.verify(get_subject_photo(subject_id), subject_id)
    for table, column in (("subjects", "number"), ("subject_keys", "subject"), ("crops", "subject")):
        query = f"SELECT count(DISTINCT {column}) FROM faceroute_{table}"
        assert execute_sql(store.database, query) == [(len(subject_ids),)]


def _kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def _schedule_kill(round_index):
    """Kill this process after a random write, inside its transaction; in every second round, after a short delay."""
    generator = random.Random(round_index)
    countdown = itertools.count(generator.randrange(MAX_WRITE_COUNT), -1)
    timer = threading.Timer(10 ** generator.uniform(-3.5, -1), _kill_self)

    execute_precompiled = PrecompiledStatement.execute

    def count_write():
        if next(countdown) == 0:
            if round_index % 2:
                timer.start()
            else:
                _kill_self()

    @event.listens_for(Engine, "after_cursor_execute")
    def observe_statement(connection, cursor, statement, *arguments):
        if statement.startswith(("INSERT", "UPDATE", "DELETE")):
            count_write()

    def observe_precompiled_statement(statement, connection, parameters):
        rows = execute_precompiled(statement, connection, parameters)
        if statement is INSERT_ROW or statement is UPDATE_SUBJECT:
            count_write()
        return rows

    PrecompiledStatement.execute = observe_precompiled_statement


@contextmanager
def _report_write(key, value):
    print(json.dumps(["begin", key, None]), flush=True)
    yield
    print(json.dumps(["done", key, value]), flush=True)


def _enrol_subject(gallery, subject_id):
    original = np.array(Image.open(get_subject_photo(subject_id)))
    for photo_count, pixels in enumerate((original, original[:, ::-1]), 1):
        with _report_write(subject_id, photo_count):
            gallery.enrol(subject_id, pixels)


def _erase_subject(gallery, subject_id):
    with _report_write(subject_id, 0):
        gallery.erase(subject_id)


def _replace_oldest_subject(gallery, round_index):
    _erase_subject(gallery, min(gallery.subjects(), key=lambda subject: subject.created).id)
    _enrol_subject(gallery, f"{round_index}/{round_index}")


def _enrol_forever(gallery, round_index, bundles):
    _schedule_kill(round_index)
    for number in itertools.count(round_index):
        _enrol_subject(gallery, f"{round_index}/{number}")
        if number % 2:
            _erase_subject(gallery, f"{round_index}/{number}")


def _move_forever(gallery, round_index, bundles):
    """One of the three `bundles` has no templates, so every move computes all. A subject changes before it resumes."""
    _replace_oldest_subject(gallery, round_index)
    bundles_by_fingerprint = {read_bundle(name).fingerprint: name for name in bundles}
    _schedule_kill(round_index)
    while True:
        status = gallery.status()
        target = status.moving_to or min(bundles_by_fingerprint.keys() - {status.bundle, status.previous})
        with _report_write(BUNDLE_KEY, target):
            gallery.move(None if status.moving_to else bundles_by_fingerprint[target])


def _rotate_forever(gallery, round_index, bundles):
    key_rotation.REENCRYPTION_BATCH_SIZE = 3
    _replace_oldest_subject(gallery, round_index)
    _schedule_kill(round_index)
    while True:
        gallery.rotate_master_key()


if __name__ == "__main__":
    database, operation, round_argument, *bundles = sys.argv[1:]
    run_operation = {"enrol": _enrol_forever, "move": _move_forever, "rotate": _rotate_forever}[operation]
    run_operation(faceroute.open_gallery(database), int(round_argument), bundles)

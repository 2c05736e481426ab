"""A real Dask scheduler with two worker processes, which share no state and no photos with the client."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import distributed
import pytest
from servers import wait_until
from support import BLANK_IMAGE, encode_image, get_photo_path, list_samples, run_cli

import faceroute
from faceroute import cluster
from faceroute.bundle.files import read_bundle
from faceroute.pipeline.extractor import Extractor
from faceroute.training.features import extract_sample_features

# Each worker appends the tasks that it starts to PID.tasks. If PID.block exists, it creates PID.blocked and hangs.
PRELOAD_SOURCE = """
import os, pathlib, pickle, time
from distributed import WorkerPlugin

class TaskRecorder(WorkerPlugin):
    def setup(self, worker):
        self.worker = worker

    def transition(self, key, start, finish, **kwargs):
        if finish != "executing":
            return
        with open(f"{os.getpid()}.tasks", "ab") as file:
            file.write(pickle.dumps(self.worker.state.tasks[key].run_spec))
        if pathlib.Path(f"{os.getpid()}.block").exists():
            pathlib.Path(f"{os.getpid()}.blocked").touch()
            time.sleep(600)

async def dask_setup(worker):
    await worker.plugin_add(TaskRecorder(), name="task-recorder")
"""
TRAINING_CONFIG = """
detector = "mtcnn"
fmr = 0.1
degraded_copies = 1
[routes.eigen]
descriptor = "pixels"
reducers = ["pca"]
"""


class DaskCluster:
    """A scheduler in this process, and worker subprocesses that run in `directory`."""

    def __init__(self, directory, models_directory):
        self.directory = directory
        self.workers = []
        self.local_cluster = distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        self.address = self.local_cluster.scheduler_address
        (directory / "task_recorder.py").write_text(PRELOAD_SOURCE)
        shutil.copytree(models_directory, directory / "home" / "models")

    def start_workers(self, worker_count):
        """Start workers until at least `worker_count` are running."""
        options = "--no-nanny --nthreads 1 --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
        command = [sys.executable, "-m", "distributed.cli.dask_worker", self.address, *options.split()]
        command += ["--preload", "task_recorder.py", "--local-directory", "."]
        environment = os.environ | {"FACEROUTE_HOME": str(self.directory / "home")}
        while len(self.workers) < worker_count:
            self.workers.append(subprocess.Popen(command, cwd=self.directory, env=environment))
        self.local_cluster.wait_for_workers(worker_count, timeout=120)

    def read_task_logs(self):
        """Return the pickled tasks of each worker that has received any."""
        return [path.read_bytes() for path in self.directory.glob("*.tasks")]

    def clear_task_logs(self):
        for path in self.directory.glob("*.tasks"):
            path.unlink()

    @contextmanager
    def kill_worker_during_task(self):
        worker = self.workers.pop()
        (self.directory / f"{worker.pid}.block").touch()

        def kill_blocked_worker():
            try:
                wait_until((self.directory / f"{worker.pid}.blocked").exists)
            finally:
                worker.kill()
                worker.wait()

        with ThreadPoolExecutor() as executor:
            future = executor.submit(kill_blocked_worker)
            yield
            future.result()

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.local_cluster.close()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, home, offline):
    dask = DaskCluster(tmp_path_factory.mktemp("workers"), home / "models")
    yield dask
    dask.close()


@pytest.fixture
def dask(shared_cluster):
    """The cluster with two workers and empty task logs."""
    shared_cluster.clear_task_logs()
    shared_cluster.start_workers(2)
    return shared_cluster


@pytest.fixture
def switch_home(tmp_path, monkeypatch, home):
    """A function that selects a new home with an empty cache, so that no run reuses the features of another.

    The working directory is `tmp_path`, so relative photo paths are valid only on the client.
    """
    monkeypatch.chdir(tmp_path)

    def select_home(name):
        (tmp_path / name).mkdir()
        (tmp_path / name / "models").symlink_to(home / "models")
        monkeypatch.setenv("FACEROUTE_HOME", str(tmp_path / name))

    return select_home


def add_invalid_photos(dataset_path):
    (dataset_path / "s31" / "corrupt.png").write_text("not an image")
    (dataset_path / "s32" / "blank.png").write_bytes(encode_image(BLANK_IMAGE))


def run_evaluate(*options):
    result = run_cli("evaluate", "photos", "--bundle=offline", "--json", "--scores=scores.csv", *options)
    output = json.loads(result.stdout)
    metrics = {key: output[key] for key in ("fmr", "fnmr", "retakes", "unreadable")}
    return metrics | {"scores": Path("scores.csv").read_text()}


def run_enrol(*options):
    return json.loads(run_cli("enrol", "--from", "photos", "--bundle", "offline", "--json", *options).stdout)


def compute_gallery_llrs():
    with faceroute.open_gallery() as gallery:
        return [gallery.verify(get_photo_path(31, 5), subject.id).llr for subject in gallery.subjects()]


def test_evaluation_on_two_workers_gives_the_local_results(dask, create_dataset, switch_home):
    add_invalid_photos(create_dataset(31, 38, photos=3))
    switch_home("local")
    expected = run_evaluate()
    assert len(expected["unreadable"]) == 1
    switch_home("distributed")
    assert run_evaluate("--scheduler", dask.address) == expected
    assert len(dask.read_task_logs()) == 2


def test_results_from_workers_are_cached_on_the_client(dask, create_dataset, switch_home):
    dataset_path = create_dataset(31, 32, photos=2)
    (dataset_path / "s32" / "blank.png").write_bytes(encode_image(BLANK_IMAGE))
    switch_home("distributed")
    run_evaluate("--scheduler", dask.address)
    task_logs = dask.read_task_logs()
    assert task_logs
    run_evaluate("--scheduler", dask.address)
    assert dask.read_task_logs() == task_logs


def test_enrolment_on_workers_gives_the_local_gallery(dask, create_dataset, switch_home):
    add_invalid_photos(create_dataset(31, 35, photos=2))
    switch_home("local")
    expected_outcomes = run_enrol()
    expected_llrs = compute_gallery_llrs()
    assert len(expected_llrs) == 5
    switch_home("distributed")
    assert run_enrol("--scheduler", dask.address) == expected_outcomes
    assert compute_gallery_llrs() == expected_llrs


def test_workers_receive_photos_but_not_the_master_key(dask, create_dataset, switch_home, monkeypatch):
    create_dataset(32, 33, photos=2)
    master_key = os.urandom(32)
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", master_key.hex())
    switch_home("distributed")
    run_enrol("--scheduler", dask.address)
    received = b"".join(dask.read_task_logs())
    assert get_photo_path(33).read_bytes() in received
    assert master_key not in received
    assert master_key.hex().encode() not in received


def test_workers_store_no_features(dask, offline, switch_home):
    switch_home("distributed")
    with cluster.connect(dask.address):
        extract_sample_features(list_samples(1, 1)[:2], offline.extractor, offline.bundle.all_views)
    assert dask.read_task_logs()
    assert not (dask.directory / "home" / "cache").exists()


def test_training_gives_the_local_bundle_although_a_worker_is_killed(dask, create_dataset, switch_home):
    create_dataset(1, 16, photos=3)
    Path("small.toml").write_text(TRAINING_CONFIG)
    arguments = ["train", "photos", "--config", "small.toml", "--bundle", "offline"]
    switch_home("local")
    assert run_cli(*arguments, "--out", "expected").exit_code == 0
    switch_home("distributed")
    with dask.kill_worker_during_task():
        assert run_cli(*arguments, "--out", "actual", "--scheduler", dask.address).exit_code == 0
    assert read_bundle("actual").fingerprint == read_bundle("expected").fingerprint


def test_a_worker_with_different_models_raises_an_error(shared_cluster, offline, switch_home, monkeypatch):
    shared_cluster.start_workers(1)
    switch_home("distributed")
    monkeypatch.setattr(Extractor, "models", ["different"])
    with pytest.raises(cluster.ClusterUnavailable, match="a worker has"), cluster.connect(shared_cluster.address):
        extract_sample_features(list_samples(1, 1), offline.extractor, [])


def test_an_invalid_scheduler_address_is_reported():
    result = run_cli("evaluate", "photos", "--scheduler", "invalid://127.0.0.1:1")
    assert result.exit_code == 2
    assert "cannot connect to a Dask scheduler" in result.output

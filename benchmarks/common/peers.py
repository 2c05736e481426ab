"""Run faceroute and its peers (the libraries that it is compared with) in subprocesses, under equal conditions."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import onnx
import psutil

from faceroute.runtime.graphs import dequantize_weights
from faceroute.runtime.models import SFACE, YUNET

ADAPTERS_DIRECTORY = Path(__file__).parents[1] / "peers"
#: `make bench` creates a virtual environment for each peer here.
ENVIRONMENTS_DIRECTORY = Path(__file__).parents[2] / ".peers"
#: DeepFace reads this directory before it downloads a model.
PEER_MODELS_DIRECTORY = ENVIRONMENTS_DIRECTORY / ".deepface" / "weights"
FACEROUTE_EXECUTABLE = str(Path(sys.executable).with_name("faceroute"))


class Attempt(NamedTuple):
    probe: Path
    references: tuple[Path, ...]
    is_genuine: bool


class Outcome(NamedTuple):
    matched: bool
    #: None if the probe or the reference had no usable face.
    score: float | None
    #: NaN if the reference had no usable face.
    milliseconds: float


@dataclass(frozen=True)
class System:
    """A library with its settings."""

    label: str
    #: Selects the adapter `peers/with_LIBRARY.py`.
    library: str
    #: Keyword arguments of the adapter's constructor.
    options: dict[str, object] = field(default_factory=dict)

    @property
    def python_executable(self) -> str:
        if self.library == "faceroute":
            return sys.executable
        return str(ENVIRONMENTS_DIRECTORY / self.library / "bin" / "python")

    @property
    def worker_command(self) -> list[str]:
        return [self.python_executable, str(ADAPTERS_DIRECTORY / "worker.py"), self.library, json.dumps(self.options)]


OPENCV = System("OpenCV", "opencv")
DEEPFACE = System("DeepFace", "deepface")
FACE_RECOGNITION = System("face_recognition", "face_recognition")


def build_faceroute_system(bundle_name: str, route: str | None = None) -> System:
    """Return faceroute with the bundle `bundle_name`. With `route`, that route replaces the selector."""
    label = f"faceroute {bundle_name}"
    if route:
        label += f", {route} forced"
    return System(label, "faceroute", {"bundle_name": bundle_name, "route": route})


class Worker:
    """A subprocess that runs attempts on `system`. All workers are pinned to the same core, so use one at a time."""

    def __init__(self, system: System) -> None:
        self._command = pin_to_cores(1, system.worker_command)
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=build_environment()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    @property
    def peak_megabytes(self) -> float:
        return read_peak_megabytes(psutil.Process(self._process.pid))

    def run_attempts(self, attempts: Sequence[Attempt], method: str = "verify") -> list[Outcome]:
        """Call the adapter's `method` for each of `attempts`. Raise `SystemExit` if the subprocess has exited."""
        assert self._process.stdin and self._process.stdout
        request = [method, [(attempt.probe, attempt.references) for attempt in attempts]]
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        response = self._process.stdout.readline()
        if not response:
            raise SystemExit(f"the worker exited without a response: {' '.join(self._command)}")
        return [Outcome(*outcome) for outcome in json.loads(response)]


def select_cores(core_count: int) -> list[int]:
    """Return the ids of the last `core_count` CPU cores that this process may use."""
    return sorted(os.sched_getaffinity(0))[-core_count:]


def pin_to_cores(core_count: int, command: Sequence[object]) -> list[str]:
    """Return a command line that runs `command` on `core_count` CPU cores."""
    return ["taskset", "--cpu-list", ",".join(map(str, select_cores(core_count))), *map(str, command)]


def read_peak_megabytes(process: psutil.Process) -> float:
    """Return the peak resident set size of `process` in MiB. psutil does not report it on Linux."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def build_environment() -> dict[str, str]:
    """Return the environment variables of a timed subprocess: the peers' models, one BLAS thread and no logging."""
    return os.environ | {
        "PEER_MODELS": str(prepare_peer_models()),
        "DEEPFACE_HOME": str(ENVIRONMENTS_DIRECTORY),
        "DEEPFACE_LOG_LEVEL": "40",
        "OPENCV_LOG_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore",
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


@cache
def prepare_peer_models() -> Path:
    """Write YuNet and SFace with float weights, as the peers expect them, and return their directory.

    The weights are faceroute's, dequantized in advance so that no timed call includes that work.
    """
    PEER_MODELS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for model_file in (YUNET, SFACE):
        content = model_file.read_bytes()
        model = onnx.load_from_string(content)
        nodes, weights = dequantize_weights(content)
        used_names = {name for node in nodes for name in node.input}
        initializers = [
            onnx.numpy_helper.from_array(value, name) for name, value in weights.items() if name in used_names
        ]
        # The published SFace also lists its weights as graph inputs, which the runtimes reject.
        inputs = model.graph.input[:1]
        model.graph.CopyFrom(onnx.helper.make_graph(nodes, model.graph.name, inputs, model.graph.output, initializers))
        onnx.save(model, PEER_MODELS_DIRECTORY / model_file.file_name.replace("_int8bq", ""))
    return PEER_MODELS_DIRECTORY

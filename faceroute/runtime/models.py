"""Load models: find or download a file, check its hash, cache its rewritten form, and run it on ONNX Runtime."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from zlib import crc32

import onnxruntime

from faceroute.arrays import Array
from faceroute.errors import InvalidConfig, ModelUnavailable, StorageUnavailable
from faceroute.runtime.files import get_home_directory, get_state_directory, write_atomically

#: For this long after the retries for a host are exhausted, one short request decides whether to try it again.
UNREACHABLE_HOST_TTL_SECONDS = 3600
#: In each cached file's name. Increment it when `graphs`, `minifasnet` or `quantization` computes something else.
CONVERSION_VERSION = 3
#: Before 1.24, ONNX Runtime has no `Max` for uint8. Intel Macs have no later version.
HAS_UINT8_MAX_OPERATOR = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 24)


@dataclass(frozen=True)
class HubModel:
    """A model file in a `repository` on the Hugging Face hub, pinned by its hexadecimal digest `sha256`."""

    repository: str
    file_name: str
    sha256: str
    #: The file's name on the hub, if that differs from `file_name`.
    hub_name: str = ""

    def resolve_path(self) -> Path:
        """Return the published file, verified. It is downloaded if missing, unless `FACEROUTE_MODELS` is set.

        Raise `ModelUnavailable` if it cannot be read or downloaded, and `StorageUnavailable` if it cannot be saved.
        """
        path = get_models_directory() / self.file_name
        if not os.environ.get("FACEROUTE_MODELS") and not os.path.exists(path):
            _save_model(self.file_name, self.download_file())
        return validate_checksum(path, self.sha256)

    def is_available(self, query_hub: bool = False) -> bool:
        """Return whether the file is on this machine and intact. Never download it, retry or raise.

        With `query_hub`, a missing file also counts if it may be downloaded and its host offers it within 1.5 seconds.
        """
        path = get_models_directory() / self.file_name
        if os.path.exists(path):
            with suppress(ModelUnavailable):
                validate_checksum(path, self.sha256)
                return True
            return False
        if not query_hub or os.environ.get("FACEROUTE_MODELS") or _is_offline_mode():
            return False
        from faceroute.runtime.downloads import is_reachable

        return is_reachable(self.url)

    def read_bytes(self) -> bytes:
        """Return the verified content of the file. Raise the same errors as `resolve_path`."""
        return self.resolve_path().read_bytes()

    @property
    def url(self) -> str:
        """The download URL. `HF_ENDPOINT` overrides the host."""
        hub = (os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co").rstrip("/")
        return f"{hub}/{self.repository}/resolve/main/{self.hub_name or self.file_name}"

    def get_token(self) -> str:
        """Return the bearer token for `url`, or "". Raise `InvalidConfig` if it is not valid in an HTTP header."""
        token = os.environ.get("HF_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidConfig("HF_TOKEN must contain only printable ASCII characters")
        return token

    def download_file(self) -> bytes:
        """Return the verified content from `url`. Raise `ModelUnavailable` once the retries are exhausted."""
        from faceroute.runtime.downloads import HostUnreachable, download_file, get_status_code

        if _is_offline_mode():
            raise ModelUnavailable(f"{self.file_name} is not on this machine, and HF_HUB_OFFLINE forbids a download")
        marker = get_home_directory() / "models" / f"unreachable-{crc32(self.url.encode(errors='replace')):08x}"
        if _is_recent(marker) and get_status_code(self.url) is None:
            raise HostUnreachable(f"could not download {self.url} (the host is still unreachable)")
        with suppress(OSError):
            marker.unlink()
        try:
            return download_file(self.url, self.sha256, self.get_token())
        except HostUnreachable:
            with suppress(OSError, StorageUnavailable):
                (get_state_directory("models") / marker.name).touch()
            raise


class GitHubModel(HubModel):
    """A model file on GitHub. `repository` is OWNER/NAME/COMMIT/DIRECTORY."""

    @property
    def url(self) -> str:
        """The download URL. `FACEROUTE_GITHUB_RAW` overrides the host."""
        host = (os.environ.get("FACEROUTE_GITHUB_RAW", "").strip() or "https://raw.githubusercontent.com").rstrip("/")
        return f"{host}/{self.repository}/{self.file_name}"

    def get_token(self) -> str:
        """Return "", since `HF_TOKEN` is for the hub only."""
        return ""


YUNET = HubModel(
    "opencv/face_detection_yunet",
    "face_detection_yunet_2023mar_int8bq.onnx",
    "49f000ec501fef24739071fc7e68267d32209045b6822c0c72dce1da25726f10",
)


SFACE = HubModel(
    "opencv/face_recognition_sface",
    "face_recognition_sface_2021dec_int8bq.onnx",
    "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee",
)


RESNET50 = HubModel(
    "microsoft/resnet-50",
    "resnet-50.safetensors",
    "9c6061af1f450bb0847e529fd742aa5066017be379c71bbf5546b198e5b13a1e",
    hub_name="model.safetensors",
)


_MINIFASNET_REPOSITORY = (
    "minivision-ai/Silent-Face-Anti-Spoofing/b6d5f04ad78778917853b25c778acef6d5626d15/resources/anti_spoof_models"
)
MINIFASNET_NEAR = GitHubModel(
    _MINIFASNET_REPOSITORY,
    "2.7_80x80_MiniFASNetV2.pth",
    "a5eb02e1843f19b5386b953cc4c9f011c3f985d0ee2bb9819eea9a142099bec0",
)
MINIFASNET_WIDE = GitHubModel(
    _MINIFASNET_REPOSITORY,
    "4_0_0_80x80_MiniFASNetV1SE.pth",
    "84ee1d37d96894d5e82de5a57df044ef80a58be2b218b5ed7cdfd875ec2f5990",
)


def has_default_models(query_hub: bool = False) -> bool:
    """Return whether all models of the `default` bundle are available, as `HubModel.is_available` defines it."""
    return YUNET.is_available(query_hub) and SFACE.is_available(query_hub)


def get_models_directory() -> Path:
    """Return `FACEROUTE_MODELS`, or else `models` in `FACEROUTE_HOME`, without creating it."""
    return Path(os.path.expanduser(os.environ.get("FACEROUTE_MODELS") or get_home_directory() / "models"))


def _is_offline_mode() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").strip().upper() in ("1", "ON", "YES", "TRUE")


def _is_recent(marker: Path) -> bool:
    try:
        return abs(time.time() - marker.stat().st_mtime) < UNREACHABLE_HOST_TTL_SECONDS
    except OSError:
        return False


def _save_model(file_name: str, content: bytes) -> None:
    """A failure is not `ModelUnavailable`, so that it never selects the `offline` bundle."""
    try:
        write_atomically(get_state_directory("models") / file_name, content)
    except (OSError, StorageUnavailable) as error:
        cause = error.__cause__ or error
        raise StorageUnavailable(
            f"{file_name} cannot be saved in {get_models_directory()} ({getattr(cause, 'strerror', cause)}); set "
            "FACEROUTE_HOME to a writable directory, or FACEROUTE_MODELS to a directory that holds the models"
        ) from error


def resolve_model_path(file: str) -> Path:
    """Return the path of the model `file`. Raise `ModelUnavailable` if it does not exist.

    Its base name in the models directory is the fallback, so that a bundle can be copied to another machine.
    """
    requested_path = Path(file).expanduser()
    directory = get_models_directory()
    for path in (directory / requested_path, requested_path, directory / requested_path.name):
        if os.path.isfile(path):
            return path
    raise ModelUnavailable(
        f"the model {file} was not found; put {requested_path.name} in {directory}, or give its path"
    )


def validate_checksum(path: Path, sha256: str) -> Path:
    """Return `path`. Raise `ModelUnavailable` unless its file is readable and has the hexadecimal digest `sha256`."""
    try:
        actual_sha256 = _compute_sha256(path, path.stat().st_ctime_ns)
    except OSError as error:
        raise ModelUnavailable(f"could not read {path} ({error.strerror})") from error
    if actual_sha256 != sha256:
        raise ModelUnavailable(f"{path} is corrupt or is another model: expected SHA-256 {sha256}, got {actual_sha256}")
    return path


@cache
def _compute_sha256(path: Path, change_time_ns: int) -> str:
    """Several components check the same file at start-up. `change_time_ns` makes a replaced file miss the cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def prepare_model(source_path: Path, sha256: str, convert: Callable[[bytes], bytes], variant: str = "") -> Path | bytes:
    """Return the result of `convert` for the file `source_path`: its cached file, or its bytes if none can be written.

    The cache key is the source's digest `sha256` and `variant`, which distinguishes conversions of one source. The
    cached file's name ends in its checksum, so a copy that was corrupted on disk is rebuilt and never run.
    """
    operator_suffix = "" if HAS_UINT8_MAX_OPERATOR else "w"
    stem = f"{sha256[:16]}{variant}-{CONVERSION_VERSION}{operator_suffix}"
    with suppress(OSError):
        for path in (get_home_directory() / "models").glob(f"{stem}-*.onnx"):
            if path.name == f"{stem}-{crc32(path.read_bytes()):08x}.onnx":
                return path
    content = convert(source_path.read_bytes())
    try:
        path = get_state_directory("models") / f"{stem}-{crc32(content):08x}.onnx"
        write_atomically(path, content)
    except (OSError, StorageUnavailable):
        return content
    return path


class Network:
    """An ONNX Runtime session for `model`, a path or bytes, with one input and one output. Thread-safe.

    It runs on the calling thread alone: these networks are too small to gain from more, and callers get their
    parallelism from concurrent photos. With `dynamic_input_size`, working memory is released after each run; the
    arena would otherwise keep that of the largest input. Raise `InvalidConfig` if `FACEROUTE_PROVIDERS` is invalid.
    """

    def __init__(self, model: Path | bytes, dynamic_input_size: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.inter_op_num_threads = 1
        options.log_severity_level = 3
        options.enable_cpu_mem_arena = not dynamic_input_size
        options.enable_mem_pattern = False  # It would hold a second copy of the working memory, to save 2% of the time.
        self._session = onnxruntime.InferenceSession(model, options, providers=_get_providers())
        self._input_name = self._session.get_inputs()[0].name
        self._output_names = [self._session.get_outputs()[0].name]

    def __call__(self, batch: Array) -> Array:
        """Return the model's output for the input `batch`."""
        return self._session.run(self._output_names, {self._input_name: batch})[0]


def _get_providers() -> list[str]:
    """Return the execution providers. An unavailable one raises, since ONNX Runtime would skip it with a warning."""
    requested = os.environ.get("FACEROUTE_PROVIDERS", "").replace(",", " ").split() or ["CPUExecutionProvider"]
    available = onnxruntime.get_available_providers()
    missing = [name for name in requested if name not in available]
    if missing:
        raise InvalidConfig(
            f"FACEROUTE_PROVIDERS names {', '.join(missing)}, but this ONNX Runtime has only {', '.join(available)}. "
            "The onnxruntime and onnxruntime-gpu wheels overwrite each other: uninstall both, then install one"
        )
    return requested

"""The directory where faceroute stores its state, the expiry of its feature cache, and atomic file writes."""

import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from faceroute.errors import StorageUnavailable

MAX_CACHE_AGE_DAYS = 7
#: The modification time of this file is that of the cache's first entry, which later writes would otherwise update.
CACHE_MARKER_NAME = "begun"


def get_home_directory() -> Path:
    """Return `FACEROUTE_HOME` or its default, without creating it. Use this to locate files that are only read."""
    return Path(os.path.expanduser(os.environ.get("FACEROUTE_HOME") or platformdirs.user_data_dir("faceroute")))


def get_state_directory(*path_segments: str) -> Path:
    """Return the directory `path_segments` under `FACEROUTE_HOME`, created on first use and private to this user.

    Raise `StorageUnavailable` if it cannot be created or entered. An existing directory may be read-only.
    """
    home = get_home_directory()
    directory = home.joinpath(*path_segments)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        mode = home.stat().st_mode
        # A directory with the sticky bit, such as /tmp, is shared by design. `chmod` fails on another user's.
        if mode & 0o077 and not mode & stat.S_ISVTX:
            with suppress(OSError):
                home.chmod(stat.S_IMODE(mode) & ~0o077)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.stat(os.path.join(directory, os.curdir))  # Fails without search permission.
    except OSError as error:
        raise StorageUnavailable(
            f"the directory {directory} cannot be created or entered ({error.strerror}); "
            "set FACEROUTE_HOME to a writable directory"
        ) from error
    return directory


def clear_cache() -> int:
    """Delete the features that `train` and `evaluate` have cached, and return their size in bytes."""
    byte_count = 0
    for path in get_state_directory("cache").iterdir():
        with suppress(FileNotFoundError):
            byte_count += path.stat().st_size
            path.unlink()
    return byte_count


def expire_cache() -> None:
    """Clear the cache once its first entry is `MAX_CACHE_AGE_DAYS` old, since it holds biometric data. Never raise."""
    with suppress(OSError, ValueError, StorageUnavailable):
        directory = get_state_directory("cache")
        for path in directory.glob("features.sqlite*"):  # The plaintext cache of 0.6.0 and earlier.
            path.unlink(missing_ok=True)
        created_at = min(path.stat().st_mtime for path in directory.iterdir())
        marker = directory / CACHE_MARKER_NAME
        if abs(time.time() - created_at) > MAX_CACHE_AGE_DAYS * 86400:
            clear_cache()
        elif not marker.exists():
            marker.touch()
            os.utime(marker, (created_at, created_at))


@contextmanager
def stage_atomic_write(path: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and on success move its file to `path`. Without `replace`, an existing file is kept."""
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if replace:
            temporary_path.replace(path)
        else:
            with suppress(FileExistsError):
                path.hardlink_to(temporary_path)
    # The directory entry must survive a power failure too. Not every platform can open a directory.
    with suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a reader or a crash never observes a partial file."""
    with stage_atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)

"""Temporary galleries and state directories, so that no benchmark writes to the user's own gallery or ledger."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import faceroute
from faceroute.runtime.files import get_state_directory

# Benchmarks make many impostor attempts, which would lock subjects and API keys under the default limits.
MAX_FAILED_ATTEMPTS = 10**9
NO_LOCKOUT_LIMITS = faceroute.AttemptLimits(per_subject=MAX_FAILED_ATTEMPTS, per_key=MAX_FAILED_ATTEMPTS)
#: The same limits, as options of `faceroute serve`.
NO_LOCKOUT_ARGUMENTS = ("--subject-attempts", str(MAX_FAILED_ATTEMPTS), "--key-attempts", str(MAX_FAILED_ATTEMPTS))


@contextmanager
def open_temporary_gallery(bundle_name: str, **options: Any) -> Iterator[faceroute.Gallery]:
    """Yield an empty SQLite gallery that is deleted on exit. `options` are passed to `faceroute.open_gallery`."""
    with (
        tempfile.TemporaryDirectory() as directory,
        faceroute.open_gallery(f"{directory}/db", bundle_name, **options) as gallery,
    ):
        yield gallery


@contextmanager
def use_temporary_home() -> Iterator[Path]:
    """Point `FACEROUTE_HOME` at a temporary directory, yield that directory, and unset `FACEROUTE_DATABASE_URL`.

    The directory links to the user's model files, so they are not downloaded again.
    """
    models_directory = get_state_directory("models").resolve()
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, FACEROUTE_HOME=home):
        os.environ.pop("FACEROUTE_DATABASE_URL", None)
        Path(home, "models").symlink_to(models_directory)
        yield Path(home)

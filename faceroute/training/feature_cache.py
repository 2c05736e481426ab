"""Feature vectors kept between runs, each encrypted under a key that is derived from its photo and never stored."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from faceroute.arrays import Array
from faceroute.errors import StorageUnavailable
from faceroute.runtime.files import clear_cache, expire_cache, get_state_directory

FILE_NAME = "encrypted-features.sqlite"
KEY_DERIVATION_LABEL = b"faceroute feature cache key"
NONCE_BYTES = 12


class EntryKey(NamedTuple):
    """The keys that locate and decrypt one vector."""

    #: Identifies the photo and the computation. It is the row's primary key and the associated data.
    lookup_key: bytes
    #: From `derive_cipher`.
    cipher: AESGCM


def derive_cipher(photo_content: bytes) -> AESGCM:
    """Return the cipher of a photo's vectors. Its key cannot be computed from the photo's SHA-256 digest."""
    return AESGCM(hashlib.sha256(KEY_DERIVATION_LABEL + photo_content).digest())


class FeatureCache:
    """Vectors by `EntryKey`. Use one instance per thread.

    Only a holder of the photo can decrypt them, so deleting the photo erases them. The cache only saves time: a
    corrupt entry is a miss, a corrupt file is deleted, and an unavailable one is skipped.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:")
        with self._suppress_storage_errors():
            self._database = sqlite3.connect(get_state_directory("cache") / FILE_NAME, timeout=60)
            self._database.execute("PRAGMA synchronous = NORMAL")

    @classmethod
    def initialize_database(cls) -> None:
        """Delete expired entries, and create the database if it does not exist."""
        expire_cache()
        for _ in range(2):  # The first attempt may find the file corrupt, and delete it.
            with closing(cls()) as cache, cache._suppress_storage_errors():
                cache._database.execute("PRAGMA journal_mode = WAL")
                cache._database.execute(
                    "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, ciphertext BLOB NOT NULL)"
                )
        expire_cache()

    def get_vector(self, key: EntryKey) -> Array | None:
        """Return the float32 vector stored under `key`, or None if it is absent or corrupt."""
        with self._suppress_storage_errors():
            row = self._database.execute("SELECT ciphertext FROM features WHERE key = ?", (key.lookup_key,)).fetchone()
            if row:
                plaintext = key.cipher.decrypt(row[0][:NONCE_BYTES], row[0][NONCE_BYTES:], key.lookup_key)
                return np.frombuffer(plaintext, np.float32)
        return None

    def put_vectors(self, entries: Iterable[tuple[EntryKey, Array]]) -> None:
        """Encrypt each vector of `entries` as float32, and store all of them in one transaction."""
        rows = []
        for key, vector in entries:
            nonce = os.urandom(NONCE_BYTES)
            ciphertext = key.cipher.encrypt(nonce, vector.astype(np.float32).tobytes(), key.lookup_key)
            rows.append((key.lookup_key, nonce + ciphertext))
        with self._suppress_storage_errors(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)

    def close(self) -> None:
        """Close the database connection."""
        self._database.close()

    @contextmanager
    def _suppress_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, InvalidTag, StorageUnavailable):
            pass
        except (sqlite3.DatabaseError, ValueError, TypeError):
            clear_cache()

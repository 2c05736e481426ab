"""The feature cache avoids recomputation, and stores nothing that can be read without the photo."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support import list_samples, run_cli

from faceroute.pipeline.extractor import Extractor
from faceroute.training.feature_cache import EntryKey, FeatureCache, derive_cipher
from faceroute.training.features import CLEAN, extract_sample_features


@pytest.fixture
def cache_directory(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEROUTE_HOME", str(tmp_path))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def extract_features(verifier):
    return extract_sample_features(list_samples(1, 1)[:2], verifier.extractor, verifier.bundle.all_views)


def test_a_second_extraction_reads_the_cache(offline, monkeypatch):
    arguments = (list_samples(1, 1), offline.extractor, offline.bundle.all_views, [CLEAN, "noise"])
    expected = extract_sample_features(*arguments)
    monkeypatch.setattr(Extractor, "extract_probe", lambda *_: pytest.fail("extract_probe was called again"))
    actual = extract_sample_features(*arguments)
    np.testing.assert_array_equal(actual.quality, expected.quality)
    for view, vectors in expected.descriptors.items():
        np.testing.assert_array_equal(actual.descriptors[view], vectors)


def test_no_feature_vector_is_stored_in_plaintext(offline, cache_directory):
    features = extract_features(offline)
    stored_bytes = b"".join(path.read_bytes() for path in cache_directory.iterdir())
    vectors = [vector for matrix in (features.quality, *features.descriptors.values()) for vector in matrix]
    assert len(stored_bytes) > sum(vector.nbytes for vector in vectors)
    for vector in vectors:
        first_nonzero = np.argmax(vector != 0)
        assert vector[first_nonzero : first_nonzero + 4].tobytes() not in stored_bytes


def test_an_entry_is_readable_only_with_its_photo(cache_directory):
    FeatureCache.initialize_database()
    with closing(FeatureCache()) as cache:
        cache.put_vectors([(EntryKey(b"entry", derive_cipher(b"photo")), np.arange(3))])
        assert cache.get_vector(EntryKey(b"entry", derive_cipher(b"another photo"))) is None
        np.testing.assert_array_equal(cache.get_vector(EntryKey(b"entry", derive_cipher(b"photo"))), [0, 1, 2])


def test_corrupt_entries_are_recomputed(offline, cache_directory):
    expected = extract_features(offline)
    with closing(sqlite3.connect(cache_directory / "encrypted-features.sqlite")) as database, database:
        assert database.execute("UPDATE features SET ciphertext = zeroblob(length(ciphertext))").rowcount
    np.testing.assert_array_equal(extract_features(offline).quality, expected.quality)


def test_features_are_extracted_without_a_usable_home(offline, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FACEROUTE_HOME", str(tmp_path / "file" / "home"))
    assert extract_features(offline).usable.tolist() == [True, True]


def test_any_command_deletes_the_plaintext_cache_of_earlier_releases(cache_directory):
    for name in ("features.sqlite", "features.sqlite-wal"):
        (cache_directory / name).write_bytes(b"plaintext features")
    run_cli("verify", "--help")
    assert not list(cache_directory.glob("features.*"))

"""Erasure of a subject with a long history, and the record that an erasure leaves."""

import time

import pytest
from databases import execute_sql
from support import get_photo_path

import faceroute
from faceroute import errors
from faceroute.gallery import erasure
from faceroute.storage.ledger import FLUSH_INTERVAL_SECONDS
from faceroute.storage.repository import ledger


def count_ledger_rows(gallery):
    """The audit hides the rows of a pending erasure, so this reads the table."""
    query = "SELECT count(*) FROM faceroute_decisions WHERE subject IS NOT NULL"
    return execute_sql(gallery.ledger.database, query)[0][0]


@pytest.fixture
def gallery_with_history(gallery, monkeypatch):
    """The ledger rows of the subject "ada" span four batches."""
    monkeypatch.setattr(ledger, "ERASURE_BATCH_SIZE", 2)
    gallery.enrol("ada", get_photo_path(5))
    for _ in range(6):
        gallery.clear_attempts("ada")
    # The gallery's own first check for pending erasures must not find this one.
    time.sleep(2 * FLUSH_INTERVAL_SECONDS)
    return gallery


@pytest.fixture
def interrupted_gallery(gallery_with_history, monkeypatch):
    """The erasure of "ada" stopped after its first transaction."""

    def raise_interrupt(database):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(erasure, "complete_erasures", raise_interrupt)
        gallery_with_history.erase("ada")
    return gallery_with_history


def test_erasure_deletes_every_batch_of_ledger_rows(gallery_with_history):
    gallery_with_history.erase("ada")
    assert count_ledger_rows(gallery_with_history) == 0


def test_the_subject_is_gone_after_the_first_transaction(interrupted_gallery):
    with pytest.raises(errors.UnknownSubject):
        interrupted_gallery.verify(get_photo_path(5, 2), "ada")
    assert [row["decision"] for row in interrupted_gallery.audit()] == ["erased"]


def test_a_second_call_completes_an_interrupted_erasure(interrupted_gallery):
    interrupted_gallery.erase("ada")
    assert count_ledger_rows(interrupted_gallery) == 0


def test_an_open_gallery_completes_an_interrupted_erasure(interrupted_gallery, database):
    deadline = time.monotonic() + 60
    with faceroute.open_gallery(database) as gallery:
        while count_ledger_rows(gallery) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert count_ledger_rows(gallery) == 0


def test_an_id_counts_as_erased_until_it_is_enrolled_again(local_gallery):
    local_gallery.enrol("Zoë", get_photo_path(5))
    local_gallery.erase("Zoë")
    decomposed_id = " Zoe\u0308"
    assert local_gallery.subject_service.select_erased_ids(["Zoë", decomposed_id, "bo"]) == {"Zoë", decomposed_id}
    local_gallery.enrol("Zoë", get_photo_path(5))
    assert local_gallery.subject_service.select_erased_ids(["Zoë"]) == set()

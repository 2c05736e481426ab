"""Guarantees that the documented interface can neither trigger nor observe, so these tests use gallery internals."""

import pytest
from databases import execute_sql
from support import get_photo_path

from faceroute import errors
from faceroute.gallery import enrolment
from faceroute.gallery.store import ConcurrentChange


def test_an_enrolment_that_always_conflicts_raises_after_its_retries(local_gallery, monkeypatch):
    def raise_conflict(*arguments):
        raise ConcurrentChange

    monkeypatch.setattr(enrolment, "find_duplicates", raise_conflict)
    with pytest.raises(errors.StorageUnavailable, match="attempts"):
        local_gallery.enrol("ada", get_photo_path(5))


def test_an_erasure_deletes_the_stored_adaptation(gallery):
    for subject in range(1, 22):
        gallery.enrol(str(subject), get_photo_path(subject))
    gallery.maintenance_service.update_stored_adaptation()
    assert execute_sql(gallery.ledger.database, "SELECT 1 FROM faceroute_site")
    gallery.erase("21")
    assert not execute_sql(gallery.ledger.database, "SELECT 1 FROM faceroute_site")

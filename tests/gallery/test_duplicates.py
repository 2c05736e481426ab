"""Ids that show the same face are one identity: in links, in searches and in the gallery's thresholds."""

from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from support import get_photo_path, load_pixels, write_offset_bundle

import faceroute
from faceroute.gallery.backup import backup, restore

SUBJECT_COUNT = 22
COPIES_OF_SUBJECT_5 = {f"5 copy {index}": get_photo_path(5, 1 + index % 5) for index in range(11)}


@pytest.fixture(scope="module")
def get_probe(offline):
    return cache(lambda subject, number: offline.probe(get_photo_path(subject, number)))


@pytest.fixture(scope="module")
def base_backup(home, get_probe, tmp_path_factory):
    """A backup of `SUBJECT_COUNT` subjects with one photo each, and its master key."""
    directory = tmp_path_factory.mktemp("duplicates")
    master_key = "a key for the gallery with duplicates"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEROUTE_MASTER_KEY", master_key)
        with faceroute.open_gallery(directory / "database", "offline") as gallery:
            for subject in range(1, SUBJECT_COUNT + 1):
                gallery.enrol(str(subject), get_probe(subject, 1))
        backup(directory / "backup", directory / "database")
    return directory / "backup", master_key


@pytest.fixture
def open_populated(base_backup, fresh_home, monkeypatch):
    backup_path, master_key = base_backup
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", master_key)

    def open_restored(database=None):
        restore(backup_path, database)
        return faceroute.open_gallery(database)

    return open_restored


@pytest.fixture
def populated(open_populated):
    with open_populated() as gallery:
        yield gallery


@pytest.fixture(scope="module")
def strict_bundle(offline, tmp_path_factory):
    return write_offset_bundle(offline.bundle, 100, tmp_path_factory.mktemp("bundles") / "strict")


@pytest.fixture
def enrol_copies(populated, strict_bundle):
    """Return a function that enrols photos by id. Without `is_linked`, it leaves them unlinked, as old releases did."""

    def enrol_photos(paths_by_id, is_linked=True):
        if not is_linked:
            populated.move(strict_bundle)  # Nothing matches under this bundle.
        for subject_id, path in paths_by_id.items():
            assert bool(populated.enrol(subject_id, path).look_alikes) == is_linked
        if not is_linked:
            populated.roll_back()
            assert not any(subject.look_alikes for subject in populated.subjects())

    return enrol_photos


def test_every_id_of_a_face_is_linked_to_all_the_others(populated, enrol_copies):
    enrol_copies(COPIES_OF_SUBJECT_5)
    ids = ["5", *COPIES_OF_SUBJECT_5]
    links = {subject.id: subject.look_alikes for subject in populated.subjects() if subject.look_alikes}
    assert links == {subject_id: sorted(set(ids) - {subject_id}) for subject_id in ids}


@pytest.mark.parametrize("is_linked", [True, False])
def test_a_face_with_many_ids_is_identified_and_impostors_are_not(populated, enrol_copies, get_probe, is_linked):
    ids = ["5", *COPIES_OF_SUBJECT_5]
    enrol_copies(COPIES_OF_SUBJECT_5, is_linked)
    assert all(populated.identify(get_probe(5, number)).subject in ids for number in (6, 7, 8))
    assert not any(populated.identify(get_probe(subject, 1)) for subject in range(30, 41))


@pytest.mark.parametrize("is_linked", [True, False])
def test_a_gallery_imported_twice_keeps_its_threshold(populated, enrol_copies, get_probe, is_linked):
    before = populated.status().site
    subjects = range(1, SUBJECT_COUNT + 1)
    enrol_copies({f"{subject} copy": get_photo_path(subject, 1) for subject in subjects}, is_linked)
    if is_linked:
        assert all(populated.subject(f"{subject} copy").look_alikes == [str(subject)] for subject in subjects)
    assert populated.status().site == before
    assert populated.identify(get_probe(5, 7)).subject in ("5", "5 copy")


def test_an_id_enrolled_after_a_suspension_is_not_identified(open_populated, database, get_probe):
    with open_populated(database) as gallery:
        gallery.suspend("5")
        gallery.enrol("5 copy", get_probe(5, 6))
        result = gallery.identify(get_probe(5, 6))
        assert (result.decision, result.reason_codes) == ("unknown", ["subject_suspended"])
        gallery.resume("5")
        assert gallery.identify(get_probe(5, 6)).subject == "5 copy"


def test_an_unlinked_suspended_duplicate_blocks_only_its_face(populated, enrol_copies, get_probe):
    enrol_copies({"5 copy": get_photo_path(5, 6)}, is_linked=False)
    populated.suspend("5")
    assert populated.identify(get_probe(5, 6)).decision == "unknown"
    assert populated.identify(get_probe(6, 1)).subject == "6"


def test_a_suspension_is_not_transitive_over_links(local_gallery, offline, tmp_path):
    local_gallery.enrol("1", get_photo_path(1))
    local_gallery.enrol("3", get_photo_path(3))
    local_gallery.move(write_offset_bundle(offline.bundle, -100, tmp_path / "loose"))  # Everything matches under it.
    local_gallery.enrol("2", get_photo_path(2))
    local_gallery.roll_back()
    assert [subject.look_alikes for subject in local_gallery.subjects()] == [["2"], ["1", "3"], ["2"]]
    local_gallery.suspend("1")
    assert [local_gallery.identify(get_photo_path(subject)).subject for subject in (1, 2, 3)] == [None, None, "3"]


def test_erasure_lists_a_duplicate_that_was_never_linked(populated, enrol_copies):
    enrol_copies({"5 copy": get_photo_path(5, 2)}, is_linked=False)
    assert populated.erase("5") == ["5 copy"]


def test_imported_morphs_do_not_lock_genuine_users_out(populated, get_probe):
    for subject in range(23, 41):
        morph = np.mean([load_pixels(subject), load_pixels(23 + subject % 3, 2)], axis=0).astype(np.uint8)
        with suppress(faceroute.Error):
            populated.enrol(f"morph {subject}", morph)
    measurement = populated.status().site
    assert measurement.people > SUBJECT_COUNT
    assert measurement.threshold < measurement.bundle_threshold + 1.5
    assert sum(bool(populated.verify(get_probe(subject, 3), str(subject))) for subject in range(1, 11)) >= 9


def test_a_search_avoids_a_suspended_route(populated, get_probe):
    assert populated.identify(get_probe(5, 1)).route == "tiny"
    populated.ledger.suspend_route(
        populated.verifier.bundle.fingerprint, "tiny", "it disagrees with the strongest route"
    )
    with faceroute.open_gallery() as gallery:
        result = gallery.identify(get_probe(5, 1))
    assert (result.subject, result.route) == ("5", "fusion")

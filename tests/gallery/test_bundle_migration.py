"""A gallery migrates to another bundle while it continues to serve."""

import shutil
from dataclasses import replace

import pytest
from crash_injection import kill_repeatedly, write_twin_bundle
from databases import execute_sql
from support import compose_scene, get_photo_path, load_pixels, run_cli

import faceroute
from faceroute import errors
from faceroute.bundle.files import read_bundle, write_bundle


@pytest.fixture
def enrolled(local_gallery):
    local_gallery.enrol("ada", get_photo_path(5))
    return local_gallery


@pytest.fixture
def server(gallery, database):
    """A second gallery object on the database of `gallery`, which has the subjects "1", "2" and "3"."""
    for orl_subject in (1, 2, 3):
        gallery.enrol(str(orl_subject), get_photo_path(orl_subject))
    with faceroute.open_gallery(database) as opened:
        yield opened


@pytest.fixture
def strict_bundle(offline, tmp_path):
    """Its quality gate rejects every ORL photo."""
    write_bundle(replace(offline.bundle, gate=replace(offline.bundle.gate, least_face_size=150)), tmp_path / "strict")
    return tmp_path / "strict"


@pytest.fixture
def outdated_status(fresh_home, offline, tmp_path):
    """The status of a gallery on an earlier version of the shipped bundle `offline`."""
    write_bundle(replace(offline.bundle, provenance={"older": True}), tmp_path / "offline")
    with faceroute.open_gallery(bundle=tmp_path / "offline") as gallery:
        gallery.enrol("ada", get_photo_path(5))
        return gallery.status()


def interrupt_move(gallery, bundle):
    def raise_interrupt(completed_count, subject_count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gallery.move(bundle, progress=raise_interrupt)


def list_photo_counts(gallery):
    return [(subject.id, subject.photos) for subject in gallery.subjects()]


def test_a_move_includes_concurrent_changes(gallery, server, twin_bundle):
    old_fingerprint = gallery.status().bundle
    new_fingerprint = read_bundle(twin_bundle).fingerprint

    def change_subjects(completed_count, subject_count):
        if subject_count == 3:
            assert server.verify(get_photo_path(1), "1").bundle == old_fingerprint
            assert server.status().moving_to == new_fingerprint
            server.enrol("1", get_photo_path(1, 3))
            server.enrol("4", get_photo_path(4))
            server.erase("2")

    status = gallery.move(twin_bundle, progress=change_subjects)
    assert (status.bundle, status.previous, status.moving_to) == (new_fingerprint, old_fingerprint, None)
    assert status.subjects == 3
    assert list_photo_counts(server) == [("1", 2), ("3", 1), ("4", 1)]
    assert server.identify(get_photo_path(4)).subject == "4"


def test_a_probe_from_before_a_move_is_verified_by_the_new_bundle(gallery, server, twin_bundle):
    probe = server.verifier.probe(get_photo_path(1))
    status = gallery.move(twin_bundle)
    result = server.verify(probe, "1")
    assert result
    assert result.bundle == status.bundle


def test_a_rollback_keeps_the_changes_since_the_move(gallery, server, twin_bundle):
    old_fingerprint = gallery.move(twin_bundle).previous
    server.enrol("1", get_photo_path(1, 3))
    server.enrol("5", get_photo_path(5))
    server.erase("3")
    assert gallery.roll_back().bundle == old_fingerprint
    assert list_photo_counts(server) == [("1", 2), ("2", 1), ("5", 1)]
    assert [server.identify(get_photo_path(orl_subject)).subject for orl_subject in (1, 2, 5)] == ["1", "2", "5"]


def test_a_rollback_needs_a_previous_bundle(local_gallery):
    with pytest.raises(errors.MoveRefused, match="no earlier"):
        local_gallery.roll_back()


def test_an_interrupted_move_is_cancelled_without_a_trace(enrolled, twin_bundle):
    status = enrolled.status()
    interrupt_move(enrolled, twin_bundle)
    assert enrolled.roll_back() == status
    for query in ("SELECT fingerprint FROM faceroute_bundles", "SELECT bundle FROM faceroute_templates"):
        assert execute_sql(enrolled.ledger.database, query) == [(status.bundle,)]


def test_an_interrupted_move_is_resumed(enrolled, twin_bundle):
    interrupt_move(enrolled, twin_bundle)
    assert enrolled.move().bundle_name == "twin"


def test_crops_serve_a_bundle_with_another_detector(local_gallery, models):
    local_gallery.enrol("ada", [get_photo_path(5, 1), get_photo_path(5, 2)])
    local_gallery.move("default")
    assert local_gallery.verify(get_photo_path(5, 3), "ada", route="dcnn")
    assert not local_gallery.verify(get_photo_path(6), "ada")


def test_a_move_is_refused_if_a_subject_has_no_usable_crop(enrolled, strict_bundle):
    with pytest.raises(errors.MoveRefused, match="'ada'"):
        enrolled.move(strict_bundle)
    assert enrolled.verify(get_photo_path(5), "ada")


def test_a_subject_who_was_left_behind_needs_new_photos(enrolled, strict_bundle):
    with pytest.raises(errors.MoveRefused):
        enrolled.move(strict_bundle)
    enrolled.move(leave_behind=True)
    large_photo = compose_scene((300, 340), (load_pixels(5, 2), 2.5, 30, 30))
    assert enrolled.subject("ada").needs_photos
    assert enrolled.identify(large_photo).decision == "unknown"
    with pytest.raises(errors.NoUsableFace):
        enrolled.verify(large_photo, "ada")
    assert not enrolled.enrol("ada", large_photo).subject.needs_photos


def test_an_empty_gallery_moves_to_the_bundle_that_it_is_opened_with(local_gallery, twin_bundle, caplog):
    with faceroute.open_gallery(bundle=twin_bundle) as gallery:
        assert gallery.status().bundle_name == "twin"
    assert "The gallery is empty, and moves" in caplog.text


def test_a_gallery_with_subjects_is_not_opened_with_another_bundle(fresh_home, twin_bundle):
    with faceroute.open_gallery(bundle=twin_bundle) as gallery:
        gallery.enrol("ada", get_photo_path(5))
    with pytest.raises(errors.InvalidConfig, match="faceroute move offline"):
        faceroute.open_gallery(bundle="offline")


def test_a_gallery_keeps_its_own_copy_of_the_bundle(fresh_home, twin_bundle, tmp_path):
    with faceroute.open_gallery(bundle=shutil.copytree(twin_bundle, tmp_path / "copy")) as gallery:
        gallery.enrol("ada", get_photo_path(5))
    shutil.rmtree(tmp_path / "copy")
    with faceroute.open_gallery() as gallery:
        assert gallery.verify(get_photo_path(5), "ada").bundle == read_bundle(twin_bundle).fingerprint


def test_a_gallery_stays_on_its_version_of_a_shipped_bundle(outdated_status, caplog):
    with faceroute.open_gallery(bundle="offline") as gallery:
        assert gallery.status() == outdated_status
    assert "stays on its own copy" in caplog.text


def test_a_newer_shipped_bundle_is_recommended_until_the_move(outdated_status):
    assert outdated_status.newer_bundle == "offline"
    assert "faceroute move offline" in run_cli("status").output
    assert "newer" not in run_cli("move", "offline").output + run_cli("status").output


@pytest.mark.parametrize("operation", ["enrol", "move", "rotate"])
def test_sigkill_loses_no_acknowledged_write_and_leaves_no_partial_subject(
    database, offline, twin_bundle, tmp_path, operation
):
    bundles = ["offline", twin_bundle, write_twin_bundle(offline.bundle, tmp_path / "third")]
    assert kill_repeatedly(database, operation, bundles, kill_count=2)["acknowledged"] > 0

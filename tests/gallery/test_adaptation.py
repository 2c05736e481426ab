"""Adaptation to a gallery's subjects: its thresholds, its search, and its refitted classical routes."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import get_photo_path, run_cli, write_offset_bundle

import faceroute
from faceroute import errors
from faceroute.gallery.backup import backup, restore

MASTER_KEY = "a master key for this gallery of sample faces"
NO_LOCKOUT = faceroute.AttemptLimits(per_subject=10**6)
ENROLLED_SUBJECTS = range(1, 22)


def enrol_five_photos(gallery, subject):
    gallery.enrol(str(subject), [get_photo_path(subject, number) for number in range(1, 6)])


@pytest.fixture(scope="module")
def backup_path(home, tmp_path_factory):
    """A backup of `ENROLLED_SUBJECTS`, with five photos each."""
    directory = tmp_path_factory.mktemp("adaptation")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)
        with faceroute.open_gallery(directory / "database", "offline", limits=NO_LOCKOUT) as gallery:
            for subject in ENROLLED_SUBJECTS:
                enrol_five_photos(gallery, subject)
        backup(directory / "backup", directory / "database")
    return directory / "backup"


@pytest.fixture
def open_populated(backup_path, fresh_home, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)

    def open_restored(database=None, **options):
        restore(backup_path, database)
        return faceroute.open_gallery(database, **options)

    return open_restored


@pytest.fixture
def populated(open_populated):
    with open_populated() as gallery:
        yield gallery


def count_genuine_matches(gallery, route, subjects=range(1, 16)):
    return sum(bool(gallery.verify(get_photo_path(subject, 7), str(subject), 0.01, route)) for subject in subjects)


def count_false_matches(gallery, probes, **options):
    return sum(
        bool(gallery.verify(probe, str(subject), **options)) for probe in probes for subject in ENROLLED_SUBJECTS
    )


def get_ilda_projection(gallery):
    return gallery.verifier.bundle.routes["ilda"].gallery_projection.projection


def test_the_measured_fmr_follows_enrolments_and_erasures_in_every_process(open_populated, database):
    with open_populated(database) as gallery, faceroute.open_gallery(database) as other:
        measurement = gallery.status().site
        assert (measurement.people, measurement.false_matches.total) == (21, 420)
        assert other.status().site == measurement
        gallery.enrol("1 copy", get_photo_path(1, 6))
        gallery.enrol("22", get_photo_path(22))
        assert other.status().site.people == 22
        for subject_id in ("1 copy", "22", "21"):
            gallery.erase(subject_id)
        assert other.status().site.people == 20
        gallery.erase("20")
        assert other.status().site is None


def test_thresholds_that_are_too_low_for_the_gallery_are_raised_automatically(populated, offline, tmp_path):
    populated.move(write_offset_bundle(offline.bundle, -2.5, tmp_path / "loose"))
    impostors = [populated.verifier.probe(get_photo_path(subject)) for subject in range(22, 41)]
    references = [populated.verifier.probe(get_photo_path(subject)) for subject in range(1, 11)]
    unadapted_results = [populated.compare(probe, reference) for probe in impostors[:8] for reference in references]
    assert sum(map(bool, unadapted_results)) >= 4
    assert count_false_matches(populated, impostors) <= 3
    assert populated.verify(get_photo_path(5, 7), "5")


def test_a_raised_threshold_is_recorded_and_reported(populated, offline, tmp_path):
    measurement = populated.move(write_offset_bundle(offline.bundle, -2.5, tmp_path / "loose")).site
    assert measurement.threshold > measurement.bundle_threshold + 1
    for subject in range(22, 41):
        probe = populated.verifier.probe(get_photo_path(subject))
        for subject_id in ("1", "2", "3", "4"):
            populated.verify(probe, subject_id)
            populated.clear_attempts(subject_id)
    recorded = {step["threshold"] for row in populated.audit() if row["bundle"] for step in row["steps"]}
    assert measurement.threshold in recorded
    output = run_cli("status").output
    assert f"Among {measurement.people} enrolled people" in output
    assert "raised by" in output


def test_a_search_is_a_cascade_that_tolerates_a_subject_with_three_ids(populated):
    populated.enrol("5 copy", get_photo_path(5, 6))
    populated.enrol("5 second copy", get_photo_path(5, 7))
    assert populated.identify(get_photo_path(5, 8)).subject.startswith("5")
    results = {str(subject): populated.identify(get_photo_path(subject, 9)) for subject in range(6, 22)}
    assert sum(result.subject == subject_id for subject_id, result in results.items()) >= 14
    assert sum(result.route == "tiny" for result in results.values()) >= 8
    assert not any(result.extrapolated for result in results.values())
    assert not any(populated.identify(get_photo_path(subject)) for subject in range(22, 41))


def test_the_fmr_and_the_search_rate_are_separate_settings(open_populated):
    with open_populated(fmr=1e-4, search_rate=0.01) as gallery:
        assert gallery.identify(get_photo_path(5)).rate == 0.01
        assert gallery.verify(get_photo_path(5), "5").fmr == 1e-4


@pytest.fixture(scope="module")
def refit(backup_path, tmp_path_factory):
    """The outputs of one refit, which is slow, and the "ilda" match counts in another process before and after it."""
    directory = tmp_path_factory.mktemp("refit")
    database = directory / "database"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)
        restore(backup_path, database)
        with faceroute.open_gallery(database) as gallery, faceroute.open_gallery(database) as other:
            match_count_before = count_genuine_matches(other, "ilda")
            status = gallery.refresh(directory / "copy")
            match_count_after = count_genuine_matches(other, "ilda")
        backup(directory / "backup", database)
    return SimpleNamespace(
        directory=directory, status=status, match_count_before=match_count_before, match_count_after=match_count_after
    )


@pytest.fixture
def refitted(refit, fresh_home, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", MASTER_KEY)
    restore(refit.directory / "backup")
    with faceroute.open_gallery() as gallery:
        yield gallery


def test_a_refit_improves_the_classical_routes_at_the_same_fmr(refit, refitted):
    assert refit.match_count_after >= 12 > refit.match_count_before
    assert count_genuine_matches(refitted, "lda") >= 12
    impostors = [refitted.verifier.probe(get_photo_path(subject)) for subject in range(23, 41)]
    assert count_false_matches(refitted, impostors, fmr=0.01, route="ilda") <= 6


def test_a_refit_lowers_no_threshold_of_the_other_routes(refitted, offline):
    assert refitted.status().refreshed_from == offline.bundle.fingerprint
    for route in ("tiny", "fusion"):
        assert np.all(refitted.verifier.bundle.thresholds[route].joint >= offline.bundle.thresholds[route].joint)


def test_a_refitted_route_follows_enrolments_and_erasures_in_every_process(refit, refitted, offline):
    with faceroute.open_gallery() as other:
        projection = get_ilda_projection(other)
        enrol_five_photos(refitted, 22)
        assert count_genuine_matches(other, "ilda", [22]) == 1
        assert not np.allclose(get_ilda_projection(other), projection)
        refitted.erase("22")
        assert np.array_equal(get_ilda_projection(other), projection)

        refitted.erase("21")
        assert refitted.status().bundle == refit.status.bundle
        assert count_genuine_matches(other, "ilda") >= 12

        for subject in range(10, 21):
            refitted.erase(str(subject))
        assert count_genuine_matches(other, "ilda", range(1, 10)) == 0
        assert count_genuine_matches(other, None, range(1, 10)) == 9
        assert refitted.roll_back().bundle == offline.bundle.fingerprint


def test_a_refitted_copy_works_alone_but_cannot_be_a_migration_target_after_an_erasure(refit, refitted):
    refitted.erase("21")
    assert faceroute.load(refit.directory / "copy").verify(get_photo_path(5, 2), get_photo_path(5, 1))
    with pytest.raises(errors.MoveRefused, match="erased"):
        refitted.move(refit.directory / "copy")


def test_a_refit_requires_20_subjects(local_gallery):
    with pytest.raises(errors.InvalidDataset, match="20 subjects"):
        local_gallery.refresh()

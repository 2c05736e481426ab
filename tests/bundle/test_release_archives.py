"""Galleries, backups, bundles and templates of releases 0.3.0 and 0.6.0, as `released/write_archive.py` wrote them."""

import json
import shutil
import tarfile
import time
from types import SimpleNamespace

import psycopg
import pytest
from support import ORL, RELEASED_DIRECTORY, get_photo_path

import faceroute
from faceroute import errors
from faceroute.bundle.files import read_bundle, write_bundle
from faceroute.gallery.backup import restore

BUNDLE_BY_RELEASE = {"0.3.0": "bundle-3", "0.6.0": "bundle-6"}
#: CPUs round differently, which moves a face's landmarks by hundredths of a pixel.
LLR_TOLERANCE = 0.3
#: The calibration of a format 3 bundle is replaced when it is read, which changes LLRs. These are the LLRs that 0.6.0
#: computes from the archive of 0.3.0, in the order of its results.
RECALIBRATED_LLRS = {"gallery": [5.5496, -3.3715, 4.8799, -3.9396], "template": [5.3886, 5.561, -3.2802, -3.309]}


@pytest.fixture(scope="module", params=BUNDLE_BY_RELEASE)
def release(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASED_DIRECTORY / f"release-{request.param}.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (directory / member.name).parent.mkdir(exist_ok=True)
            (directory / member.name).write_bytes(archive.extractfile(member).read())
    bundle_directory = RELEASED_DIRECTORY / BUNDLE_BY_RELEASE[request.param]
    return SimpleNamespace(version=request.param, directory=directory, bundle_directory=bundle_directory)


def read_expected_values(release, path, result_type):
    expected = json.loads(path.read_text())
    if release.version == "0.3.0":
        for result, llr in zip(expected["results"], RECALIBRATED_LLRS[result_type], strict=True):
            result["llr"] = llr
    return expected


@pytest.fixture(params=["sqlite", "postgresql"])
def stored(request, release, fresh_home, monkeypatch):
    """A database that the release wrote, the directory of its backups, and the values that it reported."""
    directory = release.directory / request.param
    expected = read_expected_values(release, directory / "expected.json", "gallery")
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", expected["master_key"])
    # Failed attempts expire, so the clock is set back to just after the archive was written.
    get_real_time = time.time
    archive_age_seconds = get_real_time() - expected["audit"][-1]["time"]
    monkeypatch.setattr(time, "time", lambda: get_real_time() - archive_age_seconds + 10)
    if request.param == "sqlite":
        database = shutil.copyfile(directory / "gallery.sqlite", fresh_home / "released.sqlite")
    else:
        database = request.getfixturevalue("postgres")
        with psycopg.connect(database) as connection:
            connection.execute((directory / "gallery.sql").read_text())
    return SimpleNamespace(database=database, directory=directory, expected=expected)


def assert_records_match(actual_records, expected_records):
    """Fields that a later release added are ignored."""
    assert len(actual_records) == len(expected_records)
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert {name: actual[name] for name in expected} == expected


def assert_result_matches(result, expected):
    assert (result.decision, result.route) == (expected["decision"], expected["route"])
    assert result.llr == pytest.approx(expected["llr"], abs=LLR_TOLERANCE)


def assert_gallery_intact(gallery, expected):
    assert gallery.status().bundle == expected["bundle"]
    assert gallery.check() == []
    assert_records_match([subject.as_dict() for subject in gallery.subjects()], expected["subjects"])
    assert gallery.subject("duplicate").look_alikes == ["Zoë 007"]
    assert_records_match([key.as_dict() for key in gallery.keys.list()], expected["keys"])
    assert gallery.keys.authenticate(expected["secrets"]["valid"]).name == "valid"
    assert gallery.keys.authenticate(expected["secrets"]["revoked"]) is None
    assert gallery.ledger.get_suspensions() == {"lda": "too many disagreements"}
    assert_records_match([row for row in gallery.audit() if row["decision"] != "restored"], expected["audit"])
    for subject in gallery.subjects():
        paths = [ORL / name for name in expected["photos"][subject.id]]
        enrolment = gallery.enrol(subject.id, paths)
        assert (enrolment.added, enrolment.duplicates) == (0, len(paths))
    for result in expected["results"]:
        assert_result_matches(gallery.verify(ORL / result["probe"], result["subject"], route="fusion"), result)
    with pytest.raises(errors.SubjectSuspended):
        gallery.verify(get_photo_path(8, 2), "suspended")
    assert gallery.identify(get_photo_path(5, 3), rate=0.05).subject == "ada"


def test_a_database_is_upgraded_intact(stored):
    with faceroute.open_gallery(stored.database, create=False) as gallery:
        assert_gallery_intact(gallery, stored.expected)


def test_a_backup_is_restored_intact_into_the_other_database_backend(stored, request, tmp_path):
    database = request.getfixturevalue("postgres") if stored.directory.name == "sqlite" else tmp_path / "new.sqlite"
    restore(stored.directory / "after.faceroute", database)
    with faceroute.open_gallery(database, create=False) as gallery:
        assert_gallery_intact(gallery, stored.expected)


def test_an_earlier_backup_does_not_undo_the_security_decisions_of_a_release(stored):
    for _ in range(2):
        report = restore(stored.directory / "before.faceroute", stored.database, replace=True)
        assert (report.erased_subjects, report.revoked_keys) == (["erased"], ["revoked"])
    with faceroute.open_gallery(stored.database, create=False) as gallery:
        with pytest.raises(errors.InvalidSubject, match="was erased"):
            gallery.enrol("erased", get_photo_path(9), allow_erased=False)
        assert_gallery_intact(gallery, stored.expected)


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_bundle_and_its_template_give_the_released_results(release, is_rewritten, tmp_path):
    expected = read_expected_values(release, release.directory / "template.json", "template")
    bundle_directory = release.bundle_directory
    assert read_bundle(bundle_directory).fingerprint == expected["bundle"]
    template = faceroute.Template.from_bytes(
        (release.directory / "template.bin").read_bytes(), read_bundle(bundle_directory)
    )
    if is_rewritten:
        write_bundle(read_bundle(bundle_directory), tmp_path / "rewritten")
        bundle_directory = tmp_path / "rewritten"
    verifier = faceroute.load(bundle_directory)
    if is_rewritten:  # A new format can change the fingerprint, to which a template is bound.
        template = verifier.template([ORL / name for name in expected["photos"]])
    for result in expected["results"]:
        assert_result_matches(verifier.verify(ORL / result["probe"], template, route=result["requested_route"]), result)

"""Stored data is upgraded on opening, and derived data is stored by writes. A read writes only its decision."""

import hashlib
import math
import shutil
from contextlib import closing, contextmanager

import pytest
from databases import execute_sql
from support import RELEASED_DIRECTORY, get_photo_path

import faceroute
from faceroute.datasets.subject_lists import SubjectEntry
from faceroute.gallery.backup import restore
from faceroute.gallery.imports import import_subjects
from faceroute.gallery.store import Store
from faceroute.storage.database import Database
from faceroute.storage.encryption import KeyRing
from faceroute.storage.schema import metadata

#: The master key of the databases in `RELEASED_DIRECTORY`.
RELEASED_MASTER_KEY = "A9qoDhGeCjX8x2EkUyr3AIqMzCvW3_m6LO_7ovAMHwI"
SUBJECT_COUNT = 21


@contextmanager
def record_written_tables(location=None):
    """Yield a set that, after the block, holds the name of each table whose rows have changed."""
    changed_tables = set()
    with closing(Database(location)) as database:
        rows_before = {table: execute_sql(database, f"SELECT * FROM {table}") for table in metadata.tables}
        yield changed_tables
        for table, rows in rows_before.items():
            if execute_sql(database, f"SELECT * FROM {table}") != rows:
                changed_tables.add(table)


def read_recognisabilities(location):
    """Return the recognisability of each subject's stored template, without opening the gallery."""
    bundle = faceroute.load(RELEASED_DIRECTORY / "bundle-3").bundle
    with closing(Database(location)) as database:
        store = Store(database, KeyRing())
        records = [store.load_crops(subject_id)[0] for subject_id in ("s1", "s7")]
    return [record.decrypt_template(bundle).recognisability for record in records]


def count_stored_adaptations(database):
    return execute_sql(database, "SELECT count(*) FROM faceroute_site")[0][0]


@pytest.fixture
def released_database(fresh_home, monkeypatch):
    """The path of a gallery that release 0.3 wrote."""
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", RELEASED_MASTER_KEY)
    return shutil.copyfile(RELEASED_DIRECTORY / "database-3.sqlite", fresh_home / "released.sqlite")


@pytest.fixture(scope="module")
def populated_file(home, tmp_path_factory):
    """The path of a gallery that is large enough to adapt its thresholds, and has not stored them."""
    path = tmp_path_factory.mktemp("populated") / "gallery.sqlite"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACEROUTE_MASTER_KEY", RELEASED_MASTER_KEY)
        with faceroute.open_gallery(path, "offline") as gallery:
            for orl_subject in range(1, SUBJECT_COUNT + 1):
                gallery.enrol(str(orl_subject), get_photo_path(orl_subject))
    return path


@pytest.fixture
def populated(populated_file, fresh_home, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", RELEASED_MASTER_KEY)
    shutil.copyfile(populated_file, fresh_home / "faceroute.sqlite")
    with faceroute.open_gallery(recheck_share=0) as gallery:
        assert count_stored_adaptations(gallery.ledger.database) == 0
        yield gallery


def test_opening_rebuilds_templates_without_recognisability(released_database):
    assert all(map(math.isnan, read_recognisabilities(released_database)))
    faceroute.open_gallery(released_database).close()
    assert all(map(math.isfinite, read_recognisabilities(released_database)))


def test_a_restore_rebuilds_templates_without_recognisability(released_database, tmp_path):
    restore(released_database, tmp_path / "restored.sqlite")
    assert all(map(math.isfinite, read_recognisabilities(tmp_path / "restored.sqlite")))


def test_an_upgraded_gallery_is_opened_and_read_without_another_write(released_database):
    faceroute.open_gallery(released_database).close()
    with record_written_tables(released_database) as tables, faceroute.open_gallery(released_database) as gallery:
        assert gallery.verify(get_photo_path(7, 9), "s7")
        assert gallery.identify(get_photo_path(7, 9), rate=0.05)
    assert tables == {"faceroute_decisions"}


def test_opening_adds_a_missing_probe_and_keeps_the_template(local_gallery):
    local_gallery.enrol("ada", get_photo_path(5))
    database = local_gallery.ledger.database
    ((template,),) = execute_sql(database, "SELECT sealed FROM faceroute_templates")
    execute_sql(database, "UPDATE faceroute_templates SET sealed_probe = NULL")
    execute_sql(database, "UPDATE faceroute_bundles SET needs_upgrade = TRUE")
    faceroute.open_gallery().close()
    assert execute_sql(database, "SELECT sealed FROM faceroute_templates WHERE sealed_probe IS NOT NULL") == [
        (template,)
    ]
    assert local_gallery.check() == []


def test_a_failed_upgrade_does_not_prevent_an_erasure(released_database, caplog):
    with closing(Database(released_database)) as database:
        execute_sql(database, "UPDATE faceroute_bundles SET files = :content", content=b"corrupt")
    with faceroute.open_gallery(released_database) as gallery:
        gallery.erase("s7")
        assert [subject.id for subject in gallery.subjects()] == ["masked", "s1"]
    assert "could not be upgraded" in caplog.text


def test_reads_write_only_their_decisions(populated):
    with record_written_tables() as tables:
        assert populated.verify(get_photo_path(5, 2), "5")
        assert populated.identify(get_photo_path(5, 2))
        assert populated.candidates(get_photo_path(5, 2))
        assert populated.status().site.people == SUBJECT_COUNT
        assert populated.find("5").total == 2
    assert tables == {"faceroute_decisions"}


@pytest.mark.parametrize("operation", ["close", "import", "move"])
def test_a_write_path_stores_the_adapted_thresholds(populated, twin_bundle, operation):
    if operation == "close":
        with faceroute.open_gallery() as gallery:
            gallery.verify(get_photo_path(5, 2), "5")
    elif operation == "import":
        import_subjects(populated, {"new": SubjectEntry([get_photo_path(30)])})
    else:
        populated.move(twin_bundle)
    assert count_stored_adaptations(populated.ledger.database) == 1


def test_stored_thresholds_equal_computed_ones(populated):
    with faceroute.open_gallery() as gallery:
        computed = gallery.status().site
    assert populated.status().site == computed


def test_thresholds_from_before_an_erasure_are_not_stored(populated):
    with faceroute.open_gallery() as gallery:
        gallery.status()
        populated.erase("5")
    assert count_stored_adaptations(populated.ledger.database) == 0


@pytest.fixture
def key_file(fresh_home):
    """The file in which release 0.1 stored the hash of its admin key, here "old secret"."""
    path = fresh_home / "api-key.sha256"
    path.write_text(hashlib.sha256(b"old secret").hexdigest() + "\n")
    return path


def test_the_key_file_is_imported_once(key_file):
    for _ in range(2):
        faceroute.open_gallery(bundle="offline").close()
    key_file.unlink()
    with faceroute.open_gallery() as gallery:
        assert gallery.keys.authenticate("old secret").role == "admin"
        assert [row["decision"] for row in gallery.audit()] == ["key_created"]


def test_a_revoked_key_file_is_not_imported_again(key_file):
    content = key_file.read_text()
    with faceroute.open_gallery(bundle="offline") as gallery:
        gallery.keys.revoke("api-key.sha256")
    key_file.write_text(content)
    with faceroute.open_gallery() as gallery:
        assert gallery.keys.authenticate("old secret") is None

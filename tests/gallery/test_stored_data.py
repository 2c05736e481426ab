"""What the database holds and must not hold, the master key, and backups."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from databases import execute_sql, read_sqlite_files
from postgres import PGBOUNCER
from support import get_photo_path, run_cli, skip_unavailable

import faceroute
from faceroute import errors
from faceroute.gallery.backup import backup, restore
from faceroute.gallery.store import Store
from faceroute.storage.encryption import KEY_PADDING, KeyRing

SUBJECT_ID = "Ada Lovelace-1815"
WRONG_SECRET = "x" * 44


@pytest.fixture
def stored_subject(local_gallery, fresh_home, twin_bundle):
    """Enrol `SUBJECT_ID` and "bo". Return plaintexts of the first, and fragments of what is stored of them."""
    gallery = local_gallery
    database = gallery.ledger.database
    api_secret = gallery.keys.create("door", "verify")
    gallery.enrol(SUBJECT_ID, [get_photo_path(5, 1), get_photo_path(5, 2)])
    gallery.move(twin_bundle)
    results = [gallery.verify(get_photo_path(orl_subject, 3), SUBJECT_ID) for orl_subject in (5, 6)]
    results.append(gallery.identify(get_photo_path(5)))

    record, crops = Store(database, KeyRing()).load_crops(SUBJECT_ID)
    values = [record.row.encrypted_id, record.row.id_digest, record.row.encrypted_key.removeprefix(KEY_PADDING)]
    for table, column in (("crops", "sealed"), ("templates", "sealed"), ("templates", "sealed_sketch")):
        values += [value for (value,) in execute_sql(database, f"SELECT {column} FROM faceroute_{table}")]
    fragments = [value[offset : offset + 24] for value in values for offset in range(0, len(value) - 24, 4000)]
    fragments += [result.id.encode() for result in results]
    gallery.enrol("bo", get_photo_path(6))

    master_secret = (fresh_home / "master.key").read_bytes().strip()
    template = record.decrypt_template(gallery.verifier.bundle).to_bytes()
    plaintexts = [SUBJECT_ID.encode(), api_secret.encode(), master_secret, crops[0][-200:-168], template[-200:-168]]
    return SimpleNamespace(plaintexts=plaintexts, fragments=fragments)


def test_no_plaintext_is_stored(stored_subject, fresh_home):
    content = read_sqlite_files(fresh_home)
    assert not [plaintext for plaintext in stored_subject.plaintexts if plaintext in content]


def test_an_erasure_leaves_no_byte_in_the_files(local_gallery, stored_subject, fresh_home):
    fragments = stored_subject.fragments
    content = read_sqlite_files(fresh_home)
    assert sum(fragment in content for fragment in fragments) > 0.9 * len(fragments)  # A few span two pages.
    local_gallery.erase(SUBJECT_ID)
    content = read_sqlite_files(fresh_home)
    assert not [fragment for fragment in fragments if fragment in content]


def test_an_erasure_keeps_what_concerns_others(local_gallery, stored_subject):
    local_gallery.erase(SUBJECT_ID)
    rows = [(row["decision"], row["subject"]) for row in local_gallery.audit()]
    assert rows == [("key_created", None), ("enrolled", "bo"), ("erased", None)]
    assert local_gallery.verify(get_photo_path(6), "bo")


def test_concurrent_erasures_all_succeed(local_gallery):
    subject_ids = list("abcdef")
    probe = local_gallery.verifier.probe(get_photo_path(5))
    for subject_id in subject_ids:
        local_gallery.enrol(subject_id, probe)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(local_gallery.erase, subject_ids))
    assert local_gallery.subjects() == []


def test_the_key_file_is_private(local_gallery, fresh_home):
    assert (fresh_home / "master.key").stat().st_mode & 0o077 == 0


def test_a_missing_master_key_is_an_error_and_is_not_replaced(gallery, database, fresh_home):
    (fresh_home / "master.key").unlink()
    with pytest.raises(errors.MasterKeyError, match="cannot be read"):
        faceroute.open_gallery(database)
    assert not (fresh_home / "master.key").exists()


@pytest.mark.parametrize("secret", ["short", WRONG_SECRET])
def test_a_wrong_master_key_is_an_error(local_gallery, monkeypatch, secret):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", secret)
    with pytest.raises(errors.MasterKeyError):
        faceroute.open_gallery()


@pytest.mark.parametrize("variable", ["FACEROUTE_MASTER_KEY", "FACEROUTE_MASTER_KEY_FILE"])
def test_the_master_key_can_come_from_the_environment(local_gallery, fresh_home, monkeypatch, variable):
    secret = (fresh_home / "master.key").read_text()
    (fresh_home / "master.key").unlink()
    key_path = fresh_home / "saved by notepad"
    key_path.write_text(secret, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv(variable, secret if variable == "FACEROUTE_MASTER_KEY" else str(key_path))
    with faceroute.open_gallery(create=False) as gallery:
        assert gallery.subjects() == []


@pytest.fixture
def retired_secret(gallery, database, fresh_home):
    """Enrol "ada", back up to "before", and rotate the key from another gallery object. Return the old secret."""
    gallery.enrol("ada", get_photo_path(5), name="Ada")
    backup(fresh_home / "before", database)
    secret = (fresh_home / "master.key").read_text()
    with faceroute.open_gallery(database) as other_gallery:
        other_gallery.rotate_master_key()
    assert (fresh_home / "master.key").read_text() != secret
    return secret


def test_an_open_gallery_follows_a_key_rotation(gallery, retired_secret):
    assert gallery.verify(get_photo_path(5, 2), "ada")
    assert gallery.enrol("bo", get_photo_path(8)).added == 1
    assert gallery.check() == []
    assert gallery.subject("ada").name == "Ada"
    assert gallery.identify(get_photo_path(5, 2)).subject == "ada"


def test_a_retired_key_opens_its_backup_but_not_the_gallery(database, retired_secret, fresh_home, monkeypatch):
    assert restore(fresh_home / "before", fresh_home / "restored").reencrypted
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", retired_secret)
    with pytest.raises(errors.MasterKeyError):
        faceroute.open_gallery(database)


def test_reading_creates_no_gallery(fresh_home):
    with pytest.raises(errors.NoGallery):
        faceroute.open_gallery(create=False)
    with pytest.raises(errors.NoGallery):
        backup(fresh_home / "backup")
    assert not {"master.key", "backup"} & {path.name for path in fresh_home.iterdir()}


@pytest.fixture
def home_with_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FACEROUTE_HOME", str(tmp_path))
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "encrypted-features.sqlite").write_bytes(bytes(100_000))
    return tmp_path


def test_the_cache_can_be_cleared(home_with_cache):
    assert "0.1 MB" in run_cli("clear-cache").stdout
    assert not list(home_with_cache.glob("cache/*"))


def test_an_existing_home_directory_becomes_private(home_with_cache):
    home_with_cache.chmod(0o755)
    run_cli("clear-cache")
    assert home_with_cache.stat().st_mode & 0o077 == 0


def test_a_gallery_works_through_pgbouncer(postgres, postgres_server, fresh_home, twin_bundle):
    if not PGBOUNCER:
        skip_unavailable("PgBouncer is not installed")
    with postgres_server.start_pgbouncer(postgres) as url, faceroute.open_gallery(url, "offline") as gallery:
        gallery.enrol("ada", get_photo_path(5))
        with ThreadPoolExecutor(5) as pool:
            assert all(pool.map(lambda _: gallery.verify(get_photo_path(5, 2), "ada"), range(30)))
        gallery.move(twin_bundle)
        backup(fresh_home / "backup", url)
        assert gallery.identify(get_photo_path(5, 2)).subject == "ada"
        gallery.erase("ada")
        assert gallery.subjects() == []


def test_a_backup_is_one_private_file(local_gallery, tmp_path):
    backup(tmp_path / "backup")
    assert [path.name for path in tmp_path.glob("backup*")] == ["backup"]
    assert (tmp_path / "backup").stat().st_mode & 0o077 == 0


def test_a_backup_overwrites_no_file(local_gallery, tmp_path):
    (tmp_path / "backup").touch()
    with pytest.raises(errors.InvalidBackup, match="exists"):
        backup(tmp_path / "backup")


def test_a_backup_restores_everything_into_the_other_kind_of_database(gallery, database, postgres_server, tmp_path):
    gallery.enrol("ada", get_photo_path(5))
    secret = gallery.keys.create("door", "verify")
    gallery.verify(get_photo_path(6), "ada")
    backup(tmp_path / "backup", database)
    target = tmp_path / "restored" if "://" in database else postgres_server.create_database()
    restore(tmp_path / "backup", target)
    with faceroute.open_gallery(target) as restored:
        *rows, last_row = restored.audit()
        assert rows == list(gallery.audit())
        assert last_row["decision"] == "restored"
        assert restored.subjects() == gallery.subjects()
        assert restored.keys.authenticate(secret)
        assert restored.verify(get_photo_path(5), "ada")


def test_a_restore_without_replace_needs_an_empty_database(gallery, database, tmp_path):
    backup(tmp_path / "backup", database)
    with pytest.raises(errors.InvalidBackup, match="not empty"):
        restore(tmp_path / "backup", database)


def test_an_open_gallery_follows_a_restore(gallery, database, tmp_path):
    gallery.enrol("ada", get_photo_path(5))
    backup(tmp_path / "backup", database)
    gallery.enrol("bo", get_photo_path(6))
    assert gallery.identify(get_photo_path(6))
    restore(tmp_path / "backup", database, replace=True)
    gallery.enrol("cy", get_photo_path(7))
    assert [subject.id for subject in gallery.subjects()] == ["ada", "cy"]
    assert gallery.identify(get_photo_path(7)).searched == 2


def test_a_restore_under_a_wrong_key_replaces_nothing(local_gallery, tmp_path, monkeypatch):
    backup(tmp_path / "backup")
    local_gallery.enrol("ada", get_photo_path(5))
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", WRONG_SECRET)
    with pytest.raises(errors.MasterKeyError):
        restore(tmp_path / "backup", replace=True)
    assert local_gallery.subject("ada")

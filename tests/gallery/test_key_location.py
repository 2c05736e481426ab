"""The default location of the master key, when no environment variable sets one."""

import sys

import pytest
from support import get_photo_path, share_caches

import faceroute
from faceroute.gallery.backup import backup, restore

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests redirect the XDG directories")


@pytest.fixture
def data_directory(tmp_path, home, monkeypatch):
    monkeypatch.delenv("FACEROUTE_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return share_caches(home, tmp_path / "faceroute")


def test_a_new_key_is_private_and_in_the_config_directory(data_directory, tmp_path):
    with faceroute.open_gallery(bundle="offline") as gallery:
        gallery.rotate_master_key()
    assert (data_directory / "faceroute.sqlite").exists()
    assert not list(data_directory.glob("master.key*"))
    assert (tmp_path / "config" / "faceroute" / "master.key").stat().st_mode & 0o077 == 0


def test_the_key_has_a_separate_directory_if_config_and_data_directories_are_equal(
    data_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    faceroute.open_gallery(bundle="offline").close()
    assert list(tmp_path.glob("*/master.key")) == [tmp_path / "faceroute-keys" / "master.key"]


@pytest.mark.parametrize("is_moved", [False, True])
def test_keys_in_the_data_directory_still_open_the_gallery_and_its_backups(
    data_directory, tmp_path, monkeypatch, is_moved
):
    monkeypatch.setenv("FACEROUTE_HOME", str(data_directory))
    with faceroute.open_gallery(bundle="offline") as gallery:
        gallery.enrol("ada", get_photo_path(5))
        backup(tmp_path / "backup")
        gallery.rotate_master_key()
    monkeypatch.delenv("FACEROUTE_HOME")
    if is_moved:
        (tmp_path / "config" / "faceroute").mkdir(parents=True)
        (data_directory / "master.key").rename(tmp_path / "config" / "faceroute" / "master.key")
    restore(tmp_path / "backup", replace=True)
    with faceroute.open_gallery() as gallery:
        assert gallery.verify(get_photo_path(5, 2), "ada")
    assert len(list(tmp_path.glob("**/master.key"))) == 1

"""`FACEROUTE_HOME` is below a regular file, so that not even root can create it."""

import pytest
from support import get_photo_path, run_cli

import faceroute
from faceroute.errors import StorageUnavailable


@pytest.fixture(autouse=True)
def unwritable_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FACEROUTE_HOME", str(tmp_path / "file" / "home"))


@pytest.mark.parametrize("bundle", [None, "offline"])
def test_load_needs_only_readable_models(models, bundle):
    verifier = faceroute.load(bundle)
    assert verifier.bundle.fingerprint == faceroute.load(bundle or "default").bundle.fingerprint
    assert verifier.verify(get_photo_path(5, 2), get_photo_path(5))


def test_a_command_that_stores_nothing_works():
    assert run_cli("quality", "--bundle", "offline", get_photo_path(5)).exit_code == 0


def test_a_command_that_records_its_decision_names_the_variable():
    result = run_cli("verify", "--bundle", "offline", get_photo_path(5, 2), get_photo_path(5))
    assert result.exit_code == 2
    assert "set FACEROUTE_HOME" in result.output


def test_evaluation_works_without_the_feature_cache(create_dataset):
    assert run_cli("evaluate", create_dataset(1, 4, 2), "--bundle", "offline").exit_code == 0


def test_the_default_gallery_names_the_variable():
    with pytest.raises(StorageUnavailable, match="FACEROUTE_HOME"):
        faceroute.open_gallery(bundle="offline")


def test_the_default_ledger_names_the_variable():
    with pytest.raises(StorageUnavailable, match="FACEROUTE_HOME"):
        faceroute.load("offline", ledger=True)


def test_a_gallery_in_another_directory_needs_no_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FACEROUTE_MASTER_KEY", "a master key of more than thirty-two characters")
    with faceroute.open_gallery(tmp_path / "gallery.sqlite", "offline") as gallery:
        gallery.enrol("ada", [get_photo_path(5)])
        assert gallery.identify(get_photo_path(5, 2)).subject == "ada"
        assert gallery.keys.authenticate(gallery.keys.create_initial_admin_key()).role == "admin"

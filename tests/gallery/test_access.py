"""API keys, limits on failed attempts, and the audit trail."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BLANK_IMAGE, get_photo_path, list_decisions, run_cli

import faceroute
from faceroute import AttemptLimits, Caller, errors

KIOSK = Caller("kiosk", "verify", False)
MOBILE = Caller("mobile", "verify", False)
GENUINE_PHOTO = get_photo_path(5)
IMPOSTOR_PHOTO = get_photo_path(6)


def attempt_verification(gallery, probe, subject_id, caller=KIOSK):
    """Return the decision, or "locked" for `TooManyAttempts`."""
    try:
        return gallery.verify(probe, subject_id, caller=caller).decision
    except errors.TooManyAttempts as error:
        assert 0 < error.retry_after <= 900
        return "locked"


def list_decision_ids(gallery, **filters):
    return [row["id"] for row in list_decisions(gallery, **filters)]


def test_the_initial_admin_key_is_created_once(gallery):
    caller = gallery.keys.authenticate(gallery.keys.create_initial_admin_key())
    assert (caller.role, caller.scores) == ("admin", True)
    assert gallery.keys.create_initial_admin_key() is None


def test_created_keys_authenticate_and_are_listed(gallery):
    keys = gallery.keys
    secrets = [keys.create("admin", "admin"), keys.create("kiosk", "verify"), keys.create("lab", "verify", scores=True)]
    callers = [keys.authenticate(secret) for secret in secrets]
    assert [(caller.role, caller.scores) for caller in callers] == [
        ("admin", True),
        ("verify", False),
        ("verify", True),
    ]
    assert keys.list() == callers


def test_an_invalid_key_name_or_role_is_rejected(gallery):
    gallery.keys.create("kiosk", "verify")
    for name, role in (
        ("kiosk", "admin"),
        ("", "verify"),
        ("a\0", "verify"),
        ("x", "root"),
        ("api-key.sha256", "admin"),
    ):
        with pytest.raises(errors.InvalidKey):
            gallery.keys.create(name, role)


def test_a_revoked_or_malformed_secret_does_not_authenticate(gallery):
    revoked_secret = gallery.keys.create("kiosk", "verify")
    gallery.keys.revoke("kiosk")
    assert not any(gallery.keys.authenticate(secret) for secret in (revoked_secret, "", "\0\ud800"))


def test_a_revoked_or_malformed_key_name_is_unknown(gallery):
    gallery.keys.create("kiosk", "verify")
    gallery.keys.revoke("kiosk")
    for name in ("kiosk", "a\0"):
        with pytest.raises(errors.UnknownKey):
            gallery.keys.revoke(name)
        with pytest.raises(errors.UnknownKey):
            gallery.clear_attempts(key=name)


@pytest.fixture
def key_file_gallery(fresh_home):
    """A gallery whose home directory has the hash of the secret "stored" in `api-key.sha256`."""
    (fresh_home / "api-key.sha256").write_text(hashlib.sha256(b"stored").hexdigest())
    with faceroute.open_gallery(bundle="offline") as gallery:
        yield gallery


def test_the_key_file_is_an_admin_key_until_it_is_revoked(key_file_gallery):
    keys = key_file_gallery.keys
    assert keys.authenticate("stored").role == "admin"
    assert keys.create_initial_admin_key() is None
    keys.revoke("api-key.sha256")
    assert not keys.authenticate("stored")


def test_the_environment_variable_is_an_admin_key_that_overrides_the_key_file(key_file_gallery, monkeypatch):
    monkeypatch.setenv("FACEROUTE_API_KEY", "configured")
    assert key_file_gallery.keys.authenticate("configured").role == "admin"
    assert not key_file_gallery.keys.authenticate("stored")


@pytest.fixture
def workers(database):
    """Two galleries on one database with low limits, in which "ada" and "bo" have the same face."""
    limits = AttemptLimits(per_subject=3, per_key=5)
    with (
        faceroute.open_gallery(database, "offline", limits=limits) as first,
        faceroute.open_gallery(database, "offline", limits=limits) as second,
    ):
        first.enrol("ada", GENUINE_PHOTO)
        first.enrol("bo", GENUINE_PHOTO)
        yield first, second


def count_parallel_rejections(workers, subject_id):
    """Make 12 parallel impostor attempts, and return how many were decided instead of locked out."""
    with ThreadPoolExecutor(8) as pool:
        decisions = pool.map(lambda worker: attempt_verification(worker, IMPOSTOR_PHOTO, subject_id), workers * 6)
        return list(decisions).count("no_match")


def test_parallel_attempts_cannot_exceed_the_limit_per_subject(workers):
    gallery = workers[0]
    assert count_parallel_rejections(workers, "ada") == 3
    assert [row["failed_attempts"] for row in gallery.audit("ada")].count(3) == 1
    assert gallery.subject("ada").locked_until > time.time()
    assert attempt_verification(gallery, GENUINE_PHOTO, "ada", MOBILE) == "locked"
    assert gallery.identify(GENUINE_PHOTO, caller=KIOSK).subject != "ada"


def test_parallel_attempts_cannot_exceed_the_limit_per_key(workers):
    assert count_parallel_rejections(workers, "ada") == 3
    assert count_parallel_rejections(workers, "bo") == 2
    assert workers[0].subject("bo").locked_until is None
    assert attempt_verification(workers[0], GENUINE_PHOTO, "bo") == "locked"
    assert workers[0].identify(GENUINE_PHOTO, caller=KIOSK).subject != "ada"


def test_clearing_attempts_ends_a_lockout_in_every_worker(workers):
    count_parallel_rejections(workers, "ada")
    count_parallel_rejections(workers, "bo")
    workers[0].clear_attempts("ada", "kiosk")
    assert workers[1].verify(GENUINE_PHOTO, "ada", caller=KIOSK)


@pytest.fixture
def limited_gallery(fresh_home):
    with faceroute.open_gallery(bundle="offline", limits=AttemptLimits(2, 4, 60)) as gallery:
        gallery.enrol("ada", GENUINE_PHOTO)
        yield gallery


@pytest.fixture
def locked_gallery(limited_gallery):
    for _ in range(2):
        limited_gallery.verify(IMPOSTOR_PHOTO, "ada", caller=KIOSK)
    return limited_gallery


def test_a_retake_is_not_a_failure_and_a_match_clears_the_failures_of_the_subject(limited_gallery):
    probes = [IMPOSTOR_PHOTO, BLANK_IMAGE, GENUINE_PHOTO, IMPOSTOR_PHOTO, IMPOSTOR_PHOTO, GENUINE_PHOTO]
    decisions = [attempt_verification(limited_gallery, probe, "ada") for probe in probes]
    assert decisions == ["no_match", "retake", "match", "no_match", "no_match", "locked"]


def test_a_lockout_applies_to_identification_but_not_to_comparison(locked_gallery):
    for _ in range(3):
        assert locked_gallery.identify(GENUINE_PHOTO, caller=KIOSK).decision == "unknown"
    assert locked_gallery.compare(GENUINE_PHOTO, GENUINE_PHOTO, caller=KIOSK)


def test_a_lockout_is_visible_to_a_process_that_sets_no_limits(locked_gallery):
    with faceroute.open_gallery() as other:
        assert other.subject("ada").locked_until


def test_failures_expire(locked_gallery, monkeypatch):
    get_real_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_real_time() + 61)
    assert locked_gallery.subject("ada").failed_attempts == 0
    assert locked_gallery.verify(GENUINE_PHOTO, "ada", caller=KIOSK)


def test_a_decision_is_stored_before_verify_returns(gallery, database):
    gallery.enrol("ada", GENUINE_PHOTO)
    with faceroute.open_gallery(database) as other:
        result = gallery.verify(IMPOSTOR_PHOTO, "ada", caller=KIOSK)
        (row,) = list_decisions(other)
    assert (row["id"], row["subject"], row["key"], row["failed_attempts"]) == (result.id, "ada", "kiosk", 1)
    assert row["steps"] == result.as_dict()["steps"]


@pytest.fixture
def decision_ids(gallery):
    """The ids of a verification, an identification and a comparison, in that order."""
    gallery.enrol("ada", GENUINE_PHOTO)
    return [
        gallery.verify(IMPOSTOR_PHOTO, "ada", caller=KIOSK).id,
        gallery.identify(GENUINE_PHOTO, caller=MOBILE).id,
        gallery.compare(get_photo_path(7), get_photo_path(7), caller=KIOSK).id,
    ]


def test_the_audit_is_filtered_by_subject_key_and_time(gallery, decision_ids):
    verification_id, identification_id, comparison_id = decision_ids
    identification_time = list_decisions(gallery)[1]["time"]
    assert list_decision_ids(gallery) == decision_ids
    assert list_decision_ids(gallery, subject="ada") == [verification_id, identification_id]
    assert list_decision_ids(gallery, key="kiosk") == [verification_id, comparison_id]
    assert list_decision_ids(gallery, until=identification_time) == [verification_id]
    assert list_decision_ids(gallery, since=identification_time, key="mobile") == [identification_id]
    assert list_decision_ids(gallery, key="a\0") == []


def test_the_audit_has_the_ground_truth(gallery, decision_ids):
    gallery.ledger.record_truth(decision_ids[2], True)
    assert [row["same_person"] for row in list_decisions(gallery)] == [None, None, True]


def test_the_route_summary_counts_no_identifications_or_events(gallery, decision_ids, database, monkeypatch):
    assert list_decision_ids(gallery) == decision_ids  # Reading the audit writes the queued rows.
    monkeypatch.setenv("FACEROUTE_DATABASE_URL", database)
    assert json.loads(run_cli("routes", "--json").stdout)["decisions"] == 2


def test_a_long_audit_is_complete_and_in_order(gallery):
    """The audit is read in pages of 1,000 rows."""
    probe = gallery.verifier.probe(BLANK_IMAGE)
    expected_ids = [gallery.compare(probe, probe).id for _ in range(1005)]
    assert list_decision_ids(gallery) == expected_ids

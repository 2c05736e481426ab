"""What the ledger keeps of refused attempts, and failure counts that must not lock anyone out."""

import time

import numpy as np
import pytest
from support import get_photo_path, list_decisions

import faceroute
from faceroute import errors

SINGLE_FAILURE = faceroute.AttemptLimits(per_subject=1)
EXPECTED_TRAIL = ["enrolled", "no_match", "refused", "unlocked", "suspended", "refused", "resumed"]


@pytest.fixture
def audited_gallery(fresh_home):
    """The key "admin" has caused `EXPECTED_TRAIL` for the subject "ada". The ledger keeps 20 rows of each class."""
    with faceroute.open_gallery(bundle="offline", limits=SINGLE_FAILURE, ledger_rows=20) as gallery:
        admin = gallery.keys.authenticate(gallery.keys.create("admin", "admin"))
        gallery.enrol("ada", get_photo_path(5), caller=admin)
        gallery.verify(get_photo_path(8), "ada", caller=admin)
        with pytest.raises(errors.TooManyAttempts):
            gallery.verify(get_photo_path(5), "ada", caller=admin)
        gallery.clear_attempts("ada", caller=admin)
        gallery.suspend("ada", admin)
        with pytest.raises(errors.SubjectSuspended):
            gallery.verify(get_photo_path(5), "ada", caller=admin)
        gallery.resume("ada", admin)
        yield gallery


def test_the_audit_trail_names_each_event_and_its_key(audited_gallery):
    trail = [(row["decision"], row["key"]) for row in audited_gallery.audit("ada")]
    assert trail == [(event, "admin") for event in EXPECTED_TRAIL]


def test_a_flood_of_comparisons_does_not_displace_the_audit_trail(audited_gallery):
    probe = audited_gallery.verifier.probe(np.zeros((1, 1), np.uint8))
    for _ in range(50):
        audited_gallery.compare(probe, probe)
    audited_gallery.ledger.flush()
    audited_gallery.ledger.prune_rows()
    assert [row["decision"] for row in audited_gallery.audit("ada")] == EXPECTED_TRAIL
    assert len(list_decisions(audited_gallery)) <= 21


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        ("suspend", errors.SubjectSuspended),
        ("erase", errors.UnknownSubject),
        ("lock the subject", errors.TooManyAttempts),
        ("lock the key", errors.TooManyAttempts),
    ],
)
def test_a_match_is_discarded_after_a_change_during_its_attempt(gallery, database, change, expected_error):
    caller = faceroute.Caller("door", "verify", False)
    limits = faceroute.AttemptLimits(per_subject=1, per_key=1)
    gallery.enrol("ada", get_photo_path(5))
    gallery.enrol("bo", get_photo_path(9))

    def apply_change(pixels, box):
        """As a liveness check, it runs after the attempt is admitted and before it is stored."""
        if change == "suspend":
            gallery.suspend("ada")
        elif change == "erase":
            gallery.erase("ada")
        elif change == "lock the subject":
            gallery.verify(get_photo_path(8), "ada")
        else:
            gallery.verify(get_photo_path(8), "bo", caller=caller)
        return True

    with (
        faceroute.open_gallery(database, limits=limits, liveness=apply_change) as server,
        pytest.raises(expected_error),
    ):
        server.verify(get_photo_path(5), "ada", caller=caller)
    assert list(gallery.audit(decision="match")) == []


def test_unsuccessful_searches_do_not_lock_a_key_out(fresh_home):
    caller = faceroute.Caller("door", "verify", False)
    with faceroute.open_gallery(bundle="offline", limits=faceroute.AttemptLimits(per_key=5)) as gallery:
        gallery.enrol("ada", [get_photo_path(5, number) for number in (1, 2, 3)])
        assert not any(gallery.identify(get_photo_path(impostor), caller=caller) for impostor in range(8, 20))
        assert gallery.identify(get_photo_path(5, 4), caller=caller)
        assert gallery.verify(get_photo_path(5, 4), "ada", caller=caller)


def test_a_failure_under_a_wrong_clock_is_ignored(fresh_home, monkeypatch):
    with faceroute.open_gallery(bundle="offline", limits=SINGLE_FAILURE) as gallery:
        gallery.enrol("ada", get_photo_path(5))
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time: now() + 365 * 86400)
            gallery.verify(get_photo_path(8), "ada")
        assert gallery.verify(get_photo_path(5, 2), "ada")

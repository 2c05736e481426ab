"""Photos that are added to an enrolled subject pass the checks of verification."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from support import compose_scene, get_photo_path, list_decisions, load_pixels

import faceroute
from faceroute import AttemptLimits, Caller, Clip, errors
from faceroute.bundle.files import write_bundle
from faceroute.quality import liveness


@pytest.fixture
def chained_gallery(fresh_home, offline, tmp_path):
    """Return a gallery with one photo of "ada", a photo that matches it, and one that matches only both together."""
    probes = [offline.probe(get_photo_path(1, number)) for number in range(1, 11)]
    enrolled = probes[0]

    def run_fusion(probe, reference):
        return offline.verify(probe, reference, route="fusion").steps[0]

    scores = {probe: run_fusion(probe, enrolled).score for probe in probes[1:]}
    distant = min(scores, key=scores.get)
    candidates = [probe for probe in scores if scores[probe] > scores[distant] + 1]
    intermediate = max(candidates, key=lambda probe: run_fusion(distant, offline.template([enrolled, probe])).score)

    # Only fusion can accept, and its threshold is just above the score of `distant`.
    fusion_offset = scores[distant] + 0.3 - run_fusion(distant, enrolled).threshold
    thresholds = {
        name: route_thresholds.apply_offset(fusion_offset if name == "fusion" else 100)
        for name, route_thresholds in offline.bundle.thresholds.items()
    }
    write_bundle(replace(offline.bundle, thresholds=thresholds), tmp_path / "strict")
    with faceroute.open_gallery(bundle=tmp_path / "strict") as gallery:
        gallery.enrol("ada", get_photo_path(1, 1))
        yield gallery, get_photo_path(1, probes.index(intermediate) + 1), get_photo_path(1, probes.index(distant) + 1)


@pytest.fixture
def spoof_networks(monkeypatch):
    """Run the real passive check on networks that always predict a spoof. MiniFASNet's weights may be unavailable."""
    monkeypatch.setattr(liveness, "load_minifasnet", lambda model: lambda batch: np.log([[0.495, 0.01, 0.495]]))
    liveness.load_installed_check.cache_clear()
    yield
    liveness.load_installed_check.cache_clear()


def test_a_photo_is_added_if_and_only_if_it_verifies(fresh_home):
    with faceroute.open_gallery(bundle="offline", limits=AttemptLimits(per_subject=1000)) as gallery:
        outcomes = set()
        for subject in (1, 10, 16):
            genuine_paths = [get_photo_path(subject, number) for number in (2, 5, 8)]
            for path in [*genuine_paths, get_photo_path(20 + subject)]:
                gallery.enrol("ada", get_photo_path(subject))
                is_match = bool(gallery.verify(path, "ada"))
                with suppress(errors.DifferentPerson):
                    gallery.enrol("ada", path)
                assert gallery.subject("ada").photos == (2 if is_match else 1)
                outcomes.add(is_match)
                gallery.erase("ada")
    assert outcomes == {True, False}


def test_one_new_photo_does_not_support_another_even_when_the_call_is_repeated(chained_gallery):
    gallery, intermediate, distant = chained_gallery
    first_run = gallery.enrol("ada", [intermediate, distant])
    assert (first_run.added, first_run.dropped) == (1, [f"{distant}: it does not match the other photos"])
    assert gallery.verify(distant, "ada")
    second_run = gallery.enrol("ada", [intermediate, distant])
    assert (second_run.subject, second_run.dropped) == (first_run.subject, first_run.dropped)
    assert gallery.enrol("ada", distant).added == 1


def test_a_first_enrolment_needs_the_threshold_of_verification(chained_gallery):
    gallery, _, distant = chained_gallery
    assert gallery.enrol("other", [get_photo_path(1, 1), distant]).added == 1


def test_the_identity_check_leaves_no_decision_in_the_ledger(local_gallery):
    local_gallery.enrol("ada", [get_photo_path(5, 1), get_photo_path(5, 2)])
    local_gallery.enrol("ada", get_photo_path(5, 3))
    assert list_decisions(local_gallery) == []


@pytest.mark.parametrize("replace_photos", [False, True])
@pytest.mark.parametrize("source_type", ["path", "probe", "clip"])
def test_an_added_photo_must_pass_the_liveness_check(fresh_home, source_type, replace_photos):
    is_live = False
    with faceroute.open_gallery(bundle="offline", liveness=lambda pixels, box: is_live) as gallery:
        sources = {
            "path": get_photo_path(5, 2),
            "probe": gallery.verifier.probe(get_photo_path(5, 2)),
            "clip": Clip([load_pixels(5, 2)] * 3),
        }
        subject = gallery.enrol("ada", get_photo_path(5)).subject
        with pytest.raises(errors.NoUsableFace, match="liveness"):
            gallery.enrol("ada", [sources[source_type]], replace_photos)
        assert gallery.enrol("ada", get_photo_path(5), replace_photos).subject == subject
        is_live = True
        assert gallery.enrol("ada", [sources[source_type]], replace_photos).added == 1


def test_a_key_that_requires_a_challenge_cannot_add_photos(local_gallery):
    local_gallery.enrol("ada", get_photo_path(5))
    with pytest.raises(errors.LivenessRequired):
        local_gallery.enrol("ada", get_photo_path(5, 2), caller=Caller("desk", "admin", True, liveness="challenge"))


def test_a_key_that_requires_the_passive_check_applies_it_to_added_photos(spoof_networks, local_gallery):
    caller = Caller("desk", "admin", True, liveness="passive")
    local_gallery.enrol("ada", get_photo_path(22), caller=caller)
    wide_shot = compose_scene((480, 480), (load_pixels(22, 2), 2, 148, 128))
    with pytest.raises(errors.NoUsableFace, match="liveness"):
        local_gallery.enrol("ada", wide_shot, caller=caller)

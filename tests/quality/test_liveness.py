"""The passive liveness check, and head-turn challenges."""

import time

import cv2
import numpy as np
import pytest
from support import compose_scene, get_photo_path, load_pixels
from videos import render_head_turns, render_turned_head

import faceroute
from faceroute import errors
from faceroute.gallery import challenges
from faceroute.quality import liveness
from faceroute.runtime.models import MINIFASNET_NEAR, MINIFASNET_WIDE

WIDE_SHOT = compose_scene((480, 480), (load_pixels(22, 2), 2, 148, 128))
FRONTAL_FRAME = render_turned_head(26, None)


@pytest.fixture
def stub_networks(monkeypatch):
    """Run the real passive check on networks with fixed outputs, since the weights are unavailable on some machines.

    The function that it returns takes each network's probability of "live", and returns the list of their inputs.
    """
    live_probabilities = {}
    inputs = []

    def load_stub_network(model):
        def run_network(batch):
            inputs.append(batch)
            probability = live_probabilities[model]
            return np.log([[(1 - probability) / 2, probability, (1 - probability) / 2]])

        return run_network

    def set_probabilities(near_probability, wide_probability):
        live_probabilities[MINIFASNET_NEAR] = near_probability
        live_probabilities[MINIFASNET_WIDE] = wide_probability
        return inputs

    monkeypatch.setattr(liveness, "load_minifasnet", load_stub_network)
    liveness.load_installed_check.cache_clear()
    yield set_probabilities
    liveness.load_installed_check.cache_clear()


@pytest.fixture
def passive_caller(stub_networks, local_gallery):
    """The caller of a key that requires the passive check, in a gallery where "ada" is enrolled."""
    local_gallery.enrol("ada", get_photo_path(22))
    return local_gallery.keys.authenticate(local_gallery.keys.create("kiosk", "verify", liveness="passive"))


@pytest.mark.parametrize(
    ("probabilities", "expected_run_count", "is_live"),
    [((0.99, 0.01), 1, True), ((0.01, 0.99), 1, False), ((0.6, 0.9), 2, True), ((0.8, 0.3), 2, False)],
)
def test_the_second_network_runs_only_if_the_first_is_inconclusive(
    stub_networks, probabilities, expected_run_count, is_live
):
    inputs = stub_networks(*probabilities)
    assert bool(faceroute.load("offline", liveness="passive").verify(WIDE_SHOT, get_photo_path(22))) == is_live
    assert [batch.shape for batch in inputs] == [(1, 80, 80, 3)] * expected_run_count


def test_the_check_does_not_run_without_the_key_that_requires_it(stub_networks, local_gallery, passive_caller):
    inputs = stub_networks(0.01, 0.01)
    assert local_gallery.verify(WIDE_SHOT, "ada")
    assert not inputs


def test_a_face_that_is_too_close_is_not_a_failed_attempt(stub_networks, local_gallery, passive_caller):
    stub_networks(0.01, 0.01)
    assert "step back" in local_gallery.verify(get_photo_path(22, 2), "ada", caller=passive_caller).reasons[0]
    assert local_gallery.subject("ada").failed_attempts == 0


def test_a_spoof_is_a_recorded_failed_attempt_in_every_operation(stub_networks, local_gallery, passive_caller):
    stub_networks(0.01, 0.01)
    for result in (
        local_gallery.verify(WIDE_SHOT, "ada", caller=passive_caller),
        local_gallery.identify(WIDE_SHOT, caller=passive_caller),
        local_gallery.compare(WIDE_SHOT, WIDE_SHOT, caller=passive_caller),
    ):
        assert result.decision == "retake"
        assert list(result.reasons) == [f"probe: {liveness.NOT_LIVE.message}"]
    assert local_gallery.subject("ada").failed_attempts == 1  # Only `verify` claims an identity.
    assert liveness.NOT_LIVE.message in list(local_gallery.audit("ada"))[-1]["reasons"][0]


def test_several_frames_of_a_clip_are_checked(stub_networks, local_gallery, passive_caller):
    inputs = stub_networks(0.99, 0.99)
    assert local_gallery.verify(faceroute.Clip([WIDE_SHOT] * 9), "ada", caller=passive_caller)
    assert len(inputs) > 2


def test_the_real_networks_reject_a_photo_pasted_on_a_plain_background(models):
    if not (models / MINIFASNET_NEAR.file_name).exists():
        pytest.skip("MiniFASNet's weights are not in the models directory")
    result = faceroute.load("default", liveness="passive").verify(WIDE_SHOT, get_photo_path(22))
    assert liveness.NOT_LIVE.message in result.reasons[0]


@pytest.fixture
def gallery(fresh_home, models):
    with faceroute.open_gallery(bundle="default") as gallery:
        gallery.enrol("ada", get_photo_path(26, 1))
        yield gallery


def create_challenge_caller(gallery, key_name):
    return gallery.keys.authenticate(gallery.keys.create(key_name, "verify", liveness="challenge"))


def render_response(challenge, subject=26):
    return faceroute.Clip(render_head_turns(challenge.turns, subject))


def render_rotated_print(turn):
    """Return `FRONTAL_FRAME` as a flat print, rotated about its vertical axis towards `turn`."""
    left_inset, right_inset, x_inset = {"left": (0, 45, 40), None: (0, 0, 0), "right": (45, 0, 40)}[turn]
    height, width = FRONTAL_FRAME.shape
    corners = np.float32([[0, 0], [width, 0], [width, height], [0, height]])
    offsets = np.float32(
        [[x_inset, left_inset], [-x_inset, right_inset], [-x_inset, -right_inset], [x_inset, -left_inset]]
    )
    return cv2.warpPerspective(FRONTAL_FRAME, cv2.getPerspectiveTransform(corners, corners + offsets), (width, height))


INVALID_RESPONSES = {
    "a static print": lambda turns: [FRONTAL_FRAME] * 11,
    "a rotated print": lambda turns: [render_rotated_print(pose) for turn in turns for pose in (None, turn)],
    "a wrong order": lambda turns: render_head_turns([*turns[1:], turns[0]], 26),
    "alternating turns": lambda turns: render_head_turns(["left", "right"] * 5, 26),
    "a change of subject": lambda turns: render_head_turns(turns[:3], 26) + render_head_turns(turns[3:], 4),
    "a print before an impostor's turns": lambda turns: [FRONTAL_FRAME, *render_head_turns(turns, 4)],
}


def test_a_correct_response_passes_once(gallery):
    caller = create_challenge_caller(gallery, "a")
    challenge = gallery.challenge("ada", caller)
    assert gallery.verify(render_response(challenge), "ada", caller=caller, challenge=challenge.id)
    with pytest.raises(errors.InvalidChallenge):
        gallery.verify(render_response(challenge), "ada", caller=caller, challenge=challenge.id)


@pytest.mark.parametrize("response", INVALID_RESPONSES)
def test_an_invalid_response_is_a_liveness_failure(gallery, response):
    challenge = gallery.challenge("ada")
    clip = faceroute.Clip(INVALID_RESPONSES[response](challenge.turns))
    result = gallery.verify(clip, "ada", challenge=challenge.id)
    assert result.decision == "retake"
    assert result.reason_codes[0] == "liveness_failed"
    assert gallery.subject("ada").failed_attempts == 1


def test_a_correct_response_by_an_impostor_does_not_match(gallery):
    challenge = gallery.challenge("ada")
    assert gallery.verify(render_response(challenge, 4), "ada", challenge=challenge.id).decision == "no_match"
    assert gallery.subject("ada").failed_attempts == 1


def test_reissuing_a_challenge_keeps_its_turns(gallery):
    caller = create_challenge_caller(gallery, "a")
    assert len({tuple(gallery.challenge("ada", caller).turns) for _ in range(6)}) == 1


def test_only_the_latest_challenge_is_valid_for_its_key_and_subject_with_a_clip(gallery):
    gallery.enrol("bo", get_photo_path(4, 1))
    caller = create_challenge_caller(gallery, "a")
    other_caller = create_challenge_caller(gallery, "b")
    superseded = gallery.challenge("ada", caller)
    latest = gallery.challenge("ada", caller)
    clip = render_response(latest)
    for probe, subject, request_caller, challenge in (
        (clip, "ada", caller, superseded),
        (clip, "ada", other_caller, latest),
        (clip, "bo", caller, latest),
        (get_photo_path(26), "ada", caller, latest),
    ):
        with pytest.raises(errors.InvalidChallenge):
            gallery.verify(probe, subject, caller=request_caller, challenge=challenge.id)
    assert gallery.verify(clip, "ada", caller=caller, challenge=latest.id)


def test_a_key_can_require_a_challenge(gallery):
    caller = create_challenge_caller(gallery, "a")
    clip = faceroute.Clip(render_head_turns(["left", "right"], 26))
    with pytest.raises(errors.LivenessRequired):
        gallery.verify(clip, "ada", caller=caller)
    with pytest.raises(errors.LivenessRequired):
        gallery.identify(clip, caller=caller)


def test_an_expired_challenge_is_rejected(gallery, monkeypatch):
    monkeypatch.setattr(challenges, "LIFETIME_SECONDS", 0.01)
    challenge = gallery.challenge("ada")
    time.sleep(0.02)
    with pytest.raises(errors.InvalidChallenge, match="expired"):
        gallery.verify(render_response(challenge), "ada", challenge=challenge.id)

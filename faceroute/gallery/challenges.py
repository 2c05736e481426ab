"""Active liveness challenges: a random sequence of head turns, for one subject and one API key, valid once."""

import secrets
import time
from dataclasses import replace
from itertools import product

from faceroute.errors import InvalidChallenge
from faceroute.faces.clips import Clip
from faceroute.gallery.records import Challenge
from faceroute.gallery.search import compute_search_threshold
from faceroute.pipeline.head_turns import detect_head_turns
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.template import PhotoReference
from faceroute.quality.gate import NO_FACE
from faceroute.quality.liveness import NOT_LIVE
from faceroute.storage.database import Database
from faceroute.storage.encryption import hash_secret
from faceroute.verifier import Verifier

TURN_COUNT = 5
LIFETIME_SECONDS = 60
#: Turns in one direction only could be faked by starting from a tilted photo, so every sequence has both.
TURN_SEQUENCES = [" ".join(turns) for turns in product(("left", "right"), repeat=TURN_COUNT) if len(set(turns)) > 1]
#: Each key frame must match the scored frame at this FMR. A substituted face has to pass several of them.
KEY_FRAME_FMR = 3e-3
WRONG_TURNS = replace(
    NOT_LIVE, advice="face the camera, then make each turn as it is asked for, and face the camera again after each"
)
MULTIPLE_SUBJECTS = replace(NOT_LIVE, advice="the frames do not all show one person")


def issue_challenge(database: Database, row_id: int, key_name: str | None) -> Challenge:
    """Return a challenge for the subject `row_id`, which only the API key `key_name` can answer.

    The turns stay the same until one is answered. Otherwise a caller could ask until they match a recording.
    """
    secret = secrets.token_urlsafe(24)
    expiry = time.time() + LIFETIME_SECONDS
    with database.begin_transaction(durable=False) as repository:
        new_turns = secrets.choice(TURN_SEQUENCES)
        turns = repository.upsert_challenge(row_id, key_name or "", hash_secret(secret), new_turns, expiry)
    return Challenge(secret, turns.split(), expiry)


def consume_challenge(database: Database, challenge_id: str, row_id: int, key_name: str | None) -> list[str]:
    """Delete the challenge `challenge_id` and return its turns.

    Raises `InvalidChallenge` unless it is current, and was issued for the subject `row_id` to the key `key_name`.
    """
    now = time.time()
    max_expiry = now + 2 * LIFETIME_SECONDS  # A later one was written under a wrong clock.
    with database.begin_transaction() as repository:
        turns = repository.consume_challenge(row_id, key_name or "", hash_secret(challenge_id), now, max_expiry)
    if turns is None:
        raise InvalidChallenge(
            "the challenge has expired or been used, or is for another subject or key; ask for a new one"
        )
    return turns.split()


def evaluate_response(verifier: Verifier, clip: Clip, turns: list[str]) -> Probe:
    """Return the probe of the best frame of `clip`. It has retake reasons unless one subject makes the `turns`."""
    response = detect_head_turns(verifier.extractor, clip.read_challenge_frames("the clip"), len(turns))
    if not response:
        return verifier.extractor.create_probe(None, None, (WRONG_TURNS, NO_FACE))
    if response.turns != turns:
        return replace(response.probe, retake_reasons=(WRONG_TURNS,))
    bundle = verifier.bundle
    reference = PhotoReference.from_probes([response.probe])
    min_z_score = compute_search_threshold(bundle.thresholds[bundle.strongest_route], KEY_FRAME_FMR)
    for key_frame in response.key_frames:
        z_score = reference.score_probe(bundle, bundle.strongest_route, key_frame).z_score.item()
        if not z_score >= min_z_score:  # A NaN fails too.
            return replace(response.probe, retake_reasons=(MULTIPLE_SUBJECTS,))
    return response.probe

"""The results of verification and identification.

The field names are those of HTTP responses, `--json` output and ledger rows, so they must not change.
"""

import math
import secrets
import time
from dataclasses import dataclass
from typing import Any, Literal

from faceroute.quality.vector import Quality, serialize_quality

Decision = Literal["match", "no_match", "retake"]


def generate_decision_id() -> str:
    """Return 32 hexadecimal digits. The first eight are Unix seconds; a finer timestamp would reveal the route."""
    return f"{int(time.time()):08x}{secrets.token_hex(12)}"


def get_decision_age(decision_id: str) -> float:
    """Return the age of `decision_id` in seconds, or infinity if it is malformed."""
    try:
        return time.time() - int(decision_id[:8], 16)
    except ValueError:
        return math.inf


@dataclass(frozen=True)
class Step:
    """One route that ran in a verification."""

    #: The route's name.
    route: str
    #: The base-10 log-likelihood ratio. A positive value favours the same person.
    llr: float
    #: The z-score: standard deviations above the impostor scores of this quality.
    score: float
    #: The z-score from which the route accepts. None if it may only reject or escalate at this FMR.
    threshold: float | None
    #: "handed_on" means that the comparison escalated to the next route.
    outcome: Literal["match", "no_match", "handed_on"]
    #: The time that the route took.
    milliseconds: float


@dataclass(frozen=True)
class Result:
    """The result of a verification. It is true in an `if` only for a match."""

    #: "retake" means that the photos allow no decision.
    decision: Decision
    #: For a retake, messages that each start with "probe:" or "reference:". Otherwise empty.
    reasons: tuple[str, ...]
    #: A stable code for each of `reasons`.
    reason_codes: tuple[str, ...]
    #: The base-10 log-likelihood ratio of the route that decided, from -6 to 6. None for a retake.
    llr: float | None
    #: The route that decided. None for a retake.
    route: str | None
    #: The routes that ran, in order. A retake has steps only if the probe was scored.
    steps: tuple[Step, ...]
    #: The probe's quality. None only if no face was detected.
    quality: Quality | None
    #: The treatments that were applied to the probe, and to the reference if that was a photo.
    treatments: tuple[str, ...]
    #: The target false-match rate of the decision.
    fmr: float
    #: The time of the whole verification.
    milliseconds: float
    #: The decision's id in the ledger.
    id: str
    #: The fingerprint of the bundle that decided.
    bundle: str

    def __bool__(self) -> bool:
        return self.decision == "match"

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values."""
        return vars(self) | {
            "reasons": list(self.reasons),
            "reason_codes": list(self.reason_codes),
            "treatments": list(self.treatments),
            "steps": [dict(vars(step)) for step in self.steps],
            "quality": serialize_quality(self.quality),
        }


@dataclass(frozen=True)
class Identification:
    """The result of a search in a gallery. It is true in an `if` only if a subject was identified."""

    #: "retake" means that the photo allows no decision.
    decision: Literal["identified", "unknown", "retake"]
    #: The id of the identified subject, or None.
    subject: str | None
    #: Why a retake is needed; or, for an admin, that the matching subject is suspended or locked. Otherwise empty.
    reasons: list[str]
    #: A stable code for each of `reasons`.
    reason_codes: list[str]
    #: The base-10 log-likelihood ratio of the comparison with `subject`, or None.
    llr: float | None
    #: The route that decided. None for a retake.
    route: str | None
    #: The probe's quality. None only if no face was detected.
    quality: Quality | None
    #: The treatments that were applied to the probe.
    treatments: list[str]
    #: The face's x, y, width and height, in pixels of the upright photo or frame. None without a face or a photo.
    box: tuple[int, int, int, int] | None
    #: The target FPIR: the probability that a search for a person who is not enrolled identifies any subject.
    rate: float
    #: Whether the threshold was extrapolated beyond the strictest FMR that the bundle was calibrated for.
    extrapolated: bool
    #: The number of subjects that were searched.
    searched: int
    #: The time of the whole search.
    milliseconds: float
    #: The decision's id in the ledger.
    id: str
    #: The fingerprint of the bundle that decided.
    bundle: str

    def __bool__(self) -> bool:
        return self.decision == "identified"

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values."""
        return vars(self) | {
            "reasons": list(self.reasons),
            "reason_codes": list(self.reason_codes),
            "treatments": list(self.treatments),
            "quality": serialize_quality(self.quality),
        }


@dataclass(frozen=True)
class Passage(Identification):
    """The identification of one person who was tracked through a video."""

    #: When the track began, in seconds from the start of the video.
    first_seen: float
    #: When the track ended, in seconds from the start of the video.
    last_seen: float
    #: The largest number of other faces that were in view at the same time.
    others: int

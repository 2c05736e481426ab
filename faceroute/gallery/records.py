"""The records that a gallery takes and returns. Times are Unix seconds, and field names are part of the JSON output."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from faceroute.calibration.intervals import Rate, format_percent
from faceroute.errors import InvalidConfig

Role = Literal["verify", "edge", "admin"]
RequiredLiveness = Literal["passive", "challenge"]
SubjectState = Literal["locked", "suspended", "enrolled_twice"]
#: It is called with the number of subjects that are done, and their total number.
OnProgress = Callable[[int, int], None]


class Record:
    def as_dict(self: Any) -> dict[str, Any]:
        """Return the fields as JSON-compatible values."""
        return asdict(self)


@dataclass(frozen=True)
class Subject(Record):
    """An enrolled subject."""

    #: The id under which the subject is enrolled.
    id: str
    #: The number of stored photos.
    photos: int
    #: Whether the subject is suspended, and so cannot pass.
    suspended: bool
    #: When the subject was first enrolled.
    created: float
    #: When the subject's photos last changed.
    updated: float
    #: The number of failed attempts that have not expired.
    failed_attempts: int
    #: When the lockout ends. None unless the subject is locked out.
    locked_until: float | None
    #: The ids of other subjects who appear to have the same face.
    look_alikes: list[str]
    #: Whether the active bundle can use none of the photos, so that verification needs new ones.
    needs_photos: bool
    #: The display name, if one is set.
    name: str | None = None
    #: Free-form fields, such as a department.
    fields: dict[str, str] = field(default_factory=dict)
    #: Whether part of the stored record is corrupt.
    damaged: bool = False


@dataclass(frozen=True)
class Found(Record):
    """The result of a search for subjects by text or state."""

    #: One page of the matching subjects, in the order of their ids.
    subjects: list[Subject]
    #: The number of matching subjects on all pages.
    total: int


@dataclass(frozen=True)
class Candidate(Record):
    """A subject who is similar to a probe. It is not a decision."""

    #: The subject's id.
    subject: str
    #: The strongest route's z-score: standard deviations above the impostor mean.
    score: float
    #: The strongest route's base-10 log-likelihood ratio.
    llr: float


@dataclass(frozen=True)
class Corruption(Record):
    """One corrupt item in the database."""

    #: The id of the subject that the item belongs to, if any.
    subject: str | None
    #: That subject's row id.
    number: int | None
    #: A description of the item.
    part: str
    #: Whether the item can be rebuilt from the subject's photos.
    repairable: bool

    def __str__(self) -> str:
        return f"{self.subject}: {self.part} is damaged" if self.subject else f"{self.part} is damaged"


@dataclass(frozen=True)
class Enrolment(Record):
    """The result of one call to `enrol`."""

    #: The subject after the enrolment.
    subject: Subject
    #: The number of photos that were stored.
    added: int
    #: The number of photos that were skipped because the subject already had them.
    duplicates: int
    #: One message for each reason why a photo was left out. It starts with the photo's path, or else "photo N".
    dropped: list[str]
    #: The ids of other subjects who appear to have the same face.
    look_alikes: list[str]


@dataclass(frozen=True)
class Caller(Record):
    """The holder of an API key."""

    #: The key's name.
    name: str
    #: "verify", "edge" or "admin".
    role: Role
    #: Whether the caller may see scores. An admin always may.
    scores: bool
    #: When the key was created. None for a key that is not in the database.
    created: float | None = None
    #: The liveness check that every probe of this caller must pass, if any.
    liveness: RequiredLiveness | None = None


@dataclass(frozen=True)
class Challenge(Record):
    """Face the camera; then make each of `turns`, to your own left or right, and face the camera again after each."""

    #: The secret that `verify` takes with the response.
    id: str
    #: "left" or "right" for each turn, in order.
    turns: list[str]
    #: When the challenge expires.
    expires: float


@dataclass(frozen=True)
class AttemptLimits:
    """The limits on failed attempts. A value that is not positive raises `InvalidConfig`."""

    #: The number of failures that locks a subject out.
    per_subject: int = 10
    #: The number of failures that locks an API key out.
    per_key: int = 1000
    #: How long failures count, from the first one.
    seconds: float = 900

    def __post_init__(self) -> None:
        if not (self.per_subject >= 1 and self.per_key >= 1 and 0 < self.seconds < math.inf):
            raise InvalidConfig(f"the limits on failed attempts must be positive, got {self}")

    @property
    def max_expiry_seconds(self) -> float:
        """An expiry that is more seconds ahead than this was written under a wrong clock, and is ignored."""
        return 2 * self.seconds


@dataclass(frozen=True)
class SiteRate(Record):
    """The false-match rate among the gallery's subjects, at the thresholds in use."""

    #: The number of distinct faces that were measured. A large gallery is sampled, and duplicates count once.
    people: int
    #: The target false-match rate.
    asked: float
    #: The matches among comparisons of one photo of each subject with every other subject's template.
    false_matches: Rate
    #: The z-score from which the strongest route accepts in this gallery.
    threshold: float
    #: The same z-score without adaptation to the gallery.
    bundle_threshold: float
    #: The same matches within the most similar subgroup. None with fewer than 48 subjects.
    subgroup_false_matches: Rate | None = None

    def __str__(self) -> str:
        sentences = [
            f"Among {self.people:,} enrolled people, {format_percent(self.false_matches.rate or 0)} of "
            f"{self.false_matches.total:,} comparisons match; {format_percent(self.asked)} is allowed."
        ]
        subgroup = self.subgroup_false_matches
        if subgroup:
            sentences.append(
                f"Within the most similar subgroup, {format_percent(subgroup.rate or 0)} of {subgroup.total:,} do."
            )
        offset = self.threshold - self.bundle_threshold
        if offset:
            sentences.append(
                f"The threshold is {'raised' if offset > 0 else 'lowered'} by {abs(offset):.2f} deviations."
            )
        else:
            sentences.append("The threshold is the bundle's own.")
        return " ".join(sentences)


@dataclass(frozen=True)
class Status(Record):
    """The state of a gallery."""

    #: The number of enrolled subjects.
    subjects: int
    #: The fingerprint of the active bundle.
    bundle: str
    #: "default", "offline" or the name of the directory that the bundle came from.
    bundle_name: str
    #: The fingerprint of the bundle from which `refresh` made the active one, if it did.
    refreshed_from: str | None
    #: The name of the shipped bundle to move to, if the gallery is on an earlier version of it, or was created without
    #: its models and they are now available.
    newer_bundle: str | None
    #: Whether it was created on `offline` because the default bundle's models were unavailable, and is still on it.
    on_fallback: bool
    #: The fingerprint of the bundle that `roll_back` returns to, if any.
    previous: str | None
    #: The fingerprint of the target of an unfinished move, if any.
    moving_to: str | None
    #: The number of subjects who have no template for `moving_to` yet.
    pending: int
    #: The false-match rate among the gallery's subjects. None with fewer than 20 subjects.
    site: SiteRate | None
    #: The corrupt items in a sample of up to 500 subjects. `check` reads everything.
    damaged: list[Corruption]
    #: Whether a rotation of the master key is unfinished.
    changing_key: bool

    def format_upgrade_notice(self) -> str | None:
        """Return a message that recommends moving to `newer_bundle`, or None if there is none."""
        name = self.newer_bundle
        if not name:
            return None
        if name != self.bundle_name:
            return (
                f"This gallery began on the {self.bundle_name} bundle as a fallback. The more accurate {name} bundle "
                f"is now available. Take it with: faceroute move {name}"
            )
        return f"This version of faceroute ships a newer {name} bundle. Take it with: faceroute move {name}"

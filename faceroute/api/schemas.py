"""The request fields of each endpoint, and the response bodies that are not records of the library.

Class names are component names in the OpenAPI document, and docstrings and descriptions are published there.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, Protocol, Self, TypeVar

import pybase64
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from faceroute.api.limits import MAX_BATCH_SIZE
from faceroute.errors import InvalidChallenge, UnsupportedRate
from faceroute.faces.clips import MAX_CLIP_FRAMES, Clip
from faceroute.gallery.records import Candidate, Status, Subject, SubjectState
from faceroute.gallery.store import MAX_FIELDS, MAX_ID_LENGTH, validate_subject_id
from faceroute.quality.vector import Quality
from faceroute.results import Passage

URL_SAFE_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
#: Matches what `str.strip` removes from a subject id.
WHITESPACE_PATTERN = r"[\s\x1c-\x1f\x85]*"
TIMESTAMP_FORMATS = "Unix seconds, or ISO 8601 with a time zone"


def _decode_file_content(value: object) -> bytes:
    """Return a file's bytes. A string is always base64, and is never opened as a path or a URL."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        # A media type can contain commas, as in `codecs=vp8,opus`; base64 cannot.
        encoded = value.rpartition(",")[2] if value.startswith("data:") else value
        with suppress(ValueError):
            return pybase64.b64decode(encoded, validate=True)
        with suppress(ValueError):  # The slower path accepts line breaks, the URL-safe alphabet and missing padding.
            normalized = encoded.encode("ascii").translate(URL_SAFE_TO_STANDARD_BASE64, b" \t\r\n")
            return pybase64.b64decode(normalized + b"=" * (-len(normalized) % 4), validate=True)
    raise ValueError("must be a file part, or its bytes in base64")


def _validate_subject_field(subject_id: str) -> str:
    validate_subject_id(subject_id)
    return subject_id


def _parse_boolean(value: object) -> bool:
    text = str(value).lower()
    if text not in ("true", "false"):
        raise ValueError("must be true or false")
    return text == "true"


def _parse_rate(value: object) -> float:
    try:
        rate = float(str(value))
    except ValueError:
        raise ValueError("must be a number") from None
    if not 0 < rate < 1:
        raise UnsupportedRate(f"a rate must be between 0 and 1, such as 0.001, got {rate!r}")
    return rate


def _parse_timestamp(text: str) -> float:
    with suppress(ValueError):
        seconds = float(text)
        if math.isfinite(seconds):
            return seconds
    with suppress(ValueError):
        parsed = datetime.fromisoformat(text)
        if parsed.tzinfo:
            return parsed.timestamp()
    raise ValueError(f"must be {TIMESTAMP_FORMATS}, such as 2026-05-01T00:00Z")


def _build_one_of_schema(*names: str) -> dict[str, Any]:
    """Return a JSON schema that requires exactly one of the fields `names` to be present and not null."""
    return {"oneOf": [{"required": [name], "properties": {name: {"not": {"type": "null"}}}} for name in names]}


FileContent = Annotated[
    bytes, PlainValidator(_decode_file_content), WithJsonSchema({"type": "string", "format": "byte"})
]
Boolean = Annotated[bool, BeforeValidator(_parse_boolean)]
SingleLineText = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f\u2028\u2029]*$")]
ShortText = Annotated[SingleLineText, Field(max_length=MAX_ID_LENGTH)]
SubjectId = Annotated[
    str,
    AfterValidator(_validate_subject_field),
    WithJsonSchema(
        {
            "type": "string",
            "minLength": 1,
            "maxLength": MAX_ID_LENGTH,
            "pattern": f"^{WHITESPACE_PATTERN}[^\x00-\x1f\x7f-\x9f\u2028\u2029]*{WHITESPACE_PATTERN}$",
            "not": {"pattern": rf"^{WHITESPACE_PATTERN}\.{{0,2}}{WHITESPACE_PATTERN}$"},
        }
    ),
]
ErrorRate = Annotated[
    float, PlainValidator(_parse_rate), WithJsonSchema({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1})
]
Timestamp = Annotated[
    float,
    PlainValidator(_parse_timestamp),
    WithJsonSchema({"type": ["number", "string"], "anyOf": [{"format": "date-time"}, {"pattern": r"^-?\d+(\.\d+)?$"}]}),
]


class RequestFields(BaseModel):
    # Unknown fields are errors, so that a misspelt `fmr` does not silently select the default rate.
    model_config = ConfigDict(extra="forbid")


ItemT = TypeVar("ItemT", bound=RequestFields)
ResultT = TypeVar("ResultT")


class ProbeFields(RequestFields):
    model_config = ConfigDict(json_schema_extra=_build_one_of_schema("probe", "frame"))

    probe: FileContent | None = Field(None, description="The probe: a photo or a video.")
    frame: list[FileContent] = Field(
        default_factory=list,
        min_length=1,
        max_length=MAX_CLIP_FRAMES,
        description="The frames of a clip, in order, instead of `probe`. In a form, repeat the field.",
    )

    @model_validator(mode="after")
    def _require_one_probe(self) -> Self:
        if self.probe is None and not self.frame:
            raise ValueError("the field probe is missing")
        if self.probe is not None and self.frame:
            raise ValueError("send either probe or frame, not both")
        return self

    @property
    def probe_source(self) -> bytes | Clip:
        """The content of `probe`, or else the frames as a clip."""
        return Clip(self.frame) if self.probe is None else self.probe


class VerifyFields(ProbeFields):
    model_config = ConfigDict(
        json_schema_extra={
            "allOf": [_build_one_of_schema("probe", "frame"), _build_one_of_schema("reference", "subject")]
        }
    )

    reference: FileContent | None = Field(None, description="The photo to compare the probe with.")
    subject: SubjectId | None = Field(None, description="The id of an enrolled subject, instead of `reference`.")
    fmr: ErrorRate | None = Field(
        None, description="The target false-match rate. The default is the server's; a higher rate needs an admin key."
    )
    route: SingleLineText | None = Field(
        None, description="The name of a route that decides alone, without the selector. It needs an admin key."
    )
    challenge: SingleLineText | None = Field(
        None, description="The id of the liveness challenge that the clip responds to. It needs `subject`."
    )

    @model_validator(mode="after")
    def _require_reference_or_subject(self) -> Self:
        if self.reference is None and self.subject is None:
            raise ValueError("the field reference is missing; send it, or the id of an enrolled subject")
        if self.reference is not None and self.subject is not None:
            raise ValueError("send either reference or subject, not both")
        if self.challenge is not None and self.subject is None:
            raise InvalidChallenge("the field challenge requires subject, not reference")
        return self


class ChallengeFields(RequestFields):
    subject: SubjectId = Field(description="The id of the enrolled subject who will perform the head turns.")


class IdentifyFields(ProbeFields):
    rate: ErrorRate | None = Field(
        None,
        description="The target false-positive identification rate: the probability that a search for a person who is "
        "not enrolled returns a subject. The default is the server's; a higher rate needs an admin key.",
    )


class FeaturesFields(RequestFields):
    features: FileContent = Field(description="An edge device's feature packet.")
    subject: SubjectId | None = Field(None, description="The claimed identity. Without it, the server identifies.")
    rate: ErrorRate | None = Field(None, description="The target rate of an identification, as in `/v1/identify`.")
    share: float = Field(
        1, gt=0, le=1, description="The fraction of the rate that this attempt uses, if a transaction has several."
    )


class QualityFields(RequestFields):
    photo: FileContent = Field(description="The photo to analyse.")


class Batch(RequestFields, Generic[ItemT]):
    items: list[ItemT] = Field(max_length=MAX_BATCH_SIZE, description="The requests, which are processed in order.")


class FeedbackFields(RequestFields):
    id: SingleLineText = Field(description="The `id` of the decision.")
    same_person: Boolean = Field(description="True if the attempt was genuine, and false if it was an impostor's.")


class EnrolFields(RequestFields):
    photo: list[FileContent] = Field(
        min_length=1, max_length=MAX_BATCH_SIZE, description="Photos of the subject. In a form, repeat the field."
    )
    name: SingleLineText | None = Field(None, max_length=MAX_ID_LENGTH, description="The subject's display name.")

    @model_validator(mode="before")
    @classmethod
    def _wrap_single_photo(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(fields.get("photo"), str):
            return fields | {"photo": [fields["photo"]]}
        return fields


class PageFields(RequestFields):
    after: SingleLineText | None = Field(None, description="The `next` of the previous page.")
    limit: int = Field(100, ge=1, le=1000, description="The maximum number of subjects on the page.")
    find: SingleLineText = Field(
        "",
        max_length=MAX_ID_LENGTH,
        description="Words that must all occur in the id or the name, ignoring case and accents.",
    )
    state: SubjectState | None = Field(None, description="Only subjects in this state.")


class DetailsFields(RequestFields):
    name: SingleLineText | None = Field(
        None, max_length=MAX_ID_LENGTH, description="The subject's display name. An empty string removes it."
    )
    fields: dict[ShortText, ShortText] = Field(
        {},
        max_length=MAX_FIELDS,
        json_schema_extra={"additionalProperties": False},
        description="Custom fields, such as a department. An empty string removes a field.",
    )


class CandidatesFields(ProbeFields):
    k: int = Field(5, ge=1, le=1000, description="The maximum number of candidates.")


class PeriodFields(RequestFields):
    since: Timestamp | None = Field(
        None, description=f"The start of the period: {TIMESTAMP_FORMATS}. The default is the latest 100,000 rows."
    )


class AuditFields(RequestFields):
    subject: SubjectId | None = Field(None, description="Only rows of the subject with this id.")
    key: SingleLineText | None = Field(None, description="Only rows of the API key with this name.")
    since: Timestamp | None = Field(None, description=f"The start of the period: {TIMESTAMP_FORMATS}.")
    until: Timestamp | None = Field(None, description=f"The end of the period: {TIMESTAMP_FORMATS}.")
    decision: SingleLineText | None = Field(
        None, description="Only rows with this outcome, such as `no_match` or `enrolled`."
    )
    latest: int | None = Field(None, ge=1, le=10_000, description="Only this many of the latest rows, newest first.")


class AttemptsFields(RequestFields):
    model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    subject: SubjectId | None = Field(None, description="The id of the subject whose failed attempts are cleared.")
    key: SingleLineText | None = Field(None, description="The name of the API key whose failed attempts are cleared.")

    @model_validator(mode="after")
    def _require_subject_or_key(self) -> Self:
        if self.subject is None and self.key is None:
            raise ValueError("the fields subject and key are both missing; send at least one")
        return self


@dataclass(frozen=True)
class Problem:
    """The cause of an error response."""

    code: Annotated[str, Field(description="A stable identifier, such as `unknown_subject`.")]
    message: Annotated[str, Field(description="An explanation, whose wording can change.")]


@dataclass(frozen=True)
class ErrorReply:
    """The body of an error response."""

    error: Annotated[Problem, Field(description="The error's code and message.")]

    @classmethod
    def from_code(cls, code: str, message: str) -> Self:
        return cls(Problem(code, message))


class ErrorBody(Protocol):
    """A format of error responses."""

    @classmethod
    def from_code(cls, code: str, message: str) -> Self: ...


class Results(BaseModel, Generic[ResultT]):
    """The response to a batch."""

    results: list[ResultT | ErrorReply] = Field(description="The result or the error of each item, in order.")


@dataclass(frozen=True)
class Usability:
    """The quality of a photo."""

    usable: Annotated[bool, Field(description="Whether the photo can be used as a probe.")]
    reasons: Annotated[list[str], Field(description="Why the photo must be retaken. It is empty if `usable`.")]
    reason_codes: Annotated[list[str], Field(description="A stable code for each of `reasons`.")]
    quality: Annotated[Quality | None, Field(description="The quality measures, or null if there is no face.")]
    treatments: Annotated[list[str], Field(description="The preprocessing steps that were applied.")]


@dataclass(frozen=True)
class People:
    """The identifications in a video."""

    people: Annotated[list[Passage], Field(description="One identification for each tracked person.")]


@dataclass(frozen=True)
class SubjectPage:
    """One page of the list of subjects."""

    subjects: Annotated[list[Subject], Field(description="The subjects on this page.")]
    next: Annotated[str | None, Field(description="The `after` of the next page, or null on the last page.")]
    total: Annotated[int, Field(description="The number of subjects on all pages.")]


@dataclass(frozen=True)
class FoundFace(Usability):
    """One detected face."""

    box: Annotated[tuple[int, int, int, int], Field(description="The face's x, y, width and height, in pixels.")]
    eyes: Annotated[list[tuple[int, int]], Field(description="The x and y of both eyes, the image's left first.")]
    embedding: Annotated[list[float], Field(description="The face's feature vector.")]


@dataclass(frozen=True)
class Faces:
    """The faces in a photo."""

    faces: Annotated[list[FoundFace], Field(description="The detected faces, largest first.")]


@dataclass(frozen=True)
class Candidates:
    """The subjects that are most similar to a probe."""

    candidates: Annotated[list[Candidate], Field(description="The candidates, most similar first.")]


@dataclass(frozen=True)
class BundleStatus(Status):
    """The gallery's bundle and migration status. Bundles are identified by their fingerprints."""

    fmr: Annotated[float, Field(description="The server's default false-match rate.")]
    routes: Annotated[list[str], Field(description="The bundle's routes, from the weakest to the strongest.")]


@dataclass(frozen=True)
class Health:
    """The response of a healthy service."""

    status: Annotated[Literal["ok"], Field(description="Always `ok`.")]
    bundle: Annotated[str, Field(description="The fingerprint of the active bundle.")]

"""DeepFace's `POST /verify` and `POST /represent`, for its existing clients."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self, get_args

from flask import Blueprint
from pydantic import BaseModel, Field

from faceroute.api.access import Access
from faceroute.api.schemas import FileContent
from faceroute.api.service import RequestContext
from faceroute.api.spec import declare_endpoint
from faceroute.calibration.model import LLR_LIMIT
from faceroute.errors import NoUsableFace
from faceroute.pipeline.attempt import check_probe
from faceroute.pipeline.probe import Probe
from faceroute.quality.liveness import PASSIVE, has_liveness_failure, load_liveness_check
from faceroute.quality.reasons import get_messages
from faceroute.results import Result

# Every distance is at least the margin below the threshold for a match, and at least the margin above it otherwise.
DISTANCE_THRESHOLD = 0.5
DISTANCE_MARGIN = 0.01

# DeepFace accepts any value for a boolean, so its clients use many spellings.
FalseValue = Literal[False, 0, "false", "False", "0", "", "null", None]
TrueValue = Literal[True, 1, "true", "True", "1"]

blueprint = Blueprint("deepface", __name__)


class DeepFaceOptions(BaseModel):
    """Other fields, such as `model_name`, `detector_backend`, `distance_metric` and `align`, have no effect."""

    enforce_detection: Literal[FalseValue, TrueValue] = Field(
        True,
        description="If true, an unusable photo gives status 400. If false, it gives no match or no results.",
    )
    anti_spoofing: Literal[FalseValue, TrueValue] = Field(
        False, description="If true, every face must pass the passive liveness check."
    )


class DeepFaceFields(DeepFaceOptions):
    img1: FileContent = Field(description="The probe photo. A path or a URL is not accepted.")
    img2: FileContent = Field(description="The reference photo.")


class RepresentFields(DeepFaceOptions):
    img: FileContent = Field(description="The photo. A path or a URL is not accepted.")
    max_faces: int | None = Field(None, ge=1, description="The maximum number of faces to return, largest first.")


@dataclass(frozen=True)
class FacialArea:
    """A face's bounding box and eye positions, in pixels. Left and right are the subject's."""

    x: int
    y: int
    w: int
    h: int
    left_eye: tuple[int, int] | None
    right_eye: tuple[int, int] | None


@dataclass(frozen=True)
class FacialAreas:
    """The face that was compared in each photo. Its box is all zeros if no face was detected."""

    img1: FacialArea
    img2: FacialArea


@dataclass(frozen=True)
class DeepFaceReply:
    """For a key without scores, `distance` is 0 or 1, `confidence` 100 or 0, and `time` 0."""

    verified: Annotated[bool, Field(description="Whether the photos match at the server's false-match rate.")]
    distance: Annotated[float, Field(description="The LLR, scaled to lie below `threshold` only for a match.")]
    threshold: Annotated[float, Field(description="Always 0.5.")]
    confidence: Annotated[float, Field(description="100 * (1 - `distance`).")]
    model: Annotated[str, Field(description="Always `faceroute`.")]
    detector_backend: Annotated[str, Field(description="The bundle's face detector.")]
    similarity_metric: Annotated[str, Field(description="Always `llr`.")]
    facial_areas: Annotated[FacialAreas, Field(description="The face in each photo.")]
    time: Annotated[float, Field(description="The processing time in seconds.")]


@dataclass(frozen=True)
class Representation:
    """One face's embedding, its position, and the detector's confidence from 0 to 1."""

    embedding: list[float]
    facial_area: FacialArea
    face_confidence: float


@dataclass(frozen=True)
class Representations:
    """The faces in the photo, largest first."""

    results: list[Representation]


@dataclass(frozen=True)
class DeepFaceError:
    """DeepFace reports a missing image under `exception`, and other errors under `error`. Both have the message."""

    error: str
    exception: str
    code: str

    @classmethod
    def from_code(cls, code: str, message: str) -> Self:
        return cls(message, message, code)


@blueprint.post("/verify")
@declare_endpoint(Access.PHOTOS, DeepFaceReply, error_body=DeepFaceError)
def deepface_verify(context: RequestContext, json: DeepFaceFields) -> DeepFaceReply:
    """Compare two photos, with the request and response of DeepFace's `/verify`.

    The decision uses the server's false-match rate. DeepFace's `model_name`, `detector_backend`, `distance_metric` and
    `align` are accepted and ignored.
    """
    start_time = time.perf_counter()
    verifier = context.gallery.verifier
    probe = verifier.probe(json.img1, "img1")
    reference = verifier.probe(json.img2, "img2")
    caller = context.caller
    if json.anti_spoofing in get_args(TrueValue):
        caller = replace(caller, liveness=caller.liveness or PASSIVE)
        liveness = verifier.liveness or load_liveness_check(PASSIVE)
        reference = replace(reference, retake_reasons=check_probe(reference, liveness))
    result = context.gallery.compare(probe, reference, caller=caller)
    context.decisions.append(result)
    if has_liveness_failure(result.reason_codes):
        raise NoUsableFace(f"Spoof detected in given image. {_format_reasons(result.reasons)}")
    if not result.steps and json.enforce_detection in get_args(TrueValue):
        raise NoUsableFace(f"Face could not be detected or used. {_format_reasons(result.reasons)}")
    distance = _compute_distance(result) if context.caller.scores else float(not result)
    return DeepFaceReply(
        verified=bool(result),
        distance=distance,
        threshold=DISTANCE_THRESHOLD,
        confidence=round(100 * (1 - distance), 2),
        model="faceroute",
        detector_backend=verifier.bundle.config["detector"],
        similarity_metric="llr",
        facial_areas=FacialAreas(_get_facial_area(probe), _get_facial_area(reference)),
        time=round(time.perf_counter() - start_time, 4) if context.caller.scores else 0.0,
    )


@blueprint.post("/represent")
@declare_endpoint(Access.PHOTOS_AND_SCORES, Representations, error_body=DeepFaceError)
def deepface_represent(context: RequestContext, json: RepresentFields) -> Representations:
    """Get an embedding for every face in a photo, with the request and response of DeepFace's `/represent`."""
    verifier = context.gallery.verifier
    faces = verifier.faces(json.img)[: json.max_faces]
    if not faces and json.enforce_detection in get_args(TrueValue):
        raise NoUsableFace("Face could not be detected in img.")
    if json.anti_spoofing in get_args(TrueValue):
        liveness = verifier.liveness or load_liveness_check(PASSIVE)
        for face in faces:
            reasons = check_probe(face, liveness)
            if reasons:
                messages = ". ".join(get_messages(reasons))
                raise NoUsableFace(f"Spoof detected in given image, or it cannot be ruled out. {messages}")
    return Representations(
        [
            Representation(face.embedding.tolist(), _get_facial_area(face), round(face.quality.confidence, 2))
            for face in faces
            if face.quality
        ]
    )


def _format_reasons(reasons: Iterable[str]) -> str:
    return ". ".join(reason.replace("probe:", "img1:", 1).replace("reference:", "img2:", 1) for reason in reasons)


def _compute_distance(result: Result) -> float:
    """Map the LLR to a distance on the decision's side of the threshold. Routes have different LLR thresholds."""
    scaled_llr = 1.0 if result.llr is None else (LLR_LIMIT - result.llr) / (2 * LLR_LIMIT)
    offset = 0 if result else DISTANCE_THRESHOLD + DISTANCE_MARGIN
    return round(scaled_llr * (DISTANCE_THRESHOLD - DISTANCE_MARGIN) + offset, 6)


def _get_facial_area(probe: Probe) -> FacialArea:
    right_eye, left_eye = probe.eyes or (None, None)
    return FacialArea(*(probe.box or (0, 0, 0, 0)), left_eye, right_eye)

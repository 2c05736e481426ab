"""Endpoints for verification, identification and quality measurement, singly or in batches, and for edge devices."""

from collections.abc import Callable
from inspect import unwrap
from typing import Any

from flask import Blueprint
from werkzeug.exceptions import HTTPException

from faceroute.api.access import Access, filter_visible_fields, require_access
from faceroute.api.errors import build_error_response
from faceroute.api.schemas import (
    Batch,
    Candidates,
    CandidatesFields,
    ChallengeFields,
    ErrorReply,
    Faces,
    FeaturesFields,
    FeedbackFields,
    IdentifyFields,
    ItemT,
    People,
    QualityFields,
    Results,
    Usability,
    VerifyFields,
)
from faceroute.api.service import RequestContext
from faceroute.api.spec import declare_endpoint
from faceroute.edge.bundle import DoorBundle
from faceroute.edge.packet import Answer
from faceroute.errors import Error, FeaturesNeeded
from faceroute.faces.clips import Clip, VideoClip
from faceroute.gallery.records import Challenge
from faceroute.results import Identification, Result

blueprint = Blueprint("decisions", __name__)


@blueprint.post("/v1/verify")
@declare_endpoint(Access.PHOTOS, Result)
def verify(context: RequestContext, json: VerifyFields) -> dict[str, Any]:
    """Verify a probe against a reference photo or an enrolled subject.

    Send `probe` or `frame`, and `reference` or `subject`. The `decision` is `match`, `no_match` or `retake`, each with
    status 200.
    """
    _authorize_rate(context, json.fmr, lambda: context.gallery.verifier.fmr)
    if json.route is not None:
        require_access(Access.ADMIN, context.caller, "forcing a route")
    if json.reference is not None:
        result = context.gallery.compare(json.probe_source, json.reference, json.fmr, json.route, context.caller)
    else:
        subject_id = json.subject or ""
        result = context.gallery.verify(
            json.probe_source, subject_id, json.fmr, json.route, context.caller, json.challenge
        )
    context.decisions.append(result)
    return filter_visible_fields(result, context.caller)


@blueprint.post("/v1/identify")
@declare_endpoint(Access.PHOTOS, Identification)
def identify(context: RequestContext, json: IdentifyFields) -> dict[str, Any]:
    """Search the gallery for the subject in a probe.

    Send `probe` or `frame`. The `decision` is `identified`, `unknown` or `retake`, each with status 200.
    """
    _authorize_rate(context, json.rate, lambda: context.gallery.search_rate)
    identification = context.gallery.identify(json.probe_source, json.rate, context.caller)
    context.decisions.append(identification)
    return filter_visible_fields(identification, context.caller)


@blueprint.post("/v1/identify/each")
@declare_endpoint(Access.PHOTOS, People)
def identify_each(context: RequestContext, json: IdentifyFields) -> dict[str, Any]:
    """Identify every person in a video or a sequence of frames.

    Each tracked person counts as one search.
    """
    _authorize_rate(context, json.rate, lambda: context.gallery.search_rate)
    source = json.probe_source
    clip = source if isinstance(source, Clip) else VideoClip(source)
    passages = list(context.gallery.identify_each(clip, json.rate, context.caller))
    context.decisions.extend(passages)
    return {"people": [filter_visible_fields(passage, context.caller) for passage in passages]}


@blueprint.post("/v1/challenges")
@declare_endpoint(Access.PHOTOS, Challenge)
def challenge(context: RequestContext, json: ChallengeFields) -> Challenge:
    """Create a liveness challenge: a sequence of head turns for a subject to perform.

    Send the recording to `/v1/verify` with the challenge's `id` as `challenge`. A challenge is valid once, for the same
    API key, until `expires`.
    """
    return context.gallery.challenge(json.subject, context.caller)


@blueprint.post("/v1/quality")
@declare_endpoint(Access.PHOTOS, Usability)
def quality(context: RequestContext, json: QualityFields) -> dict[str, Any]:
    """Measure a photo's quality, and report whether it is usable as a probe."""
    return context.gallery.verifier.probe(json.photo, "the photo").as_dict()


@blueprint.post("/v1/faces")
@declare_endpoint(Access.PHOTOS_AND_SCORES, Faces)
def faces(context: RequestContext, json: QualityFields) -> dict[str, Any]:
    """List every face in a photo, largest first, with its quality and embedding."""
    return {"faces": [probe.as_face_dict() for probe in context.gallery.verifier.faces(json.photo)]}


@blueprint.post("/v1/candidates")
@declare_endpoint(Access.PHOTOS_AND_SCORES, Candidates)
def candidates(context: RequestContext, json: CandidatesFields) -> Candidates:
    """List the subjects that are most similar to a probe, best first.

    No threshold applies, so the first candidate is not an identification.
    """
    return Candidates(context.gallery.candidates(json.probe_source, json.k))


@blueprint.post("/v1/verify/batch")
@declare_endpoint(Access.PHOTOS, Results[Result])
def verify_batch(context: RequestContext, json: Batch[VerifyFields]) -> dict[str, Any]:
    """Verify several probes.

    Each item has the fields of `/v1/verify`. A failed item gives an error in its position. An item with an invalid
    field fails the whole request before any item is processed.
    """
    return _run_batch(unwrap(verify), context, json)


@blueprint.post("/v1/identify/batch")
@declare_endpoint(Access.PHOTOS, Results[Identification])
def identify_batch(context: RequestContext, json: Batch[IdentifyFields]) -> dict[str, Any]:
    """Identify several probes.

    Each item has the fields of `/v1/identify`. A failed item gives an error in its position. An item with an invalid
    field fails the whole request before any item is processed.
    """
    return _run_batch(unwrap(identify), context, json)


@blueprint.post("/v1/quality/batch")
@declare_endpoint(Access.PHOTOS, Results[Usability])
def quality_batch(context: RequestContext, json: Batch[QualityFields]) -> dict[str, Any]:
    """Measure the quality of several photos.

    Each item has the fields of `/v1/quality`. A failed item gives an error in its position. An item with an invalid
    field fails the whole request before any item is processed.
    """
    return _run_batch(unwrap(quality), context, json)


@blueprint.post("/v1/feedback")
@declare_endpoint(Access.PHOTOS, FeedbackFields)
def feedback(context: RequestContext, json: FeedbackFields) -> FeedbackFields:
    """Report the ground truth of a decision.

    `/v1/routes` computes accuracy from these reports. The response repeats the request's fields.
    """
    context.gallery.ledger.record_truth(json.id, json.same_person)
    return json


def _authorize_rate(context: RequestContext, rate: float | None, get_server_rate: Callable[[], float]) -> None:
    """Require an admin key for a `rate` above the server's. That can cost a query, so it is read only if needed."""
    if rate is None:
        return
    server_rate = get_server_rate()
    if rate > server_rate:
        require_access(Access.ADMIN, context.caller, f"a rate above {server_rate:g}")


def _run_batch(
    handler: Callable[[RequestContext, ItemT], dict[str, Any]], context: RequestContext, batch: Batch[ItemT]
) -> dict[str, Any]:
    """Run `handler` on each item. An item's error becomes its result, but a server error fails the whole request."""
    results: list[object] = []
    for item in batch.items:
        try:
            results.append(handler(context, item))
        except (Error, HTTPException) as error:
            error_response = build_error_response(error)
            if error_response.status >= 500:
                raise
            results.append(ErrorReply.from_code(error_response.code, error_response.message))
    return {"results": results}


@blueprint.get("/v1/edge/bundle")
@declare_endpoint(Access.EDGE, DoorBundle)
def get_door_bundle(context: RequestContext) -> DoorBundle:
    """Get the components that an edge device must run, and the list of features that the server can request."""
    return context.gallery.door_bundle


@blueprint.post("/v1/edge/features")
@declare_endpoint(Access.EDGE, Answer)
def decide_features(context: RequestContext, json: FeaturesFields) -> Answer:
    """Verify or identify from an edge device's feature packet.

    With `subject` this is a verification, and otherwise an identification. If the `decision` is `more`, send a packet
    that also has the features whose indices are in `needs`.
    """
    _authorize_rate(context, json.rate, lambda: context.gallery.search_rate)
    probe = context.gallery.door_probe(json.features, context.caller)
    result: Result | Identification
    try:
        if json.subject is None:
            rate = json.share * (json.rate or context.gallery.search_rate)
            result = context.gallery.identify(probe, rate, context.caller)
        else:
            fmr = json.share * context.gallery.verifier.fmr
            result = context.gallery.verify(probe, json.subject, fmr, caller=context.caller)
    except FeaturesNeeded as feature_request:
        return Answer("more", needs=tuple(feature_request.feature_indices), unsure=feature_request.inconclusive)
    context.decisions.append(result)
    subject_id = result.subject if isinstance(result, Identification) else None
    return Answer(
        result.decision, subject_id, tuple(result.reasons), result.id, reason_codes=tuple(result.reason_codes)
    )

"""Endpoints that manage subjects and monitor the service.

A subject id may contain slashes, and routing does not distinguish `%2F` from `/`. Therefore the paths of GET and DELETE
end in the id, and those of POST and PUT always have one more segment.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any
from urllib.parse import quote

from flask import Blueprint, Response, after_this_request
from pydantic_core import to_json

from faceroute.api.access import Access
from faceroute.api.metrics import METRICS
from faceroute.api.monitoring import METRICS_MEDIA_TYPE
from faceroute.api.schemas import (
    AttemptsFields,
    AuditFields,
    BundleStatus,
    DetailsFields,
    EnrolFields,
    Health,
    PageFields,
    PeriodFields,
    SubjectPage,
)
from faceroute.api.service import RequestContext
from faceroute.api.spec import declare_endpoint
from faceroute.gallery.audit import format_csv_lines
from faceroute.gallery.records import Caller, Enrolment, Subject
from faceroute.storage.route_summary import Summary, summarize_ledger

blueprint = Blueprint("admin", __name__)

AUDIT_LINES_PER_WRITE = 256


@blueprint.post("/v1/subjects/<faceroute_subject:id>/photos", merge_slashes=False)
@declare_endpoint(Access.ADMIN, Enrolment)
def enrol(context: RequestContext, json: EnrolFields) -> Enrolment:
    """Enrol a new subject, or add photos to an enrolled subject.

    The response lists the photos that were unusable, and other subjects that seem to have the same face. Photos of a
    different person give status 409.
    """
    return context.gallery.enrol(context.subject_id, json.photo, name=json.name, caller=context.caller)


@blueprint.put("/v1/subjects/<faceroute_subject:id>/photos", merge_slashes=False)
@declare_endpoint(Access.ADMIN, Enrolment)
def replace_photos(context: RequestContext, json: EnrolFields) -> Enrolment:
    """Enrol a subject, replacing any photos that it already has."""
    return context.gallery.enrol(context.subject_id, json.photo, replace=True, name=json.name, caller=context.caller)


@blueprint.get("/v1/subjects")
@declare_endpoint(Access.ADMIN, SubjectPage)
def list_subjects(context: RequestContext, query: PageFields) -> SubjectPage:
    """List the enrolled subjects, one page per request.

    To get the following page, send the response's `next` as `after`.
    """
    search_result = context.gallery.find(query.find, query.state, query.after, query.limit + 1)
    page = search_result.subjects[: query.limit]
    has_next_page = len(search_result.subjects) > len(page)
    return SubjectPage(page, page[-1].id if has_next_page else None, search_result.total)


@blueprint.get("/v1/subjects/<faceroute_subject:id>", merge_slashes=False)
@declare_endpoint(Access.ADMIN, Subject)
def get_subject(context: RequestContext) -> Subject:
    """Get a subject's details and state."""
    return context.gallery.subject(context.subject_id)


@blueprint.post("/v1/subjects/<faceroute_subject:id>/details", merge_slashes=False)
@declare_endpoint(Access.ADMIN, Subject)
def describe(context: RequestContext, json: DetailsFields) -> Subject:
    """Set a subject's display name or custom fields.

    A name or field that the request omits is unchanged.
    """
    return context.gallery.describe(context.subject_id, json.name, json.fields, context.caller)


@blueprint.post("/v1/subjects/<faceroute_subject:id>/suspend", merge_slashes=False)
@declare_endpoint(Access.ADMIN, Subject)
def suspend(context: RequestContext) -> Subject:
    """Suspend a subject.

    Until it is resumed, verifying it gives status 409, and identification does not return it.
    """
    return context.gallery.suspend(context.subject_id, context.caller)


@blueprint.post("/v1/subjects/<faceroute_subject:id>/resume", merge_slashes=False)
@declare_endpoint(Access.ADMIN, Subject)
def resume(context: RequestContext) -> Subject:
    """End a subject's suspension."""
    return context.gallery.resume(context.subject_id, context.caller)


@blueprint.delete("/v1/subjects/<faceroute_subject:id>", merge_slashes=False)
@declare_endpoint(Access.ADMIN)
def erase(context: RequestContext) -> None:
    """Erase a subject permanently.

    If other subjects with the same face remain enrolled, the response header `X-Linked-Subjects` lists their ids,
    percent-encoded and separated by commas.
    """
    linked_ids = context.gallery.erase(context.subject_id, context.caller)

    @after_this_request
    def add_linked_ids(response: Response) -> Response:
        if linked_ids:
            response.headers["X-Linked-Subjects"] = ",".join(quote(linked_id, safe="") for linked_id in linked_ids)
        return response


@blueprint.get("/healthz")
@declare_endpoint(Access.PUBLIC, Health)
def health(context: RequestContext) -> Health:
    """Check the service's health.

    The status is 200 once the networks are loaded, and 503 while the database is not writable.
    """
    context.gallery.check_health()
    return Health("ok", context.gallery.verifier.bundle.fingerprint)


@blueprint.get("/v1/key")
@declare_endpoint(Access.ANY_KEY, Caller)
def get_key(context: RequestContext) -> Caller:
    """Get the name, role and permissions of the request's API key."""
    return context.caller


@blueprint.get("/v1/routes")
@declare_endpoint(Access.SCORES, Summary)
def get_routes(context: RequestContext, query: PeriodFields) -> Summary:
    """Get each route's fraction of the traffic, mean duration and accuracy.

    The summary covers the ledger's decisions with the active bundle. Accuracy and error rates come only from ground
    truth that was reported to `/v1/feedback`.
    """
    return summarize_ledger(context.gallery.ledger, context.gallery.verifier.bundle.fingerprint, query.since)


@blueprint.get("/metrics")
@declare_endpoint(Access.SCORES, response_media_type=METRICS_MEDIA_TYPE)
def get_metrics(context: RequestContext) -> bytes:
    """Get request and decision metrics in Prometheus's text format, summed over all workers."""
    return METRICS.format_metrics()


@blueprint.get("/v1/bundle")
@declare_endpoint(Access.ADMIN, BundleStatus)
def get_bundle(context: RequestContext) -> BundleStatus:
    """Get the active bundle, and the progress of any migration to another bundle."""
    verifier = context.gallery.verifier
    return BundleStatus(**vars(context.gallery.status()), fmr=verifier.fmr, routes=list(verifier.routes))


@blueprint.delete("/v1/attempts")
@declare_endpoint(Access.ADMIN)
def clear_attempts(context: RequestContext, query: AttemptsFields) -> None:
    """Clear the failed attempts of a subject or an API key, which ends its lockout."""
    context.gallery.clear_attempts(query.subject, query.key, context.caller)


@blueprint.get("/v1/audit")
@declare_endpoint(Access.ADMIN, response_media_type="application/x-ndjson")
def audit(context: RequestContext, query: AuditFields) -> Iterator[bytes]:
    """Export the audit trail as one JSON object per line.

    It contains decisions, refused attempts and administrative changes.
    """
    return _stream_lines(to_json(row) + b"\n" for row in _query_audit_rows(context, query))


@blueprint.get("/v1/audit.csv")
@declare_endpoint(Access.ADMIN, response_media_type="text/csv; charset=utf-8")
def audit_csv(context: RequestContext, query: AuditFields) -> Iterator[bytes]:
    """Export the audit trail as CSV.

    The rows are those of `/v1/audit`.
    """
    return _stream_lines(format_csv_lines(_query_audit_rows(context, query)))


def _query_audit_rows(context: RequestContext, query: AuditFields) -> Iterator[dict[str, Any]]:
    rows = context.gallery.audit(query.subject, query.key, query.since, query.until, query.decision, bool(query.latest))
    return islice(rows, query.latest)


def _stream_lines(lines: Iterator[bytes]) -> Iterator[bytes]:
    def read_chunk() -> bytes:
        return b"".join(islice(lines, AUDIT_LINES_PER_WRITE))

    # The first chunk is read eagerly, so that a database error can still set the response's status.
    return chain([read_chunk()], iter(read_chunk, b""))

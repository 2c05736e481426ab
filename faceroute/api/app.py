"""The HTTP API as a Flask blueprint, and the application that serves it with the console."""

from functools import cache
from typing import Any

from flask import Blueprint, Flask, Response, g, request, url_for
from werkzeug.exceptions import HTTPException, MethodNotAllowed
from werkzeug.routing import BaseConverter

from faceroute.api import console
from faceroute.api.endpoints import admin, decisions, deepface
from faceroute.api.errors import build_error_response
from faceroute.api.schemas import ErrorReply
from faceroute.api.service import Service, build_json_response, get_request_id
from faceroute.api.spec import build_openapi_document
from faceroute.gallery.gallery import Gallery

SUBJECT_PATH = "/v1/subjects/{id}"


class SubjectIdConverter(BaseConverter):
    """A URL converter like Werkzeug's `path` that also matches a leading slash."""

    regex = r"[\s\S]+"
    part_isolating = False


def blueprint(gallery: Gallery) -> Blueprint:
    """Return a Flask blueprint that serves the HTTP API for `gallery`, to register in a host application.

    The blueprint checks API keys, enforces the request limits and formats errors for its own endpoints only. It logs
    to `faceroute.http`, and does not include the console. If the host forks, open `gallery` after the fork.
    """
    api = _build_endpoint_blueprint()
    service = Service(gallery)

    @api.before_request
    def prepare_request() -> Response | None:
        g.faceroute_service = service
        subject_id = (request.view_args or {}).get("id")
        return _check_subject_method(subject_id) if subject_id else None

    @api.get("/openapi.json")
    def serve_openapi_document() -> dict[str, Any]:
        base_url = url_for(".serve_openapi_document").removesuffix("openapi.json")
        return get_openapi_document() | {"servers": [{"url": base_url}]}

    return api


def create_app(gallery: Gallery) -> Flask:
    """Return the Flask application of `faceroute serve`: the HTTP API for `gallery`, and the console."""
    app = Flask(__name__, static_folder=None)
    app.url_map.merge_slashes = False
    app.register_blueprint(blueprint(gallery))
    app.register_blueprint(console.blueprint)
    app.register_error_handler(HTTPException, _handle_routing_error)
    return app


@cache
def get_openapi_document() -> dict[str, Any]:
    """Return the OpenAPI document. It is generated from a separate application, so its paths have no URL prefix."""
    app = Flask(__name__)
    app.register_blueprint(_build_endpoint_blueprint())
    with app.app_context():
        return build_openapi_document()


def _build_endpoint_blueprint() -> Blueprint:
    api = Blueprint("faceroute", __name__)
    api.record_once(lambda state: state.app.url_map.converters.update(faceroute_subject=SubjectIdConverter))
    for module in (decisions, admin, deepface):
        api.register_blueprint(module.blueprint)
    return api


def _check_subject_method(subject_id: str) -> Response | None:
    """Return the response to OPTIONS, or to a method that a subject's sub-resource does not allow; otherwise None.

    Routing sees the decoded path, in which the sub-resource `ada/photos` equals the subject id `ada%2Fphotos`. The raw
    URI distinguishes them.
    """
    paths = get_openapi_document()["paths"]
    last_segment = request.environ.get("RAW_URI", "").partition("?")[0].rpartition("/")[2]
    is_routed_to_subresource = not str(request.url_rule).endswith(">")
    subresource_operations = None
    if "/" in subject_id or is_routed_to_subresource:
        subresource_operations = paths.get(f"{SUBJECT_PATH}/{last_segment}")
    allowed_methods = [method.upper() for method in subresource_operations or paths[SUBJECT_PATH]]
    if request.method == "OPTIONS":
        return Response(status=204, headers={"Allow": ", ".join([*allowed_methods, "OPTIONS"])})
    if subresource_operations and request.method not in allowed_methods:
        return _handle_routing_error(MethodNotAllowed(allowed_methods))
    return None


def _handle_routing_error(error: HTTPException) -> Response:
    response = build_error_response(error)
    headers = response.headers | {"X-Request-ID": get_request_id(request)}
    return build_json_response(ErrorReply.from_code(response.code, response.message), response.status, headers)

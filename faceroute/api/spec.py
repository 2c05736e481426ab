"""Declare endpoints, and generate the OpenAPI document from their declarations with spectree.

spectree only generates the document. `request_parsing` validates requests with the same pydantic models, and its
docstring says why.
"""

import json
import re
from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from typing import Any, get_type_hints

import spectree
from flask import Response, g
from pydantic import TypeAdapter

from faceroute.api.access import UNRESTRICTED_FIELDS, Access
from faceroute.api.limits import MAX_REQUEST_PIXELS
from faceroute.api.schemas import ErrorBody, ErrorReply, SubjectId
from faceroute.api.service import JSON_MEDIA_TYPE, Endpoint
from faceroute.faces.budget import set_pixel_budget

Schema = dict[str, Any]

ERROR_DESCRIPTIONS = {
    400: "A field, a photo, a feature packet or a subject id is invalid.",
    401: "The API key is missing, wrong or revoked.",
    403: "The API key does not have the required permission.",
    404: "The subject, key or decision does not exist.",
    409: "The subject is suspended or corrupt or cannot take these photos, or the features are for another bundle.",
    413: "The request or a photo exceeds a size limit.",
    429: "There were too many failed attempts. Retry-After is the number of seconds until they expire.",
    503: "The service is overloaded, or its database is unavailable.",
}
#: The request bodies of these operations contain objects, which a form cannot represent.
JSON_ONLY_OPERATIONS = {"verify_batch", "identify_batch", "quality_batch", "describe"}

spec = spectree.SpecTree(
    "flask",
    mode="strict",
    title="faceroute",
    version=version("faceroute"),
    # spectree adds its own error model under this status unless the endpoint declares it. Every endpoint declares 503.
    validation_error_status=503,
    naming_strategy=lambda model: re.sub(r"\W", "_", model.__name__),
    nested_naming_strategy=lambda parent, child: child,
    security_schemes=[{"name": "key", "data": {"type": "http", "scheme": "bearer"}}],
)
_ENDPOINTS_BY_OPERATION_ID: dict[str, Endpoint] = {}


def declare_endpoint(
    access: Access,
    response_type: type | None = None,
    response_media_type: str = JSON_MEDIA_TYPE,
    error_body: type[ErrorBody] = ErrorReply,
) -> Callable[[Callable[..., Any]], Callable[..., Response]]:
    """Return a decorator that turns a handler into a Flask view for callers with the level `access`.

    The handler takes a `RequestContext`, and optionally a parameter `json` or `query` that is annotated with a pydantic
    model. It returns a value that serializes as `response_type`, bytes for any other `response_media_type` than JSON,
    or None for status 204. `error_body` formats its errors. Its name is the operationId and the label in metrics and
    logs, and its docstring is the operation's summary and description.
    """

    def create_view(handler: Callable[..., Any]) -> Callable[..., Response]:
        models = get_type_hints(handler)
        endpoint = Endpoint(handler, access, models.get("json"), models.get("query"), response_media_type, error_body)
        _ENDPOINTS_BY_OPERATION_ID[handler.__name__] = endpoint

        # spectree finds the registered operation through `__wrapped__`. Its wrapper is never called.
        @wraps(_register_operation(endpoint, response_type))
        def serve_request(id: str = "") -> Response:
            with set_pixel_budget(MAX_REQUEST_PIXELS):
                return g.faceroute_service.handle_request(endpoint, id)

        return serve_request

    return create_view


def build_openapi_document() -> Schema:
    """Return the OpenAPI document of the endpoints in Flask's current application."""
    document = json.loads(json.dumps(spec.spec))  # A copy that shares no nested object, since they are modified.
    schemas = document["components"]["schemas"]
    for record_type, field_names in UNRESTRICTED_FIELDS.items():
        description = "The fields that are not required are sent only to a key that may see scores."
        schemas[record_type.__name__] |= {"required": list(field_names), "description": description}
    for operations in document["paths"].values():
        for operation in operations.values():
            _document_endpoint(operation, _ENDPOINTS_BY_OPERATION_ID[operation["operationId"]])
            _document_parameters(operation, schemas)
            _document_form_body(operation, schemas)
    return document


def _register_operation(endpoint: Endpoint, response_type: type | None) -> Callable[..., Any]:
    """Register the endpoint's models and responses with spectree, and return spectree's wrapper of the handler."""
    is_public = endpoint.access is Access.PUBLIC
    error_statuses = [503] if is_public else list(ERROR_DESCRIPTIONS)
    responses: Schema = {
        f"HTTP_{status}": (endpoint.error_body, ERROR_DESCRIPTIONS[status]) for status in error_statuses
    }
    has_content = response_type is not None or endpoint.response_media_type != JSON_MEDIA_TYPE
    responses["HTTP_200" if has_content else "HTTP_204"] = (response_type, "Success.")
    security: Schema = {} if is_public else {"key": []}
    register_handler = spec.validate(
        resp=spectree.Response(**responses), security=security, operation_id=endpoint.handler.__name__
    )
    return register_handler(endpoint.handler)


def _document_endpoint(operation: Schema, endpoint: Endpoint) -> None:
    """Add what spectree cannot express: the access level, and a response that is not JSON."""
    operation["description"] = f"Needs {endpoint.access.value}. {operation['description']}".strip()
    if endpoint.response_media_type != JSON_MEDIA_TYPE:
        media_type = endpoint.response_media_type.partition(";")[0]
        operation["responses"]["200"]["content"] = {media_type: {"schema": {"type": "string"}}}


def _document_parameters(operation: Schema, schemas: Schema) -> None:
    for parameter in operation["parameters"]:
        if parameter["in"] == "path":
            parameter["description"] = "The subject id, percent-encoded: `sales/ada` is `sales%2Fada`."
            parameter["schema"] = TypeAdapter(SubjectId).json_schema()
        else:
            parameter["schema"] = _to_form_schema(parameter["schema"])
    if operation["operationId"] == "clear_attempts":
        # Only an object schema can require one of two parameters.
        schema = _to_form_schema(schemas["AttemptsFields"])
        operation["parameters"] = [
            {"name": "fields", "in": "query", "required": True, "explode": True, "schema": schema}
        ]


def _document_form_body(operation: Schema, schemas: Schema) -> None:
    """Add multipart/form-data as an alternative to the JSON request body."""
    content = operation.get("requestBody", {}).get("content")
    if content and operation["operationId"] not in JSON_ONLY_OPERATIONS:
        model_name = content[JSON_MEDIA_TYPE]["schema"]["$ref"].split("/")[-1]
        content["multipart/form-data"] = {"schema": _to_form_schema(schemas[model_name])}


def _to_form_schema(schema: Schema) -> Schema:
    """Return a copy of `schema` for a form or a query string, which has no null and sends photos as files."""

    def convert_node(node: Schema) -> Schema:
        if node.get("format") == "byte":
            annotations = {key: value for key, value in node.items() if key == "description"}
            return {"type": "string", "contentMediaType": "application/octet-stream"} | annotations
        if {"type": "null"} in node.get("anyOf", ()):
            return node["anyOf"][0] | {key: value for key, value in node.items() if key not in ("anyOf", "default")}
        return node

    return json.loads(json.dumps(schema), object_hook=convert_node)

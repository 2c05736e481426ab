"""The console: static files that call the HTTP API from the browser. They contain no data, so they are public."""

from flask import Blueprint, Response, redirect
from flask.typing import ResponseReturnValue

# Trusted Types without a policy make the browser reject every DOM API that parses a string as HTML or script.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)

blueprint = Blueprint("faceroute_console", __name__, static_folder="static", static_url_path="/console")


@blueprint.get("/")
@blueprint.get("/console")
def redirect_to_console() -> ResponseReturnValue:
    # The URL is relative, like every URL in the page, so that a proxy can serve it under another host or prefix.
    return redirect("console/")


@blueprint.get("/console/")
def serve_index_page() -> Response:
    return blueprint.send_static_file("index.html")


@blueprint.after_request
def add_security_headers(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
    response.headers["Permissions-Policy"] = "camera=(self)"
    response.headers["Referrer-Policy"] = "no-referrer"
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response

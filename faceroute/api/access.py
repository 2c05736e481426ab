"""Authentication and authorization: which API keys may call an endpoint, and which fields of a decision they get."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

from faceroute.gallery.records import Caller
from faceroute.results import Identification, Passage, Result

#: The fields of a decision that every key gets. The route, the steps and the duration reveal how close a score was to
#: the threshold, which would enable a hill-climbing attack. A field is restricted unless it is listed here.
UNRESTRICTED_FIELDS: dict[type, tuple[str, ...]] = {
    Result: ("decision", "reasons", "reason_codes", "quality", "treatments", "fmr", "id", "bundle"),
    Identification: (
        "decision",
        "subject",
        "reasons",
        "reason_codes",
        "quality",
        "treatments",
        "box",
        "rate",
        "extrapolated",
        "searched",
        "id",
        "bundle",
    ),
}
UNRESTRICTED_FIELDS[Passage] = (*UNRESTRICTED_FIELDS[Identification], "first_seen", "last_seen", "others")


class Access(Enum):
    """The access level of an endpoint. Each value describes it in error messages and in the OpenAPI document."""

    PUBLIC = "no key"
    ANY_KEY = "any key"
    PHOTOS = "a verify or admin key"
    # The server cannot validate features against a photo, so even an admin key may not send them.
    EDGE = "an edge key"
    # Counts per route would reveal which route decided the caller's last attempt.
    SCORES = "a key that may see scores"
    PHOTOS_AND_SCORES = "a verify key that may see scores, or an admin key"
    ADMIN = "an admin key"


#: An access level without an entry allows every role.
ALLOWED_ROLES = {Access.PHOTOS: ["verify", "admin"], Access.EDGE: ["edge"], Access.ADMIN: ["admin"]}


def authenticate_caller(authorization: str, authenticate: Callable[[str], Caller | None]) -> Caller:
    """Return the caller that `authenticate` finds for the bearer token in the `authorization` header.

    Raise `Unauthorized` if there is no bearer token, or `authenticate` returns None.
    """
    scheme, _, secret = authorization.partition(" ")
    caller = authenticate(secret.strip()) if scheme.lower() == "bearer" else None
    if caller is None:
        raise Unauthorized(
            "send a valid API key as 'Authorization: Bearer KEY'", www_authenticate=WWWAuthenticate("bearer")
        )
    return caller


def require_access(access: Access, caller: Caller, operation: str = "this endpoint") -> None:
    """Raise `Forbidden`, with a message that names `operation`, unless `caller` has the level `access`."""
    lacks_role = access in ALLOWED_ROLES and caller.role not in ALLOWED_ROLES[access]
    lacks_scores = access in (Access.SCORES, Access.PHOTOS_AND_SCORES) and not caller.scores
    if lacks_role or lacks_scores:
        raise Forbidden(f"{operation} needs {access.value}")


def filter_visible_fields(decision: Result | Identification, caller: Caller) -> dict[str, Any]:
    """Return all fields of `decision` if `caller` may see scores, and otherwise only its `UNRESTRICTED_FIELDS`."""
    fields = vars(decision)
    if caller.scores:
        return fields
    return {name: fields[name] for name in UNRESTRICTED_FIELDS[type(decision)]}

"""Map every exception to an HTTP status, a stable error code and a message."""

from dataclasses import dataclass, field

from werkzeug.exceptions import HTTPException

from faceroute import errors
from faceroute.api.limits import Overloaded

#: Any other `faceroute.Error` is a server-side failure, and gets status 503.
STATUS_BY_ERROR_TYPE: dict[type[errors.Error], int] = {
    errors.UnreadablePhoto: 400,
    errors.UnsupportedRate: 400,
    errors.UnknownRoute: 400,
    errors.InvalidSubject: 400,
    errors.NoUsableFace: 400,
    errors.InvalidFeatures: 400,
    errors.InvalidChallenge: 400,
    errors.LivenessRequired: 403,
    errors.UnknownDecision: 404,
    errors.UnknownSubject: 404,
    errors.UnknownKey: 404,
    errors.SubjectSuspended: 409,
    errors.DamagedSubject: 409,
    errors.DifferentPerson: 409,
    errors.TooManyPhotos: 409,
    errors.WrongBundle: 409,
    errors.PhotoTooLarge: 413,
    errors.TooManyAttempts: 429,
    Overloaded: 503,
}


@dataclass(frozen=True)
class ErrorResponse:
    """The parts of an error response, before an endpoint formats its body."""

    status: int
    code: str
    message: str
    headers: dict[str, str] = field(default_factory=dict)


def build_error_response(error: Exception) -> ErrorResponse:
    """Return the response for `error`. An unexpected exception gets status 500, and its text is not disclosed."""
    if isinstance(error, HTTPException):
        headers = {name: value for name, value in error.get_headers() if name != "Content-Type"}
        return ErrorResponse(error.code or 500, error.name.lower().replace(" ", "_"), error.description or "", headers)
    if not isinstance(error, errors.Error):
        return ErrorResponse(500, "internal_server_error", "unexpected error; search the log for the X-Request-ID")
    status = STATUS_BY_ERROR_TYPE.get(type(error), 503)
    message = str(error)
    if type(error) is errors.StorageUnavailable:
        # It can be raised before authentication, and its text can contain the database's host name.
        message = "the database is down or its disk is full; the service's log has the cause"
    headers = {"Retry-After": str(getattr(error, "retry_after", 1))} if status in (429, 503) else {}
    return ErrorResponse(status, error.code, message, headers)

"""Hooks for schemathesis. To fuzz for longer than the tests do, run this against a disposable server:

SCHEMATHESIS_HOOKS=tests/fuzzing.py schemathesis run URL/openapi.json -H "Authorization: Bearer KEY" --checks all
"""

from base64 import b64encode
from importlib.resources import files

import schemathesis
from hypothesis import strategies as st
from schemathesis.openapi.checks import RejectedPositiveData

FACE_PHOTOS = [
    files("faceroute").joinpath(f"data/orl/{name}.png").read_bytes() for name in ("s5/1", "s5/2", "s6/1", "s6/2")
]
# Requests that satisfy the schema can get these codes: it cannot express that bytes must be a photo of a face, or which
# rates and routes a bundle supports.
EXPECTED_ERROR_CODES = {"unreadable_photo", "no_usable_face", "unsupported_rate", "unknown_route"}

photos = st.sampled_from(FACE_PHOTOS) | st.binary()
schemathesis.openapi.format("binary", photos)
schemathesis.openapi.format("byte", photos.map(lambda content: b64encode(content).decode()))


@schemathesis.hook
def filter_failure(context, failure, case, response):
    if not isinstance(failure, RejectedPositiveData):
        return True
    body = response.json()
    return (body.get("code") or body["error"]["code"]) not in EXPECTED_ERROR_CODES

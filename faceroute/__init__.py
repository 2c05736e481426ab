"""Face verification that sends each photo to the cheapest route that will get it right.

verifier = faceroute.load()
result = verifier.verify("probe.jpg", verifier.template(["reference.jpg"]))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from faceroute.errors import Error

if TYPE_CHECKING:
    from faceroute.faces.clips import Clip
    from faceroute.gallery.gallery import Gallery
    from faceroute.gallery.opening import open_gallery
    from faceroute.gallery.records import AttemptLimits, Caller, Candidate, Challenge, Enrolment, Subject
    from faceroute.pipeline.probe import Probe
    from faceroute.pipeline.template import Template
    from faceroute.quality.vector import Quality
    from faceroute.results import Identification, Passage, Result, Step
    from faceroute.storage.ledger import Ledger
    from faceroute.verifier import Verifier, load
else:
    # Each is imported on first use: the HTTP client needs no OpenCV, and a verifier no SQLAlchemy.
    _MODULES = {
        "faces.clips": ["Clip"],
        "gallery.gallery": ["Gallery"],
        "gallery.opening": ["open_gallery"],
        "gallery.records": [
            "AttemptLimits",
            "Caller",
            "Candidate",
            "Challenge",
            "Enrolment",
            "Subject",
        ],
        "quality.vector": ["Quality"],
        "pipeline.probe": ["Probe"],
        "results": ["Identification", "Passage", "Result", "Step"],
        "storage.ledger": ["Ledger"],
        "pipeline.template": ["Template"],
        "verifier": ["Verifier", "load"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"faceroute.{module}"), name)
        raise AttributeError(f"module 'faceroute' has no attribute {name!r}")


__all__ = [
    "AttemptLimits",
    "Caller",
    "Candidate",
    "Challenge",
    "Clip",
    "Enrolment",
    "Error",
    "Gallery",
    "Identification",
    "Ledger",
    "Passage",
    "Probe",
    "Quality",
    "Result",
    "Step",
    "Subject",
    "Template",
    "Verifier",
    "load",
    "open_gallery",
]

"""faceroute through its public interface, with the quality gate enabled."""

import tempfile
from functools import cached_property

import cv2

import faceroute
from faceroute.errors import DifferentPerson, NoUsableFace


class Adapter:
    """See worker.py. With `route`, that route of the bundle `bundle_name` replaces the selector."""

    def __init__(self, bundle_name: str, route: str | None = None) -> None:
        cv2.setNumThreads(1)
        self._bundle_name = bundle_name
        self._route = route
        self._verifier = faceroute.load(bundle_name)
        self._gallery_directory = tempfile.TemporaryDirectory()

    def create_template(self, photos: list[bytes]) -> faceroute.Template | None:
        try:
            return self._verifier.template(photos)
        except NoUsableFace:
            return None

    def verify(self, probe: bytes, reference: faceroute.Template | bytes) -> tuple[bool, float | None]:
        result = self._verifier.verify(probe, reference, route=self._route)
        return bool(result), result.llr

    compare = verify

    def enrol(self, photo: bytes, subject_id: str) -> tuple[bool, None]:
        try:
            return bool(self._gallery.enrol(subject_id, photo).added), None
        except (NoUsableFace, DifferentPerson):
            return False, None

    def identify(self, probe: bytes, subject_id: str) -> tuple[bool, None]:
        return self._gallery.identify(probe).subject == subject_id, None

    # The annotation is a string, so that verification alone does not import the gallery's modules.
    @cached_property
    def _gallery(self) -> "faceroute.Gallery":
        return faceroute.open_gallery(f"{self._gallery_directory.name}/gallery.sqlite", self._bundle_name)

"""A probe: one face, its quality, and its descriptors, which are computed when a route first needs them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.calibration.model import build_calibration_inputs
from faceroute.errors import NoUsableFace
from faceroute.faces.detection import Detector
from faceroute.faces.face import Box, Face
from faceroute.quality.documents import DOCUMENT_ADVICE, is_document
from faceroute.quality.gate import MULTIPLE_FACES
from faceroute.quality.reasons import Reason, get_codes, get_messages
from faceroute.quality.vector import MEASURES, Quality, serialize_quality
from faceroute.recognizers.contracts import Descriptor, View
from faceroute.recognizers.route import Route, RouteFeatures
from faceroute.selector.treatments import MULTIPLE_FACES_PENALTY


@dataclass(frozen=True)
class FeatureModels:
    """The loaded models with which a probe computes its descriptors."""

    #: Locates the landmarks again for the flipped crop.
    detector: Detector
    #: By `View.descriptor`.
    descriptors: Mapping[str, Descriptor]
    #: The view that `Probe.embedding` returns. None unless the models belong to a bundle.
    embedding_view: View | None


@dataclass(frozen=True, eq=False)
class Probe:
    """A photo whose face has been detected and measured, ready for any number of comparisons.

    It is immutable, and threads may share one. `face` and `quality` are None if no face was detected.
    """

    #: The fingerprint of the bundle that extracted it. It is empty during training.
    fingerprint: str
    detector_name: str
    #: None if the probe has no pixels.
    models: FeatureModels | None = field(repr=False)
    face: Face | None = field(repr=False)
    quality: Quality | None
    #: Why the photo needs a retake. It is empty if the photo is usable.
    retake_reasons: tuple[Reason, ...] = ()
    #: The names of the treatments that were applied, in order.
    treatments: tuple[str, ...] = ()
    #: The names of all treatments that were tried, in order.
    attempted_treatments: tuple[str, ...] = ()
    #: For the best frame of a clip, the same face in other frames, which a liveness check also reads.
    other_frames: Sequence[Face] = field(default=(), repr=False)
    #: The descriptors of `face` that have been computed so far.
    descriptor_cache: dict[View, Array] = field(default_factory=dict, repr=False)
    _feature_cache: dict[Route, RouteFeatures] = field(default_factory=dict, init=False, repr=False)

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why the photo needs a retake, as messages. It is empty if the photo is usable."""
        return get_messages(self.retake_reasons)

    @property
    def reason_codes(self) -> tuple[str, ...]:
        """A stable code for each of `reasons`."""
        return get_codes(self.retake_reasons)

    @cached_property
    def quality_row(self) -> Array:
        """The quality vector as a 1 x M array, or an empty array if no face was detected."""
        return self.quality.to_vector()[None] if self.quality else np.empty((0, 0))

    @property
    def recognisability(self) -> float:
        """From 0 to 1. It is 0 if no face was detected."""
        return self.quality.recognisability if self.quality else 0.0

    @property
    def quality_score(self) -> float:
        """The score that treatments maximize: recognisability, less a penalty if there is a competing face."""
        if MULTIPLE_FACES in self.retake_reasons:
            return self.recognisability - MULTIPLE_FACES_PENALTY
        return self.recognisability

    @property
    def treatment_inputs(self) -> Array:
        """The treatment policy's input: whether there is a competing face, then the built-in quality measures."""
        measures = self.quality_row[0, : len(MEASURES)] if self.quality else np.zeros(len(MEASURES))
        return np.concatenate([[MULTIPLE_FACES in self.retake_reasons], measures], dtype=np.float32)

    @property
    def box(self) -> Box | None:
        """The face's x, y, width and height in pixels of the upright photo, clipped to the photo."""
        return self.face.box if self.face else None

    @property
    def eyes(self) -> tuple[tuple[int, int], ...] | None:
        """The x and y of the eye on the viewer's left, then of the other eye, in pixels of the upright photo."""
        if not self.face:
            return None
        return tuple((round(x), round(y)) for x, y in self.face.detection.points[:2].tolist())

    @property
    def embedding(self) -> Array:
        """The strongest network's unit vector for the face. Raises `NoUsableFace` if no face was detected."""
        if not (self.face and self.models and self.models.embedding_view):
            raise NoUsableFace("no face was found, so there is no embedding")
        return unit_length(self.extract_descriptor(self.models.embedding_view))

    def as_dict(self) -> dict[str, Any]:
        """Return `usable`, `reasons`, `reason_codes`, `quality` and `treatments` as JSON-compatible values."""
        return {
            "usable": not self.retake_reasons,
            "reasons": list(self.reasons),
            "reason_codes": list(self.reason_codes),
            "quality": serialize_quality(self.quality),
            "treatments": list(self.treatments),
        }

    def as_face_dict(self) -> dict[str, Any]:
        """Return `as_dict()` with `box`, `eyes` and `embedding` added."""
        return self.as_dict() | {"box": self.box, "eyes": self.eyes, "embedding": self.embedding.tolist()}

    def adapt_advice(self, *reasons: Reason) -> tuple[Reason, ...]:
        """Return `reasons`, with advice on scanning in place of their own if the photo shows a document."""
        if reasons and self.face and is_document(self.face.photo.original):
            return tuple(replace(reason, advice=DOCUMENT_ADVICE) for reason in reasons)
        return reasons

    def extract_descriptor(self, view: View) -> Array:
        """Return the descriptor vector of `view`, computing it on first use."""
        if view not in self.descriptor_cache:
            assert self.face and self.models, "a probe without pixels cannot compute descriptors"
            face = self._flipped_face if view.mirrored else self.face
            self.descriptor_cache[view] = self.models.descriptors[view.descriptor].describe(face)
        return self.descriptor_cache[view]

    def get_route_features(self, route: Route) -> RouteFeatures:
        """Return the probe's features for `route`, computing them on first use."""
        if route not in self._feature_cache:
            self._feature_cache[route] = route.build_probe_features(
                self._get_route_input(route), build_calibration_inputs(self.quality_row)
            )
        return self._feature_cache[route]

    def copy_for_pickling(self, views: Iterable[View]) -> Self:
        """Return a picklable probe that has the descriptors of `views`, but neither pixels nor models."""
        descriptors = {view: self.extract_descriptor(view) for view in views}
        return replace(self, models=None, face=None, other_frames=(), descriptor_cache=descriptors)

    def _get_route_input(self, route: Route) -> dict[View, Array]:
        """Return a 1 x D array for each view that `route` reads."""
        return {view: self.extract_descriptor(view)[None] for view in route.views}

    @cached_property
    def _flipped_face(self) -> Face:
        assert self.face and self.models
        return self.face.align_flipped_face(self.models.detector)


@dataclass(frozen=True, eq=False)
class RemoteProbe(Probe):
    """A probe whose features an edge device computed. It has no pixels, and it may lack some features."""

    #: The indices, in the edge bundle's list, of the features that the device has not sent.
    missing_features: Sequence[int] = ()

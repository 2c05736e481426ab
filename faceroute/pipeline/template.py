"""The reference side of a comparison: a stored template, or photos whose features are computed on demand."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.calibration.model import Evidence, build_template_inputs
from faceroute.errors import InvalidTemplate, WrongBundle
from faceroute.pipeline.probe import Probe
from faceroute.quality.vector import RECOGNISABILITY_COLUMN
from faceroute.recognizers.route import RouteFeatures, add_covariates

TEMPLATE_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Reference(ABC):
    """One subject's side of a comparison. It is immutable, and threads may share one."""

    #: The fingerprint of the bundle that it belongs to.
    fingerprint: str
    #: One quality vector for each photo.
    qualities: Array = field(repr=False)
    _feature_cache: dict[str, RouteFeatures] = field(default_factory=dict, init=False, repr=False)

    @property
    def photo_count(self) -> int:
        """The number of photos."""
        return len(self.qualities)

    @cached_property
    def quality_row(self) -> Array:
        """The mean quality vector of the photos, as a 1 x M array."""
        return np.add.reduce(self.qualities, keepdims=True) / self.photo_count

    @property
    def recognisability(self) -> float:
        """The mean over the photos. It is NaN for a template of version 0.3 or earlier, which did not measure it."""
        return self.quality_row.item(RECOGNISABILITY_COLUMN)

    def impute_recognisability(self, recognisability: float) -> Self:
        """Return the reference, with an unknown recognisability set to the probe's, which is the riskiest case."""
        if not math.isnan(self.recognisability):
            return self
        qualities = self.qualities.copy()
        qualities[:, RECOGNISABILITY_COLUMN] = recognisability
        return replace(self, qualities=qualities)

    def get_features(self, bundle: Bundle, route_name: str) -> RouteFeatures:
        """Return the reference's features for one route of `bundle`, computing them on first use."""
        if route_name not in self._feature_cache:
            self._feature_cache[route_name] = self._compute_features(bundle, route_name)
        return self._feature_cache[route_name]

    def score_probe(self, bundle: Bundle, route_name: str, probe: Probe) -> Evidence:
        """Return the 1 x 1 evidence of one route of `bundle` for `probe` against this reference."""
        route = bundle.routes[route_name]
        return route.compute_evidence(probe.get_route_features(route), self.get_features(bundle, route_name))

    @abstractmethod
    def _compute_features(self, bundle: Bundle, route_name: str) -> RouteFeatures: ...


@dataclass(frozen=True, eq=False)
class PhotoReference(Reference):
    """A reference that keeps its probes, so that only the routes which run are computed."""

    probes: Sequence[Probe] = field(repr=False)

    @classmethod
    def from_probes(cls, probes: Sequence[Probe]) -> Self:
        """Make a reference from one or more usable probes of one subject."""
        return cls(probes[0].fingerprint, np.concatenate([probe.quality_row for probe in probes]), probes)

    def _compute_features(self, bundle: Bundle, route_name: str) -> RouteFeatures:
        route = bundle.routes[route_name]
        descriptors = {
            view: np.stack([probe.extract_descriptor(view) for probe in self.probes]) for view in route.reference_views
        }
        return route.build_template_features(
            descriptors, [np.arange(self.photo_count)], build_template_inputs(self.qualities)[None]
        )


@dataclass(frozen=True, eq=False)
class Template(Reference):
    """A subject's features for every route of one bundle. It holds no pixels, and it can be pickled."""

    #: The column names of `qualities`.
    measures: tuple[str, ...] = field(repr=False)
    #: For each route, a 1 x (D + 1) array for each of its scorers: the vector, then its cohort mean.
    vectors: Mapping[str, list[Array]] = field(repr=False)
    #: One message for each reason why a photo was left out.
    dropped: tuple[str, ...] = ()

    @classmethod
    def from_probes(cls, bundle: Bundle, probes: Sequence[Probe], dropped: tuple[str, ...] = ()) -> Self:
        """Compute the features of every route of `bundle` from one or more usable probes of one subject."""
        reference = PhotoReference.from_probes(probes)
        vectors = {name: reference.get_features(bundle, name).embeddings for name in bundle.routes}
        return cls(bundle.fingerprint, reference.qualities, bundle.measures, vectors, dropped)

    @classmethod
    def from_bytes(cls, content: bytes, bundle: Bundle) -> Self:
        """Read the `content` that `to_bytes` returned. `bundle` must be the one that made it, as `verifier.bundle` is.

        Raises `WrongBundle` if another bundle made it, and `InvalidTemplate` if it is truncated or corrupt.
        """
        header_line, _, body = content.partition(b"\n")
        try:
            header = json.loads(header_line)
            if header["format"] != TEMPLATE_FORMAT:
                raise InvalidTemplate("the template has a newer format; upgrade faceroute to read it")
            if header["bundle"] != bundle.fingerprint:
                raise WrongBundle(f"the template was made by bundle {header['bundle']}, not {bundle.fingerprint}")
            measures = tuple(header["measures"])
            photo_count = header["photos"]
            qualities = np.frombuffer(body, "<f8", photo_count * len(measures)).reshape(photo_count, -1)
            values = np.frombuffer(body, "<f4", offset=qualities.nbytes)
            if measures != bundle.measures:
                qualities = _add_missing_measures(qualities, measures, bundle.measures)
            if header["widths"] != bundle.template_widths:
                raise InvalidTemplate("the template is damaged: its vectors do not have the lengths of its bundle's")
        except (ValueError, LookupError, TypeError) as error:
            raise InvalidTemplate("these bytes are not a template") from error

        vectors: dict[str, list[Array]] = {}
        offset = 0
        for route_name, widths in bundle.template_widths.items():
            vectors[route_name] = []
            for width in widths:
                vectors[route_name].append(values[None, offset : offset + width + 1])
                offset += width + 1
        if offset != len(values) or not np.isfinite(values).all():
            raise InvalidTemplate("the template is cut short or damaged")
        return cls(bundle.fingerprint, qualities, bundle.measures, vectors)

    def to_bytes(self) -> bytes:
        """Return a line of JSON followed by the raw arrays. These are biometric data, and they are not encrypted."""
        header = {
            "format": TEMPLATE_FORMAT,
            "bundle": self.fingerprint,
            "photos": self.photo_count,
            "measures": self.measures,
            "widths": {name: [row.shape[1] - 1 for row in rows] for name, rows in self.vectors.items()},
        }
        vectors = [row.astype("<f4").tobytes() for rows in self.vectors.values() for row in rows]
        return b"".join([json.dumps(header).encode(), b"\n", self.qualities.astype("<f8").tobytes(), *vectors])

    def _compute_features(self, bundle: Bundle, route_name: str) -> RouteFeatures:
        inputs = build_template_inputs(self.qualities)[None]
        return add_covariates(self.vectors[route_name], inputs, bundle.routes[route_name].basis)


def stack_features(bundle: Bundle, templates: Sequence[Template], route_name: str) -> RouteFeatures:
    """Return the features of `templates` for one route of `bundle`, with one row for each template."""
    rows_by_scorer = zip(*(template.vectors[route_name] for template in templates), strict=True)
    vectors = [np.concatenate(rows) for rows in rows_by_scorer]
    inputs = np.array([build_template_inputs(template.qualities) for template in templates])
    return add_covariates(vectors, inputs, bundle.routes[route_name].basis)


def select_template_probes(bundle: Bundle, probes: Sequence[Probe]) -> list[Probe]:
    """Return the probes that make a template: the clearly recognisable ones, or all usable ones if none is."""
    usable = [probe for probe in probes if not probe.retake_reasons]
    is_selected = bundle.gate.select_template_photos(np.array([probe.recognisability for probe in usable]))
    return list(compress(usable, is_selected))


def _add_missing_measures(qualities: Array, stored: Sequence[str], current: Sequence[str]) -> Array:
    """Widen the quality vectors of an older template. Its bundle ignores the new columns, except recognisability."""
    widened = np.zeros((len(qualities), len(current)))
    widened[:, RECOGNISABILITY_COLUMN] = np.nan
    widened[:, [current.index(name) for name in stored]] = qualities
    return widened

"""What is stored of a subject for each bundle: a template, an index vector for searches, and one probe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from faceroute.bundle.model import Bundle
from faceroute.calibration.model import FIRST_COHORT_MEAN_INPUT, build_calibration_inputs
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.template import Template, select_template_probes
from faceroute.recognizers.route import Route, RouteFeatures, add_covariates
from faceroute.storage.encryption import INDEX_VECTOR_LABEL, PROBE_LABEL, TEMPLATE_LABEL, Cipher
from faceroute.storage.repository.subjects import TemplateRow

#: The stored type of index vectors and probes.
VECTOR_DTYPE = "<f4"


@dataclass(frozen=True)
class StoredTemplate:
    """A subject's serialized template, index vector and probe. All are None if the bundle can use no crop."""

    #: The fingerprint of the bundle.
    bundle: str
    template: bytes | None = None
    index_vector: bytes | None = None
    probe: bytes | None = None

    @classmethod
    def from_probes(cls, bundle: Bundle, probes: Sequence[Probe]) -> Self:
        """Compute the values for `bundle` from the `probes` of one subject."""
        selected_probes = select_template_probes(bundle, probes)
        if not selected_probes:
            return cls(bundle.fingerprint)
        template = Template.from_probes(bundle, selected_probes)
        route_vectors = [
            template.get_features(bundle, name).embeddings[select_index_scorer(bundle.routes[name])]
            for name in get_search_routes(bundle)
        ]
        index_vector = np.hstack(route_vectors).astype(VECTOR_DTYPE).tobytes()
        return cls(bundle.fingerprint, template.to_bytes(), index_vector, serialize_probe(bundle, selected_probes[-1]))

    def to_row(self, row_id: int, cipher: Cipher) -> TemplateRow:
        """Return the row of the subject `row_id`, encrypted by `cipher`."""
        if not (self.template and self.index_vector and self.probe):
            return TemplateRow(row_id, self.bundle)
        return TemplateRow(
            row_id,
            self.bundle,
            cipher.encrypt(TEMPLATE_LABEL.format(fingerprint=self.bundle), self.template),
            cipher.encrypt(INDEX_VECTOR_LABEL.format(fingerprint=self.bundle), self.index_vector),
            cipher.encrypt(PROBE_LABEL.format(fingerprint=self.bundle), self.probe),
        )


def compute_templates(bundles: Iterable[Bundle], probes: Sequence[Probe]) -> list[StoredTemplate]:
    """Return what is stored for each of `bundles` of the subject with these `probes`."""
    return [StoredTemplate.from_probes(bundle, probes) for bundle in bundles]


def select_index_scorer(route: Route) -> int:
    """Return the index of the scorer of `route` with the shortest vectors. Searches scan that scorer's vectors."""
    return int(np.argmin([len(scorer.centre) for scorer in route.scorers]))


def get_search_routes(bundle: Bundle) -> list[str]:
    """Return the strongest route, followed by the fast route that a search tries first, if `bundle` has one.

    A fast route can accept and reject, and its template is a single vector.
    """
    fast_routes = [
        name
        for name, route in bundle.routes.items()
        if name != bundle.strongest_route
        and bundle.thresholds[name].strictest_rate < 1
        and bundle.config["routes"][name]["rejects"]
        and bundle.template_widths[name] == [len(route.scorers[0].centre)]
    ]
    return [bundle.strongest_route, *fast_routes[:1]]


def serialize_probe(bundle: Bundle, probe: Probe) -> bytes:
    """Return the features of `probe` for every route. With them, the gallery compares its subjects with each other."""
    embeddings = [row for route in bundle.routes.values() for row in probe.get_route_features(route).embeddings]
    return np.hstack([build_calibration_inputs(probe.quality_row), *embeddings]).astype(VECTOR_DTYPE).tobytes()


def deserialize_probes(bundle: Bundle, contents: Sequence[bytes]) -> dict[str, RouteFeatures]:
    """Return each route's features, with one row for each of the `contents` that `serialize_probe` returned."""
    values = np.frombuffer(b"".join(contents), VECTOR_DTYPE).reshape(len(contents), -1)
    calibration_inputs = values[:, :FIRST_COHORT_MEAN_INPUT]
    offset = FIRST_COHORT_MEAN_INPUT
    features = {}
    for name, route in bundle.routes.items():
        embeddings = []
        for scorer in route.scorers:
            width = len(scorer.centre) + 1  # The vector, then its cohort mean.
            embeddings.append(values[:, offset : offset + width])
            offset += width
        features[name] = add_covariates(embeddings, calibration_inputs, route.basis)
    return features

"""A route: one scorer or a fusion of several, from descriptors to calibrated evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.calibration.model import Calibration, Evidence, PiecewiseLinearBasis
from faceroute.recognizers.contracts import View
from faceroute.recognizers.gallery_projection import GalleryProjection
from faceroute.recognizers.scorer import Scorer

#: The N x D descriptors of each view. It must include the views that the route reads.
DescriptorsByView = Mapping[View, Array]


@dataclass(frozen=True)
class RouteFeatures:
    """One route's features of several probes, or of several references. Every array has one row for each of them."""

    #: The result of `Scorer.compute_embeddings`, for each of the route's scorers.
    embeddings: list[Array]
    #: The calibration's inputs, expanded in the route's piecewise-linear basis.
    covariates: Array

    def __getitem__(self, rows: Array | slice) -> "RouteFeatures":
        return RouteFeatures([embeddings[rows] for embeddings in self.embeddings], self.covariates[rows])


@dataclass(frozen=True, eq=False)
class Route:
    """One scorer, or a weighted fusion of several, with the calibration that turns its scores into evidence."""

    scorers: Sequence[Scorer]
    #: Whether each descriptor is averaged over the crop and the flipped crop.
    mirrored: bool
    basis: PiecewiseLinearBasis
    #: The weight of each scorer. The weights sum to one.
    fusion: Array
    calibration: Calibration

    @cached_property
    def views(self) -> list[View]:
        """The views that the route reads of a probe."""
        return get_views([scorer.descriptor for scorer in self.scorers], self.mirrored)

    @cached_property
    def reference_views(self) -> list[View]:
        """The views that the route reads of a reference photo."""
        return get_views([scorer.reference_descriptor for scorer in self.scorers], self.mirrored)

    @property
    def gallery_projection(self) -> GalleryProjection | None:
        """None unless the route is adapted to a gallery."""
        return self.scorers[0].gallery_projection

    def adapt_to_gallery(self, projection: GalleryProjection | None) -> "Route":
        """Return a copy of this single-scorer route that scores with `projection`, or without one for None."""
        return replace(self, scorers=[replace(self.scorers[0], gallery_projection=projection)])

    def build_probe_features(self, descriptors: DescriptorsByView, calibration_inputs: Array) -> RouteFeatures:
        """Return the features of N probes, each of which has a row in `descriptors` and in `calibration_inputs`."""
        embeddings = compute_embeddings(self.scorers, self.mirrored, descriptors)
        return add_covariates(embeddings, calibration_inputs, self.basis)

    def build_template_features(
        self, descriptors: DescriptorsByView, template_rows: Sequence[Array], calibration_inputs: Array
    ) -> RouteFeatures:
        """Return the features of one template for each entry of `template_rows`.

        An entry lists one subject's rows in `descriptors`. `calibration_inputs` has one row for each template.
        """
        embeddings = compute_embeddings(self.scorers, self.mirrored, descriptors, template_rows)
        return add_covariates(embeddings, calibration_inputs, self.basis)

    def compute_evidence(self, probes: RouteFeatures, references: RouteFeatures) -> Evidence:
        """Return the calibrated evidence of every pair of `probes` and `references`, in probes x references arrays."""
        scores = compute_scores(self.scorers, probes, references)
        fused_scores = scores[0] if len(scores) == 1 else np.tensordot(self.fusion, scores, 1)
        return self.calibration.compute_evidence(fused_scores, probes.covariates, references.covariates)


def compute_scores(scorers: Sequence[Scorer], probes: RouteFeatures, references: RouteFeatures) -> list[Array]:
    """Return the uncalibrated `probes` x `references` scores of each of `scorers`."""
    scorer_inputs = zip(scorers, probes.embeddings, references.embeddings, strict=True)
    return [scorer.compute_scores(probe_rows, reference_rows) for scorer, probe_rows, reference_rows in scorer_inputs]


def compute_embeddings(
    scorers: Sequence[Scorer],
    mirrored: bool,
    descriptors: DescriptorsByView,
    template_rows: Sequence[Array] | None = None,
) -> list[Array]:
    """Return `Scorer.compute_embeddings` for each of `scorers`: of probes, or with `template_rows` of templates.

    With `mirrored`, the `descriptors` of the crop and the flipped crop are averaged first.
    """
    embeddings = []
    for scorer in scorers:
        descriptor_key = scorer.descriptor if template_rows is None else scorer.reference_descriptor
        vectors = descriptors[View(descriptor_key)]
        if mirrored:
            vectors = average_views(vectors, descriptors[View(descriptor_key, True)])
        embeddings.append(scorer.compute_embeddings(vectors, template_rows))
    return embeddings


def add_covariates(embeddings: list[Array], calibration_inputs: Array, basis: PiecewiseLinearBasis) -> RouteFeatures:
    """Return the scorers' `embeddings`, with their cohort means and `calibration_inputs` expanded in `basis`.

    Features that are similar to no face, such as random numbers from an edge device, have a lower cohort mean than any
    real face, which would raise their scores. Cohort means are therefore clamped to the minimum of the calibration set.
    """
    clamped = [rows.copy() for rows in embeddings]
    for rows, min_cohort_mean in zip(clamped, basis.start[-len(clamped) :], strict=True):
        np.maximum(rows[:, -1], min_cohort_mean, out=rows[:, -1])
    cohort_means = [rows[:, -1:] for rows in clamped]
    return RouteFeatures(clamped, basis(np.concatenate([calibration_inputs, *cohort_means], axis=1)))


def average_views(unflipped: Array, flipped: Array) -> Array:
    """Return the mean of the `unflipped` and `flipped` descriptors, at the former's norm, which the reducers expect."""
    return unit_length(unflipped + flipped) * np.linalg.norm(unflipped, axis=-1, keepdims=True)


def get_views(descriptor_keys: Sequence[str], mirrored: bool) -> list[View]:
    """Return the sorted, distinct views of `descriptor_keys`. With `mirrored`, those of the flipped crop are added."""
    views = {View(key) for key in descriptor_keys}
    if mirrored:
        views |= {View(key, True) for key in descriptor_keys}
    return sorted(views)

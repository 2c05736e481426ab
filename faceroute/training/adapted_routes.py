"""Adapt a bundle's classical routes to a set of subjects, and calibrate them by cross-fitting."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import combinations, product

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.calibration.minimum_offsets import MinimumOffsets
from faceroute.recognizers.contracts import View
from faceroute.recognizers.gallery_projection import GalleryProjection
from faceroute.recognizers.matchers import NearestPhoto
from faceroute.recognizers.route import Route, compute_embeddings
from faceroute.recognizers.scorer import Scorer
from faceroute.training.calibrate import calibrate_route
from faceroute.training.config import Config
from faceroute.training.scoring import PreparedRoute
from faceroute.training.trials import Trials

# Each pair of folds is excluded in turn. Any two subjects are then compared under a projection that was fitted on
# neither, and each projection is still fitted on two thirds of the subjects.
FOLD_COUNT = 6
UPPER_TAIL_QUANTILES = (0.95, 0.99)


def list_adaptable_routes(bundle: Bundle) -> list[str]:
    """Return the names of the routes of `bundle` that store a reduced vector for each enrolled photo.

    In the shipped configs, these are the classical routes.
    """
    return [
        name
        for name, route in bundle.routes.items()
        if not (bundle.config["routes"][name]["fuses"] or route.mirrored)
        and type(route.scorers[0].matcher) is NearestPhoto
        and route.scorers[0].reducers
    ]


@dataclass(frozen=True)
class CrossFittedScorer(Scorer):
    """A scorer for embeddings whose first column is the fold index of their subject."""

    #: The projection that was fitted without each pair of folds.
    projections: Mapping[frozenset[int], GalleryProjection] = field(default_factory=dict)
    #: Whether the reference's subject stays in the fit, as in a gallery. The probe's subject is always excluded.
    includes_reference: bool = False

    def compute_scores(self, probes: Array, templates: Array) -> Array:
        """Return the probes x templates scores, with each pair under the projection for its two folds."""
        scores = np.zeros((len(probes), len(templates)), np.float32)
        for probe_fold, template_fold in product(range(FOLD_COUNT), repeat=2):
            rows = np.flatnonzero(probes[:, 0] == probe_fold)
            columns = np.flatnonzero(templates[:, 0] == template_fold)
            if len(rows) and len(columns):
                projection = self._get_projection(probe_fold, template_fold)
                scores[np.ix_(rows, columns)] = self.matcher.compare(
                    projection(probes[rows, 1:-1]), projection(templates[columns, 1:-1])
                )
        return scores

    def _get_projection(self, probe_fold: int, template_fold: int) -> GalleryProjection:
        if self.includes_reference or probe_fold == template_fold:
            unrelated_fold = min({0, 1, 2} - {probe_fold, template_fold})
            return self.projections[frozenset((probe_fold, unrelated_fold))]
        return self.projections[frozenset((probe_fold, template_fold))]


def fit_adapted_route(
    name: str, base: Route, trials: Trials, config: Config, minimum_offsets: MinimumOffsets
) -> tuple[Route, PreparedRoute]:
    """Adapt `base`, which is the route `name` of `config`, to the subjects of `trials`.

    Return the route fitted on all subjects, and its cross-fitted form prepared for scoring `trials`. Both have the
    calibration of the cross-fitted form, which respects `minimum_offsets`.
    """
    scorer = replace(base.scorers[0], gallery_projection=None)
    descriptors = trials.features.descriptors
    vectors = scorer.reduce_descriptors(descriptors[View(scorer.descriptor)])
    folds = trials.subject_ids % FOLD_COUNT

    def fit_projection(mask: Array) -> GalleryProjection:
        return scorer.fit_gallery_projection(vectors[mask], trials.subject_ids[mask])

    projections = {
        frozenset(excluded_folds): fit_projection(~trials.degraded & ~np.isin(folds, excluded_folds))
        for excluded_folds in combinations(range(FOLD_COUNT), 2)
    }
    scorer_fields = {scorer_field.name: getattr(scorer, scorer_field.name) for scorer_field in fields(scorer)}
    cross_fitted = CrossFittedScorer(**scorer_fields, projections=projections)

    (probes,) = compute_embeddings([scorer], False, descriptors, None)
    (templates,) = compute_embeddings([scorer], False, descriptors, trials.templates)
    embeddings = ([np.insert(probes, 0, folds, axis=1)], [np.insert(templates, 0, folds[trials.first_rows], axis=1)])
    fmr_fraction = config.routes[name].fmr_share
    prepared = calibrate_route(
        [cross_fitted], False, trials, config.fmr, fmr_fraction, minimum_offsets, config.seed, embeddings
    )
    adapted_scorer = replace(scorer, gallery_projection=fit_projection(~trials.degraded))
    return replace(prepared.route, scorers=[adapted_scorer]), prepared


def estimate_enrolled_gain(trials: Trials, cross_fitted: PreparedRoute) -> tuple[float, float]:
    """Estimate how much lower the impostor z-scores of `trials` are against a reference that is part of the fit.

    `cross_fitted` comes from `fit_adapted_route`. Return the difference for a template of one photo, and its slope in
    the photo-count covariate 1 - 1 / photo_count.
    """
    sizes = trials.template_sizes
    is_clean = ~trials.degraded[trials.first_rows]
    single_columns = np.flatnonzero(is_clean & (sizes == 1))
    large_columns = np.flatnonzero(is_clean & (sizes >= max(2, np.quantile(sizes[is_clean], 0.95))))
    single_gain = _measure_tail_difference(trials, cross_fitted, single_columns)
    large_gain = _measure_tail_difference(trials, cross_fitted, large_columns)
    large_covariate = float(np.mean(1 - 1 / sizes[large_columns]))
    return single_gain, (large_gain - single_gain) / large_covariate


def _measure_tail_difference(trials: Trials, cross_fitted: PreparedRoute, columns: Array) -> float:
    """Return how far the upper impostor tail against the templates `columns` falls if their subjects are in the fit."""
    route, probes, templates = cross_fitted
    (scorer,) = route.scorers
    assert isinstance(scorer, CrossFittedScorer)
    rows = np.flatnonzero(~trials.degraded)
    folds = trials.subject_ids % FOLD_COUNT
    in_different_folds = folds[rows, None] != folds[trials.first_rows[columns]]

    def compute_tail(variant: Route) -> Array:
        z_scores = variant.compute_evidence(probes[rows], templates[columns]).z_score
        return np.quantile(z_scores[in_different_folds], UPPER_TAIL_QUANTILES)

    enrolled_route = replace(route, scorers=[replace(scorer, includes_reference=True)])
    return float((compute_tail(route) - compute_tail(enrolled_route)).mean())

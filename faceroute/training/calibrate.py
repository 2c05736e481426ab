"""Calibrate a route: select and weight the pairs for each fit of `faceroute.calibration.fitting`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration import fitting
from faceroute.calibration.fitting import CovariatePairs, compute_weighted_quantile, estimate_impostor_scale
from faceroute.calibration.minimum_offsets import QUALITY_COVARIATES, MinimumOffsets, build_basis
from faceroute.calibration.model import Calibration
from faceroute.recognizers.route import Route, add_covariates, compute_embeddings, compute_scores
from faceroute.recognizers.scorer import Scorer
from faceroute.training.scoring import Pairs, PreparedRoute, sample_pairs
from faceroute.training.trials import Trials

SAMPLED_PAIR_COUNT = 900_000
MAX_FITTED_PAIRS = 250_000
# This fraction of the highest impostor scores is exempt from sampling, because the fits model that tail.
UPPER_TAIL_FRACTION = 0.03
# A fit targets the bundle's FMR, or else the lowest FMR at which the pairs give this many false matches.
MIN_FALSE_MATCH_COUNT = 200
# The range of cohort means excludes this fraction of faces at each end.
OUTLIER_FRACTION = 0.001
# Most training pairs contain a degraded photo and most production pairs do not, so undegraded pairs get this weight.
UNDEGRADED_WEIGHT = 8
# At equal recognisability, some degradations raise impostor scores far more than others. So that the worst of them
# also meet the target, identically degraded pairs target this fraction of the FMR on average, or the route's fraction
# if that is smaller.
DEGRADED_FMR_FRACTION = 1 / 6


def calibrate_route(
    scorers: Sequence[Scorer],
    mirrored: bool,
    trials: Trials,
    fmr: float,
    fmr_fraction: float,
    minimum_offsets: MinimumOffsets,
    seed: int,
    embeddings: tuple[list[Array], list[Array]] | None = None,
) -> PreparedRoute:
    """Return the route of `scorers`, calibrated on `trials` and prepared for scoring them.

    `mirrored` adds the flipped crop. The route may use `fmr_fraction` of the target `fmr`. Its threshold offsets for
    poor quality are at least `minimum_offsets`. `seed` seeds the sampling of pairs. `embeddings` replaces the scorers'
    embeddings of the probes and of the templates. A scorer whose fusion weight is zero is omitted from the route.
    """
    descriptors = trials.features.descriptors
    probe_embeddings, template_embeddings = embeddings or (
        compute_embeddings(scorers, mirrored, descriptors, None),
        compute_embeddings(scorers, mirrored, descriptors, trials.templates),
    )
    # The last column of an embedding is its cohort mean.
    cohort_means = np.hstack(
        [[matrix[:, -1] for matrix in probe_embeddings], [matrix[:, -1] for matrix in template_embeddings]]
    )
    basis = build_basis(*np.quantile(cohort_means, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], axis=1))
    probe_inputs, template_inputs = trials.calibration_inputs
    probes = add_covariates(probe_embeddings, probe_inputs, basis)
    templates = add_covariates(template_embeddings, template_inputs, basis)

    def score_tile(probe_rows: Array, template_rows: Array) -> tuple[Array, Array]:
        scores = np.array(compute_scores(scorers, probes[probe_rows], templates[template_rows]))
        tail_starts = np.quantile(scores.reshape(len(scores), -1)[:, ::7], 1 - UPPER_TAIL_FRACTION, axis=1)
        return scores, np.logical_or.reduce(scores > tail_starts[:, None, None])

    def get_covariates(pairs: Pairs) -> CovariatePairs:
        subject_count = len(np.unique(trials.subject_ids[pairs.probes]))
        return CovariatePairs(
            probes.covariates[pairs.probes], templates.covariates[pairs.templates], pairs.weights, subject_count
        )

    pairs = sample_pairs(trials, score_tile, seed, SAMPLED_PAIR_COUNT)
    pairs = pairs[trials.get_comparable_mask(pairs.probes, pairs.templates)]
    min_estimable_fmr = MIN_FALSE_MATCH_COUNT / pairs.weights[~pairs.genuine].sum()
    target_fmr = min(UPPER_TAIL_FRACTION, max(fmr, min_estimable_fmr))
    fusion_weights = _fit_fusion_weights(pairs, trials, target_fmr, seed)
    if not fusion_weights.all():
        weighted_scorers = list(compress(scorers, fusion_weights))
        return calibrate_route(weighted_scorers, mirrored, trials, fmr, fmr_fraction, minimum_offsets, seed)

    pairs = replace(pairs, values=fusion_weights[None] @ pairs.values)
    degraded_target_fmr = target_fmr * min(DEGRADED_FMR_FRACTION, fmr_fraction)
    calibration = _fit_calibration(
        pairs, get_covariates, trials, target_fmr, degraded_target_fmr, minimum_offsets, seed
    )
    return PreparedRoute(Route(scorers, mirrored, basis, fusion_weights, calibration), probes, templates)


def _fit_calibration(
    pairs: Pairs,
    get_covariates: Callable[[Pairs], CovariatePairs],
    trials: Trials,
    target_fmr: float,
    degraded_target_fmr: float,
    minimum_offsets: MinimumOffsets,
    seed: int,
) -> Calibration:
    """Fit the scale, the location and the log-odds, in that order.

    `degraded_target_fmr` applies to identically degraded pairs, and `target_fmr` to all others.
    """
    undegraded = pairs[~pairs.genuine & trials.get_undegraded_mask(pairs.probes, pairs.templates)]
    scale = estimate_impostor_scale(undegraded.values[0], undegraded.weights)

    impostors = _sample_for_location(pairs[~pairs.genuine], trials, seed)
    baselines = _compute_source_thresholds(undegraded, trials, target_fmr)[trials.source_ids[impostors.probes]]
    both_degraded = trials.degraded[trials.first_rows[impostors.templates]]
    target_fmrs = np.where(both_degraded, degraded_target_fmr, target_fmr)
    location = _fit_location(
        (impostors.values[0] - baselines) / scale, get_covariates(impostors), target_fmrs, minimum_offsets
    )

    def compute_z_scores(subset: Pairs) -> Array:
        return subset.values[0] / scale - get_covariates(subset).predict_impostor_scores(location)

    # The intercept puts the median undegraded impostor at a z-score of zero.
    location[0, 0] = compute_weighted_quantile(compute_z_scores(undegraded), undegraded.weights, 0.5)
    traffic = _sample_like_production(pairs, trials, seed)
    odds, slope_coefficients = fitting.fit_log_odds(compute_z_scores(traffic), traffic.genuine, get_covariates(traffic))
    return Calibration(*(np.array(values, np.float32) for values in (scale, location, odds, slope_coefficients)))


def _fit_location(
    scores: Array, covariates: CovariatePairs, target_fmrs: Array, minimum_offsets: MinimumOffsets
) -> Array:
    """Return the location matrix, whose quality block is symmetric and bounded below by `minimum_offsets`."""
    covariate_count = covariates.probes.shape[1]
    lower_bounds = np.zeros((covariate_count, covariate_count))
    lower_bounds[QUALITY_COVARIATES, QUALITY_COVARIATES] = minimum_offsets.location
    # A poor photo is not similar to a good one, so only the interactions of probe and template quality are free.
    upper_bounds = np.full(lower_bounds.shape, np.inf)
    upper_bounds[0, QUALITY_COVARIATES] = lower_bounds[0, QUALITY_COVARIATES]
    upper_bounds[QUALITY_COVARIATES, 0] = lower_bounds[QUALITY_COVARIATES, 0]
    location = fitting.fit_location(scores, covariates, target_fmrs, lower_bounds, upper_bounds)
    # It hardly matters whether the probe or the template is the poorer one, so symmetrizing halves the variance.
    quality_block = location[QUALITY_COVARIATES, QUALITY_COVARIATES]
    location[QUALITY_COVARIATES, QUALITY_COVARIATES] = (quality_block + quality_block.T) / 2
    return location


def _fit_fusion_weights(pairs: Pairs, trials: Trials, target_fmr: float, seed: int) -> Array:
    if len(pairs.values) == 1:
        return np.ones(1, np.float32)
    pairs = pairs[pairs.genuine | trials.get_undegraded_mask(pairs.probes, pairs.templates)]
    pairs = _sample_like_production(pairs, trials, seed)
    source_ids = trials.source_ids[pairs.probes]
    return fitting.fit_fusion(pairs.values, pairs.genuine, pairs.weights, source_ids, target_fmr).astype(np.float32)


def _compute_source_thresholds(undegraded: Pairs, trials: Trials, target_fmr: float) -> Array:
    """Return, for each source, the score that `target_fmr` of its `undegraded` impostor pairs exceed.

    Scores are measured relative to these, so that differences between cameras are not attributed to quality. The
    highest threshold is clipped to the second highest: if that source has poor photos, the fit can then raise the
    threshold for poor photos alone.
    """
    source_ids = trials.source_ids[undegraded.probes]
    thresholds = np.full(len(trials.subject_counts_by_source), np.inf)
    for source_id in np.unique(source_ids):
        source_pairs = undegraded[source_ids == source_id]
        thresholds[source_id] = compute_weighted_quantile(source_pairs.values[0], source_pairs.weights, 1 - target_fmr)
    highest_two = np.sort(thresholds[np.isfinite(thresholds)])[-2:]
    return np.minimum(thresholds, highest_two[0])


def _sample_for_location(impostors: Pairs, trials: Trials, seed: int) -> Pairs:
    """Subsample `impostors`, balanced over sources. Undegraded pairs outweigh those with one or two degraded photos."""
    is_template_degraded = trials.degraded[trials.first_rows[impostors.templates]]
    degraded_counts = trials.degraded[impostors.probes].astype(int) + is_template_degraded
    source_ids = trials.source_ids[impostors.probes]
    # The tail of a small source is estimated less precisely, so that source gets somewhat less weight.
    source_weights = trials.subject_counts_by_source[source_ids] ** 0.25
    cell_totals = np.where(degraded_counts, 1, UNDEGRADED_WEIGHT) * source_weights
    impostors = _normalize_cell_weights(impostors, 3 * source_ids + degraded_counts, cell_totals)
    importance = _compute_tail_importance(impostors) * np.where(degraded_counts == 2, UNDEGRADED_WEIGHT, 1)
    return impostors.subsample_pairs(MAX_FITTED_PAIRS, seed, importance)


def _sample_like_production(pairs: Pairs, trials: Trials, seed: int) -> Pairs:
    """Subsample `pairs`, weighted like production traffic, with equal totals for genuine and impostor pairs."""
    # From a source without genuine pairs, the fit would learn that the quality of its photos implies an impostor.
    source_ids = trials.source_ids[pairs.probes]
    pairs = pairs[np.isin(source_ids, source_ids[pairs.genuine])]
    multipliers = np.where(trials.get_undegraded_mask(pairs.probes, pairs.templates), UNDEGRADED_WEIGHT, 1)
    pairs = _normalize_cell_weights(pairs.replace_weights(pairs.weights * multipliers), pairs.genuine.astype(int), 1)
    importance = np.where(pairs.genuine, 4, _compute_tail_importance(pairs))
    return pairs.subsample_pairs(MAX_FITTED_PAIRS, seed, importance)


def _normalize_cell_weights(pairs: Pairs, cell_ids: Array, cell_totals: Array | float) -> Pairs:
    """Scale the weights so that each cell sums to its total. `cell_ids` and `cell_totals` have one value per pair."""
    return pairs.replace_weights(pairs.weights / np.bincount(cell_ids, pairs.weights)[cell_ids] * cell_totals)


def _compute_tail_importance(pairs: Pairs) -> Array:
    """Return each pair's sampling importance: 1, or 6 above the 90th impostor percentile, or 36 above the 99th."""
    scores = pairs.values.mean(axis=0)
    impostor_weights = pairs.weights * ~pairs.genuine
    edges = [compute_weighted_quantile(scores, impostor_weights, quantile) for quantile in (0.9, 0.99)]
    return 6.0 ** np.searchsorted(edges, scores)

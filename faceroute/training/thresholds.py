"""Fit the acceptance thresholds of every route on the calibration subjects.

The target FMR must hold separately in each stratum: a source, a quality band, a group, or degraded photos.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.calibration.fitting import MIN_ERROR_COUNT, TRIALS_PER_PAIR, estimate_safety_margin, fit_thresholds
from faceroute.calibration.intervals import ZERO_ERROR_UPPER_BOUND, SubjectBootstrap
from faceroute.quality.vector import MEASURES
from faceroute.selector.cascade import RATES, RouteThresholds, build_cascade_plan, look_up_threshold
from faceroute.training.adapted_routes import CrossFittedScorer
from faceroute.training.config import Config
from faceroute.training.scoring import MIN_RETAINED_Z_SCORE, Pairs, PreparedRoutes, score_trials
from faceroute.training.trials import Trials

BANDED_MEASURES = ("pose", "entropy", "contrast", "sharpness", "noise", "exposure", "face_size", "evenness")
BAND_QUANTILES = (0, 0.1, 0.5, 0.9, 1)
# The FMR may be these multiples of the target on degraded photos, and within one group.
DEGRADED_FMR_MULTIPLIER = 1.5
GROUP_FMR_MULTIPLIER = 2.0
#: With this many sources, the safety margin for an unseen source is estimated by leaving out one source at a time.
MIN_SOURCES_FOR_MARGIN = 3
CONFIDENCE = 0.95
# With that many sources, the threshold suits the worst source and adds a margin for a worse one. That is already an
# upper bound, so each source needs less confidence, and the narrower strata use their point estimates.
MULTI_SOURCE_CONFIDENCE = 0.875
POINT_ESTIMATE_CONFIDENCE = 0.5
# If each photo is labelled as a distinct subject, the few duplicate subjects count as false matches. They concentrate
# within groups, and would make up much of a group's tail at a low FMR.
MIN_ERROR_COUNT_WITH_DUPLICATES = 100
#: A smaller difference between true accept rates is treated as sampling noise.
MIN_ACCEPT_RATE_DIFFERENCE = 0.003
#: The bounds on the fraction of the FMR that the adapted routes get together, beside inherited networks.
MIN_ADAPTED_FMR_FRACTION = 0.3
MAX_ADAPTED_FMR_FRACTION = 0.7


@dataclass(frozen=True)
class Stratum:
    """A subset of the pairs in which the FMR is bounded separately."""

    name: str
    #: A mask over the trials' rows.
    probes: Array
    #: A mask over the trials' templates.
    templates: Array
    #: The FMR must stay below this multiple of the target, with `confidence`.
    fmr_multiplier: float = 1.0
    confidence: float = CONFIDENCE
    #: The expected number of false matches that is statistically sufficient to estimate a threshold.
    min_error_count: int = MIN_ERROR_COUNT
    #: The source, if the stratum is the undegraded traffic of one source.
    source: str | None = None


class ThresholdCurve(NamedTuple):
    """The result of `fit_threshold_curve`."""

    #: For each of `RATES`, the minimum z-score at which every stratum meets its bound.
    thresholds: Array
    #: The margin for an unseen source that `thresholds` include, in standard deviations.
    safety_margin: float


def compute_quality_bands(quality: Array) -> Iterator[tuple[str, Array]]:
    """Yield the name and the row mask of each band of the rows x measures matrix `quality`.

    Each of `BANDED_MEASURES` has four bands: its lowest and highest deciles, and the two halves of the remainder.
    """
    for measure in BANDED_MEASURES:
        values = quality[:, MEASURES.index(measure)]
        for low, high in pairwise(np.quantile(values, BAND_QUANTILES)):
            yield f"{measure} {low:.3g} to {high:.3g}", (low <= values) & (values <= high)


def _iterate_strata(trials: Trials) -> Iterator[Stratum]:
    """Yield every stratum of `trials`. The first is all undegraded photos."""
    clean = ~trials.degraded
    clean_templates = clean[trials.first_rows]
    sources = trials.features.get_column("source")
    groups = trials.features.get_column("group")
    within_group = _get_within_group_mask(trials, sources, groups)
    # If all subjects are compared only within their group, even the widest stratum is within-group traffic.
    general = within_group if within_group.all() else ~within_group
    source_names = np.unique(sources).tolist()
    has_many_sources = len(source_names) >= MIN_SOURCES_FOR_MARGIN
    source_confidence = MULTI_SOURCE_CONFIDENCE if has_many_sources else CONFIDENCE
    confidence = POINT_ESTIMATE_CONFIDENCE if has_many_sources else CONFIDENCE

    yield Stratum("all", clean & general, clean_templates)
    yield Stratum("degraded probe", ~clean & general, clean_templates, DEGRADED_FMR_MULTIPLIER, confidence)
    yield Stratum("both degraded", ~clean & general, ~clean_templates, DEGRADED_FMR_MULTIPLIER, confidence)
    size_masks = {"one photo": trials.template_sizes == 1, "several photos": trials.template_sizes > 1}
    for source in source_names:
        in_source = sources == source
        multiplier = GROUP_FMR_MULTIPLIER if within_group[in_source].all() else 1.0
        for size_name, size_mask in size_masks.items():
            name = f"{source}, {size_name}"
            templates = clean_templates & size_mask
            yield Stratum(name, in_source & clean, templates, multiplier, source_confidence, source=source)
    for name, band in compute_quality_bands(trials.features.quality):
        yield Stratum(name, general & band, clean_templates, confidence=confidence)
    for group in np.unique(groups[groups != ""]):
        members = clean & (groups == group)
        has_one_photo_per_subject = len(np.unique(trials.subject_ids[members])) == members.sum()
        min_error_count = MIN_ERROR_COUNT_WITH_DUPLICATES if has_one_photo_per_subject else MIN_ERROR_COUNT
        yield Stratum(
            str(group), members, members[trials.first_rows], GROUP_FMR_MULTIPLIER, min_error_count=min_error_count
        )


def _get_within_group_mask(trials: Trials, sources: Array, groups: Array) -> Array:
    """Return which rows are compared only within their group, although their source has several groups."""
    mask = np.zeros(len(trials.features), bool)
    for rows, _ in trials.blocks:
        if not trials.degraded[rows].all():
            block_groups = set(groups[rows])
            source_groups = set(groups[sources == sources[rows[0]]])
            mask[rows] = len(block_groups) == 1 and len(source_groups) > 1
    return mask


def fit_threshold_curve(
    trials: Trials, pairs: Pairs, config: Config, safety_margin: float = 0, base: Array | None = None
) -> ThresholdCurve:
    """Return the threshold at each of `RATES` for the `pairs` of `trials`, whose `values[0]` is the z-score.

    The thresholds include `safety_margin` standard deviations, or a margin that is estimated at `config.fmr` if there
    are enough sources. Given a `base` curve, they are never below it and no margin is estimated.

    If a stratum has too few comparisons to estimate its threshold at some FMR, we reuse its offset from the overall
    threshold at the lowest FMR that it has enough comparisons for.
    """
    # For degraded photos the FMR is per attempt, so a retake counts as a rejection. Otherwise it is per scored pair.
    is_comparable = trials.get_comparable_mask(pairs.probes, pairs.templates)
    is_counted = ~pairs.genuine & (is_comparable | ~trials.get_undegraded_mask(pairs.probes, pairs.templates))
    impostors = replace(pairs, values=np.where(is_comparable, pairs.values[:1], np.float32(-np.inf)))[is_counted]
    bootstrap = SubjectBootstrap(trials.subject_count, config.seed)
    probe_subjects = trials.subject_ids[impostors.probes]
    reference_subjects = trials.subject_ids[trials.first_rows[impostors.templates]]

    overall = base
    curves = []
    source_curves: dict[str, Array] = {}
    for stratum in _iterate_strata(trials):
        rows = np.flatnonzero(stratum.probes[impostors.probes] & stratum.templates[impostors.templates])
        weights = impostors.weights[rows]
        max_fmrs = RATES * stratum.fmr_multiplier
        subjects = (probe_subjects[rows], reference_subjects[rows])
        curve = fit_thresholds(impostors.values[0, rows], subjects, weights, max_fmrs, stratum.confidence, bootstrap)
        if overall is None:
            is_supported = _count_independent_trials(trials, impostors) * RATES >= ZERO_ERROR_UPPER_BOUND
            overall = np.where(is_supported, curve, np.inf)
        is_estimable = (weights.sum() * max_fmrs >= stratum.min_error_count) & np.isfinite(curve + overall)
        if not is_estimable.any():
            continue
        last_index = np.flatnonzero(is_estimable)[-1]
        curve = np.where(is_estimable, curve, overall + curve[last_index] - overall[last_index])
        curves.append(curve)
        if stratum.source is not None:
            source_curves[stratum.source] = np.maximum(curve, source_curves.get(stratum.source, -np.inf))
    assert overall is not None

    source_thresholds = [look_up_threshold(curve, config.fmr) for curve in source_curves.values()]
    finite_thresholds = [threshold for threshold in source_thresholds if threshold < math.inf]
    if base is None and len(finite_thresholds) >= MIN_SOURCES_FOR_MARGIN:
        safety_margin = estimate_safety_margin(finite_thresholds)
    curves += [curve + safety_margin for curve in (overall, *source_curves.values())]
    return ThresholdCurve(np.maximum.accumulate(np.max(curves, axis=0)), safety_margin)


def _count_independent_trials(trials: Trials, impostors: Pairs) -> float:
    """Return an upper bound on the number of independent impostor trials, summed over the sources."""
    undegraded = impostors[trials.get_undegraded_mask(impostors.probes, impostors.templates)]
    subject_counts = trials.subject_counts_by_source
    comparison_counts = np.bincount(trials.source_ids[undegraded.probes], undegraded.weights, len(subject_counts))
    return float(np.minimum(subject_counts * (subject_counts - 1) * TRIALS_PER_PAIR, comparison_counts).sum())


def fit_route_thresholds(
    trials: Trials,
    prepared: PreparedRoutes,
    config: Config,
    base: Bundle | None,
    inherited: list[str],
    safety_margin: float,
) -> tuple[dict[str, RouteThresholds], float]:
    """Return the acceptance thresholds of the `prepared` routes on `trials`, and the safety margin that they include.

    The thresholds of an `inherited` route can only increase from those of `base`, which already include a margin. The
    other routes get `safety_margin` standard deviations, unless `trials` has enough sources to estimate the margin. If
    no route is inherited, the most accurate route comes last. Raise `UnsupportedRate` if no route supports
    `config.fmr`.
    """
    # A bootstrap cannot account for similar subjects outside the sample, and a smaller sample omits more of them. One
    # standard error of a mean over the subjects allows for that.
    safety_margin = safety_margin + 1 / math.sqrt(trials.subject_count)
    applied_margin = safety_margin
    thresholds = {}
    accept_rates = {}
    for name, route in config.routes.items():
        pairs = score_trials(trials, {name: prepared[name]}, {name: MIN_RETAINED_Z_SCORE}, config.seed).pairs
        if base and name in inherited:
            curve = fit_threshold_curve(trials, pairs, config, base=base.thresholds[name].thresholds).thresholds
            subject_count = base.thresholds[name].subject_count
        else:
            curve, applied_margin = fit_threshold_curve(trials, pairs, config, safety_margin)
            subject_count = trials.subject_count
        thresholds[name] = RouteThresholds(curve, -math.inf, route.fmr_share, subject_count)
        accept_rates[name] = _compute_true_accept_rate(trials, pairs, thresholds[name].get_threshold(config.fmr))
    # This raises `UnsupportedRate` before the joint thresholds are fitted.
    build_cascade_plan(thresholds, config.fmr)

    if base and inherited:
        thresholds = _combine_with_inherited(thresholds, trials, prepared, config, base, inherited, safety_margin)
        return thresholds, applied_margin
    best_name = max(accept_rates, key=lambda name: accept_rates[name])
    last_name = list(thresholds)[-1]
    if accept_rates[best_name] > accept_rates[last_name] + MIN_ACCEPT_RATE_DIFFERENCE:
        thresholds[best_name] = thresholds.pop(best_name)  # Moves it to the end.
    return _fit_joint_thresholds(thresholds, trials, prepared, config, safety_margin, accept_rates[best_name])


def _compute_true_accept_rate(trials: Trials, pairs: Pairs, threshold: float) -> float:
    is_counted = pairs.genuine & trials.get_undegraded_mask(pairs.probes, pairs.templates)
    return float(np.mean(pairs.values[0, is_counted] >= threshold))


def _combine_with_inherited(
    thresholds: dict[str, RouteThresholds],
    trials: Trials,
    prepared: PreparedRoutes,
    config: Config,
    base: Bundle,
    inherited: list[str],
    safety_margin: float,
) -> dict[str, RouteThresholds]:
    """Add joint thresholds if the last route is `inherited` and all other routes are inherited or adapted."""
    fitted = {name: route for name, route in thresholds.items() if name not in inherited}
    all_adapted = all(isinstance(prepared[name].route.scorers[0], CrossFittedScorer) for name in fitted)
    if list(thresholds)[-1] in fitted or not all_adapted:
        # These routes have no calibration subjects in common, so each stays within its fraction of the FMR.
        return thresholds
    tightened = _tighten_joint_thresholds(
        {name: thresholds[name] for name in inherited}, base.thresholds, trials, prepared, config
    )
    min_fitted_cost = min((base.estimate_cost([name]) for name in fitted), default=math.inf)
    min_inherited_cost = min(base.estimate_cost([name]) for name in inherited)
    if min_fitted_cost < min_inherited_cost:
        fitted, _ = _fit_joint_thresholds(fitted, trials, prepared, config, safety_margin)
        return thresholds | _divide_fmr_budget(fitted, tightened)
    return thresholds | tightened


def _divide_fmr_budget(
    adapted: Mapping[str, RouteThresholds], inherited: Mapping[str, RouteThresholds]
) -> dict[str, RouteThresholds]:
    """Divide each FMR between two groups of routes that have separate joint thresholds.

    At an FMR where either group does not support its fraction, `inherited` keeps the whole budget.
    """
    requested_fraction = sum(route.fmr_fraction for route in adapted.values())
    adapted_fraction = float(np.clip(requested_fraction, MIN_ADAPTED_FMR_FRACTION, MAX_ADAPTED_FMR_FRACTION))
    thresholds = {**adapted, **inherited}
    divided_curves = {}
    for name, route in thresholds.items():
        fraction = 1 - adapted_fraction if name in inherited else adapted_fraction
        divided_curves[name] = np.array([look_up_threshold(route.joint, rate * fraction) for rate in RATES])
    is_supported = np.isfinite(divided_curves[list(adapted)[-1]] + divided_curves[list(inherited)[-1]])
    for name, route in thresholds.items():
        undivided_curve = route.joint if name in inherited else np.inf
        thresholds[name] = replace(route, joint=np.where(is_supported, divided_curves[name], undivided_curve))
    return thresholds


def _fit_joint_thresholds(
    thresholds: dict[str, RouteThresholds],
    trials: Trials,
    prepared: PreparedRoutes,
    config: Config,
    safety_margin: float,
    best_single_accept_rate: float = 0,
) -> tuple[dict[str, RouteThresholds], float]:
    """Return `thresholds` with joint thresholds, and the safety margin that those include.

    The offsets between the routes follow from their FMR fractions, and one common shift is fitted. If the joint true
    accept rate is below `best_single_accept_rate`, the earlier routes get smaller fractions.
    """
    *early_names, last_name = thresholds
    last_threshold = thresholds[last_name].get_threshold(config.fmr)
    if last_threshold == math.inf:
        return thresholds, safety_margin
    for scale in (1, 1 / 4, 0):
        offsets = {}
        for name in early_names:
            route = thresholds[name]
            offsets[name] = route.get_threshold(scale * config.fmr * route.fmr_fraction) - last_threshold
        offsets[last_name] = 0
        pairs = _score_maximum_over_routes(trials, prepared, offsets, config.seed)
        joint = fit_threshold_curve(trials, pairs, config, safety_margin)
        accept_rate = _compute_true_accept_rate(trials, pairs, look_up_threshold(joint.thresholds, config.fmr))
        if accept_rate >= best_single_accept_rate - MIN_ACCEPT_RATE_DIFFERENCE:
            break
    with_joint = {name: replace(route, joint=joint.thresholds + offsets[name]) for name, route in thresholds.items()}
    return with_joint, joint.safety_margin


def _tighten_joint_thresholds(
    thresholds: dict[str, RouteThresholds],
    base: Mapping[str, RouteThresholds],
    trials: Trials,
    prepared: PreparedRoutes,
    config: Config,
) -> dict[str, RouteThresholds]:
    """Return `thresholds` with the joint thresholds of `base`, increased as far as `trials` require."""
    base_curve = base[list(thresholds)[-1]].joint
    if base_curve[0] == math.inf:
        return thresholds
    offsets = {name: float(base[name].joint[0] - base_curve[0]) for name in thresholds}
    pairs = _score_maximum_over_routes(trials, prepared, offsets, config.seed)
    curve = fit_threshold_curve(trials, pairs, config, base=base_curve).thresholds
    # Adding the increase to each base threshold ensures that rounding never lowers one.
    increase = np.subtract(curve, base_curve, out=np.zeros(len(curve)), where=np.isfinite(base_curve))
    return {name: replace(route, joint=base[name].joint + increase) for name, route in thresholds.items()}


def _score_maximum_over_routes(
    trials: Trials, prepared: PreparedRoutes, offsets: Mapping[str, float], seed: int
) -> Pairs:
    """Return pairs whose value is the maximum, over the routes in `offsets`, of the z-score minus the offset."""
    retained_z_scores = {name: MIN_RETAINED_Z_SCORE + offset for name, offset in offsets.items()}
    scored = score_trials(trials, {name: prepared[name] for name in offsets}, retained_z_scores, seed)
    maximum = np.max([scored.get_evidence(name).z_score - offset for name, offset in offsets.items()], axis=0)
    return replace(scored.pairs, values=maximum[None])

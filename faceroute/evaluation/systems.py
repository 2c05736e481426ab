"""Decide scored attempts with the selector, with each route alone and with the baselines, and compute their metrics."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.calibration.intervals import Rate, SubjectBootstrap
from faceroute.calibration.model import LLR_LIMIT, RECOGNISABILITY_INPUT
from faceroute.errors import UnsupportedRate
from faceroute.evaluation.metrics import (
    balance_class_weights,
    compute_bootstrap_rate,
    compute_cllr,
    compute_fold_accuracy,
    compute_weighted_mean,
)
from faceroute.evaluation.protocols import Attempts
from faceroute.quality.vector import RECOGNISABILITY_COLUMN, YAW_COLUMN
from faceroute.selector.cascade import Cascade
from faceroute.selector.decision import Outcome, decide_outcomes

# The system names are keys of `evaluate --json`.
SELECTOR_SYSTEM = "selector"
QUALITY_INDEPENDENT_SYSTEM = "blind to quality"
FIXED_RANGES_SYSTEM = "fixed ranges"
ORACLE_SYSTEM = "oracle"
#: A dataset column with more distinct values is not treated as a grouping.
MAX_GROUP_COUNT = 50


def format_single_route_name(route: str) -> str:
    """Return the name of the system that uses only `route`."""
    return f"{route} alone"


@dataclass(frozen=True)
class Decisions:
    """One value per pair of some attempts. `matched` respects the quality gate, and `llr` ignores it."""

    matched: Array
    retake: Array
    llr: Array
    #: The index, among the bundle's routes, of the route that decided the pair.
    decided_by: Array
    milliseconds: Array


def decide_attempts(bundle: Bundle, attempts: Attempts, cascade: Cascade) -> Decisions:
    """Return the decisions that a verifier with `bundle` and `cascade` would make on `attempts`."""
    runs = list(attempts.scored.run_cascade(cascade))
    llr = np.concatenate([run.llr for run in runs])
    quality = attempts.features.quality
    _, template_inputs = attempts.scored.trials.calibration_inputs
    outcomes = decide_outcomes(
        bundle.gate,
        z_score=np.concatenate([run.z_score for run in runs]),
        threshold=np.concatenate([run.threshold for run in runs]),
        llr=llr,
        probe_recognisability=quality[attempts.pairs.probes, RECOGNISABILITY_COLUMN],
        probe_yaw=quality[attempts.pairs.probes, YAW_COLUMN],
        reference_recognisability=template_inputs[attempts.pairs.templates, RECOGNISABILITY_INPUT],
    )
    bundle_indices = np.array([list(bundle.routes).index(route) for route in cascade.plan.routes])
    return Decisions(
        matched=attempts.usable & (outcomes == Outcome.MATCH),
        retake=~attempts.usable | (outcomes == Outcome.INCONCLUSIVE),
        llr=np.where(attempts.has_faces, llr, -LLR_LIMIT),
        decided_by=bundle_indices[np.concatenate([run.route_index for run in runs])],
        milliseconds=_estimate_milliseconds(
            bundle, attempts, cascade, np.concatenate([run.route_mask for run in runs])
        ),
    )


def _estimate_milliseconds(bundle: Bundle, attempts: Attempts, cascade: Cascade, route_masks: Array) -> Array:
    """Return the latency of each pair. `route_masks` is pairs x the cascade's routes, and marks those that ran."""
    costs = attempts.costs or bundle.costs
    routes = np.array(cascade.plan.routes)
    # The cost is computed once for each distinct set of routes, which is encoded as a bit field.
    bit_fields = route_masks @ 2 ** np.arange(len(routes))
    _, first_indices, set_indices = np.unique(bit_fields, return_index=True, return_inverse=True)
    set_costs = [costs.sum_route_costs(routes[mask].tolist(), bundle.views) for mask in route_masks[first_indices]]
    treatment_costs = [costs.treatments.get(name, 0) for name in bundle.treatments]
    photo_costs = attempts.features.treatment_attempt_counts @ treatment_costs
    return costs.face + photo_costs[attempts.pairs.probes] + np.array(set_costs)[set_indices]


def decide_with_baselines(bundle: Bundle, attempts: Attempts, fmr: float) -> dict[str, Decisions]:
    """Return the decisions of each baseline of `bundle` on `attempts` at the target `fmr`, by system name.

    The baselines are each route alone, the quality-independent cascade, the config's fixed ranges and the oracle. A
    route or a set of ranges that does not support `fmr` is omitted.
    """
    baselines = {}
    for route in bundle.routes:
        with suppress(UnsupportedRate):
            cascade = bundle.build_cascade(fmr, route)
            baselines[format_single_route_name(route)] = decide_attempts(bundle, attempts, cascade)
    single_route_decisions = list(baselines.values())
    cascade = replace(bundle, forest=bundle.forest.make_quality_independent()).build_cascade(fmr)
    baselines[QUALITY_INDEPENDENT_SYSTEM] = decide_attempts(bundle, attempts, cascade)
    if bundle.config["selector"]["ranges"]:
        with suppress(UnsupportedRate):
            baselines[FIXED_RANGES_SYSTEM] = decide_attempts(bundle, attempts, bundle.build_ranges_cascade(fmr))
    baselines[ORACLE_SYSTEM] = _decide_as_oracle(single_route_decisions, attempts.pairs.genuine)
    return baselines


def _decide_as_oracle(candidates: list[Decisions], genuine: Array) -> Decisions:
    """For each pair, select the cheapest of the `candidates` with the lowest penalty against the labels `genuine`.

    A wrong decision has a penalty of 2, and an LLR of the wrong sign a penalty of 1.
    """
    penalties = np.array([2 * (route.matched != genuine) + ((route.llr > 0) != genuine) for route in candidates])
    costs = np.array([route.milliseconds for route in candidates])
    best_indices = (penalties * (costs.max() + 1) + costs).argmin(axis=0)
    selected = {}
    for field in fields(Decisions):
        values = np.array([getattr(route, field.name) for route in candidates])
        selected[field.name] = values[best_indices, np.arange(len(genuine))]
    return Decisions(**selected)


@dataclass(frozen=True)
class RouteMetrics:
    """The metrics of the attempts that one route decided. The field names are keys of `evaluate --json`.

    Values over both classes weight genuine and impostor attempts equally.
    """

    #: The fractions of all, of genuine and of impostor attempts that the route decided.
    share: float
    genuine_share: float
    impostor_share: float
    #: The fraction of its decisions that were correct.
    accuracy: float | None
    milliseconds: float | None


@dataclass(frozen=True)
class SystemMetrics:
    """The metrics of one system. The field names are keys of `evaluate --json`. None means that there is no data."""

    #: Among the impostor attempts that were scored.
    fmr: Rate
    #: Among all genuine attempts. A retake counts as a rejection.
    fnmr: Rate
    #: The fractions of genuine and of impostor attempts that resulted in a retake.
    genuine_retakes: float | None
    impostor_retakes: float | None
    #: For listed pairs, the mean accuracy of the final LLR over the folds, without the quality gate.
    accuracy: float | None
    cllr: float | None
    #: The mean total cost of the steps that ran, with genuine and impostor attempts weighted equally.
    milliseconds: float | None
    routes: dict[str, RouteMetrics]


def compute_metrics(attempts: Attempts, decisions: Decisions, mask: Array | None = None) -> SystemMetrics:
    """Return the metrics of `decisions` over all pairs of `attempts`, or over those in `mask`."""
    pairs = attempts.pairs
    trials = attempts.scored.trials
    bootstrap = SubjectBootstrap(trials.subject_count)

    def compute_rate(errors: Array, subset: Array) -> Rate:
        probe_subjects = trials.subject_ids[pairs.probes[subset]]
        reference_subjects = trials.subject_ids[attempts.reference_rows[subset]]
        return compute_bootstrap_rate(
            errors[subset], probe_subjects, reference_subjects, pairs.weights[subset], bootstrap
        )

    selected = np.ones(len(pairs), bool) if mask is None else mask
    scored = selected & attempts.usable
    with_faces = selected & attempts.has_faces
    genuine = pairs.genuine[scored]
    weights = balance_class_weights(genuine, pairs.weights[scored])
    is_correct = decisions.matched[scored] == genuine
    milliseconds = decisions.milliseconds[scored]
    routes = {}
    for index, name in enumerate(attempts.scored.routes):
        by_route = decisions.decided_by[scored] == index
        routes[name] = RouteMetrics(
            share=compute_weighted_mean(by_route, weights) or 0.0,
            genuine_share=compute_weighted_mean(by_route, weights * genuine) or 0.0,
            impostor_share=compute_weighted_mean(by_route, weights * ~genuine) or 0.0,
            accuracy=compute_weighted_mean(is_correct, weights * by_route),
            milliseconds=compute_weighted_mean(milliseconds, weights * by_route),
        )
    fold_accuracy = None
    if attempts.folds is not None and mask is None:
        fold_accuracy = compute_fold_accuracy(decisions.llr, pairs.genuine, attempts.folds)
    return SystemMetrics(
        fmr=compute_rate(decisions.matched, scored & ~pairs.genuine),
        fnmr=compute_rate(~decisions.matched, selected & pairs.genuine),
        genuine_retakes=compute_weighted_mean(decisions.retake, pairs.weights * (selected & pairs.genuine)),
        impostor_retakes=compute_weighted_mean(decisions.retake, pairs.weights * (selected & ~pairs.genuine)),
        accuracy=fold_accuracy,
        cllr=compute_cllr(decisions.llr[with_faces], pairs.genuine[with_faces], pairs.weights[with_faces]),
        milliseconds=compute_weighted_mean(milliseconds, weights),
        routes=routes,
    )


def compute_group_metrics(attempts: Attempts, decisions: Decisions) -> dict[str, dict[str, SystemMetrics]]:
    """Return the metrics of `decisions` on `attempts` by dataset column and then by non-empty value.

    If the column is an attribute of subjects, a group has the pairs whose probe and reference are both in it. If it is
    an attribute of photos, such as the camera, a group has the pairs whose probe is in it, because the references may
    all be in another group.
    """
    trials = attempts.scored.trials
    labels = [dict(sample.labels, source=sample.source) for sample in attempts.features.samples]
    metrics_by_column = {}
    for column in dict.fromkeys(name for row in labels for name in row):
        values, group_ids = np.unique([row.get(column, "") for row in labels], return_inverse=True)
        if len(values) > MAX_GROUP_COUNT or not any(values):
            continue
        probe_groups = group_ids[attempts.pairs.probes]
        varies_within_subject = len(np.unique(trials.subject_ids * len(values) + group_ids)) > trials.subject_count
        is_counted = varies_within_subject | (probe_groups == group_ids[attempts.reference_rows])
        metrics_by_column[column] = {
            str(value): compute_metrics(attempts, decisions, is_counted & (probe_groups == group_id))
            for group_id, value in enumerate(values)
            if value
        }
    return metrics_by_column

"""Fit the LLR thresholds below which a route rejects without escalating."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from faceroute.bundle.model import Bundle
from faceroute.calibration.fitting import MIN_LLR, compute_weighted_quantile
from faceroute.calibration.model import soft_clip_llr
from faceroute.selector.cascade import Plan, RouteThresholds, build_cascade_plan
from faceroute.selector.model import is_easy
from faceroute.training.config import Config
from faceroute.training.scoring import ScoredTrials

# With fewer subjects who have genuine pairs, the sample probably lacks the rare hard genuine attempts.
MIN_SUBJECTS_FOR_EMPIRICAL_THRESHOLD = 150
# The multiple of the miss budget that applies to all genuine pairs together, degraded ones included.
DEGRADED_BUDGET_MULTIPLIER = 10
# The multiple of the miss budget that may end with a negative LLR where the last route's LLR is positive.
WRONG_SIGN_BUDGET_MULTIPLIER = 2
# However few genuine pairs score lower, a rejection stays this many z-score units below the last route's threshold.
MIN_REJECTION_GAP = 1.0


def fit_rejection_thresholds(
    thresholds: Mapping[str, RouteThresholds],
    genuine: ScoredTrials,
    config: Config,
    base: Bundle | None,
    inherited: list[str],
) -> dict[str, RouteThresholds]:
    """Return `thresholds` with two rejection LLRs per route: one for all comparisons, and one for easy comparisons.

    A route may reject `config.miss_budget` of the `genuine` pairs although the last route would accept them. If there
    are few subjects, the LLRs of an `inherited` route are also bounded by those of `base`.
    """
    plan = build_cascade_plan(thresholds, config.fmr)
    budget = config.miss_budget
    pairs = genuine.pairs
    easy_mask = is_easy(genuine.trials.build_selector_inputs(pairs.probes, pairs.templates))
    easy_genuine = replace(genuine, pairs=pairs[easy_mask])
    # With a calibrated LLR, the fraction of genuine attempts below log10(budget) is less than the budget.
    theoretical_bound = soft_clip_llr(np.log10(np.array(budget)), MIN_LLR).item()

    result = {}
    for name, route in thresholds.items():
        if not config.routes[name].rejects or route.get_threshold(config.fmr * route.fmr_fraction) == math.inf:
            result[name] = replace(route, reject_llr=-math.inf, easy_reject_llr=-math.inf)
            continue
        bound = theoretical_bound
        easy_bound = theoretical_bound
        if base and name in inherited and base.config["routes"][name]["rejects"]:
            shift = math.log10(budget / base.config["miss_budget"]) / 2
            bound = base.thresholds[name].reject_llr + shift
            easy_bound = base.thresholds[name].easy_reject_llr + shift
        result[name] = replace(
            route,
            reject_llr=_fit_rejection_llr(genuine, name, plan, budget, bound),
            easy_reject_llr=_fit_rejection_llr(easy_genuine, name, plan, budget, easy_bound),
        )
    return result


def _fit_rejection_llr(
    genuine: ScoredTrials, route: str, plan: Plan, budget: float, small_sample_bound: float
) -> float:
    """Return the empirical rejection LLR, limited to `small_sample_bound` if `genuine` has too few subjects."""
    empirical_llr = _compute_empirical_llr(genuine, route, plan, budget)
    subject_count = len(np.unique(genuine.trials.subject_ids[genuine.pairs.probes]))
    if subject_count >= MIN_SUBJECTS_FOR_EMPIRICAL_THRESHOLD:
        return empirical_llr
    return min(small_sample_bound, empirical_llr)


def _compute_empirical_llr(genuine: ScoredTrials, route: str, plan: Plan, budget: float) -> float:
    """Return the highest LLR that meets `budget` on each source's undegraded pairs, and a multiple of it on all."""
    pairs = genuine.pairs
    if not len(pairs):
        return math.inf
    evidence = genuine.get_evidence(route)
    last_evidence = genuine.get_evidence(plan.routes[-1])
    sources = genuine.trials.features.get_column("source")[pairs.probes]
    undegraded = genuine.trials.get_undegraded_mask(pairs.probes, pairs.templates)

    # Each subset of the pairs and each type of loss is a mask with a multiplier of the budget.
    subsets = [(np.ones(len(pairs), bool), DEGRADED_BUDGET_MULTIPLIER)]
    subsets += [(undegraded & (sources == source), 1) for source in set(sources[undegraded])]
    losses = [
        (last_evidence.z_score >= plan.accept[-1], 1),
        ((last_evidence.llr > 0) & (evidence.llr <= 0), WRONG_SIGN_BUDGET_MULTIPLIER),
    ]
    bounds = []
    for in_subset, subset_multiplier in subsets:
        for is_loss, loss_multiplier in losses:
            llrs = np.where(is_loss, evidence.llr, np.inf)[in_subset]
            max_fraction = min(1, loss_multiplier * subset_multiplier * budget)
            bounds.append(compute_weighted_quantile(llrs, pairs.weights[in_subset], max_fraction))
    llrs_near_threshold = evidence.llr[evidence.z_score >= plan.accept[-1] - MIN_REJECTION_GAP]
    bounds.append(float(llrs_near_threshold.min(initial=math.inf)))
    return min(bounds) - 1e-4

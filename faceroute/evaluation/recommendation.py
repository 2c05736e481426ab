"""Compare a newly trained bundle with the current one on the held-out subjects, for `faceroute train`."""

import math
from dataclasses import dataclass, replace

from faceroute.bundle.model import Bundle
from faceroute.errors import Error
from faceroute.evaluation import tables
from faceroute.evaluation.evaluate import Evaluation, evaluate_bundle
from faceroute.evaluation.systems import SystemMetrics
from faceroute.training.progress import Progress
from faceroute.training.timing import time_verifiers
from faceroute.training.train import TrainingResult
from faceroute.verifier import Verifier

MISS_BUDGETS = (1e-4, 1e-3, 1e-2, 5e-2)
# Smaller differences in latency and in false reject rate are within the measurement noise of a small sample.
MAX_LATENCY_RATIO = 0.9
MAX_FALSE_REJECT_INCREASE = 0.002
# With fewer attempts, the 95% interval extends above 15% even if there are no errors.
MIN_GENUINE_ATTEMPTS = 20
INCONCLUSIVE_MESSAGE = (
    "Not recommended yet: the held-out subjects gave too few comparisons to judge it. "
    "Run `faceroute evaluate` on other subjects, with each bundle."
)


@dataclass(frozen=True)
class Review:
    """The result of `review_training`. A table is empty if its evaluation failed."""

    #: The new bundle's errors and latency at several miss budgets.
    curve: tables.Table
    #: The errors and latency of the current bundle and of the new one.
    comparison: tables.Table
    recommended: bool
    #: The recommendation with its reason.
    verdict: str


def build_route_table(bundle: Bundle) -> tables.Table:
    """Return each route of `bundle` with its training data, the decisions that it can make, and its milliseconds."""
    plan = bundle.build_cascade(bundle.fmr).plan
    accept_thresholds = dict(zip(plan.routes, plan.accept, strict=True))
    reject_thresholds = dict(zip(plan.routes, plan.reject, strict=True))
    rows = [["Route", "Fitted on", "Can", "ms"]]
    for name in bundle.routes:
        decisions = []
        if accept_thresholds.get(name, math.inf) < math.inf:
            decisions.append("accept")
        if reject_thresholds.get(name, -math.inf) > -math.inf:
            decisions.append("reject")
        capability = " or ".join(decisions) or "only escalate: too few trials"
        training_data = "the base bundle's photos" if name in bundle.provenance["inherited"] else "your photos"
        rows.append([name, training_data, capability, f"{bundle.estimate_cost([name]):.1f}"])
    return rows


def review_training(training: TrainingResult, new: Bundle, current: Bundle, progress: Progress) -> Review:
    """Evaluate the bundles `new` and `current` on the held-out subjects of `training`, reporting to `progress`.

    If an evaluation fails, the review gives the cause and does not recommend `new`.
    """
    held_out = training.split["held_out"]
    try:
        evaluation = evaluate_bundle(new, held_out, progress=progress)
    except Error as error:
        return Review([], [], False, f"Not recommended yet: evaluation on the held-out subjects failed ({error}).")
    features = evaluation.attempts.features
    progress.print_skipped(features.unreadable)
    curve = _build_budget_table(training, evaluation)
    try:
        current_metrics = evaluate_bundle(current, held_out, fmr=new.fmr, progress=progress).metrics
    except Error as error:
        return Review(curve, [], False, f"The current bundle could not be compared with it ({error}).")

    # Latencies that are measured minutes apart vary with the machine's load, so both bundles are timed interleaved.
    verifiers = [Verifier(current, new.fmr), Verifier(new, new.fmr)]
    current_milliseconds, new_milliseconds = time_verifiers(verifiers, features)
    current_metrics = replace(current_metrics, milliseconds=current_milliseconds)
    new_metrics = replace(evaluation.metrics, milliseconds=new_milliseconds)
    comparison = [
        ["Bundle", *tables.ERROR_HEADINGS],
        ["current", *tables.format_error_rates(current_metrics)],
        ["new", *tables.format_error_rates(new_metrics)],
    ]
    return Review(curve, comparison, *recommend_bundle(new_metrics, current_metrics, new.fmr))


def _build_budget_table(training: TrainingResult, evaluation: Evaluation) -> tables.Table:
    written_budget = evaluation.bundle.config["miss_budget"]
    rows = [["--miss-budget", *tables.ERROR_HEADINGS, tables.ROUTE_FRACTIONS_HEADING]]
    for budget in sorted({*MISS_BUDGETS, written_budget}):
        if budget == written_budget:
            label = f"{budget:g} (written)"
            metrics = evaluation.metrics
        else:
            label = f"{budget:g}"
            metrics = replace(evaluation, bundle=training.build_bundle(budget)).metrics
        rows.append([label, *tables.format_error_rates(metrics), tables.format_route_fractions(metrics)])
    return rows


def recommend_bundle(new: SystemMetrics, current: SystemMetrics, fmr: float) -> tuple[bool, str]:
    """Return whether to replace the bundle with the metrics `current` by that with `new`, and a sentence on why.

    The criteria are, in order, false matches against the target `fmr`, false rejects, and latency.
    """
    if new.fmr.rate is None or new.fnmr.rate is None or current.fnmr.rate is None:
        return False, INCONCLUSIVE_MESSAGE
    if new.fmr.rate > max(fmr, current.fmr.rate or 0):
        return False, "Keep the current bundle: the new one exceeds the target false-match rate on held-out subjects."
    if (current.fmr.low or 0) > fmr:
        return True, "Recommended: the current bundle exceeds the target false-match rate, and the new one does better."
    if new.fnmr.total < MIN_GENUINE_ATTEMPTS:
        return False, INCONCLUSIVE_MESSAGE
    if new.fnmr.rate > current.fnmr.rate + MAX_FALSE_REJECT_INCREASE:
        return False, "Keep the current bundle: the new one rejects more genuine attempts."
    if (new.fnmr.high or 0) < current.fnmr.rate:
        return True, "Recommended: it rejects fewer genuine attempts."
    if (new.milliseconds or 0) < MAX_LATENCY_RATIO * (current.milliseconds or 0):
        return True, "Recommended: it is as accurate on these subjects, and faster."
    return False, "Keep the current bundle: the new one is no better on these subjects."

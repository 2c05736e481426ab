"""Summarize the ledger: the traffic, time and accuracy of each route and each treatment."""

import json
import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from faceroute.calibration.intervals import Rate, compute_wilson_interval
from faceroute.storage.ledger import Ledger
from faceroute.storage.repository import Repository
from faceroute.storage.repository.ledger import DecisionTotals, TrafficRow

INTERVAL_COUNT = 40
MIN_PERIOD_SECONDS = 60
#: Without `since`, a summary covers this many of the latest rows, which bounds its running time.
DEFAULT_ROW_COUNT = 100_000


@dataclass(frozen=True)
class RouteSummary:
    """The verifications that one route decided."""

    route: str
    decisions: int
    matches: int
    #: The fraction of all decisions other than retakes.
    share: float
    #: The mean time of the whole decision, including the steps before this route.
    milliseconds: float | None
    #: These three rates count only decisions with a ground-truth label.
    accuracy: Rate
    fmr: Rate
    fnmr: Rate
    #: The agreement with the strongest route on rechecks. Both can be wrong, so it is not an accuracy.
    agreement: Rate
    #: The reason for the route's suspension, if it is suspended.
    suspended: str | None


@dataclass(frozen=True)
class TreatmentSummary:
    """The verifications in which one treatment was applied."""

    treatment: str
    decisions: int
    matches: int
    #: The fraction of all decisions. A decision may have several treatments, or none.
    share: float
    #: The mean time of the whole decision.
    milliseconds: float
    #: It counts only decisions with a ground-truth label.
    accuracy: Rate


@dataclass(frozen=True)
class Summary:
    """The decisions of one period."""

    decisions: int
    retakes: int
    routes: list[RouteSummary]
    treatments: list[TreatmentSummary]
    #: The period, in Unix seconds.
    since: float
    until: float
    #: The number of identifications with each decision. The fields above do not count identifications.
    identifications: dict[str, int]
    #: For each of the period's equal intervals, the number of decisions by route, "retake" and "identification".
    traffic: list[dict[str, int]]


def summarize_ledger(ledger: Ledger, bundle: str | None = None, since: float | None = None) -> Summary:
    """Summarize the decisions in `ledger` of the bundle with the fingerprint `bundle`, or by default of all bundles.

    The period starts at `since`, in Unix seconds, or by default covers the latest `DEFAULT_ROW_COUNT` rows.
    """
    ledger.flush()
    with ledger.database.begin_snapshot(long_running=True) as repository:
        if since is None:
            since = _find_default_start(repository)
        until = time.time()
        since = min(until - MIN_PERIOD_SECONDS, since)
        traffic_rows = repository.count_traffic(bundle, since, (until - since) / INTERVAL_COUNT)
        totals = repository.aggregate_decisions(bundle, since)

    totals_by_route = defaultdict[str, list[DecisionTotals]](list)
    totals_by_treatment = defaultdict[str, list[DecisionTotals]](list)
    for row in totals:
        if row.route is not None:
            totals_by_route[row.route].append(row)
        for treatment in json.loads(row.treatments):
            totals_by_treatment[treatment].append(row)
    decision_count = sum(row.decision_count for row in totals)
    retake_count = sum(row.decision_count for row in totals if row.route is None)
    suspensions = ledger.get_suspensions(bundle)
    routes = [
        _summarize_route(name, totals_by_route[name], decision_count - retake_count, suspensions.get(name))
        for name in sorted({*totals_by_route, *suspensions})
    ]
    return Summary(
        decisions=decision_count,
        retakes=retake_count,
        routes=sorted(routes, key=lambda route: route.milliseconds or math.inf),
        treatments=[
            _summarize_treatment(name, totals_by_treatment[name], decision_count)
            for name in sorted(totals_by_treatment)
        ],
        since=since,
        until=until,
        identifications=_count_identifications(traffic_rows),
        traffic=_group_traffic(traffic_rows),
    )


def _find_default_start(repository: Repository) -> float:
    start = repository.find_time_from_end(DEFAULT_ROW_COUNT - 1)
    if start is None:
        start = repository.find_earliest_time()
    return math.inf if start is None else start


def _count_identifications(rows: list[TrafficRow]) -> dict[str, int]:
    return {
        decision: sum(row.decision_count for row in rows if row.is_identification and row.decision == decision)
        for decision in ("identified", "unknown", "retake")
    }


def _group_traffic(rows: list[TrafficRow]) -> list[dict[str, int]]:
    intervals = [Counter[str]() for _ in range(INTERVAL_COUNT)]
    for row in rows:
        name = "identification" if row.is_identification else row.route or "retake"
        intervals[min(INTERVAL_COUNT - 1, max(0, row.interval_index))][name] += row.decision_count
    return [dict(interval) for interval in intervals]


def _sum_totals(rows: list[DecisionTotals]) -> DecisionTotals:
    sums = {name: sum(getattr(row, name) for row in rows) for name in DecisionTotals._fields[2:]}
    return DecisionTotals(None, "[]", **sums)


def _summarize_route(name: str, rows: list[DecisionTotals], routed_count: int, suspension: str | None) -> RouteSummary:
    totals = _sum_totals(rows)
    return RouteSummary(
        route=name,
        decisions=totals.decision_count,
        matches=totals.match_count,
        share=totals.decision_count / max(1, routed_count),
        milliseconds=totals.milliseconds / totals.decision_count if rows else None,
        accuracy=_compute_accuracy(totals),
        fmr=compute_wilson_interval(totals.false_match_count, totals.impostor_count),
        fnmr=compute_wilson_interval(totals.false_reject_count, totals.genuine_count),
        agreement=compute_wilson_interval(totals.agreement_count, totals.recheck_count),
        suspended=suspension,
    )


def _summarize_treatment(name: str, rows: list[DecisionTotals], decision_count: int) -> TreatmentSummary:
    totals = _sum_totals(rows)
    return TreatmentSummary(
        treatment=name,
        decisions=totals.decision_count,
        matches=totals.match_count,
        share=totals.decision_count / decision_count,
        milliseconds=totals.milliseconds / totals.decision_count,
        accuracy=_compute_accuracy(totals),
    )


def _compute_accuracy(totals: DecisionTotals) -> Rate:
    labelled_count = totals.genuine_count + totals.impostor_count
    error_count = totals.false_reject_count + totals.false_match_count
    return compute_wilson_interval(labelled_count - error_count, labelled_count)

"""Search for a face among all subjects.

The index gives a candidate list. A route scores each candidate's template, and the threshold depends on the scores of
the runners-up. The decision rule of verification is then applied with that threshold.

Several ids can show one face. They count as one identity, so that they do not hide each other.
"""

import math
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from faceroute.bundle.model import Bundle
from faceroute.calibration.adaptation import DUPLICATE_FMR
from faceroute.calibration.model import LLR_LIMIT
from faceroute.errors import DamagedSubject
from faceroute.gallery.index import Index
from faceroute.gallery.store import Store, SubjectRecord
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.template import stack_features
from faceroute.selector.cascade import RATES, RouteThresholds
from faceroute.selector.decision import Outcome, decide_outcomes
from faceroute.storage.repository import Repository
from faceroute.storage.repository.subjects import LinkRow

#: A search takes the next of these sizes while duplicates leave its candidate list without a runner-up.
CANDIDATE_LIST_SIZES = (8, 32, 256)
#: The best identity is compared with the one at this index, which tolerates three unrecognised duplicates.
RUNNER_UP_RANK = 4
#: With fewer identities the runners-up carry little information, and only the bundle's thresholds apply.
MIN_RANKED_IDENTITIES = 20
#: The z-score's increase for a ten times stricter rate in a normal tail at 1e-5. Further out, it is smaller.
MIN_THRESHOLD_SLOPE = 0.5


class ScoredSubject(NamedTuple):
    """A candidate, with one route's evidence for the probe against their template."""

    z_score: float
    llr: float
    #: That of the template.
    recognisability: float
    record: SubjectRecord

    @property
    def row_id(self) -> int:
        return self.record.row.row_id


@dataclass(frozen=True)
class SearchResult:
    """What one route found. The default is that of a probe that was not searched for."""

    #: The candidates who match, the best first.
    matches: list[ScoredSubject] = field(default_factory=list)
    #: The number of subjects that the search covered.
    subject_count: int = 0
    #: Whether the threshold is for a stricter rate than the bundle has measured.
    is_extrapolated: bool = False
    route: str | None = None
    #: The highest LLR of any candidate.
    best_llr: float = -LLR_LIMIT
    #: The row ids of the suspended subjects whom the probe matches, the best first.
    suspended_matches: tuple[int, ...] = ()
    #: The row ids of the suspended subjects who are linked to one of `matches`.
    suspended_links: tuple[int, ...] = ()
    #: Whether a suspended candidate reaches the loosest threshold, so that the strongest route must decide.
    resembles_suspended: bool = False


@dataclass(frozen=True)
class Searcher:
    """Searches the subjects of `store`. Its methods raise `ConcurrentChange` unless `bundle` is the active one."""

    store: Store
    index: Index

    def score_candidates(
        self, repository: Repository, bundle: Bundle, route_name: str, probe: Probe, limit: int
    ) -> tuple[list[ScoredSubject], int]:
        """Return up to `limit` subjects who are nearest to `probe`, the best first, and the number searched."""
        row_ids, subject_count = self.index.find_nearest(repository, bundle, route_name, probe, limit)
        records = []
        templates = []
        for record in self.store.decrypt_subjects(repository.list_subjects(row_ids, "template")):
            with suppress(DamagedSubject):
                template = record.decrypt_template(bundle)
                if template:
                    records.append(record)
                    templates.append(template.impute_recognisability(probe.recognisability))
        if not records:
            return [], subject_count
        route = bundle.routes[route_name]
        references = stack_features(bundle, templates, route_name)
        evidence = route.compute_evidence(probe.get_route_features(route), references)
        recognisabilities = [template.recognisability for template in templates]
        scored = map(ScoredSubject, evidence.z_score[0].tolist(), evidence.llr[0].tolist(), recognisabilities, records)
        candidates = [candidate for candidate in scored if math.isfinite(candidate.z_score)]
        return sorted(candidates, key=lambda candidate: -candidate.z_score), subject_count

    def search_route(
        self, repository: Repository, bundle: Bundle, route_name: str, probe: Probe, rate: float
    ) -> SearchResult:
        """Search for a usable `probe` with one route. `rate` is the probability that an impostor matches anyone."""
        thresholds = bundle.thresholds[route_name]
        links: list[LinkRow] = []
        for size in CANDIDATE_LIST_SIZES:
            candidates, subject_count = self.score_candidates(repository, bundle, route_name, probe, size)
            may_match = bool(candidates) and candidates[0].z_score >= compute_search_threshold(thresholds, rate)
            if may_match:
                links = repository.list_links([scored.row_id for scored in candidates if scored.record.row.has_links])
            identities = _group_by_identity(candidates, links)
            rank = _get_runner_up_rank(identities, thresholds, rate)
            if not may_match or rank < len(identities) or subject_count <= size:
                break
        comparison_rate, threshold = _compute_threshold(identities, rank, thresholds, rate, subject_count)
        matches = _select_matches(bundle, probe, candidates, threshold)

        matched_row_ids = {match.row_id for match in matches}
        suspended_links = {
            link.other_row_id for link in links if link.is_other_suspended and link.subject_row_id in matched_row_ids
        }
        suspended = [candidate for candidate in candidates if candidate.record.row.is_suspended]
        suspended_matches = []
        if suspended and suspended[0].z_score >= compute_search_threshold(thresholds, rate):
            # A suspended subject also matches if a search among the suspended ones alone would find them. That needs
            # less evidence than naming someone does, and bars at most the fraction `rate` of the other subjects.
            suspended_rate = rate / max(1, repository.count_suspended_subjects())
            suspended_threshold = min(threshold, compute_search_threshold(thresholds, suspended_rate))
            suspended_matches = _select_matches(bundle, probe, suspended, suspended_threshold)
        return SearchResult(
            matches=matches,
            subject_count=subject_count,
            is_extrapolated=thresholds.get_threshold(comparison_rate) == math.inf,
            route=route_name,
            best_llr=max((candidate.llr for candidate in candidates), default=-LLR_LIMIT),
            suspended_matches=tuple(match.row_id for match in suspended_matches),
            suspended_links=tuple(sorted(suspended_links)),
            resembles_suspended=any(
                candidate.z_score >= compute_search_threshold(thresholds, RATES[0]) for candidate in suspended
            ),
        )


def compute_search_threshold(thresholds: RouteThresholds, rate: float) -> float:
    """Return the z-score for the FMR `rate`. Past the strictest measured rate, it follows an exponential tail."""
    measured_threshold = thresholds.get_threshold(rate)
    if measured_threshold < math.inf:
        return measured_threshold
    if not rate:
        return math.inf
    strictest_rate = thresholds.strictest_rate
    return thresholds.get_threshold(strictest_rate) + _compute_slope(thresholds) * math.log10(strictest_rate / rate)


def compute_min_gap(thresholds: RouteThresholds, rate: float, subject_count: int, rank: int = RUNNER_UP_RANK) -> float:
    """Return the z-score gap from an impostor's best candidate to the one at `rank`, exceeded in `rate` of searches.

    A probe or a camera that makes all `subject_count` subjects similar raises both scores, and leaves the gap alone.
    The result is the larger of two models. Near the mean, z-scores are normal, and the gap narrows as the gallery
    grows. Far out, their tail is exponential with the slope that calibration measured, and the gap is constant.
    """
    if not rate:
        return math.inf
    quantile = NormalDist().inv_cdf
    normal_gap = quantile((rank + 0.5) / subject_count) - quantile(max(rate / subject_count, sys.float_info.min))
    return max(normal_gap, _compute_slope(thresholds) * math.log10(rank / rate))


def _compute_slope(thresholds: RouteThresholds) -> float:
    """Return the threshold's increase for each ten times stricter rate."""
    increase = thresholds.get_threshold(thresholds.strictest_rate) - thresholds.get_threshold(RATES[0])
    return max(MIN_THRESHOLD_SLOPE, increase / max(1, math.log10(RATES[0] / thresholds.strictest_rate)))


def _select_matches(
    bundle: Bundle, probe: Probe, candidates: list[ScoredSubject], threshold: float
) -> list[ScoredSubject]:
    """Return those of `candidates` that the decision rule accepts at `threshold`."""
    assert probe.quality
    outcomes = decide_outcomes(
        bundle.gate,
        z_score=np.array([candidate.z_score for candidate in candidates]),
        threshold=threshold,
        llr=np.array([candidate.llr for candidate in candidates]),
        probe_recognisability=probe.recognisability,
        probe_yaw=probe.quality.yaw,
        reference_recognisability=np.array([candidate.recognisability for candidate in candidates]),
    )
    return [
        candidate for candidate, outcome in zip(candidates, outcomes.tolist(), strict=True) if outcome == Outcome.MATCH
    ]


def _group_by_identity(candidates: list[ScoredSubject], links: list[LinkRow]) -> list[list[ScoredSubject]]:
    """Group `candidates`, which are sorted best first. Each joins the best group that holds an id it is linked to."""
    linked_row_ids = defaultdict[int, list[int]](list)
    for link in links:
        linked_row_ids[link.subject_row_id].append(link.other_row_id)
    groups: list[list[ScoredSubject]] = []
    group_indices: dict[int, int] = {}
    for candidate in candidates:
        linked_groups = [
            group_indices[row_id] for row_id in linked_row_ids[candidate.row_id] if row_id in group_indices
        ]
        group_index = min(linked_groups, default=len(groups))
        if not linked_groups:
            groups.append([])
        groups[group_index].append(candidate)
        group_indices[candidate.row_id] = group_index
    return groups


def _get_runner_up_rank(identities: list[list[ScoredSubject]], thresholds: RouteThresholds, rate: float) -> int:
    """Return the index of the runner-up in `identities`. It may be past the end.

    Two identities that both clearly match the probe are duplicates without a link, as earlier releases left them. The
    runner-up is then counted from the last identity that reaches the threshold for `rate`.
    """
    z_scores = [group[0].z_score for group in identities]
    if len(z_scores) < 2 or z_scores[1] < compute_search_threshold(thresholds, DUPLICATE_FMR):
        return RUNNER_UP_RANK
    min_z_score = compute_search_threshold(thresholds, max(rate, DUPLICATE_FMR))
    return RUNNER_UP_RANK + sum(z_score >= min_z_score for z_score in z_scores[1:])


def _compute_threshold(
    identities: list[list[ScoredSubject]], rank: int, thresholds: RouteThresholds, rate: float, subject_count: int
) -> tuple[float, float]:
    """Return the FMR that one comparison must keep, and the z-score that a candidate must reach."""
    divided_rate = rate / max(1, subject_count)
    if len(identities) <= RUNNER_UP_RANK:
        return divided_rate, compute_search_threshold(thresholds, divided_rate)
    # The runners-up show how many ids an identity typically has in this gallery.
    ids_per_identity = sum(map(len, identities[1:])) / (len(identities) - 1)
    identity_count = 1 + round((subject_count - len(identities[0])) / ids_per_identity)
    if identity_count < MIN_RANKED_IDENTITIES:
        return divided_rate, compute_search_threshold(thresholds, divided_rate)
    # Unlinked duplicates could instead be a subgroup that resembles the probe, which the gap then does not measure.
    comparison_rate = rate if rank == RUNNER_UP_RANK else divided_rate
    rank = min(rank, len(identities) - 1)
    # An identity can give a false match with each of its ids.
    identity_rate = rate * identity_count / subject_count
    gap_threshold = identities[rank][0].z_score + compute_min_gap(thresholds, identity_rate, identity_count, rank)
    return comparison_rate, max(compute_search_threshold(thresholds, comparison_rate), gap_threshold)

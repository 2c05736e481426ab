"""Evaluate a bundle on a dataset."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from faceroute.bundle.model import Bundle
from faceroute.cluster import limit_to_one_thread
from faceroute.datasets.pairs import ListedPair
from faceroute.datasets.photos import Sample
from faceroute.datasets.score_source import ScoreSource
from faceroute.datasets.split import count_subjects
from faceroute.errors import InvalidDataset
from faceroute.evaluation.findings import Verdict, assess_target_fmr, find_label_errors, format_photo_name
from faceroute.evaluation.protocols import Attempts, build_enrolment_trials, score_all_pairs, score_listed_pairs
from faceroute.evaluation.systems import (
    SELECTOR_SYSTEM,
    Decisions,
    SystemMetrics,
    compute_group_metrics,
    compute_metrics,
    decide_attempts,
    decide_with_baselines,
    format_single_route_name,
)
from faceroute.evaluation.treatments import TreatmentMetrics, compute_treatment_metrics, extract_treatment_baselines
from faceroute.pipeline.extractor import Extractor
from faceroute.training.features import Features, extract_sample_features
from faceroute.training.progress import SILENT_PROGRESS, Progress
from faceroute.training.scoring import IMPOSTOR_SAMPLE_SIZE
from faceroute.training.timing import measure_costs

MAX_EXHAUSTIVE_PAIRS = 10_000_000


@dataclass(frozen=True)
class Evaluation:
    """The decisions and metrics of `bundle` on `attempts` at the target `fmr`, each computed on first access."""

    bundle: Bundle
    attempts: Attempts
    fmr: float
    #: The route to evaluate instead of the selector.
    route: str | None = None
    #: Returns the attempts of each treatment baseline by name. It is called lazily, because it reads photos.
    score_treatment_baselines: Callable[[], dict[str, Attempts]] = dict

    @property
    def name(self) -> str:
        """The evaluated system's key in `systems`."""
        return format_single_route_name(self.route) if self.route else SELECTOR_SYSTEM

    @cached_property
    def decisions(self) -> Decisions:
        return decide_attempts(self.bundle, self.attempts, self.bundle.build_cascade(self.fmr, self.route))

    @cached_property
    def metrics(self) -> SystemMetrics:
        return compute_metrics(self.attempts, self.decisions)

    @cached_property
    def systems(self) -> dict[str, SystemMetrics]:
        """The metrics of the evaluated system and of every baseline, by name."""
        systems = {self.name: self.metrics}
        for name, decisions in decide_with_baselines(self.bundle, self.attempts, self.fmr).items():
            systems[name] = compute_metrics(self.attempts, decisions)
        cascade = self.bundle.build_cascade(self.fmr, self.route)
        for name, attempts in self.score_treatment_baselines().items():
            systems[name] = compute_metrics(attempts, decide_attempts(self.bundle, attempts, cascade))
        return systems

    @cached_property
    def treatments(self) -> dict[str, TreatmentMetrics]:
        return compute_treatment_metrics(self.bundle, self.attempts, self.decisions)

    @property
    def subject_count(self) -> int:
        return count_subjects(self.attempts.features.samples)

    @cached_property
    def verdict(self) -> Verdict:
        return assess_target_fmr(self.metrics, self.fmr, self.subject_count)

    @cached_property
    def label_errors(self) -> list[str]:
        """One sentence for each probable label error."""
        return find_label_errors(self.attempts, self.decisions)

    @cached_property
    def groups(self) -> dict[str, dict[str, SystemMetrics]]:
        """The metrics by dataset column and then by value."""
        return compute_group_metrics(self.attempts, self.decisions)

    @property
    def score_source(self) -> ScoreSource:
        """The bundle and the route, or the cascade, that produced `build_score_rows`."""
        return ScoreSource(self.bundle.fingerprint, self.route, None if self.route else self.fmr)

    def build_score_rows(self) -> Iterator[tuple[str, ...]]:
        """Yield each pair's row for `write_scores`. The score is the final LLR, or NaN if the pair is not usable."""
        attempts = self.attempts
        names = [(sample.subject_id, format_photo_name(sample)) for sample in attempts.features.samples]
        columns = (attempts.pairs.probes, attempts.reference_rows, attempts.usable, self.decisions.llr)
        for probe_row, reference_row, is_usable, llr in zip(*columns, strict=True):
            probe_subject, probe_name = names[probe_row]
            reference_subject, reference_name = names[reference_row]
            score = llr if is_usable else math.nan
            yield probe_name, probe_subject, probe_name, reference_name, reference_subject, f"{score:.5f}"

    def as_dict(self) -> dict[str, Any]:
        """Return the output of `evaluate --json`."""
        features = self.attempts.features
        return _serialize_metrics(self.metrics) | {
            "target_fmr": self.fmr,
            "verdict": self.verdict.kind,
            "likely_mislabelled": self.label_errors,
            "bundle": self.bundle.fingerprint,
            "photos": len(features),
            "retakes": int((~features.usable).sum()),
            "unreadable": features.unreadable,
            "treatments": {name: asdict(metrics) for name, metrics in self.treatments.items()},
            "systems": _serialize_named_metrics(self.systems),
            "groups": {column: _serialize_named_metrics(groups) for column, groups in self.groups.items()},
        }


@limit_to_one_thread
def evaluate_bundle(
    bundle: Bundle,
    samples: Sequence[Sample],
    pairs: Sequence[ListedPair] | None = None,
    *,
    fmr: float | None = None,
    route: str | None = None,
    enrolled: int | None = None,
    exhaustive: bool = False,
    progress: Progress = SILENT_PROGRESS,
) -> Evaluation:
    """Evaluate `bundle` on the listed `pairs` of `samples`, or else on `build_enrolment_trials` with `enrolled`.

    `fmr` defaults to the bundle's target, and `route` replaces the selector. With `exhaustive`, impostor pairs are
    not sampled. The bundle selects routes by its stored costs, as in production, but the reported latencies are
    measured on this machine. Raise `UnsupportedRate` if the bundle does not support `fmr`, and `InvalidDataset` if
    there is nothing to compare or there are too many pairs for `exhaustive`.
    """
    fmr = bundle.fmr if fmr is None else fmr
    bundle.build_cascade(fmr, route)  # This validates `fmr` and `route` before any photo is read.
    if pairs:
        listed_samples = {pair.probe for pair in pairs} | {pair.reference for pair in pairs}
        samples = [sample for sample in samples if sample in listed_samples]
    extractor = Extractor.from_bundle(bundle)
    features = extract_sample_features(samples, extractor, bundle.all_views, progress=progress)
    if not len(features):
        raise InvalidDataset(f"no photo could be read: {'; '.join(features.unreadable[:3])}")
    progress.print_message("Comparing")

    def score_features(table: Features) -> Attempts:
        if pairs:
            return score_listed_pairs(bundle, table, pairs)
        trials = build_enrolment_trials(table, enrolled)
        pair_count = len(table) * len(trials.templates)
        if exhaustive and pair_count > MAX_EXHAUSTIVE_PAIRS:
            raise InvalidDataset(
                f"scores can be exported for at most {MAX_EXHAUSTIVE_PAIRS:,} pairs, got {pair_count:,}; "
                "select a subset with --pairs"
            )
        return score_all_pairs(bundle, trials, fmr, MAX_EXHAUSTIVE_PAIRS if exhaustive else IMPOSTOR_SAMPLE_SIZE)

    attempts = score_features(features)
    if not len(attempts.pairs):
        raise InvalidDataset("there is nothing to compare: at least 2 different photos are required")
    costs = measure_costs(extractor, bundle.routes, features)

    @limit_to_one_thread
    def score_treatment_baselines() -> dict[str, Attempts]:
        return {
            name: replace(score_features(table), costs=costs)
            for name, table in extract_treatment_baselines(extractor, features, progress).items()
            if table.has_face.any()
        }

    return Evaluation(bundle, replace(attempts, costs=costs), fmr, route, score_treatment_baselines)


def _serialize_named_metrics(metrics_by_name: Mapping[str, SystemMetrics]) -> dict[str, dict[str, Any]]:
    return {name: _serialize_metrics(metrics) for name, metrics in metrics_by_name.items()}


def _serialize_metrics(metrics: SystemMetrics) -> dict[str, Any]:
    """Return `metrics` as a dict in which `fmr` and `fnmr` are numbers, with separate keys for intervals and counts."""
    serialized = asdict(metrics)
    for name, rate in (("fmr", metrics.fmr), ("fnmr", metrics.fnmr)):
        serialized[name] = rate.rate
        serialized[f"{name}_interval"] = [rate.low, rate.high]
        serialized[f"{name}_counts"] = [rate.count, rate.total]
    return serialized

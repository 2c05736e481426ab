"""The main findings of an evaluation: whether the target FMR is met, and which labels are probably wrong."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from faceroute.calibration.fitting import SAMPLE_SIZE_MARGIN, supports_target_fmr
from faceroute.calibration.intervals import compute_wilson_interval, format_percent
from faceroute.datasets.photos import Sample
from faceroute.evaluation.protocols import Attempts
from faceroute.evaluation.systems import Decisions, SystemMetrics
from faceroute.quality.vector import RECOGNISABILITY_COLUMN

# Beyond these LLRs, a label error is more probable than a recognition error.
MIN_SAME_SUBJECT_LLR = 4.0
MAX_DIFFERENT_SUBJECT_LLR = -1.5
MAX_LISTED_LABEL_ERRORS = 20


@dataclass(frozen=True)
class Verdict:
    """Whether the target FMR is met. `sentence` states the conclusion, and `detail` the measurements behind it."""

    kind: Literal["met", "missed", "unknown"]
    sentence: str
    detail: str


def assess_target_fmr(metrics: SystemMetrics, target_fmr: float, subject_count: int) -> Verdict:
    """Return whether `metrics`, measured on `subject_count` subjects, meet `target_fmr`.

    The target is met if the subjects support it and the whole 95% interval is at or below it. It is missed if the
    whole Wilson interval is above it. Otherwise the result is unknown.
    """
    fmr = metrics.fmr
    target = f"1 in {1 / target_fmr:,.0f}"
    detail = _format_error_counts(metrics, target_fmr)
    if (compute_wilson_interval(fmr.count, fmr.total).low or 0) > target_fmr:
        ratio = (fmr.rate or 0) / target_fmr
        return Verdict(
            "missed", f"Do not deploy yet: the false-match rate is {ratio:.1f} times the target of {target}.", detail
        )
    is_supported = supports_target_fmr(subject_count, target_fmr / SAMPLE_SIZE_MARGIN)
    if fmr.high is not None and fmr.high <= target_fmr and is_supported:
        return Verdict("met", f"The target false-match rate of {target} is met on these photos.", detail)
    return Verdict(
        "unknown", f"There are too few subjects to tell whether the target false-match rate of {target} is met.", detail
    )


def _format_error_counts(metrics: SystemMetrics, target_fmr: float) -> str:
    fmr = metrics.fmr
    text = f"{fmr.count:,} of {fmr.total:,} impostor attempts were accepted"
    if fmr.rate is not None and fmr.low is not None and fmr.high is not None:
        text += f", which gives a 95% interval of {format_percent(fmr.low)} to {format_percent(fmr.high)}"
        text += f"; the target is {format_percent(target_fmr)}"
    text += "."
    if metrics.fnmr.rate is not None:
        text += f" {format_percent(metrics.fnmr.rate)} of genuine attempts were rejected."
    return text


def find_label_errors(attempts: Attempts, decisions: Decisions) -> list[str]:
    """Return a sentence for each probable label error that the `decisions` on `attempts` reveal.

    These are two ids for one subject, and photos under the wrong id. Only clearly recognisable photos are considered.
    The sentences are values of `evaluate --json`.
    """
    pairs = attempts.pairs
    features = attempts.features
    samples = features.samples
    is_recognisable = features.gate.is_recognisable(features.quality[:, RECOGNISABILITY_COLUMN])
    is_reliable = attempts.usable & is_recognisable[pairs.probes] & is_recognisable[attempts.reference_rows]
    is_strong_non_match = is_reliable & pairs.genuine & (decisions.llr <= MAX_DIFFERENT_SUBJECT_LLR)
    is_strong_match = is_reliable & ~pairs.genuine & decisions.matched & (decisions.llr >= MIN_SAME_SUBJECT_LLR)

    mislabelled_rows = set(pairs.probes[is_strong_non_match].tolist())
    probable_subjects: dict[int, str] = {}
    duplicate_counts: Counter[tuple[str, ...]] = Counter()
    for pair_index in np.flatnonzero(is_strong_match):
        row = pairs.probes[pair_index]
        matched_subject = samples[attempts.reference_rows[pair_index]].subject_id
        if row in mislabelled_rows:
            probable_subjects[row] = matched_subject
        else:
            duplicate_counts[tuple(sorted((samples[row].subject_id, matched_subject)))] += 1

    sentences = [
        f"{first} and {second} seem to be one person." for (first, second), _ in duplicate_counts.most_common()
    ]
    for row in sorted(mislabelled_rows, key=lambda row: (row not in probable_subjects, row)):
        suffix = f", and looks like {probable_subjects[row]}" if row in probable_subjects else ""
        sentences.append(f"{format_photo_name(samples[row])} does not look like {samples[row].subject_id}{suffix}.")
    omitted_count = len(sentences) - MAX_LISTED_LABEL_ERRORS
    if omitted_count > 0:
        return [*sentences[:MAX_LISTED_LABEL_ERRORS], f"And {omitted_count:,} more."]
    return sentences


def format_photo_name(sample: Sample) -> str:
    """Return the last two components of the path of `sample`, such as "ada/1.jpg"."""
    return f"{sample.path.parent.name}/{sample.path.name}"

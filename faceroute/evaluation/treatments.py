"""Evaluate treatments: the frequency, accuracy and latency of each, and two baselines for the treatment policy."""

from dataclasses import dataclass, replace

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.evaluation.metrics import balance_class_weights, compute_weighted_mean
from faceroute.evaluation.protocols import Attempts
from faceroute.evaluation.systems import Decisions
from faceroute.pipeline.extractor import Extractor
from faceroute.quality.vector import RECOGNISABILITY_COLUMN
from faceroute.selector.treatments import SUFFICIENT_RECOGNISABILITY, ExpectedGainPolicy
from faceroute.training.features import Features, extract_sample_features
from faceroute.training.progress import Progress

# The system names are keys of `evaluate --json`.
NO_TREATMENTS_SYSTEM = "no treatments"
EVERY_TREATMENT_SYSTEM = "every treatment"


@dataclass(frozen=True)
class TreatmentMetrics:
    """The metrics of one treatment. The field names are keys of `evaluate --json`."""

    #: The fractions of all photos on which it was tried, and to which it was applied.
    tried: float
    applied: float
    #: The fraction of correct decisions among the attempts whose probe or reference it was applied to. Genuine and
    #: impostor attempts are weighted equally, and a retake is correct only for an impostor.
    accuracy: float | None
    #: The latency of one try.
    milliseconds: float | None


def compute_treatment_metrics(bundle: Bundle, attempts: Attempts, decisions: Decisions) -> dict[str, TreatmentMetrics]:
    """Return the metrics of each treatment of `bundle`, given the `decisions` on `attempts`."""
    pairs = attempts.pairs
    costs = attempts.costs or bundle.costs
    metrics = {}
    for column, name in enumerate(bundle.treatments):
        is_applied = attempts.features.treatments_applied[:, column]
        is_treated_pair = is_applied[pairs.probes] | is_applied[attempts.reference_rows]
        genuine = pairs.genuine[is_treated_pair]
        weights = balance_class_weights(genuine, pairs.weights[is_treated_pair])
        metrics[name] = TreatmentMetrics(
            tried=float(np.mean(attempts.features.treatment_attempt_counts[:, column] > 0)),
            applied=float(is_applied.mean()),
            accuracy=compute_weighted_mean(decisions.matched[is_treated_pair] == genuine, weights),
            milliseconds=costs.treatments.get(name),
        )
    return metrics


def extract_treatment_baselines(extractor: Extractor, features: Features, progress: Progress) -> dict[str, Features]:
    """Return `features` as `extractor` gives them with no treatments, and with every treatment tried on every photo.

    The result is keyed by system name, and is empty if `extractor` has no treatments. A photo of sufficient quality
    without treatment is not read again: it keeps its features, and only its cost changes.
    """
    if not extractor.treatment_policy:
        return {}

    def reextract_rows(mask: Array, policy: ExpectedGainPolicy | None, system_name: str) -> Features:
        updated = extract_sample_features(
            features.select_rows(mask).samples,
            extractor.replace_policy(policy),
            list(features.descriptors),
            progress=progress,
            task=f"Reading with {system_name}",
        )
        if not updated.has_face.any():
            return replace(features, has_face=features.has_face & ~mask, usable=features.usable & ~mask)
        if not policy:
            zeros = np.zeros((len(updated), len(extractor.treatments)))
            updated = replace(updated, treatments_applied=zeros > 0, treatment_attempt_counts=zeros)
        combined = Features.concatenate_tables([features, updated])
        last_rows = {sample: row for row, sample in enumerate(combined.samples)}
        return combined.select_rows(np.array([last_rows[sample] for sample in features.samples]))

    treated_or_faceless = features.treatments_applied.any(axis=1) | ~features.has_face
    low_quality = ~features.usable | (features.quality[:, RECOGNISABILITY_COLUMN] < SUFFICIENT_RECOGNISABILITY)
    exhaustive_policy = ExpectedGainPolicy(extractor.treatment_policy.specs, None)
    untreated = reextract_rows(treated_or_faceless, None, NO_TREATMENTS_SYSTEM)
    exhaustive = reextract_rows(treated_or_faceless | low_quality, exhaustive_policy, EVERY_TREATMENT_SYSTEM)
    no_attempts = np.zeros_like(features.treatment_attempt_counts)
    at_least_one_attempt = np.maximum(exhaustive.treatment_attempt_counts, 1)
    return {
        NO_TREATMENTS_SYSTEM: replace(untreated, treatment_attempt_counts=no_attempts),
        EVERY_TREATMENT_SYSTEM: replace(exhaustive, treatment_attempt_counts=at_least_one_attempt),
    }

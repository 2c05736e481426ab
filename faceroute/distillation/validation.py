"""Compare networks by raw cosine similarity, on subjects that are not in the student's training set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faceroute.arrays import Array
from faceroute.datasets.photos import Sample
from faceroute.errors import InvalidDataset
from faceroute.faces.tiny_network import TINY_WEIGHTS_PATH
from faceroute.parts import Spec
from faceroute.pipeline.extractor import Extractor, ExtractorConfig
from faceroute.recognizers.contracts import View, format_spec_key
from faceroute.training.features import extract_sample_features
from faceroute.training.progress import Progress

FMR = 1e-3
MIN_VALIDATION_SUBJECTS = 4
# All pairs are compared, so this limit bounds the memory.
MAX_VALIDATION_PHOTOS = 4000
# The two descriptors pad a tight crop differently, which alone can change the result by several percentage points.
SHIPPED_DESCRIPTORS: dict[str, Spec] = {
    "shipped, as tiny": {"part": "tiny"},
    "shipped, as arcface": {"part": "arcface", "file": str(TINY_WEIGHTS_PATH)},
}


@dataclass(frozen=True)
class ValidationResult:
    """The accuracy of one descriptor on the validation set."""

    #: The true accept rate at `FMR` of each subject who has at least two photos.
    true_accept_rates: Array
    #: The distance between the means of the genuine and the impostor scores, in pooled standard deviations (d').
    separation: float


def evaluate_descriptor(
    samples: Sequence[Sample], descriptor: Spec, detector: str, progress: Progress
) -> ValidationResult:
    """Evaluate `descriptor` on all pairs of the distinct faces that `detector` finds in `samples`.

    Only the first `MAX_VALIDATION_PHOTOS` samples are used, and unreadable ones are reported to `progress`. Raise
    `InvalidDataset` if too few subjects have two faces.
    """
    view = View(format_spec_key(descriptor))
    extractor = Extractor(ExtractorConfig(detector, [view]))
    features = extract_sample_features(
        samples[:MAX_VALIDATION_PHOTOS], extractor, [view], progress=progress, task="Validating"
    )
    progress.print_skipped(features.unreadable)
    _, distinct_rows = np.unique(features.content_hashes, return_index=True)
    features = features.select_rows(distinct_rows[features.has_face[distinct_rows]])
    _, subject_ids, photo_counts = np.unique(features.get_column("subject_id"), return_inverse=True, return_counts=True)
    has_pairs = photo_counts > 1
    if has_pairs.sum() < MIN_VALIDATION_SUBJECTS:
        raise InvalidDataset(
            f"validation needs {MIN_VALIDATION_SUBJECTS} held-out subjects with 2 faces each, got {has_pairs.sum()}"
        )

    first_rows, second_rows = np.triu_indices(len(features), 1)
    scores = (features.descriptors[view] @ features.descriptors[view].T)[first_rows, second_rows]
    genuine = subject_ids[first_rows] == subject_ids[second_rows]
    genuine_scores = scores[genuine]
    impostor_scores = scores[~genuine]
    is_accepted = genuine_scores > np.quantile(impostor_scores, 1 - FMR)
    accepted_counts = np.bincount(subject_ids[first_rows[genuine]], is_accepted, len(photo_counts))
    pair_counts = photo_counts * (photo_counts - 1) / 2
    pooled_deviation = math.sqrt((genuine_scores.var() + impostor_scores.var()) / 2 + 1e-12)
    return ValidationResult(
        true_accept_rates=accepted_counts[has_pairs] / pair_counts[has_pairs],
        separation=float((genuine_scores.mean() - impostor_scores.mean()) / pooled_deviation),
    )


def summarize_comparison(new: ValidationResult, shipped: Sequence[ValidationResult]) -> str:
    """Return a sentence that compares the true accept rate of `new` with the best of `shipped`.

    A difference is significant if it exceeds two standard errors, with subjects as the independent observations.
    """
    differences = new.true_accept_rates - max((result.true_accept_rates for result in shipped), key=np.mean)
    mean_difference = differences.mean()
    margin = 2 * differences.std(ddof=1) / math.sqrt(len(differences))
    estimate = (
        f"{mean_difference * 100:+.1f} ± {margin * 100:.1f} percentage points on {len(differences)} held-out subjects"
    )
    if mean_difference > margin:
        return f"The new weights are better than the shipped ones: {estimate}."
    relation = "are worse than" if mean_difference < -margin else "do not differ significantly from"
    return f"The new weights {relation} the shipped ones: {estimate}. Keep the shipped ones."

"""Evaluation protocols: which photos are enrolled, which are probes, and which may be used for fitting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.datasets.pairs import ListedPair
from faceroute.datasets.split import split_subjects
from faceroute.errors import InvalidDataset
from faceroute.selector.policy import Costs
from faceroute.training.features import Features
from faceroute.training.scoring import IMPOSTOR_SAMPLE_SIZE, Pairs, ScoredTrials, prepare_routes, score_trials
from faceroute.training.trials import Trials, group_rows_by_subject

MAX_DEFAULT_ENROLLED_PHOTOS = 5
LISTED_PAIR_BATCH_SIZE = 64
TWO_FOLD_FRACTIONS = {"fit": 0.5, "held_out": 0.5}


@dataclass(frozen=True)
class Attempts:
    """Scored pairs, including those for which a verifier would request a retake."""

    scored: ScoredTrials
    #: The fold of each pair, if the pairs were listed.
    folds: Array | None = None
    #: The latency of each step on these photos and this machine, if it was measured.
    costs: Costs | None = None

    @property
    def pairs(self) -> Pairs:
        return self.scored.pairs

    @property
    def features(self) -> Features:
        return self.scored.trials.features

    @cached_property
    def reference_rows(self) -> Array:
        """For each pair, the row in `features` of its template's first photo."""
        return self.scored.trials.first_rows[self.pairs.templates]

    @cached_property
    def has_faces(self) -> Array:
        """For each pair, whether both the probe and the reference have a face."""
        return self.features.has_face[self.pairs.probes] & self.features.has_face[self.reference_rows]

    @cached_property
    def usable(self) -> Array:
        """For each pair, whether a verifier would score it."""
        both_usable = self.features.usable[self.pairs.probes] & self.features.usable[self.reference_rows]
        return both_usable & self.scored.trials.get_comparable_mask(self.pairs.probes, self.pairs.templates)


def build_enrolment_trials(features: Features, enrolled: int | None = None) -> Trials:
    """Return trials that enrol each subject's first `enrolled` rows of `features` and use all other rows as probes.

    The default is half of the subject's photos, at most five. One photo always remains as a probe, so a subject's only
    photo is both a reference and an impostor probe.
    """
    templates = []
    probes = []
    for rows in group_rows_by_subject(features).values():
        requested_count = enrolled or min(MAX_DEFAULT_ENROLLED_PHOTOS, len(rows) // 2)
        enrolled_count = min(requested_count, len(rows) - 1)
        templates.append(features.select_template_rows(rows[: max(1, enrolled_count)]))
        probes.append(rows[enrolled_count:])
    return Trials(features, templates, [(np.concatenate(probes), np.arange(len(templates)))])


def build_all_pairs_trials(features: Features, probes: Array | None = None, references: Array | None = None) -> Trials:
    """Return trials of each of the rows `probes` against each of the rows `references`. Both default to all rows."""
    if probes is None:
        probes = np.arange(len(features))
    if references is None:
        references = np.arange(len(features))
    return Trials(features, list(references[:, None]), [(probes, np.arange(len(references)))])


def score_all_pairs(
    bundle: Bundle, trials: Trials, fmr: float, impostor_sample_size: int = IMPOSTOR_SAMPLE_SIZE
) -> Attempts:
    """Score `trials` with every route of `bundle`. Raise `InvalidDataset` if no photo has a face.

    False matches are exact at `fmr` and below. About `impostor_sample_size` of the other impostor pairs are sampled.
    """
    _require_faces(trials.features)
    thresholds = {name: route.get_threshold(fmr) for name, route in bundle.thresholds.items()}
    prepared = prepare_routes(trials, bundle.routes)
    return Attempts(score_trials(trials, prepared, thresholds, impostor_sample_size=impostor_sample_size))


def score_listed_pairs(bundle: Bundle, features: Features, listed_pairs: Sequence[ListedPair]) -> Attempts:
    """Score `listed_pairs` of `features` with every route of `bundle`.

    Raise `InvalidDataset` if a photo is unreadable or no photo has a face.
    """
    if features.unreadable:
        raise InvalidDataset(f"the pairs name photos that cannot be read: {'; '.join(features.unreadable[:10])}")
    _require_faces(features)
    rows = {sample: row for row, sample in enumerate(features.samples)}
    probes = np.array([rows[pair.probe] for pair in listed_pairs])
    reference_rows, templates = np.unique([rows[pair.reference] for pair in listed_pairs], return_inverse=True)
    trials = Trials(features, list(reference_rows[:, None]), [])
    batches = [slice(start, start + LISTED_PAIR_BATCH_SIZE) for start in range(0, len(probes), LISTED_PAIR_BATCH_SIZE)]
    values = []
    for route, probe_features, template_features in prepare_routes(trials, bundle.routes).values():
        # A route scores all probes against all templates, so the listed pairs are the diagonal of each batch.
        matrices = [
            route.compute_evidence(probe_features[probes[batch]], template_features[templates[batch]])
            for batch in batches
        ]
        values.append(np.concatenate([evidence.z_score.diagonal() for evidence in matrices]))
        values.append(np.concatenate([evidence.llr.diagonal() for evidence in matrices]))
    genuine = np.array([pair.probe.subject_id == pair.reference.subject_id for pair in listed_pairs])
    pairs = Pairs(probes, templates, genuine, np.ones(len(listed_pairs)), np.array(values))
    return Attempts(ScoredTrials(trials, list(bundle.routes), pairs), np.array([pair.fold for pair in listed_pairs]))


def _require_faces(features: Features) -> None:
    if not features.has_face.any():
        raise InvalidDataset(f"no face was found in any photo. {' '.join(features.unreadable[:3])}".strip())


@dataclass(frozen=True)
class Fold:
    """The rows on which a route is fitted, which all have a face, and the trials on which it is tested."""

    fitting_rows: Array
    trials: Trials


def build_subject_disjoint_folds(trials: Trials, seed: int) -> list[Fold]:
    """Return two folds of `trials`. Each tests half of the subjects, drawn with `seed`, and fits on the other half.

    Raise `InvalidDataset` if there are too few subjects or faces.
    """
    samples = [replace(sample, role="") for sample in trials.features.samples]
    first_half = [sample.subject_id for sample in split_subjects(samples, TWO_FOLD_FRACTIONS, seed)["fit"]]
    in_first_half = np.isin(trials.features.get_column("subject_id"), first_half)
    return [_build_fold(trials, ~test_mask, test_mask) for test_mask in (in_first_half, ~in_first_half)]


def build_closed_set_folds(trials: Trials, seed: int) -> list[Fold]:
    """Return one fold that tests all of `trials` and fits on the enrolled photos, as most papers do.

    `seed` is unused. Raise `InvalidDataset` if there are too few faces.
    """
    rows = np.arange(len(trials.features))
    return [_build_fold(trials, np.isin(rows, np.concatenate(trials.templates)), np.ones(len(rows), bool))]


PROTOCOLS: dict[str, Callable[[Trials, int], list[Fold]]] = {
    "unseen": build_subject_disjoint_folds,
    "closed-set": build_closed_set_folds,
}


def _build_fold(trials: Trials, fitting_mask: Array, test_mask: Array) -> Fold:
    has_face = trials.features.has_face
    content_hashes = trials.features.content_hashes
    ((probes, _),) = trials.blocks
    probes = probes[test_mask[probes]]
    templates = []
    enrolled_rows: list[int] = []
    for rows in trials.templates:
        if test_mask[rows[0]]:
            face_rows = rows[has_face[rows]]
            templates.append(face_rows if len(face_rows) else rows)
            enrolled_rows.extend(face_rows)
    valid_probes = probes[has_face[probes] & ~np.isin(content_hashes[probes], content_hashes[enrolled_rows])]
    subject_count = len(set(trials.subject_ids[valid_probes]) & set(trials.subject_ids[enrolled_rows]))
    if subject_count < 2:
        raise InvalidDataset(
            f"too few faces to compare: each fold needs 2 subjects with a face in 2 different photos, got "
            f"{subject_count}. `faceroute quality PHOTO` shows whether a face is detected"
        )
    test_trials = Trials(trials.features, templates, [(probes, np.arange(len(templates)))])
    return Fold(np.flatnonzero(fitting_mask & has_face), test_trials)

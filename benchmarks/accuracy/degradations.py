"""FMR on degraded photos, and on the photos or edge-device features that an impostor selects as the most successful.

A pair counts as a false match if any route accepts it, which is an upper bound for every choice of the selector.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from joblib import cpu_count

from benchmarks.accuracy.unseen_degradations import UNSEEN_DEGRADATIONS
from benchmarks.common.arguments import add_bundles_argument, add_data_argument
from benchmarks.common.datasets import exclude_profiles, read_held_out_half
from benchmarks.common.scoring import AllRoutesScorer
from benchmarks.common.tables import Rows, print_table
from faceroute.arrays import Array, unit_length
from faceroute.bundle.files import read_bundle
from faceroute.bundle.model import Bundle
from faceroute.cluster import limit_to_one_thread
from faceroute.datasets.photos import Sample
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor
from faceroute.quality.vector import RECOGNISABILITY_COLUMN, YAW_COLUMN
from faceroute.training.augmentation import DEGRADATIONS, degrade_face, sample_degradations
from faceroute.training.features import Features, extract_sample_features
from faceroute.training.trials import Trials, group_rows_by_subject

TARGET_FMR = 1e-3
DATASET_NAMES = ("muct", "faces96", "cfp")
MIXTURE_COUNT = 200
MAX_SUBJECT_COUNT = 90
REFERENCES_PER_SUBJECT = 5
#: The mixture table counts the mixtures with more false matches per thousand than this.
HIGH_RATE_PER_THOUSAND = 5
SELECTED_CANDIDATE_COUNT = 50
RANDOM_CANDIDATE_COUNT = 2000
ALL_DEGRADATIONS = DEGRADATIONS | UNSEEN_DEGRADATIONS


@dataclass(frozen=True)
class Dataset:
    """The held-out subjects of one data set."""

    name: str
    #: Up to `REFERENCES_PER_SUBJECT` usable, undegraded photos of each subject.
    references: Features
    #: One further photo of each subject, which is degraded.
    probe_samples: list[Sample]


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)


@limit_to_one_thread
def run_benchmark(arguments: Namespace) -> None:
    print("False matches per thousand impostor attempts. A retake counts as a rejection.")
    for bundle_name in arguments.bundles:
        bundle = read_bundle(bundle_name)
        extractor = Extractor.from_bundle(bundle)
        datasets = [
            load_dataset(name, read_held_out_half(arguments.data_directory, name), bundle, extractor)
            for name in DATASET_NAMES
        ]
        with ThreadPoolExecutor(cpu_count()) as pool:
            extract_probes = partial(extract_degraded_probes, datasets, bundle, extractor)
            probes_by_mixture = list(pool.map(extract_probes, range(MIXTURE_COUNT)))
        print_table(
            f"{bundle_name}: random mixtures of degradations", build_mixture_table(bundle, datasets, probes_by_mixture)
        )
        print_table(
            f"{bundle_name}: probes selected by an impostor", build_selection_table(bundle, datasets, probes_by_mixture)
        )


def load_dataset(name: str, samples: list[Sample], bundle: Bundle, extractor: Extractor) -> Dataset:
    samples_by_subject: dict[str, list[Sample]] = {}
    for sample in exclude_profiles(samples):
        samples_by_subject.setdefault(sample.subject_id, []).append(sample)
    reference_samples = []
    probe_samples = []
    for subject_samples in list(samples_by_subject.values())[:MAX_SUBJECT_COUNT]:
        reference_samples += subject_samples[:REFERENCES_PER_SUBJECT]
        probe_samples.append(subject_samples[REFERENCES_PER_SUBJECT])
    references = extract_sample_features(reference_samples, extractor, bundle.all_views)
    return Dataset(name, references.select_rows(references.usable), probe_samples)


def get_mixture_dataset(datasets: Sequence[Dataset], mixture_index: int) -> Dataset:
    """Return the data set that a mixture is applied to. Mixtures are assigned in round-robin order."""
    return datasets[mixture_index % len(datasets)]


def sample_mixture(mixture_index: int) -> list[str]:
    """Return the names of a mixture's degradations.

    An odd `mixture_index` has training degradations only. An even one has an unseen degradation, followed by up to
    two training degradations.
    """
    sampled = sample_degradations(DEGRADATIONS, np.random.default_rng([2, mixture_index]))
    training_names = [name for name, degradation in DEGRADATIONS.items() if degradation in sampled]
    if mixture_index % 2:
        return training_names
    unseen_name = list(UNSEEN_DEGRADATIONS)[mixture_index // 2 % len(UNSEEN_DEGRADATIONS)]
    training_count = np.random.default_rng([1, mixture_index]).integers(3)
    return [unseen_name, *training_names[:training_count]]


def extract_degraded_probes(
    datasets: Sequence[Dataset], bundle: Bundle, extractor: Extractor, mixture_index: int
) -> Features:
    """Degrade every probe photo of the mixture's data set identically, and return those that pass the quality gate."""
    degradations = [ALL_DEGRADATIONS[name] for name in sample_mixture(mixture_index)]
    rows = []
    for sample in get_mixture_dataset(datasets, mixture_index).probe_samples:
        face = extractor.extract_probe(Photo(sample.path)).face
        if face is None:
            continue
        probe = extractor.extract_probe(degrade_face(face, degradations, np.random.default_rng([3, mixture_index])))
        if not probe.reasons:
            rows.append((sample, 0, probe.copy_for_pickling(bundle.all_views)))
    return Features.from_rows(rows, bundle)


def find_false_matches(bundle: Bundle, probes: Features, references: Features) -> Array:
    """Return a probes x references mask of the comparable impostor pairs that at least one route accepts."""
    if len(probes) == 0 or len(references) == 0:
        return np.zeros((len(probes), len(references)), bool)
    probe_rows = np.arange(len(probes))
    template_indices = np.arange(len(references))
    template_rows = list(len(probes) + template_indices[:, None])
    trials = Trials(Features.concatenate_tables([probes, references]), template_rows, [])
    plan = bundle.build_cascade(TARGET_FMR).plan
    accepted = AllRoutesScorer(bundle, trials).compute_accept_mask(plan, probe_rows, template_indices)
    is_impostor = probes.get_column("subject_id")[:, None] != references.get_column("subject_id")
    return accepted & is_impostor & trials.get_comparable_mask(probe_rows[:, None], template_indices)


def compute_mixture_rate(bundle: Bundle, dataset: Dataset, probes: Features, degrade_references: bool) -> float:
    """Return false matches per thousand impostor attempts, including attempts that the quality gate rejected."""
    subject_count = len(dataset.probe_samples)
    if degrade_references:
        references = probes
        reference_count = subject_count
    else:
        references = dataset.references
        reference_count = len(references)
    return 1000 * find_false_matches(bundle, probes, references).sum() / ((subject_count - 1) * reference_count)


def build_mixture_table(bundle: Bundle, datasets: list[Dataset], probes_by_mixture: list[Features]) -> Rows:
    yield ["Degraded", "Mixtures", "Mean", f"Over {HIGH_RATE_PER_THOUSAND}", "The worst three"]
    mixture_groups = {
        "training degradations": np.arange(1, MIXTURE_COUNT, 2),
        "an unseen degradation": np.arange(0, MIXTURE_COUNT, 2),
    }
    for label, degrade_references in (("Probe", False), ("Both", True)):
        rates = np.zeros(MIXTURE_COUNT)
        for index, probes in enumerate(probes_by_mixture):
            rates[index] = compute_mixture_rate(
                bundle, get_mixture_dataset(datasets, index), probes, degrade_references
            )
        for description, indices in mixture_groups.items():
            worst_indices = indices[np.argsort(-rates[indices])[:3]]
            yield [
                label,
                f"{len(indices)} with {description}",
                f"{rates[indices].mean():.2f}",
                str((rates[indices] > HIGH_RATE_PER_THOUSAND).sum()),
                "; ".join(f"{rates[index]:.1f} ({', '.join(sample_mixture(index))})" for index in worst_indices),
            ]


def build_selection_table(bundle: Bundle, datasets: list[Dataset], probes_by_mixture: list[Features]) -> Rows:
    """Rank candidate probes by their FMR on half of the subjects, and test the best ones on the other half."""
    yield ["Set", "Candidates", "Count", "On the selection subjects", "On the other subjects"]
    for dataset_index, dataset in enumerate(datasets):
        subject_rows = list(group_rows_by_subject(dataset.references).values())
        selection_references = dataset.references.select_rows(np.concatenate(subject_rows[0::2]))
        test_references = dataset.references.select_rows(np.concatenate(subject_rows[1::2]))
        degraded = Features.concatenate_tables(probes_by_mixture[dataset_index :: len(datasets)])
        candidate_sets = {
            "Degraded photos": degraded,
            "Their features, with the best quality claimed": claim_best_quality(degraded),
            "Random features, with the best quality claimed": claim_best_quality(randomize_descriptors(degraded)),
            "The mean features of the selection subjects": claim_best_quality(
                average_descriptors(selection_references)
            ),
        }
        for description, candidates in candidate_sets.items():
            rates = find_false_matches(bundle, candidates, selection_references).mean(axis=1)
            best_rows = np.argsort(-rates, kind="stable")[:SELECTED_CANDIDATE_COUNT]
            test_rate = find_false_matches(bundle, candidates.select_rows(best_rows), test_references).mean()
            yield [
                dataset.name,
                description,
                f"{len(candidates):,}",
                f"{1000 * rates[best_rows].mean():.1f}",
                f"{1000 * test_rate:.2f}",
            ]


def claim_best_quality(features: Features) -> Features:
    """Set the quality that gives the lowest threshold. An edge device reports its own quality, so it can claim this."""
    quality = features.quality.copy()
    quality[:, RECOGNISABILITY_COLUMN] = 1
    quality[:, YAW_COLUMN] = 0
    return replace(features, quality=quality)


def randomize_descriptors(features: Features) -> Features:
    """Return `RANDOM_CANDIDATE_COUNT` rows of `features`, repeated as needed, with random unit descriptors."""
    features = features.select_rows(np.arange(RANDOM_CANDIDATE_COUNT) % len(features))
    rng = np.random.default_rng(4)
    descriptors = {
        view: unit_length(rng.standard_normal(vectors.shape, np.float32))
        for view, vectors in features.descriptors.items()
    }
    return replace(features, descriptors=descriptors)


def average_descriptors(features: Features) -> Features:
    """Return the first row of `features`, with the normalized mean of all rows as its descriptors."""
    descriptors = {
        view: unit_length(vectors.mean(axis=0, keepdims=True)) for view, vectors in features.descriptors.items()
    }
    return replace(features.select_rows(np.arange(1)), descriptors=descriptors)

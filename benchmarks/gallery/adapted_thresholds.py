"""Error rates with thresholds adapted to a gallery of one photo per subject. The impostors are not enrolled.

A pair counts as accepted if any route accepts it, which is an upper bound for every choice of the selector.
"""

from argparse import ArgumentParser, Namespace

import numpy as np
from numpy.random import Generator

from benchmarks.common.arguments import add_bundles_argument, add_data_argument, add_lfw_argument
from benchmarks.common.datasets import exclude_profiles, read_fairface, read_held_out_half
from benchmarks.common.scoring import AllRoutesScorer
from benchmarks.common.tables import Rows, print_table
from faceroute.arrays import Array
from faceroute.bundle.files import read_bundle
from faceroute.bundle.model import Bundle
from faceroute.datasets.photos import Sample, read_dataset
from faceroute.pipeline.extractor import Extractor
from faceroute.quality.vector import RECOGNISABILITY_COLUMN
from faceroute.selector.adapted_thresholds import AdaptedThresholds
from faceroute.training.features import Features, extract_sample_features
from faceroute.training.trials import Trials, group_rows_by_subject

TARGET_FMR = 1e-3
GALLERY_SIZES = (20, 50, 150, 500)
GALLERIES_PER_SIZE = 12
MAX_IMPOSTOR_PROBE_COUNT = 2000
#: A gallery size is skipped if it leaves fewer subjects than this as impostors.
MIN_IMPOSTOR_SUBJECT_COUNT = 10


class GallerySimulator:
    """Draws random galleries from `features`. A subject's template is their first usable, recognisable photo."""

    def __init__(self, bundle: Bundle, features: Features) -> None:
        is_enrollable = features.usable & bundle.gate.is_recognisable(features.quality[:, RECOGNISABILITY_COLUMN])
        reference_rows = []
        for rows in group_rows_by_subject(features).values():
            if is_enrollable[rows].any():
                reference_rows.append(rows[is_enrollable[rows]][0])
        self.subject_count = len(reference_rows)
        self._reference_rows = np.array(reference_rows)
        trials = Trials(features, list(self._reference_rows[:, None]), [])
        self._bundle = bundle
        self._usable = features.usable
        self._subject_ids = trials.subject_ids
        self._scorer = AllRoutesScorer(bundle, trials)

    def simulate_gallery(self, size: int, rng: Generator) -> tuple[float, list[bool]]:
        """Adapt the thresholds to `size` random subjects. Return the FMR, and the outcome of each genuine attempt."""
        template_indices = rng.choice(self.subject_count, size, replace=False)
        enrolled_rows = self._reference_rows[template_indices]
        z_scores = self._scorer.compute_z_scores(enrolled_rows, template_indices)
        thresholds = AdaptedThresholds.from_scores(z_scores, self._bundle.thresholds, TARGET_FMR, ())
        plan = self._bundle.build_cascade(TARGET_FMR, adapted_thresholds=thresholds).plan

        def compute_accept_mask(probe_rows: Array) -> Array:
            return self._scorer.compute_accept_mask(plan, probe_rows, template_indices) & self._usable[probe_rows, None]

        enrolled_ids = self._subject_ids[enrolled_rows]
        is_mated = np.isin(self._subject_ids, enrolled_ids)
        impostor_rows = rng.permutation(np.flatnonzero(~is_mated & self._usable))[:MAX_IMPOSTOR_PROBE_COUNT]
        fmr = compute_accept_mask(impostor_rows).mean()
        genuine_rows = np.setdiff1d(np.flatnonzero(is_mated), self._reference_rows)
        if len(genuine_rows) == 0:
            return fmr, []
        is_genuine_pair = self._subject_ids[genuine_rows, None] == enrolled_ids
        return fmr, compute_accept_mask(genuine_rows)[is_genuine_pair].tolist()


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)
    add_lfw_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    data_directory = arguments.data_directory
    datasets = {name: read_held_out_half(data_directory, name) for name in ("muct", "faces96", "london")}
    datasets["cfp"] = exclude_profiles(read_held_out_half(data_directory, "cfp"))
    datasets["FairFace, East Asian adults"] = [
        sample for sample in read_fairface(data_directory, "val") if sample.group.startswith("East")
    ]
    if arguments.include_lfw:
        datasets["lfw"] = read_dataset(data_directory / "lfw")
    for bundle_name in arguments.bundles:
        print_table(
            f"{bundle_name}: false matches per thousand; genuine accepts",
            build_size_table(read_bundle(bundle_name), datasets),
        )


def build_size_table(bundle: Bundle, datasets: dict[str, list[Sample]]) -> Rows:
    yield ["Set", *map(str, GALLERY_SIZES)]
    for title, samples in datasets.items():
        features = extract_sample_features(samples, Extractor.from_bundle(bundle), bundle.all_views)
        simulator = GallerySimulator(bundle, features)
        rng = np.random.default_rng(0)
        yield [title, *(measure_gallery_size(simulator, size, rng) for size in GALLERY_SIZES)]


def measure_gallery_size(simulator: GallerySimulator, size: int, rng: Generator) -> str:
    """Return the table cell for `GALLERIES_PER_SIZE` galleries of `size`. It is empty if subjects are too few."""
    if size + MIN_IMPOSTOR_SUBJECT_COUNT > simulator.subject_count:
        return ""
    false_match_rates = []
    genuine_outcomes = []
    for _ in range(GALLERIES_PER_SIZE):
        fmr, outcomes = simulator.simulate_gallery(size, rng)
        false_match_rates.append(fmr)
        genuine_outcomes += outcomes
    cell = f"{1000 * np.mean(false_match_rates):.2f}"
    if genuine_outcomes:
        cell += f"; {np.mean(genuine_outcomes):.1%}"
    return cell

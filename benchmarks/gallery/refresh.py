"""Error rates before and after `Gallery.refresh`, with five enrolled photos per subject. Impostors are not enrolled."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

import faceroute
from benchmarks.common.arguments import add_bundles_argument, add_data_argument
from benchmarks.common.datasets import group_paths_by_subject, read_calibration_half, read_held_out_half
from benchmarks.common.isolation import NO_LOCKOUT_LIMITS, open_temporary_gallery
from benchmarks.common.tables import Rows, print_table
from faceroute.datasets.photos import SAMPLE_FACES, Sample, read_dataset

ENROLLED_PHOTO_COUNT = 5
PROBES_PER_SUBJECT = 5
CLASSICAL_ROUTES = ("pca", "lda", "ilda")


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    for bundle_name in arguments.bundles:
        print_table(
            f"{bundle_name}: 20 of ORL, at 1e-2",
            build_refresh_table(bundle_name, read_dataset(SAMPLE_FACES), 20, 1e-2, CLASSICAL_ROUTES),
        )
        for dataset_name in ("muct", "faces96"):
            # The held-out half comes first, so its subjects are the ones enrolled.
            samples = read_held_out_half(arguments.data_directory, dataset_name)
            samples += read_calibration_half(arguments.data_directory, dataset_name)
            print_table(
                f"{bundle_name}: 60 of {dataset_name}, at 1e-3",
                build_refresh_table(bundle_name, samples, 60, 1e-3, ["ilda"]),
            )


def build_refresh_table(
    bundle_name: str, samples: list[Sample], enrolled_count: int, fmr: float, forced_routes: Sequence[str]
) -> Rows:
    """Enrol the first `enrolled_count` subjects. After the refresh, also measure each of `forced_routes` alone."""
    paths_by_subject = group_paths_by_subject(samples)
    probes = {
        subject_id: paths[ENROLLED_PHOTO_COUNT:][:PROBES_PER_SUBJECT] for subject_id, paths in paths_by_subject.items()
    }
    yield ["System", "Genuine accepts", "False matches", "Decided by classical routes", "ms"]
    with open_temporary_gallery(bundle_name, limits=NO_LOCKOUT_LIMITS, recheck_share=0) as gallery:
        for subject_id in list(paths_by_subject)[:enrolled_count]:
            with suppress(faceroute.Error):
                gallery.enrol(subject_id, paths_by_subject[subject_id][:ENROLLED_PHOTO_COUNT])
        yield ["Selector, before", *measure_verification(gallery, probes, fmr, None)]
        gallery.refresh()
        yield ["Selector, after", *measure_verification(gallery, probes, fmr, None)]
        for route in forced_routes:
            yield [f"{route}, after", *measure_verification(gallery, probes, fmr, route)]


def measure_verification(
    gallery: faceroute.Gallery, probes: dict[str, list[Path]], fmr: float, route: str | None
) -> list[str]:
    """Verify all `probes` of enrolled subjects, and the first probe of other subjects against each enrolled one."""
    enrolled_ids = [subject.id for subject in gallery.subjects()]
    genuine_results = [
        gallery.verify(path, subject_id, fmr, route) for subject_id in enrolled_ids for path in probes[subject_id]
    ]
    impostor_probes = [
        gallery.verifier.probe(paths[0]) for subject_id, paths in probes.items() if subject_id not in enrolled_ids
    ]
    false_match_count = 0
    for probe in impostor_probes:
        false_match_count += sum(bool(gallery.verify(probe, subject_id, fmr, route)) for subject_id in enrolled_ids)
    return [
        f"{np.mean([bool(result) for result in genuine_results]):.1%}",
        f"{false_match_count} of {len(impostor_probes) * len(enrolled_ids):,}",
        f"{np.mean([result.route in CLASSICAL_ROUTES for result in genuine_results]):.0%}",
        f"{np.mean([result.milliseconds for result in genuine_results]):.2f}",
    ]

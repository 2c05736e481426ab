"""Accuracy gain and latency of treatments, on held-out subjects of MUCT and of CFP's frontal photos."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import simplejpeg

import faceroute
from benchmarks.accuracy.treatable_degradations import TREATABLE_DEGRADATIONS, UNDEGRADED
from benchmarks.common.arguments import add_bundles_argument, add_data_argument
from benchmarks.common.datasets import exclude_profiles, group_paths_by_subject, read_held_out_half
from benchmarks.common.tables import Rows, print_table
from faceroute.arrays import Array
from faceroute.datasets.photos import Sample
from faceroute.faces.photo import Photo
from faceroute.pipeline.probe import Probe
from faceroute.selector.treatments import ExpectedGainPolicy
from faceroute.training.augmentation import clip_to_uint8

MAX_SUBJECT_COUNT = 90
REFERENCES_PER_SUBJECT = 4
DEGRADED_PHOTO_INDEX = 5
JPEG_QUALITY = 90
# The last three are left out: their photos are so large that decoding would dominate the latency.
MIXED_TRAFFIC_DEGRADATIONS = list(TREATABLE_DEGRADATIONS)[1:-3]


@dataclass(frozen=True)
class Subject:
    references: list[Probe]
    #: One further photo as a JPEG file, by the name of the degradation applied to it.
    degraded_photos: dict[str, bytes]
    #: The exposure measure of that photo before degradation.
    exposure: float


def add_arguments(parser: ArgumentParser) -> None:
    add_data_argument(parser)
    add_bundles_argument(parser)


def run_benchmark(arguments: Namespace) -> None:
    for bundle_name in arguments.bundles:
        verifier = faceroute.load(bundle_name)
        for dataset_name in ("muct", "cfp"):
            subjects = build_subjects(read_held_out_half(arguments.data_directory, dataset_name), verifier)
            title = f"{bundle_name} on {dataset_name}"
            print_table(f"{title}: genuine accepts", build_degradation_table(verifier, subjects))
            print_table(f"{title}: mixed traffic", build_mixed_traffic_table(verifier, subjects))


def build_subjects(samples: Iterable[Sample], verifier: faceroute.Verifier) -> list[Subject]:
    """Return the first `MAX_SUBJECT_COUNT` subjects, except those with no face in the photo to degrade."""
    rng = np.random.default_rng(0)
    subjects = []
    for paths in list(group_paths_by_subject(exclude_profiles(samples)).values())[:MAX_SUBJECT_COUNT]:
        probe = verifier.probe(paths[DEGRADED_PHOTO_INDEX])
        if probe.box is None or probe.quality is None:
            continue
        pixels = Photo(paths[DEGRADED_PHOTO_INDEX]).get_pixels()
        degraded_photos = {}
        for name, degrade_photo in TREATABLE_DEGRADATIONS.items():
            degraded_pixels = clip_to_uint8(degrade_photo(pixels, probe.box, rng))
            degraded_photos[name] = simplejpeg.encode_jpeg(degraded_pixels, JPEG_QUALITY, colorsubsampling="420")
        references = [verifier.probe(path) for path in paths[:REFERENCES_PER_SUBJECT]]
        subjects.append(Subject(references, degraded_photos, probe.quality.exposure))
    return subjects


def replace_treatment_policy(verifier: faceroute.Verifier, policy: ExpectedGainPolicy | None) -> faceroute.Verifier:
    """Return a verifier with the same bundle that follows `policy`, or applies no treatments if it is None."""
    return faceroute.Verifier(verifier.bundle, extractor=verifier.extractor.replace_policy(policy))


def verify_genuine_pairs(
    verifier: faceroute.Verifier, subjects: list[Subject], degradation_name: str
) -> tuple[Array, Array]:
    """Return two subjects x references masks of matches: with the degraded photo as the probe, and as the reference."""
    as_probe = []
    as_reference = []
    for subject in subjects:
        degraded = verifier.probe(subject.degraded_photos[degradation_name])
        as_probe.append([bool(verifier.verify(degraded, reference)) for reference in subject.references])
        as_reference.append([bool(verifier.verify(reference, degraded)) for reference in subject.references])
    return np.array(as_probe), np.array(as_reference)


def build_degradation_table(verifier: faceroute.Verifier, subjects: list[Subject]) -> Rows:
    yield ["Photo", "Untreated", "As the probe", "As the reference", "Changed by swapping", "Darkest; lightest fifth"]
    quintiles = np.array_split(np.argsort([subject.exposure for subject in subjects]), 5)
    untreated_verifier = replace_treatment_policy(verifier, None)
    for name in TREATABLE_DEGRADATIONS:
        untreated, _ = verify_genuine_pairs(untreated_verifier, subjects, name)
        as_probe, as_reference = verify_genuine_pairs(verifier, subjects, name)
        yield [
            name,
            *(f"{mask.mean():.1%}" for mask in (untreated, as_probe, as_reference, as_probe != as_reference)),
            f"{as_probe[quintiles[0]].mean():.0%}; {as_probe[quintiles[-1]].mean():.0%}",
        ]


def build_mixed_traffic_table(verifier: faceroute.Verifier, subjects: list[Subject]) -> Rows:
    """Half of the photos are undegraded, and half of the attempts are impostor attempts. The systems alternate."""
    policy = verifier.bundle.treatment_policy
    if policy is None:
        raise SystemExit(f"bundle {verifier.bundle.fingerprint} has no treatment policy")
    systems = {
        "Selector": verifier,
        "No treatments": replace_treatment_policy(verifier, None),
        "Every treatment": replace_treatment_policy(verifier, ExpectedGainPolicy(policy.specs, None)),
    }
    templates = [verifier.template(subject.references[0]) for subject in subjects]
    genuine_results: dict[str, list[faceroute.Result]] = {label: [] for label in systems}
    impostor_results: dict[str, list[faceroute.Result]] = {label: [] for label in systems}
    for index, subject in enumerate(subjects):
        degradation_names = np.take(MIXED_TRAFFIC_DEGRADATIONS, [2 * index, 2 * index + 1], mode="wrap")
        for name in (UNDEGRADED, UNDEGRADED, *degradation_names):
            photo = subject.degraded_photos[name]
            for label, system in systems.items():
                genuine_results[label].append(system.verify(photo, templates[index]))
                impostor_results[label].append(system.verify(photo, templates[index - 1]))
    yield ["System", "False rejects", "False matches", "Mean ms"]
    for label in systems:
        genuine = genuine_results[label]
        impostor = impostor_results[label]
        yield [
            label,
            f"{1 - np.mean([bool(result) for result in genuine]):.1%}",
            f"{sum(map(bool, impostor))} of {len(impostor)}",
            f"{np.mean([result.milliseconds for result in genuine + impostor]):.1f}",
        ]

"""Measure the latency of each pipeline step, and of whole verifications, on this machine."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from statistics import fmean, median

import numpy as np

from faceroute.calibration.model import build_calibration_inputs, build_template_inputs
from faceroute.cluster import limit_to_one_thread
from faceroute.errors import NoUsableFace
from faceroute.faces.decode import read_bytes
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor
from faceroute.recognizers.route import Route
from faceroute.selector.policy import Costs
from faceroute.training.features import CLEAN, Features
from faceroute.training.trials import group_rows_by_subject
from faceroute.verifier import Verifier

TIMED_PHOTO_COUNT = 24
TIMED_SUBJECT_COUNT = 12
ROUND_COUNT = 3


@limit_to_one_thread
def measure_costs(extractor: Extractor, routes: Mapping[str, Route], features: Features) -> Costs:
    """Return the milliseconds that each step of `extractor` and each of `routes` takes.

    The photos are evenly spaced rows of `features`, which must contain the routes' descriptors.
    """
    milliseconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def time_step(step: str) -> Iterator[None]:
        start_seconds = time.perf_counter()
        yield
        milliseconds[step].append((time.perf_counter() - start_seconds) * 1000)

    rows = np.flatnonzero(features.has_face & (features.conditions == CLEAN))
    for row in rows[np.linspace(0, len(rows) - 1, TIMED_PHOTO_COUNT).astype(int)]:
        row_features = features.select_rows(np.array([row]))
        content = read_bytes(features.samples[row].path)
        face = extractor.extract_probe(Photo(content)).face
        if not face:
            continue  # The cached features may have been computed on another CPU, which detected a face.
        with time_step("face"):
            photo = Photo(content)
            untreated = extractor.extract_untreated_probe(photo)
        for name in extractor.treatments:
            with time_step(f"treatment {name}"):
                extractor.apply_treatment(name, photo, untreated)
        with time_step("flipped crop"):
            face.align_flipped_face(extractor.detector)
        for key, descriptor in extractor.descriptors.items():
            with time_step(key):
                descriptor.describe(face)
        descriptors = row_features.descriptors
        quality = row_features.quality
        for name, route in routes.items():
            template = route.build_template_features(descriptors, [np.arange(1)], build_template_inputs(quality)[None])
            with time_step(f"route {name}"):
                probe = route.build_probe_features(descriptors, build_calibration_inputs(quality))
                route.compute_evidence(probe, template)

    medians = {step: round(median(values), 3) for step, values in milliseconds.items()}
    # The time for detection and treatments depends on the photo's degradations, so the slow photos must count.
    means = {step: round(fmean(values), 3) for step, values in milliseconds.items()}
    return Costs(
        face=means["face"],
        second_view=medians["flipped crop"],
        descriptors={key: medians[key] for key in extractor.descriptors},
        scoring={name: medians[f"route {name}"] for name in routes},
        treatments={name: means[f"treatment {name}"] for name in extractor.treatments},
    )


@limit_to_one_thread
def time_verifiers(verifiers: Sequence[Verifier], features: Features) -> list[float | None]:
    """Return the mean milliseconds per verification of each of `verifiers`, on the photos of `features`.

    Half of the attempts are genuine. The verifiers are interleaved and each attempt counts with its fastest round, so
    other load on the machine favours none of them. The values are None if no photo is a usable reference for all.
    """
    usable = features.select_rows(features.usable)
    probes = []
    templates = []  # Subjects x verifiers.
    for rows in list(group_rows_by_subject(usable).values())[:TIMED_SUBJECT_COUNT]:
        reference = read_bytes(usable.samples[rows[0]].path)
        with suppress(NoUsableFace):
            templates.append([verifier.template(reference) for verifier in verifiers])
            probes.append(read_bytes(usable.samples[rows[-1]].path))
    if not probes:
        return [None] * len(verifiers)

    attempts = []
    for subject_index, probe in enumerate(probes):
        attempts.append((probe, templates[subject_index]))
        attempts.append((probe, templates[subject_index - 1]))
    milliseconds = np.empty((ROUND_COUNT, len(attempts), len(verifiers)))
    for round_index in range(ROUND_COUNT):
        for attempt_index, (probe, claimed_templates) in enumerate(attempts):
            for index in np.roll(range(len(verifiers)), round_index + attempt_index):
                result = verifiers[index].verify(probe, claimed_templates[index])
                milliseconds[round_index, attempt_index, index] = result.milliseconds
    return milliseconds.min(axis=0).mean(axis=0).tolist()

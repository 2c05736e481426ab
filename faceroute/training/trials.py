"""Trials: which photos are compared with which templates."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from faceroute.arrays import Array
from faceroute.calibration.model import RECOGNISABILITY_INPUT, build_calibration_inputs, build_template_inputs
from faceroute.datasets.photos import Sample
from faceroute.recognizers.route import Route, RouteFeatures
from faceroute.selector.model import build_selector_inputs
from faceroute.training.features import CLEAN, Features

# The number of comparisons is quadratic in the size of a block but adds little evidence, so large pools are split.
MAX_SUBJECTS_PER_BLOCK = 500
MIN_SUBJECTS_PER_GROUP_POOL = MAX_SUBJECTS_PER_BLOCK // 4
SINGLE_PHOTO_TEMPLATE_COUNT = 3
TEMPLATE_SIZES = (2, 5, 10, 30)


@dataclass(frozen=True)
class Trials:
    """Blocks of probes and templates. Within a block, every probe is compared with every template.

    In the methods, `probes` are row indices in `features` and `templates` are template indices, paired elementwise.
    """

    features: Features
    #: For each template, its rows in `features`.
    templates: list[Array]
    #: For each block, its probe rows and its template indices.
    blocks: list[tuple[Array, Array]]

    @cached_property
    def subject_ids(self) -> Array:
        """The subject of each row, as an integer in [0, `subject_count`)."""
        return np.unique(self.features.get_column("subject_id"), return_inverse=True)[1]

    @property
    def subject_count(self) -> int:
        return int(self.subject_ids.max()) + 1

    @cached_property
    def first_rows(self) -> Array:
        """The first row of each template, through which its subject, source and condition are looked up."""
        return np.array([rows[0] for rows in self.templates], np.intp)

    @cached_property
    def template_sizes(self) -> Array:
        """The number of photos in each template."""
        return np.array([len(rows) for rows in self.templates])

    @cached_property
    def source_ids(self) -> Array:
        """The source of each row, as an integer."""
        return np.unique(self.features.get_column("source"), return_inverse=True)[1]

    @cached_property
    def subject_counts_by_source(self) -> Array:
        """The number of subjects in each source. A subject counts in the source of its first row."""
        _, first_subject_rows = np.unique(self.subject_ids, return_index=True)
        return np.bincount(self.source_ids[first_subject_rows], minlength=self.source_ids.max() + 1)

    @cached_property
    def degraded(self) -> Array:
        """Whether each row is an augmented copy."""
        return self.features.conditions != CLEAN

    @cached_property
    def calibration_inputs(self) -> tuple[Array, Array]:
        """The calibration inputs of each row as a probe, and of each template."""
        quality = self.features.quality
        template_inputs = np.stack([build_template_inputs(quality[rows]) for rows in self.templates])
        return build_calibration_inputs(quality), template_inputs

    def get_undegraded_mask(self, probes: Array, templates: Array) -> Array:
        """Return the pairs in which neither the probe nor the template is degraded."""
        return ~(self.degraded[probes] | self.degraded[self.first_rows[templates]])

    def get_comparable_mask(self, probes: Array, templates: Array) -> Array:
        """Return the pairs whose probe or template is clearly recognisable. For others a verifier requests a retake."""
        probe_inputs, template_inputs = self.calibration_inputs
        return self.features.gate.is_comparable(
            probe_inputs[probes, RECOGNISABILITY_INPUT], template_inputs[templates, RECOGNISABILITY_INPUT]
        )

    def select_genuine(self) -> "Trials":
        """Return a copy with one block per subject, so that all pairs are genuine."""
        template_subjects = self.subject_ids[self.first_rows]
        blocks = [
            (rows, np.flatnonzero(template_subjects == self.subject_ids[rows[0]]))
            for rows in group_rows_by_subject(self.features).values()
        ]
        return replace(self, blocks=blocks)

    def compute_route_features(self, route: Route) -> tuple[RouteFeatures, RouteFeatures]:
        """Return the features that `route` computes for every row as a probe, and for every template."""
        descriptors = self.features.descriptors
        probe_inputs, template_inputs = self.calibration_inputs
        probes = route.build_probe_features(descriptors, probe_inputs)
        templates = route.build_template_features(descriptors, self.templates, template_inputs)
        return probes, templates

    def build_selector_inputs(self, probes: Array, templates: Array) -> Array:
        """Return the selector's inputs, with one row per pair."""
        return build_selector_inputs(
            self.features.quality[probes], self._template_quality[templates], self.template_sizes[templates]
        )

    @cached_property
    def _template_quality(self) -> Array:
        return np.stack([self.features.quality[rows].mean(axis=0) for rows in self.templates])


def build_training_trials(features: Features, seed: int) -> Trials:
    """Return trials that compare each row of `features` with undegraded templates and with identically degraded rows.

    The undegraded templates have one photo or several, drawn with `seed`.
    """
    random = np.random.default_rng(seed)
    templates: list[Array] = []
    blocks = []

    def add_block(probes: Array, block_templates: list[Array]) -> None:
        if block_templates:
            blocks.append((probes, len(templates) + np.arange(len(block_templates))))
            templates.extend(block_templates)

    for rows_by_subject in _iterate_subject_blocks(features):
        block_templates = []
        for rows in rows_by_subject:
            block_templates += _sample_templates(features, rows[features.conditions[rows] == CLEAN], random)
        add_block(np.concatenate(rows_by_subject), block_templates)
    for condition in np.unique(features.conditions[features.conditions != CLEAN]):
        rows = np.flatnonzero(features.conditions == condition)
        add_block(rows, list(rows[:, None]))
    return Trials(features, templates, blocks)


def _sample_templates(features: Features, rows: Array, random: np.random.Generator) -> list[Array]:
    """Return the rows of several templates, drawn from the undegraded `rows` of one subject."""
    templates = list(random.permutation(rows)[:SINGLE_PHOTO_TEMPLATE_COUNT, None])
    sizes = [size for size in TEMPLATE_SIZES if size < len(rows)]
    if TEMPLATE_SIZES[0] < len(rows) <= TEMPLATE_SIZES[1]:
        # A template of all the subject's photos has no genuine probe, but it contributes impostor scores.
        sizes.append(len(rows))
    for size in sizes:
        # Consecutive photos resemble those of one enrolment session.
        session_rows = np.roll(rows, random.integers(len(rows)))[:size]
        templates.append(features.select_template_rows(session_rows))
    return templates


def group_rows_by_subject(features: Features) -> dict[str, Array]:
    """Return the row indices in `features` for each subject id, in order of first appearance."""
    rows_by_subject = defaultdict(list)
    for row, sample in enumerate(features.samples):
        rows_by_subject[sample.subject_id].append(row)
    return {subject_id: np.array(rows) for subject_id, rows in rows_by_subject.items()}


def group_into_pools(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Return `samples` by pool name. Subjects are compared within their pool: a source, or a large group in one."""
    first_samples = {sample.subject_id: sample for sample in reversed(samples)}
    group_sizes = Counter((sample.source, sample.group) for sample in first_samples.values())
    pools = defaultdict(list)
    for sample in samples:
        first = first_samples[sample.subject_id]
        if group_sizes[first.source, first.group] >= MIN_SUBJECTS_PER_GROUP_POOL:
            pools[f"{first.source} {first.group}".strip()].append(sample)
        else:
            pools[first.source].append(sample)
    return pools


def _iterate_subject_blocks(features: Features) -> Iterator[list[Array]]:
    """Yield, for each block, the rows of each of its subjects."""
    rows_by_subject = group_rows_by_subject(features)
    for samples in group_into_pools(features.samples).values():
        subject_ids = dict.fromkeys(sample.subject_id for sample in samples)
        pool = [rows_by_subject[subject_id] for subject_id in subject_ids]
        block_count = math.ceil(len(pool) / MAX_SUBJECTS_PER_BLOCK)
        for start in range(block_count):
            yield pool[start::block_count]

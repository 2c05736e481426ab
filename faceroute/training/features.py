"""Extract quality and descriptors from many photos and their augmented copies, in parallel and through a cache."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from faceroute import cluster
from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.cluster import limit_to_one_thread
from faceroute.datasets.photos import Sample
from faceroute.errors import PhotoTooLarge, UnreadablePhoto
from faceroute.faces.decode import read_bytes
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.quality.gate import MULTIPLE_FACES, Gate
from faceroute.quality.vector import MEASURES, RECOGNISABILITY_COLUMN, Quality
from faceroute.recognizers.contracts import View
from faceroute.training.augmentation import (
    CALIBRATION_DEGRADATIONS,
    DEGRADATIONS,
    degrade_face,
    jitter_face,
    sample_degradations,
)
from faceroute.training.feature_cache import EntryKey, FeatureCache, derive_cipher
from faceroute.training.progress import SILENT_PROGRESS, Progress

# The values of the conditions are part of the cache keys.
CLEAN = "clean"
JITTERED = "varied"
MIXTURE = "mixed"
#: `CLEAN`, `JITTERED`, a key of `DEGRADATIONS`, or a range of mixture indices, from which the photo's content hash
#: selects one. All photos with the same mixture index get identical degradations, as if from one bad camera.
Condition = str | range
# Increment this when decoding, detection, quality, a degradation or a descriptor changes its output.
FEATURES_VERSION = 5

MAX_PHOTOS_PER_BATCH = 16
MAX_BYTES_PER_BATCH = 2**21
#: The fields of `Features` that are arrays with one row per sample.
_ARRAY_FIELDS = (
    "conditions",
    "content_hashes",
    "has_face",
    "usable",
    "quality",
    "treatments_applied",
    "treatment_attempt_counts",
)


@dataclass(frozen=True)
class Features:
    """A table with one row per photo or augmented copy. Rows without a face hold zeros."""

    samples: list[Sample]
    conditions: Array
    #: The first 8 bytes of the photo's SHA-256 digest. An augmented copy has the hash of its original.
    content_hashes: Array
    has_face: Array
    #: Whether the row has a single face that passes `gate`.
    usable: Array
    quality: Array
    #: Rows x the extractor's treatments.
    treatments_applied: Array
    treatment_attempt_counts: Array
    descriptors: Mapping[View, Array]
    gate: Gate
    #: The error message of each photo that could not be read. These photos have no row.
    unreadable: list[str] = field(default_factory=list)

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[Sample, int, Probe]], bundle: Bundle) -> "Features":
        """Build the table for `bundle` without the cache. `rows` has each usable photo's sample, hash and probe."""
        probes = [probe for _, _, probe in rows]
        treatments = bundle.treatments
        applied = [_count_treatments(probe.treatments, treatments) for probe in probes]
        attempted = [_count_treatments(probe.attempted_treatments, treatments) for probe in probes]
        return cls(
            samples=[sample for sample, _, _ in rows],
            conditions=np.full(len(rows), CLEAN),
            content_hashes=np.array([content_hash for _, content_hash, _ in rows], np.uint64),
            has_face=np.ones(len(rows), bool),
            usable=np.ones(len(rows), bool),
            quality=_stack_vectors([probe.quality_row[0] for probe in probes]),
            treatments_applied=_stack_vectors(applied, len(treatments)) > 0,
            treatment_attempt_counts=_stack_vectors(attempted, len(treatments)),
            descriptors={
                view: _stack_vectors([probe.extract_descriptor(view) for probe in probes]) for view in bundle.all_views
            },
            gate=bundle.gate,
        )

    @classmethod
    def concatenate_tables(cls, tables: Sequence["Features"]) -> "Features":
        """Return the rows of all `tables`, which must have the same views. `unreadable` is empty in the result."""
        tables = [table for table in tables if len(table)] or tables[:1]
        return cls(
            samples=list(chain.from_iterable(table.samples for table in tables)),
            descriptors={
                view: np.vstack([table.descriptors[view] for table in tables]) for view in tables[0].descriptors
            },
            gate=tables[0].gate,
            unreadable=[],
            **{name: np.concatenate([getattr(table, name) for table in tables]) for name in _ARRAY_FIELDS},
        )

    def __len__(self) -> int:
        return len(self.samples)

    def get_column(self, name: str) -> Array:
        """Return the `Sample` attribute `name` of every row, as an array of strings."""
        return np.array([getattr(sample, name) for sample in self.samples], dtype=str)

    def select_rows(self, selection: Array) -> "Features":
        """Return the rows in `selection`, which is a mask or an array of indices."""
        rows = np.arange(len(self))[selection]
        return Features(
            samples=[self.samples[row] for row in rows],
            descriptors={view: vectors[rows] for view, vectors in self.descriptors.items()},
            gate=self.gate,
            **{name: getattr(self, name)[rows] for name in _ARRAY_FIELDS},
        )

    def select_template_rows(self, rows: Array) -> Array:
        """Return those of one subject's `rows` that a verifier would enrol, or all of them if none is usable."""
        usable_rows = rows[self.usable[rows]]
        selected_rows = usable_rows[self.gate.select_template_photos(self.quality[usable_rows, RECOGNISABILITY_COLUMN])]
        return selected_rows if len(selected_rows) else rows


class VectorSpec(NamedTuple):
    """Identifies one vector of an augmented photo. The vector is empty if the photo has no face."""

    condition: str
    #: The random seed of the augmentation.
    seed: tuple[int, ...]
    #: None stands for the quality record of `_build_quality_record`.
    view: View | None


@dataclass(frozen=True)
class PhotoJob:
    """The input from which a worker computes the vectors of one photo."""

    name: str
    content: bytes
    specs: list[VectorSpec]


@dataclass(frozen=True)
class _FeatureRow:
    sample: Sample
    condition: str
    content_hash: int
    #: From `_build_quality_record`, or empty if the photo has no face.
    quality_record: Array
    descriptors: list[Array]


@limit_to_one_thread
def extract_sample_features(
    samples: Sequence[Sample],
    extractor: Extractor,
    views: Sequence[View],
    conditions: Sequence[Condition] = (CLEAN,),
    seed: int = 0,
    progress: Progress = SILENT_PROGRESS,
    task: str = "Reading faces",
) -> Features:
    """Return a row for each readable photo of `samples` under each of `conditions`, with the descriptors of `views`.

    Vectors that are not cached are computed with `extractor`. `seed` seeds the augmentations, and `task` is the label
    that `progress` shows.
    """
    FeatureCache.initialize_database()
    list_specs = partial(_list_vector_specs, conditions=conditions, views=views, seed=seed)
    extract_batch = partial(_extract_batch, extractor, list_specs)
    with cluster.map_in_parallel(extract_batch, _split_into_batches(samples)) as batches:
        results = list(progress.track_items(chain.from_iterable(batches), len(samples), task))
    rows: list[_FeatureRow] = []
    error_messages = []
    for result in results:
        if isinstance(result, str):
            error_messages.append(result)
        else:
            rows += result
    return _build_table(rows, error_messages, extractor, views)


def augment_probe(extractor: Extractor, original: Probe, condition: str, seed: tuple[int, ...]) -> Probe:
    """Return the probe that `extractor` gives for the photo of `original` under `condition`, drawn with `seed`.

    `condition` is `CLEAN`, `JITTERED`, a key of `DEGRADATIONS`, or a name that starts with `MIXTURE`. A probe without a
    face is returned unchanged.
    """
    face = original.face
    if condition == CLEAN or face is None:
        return original
    random = np.random.default_rng(seed)
    if condition == JITTERED:
        return extractor.create_probe(jitter_face(face, random), original.quality, ())
    if condition.startswith(MIXTURE):
        degradations = sample_degradations(CALIBRATION_DEGRADATIONS, random)
    else:
        degradations = [DEGRADATIONS[condition]]
    return extractor.extract_probe(degrade_face(face, degradations, random))


def _build_table(
    rows: Sequence[_FeatureRow], error_messages: list[str], extractor: Extractor, views: Sequence[View]
) -> Features:
    section_ends = np.cumsum([1, len(extractor.measures), len(extractor.treatments), len(extractor.treatments)])
    records = _stack_vectors([row.quality_record for row in rows], section_ends[-1])
    multiple_faces, quality, applied_counts, attempt_counts = np.hsplit(records, section_ends[:-1])
    has_face = np.array([len(row.quality_record) > 0 for row in rows], bool)
    gate = extractor.gate
    passes_gate = np.array(
        [not gate.get_retake_reasons(Quality(*values[: len(MEASURES)])) for values in quality.tolist()], bool
    )
    return Features(
        samples=[row.sample for row in rows],
        conditions=np.array([row.condition for row in rows], dtype=str),
        content_hashes=np.array([row.content_hash for row in rows], np.uint64),
        has_face=has_face,
        usable=has_face & passes_gate & (multiple_faces[:, 0] == 0),
        quality=quality,
        treatments_applied=applied_counts > 0,
        treatment_attempt_counts=attempt_counts,
        descriptors={
            view: _stack_vectors([row.descriptors[index] for row in rows]) for index, view in enumerate(views)
        },
        gate=gate,
        unreadable=error_messages,
    )


def _stack_vectors(vectors: Sequence[Array], min_width: int = 0) -> Array:
    """Return `vectors` as the rows of a float32 matrix, padded with zeros."""
    matrix = np.zeros((len(vectors), max([min_width, *map(len, vectors)])), np.float32)
    for index, vector in enumerate(vectors):
        matrix[index, : len(vector)] = vector
    return matrix


def _split_into_batches(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    byte_count = 0
    for sample in samples:
        batch.append(sample)
        with suppress(OSError, ValueError):  # The error is reported when the file is read.
            byte_count += sample.path.stat().st_size
        if len(batch) == MAX_PHOTOS_PER_BATCH or byte_count > MAX_BYTES_PER_BATCH:
            yield batch
            batch = []
            byte_count = 0
    yield batch


def _extract_batch(
    extractor: Extractor, list_specs: Callable[[int], list[VectorSpec]], samples: Sequence[Sample]
) -> list[list[_FeatureRow] | str]:
    """Return each photo's rows or error message. Files and the cache are accessed here, and never on a worker."""
    with closing(FeatureCache()) as cache:
        extractions = [_PhotoExtraction(sample, extractor, list_specs, cache) for sample in samples]
        pending = [extraction for extraction in extractions if extraction.job]
        if pending:
            results = cluster.run_job(_run_photo_jobs, extractor, [extraction.job for extraction in pending])
            new_entries = []
            for extraction, result in zip(pending, results, strict=True):
                new_entries += extraction.add_result(result)
            cache.put_vectors(new_entries)
    return [extraction.error_message or extraction.build_rows() for extraction in extractions]


class _PhotoExtraction:
    """The state of one photo during extraction. `job` requests the vectors that are not cached, if there are any."""

    def __init__(
        self, sample: Sample, extractor: Extractor, list_specs: Callable[[int], list[VectorSpec]], cache: FeatureCache
    ) -> None:
        self.error_message = ""
        self.job: PhotoJob | None = None
        try:
            content = read_bytes(sample.path)
        except UnreadablePhoto as error:
            self.error_message = str(error)
            return
        digest = hashlib.sha256(content).digest()
        cipher = derive_cipher(content)
        self._sample = sample
        self._content_hash = int.from_bytes(digest[:8])
        self._specs = list_specs(self._content_hash)
        self._vectors: dict[VectorSpec, Array] = {}
        self._missing_keys: dict[VectorSpec, EntryKey] = {}
        for spec in self._specs:
            key = EntryKey(_compute_lookup_key(extractor, digest, spec), cipher)
            vector = cache.get_vector(key)
            if vector is None:
                self._missing_keys[spec] = key
            else:
                self._vectors[spec] = vector
        if self._missing_keys:
            self.job = PhotoJob(str(sample.path), content, list(self._missing_keys))

    def add_result(self, result: list[Array] | str) -> list[tuple[EntryKey, Array]]:
        """Record the vectors or the error message that `job` gave, and return the new cache entries."""
        if isinstance(result, str):
            self.error_message = result
            return []
        self._vectors.update(zip(self._missing_keys, result, strict=True))
        return list(zip(self._missing_keys.values(), result, strict=True))

    def build_rows(self) -> list[_FeatureRow]:
        """Return one row per condition."""
        rows = []
        for spec in self._specs:
            if spec.view is None:
                rows.append(_FeatureRow(self._sample, spec.condition, self._content_hash, self._vectors[spec], []))
            else:
                rows[-1].descriptors.append(self._vectors[spec])
        return rows


def _list_vector_specs(
    content_hash: int, conditions: Sequence[Condition], views: Sequence[View], seed: int
) -> list[VectorSpec]:
    """Return, for each of `conditions`, the spec of the quality record and then those of `views`."""
    specs = []
    augmentation_seed: tuple[int, ...]
    for copy_index, condition in enumerate(conditions):
        if isinstance(condition, range):
            mixture_index = condition[(content_hash + copy_index) % len(condition)]
            name = f"{MIXTURE} {mixture_index}"
            augmentation_seed = (seed, mixture_index)
        else:
            name = condition
            augmentation_seed = () if condition == CLEAN else (content_hash, seed, copy_index)
        specs += [VectorSpec(name, augmentation_seed, view) for view in (None, *views)]
    return specs


def _compute_lookup_key(extractor: Extractor, photo_digest: bytes, spec: VectorSpec) -> bytes:
    """Return a 16-byte hash of everything that determines the vector `spec` of a photo."""
    policy = extractor.treatment_policy
    face_inputs = (
        photo_digest,
        (spec.condition, spec.seed),
        extractor.detector_name,
        extractor.quality_models,
        policy.identity if policy else None,
    )
    inputs: tuple[object, ...]
    if spec.view:
        inputs = (face_inputs, spec.view, extractor.descriptors[spec.view.descriptor].models)
    else:
        inputs = (face_inputs, extractor.measures, extractor.measure_specs, extractor.pose_model.tobytes())
    return hashlib.sha256(repr((FEATURES_VERSION, inputs)).encode()).digest()[:16]


def _run_photo_jobs(extractor: Extractor, jobs: Sequence[PhotoJob]) -> list[list[Array] | str]:
    """Return each job's vectors, or the error message if its photo cannot be decoded. This may run on a worker."""
    results: list[list[Array] | str] = []
    for job in jobs:
        try:
            results.append(_compute_photo_vectors(extractor, job))
        except (UnreadablePhoto, PhotoTooLarge) as error:
            results.append(str(error))
    return results


def _compute_photo_vectors(extractor: Extractor, job: PhotoJob) -> list[Array]:
    original = extractor.extract_probe(Photo(job.content, job.name))
    augmentations = {(spec.condition, spec.seed) for spec in job.specs}
    probes = {augmentation: augment_probe(extractor, original, *augmentation) for augmentation in augmentations}
    return [
        _compute_vector(extractor, probes[spec.condition, spec.seed], spec.view).astype(np.float32)
        for spec in job.specs
    ]


def _compute_vector(extractor: Extractor, probe: Probe, view: View | None) -> Array:
    if not probe.quality:
        return np.empty(0)
    if view:
        return probe.extract_descriptor(view)
    return _build_quality_record(probe, list(extractor.treatments))


def _build_quality_record(probe: Probe, treatments: Sequence[str]) -> Array:
    """Concatenate the multiple-faces flag, the quality vector, and the applied and attempted counts of `treatments`."""
    return np.concatenate(
        [
            [MULTIPLE_FACES in probe.retake_reasons],
            probe.quality_row[0],
            _count_treatments(probe.treatments, treatments),
            _count_treatments(probe.attempted_treatments, treatments),
        ]
    )


def _count_treatments(occurrences: Sequence[str], treatments: Sequence[str]) -> Array:
    return np.array([occurrences.count(name) for name in treatments])

"""Adapt a bundle to the gallery's subjects: threshold offsets, and the projections of refitted routes.

Both are computed from a sample of the stored templates. Any call may compute them in memory. Only operations that
write, such as an import, a move or closing the gallery, store them, which saves other processes the computation. An
erasure invalidates them.
"""

import io
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from faceroute.arrays import Array
from faceroute.bundle.model import Bundle
from faceroute.calibration.intervals import compute_wilson_interval
from faceroute.calibration.minimum_offsets import QUALITY_COVARIATES
from faceroute.calibration.model import RECOGNISABILITY_INPUT
from faceroute.errors import DamagedSubject
from faceroute.gallery.bundles import GAINS_KEY, REFIT_KEY, SUBJECT_COUNT_KEY
from faceroute.gallery.records import SiteRate
from faceroute.gallery.store import Store
from faceroute.gallery.templates import VECTOR_DTYPE, deserialize_probes
from faceroute.pipeline.template import Template, stack_features
from faceroute.recognizers.gallery_projection import GalleryProjection
from faceroute.recognizers.route import Route, RouteFeatures
from faceroute.selector.adapted_thresholds import AdaptedThresholds
from faceroute.storage.encryption import ADAPTATION_LABEL
from faceroute.storage.repository import Repository
from faceroute.storage.repository.gallery import AdaptationRow, GalleryState
from faceroute.storage.repository.subjects import RevisionRow

MIN_SUBJECTS = 20
SAMPLE_SIZE = 500
#: An adaptation is reused until more than this fraction of the sample has changed; with projections, until any has.
MAX_CHANGED_FRACTION = 0.02
#: A refitted route was calibrated on fits to this fraction of its subjects. With fewer left, it is not used.
MIN_FITTED_FRACTION = 2 / 3
#: The keys of the stored JSON. Each is also a field of `AdaptedThresholds`.
THRESHOLD_KEYS = ("rates", "shifts", "false_matches", "people", "subgroup_false_matches")


@dataclass(frozen=True)
class Adaptation:
    """What was computed from the gallery's subjects at one revision. The default changes nothing."""

    revision: int = -1
    #: The check value of the master key at that revision. The sample depends on that key.
    key_check: bytes = b""
    thresholds: AdaptedThresholds = field(default_factory=AdaptedThresholds)
    #: By route name.
    projections: dict[str, GalleryProjection] = field(default_factory=dict)
    #: The number of subjects if the projections were fitted to all of them, and otherwise 0.
    fitted_subject_count: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.thresholds.people or self.projections)

    def adapt_bundle(self, bundle: Bundle, for_subjects: bool) -> Bundle:
        """Return `bundle` with the projections in its refitted routes.

        With `for_subjects`, every reference is an enrolled subject. Impostors score lower against a subject who is
        part of the fit, by a gain that `refresh` measured, and that shrinks as the fit covers more subjects.
        """
        routes = {}
        for name, projection in self.projections.items():
            route = bundle.routes[name].adapt_to_gallery(projection)
            if for_subjects and self.fitted_subject_count:
                refit = bundle.provenance[REFIT_KEY]
                scale = min(1, refit[SUBJECT_COUNT_KEY] / self.fitted_subject_count)
                location = route.calibration.location.copy()
                location[0, [0, QUALITY_COVARIATES.stop]] -= np.multiply(refit[GAINS_KEY][name], scale)
                route = replace(route, calibration=replace(route.calibration, location=location))
            routes[name] = route
        return bundle.replace_routes(routes)

    def summarize_false_matches(self, bundle: Bundle, fmr: float) -> SiteRate | None:
        """Return the measured rate at the target `fmr`, or at the bundle's if that was not measured."""
        thresholds = self.thresholds
        if not thresholds.people:
            return None
        target_fmr = fmr if fmr in thresholds.rates else min(bundle.fmr, thresholds.rates[0])
        rate_index = thresholds.rates.index(target_fmr)
        comparison_count = thresholds.people * (thresholds.people - 1)
        subgroup_counts = thresholds.subgroup_false_matches[rate_index]
        subgroup_rate = compute_wilson_interval(subgroup_counts[0], subgroup_counts[1]) if subgroup_counts else None
        return SiteRate(
            people=thresholds.people,
            asked=target_fmr,
            false_matches=compute_wilson_interval(thresholds.false_matches[rate_index], comparison_count),
            threshold=bundle.build_cascade(target_fmr, adapted_thresholds=thresholds).plan.accept[-1],
            bundle_threshold=bundle.build_cascade(target_fmr).plan.accept[-1],
            subgroup_false_matches=subgroup_rate,
        )


NO_ADAPTATION = Adaptation()


def update_adaptation(store: Store, bundle: Bundle, cached: Adaptation) -> Adaptation:
    """Return the adaptation of `bundle` to the gallery as it is now. It writes nothing.

    That is the stored one if it is up to date, or else `cached` if that is, or else a newly computed one.
    """
    with store.database.begin_snapshot() as repository:
        sample = repository.sample_subjects(SAMPLE_SIZE)
        if len(sample) < MIN_SUBJECTS and not bundle.adapts_to_gallery:
            return NO_ADAPTATION
        state = repository.get_state()
        is_cache_usable = (
            not cached.is_empty
            and _is_up_to_date(bundle, sample, cached.revision)
            and _is_valid(repository, state, cached)
        )
        stored_revision = repository.find_adaptation_revision(bundle.fingerprint)
        is_stored_usable = stored_revision is not None and _is_up_to_date(bundle, sample, stored_revision)
        if is_stored_usable and not (is_cache_usable and stored_revision == cached.revision):
            row = repository.find_adaptation(bundle.fingerprint)
            assert row
            with suppress(DamagedSubject, ValueError, TypeError, KeyError):  # A corrupt row is computed again.
                return _deserialize_adaptation(store, state, row)
    return cached if is_cache_usable else _compute_adaptation(store, bundle)


def save_adaptation(store: Store, fingerprint: str, adaptation: Adaptation) -> None:
    """Store `adaptation` of the bundle `fingerprint`, unless it is empty, invalid, or no newer than the stored one."""
    if adaptation.is_empty:
        return
    with store.database.connect() as repository:
        stored_revision = repository.find_adaptation_revision(fingerprint)
    if stored_revision is not None and stored_revision >= adaptation.revision:
        return
    with store.database.begin_transaction(durable=False) as repository:
        state = repository.get_state(lock=True)
        if state.active_bundle == fingerprint and _is_valid(repository, state, adaptation):
            repository.replace_adaptation(_serialize_adaptation(store, state, adaptation))


def _is_up_to_date(bundle: Bundle, sample: list[RevisionRow], revision: int) -> bool:
    max_changed_count = 0 if bundle.adapts_to_gallery else MAX_CHANGED_FRACTION * len(sample)
    return sum(subject.revision > revision for subject in sample) <= max_changed_count


def _is_valid(repository: Repository, state: GalleryState, adaptation: Adaptation) -> bool:
    """Return whether no erasure, restore or key rotation has happened since `adaptation` was computed."""
    return (
        state.key_check == adaptation.key_check
        and not state.was_restored_after(adaptation.revision)
        and not repository.list_deletions(adaptation.revision)
    )


def _serialize_adaptation(store: Store, state: GalleryState, adaptation: Adaptation) -> AdaptationRow:
    arrays = {name: np.vstack([fit.mean, fit.projection]) for name, fit in adaptation.projections.items()}
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    cipher = store.key_ring.get_key(state.key_check).cipher
    return AdaptationRow(
        bundle=state.active_bundle,
        revision=adaptation.revision,
        fitted_subject_count=adaptation.fitted_subject_count,
        thresholds=json.dumps({key: getattr(adaptation.thresholds, key) for key in THRESHOLD_KEYS}),
        encrypted_projections=cipher.encrypt(ADAPTATION_LABEL, buffer.getvalue()),
    )


def _deserialize_adaptation(store: Store, state: GalleryState, row: AdaptationRow) -> Adaptation:
    cipher = store.key_ring.get_key(state.key_check).cipher
    arrays = np.load(io.BytesIO(cipher.decrypt(ADAPTATION_LABEL, row.encrypted_projections)))
    projections = {name: GalleryProjection(array[0], array[1:]) for name, array in arrays.items()}
    values = json.loads(row.thresholds)
    thresholds = AdaptedThresholds(**{key: values[key] for key in THRESHOLD_KEYS})
    return Adaptation(row.revision, state.key_check, thresholds, projections, row.fitted_subject_count)


@dataclass(frozen=True)
class _Sample:
    state: GalleryState
    #: The number of sampled subjects, including those without a usable template.
    size: int
    is_whole_gallery: bool
    templates: list[Template]
    #: The serialized probe of each subject in `templates`.
    probes: list[bytes]
    #: A boolean matrix of the duplicate links among the subjects in `templates`.
    links: Array


def _read_sample(store: Store, bundle: Bundle) -> _Sample:
    templates = []
    probes = []
    indices: dict[int, int] = {}
    with store.database.begin_snapshot() as repository:
        state = repository.get_state()
        row_ids = [subject.row_id for subject in repository.sample_subjects(SAMPLE_SIZE)]
        is_whole_gallery = not repository.has_subjects(SAMPLE_SIZE + 1)
        for record in store.decrypt_subjects(repository.list_subjects(row_ids, "template_and_probe")):
            with suppress(DamagedSubject):
                template = record.decrypt_template(bundle)
                probe = record.decrypt_probe()
                if template and probe:
                    recognisability = np.frombuffer(probe, VECTOR_DTYPE).item(RECOGNISABILITY_INPUT)
                    templates.append(template.impute_recognisability(recognisability))
                    probes.append(probe)
                    indices[record.row.row_id] = len(indices)
        links = np.zeros((len(indices), len(indices)), bool)
        for link in repository.list_links(indices):
            if link.other_row_id in indices:
                links[indices[link.subject_row_id], indices[link.other_row_id]] = True
    return _Sample(state, len(row_ids), is_whole_gallery, templates, probes, links)


def _compute_adaptation(store: Store, bundle: Bundle) -> Adaptation:
    sample = _read_sample(store, bundle)
    subject_count = len(sample.templates)
    if not subject_count:
        return NO_ADAPTATION
    references = {name: stack_features(bundle, sample.templates, name) for name in bundle.routes}
    fitted_routes = [name for name, route in bundle.routes.items() if route.gallery_projection]
    projections = {}
    if (
        bundle.adapts_to_gallery
        and subject_count >= MIN_FITTED_FRACTION * bundle.provenance[REFIT_KEY][SUBJECT_COUNT_KEY]
    ):
        projections = {name: _fit_projection(bundle.routes[name], references[name]) for name in fitted_routes}
    adaptation = Adaptation(
        revision=sample.state.revision,
        key_check=sample.state.key_check,
        projections=projections,
        fitted_subject_count=subject_count if subject_count == sample.size < SAMPLE_SIZE else 0,
    )
    if subject_count < MIN_SUBJECTS:
        return adaptation

    adapted_bundle = adaptation.adapt_bundle(bundle, for_subjects=True)
    probes = deserialize_probes(adapted_bundle, sample.probes)
    z_scores = {
        name: route.compute_evidence(probes[name], references[name]).z_score
        for name, route in adapted_bundle.routes.items()
    }
    # A route that was fitted to these subjects separates them better than it will separate unseen impostors.
    thresholds = AdaptedThresholds.from_scores(
        z_scores, bundle.thresholds, bundle.fmr, fitted_routes, sample.links, not sample.is_whole_gallery
    )
    return replace(adaptation, thresholds=thresholds)


def _fit_projection(route: Route, references: RouteFeatures) -> GalleryProjection:
    """Fit the projection of a classical `route`, whose templates repeat their photos' vectors to fill all slots."""
    (scorer,) = route.scorers
    (embeddings,) = references.embeddings
    vectors_by_subject = []
    for embedding in embeddings:
        slots = embedding[:-1].reshape(-1, len(scorer.centre))
        distinct_slots = {slot.tobytes(): slot for slot in slots}
        vectors_by_subject.append(np.array(list(distinct_slots.values())))
    labels = np.repeat(range(len(embeddings)), [len(vectors) for vectors in vectors_by_subject])
    return scorer.fit_gallery_projection(np.vstack(vectors_by_subject), labels)

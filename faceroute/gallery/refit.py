"""Refit the classical routes to the gallery's subjects. A refit always starts from the base bundle."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from faceroute.bundle.model import Bundle
from faceroute.cluster import limit_to_one_thread
from faceroute.datasets.photos import Sample
from faceroute.errors import DamagedSubject, InvalidDataset
from faceroute.gallery import bundles
from faceroute.gallery.adaptation import MIN_SUBJECTS
from faceroute.gallery.bundles import LoadedBundle
from faceroute.gallery.crops import decode_crop_probe
from faceroute.gallery.duplicates import find_stored_duplicates
from faceroute.gallery.records import OnProgress
from faceroute.gallery.search import Searcher
from faceroute.gallery.store import Store
from faceroute.recognizers.gallery_projection import GalleryProjection
from faceroute.training.adapted_routes import list_adaptable_routes
from faceroute.training.features import CLEAN, MIXTURE, Features, augment_probe
from faceroute.training.refit import refit_bundle
from faceroute.training.train import COPIES_PER_MIXTURE, MIN_MIXTURES

#: A refit reads the most recently changed subjects, and the latest photos of each.
MAX_SUBJECT_COUNT = 300
MAX_PHOTOS_PER_SUBJECT = 5


@limit_to_one_thread
def refit_to_gallery(searcher: Searcher, loaded: LoadedBundle, progress: OnProgress | None) -> tuple[Bundle, Bundle]:
    """Refit the active bundle `loaded`, and return two forms of the result.

    The first has empty projections, which the gallery fits to its current subjects. The second holds its projections,
    and works without the gallery. Raises `InvalidDataset` without a classical route or with too few subjects.
    """
    store = searcher.store
    base = loaded.lineage[-1]
    if not list_adaptable_routes(base):
        raise InvalidDataset("the gallery's bundle has no classical route, so there is nothing to refresh")
    state = store.get_state()
    features = _extract_features(store, loaded, _select_subjects(searcher, loaded, state.revision), progress)
    _, photo_counts = np.unique(features.get_column("subject_id")[features.conditions == CLEAN], return_counts=True)
    usable_count = np.count_nonzero(photo_counts > 1)
    if usable_count < MIN_SUBJECTS:
        raise InvalidDataset(
            f"a refresh needs {MIN_SUBJECTS} subjects with two photos or more each; the gallery has {usable_count}"
        )

    fitted, gains = refit_bundle(base, features)
    empty_routes = {
        name: route.adapt_to_gallery(GalleryProjection.create_empty(len(route.gallery_projection.mean)))
        for name, route in fitted.routes.items()
        if route.gallery_projection
    }
    origin = {
        bundles.GALLERY_ID_KEY: state.id,
        bundles.BASE_KEY: base.fingerprint,
        bundles.SUBJECT_COUNT_KEY: len(photo_counts),
    }
    adaptive_origin = origin | {bundles.ADAPTS_KEY: True, bundles.GAINS_KEY: gains}
    standalone_origin = origin | {bundles.REVISION_KEY: state.revision}
    return (
        replace(fitted.replace_routes(empty_routes), provenance=base.provenance | {bundles.REFIT_KEY: adaptive_origin}),
        replace(fitted, provenance=base.provenance | {bundles.REFIT_KEY: standalone_origin}),
    )


def _select_subjects(searcher: Searcher, loaded: LoadedBundle, revision: int) -> list[int]:
    """Return the row ids to fit to, one for each face. A duplicate, linked or not, would count as an impostor."""
    with searcher.store.database.connect() as repository:
        row_ids = repository.list_latest_distinct_row_ids(revision, MAX_SUBJECT_COUNT)
    selected_row_ids: list[int] = []
    for row_id in row_ids:
        if find_stored_duplicates(searcher, loaded.bundle, loaded.extractor, row_id).isdisjoint(selected_row_ids):
            selected_row_ids.append(row_id)
    return selected_row_ids


def _extract_features(store: Store, loaded: LoadedBundle, row_ids: list[int], progress: OnProgress | None) -> Features:
    """Return the features of the subjects' photos, and of one augmented copy of each.

    They stay in memory, since an erasure could not delete them from the training cache.
    """
    rows = []
    conditions = []
    mixture_count = max(MIN_MIXTURES, len(row_ids) * MAX_PHOTOS_PER_SUBJECT // COPIES_PER_MIXTURE)
    for subject_number, row_id in enumerate(row_ids, 1):
        crops: list[bytes] = []
        with suppress(DamagedSubject):
            _, crops = store.load_crops(row_id)
        for position, crop in enumerate(crops[-MAX_PHOTOS_PER_SUBJECT:]):
            content_hash = int.from_bytes(hashlib.sha256(crop).digest()[:8])
            mixture_index = (subject_number + position) % mixture_count
            clean_probe = decode_crop_probe(loaded.extractor, crop)
            for condition in (CLEAN, f"{MIXTURE} {mixture_index}"):
                probe = augment_probe(loaded.extractor, clean_probe, condition, (mixture_index,))
                if probe.retake_reasons:
                    break
                rows.append(
                    (Sample(Path(), str(row_id)), content_hash, probe.copy_for_pickling(loaded.bundle.all_views))
                )
                conditions.append(condition)
        if progress:
            progress(subject_number, len(row_ids))
    return replace(Features.from_rows(rows, loaded.bundle), conditions=np.array(conditions, str))

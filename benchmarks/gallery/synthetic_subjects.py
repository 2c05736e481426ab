"""Write synthetic subjects directly to a gallery's database.

`Gallery.enrol` takes photos, and no data set has 100,000 subjects. This is the only benchmark module that uses the
internals of `faceroute.gallery` and `faceroute.storage`.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator

import faceroute
from faceroute.gallery.enrolment import create_subject, write_photos
from faceroute.gallery.store import Store
from faceroute.gallery.templates import StoredTemplate, get_search_routes
from faceroute.quality.vector import MEASURES
from faceroute.storage.encryption import KeyRing

WRITE_BATCH_SIZE = 1000


def add_synthetic_subjects(
    gallery: faceroute.Gallery, source_photos: Sequence[Path], non_mated_photo: Path, indices: range
) -> None:
    """Add the subject "synthetic INDEX" for each of `indices`, with an empty crop and a permuted template.

    The templates derive from `source_photos`. The gallery estimates its FMR with one stored probe per subject, which
    must not match any enrolled subject, so every synthetic subject stores the probe of `non_mated_photo`.
    """
    store = Store(gallery.ledger.database, KeyRing())
    bundle = gallery.verifier.bundle
    sources = [StoredTemplate.from_probes(bundle, [gallery.verifier.probe(path)]) for path in source_photos]
    non_mated_probe = StoredTemplate.from_probes(bundle, [gallery.verifier.probe(non_mated_photo)]).probe
    search_route_count = len(get_search_routes(bundle))
    rng = np.random.default_rng(0)
    for start in range(0, len(indices), WRITE_BATCH_SIZE):
        with store.begin_change() as (repository, state):
            revision = state.revision
            for index in indices[start : start + WRITE_BATCH_SIZE]:
                source = sources[index % len(sources)]
                assert source.template and source.index_vector, "a source photo has no usable face"
                template = _roll_template(source.template, rng)
                index_vector = _permute_index_vector(source.index_vector, search_route_count, rng)
                stored = StoredTemplate(source.bundle, template, index_vector, non_mated_probe)
                row_id, cipher = create_subject(
                    store, repository, state._replace(revision=revision), f"synthetic {index}"
                )
                revision += 1
                write_photos(repository, revision, row_id, cipher, 0, [b""], [stored])
            repository.set_revision(revision)
    gallery.prepare_search()  # Saves the search index, which `Gallery.enrol` would have maintained.


def _roll_template(template: bytes, rng: Generator) -> bytes:
    """Cyclically shift the floats of a serialized `template` that follow its header line and quality measures."""
    offset = template.index(b"\n") + 1 + 8 * len(MEASURES)
    values = np.frombuffer(template, "<f4", offset=offset)
    return template[:offset] + np.roll(values, rng.integers(1, len(values))).tobytes()


def _permute_index_vector(index_vector: bytes, route_count: int, rng: Generator) -> bytes:
    """Permute each search route's embedding, and keep the cohort mean that follows it."""
    rows = np.frombuffer(index_vector, "<f4").reshape(route_count, -1).copy()
    rows[:, :-1] = rng.permuted(rows[:, :-1], axis=1)
    return rows.tobytes()

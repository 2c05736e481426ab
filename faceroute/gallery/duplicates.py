"""Find the ids that show the same face.

A link joins two ids whose own photos match. It is symmetric but not transitive. Every new id is compared with all ids
of its face anyway, and one morph or false link must not join two subjects, nor a chain of them a whole gallery.
"""

from collections.abc import Sequence
from contextlib import suppress

from faceroute.bundle.model import Bundle
from faceroute.errors import DamagedSubject
from faceroute.gallery.crops import decode_crop_probe
from faceroute.gallery.search import Searcher
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.storage.repository import Repository

#: The probability that the photos of one enrolment link a new face to another subject, or to a suspended one.
FALSE_LINK_RATE = 3e-3
MAX_SEARCHED_PHOTOS = 3


def find_duplicates(searcher: Searcher, repository: Repository, bundle: Bundle, probes: Sequence[Probe]) -> set[int]:
    """Return the row ids of the subjects who have the face in `probes`, which are usable photos of one subject.

    Only the first `MAX_SEARCHED_PHOTOS` are searched for, and `FALSE_LINK_RATE` is divided among them.
    """
    searched_probes = probes[:MAX_SEARCHED_PHOTOS]
    row_ids = set[int]()
    for probe in searched_probes:
        rate = FALSE_LINK_RATE / len(searched_probes)
        search = searcher.search_route(repository, bundle, bundle.strongest_route, probe, rate)
        row_ids.update(match.row_id for match in search.matches)
        row_ids.update(search.suspended_matches)
    return row_ids


def find_stored_duplicates(searcher: Searcher, bundle: Bundle, extractor: Extractor, row_id: int) -> set[int]:
    """Return the row ids of the subjects who match the first photo of the subject `row_id`, linked or not.

    The set usually contains `row_id` itself, and is empty if that photo is corrupt or unusable.
    """
    crops: list[bytes] = []
    with suppress(DamagedSubject):
        _, crops = searcher.store.load_crops(row_id)
    if not crops:
        return set()
    probe = decode_crop_probe(extractor, crops[0])
    if probe.retake_reasons:
        return set()
    with searcher.store.database.begin_snapshot() as repository:
        return find_duplicates(searcher, repository, bundle, [probe])

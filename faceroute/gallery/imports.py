"""Import a list of subjects, so that repeating the import changes nothing and enrols no erased subject."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from faceroute import cluster, errors
from faceroute.datasets.ids import get_comparison_key
from faceroute.datasets.subject_lists import SubjectEntry
from faceroute.gallery.gallery import Gallery
from faceroute.gallery.records import Enrolment

# Any other error, such as an unavailable database, would affect every subject.
PER_SUBJECT_ERRORS = (
    errors.InvalidSubject,
    errors.DamagedSubject,
    errors.NoUsableFace,
    errors.DifferentPerson,
    errors.TooManyPhotos,
    errors.UnreadablePhoto,
    errors.PhotoTooLarge,
)
MAX_IDS_IN_MESSAGE = 20
#: The longest zero-padded form in which a numeric id is looked up among the erased ones.
MAX_PADDED_ID_LENGTH = 12


@dataclass(frozen=True)
class EnrolOutcome:
    """The outcome of importing one subject. The field names are part of the JSON output."""

    #: The id in the gallery. None for photos that are in no subject's directory.
    subject: str | None
    #: False if the gallery was left as it was, for the reasons in `dropped`.
    enrolled: bool = False
    added: int = 0
    duplicates: int = 0
    dropped: list[str] = field(default_factory=list)
    look_alikes: list[str] = field(default_factory=list)
    #: The id in the imported list, if the gallery has this subject under another.
    listed_as: str | None = None

    @classmethod
    def from_enrolment(cls, enrolment: Enrolment) -> Self:
        """Return the outcome of a successful `enrolment`."""
        return cls(
            enrolment.subject.id, True, enrolment.added, enrolment.duplicates, enrolment.dropped, enrolment.look_alikes
        )


@cluster.limit_to_one_thread
def import_subjects(
    gallery: Gallery,
    subjects: Mapping[str, SubjectEntry],
    *,
    replace_photos: bool = False,
    include_erased: bool = False,
    track_progress: Callable[[Iterator[EnrolOutcome]], Iterable[EnrolOutcome]] = iter,
) -> list[EnrolOutcome]:
    """Enrol `subjects`, which are keyed by id, in parallel, and return an outcome for each.

    A subject whom the gallery has under their name, or under another spelling of their id, is recognised by a photo
    that is stored already, and keeps that id. A problem with one subject does not stop the others.
    `replace_photos` is `replace` of `Gallery.enrol`. `track_progress` wraps the outcomes as they are produced.

    Unless `include_erased` is set, it raises `InvalidDataset` before any change if it would enrol an erased subject.
    """
    stored_ids, ambiguous_ids = _resolve_stored_ids(gallery, subjects)
    if not include_erased:
        _reject_erased(gallery, {key: entry for key, entry in subjects.items() if key not in stored_ids})

    def enrol_subject(listed_id: str) -> EnrolOutcome:
        if listed_id in ambiguous_ids:
            message = (
                f"the gallery has {ambiguous_ids[listed_id]!r} with other photos, who may be the same person. If so, "
                "use that id in the list; if not, enrol this subject once with `faceroute enrol ID PHOTO`"
            )
            return EnrolOutcome(listed_id, dropped=[message])
        entry = subjects[listed_id]
        stored_id = stored_ids.get(listed_id, listed_id)
        if get_comparison_key(stored_id) != get_comparison_key(listed_id):
            # The import that stored this subject under their name stored no details, and repeating it must not either.
            entry = SubjectEntry(entry.photos)
        try:
            enrolment = gallery.enrol(
                stored_id,
                entry.photos,
                replace_photos,
                skip_unreadable=not replace_photos,  # Stored photos must not be replaced by an incomplete set.
                allow_erased=include_erased,
                name=entry.name,
                fields=entry.fields,
            )
            outcome = EnrolOutcome.from_enrolment(enrolment)
        except PER_SUBJECT_ERRORS as error:
            outcome = EnrolOutcome(stored_id, dropped=[str(error)])
        return outcome if stored_id == listed_id else replace(outcome, listed_as=listed_id)

    with cluster.map_in_parallel(enrol_subject, subjects) as results:
        outcomes = list(track_progress(results))
    if any(outcome.added for outcome in outcomes):
        gallery.maintenance_service.update_stored_adaptation()
    return outcomes


def _resolve_stored_ids(
    gallery: Gallery, subjects: Mapping[str, SubjectEntry]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return two maps from listed ids to ids in the gallery: the certain matches, and the ambiguous ones."""
    gallery_ids = {subject.id for subject in gallery.subjects(limit=2**31)}
    stored_ids = {listed_id: listed_id for listed_id in subjects if listed_id in gallery_ids}
    unlisted_ids = defaultdict[str, list[str]](list)
    for gallery_id in sorted(gallery_ids - stored_ids.keys()):
        unlisted_ids[get_comparison_key(gallery_id)].append(gallery_id)

    candidates: dict[str, list[str]] = {}
    for listed_id, entry in subjects.items():
        keys = dict.fromkeys(map(get_comparison_key, [listed_id, *entry.previous_ids]))
        similar_ids = [gallery_id for key in keys for gallery_id in unlisted_ids.get(key, ())]
        if similar_ids and listed_id not in stored_ids:
            candidates[listed_id] = similar_ids

    def find_stored_id(listed_id: str) -> str | None:
        for gallery_id in candidates[listed_id]:
            if gallery_id in (f"{listed_id}.0", f"{listed_id},0"):
                return gallery_id
            with suppress(errors.DamagedSubject, errors.InvalidSubject):
                if gallery.enrolment_service.has_any_photo(gallery_id, subjects[listed_id].photos):
                    return gallery_id
        return None

    with cluster.map_in_parallel(find_stored_id, candidates) as found_ids:
        stored_ids |= {key: found_id for key, found_id in zip(candidates, found_ids, strict=True) if found_id}
    # A stored subject who is matched to one row is not a candidate for a namesake.
    matched_ids = set(stored_ids.values())
    ambiguous_ids = {
        listed_id: gallery_id
        for listed_id, similar_ids in candidates.items()
        for gallery_id in similar_ids
        if listed_id not in stored_ids and gallery_id not in matched_ids
    }
    return stored_ids, ambiguous_ids


def _reject_erased(gallery: Gallery, new_subjects: Mapping[str, SubjectEntry]) -> None:
    """Raise `InvalidDataset` if any of `new_subjects` was erased under their id, or under one they had before."""
    spellings = {
        listed_id: [spelling for key in (listed_id, *entry.previous_ids) for spelling in _list_spellings(key)]
        for listed_id, entry in new_subjects.items()
    }
    erased_ids = gallery.subject_service.select_erased_ids(
        spelling for group in spellings.values() for spelling in group
    )
    descriptions = []
    for listed_id, group in spellings.items():
        erased_id = next((spelling for spelling in group if spelling in erased_ids), None)
        if erased_id:
            descriptions.append(repr(listed_id) if erased_id == listed_id else f"{listed_id!r} (as {erased_id!r})")
    if descriptions:
        omitted_count = len(descriptions) - MAX_IDS_IN_MESSAGE
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        raise errors.InvalidDataset(
            f"nothing was imported, because it would enrol erased subjects again: "
            f"{', '.join(descriptions[:MAX_IDS_IN_MESSAGE])}{suffix}. Remove them from the list or the directory; "
            "or to enrol them on purpose, pass --include-erased"
        )


def _list_spellings(subject_id: str) -> list[str]:
    """Return `subject_id` and its common other spellings. Erased ids are hashed, so each must be looked up."""
    if not subject_id.isdecimal():
        return [subject_id, subject_id.lower(), subject_id.upper(), subject_id.title()]
    digits = subject_id.lstrip("0") or "0"
    padded_ids = [digits.zfill(length) for length in range(len(digits), MAX_PADDED_ID_LENGTH + 1)]
    return [subject_id, f"{digits}.0", *padded_ids]

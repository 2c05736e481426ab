"""Enrol a subject: select the new photos that show them, and store those in one transaction.

The slow work is done before that transaction, which checks that neither the subject nor the bundle has changed.
"""

import math
import os
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from faceroute.errors import (
    DamagedSubject,
    InvalidSubject,
    LivenessRequired,
    NoUsableFace,
    PhotoTooLarge,
    TooManyPhotos,
    UnreadablePhoto,
)
from faceroute.gallery.active_bundle import ActiveBundle, BundleCache
from faceroute.gallery.crop_matching import CropPixels, extract_versions, is_same_photo
from faceroute.gallery.crops import add_rejected_digests, decode_crop_probe, get_rejected_digests
from faceroute.gallery.duplicates import find_duplicates
from faceroute.gallery.enrolment_photos import EnrolmentPhoto, EnrolmentPhotos
from faceroute.gallery.erasure import is_erased
from faceroute.gallery.identity_check import IdentityCheck
from faceroute.gallery.records import Caller
from faceroute.gallery.search import Searcher
from faceroute.gallery.store import (
    MAX_RETRY_COUNT,
    ConcurrentChange,
    Store,
    SubjectRecord,
    create_retry_limit_error,
    validate_subject_id,
)
from faceroute.gallery.templates import StoredTemplate, compute_templates
from faceroute.monitor import Monitor
from faceroute.pipeline.probe import Probe
from faceroute.pipeline.template import Template, select_template_probes
from faceroute.quality.liveness import PASSIVE, load_liveness_check
from faceroute.storage.encryption import CROP_LABEL, KEY_BYTES, SUBJECT_ID_LABEL, Cipher
from faceroute.storage.repository import Repository
from faceroute.storage.repository.gallery import GalleryState
from faceroute.verifier import PhotoOrProbe, Verifier, normalize_photo_list

#: The size of the largest template that calibration covers.
MAX_PHOTOS = 30
PHOTO_LIMIT_MESSAGE = f"a subject keeps at most {MAX_PHOTOS} photos"
MISMATCH = "it does not match the other photos"


class EnrolmentRequest(NamedTuple):
    """The arguments of `Gallery.enrol`, other than the photos and the details."""

    subject_id: str
    replace: bool
    skip_unreadable: bool
    allow_erased: bool
    caller: Caller | None


class EnrolmentSummary(NamedTuple):
    row_id: int
    added_count: int
    duplicate_count: int
    dropped: list[str]


class _Selection(NamedTuple):
    """Which photos the subject has after the enrolment."""

    #: None for a new subject.
    record: SubjectRecord | None
    #: The stored crops that stay.
    kept_crops: list[bytes]
    added_probes: dict[EnrolmentPhoto, Probe]
    #: The photos that do not show the subject.
    mismatches: list[EnrolmentPhoto]
    duplicate_count: int
    dropped: list[str]


@dataclass(frozen=True)
class EnrolmentService:
    """Implements `enrol` of `Gallery`."""

    store: Store
    bundles: BundleCache
    monitor: Monitor
    searcher: Searcher

    def enrol_subject(
        self, request: EnrolmentRequest, sources: Iterable[PhotoOrProbe] | PhotoOrProbe
    ) -> EnrolmentSummary:
        photos = self._read_photos(request, normalize_photo_list(sources))
        for _ in range(MAX_RETRY_COUNT):
            try:
                state = self.store.get_state()
                active = self.bundles.get_active_bundle(state.active_bundle)
                selection = self._select_photos(request, photos, active, state.revision)
                row_id = self._store_selection(request, selection, active, state.revision)
            except ConcurrentChange:
                continue
            return EnrolmentSummary(row_id, len(selection.added_probes), selection.duplicate_count, selection.dropped)
        raise create_retry_limit_error()

    def has_any_photo(self, subject_id: str, sources: Iterable[PhotoOrProbe]) -> bool:
        """Return whether any of the photos `sources` is stored for `subject_id`. Unreadable photos are skipped."""
        verifier = self.bundles.get_active_bundle().verifier
        _, crops = self.store.load_crops(subject_id)
        stored_pixels = [CropPixels.from_crop(crop) for crop in crops]
        for source in sources:
            with suppress(UnreadablePhoto, PhotoTooLarge):
                probe = source if isinstance(source, Probe) else verifier.probe(source)
                versions = extract_versions(probe.face) if probe.face else []
                if any(is_same_photo(pixels, versions) for pixels in stored_pixels):
                    return True
        return False

    def _read_photos(self, request: EnrolmentRequest, sources: Iterable[PhotoOrProbe]) -> EnrolmentPhotos:
        """Check and crop each photo. Only one whole photo is in memory at a time."""
        verifier = self.bundles.get_active_bundle().verifier
        liveness = verifier.liveness
        if not liveness and request.caller and request.caller.liveness == PASSIVE:
            liveness = load_liveness_check(PASSIVE)
        photos = EnrolmentPhotos(MAX_PHOTOS)
        for number, source in enumerate(sources, 1):
            name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"photo {number}"
            if len(photos.accepted) == MAX_PHOTOS:
                photos.dropped.append(f"{name}: {PHOTO_LIMIT_MESSAGE}")
                continue
            try:
                photos.add_photo(verifier, liveness, name, source)
            except (UnreadablePhoto, PhotoTooLarge) as error:
                if not request.skip_unreadable:
                    raise
                photos.dropped.append(str(error))
        if not (photos.accepted or photos.low_quality):
            raise _create_no_photo_error(photos.dropped)
        return photos

    def _select_photos(
        self, request: EnrolmentRequest, photos: EnrolmentPhotos, active: ActiveBundle, revision: int
    ) -> _Selection:
        record, stored_crops = self.store.load_crops(request.subject_id)
        new_photos, repeated_crops = photos.match_stored_crops(stored_crops)
        repeated_count = len(photos.accepted) - len(new_photos)
        kept_crops = repeated_crops if request.replace else stored_crops
        free_count = MAX_PHOTOS - len(kept_crops)
        # A repeated enrolment must not add a rejected photo because it matches one that the first run added.
        rejected_digests = {digest for crop in repeated_crops for digest in get_rejected_digests(crop)}

        dropped = list(photos.dropped)
        probes = {}
        for photo in new_photos:
            probe = photo.get_probe(active.verifier.extractor)
            if photo.digest in rejected_digests:
                reasons: tuple[str, ...] = (MISMATCH,)
            elif free_count <= 0:
                reasons = (PHOTO_LIMIT_MESSAGE,)
            else:
                reasons = probe.reasons or (photo.liveness_reasons if record else ())
            dropped += [f"{photo.name}: {reason}" for reason in reasons]
            if not reasons:
                probes[photo] = probe
        if not (probes or repeated_count):
            if new_photos and free_count <= 0:
                raise TooManyPhotos(f"{PHOTO_LIMIT_MESSAGE}; replace them to enrol new ones")
            raise _create_no_photo_error(dropped)

        matches = list(probes)
        suspended_routes = self.monitor.get_suspended_routes(active.loaded.fingerprint)
        if record and probes:
            if request.caller and request.caller.liveness not in (None, PASSIVE):
                raise LivenessRequired("this key requires a challenge, so it cannot add photos to an enrolled subject")
            verifier = active.get_adapted_verifiers(record.row.gallery_revision).for_subjects
            template = _load_template(verifier, record, stored_crops)
            matches = IdentityCheck(verifier, suspended_routes).select_additions(template, probes, repeated_count)
        elif len(probes) > 1:
            matches = IdentityCheck(active.get_general_verifier(revision), suspended_routes).select_first_photos(probes)
        mismatches = [photo for photo in probes if photo not in matches]
        dropped += [f"{photo.name}: {PHOTO_LIMIT_MESSAGE}" for photo in matches[free_count:]]
        dropped += [f"{photo.name}: {MISMATCH}" for photo in mismatches]
        added_probes = {photo: probes[photo] for photo in matches[:free_count]}
        return _Selection(
            record, kept_crops, added_probes, mismatches, photos.duplicate_count + repeated_count, dropped
        )

    def _store_selection(
        self, request: EnrolmentRequest, selection: _Selection, active: ActiveBundle, revision: int
    ) -> int:
        """Store the selected photos with their templates and duplicate links, and return the subject's row id."""
        record = selection.record
        if record and not selection.added_probes and len(selection.kept_crops) == record.row.photo_count:
            return record.row.row_id
        verifier = active.get_search_verifier(revision)
        kept_probes = [decode_crop_probe(verifier.extractor, crop) for crop in selection.kept_crops]
        searched_probes = list(selection.added_probes.values())
        templates = compute_templates(active.loaded.lineage, kept_probes + searched_probes)
        if request.replace:  # All links are then found again.
            searched_probes = [probe for probe in kept_probes if not probe.retake_reasons] + searched_probes
        rejected_digests = [photo.digest for photo in selection.mismatches]
        added_crops = [add_rejected_digests(photo.crop, rejected_digests) for photo in selection.added_probes]

        self.searcher.index.synchronize_and_save()
        with self.store.begin_change() as (repository, state):
            current_row_id = self.store.find_row_id(repository, request.subject_id, state)
            if state.active_bundle != active.loaded.fingerprint or _has_changed(repository, current_row_id, record):
                raise ConcurrentChange
            if not (record or request.allow_erased) and is_erased(self.store, repository, request.subject_id):
                raise InvalidSubject("the subject with this id was erased, and was not enrolled again")
            # Searching inside the transaction keeps two enrolments of one face from missing each other.
            duplicate_row_ids = find_duplicates(self.searcher, repository, verifier.bundle, searched_probes)
            if record:
                row_id = record.row.row_id
                cipher = record.cipher
            else:
                row_id, cipher = create_subject(self.store, repository, state, request.subject_id)
            if record and request.replace:
                self.searcher.index.delete_saved_block(repository, row_id)
                repository.delete_crops(row_id)
                repository.delete_links(row_id)
                crops = selection.kept_crops + added_crops
                write_photos(repository, state.revision + 1, row_id, cipher, 0, crops, templates)
                detail = f"photos replaced by {len(crops)}"
            else:
                kept_count = len(selection.kept_crops)
                write_photos(repository, state.revision + 1, row_id, cipher, kept_count, added_crops, templates)
                detail = f"photos added: {len(added_crops)}"
            repository.insert_links(row_id, duplicate_row_ids)
            repository.insert_event("enrolled", request.caller.name if request.caller else None, row_id, detail)
        return row_id


def create_subject(store: Store, repository: Repository, state: GalleryState, subject_id: str) -> tuple[int, Cipher]:
    """Insert a subject without photos, in the change that follows `state`. Return their row id and their cipher."""
    subject_id = validate_subject_id(subject_id)
    master_key = store.key_ring.get_active_keys(state)[0]
    id_digest = master_key.compute_id_digest(subject_id)
    subject_key = secrets.token_bytes(KEY_BYTES)
    cipher = Cipher(subject_key)
    row_id = state.revision + 1
    repository.insert_subject(
        row_id,
        id_digest,
        encrypted_id=cipher.encrypt(SUBJECT_ID_LABEL, subject_id.encode()),
        encrypted_key=master_key.encrypt_subject_key(id_digest, subject_key),
        created=time.time(),
    )
    return row_id, cipher


def write_photos(
    repository: Repository,
    revision: int,
    row_id: int,
    cipher: Cipher,
    kept_count: int,
    crops: Sequence[bytes],
    templates: Sequence[StoredTemplate],
) -> None:
    """Append `crops` to the `kept_count` crops of the subject `row_id`, and store their `templates`, at `revision`.

    Their templates for any other bundle are now outdated, and are deleted.
    """
    repository.insert_crops(row_id, kept_count, [cipher.encrypt(CROP_LABEL, crop) for crop in crops])
    repository.delete_templates(row_id)
    repository.insert_templates([template.to_row(row_id, cipher) for template in templates])
    repository.set_photo_count(row_id, kept_count + len(crops), revision, time.time())


def _has_changed(repository: Repository, row_id: int | None, record: SubjectRecord | None) -> bool:
    """Return whether the subject who now has `row_id` was created, changed or deleted since `record` was read."""
    revision = None if row_id is None else repository.find_subject_revision(row_id)
    return revision != (record.row.revision if record else None)


def _load_template(verifier: Verifier, record: SubjectRecord, crops: Sequence[bytes]) -> Template:
    """Return the template with which the subject in `record` is verified, or else one computed from their `crops`.

    If the quality gate rejects every crop, all are used. The FMR holds because each new photo is clearly recognisable,
    and a subject who needs new photos can then get only their own.
    """
    with suppress(DamagedSubject):
        template = record.decrypt_template(verifier.bundle)
        if template and not math.isnan(template.recognisability):
            return template
    probes = [decode_crop_probe(verifier.extractor, crop) for crop in crops]
    if not probes:
        raise DamagedSubject("this subject has no stored photo to check new ones against; erase and enrol them again")
    return Template.from_probes(verifier.bundle, select_template_probes(verifier.bundle, probes) or probes)


def _create_no_photo_error(dropped: list[str]) -> NoUsableFace:
    return NoUsableFace(f"no photo can be enrolled ({'; '.join(dropped) or 'none was given'})")

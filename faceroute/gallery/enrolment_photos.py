"""Prepare the photos of one enrolment: check the quality and liveness of each, and encode its crop."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from faceroute import cluster
from faceroute.faces.decode import PhotoSource, read_bytes
from faceroute.faces.photo import Photo
from faceroute.gallery.crop_matching import CropPixels, extract_versions, is_same_photo
from faceroute.gallery.crops import decode_crop_probe, encode_crop
from faceroute.pipeline.attempt import check_probe
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.quality.liveness import Liveness
from faceroute.quality.reasons import get_messages
from faceroute.recognizers.contracts import View
from faceroute.verifier import PhotoOrProbe, Verifier

DIGEST_LENGTH = 16


@dataclass(frozen=True, eq=False)
class EnrolmentPhoto:
    """A photo whose quality suffices for enrolment."""

    #: Its path, or "photo N".
    name: str
    crop: bytes
    #: A hash of the file, or of the crop if the photo was given neither as a path nor as bytes.
    digest: str
    #: The pixels by which `is_same_photo` recognises it.
    versions: list[CropPixels]
    #: Why it failed the liveness check. That matters only for a subject who is already enrolled.
    liveness_reasons: tuple[str, ...]
    #: None if another bundle than the enrolment's measured the face.
    probe: Probe | None

    def get_probe(self, extractor: Extractor) -> Probe:
        """Return the photo's probe for `extractor`, which is decoded from the crop if necessary."""
        if self.probe and self.probe.fingerprint == extractor.fingerprint:
            return self.probe
        return decode_crop_probe(extractor, self.crop)


class _CropResult(NamedTuple):
    #: Why the photo cannot be enrolled. If there is any reason, `crop` is empty.
    reasons: tuple[str, ...]
    crop: bytes
    probe: Probe | None
    versions: list[CropPixels]


@dataclass
class EnrolmentPhotos:
    """The photos of one enrolment. It holds only the regions around their faces."""

    #: The most photos of each kind to hold.
    max_count: int
    accepted: list[EnrolmentPhoto] = field(default_factory=list)
    #: The pixels of the faces that failed a quality check. An earlier release or bundle may have stored them.
    low_quality: list[list[CropPixels]] = field(default_factory=list)
    #: The number of photos that were given more than once.
    duplicate_count: int = 0
    #: One message for each reason why a photo was left out.
    dropped: list[str] = field(default_factory=list)

    def add_photo(self, verifier: Verifier, liveness: Liveness | None, name: str, source: PhotoOrProbe) -> None:
        """Check the photo `source`, and add it under `name`. Raises `UnreadablePhoto` or `PhotoTooLarge`."""
        liveness_reasons: tuple[str, ...] = ()
        # A worker returns only the crop, and a liveness check needs the whole photo.
        if cluster.is_connected() and not isinstance(source, Probe) and not liveness:
            content = read_bytes(source) if isinstance(source, str | os.PathLike) else source
            result = cluster.run_job(_crop_on_worker, verifier.extractor, content, name, verifier.bundle.all_views)
        else:
            probe = source if isinstance(source, Probe) else verifier.probe(source, name)
            result = _crop_probe(verifier.extractor, probe)
            if result.crop:
                liveness_reasons = get_messages(check_probe(probe, liveness, None))
        if not result.crop:
            self.dropped += [f"{name}: {reason}" for reason in result.reasons]
            if result.versions and len(self.low_quality) < self.max_count:
                self.low_quality.append(result.versions)
        elif any(photo.crop == result.crop for photo in self.accepted):
            self.duplicate_count += 1
        else:
            digest = _compute_digest(source, result.crop)
            self.accepted.append(
                EnrolmentPhoto(name, result.crop, digest, result.versions, liveness_reasons, result.probe)
            )

    def match_stored_crops(self, stored_crops: Sequence[bytes]) -> tuple[list[EnrolmentPhoto], list[bytes]]:
        """Return the accepted photos that are not among `stored_crops`, and the stored crops that were given again."""
        new_photos = list(self.accepted)
        repeated_crops = []
        for stored_crop in stored_crops:
            pixels = CropPixels.from_crop(stored_crop)
            same_photos = [photo for photo in self.accepted if is_same_photo(pixels, photo.versions)]
            if same_photos or any(is_same_photo(pixels, versions) for versions in self.low_quality):
                repeated_crops.append(stored_crop)
            new_photos = [photo for photo in new_photos if photo not in same_photos]
        return new_photos, repeated_crops


def _compute_digest(source: PhotoOrProbe, crop: bytes) -> str:
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        with open(source, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
    return hashlib.sha256(source if isinstance(source, bytes) else crop).hexdigest()[:DIGEST_LENGTH]


def _crop_on_worker(extractor: Extractor, content: PhotoSource, name: str, views: list[View]) -> _CropResult:
    result = _crop_probe(extractor, extractor.extract_probe(Photo(content, name)))
    return result._replace(probe=result.probe and result.probe.copy_for_pickling(views))


def _crop_probe(extractor: Extractor, probe: Probe) -> _CropResult:
    reasons = probe.retake_reasons
    if probe.quality and not reasons:
        reasons = probe.adapt_advice(*extractor.gate.get_retake_reasons(probe.quality, for_enrolment=True))
    versions = extract_versions(probe.face) if probe.face else []
    if reasons or not probe.face:
        return _CropResult(get_messages(reasons), b"", None, versions)
    crop, cropped_probe = encode_crop(extractor, probe)
    return _CropResult((), crop, cropped_probe if probe.fingerprint == extractor.fingerprint else None, versions)

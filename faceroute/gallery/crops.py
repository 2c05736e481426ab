"""Encode the crop that is stored of each enrolled photo, from which a template can be computed for any bundle.

A crop is a line of JSON with the face's position, followed by a JPEG of the region around the face.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import simplejpeg

from faceroute.arrays import Array
from faceroute.faces.detection import Detection
from faceroute.faces.face import CONTEXT_CORNERS, Face
from faceroute.faces.locate import refine_detection
from faceroute.faces.photo import Photo
from faceroute.pipeline.extractor import Extractor
from faceroute.pipeline.probe import Probe
from faceroute.quality.measures import JPEG_BLOCK_SIZE

# The keys of the header. They are part of the stored format.
DETECTOR_KEY = "detector"
REDUCTION_KEY = "reduction"
BOX_KEY = "box"
LANDMARKS_KEY = "points"
CONFIDENCE_KEY = "confidence"
ANGLE_KEY = "angle"
#: Present only if a treatment filtered the pixels.
MAX_RECOGNISABILITY_KEY = "most_recognisability"
REJECTED_DIGESTS_KEY = "rejected"

#: Calibration reads noise and sharpness, so compression must change neither.
JPEG_OPTIONS = {"quality": 98, "colorsubsampling": "444", "fastdct": False}


def encode_crop(extractor: Extractor, probe: Probe) -> tuple[bytes, Probe]:
    """Return the crop of the face in `probe`, and an equivalent probe that holds only the crop's pixels."""
    face = probe.face
    assert face
    pixels, detection, reduction = extract_window(face, face.photo)
    header = {
        DETECTOR_KEY: probe.detector_name,
        REDUCTION_KEY: reduction,
        BOX_KEY: detection.box.tolist(),
        LANDMARKS_KEY: detection.points.tolist(),
        CONFIDENCE_KEY: float(detection.confidence),
        ANGLE_KEY: detection.angle,
    }
    if face.photo is not face.photo.original:
        # If they were measured again, filtered pixels would get too high a recognisability.
        header[MAX_RECOGNISABILITY_KEY] = probe.recognisability
    cropped_face = Face.from_detection(Photo(pixels), detection)
    cropped_face.cache.update(face.cache)
    crop = json.dumps(header).encode() + b"\n" + simplejpeg.encode_jpeg(pixels, **JPEG_OPTIONS)
    return crop, extractor.create_probe(cropped_face, probe.quality, probe.retake_reasons)


def extract_window(face: Face, photo: Photo) -> tuple[Array, Detection, int]:
    """Return the RGB pixels of `photo` around `face`, the detection within them, and their reduction factor."""
    reduction = face.photo.select_reduction(face.scale)
    corners = face.to_photo @ CONTEXT_CORNERS / reduction
    # Compressing again changes the pixels least if the window starts on the photo's own grid of JPEG blocks.
    left, top = corners.min(axis=1).clip(0).astype(int) // JPEG_BLOCK_SIZE * JPEG_BLOCK_SIZE
    right, bottom = corners.max(axis=1).astype(int) + 1
    pixels = photo.get_pixels(reduction)[top:bottom, left:right].copy()
    # A reduced pixel lies at the centre of the pixels that it averages.
    detection = face.detection.apply_transform(1 / reduction, 0.5 / reduction - 0.5 - np.array([left, top]))
    return pixels, detection, reduction


def decode_crop(crop: bytes) -> tuple[dict[str, Any], Array, Detection]:
    """Return the header of `crop`, its RGB pixels, and the detection within them."""
    header, jpeg = _split_crop(crop)
    detection = Detection(
        np.array(header[BOX_KEY]), np.array(header[LANDMARKS_KEY]), header[CONFIDENCE_KEY], header.get(ANGLE_KEY, 0)
    )
    return header, simplejpeg.decode_jpeg(jpeg), detection


def decode_crop_probe(extractor: Extractor, crop: bytes) -> Probe:
    """Return the probe of `crop`. The face is taken from its stored position, so a bystander cannot replace it."""
    header, pixels, detection = decode_crop(crop)
    photo = Photo(pixels)
    if header[DETECTOR_KEY] != extractor.detector_name:
        detection = refine_detection(photo, extractor.detector, detection)
    face = Face.from_detection(photo, detection)
    quality = extractor.measure_quality(face)
    quality = replace(
        quality,
        face_size=quality.face_size * header[REDUCTION_KEY],
        eye_distance=quality.eye_distance * header[REDUCTION_KEY],
        recognisability=min(quality.recognisability, header.get(MAX_RECOGNISABILITY_KEY, 1)),
    )
    return extractor.create_probe(face, quality, extractor.gate.get_retake_reasons(quality))


def add_rejected_digests(crop: bytes, digests: Sequence[str]) -> bytes:
    """Return `crop` with the `digests` of the photos that its enrolment rejected, if any, in its header."""
    if not digests:
        return crop
    header, jpeg = _split_crop(crop)
    return json.dumps(header | {REJECTED_DIGESTS_KEY: digests}).encode() + b"\n" + jpeg


def get_rejected_digests(crop: bytes) -> list[str]:
    """Return the digests that `add_rejected_digests` stored in `crop`."""
    header, _ = _split_crop(crop)
    return header.get(REJECTED_DIGESTS_KEY, [])


def _split_crop(crop: bytes) -> tuple[dict[str, Any], bytes]:
    header_line, _, jpeg = crop.partition(b"\n")
    return json.loads(header_line), jpeg

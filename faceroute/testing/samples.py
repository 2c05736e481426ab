"""Sample faces for the contract checks: five ORL photos of each of twelve subjects."""

from dataclasses import replace
from functools import cache

import numpy as np

from faceroute.arrays import Array
from faceroute.datasets.photos import SAMPLE_FACES
from faceroute.faces.face import Face
from faceroute.faces.photo import Photo
from faceroute.recognizers.descriptors.texture import Texture
from faceroute.verifier import load

PHOTOS_PER_SUBJECT = 5
SUBJECT_IDS = np.repeat([f"s{number}" for number in range(11, 23)], PHOTOS_PER_SUBJECT)


def load_sample_faces() -> list[Face]:
    """Return a face for each of `SUBJECT_IDS`. They are copies, so a component that modifies one affects no other."""
    return [replace(face, crop=face.crop.copy(), grey=face.grey.copy()) for face in _detect_faces()]


def create_black_face() -> Face:
    """Return a face whose pixels are all 0."""
    return Face.from_detection(Photo(np.zeros((112, 92), np.uint8)), _detect_faces()[0].detection)


def compute_sample_vectors() -> Array:
    """Return a new array with a texture feature vector for each of `SUBJECT_IDS`."""
    return _extract_features().copy()


@cache
def _detect_faces() -> list[Face]:
    verifier = load("offline")
    faces = []
    for index, subject_id in enumerate(SUBJECT_IDS):
        photo = Photo(SAMPLE_FACES / subject_id / f"{index % PHOTOS_PER_SUBJECT + 1}.png")
        face = verifier.extractor.extract_probe(photo).face
        if face:
            faces.append(face)
    return faces


@cache
def _extract_features() -> Array:
    return np.stack(list(map(Texture().describe, _detect_faces())))[:, ::12]

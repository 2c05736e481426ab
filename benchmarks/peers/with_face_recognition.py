"""face_recognition with its default settings: dlib's HOG detector and ResNet."""

import io

import face_recognition
import numpy as np
from face_selection import compute_prominence
from PIL import Image

DISTANCE_THRESHOLD = 0.6


class Adapter:
    """See worker.py. With `max_size`, each photo is first downscaled to that many pixels in its longer dimension."""

    def __init__(self, max_size: int | None = None) -> None:
        self._max_size = max_size

    def create_template(self, photos: list[bytes]) -> np.ndarray | None:
        embeddings = [embedding for embedding in map(self._compute_embedding, photos) if embedding is not None]
        return np.mean(embeddings, axis=0) if embeddings else None

    def verify(self, probe: bytes, template: np.ndarray) -> tuple[bool, float | None]:
        embedding = self._compute_embedding(probe)
        if embedding is None:
            return False, None
        (distance,) = face_recognition.face_distance([template], embedding)
        return distance <= DISTANCE_THRESHOLD, -distance

    def _compute_embedding(self, photo: bytes) -> np.ndarray | None:
        image = Image.open(io.BytesIO(photo)).convert("RGB")
        if self._max_size:
            image.thumbnail((self._max_size, self._max_size), Image.Resampling.BILINEAR)
        pixels = np.array(image)
        locations = face_recognition.face_locations(pixels)
        if not locations:
            return None
        prominences = [
            compute_prominence((left, top, right - left, bottom - top), pixels.shape)
            for top, right, bottom, left in locations
        ]
        return face_recognition.face_encodings(pixels, [locations[np.argmax(prominences)]])[0]

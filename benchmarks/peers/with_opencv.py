"""OpenCV's YuNet and SFace, following OpenCV's tutorial: decode, detect, align, embed and compare."""

import os

import cv2
import numpy as np
from face_selection import compute_prominence

COSINE_THRESHOLD = 0.363


class Adapter:
    """See worker.py. With `max_size`, each photo is first downscaled to that many pixels in its longer dimension."""

    def __init__(self, max_size: int | None = None) -> None:
        cv2.setNumThreads(1)
        directory = os.environ["PEER_MODELS"]
        self._max_size = max_size
        self._detector = cv2.FaceDetectorYN.create(
            f"{directory}/face_detection_yunet_2023mar.onnx", "", (320, 320), 0.6
        )
        self._recognizer = cv2.FaceRecognizerSF.create(f"{directory}/face_recognition_sface_2021dec.onnx", "")
        self._subject_ids: list[str] = []
        self._templates = np.empty((0, 128), np.float32)

    def create_template(self, photos: list[bytes]) -> np.ndarray | None:
        embeddings = map(self._compute_embedding, photos)
        unit_vectors = [embedding / np.linalg.norm(embedding) for embedding in embeddings if embedding is not None]
        return np.mean(unit_vectors, axis=0) if unit_vectors else None

    def verify(self, probe: bytes, template: np.ndarray) -> tuple[bool, float | None]:
        embedding = self._compute_embedding(probe)
        if embedding is None:
            return False, None
        cosine = self._recognizer.match(embedding, template, cv2.FaceRecognizerSF_FR_COSINE)
        return cosine >= COSINE_THRESHOLD, cosine

    def compare(self, probe: bytes, reference: bytes) -> tuple[bool, float | None]:
        template = self.create_template([reference])
        if template is None:
            return False, None
        return self.verify(probe, template)

    def enrol(self, photo: bytes, subject_id: str) -> tuple[bool, None]:
        """Keep the template in memory; nothing is persisted."""
        template = self.create_template([photo])
        if template is None:
            return False, None
        self._subject_ids.append(subject_id)
        self._templates = np.vstack([self._templates, template])
        return True, None

    def identify(self, probe: bytes, subject_id: str) -> tuple[bool, None]:
        embedding = self.create_template([probe])
        if embedding is None:
            return False, None
        cosines = self._templates @ embedding.ravel()
        return cosines.max() >= COSINE_THRESHOLD and self._subject_ids[cosines.argmax()] == subject_id, None

    def _compute_embedding(self, photo: bytes) -> np.ndarray | None:
        image = decode_image(photo, self._max_size)
        self._detector.setInputSize(image.shape[1::-1])
        _, faces = self._detector.detect(image)
        if faces is None:
            return None
        subject_face = max(faces, key=lambda face: compute_prominence(face[:4], image.shape))
        return self._recognizer.feature(self._recognizer.alignCrop(image, subject_face))


def decode_image(photo: bytes, max_size: int | None) -> np.ndarray:
    """Return BGR pixels, downscaled if the longer dimension exceeds `max_size`."""
    image = cv2.imdecode(np.frombuffer(photo, np.uint8), cv2.IMREAD_COLOR)
    assert image is not None, "OpenCV cannot decode the photo"
    if max_size is None or max(image.shape) <= max_size:
        return image
    scale = max_size / max(image.shape)
    return cv2.resize(image, None, fx=scale, fy=scale)

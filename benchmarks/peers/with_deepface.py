"""DeepFace with YuNet and SFace, and otherwise its default settings."""

import cv2
import numpy as np
import onnxruntime
from deepface import DeepFace
from face_selection import compute_prominence
from with_opencv import decode_image

# Without `enforce_detection`, DeepFace embeds the whole photo if it detects no face, instead of raising an error.
OPTIONS = {"model_name": "SFace", "detector_backend": "yunet", "enforce_detection": False}


class SingleThreadSessionOptions(onnxruntime.SessionOptions):
    """DeepFace has no thread setting, and its default threads would contend for the one core of each process."""

    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = 1


onnxruntime.SessionOptions = SingleThreadSessionOptions
cv2.setNumThreads(1)


class Adapter:
    """See worker.py. With `max_size`, each photo is first downscaled to that many pixels in its longer dimension."""

    def __init__(self, max_size: int | None = None) -> None:
        self._max_size = max_size

    def create_template(self, photos: list[bytes]) -> list[float]:
        embeddings = np.array([self._compute_embedding(photo) for photo in photos])
        return (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).mean(axis=0).tolist()

    def verify(self, probe: bytes, template: list[float]) -> tuple[bool, float]:
        result = DeepFace.verify(decode_image(probe, self._max_size), template, silent=True, **OPTIONS)
        return result["verified"], -result["distance"]

    def _compute_embedding(self, photo: bytes) -> list[float]:
        image = decode_image(photo, self._max_size)
        faces = DeepFace.represent(image, **OPTIONS)
        prominences = [compute_prominence([face["facial_area"][key] for key in "xywh"], image.shape) for face in faces]
        return faces[np.argmax(prominences)]["embedding"]


def create_app() -> object:
    """Return DeepFace's own WSGI application, for Gunicorn."""
    from deepface.api.src.app import create_app

    return create_app()

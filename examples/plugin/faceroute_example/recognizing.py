"""The components of a route: a descriptor, a reducer and a matcher."""

import cv2
import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.faces.face import Face


class Edges:
    """The mean gradient magnitude in four directions, in each cell of a `cells` x `cells` grid."""

    models = ()

    def __init__(self, cells: int = 8) -> None:
        self._cells = cells

    def describe(self, face: Face) -> Array:
        dx = cv2.Sobel(face.grey, cv2.CV_32F, 1, 0)
        dy = cv2.Sobel(face.grey, cv2.CV_32F, 0, 1)
        edges = np.abs(np.dstack([dx, dy, dx + dy, dx - dy]))
        return np.sqrt(cv2.resize(edges, (self._cells, self._cells), interpolation=cv2.INTER_AREA)).ravel()


class RandomProjection:
    """Projects centred vectors onto `components` Gaussian random directions."""

    supervised = False

    def __init__(self, components: int = 64) -> None:
        self._components = components

    def fit(self, vectors: Array, subject_ids: Array) -> None:
        # A bundle stores the attributes that end in an underscore. The seed makes training reproducible.
        self.mean_ = vectors.mean(axis=0)
        self.directions_ = np.random.default_rng(0).standard_normal((vectors.shape[1], self._components), np.float32)

    def transform(self, vectors: Array) -> Array:
        return (vectors - self.mean_) @ self.directions_


class Median:
    """Cosine similarity to the median of a subject's vectors, which is robust to an outlier."""

    def enrol(self, vectors: Array, cohort: Array) -> Array:
        return unit_length(np.median(vectors, axis=0))

    def compare(self, probes: Array, templates: Array) -> Array:
        return probes @ templates.T

"""Adapt a classical route to one gallery's subjects, with a final linear map on the route's vectors.

The map is applied at comparison time. Templates therefore do not depend on it, and it can be refitted after an
enrolment or an erasure without rebuilding any template.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.recognizers.reducers.linear import compute_within_class_scatter

#: The weight of the identity matrix in the scatter matrix, which is singular with fewer photos than dimensions.
SHRINKAGE = 0.5


@dataclass(frozen=True)
class GalleryProjection:
    """A whitening map in d dimensions. The field names are stored in bundles and galleries, and must not change."""

    mean: Array
    #: A d x d matrix.
    projection: Array

    @classmethod
    def fit(cls, vectors: Array, subject_ids: Array, supervised: bool) -> Self:
        """Return the projection for the N x d `vectors` and their N `subject_ids`.

        With `supervised` it whitens the within-class scatter (LDA), and otherwise the total scatter (PCA). It keeps
        every direction, because those that do not separate the fitted subjects still separate impostors from them.
        """
        mean = vectors.mean(axis=0)
        if supervised:
            scatter = compute_within_class_scatter(vectors, subject_ids)
        else:
            scatter = (vectors - mean).T @ (vectors - mean)
        mean_eigenvalue = max(np.trace(scatter) / len(mean), 1e-9)
        regularized_scatter = (1 - SHRINKAGE) * scatter / mean_eigenvalue + SHRINKAGE * np.eye(len(mean))
        # Cosines are invariant under rotation, so every square root of the inverse gives the same scores.
        projection = np.linalg.inv(np.linalg.cholesky(regularized_scatter)).T
        return cls(mean.astype(np.float32), projection.astype(np.float32))

    @classmethod
    def create_empty(cls, dimension_count: int) -> Self:
        """Return an all-zero projection, which holds no subject's data and gives every pair a score of zero."""
        return cls(np.zeros(dimension_count, np.float32), np.zeros((dimension_count, dimension_count), np.float32))

    def __call__(self, rows: Array) -> Array:
        """Return `rows` with each vector projected and normalized. A row is one vector, or several concatenated."""
        return unit_length((rows.reshape(-1, len(self.mean)) - self.mean) @ self.projection).reshape(rows.shape)

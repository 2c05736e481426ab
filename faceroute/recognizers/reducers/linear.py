"""The base class of linear reducers, and the linear algebra that several of them use."""

from collections.abc import Sequence

import numpy as np

from faceroute.arrays import Array
from faceroute.recognizers.contracts import Reducer


class LinearReducer:
    """Subtracts `mean_`, then multiplies by the D x d `projection_`. Bundles store both names."""

    mean_: Array
    projection_: Array

    def transform(self, vectors: Array) -> Array:
        return (vectors - self.mean_) @ self.projection_


def merge_linear_reducers(reducers: Sequence[Reducer]) -> list[Reducer | LinearReducer]:
    """Return the same map as the fitted `reducers`, with consecutive linear ones merged into one float32 matrix."""
    merged_reducers: list[Reducer | LinearReducer] = []
    for reducer in reducers:
        if not isinstance(reducer, LinearReducer):
            merged_reducers.append(reducer)
            continue
        merged = LinearReducer()
        merged.mean_ = reducer.mean_.astype(np.float32)
        merged.projection_ = reducer.projection_.astype(np.float32)
        previous = merged_reducers[-1] if merged_reducers else None
        if isinstance(previous, LinearReducer):
            # Any input that `previous` maps to this reducer's mean is a valid mean for both together.
            gram = previous.projection_.T @ previous.projection_
            merged.mean_ = previous.mean_ + previous.projection_ @ np.linalg.solve(gram, merged.mean_)
            # BLAS multiplies one vector by a tall, narrow matrix faster when its columns are contiguous.
            merged.projection_ = np.asfortranarray(previous.projection_ @ merged.projection_)
            merged_reducers.pop()
        merged_reducers.append(merged)
    return merged_reducers


def compute_within_class_scatter(vectors: Array, subject_ids: Array) -> Array:
    """Return the D x D scatter of the N x D `vectors` around the means of their `subject_ids`."""
    _, subject_indices, vector_counts = np.unique(subject_ids, return_inverse=True, return_counts=True)
    subject_sums = np.zeros((len(vector_counts), vectors.shape[1]))
    np.add.at(subject_sums, subject_indices, vectors)
    residuals = vectors - (subject_sums / vector_counts[:, None])[subject_indices]
    return residuals.T @ residuals

"""Fisher's linear discriminant analysis. After PCA, it gives Fisherfaces (Belhumeur, Hespanha and Kriegman 1997)."""

from typing import ClassVar

import numpy as np

from faceroute.arrays import Array
from faceroute.errors import InvalidConfig
from faceroute.recognizers.contracts import validate_boolean, validate_integer, validate_range
from faceroute.recognizers.reducers.linear import LinearReducer, compute_within_class_scatter


class Lda(LinearReducer):
    """Projects onto at most `components` discriminant directions.

    `shrinkage`, from 0 to 1, is the weight of the identity matrix in the within-class scatter. With `whiten`, that
    scatter is equal in every direction; without it, the directions have unit norm, as in Fisherfaces. `fit` raises
    `InvalidConfig` if the scatter is singular. Bundles store the names of the options and of the fitted attributes.
    """

    supervised: ClassVar[bool] = True

    def __init__(self, components: int = 96, shrinkage: float = 0.1, whiten: bool = True) -> None:
        self.components = validate_integer("components", components)
        self.shrinkage = validate_range("shrinkage", shrinkage, 0, 1)
        self.whiten = validate_boolean("whiten", whiten)

    def fit(self, vectors: Array, people: Array) -> None:
        self.mean_ = vectors.mean(axis=0, dtype=np.float64)
        centred = vectors - self.mean_
        self._fit_projection(centred.T @ centred, compute_within_class_scatter(vectors, people))

    def _fit_projection(self, total_scatter: Array, within_scatter: Array) -> None:
        """Set `projection_` from two D x D scatter matrices.

        The total scatter gives the same directions as the between-class scatter. With shrinkage it also ranks the
        directions beyond the number of subjects, in which the between-class scatter is zero.
        """
        from scipy.linalg import eigh

        dimension_count = len(within_scatter)
        mean_eigenvalue = max(np.trace(within_scatter), 1e-6 * np.trace(total_scatter)) / dimension_count
        identity = np.eye(dimension_count)
        regularized_scatter = (1 - self.shrinkage) * within_scatter / mean_eigenvalue + self.shrinkage * identity
        try:
            _, eigenvectors = eigh(total_scatter, regularized_scatter)
        except np.linalg.LinAlgError as error:
            raise InvalidConfig(
                f"too few photos for LDA in {dimension_count} dimensions with shrinkage {self.shrinkage}; "
                "increase shrinkage, or reduce the dimensions first"
            ) from error
        directions = eigenvectors[:, ::-1][:, : self.components]
        if not self.whiten:
            directions /= np.linalg.norm(directions, axis=0)
        # An eigenvector's sign is arbitrary, so each one's largest entry is made positive.
        largest_entries = directions[np.abs(directions).argmax(axis=0), np.arange(directions.shape[1])]
        self.projection_ = (directions * np.sign(largest_entries)).astype(np.float32)

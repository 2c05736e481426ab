"""Incremental LDA, which adds and removes subjects without needing the other subjects' vectors."""

import numpy as np

from faceroute.arrays import Array
from faceroute.errors import InvalidDataset
from faceroute.recognizers.reducers.lda import Lda
from faceroute.recognizers.reducers.linear import compute_within_class_scatter


class IncrementalLda(Lda):
    """LDA that keeps its sufficient statistics, so it equals the batch fit exactly and stores no subject's vectors.

    The options are those of `Lda`. Bundles store their names, and those of the attributes that end in an underscore.
    """

    def fit(self, vectors: Array, people: Array) -> None:
        dimension_count = vectors.shape[1]
        self.count_ = np.zeros(())
        self.sum_ = np.zeros(dimension_count)
        # The sum of the vectors' outer products, and the within-class scatter.
        self.products_ = np.zeros((dimension_count, dimension_count))
        self.within_ = np.zeros((dimension_count, dimension_count))
        self.add(vectors, people)

    def add(self, vectors: Array, people: Array) -> None:
        """Refit with the additional N x D `vectors` and their labels `people`. Pass all of a subject's at once."""
        self._update_statistics(vectors.astype(np.float64), people, sign=1)

    def remove(self, vectors: Array, people: Array) -> None:
        """Refit without the subjects `people`, whose `vectors` must be exactly those that were added.

        Raise `InvalidDataset` if fewer than two vectors would remain.
        """
        remaining_count = self.count_ - len(vectors)
        if remaining_count < 2:
            raise InvalidDataset(
                f"incremental LDA needs at least 2 vectors, and removing {len(vectors)} would leave {remaining_count:g}"
            )
        self._update_statistics(vectors.astype(np.float64), people, sign=-1)

    def _update_statistics(self, vectors: Array, subject_ids: Array, sign: int) -> None:
        """Add the statistics of `vectors` for a `sign` of 1 or subtract them for -1, and refit the projection."""
        self.count_ = self.count_ + sign * len(vectors)
        self.sum_ = self.sum_ + sign * vectors.sum(axis=0)
        self.products_ = self.products_ + sign * (vectors.T @ vectors)
        self.within_ = self.within_ + sign * compute_within_class_scatter(vectors, subject_ids)
        self.mean_ = self.sum_ / self.count_
        self._fit_projection(self.products_ - np.outer(self.sum_, self.mean_), self.within_)

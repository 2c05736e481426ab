"""A scorer: a descriptor, reducers and a matcher in sequence, with scores normalized against a cohort."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faceroute.arrays import Array, unit_length
from faceroute.recognizers.contracts import Matcher, Reducer
from faceroute.recognizers.gallery_projection import GalleryProjection
from faceroute.recognizers.reducers.linear import LinearReducer, merge_linear_reducers

#: A face's cohort mean is the mean of its highest scores against the cohort, over this fraction of the cohort.
NEAREST_COHORT_FRACTION = 0.025
MIN_NEAREST_COHORT_COUNT = 5


@dataclass(frozen=True)
class Scorer:
    """The fitted components that turn descriptors into embeddings, and pairs of embeddings into scores."""

    #: The name of the single-scorer route that defines it. Fusion routes share that route's scorer.
    name: str
    #: The key of the descriptor for probes.
    descriptor: str
    #: The key of the descriptor for references: the same one, or a stronger one with the same vector space.
    reference_descriptor: str
    reducers: Sequence[Reducer]
    matcher: Matcher
    #: The vector that is subtracted from the reducers' output.
    centre: Array
    #: Cluster centres of other subjects' faces, as unit vectors.
    cohort: Array
    #: Set if the route is adapted to a gallery. It then replaces cohort normalization.
    gallery_projection: GalleryProjection | None = None

    def compute_embeddings(self, descriptors: Array, template_rows: Sequence[Array] | None = None) -> Array:
        """Return the rows that `compute_scores` takes: a vector or a template, with its cohort mean appended.

        Without `template_rows`, each of the N x D `descriptors` gives a probe. Otherwise each entry of `template_rows`,
        which lists one subject's rows in `descriptors`, gives a template.
        """
        vectors = self.reduce_descriptors(descriptors)
        if template_rows is None:
            return np.column_stack([vectors, self.compute_cohort_means(vectors @ self.cohort.T)])
        templates = np.stack([self.matcher.enrol(vectors[rows], self.cohort) for rows in template_rows])
        return np.column_stack([templates, self.compute_cohort_means(self.matcher.compare(self.cohort, templates).T)])

    def compute_scores(self, probes: Array, templates: Array) -> Array:
        """Return the `probes` x `templates` scores of two results of `compute_embeddings`.

        Typical faces and poor photos score high against every subject, so a pair's average cohort mean is subtracted.
        """
        projection = self.gallery_projection
        if projection:
            return self.matcher.compare(projection(probes[:, :-1]), projection(templates[:, :-1]))
        return self.matcher.compare(probes[:, :-1], templates[:, :-1]) - (probes[:, -1:] + templates[:, -1]) / 2

    def compute_cohort_means(self, cohort_scores: Array) -> Array:
        """Return the mean of the highest scores in each row of the N x cohort size array `cohort_scores`."""
        nearest_count = max(MIN_NEAREST_COHORT_COUNT, round(NEAREST_COHORT_FRACTION * len(self.cohort)))
        nearest_count = min(len(self.cohort), nearest_count)
        return np.partition(cohort_scores, -nearest_count, axis=1)[:, -nearest_count:].sum(axis=1) / nearest_count

    def fit_gallery_projection(self, vectors: Array, subject_ids: Array) -> GalleryProjection:
        """Return the projection for a gallery's `vectors`, from `reduce_descriptors`, and their `subject_ids`.

        It is LDA if one of the scorer's reducers is supervised, and otherwise PCA.
        """
        return GalleryProjection.fit(vectors, subject_ids, any(reducer.supervised for reducer in self.reducers))

    def reduce_descriptors(self, descriptors: Array) -> Array:
        """Return the N x D `descriptors` as N x d unit vectors, after the reducers and the subtraction of `centre`."""
        vectors = descriptors
        for reducer in self._merged_reducers:
            vectors = reducer.transform(vectors)
        return unit_length(vectors - self.centre)

    @cached_property
    def template_width(self) -> int:
        """The number of values in a template, without the cohort mean."""
        return len(self.matcher.enrol(self.cohort[:1], self.cohort))

    @cached_property
    def _merged_reducers(self) -> list[Reducer | LinearReducer]:
        return merge_linear_reducers(self.reducers)

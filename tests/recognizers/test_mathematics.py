"""LDA, incremental LDA and the SVM, each compared with an independent implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.svm import LinearSVC

from faceroute.arrays import unit_length
from faceroute.errors import InvalidDataset
from faceroute.recognizers.matchers import SvmClass, fit_svm
from faceroute.recognizers.reducers.ilda import IncrementalLda
from faceroute.recognizers.reducers.lda import Lda
from faceroute.recognizers.reducers.linear import merge_linear_reducers
from faceroute.recognizers.reducers.pca import Pca

SEEDS = st.integers(0, 10_000)


def generate_vectors(seed, subject_count=12, dimension_count=8):
    """Return two to six vectors for each subject, with correlated within-class noise, and their subject ids."""
    rng = np.random.default_rng(seed)
    subject_ids = np.repeat(np.arange(subject_count), rng.integers(2, 7, subject_count))
    noise = rng.normal(size=(len(subject_ids), dimension_count)) @ rng.normal(size=(dimension_count, dimension_count))
    subject_means = 3 * rng.normal(size=(subject_count, dimension_count))
    return subject_means[subject_ids] + noise + 5, subject_ids


@given(SEEDS)
def test_lda_spans_the_same_subspace_as_scikit_learn(seed):
    vectors, subject_ids = generate_vectors(seed, subject_count=5)
    # Perturbed copies give the within-class scatter full rank.
    vectors = np.vstack([vectors, vectors + vectors[::-1] / 9])
    subject_ids = np.tile(subject_ids, 2)
    lda = Lda(components=4, shrinkage=0)
    lda.fit(vectors, subject_ids)
    expected = LinearDiscriminantAnalysis(solver="eigen").fit(vectors, subject_ids).scalings_[:, :4]
    assert subspace_angles(lda.projection_.astype(float), expected).max() < 1e-2


@given(SEEDS, st.integers(3, 10), st.sets(st.integers(0, 11), max_size=5))
def test_incremental_lda_equals_batch_lda_after_additions_and_removals(seed, initial_count, removed_ids):
    vectors, subject_ids = generate_vectors(seed)
    incremental = IncrementalLda(components=5)
    is_initial = subject_ids < initial_count
    incremental.fit(vectors[is_initial], subject_ids[is_initial])
    for subject_id in range(initial_count, 12):
        rows = subject_ids == subject_id
        incremental.add(vectors[rows], subject_ids[rows])
    for subject_id in removed_ids:
        rows = subject_ids == subject_id
        incremental.remove(vectors[rows], subject_ids[rows])

    batch = Lda(components=5)
    is_remaining = ~np.isin(subject_ids, list(removed_ids))
    batch.fit(vectors[is_remaining], subject_ids[is_remaining])
    np.testing.assert_allclose(incremental.transform(vectors), batch.transform(vectors), atol=1e-3)


def test_incremental_lda_rejects_the_removal_of_all_subjects():
    vectors, subject_ids = generate_vectors(0)
    reducer = IncrementalLda()
    reducer.fit(vectors, subject_ids)
    with pytest.raises(InvalidDataset, match="at least 2 vectors"):
        reducer.remove(vectors, subject_ids)


@given(SEEDS)
def test_merged_linear_reducers_equal_their_composition(seed):
    vectors, subject_ids = generate_vectors(seed)
    pca = Pca(6, whiten=0.5)
    pca.fit(vectors, subject_ids)
    lda = Lda(3)
    lda.fit(pca.transform(vectors)[5:], subject_ids[5:])
    (merged,) = merge_linear_reducers([pca, lda])
    np.testing.assert_allclose(merged.transform(vectors), lda.transform(pca.transform(vectors)), atol=1e-3)


@given(SEEDS, st.floats(0.001, 2))
def test_the_svm_has_the_same_weights_as_scikit_learn(seed, penalty):
    vectors = unit_length(np.random.default_rng(seed).normal(size=(80, 10)))
    labels = np.where(np.arange(80) < 3, 1, -1)
    penalties = np.where(labels > 0, 20 * penalty, penalty)
    expected = LinearSVC(tol=1e-9, max_iter=10_000).fit(vectors, labels, sample_weight=penalties)
    weights = fit_svm(SvmClass(vectors[:3], 1, 20 * penalty), SvmClass(vectors[3:], -1, penalty))
    np.testing.assert_allclose(weights, [*expected.coef_[0], *expected.intercept_], atol=2e-3)

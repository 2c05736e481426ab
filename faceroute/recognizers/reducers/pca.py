"""Principal component analysis, and the unsupervised reducers that are built on it.

Each reducer's `components` is the maximum number of output dimensions.
"""

import warnings
from typing import ClassVar

import numpy as np

from faceroute.arrays import Array
from faceroute.recognizers.contracts import validate_integer, validate_range
from faceroute.recognizers.reducers.centres import compute_cluster_centres
from faceroute.recognizers.reducers.linear import LinearReducer

#: A component whose standard deviation is below this fraction of the first one's is too noisy to whiten.
MIN_RELATIVE_STD = 1e-2


class Pca(LinearReducer):
    """PCA. On pixels, it gives Eigenfaces (Turk and Pentland 1991).

    `whiten` ranges from 0, which keeps the variances, to 1, which equalizes them. The largest components of faces
    encode lighting, age and sex, which impostors have in common, and whitening reduces their weight. Bundles store the
    names of the options and of the fitted attributes.
    """

    supervised: ClassVar[bool] = False

    def __init__(self, components: int = 128, whiten: float = 0.0) -> None:
        self.components = validate_integer("components", components)
        self.whiten = whiten

    def fit(self, vectors: Array, people: Array) -> None:
        from sklearn.decomposition import PCA

        model = PCA(min(self.components, len(vectors) - 1, vectors.shape[1]), random_state=0).fit(vectors)
        relative_stds = np.sqrt(model.explained_variance_ / model.explained_variance_[0]).clip(min=MIN_RELATIVE_STD)
        self.mean_ = model.mean_
        # Half precision halves a bundle's size, and its error is far below the components' sampling error.
        self.projection_ = (model.components_.T / relative_stds**self.whiten).astype(np.float16)


def fit_whitening(vectors: Array, max_component_count: int) -> tuple[LinearReducer, Array]:
    """Return the map from `vectors` to principal components of unit variance, and the transformed `vectors`.

    It keeps at most `max_component_count` components, and drops those with negligible variance.
    """
    pca = Pca(max_component_count)
    pca.fit(vectors, np.empty(0))
    stds = pca.transform(vectors).std(axis=0, dtype=np.float64)
    has_variance = stds > MIN_RELATIVE_STD * stds[0]
    pca.projection_ = pca.projection_[:, has_variance] / stds[has_variance]
    return pca, pca.transform(vectors)


class Svd(LinearReducer):
    """The truncated singular value decomposition, which is PCA without subtracting the mean.

    Bundles store the names of the option and of the fitted attributes.
    """

    supervised: ClassVar[bool] = False

    def __init__(self, components: int = 128) -> None:
        self.components = validate_integer("components", components)

    def fit(self, vectors: Array, people: Array) -> None:
        from sklearn.decomposition import TruncatedSVD

        model = TruncatedSVD(min(self.components, *vectors.shape), random_state=0).fit(vectors)
        self.mean_ = np.zeros(vectors.shape[1], np.float32)
        self.projection_ = model.components_.T.astype(np.float32)


class Ica(LinearReducer):
    """FastICA (Hyvärinen 1999). It only rotates the whitened principal components, so it gives the same cosines.

    Bundles store the names of the option and of the fitted attributes.
    """

    supervised: ClassVar[bool] = False

    def __init__(self, components: int = 64) -> None:
        self.components = validate_integer("components", components)

    def fit(self, vectors: Array, people: Array) -> None:
        from sklearn.decomposition import FastICA
        from sklearn.exceptions import ConvergenceWarning

        # Whitening as many components as there are photos would make all photos equidistant.
        whitening, whitened = fit_whitening(vectors, min(self.components, max(1, len(vectors) // 2)))
        # Faces have a Gaussian subspace, in which no rotation is optimal and FastICA never converges.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            rotation = FastICA(whiten=False, random_state=0).fit(whitened).components_
        self.mean_ = whitening.mean_
        self.projection_ = (whitening.projection_ @ rotation.T).astype(np.float32)


class Lpp(LinearReducer):
    """Locality preserving projections (He et al. 2005): directions that keep each photo near its `neighbours`.

    Bundles store the names of the options and of the fitted attributes.
    """

    supervised: ClassVar[bool] = False

    def __init__(self, components: int = 48, neighbours: int = 4) -> None:
        self.components = validate_integer("components", components)
        self.neighbours = validate_integer("neighbours", neighbours)

    def fit(self, vectors: Array, people: Array) -> None:
        from scipy.linalg import eigh
        from sklearn.neighbors import kneighbors_graph

        graph = kneighbors_graph(vectors, min(self.neighbours, len(vectors) - 1), mode="distance")
        graph.data = np.exp(-(graph.data**2) / max((graph.data**2).mean(), 1e-12))
        graph = graph.maximum(graph.T)
        # With as many dimensions as photos, any graph can be fitted exactly, so PCA comes first.
        whitening, whitened = fit_whitening(vectors, 2 * self.components)
        degrees = np.asarray(graph.sum(axis=1)).reshape(-1, 1)
        degree_scatter = whitened.T @ (degrees * whitened)
        laplacian_scatter = degree_scatter - whitened.T @ (graph @ whitened)
        _, eigenvectors = eigh(laplacian_scatter, degree_scatter)
        directions = eigenvectors[:, : self.components]
        directions *= np.sqrt(graph.sum())
        self.mean_ = whitening.mean_
        self.projection_ = (whitening.projection_ @ directions).astype(np.float32)


class KernelPca:
    """Kernel PCA with a Gaussian kernel (Schölkopf, Smola and Müller 1998).

    The exact method would store every training face in the bundle, so this is the Nyström approximation on at most
    `centres` cluster centres. The kernel falls to 1/e at `width` times the mean squared distance between faces. Bundles
    store the names of the options and of the fitted attributes.
    """

    supervised: ClassVar[bool] = False

    def __init__(self, components: int = 128, width: float = 2.0, centres: int = 512) -> None:
        self.components = validate_integer("components", components)
        self.centres = validate_integer("centres", centres, 2)
        self.width = validate_range("width", width, 0.01, 100)

    def fit(self, vectors: Array, people: Array) -> None:
        from sklearn.kernel_approximation import Nystroem

        centres = compute_cluster_centres(vectors, self.centres, seed=0)
        gamma = 1 / (2 * self.width * float(vectors.var(axis=0).sum()))
        nystroem = Nystroem(gamma=gamma, n_components=len(centres), random_state=0).fit(centres.astype(np.float64))
        self.centres_ = nystroem.components_.astype(np.float32)
        self.gamma_ = np.array(gamma, np.float32)
        kernel = self._compute_kernel(vectors)
        pca = Pca(self.components)
        pca.fit(kernel @ nystroem.normalization_.T, people)
        self.mean_ = kernel.mean(axis=0)
        self.projection_ = (nystroem.normalization_.T @ pca.projection_).astype(np.float32)

    def transform(self, vectors: Array) -> Array:
        return (self._compute_kernel(vectors) - self.mean_) @ self.projection_

    def _compute_kernel(self, vectors: Array) -> Array:
        """Return the kernel's value for each of `vectors` and each centre."""
        squared_norm_sums = (vectors**2).sum(axis=1)[:, None] + (self.centres_**2).sum(axis=1)
        return np.exp(self.gamma_ * (2 * vectors @ self.centres_.T - squared_norm_sums))

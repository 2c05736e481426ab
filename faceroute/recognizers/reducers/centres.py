"""Cluster centres, which a bundle stores so that it holds no individual's features."""

from faceroute.arrays import Array

#: The minimum mean number of photos that a centre averages.
MIN_PHOTOS_PER_CLUSTER = 5


def compute_cluster_centres(vectors: Array, max_count: int, seed: int) -> Array:
    """Return from 1 to `max_count` k-means centres of the N x D `vectors`. `seed` selects the initial centres."""
    from sklearn.cluster import KMeans

    cluster_count = max(1, min(max_count, len(vectors) // MIN_PHOTOS_PER_CLUSTER))
    return KMeans(cluster_count, init="random", n_init=1, max_iter=20, random_state=seed).fit(vectors).cluster_centers_

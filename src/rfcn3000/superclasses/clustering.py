"""K-means over class mean features."""

import random
import warnings

import numpy as np

_MAX_CLASSES_WITHOUT_PCA = 1000
_PCA_COMPONENT_COUNT = 256
_MAX_INIT_COUNT = 10
# The cost of K-means is proportional to the number of (class, cluster) pairs. These limits keep any k under a minute.
_MAX_PAIRS_OVER_ALL_INITS = 2_000_000
_MAX_PAIRS_FOR_K_MEANS_PLUS_PLUS = 40_000_000


def cluster_classes(means: np.ndarray, has_features: np.ndarray, k: int, seed: int) -> list[int]:
    """Partition classes into exactly ``k`` non-empty clusters.

    Args:
        means: Mean features [C, D].
        has_features: Boolean mask [C]. A class without features is assigned to the largest cluster.
        k: The number of clusters, from 1 to C.
        seed: The seed for PCA and K-means.

    Returns:
        The cluster index of each class. Clusters are numbered in order of first occurrence.
    """
    fitted_labels = _run_k_means(means[has_features], k, seed)
    labels = np.full(len(means), np.bincount(fitted_labels).argmax())
    labels[has_features] = fitted_labels
    for empty_cluster in np.setdiff1d(np.arange(k), labels):  # There were fewer than k distinct points.
        members = np.flatnonzero(labels == np.bincount(labels).argmax())
        labels[members[has_features[members].argmin()]] = empty_cluster
    index_by_label: dict[int, int] = {}
    return [index_by_label.setdefault(label, len(index_by_label)) for label in labels.tolist()]


def _run_k_means(means: np.ndarray, k: int, seed: int) -> np.ndarray:
    if k == 1 or k >= len(means):
        return np.arange(len(means)) % k
    # scikit-learn is slow to import, and inference does not need it. Its dependencies add warning filters (SciPy) and
    # advance the global RNG (rich) on import, so both are restored.
    random_state = random.getstate()
    with warnings.catch_warnings():
        from sklearn.cluster import KMeans
        from sklearn.decomposition import PCA
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.preprocessing import normalize
    random.setstate(random_state)

    # L2-normalize and center. On raw features, each class with an unusually large norm becomes a singleton cluster.
    points = normalize(means)
    points -= points.mean(0)
    if len(points) > _MAX_CLASSES_WITHOUT_PCA and points.shape[1] > _PCA_COMPONENT_COUNT:
        pca = PCA(_PCA_COMPONENT_COUNT, svd_solver="randomized", iterated_power=2, random_state=seed)
        points = pca.fit_transform(points)
    pair_count = len(points) * k
    init_count = max(1, min(_MAX_INIT_COUNT, _MAX_PAIRS_OVER_ALL_INITS // pair_count))
    init = "k-means++" if pair_count <= _MAX_PAIRS_FOR_K_MEANS_PLUS_PLUS else "random"
    k_means = KMeans(k, init=init, n_init=init_count, random_state=seed)
    # The warning reports empty clusters, which cluster_classes fills.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        # In float64, k-means++ is faster, and the summation order across threads does not change the labels.
        labels: np.ndarray = k_means.fit_predict(normalize(points.astype(np.float64)))
    return labels

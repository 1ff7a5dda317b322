import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rfcn3000.superclasses.clustering import cluster_classes


@given(means=arrays(np.float32, st.tuples(st.integers(1, 12), st.just(3)), elements=st.integers(0, 2)), data=st.data())
def test_cluster_classes_with_duplicate_or_missing_features_returns_k_ordered_clusters(means, data):
    has_features = data.draw(arrays(bool, len(means)).filter(np.any))
    k = data.draw(st.integers(1, len(means)))
    assert list(dict.fromkeys(cluster_classes(means, has_features, k, 0))) == list(range(k))


@pytest.mark.parametrize("class_count", [40, 1200])
def test_cluster_classes_with_varying_norms_recovers_synthetic_clusters(class_count):
    rng = np.random.default_rng(0)
    expected_labels = np.arange(class_count) % 8
    directions = rng.random((8, 300))[expected_labels] + 0.3 * rng.random((class_count, 300))
    means = directions * rng.uniform(1, 9, (class_count, 1))
    assert cluster_classes(means.astype(np.float32), np.ones(class_count, bool), 8, 0) == expected_labels.tolist()


def test_cluster_classes_with_same_seed_is_deterministic():
    means, has_features = np.random.default_rng(0).random((60, 20), np.float32), np.ones(60, bool)
    assert (
        cluster_classes(means, has_features, 7, 1)
        == cluster_classes(means, has_features, 7, 1)
        != cluster_classes(means, has_features, 7, 2)
    )

from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import masks_to_boxes

from rfcn3000.model.targets import Targets
from rfcn3000.training import feature_cache
from rfcn3000.training.config import TrainingOverrides, resolve_config
from rfcn3000.training.data_loader import TrainingDataset
from rfcn3000.training.datasets import TrainingData
from rfcn3000.training.feature_cache import FeatureCache, FeatureSample, QuantizedFeatures, crop_and_resize_features


@given(
    window=st.tuples(st.integers(0, 2), st.integers(0, 1), st.integers(5, 8), st.integers(3, 6)),
    factors=st.tuples(st.floats(0.7, 1.4), st.floats(0.7, 1.4)),
)
def test_boxes_follow_their_features_through_crop_and_resize(window, factors):
    fine, coarse = torch.zeros(1, 1, 24, 32), torch.zeros(1, 1, 6, 8)
    fine[..., 4:12, 10:24] = 1
    boxes = torch.tensor([[80.0, 32, 192, 96]])
    targets = Targets.from_boxes((256, 192), boxes, torch.tensor([0]), torch.tensor([False]))
    sample = FeatureSample([QuantizedFeatures.quantize(level) for level in (fine, coarse)], targets)
    width, height = (round((window[axis + 2] - window[axis]) * factors[axis]) for axis in range(2))
    (fine, coarse), targets = crop_and_resize_features(sample, (8, 32), window, (width, height))

    assert (fine.shape, coarse.shape) == ((1, 4 * height, 4 * width), (1, height, width))
    np.testing.assert_allclose(targets.image_size, [32 * width, 32 * height], atol=1e-3)
    np.testing.assert_allclose(targets.boxes, 8 * (masks_to_boxes(fine > 0.5) + torch.tensor([0, 0, 1, 1])), atol=4.1)


def test_quantized_features_are_within_half_a_quantization_step():
    features = torch.randn(1, 8, 5, 7) * torch.logspace(-2, 3, 8)[:, None, None]
    value_range = features.amax((2, 3)) - features.amin((2, 3))
    errors = (QuantizedFeatures.quantize(features).dequantize() - features).abs().amax((2, 3))
    assert (errors <= value_range / 500).all()


def test_feature_cache_is_bounded_and_yields_the_same_batch_after_a_restart(
    small_detector, shapes_dataset, monkeypatch
):
    monkeypatch.setattr(feature_cache, "_MAX_CACHE_BYTES", 2e5)
    model, data = small_detector.model, TrainingData(shapes_dataset, None, None)
    config = resolve_config(TrainingOverrides(image_size=96, batch_size=2), model, data)
    dataset, step_count = TrainingDataset(data, replace(config, feature_reuse_count=4)), 40
    cache, cache_sizes, batches = FeatureCache(dataset, model.backbone, step_count), [], []
    for batch in cache.load_batches(0):
        batches.append(batch)
        cache_sizes.append(sum(level.values.nbytes for sample in cache._samples.values() for level in sample.features))
    assert len(batches) == step_count
    assert 1e5 < max(cache_sizes) <= 2e5

    resumed = list(FeatureCache(dataset, model.backbone, step_count).load_batches(step_count - 3))
    torch.testing.assert_close(resumed, batches[-3:], rtol=0, atol=0)

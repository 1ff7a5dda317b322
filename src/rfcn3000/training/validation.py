"""Validation during training."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from rfcn3000 import evaluation, inference
from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.model.rfcn import RFCN
from rfcn3000.training.config import TrainingConfig
from rfcn3000.training.datasets import TrainingData
from rfcn3000.training.feature_cache import QuantizedFeatures
from rfcn3000.training.state import METRIC_TITLES, MetricValues
from rfcn3000.utils.geometry import Size
from rfcn3000.utils.terminal import emit_warning
from rfcn3000.utils.threads import create_thread_pool

_IMAGE_COUNT_RANGE = (64, 500)  # Up to _REFERENCE_IMAGE_SIZE. Above it, the count falls with the pixel count.
_REFERENCE_IMAGE_SIZE = 768
_MAX_VALIDATION_COUNT = 20
_MAX_CACHE_BYTES = 500e6


class _ImageFeatures(NamedTuple):
    features: list[QuantizedFeatures]
    input_sizes: torch.Tensor  # [1, 2]
    image_size: Size


class Validator:
    """Evaluates on a seeded subset of the validation split, so that it takes a small fraction of the run."""

    def __init__(self, model: RFCN, data: TrainingData, config: TrainingConfig) -> None:
        sample_count = config.epochs * len(data.splits.train.samples)
        image_count = int(np.clip(0.15 * sample_count / config.feature_reuse_count, *_IMAGE_COUNT_RANGE))
        relative_cost = max(1, config.image_size / _REFERENCE_IMAGE_SIZE) ** 2
        self.model, self.data = model, data
        self.dataset = _select_readable_subset(data, math.ceil(image_count / relative_cost))
        affordable_count = np.clip(sample_count // (12 * image_count), min(2, config.epochs), _MAX_VALIDATION_COUNT)
        self.validation_count = config.epochs if config.early_stopping_epochs else int(affordable_count)
        self._cache: dict[int, _ImageFeatures] = {}
        self._remaining_bytes = 0 if config.train_backbone else _MAX_CACHE_BYTES

    def evaluate(self) -> MetricValues:
        """Return AP and AP50, or nothing if there are no boxes to score."""
        if self.dataset.samples.is_crowd.all():
            return {}
        image_count = len(self.dataset.samples)
        with create_thread_pool(self.model.device) as map_in_pool:
            results = map_in_pool(self._predict_image, range(image_count))
            results_with_bar = tqdm(results, "validate", image_count, unit="image", disable=None, leave=False)
            metrics = evaluation.compute_metrics(self.dataset, results_with_bar)
        return {name: getattr(metrics, name) for name in METRIC_TITLES}

    @torch.no_grad()
    def _predict_image(self, index: int) -> evaluation.ImagePredictions:
        quantized, sizes, image_size = self._cache.get(index) or self._extract_features(index)
        features, threshold = [level.dequantize() for level in quantized], evaluation.SCORE_THRESHOLD
        batch = self.model.detect(features, sizes, self.model.class_scorer, threshold, evaluation.MAX_DETECTIONS)
        predictions = batch.to_cpu().unbatch(threshold)[0].rescale(sizes[0].cpu(), torch.tensor(image_size))
        return evaluation.ImagePredictions(*(values.numpy() for values in predictions[:3]))

    def _extract_features(self, index: int) -> _ImageFeatures:
        decoded, _ = self.data.load_sample(self.dataset.samples[index], self.model.config.image_size)
        pixels, sizes = inference.prepare_image(self.model, decoded.reduced)
        features = list(map(QuantizedFeatures.quantize, self.model.backbone(pixels)))
        result = _ImageFeatures(features, sizes, decoded.image.size)
        self._remaining_bytes -= sum(level.values.nbytes for level in features)
        if self._remaining_bytes > 0:
            self._cache[index] = result
        return result


def _select_readable_subset(data: TrainingData, count: int) -> DetectionDataset:
    """Select each class's first image in a seeded order, and then other images."""
    dataset = data.splits.validation
    samples = dataset.samples
    ranks = np.random.RandomState(0).permutation(len(samples)).astype(float)
    first_ranks = np.full(len(dataset.classes), math.inf)
    np.minimum.at(first_ranks, samples.labels[~samples.is_crowd], ranks[samples.image_indices[~samples.is_crowd]])
    is_selected = np.zeros(len(samples), bool)
    for index in np.lexsort([ranks, ~np.isin(ranks, first_ranks)])[:count].tolist():
        try:
            data.load_sample(samples[index], long_side=32)
            is_selected[index] = True
        except (OSError, ValueError) as error:
            emit_warning(f"Validation skips an image. {error}")
    return replace(dataset, samples=samples.select_images(is_selected))

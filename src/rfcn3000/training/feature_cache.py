"""Training batches from the cached features of a frozen backbone.

On a CPU the backbone costs far more than the heads. So the features of each augmented image are cached and reused for
``feature_reuse_count`` epochs, with a new random crop and resize each time. The cache holds one block of steps at a
time, so its memory does not grow with the dataset.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional as F

from rfcn3000.data.transforms import convert_to_batch
from rfcn3000.model.backbone import Backbone
from rfcn3000.model.batching import pad_to_batch
from rfcn3000.model.targets import Targets
from rfcn3000.training import distributed
from rfcn3000.training.augmentation import Window, compute_crop_size, sample_crop_box, sample_log_uniform, sample_window
from rfcn3000.training.data_loader import CROP_SIZE, TrainingDataset
from rfcn3000.utils.geometry import Size
from rfcn3000.utils.threads import create_thread_pool

_MAX_CACHE_BYTES = 1e9
_WINDOW_SIZE = 256  # Pixels.
_RESIZE_PROBABILITY, _MAX_ASPECT_JITTER = 0.7, 1.07


class QuantizedFeatures(NamedTuple):
    """One feature map at one byte per value. All levels of a 384 x 512 image take about 1 MB."""

    values: torch.Tensor  # uint8 [1, H, W, channels]
    offset: torch.Tensor  # [channels]
    scale: torch.Tensor  # [channels]

    @classmethod
    def quantize(cls, features: torch.Tensor) -> Self:
        """Quantize features [1, channels, H, W]."""
        channels_last = features.permute(0, 2, 3, 1)
        vectors = channels_last.flatten(0, 2)
        offset = vectors.amin(0)
        scale = ((vectors.amax(0) - offset) / 255).clamp(min=1e-12)
        return cls((channels_last - offset).div_(scale).round_().byte(), offset, scale)

    def crop(self, left: int, top: int, right: int, bottom: int) -> Self:
        return self._replace(values=self.values[:, top:bottom, left:right])

    def dequantize(self) -> torch.Tensor:
        return self.values.float().mul_(self.scale).add_(self.offset).permute(0, 3, 1, 2)


class FeatureSample(NamedTuple):
    features: list[QuantizedFeatures]
    targets: Targets


class FeatureBatch(NamedTuple):
    features: list[torch.Tensor]  # [B, channels, H, W] for each level
    targets: Targets


class FeatureCache:
    """Yields this process's batches for a run of ``step_count`` steps. Each process caches its own images."""

    def __init__(self, dataset: TrainingDataset, backbone: Backbone, step_count: int) -> None:
        self.dataset, self.backbone, self.config, self.step_count = dataset, backbone, dataset.config, step_count
        config, levels = self.config, zip(backbone.channels, backbone.strides, strict=True)
        image_bytes = (
            sum(channels / stride**2 for channels, stride in levels) * min(config.image_size, 2 * CROP_SIZE) ** 2
        )
        max_block_steps = config.feature_reuse_count * max(1, _MAX_CACHE_BYTES / image_bytes // config.batch_size)
        self._block_steps = math.ceil(step_count / math.ceil(step_count / max_block_steps))
        self._samples: dict[int, FeatureSample] = {}
        self._remaining_bytes = _MAX_CACHE_BYTES

    def load_batches(self, start_step: int) -> Iterator[FeatureBatch]:
        for block in range(start_step // self._block_steps, math.ceil(self.step_count / self._block_steps)):
            steps = range(
                max(start_step, block * self._block_steps), min(self.step_count, (block + 1) * self._block_steps)
            )
            schedule = self._create_schedule(block)
            batch_indices = [schedule[step % self._block_steps] for step in steps]
            self._fill_cache(sorted({index for indices in batch_indices for index in indices}))
            for step, indices in zip(steps, batch_indices, strict=True):
                samples = [self._samples.get(index) or self._extract_features(index) for index in indices]
                yield self._create_batch(samples, random.Random(f"{self.config.seed} {step} {distributed.get_rank()}"))

    def _create_schedule(self, block: int) -> list[list[int]]:
        """Return the sample indices of each step. Images with many or rare objects are drawn more often."""
        config, dataset, columns = self.config, self.dataset, []
        column_length = math.ceil(self._block_steps / config.feature_reuse_count)
        for batch_index in distributed.get_local_batch_indices(config.batch_size):
            indices = (block * column_length + np.arange(column_length)) * config.batch_size + batch_index
            labels = (dataset.get_annotations(index).labels for index in indices.tolist())
            weights = np.sqrt([0.5 + float(dataset.class_weights[own].sum()) for own in labels])
            ends = (weights.cumsum() / weights.sum() * self._block_steps).round().astype(int)
            rng = np.random.RandomState([config.seed, block, batch_index])
            columns.append(rng.permutation(indices.repeat(np.diff(ends, prepend=0))))
        schedule: list[list[int]] = np.stack(columns, axis=1).tolist()
        return schedule

    def _fill_cache(self, indices: Sequence[int]) -> None:
        """Samples may be larger than estimated. Those that do not fit are recomputed on each use."""
        self._samples, self._remaining_bytes = {}, _MAX_CACHE_BYTES

        def cache_sample(index: int) -> None:
            if self._remaining_bytes > 0:
                sample = self._extract_features(index)
                self._remaining_bytes -= sum(level.values.nbytes for level in sample.features)
                if self._remaining_bytes >= 0:
                    self._samples[index] = sample

        with create_thread_pool(self.backbone.mean.device) as map_in_pool:
            results = map_in_pool(cache_sample, indices)
            list(distributed.create_progress_bar(results, "features", len(indices), "image", leave=False))

    def _extract_features(self, index: int) -> FeatureSample:
        image, targets = self.dataset[index]
        features = self.backbone(convert_to_batch(image).to(self.backbone.mean.device))
        return FeatureSample(list(map(QuantizedFeatures.quantize, features)), targets)

    def _create_batch(self, samples: Sequence[FeatureSample], rng: random.Random) -> FeatureBatch:
        """All crops have the size that the first one's object needs, so that the batch has little padding."""
        strides, jitter, crops = self.backbone.strides, self.config.scale_jitter, []
        boxes = [sample_crop_box(sample.targets, self.dataset.class_weights, rng) for sample in samples]
        output_size = [math.ceil(side / strides[-1]) for side in compute_crop_size(boxes[0], _WINDOW_SIZE)]
        for sample, box in zip(samples, boxes, strict=True):
            factors = np.ones(2)
            if jitter > 1 and rng.random() < _RESIZE_PROBABILITY:
                aspect = [sample_log_uniform(1 / _MAX_ASPECT_JITTER, _MAX_ASPECT_JITTER, rng) for _ in range(2)]
                factors = sample_log_uniform(1 / jitter, jitter, rng) * np.array(aspect)
            crop_size = np.round(output_size / factors).astype(int)
            rows, columns = sample.features[-1].values.shape[1:3]
            window = sample_window(
                [edge / strides[-1] for edge in box], tuple(crop_size.tolist()), (columns, rows), rng
            )
            window_size = np.subtract(window[2:], window[:2])
            size = np.maximum(1, np.round(window_size * output_size / crop_size)).astype(int).tolist()
            crops.append(crop_and_resize_features(sample, strides, window, tuple(size)))
        features, targets = zip(*crops, strict=True)
        levels = [pad_to_batch(level) for level in zip(*features, strict=True)]
        return FeatureBatch(levels, Targets.collate(targets).to(levels[0].device))


def crop_and_resize_features(
    sample: FeatureSample, strides: Sequence[int], window: Window, size: Size
) -> tuple[list[torch.Tensor], Targets]:
    """Approximate a resized crop of the image without running the backbone.

    Args:
        sample: The features and targets of one image.
        strides: Those of its levels.
        window: The crop, in units of the largest stride.
        size: The output size, in the same units.

    Returns:
        Features [channels, H, W] for each level, and their targets.
    """
    features = []
    for level, stride in zip(sample.features, strides, strict=True):
        ratio = strides[-1] // stride
        x, shape = level.crop(*(ratio * edge for edge in window)).dequantize(), (ratio * size[1], ratio * size[0])
        features.append((x if x.shape[2:] == shape else F.interpolate(x, shape, mode="bilinear"))[0])
    targets = sample.targets.crop(*(strides[-1] * edge for edge in window))
    factors = np.divide(size, np.subtract(window[2:], window[:2]))
    return features, targets.resize((targets.image_size.numpy() * factors).tolist())

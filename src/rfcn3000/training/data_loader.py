"""Augmented training samples, and their batches. A sample depends only on the seed and its index in the run."""

import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from rfcn3000.data.dataset import DetectionDataset, Sample
from rfcn3000.data.transforms import convert_to_batch
from rfcn3000.model.batching import pad_to_batch
from rfcn3000.model.targets import Targets
from rfcn3000.training import augmentation, distributed
from rfcn3000.training.augmentation import AugmentedSample
from rfcn3000.training.config import TrainingConfig
from rfcn3000.training.datasets import TrainingData
from rfcn3000.utils.geometry import compute_fit_scale
from rfcn3000.utils.terminal import emit_warning

CROP_SIZE = 640  # Larger images are cropped, unless the selected object needs more.
_COLOR_JITTER = 0.1
_MAX_PASTED_OBJECTS = 3
_CLASS_WEIGHT_EXPONENT = -0.5  # Applied to a class's box count.
_MAX_CONSECUTIVE_READ_ERRORS = 20
_MAX_WORKERS = 14


class ImageBatch(NamedTuple):
    images: torch.Tensor  # uint8 [B, 3, H, W], padded
    targets: Targets

    def to(self, device: torch.device) -> "ImageBatch":
        return ImageBatch(self.images.to(device, non_blocking=True), self.targets.to(device))


class TrainingDataset(Dataset[AugmentedSample]):
    """The sequence of augmented samples over all epochs, each of which is shuffled separately."""

    def __init__(self, data: TrainingData, config: TrainingConfig) -> None:
        self.data, self.config, self.samples = data, config, data.splits.train.samples
        self.class_weights = compute_class_weights(data.splits.train)

    def __getitem__(self, index: int) -> AugmentedSample:
        config, rng = self.config, random.Random(f"{self.config.seed} {index}")
        epoch = index // len(self.samples)
        # Cached features may be an image's only ones, so jitter would distort it instead of varying it.
        use_jitter = config.feature_reuse_count == 1 or epoch > 0

        def load_sample(sample_index: int) -> tuple[AugmentedSample, float]:
            sample = self._read_sample(sample_index, rng.getrandbits(32))
            scale_factor = compute_fit_scale(sample.image.size, config.image_size, config.max_scale_factor)
            if use_jitter:
                scale_factor *= augmentation.sample_log_uniform(1 / config.scale_jitter, config.scale_jitter, rng)
            return augmentation.flip_sample(sample) if config.horizontal_flip and epoch % 2 else sample, scale_factor

        original, scale_factor = load_sample(index)
        sample = augmentation.apply_random_crop(original, scale_factor, CROP_SIZE, self.class_weights, rng)
        if rng.random() < config.mosaic:
            others = (load_sample(rng.randrange(len(self.samples))) for _ in range(3))
            samples, scale_factors = zip((original, scale_factor), *others, strict=True)
            sample = augmentation.create_mosaic(samples, scale_factors, sample.image.size, rng)
        if rng.random() < config.copy_paste:
            source, scale_factor = load_sample(rng.randrange(len(self.samples)))
            object_count = len(source.targets.labels)
            for object_index in rng.sample(range(object_count), min(object_count, _MAX_PASTED_OBJECTS)):
                sample = augmentation.paste_sample(
                    sample, augmentation.crop_object(source, object_index, scale_factor), rng
                )
        return augmentation.apply_color_jitter(sample, _COLOR_JITTER, rng) if use_jitter else sample

    def get_annotations(self, index: int) -> Sample:
        """Return the annotations of the image from which sample ``index`` is made."""
        epoch, offset = divmod(index, len(self.samples))
        return self.samples[int(_create_permutation(len(self.samples), epoch, self.config.seed)[offset])]

    def _read_sample(self, index: int, seed: int) -> AugmentedSample:
        """The next image replaces one that cannot be read."""
        long_side = math.ceil(self.config.scale_jitter * self.config.image_size)
        for sample in map(self.get_annotations, range(index, index + _MAX_CONSECUTIVE_READ_ERRORS)):
            try:
                return augmentation.create_sample(*self.data.load_sample(sample, long_side, seed))
            except (OSError, ValueError) as error:
                emit_warning(f"Training skips an image. {error}")
        raise ValueError(f"Cannot read {_MAX_CONSECUTIVE_READ_ERRORS} consecutive images. The last is {sample.path}.")


def compute_class_weights(dataset: DetectionDataset) -> torch.Tensor:
    """Return weights [L] that are higher for rare classes, and average 1 over the boxes."""
    samples = dataset.samples
    counts = torch.from_numpy(np.bincount(samples.labels[~samples.is_crowd], minlength=len(dataset.classes)))
    weights = counts.clamp(min=1) ** _CLASS_WEIGHT_EXPONENT
    return weights * counts.sum() / (weights * counts).sum()


def collate_samples(samples: Sequence[AugmentedSample]) -> ImageBatch:
    images = pad_to_batch([convert_to_batch(sample.image)[0] for sample in samples])
    return ImageBatch(images, Targets.collate([sample.targets for sample in samples]))


def create_data_loader(
    dataset: Dataset[Any],
    steps: range,
    batch_size: int,
    device: torch.device,
    collate: Callable[[list[Any]], Any] = collate_samples,
) -> DataLoader[Any]:
    """Return a loader of this process's part of each step's batch, which holds the next ``batch_size`` samples.

    For a GPU on Linux, it uses forked workers, which unlike other start methods need no ``__main__`` guard.
    """
    local_indices, worker_count = distributed.get_local_batch_indices(batch_size), 0
    if device.type != "cpu" and sys.platform == "linux":
        core_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        worker_count = min(max(1, core_count - 2), _MAX_WORKERS)

    def generate_indices() -> Iterator[list[int]]:
        return ([step * batch_size + index for index in local_indices] for step in steps)

    return DataLoader(
        dataset,
        batch_sampler=generate_indices(),
        num_workers=worker_count,
        collate_fn=collate,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if worker_count else None,
        generator=torch.Generator(),  # Otherwise it draws from the global RNG.
    )


@lru_cache(maxsize=4)
def _create_permutation(count: int, *seed: int) -> np.ndarray:
    return np.random.RandomState(seed).permutation(count)  # The legacy generator's stream is stable across releases.

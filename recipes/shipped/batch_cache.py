"""Several epochs over the same augmented batches, for a frozen backbone.

On a CPU the backbone and the teacher take three quarters of a step. Their outputs are stored, at 1 MB per sample.
"""

import io
import math
import random
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import torch

from recipes.shipped.losses import EncodedBatch
from rfcn3000.model.targets import Targets
from rfcn3000.training.feature_cache import QuantizedFeatures
from rfcn3000.utils.file_io import save_bytes


def create_schedule(step_count: int, epoch_count: int) -> list[int]:
    """Return the batch index of each step. Every epoch but the first is shuffled."""
    indices = range(math.ceil(step_count / epoch_count))
    epochs = (random.Random(epoch).sample(indices, len(indices)) for epoch in range(1, epoch_count))
    return [*indices, *chain.from_iterable(epochs)][:step_count]


def load_cached_batches(
    indices: list[int], encode_batch: Callable[[int], EncodedBatch], directory: Path
) -> Iterator[EncodedBatch]:
    """Yield these batches from ``directory``. Those that it lacks are encoded and stored first."""
    for index in indices:
        if not (path := directory / f"{index}.pt").exists():
            features, targets, *others = encode_batch(index)
            levels = [[tuple(QuantizedFeatures.quantize(x)) for x in level.split(1)] for level in features]
            torch.save((levels, tuple(targets), *others), content := io.BytesIO())
            save_bytes(path, content.getvalue(), overwrite=True)
        levels, targets, *others = torch.load(path)
        features = [torch.cat([QuantizedFeatures(*x).dequantize() for x in level]) for level in levels]
        yield EncodedBatch(features, Targets(*targets), *others)

"""A run's configuration, and the defaults that follow from the data and the device."""

import math
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from rfcn3000.inference import get_fastest_dtype
from rfcn3000.model.boxes import compute_areas
from rfcn3000.model.rfcn import RFCN
from rfcn3000.training import distributed
from rfcn3000.training.datasets import TrainingData

Recipe = Literal["quick", "joint", "four-step"]
FIELD_NAMES = {"rate": "learning_rate", "mirror": "horizontal_flip"}  # Arguments whose config field has another name.

# The default epoch count is the one that gives about this many training samples, within _EPOCH_RANGE.
_FLOAT32_SAMPLE_COUNT, _BFLOAT16_SAMPLE_COUNT, _LONG_RUN_SAMPLE_COUNT = 2450, 5400, 8000
_EPOCH_RANGE = (5, 60)
_RFCN_LEARNING_RATE, _RFCN3000_LEARNING_RATE = 1e-3, 2e-4
_MAX_MEASURED_IMAGES = 500
_IMAGE_SIZE_RANGE = (512, 2048)
_CHEAP_IMAGE_SIZE, _MAX_SCALE_FACTOR = 512, 4


class _QuickDefaults(NamedTuple):
    batch_size: int
    learning_rate: float
    feature_reuse_count: int
    target_object_size: int  # Pixels.
    min_object_size: int  # Below this, even a large image is enlarged.


_QUICK_DEFAULTS = {"pyramid": _QuickDefaults(8, 2.5e-3, 6, 24, 12), "paper": _QuickDefaults(4, 8e-4, 12, 48, 42)}


@dataclass(frozen=True)
class TrainingOverrides:
    """The validated arguments of ``Detector.train``. None selects the default."""

    epochs: int | None = None
    image_size: int | None = None
    batch_size: int | None = None
    rate: float | None = None
    recipe: Recipe | None = None
    train_backbone: bool | None = None
    ohem: bool | None = None
    mirror: bool | None = None
    seed: int | None = None
    mosaic: float | None = None
    copy_paste: float | None = None
    scale_jitter: float | None = None
    early_stopping_epochs: int | None = None

    def __post_init__(self) -> None:
        minima = {"epochs": 1, "image_size": 32, "batch_size": 1, "seed": 0, "early_stopping_epochs": 1}
        for name, minimum in minima.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and minimum <= int(value) < 2**32):
                raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
        for name, (low, high) in {"mosaic": (0, 1), "copy_paste": (0, 1), "scale_jitter": (1, 4)}.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
                raise ValueError(f"{name} must be a number from {low} to {high}, got {value!r}.")
        if self.rate is not None and not (isinstance(self.rate, Real) and 0 < self.rate < math.inf):
            raise ValueError(f"rate must be a positive number, got {self.rate!r}.")
        if self.recipe not in (None, *get_args(Recipe)):
            raise ValueError(f"recipe must be one of {', '.join(get_args(Recipe))}, got {self.recipe!r}.")

    def get_values(self) -> dict[str, Any]:
        """Return the arguments that were passed, as Python scalars."""
        return {name: np.asarray(value).item() for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class TrainingConfig:
    epochs: int
    image_size: int
    batch_size: int  # Over all processes.
    learning_rate: float
    recipe: Recipe
    train_backbone: bool
    ohem: bool
    horizontal_flip: bool
    seed: int
    mosaic: float  # A probability.
    copy_paste: float  # A probability.
    scale_jitter: float  # The maximum factor, in either direction.
    early_stopping_epochs: int | None
    max_scale_factor: float  # By which an image is enlarged towards image_size.
    feature_reuse_count: int  # The epochs for which the cached features of an augmented image are used.

    def count_steps(self, image_count: int) -> int:
        return math.ceil(self.epochs * image_count / self.batch_size)


def resolve_config(overrides: TrainingOverrides, model: RFCN, data: TrainingData) -> TrainingConfig:
    """Fill in the defaults for training ``model`` on ``data``."""
    recipe, model_config, dataset = overrides.recipe or "quick", model.config, data.splits.train
    is_quick, quick = recipe == "quick", _QUICK_DEFAULTS[model_config.design]
    if not is_quick and model_config.design != "paper":
        raise ValueError(f"The {recipe} recipe trains only the papers' detectors. Start from Detector.from_preset.")

    if overrides.image_size:
        image_size, max_scale_factor = overrides.image_size, float(_MAX_SCALE_FACTOR)
    elif is_quick:
        image_size, max_scale_factor = _select_image_size(data, quick)
    else:
        image_size, max_scale_factor = model_config.image_size, model_config.largest_zoom
    is_quick_on_cpu, sample_count = is_quick and model.device.type == "cpu", _LONG_RUN_SAMPLE_COUNT
    if is_quick_on_cpu:
        has_bfloat16 = get_fastest_dtype(model.device) == torch.bfloat16
        sample_count = _BFLOAT16_SAMPLE_COUNT if has_bfloat16 else _FLOAT32_SAMPLE_COUNT
    world_size = distributed.get_world_size()
    paper_learning_rate = _RFCN_LEARNING_RATE if model_config.grouping == "one each" else _RFCN3000_LEARNING_RATE
    values: dict[str, Any] = {
        "epochs": int(np.clip(round(sample_count / len(dataset.samples)), *_EPOCH_RANGE)),
        "image_size": image_size,
        "batch_size": world_size * math.ceil((quick.batch_size if is_quick else 2) / world_size),
        "learning_rate": quick.learning_rate if is_quick else paper_learning_rate,
        "recipe": recipe,
        "train_backbone": not is_quick,
        "ohem": not is_quick,
        "horizontal_flip": False,  # A flip may turn one class into another, or into background.
        "seed": 0,
        "mosaic": 0.0,
        "copy_paste": 0.0,
        "scale_jitter": 1.3,
        "early_stopping_epochs": None,
    }
    values |= {FIELD_NAMES.get(name, name): value for name, value in overrides.get_values().items()}
    distributed.get_local_batch_indices(values["batch_size"])  # Validates it before the run is recorded.
    can_reuse_features = is_quick_on_cpu and not values["train_backbone"]
    reuse_count = min(quick.feature_reuse_count, values["epochs"]) if can_reuse_features else 1
    return TrainingConfig(**values, max_scale_factor=max_scale_factor, feature_reuse_count=reuse_count)


def _select_image_size(data: TrainingData, defaults: _QuickDefaults) -> tuple[int, float]:
    """Return the long side and the maximum scale factor that suit all but the smallest 10% of the objects."""
    samples = data.splits.train.samples
    annotated = np.unique(samples.image_indices[~samples.is_crowd])
    long_sides, relative_sizes, labels = [], [], []
    for index in annotated[:: math.ceil(len(annotated) / _MAX_MEASURED_IMAGES)]:
        sample = samples[int(index)]
        with suppress(ValueError):  # Training reports unreadable images.
            long_sides.append(max(data.read_image_size(sample)))
            relative_sizes += (compute_areas(sample.boxes[~sample.is_crowd]).sqrt() / long_sides[-1]).tolist()
            labels += sample.labels[~sample.is_crowd].tolist()
    if not relative_sizes:
        raise ValueError(f"Cannot read the training images, such as {sample.path}.")
    order = np.argsort(relative_sizes)
    cumulative = (1 / np.bincount(labels)[labels])[order].cumsum()  # Classes are weighted equally, as in AP.
    small_size = relative_sizes[order[cumulative.searchsorted(0.1 * cumulative[-1])]]
    native_side, target_side = float(np.quantile(long_sides, 0.75)), defaults.target_object_size / small_size
    enlarged_side = max(defaults.min_object_size / small_size, min(target_side, _CHEAP_IMAGE_SIZE))
    scale_factor = float(np.clip(enlarged_side / native_side, 1, _MAX_SCALE_FACTOR))
    long_side = min(np.clip(target_side, *_IMAGE_SIZE_RANGE), native_side * scale_factor)
    return 32 * math.ceil(long_side / 32), round(scale_factor, 2)

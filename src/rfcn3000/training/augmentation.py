"""Augmentation of an image together with its targets. All randomness comes from the ``rng`` argument."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from rfcn3000.data.dataset import Sample
from rfcn3000.data.image_io import DecodedImage
from rfcn3000.model.boxes import compute_areas, compute_intersection_areas
from rfcn3000.model.targets import MIN_VISIBLE_FRACTION, Targets
from rfcn3000.utils.geometry import Size, compute_scaled_size

Window = tuple[int, int, int, int]  # Left, top, right and bottom.
_RANDOM_CROP_PROBABILITY = 0.1  # Other crops are centered near an object.
_OBJECT_CONTEXT_FACTOR = 1.4
_LUMA = np.array([0.299, 0.587, 0.114])


class AugmentedSample(NamedTuple):
    image: Image.Image
    targets: Targets


def create_sample(image: DecodedImage, sample: Sample) -> AugmentedSample:
    """Pair a decoded image, which may be reduced, with its targets."""
    targets = Targets.from_boxes(image.image.size, sample.boxes, sample.labels, sample.is_crowd)
    return AugmentedSample(image.reduced, targets.resize(image.reduced.size))


def create_background_sample(image: Image.Image) -> AugmentedSample:
    no_labels = torch.zeros(0, dtype=torch.long)
    return AugmentedSample(image, Targets.from_boxes(image.size, torch.zeros(0, 4), no_labels, no_labels.bool()))


def sample_log_uniform(low: float, high: float, rng: random.Random) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_crop_box(targets: Targets, class_weights: torch.Tensor | None, rng: random.Random) -> list[float]:
    """Return the box on which to center a crop: an object drawn by its class weight, or sometimes a random point."""
    if not len(targets.boxes) or rng.random() < _RANDOM_CROP_PROBABILITY:
        return [rng.uniform(0, length) for length in targets.image_size.tolist()] * 2
    weights = None if class_weights is None else class_weights[targets.labels].tolist()
    box: list[float] = rng.choices(targets.boxes.tolist(), weights)[0]
    return box


def compute_crop_size(box: Sequence[float], min_side: int) -> Size:
    """Return a crop size of at least ``min_side`` that holds ``box`` with some context."""
    width, height = (max(min_side, round(_OBJECT_CONTEXT_FACTOR * (box[i + 2] - box[i]))) for i in range(2))
    return width, height


def sample_window(box: Sequence[float], size: Size, bounds: Size, rng: random.Random) -> Window:
    """Return a window of at most ``size``, inside ``bounds``, with ``box`` near its center."""
    width, height = map(min, size, bounds)
    left, top = (
        round(min(max((low + high) / 2 - side * rng.uniform(0.3, 0.7), 0), bound - side))
        for low, high, side, bound in zip(box[:2], box[2:], (width, height), bounds, strict=True)
    )
    return left, top, left + width, top + height


def resize_and_crop(sample: AugmentedSample, size: Size, window: Window) -> AugmentedSample:
    """Return ``window`` of the sample resized to ``size``. Only the pixels of the window are resampled."""
    left, top, right, bottom = window
    source_window = np.minimum(np.multiply(window, 2 * sample.image.size) / (2 * size), 2 * sample.image.size)
    image = sample.image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, tuple(source_window), 3)
    return AugmentedSample(image, sample.targets.resize(size).crop(*window))


def apply_random_crop(
    sample: AugmentedSample,
    scale_factor: float,
    crop_size: Size | int,
    class_weights: torch.Tensor | None,
    rng: random.Random,
) -> AugmentedSample:
    """Rescale a sample and crop it near an object. An integer ``crop_size`` is a side that grows to hold the object."""
    size = compute_scaled_size(sample.image.size, scale_factor)
    box = sample_crop_box(sample.targets.resize(size), class_weights, rng)
    crop_size = compute_crop_size(box, crop_size) if isinstance(crop_size, int) else crop_size
    return resize_and_crop(sample, size, sample_window(box, crop_size, size, rng))


def flip_sample(sample: AugmentedSample) -> AugmentedSample:
    return AugmentedSample(ImageOps.mirror(sample.image), sample.targets.flip())


def create_mosaic(
    samples: Sequence[AugmentedSample], scale_factors: Sequence[float], size: Size, rng: random.Random
) -> AugmentedSample:
    """Tile four samples around a random center.

    Each is scaled by a random factor between the one that just covers its tile and its entry in ``scale_factors``.
    """
    x, y = (min(max(1, round(length * rng.uniform(1 / 3, 2 / 3))), length) for length in size)
    tiles = (0, 0, x, y), (x, 0, size[0], y), (0, y, x, size[1]), (x, y, *size)
    canvas, targets = create_background_sample(Image.new("RGB", size))
    for sample, scale_factor, (left, top, right, bottom) in zip(samples, scale_factors, tiles, strict=True):
        if right > left and bottom > top:
            covering = max((right - left) / sample.image.width, (bottom - top) / sample.image.height)
            scale_factor = sample_log_uniform(covering, max(covering, scale_factor), rng)
            tile = apply_random_crop(sample, scale_factor, (right - left, bottom - top), None, rng)
            canvas.paste(tile.image, (left, top))
            targets = targets.merge(tile.targets, left, top)
    return AugmentedSample(canvas, targets)


def crop_object(sample: AugmentedSample, index: int, scale_factor: float) -> AugmentedSample:
    """Return the box of object ``index``, rescaled. Other objects that it holds keep their boxes."""
    size = compute_scaled_size(sample.image.size, scale_factor)
    x1, y1, x2, y2 = sample.targets.resize(size).boxes[index].tolist()
    return resize_and_crop(sample, size, (int(x1), int(y1), min(math.ceil(x2), size[0]), min(math.ceil(y2), size[1])))


def paste_sample(sample: AugmentedSample, patch: AugmentedSample, rng: random.Random) -> AugmentedSample:
    """Paste ``patch`` at a random position if it fits, through its alpha channel if it has one.

    Objects that it mostly covers become ignore boxes.
    """
    (width, height), (patch_width, patch_height) = sample.image.size, patch.image.size
    if patch_width > width or patch_height > height:
        return sample
    left, top = rng.randint(0, width - patch_width), rng.randint(0, height - patch_height)
    image, boxes = sample.image.copy(), sample.targets.boxes
    image.paste(patch.image, (left, top), patch.image if patch.image.mode == "RGBA" else None)
    covered = compute_intersection_areas(boxes.new_tensor([[left, top, left + patch_width, top + patch_height]]), boxes)
    targets = sample.targets.ignore(covered[0] > (1 - MIN_VISIBLE_FRACTION) * compute_areas(boxes))
    return AugmentedSample(image, targets.merge(patch.targets, left, top))


def apply_color_jitter(sample: AugmentedSample, strength: float, rng: random.Random) -> AugmentedSample:
    """Vary brightness, contrast and saturation by up to ``strength``. Hue is kept, as it often identifies a class."""
    brightness, contrast, saturation = (1 + rng.uniform(-strength, strength) for _ in range(3))
    matrix = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    offset = np.full((3, 1), brightness * (1 - contrast) * 118)
    return sample._replace(image=sample.image.convert("RGB", tuple(np.hstack([matrix, offset]).flat)))

"""Enumerate and decode the crops of each class: center crops of an image directory tree, or the boxes of a dataset."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from rfcn3000.checkpoint import PathLike
from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.data.formats.image_folder import list_class_directories
from rfcn3000.data.image_io import decode_image, read_image, read_image_info
from rfcn3000.data.paths import IMAGE_SUFFIXES, walk_files
from rfcn3000.data.splits import is_image_folder, read_splits
from rfcn3000.drawing import Box


class ClassCrop(NamedTuple):
    """The location of one sample of a class."""

    class_index: int  # Index into CropSource.classes.
    path: Path
    box: Box | None  # None selects the center crop of the image.


class CropSource(Protocol):
    """A lazy, deterministic sequence of crops."""

    classes: list[str]
    wnids: list[str | None]

    def iterate_crops(self, max_per_class: int | None) -> Iterator[ClassCrop]:
        """Yield at most ``max_per_class`` crops of each class, in the same order on every call."""


def open_crop_source(data: PathLike | DetectionDataset, hash_images: bool = True) -> CropSource:
    """Create the crop source for a dataset or a path.

    Args:
        data: A dataset, the path of a detection dataset, or a directory with one subdirectory of images per class.
        hash_images: As for ``read_splits``.

    Returns:
        A source over the training split.
    """
    if isinstance(data, DetectionDataset):
        return _BoxCropSource(data)
    path = Path(data).expanduser()
    if is_image_folder(path):
        return _DirectoryCropSource(path)
    return _BoxCropSource(read_splits(path, hash_images=hash_images).train)


class _DirectoryCropSource:
    """Lists one class directory at a time, so memory does not grow with the total image count."""

    def __init__(self, root: Path) -> None:
        self._directories = list_class_directories(root)
        self.classes = [directory.name for directory in self._directories]
        self.wnids: list[str | None] = [None] * len(self.classes)

    def iterate_crops(self, max_per_class: int | None) -> Iterator[ClassCrop]:
        for class_index, directory in enumerate(self._directories):
            paths = list(walk_files(directory, IMAGE_SUFFIXES))
            if not paths:
                raise FileNotFoundError(f"The images in {directory} were removed during feature extraction.")
            yield from (ClassCrop(class_index, Path(path), None) for path in _sample_items(paths, max_per_class))


class _BoxCropSource:
    """Yields non-crowd boxes in image order, so each image is decoded once. Classes with equal names are merged."""

    def __init__(self, dataset: DetectionDataset) -> None:
        wnid_by_name = dict(zip(dataset.classes, dataset.wnids, strict=True))
        self.classes, self.wnids = list(wnid_by_name), list(wnid_by_name.values())
        index_by_name = {name: index for index, name in enumerate(self.classes)}
        self._samples = dataset.samples.relabel([index_by_name[name] for name in dataset.classes])

    def iterate_crops(self, max_per_class: int | None) -> Iterator[ClassCrop]:
        samples = self._samples
        box_indices = np.flatnonzero(~samples.is_crowd)
        if max_per_class:
            labels = samples.labels[box_indices]
            indices_by_class = np.split(box_indices[labels.argsort(kind="stable")], np.bincount(labels).cumsum())
            box_indices = np.sort(np.concatenate([_sample_items(row, max_per_class) for row in indices_by_class]))
        for index in box_indices:
            path = Path(samples.paths[samples.image_indices[index]])
            yield ClassCrop(int(samples.labels[index]), path, tuple(samples.boxes[index].tolist()))


def _sample_items(items: ArrayLike, max_count: int | None) -> np.ndarray:
    """Sample at most ``max_count`` items with a fixed seed, preserving their order."""
    items = np.asarray(items)
    return items[np.sort(np.random.RandomState(0).permutation(len(items))[:max_count])]


def decode_crops(
    crops: Iterable[ClassCrop], size: tuple[int, int], crop_fraction: float = 1
) -> Iterator[Image.Image | str]:
    """Decode crops and resize them. Consecutive crops of one image share one decode.

    Args:
        crops: The crops. A box is resized without preserving its aspect ratio.
        size: Output (width, height) in pixels.
        crop_fraction: Side of a center crop, as a fraction of the largest one with the aspect ratio of ``size``.

    Yields:
        For each crop, an RGB image, or the error message if it cannot be read.
    """
    for (path, is_center_crop), image_crops in groupby(crops, lambda crop: (crop.path, crop.box is None)):
        image = _try_decode_image(path, math.ceil(max(size) / crop_fraction) if is_center_crop else None)
        for crop in image_crops:
            if isinstance(image, str):
                yield image
            elif box := _clip_box(crop.box or _compute_center_box(image, size, crop_fraction), image):
                yield image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)
            else:
                yield f"{path}: the box {crop.box} is outside the image"


def _try_decode_image(path: Path, min_side: int | None) -> Image.Image | str:
    """Return the image or the error message. With ``min_side``, a large image may be decoded at reduced scale."""
    try:
        if min_side is None:
            return read_image(path)
        size = read_image_info(str(path)).size
        return decode_image(path, 2 * min_side * max(size) // min(size)).reduced
    except (OSError, ValueError) as error:
        return str(error)


def _compute_center_box(image: Image.Image, size: tuple[int, int], crop_fraction: float) -> Box:
    scale = crop_fraction * min(image.width / size[0], image.height / size[1])
    left, top = (image.width - scale * size[0]) / 2, (image.height - scale * size[1]) / 2
    return left, top, image.width - left, image.height - top


def _clip_box(box: Box, image: Image.Image) -> Box | None:
    """Clip ``box`` to the image bounds. Return None if the result is empty."""
    left, top, right, bottom = max(box[0], 0), max(box[1], 0), min(box[2], image.width), min(box[3], image.height)
    return (left, top, right, bottom) if left < right and top < bottom else None

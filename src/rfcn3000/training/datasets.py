"""One interface to training and validation images, from files or from a user's torch ``Dataset``."""

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from rfcn3000.data.dataset import DetectionDataset, Sample, Samples, clean_class_name
from rfcn3000.data.fingerprints import add_fingerprints, append_hashes, compute_fingerprint
from rfcn3000.data.image_io import DecodedImage, decode_image, read_image_info
from rfcn3000.data.selection import ClassSelection, unify_classes
from rfcn3000.data.splits import (
    exclude_trained_images,
    find_splits,
    get_training_split_name,
    read_dataset,
    read_splits,
    split_train_validation,
)
from rfcn3000.model.boxes import compute_areas
from rfcn3000.model.presets import parse_class_names
from rfcn3000.model.targets import parse_target
from rfcn3000.training import distributed
from rfcn3000.utils.geometry import Size
from rfcn3000.utils.terminal import emit_warning

type DataSource = str | os.PathLike[str] | Dataset[Any] | Sequence[Any]
_RNG_LOCK = Lock()
_FILES_PER_CLASS = 20


class TrainingData:
    """The training and validation splits of a run.

    Args:
        data: A dataset's path, or a map-style dataset of (image, target).
        validation_data: The same. By default, ``data`` has a validation split or one is held out.
        classes: For a path, the classes to keep or merge. For a torch dataset, the names that its labels index.
        hash_images: As for ``read_splits``. False resumes a run of version 0.5.
    """

    def __init__(
        self,
        data: DataSource,
        validation_data: DataSource | None,
        classes: ClassSelection | None,
        hash_images: bool = True,
    ) -> None:
        self._items: dict[Path, tuple[Any, int, int]] = {}  # A dataset, an index and a class count, by sample path.
        if isinstance(data, str | os.PathLike):
            if validation_data is None:
                self.splits = read_splits(data, classes, hash_images=hash_images)
                return
            train, selection = (
                add_fingerprints(read_dataset(data, get_training_split_name(find_splits(data), data))),
                classes,
            )
        else:
            if classes is None or isinstance(classes, Mapping):
                raise ValueError(f"With a torch Dataset, classes must list the name of each label, got {classes!r}.")
            names = parse_class_names(map(clean_class_name, parse_class_names(classes)))
            train, selection = self._index_dataset(data, "data", names), None
        datasets = {"train": train}
        if isinstance(validation_data, str | os.PathLike):
            datasets["val"] = read_dataset(validation_data)
        elif validation_data is not None:
            if selection is not None:  # Its labels index the selected classes.
                [datasets["train"]], selection = unify_classes([train], selection), None
            datasets["val"] = self._index_dataset(validation_data, "validation_data", datasets["train"].classes)
        self.splits = split_train_validation(
            datasets, data if isinstance(data, str | os.PathLike) else "The dataset", selection, hash_images
        )

    def record_training_images(self, trained_image_hashes: Sequence[str]) -> list[str]:
        """Exclude the images of earlier runs from validation, and add this run's training images to their hashes.

        Args:
            trained_image_hashes: Those of the model from which the run starts.

        Returns:
            Those of the model that it produces.
        """
        train, validation = self.splits
        self.splits = self.splits._replace(validation=exclude_trained_images(validation, trained_image_hashes))
        if excluded_count := len(validation.samples) - len(self.splits.validation.samples):
            emit_warning(
                f"Validation excludes {excluded_count:,} of its {len(validation.samples):,} images, "
                "which the model was trained on earlier."
            )
        return append_hashes(trained_image_hashes, add_fingerprints(train).samples.get_hashes())

    def load_sample(self, sample: Sample, long_side: int | None, seed: int = 0) -> tuple[DecodedImage, Sample]:
        """Decode a sample's image.

        Args:
            sample: From ``splits``.
            long_side: A large JPEG may be decoded reduced, down to this.
            seed: For a torch dataset's random transforms.

        Returns:
            The image, and the sample with the boxes that belong to it.
        """
        if sample.path not in self._items:
            return decode_image(sample.path, long_side), sample
        image, fields = _read_item(*self._items[sample.path], str(sample.path), seed)
        return decode_image(image, long_side), Sample(sample.path, *fields)

    def read_image_size(self, sample: Sample) -> Size:
        if sample.path in self._items:
            return self.load_sample(sample, None)[0].image.size
        return read_image_info(str(sample.path)).size

    @contextmanager
    def open_training_files(self) -> Iterator[DetectionDataset]:
        """Yield the training split as files. Of a torch dataset, a few images of each class are written temporarily."""
        dataset, samples = self.splits.train, self.splits.train.samples
        if samples[0].path not in self._items:
            yield dataset
            return
        is_selected = np.zeros(len(samples), bool)
        for label in range(len(dataset.classes)):
            is_selected[samples.image_indices[(samples.labels == label) & ~samples.is_crowd][:_FILES_PER_CLASS]] = True
        samples = samples.select_images(is_selected)
        with TemporaryDirectory() as directory:
            paths = [f"{directory}/{index}.jpg" for index in range(len(samples))]
            for sample, path in zip(samples, paths, strict=True):
                self.load_sample(sample, None)[0].image.save(path, quality=95)
            yield replace(dataset, samples=replace(samples, paths=paths))

    def _index_dataset(self, dataset: Any, name: str, class_names: list[str]) -> DetectionDataset:
        """Read every item once, for the statistics, the hash and the metrics that need all boxes."""
        if isinstance(dataset, IterableDataset | Mapping) or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"{name} must be a path or a map-style torch Dataset, got {type(dataset).__name__}.")
        if not len(dataset):
            raise ValueError(f"{name} is empty.")
        paths, targets, fingerprints = [f"{name}[{index}]" for index in range(len(dataset))], [], []
        for index, path in enumerate(distributed.create_progress_bar(paths, name, len(paths), "image", leave=False)):
            self._items[Path(path)] = dataset, index, len(class_names)
            image, fields = _read_item(dataset, index, len(class_names), path, seed=0)
            if index == 0:
                _validate_image(image, path)
            targets.append(fields)
            fingerprints.append(compute_fingerprint(image, fields[0].numpy(), path))
        image_indices = np.repeat(np.arange(len(paths)), [len(boxes) for boxes, *_ in targets])
        boxes, labels, is_crowd = (torch.cat(column).numpy() for column in zip(*targets, strict=True))
        samples = Samples(paths, image_indices, boxes, labels, is_crowd, fingerprints=np.stack(fingerprints))
        return DetectionDataset(class_names, [None] * len(class_names), samples)


def _read_item(dataset: Any, index: int, class_count: int, name: str, seed: int) -> tuple[Any, Sequence[torch.Tensor]]:
    with _seed_global_rngs(hash((seed, index)) % 2**32):
        item = dataset[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"{name} must be a pair (image, target), got {type(item).__name__}.")
    fields = parse_target(item[1], class_count, name)
    has_area = compute_areas(fields[0]) > 0  # A crop leaves an empty box for each object outside it.
    return item[0], [values[has_area] for values in fields]


def _validate_image(image: Any, name: str) -> None:
    """Report an unsupported type or value range before the run starts. Training skips an unreadable file."""
    if not isinstance(image, str | os.PathLike):
        try:
            decode_image(image)
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot use the image of {name}. {error}") from error


@contextmanager
def _seed_global_rngs(seed: int) -> Iterator[None]:
    """Make a dataset's random transforms reproducible, which resuming needs, and restore the RNG states afterwards."""
    with _RNG_LOCK, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

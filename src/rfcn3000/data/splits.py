"""Detect a dataset's format, read its splits, and separate training from validation images."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rfcn3000.data.dataset import DetectionDataset, Samples
from rfcn3000.data.fingerprints import add_fingerprints, decode_hashes, find_copies
from rfcn3000.data.formats.coco import find_coco_splits, read_coco
from rfcn3000.data.formats.voc import find_voc_splits
from rfcn3000.data.formats.yolo import CONFIG_FILE_PATTERN, YAML_SUFFIXES, find_yolo_splits, read_yolo_config
from rfcn3000.data.holdout import sample_seeded_holdout, select_holdout
from rfcn3000.data.image_io import IMAGE_SUFFIXES
from rfcn3000.data.paths import list_directory, normalize_path_name, parse_split_name, walk_files
from rfcn3000.data.selection import ClassSelection, unify_classes
from rfcn3000.data.validation import RAISE_ERRORS, ErrorCollector, SplitReaders
from rfcn3000.utils.terminal import emit_warning, escape_error_messages

TRAINING_SPLITS = ("train", "trainval", "all")  # In order of preference.
_EVALUATION_SPLITS = ("val", "test", "all", "trainval", "train")  # In order of preference.
_UNREPORTED_DIRECTORY = re.compile(r"(?i)\b(test\d*|segmentation(class|object))\b")  # Unused by convention.


class Splits(NamedTuple):
    """Two disjoint datasets with one class list. ``validation`` either has non-crowd boxes or is empty."""

    train: DetectionDataset
    validation: DetectionDataset


@escape_error_messages()
def read_splits(
    data: str | os.PathLike[str], classes: ClassSelection | None = None, *, hash_images: bool = True
) -> Splits:
    """Read a dataset for training.

    Args:
        data: Dataset directory, COCO JSON file or YOLO YAML file.
        classes: The names to keep, or a mapping from each new name to the name or names that it replaces.
        hash_images: Whether to read every image, to separate the splits by content. False gives the splits of
            version 0.5, which ignore copies.

    Returns:
        The training and validation sets. Without a usable validation split, a fraction is held out.
    """
    readers = find_splits(data)
    split_names = [name for name in (get_training_split_name(readers, data), "val") if name in readers]
    datasets = {name: readers[name](RAISE_ERRORS) for name in split_names}
    if "test" in readers:
        with ErrorCollector():  # Test splits are often published without annotations or images.
            datasets["test"] = readers["test"](ErrorCollector())
    record_unused_directories(data, list(datasets.values()))
    _emit_warnings(data, [datasets[name] for name in split_names])
    return split_train_validation(datasets, data, classes, hash_images)


@escape_error_messages()
def read_dataset(data: str | os.PathLike[str], split: str | None = None) -> DetectionDataset:
    """Read one split of a dataset.

    Args:
        data: Dataset directory, COCO JSON file or YOLO YAML file.
        split: Split name. By default the validation split, else the test split, else all images.

    Returns:
        The split, with the dataset's own classes.
    """
    return next(iterate_evaluation_splits(data, split))[1]


def iterate_evaluation_splits(
    data: str | os.PathLike[str], split: str | None
) -> Iterator[tuple[str, DetectionDataset]]:
    """Read the candidates for evaluation lazily.

    Args:
        data: Dataset directory, COCO JSON file or YOLO YAML file.
        split: The name of the only candidate. By default, they are the validation split and the test split, or
            without those, all images.

    Yields:
        At least one split's name and dataset.
    """
    readers = find_splits(data)
    candidates = _EVALUATION_SPLITS if split is None else (normalize_path_name(split), parse_split_name(split))
    names = [name for name in candidates if name and name in readers]
    if not names:
        if Path(data).suffix.lower() == ".json":
            raise ValueError(f"split={split!r} needs a dataset directory, but {data} is a single annotation file.")
        raise FileNotFoundError(f"{data} has no annotations for the split {split!r}. It has: {', '.join(readers)}.")
    for name in names[: 2 if names[:2] == ["val", "test"] else 1]:
        dataset = readers[name](RAISE_ERRORS)
        if readers[name] is readers.get("all"):
            record_unused_directories(data, [dataset])
        _emit_warnings(data, [dataset])
        yield name, dataset


@escape_error_messages()
def find_splits(data: str | os.PathLike[str]) -> SplitReaders:
    """Detect a dataset's format and splits.

    Args:
        data: Dataset directory, COCO JSON file or YOLO YAML file.

    Returns:
        A lazy reader for each split: "train", "val", "trainval", "test", "all" or a custom name.
    """
    path = Path(os.path.abspath(os.path.expanduser(data)))
    if not path.exists():
        raise FileNotFoundError(f"There is no file or directory {path}.")
    if path.is_dir():
        readers = _find_directory_splits(path)
    elif re.fullmatch(CONFIG_FILE_PATTERN, path.name.lower()):
        readers = read_yolo_config(path)
    elif path.suffix.lower() == ".json":
        readers = {"all": partial(read_coco, path)}
    else:
        raise ValueError(f"{path} is not a JSON or YAML file or a class list. Pass the dataset directory.")
    if not readers:
        raise FileNotFoundError(f"No annotations were found for {path}. Expected COCO JSON, VOC XML or YOLO text.")
    return readers


def is_image_folder(path: Path) -> bool:
    """Distinguish a classification dataset from a detection dataset.

    Args:
        path: Dataset path.

    Returns:
        True for a directory without box annotations. Other files, such as captions or class lists, are ignored.
    """
    return path.is_dir() and not _find_directory_splits(path.absolute())


def record_unused_directories(data: str | os.PathLike[str], datasets: list[DetectionDataset]) -> None:
    """Add a warning for each directory of images that no split uses.

    Args:
        data: The dataset's path. A JSON file is one chosen split, so it gets no warning.
        datasets: All of its splits. The first gets the warning.
    """
    path = Path(os.path.abspath(os.path.expanduser(data)))
    used = {os.path.dirname(image_path) for dataset in datasets for image_path in dataset.samples.paths}
    if used and path.suffix.lower() != ".json":
        root, common_directory = str(path if path.is_dir() else path.parent), os.path.commonpath(used)
        root = root if Path(common_directory).is_relative_to(root) else common_directory
        used, found = set(map(os.path.realpath, used)), set(map(os.path.dirname, walk_files(root, IMAGE_SUFFIXES)))
        candidates = (directory for directory in found if not _UNREPORTED_DIRECTORY.search(directory[len(root) :]))
        unused = sorted(directory for directory in candidates if os.path.realpath(directory) not in used)
        datasets[0].warnings.add("directories of images that are in no split, skipped", unused, len(unused))


def split_train_validation(
    datasets: Mapping[str, DetectionDataset],
    data: object,
    classes: ClassSelection | None = None,
    hash_images: bool = True,
) -> Splits:
    """Choose the training and validation images.

    Args:
        datasets: The splits that were read, by name.
        data: The dataset's path, for error messages.
        classes: As for ``read_splits``.
        hash_images: As for ``read_splits``.

    Returns:
        The training and validation sets, without any test images.
    """
    train_name = get_training_split_name(datasets, data)
    used = [datasets[name] for name in (train_name, "val") if name in datasets]
    unified = unify_classes(list(map(add_fingerprints, used)) if hash_images else used, classes)
    test_paths = set(map(os.path.realpath, datasets["test"].samples.paths if "test" in datasets else ()))
    train, validation = _remove_overlap([dataset.samples for dataset in unified], test_paths, train_name == "all")
    if train.is_crowd.all():
        qualifier = "" if classes is None else " of the selected classes"
        raise ValueError(f"{data} has no boxes{qualifier} to train on, outside its validation and test splits.")
    unfiltered_count = len(validation)
    validation = _remove_copies(validation, train) if hash_images else validation
    copy_count = unfiltered_count - len(validation)
    if validation.is_crowd.all():
        train, validation = _hold_out(train, hash_images)
    if copy_count:
        emit_warning(
            f"Validation excludes {copy_count:,} of its {unfiltered_count:,} images, which are also training images."
        )
    return Splits(replace(unified[0], samples=train), replace(unified[-1], samples=validation))


def exclude_trained_images(dataset: DetectionDataset, trained_image_hashes: Sequence[str]) -> DetectionDataset:
    """Remove the images that a model was trained on, and their copies.

    Args:
        dataset: A split. If it has no fingerprints yet, its classes must not have been selected.
        trained_image_hashes: From the model's configuration.

    Returns:
        The other images.
    """
    if not trained_image_hashes:
        return dataset
    samples = add_fingerprints(dataset).samples
    matches = find_copies(samples.get_hashes(), decode_hashes(trained_image_hashes))
    return replace(dataset, samples=samples.select_images(matches < 0))


def _find_directory_splits(root: Path) -> SplitReaders:
    entries = list_directory(root)
    if len(entries) == 1 and entries[0].is_dir() and not parse_split_name(entries[0].name, allow_other_words=True):
        return _find_directory_splits(entries[0])  # Extracting an archive often adds a directory level.
    yolo_config, yolo = find_yolo_splits(root)
    has_yaml = yolo_config is not None and yolo_config.suffix.lower() in YAML_SUFFIXES
    formats = [("VOC", find_voc_splits(root)), ("COCO", find_coco_splits(root))]  # In order of precedence.
    formats.insert(0 if has_yaml else 1 if yolo_config else 2, ("YOLO", yolo))
    formats = [(name, readers) for name, readers in formats if readers]
    if len(formats) < 2:
        return formats[0][1] if formats else {}
    # A format without readable boxes consists of unrelated files.
    annotated = [(name, readers, paths) for name, readers in formats if (paths := _find_annotated_images(readers))]
    (name, readers, paths), *others = annotated or [(*formats[0], set())]
    directories = set(map(os.path.dirname, paths))
    for other_name, _, other_paths in [] if has_yaml and name == "YOLO" else others:
        for path in sorted(other_paths - paths):
            if len(other_paths) >= len(paths) or os.path.dirname(path) in directories:
                raise ValueError(
                    f"{root} has both {name} and {other_name} annotations, and only {other_name} has boxes for {path}. "
                    "To choose, pass COCO's JSON file, YOLO's YAML file or class list, or VOC's Annotations "
                    "directory, or move the other format's files out."
                )
    return readers


def _find_annotated_images(readers: SplitReaders) -> set[str]:
    paths: set[str] = set()
    for name in readers.keys() & _EVALUATION_SPLITS:
        with ErrorCollector():
            samples = readers[name](ErrorCollector()).samples
            paths.update(samples.paths[index] for index in np.unique(samples.image_indices))
    return paths


def _emit_warnings(data: object, datasets: Iterable[DetectionDataset]) -> None:
    totals = sum((dataset.warnings.counts for dataset in datasets), Counter[str]())
    if summary := "; ".join(f"{description}: {count}" for description, count in totals.items()):
        message = f"The annotations in {data} have problems. {summary[0].upper()}{summary[1:]}."
        emit_warning(f"{message} `rfcn3000 check` lists their locations.")


def get_training_split_name(splits: Mapping[str, object], data: object) -> str:
    name = next((name for name in TRAINING_SPLITS if name in splits), None)
    if name is None:
        raise FileNotFoundError(f"{data} has no training split. It has: {', '.join(splits)}.")
    return name


def _remove_overlap(splits: list[Samples], test_paths: set[str], train_has_all_images: bool) -> tuple[Samples, Samples]:
    """Remove test images from ``splits`` (training, then optionally validation) and validation images from training."""
    real_paths = [list(map(os.path.realpath, samples.paths)) for samples in splits]
    # A split that duplicates the training split is a placeholder that the format requires, and is ignored.
    test_paths, validation_paths = (
        paths if train_has_all_images or not paths.issuperset(real_paths[0]) else set()
        for paths in (test_paths, set().union(*real_paths[1:]))
    )
    train_paths, validation_paths = set(real_paths[0]) - test_paths - validation_paths, validation_paths - test_paths
    train = splits[0].select_images(np.array([path in train_paths for path in real_paths[0]], bool))
    validation = splits[-1].select_images(np.array([path in validation_paths for path in real_paths[-1]], bool))
    return train, validation


def _hold_out(samples: Samples, hash_images: bool) -> tuple[Samples, Samples]:
    """Return training and validation images. The first frames of a video's held-out end may be in neither."""
    is_held_out = select_holdout(samples) if hash_images else sample_seeded_holdout(samples)
    train, validation = samples.select_images(~is_held_out), samples.select_images(is_held_out)
    validation = _remove_copies(validation, train) if hash_images else validation
    if validation.is_crowd.all():
        return samples, samples.select_images(np.zeros(len(samples), bool))
    return train, validation


def _remove_copies(validation: Samples, train: Samples) -> Samples:
    """Remove the copies of training images."""
    is_copy = find_copies(validation.get_hashes(), train.get_hashes()) >= 0
    return validation.select_images(~is_copy)

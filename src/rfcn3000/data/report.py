"""Inspect a dataset without a model, for ``rfcn3000 check``."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, combinations
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from rfcn3000.data.dataset import MAX_WARNING_LOCATIONS, DetectionDataset, Sample, Samples
from rfcn3000.data.fingerprints import add_fingerprints, find_copies
from rfcn3000.data.image_io import read_image
from rfcn3000.data.selection import unify_classes
from rfcn3000.data.splits import TRAINING_SPLITS, Splits, find_splits, record_unused_directories, split_train_validation
from rfcn3000.data.transforms import compute_box_scale, rescale_image
from rfcn3000.data.validation import ErrorCollector
from rfcn3000.drawing import draw_boxes

_DECODER_THREAD_COUNT = 4
_SUBSETS = {"all": ("val", "test"), "trainval": ("val",)}  # Splits that contain others by definition.
_MAX_LISTED_ERRORS, _MAX_LISTED_CLASSES = 20, 10
_PREVIEW_LONG_SIDE = 1024


@dataclass(frozen=True)
class DatasetReport:
    """The content and problems of a dataset. The first three fields are keyed by split name."""

    splits: dict[str, DetectionDataset]  # The readable part of each split, with one class list.
    annotation_errors: dict[str, list[str]]  # Errors that stop the reader.
    decoding_errors: dict[str, list[str]]  # Errors of images whose header is valid but whose pixels are not.
    duplicates: dict[tuple[str, str], list[tuple[str, str]]]  # For two splits, the path pairs of copies.
    training_splits: Splits | None  # What training would use, or None if it would fail.
    split_errors: list[str]  # Why training would fail although the annotations are readable.

    @property
    def is_valid(self) -> bool:
        """Whether training would run and use every image. The test split does not count."""
        has_corrupt_images = any(errors for name, errors in self.decoding_errors.items() if name != "test")
        return self.training_splits is not None and not has_corrupt_images


def inspect_dataset(data: str | os.PathLike[str], decode_images: bool = True) -> DatasetReport:
    """Read the training, validation and test splits, and collect all their problems.

    Args:
        data: Dataset directory, COCO JSON file or YOLO YAML file.
        decode_images: Whether to decode and hash every image, which finds truncated files and copies.

    Returns:
        The report.
    """
    readers = find_splits(data)
    names = [name for name in TRAINING_SPLITS if name in readers][:1]
    names += [name for name in ("val", "test") if name in readers]
    datasets, collectors = {}, {name: ErrorCollector() for name in names}
    for name, collector in collectors.items():
        with collector:
            dataset = readers[name](collector)
            datasets[name] = add_fingerprints(dataset) if decode_images else dataset

    training_splits, split_collector = None, ErrorCollector()
    if not any(collector.messages for name, collector in collectors.items() if name != "test"):
        record_unused_directories(data, list(datasets.values()))
        with split_collector, warnings.catch_warnings(action="ignore"):  # The report lists the copies.
            training_splits = split_train_validation(datasets, data, hash_images=decode_images)

    if {"train", "val"} <= set(datasets) and _are_identical(datasets["train"], datasets["val"]):
        del datasets["val"]  # A placeholder that the format requires. Training holds out its own validation images.
    paths_by_split = {name: dataset.samples.paths for name, dataset in datasets.items()}
    paths = list(dict.fromkeys(chain(*paths_by_split.values())))
    errors = _find_decoding_errors(paths) if decode_images else {}
    duplicates = {}
    for first, second in combinations(datasets, 2):
        excluded = set(paths_by_split[second] if second in _SUBSETS.get(first, ()) else ())
        is_kept = np.array([path not in excluded for path in paths_by_split[first]], bool)
        duplicates[first, second] = _find_duplicates(
            datasets[first].samples.select_images(is_kept), datasets[second].samples
        )
    return DatasetReport(
        splits=dict(zip(datasets, unify_classes(list(datasets.values())), strict=True)),
        annotation_errors={name: collector.messages for name, collector in collectors.items()},
        decoding_errors={name: [errors[p] for p in paths if p in errors] for name, paths in paths_by_split.items()},
        duplicates=duplicates,
        training_splits=training_splits,
        split_errors=split_collector.messages,
    )


def format_report(report: DatasetReport) -> str:
    """Format a report for the terminal.

    Args:
        report: The result of ``inspect_dataset``.

    Returns:
        Tables of counts, the problems, and whether training would run.
    """
    tables = (_format_class_table(report.splits), _format_split_table(report.splits)) if report.splits else ()
    sections = (*tables, _format_problems(report), _format_summary(report))
    return "\n\n".join(filter(None, map("\n".join, sections)))


def draw_samples(dataset: DetectionDataset) -> Iterator[tuple[Path, Image.Image]]:
    """Draw the annotations of each readable image that has boxes.

    Args:
        dataset: One split.

    Yields:
        The image's path and its drawn copy, in a seeded order. One image with transposed boxes, if any, is first.
    """
    samples = dataset.samples
    order = np.random.RandomState(0).permutation(np.unique(samples.image_indices)).tolist()
    transposed = [index for index in order if samples.paths[index] in dataset.stored_frame_images]
    for index in dict.fromkeys(transposed[:1] + order):
        with suppress(OSError, ValueError):  # The report lists unreadable images.
            yield samples[index].path, _draw_sample(samples[index], dataset.classes)


def _are_identical(first: DetectionDataset, second: DetectionDataset) -> bool:
    return first.samples.paths == second.samples.paths and np.array_equal(first.samples.boxes, second.samples.boxes)


def _find_decoding_errors(paths: list[str]) -> dict[str, str]:
    """Return, by path, the error message of each image that does not decode."""

    def collect_errors(path: str) -> list[str]:
        with (collector := ErrorCollector()):
            read_image(path)
        return collector.messages

    with ThreadPoolExecutor(_DECODER_THREAD_COUNT) as executor:
        results = tqdm(
            executor.map(collect_errors, paths), "read images", len(paths), unit="image", disable=None, leave=False
        )
        return {path: messages[0] for path, messages in zip(paths, results, strict=True) if messages}


def _find_duplicates(first: Samples, second: Samples) -> list[tuple[str, str]]:
    """Pair the images by content, or without fingerprints, by real path."""
    if first.fingerprints is None:
        index_by_path = {os.path.realpath(path): index for index, path in enumerate(first.paths)}
        matches = [index_by_path.get(os.path.realpath(path), -1) for path in second.paths]
    else:
        matches = find_copies(second.get_hashes(), first.get_hashes()).tolist()
    return [(first.paths[match], path) for match, path in zip(matches, second.paths, strict=True) if match >= 0]


def _count_boxes_by_class(dataset: DetectionDataset) -> np.ndarray:
    return np.bincount(dataset.samples.labels[~dataset.samples.is_crowd], minlength=len(dataset.classes))


def _format_class_table(splits: dict[str, DetectionDataset]) -> Iterator[str]:
    yield _format_row(list(splits), "class")
    counts = np.stack(list(map(_count_boxes_by_class, splits.values())), axis=1)
    yield from map(_format_row, counts.tolist(), next(iter(splits.values())).classes)


def _format_split_table(splits: dict[str, DetectionDataset]) -> Iterator[str]:
    columns = [dataset.samples for dataset in splits.values()]
    yield _format_row(list(splits), "")
    yield _format_row([len(samples) for samples in columns], "images")
    yield _format_row([len(samples) - len(set(samples.image_indices)) for samples in columns], "images without boxes")
    yield _format_row([int((~samples.is_crowd).sum()) for samples in columns], "boxes")
    yield _format_row([int(samples.is_crowd.sum()) for samples in columns], "ignored crowds and difficult objects")


def _format_row(cells: Sequence[int | str], title: str) -> str:
    """The title is last, so that names of any length or script leave the columns aligned."""
    return f"{''.join(f'{cell:>10,}' if isinstance(cell, int) else f'{cell:>10}' for cell in cells)}  {title}".rstrip()


def _format_problems(report: DatasetReport) -> Iterator[str]:
    for name, dataset in report.splits.items():
        for description, count in dataset.warnings.counts.items():
            locations = dataset.warnings.locations[description]
            yield from _format_list(f"{name}: {description}", locations, MAX_WARNING_LOCATIONS, count)
        empty_classes = [dataset.classes[label] for label in np.flatnonzero(_count_boxes_by_class(dataset) == 0)]
        yield from _format_list(f"{name}: classes without a box", empty_classes, _MAX_LISTED_CLASSES)
    for (first, second), pairs in report.duplicates.items():
        locations = [" and ".join(dict.fromkeys(pair)) for pair in pairs]
        yield from _format_list(f"{first} and {second}: images in both", locations, MAX_WARNING_LOCATIONS)
    for name, annotation_errors in report.annotation_errors.items():
        decoding_errors = report.decoding_errors.get(name, [])
        yield from _format_list(f"{name}: images that cannot be decoded", decoding_errors, _MAX_LISTED_ERRORS)
        yield from _format_list(f"{name}: annotation errors", annotation_errors, _MAX_LISTED_ERRORS)


def _format_list(title: str, items: Sequence[str], max_items: int, total_count: int = 0) -> Iterator[str]:
    if total_count := total_count or len(items):
        yield f"{title}: {total_count:,}"
        yield from (f"  {item}" for item in items[:max_items])
        if total_count > max_items:
            yield f"  and {total_count - max_items:,} more"


def _format_summary(report: DatasetReport) -> Iterator[str]:
    if report.training_splits is None:
        yield " ".join(["Training would fail.", *report.split_errors])
        return
    train_count, validation_count = (len(dataset.samples) for dataset in report.training_splits)
    yield f"Training would use {train_count:,} image{'s' * (train_count != 1)}, and validate on {validation_count:,}."
    if not report.is_valid:
        yield "It would skip the images that cannot be decoded."


def _draw_sample(sample: Sample, classes: list[str]) -> Image.Image:
    image = read_image(sample.path)
    preview = rescale_image(image, _PREVIEW_LONG_SIDE / max(image.size))
    boxes, labels = (sample.boxes * compute_box_scale(image.size, preview.size)).tolist(), sample.labels.tolist()
    flags = zip(labels, sample.is_crowd.tolist(), strict=True)
    captions = [classes[label] + " (ignored)" * is_crowd for label, is_crowd in flags]
    return draw_boxes(preview, boxes, captions, labels)

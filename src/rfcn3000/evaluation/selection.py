"""Select the images and classes of a dataset that an evaluation scores."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from rfcn3000.data.dataset import DetectionDataset, clean_class_name
from rfcn3000.data.selection import ClassSelection, unify_classes
from rfcn3000.data.splits import (
    TRAINING_SPLITS,
    exclude_trained_images,
    iterate_evaluation_splits,
    read_dataset,
    read_splits,
)
from rfcn3000.utils.terminal import emit_warning
from rfcn3000.vocabulary.lookup import ClassNameResolver

_HELD_OUT = "held-out"


class EvaluationData(NamedTuple):
    split: str
    dataset: DetectionDataset
    excluded_image_count: int


def select_evaluation_data(
    data: str | os.PathLike[str],
    split: str | None,
    classes: ClassSelection | None,
    resolver: ClassNameResolver,
    trained_image_hashes: Sequence[str] | None,
) -> EvaluationData:
    """Read a split without the model's training images.

    Args:
        data: The dataset's path.
        split: Its name. A training split keeps all images. By default, the first candidate that has any left.
        classes: The classes to keep or merge.
        resolver: The model's class names.
        trained_image_hashes: From the model's configuration.

    Returns:
        The split's name, its remaining images with the selected classes, and the number of excluded images.
    """
    if split == _HELD_OUT:
        selection = classes and _resolve_selection(read_dataset(data), classes, resolver)
        validation = read_splits(data, selection, hash_images=trained_image_hashes is not None).validation
        candidates: Iterator[tuple[str, DetectionDataset]] = iter([(split, validation)])
    else:
        candidates = iterate_evaluation_splits(data, split)
    for name, complete in candidates:
        is_training_split_requested = split is not None and name in TRAINING_SPLITS
        dataset = (
            complete if is_training_split_requested else exclude_trained_images(complete, trained_image_hashes or [])
        )
        excluded_count = len(complete.samples) - len(dataset.samples)
        if not (excluded_count and dataset.samples.is_crowd.all()):
            break
    else:
        raise ValueError(
            f"The model was trained on every image with boxes in the split {name!r} of {data}. Evaluate on other "
            f"images, or pass split={name if name in TRAINING_SPLITS else 'train'!r} to score the training images."
        )
    if excluded_count:
        emit_warning(
            f"Scoring {len(dataset.samples):,} of the {len(complete.samples):,} images in the split {name!r}, which "
            f"image_paths lists. The model was trained on the other {excluded_count:,}, or on copies of them."
        )
    elif trained_image_hashes is None and split is None:
        emit_warning(
            f"This model is from version 0.5 or earlier and does not record its training images, so the split "
            f"{name!r} may include them. For the dataset that it was trained on, pass split={_HELD_OUT!r}."
        )
    if split != _HELD_OUT and (classes is not None or not resolver.open_vocabulary):
        [dataset] = unify_classes([dataset], classes and _resolve_selection(dataset, classes, resolver))
    return EvaluationData(name, dataset, excluded_count)


def _resolve_selection(
    dataset: DetectionDataset, classes: ClassSelection, resolver: ClassNameResolver
) -> ClassSelection:
    """Replace each synonym, WordNet id or named list in ``classes`` with the dataset's names for those classes."""
    if isinstance(classes, Mapping):
        return classes
    [dataset] = unify_classes([dataset])
    entries = dict(zip(dataset.classes, map(resolver.find_class, dataset.classes, dataset.wnids), strict=True))
    selection = []
    for name in [classes] if isinstance(classes, str) else map(str, classes):
        class_ids = set()
        if clean_class_name(name) not in entries:
            with suppress(ValueError):  # unify_classes reports the name, and lists those of the dataset.
                class_ids = {entry.id for entry in resolver.resolve_names(name)}
        selection += [key for key, entry in entries.items() if entry and entry.id in class_ids] or [name]
    return list(dict.fromkeys(selection))

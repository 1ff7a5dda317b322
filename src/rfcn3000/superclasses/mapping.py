"""Map classes to superclasses: build a map from data, or resolve the ``superclasses`` argument of a detector."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from timm.data import ImageNetInfo

from rfcn3000 import checkpoint
from rfcn3000.checkpoint import PathLike
from rfcn3000.config import ModelConfig
from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.inference import select_device
from rfcn3000.superclasses.class_means import ClassMeans, is_class_means_file, read_class_means
from rfcn3000.superclasses.clustering import cluster_classes
from rfcn3000.superclasses.crops import open_crop_source
from rfcn3000.superclasses.features import (
    DEFAULT_MODEL,
    FeatureExtractor,
    compute_class_means,
    read_crop_options,
    validate_provenance,
)
from rfcn3000.superclasses.hierarchy import find_related_superclass
from rfcn3000.superclasses.superclass_map import (
    Superclasses,
    build_aliases,
    find_superclass_ids,
    format_names,
    index_by_wnid,
    renumber_superclasses,
)
from rfcn3000.utils.terminal import emit_warning, escape_error_messages

type SuperclassChoice = int | Superclasses | Mapping[Any, Any] | PathLike  # A count K, a map, or the path of a map.
_TRAINING_CROPS_PER_CLASS = 20
_MAX_ERRORS_IN_MESSAGE = 10


class SuperclassAssignment(NamedTuple):
    """The superclass id of each class, and how the ids were obtained."""

    superclass_of: list[int]
    origin: Literal["clustered", "given", "one each"]  # Stored in checkpoints as ModelConfig.grouping.


@escape_error_messages()
def build_superclasses(
    data: PathLike | DetectionDataset | None,
    k: int,
    model: str | None = None,
    features: PathLike | None = None,
    *,
    per_class: int | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Superclasses:
    """Average the features of each class, and cluster the classes with K-means.

    Args:
        data: A directory with one subdirectory of images per class; a detection dataset, whose training boxes are
            cropped; a features file; or None to cluster the classifier weights of the pretrained model.
        k: The number of superclasses, from 1 to the number of classes.
        model: A timm model name. The default is ResNet-50.
        features: An HDF5 file that caches the class means, to reuse them for another ``k`` or to resume a run.
        per_class: The maximum number of images or crops per class, sampled deterministically. The default is 50,
            or that of an existing ``features`` file.
        device: The default is CUDA if available, else the CPU.
        seed: The seed for K-means.

    Returns:
        A map with exactly ``k`` groups that covers every class in ``data``.
    """
    _validate_integer("k", k, 1)
    _validate_integer("seed", seed, 0)
    if per_class is not None:
        _validate_integer("per_class", per_class, 1)
    features_path = None if features is None else Path(features).expanduser()
    if (
        data is not None
        and not isinstance(data, DetectionDataset)
        and is_class_means_file(data_path := Path(data).expanduser())
    ):
        if features_path and features_path.resolve() != data_path.resolve():
            raise ValueError(f"`data` is the features file {data_path}, so `features` cannot be {features_path}.")
        data, features_path = None, data_path

    if data is not None:
        default_per_class, hash_images = read_crop_options(features_path)
        source = open_crop_source(data, hash_images)
        _validate_cluster_count(k, source.classes)
        extractor = FeatureExtractor(model or DEFAULT_MODEL, select_device(device))
        class_means = compute_class_means(source, extractor, per_class or default_per_class, features_path)
    else:
        if features_path:
            class_means = _load_complete_means(features_path, model, per_class)
        else:
            class_means = _load_pretrained_class_weights(model, per_class)
        _validate_cluster_count(k, class_means.classes)
    _validate_class_means(class_means)

    cluster_indices = cluster_classes(class_means.means, class_means.counts > 0, k, seed)
    groups: dict[str, list[str]] = {}
    for name, cluster_index in zip(class_means.classes, cluster_indices, strict=True):
        groups.setdefault(str(cluster_index), []).append(name)
    return Superclasses(groups, build_aliases(class_means.classes, class_means.wnids))


def assign_superclasses(
    superclasses: SuperclassChoice, classes: Sequence[str], wnids: Sequence[str | None] | None = None
) -> SuperclassAssignment:
    """Assign superclasses without reading images.

    Args:
        superclasses: A map, the path of a map, or a count K. K gives a round-robin assignment, which training
            replaces by clustering.
        classes: Class names.
        wnids: The WordNet id of each class, or None where it is unknown.

    Returns:
        The assignment, with consecutive superclass ids from 0.
    """
    if isinstance(superclasses, Integral):
        k = int(superclasses)
        if not 1 <= k <= len(classes):
            raise ValueError(f"superclasses must be from 1 to the number of classes, {len(classes)}, got {k}.")
        return SuperclassAssignment([class_index % k for class_index in range(len(classes))], "clustered")
    return SuperclassAssignment(_load_map(superclasses).ids_for(classes, wnids), "given")


def assign_dataset_superclasses(
    config: ModelConfig, dataset: DetectionDataset, superclasses: SuperclassChoice | None, device: torch.device
) -> SuperclassAssignment:
    """Assign superclasses to the classes of a training dataset.

    Args:
        config: The configuration of the model to fine-tune.
        dataset: The training split.
        superclasses: A map, the path of a map, or a count K to cluster the dataset's crops. None applies the method
            that produced the superclasses of ``config``. A class that a map lacks is assigned by its crops.
        device: The device for feature extraction.

    Returns:
        The assignment, with consecutive superclass ids from 0.
    """
    class_count = len(dataset.classes)
    if superclasses is None:
        if config.grouping == "one each":
            return SuperclassAssignment(list(range(class_count)), "one each")
        if config.grouping == "given":
            superclasses = dict(zip(config.classes, config.superclass_of, strict=True))
        else:
            superclasses = min(config.superclasses, class_count)
    if not isinstance(superclasses, Integral):
        superclass_map = _load_map(superclasses)
        superclass_ids = find_superclass_ids(superclass_map, dataset.classes, dataset.wnids)
        superclass_ids = _assign_missing_classes(superclass_map, dataset, superclass_ids, device)
        return SuperclassAssignment(renumber_superclasses(dataset.classes, superclass_ids), "given")
    assignment = assign_superclasses(superclasses, dataset.classes, dataset.wnids)
    k = max(assignment.superclass_of) + 1
    if 1 < k < class_count:
        clustered = build_superclasses(dataset, k, per_class=_TRAINING_CROPS_PER_CLASS, device=device)
        return SuperclassAssignment(clustered.ids_for(dataset.classes, dataset.wnids), "clustered")
    return assignment


def _load_map(superclasses: object) -> Superclasses:
    if isinstance(superclasses, str | os.PathLike):
        return Superclasses.load(superclasses)
    if isinstance(superclasses, Mapping):
        return Superclasses.from_dict(superclasses)
    if not isinstance(superclasses, Superclasses):
        raise TypeError(f"superclasses must be an integer, a map or the path of a map, got {superclasses!r}.")
    return superclasses


def _assign_missing_classes(
    superclasses: Superclasses, dataset: DetectionDataset, superclass_ids: list[int | None], device: torch.device
) -> list[int | None]:
    """Replace each None with the group whose ImageNet classes get the most probability on the class's crops.

    The map therefore needs no stored features. Nothing is replaced if none of its WordNet ids is related to ImageNet's.
    """
    missing_labels = [label for label, superclass_id in enumerate(superclass_ids) if superclass_id is None]
    if not missing_labels:
        return superclass_ids
    superclass_by_wnid = index_by_wnid(superclasses)
    related_ids = [find_related_superclass(wnid, superclass_by_wnid) for wnid in ImageNetInfo().label_names()]
    group_by_logit = {index: group for index, group in enumerate(related_ids) if group is not None}
    if not group_by_logit:
        return superclass_ids
    samples = dataset.samples.relabel([label if index is None else -1 for label, index in enumerate(superclass_ids)])
    extractor = FeatureExtractor(DEFAULT_MODEL, device, keep_classifier=True)
    source = open_crop_source(replace(dataset, samples=samples))
    class_means = compute_class_means(source, extractor, _TRAINING_CROPS_PER_CLASS, None)
    probabilities = torch.from_numpy(class_means.means[:, list(group_by_logit)]).softmax(1).numpy()
    assigned_ids, descriptions, group_names = list(superclass_ids), [], list(superclasses.groups)
    for label in missing_labels:
        name = dataset.classes[label]
        group = int(np.bincount(list(group_by_logit.values()), probabilities[source.classes.index(name)]).argmax())
        assigned_ids[label] = group
        descriptions.append(f"{name} to group {group_names[group]}")
    emit_warning(f"Classes that the superclass map lacks are assigned by features: {format_names(descriptions)}.")
    return assigned_ids


def _validate_integer(name: str, value: object, min_value: int) -> None:
    if not isinstance(value, Integral) or int(value) < min_value:
        raise ValueError(f"{name} must be an integer of at least {min_value}, got {value!r}.")


def _validate_cluster_count(k: int, classes: list[str]) -> None:
    if k > len(classes):
        raise ValueError(f"k must not exceed the number of classes, {len(classes)} ({format_names(classes)}), got {k}.")


def _load_complete_means(path: Path, model: str | None, per_class: int | None) -> ClassMeans:
    class_means = read_class_means(path)
    expected = {"per_class": str(per_class)} if per_class else {}
    if model:
        expected |= {"model": model, "weights": FeatureExtractor(model, torch.device("cpu")).weights_hash}
    validate_provenance(class_means, expected, path)
    if class_means.remaining_count:
        raise ValueError(f"{path} is incomplete. To resume, pass its images as `data` and this file as `features`.")
    return class_means


def _load_pretrained_class_weights(model: str | None, per_class: int | None) -> ClassMeans:
    if model or per_class:
        raise ValueError("`model` and `per_class` require `data`. Without it, the pretrained classifier is clustered.")
    config, tensors, _ = checkpoint.read_model_file(checkpoint.PRETRAINED_DIRECTORY)
    weights = tensors["fine_grained.classifier.weight"].float().numpy()
    return ClassMeans(list(config.classes), list(config.classes.values()), weights, np.ones(len(weights), np.int64))


def _validate_class_means(class_means: ClassMeans) -> None:
    """Raise if the means cannot be clustered. Warn about skipped crops and about classes without features."""
    classes, counts = class_means.classes, class_means.counts
    details = "".join(f"\n  {error}" for error in class_means.errors[:_MAX_ERRORS_IN_MESSAGE])
    if not counts.any():
        raise ValueError(f"`data` has no readable image or box.{details}")
    is_finite = np.isfinite(class_means.means).all(1)
    if non_finite_classes := [classes[index] for index in np.flatnonzero(~is_finite & (counts > 0))]:
        raise ValueError(f"The features of {format_names(non_finite_classes)} are not finite.")
    if class_means.skipped_count:
        emit_warning(f"Skipped {class_means.skipped_count:,} unreadable images or crops:{details}")
    if empty_classes := [classes[index] for index in np.flatnonzero(counts == 0)]:
        emit_warning(
            f"Classes with no readable image or box are assigned to the largest group: {format_names(empty_classes)}."
        )

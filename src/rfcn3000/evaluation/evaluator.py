"""Evaluation of a model on a dataset, with the dataset's classes active."""

import os
import sys
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from rfcn3000 import inference
from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.data.selection import ClassSelection
from rfcn3000.evaluation.metrics import Metrics, compute_metrics
from rfcn3000.evaluation.predictions import SCORE_THRESHOLD, get_max_detections
from rfcn3000.evaluation.selection import select_evaluation_data
from rfcn3000.model.class_scorer import warn_about_unscorable_classes
from rfcn3000.model.rfcn import RFCN
from rfcn3000.utils.terminal import emit_warning, escape_error_messages
from rfcn3000.vocabulary.lookup import ClassEntry, ClassNameResolver
from rfcn3000.vocabulary.table import ANY_OBJECT


@escape_error_messages()
def evaluate(
    model: RFCN,
    data: str | os.PathLike[str],
    split: str | None,
    config: inference.InferenceConfig,
    classes: ClassSelection | None,
) -> Metrics:
    """Detect a dataset's classes in the images that the model was not trained on, and compute the metrics.

    Args:
        model: If its only active class is "any object", all boxes are scored as that class.
        data: The dataset's path.
        split: Its name, or "held-out" for the validation split of training. A training split is scored whole.
        config: The inference options. Its thresholds are replaced with those of the metrics.
        classes: The classes to keep or merge.

    Returns:
        The metrics.
    """
    entries = model.class_scorer.entries
    resolver = ClassNameResolver(model.config.all_classes | dict(entries), model.config.open_vocabulary)
    split, dataset, excluded_count = select_evaluation_data(
        data, split, classes, resolver, model.config.trained_image_hashes
    )
    if [entry.id for entry in entries] == [ANY_OBJECT]:
        dataset = _merge_all_classes(dataset, entries[0].name)
    else:
        dataset, entries = match_classes(dataset, resolver)
    scorer = model.create_class_scorer(entries)
    # With tiles, compute_metrics applies the limit, which for COCO is per class.
    max_detections = sys.maxsize if config.tile_size else get_max_detections(dataset.samples)
    config = replace(config, confidence=SCORE_THRESHOLD, max_detections=max_detections, runner_ups=0)
    annotated_names = {dataset.classes[label] for label in set(dataset.samples.labels.tolist())}
    warn_about_unscorable_classes([name for name in scorer.unscorable_names if name in annotated_names])
    paths = tqdm(dataset.samples.paths, "evaluate", unit="image", disable=None, leave=False)
    metrics = compute_metrics(dataset, (inference.predict_image(model, scorer, path, config) for path in paths))
    return replace(metrics, split=split, excluded_image_count=excluded_count)


def match_classes(dataset: DetectionDataset, resolver: ClassNameResolver) -> tuple[DetectionDataset, list[ClassEntry]]:
    """Find a dataset's classes among a model's, by WordNet id or by name.

    A fine-tuned model is scored on the classes that it has. For an open vocabulary, an unknown name is an error.

    Returns:
        The dataset to score, and an entry for each of its classes.
    """
    matches = [resolver.find_class(name, wnid) for name, wnid in zip(dataset.classes, dataset.wnids, strict=True)]
    annotated = np.unique(dataset.samples.labels).tolist()  # A class without boxes does not affect the metrics.
    unknown = [label for label in annotated if not matches[label]]
    if resolver.open_vocabulary or unknown == annotated:
        for label in unknown:
            wnid = dataset.wnids[label] if resolver.open_vocabulary else None
            matches[label] = resolver.resolve_name(wnid or dataset.classes[label])
    elif unknown:
        names = ", ".join(dataset.classes[label] for label in unknown)
        emit_warning(f"The model lacks these classes, so they are not scored: {names}.")
        new_labels = [label if entry else -1 for label, entry in enumerate(matches)]
        dataset = replace(dataset, samples=dataset.samples.relabel(new_labels))
    pairs = zip(dataset.classes, matches, strict=True)
    return dataset, [ClassEntry(name, entry.id if entry else "") for name, entry in pairs]


def _merge_all_classes(dataset: DetectionDataset, name: str) -> DetectionDataset:
    # No LVIS image is exhaustively annotated for all classes, so its rules would ignore every false positive.
    samples = replace(dataset.samples, labels=np.zeros_like(dataset.samples.labels), exhaustive_pairs=None)
    class_ids = dataset.class_ids and dataset.class_ids[:1]
    return replace(dataset, classes=[name], wnids=[None], samples=samples, class_ids=class_ids, frequencies={})

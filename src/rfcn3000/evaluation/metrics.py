"""The result of an evaluation. Metrics that training does not need are computed on first access."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.data.formats.coco_results import CocoResultsEncoder
from rfcn3000.detections import Detections
from rfcn3000.evaluation.coco_ap import AREA_RANGES, FULL_AREA_RANGE, compute_coco_precision
from rfcn3000.evaluation.confusion import count_confusions
from rfcn3000.evaluation.predictions import (
    ImagePredictions,
    SortedPredictions,
    get_evaluated_labels,
    group_indices,
    sort_predictions,
)
from rfcn3000.evaluation.voc_ap import compute_voc_ap
from rfcn3000.utils.file_io import require_new_path, write_atomically

_METRIC_NAMES = (
    *("ap", "ap50", "ap75", "ap_by_size", "ap_by_frequency"),
    *("voc_map", "voc07_map", "per_class", "per_class_ap50", "image_count", "excluded_image_count"),
)
_FREQUENCY_NAMES = {"r": "rare", "c": "common", "f": "frequent"}


@dataclass(frozen=True)
class Metrics:
    """Average precision, from 0 to 1, averaged over the classes that have ground-truth boxes."""

    ap: float  # Averaged over IoU 0.5 to 0.95.
    ap50: float
    per_class: dict[str, float] = field(repr=False)  # Each class's ap, keyed by the dataset's class name.
    ap75: float = field(repr=False)
    per_class_ap50: dict[str, float] = field(repr=False)
    _curves: dict[str, np.ndarray] = field(repr=False, compare=False)  # Each class's precision at IoU 0.5.
    _dataset: DetectionDataset = field(repr=False, compare=False)
    _predictions: SortedPredictions = field(repr=False, compare=False)
    split: str | None = field(default=None, compare=False)  # The name of the scored split.
    image_count: int = 0  # The number of scored images.
    excluded_image_count: int = 0  # The split's other images, which the model was trained on.

    @property
    def image_paths(self) -> list[str]:
        """The paths of the scored images."""
        return list(self._dataset.samples.paths)

    @cached_property
    def ap_by_size(self) -> dict[str, float | None]:
        """AP for COCO's "small", "medium" and "large" objects, or None for a size without ground-truth boxes."""
        precision = compute_coco_precision(self._dataset.samples, self._predictions, list(AREA_RANGES.values()))
        defined_aps = (class_aps[class_aps >= 0] for class_aps in precision.mean(axis=(2, 3)).T)
        return {
            size: float(aps.mean()) if len(aps) else None for size, aps in zip(AREA_RANGES, defined_aps, strict=True)
        }

    @property
    def ap_by_frequency(self) -> dict[str, float | None]:
        """LVIS's APr, APc and APf as "rare", "common" and "frequent", or None for a group without evaluated classes."""
        names = (self._dataset.classes[label] for label in get_evaluated_labels(self._dataset.samples))
        frequencies = np.array([self._dataset.frequencies.get(name, "") for name in names])
        aps = np.array(list(self.per_class.values()))
        return {
            name: float(aps[frequencies == key].mean()) if key in frequencies else None
            for key, name in _FREQUENCY_NAMES.items()
        }

    @property
    def voc_map(self) -> float:
        """Pascal VOC all-point mAP, as used since 2010."""
        return self._voc_maps[0]

    @property
    def voc07_map(self) -> float:
        """Pascal VOC 11-point mAP, as used in 2007."""
        return self._voc_maps[1]

    def to_dict(self) -> dict[str, Any]:
        """Compute all metrics.

        Returns:
            JSON-serializable values, keyed by attribute name.
        """
        return {name: getattr(self, name) for name in _METRIC_NAMES}

    def confusion(self, confidence: float = 0.25) -> Counter[tuple[str | None, str | None]]:
        """Count the entries of the confusion matrix, matching boxes at IoU 0.5.

        Args:
            confidence: Minimum score of the predictions to count.

        Returns:
            Box counts by (ground-truth class, predicted class). None is the background.
        """
        if not 0 <= confidence <= 1:
            raise ValueError(f"confidence must be between 0 and 1, got {confidence}.")
        names = dict(enumerate(_disambiguate_names(self._dataset))) | {None: None}
        counts = count_confusions(self._dataset.samples, self._predictions, confidence)
        return Counter({(names[actual], names[predicted]): count for (actual, predicted), count in counts.items()})

    def plot_precision_recall(self, classes: Sequence[str] | None = None) -> Image.Image:
        """Plot each class's precision-recall curve at IoU 0.5, and their mean.

        Args:
            classes: The classes in the legend. By default, the 10 most frequent.

        Returns:
            An RGB image.
        """
        from rfcn3000.evaluation import plots  # matplotlib is slow to import, and inference does not need it.

        selected_classes = _validate_classes(classes, list(self._curves))
        return plots.render_figure(plots.create_precision_recall_figure(self._curves, selected_classes))

    def plot_confusion(self, confidence: float = 0.25, classes: Sequence[str] | None = None) -> Image.Image:
        """Plot the confusion matrix.

        Args:
            confidence: Minimum score of the predictions to count.
            classes: The classes that get their own row and column. By default, the 24 most confused.

        Returns:
            An RGB image.
        """
        from rfcn3000.evaluation import plots

        counts, names = self.confusion(confidence), _disambiguate_names(self._dataset)
        figure = plots.create_confusion_figure(counts, names, _validate_classes(classes, names), confidence)
        return plots.render_figure(figure)

    def save_results(self, path: str | os.PathLike[str]) -> None:
        """Write the evaluated predictions as COCO results, with the dataset's own ids and coordinate frame.

        Args:
            path: New JSON file.
        """
        dataset, image_paths = self._dataset, self._dataset.samples.paths
        image_ids = dataset.samples.ids or _strip_common_directory(image_paths)
        class_ids = dataset.class_ids or dataset.classes
        groups = group_indices(np.arange(len(image_paths)), self._predictions.image_indices)
        with (
            write_atomically(require_new_path(path)) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as file,
        ):
            encoder = CocoResultsEncoder(file)
            for image_path, image_id, indices in zip(image_paths, image_ids, groups, strict=True):
                predictions = self._predictions.select(indices)
                category_ids = [class_ids[label] for label in predictions.labels]
                stored_frame = dataset.stored_frame_images.get(image_path)
                encoder.write_image(image_id, predictions.boxes, predictions.confidence, category_ids, stored_frame)
            encoder.finish()

    @cached_property
    def _voc_maps(self) -> list[float]:
        return list(map(float, compute_voc_ap(self._dataset.samples, self._predictions).mean(axis=0)))


def compute_metrics(dataset: DetectionDataset, results: Iterable[Detections | ImagePredictions]) -> Metrics:
    """Evaluate predictions against a dataset.

    Args:
        dataset: Ground truth, with at least one non-crowd box.
        results: One result per sample, in the same order. Class ids are indices into ``dataset.classes``.

    Returns:
        The metrics.
    """
    all_names = _disambiguate_names(dataset)
    names = [all_names[label] for label in get_evaluated_labels(dataset.samples)]
    if not names:
        raise ValueError("The dataset has no ground-truth boxes to evaluate against.")
    predictions = sort_predictions(dataset.samples, results)
    precision = compute_coco_precision(dataset.samples, predictions, [FULL_AREA_RANGE])[:, 0]
    ap = precision.mean(axis=2)  # [classes, IoU thresholds]
    box_counts = np.unique(dataset.samples.labels[~dataset.samples.is_crowd], return_counts=True)[1]
    return Metrics(
        ap=float(ap.mean()),
        ap50=float(ap[:, 0].mean()),
        per_class=dict(zip(names, ap.mean(axis=1).tolist(), strict=True)),
        ap75=float(ap[:, 5].mean()),
        per_class_ap50=dict(zip(names, ap[:, 0].tolist(), strict=True)),
        _curves={names[index]: precision[index, 0].copy() for index in np.argsort(-box_counts, kind="stable")},
        _dataset=dataset,
        _predictions=predictions,
        image_count=len(dataset.samples),
    )


def _disambiguate_names(dataset: DetectionDataset) -> list[str]:
    """Append the label to duplicate class names. An evaluated class is compared only with other evaluated classes."""
    evaluated_labels = set(get_evaluated_labels(dataset.samples).tolist())
    evaluated_counts = Counter(dataset.classes[label] for label in evaluated_labels)
    all_counts = Counter(dataset.classes)
    return [
        f"{name} ({label})" if (evaluated_counts if label in evaluated_labels else all_counts)[name] > 1 else name
        for label, name in enumerate(dataset.classes)
    ]


def _validate_classes(classes: Sequence[str] | None, known_classes: list[str]) -> list[str]:
    selected_classes = [classes] if isinstance(classes, str) else list(dict.fromkeys(classes or ()))
    if unknown := set(selected_classes).difference(known_classes):
        raise ValueError(f"{min(unknown)!r} is not among the evaluated classes, which are the keys of per_class.")
    return selected_classes


def _strip_common_directory(paths: list[str]) -> list[str]:
    directory = os.path.commonpath(list(map(os.path.dirname, paths)))
    return [Path(path).relative_to(directory).as_posix() for path in paths]

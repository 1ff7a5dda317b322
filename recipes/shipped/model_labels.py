"""A teacher's detections on a dataset, and the rules by which they join the dataset's own boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from rfcn3000.data.dataset import Samples
from rfcn3000.evaluation.predictions import compute_iou_matrix
from rfcn3000.vocabulary.table import ANY_OBJECT, get_hypernyms

FILE_NAME = "model-labels.npz"
MIN_SCORE = 0.11
# A box is trained on from the first score on, and ignored below it. The teacher is underconfident, so a class with few
# such boxes per image takes the second.
_CONFIDENT_SCORE, _RARE_CLASS_SCORE, _MAX_RARE_FREQUENCY = 0.2, 0.12, 0.2
_FREQUENT_CLASS_WEIGHT, _RARE_CLASS_WEIGHT = 0.7, 1.3
# The maximum IoU with one of the dataset's boxes: of any box, and of one whose class is a hypernym of that box's.
_MAX_IOU, _MAX_HYPERNYM_IOU = 0.55, 0.2
_MAX_UNCERTAIN_IOU = 0.3  # With any box that is trained on.


class ModelLabels(NamedTuple):
    """The N boxes that a teacher found in I images, for Q queries."""

    file_names: np.ndarray  # [I]
    class_ids: np.ndarray  # [Q]. ANY_OBJECT marks a query whose boxes are always ignored.
    image_indices: np.ndarray  # [N], ascending
    boxes: np.ndarray  # [N, 4]
    query_indices: np.ndarray  # [N]
    scores: np.ndarray  # [N]

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**arrays)

    @property
    def is_rare(self) -> np.ndarray:
        """The mask [Q] of the queries with few confident boxes."""
        counts = np.bincount(self.query_indices[self.scores >= _CONFIDENT_SCORE], minlength=len(self.class_ids))
        return counts < _MAX_RARE_FREQUENCY * len(self.file_names)

    @property
    def class_weights(self) -> np.ndarray:
        """The loss weight [Q] of each query's boxes."""
        return np.where(self.is_rare, _RARE_CLASS_WEIGHT, _FREQUENT_CLASS_WEIGHT)


def add_model_labels(
    samples: Samples, class_ids: Sequence[str], model_labels: ModelLabels, is_exhaustive: bool
) -> tuple[Samples, np.ndarray]:
    """Add the model-labeled boxes that do not contradict or repeat the dataset's own.

    Args:
        samples: The dataset.
        class_ids: The class of each of its labels. A query's label is its index plus the length of this list.
        model_labels: The teacher's boxes for some of its images.
        is_exhaustive: Whether the dataset boxes every instance of its classes.

    Returns:
        The samples, in which uncertain boxes are crowds, and the mask of the images that the teacher has seen.
    """
    index_of = {Path(path).name: index for index, path in enumerate(samples.paths)}
    seen_indices = np.array([index_of[name] for name in model_labels.file_names])
    queries, own_labels = model_labels.query_indices, np.unique(samples.labels)
    own_ids = {class_ids[label] for label in own_labels if is_exhaustive}
    is_covered = np.array([not own_ids.isdisjoint(get_hypernyms(key)) for key in model_labels.class_ids])
    max_iou = np.full((len(model_labels.class_ids), len(class_ids)), _MAX_IOU)
    for label in own_labels:
        max_iou[np.isin(model_labels.class_ids, get_hypernyms(class_ids[label])), label] = _MAX_HYPERNYM_IOU

    min_scores = np.where(model_labels.is_rare, _RARE_CLASS_SCORE, _CONFIDENT_SCORE)
    is_uncertain = (model_labels.scores < min_scores[queries]) | (model_labels.class_ids == ANY_OBJECT)[queries]
    is_kept = ~is_covered[queries]
    for index, image_index in enumerate(seen_indices):
        rows = slice(*model_labels.image_indices.searchsorted([index, index + 1]))
        own_rows = slice(*samples.image_indices.searchsorted([image_index, image_index + 1]))
        boxes, own_boxes = model_labels.boxes[rows], samples.boxes[own_rows]
        is_kept[rows] &= (
            compute_iou_matrix(boxes, own_boxes) <= max_iou[queries[rows, None], samples.labels[own_rows]]
        ).all(1)
        positives = np.concatenate([own_boxes, boxes[is_kept[rows] & ~is_uncertain[rows]]])
        is_kept[rows] &= ~is_uncertain[rows] | (compute_iou_matrix(boxes, positives) <= _MAX_UNCERTAIN_IOU).all(1)

    own = samples.image_indices, samples.boxes, samples.labels, samples.is_crowd
    added = seen_indices[model_labels.image_indices], model_labels.boxes, len(class_ids) + queries, is_uncertain
    columns = [np.concatenate([first, second[is_kept]]) for first, second in zip(own, added, strict=True)]
    order = columns[0].argsort(kind="stable")
    return Samples(samples.paths, *(column[order] for column in columns)), np.isin(range(len(samples)), seen_indices)

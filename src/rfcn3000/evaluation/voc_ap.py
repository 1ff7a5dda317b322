"""Compute Pascal VOC average precision at IoU 0.5."""

import numpy as np

from rfcn3000.data.dataset import Samples
from rfcn3000.evaluation.predictions import SortedPredictions, compute_iou_matrix, group_by_class, group_indices

_VOC07_RECALL_THRESHOLDS = np.arange(11) / 10


def compute_voc_ap(samples: Samples, predictions: SortedPredictions) -> np.ndarray:
    """Compute both VOC variants of AP for each evaluated class.

    Args:
        samples: Ground truth.
        predictions: Predictions for all images.

    Returns:
        [classes, 2]: all-point AP (VOC 2010 and later) and 11-point AP (VOC 2007).
    """
    class_aps = []
    for gt_indices, class_predictions in group_by_class(samples, predictions):
        is_true_positive = _find_true_positives(samples, gt_indices, class_predictions)
        true_positive_counts, gt_count = is_true_positive.cumsum(), (~samples.is_crowd[gt_indices]).sum()
        precision = np.append(true_positive_counts / np.arange(1, len(true_positive_counts) + 1), 0)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        sampled_precision = envelope[np.searchsorted(true_positive_counts / gt_count, _VOC07_RECALL_THRESHOLDS)]
        class_aps.append((envelope[:-1][is_true_positive].sum() / gt_count, sampled_precision.mean()))
    return np.array(class_aps)


def _find_true_positives(samples: Samples, gt_indices: np.ndarray, predictions: SortedPredictions) -> np.ndarray:
    """Return a mask over the predictions that are not ignored. Unlike in COCO, only the highest-IoU box can match."""
    matches, gt_image_indices = np.full(len(predictions.image_indices), -1), samples.image_indices[gt_indices]
    keys = np.unique(gt_image_indices)
    groups = zip(group_indices(keys, gt_image_indices), group_indices(keys, predictions.image_indices), strict=True)
    for gt_group, indices in groups:
        if len(indices):
            candidates = gt_indices[gt_group]
            iou = compute_iou_matrix(predictions.boxes[indices], samples.boxes[candidates])
            matches[indices] = np.where(iou.max(axis=1) >= 0.5, candidates[iou.argmax(axis=1)], -1)
    is_matched, is_first_match = matches >= 0, np.zeros(len(matches), bool)
    is_first_match[np.unique(matches, return_index=True)[1]] = True
    is_true_positive, is_difficult = is_matched & is_first_match, is_matched & samples.is_crowd[matches]
    counted: np.ndarray = is_true_positive[~is_difficult & (is_true_positive | ~predictions.is_ignored)]
    return counted

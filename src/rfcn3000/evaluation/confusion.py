"""Match predictions to the ground truth across classes, and count the confusions."""

from collections import Counter

import numpy as np

from rfcn3000.data.dataset import Samples
from rfcn3000.evaluation.predictions import SortedPredictions, compute_iou_matrix, get_region_mask, group_by_image

LabelPair = tuple[int | None, int | None]  # Ground-truth label and predicted label. None is the background.
FALSE_POSITIVE, IGNORED = -1, -2  # The results of match_predictions for an unmatched prediction.


def count_confusions(samples: Samples, predictions: SortedPredictions, confidence: float) -> Counter[LabelPair]:
    """Count the entries of the confusion matrix.

    Args:
        samples: Ground truth.
        predictions: Predictions for all images.
        confidence: Minimum score of the predictions to count.

    Returns:
        Box counts by (ground-truth label, predicted label).
    """
    predictions = predictions.select(predictions.confidence >= confidence)
    matches = match_predictions(samples, predictions)
    is_matched, is_missed = matches >= 0, ~samples.is_crowd
    is_missed[matches[is_matched]] = False
    pairs: list[LabelPair] = [(label, None) for label in samples.labels[is_missed].tolist()]
    pairs += [(None, label) for label in predictions.labels[matches == FALSE_POSITIVE].tolist()]
    pairs += zip(samples.labels[matches[is_matched]].tolist(), predictions.labels[is_matched].tolist(), strict=True)
    return Counter(pairs)


def match_predictions(samples: Samples, predictions: SortedPredictions) -> np.ndarray:
    """Match greedily by descending score at IoU 0.5: first within each class, then to the remaining boxes.

    Args:
        samples: Ground truth.
        predictions: N predictions for all images.

    Returns:
        [N]: the index of the matched ground-truth box, ``FALSE_POSITIVE`` or ``IGNORED``.
    """
    matches = np.where(predictions.is_ignored, IGNORED, FALSE_POSITIVE)
    for gt_indices, indices in group_by_image(samples, predictions):
        is_crowd = samples.is_crowd[gt_indices]
        iou = compute_iou_matrix(
            predictions.boxes[indices], samples.boxes[gt_indices], get_region_mask(samples, gt_indices)
        )
        overlaps, is_same_class = iou >= 0.5, predictions.labels[indices, None] == samples.labels[gt_indices]
        is_available, is_in_crowd = ~is_crowd, (overlaps & is_same_class & is_crowd).any(axis=1)
        matches[indices[is_in_crowd]] = IGNORED
        for is_candidate in (overlaps & is_same_class, overlaps & ~is_same_class & ~is_in_crowd[:, None]):
            for row in np.flatnonzero((matches[indices] < 0) & is_candidate.any(axis=1)):
                if (candidate_iou := iou[row] * (is_candidate[row] & is_available)).any():
                    is_available[candidate_iou.argmax()] = False
                    matches[indices[row]] = gt_indices[candidate_iou.argmax()]
    return matches

"""Collect a detector's predictions in flat arrays, and group them with the ground truth."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rfcn3000.data.dataset import Samples
from rfcn3000.data.formats.coco_results import convert_to_xywh
from rfcn3000.detections import Detections

SCORE_THRESHOLD, MAX_DETECTIONS = 0.001, 100  # The per-image detector settings of the COCO protocol.
_MAX_LVIS_DETECTIONS = 300


class ImagePredictions(NamedTuple):
    """The fields of ``Detections`` that evaluation needs."""

    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray


class SortedPredictions(NamedTuple):
    """N predictions from any number of images, sorted by descending confidence."""

    image_indices: np.ndarray  # [N], indices into Samples.paths
    boxes: np.ndarray  # [N, 4]
    confidence: np.ndarray  # [N]
    labels: np.ndarray  # [N]
    # [N], true where the class is not exhaustively annotated in the image, so that no match is no false positive.
    is_ignored: np.ndarray

    def select(self, indices: np.ndarray) -> "SortedPredictions":
        """Select predictions.

        Args:
            indices: Index array or boolean mask.

        Returns:
            The selected predictions.
        """
        return SortedPredictions(*(column[indices] for column in self))


def get_max_detections(samples: Samples) -> int:
    """Get the detection limit of a dataset's evaluation protocol.

    Args:
        samples: Ground truth.

    Returns:
        The maximum number of detections per image: 300 for LVIS, otherwise 100.
    """
    return MAX_DETECTIONS if samples.exhaustive_pairs is None else _MAX_LVIS_DETECTIONS


def sort_predictions(samples: Samples, results: Iterable[Detections | ImagePredictions]) -> SortedPredictions:
    """Concatenate and sort the predictions of all images.

    Args:
        samples: Ground truth.
        results: One result per image, in the same order.

    Returns:
        The predictions, limited to ``get_max_detections`` per image for LVIS, and otherwise per image and class.
    """
    per_image = [_limit_predictions(result, samples) for _, result in zip(samples.paths, results, strict=True)]
    image_count = len(per_image)
    image_indices = np.repeat(np.arange(image_count), [len(result.confidence) for result in per_image])
    boxes, confidence, labels = map(np.concatenate, zip(*per_image, strict=True))
    is_ignored = np.zeros(len(image_indices), bool)
    if samples.exhaustive_pairs is not None:
        is_ignored = ~np.isin(labels * image_count + image_indices, samples.exhaustive_pairs @ [1, image_count])
    predictions = SortedPredictions(image_indices, boxes, confidence, labels, is_ignored)
    return predictions.select(np.argsort(-confidence, kind="stable"))


def get_evaluated_labels(samples: Samples) -> np.ndarray:
    """List the classes for which AP is defined.

    Args:
        samples: Ground truth.

    Returns:
        The sorted labels that have a non-crowd box.
    """
    return np.unique(samples.labels[~samples.is_crowd])


def group_by_class(samples: Samples, predictions: SortedPredictions) -> Iterator[tuple[np.ndarray, SortedPredictions]]:
    """Group the ground truth and predictions by class.

    Args:
        samples: Ground truth.
        predictions: Predictions for all images.

    Yields:
        For each of ``get_evaluated_labels``, its ground-truth box indices and its predictions.
    """
    labels = get_evaluated_labels(samples)
    groups = zip(group_indices(labels, samples.labels), group_indices(labels, predictions.labels), strict=True)
    for gt_indices, prediction_indices in groups:
        yield gt_indices, predictions.select(prediction_indices)


def group_by_image(samples: Samples, predictions: SortedPredictions) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group the ground truth and predictions by image.

    Args:
        samples: Ground truth.
        predictions: Predictions for all images.

    Returns:
        For each image, its ground-truth box indices and its prediction indices.
    """
    keys = np.arange(len(samples))
    return zip(group_indices(keys, samples.image_indices), group_indices(keys, predictions.image_indices), strict=True)


def group_indices(keys: np.ndarray, values: np.ndarray) -> Iterator[np.ndarray]:
    """Group the indices of an array by value.

    Args:
        keys: [K] values to look for.
        values: [N] array to search.

    Returns:
        For each key, the ascending indices at which ``values`` equals it.
    """
    order = np.argsort(values, kind="stable")
    starts, stops = (np.searchsorted(values[order], keys, side) for side in ("left", "right"))
    return (order[start:stop] for start, stop in zip(starts, stops, strict=True))


def get_region_mask(samples: Samples, gt_indices: np.ndarray) -> np.ndarray:
    """Select the boxes that ignore every prediction inside them. A box with LVIS's "ignore" needs a match by IoU.

    Args:
        samples: Ground truth.
        gt_indices: [G] box indices.

    Returns:
        Boolean mask [G].
    """
    is_crowd: np.ndarray = samples.is_crowd[gt_indices]
    return is_crowd if samples.is_ignored is None else is_crowd & ~samples.is_ignored[gt_indices]


def compute_iou_matrix(boxes: np.ndarray, gt_boxes: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Compute pairwise IoU as COCO does.

    Args:
        boxes: Predicted boxes [N, 4] as x1, y1, x2, y2.
        gt_boxes: Ground-truth boxes [G, 4].
        is_crowd: [G] or a scalar. For a crowd, the intersection is divided by the predicted box's area.

    Returns:
        IoU [N, G].
    """
    from pycocotools import mask  # Imported lazily, so that the GPU checks run without pycocotools.

    crowd_flags = np.full(len(gt_boxes), is_crowd, np.uint8)
    iou = mask.iou(convert_to_xywh(boxes), convert_to_xywh(gt_boxes), crowd_flags)
    return np.reshape(iou, (len(boxes), len(gt_boxes)))


def _limit_predictions(result: Detections | ImagePredictions, samples: Samples) -> ImagePredictions:
    """Keep the highest-scoring predictions: of the image for LVIS, and otherwise of each class, as pycocotools does."""
    order, labels = np.argsort(-result.confidence, kind="stable"), result.class_id.astype(np.int64)
    limit = get_max_detections(samples)
    if samples.exhaustive_pairs is not None:
        order = order[:limit]
    elif len(order) > limit:
        order = np.concatenate([order[ranks[:limit]] for ranks in group_indices(np.unique(labels), labels[order])])
    return ImagePredictions(result.xyxy.reshape(-1, 4)[order], result.confidence[order], labels[order])

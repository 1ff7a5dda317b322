"""Compute COCO precision with pycocotools.

pycocotools visits every (image, class) pair, which is too slow for thousands of classes. It therefore gets one class at
a time, with only the images that contain it. Predictions in all other images are false positives, and are moved to one
empty placeholder image.
"""

import contextlib
import io
import threading
from collections.abc import Sequence

import numpy as np

from rfcn3000.data.dataset import Samples
from rfcn3000.data.formats.coco_results import convert_to_xywh
from rfcn3000.evaluation.predictions import SortedPredictions, get_region_mask, group_by_class

AreaRange = tuple[float, float]
FULL_AREA_RANGE: AreaRange = (0, np.inf)
AREA_RANGES: dict[str, AreaRange] = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
RECALL_THRESHOLDS = np.linspace(0, 1, 101)

_PLACEHOLDER_IMAGE_ID = -1
_UNBOUNDED_BOX = (-1e9, -1e9, 1e9, 1e9)
_STDOUT_LOCK = threading.Lock()  # Interleaved redirect_stdout calls from two threads would leave stdout redirected.


def compute_coco_precision(
    samples: Samples, predictions: SortedPredictions, area_ranges: Sequence[AreaRange]
) -> np.ndarray:
    """Compute interpolated precision for each evaluated class.

    Args:
        samples: Ground truth.
        predictions: Predictions for all images.
        area_ranges: Minimum and maximum object areas, in square pixels.

    Returns:
        [classes, area ranges, 10 IoU thresholds, 101 recall thresholds]. -1 where a class has no box in a range.
    """
    return np.stack(
        [
            _compute_class_precision(samples, gt_indices, class_predictions, area_ranges)
            for gt_indices, class_predictions in group_by_class(samples, predictions)
        ]
    )


def _compute_class_precision(
    samples: Samples, gt_indices: np.ndarray, predictions: SortedPredictions, area_ranges: Sequence[AreaRange]
) -> np.ndarray:
    from pycocotools.cocoeval import COCOeval  # Imported lazily, so that the GPU checks run without pycocotools.

    gt_image_ids = samples.image_indices[gt_indices]
    predictions = predictions.select(np.isin(predictions.image_indices, gt_image_ids) | ~predictions.is_ignored)
    is_in_gt_image = np.isin(predictions.image_indices, gt_image_ids)
    image_ids = np.where(is_in_gt_image, predictions.image_indices, _PLACEHOLDER_IMAGE_ID)
    # Ranks replace the scores, because pycocotools breaks ties by image id.
    results = _create_annotations(image_ids, predictions.boxes, "score", -np.arange(len(image_ids)))
    is_region = get_region_mask(samples, gt_indices)
    declared_areas = np.nan if samples.areas is None else samples.areas[gt_indices]
    # pycocotools overwrites "ignore" with "iscrowd", but treats an area outside every range as LVIS treats "ignore".
    areas = np.where(samples.is_crowd[gt_indices] & ~is_region, -1, declared_areas)
    ground_truth = _create_annotations(gt_image_ids, samples.boxes[gt_indices], "iscrowd", is_region, areas)
    # An unbounded crowd region makes pycocotools ignore every unmatched prediction in its image.
    ignored_ids = np.unique(image_ids[predictions.is_ignored])
    ground_truth += _create_annotations(
        ignored_ids, np.tile(_UNBOUNDED_BOX, (len(ignored_ids), 1)), "iscrowd", np.ones(len(ignored_ids), bool)
    )

    all_ids = [_PLACEHOLDER_IMAGE_ID, *np.unique(gt_image_ids).tolist()]
    with _STDOUT_LOCK, contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        evaluator = COCOeval(_create_coco(ground_truth, all_ids), _create_coco(results, all_ids), "bbox")
        evaluator.params.areaRng, evaluator.params.maxDets = list(area_ranges), [len(results)]
        evaluator.evaluate()
        evaluator.accumulate()
    precision: np.ndarray = evaluator.eval["precision"][:, :, 0, :, 0]
    return precision.transpose(2, 0, 1)


def _create_annotations(
    image_ids: np.ndarray,
    boxes: np.ndarray,
    field: str,
    values: np.ndarray,
    declared_areas: np.ndarray | float = np.nan,
) -> list[dict[str, object]]:
    xywh = convert_to_xywh(boxes)
    areas = np.where(np.isnan(declared_areas), xywh[:, 2] * xywh[:, 3], declared_areas)
    rows = zip(image_ids.tolist(), xywh.tolist(), areas.tolist(), values.tolist(), strict=True)
    return [
        {"image_id": image_id, "category_id": 0, "bbox": bbox, "area": area, field: value}
        for image_id, bbox, area, value in rows
    ]


def _create_coco(annotations: list[dict[str, object]], image_ids: list[int]) -> object:
    from pycocotools.coco import COCO

    for annotation_id, annotation in enumerate(annotations, start=1):  # pycocotools uses id 0 for "unmatched".
        annotation["id"] = annotation_id
    coco = COCO()
    images = [{"id": image_id} for image_id in image_ids]
    coco.dataset = {"images": images, "categories": [{"id": 0}], "annotations": annotations}
    coco.createIndex()
    return coco

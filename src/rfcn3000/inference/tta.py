"""Test-time augmentation (TTA): regions from several scales, fused by voting."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional as F

from rfcn3000.inference.preprocess import ScaledImage
from rfcn3000.model.batching import get_image_sizes
from rfcn3000.model.boxes import compute_iou, flip_boxes
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.postprocess import RoiPredictions
from rfcn3000.model.rfcn import RFCN
from rfcn3000.ops.nms import nms_top_k

MAX_TTA_SCALE_FACTOR = 1.5
_AUGMENTATIONS = ((1, False), (MAX_TTA_SCALE_FACTOR, False), (0.7, True))  # Scale factor and horizontal flip.
_CLUSTER_IOU, _VOTING_IOU = 0.7, 0.6


def create_tta_predictor(
    model: RFCN, scorer: ClassScorer, image: ScaledImage, object_count: int
) -> Callable[[int, float], RoiPredictions]:
    """Run the backbone on each augmentation, and return the ``predict`` argument of ``RFCN.label_regions``.

    Its regions are a batch of one, in the pixels of ``image.full_size``.
    """
    inputs = []
    for scale_factor, flip in _AUGMENTATIONS:
        flip = flip and model.get_input_config(scorer).open_vocabulary  # A user's classes may tell left from right.
        pixels = image._replace(scale_factor=image.scale_factor * scale_factor).to_tensor().to(model.device)
        features = model.backbone((pixels.flip(2) if flip else pixels)[None])
        inputs.append((features, get_image_sizes([pixels]).to(model.device), pixels.shape[2], flip))

    def predict_regions(head_index: int, score_threshold: float) -> RoiPredictions:
        all_regions = []
        for features, sizes, width, flip in inputs:
            # Every region votes, so that the score threshold changes no box.
            regions = model.predict_regions(features, sizes, 0, object_count, head_index)
            boxes = flip_boxes(regions.boxes, width) if flip else regions.boxes
            all_regions.append(regions._replace(boxes=boxes * (sizes.new_tensor(image.full_size) / sizes).tile(2)))
        return fuse_tta_predictions(all_regions, score_threshold)

    return predict_regions


def fuse_tta_predictions(all_regions: Sequence[RoiPredictions], score_threshold: float) -> RoiPredictions:
    """Average V augmentations' regions of one image. One that misses an object votes an objectness of 0 for it.

    Args:
        all_regions: Batches of one, in a common coordinate system.
        score_threshold: Regions with a lower fused objectness are dropped, except the first.

    Returns:
        A batch of one.
    """
    regions = RoiPredictions(*(torch.cat(field, dim=1)[0] for field in zip(*all_regions, strict=True)))
    sorted_boxes = regions.boxes[regions.objectness.argsort(descending=True, stable=True)]
    kept = nms_top_k(sorted_boxes[None], _CLUSTER_IOU, len(sorted_boxes))[0]
    cluster_boxes = sorted_boxes[kept.clamp(min=0).unique()]
    scores = (compute_iou(cluster_boxes, regions.boxes) > _VOTING_IOU) * regions.objectness
    region_counts = torch.tensor([own.boxes.shape[1] for own in all_regions])
    is_from_augmentation = torch.arange(len(all_regions))[:, None] == torch.repeat_interleave(region_counts)
    votes, voters = (scores[:, None] * is_from_augmentation.to(scores)).max(2)  # [clusters, V]
    objectness, order = votes.mean(1).sort(descending=True, stable=True)
    order = order[: max(1, int((objectness >= score_threshold).sum()))]
    weights = F.normalize(votes[order], p=1)

    def average(values: torch.Tensor) -> torch.Tensor:
        return F.embedding_bag(voters[order], values, per_sample_weights=weights, mode="sum")[None]

    return RoiPredictions(average(regions.boxes), objectness[None, : len(order)], *map(average, regions[2:]))

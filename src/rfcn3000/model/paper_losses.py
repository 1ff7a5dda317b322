"""The papers' losses: hard labels by IoU, and smooth L1 on box deltas. They have fixed shapes too."""

import torch
from torch.nn import functional as F

from rfcn3000.model.boxes import compute_areas, compute_iou, encode_boxes, gather_rows
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.heads import DetectionHeads, HeadOutputs
from rfcn3000.model.losses import Losses, compute_class_losses, compute_superclass_losses, select_hard_examples
from rfcn3000.model.matcher import compute_background_weights, match_boxes, sample_balanced, sample_indices
from rfcn3000.model.rpn import RpnOutput
from rfcn3000.model.targets import Targets

_ANCHOR_COUNT, _ROI_COUNT, _CLASSIFIED_ROI_COUNT = 256, 128, 64  # Per image.
_POSITIVE_ANCHOR_IOU, _NEGATIVE_ANCHOR_IOU, _POSITIVE_ROI_IOU = 0.7, 0.3, 0.5
_SHIFT_STD, _LOG_SIZE_STD = 0.1, 0.2


def compute_paper_rpn_losses(output: RpnOutput, targets: Targets) -> Losses:
    """Compute the RPN's losses. An anchor is positive if its IoU is high, or is the highest for some object.

    Args:
        output: The RPN's.
        targets: The batch's ground truth.

    Returns:
        The scalars "rpn_score" and "rpn_box", averaged over the batch.
    """
    anchors = output.anchors.expand_as(output.boxes)
    pairwise_iou = compute_iou(targets.boxes, anchors)
    iou, gt_indices = pairwise_iou.max(1)
    is_closest = (pairwise_iou >= 0.999 * pairwise_iou.amax(2, keepdim=True).clamp(min=1e-6)).any(1)
    is_positive = is_closest | (iou >= _POSITIVE_ANCHOR_IOU)
    is_in_image = (anchors[..., :2] + anchors[..., 2:] <= 2 * targets.image_size[:, None]).all(2)
    is_negative = ~is_positive & (iou < _NEGATIVE_ANCHOR_IOU) & (compute_background_weights(anchors, targets) == 1)
    is_sampled = sample_balanced(is_positive, is_negative & is_in_image, _ANCHOR_COUNT, positive_fraction=0.5)

    score_losses = F.binary_cross_entropy_with_logits(output.logits, is_positive.float(), reduction="none")
    deltas, gt_deltas = (encode_boxes(anchors, x) for x in (output.boxes, gather_rows(targets.boxes, gt_indices)))
    box_losses = F.smooth_l1_loss(deltas, gt_deltas, reduction="none", beta=1 / 9).sum(2)
    return {
        "rpn_score": (score_losses * is_sampled).sum(1).mean() / _ANCHOR_COUNT,
        "rpn_box": (box_losses * (is_sampled & is_positive)).sum(1).mean() / _ANCHOR_COUNT,
    }


def compute_paper_roi_losses(
    heads: DetectionHeads, scorer: ClassScorer, outputs: HeadOutputs, targets: Targets, ohem: bool
) -> Losses:
    """Compute the losses of the objectness branch, and of the fine-grained branch on positive RoIs only.

    Args:
        heads: The model's.
        scorer: Holds the classes that ``targets.labels`` index.
        outputs: From a forward pass whose extra RoIs include the ground-truth boxes.
        targets: The batch's ground truth.
        ohem: Whether to train on the hardest RoIs instead of a random sample that is a quarter positive.

    Returns:
        The scalars "roi_score", "roi_box" and "classification", averaged over the batch.
    """
    rois = outputs.rois
    iou, gt_indices = match_boxes(rois, targets.boxes)
    is_positive, is_valid = iou >= _POSITIVE_ROI_IOU, compute_areas(rois) > 0
    labels = targets.labels.gather(1, gt_indices)
    score_losses = compute_superclass_losses(outputs.roi_logits, is_positive.float(), scorer.superclass_ids[labels])
    score_losses = score_losses * compute_background_weights(rois, targets) * is_valid
    errors = encode_boxes(rois, outputs.boxes) - encode_boxes(rois, gather_rows(targets.boxes, gt_indices))
    errors = torch.cat([errors[..., :2] / _SHIFT_STD, errors[..., 2:] / _LOG_SIZE_STD], dim=2)
    box_losses = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none").sum(2) * is_positive
    if ohem:
        is_sampled = select_hard_examples(score_losses + box_losses, _ROI_COUNT)
    else:
        is_sampled = sample_balanced(is_positive, is_valid & ~is_positive, _ROI_COUNT, positive_fraction=0.25)

    indices, sample_weights = sample_indices(is_positive, _CLASSIFIED_ROI_COUNT)
    embeddings, _ = heads.classify_regions(outputs, gather_rows(rois, indices))
    class_losses = compute_class_losses(heads, scorer, embeddings, labels.gather(1, indices))
    return {
        "roi_score": (score_losses * is_sampled).sum(1).mean() / _ROI_COUNT,
        "roi_box": (box_losses * is_sampled).sum(1).mean() / _ROI_COUNT,
        "classification": (class_losses * (sample_weights > 0)).mean(),
    }

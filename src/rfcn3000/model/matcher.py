"""Assignment of anchors and RoIs to ground-truth boxes, and sampling, for padded batches."""

import torch

from rfcn3000.model.boxes import compute_areas, compute_intersection_areas, compute_iou
from rfcn3000.model.targets import Targets

_ANCHORS_PER_OBJECT = 9
_MIN_CENTER_RADIUS = 4.01  # Just over half the finest stride, so that every box contains an anchor center.


@torch.no_grad()
def assign_anchors(
    anchors: torch.Tensor, logits: torch.Tensor, boxes: torch.Tensor, gt_boxes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Run task-aligned assignment: each object takes the anchors inside it with the highest sqrt(score) * IoU ** 4.

    Args:
        anchors: [A, 4]
        logits: The predicted logits [B, A].
        boxes: The predicted boxes [B, A, 4].
        gt_boxes: [B, G, 4]

    Returns:
        The mask [B, A] of positive anchors, their ground-truth indices [B, A], and score targets [B, A]. An object's
        targets are its alignments, scaled so that the highest equals its highest IoU.
    """
    centers = (anchors[:, :2] + anchors[:, 2:]).T / 2
    gt_centers = (gt_boxes[..., :2] + gt_boxes[..., 2:]) / 2
    radii = ((gt_boxes[..., 2:] - gt_boxes[..., :2]) / 2).clamp(min=_MIN_CENTER_RADIUS)
    inside_x, inside_y = ((centers[i] - gt_centers[..., i, None]).abs() < radii[..., i, None] for i in range(2))
    iou = compute_iou(gt_boxes, boxes) * (inside_x & inside_y)
    root_scores = logits.sigmoid().sqrt()
    alignment = root_scores[:, None] * iou.square().square()
    top_alignment, top_indices = alignment.topk(min(_ANCHORS_PER_OBJECT, len(anchors)), dim=2)
    top_iou = iou.gather(2, top_indices)
    # An anchor that several objects select goes to the one with the highest IoU.
    matched_iou, gt_indices = torch.zeros_like(iou).scatter_(2, top_indices, top_iou).max(1)
    scale = top_iou.amax(2) / top_alignment[..., 0].clamp(min=1e-20)
    return matched_iou > 0, gt_indices, root_scores * matched_iou.square().square() * scale.gather(1, gt_indices)


@torch.no_grad()
def match_boxes(boxes: torch.Tensor, gt_boxes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For boxes [B, R, 4], return the highest IoU [B, R] with gt_boxes [B, G, 4], and that box's index [B, R]."""
    iou, gt_indices = compute_iou(gt_boxes, boxes).max(1)
    return iou, gt_indices


@torch.no_grad()
def compute_background_weights(boxes: torch.Tensor, targets: Targets) -> torch.Tensor:
    """Return the weights [B, R] of boxes [B, R, 4] as background examples.

    A box that is mostly inside ignore boxes takes the lowest of their weights, unless it is mostly inside a labeled
    object or encloses most of one.
    """
    areas = compute_areas(boxes)[:, None]
    is_ignored = compute_intersection_areas(targets.ignore_boxes, boxes) > 0.5 * areas
    min_areas = areas.minimum(compute_areas(targets.boxes)[..., None])
    is_on_object = (compute_intersection_areas(targets.boxes, boxes) > 0.5 * min_areas).any(1)
    return torch.where(is_on_object, 1, torch.where(is_ignored, targets.ignore_weights[..., None], 1).amin(1))


def sample_indices(mask: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample ``count`` true entries from each row of ``mask`` [B, M], and repeat them only when all have been drawn.

    Returns:
        Indices [B, count], and weights [B, 1] with which a sum over the sample estimates the sum over the true entries.
    """
    order = (torch.rand(mask.shape, device=mask.device) + mask).argsort(descending=True)
    true_counts = mask.sum(1, keepdim=True)
    return order.gather(1, torch.arange(count, device=mask.device) % true_counts.clamp(min=1)), true_counts / count


def sample_balanced(
    is_positive: torch.Tensor, is_negative: torch.Tensor, count: int, positive_fraction: float
) -> torch.Tensor:
    """From two masks [B, M], sample a mask [B, M] of up to ``count`` entries, at most this fraction positive."""

    def subsample(mask: torch.Tensor, limit: torch.Tensor | int) -> torch.Tensor:
        order = (torch.rand(mask.shape, device=mask.device) + mask).topk(min(count, mask.shape[1])).indices
        is_drawn = (torch.arange(order.shape[1], device=mask.device) < limit).expand_as(order)
        return mask & torch.zeros_like(mask).scatter(1, order, is_drawn)

    positives = subsample(is_positive, int(positive_fraction * count))
    return positives | subsample(is_negative, count - positives.sum(1, keepdim=True))

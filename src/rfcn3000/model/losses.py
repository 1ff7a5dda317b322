"""The default losses, whose scores are IoU-aware. They have fixed shapes and never synchronize with the host."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional as F

from rfcn3000.config import ModelConfig
from rfcn3000.model.boxes import clip_boxes, compute_areas, compute_giou, gather_rows, jitter_boxes
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.heads import DetectionHeads, HeadOutputs
from rfcn3000.model.matcher import assign_anchors, compute_background_weights, match_boxes, sample_indices
from rfcn3000.model.rpn import RpnOutput, count_proposals
from rfcn3000.model.targets import Targets

Losses = dict[str, torch.Tensor]
BackgroundWeigher = Callable[[torch.Tensor, Targets], torch.Tensor]

PROPOSAL_COUNT, _JITTERED_ROI_COUNT, _CLASSIFIED_REGION_COUNT = 128, 32, 16  # Per image.
_REJECTOR_REGION_COUNT = 4  # The least jittered of the classified regions.
_SAMPLES_PER_OBJECT = 2  # The jittered copies of an object weigh this much in total, however many were sampled.
_CHANNEL_DROPOUT, _LABEL_SMOOTHING = 0.1, 0.1
_TEMPERATURE = 2  # Applied in training only, so that label smoothing does not lower the scores at inference.
_MAX_GT_WEIGHT = 3  # In the localization losses.
_BORDER_MARGIN = 2  # Pixels.
_MIN_TARGET_IOU, _MAX_TARGET_IOU = 0.35, 0.8  # The objectness target rises from 0 to 1 between these.
_MIN_REGRESSION_IOU = 0.45


def compute_detection_losses(
    heads: DetectionHeads,
    scorer: ClassScorer,
    config: ModelConfig,
    features: Sequence[torch.Tensor],
    targets: Targets,
    class_weights: torch.Tensor | None = None,
    ohem: bool = False,
    built_in_heads: DetectionHeads | None = None,
) -> Losses:
    """Run the heads and compute all their losses.

    Args:
        heads: The model's.
        scorer: Holds the classes that ``targets.labels`` index.
        config: The model's.
        features: The backbone's outputs.
        targets: The batch's ground truth.
        class_weights: [L] weights of each class's objects. The default is 1.
        ohem: Whether to train on the hardest of all proposals instead of the highest-scoring ones.
        built_in_heads: The retained pretrained heads. In training mode, they update ``heads.rejector``.

    Returns:
        Scalar losses, averaged over the batch.
    """
    gt_weights = targets.is_valid.float() if class_weights is None else class_weights[targets.labels]
    proposal_count = count_training_proposals(targets, heads.proposal_count if ohem else PROPOSAL_COUNT)
    dropout = _CHANNEL_DROPOUT if heads.training else 0
    outputs = heads(features, targets.image_size, proposal_count, sample_jittered_rois(targets), dropout)
    superclass_ids = scorer.superclass_ids[targets.labels]
    losses = compute_localization_losses(outputs, targets, superclass_ids, gt_weights.clamp(max=_MAX_GT_WEIGHT))

    indices, sample_weights = sample_indices(targets.is_valid, _CLASSIFIED_REGION_COUNT)
    jitter_std = torch.linspace(0.05, 0.15, _CLASSIFIED_REGION_COUNT, device=indices.device)[:, None]
    boxes = clip_boxes(jitter_boxes(gather_rows(targets.boxes, indices), jitter_std), targets.image_size)
    labels = targets.labels.gather(1, indices)
    if heads.training and heads.rejector is not None and built_in_heads is not None:
        with torch.no_grad():
            masks = scorer.output_masks[0].to(labels.device)[labels, : len(config.classes)] & (
                sample_weights[..., None] > 0
            )
            built_in_outputs = built_in_heads.classify_regions(outputs, boxes[:, :_REJECTOR_REGION_COUNT])
            heads.rejector.update_statistics(*built_in_outputs, masks[:, :_REJECTOR_REGION_COUNT])
    embeddings, _ = heads.classify_regions(outputs, boxes, regularize=heads.training)
    # Smoothing over thousands of pretrained classes would erase their ranking.
    smoothing = 0 if config.open_vocabulary else _LABEL_SMOOTHING
    embeddings = embeddings / _TEMPERATURE if smoothing and config.design == "pyramid" else embeddings
    region_losses = compute_class_losses(heads, scorer, embeddings, labels, smoothing)
    image_losses = (region_losses * gt_weights.gather(1, indices) * _SAMPLES_PER_OBJECT * sample_weights).sum(1)
    return losses | {"classification": (image_losses / (6 * _compute_loss_normalizer(targets))).mean()}


def count_training_proposals(targets: Targets, min_count: int) -> int:
    """Return the proposals per image, which grow with the object count of the batch's most crowded image."""
    return max(min_count, count_proposals(targets.boxes.shape[1]))


def sample_jittered_rois(targets: Targets) -> torch.Tensor:
    """Return jittered ground-truth boxes [B, X, 4], the extra RoIs that ``compute_localization_losses`` expects."""
    indices, _ = sample_indices(targets.is_valid, _JITTERED_ROI_COUNT)
    return clip_boxes(jitter_boxes(gather_rows(targets.boxes, indices), 0.15), targets.image_size)


def compute_localization_losses(
    outputs: HeadOutputs,
    targets: Targets,
    superclass_ids: torch.Tensor,
    gt_weights: torch.Tensor,
    weigh_background: BackgroundWeigher = compute_background_weights,
) -> Losses:
    """Compute the losses of the RPN and the objectness branch.

    Args:
        outputs: From a forward pass whose extra RoIs came from ``sample_jittered_rois``.
        targets: The batch's ground truth.
        superclass_ids: [B, G], -1 where an object's superclass is unknown.
        gt_weights: [B, G]
        weigh_background: Maps boxes [B, R, 4] and the targets to the weights [B, R] of the score losses.

    Returns:
        Scalar losses, averaged over the batch.
    """
    rpn_score, rpn_box = compute_rpn_losses(outputs.rpn, targets, gt_weights, weigh_background)
    roi_score, roi_box = compute_roi_losses(
        outputs.rois, outputs.roi_logits, outputs.boxes, targets, superclass_ids, gt_weights, weigh_background
    )
    is_proposal = torch.arange(roi_score.shape[1], device=roi_score.device) < outputs.proposal_logits.shape[1]
    jittered_weights = _SAMPLES_PER_OBJECT * targets.is_valid.sum(1, keepdim=True) / _JITTERED_ROI_COUNT
    roi_weights = torch.where(is_proposal, 1, jittered_weights)
    hard_example_count = count_training_proposals(targets, PROPOSAL_COUNT) + _JITTERED_ROI_COUNT
    roi_score = select_hard_examples(roi_score * roi_weights, hard_example_count) * roi_score
    terms = {
        "rpn_score": rpn_score,
        "rpn_box": 5 * rpn_box,
        "roi_score": 0.5 * roi_weights * roi_score,
        "roi_box": 2 * roi_weights * roi_box,
    }
    normalizer = 20 * _compute_loss_normalizer(targets)
    return {name: (values.sum(1) / normalizer).mean() for name, values in terms.items()}


def compute_rpn_losses(
    output: RpnOutput,
    targets: Targets,
    gt_weights: torch.Tensor,
    weigh_background: BackgroundWeigher = compute_background_weights,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each anchor's binary cross-entropy [B, A] against its task-aligned target, and its GIoU loss [B, A]."""
    boxes = clip_boxes(output.boxes.detach(), targets.image_size)
    is_positive, gt_indices, score_targets = assign_anchors(output.anchors, output.logits, boxes, targets.boxes)
    matched_weights = gt_weights.gather(1, gt_indices)
    background_weights = weigh_background(boxes, targets) * (compute_areas(boxes) > 0)
    weights = torch.where(is_positive, matched_weights, background_weights)
    score_losses = F.binary_cross_entropy_with_logits(output.logits, score_targets, weights, reduction="none")
    giou_losses = _compute_giou_losses(output.boxes, gather_rows(targets.boxes, gt_indices), targets.image_size)
    return score_losses, giou_losses * (score_targets + 0.1) * matched_weights * is_positive


def compute_roi_losses(
    rois: torch.Tensor,
    logits: torch.Tensor,
    boxes: torch.Tensor,
    targets: Targets,
    superclass_ids: torch.Tensor,
    gt_weights: torch.Tensor,
    weigh_background: BackgroundWeigher = compute_background_weights,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each RoI's cross-entropy [B, R] against the IoU of its refined box, and its GIoU loss [B, R]."""
    iou, gt_indices = match_boxes(clip_boxes(boxes, targets.image_size), targets.boxes)
    objectness = ((iou - _MIN_TARGET_IOU) / (_MAX_TARGET_IOU - _MIN_TARGET_IOU)).clamp(0, 1)
    weights = weigh_background(rois, targets) * torch.where(objectness > 0, gt_weights.gather(1, gt_indices), 1)
    score_losses = compute_superclass_losses(logits, objectness, superclass_ids.gather(1, gt_indices))

    iou, gt_indices = match_boxes(rois, targets.boxes)
    giou_losses = _compute_giou_losses(boxes, gather_rows(targets.boxes, gt_indices), targets.image_size)
    box_weights = (iou >= _MIN_REGRESSION_IOU) * gt_weights.gather(1, gt_indices)
    return score_losses * weights * (compute_areas(rois) > 0), giou_losses * box_weights


def compute_superclass_losses(
    logits: torch.Tensor, objectness: torch.Tensor, superclass_ids: torch.Tensor
) -> torch.Tensor:
    """Return the cross-entropy [B, R] of logits [B, R, 1 + K] against soft targets.

    The target is ``objectness`` [B, R] on the superclass in ``superclass_ids`` [B, R], or on the union of all
    superclasses where that is -1, and the remainder on the background.
    """
    log_probs = logits.log_softmax(2)
    object_log_probs = log_probs.gather(2, 1 + superclass_ids[..., None])[..., 0]
    object_log_probs = torch.where(superclass_ids >= 0, object_log_probs, log_probs[..., 1:].logsumexp(2))
    return -torch.lerp(log_probs[..., 0], object_log_probs, objectness)


def compute_class_losses(
    heads: DetectionHeads, scorer: ClassScorer, embeddings: torch.Tensor, labels: torch.Tensor, smoothing: float = 0
) -> torch.Tensor:
    """Return -log P(label | superclass) [B, N] for embeddings [B, N, E] and labels [B, N], as ``scorer`` defines it.

    Few-shot classes add their binary cross-entropy. ``smoothing`` spreads over the classes of the label's superclass.
    With a joint softmax, all classes count as one superclass.
    """
    branch, class_logits = heads.fine_grained, heads.fine_grained.classifier(embeddings)
    output_mask, oov_mask = (mask.to(labels.device)[labels] for mask in scorer.output_masks)
    class_mask, few_shot_mask = output_mask.tensor_split([class_logits.shape[2]], dim=2)
    logits = torch.cat([class_logits, scorer.oov_head(embeddings, class_logits)], dim=2)
    is_sibling = (branch.superclass_of == scorer.superclass_ids[labels][..., None]) | heads.joint_softmax
    is_candidate = torch.cat([is_sibling | class_mask, oov_mask], dim=2)
    is_target = torch.cat([class_mask, oov_mask], dim=2)
    has_target = is_target.any(2, keepdim=True)  # False for a few-shot class.

    log_probs = logits.masked_fill(~is_candidate, -math.inf).log_softmax(2)
    losses = -log_probs.masked_fill(~is_target & has_target, -math.inf).logsumexp(2)
    if smoothing:
        losses = losses.lerp(-log_probs.masked_fill(~is_candidate, 0).sum(2) / is_candidate.sum(2), smoothing)
    losses = losses * has_target[..., 0]
    if heads.added is not None:
        few_shot_logits = heads.added(embeddings)
        losses = losses + F.binary_cross_entropy_with_logits(
            few_shot_logits, few_shot_mask.float(), reduction="none"
        ).sum(2)
    return losses


def select_hard_examples(losses: torch.Tensor, count: int) -> torch.Tensor:
    """Online hard example mining (OHEM): return the mask [B, R] of each image's ``count`` largest losses [B, R]."""
    indices = losses.detach().topk(min(count, losses.shape[1])).indices
    return torch.zeros_like(losses, dtype=torch.bool).scatter(1, indices, True)


def _compute_loss_normalizer(targets: Targets) -> torch.Tensor:
    """The square root [B] of the object count, a compromise between weighting images and objects equally."""
    return targets.is_valid.sum(1).clamp(min=1).sqrt()


def _compute_giou_losses(boxes: torch.Tensor, gt_boxes: torch.Tensor, image_sizes: torch.Tensor) -> torch.Tensor:
    """1 - GIoU [B, N]. A side whose target is on the image border may overshoot it, since inference clips it."""
    is_on_border = torch.cat(
        [gt_boxes[..., :2] <= _BORDER_MARGIN, gt_boxes[..., 2:] >= image_sizes[:, None] - _BORDER_MARGIN], dim=2
    )
    return 1 - compute_giou(torch.where(is_on_border, clip_boxes(boxes, image_sizes), boxes), gt_boxes)

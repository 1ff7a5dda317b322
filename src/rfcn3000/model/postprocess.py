"""From head outputs to one labeled box per object, for a whole batch.

Every NMS step compares boxes with boxes, so its cost does not depend on the class count. Within one set of heads, a box
is only suppressed by a higher-scoring box, so the score threshold changes nothing above it. Padding rows score 0.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from rfcn3000.config import ModelConfig
from rfcn3000.model.boxes import clip_boxes, compute_areas, compute_intersection_areas, compute_iou, gather_rows
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.heads import DetectionHeads, HeadOutputs
from rfcn3000.ops.nms import nms_from_matrix, nms_top_k

DUPLICATE_IOU = 0.8  # Above this, two boxes are one object regardless of their labels.
PRECEDENCE_SCORE = 0.5  # From this score on, a box replaces that of earlier heads, even if their score is higher.
_SAME_OBJECT_IOU = 0.7  # For boxes from different heads, which regress them independently.
_SUPERCLASS_VOTE_WEIGHT = 0.5  # In a joint softmax. The votes repeat much of the classifier's evidence.
_NESTED_FRACTION = 0.9  # A box is nested if this fraction of it is inside another.
_CONFUSION_RATIO = 0.1
_OBJECTNESS_LOGIT_OFFSET = 0.3  # Subtracted from the fused objectness logit to raise precision at confidence=0.25.


class RoiPredictions(NamedTuple):
    """Classified regions, by descending objectness. They do not depend on the active classes."""

    boxes: torch.Tensor  # [B, N, 4]
    objectness: torch.Tensor  # [B, N]
    embeddings: torch.Tensor  # [B, N, E]
    class_logits: torch.Tensor  # [B, N, C]
    class_probabilities: torch.Tensor  # [B, N, C], P(class | object)

    def scale_objectness(self, factors: torch.Tensor) -> Self:
        """Multiply the objectness by ``factors`` [B, N], and restore the order."""
        objectness = self.objectness * factors
        _, order = objectness.sort(descending=True, stable=True)
        return type(self)(*(gather_rows(values, order) for values in self._replace(objectness=objectness)))


class Predictions(NamedTuple):
    """Detections by descending score, for a batch. Those of one image have no B dimension."""

    boxes: torch.Tensor  # [B, N, 4]
    scores: torch.Tensor  # [B, N]
    labels: torch.Tensor  # [B, N], indices of the active classes
    objectness: torch.Tensor  # [B, N], 1 - P(background)
    alternative_labels: torch.Tensor  # [B, N, k]
    alternative_scores: torch.Tensor  # [B, N, k]
    embeddings: torch.Tensor  # [B, N, E]

    def select(self, index: torch.Tensor | slice | int) -> Self:
        """Index the first dimension of every field."""
        return type(self)(*(values[index] for values in self))

    def to_cpu(self) -> Self:
        return type(self)(*(values.cpu() for values in self))

    def unbatch(self, score_threshold: float = 0) -> list[Self]:
        """Return each image's detections, without padding and without those below ``score_threshold``."""
        is_kept = (self.scores > 0) & (self.scores >= score_threshold)
        return [self.select(index).select(mask) for index, mask in enumerate(is_kept)]

    def rescale(self, input_size: torch.Tensor, image_size: torch.Tensor) -> Self:
        """Map one image's boxes from the network input to the original image. Both sizes are [2]."""
        return self._replace(boxes=clip_boxes(self.boxes * (image_size / input_size).tile(2), image_size))


def predict_regions(
    heads: DetectionHeads, outputs: HeadOutputs, config: ModelConfig, score_threshold: float
) -> RoiPredictions:
    """Merge duplicate boxes and classify the rest.

    Args:
        heads: The heads that computed ``outputs``.
        outputs: Those of a forward pass with no extra RoIs.
        config: The model's.
        score_threshold: Regions with a lower objectness may be omitted, since no class can score above its objectness.

    Returns:
        The classified regions.
    """
    boxes, objectness, roi_indices = merge_duplicate_boxes(outputs, config.blend, score_threshold)
    embeddings, logits = heads.classify_regions(outputs, boxes)
    branch = heads.fine_grained
    if branch.superclass_count == 1:
        probabilities = logits.softmax(2)
    else:
        votes = (
            gather_rows(outputs.roi_logits, roi_indices)[..., 1:].log_softmax(2).index_select(2, branch.superclass_of)
        )
        if config.joint_softmax:
            probabilities = (logits + _SUPERCLASS_VOTE_WEIGHT * votes).softmax(2)
        else:
            probabilities = branch.apply_superclass_softmax(logits) * votes.exp()
    return RoiPredictions(boxes, objectness, embeddings, logits, probabilities)


def merge_duplicate_boxes(
    outputs: HeadOutputs, fuse_rpn_scores: bool, score_threshold: float = 0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Run class-agnostic NMS with box voting on the refined proposals.

    Returns:
        Boxes [B, N, 4], their descending objectness [B, N], and their RoI indices [B, N].
    """
    proposal_count = outputs.proposal_logits.shape[1]
    logits = outputs.roi_logits[:, :proposal_count]
    log_odds = logits[..., 1:].logsumexp(2) - logits[..., 0]
    if fuse_rpn_scores:  # The RPN and the votes make errors on different boxes.
        log_odds = (log_odds + outputs.proposal_logits) / 2 - _OBJECTNESS_LOGIT_OFFSET
    boxes = clip_boxes(outputs.boxes[:, :proposal_count], outputs.image_sizes)
    objectness, order = (log_odds.sigmoid() * (compute_areas(boxes) > 0)).sort(descending=True, stable=True)
    boxes = gather_rows(boxes, order)

    kept = nms_top_k(boxes, DUPLICATE_IOU, proposal_count)
    kept_objectness = objectness.gather(1, kept.clamp(min=0)) * (kept >= 0)
    kept_objectness, kept = _trim_padding(kept_objectness, kept.clamp(min=0), score_threshold)
    votes = (compute_iou(gather_rows(boxes, kept), boxes) > DUPLICATE_IOU) * objectness.clamp(min=1e-6).square()[
        :, None
    ]
    return votes @ boxes / votes.sum(2, keepdim=True).clamp(min=1e-20), kept_objectness, order.gather(1, kept)


def postprocess_detections(
    regions: RoiPredictions,
    heads: DetectionHeads,
    scorer: ClassScorer,
    config: ModelConfig,
    score_threshold: float,
    max_detections: int | None,
    alternative_count: int,
) -> Predictions:
    """Label the regions, and suppress those that overlap a higher-scoring region of a related class.

    Args:
        regions: From ``predict_regions``, or fused from several scales.
        heads: The model's.
        scorer: Holds the active classes.
        config: The model's.
        score_threshold: Detections with a lower score may be omitted. ``Predictions.unbatch`` removes the rest.
        max_detections: The maximum N, or None for no limit.
        alternative_count: The number of top-k alternative classes.

    Returns:
        The padded detections.
    """
    probabilities = regions.class_probabilities
    if heads.added is not None:
        log_normalizers = regions.class_logits.logsumexp(2, keepdim=True)
        few_shot_probabilities = heads.added.compute_probabilities(regions.embeddings, log_normalizers)
        probabilities = torch.cat([probabilities, few_shot_probabilities], dim=2)
    class_scores = scorer(probabilities, regions.embeddings, regions.class_logits)
    labels, label_probabilities = scorer.select_labels(class_scores)
    scores = regions.objectness * label_probabilities
    if config.open_vocabulary:  # Near-synonyms are merged regardless of the active classes.
        scores = scores * compute_nms_mask(regions.boxes, compute_confusion_mask(regions.class_probabilities), config)

    scores, order = scores.sort(descending=True, stable=True)
    scores, order = _trim_padding(scores, order, score_threshold)
    is_related = scorer.compute_relation_mask(labels.gather(1, order))
    scores = scores * compute_nms_mask(gather_rows(regions.boxes, order), is_related, config)
    scores, ranks = scores.sort(descending=True, stable=True)
    scores, order = scores[:, :max_detections], order.gather(1, ranks)[:, :max_detections]

    boxes, labels, objectness = (gather_rows(values, order) for values in (regions.boxes, labels, regions.objectness))
    embeddings = gather_rows(regions.embeddings, order)
    if not alternative_count or max_detections == 0:
        no_alternatives = labels[..., None][..., :0], scores[..., None][..., :0]
        return Predictions(boxes, scores, labels, objectness, *no_alternatives, embeddings)
    alternatives, probabilities = scorer.select_alternatives(
        gather_rows(class_scores, order), labels, alternative_count
    )
    alternative_scores = objectness[..., None] * probabilities
    return Predictions(boxes, scores, labels, objectness, alternatives, alternative_scores, embeddings)


def merge_head_predictions(parts: Sequence[Predictions], max_detections: int | None) -> Predictions:
    """Merge the padded detections of several sets of heads, oldest first.

    A box is dropped if later heads give the same object a higher score, or at least ``PRECEDENCE_SCORE``. It never
    suppresses a box of later heads, so a user's class does not lose to the built-in class that it is a kind of.
    """
    merged = parts[0]
    for part in parts[1:]:
        is_preferred = part.scores[:, None] >= merged.scores[..., None].clamp(max=PRECEDENCE_SCORE)
        is_replaced = (is_preferred & (compute_iou(merged.boxes, part.boxes) > _SAME_OBJECT_IOU)).any(2)
        merged = merged._replace(scores=merged.scores * ~is_replaced)
        merged = Predictions(*(torch.cat(pair, dim=1) for pair in zip(merged, part, strict=True)))
    order = merged.scores.sort(descending=True, stable=True)[1][:, :max_detections]
    return Predictions(*(gather_rows(values, order) for values in merged))


def compute_confusion_mask(class_probabilities: torch.Tensor) -> torch.Tensor:
    """From [B, N, C], mark the pairs [B, N, N] of regions that each give the other's top class some probability."""
    top_probabilities, top_classes = class_probabilities.max(2)
    cross = class_probabilities.gather(2, top_classes[:, None].expand(-1, top_classes.shape[1], -1))
    is_plausible = cross >= _CONFUSION_RATIO * top_probabilities[..., None]
    return is_plausible & is_plausible.mT


def compute_overlap_mask(
    first: torch.Tensor, second: torch.Tensor, iou_threshold: float, nested_iou: float
) -> torch.Tensor:
    """Mark the pairs [..., N, M] of boxes [..., N, 4] and [..., M, 4] that are one object if their classes agree.

    ``nested_iou`` is a lower threshold for a box inside another, which suits a model not trained on the scene.
    """
    intersection = compute_intersection_areas(first, second)
    first_areas, second_areas = compute_areas(first).unsqueeze(-1), compute_areas(second).unsqueeze(-2)
    iou = intersection / (first_areas + second_areas - intersection)
    is_nested = (intersection > _NESTED_FRACTION * first_areas.minimum(second_areas)) & (iou > nested_iou)
    return (iou > iou_threshold) | is_nested


def compute_nms_mask(boxes: torch.Tensor, is_related: torch.Tensor, config: ModelConfig) -> torch.Tensor:
    """Run greedy NMS on sorted boxes [B, N, 4] among the pairs in ``is_related`` [B, N, N]. Returns a mask [B, N]."""
    ranks = torch.arange(boxes.shape[1], device=boxes.device)
    overlaps = compute_overlap_mask(boxes, boxes, config.nms_iou, config.nested_iou)
    keep: torch.Tensor = nms_from_matrix(is_related & overlaps & (ranks[:, None] < ranks))
    return keep


def _trim_padding(scores: torch.Tensor, indices: torch.Tensor, threshold: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Drop the columns of descending scores [B, N] and indices [B, N] that no image needs, but keep at least one.

    CUDA keeps all columns, because a data-dependent shape would synchronize and prevent graph capture.
    """
    if scores.is_cuda:
        return scores, indices
    best_scores = scores.amax(0)
    is_first = torch.arange(scores.shape[1], device=scores.device) == 0
    columns = (((best_scores >= threshold) & (best_scores > 0)) | is_first).nonzero()[:, 0]
    torch._check(columns.shape[0] > 0)
    return scores.index_select(1, columns), indices.index_select(1, columns)

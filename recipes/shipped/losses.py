"""The losses for datasets that each label different classes, with distillation from the pretrained backbone."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from recipes.shipped.distillation import CropTeacher
from recipes.shipped.samples import OBJECT_CENTRIC_PERIOD, SourceBatch
from recipes.shipped.sources import Corpus
from rfcn3000.model.boxes import clip_boxes, compute_areas, compute_iou, gather_rows, jitter_boxes
from rfcn3000.model.heads import HeadOutputs
from rfcn3000.model.losses import PROPOSAL_COUNT, Losses, compute_localization_losses, sample_jittered_rois
from rfcn3000.model.matcher import compute_background_weights, match_boxes, sample_indices
from rfcn3000.model.postprocess import merge_duplicate_boxes
from rfcn3000.model.rfcn import RFCN
from rfcn3000.model.targets import Targets
from rfcn3000.ops.nms import nms_top_k
from rfcn3000.vocabulary.lookup import ClassEntry
from rfcn3000.vocabulary.table import ANY_OBJECT

_GT_REGION_COUNT, _DETECTED_REGION_COUNT, _CROP_COUNT = 16, 40, 3  # Per image.
_REGION_NMS_IOU, _MATCHED_IOU, _UNMATCHED_IOU = 0.6, 0.5, 0.35
_UNMATCHED_WEIGHT = 0.3
_MIN_CROP_SIDE = 44  # The teacher cannot classify smaller crops.
_CHANNEL_DROPOUT = 0.08
# The background weight of a region that is confidently of a class which its dataset does not label is multiplied by
# the first factor, and also by the second if another dataset labels that class.
_UNLABELED_FACTOR, _LABELED_ELSEWHERE_FACTOR = 0.2, 0.1
_QUERIED_FACTOR = 0.4  # Applies instead to a class whose boxes are model-labeled in that image, and so incomplete.
_UNCERTAIN_FACTOR = 0.1
_CONFIDENCE_RANGE = 0.15, 0.45  # Of the sum of the top three such classes.
_CLASSIFICATION_WEIGHT, _DISTILLATION_WEIGHT, _EMBEDDING_WEIGHT, _DRIFT_WEIGHT = 0.8, 0.4, 1.5, 2.0


class EncodedBatch(NamedTuple):
    """A ``SourceBatch`` with the outputs of the backbone and of the teacher in place of its images."""

    features: list[torch.Tensor]
    targets: Targets
    source_indices: torch.Tensor  # [B]
    crop_boxes: torch.Tensor  # [B, N, 4]. Padding has no area.
    crop_embeddings: torch.Tensor  # [B, N, E], the teacher's


class _RegionLabels(NamedTuple):
    """What a dataset says about N regions. A region that is neither matched nor unmatched is ambiguous."""

    gt_indices: torch.Tensor  # [B, N]
    labels: torch.Tensor  # [B, N], valid where matched
    is_matched: torch.Tensor  # [B, N]
    is_unmatched: torch.Tensor  # [B, N]: of none of the classes that its dataset labels
    is_unverified: torch.Tensor  # [B, N]: on no object, in an image that may have unlabeled ones
    allowed: torch.Tensor  # [B, N, C]: the outputs that agree with the dataset


class CorpusLosses:
    """Computes the losses of a ``SourceBatch``, with no host synchronization.

    Args:
        model: The student.
        teacher: Has the student's outputs.
        corpus: Gives the meaning of the labels.
    """

    def __init__(self, model: RFCN, teacher: CropTeacher, corpus: Corpus) -> None:
        self.model, self.teacher = model, teacher
        output_ids, device = list(model.config.classes.values()), model.device
        scorer = model.create_class_scorer([ClassEntry(key, key) for key in corpus.class_ids])
        self.label_masks = scorer.output_masks[0]  # [labels, C]: a class and its hyponyms.
        if empty := [key for key, mask in zip(corpus.class_ids, self.label_masks, strict=True) if not mask.any()]:
            raise ValueError(f"The model has no classifier output for {empty}. Map them in sources.toml.")
        self.own_masks = torch.tensor(
            [[key == other for other in output_ids] for key in corpus.class_ids], device=device
        )
        self.is_named = torch.tensor([key != ANY_OBJECT for key in corpus.class_ids], device=device)
        named_masks = self.label_masks & self.is_named[:, None]
        self.exhaustive_masks = torch.stack(  # [sources, C]
            [named_masks[list(source.labels)].any(0) & source.config.exhaustive for source in corpus.sources]
        )
        queried_masks = torch.stack([named_masks[list(source.query_labels)].any(0) for source in corpus.sources])
        self.queried_masks = queried_masks & ~self.exhaustive_masks  # [sources, C]: with model-labeled boxes.
        self.is_labeled_anywhere = named_masks.any(0)
        self.class_weights = torch.tensor(corpus.class_weights, device=device)
        self.background_weights = torch.tensor([s.config.background_weight for s in corpus.sources], device=device)

    def get_shift_basis(self) -> torch.Tensor:
        """Return the groups [S, C] of outputs that training may move: each labeled class, and its subtree."""
        return torch.cat([self.label_masks[self.is_named], self.own_masks[self.is_named]]).unique(dim=0).float()

    def __call__(self, batch: SourceBatch) -> Losses:
        encoded = self.encode_batch(batch)
        losses = self.compute_head_losses(encoded)
        if encoded.features[-1].requires_grad:
            losses["drift"] = _DRIFT_WEIGHT * self._compute_drift(batch, encoded.features[-1])
        return losses

    def encode_batch(self, batch: SourceBatch) -> EncodedBatch:
        """Run the backbone, and the teacher on a few of the objects and of the student's unmatched detections."""
        (images, targets, source_indices), heads = batch, self.model.heads
        features = self.model.backbone(images, targets.image_size)
        with torch.no_grad():
            outputs = heads(features, targets.image_size, PROPOSAL_COUNT)
            boxes, priorities = _sample_regions(outputs, targets)
            regions = self._label_regions(boxes, targets, source_indices)
            probabilities = heads.classify_regions(outputs, boxes)[1].softmax(2)
            is_teachable = torch.where(
                regions.is_matched & self.is_named[regions.labels],
                (regions.allowed & self.teacher.is_known).any(2),
                (regions.is_matched | regions.is_unmatched) & ((probabilities * ~self.teacher.is_known).sum(2) < 0.3),
            )
            priorities, indices = (priorities * is_teachable * (compute_areas(boxes) >= _MIN_CROP_SIDE**2)).topk(
                _CROP_COUNT
            )
            boxes = gather_rows(boxes, indices)
        embeddings = self.teacher.embed_crops(images, targets.image_size, boxes)
        return EncodedBatch(features, targets, source_indices, boxes * (priorities > 0)[..., None], embeddings)

    def compute_head_losses(self, batch: EncodedBatch) -> Losses:
        (features, targets, source_indices, crop_boxes, crop_embeddings), heads = batch, self.model.heads
        outputs = heads(features, targets.image_size, PROPOSAL_COUNT, sample_jittered_rois(targets), _CHANNEL_DROPOUT)
        boxes = torch.cat([crop_boxes, _sample_regions(outputs, targets)[0]], dim=1)
        regions, gt_weights = self._label_regions(boxes, targets, source_indices), self.class_weights[targets.labels]
        embeddings, logits = heads.classify_regions(outputs, boxes)
        log_probs = logits.log_softmax(2)

        factors = self._compute_background_factors(log_probs.detach().exp(), source_indices)
        factors = torch.where(regions.is_unverified, factors, 1)
        weigh_background = partial(_weigh_background, regions=boxes, factors=factors)
        superclass_ids = torch.zeros_like(targets.labels)
        losses = compute_localization_losses(outputs, targets, superclass_ids, gt_weights, weigh_background)

        label_log_probs = log_probs.masked_fill(~regions.allowed, -math.inf).logsumexp(2)
        matched_weights = regions.is_matched * self.is_named[regions.labels] * gt_weights.gather(1, regions.gt_indices)
        label_weights = matched_weights + _UNMATCHED_WEIGHT * regions.is_unmatched

        crops, is_crop = (slice(None), slice(_CROP_COUNT)), compute_areas(crop_boxes) > 0
        divergences = self.teacher.compute_divergences(
            crop_embeddings,
            log_probs[crops] - label_log_probs[crops][..., None],
            regions.allowed[crops],
            self.own_masks[regions.labels[crops]] & regions.is_matched[crops][..., None],
        )
        similarities = F.cosine_similarity(embeddings[crops], heads.fine_grained.clean(crop_embeddings), dim=2)
        return losses | {
            "classification": _CLASSIFICATION_WEIGHT * _compute_weighted_mean(-label_log_probs, label_weights),
            "distillation": _DISTILLATION_WEIGHT * _compute_weighted_mean(divergences, is_crop),
            "embedding": _EMBEDDING_WEIGHT * _compute_weighted_mean(1 - similarities, is_crop),
        }

    def _label_regions(self, boxes: torch.Tensor, targets: Targets, source_indices: torch.Tensor) -> _RegionLabels:
        iou, gt_indices = match_boxes(boxes, targets.boxes)
        labels, is_matched = targets.labels.gather(1, gt_indices), iou >= _MATCHED_IOU
        is_off_objects = (iou < _UNMATCHED_IOU) & (compute_areas(boxes) > 0)
        # 1 on synthetic images, and below the source's weight in a crowd, an occluded object or a pasted image.
        weights = compute_background_weights(boxes, targets._replace(boxes=torch.zeros_like(targets.boxes[:, :1])))
        is_unmatched = is_off_objects & (weights >= self.background_weights[source_indices, None])
        allowed = torch.where(
            is_matched[..., None], self.label_masks[labels], ~self.exhaustive_masks[source_indices, None]
        )
        return _RegionLabels(gt_indices, labels, is_matched, is_unmatched, is_off_objects & (weights < 1), allowed)

    def _compute_background_factors(self, probabilities: torch.Tensor, source_indices: torch.Tensor) -> torch.Tensor:
        """From P(class) [B, N, C], return the factors [B, N] by which to distrust each region as background."""
        is_queried, (low, high) = self.queried_masks[source_indices, None], _CONFIDENCE_RANGE
        unlabeled = probabilities * ~(self.exhaustive_masks[source_indices, None] | is_queried)
        confidence = ((unlabeled.topk(3).values.sum(2) - low) / (high - low)).clamp(0, 1)
        return (
            (1 - (1 - _UNLABELED_FACTOR) * confidence)
            * (1 - (1 - _LABELED_ELSEWHERE_FACTOR) * (unlabeled * self.is_labeled_anywhere).sum(2))
            * (1 - (1 - _QUERIED_FACTOR) * (probabilities * is_queried).sum(2))
        )

    def _compute_drift(self, batch: SourceBatch, features: torch.Tensor) -> torch.Tensor:
        """The last level's distance from the teacher's on object-centric images. It preserves classes with no box."""
        rows, normalize = slice(None, None, OBJECT_CENTRIC_PERIOD), self.model.heads.standardise[-1]
        with torch.no_grad():
            expected = normalize(self.teacher.backbone(batch.images[rows], batch.targets.image_size[rows])[-1])
        return (1 - F.cosine_similarity(normalize(features[rows]), expected)).mean()


class HierarchicalShift(nn.Module):
    """Parametrizes the classifier's weight or bias as its initial value, plus one learned shift per group of outputs.

    Classes in no group keep their pretrained weights, and those within a group keep their differences.
    """

    def __init__(self, basis: torch.Tensor, initial: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("basis", basis, persistent=False)
        self.shift = nn.Parameter(initial.new_zeros(len(basis), *initial.shape[1:]))

    def forward(self, initial: torch.Tensor) -> torch.Tensor:
        return initial + self.basis.T @ self.shift


@torch.no_grad()
def _sample_regions(outputs: HeadOutputs, targets: Targets) -> tuple[torch.Tensor, torch.Tensor]:
    """Return jittered ground-truth boxes and the top detections [B, N, 4], and random priorities [B, N] as crops."""
    sampled, _ = sample_indices(targets.is_valid, _GT_REGION_COUNT)
    gt_boxes = clip_boxes(jitter_boxes(gather_rows(targets.boxes, sampled), 0.07), targets.image_size)
    is_first_copy = torch.arange(_GT_REGION_COUNT, device=sampled.device) < targets.is_valid.sum(1, keepdim=True)
    detected, objectness, _ = merge_duplicate_boxes(outputs, fuse_rpn_scores=True)
    kept = nms_top_k(detected * (objectness > 0)[..., None], _REGION_NMS_IOU, _DETECTED_REGION_COUNT)
    detected = gather_rows(detected, kept.clamp(min=0)) * (kept >= 0)[..., None]
    is_unmatched = match_boxes(detected, targets.boxes)[0] < _UNMATCHED_IOU
    priorities = torch.cat([0.6 * is_first_copy, (0.2 + objectness.gather(1, kept.clamp(min=0))) * is_unmatched], dim=1)
    return torch.cat([gt_boxes, detected], dim=1), priorities + 0.01 + 0.5 * torch.rand_like(priorities)


def _weigh_background(
    boxes: torch.Tensor, targets: Targets, regions: torch.Tensor, factors: torch.Tensor
) -> torch.Tensor:
    """Scale the usual weights [B, R] by the lowest of ``factors`` [B, N] among the regions that each box overlaps.

    Crowds and uncertain boxes count as such regions, so that one inside a labeled object is not background either.
    """
    regions = torch.cat([regions, targets.ignore_boxes], dim=1)
    factors = torch.cat([factors, torch.where(targets.ignore_weights == 0, _UNCERTAIN_FACTOR, 1)], dim=1)
    overlaps = compute_iou(regions, boxes) > _MATCHED_IOU
    return compute_background_weights(boxes, targets) * torch.where(overlaps, factors[..., None], 1).amin(1)


def _compute_weighted_mean(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)

"""All layers after the backbone, and their one batched forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from rfcn3000.config import ModelConfig
from rfcn3000.model.feature_norm import FeatureLayerNorm, FeatureNorm, FeatureNormList
from rfcn3000.model.fine_grained import ContextRefinedClassifier, FewShotHead, FineGrainedBranch
from rfcn3000.model.neck import FeaturePyramidNetwork, Neck, PaperNeck
from rfcn3000.model.objectness import ObjectnessBranch
from rfcn3000.model.rejector import Rejector
from rfcn3000.model.rpn import RPN, RpnOutput


class HeadOutputs(NamedTuple):
    """The class-agnostic outputs for a batch. Inference, export, few-shot classes and all losses start from these."""

    image_sizes: torch.Tensor  # [B, 2]
    features: Sequence[torch.Tensor]  # The backbone's, [B, channels, H, W] for each level.
    normalized_features: Sequence[torch.Tensor]
    rpn: RpnOutput
    score_maps: Sequence[torch.Tensor]  # [B, (1 + K + 4) * P * P, H, W] for each level.
    rois: torch.Tensor  # [B, R, 4]: the proposals, then any extra RoIs. Padding has no area.
    proposal_logits: torch.Tensor  # [B, proposals], the RPN's
    roi_logits: torch.Tensor  # [B, R, 1 + K], background first
    boxes: torch.Tensor  # [B, R, 4]: the refined RoIs, not clipped


class ClassAgnosticDetector(nn.Module):
    """Groups the layers that localize objects without classifying them."""

    def __init__(self, neck: Neck, rpn: RPN, objectness: ObjectnessBranch) -> None:
        super().__init__()
        self.neck, self.rpn, self.objectness = neck, rpn, objectness


class DetectionHeads(nn.Module):
    """The randomly initialized heads of ``config.design``, for backbone features with these channels and strides."""

    def __init__(
        self, config: ModelConfig, channels: Sequence[int], strides: Sequence[int], has_rejector: bool = False
    ) -> None:
        super().__init__()
        widths, superclass_count = config.neck_widths, config.superclasses
        fine_grained: FineGrainedBranch
        if config.design == "pyramid":
            norms = FeatureNormList(map(FeatureLayerNorm, channels))
            locator = ClassAgnosticDetector(
                FeaturePyramidNetwork(channels, widths, config.neck_dilations),
                RPN(widths, strides, config.anchor_sizes, candidates_per_proposal=4, iou_threshold=0.8),
                ObjectnessBranch(widths[:2], strides[:2], superclass_count, config.bins, "area"),
            )
            fine_grained = ContextRefinedClassifier(channels, strides, config.superclass_of, config.naming_width)
        else:
            norms = FeatureNormList(map(FeatureNorm, channels))
            locator = ClassAgnosticDetector(
                PaperNeck(channels, widths),
                RPN(widths[1:], strides[:1], config.anchor_sizes, candidates_per_proposal=20, iou_threshold=0.7),
                ObjectnessBranch(widths[:1], strides[1:], superclass_count, config.bins, "cells"),
            )
            fine_grained = FineGrainedBranch(channels, strides, config.superclass_of)
        self.proposal_count = config.proposals
        self.added = FewShotHead(channels[-1], len(config.added)) if config.added else None
        self.joint_softmax = config.joint_softmax
        self.rejector = Rejector(channels[-1], len(config.classes)) if has_rejector else None
        self.standardise, self.fine_grained = norms, fine_grained
        self.locator = locator.to(memory_format=torch.channels_last)

    def forward(
        self,
        features: Sequence[torch.Tensor],
        image_sizes: torch.Tensor,
        proposal_count: int | None = None,
        extra_rois: torch.Tensor | None = None,
        channel_dropout: float = 0,
    ) -> HeadOutputs:
        """Propose, score and refine RoIs. All output shapes follow from the input shapes.

        Args:
            features: The backbone's outputs.
            image_sizes: [B, 2]
            proposal_count: The RPN proposals per image. The default is ``config.proposals``.
            extra_rois: [B, X, 4] to append to the proposals, such as ground-truth boxes.
            channel_dropout: The probability of dropping each input channel of the neck.

        Returns:
            The outputs of every layer that a caller needs.
        """
        locator, normalized = self.locator, self.standardise(features)
        pyramid_features = locator.neck([F.dropout2d(x, channel_dropout, channel_dropout > 0) for x in normalized])
        rpn_output = locator.rpn(pyramid_features)
        count = self.proposal_count if proposal_count is None else proposal_count
        rois, proposal_logits = locator.rpn.select_proposals(rpn_output, image_sizes, count)
        if extra_rois is not None:
            rois = torch.cat([rois, extra_rois], dim=1)
        score_maps, roi_logits, boxes = locator.objectness(pyramid_features, rois)
        return HeadOutputs(
            image_sizes, features, normalized, rpn_output, score_maps, rois, proposal_logits, roi_logits, boxes
        )

    def classify_regions(
        self, outputs: HeadOutputs, boxes: torch.Tensor, regularize: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the embeddings [B, N, E] and class logits [B, N, C] of boxes [B, N, 4] in the batch of ``outputs``."""
        branch = self.fine_grained
        embeddings = branch(outputs.features, outputs.normalized_features, boxes, outputs.image_sizes, regularize)
        return embeddings, branch.classifier(embeddings)

"""The fine-grained branch, which classifies a region within its superclass, and the few-shot head."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F

from rfcn3000.model.boxes import clip_boxes, scale_boxes

_CONTEXT_SCALE_FACTORS = (0.5, 1.0, 1.8)  # The center of a box, the box, and its surroundings.
_GEOMETRY_WIDTH = 7
_COMPONENT_COUNT = 8
_MARGIN_SLOPE = 2.0


class FineGrainedBranch(nn.Module):
    """The paper's linear branch. It pools first and then classifies, which equals pooling C class maps."""

    superclass_of: torch.Tensor

    def __init__(self, channels: Sequence[int], strides: Sequence[int], superclass_of: Sequence[int]) -> None:
        super().__init__()
        self.strides, self.superclass_count = strides, max(superclass_of) + 1
        self.classifier = nn.Linear(channels[-1], len(superclass_of))
        self.register_buffer("superclass_of", torch.tensor(superclass_of), persistent=False)

    def forward(
        self,
        features: Sequence[torch.Tensor],
        normalized_features: Sequence[torch.Tensor],
        boxes: torch.Tensor,
        image_sizes: torch.Tensor,
        regularize: bool = False,
    ) -> torch.Tensor:
        """Return the embeddings [B, N, E] of boxes [B, N, 4]. ``regularize`` applies fine-tuning's regularization."""
        return pool_regions(normalized_features[-1], boxes, self.strides[-1])

    def apply_superclass_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        """Convert logits [B, N, C] to P(class | superclass) with a softmax within each superclass."""
        if self.superclass_count == 1:
            return logits.softmax(2)
        groups, zeros = self.superclass_of.expand_as(logits), logits.new_zeros(*logits.shape[:2], self.superclass_count)
        maxima = zeros.scatter_reduce(2, groups, logits, "amax", include_self=False)
        weights = (logits - maxima.gather(2, groups)).exp()
        return weights / zeros.scatter_add(2, groups, weights).gather(2, groups)


class PrincipalComponentRemoval(nn.Module):
    """Removes the mean and the leading principal components of pooled features.

    Those components encode an object's size and position, and mask the class of any object whose size differs from
    those in the backbone's pretraining.
    """

    centre: torch.Tensor
    nuisances: torch.Tensor  # The components.

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("nuisances", torch.zeros(_COMPONENT_COUNT, width))

    def fit(self, pooled: torch.Tensor) -> None:
        """Estimate the mean and the components from pooled features [N, E]."""
        self.centre.copy_(pooled.mean(0))
        self.nuisances.copy_(torch.linalg.eigh(pooled.T.cov()).eigenvectors.T[-_COMPONENT_COUNT:])

    def forward(self, pooled: torch.Tensor) -> torch.Tensor:
        centered = pooled - self.centre
        return F.layer_norm(centered - centered @ self.nuisances.T @ self.nuisances, self.centre.shape)


class _GradModeDropout(nn.Dropout):
    """Dropout that is also disabled under ``no_grad``, so that detections do not depend on ``training``."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.dropout(input, self.p, self.training and torch.is_grad_enabled())


class ContextRefinedClassifier(FineGrainedBranch):
    """Removes the image context from a box's features before classification.

    A box's mean feature is the backbone's embedding of the object, mixed with the rest of the image. An MLP predicts a
    gate for it and a residual, from the features of the box's center and surroundings.
    """

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], superclass_of: Sequence[int], width: int
    ) -> None:
        super().__init__(channels, strides, superclass_of)
        self.clean = PrincipalComponentRemoval(channels[-1])
        context_width = len(_CONTEXT_SCALE_FACTORS) * sum(channels)
        self.corrector = nn.Sequential(_GradModeDropout(0.25), nn.Linear(context_width, width))
        self.geometry = nn.Linear(_GEOMETRY_WIDTH, width, bias=False)
        self.output = nn.Sequential(
            nn.LayerNorm(width), nn.GELU(), _GradModeDropout(0.1), nn.Linear(width, 1 + channels[-1])
        )
        for parameter in self.output[-1].parameters():
            nn.init.zeros_(parameter)  # The branch starts as the backbone's classifier.

    def forward(
        self,
        features: Sequence[torch.Tensor],
        normalized_features: Sequence[torch.Tensor],
        boxes: torch.Tensor,
        image_sizes: torch.Tensor,
        regularize: bool = False,
    ) -> torch.Tensor:
        stride = self.strides[-1]
        padded_sizes = (image_sizes / stride).ceil() * stride
        scaled = torch.stack([scale_boxes(boxes, factor) for factor in _CONTEXT_SCALE_FACTORS], dim=2).flatten(1, 2)
        scaled = clip_boxes(scaled, padded_sizes)
        context = [
            pool_regions(level, scaled, level_stride).reshape(*boxes.shape[:2], -1)
            for level, level_stride in zip(normalized_features, self.strides, strict=True)
        ]
        log_size = ((boxes[..., 2:] - boxes[..., :2]).clamp(min=1) / 64).log()
        geometry = torch.cat([log_size, 2 * log_size.diff(), 4 * boxes / image_sizes.tile(2)[:, None] - 2], dim=2)
        output: torch.Tensor = self.output(self.corrector(torch.cat(context, dim=2)) + self.geometry(geometry))
        # On a small data set, the mean feature would let the classifier identify small objects by their scene.
        gate = F.dropout(2 * output[..., :1].sigmoid(), 0.5, regularize)
        pooled = pool_regions(features[-1], boxes, stride)
        return gate * self.clean(F.layer_norm(pooled, pooled.shape[2:])) + output[..., 1:]


class FewShotHead(nn.Linear):
    """The classes from ``add_class``. Each has a sigmoid outside the softmax, so no other class's score changes.

    The built-in classes compete through a second sigmoid, of the class's log odds against them, which is its margin.
    """

    margin_thresholds: torch.Tensor  # [few-shot classes]. -inf disables the competition.

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__(width, class_count)
        self.register_buffer("margin_thresholds", torch.full((class_count,), -math.inf))

    def compute_probabilities(self, embeddings: torch.Tensor, log_normalizers: torch.Tensor) -> torch.Tensor:
        """Map embeddings [..., E] and the log-sum-exp [..., 1] of their class logits to [..., few-shot classes]."""
        margins = compute_margins(embeddings, self.weight, log_normalizers)
        probabilities: torch.Tensor = self(embeddings).sigmoid()
        return probabilities * convert_margins_to_probabilities(margins, self.margin_thresholds)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Map embeddings [..., E] to logits [..., few-shot classes]."""
        return super().forward(normalize_embeddings(input))


def compute_margins(embeddings: torch.Tensor, directions: torch.Tensor, log_normalizers: torch.Tensor) -> torch.Tensor:
    """Return the log odds [..., X] of further classes [X, E], with unit weights, against all built-in classes.

    ``log_normalizers`` [..., 1] is the log-sum-exp of the built-in logits. Their weights have a norm of about 1.7, so
    margins are mostly negative.
    """
    return F.linear(embeddings, F.normalize(directions)) - log_normalizers


def convert_margins_to_probabilities(margins: torch.Tensor, thresholds: torch.Tensor) -> torch.Tensor:
    return (_MARGIN_SLOPE * (margins - thresholds)).sigmoid()


def normalize_embeddings(embeddings: torch.Tensor) -> torch.Tensor:
    """Center embeddings [..., E] and scale them to unit length, so that dot products are correlations."""
    return F.normalize(embeddings - embeddings.mean(-1, keepdim=True), dim=-1)


def pool_regions(features: torch.Tensor, boxes: torch.Tensor, stride: int) -> torch.Tensor:
    """Return the area-weighted means [B, N, channels] of features [B, channels, H, W] under boxes [B, N, 4]."""
    axis_weights = []
    for axis, length in ((1, features.shape[2]), (0, features.shape[3])):
        starts = torch.arange(length, device=features.device)
        low, high = boxes[..., axis, None] / stride, boxes[..., axis + 2, None] / stride
        coverage = (high.minimum(starts + 1) - low.maximum(starts)).clamp(min=0)
        axis_weights.append(coverage / coverage.sum(2, keepdim=True).clamp(min=1e-12))
    weights = axis_weights[0][..., :, None] * axis_weights[1][..., None, :]
    return weights.flatten(2) @ features.flatten(2).mT

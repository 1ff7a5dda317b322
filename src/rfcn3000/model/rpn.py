"""The region proposal network (RPN)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from rfcn3000.model.boxes import clip_boxes, decode_boxes, gather_rows
from rfcn3000.ops.nms import nms_top_k

_PRIOR_LOGIT = -5.0  # Nearly every anchor is background.
_PROPOSALS_PER_OBJECT, _MAX_PROPOSALS = 3, 6000


class RpnOutput(NamedTuple):
    anchors: torch.Tensor  # [A, 4]
    logits: torch.Tensor  # [B, A]
    boxes: torch.Tensor  # [B, A, 4], not clipped


class RPN(nn.Module):
    """Scores and regresses anchors. ``anchor_sizes`` holds each level's (width, height) pairs."""

    anchor_sizes: torch.Tensor

    def __init__(
        self,
        widths: Sequence[int],
        strides: Sequence[int],
        anchor_sizes: Sequence[Sequence[Sequence[float]]],
        candidates_per_proposal: int,
        iou_threshold: float,
    ) -> None:
        super().__init__()
        self.candidates_per_proposal, self.iou_threshold = candidates_per_proposal, iou_threshold
        self.strides, self.anchor_counts = strides, [len(sizes) for sizes in anchor_sizes]
        all_sizes = torch.tensor([size for sizes in anchor_sizes for size in sizes], dtype=torch.float32)
        self.register_buffer("anchor_sizes", all_sizes, persistent=False)
        self.predictors = nn.ModuleList()
        for width, sizes in zip(widths, anchor_sizes, strict=True):
            predictor = nn.Conv2d(width, 5 * len(sizes), 1)
            nn.init.normal_(predictor.weight, std=0.01)
            predictor.bias = nn.Parameter(torch.tensor([_PRIOR_LOGIT, 0, 0, 0, 0] * len(sizes)))
            self.predictors.append(predictor)

    def forward(self, pyramid_features: Sequence[torch.Tensor]) -> RpnOutput:
        levels, level_anchors, level_outputs = pyramid_features[-len(self.predictors) :], [], []
        level_sizes = self.anchor_sizes.split(self.anchor_counts)
        for x, predictor, stride, sizes in zip(levels, self.predictors, self.strides, level_sizes, strict=True):
            level_anchors.append(_generate_anchors(x, stride, sizes))
            level_outputs.append(predictor(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, 5))
        anchors, outputs = torch.cat(level_anchors), torch.cat(level_outputs, dim=1)
        return RpnOutput(anchors, outputs[..., 0], decode_boxes(anchors, outputs[..., 1:]))

    def select_proposals(
        self, output: RpnOutput, image_sizes: torch.Tensor, count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the top proposals [B, count, 4] after NMS, padded with empty boxes, and their logits [B, count]."""
        candidate_count = torch.sym_min(self.candidates_per_proposal * count, output.logits.shape[1])
        logits, top_indices = output.logits.detach().topk(candidate_count)
        boxes = clip_boxes(gather_rows(output.boxes.detach(), top_indices), image_sizes)
        boxes = boxes * (boxes[..., 2:] - boxes[..., :2] >= 1).all(2, keepdim=True)
        kept = nms_top_k(boxes, self.iou_threshold, count)
        indices = kept.clamp(min=0)
        return gather_rows(boxes, indices) * (kept >= 0)[..., None], gather_rows(logits, indices)


def count_proposals(object_count: float) -> int:
    """Return the number of proposals that an image with this many objects needs, up to a limit that bounds memory."""
    return int(min(_PROPOSALS_PER_OBJECT * object_count, _MAX_PROPOSALS))


def _generate_anchors(features: torch.Tensor, stride: int, sizes: torch.Tensor) -> torch.Tensor:
    """Center anchors of sizes [S, 2] on each location of features [B, channels, H, W]: [H * W * S, 4]."""
    ys, xs = (torch.arange(length, device=features.device) for length in features.shape[2:])
    centers = (torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)[:, :, None] + 0.5) * stride
    return torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1).flatten(0, 2)

"""The position-sensitive branch, which predicts each RoI's superclass and refines its box."""

from collections.abc import Sequence

import torch
from torch import nn

from rfcn3000.model.boxes import decode_boxes
from rfcn3000.ops import ps_roi_vote
from rfcn3000.ops.ps_roi import Bins

_DELTA_SCALE = 0.25


class ObjectnessBranch(nn.Module):
    """R-FCN over K superclasses, with class-agnostic box regression. The votes of all levels are summed."""

    def __init__(
        self, widths: Sequence[int], strides: Sequence[int], superclass_count: int, bin_count: int, bin_mode: Bins
    ) -> None:
        super().__init__()
        self.strides, self.bin_count, self.bin_mode = strides, bin_count, bin_mode
        channels = (1 + superclass_count + 4) * bin_count**2
        self.score_maps = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.01)

    def forward(
        self, pyramid_features: Sequence[torch.Tensor], rois: torch.Tensor
    ) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
        """Vote on RoIs [B, R, 4].

        Returns:
            Each level's score maps [B, (1 + K + 4) * P * P, H, W]; logits [B, R, 1 + K], background first; and refined
            boxes [B, R, 4].
        """
        score_maps = [conv(level) for conv, level in zip(self.score_maps, pyramid_features, strict=False)]
        batch_indices = torch.arange(rois.shape[0], dtype=rois.dtype, device=rois.device)[:, None, None]
        indexed_rois = torch.cat([batch_indices.expand(-1, rois.shape[1], 1), rois], dim=2).flatten(0, 1)
        level_votes = [
            ps_roi_vote(maps, indexed_rois, self.bin_count, 1 / stride, self.bin_mode)
            for maps, stride in zip(score_maps, self.strides, strict=True)
        ]
        votes = torch.stack(level_votes).sum(0).unflatten(0, rois.shape[:2])
        return score_maps, votes[..., :-4], decode_boxes(rois, _DELTA_SCALE * votes[..., -4:])

"""The necks between the backbone and the class-agnostic branches."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F

from rfcn3000.model.feature_norm import normalize_channels


class Neck(nn.Module):
    """Maps backbone features to pyramid features. The objectness branch reads the first levels, the RPN the last."""

    precision = torch.float32  # The compute dtype. Weights and outputs stay float32.

    def forward(self, features: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Map each [B, channels, H, W] to [B, width, H, W]."""
        with torch.autocast(features[0].device.type, torch.bfloat16, enabled=self.precision == torch.bfloat16):
            return [level.float() for level in self._compute_levels(features)]

    def _compute_levels(self, features: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        raise NotImplementedError


class PaperNeck(Neck):
    """Outputs conv5 reduced by a 1 x 1 convolution, and conv4 after the RPN's 3 x 3 convolution."""

    def __init__(self, channels: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.reduction = nn.Conv2d(channels[1], widths[0], 1)
        self.rpn_hidden = nn.Conv2d(channels[0], widths[1], 3, padding=1)

    def _compute_levels(self, features: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [F.relu(self.reduction(features[1])), F.relu(self.rpn_hidden(features[0]))]


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.mix = nn.Conv2d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.mix(F.relu(self.spatial(normalize_channels(x))))


class FeaturePyramidNetwork(Neck):
    """A top-down feature pyramid with a width for each level. Sequences run from the finest level to the coarsest."""

    def __init__(self, channels: Sequence[int], widths: Sequence[int], dilations: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(nn.Conv2d(c, w, 1) for c, w in zip(channels, widths, strict=True))
        self.from_coarser = nn.ModuleList(nn.Conv2d(c, w, 1) for c, w in zip(widths[1:], widths, strict=False))
        self.blocks = nn.ModuleList(
            nn.Sequential(*(_ResidualBlock(width, dilation) for dilation in level_dilations))
            for width, level_dilations in zip(widths, dilations, strict=True)
        )

    def _compute_levels(self, features: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = []
        for level in reversed(range(len(features))):
            x = self.lateral[level](features[level])
            if outputs:
                x = x + F.interpolate(self.from_coarser[level](outputs[0]), scale_factor=2.0)
            outputs.insert(0, normalize_channels(self.blocks[level](x)))
        return outputs

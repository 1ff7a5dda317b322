"""Normalization of backbone features, with statistics that are estimated once."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.nn import functional as F


def normalize_channels(
    x: torch.Tensor, weight: torch.Tensor | None = None, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Apply layer norm over the channels of [B, channels, H, W]."""
    return F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], weight, bias).permute(0, 3, 1, 2)


class FeatureNorm(nn.Module):
    """Centers each channel, and scales all channels by one factor.

    The next convolution could absorb this, so the papers' architecture is unchanged. It lets one learning rate serve
    every ResNet, although their feature magnitudes differ tenfold.
    """

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(channels))
        self.register_buffer("shift", torch.zeros(channels))

    def fit(self, features: Iterable[torch.Tensor]) -> None:
        """Estimate the statistics from sample features [B, channels, H, W]."""
        vectors = _flatten_locations(features)
        self.scale.fill_(0.5 / (vectors.var(0, correction=0).mean().sqrt() + 1e-3))
        self.shift.copy_(-vectors.mean(0) * self.scale)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.shift[:, None, None], x, self.scale[:, None, None])


class FeatureLayerNorm(FeatureNorm):
    """Layer norm, then per-channel standardization. A few ConvNeXt channels are hundreds of times the others."""

    def fit(self, features: Iterable[torch.Tensor]) -> None:
        vectors = _flatten_locations(map(normalize_channels, features))
        self.scale.copy_(1 / (vectors.std(0) + 1e-3))
        self.shift.copy_(-vectors.mean(0) * self.scale)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return normalize_channels(x, self.scale, self.shift)


class FeatureNormList(nn.ModuleList):
    """One ``FeatureNorm`` for each backbone level."""

    @property
    def is_fitted(self) -> bool:
        return bool(self.get_buffer("0.shift").any())

    def fit(self, batches: Sequence[Sequence[torch.Tensor]]) -> None:
        """Estimate the statistics from the backbone's outputs for several batches."""
        for norm, features in zip(self, zip(*batches, strict=True), strict=True):
            assert isinstance(norm, FeatureNorm)
            norm.fit(features)

    def forward(self, features: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [norm(level) for norm, level in zip(self, features, strict=True)]


def _flatten_locations(features: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([x.permute(0, 2, 3, 1).flatten(0, 2) for x in features])

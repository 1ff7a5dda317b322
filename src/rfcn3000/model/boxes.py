"""Box arithmetic. Leading dimensions broadcast, and a box with no area is safe as padding."""

import math

import torch

_MAX_LOG_SCALE = math.log(32)
_EPSILON = 1e-7


def decode_boxes(references: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    """Apply deltas [..., 4] of (x shift, y shift, log width, log height) to reference boxes [..., 4]."""
    size = references[..., 2:] - references[..., :2]
    center = references[..., :2] + size * (0.5 + deltas[..., :2])
    half_size = 0.5 * size * deltas[..., 2:].clamp(max=_MAX_LOG_SCALE).exp()
    return torch.cat([center - half_size, center + half_size], dim=-1)


def encode_boxes(references: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Return the deltas [..., 4] that ``decode_boxes`` turns into ``boxes`` [..., 4]."""
    size = (references[..., 2:] - references[..., :2]).clamp(min=1e-3)
    shift = (boxes[..., :2] + boxes[..., 2:] - references[..., :2] - references[..., 2:]) / 2
    return torch.cat([shift / size, ((boxes[..., 2:] - boxes[..., :2]) / size).clamp(min=1e-6).log()], dim=-1)


def clip_boxes(boxes: torch.Tensor, image_sizes: torch.Tensor) -> torch.Tensor:
    """Clip boxes [..., N, 4] to their images, whose sizes are [..., 2]."""
    return boxes.clamp(min=0).minimum(image_sizes.tile(2).unsqueeze(-2).to(boxes))


def scale_boxes(boxes: torch.Tensor, scale_factor: float) -> torch.Tensor:
    """Scale boxes [..., 4] about their centers."""
    return boxes + (scale_factor - 1) / 2 * (boxes - torch.cat([boxes[..., 2:], boxes[..., :2]], dim=-1))


def flip_boxes(boxes: torch.Tensor, image_width: float) -> torch.Tensor:
    """Flip boxes [..., 4] horizontally."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([image_width - x2, y1, image_width - x1, y2], dim=-1)


def jitter_boxes(boxes: torch.Tensor, std: float | torch.Tensor) -> torch.Tensor:
    """Shift and scale boxes [..., 4] at random. ``std`` is relative to the box size."""
    noise = std * torch.randn_like(boxes)
    return decode_boxes(boxes, torch.cat([0.6 * noise[..., :2], noise[..., 2:]], dim=-1))


def compute_areas(boxes: torch.Tensor) -> torch.Tensor:
    """Return the areas [...] of boxes [..., 4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection_areas(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the pairwise intersection areas [..., N, M] of boxes [..., N, 4] and [..., M, 4]."""
    a, b = first.movedim(-1, 0).contiguous().unsqueeze(-1), second.movedim(-1, 0).contiguous().unsqueeze(-2)
    width = a[2].minimum(b[2]) - a[0].maximum(b[0])
    height = a[3].minimum(b[3]) - a[1].maximum(b[1])
    return width.clamp(min=0) * height.clamp(min=0)


def compute_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the pairwise IoU [..., N, M] of boxes [..., N, 4] and [..., M, 4]. It is 0 for a box with no area."""
    intersection = compute_intersection_areas(first, second)
    union = compute_areas(first).unsqueeze(-1) + compute_areas(second).unsqueeze(-2) - intersection
    return intersection / union.clamp(min=_EPSILON)


def compute_giou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the elementwise generalized IoU [...] of boxes [..., 4]. torchvision's version synchronizes."""
    lower, upper = first.minimum(second), first.maximum(second)
    width, height = (lower[..., 2:] - upper[..., :2]).clamp(min=0).unbind(-1)
    union = compute_areas(first) + compute_areas(second) - width * height
    hull = compute_areas(torch.cat([lower[..., :2], upper[..., 2:]], dim=-1))
    return width * height / (union + _EPSILON) - (hull - union) / (hull + _EPSILON)


def gather_rows(values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Select from values [B, M] or [B, M, D] by indices [B, N], separately for each image."""
    return values.gather(1, indices if values.ndim == 2 else indices[..., None].expand(-1, -1, values.shape[2]))

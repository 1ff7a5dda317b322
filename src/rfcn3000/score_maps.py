"""Visualization of the position-sensitive score maps under one box."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch.nn import functional as F

from rfcn3000.inference import prepare_image
from rfcn3000.model.boxes import clip_boxes, compute_areas
from rfcn3000.model.rfcn import RFCN
from rfcn3000.ops import ps_roi_pool

_GRID_SIDE, _GAP = 980, 4
_MARGIN_FRACTION = 0.25  # Of the box's size, shown around it.


@torch.inference_mode()
def draw_score_maps(model: RFCN, image: Image.Image, box: Sequence[float]) -> Image.Image:
    """Draw the score maps of the winning superclass, minus the background's. Red is positive, and blue negative.

    Args:
        model: The network.
        image: An RGB image.
        box: (x1, y1, x2, y2) in its pixels.

    Returns:
        A grid of P x P crops around ``box``. Each shows one map, and outlines the bin that reads it.
    """
    corners, image_size = torch.tensor([[float(edge) for edge in box]]), torch.tensor(image.size)
    if (
        corners.shape[1] != 4
        or corners[0, 2] <= corners[0, 0]
        or not compute_areas(clip_boxes(corners, image_size)) > 0
    ):
        raise ValueError(f"box must be x1, y1, x2, y2 in the image's pixels, got {list(box)}.")
    pixels, sizes = prepare_image(model, image)
    roi = corners.to(sizes) * (sizes / image_size.to(sizes)).tile(2)
    outputs = model.heads(model.backbone(pixels), sizes, extra_rois=roi[None])
    superclass_channel = 1 + int(outputs.roi_logits[0, -1, 1:].argmax())

    branch = model.heads.locator.objectness
    map_count = branch.bin_count**2
    heatmaps, votes = torch.zeros(map_count, *pixels.shape[2:]), torch.zeros(map_count)
    for score_maps, stride in zip(outputs.score_maps, branch.strides, strict=True):
        score_maps = score_maps.unflatten(1, (-1, map_count))
        logits = score_maps[:, superclass_channel] - score_maps[:, 0]
        votes += ps_roi_pool(logits, [roi], branch.bin_count, 1 / stride, branch.bin_mode).flatten().cpu()
        heatmaps += F.interpolate(logits, scale_factor=stride)[0, :, : pixels.shape[2], : pixels.shape[3]].cpu()
    resized = Image.fromarray(pixels[0].permute(1, 2, 0).cpu().numpy())
    return _draw_grid(resized, roi[0].cpu(), heatmaps, votes, branch.bin_count)


def _draw_grid(
    image: Image.Image, box: torch.Tensor, heatmaps: torch.Tensor, votes: torch.Tensor, bin_count: int
) -> Image.Image:
    """Overlay ``heatmaps`` [P * P, H, W] and their bins' ``votes`` [P * P] on an image of the same size."""
    size = box[2:] - box[:2]
    start = (box[:2] - _MARGIN_FRACTION * size).clamp(min=0).floor()
    end = (box[2:] + _MARGIN_FRACTION * size).minimum(torch.tensor(image.size)).ceil().maximum(start + 1)
    left, top, right, bottom = window = torch.cat([start, end]).int().tolist()
    scale_factor = (_GRID_SIDE / bin_count - _GAP) / float((end - start).max())
    width, height = (max(1, round(scale_factor * side)) for side in (right - left, bottom - top))
    background = image.crop(tuple(window)).convert("L").convert("RGB").resize((width, height))
    heatmaps = heatmaps[:, top:bottom, left:right]
    intensities = (128 + 127 * heatmaps / (2 * heatmaps.std() + 1e-6)).clamp(0, 255).byte().numpy()

    grid = Image.new("RGB", (bin_count * (width + _GAP) - _GAP, bin_count * (height + _GAP) - _GAP), "white")
    for index, (intensity, vote) in enumerate(zip(intensities, votes.tolist(), strict=True)):
        row, column = divmod(index, bin_count)
        colors = ImageOps.colorize(Image.fromarray(intensity), "blue", "red", "white")
        tile = Image.blend(background, colors.resize(background.size, Image.Resampling.NEAREST), 0.6)
        corner = box[:2] + size * torch.tensor([column, row]) / bin_count
        draw = ImageDraw.Draw(tile)
        for region, line_width in ((box, 1), (torch.cat([corner, corner + size / bin_count]), 2)):
            draw.rectangle((scale_factor * (region - start.repeat(2))).tolist(), outline="black", width=line_width)
        draw.text((3, 1), f"{vote:+.1f}", "black", ImageFont.load_default(12), stroke_width=2, stroke_fill="white")
        grid.paste(tile, (column * (width + _GAP), row * (height + _GAP)))
    return grid

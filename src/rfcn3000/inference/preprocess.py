"""From images to the network's input."""

from typing import Any, NamedTuple

import torch
from PIL import Image

from rfcn3000.data.transforms import convert_to_batch, rescale_image
from rfcn3000.model.batching import get_image_sizes
from rfcn3000.model.boxes import clip_boxes
from rfcn3000.model.rfcn import RFCN
from rfcn3000.utils.geometry import Size, compute_fit_scale


class ScaledImage(NamedTuple):
    """An image or tile, and the scale at which to run the network on it."""

    image: Image.Image
    full_size: Size  # The size to which scale_factor applies. ``image`` is smaller if it was decoded reduced.
    scale_factor: float

    def to_tensor(self) -> torch.Tensor:
        """Return the resized uint8 pixels [3, H, W]."""
        return convert_to_batch(rescale_image(self.image, self.scale_factor, self.full_size))[0]


def prepare_image(model: RFCN, image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
    """Resize an image for the model. Returns pixels [1, 3, H, W] and their size [1, 2], on the model's device."""
    scale_factor = compute_fit_scale(image.size, model.config.image_size, model.config.largest_zoom)
    pixels = ScaledImage(image, image.size, scale_factor).to_tensor()
    return pixels[None].to(model.device), get_image_sizes([pixels]).to(model.device)


def parse_boxes(boxes: Any, image_size: Size, name: str) -> torch.Tensor:
    """Convert the argument ``name``, one box or several, to boxes [N, 4] that are clipped to the image."""
    width, height = image_size
    error = ValueError(f"{name} must be x1, y1, x2, y2 in the image's {width} x {height} pixels, got {boxes!r}.")
    try:
        rows = torch.stack([torch.as_tensor(row, dtype=torch.float32).cpu() for row in boxes])
    except (TypeError, ValueError, RuntimeError):
        raise error from None
    if rows.shape[-1] != 4 or rows.ndim > 2:
        raise error
    rows = clip_boxes(rows.view(-1, 4), torch.tensor(image_size))
    if not (rows[:, 2:] - rows[:, :2] > 1).all():  # Also rejects boxes normalized to 0..1.
        raise error
    return rows

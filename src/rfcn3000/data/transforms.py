"""Resizing of images and boxes, and conversion to tensors."""

import torch
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from rfcn3000.utils.geometry import Size, compute_scaled_size


def rescale_image(image: Image.Image, scale_factor: float, full_size: Size | None = None) -> Image.Image:
    """Resize by ``scale_factor``, which applies to ``full_size`` if the image was decoded at a reduced size."""
    size = compute_scaled_size(full_size or image.size, scale_factor)
    return image if size == image.size else image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)


def convert_to_batch(image: Image.Image) -> torch.Tensor:
    """Return uint8 pixels [1, 3, H, W]."""
    return pil_to_tensor(image)[None]


def compute_box_scale(source_size: Size, target_size: Size) -> torch.Tensor:
    """Return the factors [4] that map boxes from an image of ``source_size`` to its copy of ``target_size``."""
    return torch.tensor([target_size[0] / source_size[0], target_size[1] / source_size[1]] * 2)

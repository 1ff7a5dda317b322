"""A model and a dataset for the device checks, which need no download."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file

from rfcn3000 import checkpoint

CLASS_NAMES = ["ellipse", "rectangle", "triangle"]


def save_random_model(directory: Path) -> None:
    """Save the pretrained heads, and a seeded random backbone for them."""
    config, tensors, _ = checkpoint.read_model_file(checkpoint.PRETRAINED_DIRECTORY)
    torch.manual_seed(0)
    # With the default layer scale of 1e-6, the blocks would have no effect.
    weights = timm.create_model(config.backbone.architecture, ls_init_value=0.5).state_dict()
    save_file(weights, directory / "model.safetensors")
    config = replace(config, backbone=replace(config.backbone, fingerprint=checkpoint.hash_weights(weights)))
    checkpoint.save_model(checkpoint.build_model(config, tensors, directory), directory)


def generate_smooth_noise(width: int, height: int, rng: np.random.Generator, levels: int = 256) -> Image.Image:
    pixels = rng.integers(levels, size=(9, 12, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def write_dataset(directory: Path, image_count: int, side: int) -> Path:
    """Write a YOLO dataset of square JPEGs, each with a bright shape in every quadrant."""
    rng, half = np.random.default_rng(0), side // 2
    directory.mkdir()
    for index in range(image_count):
        image, rows = generate_smooth_noise(side, side, rng, levels=100), []
        draw = ImageDraw.Draw(image)
        for corner in ((0, 0), (half, 0), (0, half), (half, half)):
            label, size = rng.integers(3), rng.integers(half // 3, half * 3 // 4, 2)
            (x1, y1), color = corner + rng.integers(half - size), tuple(rng.integers(170, 256, 3).tolist())
            x2, y2 = x1 + size[0], y1 + size[1]
            points = [x1, y2, (x1 + x2) // 2, y1, x2, y2] if label == 2 else [x1, y1, x2, y2]
            (draw.ellipse, draw.rectangle, draw.polygon)[label](list(map(int, points)), color)
            rows.append(" ".join(map(str, [label, (x1 + x2) / 2 / side, (y1 + y2) / 2 / side, *size / side])))
        image.save(directory / f"{index}.jpg", quality=90)
        (directory / f"{index}.txt").write_text("\n".join(rows))
    (directory / "classes.txt").write_text("\n".join(CLASS_NAMES))
    return directory

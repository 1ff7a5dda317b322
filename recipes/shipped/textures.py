"""Synthetic images that contain no object."""

import numpy as np
from PIL import Image


def generate_texture(seed: int, max_side: int) -> Image.Image:
    """Return a flat color, waves, a lattice or filtered noise, at a random angle and scale, in two colors."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(max_side // 3, max_side + 1, 2)
    coordinates = np.mgrid[:height, :width]
    angle = rng.choice([0, np.pi / 2, *rng.uniform(0, np.pi, 3)])
    rotated = np.tensordot([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]], coordinates, 1)
    rotated += rng.choice([0, 0, 1]) * rng.uniform(2, 40) * np.sin(rotated[::-1] / rng.uniform(20, 150))
    period = 2 ** rng.uniform(2, 6.7)
    along, across = np.sin(2 * np.pi * rotated / period)
    frequencies = np.hypot(np.fft.fftfreq(height)[:, None] * 2 ** rng.uniform(-2, 2), np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(rng.normal(size=(height, width))) / (1 + (frequencies * period / 2) ** rng.uniform(1, 4))
    noise = np.fft.irfft2(spectrum, (height, width))
    field = [along, along, along + across, along * across, np.maximum(along, across), noise, noise, 0 * noise][seed % 8]
    if rng.random() < 0.4:
        field = 1.0 * (field > np.quantile(field, rng.uniform(0.15, 0.85)))
    field = (field - field.mean()) / (field.std() + 1e-6) + rng.choice([0, 0.1, 0.4]) * noise / noise.std()
    colors = rng.integers(0, 256, (2, rng.choice([1, 3]))) if rng.random() < 0.8 else rng.permutation([[0], [255]])
    pixels = colors[0] + (colors[1] - colors[0]) * (0.5 + rng.uniform(0.2, 0.6) * field).clip(0, 1)[..., None]
    return Image.fromarray(np.broadcast_to(pixels, (height, width, 3)).astype(np.uint8))

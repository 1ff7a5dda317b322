"""Pixels and in-memory encoders for the tests of image reading."""

import io

import numpy as np
import tifffile

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GRAY = PIXELS[..., 0]
GRAY_ALPHA = np.array([[[100, 0], [100, 255], [100, 128]]] * 2, np.uint8)
RGBA = GRAY_ALPHA[..., [0, 0, 0, 1]]


def encode_image(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def encode_tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()

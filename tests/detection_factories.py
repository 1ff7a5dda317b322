"""Synthetic images and detections for the tests of the writers."""

import numpy as np
from PIL import Image

from rfcn3000 import Detections

BOX = [10, 20, 40, 30]


def create_image(size=(100, 60)):
    """Return a black image that is white inside BOX."""
    image = Image.new("RGB", size)
    image.paste("white", BOX)
    return image


def create_detections(names=("cat",), source=None, image=None, **fields):
    count = len(names)
    boxes, scores = np.tile(np.float32(BOX), (count, 1)), np.full(count, 0.5, np.float32)
    class_ids, image = np.arange(count) + 700, image or create_image()
    return Detections(
        boxes, scores, class_ids, np.array(names, str), 0 * class_ids, scores, image, source and str(source), **fields
    )

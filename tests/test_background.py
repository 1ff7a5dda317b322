"""Background images and crowds in training."""

import numpy as np
import torch
from PIL import Image

from rfcn3000 import Detector
from rfcn3000.model.matcher import compute_background_weights
from rfcn3000.model.targets import Targets


def test_training_on_background_images_lowers_their_scores(sample_images, tmp_path):
    """The control run has the same images, each marked as one crowd, which makes it contribute no loss."""
    cat, *backgrounds = (
        Image.open(sample_images / name).resize((96, 96)) for name in ("chelsea.png", "astronaut.png", "coffee.png")
    )
    background_targets = {
        "background": {"boxes": [], "labels": []},
        "control": {"boxes": [[0, 0, 96, 96]], "labels": [0], "iscrowd": [1]},
    }
    max_scores = {}
    for name, target in background_targets.items():
        items = [(cat, {"boxes": [[2, 2, 84, 94]], "labels": [0]}), *((image, target) for image in backgrounds)]
        detector = Detector()
        # With this batch size, whole batches have no object.
        detector.train(items, tmp_path / name, epochs=7, classes=["thing"], image_size=96, batch_size=1, rate=1e-3)
        detections = [detector.predict(image, confidence=0) for image in (cat, *backgrounds)]
        max_scores[name] = np.array([result.confidence.max(initial=0) for result in detections])

    cat_score, background_score = max_scores["background"][0], max_scores["background"][1:].mean()
    assert background_score < 0.5 * max_scores["control"][1:].mean()
    assert background_score < 0.5 * cat_score


def test_crowd_is_neither_an_object_nor_background():
    boxes = torch.tensor([[0.0, 0, 20, 20], [30, 0, 60, 30]])
    targets = Targets.from_boxes((64, 32), boxes, torch.tensor([0, 1]), torch.tensor([False, True]))
    assert (targets.boxes.tolist(), targets.labels.tolist()) == ([[0, 0, 20, 20]], [0])
    rois = torch.tensor([[[0.0, 0, 20, 20], [40, 5, 50, 15], [21, 21, 29, 29]]])
    assert compute_background_weights(rois, Targets.collate([targets])).tolist() == [[1, 0, 1]]
    assert compute_background_weights(rois[:, 1:2] - 4, Targets.collate([targets.crop(4, 4, 64, 32)])).tolist() == [[0]]

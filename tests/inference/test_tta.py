"""Test-time augmentation (``accurate=True``), and inference at several scales."""

import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.ops import box_iou

from rfcn3000 import Detector
from rfcn3000.cli import main
from rfcn3000.inference import tta
from rfcn3000.inference.preprocess import ScaledImage
from rfcn3000.model.postprocess import RoiPredictions


@pytest.fixture
def small_image(sample_images):
    return Image.open(sample_images / "coffee.png").reduce(3)


def create_regions(boxes, objectness, probabilities):
    """Return a batch of one, with two classes."""
    probabilities = torch.as_tensor(probabilities)[None]
    return RoiPredictions(torch.as_tensor(boxes)[None], torch.as_tensor(objectness)[None], *[probabilities] * 3)


def test_fuse_tta_predictions_weights_by_objectness_and_penalizes_unmatched_box():
    first = create_regions([[200.0, 0, 300, 100], [0, 0, 100, 100]], [0.9, 0.6], [[1.0, 0], [1, 0]])
    second = create_regions([[0.0, 0, 100, 120]], [0.4], [[0.0, 1]])
    expected = create_regions([[0.0, 0, 100, 108], [200, 0, 300, 100]], [0.5, 0.45], [[0.6, 0.4], [1, 0]])
    torch.testing.assert_close(tta.fuse_tta_predictions([first, second], 0), expected)
    assert tta.fuse_tta_predictions([first, second], 0.48).boxes.shape == (1, 1, 4)


@given(counts=st.lists(st.integers(0, 6), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_fuse_tta_predictions_with_padding_returns_sorted_probabilities(counts, seed):
    torch.manual_seed(seed)
    all_regions = []
    for count in counts:
        corners, is_valid = 30 * torch.rand(6, 2), torch.arange(6) < count
        boxes = torch.cat([corners, corners + 50], 1) * is_valid[:, None]
        all_regions.append(create_regions(boxes, torch.rand(6) * is_valid, corners.softmax(1)))
    fused = tta.fuse_tta_predictions(all_regions, 0)
    probabilities = fused.class_probabilities[fused.objectness > 0]
    assert (len(probabilities) > 0) == any(counts)
    assert (fused.objectness.diff() <= 0).all()
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(probabilities)))


@torch.no_grad()
def test_tta_predictor_with_horizontal_flip_flips_boxes_back(detector, small_image, monkeypatch):
    def predict_boxes(image, flip):
        monkeypatch.setattr(tta, "_AUGMENTATIONS", [(1, flip)])
        model, scaled = detector.model, ScaledImage(image, image.size, 1)
        return tta.create_tta_predictor(model, model.class_scorer, scaled, 100)(0, 0.1).boxes[0]

    x1, y1, x2, y2 = predict_boxes(ImageOps.mirror(small_image), flip=False).T
    expected = torch.stack([small_image.width - x2, y1, small_image.width - x1, y2], 1)
    torch.testing.assert_close(predict_boxes(small_image, flip=True), expected)


@pytest.mark.parametrize("options", [{"accurate": True}, {"image_size": [160, 224]}, {"tile_size": 160}])
def test_predict_with_merged_inputs_detects_cup_once_and_threshold_only_truncates(detector, small_image, options):
    detector.set_classes("coco")
    unfiltered, detections = (detector.predict(small_image, confidence, **options) for confidence in (0, 0.2))
    cups = torch.tensor(detections.xyxy[detections.class_name == "cup"])
    assert (box_iou(cups, torch.tensor([[170, 18, 410, 305]]) / 3) > 0.5).sum() == 1
    for name in ("xyxy", "confidence", "runner_up_id"):
        np.testing.assert_allclose(getattr(detections, name), getattr(unfiltered[: len(detections)], name), atol=1e-3)
    assert unfiltered.confidence[len(detections)] < 0.2


@pytest.mark.parametrize("size", [(1, 1), (2, 150)])
def test_predict_with_all_options_on_blank_image_returns_nothing(detector, size):
    detections = detector.predict(Image.new("RGB", size), image_size=[32, 64], accurate=True, tile_size=64)
    assert (detections.xyxy.shape, detections.runner_up_name.shape) == ((0, 4), (0, 3))


def test_evaluate_of_fine_tuned_model_with_tta_or_tiles_keeps_accuracy(detector, shapes_dataset, tmp_path, capsys):
    copy.copy(detector).train(shapes_dataset, tmp_path, epochs=4, image_size=128)
    all_metrics = []
    for options in ([], ["--accurate"], ["--tile-size", "96"]):
        capsys.readouterr()
        assert main(["evaluate", str(shapes_dataset), "--model", str(tmp_path), "--json", *options]) == 0
        all_metrics.append(json.loads(capsys.readouterr().out))
    assert all_metrics[0] not in all_metrics[1:]
    assert min(metrics["ap50"] for metrics in all_metrics) > 0.8 * all_metrics[0]["ap50"] > 0.2


def test_predict_of_preset_with_all_options_returns_padded_alternatives(small_image):
    detector = Detector.from_preset("rfcn", ["a", "b"], resnet="resnet18")
    detections = detector.predict(small_image.reduce(2), 0, 5, 64, accurate=True, tile_size=80)
    assert len(detections) == 5
    np.testing.assert_array_equal(detections.runner_up_id, np.c_[1 - detections.class_id, [[-1, -1]] * 5])

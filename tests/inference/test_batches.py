"""Batched and fixed-shape inference, which CUDA uses, against single-image inference on the CPU."""

import numpy as np
import pytest
import torch
from PIL import Image

from rfcn3000 import Detector
from rfcn3000.inference import predictor
from rfcn3000.model import postprocess

CASES = [
    (None, {"confidence": 0.1}),
    ("coco", {"confidence": 0.02, "max_detections": 7, "runner_ups": 0, "iou_threshold": 0.2, "embeddings": True}),
    (["person", "alley cat", "tabby", "spoon"], {"confidence": 0.01, "tile_size": 128}),
]


@pytest.fixture(scope="module")
def images(sample_images):
    """The first three have different sizes, which all pad to 160 x 128."""
    sizes = {"astronaut.png": (130, 128), "chelsea.png": (160, 100), "coffee.png": (150, 110)}
    return [*(Image.open(sample_images / name).resize(size) for name, size in sizes.items()), Image.new("RGB", (9, 5))]


def assert_same_detections(all_actual, all_expected):
    assert sum(map(len, all_expected)) >= 3
    for actual, expected in zip(all_actual, all_expected, strict=True):
        assert actual.class_id.tolist() == expected.class_id.tolist()
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.1)
        for field in ("confidence", "objectness", "runner_up_confidence"):
            np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), atol=2e-3)
        assert actual.runner_up_id[:, :1].tolist() == expected.runner_up_id[:, :1].tolist()


@pytest.mark.parametrize("is_fixed_shape", [True, False])
@pytest.mark.parametrize(("classes", "options"), CASES)
def test_batch_of_different_sizes_matches_single_images(
    float32_detector, images, monkeypatch, classes, options, is_fixed_shape
):
    float32_detector.set_classes(classes)
    expected = [float32_detector.predict(image, **options) for image in images]
    trim_padding, shapes = postprocess._trim_padding, []

    def record_shape(scores, indices, threshold):
        shapes.append(scores.shape)
        return (scores, indices) if is_fixed_shape else trim_padding(scores, indices, threshold)

    monkeypatch.setattr(postprocess, "_trim_padding", record_shape)
    monkeypatch.setattr(predictor, "_predict_scaled_images", predictor._predict_in_batches)  # The CPU never batches.
    assert_same_detections(float32_detector.stream(images, batch_size=4, **options), expected)
    batch_sizes, region_counts = zip(*shapes, strict=True)
    assert max(batch_sizes) > 1
    assert (set(region_counts) == {float32_detector.model.config.proposals}) == is_fixed_shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")
@pytest.mark.parametrize(("classes", "options"), [*CASES, ("coco", {"confidence": 0.1, "accurate": True})])
def test_cuda_with_and_without_graph_replay_matches_cpu(float32_detector, images, monkeypatch, classes, options):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    cuda_detector = Detector(device="cuda", precision="float32")
    for detector in (float32_detector, cuda_detector):
        detector.set_classes(classes)
    expected = [float32_detector.predict(image, **options) for image in images]
    for step in (1, 1, -1):  # The second call captures the graphs, and the third replays them on other inputs.
        assert_same_detections(cuda_detector.stream(images[::step], batch_size=4, **options), expected[::step])

"""Compare inference on a GPU with the CPU, and time it. gpu_check.sh runs this."""

import argparse
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.ps_roi import generate_rois
from benchmarks.timing import time_interleaved
from rfcn3000 import Detections, Detector
from scripts.synthetic import generate_smooth_noise, save_random_model

TIMED_IMAGE_COUNT, BATCH_SIZE = 256, 32


@torch.inference_mode()
def check_head_outputs(actual: Detector, expected: Detector) -> None:
    """Compare each branch on fixed RoIs, so that near-ties in NMS cannot change what is compared."""
    pixels, rois = torch.randint(256, (1, 3, 384, 512), dtype=torch.uint8), generate_rois(300, 24, 32)[None, :, 1:]
    results = []
    for model in (actual.model, expected.model):
        boxes, sizes = rois.to(model.device), torch.tensor([[512.0, 384]], device=model.device)
        outputs = model.heads(model.backbone(pixels.to(model.device)), sizes, 0, boxes)
        class_logits = model.heads.classify_regions(outputs, boxes)[1]
        results.append([outputs.rpn.logits, outputs.roi_logits, outputs.boxes, class_logits])
    torch.testing.assert_close(*results, atol=2e-2, rtol=1e-2, check_device=False)


@torch.inference_mode()
def check_backbone_precision(actual: Detector, expected: Detector) -> None:
    pixels = torch.randint(256, (1, 3, 384, 512), dtype=torch.uint8)
    for level, expected_level in zip(*(d.model.backbone(pixels.to(d.device)) for d in (actual, expected)), strict=True):
        assert (level.cpu() - expected_level).norm() < 0.1 * expected_level.norm()


def assert_similar(actual: Sequence[Detections], expected: Sequence[Detections]) -> None:
    """Require 90% of each image's boxes to match, since near-ties may change a few."""
    for first, second in zip(actual, expected, strict=True):
        is_match = (np.abs(first.xyxy[:, None] - second.xyxy).max(2) < 1) & (first.class_id[:, None] == second.class_id)
        is_match &= np.isclose(first.confidence[:, None], second.confidence, rtol=0.05, atol=0)
        assert is_match.any(0).sum() >= 0.9 * max(len(first), len(second), 1)


def check_detections(actual: Detector, expected: Detector, images: Sequence[np.ndarray]) -> None:
    """Check single images, batches, threads and TTA. A padded size that occurs three times replays a CUDA graph."""
    detections = [expected.predict(image, 0) for image in images]
    with ThreadPoolExecutor(4) as threads:  # First, so that graphs are captured while other threads call the detector.
        assert_similar(list(threads.map(lambda image: actual.predict(image, 0), images)), detections)
    for batch_size in (1, 4):
        assert_similar(list(actual.stream(images, 0, batch_size=batch_size, progress=False)), detections)
    assert_similar(*([detector.predict(images[0], 0, accurate=True)] for detector in (actual, expected)))


def time_inference(detector: Detector, rng: np.random.Generator) -> None:
    """With no threshold, each image gets 100 boxes, whatever the random backbone outputs."""
    images = [np.array(generate_smooth_noise(512, 384, rng)) for _ in range(TIMED_IMAGE_COUNT)]
    functions = {
        "predict": lambda: [detector.predict(image, 0) for image in images],
        f"stream, batch_size={BATCH_SIZE}": lambda: list(
            detector.stream(images, 0, batch_size=BATCH_SIZE, progress=False)
        ),
    }
    for name, milliseconds in zip(
        functions, time_interleaved(list(functions.values()), detector.device, 3), strict=True
    ):
        print(f"{name}: {1000 * len(images) / milliseconds:.0f} images of 384 x 512 per second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    device, rng = parser.parse_args().device, np.random.default_rng(0)
    if device.type == "cpu":
        parser.error("device must not be the CPU, which is the reference")
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as directory:
        save_random_model(Path(directory))
        reference, exact = (Detector(directory, d, backbone=directory, precision="float32") for d in ("cpu", device))
        default = Detector(directory, device, backbone=directory)
    images = [np.array(generate_smooth_noise(width - 3 * i, 200 + i, rng)) for i in range(8) for width in (320, 256)]
    check_head_outputs(exact, reference)
    check_detections(exact, reference, images)
    check_backbone_precision(default, reference)
    print(f"The model on {device} agrees with the CPU.")
    time_inference(default, rng)


if __name__ == "__main__":
    main()

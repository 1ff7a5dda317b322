"""Check training on a GPU, and time it. gpu_check.sh runs this."""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch

from rfcn3000 import Detector, TrainingEvent
from rfcn3000.training.trainer import Trainer
from scripts.synthetic import save_random_model, write_dataset

IMAGE_COUNT, BATCH_SIZE, EPOCHS, MIN_AP50 = 1000, 32, 10, 0.8


def check_losses(actual: Detector, expected: Detector) -> None:
    """Compare the RPN's losses, which involve no sampling, and their gradients."""
    images = [torch.rand(3, 200, 256), torch.rand(3, 224, 180)]
    targets = [{"boxes": [[20, 30, 120, 150], [100, 40, 170, 90]], "labels": [0, 1]}, {"boxes": [], "labels": []}]
    results = []
    for model in (actual.model, expected.model):
        losses = model.compute_losses(images, targets)
        values = torch.stack([losses["rpn_score"], losses["rpn_box"]])
        results.append((values, torch.autograd.grad(values.sum(), model.heads.locator.rpn.predictors[0].weight)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0.02, check_device=False)


def train_and_time(detector: Detector, data: Path, output: Path) -> None:
    """Run ``train`` with a trained backbone. After the first step, a synchronization inside a step is an error."""
    run_step, event_times = Trainer.run_step, {}

    def run_step_without_synchronization(trainer: Trainer, batch: object) -> None:
        torch.cuda.set_sync_debug_mode("error" if trainer.state.step else "default")
        run_step(trainer, batch)
        torch.cuda.set_sync_debug_mode("default")

    def record_time(event: TrainingEvent) -> None:
        event_times[event.step] = time.perf_counter(), bool(event.metrics)

    start_time = time.perf_counter()
    with mock.patch.object(Trainer, "run_step", run_step_without_synchronization):
        options = {
            "image_size": 512,
            "batch_size": BATCH_SIZE,
            "train_backbone": True,
            "mosaic": 0.3,
            "copy_paste": 0.3,
        }
        result = detector.train(data, output, EPOCHS, scale_jitter=1, callbacks=[record_time], **options)
    total_seconds = time.perf_counter() - start_time
    assert result.ap50 is not None
    assert result.ap50 > MIN_AP50, result

    events = list(event_times.items())[len(event_times) // 10 :]
    intervals = [(b - a, end - start) for (a, (start, _)), (b, (end, validated)) in pairwise(events) if not validated]
    step_count, seconds = map(sum, zip(*intervals, strict=True))
    print(f"train: AP50 {result.ap50:.3f} after {result.history[-1]['step']} steps, in {total_seconds:.0f} s in total")
    print(
        f"train: {BATCH_SIZE * step_count / seconds:.0f} images of 512 x 512 per second with the backbone training, "
        f"batch_size={BATCH_SIZE}, excluding validation and the first 10% of the steps"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device, help="a CUDA device")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory)
        save_random_model(path)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            check_losses(*(Detector(path, d, backbone=path, precision="float32") for d in (device, "cpu")))
        print(f"The losses on {device} agree with the CPU.")
        detector = Detector(path, device, backbone=path)
        train_and_time(detector, write_dataset(path / "data", IMAGE_COUNT, 512), path / "run")
        detector.add_class("my shape", path / "data/0.jpg")
        assert detector.classes[-1] == "my shape"


if __name__ == "__main__":
    main()

"""Time ps_roi_vote against torchvision's ps_roi_pool followed by a mean: python -m benchmarks.ps_roi"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch
import torchvision

from benchmarks.timing import time_interleaved
from rfcn3000 import ops

OUTPUT_SIZE, STRIDE = 7, 16
CLASS_COUNTS, FEATURE_SIZES, ROI_COUNTS = (2, 21, 101), ((24, 32), (38, 63)), (100, 300, 2000)


def generate_rois(roi_count: int, height: int, width: int) -> torch.Tensor:
    """Generate random RoIs inside one image, with sides log-uniform between 32 pixels and the image size.

    Args:
        roi_count: The number of RoIs.
        height: The height of the feature map, at stride ``STRIDE``.
        width: The width of the feature map.

    Returns:
        [roi_count, 5] rows of (0, x1, y1, x2, y2) in image pixels.
    """
    image_size = torch.tensor([width, height]) * STRIDE
    roi_sizes = 32 * (image_size / 32) ** torch.rand(roi_count, 2)
    top_left = torch.rand(roi_count, 2) * (image_size - roi_sizes)
    return torch.cat([torch.zeros(roi_count, 1), top_left, top_left + roi_sizes], dim=1)


def _time_both_ops(features: torch.Tensor, rois: torch.Tensor, min_seconds: float) -> list[float]:
    """Return milliseconds for torchvision and for rfcn3000, including the backward pass if ``features`` requires it."""

    def add_backward(forward: Callable[[], torch.Tensor]) -> Callable[[], object]:
        return (lambda: torch.autograd.grad(forward().sum(), features)) if features.requires_grad else forward

    run_torchvision = add_backward(
        lambda: torchvision.ops.ps_roi_pool(features, rois, OUTPUT_SIZE, 1 / STRIDE).mean((2, 3))
    )
    run_rfcn3000 = add_backward(lambda: ops.ps_roi_vote(features, rois, OUTPUT_SIZE, 1 / STRIDE))
    return time_interleaved([run_torchvision, run_rfcn3000], features.device, min_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--backward", action="store_true", help="time the forward and backward passes together")
    parser.add_argument("--seconds", type=float, default=0.5, help="minimum measurement time per shape")
    arguments = parser.parse_args()
    memory_format = torch.channels_last if arguments.channels_last else torch.contiguous_format
    torch.manual_seed(0)

    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads\n")
    print("| Channels | Size | RoIs | torchvision, ms | ps_roi_vote, ms | Ratio |\n" + "| --- " * 6 + "|")
    speedups = []
    for class_count, (height, width), roi_count in itertools.product(CLASS_COUNTS, FEATURE_SIZES, ROI_COUNTS):
        features = torch.randn(1, class_count * OUTPUT_SIZE**2, height, width)
        features = features.to(arguments.device, memory_format=memory_format).requires_grad_(arguments.backward)
        rois = generate_rois(roi_count, height, width).to(arguments.device)
        torchvision_ms, rfcn3000_ms = _time_both_ops(features, rois, arguments.seconds)
        speedups.append(torchvision_ms / rfcn3000_ms)
        shape_columns = f"{class_count} x {OUTPUT_SIZE**2} | {height} x {width} | {roi_count}"
        print(f"| {shape_columns} | {torchvision_ms:.2f} | {rfcn3000_ms:.3f} | {speedups[-1]:.1f} |")
    print(
        f"\nGeometric mean {statistics.geometric_mean(speedups):.1f}, min {min(speedups):.1f}, max {max(speedups):.1f}"
    )


if __name__ == "__main__":
    main()

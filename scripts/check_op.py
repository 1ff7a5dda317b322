"""Check a device's compiled op against the reference, using only torch. gpu_check.sh runs this."""

import argparse
import itertools
import math

import torch

from rfcn3000 import ops
from rfcn3000.ops import reference
from rfcn3000.ops.nms import nms_from_matrix, nms_top_k

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
SIZES_AND_COUNTS = (1, 60), (7, 60), (17, 9), (3, 0)  # (output_size, RoI count)
# Inverted, outside the image, very large, and non-finite.
DEGENERATE_ROIS = [[0, 9, 9, 3, 3], [1, -50, -50, -9, -9], [0, -1e30, 0, 1e30, 9], [1, math.nan, 0, 9, math.inf]]


def create_inputs(output_size: int, roi_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return random features for 2 images and 5 classes, and the degenerate RoIs followed by random ones."""
    corners = (torch.rand(roi_count, 2, 2) * 110 - 10).sort(1).values.flatten(1)
    rois = torch.cat([torch.randint(2, (roi_count, 1)), corners], dim=1)
    return torch.randn(2, 5 * output_size**2, 19, 23), torch.cat([rois, torch.tensor(DEGENERATE_ROIS)]).flip(0)


def check_values_and_gradients(device: torch.device) -> None:
    """Compare the op on ``device`` with the CPU reference, for every dtype, memory format and mode."""
    memory_formats = (torch.contiguous_format, torch.channels_last)
    cases = itertools.product(TOLERANCES, memory_formats, ("cells", "area"), (False, True), SIZES_AND_COUNTS)
    for dtype, memory_format, bins, vote, (output_size, roi_count) in cases:
        features, rois = create_inputs(output_size, roi_count)
        features, rois = features.to(dtype).requires_grad_(), rois[:roi_count]
        expected = reference.pool_rois(features, rois, output_size, output_size, 0.25, bins == "area", vote)
        device_features = features.detach().to(device, memory_format=memory_format).requires_grad_()
        actual = (ops.ps_roi_vote if vote else ops.ps_roi_pool)(
            device_features, rois.to(device), output_size, 0.25, bins
        )
        grad = torch.randn_like(expected)
        expected.backward(grad)
        actual.backward(grad.to(device))
        tolerances = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype], "check_device": False}
        torch.testing.assert_close((actual, device_features.grad), (expected, features.grad), **tolerances)


def check_nms(device: torch.device) -> None:
    """Compare both NMS kernels with the CPU. Integer corners give exact IoUs, duplicates and empty boxes."""
    for count, density in itertools.product((0, 1, 32, 33, 300, 1200), (0.002, 0.3)):
        matrix = (torch.rand(3, count, count) < density).triu(1)
        assert torch.equal(nms_from_matrix(matrix.to(device)).cpu(), nms_from_matrix(matrix))
    for count, iou_threshold, max_count in itertools.product((0, 1, 33, 1200), (0.3, 0.8), (0, 5, 300)):
        boxes = torch.randint(30, (3, count, 4)).float()
        boxes[..., 2:] += boxes[..., :2]
        actual, expected = (nms_top_k(x, iou_threshold, max_count).cpu() for x in (boxes.to(device), boxes))
        assert torch.equal(actual, expected)


def check_cuda_behavior(device: torch.device, use_graph: bool) -> None:
    """Check the use of the current stream, CUDA graph capture, and the NaN output for an invalid batch index."""
    features, rois = (tensor.to(device) for tensor in create_inputs(7, 60))
    expected = ops.ps_roi_vote(features, rois, 7, 0.25)
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        delayed_features = torch.zeros_like(features)
        torch.cuda._sleep(10**8)  # A kernel on any other stream would now read zeros.
        actual = ops.ps_roi_vote(delayed_features.copy_(features), rois, 7, 0.25)
    side_stream.synchronize()
    torch.testing.assert_close(actual, expected)

    if use_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            actual = ops.ps_roi_vote(features, rois, 7, 0.25)
        features *= 2
        graph.replay()
        torch.testing.assert_close(actual, 2 * expected)

    rois[0, 0] = 2
    assert ops.ps_roi_vote(features, rois, 7, 0.25).isnan().any(1).nonzero().tolist() == [[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("--no-graph", action="store_true", help="skip CUDA graphs, which need torch's allocator")
    arguments = parser.parse_args()
    if not ops.is_compiled(arguments.device):
        raise SystemExit(f"The op was not compiled for {arguments.device}.")
    torch.manual_seed(0)
    check_values_and_gradients(arguments.device)
    if arguments.device.type == "cuda":
        check_nms(arguments.device)
        check_cuda_behavior(arguments.device, not arguments.no_graph)
    print(f"The op agrees with the reference on {arguments.device}.")


if __name__ == "__main__":
    main()

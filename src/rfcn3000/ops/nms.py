"""Batched greedy non-maximum suppression (NMS) with fixed output shapes. On CUDA it never synchronizes."""

import torch
from torch.nn import functional as F
from torchvision.ops import nms

from rfcn3000.ops import library


def nms_top_k(boxes: torch.Tensor, iou_threshold: float, max_count: int) -> torch.Tensor:
    """Run greedy NMS by IoU, and stop once ``max_count`` boxes are kept.

    Args:
        boxes: Float32 [B, N, 4], sorted by descending score. A box with no area is padding, and is never kept.
        iou_threshold: A box is suppressed if its IoU with a kept box exceeds this.
        max_count: The number of indices to return for each image.

    Returns:
        The indices [B, max_count] of the kept boxes in ascending order, padded with -1.
    """
    if boxes.device.type in library.compiled_for or torch.compiler.is_exporting():
        indices: torch.Tensor = library.nms_top_k(boxes.contiguous(), iou_threshold, max_count)
        return indices
    rows = []
    for image_boxes in boxes:
        kept = nms(image_boxes, -torch.arange(boxes.shape[1], device=boxes.device).float(), iou_threshold)
        kept = kept[(image_boxes[kept, 2:] > image_boxes[kept, :2]).all(1)]
        rows.append(F.pad(kept, (0, max_count), value=-1)[torch.arange(max_count, device=boxes.device)])
    return torch.stack(rows)


# A custom op, because torch.export cannot trace a data-dependent loop. CUDA has a kernel for it.
@torch.library.custom_op("rfcn3000::nms_from_matrix", mutates_args=())
def nms_from_matrix(suppression_matrix: torch.Tensor) -> torch.Tensor:
    """Run greedy NMS on boxes sorted by descending score, with any pairwise criterion.

    Args:
        suppression_matrix: Boolean [B, N, N], strictly upper triangular. (i, j) is true if box i suppresses box j.

    Returns:
        Boolean keep mask [B, N].
    """
    matrix = suppression_matrix.float()
    keep = matrix.new_ones(matrix.shape[0], 1, matrix.shape[2])
    while True:  # Fixed-point iteration. Each pass resolves at least one more box, and a few usually resolve all.
        previous, keep = keep, (keep @ matrix == 0).float()
        if torch.equal(keep, previous):
            return keep[:, 0].bool()


@nms_from_matrix.register_fake
def _create_fake_mask(suppression_matrix: torch.Tensor) -> torch.Tensor:
    return suppression_matrix.new_empty(suppression_matrix.shape[:2])

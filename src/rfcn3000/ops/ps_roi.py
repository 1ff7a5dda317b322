"""The public PSRoI ops: validate the arguments, then dispatch to the compiled kernels or the reference."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch.nn import functional as F

from rfcn3000.ops import library, reference

Bins = Literal["cells", "area"]
Boxes = torch.Tensor | Sequence[torch.Tensor]
OutputSize = int | tuple[int, int]


def ps_roi_pool(
    input: torch.Tensor, boxes: Boxes, output_size: OutputSize, spatial_scale: float = 1.0, bins: Bins = "cells"
) -> torch.Tensor:
    """Divide each box into P x P bins, and average each bin over its position-sensitive score map.

    Args:
        input: Score maps [B, D * P * P, H, W]. Bin (i, j) of class d reads channel (d * P + i) * P + j.
        boxes: [R, 5] rows of (batch index, x1, y1, x2, y2), or one [R_b, 4] tensor per image.
        output_size: P, or (rows, columns).
        spatial_scale: The factor from box coordinates to ``input`` coordinates, such as 1 / 16.
        bins: "cells" rounds bin edges outward to whole pixels of ``input``, as R-FCN does. "area" weights each
            pixel by its overlap with the bin.

    Returns:
        [R, D, P, P] in the dtype of ``input``. An empty bin gives 0, as does a box with a non-finite coordinate.
        Only ``input`` receives gradients.
    """
    return _dispatch_pooling(input, boxes, output_size, spatial_scale, bins, vote=False)


def ps_roi_vote(
    input: torch.Tensor, boxes: Boxes, output_size: OutputSize, spatial_scale: float = 1.0, bins: Bins = "cells"
) -> torch.Tensor:
    """Compute ``ps_roi_pool(...).mean((2, 3))`` in one fused pass that does not store the bins.

    Args:
        input: Score maps [B, D * P * P, H, W].
        boxes: [R, 5] rows of (batch index, x1, y1, x2, y2), or one [R_b, 4] tensor per image.
        output_size: P, or (rows, columns).
        spatial_scale: The factor from box coordinates to ``input`` coordinates, such as 1 / 16.
        bins: "cells" or "area", as in ``ps_roi_pool``.

    Returns:
        [R, D] in the dtype of ``input``.
    """
    return _dispatch_pooling(input, boxes, output_size, spatial_scale, bins, vote=True)


def _dispatch_pooling(
    features: torch.Tensor, boxes: Boxes, output_size: OutputSize, spatial_scale: float, bins: Bins, vote: bool
) -> torch.Tensor:
    bin_rows, bin_columns = output_size if isinstance(output_size, (tuple, list)) else (output_size, output_size)
    if bins not in ("cells", "area"):
        raise ValueError(f"bins must be 'cells' or 'area', got {bins!r}.")
    if features.ndim != 4 or not features.is_floating_point():
        raise ValueError(f"input must be floating-point [B, C, H, W], got {features.dtype} {list(features.shape)}.")
    if bin_rows < 1 or bin_columns < 1 or features.shape[1] % (bin_rows * bin_columns):
        raise ValueError(
            f"output_size must be positive, and its {bin_rows} x {bin_columns} bins must divide "
            f"the input's {features.shape[1]} channels."
        )
    if not 0 < spatial_scale < math.inf:
        raise ValueError(f"spatial_scale must be positive and finite, got {spatial_scale}.")
    rois, device = _convert_to_rois(boxes), features.device
    if rois.device != device:
        raise ValueError(f"input is on {device}, but boxes are on {rois.device}.")

    if device.type in library.compiled_for or torch.compiler.is_exporting():
        op = library.pool if features.requires_grad else library.pool_no_grad
        pooled: torch.Tensor = op(features, rois, bin_rows, bin_columns, spatial_scale, bins == "area", vote)
        return pooled
    library.warn_once_of_reference(device)
    return reference.pool_rois(features, rois, bin_rows, bin_columns, spatial_scale, bins == "area", vote)


def _convert_to_rois(boxes: Boxes) -> torch.Tensor:
    """Return contiguous RoIs [R, 5] in float32 or float64."""
    if not isinstance(boxes, torch.Tensor):
        if not boxes or any(image_boxes.ndim != 2 or image_boxes.shape[1] != 4 for image_boxes in boxes):
            shapes = [list(image_boxes.shape) for image_boxes in boxes]
            raise ValueError(f"A list of boxes must have one [R, 4] tensor per image, got {shapes}.")
        boxes = torch.cat(
            [F.pad(_upcast_boxes(image_boxes), (1, 0), value=index) for index, image_boxes in enumerate(boxes)]
        )
    if boxes.ndim != 2 or boxes.shape[1] != 5:
        raise ValueError(f"boxes must be [R, 5] rows of (batch index, x1, y1, x2, y2), got {list(boxes.shape)}.")
    return _upcast_boxes(boxes.detach() if boxes.requires_grad else boxes).contiguous()


def _upcast_boxes(boxes: torch.Tensor) -> torch.Tensor:
    """Half precision cannot represent large pixel coordinates exactly."""
    return boxes if boxes.dtype in (torch.float32, torch.float64) else boxes.float()

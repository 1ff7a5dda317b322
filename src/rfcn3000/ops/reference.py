"""PSRoI pooling in pure torch, for devices without compiled kernels and for ONNX export.

The mean of a bin is (row weights) x score map x (column weights). The product includes every pixel, most with weight 0,
so a NaN or infinity propagates to all bins of its score map. The kernels confine it to the bins that contain it.
"""

import torch

_MAX_COORDINATE = 2.0**40  # Equal to kMaxCoordinate in csrc/bins.h.
_MAX_INTERMEDIATE_ELEMENTS = 2**24


def pool_rois(
    features: torch.Tensor,
    rois: torch.Tensor,
    bin_rows: int,
    bin_columns: int,
    spatial_scale: float,
    area: bool,
    vote: bool,
) -> torch.Tensor:
    """Run PSRoI pooling, with the signature of the compiled op.

    Args:
        features: Score maps [B, D * bin_rows * bin_columns, H, W].
        rois: [R, 5] rows of (batch index, x1, y1, x2, y2).
        bin_rows: The number of bins along y.
        bin_columns: The number of bins along x.
        spatial_scale: The factor from RoI coordinates to ``features`` coordinates.
        area: Whether to weight pixels by overlap, instead of rounding bin edges outward.
        vote: Whether to average the bins of each RoI.

    Returns:
        [R, D] if ``vote``, else [R, D, bin_rows, bin_columns], in the dtype of ``features``.
    """
    batch_size, channel_count, height, width = features.shape
    rois = rois.cpu()  # Some devices do not support float64.
    batch_indices = rois[:, 0]
    is_invalid = ~torch.isin(batch_indices, torch.arange(batch_size, dtype=rois.dtype))
    if is_invalid.any():
        index = int(is_invalid.nonzero()[0])
        raise RuntimeError(
            f"Box {index} has the batch index {batch_indices[index]:g}, but the input's batch size is {batch_size}."
        )

    dtype, device = torch.promote_types(features.dtype, torch.float32), features.device
    score_maps = features.to(dtype).unflatten(1, (channel_count // (bin_rows * bin_columns), bin_rows, bin_columns))
    row_weights = compute_bin_weights(rois[:, 2::2], spatial_scale, bin_rows, height, area).to(dtype).to(device)
    column_weights = compute_bin_weights(rois[:, 1::2], spatial_scale, bin_columns, width, area).to(dtype).to(device)
    pooled = score_maps.new_zeros(len(rois), *score_maps.shape[1:4])
    chunk_size = _MAX_INTERMEDIATE_ELEMENTS // max(channel_count * height, 1) + 1
    with torch.autocast(device.type, enabled=False):
        for batch_index in range(batch_size):
            for indices in (batch_indices == batch_index).nonzero()[:, 0].split(chunk_size):
                pooled[indices] = compute_bin_means(
                    score_maps[batch_index], row_weights[indices], column_weights[indices]
                )
    return (pooled.mean((2, 3)) if vote else pooled).to(features.dtype)


def compute_bin_means(
    score_maps: torch.Tensor, row_weights: torch.Tensor, column_weights: torch.Tensor
) -> torch.Tensor:
    """Pool the score maps of one image. All arguments and the result may also have a leading batch dimension.

    Args:
        score_maps: [D, bin_rows, bin_columns, H, W].
        row_weights: [R, bin_rows, H], from ``compute_bin_weights``.
        column_weights: [R, bin_columns, W], from ``compute_bin_weights``.

    Returns:
        [R, D, bin_rows, bin_columns].
    """
    # Reduce over x to [bin_columns, R, D * bin_rows * H], then over y.
    row_means = column_weights.transpose(-3, -2) @ score_maps.movedim((-3, -1), (-5, -4)).flatten(-3)
    row_means = row_means.unflatten(-1, (*score_maps.shape[-5:-3], score_maps.shape[-2]))
    return (row_means * row_weights[..., None, :, None, :, :]).sum(-1).movedim(-4, -1)


def compute_bin_weights(
    intervals: torch.Tensor,
    spatial_scale: float,
    bin_count: int,
    pixel_count: int,
    area: bool,
    dtype: torch.dtype = torch.float64,
) -> torch.Tensor:
    """Compute the weight of each pixel in each bin, along one axis.

    Args:
        intervals: The (low, high) coordinates of each RoI [R, 2].
        spatial_scale: The factor from RoI coordinates to score map coordinates.
        bin_count: The number of bins along the axis.
        pixel_count: The size of the score map along the axis.
        area: Whether to weight pixels by overlap, instead of rounding bin edges outward.
        dtype: The dtype of the computation and the result.

    Returns:
        [R, bin_count, pixel_count]. The weights of a bin sum to 1, or are all 0 if it is empty or not finite.
    """
    is_finite = intervals.isfinite().all(1)[:, None, None]
    scaled = (intervals * spatial_scale).to(dtype).clamp(-_MAX_COORDINATE, _MAX_COORDINATE)
    edge_indices = torch.arange(bin_count + 1)
    if area:
        low, high = scaled.split(1, dim=1)
        edges = low + edge_indices * (high - low) / bin_count
        begin, end = edges[:, :-1], edges[:, 1:]
    else:
        low, high = (scaled.trunc() + (2 * scaled.frac()).trunc()).split(1, dim=1)  # Round half away from zero.
        edges = edge_indices * (high - low).clamp(min=1) / bin_count
        begin, end = low + edges[:, :-1].floor(), low + edges[:, 1:].ceil()
    pixel_indices = torch.arange(pixel_count)
    overlaps = (end[..., None].minimum(pixel_indices + 1) - begin[..., None].maximum(pixel_indices)).clamp(min=0)
    totals = overlaps.sum(-1, keepdim=True)
    return torch.where(is_finite & (totals > 0), overlaps / totals, 0)

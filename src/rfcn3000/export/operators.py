"""Standard ONNX operators for the steps that torch cannot translate, or translates into slow loops."""

from typing import Any

import torch
from onnxscript import BOOL, FLOAT, opset18, opset19, script
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from rfcn3000.ops import library, reference

OPSET = 20
op: Any = opset18  # The opset that torch translates into, before it converts to OPSET.


def _pool_rois(
    maps: torch.Tensor, rois: torch.Tensor, rows: int, columns: int, scale: float, area: bool, vote: bool
) -> torch.Tensor:
    """The reference op in float32, for RoIs in image order with the same count for each image."""
    row_weights = reference.compute_bin_weights(rois[:, 2::2], scale, rows, maps.shape[2], area, maps.dtype)
    column_weights = reference.compute_bin_weights(rois[:, 1::2], scale, columns, maps.shape[3], area, maps.dtype)
    weights = (values.unflatten(0, (maps.shape[0], -1)) for values in (row_weights, column_weights))
    pooled = reference.compute_bin_means(maps.unflatten(1, (-1, rows, columns)), *weights).flatten(0, 1)
    return pooled.mean((2, 3)) if vote else pooled


def _sum_bags(rows: torch.Tensor, values: torch.Tensor, offsets: torch.Tensor, **_: Any) -> torch.Tensor:
    """``embedding_bag`` in "sum" mode."""
    segment_starts = rows.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets, torch.ones_like(offsets))
    bags, terms = segment_starts.cumsum(0)[:-1, None] - 1, values.index_select(0, rows)
    return values.new_zeros(offsets.shape[0], values.shape[1]).scatter_add(0, bags.expand_as(terms), terms)


def _logsumexp(values: torch.Tensor, dim: int, keepdim: bool = False) -> torch.Tensor:
    """torch's decomposition branches on the box count, which is unknown while tracing."""
    maximum = values.amax(dim, keepdim=True)
    total = maximum + (values - maximum).exp().sum(dim, keepdim=True).log()
    return total if keepdim else total.squeeze(dim)


_DECOMPOSITIONS: dict[Any, Any] = {
    library.pool_no_grad: _pool_rois,
    F.embedding_bag: _sum_bags,
    torch.Tensor.logsumexp: _logsumexp,
}


class DecompositionMode(TorchFunctionMode):
    """Replaces each function in ``_DECOMPOSITIONS`` with simpler torch ops."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _DECOMPOSITIONS.get(func, func)(*args, **kwargs or {})


@script()
def _nms_from_matrix(suppression_matrix: BOOL) -> BOOL:
    matrix = op.Cast(suppression_matrix, to=FLOAT.dtype)
    keep = op.Unsqueeze(op.Expand(1.0, op.Shape(suppression_matrix, end=2)), [1])
    is_changing = op.Size(keep) > 0
    while is_changing:
        updated = op.Cast(op.MatMul(keep, matrix) == 0.0, to=FLOAT.dtype)
        is_changing = op.ReduceL1(updated - keep, keepdims=0) > 0.0
        keep = updated
    return op.Squeeze(keep, [1]) > 0.0


def _nms_top_k(boxes: Any, iou_threshold: float, max_count: int) -> Any:
    """The score of a box is its rank from the end, or 0 for padding."""
    low, high = op.Split(boxes, axis=2, num_outputs=2)
    has_area = op.Greater(op.ReduceMin(op.Sub(high, low), [2], keepdims=0), 0.0)
    ranks = op.CumSum(op.Cast(has_area, to=FLOAT.dtype), 1, reverse=1)
    scores = op.Unsqueeze(op.Where(has_area, ranks, 0.0), [1])
    selected = op.NonMaxSuppression(boxes, scores, [max_count], [iou_threshold], [0.5])
    kept_scores = op.ScatterND(op.Mul(scores, 0.0), selected, op.GatherND(scores, selected))
    top_scores, indices = op.TopK(op.Pad(op.Squeeze(kept_scores, [1]), [0, 0, 0, max_count]), [max_count])
    return op.Where(op.Greater(top_scores, 0.0), indices, -1)


def _sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """A stable sort along the last dimension: TopK breaks ties by index."""
    return op.TopK(values, op.Shape(values, start=-1), largest=int(descending))


def _deform_conv(input: Any, weight: Any, offset: Any, mask: Any, bias: Any, *settings: Any) -> Any:
    """As the backbone calls it: with no mask, bias or groups."""
    strides, pads, dilations = settings[:2], settings[2:4], settings[4:6]
    return opset19.DeformConv(input, weight, offset, strides=strides, pads=2 * pads, dilations=dilations)


def get_translations() -> dict[Any, Any]:
    """Return the ops that are written directly in ONNX."""
    return {
        torch.ops.rfcn3000.nms_from_matrix.default: _nms_from_matrix,
        library.nms_top_k: _nms_top_k,
        torch.ops.aten.sort.stable: _sort,
        torch.ops.torchvision.deform_conv2d.default: _deform_conv,
    }

"""Declares the ops to torch, with their shapes and gradients, and loads the compiled kernels."""

import warnings
from pathlib import Path
from typing import Any

import torch

_POOL_ARGUMENTS = "int bin_rows, int bin_columns, float scale, bool area, bool vote"
# The kernel is registered twice, because dispatch through a Python autograd formula costs as much as a small input.
for _name in ("ps_roi_pool", "ps_roi_pool_no_grad"):
    torch.library.define(f"rfcn3000::{_name}", f"(Tensor features, Tensor rois, {_POOL_ARGUMENTS}) -> Tensor")
torch.library.define(
    "rfcn3000::ps_roi_pool_backward",
    f"(Tensor grad, Tensor rois, SymInt[] shape, bool channels_last, {_POOL_ARGUMENTS}) -> Tensor",
)
_BLOCK_ARGUMENTS = "Tensor filters, Tensor fc1, Tensor fc1_parameters, Tensor fc2, Tensor fc2_parameters"
torch.library.define("rfcn3000::int8_block", f"(Tensor features, {_BLOCK_ARGUMENTS}, bool use_avx512) -> Tensor")
torch.library.define(
    "rfcn3000::int8_downsample",
    "(Tensor features, Tensor norm_weight, Tensor weights, Tensor parameters, bool use_avx512) -> Tensor",
)
torch.library.define("rfcn3000::nms_top_k", "(Tensor boxes, float iou_threshold, int max_count) -> Tensor")
nms_top_k = torch.ops.rfcn3000.nms_top_k.default
int8_block = torch.ops.rfcn3000.int8_block.default
int8_downsample = torch.ops.rfcn3000.int8_downsample.default
pool = torch.ops.rfcn3000.ps_roi_pool.default
pool_no_grad = torch.ops.rfcn3000.ps_roi_pool_no_grad.default
pool_backward = torch.ops.rfcn3000.ps_roi_pool_backward.default


def _load_kernels(device_type: str, compiler: str) -> str | None:
    """Load one device's kernels. Return the reason if that fails."""
    path = Path(__file__).with_name(f"_{device_type}.so")
    if not path.exists():
        return f"it was not built; reinstall with {compiler} on the PATH"
    try:
        torch.ops.load_library(path)
    except OSError as error:
        return f"it did not load: {error.__cause__ or error}"
    return None


_load_errors = {"cpu": _load_kernels("cpu", "GCC or Clang"), "meta": None}
if torch.version.cuda:
    _load_errors["cuda"] = _load_kernels("cuda", "nvcc")
compiled_for = {device_type for device_type, failure in _load_errors.items() if failure is None}
_warned_device_types: set[str] = set()


def is_compiled(device: str | torch.device = "cpu") -> bool:
    """Check whether a device runs the compiled op.

    Args:
        device: A torch device or its name.

    Returns:
        False if the device uses the slower reference implementation.
    """
    return torch.device(device).type in compiled_for


def warn_once_of_reference(device: torch.device) -> None:
    if device.type not in _warned_device_types:
        _warned_device_types.add(device.type)
        reason = _load_errors.get(device.type, "there is none for this device")
        warnings.warn(
            f"rfcn3000 runs PSRoI pooling on {device.type} with its slower reference, not the compiled op: {reason}.",
            RuntimeWarning,
            stacklevel=4,
        )


@torch.library.register_fake(pool)
@torch.library.register_fake(pool_no_grad)
def _create_fake_output(
    features: torch.Tensor, rois: torch.Tensor, rows: int, columns: int, scale: float, area: bool, vote: bool
) -> torch.Tensor:
    votes = (rois.shape[0], features.shape[1] // (rows * columns))
    return features.new_empty(votes if vote else (*votes, rows, columns))


@torch.library.register_fake(pool_backward)
def _create_fake_gradient(
    grad: torch.Tensor, rois: torch.Tensor, shape: list[int], channels_last: bool, *settings: Any
) -> torch.Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)


@torch.library.register_fake(nms_top_k)
def _create_fake_indices(boxes: torch.Tensor, iou_threshold: float, max_count: int) -> torch.Tensor:
    return boxes.new_empty(boxes.shape[0], max_count, dtype=torch.long)


@torch.library.register_fake(int8_block)
def _create_fake_block_output(features: torch.Tensor, *weights: Any) -> torch.Tensor:
    return torch.empty_like(features)


@torch.library.register_fake(int8_downsample)
def _create_fake_downsample_output(features: torch.Tensor, *weights: Any) -> torch.Tensor:
    batch_size, height, width, channels = features.shape
    return features.new_empty(batch_size, height // 2, width // 2, 2 * channels)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    source, rois = inputs[:2]
    ctx.save_for_backward(rois)
    ctx.shape, ctx.channels_last, ctx.settings = source.shape, source.stride(1) == 1, inputs[-5:]


def _differentiate_pool(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    grad_features = pool_backward(grad, *ctx.saved_tensors, ctx.shape, ctx.channels_last, *ctx.settings)
    return grad_features, *[None] * 6


def _differentiate_pool_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return pool(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 8  # Each is the other's transpose.


torch.library.register_autograd(pool, _differentiate_pool, setup_context=_save_context)
torch.library.register_autograd(pool_backward, _differentiate_pool_backward, setup_context=_save_context)

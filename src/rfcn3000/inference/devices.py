"""Selection of the device and the precision."""

import os
from typing import Literal, get_args

import torch

from rfcn3000.ops import int8_block

Precision = Literal["auto", "float32", "bfloat16", "int8"]


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or by default a GPU if there is one."""
    if name is None:  # Under torchrun, each process takes its own GPU.
        local_rank = os.environ.get("LOCAL_RANK")
        name = "cpu" if not torch.cuda.is_available() else "cuda" if local_rank is None else f"cuda:{local_rank}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:  # A CPU-only torch asserts.
        raise ValueError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware supports it. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32


def select_precision(name: Precision, device: torch.device) -> tuple[torch.dtype, bool]:
    """Return the dtype of the convolutions, and whether a ConvNeXt's blocks run in int8."""
    if name not in get_args(Precision):
        raise ValueError(f"precision must be 'auto', 'float32', 'bfloat16' or 'int8', got {name!r}.")
    if name in ("float32", "bfloat16"):
        return getattr(torch, name), False
    has_int8 = device.type == "cpu" and int8_block.is_available()
    if name == "int8" and not has_int8:
        raise ValueError("precision='int8' needs device='cpu', a processor with AVX2, and the op built by GCC.")
    return get_fastest_dtype(device), has_int8

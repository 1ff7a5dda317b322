"""Coordination of the processes that torchrun starts. Each function also works in a single process."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, cast

import torch
from torch import distributed as dist
from tqdm import tqdm

from rfcn3000.utils.terminal import escape_control_characters

_PROCESS_GROUP_TIMEOUT = timedelta(hours=4)  # Other ranks block while rank 0 runs K-means or validation.


def init_process_group(device: torch.device) -> None:
    """Join the process group that the environment describes, unless the caller already has."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PROCESS_GROUP_TIMEOUT)
        atexit.register(_destroy_process_group)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_local_batch_indices(batch_size: int) -> range:
    """Return the indices within a global batch that this process loads."""
    if batch_size % (world_size := get_world_size()):
        raise ValueError(f"batch_size must be a multiple of the world size ({world_size}), got {batch_size}.")
    return range(get_rank(), batch_size, world_size)


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call ``function`` on rank 0, and return its result on every rank."""
    result = [function() if get_rank() == 0 else None]
    if get_world_size() > 1:
        dist.broadcast_object_list(result)
    return cast(T, result[0])


def all_reduce_mean(values: torch.Tensor) -> torch.Tensor:
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values / get_world_size()


def create_progress_bar[T](items: Iterable[T], title: str, total: int, unit: str, **options: Any) -> tqdm:
    """Wrap ``items`` in a progress bar that only rank 0 shows."""
    interval = 0.5 if sys.stderr.isatty() else 30  # Seconds. A log file needs few lines.
    options |= {"mininterval": interval, "maxinterval": interval, "disable": get_rank() > 0}
    return tqdm(items, title, total, unit=unit, **options)


def log_message(message: str) -> None:
    """Print to standard error on rank 0, above any progress bar."""
    if get_rank() == 0:
        tqdm.write(escape_control_characters(message), sys.stderr)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

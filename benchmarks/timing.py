"""Time and memory measurement for the benchmarks."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

_MIN_ROUNDS = 4  # Including one warm-up round.


def time_interleaved(functions: list[Callable[[], object]], device: torch.device, min_seconds: float) -> list[float]:
    """Time functions in round-robin order, so that system noise and cold caches affect them equally.

    Args:
        functions: The functions to compare.
        device: The device that they run on. CUDA is synchronized after each call.
        min_seconds: The minimum total duration of the measurement.

    Returns:
        The median duration of each function in milliseconds, excluding the warm-up round.
    """
    durations: list[list[float]] = [[] for _ in functions]
    deadline = time.perf_counter() + min_seconds
    while len(durations[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for function, samples in zip(functions, durations, strict=True):
            start_time = time.perf_counter()
            function()
            if device.type == "cuda":
                torch.cuda.synchronize()
            samples.append(time.perf_counter() - start_time)
    return [1000 * statistics.median(samples[1:]) for samples in durations]


def read_memory_mb(field: str) -> float:
    """Read the memory use of this process on Linux.

    Args:
        field: "VmRSS" for the current resident set size, or "VmHWM" for its peak.

    Returns:
        The value in megabytes.
    """
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6

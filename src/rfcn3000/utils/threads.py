"""Per-thread control of torch's OpenMP runtime. Nothing here changes a setting of the host's threads."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

_MAX_WORKERS = 4  # More workers contend for the GIL.
_OMP_PAUSE_SOFT = 1
_PROCESS_SYMBOLS = ctypes.CDLL(None) if sys.platform == "linux" else None  # torch loads its OpenMP runtime globally.


@contextmanager
def create_thread_pool(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """Divide the CPU cores among worker threads. One image per core is faster than all cores on each image.

    Workers do not inherit ``no_grad`` or ``inference_mode``.

    Args:
        device: Where the mapped function runs.

    Yields:
        The pool's ``map``, or the built-in ``map`` if ``device`` is a GPU or there is one core.
    """
    core_count = torch.get_num_threads()
    worker_count = min(core_count, _MAX_WORKERS)
    if device.type != "cpu" or worker_count == 1 or not hasattr(_PROCESS_SYMBOLS, "omp_set_num_threads"):
        yield map
        return
    pool = ThreadPoolExecutor(worker_count, initializer=_set_local_thread_count, initargs=(core_count // worker_count,))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def register_fork_handler() -> None:
    """Release idle OpenMP threads before a fork, because the child would wait for them and deadlock.

    Both processes recreate them on demand, with their thread counts unchanged.
    """
    if release_threads := getattr(_PROCESS_SYMBOLS, "omp_pause_resource_all", None):
        os.register_at_fork(before=partial(release_threads, _OMP_PAUSE_SOFT))


def _set_local_thread_count(thread_count: int) -> None:
    """Unlike ``torch.set_num_threads``, this does not become the default of threads that start later."""
    assert _PROCESS_SYMBOLS is not None
    torch.get_num_threads()  # Runs torch's lazy per-thread initialization, which would overwrite the value.
    _PROCESS_SYMBOLS.omp_set_num_threads(thread_count)

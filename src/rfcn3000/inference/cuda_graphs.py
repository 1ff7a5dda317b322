"""Capture and replay of CUDA graphs. The network is about 500 small kernels, which are slower to launch than to run."""

from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import NamedTuple

import torch

_MAX_GRAPH_COUNT = 128
_CAPTURE_LOCK = Lock()  # CUDA captures one graph at a time.
Tensors = Sequence[torch.Tensor]


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class CudaGraphCache:
    """Captures a function on its second call with a key, so that a single image pays nothing. Graphs share memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool, self._lock = torch.cuda.Stream(device), torch.cuda.graph_pool_handle(), Lock()
        self._seen_keys: set[Hashable] = set()
        self._graphs: dict[Hashable, _CapturedGraph] = {}

    def run(self, key: Hashable, function: Callable[..., Tensors], *inputs: torch.Tensor) -> Tensors:
        """Return ``function(*inputs)``, with inputs and outputs on the CPU. One key must imply the same kernels."""
        caller_stream = torch.cuda.current_stream(self._stream.device)
        with self._lock, torch.cuda.stream(self._stream):
            self._stream.wait_stream(caller_stream)  # Outside the lock, this would invalidate another thread's capture.
            if captured := self._graphs.get(key):
                for static_input, values in zip(captured.inputs, inputs, strict=True):
                    static_input.copy_(values, non_blocking=True)
                captured.graph.replay()
                return self._copy_to_host(captured.outputs)
            static_inputs = [values.to(self._stream.device) for values in inputs]
            outputs = self._copy_to_host(function(*static_inputs))  # Also initializes cuDNN and cuBLAS for the capture.
            if key in self._seen_keys and len(self._graphs) < _MAX_GRAPH_COUNT:
                self._graphs[key] = self._capture(function, static_inputs)
            self._seen_keys.add(key)
            return outputs

    def _copy_to_host(self, tensors: Tensors) -> Tensors:
        copies = [values.to("cpu", non_blocking=True) for values in tensors]
        self._stream.synchronize()
        return copies

    def _capture(self, function: Callable[..., Tensors], inputs: Tensors) -> _CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        with _CAPTURE_LOCK, torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            return _CapturedGraph(graph, inputs, function(*inputs))

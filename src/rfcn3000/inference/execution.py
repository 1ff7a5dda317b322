"""Execution of the network on a device: in threads on a CPU, and as batched CUDA graphs on a GPU."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import torch

from rfcn3000 import ops
from rfcn3000.inference.cuda_graphs import CudaGraphCache, Tensors
from rfcn3000.inference.preprocess import ScaledImage
from rfcn3000.model.batching import get_image_sizes, group_by_padded_size, pad_to_batch
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.rfcn import RFCN
from rfcn3000.utils.threads import create_thread_pool

_RESIZE_THREAD_COUNT = 8
_GRAPH_CACHES: WeakKeyDictionary[ClassScorer, CudaGraphCache] = WeakKeyDictionary()  # The graphs read its buffers.


def distribute_images[T](
    function: Callable[[Sequence[ScaledImage]], list[T]], images: Sequence[ScaledImage], device: torch.device
) -> list[T]:
    """Return ``function(images)``. On a CPU, a thread pool calls it with one image at a time."""
    if device.type != "cpu" or len(images) == 1:
        return function(images)
    with create_thread_pool(device) as map_in_pool:
        return list(map_in_pool(torch.inference_mode()(lambda image: function([image])[0]), images))


def run_network(
    model: RFCN,
    images: Sequence[ScaledImage],
    run_heads: Callable[[Tensors, torch.Tensor], Tensors],
    scorer: ClassScorer,
    graph_key: Hashable,
) -> list[tuple[torch.Tensor, Tensors]]:
    """Resize the images, and run the backbone and ``run_heads`` on batches of equal padded size.

    Args:
        model: The network.
        images: Of any sizes.
        run_heads: Maps the backbone's features and the input sizes [B, 2] to tensors [B, ...].
        scorer: The one that ``run_heads`` uses. Its CUDA graphs are freed with it.
        graph_key: Every other value on which the kernels of ``run_heads`` depend.

    Returns:
        For each image, on the CPU: its input size [2], and its outputs [1, ...].
    """

    def run_model(pixels: torch.Tensor, sizes: torch.Tensor) -> Tensors:
        return run_heads(model.backbone(pixels, sizes), sizes)

    with ThreadPoolExecutor(_RESIZE_THREAD_COUNT) as pool:
        tensors = list((pool.map if len(images) > 1 else map)(ScaledImage.to_tensor, images))
    device, stride = model.device, model.backbone.strides[-1]
    results: dict[int, tuple[torch.Tensor, Tensors]] = {}
    for indices in group_by_padded_size(tensors, stride):
        group = [tensors[index] for index in indices]
        pixels, sizes = pad_to_batch(group, stride, pin_memory=device.type == "cuda"), get_image_sizes(group)
        if device.type == "cuda" and ops.is_compiled(device):
            graphs = _GRAPH_CACHES.get(scorer) or _GRAPH_CACHES.setdefault(scorer, CudaGraphCache(device))
            # A graph holds the weights' addresses, which change when the model is moved or its backbone is converted.
            weights_key = model.backbone.get_stages(), model.heads.fine_grained.classifier.weight.data_ptr()
            outputs = graphs.run((weights_key, pixels.shape, graph_key), run_model, pixels, sizes)
        else:
            outputs = [values.cpu() for values in run_model(pixels.to(device), sizes.to(device))]
        for row, index in enumerate(indices):
            results[index] = sizes[row], [values[row : row + 1] for values in outputs]
    return [results[index] for index in range(len(images))]

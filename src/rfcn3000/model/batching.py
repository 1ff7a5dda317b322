"""Padding of images or feature maps into batches."""

from collections import defaultdict
from collections.abc import Sequence

import torch


def group_by_padded_size(images: Sequence[torch.Tensor], stride: int) -> list[list[int]]:
    """Group the indices of images [3, H, W] that pad to one size. Such a batch gives each image's own result."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[_pad_shape(image.shape[1:], stride)].append(index)
    return list(groups.values())


def pad_to_batch(tensors: Sequence[torch.Tensor], stride: int = 1, pin_memory: bool = False) -> torch.Tensor:
    """Stack [channels, H, W] tensors as channels-last [B, channels, H, W], zero-padded to a multiple of ``stride``."""
    height, width = _pad_shape([max(tensor.shape[axis] for tensor in tensors) for axis in (1, 2)], stride)
    shape = len(tensors), height, width, tensors[0].shape[0]
    batch = tensors[0].new_empty(shape, pin_memory=pin_memory).permute(0, 3, 1, 2)
    for index, tensor in enumerate(tensors):
        if tensor.shape[1:] != (height, width):
            batch[index] = 0
        batch[index, :, : tensor.shape[1], : tensor.shape[2]] = tensor
    return batch


def get_image_sizes(images: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the (width, height) [B, 2] of images [3, H, W], on the CPU."""
    return torch.tensor([[image.shape[2], image.shape[1]] for image in images], dtype=torch.float32)


def _pad_shape(shape: Sequence[int], stride: int) -> tuple[int, ...]:
    return tuple(length + -length % stride for length in shape)

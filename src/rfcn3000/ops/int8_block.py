"""ConvNeXt's block and its downsampling layer, each as one fused CPU kernel with int8 matrix products.

Weights are quantized once, with one scale per output channel. The kernel quantizes activations dynamically, with one
scale and zero point per pixel, so no calibration data is required.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from rfcn3000.ops.library import int8_block, int8_downsample

_CHUNK_SIZE, _PANEL_WIDTH = 384, 16  # Equal to kChunkSize and kPanelWidth in csrc/int8_block.cpp.
_CPU_CAPABILITIES = torch.cpu.get_capabilities()


def is_available() -> bool:
    """Test whether ``Int8Block`` can run.

    Returns:
        True if the kernel was compiled, which requires GCC on x86-64, and the CPU supports AVX2.
    """
    has_avx2 = bool(_CPU_CAPABILITIES.get("avx2"))
    return has_avx2 and torch._C._dispatch_has_kernel_for_dispatch_key(int8_block.name(), "CPU")


class _Int8Layer(nn.Module):
    use_avx512 = bool(_CPU_CAPABILITIES.get("avx512_vnni"))
    kernel: Callable[..., torch.Tensor]
    packed_tensors: tuple[torch.Tensor, ...]

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map features [B, C, H, W] on the CPU to channels-last float32 features, without gradients."""
        channels_last = features.permute(0, 2, 3, 1).float().contiguous()
        return self.kernel(channels_last, *self.packed_tensors, self.use_avx512).permute(0, 3, 1, 2)


class Int8Block(_Int8Layer):
    """An inference-only replacement for timm's ``ConvNeXtBlock``, including its residual connection.

    Args:
        block: The floating-point block to quantize. Its channel count must be a multiple of 96.
    """

    kernel = int8_block

    @torch.no_grad()
    def __init__(self, block: Any) -> None:
        super().__init__()
        convolution, norm, fc1, fc2 = block.conv_dw, block.norm, block.mlp.fc1, block.mlp.fc2
        filters = torch.cat([convolution.weight.flatten(1).T, convolution.bias[None], norm.weight[None]])
        fc1_biases = (fc1.bias + fc1.weight @ norm.bias).view(-1, _CHUNK_SIZE)  # Folds in the layer norm's bias.
        fc2_biases = F.pad(fc2.bias[None], (0, 0, 0, len(fc1_biases) - 1))  # Only the first chunk adds the bias.
        fc1_weights, fc1_parameters = _quantize_and_pack(fc1.weight.split(_CHUNK_SIZE), fc1_biases)
        fc2_weights, fc2_parameters = _quantize_and_pack(fc2.weight.split(_CHUNK_SIZE, dim=1), fc2_biases)
        self.packed_tensors = filters, fc1_weights, fc1_parameters, fc2_weights, fc2_parameters * block.gamma


class Int8Downsample(_Int8Layer):
    """An inference-only replacement for the layers between two ConvNeXt stages. H and W must be even.

    Args:
        norm: The layer norm. Its channel count must be a multiple of 96.
        convolution: The 2 x 2 convolution of stride 2, which doubles that count.
    """

    kernel = int8_downsample

    @torch.no_grad()
    def __init__(self, norm: Any, convolution: Any) -> None:
        super().__init__()
        weight = convolution.weight.permute(0, 2, 3, 1).flatten(1)
        bias = convolution.bias + weight @ norm.bias.tile(4)
        self.packed_tensors = norm.weight.clone(), *_quantize_and_pack((weight,), bias[None])


def _quantize_and_pack(chunks: tuple[torch.Tensor, ...], biases: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert the K chunks of a linear layer to the layout of ``QuantizedLinear`` in csrc/int8_block.cpp.

    Args:
        chunks: K weight matrices [outputs, inputs].
        biases: [K, outputs].

    Returns:
        The packed int8 weights, and each output's scale, dequantized weight sum and bias [K, 3, outputs].
    """
    packed_weights, output_parameters = [], []
    for weight, bias in zip(chunks, biases, strict=True):
        # AVX2 adds the products of adjacent weights in 16 bits, so the sum of each pair must also fit in int8.
        pair_sums = weight[:, ::2] + weight[:, 1::2]
        scale = weight.abs().amax(1).maximum(pair_sums.abs().amax(1)).clamp(min=1e-20) / 127
        quantized_values = (weight / scale[:, None]).round_()
        output_parameters.append(torch.stack([scale, scale * quantized_values.sum(1), bias]))
        int8x4_values = quantized_values.to(torch.int8).view(torch.int32)
        packed_weights.append(int8x4_values.unflatten(0, (-1, _PANEL_WIDTH)).mT)
    return torch.stack(packed_weights).view(torch.int8), torch.stack(output_parameters)

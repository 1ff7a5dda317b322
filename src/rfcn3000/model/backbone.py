"""Pretrained timm networks as feature extractors."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import timm
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from rfcn3000.config import BackboneConfig
from rfcn3000.ops.int8_block import Int8Block, Int8Downsample
from rfcn3000.utils.threads import register_fork_handler

StateDict = dict[str, torch.Tensor]
_MLP_CHUNK_SIZE = 640  # Spatial locations per thread whose hidden activations fit in the cache.


class Backbone(nn.Module):
    """Maps images to one feature map for each of ``strides``.

    Its parameters are always float32. While none of them requires a gradient, it runs a lower-precision copy.
    """

    strides: tuple[int, ...]
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, model: Any, stages: Sequence[nn.Module], adapter: StateDict, is_tuned: bool) -> None:
        super().__init__()
        register_fork_handler()
        self.model, self.stages = model, tuple(stages)
        self.adapter = adapter  # The difference from the pretrained weights, already merged into the model.
        self.is_tuned = is_tuned  # Whether the weights may differ from the pretrained weights plus the adapter.
        self.precision, self.use_int8 = torch.float32, False
        self.class_ids: list[str] = []  # The WordNet ids of the pretrained classifier's outputs.
        self.channels = tuple(cast(int, stage["num_chs"]) for stage in model.feature_info[-len(self.strides) :])
        self._converted_stages: tuple[nn.Module, ...] | None = None
        self._stage_parameters = list(nn.ModuleList(stages).parameters())
        for name in ("mean", "std"):
            values = 255 * torch.tensor(timm.data.resolve_model_data_config(model)[name])
            self.register_buffer(name, values.view(1, 3, 1, 1), persistent=False)
        self.requires_grad_(False).eval().to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: detection batches are too small to estimate batch norm statistics."""
        return super().train(False)

    def unfreeze(self) -> None:
        """Make all layers trainable except the stem, the first stage and the batch norms."""
        self.is_tuned = True
        for layer in nn.ModuleList(self.stages[2:]).modules():
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(not isinstance(layer, nn.BatchNorm2d))

    def remove_classifier(self) -> None:
        """Delete the pretrained classifier, so that it is not stored with a fine-tuned backbone."""
        self.model.reset_classifier(0)
        self.class_ids = []

    def set_precision(self, dtype: torch.dtype, use_int8: bool = False) -> None:
        """Run in ``dtype``. With ``use_int8``, a frozen ConvNeXt on the CPU runs its stages in int8."""
        self.precision, self.use_int8, self._converted_stages = dtype, use_int8, None
        self.get_stages()

    def get_stages(self) -> tuple[nn.Module, ...]:
        """Return the modules that ``forward`` runs: the model's own if it is trainable, else the converted copy."""
        if any(parameter.requires_grad for parameter in self._stage_parameters):
            self.is_tuned, self._converted_stages = True, None
            return self.stages
        if self._converted_stages is None:
            with torch.inference_mode(False), torch.no_grad():
                self._converted_stages = self._convert_stages()
        return self._converted_stages

    def get_class_weights(self, class_ids: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the pretrained classifier's weights [X, E] and biases [X]. They are 0 for an unknown class."""
        return self.mean.new_zeros(len(class_ids), self.channels[-1]), self.mean.new_zeros(len(class_ids))

    def forward(self, images: torch.Tensor, image_sizes: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Extract features.

        Args:
            images: [B, 3, H, W] in 0..255. H and W are padded to multiples of the largest stride.
            image_sizes: [B, 2]. Pixels outside an image's size are treated as padding.

        Returns:
            Float32 features [B, channels, H / stride, W / stride] for each stride.
        """
        stages, features = self.get_stages(), []
        x = self._normalize_images(images, image_sizes)
        x = x.to(next(stages[0].parameters()).dtype, memory_format=torch.channels_last)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.precision != x.dtype):
            for stage in stages:
                x = stage(x)
                features.append(x)
        return [level.float() for level in features[-len(self.strides) :]]

    def _normalize_images(self, images: torch.Tensor, image_sizes: torch.Tensor | None) -> torch.Tensor:
        # Tiled along the width, because broadcasting over an innermost dimension of 3 is slow.
        mean, std = (
            values.repeat(1, 1, 1, images.shape[3]).contiguous(memory_format=torch.channels_last)
            for values in (self.mean, self.std)
        )
        x = (images - mean) / std
        if image_sizes is not None:
            rows, columns = (torch.arange(length, device=x.device) for length in x.shape[2:])
            widths, heights = image_sizes[:, None, None, None].unbind(-1)
            x = x * ((columns < widths) & (rows[:, None] < heights))
        return F.pad(x, (0, -x.shape[3] % self.strides[-1], 0, -x.shape[2] % self.strides[-1]))

    def _convert_stages(self) -> tuple[nn.Module, ...]:
        return self.stages

    def _apply(self, fn: Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        self._converted_stages = None  # Invalidated by .to().
        return cast(Self, super()._apply(fn, recurse))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        state_dict, prefix = arguments[:2]
        current = self.state_dict(prefix=prefix)
        self.is_tuned = self.is_tuned or any(
            not torch.equal(values, state_dict.get(name, values).to(values)) for name, values in current.items()
        )
        self._converted_stages = None
        super()._load_from_state_dict(*arguments)


class ConvNeXt(Backbone):
    """A ConvNeXt pretrained on ImageNet-22k, with a classifier output for each of those classes."""

    strides = (8, 16, 32)

    def __init__(self, model: Any, adapter: StateDict, is_tuned: bool) -> None:
        for block in (block for stage in model.stages for block in stage.blocks):
            block.mlp = _ChunkedMlp(block.mlp)
        super().__init__(model, [model.stem, *model.stages], adapter, is_tuned)
        if model.num_classes:
            self.class_ids = timm.data.ImageNetInfo("imagenet-22k").label_names()

    def embed_images(self, images: torch.Tensor) -> torch.Tensor:
        """Return the pretrained classifier's input [B, E] for whole images [B, 3, H, W]."""
        pooled = self(images)[-1].mean((2, 3))
        return F.layer_norm(pooled, pooled.shape[1:])

    def get_class_weights(self, class_ids: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.class_ids:
            return super().get_class_weights(class_ids)
        norm, classifier = self.model.head.norm, self.model.head.fc
        index_of = {class_id: index for index, class_id in enumerate(self.class_ids)}
        indices = torch.tensor([index_of.get(key, -1) for key in class_ids], dtype=torch.long, device=self.mean.device)
        is_known = indices >= 0
        weight, bias = classifier.weight[indices] * is_known[:, None], classifier.bias[indices] * is_known
        return weight * norm.weight, bias + weight @ norm.bias

    def _convert_stages(self) -> tuple[nn.Module, ...]:
        if self.use_int8 and self.mean.is_cpu:
            first, *others = self.model.stages
            stages = (nn.Sequential(Int8Downsample(*s.downsample), *map(Int8Block, s.blocks)) for s in others)
            return self.model.stem, nn.Sequential(*map(Int8Block, first.blocks)), *stages
        if self.precision == torch.float32:
            return self.stages
        return tuple(copy.deepcopy(stage).to(self.precision) for stage in self.stages)


class _ChunkedMlp(nn.Module):
    """A ConvNeXt block's MLP. In float32 on the CPU it runs in chunks that stay in the cache."""

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.fc1, self.fc2 = mlp.fc1, mlp.fc2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
            chunk_size = _MLP_CHUNK_SIZE * torch.get_num_threads()
            if x[..., 0].numel() > chunk_size:
                return torch.cat([self(chunk) for chunk in x.flatten(0, -2).split(chunk_size)]).view(x.shape)
        y: torch.Tensor = self.fc2(F.gelu(self.fc1(x)))
        return y


class ResNet(Backbone):
    """The papers' backbone: conv4, and conv5 dilated to the same stride."""

    strides = (16, 16)

    def __init__(self, model: Any, adapter: StateDict, is_tuned: bool) -> None:
        stem = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool)
        super().__init__(model, [stem, model.layer1, model.layer2, model.layer3, model.layer4], adapter, is_tuned)


class _DeformableConv(nn.Module):
    """A 3 x 3 deformable convolution, initialized to equal the convolution that it replaces."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.dilation = conv.weight, conv.dilation[0]
        self.offsets = nn.Conv2d(conv.in_channels, 18, 3, padding=self.dilation, dilation=self.dilation, device="meta")
        self.offsets.load_state_dict({k: torch.zeros(v.shape) for k, v in self.offsets.named_parameters()}, assign=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, dilation = x.float(), self.dilation
        with torch.autocast(x.device.type, enabled=False):  # torchvision's op does not support bfloat16.
            y: torch.Tensor = deform_conv2d(x, self.offsets(x), self.weight, padding=dilation, dilation=dilation)
        return y


def build_backbone(config: BackboneConfig, weights: StateDict, adapter: StateDict) -> Backbone:
    """Build a frozen backbone.

    Args:
        config: Its architecture.
        weights: The pretrained weights, or a fine-tuned backbone's own, which need not include the classifier.
        adapter: Deltas to add, under a weight's name, or as two low-rank factors under NAME.up and NAME.down.

    Returns:
        The backbone, on the CPU.
    """
    weights = dict(weights)
    for name, delta in adapter.items():
        if (target := name.removesuffix(".up")) != name:
            weights[target] = weights[target].addmm(delta, adapter[f"{target}.down"])
        elif not name.endswith(".down"):
            weights[name] = weights[name] + delta
    is_convnext = config.architecture.startswith("convnext")
    with torch.device("meta"):  # Skips the random initialization, which is slower than loading.
        model: Any = timm.create_model(config.architecture, output_stride=32 if is_convnext else 16)
    if f"{model.pretrained_cfg['classifier']}.weight" not in weights:
        model.reset_classifier(0)
    if not config.tuned:
        model.load_state_dict(weights, assign=True)
    if config.deformable:
        for block in model.layer4:
            block.conv2 = _DeformableConv(block.conv2)
    if config.tuned:
        model.load_state_dict(weights, assign=True)
    return (ConvNeXt if is_convnext else ResNet)(model, adapter, config.tuned)

"""The pretrained model's configuration, its initialization, and its compression for the package."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch.nn import functional as F

from recipes.shipped.samples import SourceBatch
from rfcn3000 import checkpoint
from rfcn3000.config import BackboneConfig, ModelConfig
from rfcn3000.model.backbone import Backbone, StateDict
from rfcn3000.model.fine_grained import pool_regions
from rfcn3000.model.rfcn import RFCN
from rfcn3000.training.transfer import get_class_weights
from rfcn3000.vocabulary.table import get_default_classes

BACKBONE = BackboneConfig(
    architecture="convnext_tiny.fb_in22k",
    repository="timm/convnext_tiny.fb_in22k",
    revision="342f2588bb2ea79d793d0712c9be16ec6ae0149a",
    fingerprint="8d8a889fd6272082",
    deformable=False,
    tuned=False,
)
_RPN_BIAS_OFFSET = 0.05  # Added after training, so that precision at confidence=0.25 is just above 75%.
_INT8_HEAD_WEIGHTS = "fine_grained.classifier.weight", "fine_grained.corrector.1.weight"


def create_config() -> ModelConfig:
    classes = get_default_classes()
    return ModelConfig(
        backbone=BACKBONE,
        classes=classes,
        superclass_of=[0] * len(classes),
        image_size=512,
        neck_widths=[64, 160, 160],
        neck_dilations=[[1, 1], [1, 2, 1], [1, 2, 3]],
        anchor_sizes=[[[32, 32]], [[80, 80]], [[192, 192]]],
        bins=7,
        proposals=300,
        naming_width=512,
        design="pyramid",
        blend=True,
        nms_iou=0.55,
        nested_iou=0.3,
        largest_zoom=1,
        grouping="clustered",
        open_vocabulary=True,
        added=[],
    )


@torch.no_grad()
def create_model(initial_model: Path | None, backbone_directory: Path | None) -> RFCN:
    """Start from a model of this architecture, or from the pretrained backbone and its classifier alone."""
    config = create_config()
    if initial_model is None:
        model = RFCN(config, checkpoint.load_backbone(BACKBONE, backbone_directory))
        state = model.heads.state_dict()
        weight, bias = model.backbone.get_class_weights(list(config.classes.values()))
    else:
        source = checkpoint.load_model(initial_model, backbone_directory)
        model, state = RFCN(config, source.backbone), source.heads.state_dict()
        state |= _shift_rpn_biases(state, -_RPN_BIAS_OFFSET)
        weight, bias = get_class_weights(source, list(config.classes.values()))
    model.heads.load_state_dict(
        state | {"fine_grained.classifier.weight": weight, "fine_grained.classifier.bias": bias}
    )
    return model


@torch.no_grad()
def fit_statistics(model: RFCN, batches: Iterable[SourceBatch]) -> None:
    """Estimate the feature normalization from the first batch, and the principal components from all."""
    pooled = []
    for images, targets, _ in batches:
        features = model.backbone(images, targets.image_size)
        if not pooled:
            model.heads.standardise.fit([features])
        pooled.append(pool_regions(features[-1], targets.boxes, model.backbone.strides[-1])[targets.is_valid])
    model.heads.fine_grained.clean.fit(F.layer_norm(torch.cat(pooled), pooled[0].shape[1:]))


@torch.no_grad()
def imprint_classes(model: RFCN, own_masks: torch.Tensor, batches: Iterable[SourceBatch]) -> None:
    """Initialize the classifier outputs that have no weights, which would otherwise take thousands of steps to compete.

    Each points from the mean embedding of all objects to that of its class, where it has half of the probability.
    ``own_masks`` [labels, C] gives each label's output.
    """
    rows, classifier = [], model.heads.fine_grained.classifier
    for images, targets, _ in batches:
        outputs = model.heads(model.backbone(images, targets.image_size), targets.image_size, proposal_count=1)
        embeddings, logits = model.heads.classify_regions(outputs, targets.boxes)
        rows.append([values[targets.is_valid] for values in (embeddings, logits.logsumexp(2), targets.labels)])
    embeddings, log_normalizers, labels = map(torch.cat, zip(*rows, strict=True))
    for index in (~classifier.weight.any(1)).nonzero()[:, 0].tolist():
        if (is_member := own_masks[labels, index]).any():
            direction = embeddings[is_member].mean(0) - embeddings.mean(0)
            classifier.weight[index] = log_normalizers[is_member].mean() * direction / direction.square().sum()
            classifier.bias[index] = -classifier.weight[index] @ embeddings.mean(0)


def blend_locator(model: RFCN, initial_state: StateDict, fraction: float) -> StateDict:
    """Return the heads' state, with only ``fraction`` of the change to the layers that localize.

    After a short run on new data, a fraction below 1 trades some accuracy on that data for what the heads had before.
    """
    state = model.heads.state_dict()
    return state | {key: initial_state[key].lerp(state[key], fraction) for key in state if key.startswith("locator.")}


@torch.no_grad()
def compress_model(model: RFCN, head_state: StateDict, pretrained: Backbone, backbone_directory: Path | None) -> RFCN:
    """Return a rounded copy with ``head_state``, whose backbone is stored as its difference from ``pretrained``.

    That difference's matrices and the two largest of the heads are rounded to int8, and all else to float16.
    """
    classifier, pretrained_state = model.heads.fine_grained.classifier, pretrained.model.state_dict()
    tensors = {name: values for name, values in head_state.items() if ".classifier." not in name}
    tensors |= {"fine_grained.classifier.weight": classifier.weight, "fine_grained.classifier.bias": classifier.bias}
    tensors |= _shift_rpn_biases(tensors, _RPN_BIAS_OFFSET)
    adapter = model.backbone.adapter  # A frozen backbone keeps that of the initial model.
    if model.backbone.is_tuned:
        deltas = {name: values - pretrained_state[name] for name, values in model.backbone.model.state_dict().items()}
        adapter = {name: delta for name, delta in deltas.items() if delta.any()}
    tensors |= {f"adapter.{name}": values for name, values in adapter.items()}
    for name, values in tensors.items():
        is_int8 = name in _INT8_HEAD_WEIGHTS or (
            name.startswith("adapter.") and name.endswith(".weight") and values.ndim == 2
        )
        tensors[name] = (torch.mul(*checkpoint.quantize_int8(values)) if is_int8 else values.half().float()).cpu()
    return checkpoint.build_model(model.config, tensors, backbone_directory)


def _shift_rpn_biases(state: StateDict, offset: float) -> StateDict:
    """Return the RPN's biases from the heads' ``state``, with ``offset`` added to each anchor's logit."""
    names = [name for name in state if name.startswith("locator.rpn.predictors.") and name.endswith(".bias")]
    return {
        name: state[name] + state[name].new_tensor([offset, 0, 0, 0, 0]).repeat(len(state[name]) // 5) for name in names
    }

"""The fine-tuning recipes, each as a list of stages for the trainer."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from rfcn3000.model.heads import HeadOutputs
from rfcn3000.model.losses import Losses
from rfcn3000.model.paper_losses import compute_paper_roi_losses, compute_paper_rpn_losses
from rfcn3000.model.rfcn import RFCN
from rfcn3000.training.data_loader import ImageBatch, TrainingDataset, create_data_loader
from rfcn3000.training.feature_cache import FeatureBatch, FeatureCache
from rfcn3000.training.optim import compute_warmup_step_decay, create_pyramid_optimizers
from rfcn3000.training.trainer import Stage

# The quick recipe's learning rates, relative to the run's. A vote averages P x P maps, so new maps need a higher one.
_BACKBONE_FACTOR, _CLASSIFIER_FACTOR, _NEW_SCORE_MAP_FACTOR = 0.03, 0.5, 4


def create_stages(model: RFCN, dataset: TrainingDataset) -> list[Stage]:
    """Return the stages of ``dataset.config.recipe``. The last one leaves ``model`` trained."""
    factories = {"quick": _create_quick_stages, "joint": _create_joint_stages, "four-step": _create_four_step_stages}
    return factories[dataset.config.recipe](model, dataset)


def _create_quick_stages(model: RFCN, dataset: TrainingDataset) -> list[Stage]:
    """One stage, with adaptive optimizers."""
    heads, locator, config = model.heads, model.heads.locator, dataset.config
    factors: dict[nn.Module, float] = {model.backbone: _BACKBONE_FACTOR, heads.fine_grained: _CLASSIFIER_FACTOR}
    optimizers = []
    if model.config.design == "paper":  # Its layers are so wide that Muon would cost more than it gains.
        factors |= {locator.neck: 1, locator.rpn: 1, locator.objectness: _NEW_SCORE_MAP_FACTOR, heads.fine_grained: 1}
    else:
        optimizers = create_pyramid_optimizers(locator, config.learning_rate)
    groups = [{"params": _get_trainable(part), "lr": factor * config.learning_rate} for part, factor in factors.items()]
    optimizers.append(torch.optim.AdamW(groups, weight_decay=0.05, fused=True))
    return [_create_stage("quick", model, dataset, optimizers, _create_loss_function(model, dataset))]


def _create_joint_stages(model: RFCN, dataset: TrainingDataset) -> list[Stage]:
    """The RPN and the detector are trained together."""
    return [_create_sgd_stage("joint", model, dataset, _get_trainable(model), _create_loss_function(model, dataset))]


def _create_four_step_stages(model: RFCN, dataset: TrainingDataset) -> list[Stage]:
    """An RPN and a detector each tune their own backbone. Both are then trained again on the detector's."""
    first = copy.deepcopy(model)

    def run_model(source: RFCN, batch: ImageBatch, **options: torch.Tensor | int) -> HeadOutputs:
        sizes = batch.targets.image_size
        outputs: HeadOutputs = source.heads(source.backbone(batch.images, sizes), sizes, **options)
        return outputs

    def compute_rpn_losses(source: RFCN, batch: ImageBatch) -> Losses:
        return compute_paper_rpn_losses(run_model(source, batch, proposal_count=1).rpn, batch.targets)

    def compute_detector_losses(proposer: RFCN, batch: ImageBatch) -> Losses:
        if proposer is model:
            outputs = run_model(model, batch, extra_rois=batch.targets.boxes)
        else:
            with torch.no_grad():
                rois = run_model(proposer, batch, extra_rois=batch.targets.boxes).rois
            outputs = run_model(model, batch, proposal_count=0, extra_rois=rois)
        return compute_paper_roi_losses(model.heads, model.class_scorer, outputs, batch.targets, dataset.config.ohem)

    backbone, rpn = _get_trainable(model.backbone), _get_rpn_parameters(model)
    detector = [parameter for parameter in model.heads.parameters() if parameter not in set(rpn)]
    first_rpn = _get_trainable(*first.backbone.stages[:-1]) + _get_rpn_parameters(first)
    return [
        _create_sgd_stage("1-rpn", first, dataset, first_rpn, partial(compute_rpn_losses, first)),
        _create_sgd_stage("2-detector", model, dataset, backbone + detector, partial(compute_detector_losses, first)),
        _create_sgd_stage("3-rpn", model, dataset, rpn, partial(compute_rpn_losses, model)),
        _create_sgd_stage("4-detector", model, dataset, detector, partial(compute_detector_losses, model)),
    ]


def _create_loss_function(model: RFCN, dataset: TrainingDataset) -> Callable[..., Losses]:
    class_weights = dataset.class_weights.to(model.device)

    def compute_losses(batch: ImageBatch | FeatureBatch) -> Losses:
        sizes = batch.targets.image_size
        features = batch.features if isinstance(batch, FeatureBatch) else model.backbone(batch.images, sizes)
        return model.compute_head_losses(features, batch.targets, class_weights, dataset.config.ohem)

    return compute_losses


def _create_sgd_stage(
    name: str,
    model: RFCN,
    dataset: TrainingDataset,
    parameters: Iterable[nn.Parameter],
    compute_losses: Callable[..., Losses],
) -> Stage:
    optimizer = torch.optim.SGD(parameters, dataset.config.learning_rate, momentum=0.9, weight_decay=5e-4)
    return replace(_create_stage(name, model, dataset, [optimizer], compute_losses), schedule=compute_warmup_step_decay)


def _create_stage(
    name: str,
    model: RFCN,
    dataset: TrainingDataset,
    optimizers: list[torch.optim.Optimizer],
    compute_losses: Callable[..., Losses],
) -> Stage:
    config = dataset.config
    step_count = config.count_steps(len(dataset.samples))

    def load_batches(start_step: int) -> Iterator[ImageBatch] | Iterator[FeatureBatch]:
        if config.feature_reuse_count > 1:
            return FeatureCache(dataset, model.backbone, step_count).load_batches(start_step)
        loader = create_data_loader(dataset, range(start_step, step_count), config.batch_size, model.device)
        return (batch.to(model.device) for batch in loader)

    module = model if config.train_backbone else model.heads
    return Stage(
        name, model, optimizers, step_count, load_batches, compute_losses, config.epochs, checkpoint_module=module
    )


def _get_rpn_parameters(model: RFCN) -> list[nn.Parameter]:
    locator = model.heads.locator
    return _get_trainable(locator.neck.get_submodule("rpn_hidden"), locator.rpn)


def _get_trainable(*modules: nn.Module) -> list[nn.Parameter]:
    return [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]

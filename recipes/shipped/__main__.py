"""Train the pretrained weights: python -m recipes.shipped DATA

DATA holds the datasets of sources.toml. Repeating the command resumes the run.
"""

import argparse
import copy
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils import parametrize

from recipes.shipped.batch_cache import create_schedule, load_cached_batches
from recipes.shipped.distillation import CropTeacher
from recipes.shipped.losses import CorpusLosses, EncodedBatch, HierarchicalShift
from recipes.shipped.model import BACKBONE, blend_locator, compress_model, create_model, fit_statistics, imprint_classes
from recipes.shipped.samples import OBJECT_CENTRIC_PERIOD, CorpusDataset, SourceBatch
from recipes.shipped.sources import read_corpus
from rfcn3000 import checkpoint, inference
from rfcn3000.model.rfcn import RFCN
from rfcn3000.training import TrainingEvent, distributed
from rfcn3000.training.data_loader import create_data_loader
from rfcn3000.training.optim import create_pyramid_optimizers
from rfcn3000.training.trainer import Stage, Trainer

_STAGE_NAME = "pretraining"
_REFERENCE_BATCH_SIZE = 48  # Of the learning rates.
_LOCATOR_LEARNING_RATE, _CLASSIFIER_LEARNING_RATE, _SHIFT_LEARNING_RATE = 1.2e-3, 3e-4, 4e-4
_BACKBONE_LEARNING_RATES = 8e-5, 8e-5, 4e-5  # Of the last three stages.
_CROP_FRACTION = 3 / 8  # The side of the teacher's crops, relative to the image size.
_STATISTICS_SAMPLE_COUNT = 400
_MODEL_SAVE_INTERVAL = 240  # Seconds between intermediate models.
_DECAY_FRACTION, _WARMUP_FRACTION = 0.7, 0.02


def compute_learning_rate_factor(step: int, step_count: int, batch_size: int) -> float:
    """A linear warm-up, a constant phase and a linear decay to 0, scaled by the square root of the batch size."""
    factor = min((step + 1) / (_WARMUP_FRACTION * step_count), 1, (1 - step / step_count) / _DECAY_FRACTION)
    return factor * math.sqrt(batch_size / _REFERENCE_BATCH_SIZE)


def create_optimizers(model: RFCN, train_backbone: bool) -> list[torch.optim.Optimizer]:
    branch = dict(model.heads.fine_grained.named_parameters())
    groups = [
        {"params": [p for name, p in branch.items() if "classifier" not in name], "lr": _CLASSIFIER_LEARNING_RATE},
        {"params": [p for name, p in branch.items() if name.endswith(".shift")], "lr": _SHIFT_LEARNING_RATE},
    ]
    if train_backbone:
        stages = zip(model.backbone.stages[2:], _BACKBONE_LEARNING_RATES, strict=True)
        groups += [{"params": list(stage.parameters()), "lr": rate, "weight_decay": 0} for stage, rate in stages]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    return [*create_pyramid_optimizers(model.heads.locator, _LOCATOR_LEARNING_RATE), adamw]


def train_model(arguments: argparse.Namespace) -> None:
    device, batch_size = inference.select_device(arguments.device), arguments.batch_size
    precision = inference.select_precision("auto", device)
    model = create_model(arguments.initial_model, arguments.backbone).to(device)
    initial_state = copy.deepcopy(model.heads.state_dict())
    teacher = checkpoint.load_backbone(BACKBONE, arguments.backbone).to(device)
    model.set_precision(*precision)
    teacher.set_precision(*precision)
    corpus = read_corpus(arguments.data, model.config.classes)
    for source in corpus.sources:
        distributed.log_message(f"{source.name}: {len(source.samples):,} images, {len(source.samples.boxes):,} boxes")
    dataset = CorpusDataset(corpus, arguments.image_size)

    def load_batches(start_step: int, stop_step: int = arguments.steps) -> Iterator[SourceBatch]:
        loader = create_data_loader(dataset, range(start_step, stop_step), batch_size, device, dataset.collate)
        return (batch.to(device) for batch in loader)

    statistics_step_count = min(arguments.steps, math.ceil(_STATISTICS_SAMPLE_COUNT / batch_size))
    if not model.heads.standardise.is_fitted:
        fit_statistics(model, load_batches(0, statistics_step_count))
    crop_size = round(_CROP_FRACTION * arguments.image_size)
    losses = CorpusLosses(model, CropTeacher(teacher, list(model.config.classes.values()), crop_size), corpus)
    classifier = model.heads.fine_grained.classifier
    is_resumed = (arguments.work / f"{_STAGE_NAME}.pt").exists()
    if not is_resumed and losses.own_masks[:, ~classifier.weight.any(1)].any():
        imprint_classes(model, losses.own_masks, load_batches(0, statistics_step_count))
    for name in ("weight", "bias"):
        shift = HierarchicalShift(losses.get_shift_basis(), getattr(classifier, name))
        parametrize.register_parametrization(classifier, name, shift)
    if arguments.compile:
        for stage in (*model.backbone.stages[1:], *teacher.get_stages()[1:]):
            for block in stage.blocks:
                block.compile(dynamic=False)
        torch._dynamo.config.recompile_limit = 32  # One graph for each stage and input size.

    def save_model() -> None:
        head_state = blend_locator(model, initial_state, arguments.blend)
        checkpoint.save_model(compress_model(model, head_state, teacher, arguments.backbone), arguments.output)

    save_times = [time.monotonic()]

    def report_progress(event: TrainingEvent) -> None:
        distributed.log_message(f"Step {event.step}: " + ", ".join(f"{k} {v:.3f}" for k, v in event.losses.items()))
        if time.monotonic() > save_times[-1] + _MODEL_SAVE_INTERVAL:
            save_times.append(time.monotonic())
            save_model()

    train_backbone = not arguments.freeze_backbone
    optimizers, module = create_optimizers(model, train_backbone), model if train_backbone else model.heads
    schedule = partial(compute_learning_rate_factor, batch_size=batch_size)
    stage = Stage(_STAGE_NAME, model, optimizers, arguments.steps, load_batches, losses, 1, schedule, module)
    if arguments.epochs > 1:
        batch_indices, directory = create_schedule(arguments.steps, arguments.epochs), arguments.work / "batches"

        def encode_batch(index: int) -> EncodedBatch:
            return losses.encode_batch(next(load_batches(index, index + 1)))

        stage = replace(
            stage,
            load_batches=lambda step: load_cached_batches(batch_indices[step:], encode_batch, directory),
            compute_losses=losses.compute_head_losses,
        )
    Trainer(stage, arguments.work, callbacks=[report_progress]).train()
    save_model()


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory of the datasets")
    parser.add_argument("--work", type=Path, default=Path("runs/shipped"), help="the checkpoint directory")
    parser.add_argument("--output", type=Path, default=Path("runs/shipped"), help="the model directory")
    parser.add_argument("--initial-model", type=Path, help="start from these weights instead of new heads")
    parser.add_argument("--backbone", type=Path, help="the directory of the backbone's weights, for offline use")
    parser.add_argument("--device", help="a torch device")
    parser.add_argument("--steps", type=int, default=10000, help="the length of the schedule")
    parser.add_argument(
        "--batch-size", type=int, default=_REFERENCE_BATCH_SIZE, help=f"a multiple of {OBJECT_CENTRIC_PERIOD}"
    )
    parser.add_argument("--image-size", type=int, default=512, help="the side of the training samples")
    parser.add_argument("--freeze-backbone", action="store_true", help="train the heads alone, which suits a CPU")
    parser.add_argument("--epochs", type=int, default=1, help="use each batch this often, from stored features")
    parser.add_argument("--blend", type=float, default=1, help="the fraction of the locator's change that is saved")
    parser.add_argument("--compile", action="store_true", help="run the backbone's blocks through torch.compile")
    arguments = parser.parse_args(argv)
    if arguments.batch_size % OBJECT_CENTRIC_PERIOD:
        parser.error(f"--batch-size must be a multiple of {OBJECT_CENTRIC_PERIOD}, got {arguments.batch_size}")
    if arguments.epochs > 1 and (not arguments.freeze_backbone or distributed.get_world_size() > 1):
        parser.error(f"--epochs {arguments.epochs} needs --freeze-backbone and a single process")
    return arguments


if __name__ == "__main__":
    train_model(parse_arguments())

"""The training loop."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rfcn3000.model.losses import Losses
from rfcn3000.training import distributed
from rfcn3000.training.callbacks import Callback, TrainingEvent
from rfcn3000.training.optim import compute_warmup_linear_decay
from rfcn3000.training.state import MetricValues, TrainerState

_MAX_GRADIENT_NORM = 10.0
_HISTORY_ROW_COUNT = 100
_MAX_UNREAD_STEPS = 25  # The host reads the losses, and may save a checkpoint, at least this often.
_CHECKPOINT_INTERVAL = 20.0  # Seconds, or longer, so that saving takes at most 1% of the time.
_GRADIENT_NORM = "gradient norm"


@dataclass(frozen=True)
class Stage:
    """One part of a run: which parameters are trained, on which batches, with which losses."""

    name: str
    model: nn.Module
    optimizers: Sequence[torch.optim.Optimizer]  # All other parameters of the model are frozen.
    step_count: int
    load_batches: Callable[[int], Iterable[Any]]  # From a given step on. A batch must depend on its step alone.
    compute_losses: Callable[[Any], Losses]  # Of a batch. It may use torch's global RNG.
    epoch_count: int = 1
    schedule: Callable[[int, int], float] = compute_warmup_linear_decay
    checkpoint_module: nn.Module | None = None  # The part of the model to store, if the rest never changes.


@dataclass(frozen=True)
class ValidationHook:
    evaluate: Callable[[], MetricValues]  # The weights with the highest sum of these metrics are kept.
    validation_count: int  # Evenly spaced, and the last at the end.
    early_stopping_count: int | None = None  # Stop after this many validations without an improvement.


class _Objective(nn.Module):
    """Presents a stage's losses as a forward pass, which is what DistributedDataParallel wraps."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.model, self.compute_losses = stage.model, stage.compute_losses

    def forward(self, batch: Any) -> Losses:
        return self.compute_losses(batch)


class Trainer:
    """Runs a stage. A new trainer with the same directory resumes from its checkpoint, to the same result.

    Args:
        stage: What to train.
        checkpoint_directory: Holds the checkpoint, which is named after the stage.
        seed: With the step and the rank, it seeds torch's RNG for each step.
        validation: Runs on rank 0.
        callbacks: Run on rank 0, for each history row.
    """

    def __init__(
        self,
        stage: Stage,
        checkpoint_directory: Path,
        seed: int = 0,
        validation: ValidationHook | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.stage, self.seed, self.validation, self.callbacks = stage, seed, validation, callbacks
        self._checkpoint_path = checkpoint_directory / f"{stage.name}.pt"
        self._module = stage.checkpoint_module or stage.model
        groups = [group for optimizer in stage.optimizers for group in optimizer.param_groups]
        self._peak_learning_rates = [group["lr"] for group in groups]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._device = self._parameters[0].device
        stage.model.requires_grad_(False)
        for parameter in self._parameters:
            parameter.requires_grad_()
        self.state = TrainerState.restore(self._checkpoint_path, self._module, stage.optimizers)
        self.should_stop = False  # Set by a callback or by early stopping, possibly at the last step.
        self._objective: nn.Module = _Objective(stage)
        if distributed.get_world_size() > 1:
            self._objective = DistributedDataParallel(self._objective)
        self._unread_losses: list[torch.Tensor] = []  # On the device, one row for each step.
        self._loss_names: list[str] = []

    @property
    def is_finished(self) -> bool:
        """Whether all steps have run, or early stopping has ended the stage."""
        return self.state.step >= self.stage.step_count or self._should_stop_early()

    def train(self) -> TrainerState:
        """Run the remaining steps, and leave the model in evaluation mode with its best weights."""
        cuda_devices = [self._device] if self._device.type == "cuda" else []
        with (
            torch.random.fork_rng(cuda_devices),
            torch.enable_grad(),
            torch.autocast(self._device.type, enabled=False, cache_enabled=False),  # A caller's would round the boxes.
        ):
            if not self.is_finished:
                self._run_steps()
        self.stage.model.eval().zero_grad()
        if self.state.best_weights:
            self._module.load_state_dict(self.state.best_weights)
        return self.state

    def run_step(self, batch: Any) -> None:
        """Update the parameters from one batch. This does not synchronize with the device."""
        stage, step = self.stage, self.state.step
        seed = hash((self.seed, step, distributed.get_rank())) % 2**32
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        groups = (group for optimizer in stage.optimizers for group in optimizer.param_groups)
        for group, peak in zip(groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak * stage.schedule(step, stage.step_count)

        losses = self._objective(batch)
        values = torch.stack(list(losses.values()))
        values.sum().backward()
        norm = nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        for optimizer in stage.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self._loss_names = list(losses)
        self._unread_losses.append(torch.cat([values.detach(), norm[None]]))
        self.state.step += 1

    def _run_steps(self) -> None:
        stage, state = self.stage, self.state
        validation_steps = _space_evenly(self.validation.validation_count if self.validation else 0, stage.step_count)
        epoch_steps = _space_evenly(stage.epoch_count, stage.step_count)
        history_steps = _space_evenly(_HISTORY_ROW_COUNT, stage.step_count) | epoch_steps | validation_steps
        next_save_time = time.monotonic() + _CHECKPOINT_INTERVAL
        remaining = iter(stage.load_batches(state.step))
        batches = chain([next(remaining)], remaining)  # The first is slow to load, and would distort the bar's rate.
        stage.model.train().zero_grad()
        with distributed.create_progress_bar(batches, stage.name, stage.step_count, "step", initial=state.step) as bar:
            for batch in bar:
                self.run_step(batch)
                if state.step not in history_steps and state.step % _MAX_UNREAD_STEPS:
                    continue
                self._read_losses()
                if state.step in history_steps:
                    losses = state.append_history_row()
                    bar.set_postfix(loss=sum(losses.values()), refresh=False)
                    self.should_stop = self._report_progress(losses, state.step in validation_steps)
                is_last = self.should_stop or state.step == stage.step_count
                if is_last or state.step in validation_steps or time.monotonic() > next_save_time:
                    next_save_time = self._save_checkpoint()
                if is_last and state.step < stage.step_count:
                    break

    def _read_losses(self) -> None:
        """Copy the losses to the host. This precedes every save, so non-finite weights are never stored."""
        rows = distributed.all_reduce_mean(torch.stack(self._unread_losses)).tolist()
        self._unread_losses.clear()
        for step, row in enumerate(rows, self.state.step - len(rows)):
            for name, value in zip([*(f"{name} loss" for name in self._loss_names), _GRADIENT_NORM], row, strict=True):
                if not math.isfinite(value):
                    raise FloatingPointError(
                        f"The {name} is {value} at step {step} of {self.stage.name}. "
                        "The learning rate is probably too high: start a new run with a lower rate."
                    )
            self.state.pending_losses.append(dict(zip(self._loss_names, row, strict=False)))

    def _report_progress(self, losses: MetricValues, should_validate: bool) -> bool:
        """Validate if it is due, and run the callbacks. Returns whether to stop."""
        stage, state = self.stage, self.state
        metrics, is_best = {}, False
        if self.validation and should_validate:
            metrics = distributed.run_on_main_process(self.validation.evaluate)
            is_best = state.record_metrics(metrics, self._module)
        epoch = state.step * stage.epoch_count // stage.step_count
        event = TrainingEvent(
            stage.name, state.step, stage.step_count, epoch, losses, metrics, is_best, state.history, stage.model
        )

        def run_callbacks() -> bool:
            for callback in self.callbacks:
                callback(event)
            return event.should_stop

        should_stop = distributed.run_on_main_process(run_callbacks)
        stage.model.train()  # A callback may have changed the mode.
        return should_stop or self._should_stop_early()

    def _should_stop_early(self) -> bool:
        limit = self.validation.early_stopping_count if self.validation else None
        return limit is not None and self.state.count_validations_since_best() >= limit

    def _save_checkpoint(self) -> float:
        """Returns the time at which the next checkpoint is due."""
        start_time = time.monotonic()
        if distributed.get_rank() == 0:
            self.state.save(self._checkpoint_path, self._module, self.stage.optimizers)
        return start_time + max(_CHECKPOINT_INTERVAL, 100 * (time.monotonic() - start_time))


def _space_evenly(count: int, step_count: int) -> set[int]:
    """Return up to ``count`` evenly spaced step numbers, the last of which is ``step_count``."""
    return {math.ceil(step_count * index / count) for index in range(1, count + 1)}

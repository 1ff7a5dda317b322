"""What the trainer reports to callbacks, and the TensorBoard callback."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from rfcn3000.training.state import MetricValues


@dataclass
class TrainingEvent:
    """Passed to each callback after every epoch and validation, and at least 100 times in a longer run.

    Attributes:
        stage: The stage's name. Only the "four-step" recipe has more than one.
        step: The number of completed steps of this stage.
        step_count: The number of steps that it will run.
        epoch: The number of completed epochs.
        losses: The mean of each loss since the previous event.
        metrics: "ap" and "ap50" if a validation just ran, else empty.
        is_best: Whether the current weights are the best so far, and have been kept.
        history: The rows of history.csv so far.
        model: The model that is being trained.
        should_stop: Set it to True to end the run, which keeps its best weights and can be resumed.
    """

    stage: str
    step: int
    step_count: int
    epoch: int
    losses: MetricValues
    metrics: MetricValues
    is_best: bool
    history: list[MetricValues] = field(repr=False)
    model: nn.Module = field(repr=False)
    should_stop: bool = False


Callback = Callable[[TrainingEvent], object]


class TensorBoardLogger:
    """A callback that writes the losses and the validation metrics for TensorBoard.

    Args:
        log_directory: Where to write the event files. A resumed run may use the same one.
    """

    def __init__(self, log_directory: str | os.PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ModuleNotFoundError('TensorBoard logs need an extra: pip install "rfcn3000[tensorboard]"') from error
        self._writer_type, self._log_directory = SummaryWriter, Path(log_directory).expanduser()
        self._writer: SummaryWriter | None = None

    def __call__(self, event: TrainingEvent) -> None:
        self._writer = self._writer or self._writer_type(self._log_directory)  # Only rank 0 creates a file.
        for group, values in ((f"{event.stage}_loss", event.losses), ("validation", event.metrics)):
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, event.step)
        self._writer.flush()

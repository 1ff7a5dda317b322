"""The trainer's state, and the training checkpoint that stores it with the model and the optimizers."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from rfcn3000.utils.file_io import write_atomically

MetricValues = dict[str, float]
METRIC_TITLES = {"ap50": "AP50", "ap": "AP"}  # The keys of a history row other than "step" and the losses.
_FORMAT_VERSION = 3


@dataclass
class TrainerState:
    step: int = 0  # The number of completed steps.
    history: list[MetricValues] = field(default_factory=list)  # "step", the mean losses since the last row, metrics.
    pending_losses: list[MetricValues] = field(default_factory=list)  # Those of each step since the last row.
    best_metrics: MetricValues = field(default_factory=dict)
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def append_history_row(self) -> MetricValues:
        """Average the pending losses into a new history row, and return those averages."""
        rows, self.pending_losses = self.pending_losses, []
        means = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        self.history.append({"step": self.step, **means})
        return means

    def record_metrics(self, metrics: MetricValues, module: nn.Module) -> bool:
        """Add metrics to the last row. Unless an earlier sum of them was higher, keep the weights and return True."""
        self.history[-1] |= metrics
        if sum(metrics.values()) < sum(self.best_metrics.values()):
            return False
        self.best_metrics = metrics
        self.best_weights = {name: values.to("cpu", copy=True) for name, values in module.state_dict().items()}
        return True

    def count_validations_since_best(self) -> int:
        """Return the number of validations after the first that reached ``best_metrics``."""
        names = self.best_metrics.keys()
        totals = [sum(row[name] for name in names) for row in self.history if names and names <= row.keys()]
        return len(totals) - 1 - totals.index(max(totals)) if totals else 0

    def save(self, path: Path, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        content = {
            "version": _FORMAT_VERSION,
            "done": self.step,
            "history": self.history,
            "pending": self.pending_losses,
            "best_scores": self.best_metrics,
            "best_weights": self.best_weights,
            "model": module.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        }
        buffer = io.BytesIO()  # Given a path, torch.save would report a full disk as an error of its own.
        torch.save(content, buffer)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    @classmethod
    def restore(cls, path: Path, module: nn.Module, optimizers: Sequence[Optimizer]) -> Self:
        """Load a checkpoint into the module and the optimizers. If it does not exist, return the initial state."""
        if not path.exists():
            return cls()
        try:
            content = torch.load(path, "cpu", weights_only=True)
        except Exception as error:  # The exception type depends on the corruption.
            raise ValueError(
                f"{path} is corrupt ({type(error).__name__}). Copy it again, or delete it to repeat that stage."
            ) from error
        if content["version"] > _FORMAT_VERSION:
            raise ValueError(f"{path} has format version {content['version']}. Upgrade rfcn3000 to resume it.")
        content = _migrate_checkpoint(content)
        module.load_state_dict(content["model"])
        for optimizer, optimizer_state in zip(optimizers, content["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        return cls(*(content[key] for key in ("done", "history", "pending", "best_scores", "best_weights")))


def _migrate_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Convert a stored checkpoint to the current format."""
    if content["version"] < 2:
        content |= {"history": [], "pending": [], "best_scores": {}, "best_weights": {}}
    if content["version"] < 3:
        for key in ("history", "pending"):
            content[key] = [
                {"classification" if name == "naming" else name: value for name, value in row.items()}
                for row in content[key]
            ]
    return content

"""Optimizers and learning-rate schedules."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch

from rfcn3000.model.heads import ClassAgnosticDetector

_NEWTON_SCHULZ_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum for hidden weight matrices, scaled so that AdamW's hyperparameters carry over.

    ``torch.optim.Muon`` accepts no convolutions, and runs in bfloat16, which most CPUs emulate.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float, weight_decay: float, momentum: float = 0.9):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            updates_by_shape: dict[torch.Size, list[tuple[torch.Tensor, torch.Tensor]]] = {}
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                update = weight.grad.lerp(velocity, group["momentum"]).flatten(1)
                updates_by_shape.setdefault(update.shape, []).append((weight, update))
            for shape, pairs in updates_by_shape.items():
                weights, updates = zip(*pairs, strict=True)
                for weight, direction in zip(weights, _orthogonalize(torch.stack(updates)), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(direction.reshape(weight.shape), alpha=0.2 * group["lr"] * max(shape) ** 0.5)


def create_pyramid_optimizers(locator: ClassAgnosticDetector, learning_rate: float) -> list[torch.optim.Optimizer]:
    """Return Muon for the weight matrices of the feature pyramid, and AdamW for the other parameters."""
    matrices = {weight for weight in locator.neck.parameters() if weight.ndim > 1}
    others = [parameter for parameter in locator.parameters() if parameter not in matrices]
    return [
        Muon([parameter for parameter in locator.parameters() if parameter in matrices], learning_rate, 0.1),
        torch.optim.AdamW(others, learning_rate / 2, weight_decay=0),
    ]


def compute_warmup_linear_decay(step: int, step_count: int) -> float:
    """Return the learning-rate factor: a warm-up for 3% of the steps, and a linear decay to 0."""
    return min((step + 1) / (0.03 * step_count), 1 - step / step_count)


def compute_warmup_step_decay(step: int, step_count: int) -> float:
    """Return the papers' learning-rate factor: a warm-up of at most 1,000 steps, and 0.1 in the last quarter."""
    return min(1, (step + 1) / min(1000, 0.1 * step_count)) * (1 if step < 0.75 * step_count else 0.1)


def _orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Push the singular values of matrices [N, rows, columns] towards 1, with five Newton-Schulz iterations.

    Each iteration multiplies by a polynomial of the Gram matrix, so they all run on that smaller square matrix.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    gram, factors = x @ x.mT, []
    for iteration in range(_NEWTON_SCHULZ_ITERATIONS):
        factors.append(torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315))
        factors[-1].diagonal(dim1=1, dim2=2).add_(3.4445)
        if iteration < _NEWTON_SCHULZ_ITERATIONS - 1:
            gram = factors[-1] @ gram @ factors[-1]
    return reduce(torch.bmm, factors) @ x

"""The stored formats of the training checkpoint."""

import pytest
import torch
from torch import nn

from rfcn3000.training.state import TrainerState

VERSION_2_FIELDS = {
    "history": [{"step": 5, "roi_box": 0.5, "naming": 0.25, "ap50": 0.75}],
    "pending": [{"roi_box": 0.4, "naming": 0.2}],
    "best_scores": {"ap50": 0.75},
    "best_weights": {"bias": torch.tensor([3.0])},
}
VERSION_2_STATE = TrainerState(
    step=6,
    history=[{"step": 5, "roi_box": 0.5, "classification": 0.25, "ap50": 0.75}],
    pending_losses=[{"roi_box": 0.4, "classification": 0.2}],
    best_metrics={"ap50": 0.75},
    best_weights={"bias": torch.tensor([3.0])},
)


def create_model_and_optimizer():
    model = nn.Linear(2, 1)
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize(
    ("version", "fields", "expected"), [(1, {}, TrainerState(step=6)), (2, VERSION_2_FIELDS, VERSION_2_STATE)]
)
def test_restore_migrates_an_older_checkpoint(tmp_path, version, fields, expected):
    stored_model, stored_optimizer = create_model_and_optimizer()
    stored_model(torch.ones(2)).backward()
    stored_optimizer.step()
    content = {"done": 6, "model": stored_model.state_dict(), "optimizers": [stored_optimizer.state_dict()]}
    torch.save({"version": version, **content, **fields}, tmp_path / "quick.pt")

    model, optimizer = create_model_and_optimizer()
    assert TrainerState.restore(tmp_path / "quick.pt", model, [optimizer]) == expected
    torch.testing.assert_close(model.state_dict(), stored_model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], stored_optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("write", "message"),
    [(lambda path: path.write_text("half"), "corrupt"), (lambda path: torch.save({"version": 9}, path), "Upgrade")],
)
def test_restore_rejects_a_corrupt_or_newer_checkpoint(tmp_path, write, message):
    write(tmp_path / "quick.pt")
    with pytest.raises(ValueError, match=message):
        TrainerState.restore(tmp_path / "quick.pt", nn.Linear(2, 1), [])

"""The training loop, on a linear model."""

import sys
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import distributed as dist
from torch import nn

from rfcn3000 import TensorBoardLogger
from rfcn3000.training import distributed, trainer
from rfcn3000.training.optim import Muon
from rfcn3000.training.trainer import Stage, Trainer, ValidationHook
from rfcn3000.utils.threads import register_fork_handler


def create_stage(interrupt_step=None, transform_loss=lambda loss, step: loss):
    """A stage of 150 steps in 3 epochs, whose loss is random."""
    torch.manual_seed(1)
    model = nn.Linear(4, 3)

    def compute_losses(step):
        if step == interrupt_step:
            raise KeyboardInterrupt
        return {"fit": transform_loss((model(torch.randn(8, 4)) - 1).square().mean(), step)}

    optimizers = [Muon([model.weight], 0.02, 0.1), torch.optim.AdamW([model.bias], 0.02)]
    return Stage("linear", model, optimizers, 150, lambda start_step: range(start_step, 150), compute_losses, 3)


def create_hook(stage, scores, validation_count=3, early_stopping_count=None):
    """Return a hook that reports ``scores`` in turn, and the list of the weights that it has evaluated."""
    remaining_scores, evaluated_weights = iter(scores), []

    def evaluate():
        evaluated_weights.append(stage.model.weight.detach().clone())
        return {"ap": next(remaining_scores)}

    return ValidationHook(evaluate, validation_count, early_stopping_count), evaluated_weights


@pytest.mark.parametrize("scores", [[0.1, 0.2, 0.3], [0.9, 0.2, 0.3]])
def test_interrupted_run_resumes_to_the_same_best_weights_and_history(tmp_path, scores):
    complete, interrupted, resumed = create_stage(), create_stage(interrupt_step=120), create_stage(interrupt_step=99)
    hook, evaluated_weights = create_hook(complete, scores)
    expected = Trainer(complete, tmp_path / "complete", validation=hook).train()
    with pytest.raises(KeyboardInterrupt):
        Trainer(interrupted, tmp_path, validation=create_hook(interrupted, scores[:2])[0]).train()
    state = Trainer(resumed, tmp_path, validation=create_hook(resumed, scores[2:])[0]).train()

    assert (state.history, state.best_metrics) == (expected.history, {"ap": max(scores)})
    assert torch.equal(resumed.model.weight, evaluated_weights[scores.index(max(scores))])


def test_checkpoint_between_history_rows_keeps_the_pending_losses(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_save_checkpoint", lambda self, save=Trainer._save_checkpoint: 0 * save(self))
    monkeypatch.setattr(trainer, "_CHECKPOINT_INTERVAL", 0)
    monkeypatch.setattr(trainer, "_HISTORY_ROW_COUNT", 1)
    expected = Trainer(create_stage(), tmp_path / "complete").train()
    with pytest.raises(KeyboardInterrupt):
        Trainer(create_stage(interrupt_step=80), tmp_path).train()
    resumed = Trainer(create_stage(), tmp_path)
    assert (resumed.state.step, len(resumed.state.pending_losses)) == (75, 25)
    assert resumed.train().history == expected.history


def test_seed_determines_the_result(tmp_path):
    first, same, other = (
        Trainer(create_stage(), tmp_path / str(index), seed).train().history for index, seed in enumerate([1, 1, 2])
    )
    assert first == same != other


def test_callbacks_receive_each_history_row_epoch_and_validation(tmp_path):
    stage, events = create_stage(), []
    hook, _ = create_hook(stage, [0.2, 0.1, 0.3])
    history = Trainer(stage, tmp_path, validation=hook, callbacks=[events.append]).train().history

    assert [{"step": event.step, **event.losses, **event.metrics} for event in events] == history
    assert len(events) >= 100
    assert all(event.epoch == event.step // 50 and event.model is stage.model for event in events)
    validations = [(event.step, event.metrics["ap"], event.is_best) for event in events if event.metrics]
    assert validations == [(50, 0.2, True), (100, 0.1, False), (150, 0.3, True)]


def test_run_that_a_callback_stopped_resumes_to_the_same_result(tmp_path):
    def stop(event):
        event.model.eval()
        event.should_stop = event.step == 60

    complete, resumed = create_stage(), create_stage(interrupt_step=59)
    expected = Trainer(complete, tmp_path / "complete").train()
    assert Trainer(create_stage(), tmp_path, callbacks=[stop]).train().step == 60
    assert Trainer(resumed, tmp_path).train().history == expected.history
    assert torch.equal(resumed.model.weight, complete.model.weight)


@pytest.mark.parametrize(
    ("scores", "best_index"),
    [([0.5, 0.4, 0.3], 0), ([0.5, 0.4, 0.6, 0.1, 0.2], 2), ([0.5, 0.5, 0.5], 2)],
    ids=["decreasing", "an improvement resets the count", "a tie is no improvement"],
)
def test_early_stopping_ends_the_run_with_the_best_weights_and_is_final(tmp_path, scores, best_index):
    stage = create_stage()
    hook, evaluated_weights = create_hook(stage, scores, validation_count=10, early_stopping_count=2)
    for _ in range(2):
        assert Trainer(stage, tmp_path, validation=hook).train().step == 15 * len(scores)
        assert torch.equal(stage.model.weight, evaluated_weights[best_index])


@pytest.mark.parametrize(
    ("corrupt_loss", "message"),
    [(lambda loss: loss * torch.nan, "fit loss is nan"), (lambda loss: (0 * loss).sqrt(), "gradient norm is nan")],
)
def test_non_finite_value_stops_the_run_before_validation_callbacks_or_a_save(tmp_path, corrupt_loss, message):
    stage, events = create_stage(transform_loss=lambda loss, step: corrupt_loss(loss) if step == 99 else loss), []
    hook, evaluated_weights = create_hook(stage, [0.1, 0.2])
    with pytest.raises(FloatingPointError, match=f"{message} at step 99.*rate"):
        Trainer(stage, tmp_path, validation=hook, callbacks=[events.append]).train()

    checkpoint = torch.load(tmp_path / "linear.pt")
    assert (checkpoint["done"], len(evaluated_weights), events[-1].step) == (50, 1, 99)
    assert checkpoint["model"]["weight"].isfinite().all()


def test_trainer_preserves_the_rng_state_and_ignores_the_grad_mode_and_autocast_of_the_caller(tmp_path):
    expected = Trainer(create_stage(), tmp_path / "expected").train()
    stage = create_stage()
    rng_state = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert Trainer(stage, tmp_path).train().history == expected.history
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_tensorboard_logger_writes_the_losses_and_metrics(tmp_path):
    stage, logger = create_stage(), TensorBoardLogger(tmp_path / "logs")
    history = Trainer(stage, tmp_path, 0, create_hook(stage, [0.25, 0.5, 0.75])[0], [logger]).train().history
    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [(row.step, row.value) for row in logs.Scalars("validation/ap")] == [(50, 0.25), (100, 0.5), (150, 0.75)]
    losses = {row.step: row.value for row in logs.Scalars("linear_loss/fit")}
    assert losses == pytest.approx({row["step"]: row["fit"] for row in history})


def test_tensorboard_logger_without_tensorboard_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match=r"rfcn3000\[tensorboard\]"):
        TensorBoardLogger(tmp_path)


def train_deterministic_stage(directory):
    """Run 30 steps of SGD, which unlike Adam distinguishes a sum of gradients from their mean."""
    stage = create_stage()
    model, inputs = stage.model, torch.randn(150, 4, 4)

    def compute_losses(step):
        return {"fit": (model(inputs[step, distributed.get_local_batch_indices(4)]) - 1).square().mean()}

    def stop(event):
        event.should_stop = event.step == 30

    stage = replace(stage, optimizers=[torch.optim.SGD(model.parameters(), 0.05)], compute_losses=compute_losses)
    history = Trainer(stage, directory, callbacks=[stop]).train().history
    return model.state_dict(), history


def run_worker(rank, directory):
    dist.init_process_group("gloo", f"file://{directory}/store", world_size=2, rank=rank)
    torch.save(train_deterministic_stage(directory), directory / f"rank-{rank}.pt")
    with pytest.raises(ValueError, match=r"multiple of the world size \(2\), got 3"):
        distributed.get_local_batch_indices(3)
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="Needs fork, and no autograd threads")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_two_processes_average_their_gradients_and_losses_and_stop_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    register_fork_handler()
    expected = train_deterministic_stage(tmp_path / "single")
    torch.multiprocessing.start_processes(run_worker, [tmp_path], nprocs=2, start_method="fork")
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"rank-{rank}.pt"), expected, rtol=1e-5, atol=1e-6)

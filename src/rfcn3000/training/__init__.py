"""Training: one trainer, and the fine-tuning that ``Detector.train`` builds on it."""

from rfcn3000.training.callbacks import Callback, TensorBoardLogger, TrainingEvent
from rfcn3000.training.fine_tuning import TrainingResult, fine_tune

__all__ = ["Callback", "TensorBoardLogger", "TrainingEvent", "TrainingResult", "fine_tune"]

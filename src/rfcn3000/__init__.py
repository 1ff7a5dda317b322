"""Detect thousands of object classes with R-FCN-3000."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rfcn3000 import ops, outputs
    from rfcn3000.detections import Detections
    from rfcn3000.detector import Detector
    from rfcn3000.evaluation import Metrics
    from rfcn3000.object_index import Hit, IndexUpdate, ObjectIndex
    from rfcn3000.superclasses import Superclasses, build_superclasses
    from rfcn3000.tracking import ObjectCounter
    from rfcn3000.training import TensorBoardLogger, TrainingEvent, TrainingResult

__all__ = [
    "Detections",
    "Detector",
    "Hit",
    "IndexUpdate",
    "Metrics",
    "ObjectCounter",
    "ObjectIndex",
    "Superclasses",
    "TensorBoardLogger",
    "TrainingEvent",
    "TrainingResult",
    "build_superclasses",
    "ops",
    "outputs",
]
_LAZY_IMPORTS = {
    "Detections": "detections",
    "Detector": "detector",
    "Hit": "object_index",
    "IndexUpdate": "object_index",
    "Metrics": "evaluation",
    "ObjectCounter": "tracking",
    "ObjectIndex": "object_index",
    "Superclasses": "superclasses",
    "TensorBoardLogger": "training",
    "TrainingEvent": "training",
    "TrainingResult": "training",
    "build_superclasses": "superclasses",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that commands which need no model do not wait for torch."""
    if name in ("ops", "outputs"):
        return import_module(f"rfcn3000.{name}")
    if name in _LAZY_IMPORTS:
        return getattr(import_module(f"rfcn3000.{_LAZY_IMPORTS[name]}"), name)
    raise AttributeError(f"module 'rfcn3000' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

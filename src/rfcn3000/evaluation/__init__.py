"""Evaluate a detector on annotated images."""

from rfcn3000.evaluation.evaluator import evaluate, match_classes
from rfcn3000.evaluation.metrics import Metrics, compute_metrics
from rfcn3000.evaluation.predictions import MAX_DETECTIONS, SCORE_THRESHOLD, ImagePredictions

__all__ = [
    "MAX_DETECTIONS",
    "SCORE_THRESHOLD",
    "ImagePredictions",
    "Metrics",
    "compute_metrics",
    "evaluate",
    "match_classes",
]

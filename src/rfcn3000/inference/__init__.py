"""From decoded images to detections."""

from rfcn3000.inference.config import ImageSize, InferenceConfig
from rfcn3000.inference.devices import Precision, get_fastest_dtype, select_device, select_precision
from rfcn3000.inference.predictor import predict_batch, predict_image
from rfcn3000.inference.preprocess import parse_boxes, prepare_image
from rfcn3000.inference.scorers import create_scorer, get_scorer, parse_classes

__all__ = [
    "ImageSize",
    "InferenceConfig",
    "Precision",
    "create_scorer",
    "get_fastest_dtype",
    "get_scorer",
    "parse_boxes",
    "parse_classes",
    "predict_batch",
    "predict_image",
    "prepare_image",
    "select_device",
    "select_precision",
]

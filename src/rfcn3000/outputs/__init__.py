"""Streaming writers for detections. None of them overwrites a file."""

from rfcn3000.outputs.coco import CocoWriter
from rfcn3000.outputs.images import CropWriter, DrawingWriter
from rfcn3000.outputs.tables import CsvWriter, JsonLinesWriter, MotWriter
from rfcn3000.outputs.video import VideoWriter
from rfcn3000.outputs.writer import Writer
from rfcn3000.outputs.yolo import YoloWriter

__all__ = [
    "CocoWriter",
    "CropWriter",
    "CsvWriter",
    "DrawingWriter",
    "JsonLinesWriter",
    "MotWriter",
    "VideoWriter",
    "Writer",
    "YoloWriter",
]

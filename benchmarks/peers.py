"""Baseline detectors for timing, each as a function of a decoded image. Their weights are random."""

import io
import os
import sys
from collections.abc import Callable

import torch
from PIL import Image
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from rfcn3000.data.transforms import convert_to_batch

Predictor = Callable[[Image.Image], object]
CLASS_COUNT, LONG_SIDE = 3000, 512
IMAGE_SIZE = 640, 480  # Of every timed image.


def create_faster_rcnn() -> Predictor:
    sizes = {"min_size": LONG_SIDE, "max_size": LONG_SIDE, "rpn_post_nms_top_n_test": 300}
    model = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=CLASS_COUNT + 1, **sizes).eval()
    return lambda image: model([convert_to_batch(image)[0] / 255])


def create_yolo(name: str, use_openvino: bool = False) -> Predictor:
    """The bare float32 network of Ultralytics' "yolo26s" or "yoloe-26s", with 80 classes, fused and channels last.

    Neither preprocessing nor NMS is timed. YOLOE's prompt-free mode costs at least this much: it also predicts masks,
    and classifies each anchor that holds an object among 4,585 classes.
    """
    thread_count = torch.get_num_threads()
    os.environ["YOLO_OFFLINE"] = "true"  # No update checks or analytics.
    from ultralytics.nn.tasks import DetectionModel, YOLOEModel

    torch.set_num_threads(thread_count)
    model = (YOLOEModel if name.startswith("yoloe") else DetectionModel)(f"{name}.yaml", nc=80, verbose=False).eval()
    if isinstance(model, YOLOEModel):
        model.model[-1].fuse(torch.randn(1, 80, 512))
    model.model[-1].export = True  # It then returns one tensor of boxes and scores.
    network = model.fuse(verbose=False).to(memory_format=torch.channels_last)
    pixels = torch.rand(1, 3, *IMAGE_SIZE[::-1]).contiguous(memory_format=torch.channels_last)
    if use_openvino:
        sys.modules["openvino_telemetry"] = None  # Otherwise the import sends usage statistics.
        import openvino

        pixels = pixels.contiguous()
        file = io.BytesIO(torch.onnx.export(network, (pixels,), verbose=False).model_proto.SerializeToString())
        core = openvino.Core()
        network = core.compile_model(core.read_model(file), "CPU", {"INFERENCE_NUM_THREADS": thread_count})
    return lambda _: network(pixels)

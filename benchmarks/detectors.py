"""Time predict and other detectors on the CPU, from decoded pixels to boxes: python -m benchmarks.detectors IMAGES

YOLO26s and YOLOE-26s are included if ultralytics is installed.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable
from functools import partial

import torch
from PIL import Image, ImageOps

from benchmarks.peers import IMAGE_SIZE, Predictor, create_faster_rcnn, create_yolo
from benchmarks.timing import time_interleaved
from rfcn3000 import Detector
from rfcn3000.data.image_io import find_images, read_image

CPU = torch.device("cpu")
YOLO_TITLES = {"yolo26s": "YOLO26s", "yoloe-26s": "YOLOE-26s"}


def create_rfcn(
    class_count: int | str | None = None, precision: str = "auto", image_size: int | None = None
) -> Predictor:
    """Activate ``class_count`` of the default classes, or with "all" every class of the backbone's classifier."""
    detector = Detector(device=CPU, precision=precision)
    if class_count == "all":
        detector.set_classes(detector.model.backbone.class_ids)
    elif class_count:
        detector.set_classes(detector.classes[:: len(detector.classes) // class_count][:class_count])
    return partial(detector.predict, image_size=image_size)


def get_predictor_factories() -> dict[str, Callable[[], Predictor]]:
    """Return a factory for each table row."""
    factories = {
        "rfcn3000, default classes, 512 px": create_rfcn,
        "with 20 classes": partial(create_rfcn, 20),
        "with all 21,841 backbone classes": partial(create_rfcn, "all"),
        **{f"at {side} px": partial(create_rfcn, image_size=side) for side in (384, 320, 256)},
        "in float32": partial(create_rfcn, precision="float32"),
        "Faster R-CNN R50-FPN, 3,000 classes, 512 px": create_faster_rcnn,
    }
    for name, title in YOLO_TITLES.items() if importlib.util.find_spec("ultralytics") else ():
        factories[title] = partial(create_yolo, name)
        factories[f"{title}, in OpenVINO"] = partial(create_yolo, name, use_openvino=True)
    return factories


@torch.inference_mode()
def print_table(images: list[Image.Image]) -> None:
    factories = get_predictor_factories()
    predictors = [factory() for factory in factories.values()]
    calls = ([partial(predict, image) for predict in predictors] for image in images)
    durations = torch.tensor([time_interleaved(functions, CPU, 0) for functions in calls]).T
    print("| Detector | Median, ms | Ratio to the first | Range of ratios |\n" + "| --- " * 4 + "|")
    for name, row, ratios in zip(factories, durations.tolist(), (durations / durations[0]).tolist(), strict=True):
        medians = f"{statistics.median(row):.0f} | {statistics.median(ratios):.2f}"
        print(f"| {name} | {medians} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory or a glob")
    parser.add_argument("--count", type=int, default=12, help="the number of images to use")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    paths = find_images(arguments.images)[: arguments.count]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {len(paths)} images\n")
    print_table([ImageOps.fit(read_image(path), IMAGE_SIZE) for path in paths])


if __name__ == "__main__":
    main()

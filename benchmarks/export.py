"""Measure the size, speed and accuracy of exported ONNX files: python -m benchmarks.export DATA

DATA contains coco/val.json.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from rfcn3000 import Detector
from rfcn3000.data.image_io import read_image
from rfcn3000.data.splits import read_dataset
from rfcn3000.evaluation import SCORE_THRESHOLD, ImagePredictions, compute_metrics


def load_onnx(path: Path) -> Callable[[np.ndarray], ImagePredictions]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning would slow torch.
    session = onnxruntime.InferenceSession(path, options)
    return lambda pixels: ImagePredictions(*session.run(["xyxy", "confidence", "class_id"], {"image": pixels}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    dataset, detector = read_dataset(parser.parse_args().data / "coco/val.json"), Detector(device="cpu")
    detector.set_classes("coco")

    def predict(pixels: np.ndarray) -> ImagePredictions:
        detections = detector.predict(pixels, SCORE_THRESHOLD)
        return ImagePredictions(detections.xyxy, detections.confidence, detections.class_id)

    predictors, file_columns = {"predict": predict}, {"predict": "|"}
    with tempfile.TemporaryDirectory() as directory:
        for precision in ("float32", "int8"):
            path, start_time = Path(directory, f"{precision}.onnx"), time.perf_counter()
            detector.export(path, SCORE_THRESHOLD, precision=precision)
            file_columns[precision] = f"{time.perf_counter() - start_time:.0f} | {path.stat().st_size / 1e6:.0f}"
            predictors[precision] = load_onnx(path)
    results, durations = defaultdict(list), defaultdict(list)
    for pixels in (np.asarray(read_image(path)) for path in dataset.samples.paths):
        for name, predictor in predictors.items():
            start_time = time.perf_counter()
            results[name].append(predictor(pixels))
            durations[name].append(1000 * (time.perf_counter() - start_time))
    print("| Model | Export, s | MB | Median, ms | COCO AP | AP50 |\n" + "| --- " * 6 + "|")
    for name, columns in file_columns.items():
        metrics, median = compute_metrics(dataset, results[name]), statistics.median(durations[name])
        print(f"| {name} | {columns} | {median:.0f} | {100 * metrics.ap:.1f} | {100 * metrics.ap50:.1f} |")


if __name__ == "__main__":
    main()

"""Measure what a fine-tuned model rejects and retains: python -m benchmarks.retention MODEL DATA UNRELATED_IMAGES"""

import argparse
from functools import partial

import numpy as np

from benchmarks.timing import time_interleaved
from rfcn3000 import Detector
from rfcn3000.data.image_io import find_images

TIMED_COUNT = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run directory")
    parser.add_argument("data", help="the dataset to score it on")
    parser.add_argument("unrelated", help="a directory or a glob of images that contain none of its classes")
    parser.add_argument("--count", type=int, default=100, help="the number of unrelated images to use")
    parser.add_argument("--coco", metavar="PATH", help="also score the built-in classes on this COCO dataset")
    arguments = parser.parse_args()
    paths = find_images(arguments.unrelated)[: arguments.count]

    detectors = {"on": Detector(arguments.model), "off": Detector(arguments.model)}
    detectors["off"].model.heads.rejector = None
    calls = ([partial(each.predict, path) for each in detectors.values()] for path in paths[:TIMED_COUNT])
    durations = np.mean([time_interleaved(functions, detectors["on"].device, 0) for functions in calls], axis=0)
    print("| Rejection | AP | AP50 | Unrelated images with a box, % | ms per unrelated image |\n" + "| --- " * 5 + "|")
    for (name, detector), duration in zip(detectors.items(), durations, strict=True):
        metrics = detector.evaluate(arguments.data)
        fraction = sum(len(detector.predict(path)) > 0 for path in paths) / len(paths)
        values = 100 * metrics.ap, 100 * metrics.ap50, 100 * fraction, duration
        print(f"| {name} | {' | '.join(f'{value:.1f}' for value in values)} |")

    if arguments.coco:
        tuned = Detector(arguments.model)
        tuned.set_classes([*tuned.classes, "coco"])
        before, after = (100 * each.evaluate(arguments.coco).ap50 for each in (Detector(), tuned))
        print(f"\nAP50 of the built-in classes: {before:.1f} before fine-tuning, {after:.1f} after")


if __name__ == "__main__":
    main()

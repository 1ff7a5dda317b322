"""Measure add_class on a dataset: python -m benchmarks.add_class DATA UNRELATED_IMAGES

Each class is added under a new name from 1, 5 and 20 training images, with and without their boxes. It is then
evaluated on the validation images, as the only active class. The counterexamples are one image of each other class.
"""

import argparse
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_area, box_iou

from rfcn3000 import Detector
from rfcn3000.data.dataset import DetectionDataset, Sample
from rfcn3000.data.image_io import find_images, read_image, read_image_info
from rfcn3000.data.splits import read_splits
from rfcn3000.evaluation import MAX_DETECTIONS, SCORE_THRESHOLD, ImagePredictions, compute_metrics
from rfcn3000.inference import prepare_image
from rfcn3000.model.postprocess import Predictions, postprocess_detections
from rfcn3000.model.rfcn import RFCN

CONFIDENCE = 0.25
MIN_AREA_FRACTION = 0.02  # Of an example object, relative to its image.
SHOT_COUNTS = (1, 5, 20)


def select_examples(dataset: DetectionDataset, label: int) -> list[Sample]:
    """Return, in a seeded order, the images whose largest object has ``label`` and ``MIN_AREA_FRACTION``."""
    examples, image_indices = [], np.unique(dataset.samples.image_indices[dataset.samples.labels == label])
    for image_index in np.random.RandomState(0).permutation(image_indices):
        sample = dataset.samples[int(image_index)]
        area, box_index = box_area(sample.boxes).max(0)
        image_area = np.prod(read_image_info(str(sample.path)).size)
        if sample.labels[box_index] == label and area >= MIN_AREA_FRACTION * image_area:
            examples.append(sample)
    return examples


def select_counterexamples(examples: dict[int, list[Sample]], label: int) -> list[Path]:
    """Return the last example of each other class that has no object with ``label``."""
    candidates = ([sample.path for sample in samples if label not in sample.labels] for samples in examples.values())
    return [paths[-1] for paths in candidates if paths]


@torch.no_grad()
def predict_each_class(model: RFCN, paths: list[str]) -> list[list[Predictions]]:
    """Return the predictions for each few-shot class and image. The class-agnostic layers run once per image."""
    scorers = [model.create_class_scorer([entry]) for entry in model.default_classes[len(model.config.classes) :]]
    results: list[list[Predictions]] = [[] for _ in scorers]
    for image in map(read_image, paths):
        pixels, sizes = prepare_image(model, image)
        regions = model.predict_regions(model.backbone(pixels, sizes), sizes, SCORE_THRESHOLD)
        for scorer, class_results in zip(scorers, results, strict=True):
            batch = postprocess_detections(
                regions, model.heads, scorer, model.config, SCORE_THRESHOLD, MAX_DETECTIONS, 0
            )
            [predictions] = batch.to_cpu().unbatch(SCORE_THRESHOLD)
            class_results.append(predictions.rescale(sizes[0].cpu(), torch.tensor(image.size)))
    return results


def evaluate_class(
    dataset: DetectionDataset, label: int, results: list[Predictions], unrelated_results: list[Predictions]
) -> list[float]:
    """Return AP50, image-level recall, and false positives per 100 validation and per 100 unrelated images."""
    samples = dataset.samples.relabel([0 if other == label else -1 for other in range(len(dataset.classes))])
    predictions = [ImagePredictions(*(values.numpy() for values in result[:3])) for result in results]
    match_masks = [
        box_iou(result.boxes[result.scores >= CONFIDENCE], sample.boxes) >= 0.5
        for result, sample in zip(results, samples, strict=True)
    ]
    return [
        100 * compute_metrics(replace(dataset, classes=["added"], samples=samples), predictions).ap50,
        100 * statistics.mean(float(mask.any()) for mask in match_masks if mask.shape[1]),
        100 * statistics.mean(int((~mask.any(1)).sum()) for mask in match_masks),
        100 * statistics.mean(int((result.scores >= CONFIDENCE).sum()) for result in unrelated_results),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("unrelated", help="a directory or a glob of images that contain none of the classes")
    parser.add_argument("--count", type=int, default=100, help="the number of unrelated images to use")
    parser.add_argument("--model", help="a saved model's directory (default: the pretrained weights)")
    arguments = parser.parse_args()
    train, validation = read_splits(arguments.data)
    detector, trials, durations = Detector(arguments.model), [], defaultdict(list)
    examples = {label: select_examples(train, label) for label in np.unique(validation.samples.labels).tolist()}
    examples = {label: samples for label, samples in examples.items() if len(samples) >= max(SHOT_COUNTS)}
    for shot_count in SHOT_COUNTS:
        for has_boxes, has_counterexamples in ((True, False), (True, True), (False, False)):
            setting = shot_count, has_boxes, has_counterexamples
            for label, samples in examples.items():
                shots = samples[:shot_count]
                boxes = [shot.boxes[shot.labels == label] for shot in shots] if has_boxes else None
                counterexamples = select_counterexamples(examples, label) if has_counterexamples else []
                start_time = time.perf_counter()
                detector.add_class(
                    f"trial {len(trials)}", [shot.path for shot in shots], boxes, counterexamples=counterexamples
                )
                durations[setting].append(time.perf_counter() - start_time)
                trials.append((setting, label))

    unrelated_paths = [str(path) for path in find_images(arguments.unrelated)[: arguments.count]]
    results = [predict_each_class(detector.model, paths) for paths in (validation.samples.paths, unrelated_paths)]
    rows = defaultdict(list)
    for (setting, label), *trial_results in zip(trials, *results, strict=True):
        rows[setting].append(evaluate_class(validation, label, *trial_results))
    print(f"Means over {', '.join(train.classes[label] for label in examples)}\n")
    print("| Images | Boxes | Counterexamples | AP50 | Image recall, % ", end="")
    print("| False positives per 100 images | Per 100 unrelated | Seconds |")
    print("| --- " * 8 + "|")
    for setting, class_rows in rows.items():
        values = [*np.mean(class_rows, axis=0), statistics.median(durations[setting])]
        cells = [setting[0], *("yes" if flag else "no" for flag in setting[1:]), *(f"{value:.1f}" for value in values)]
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()

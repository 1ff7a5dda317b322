"""Measure accuracy and error types through predict: python -m benchmarks.accuracy DATA

DATA contains coco/val.json and imagenet-boxes/val.json, and optionally NAME/val.json for the datasets of
EVERYDAY_CLASSES and SCENE_CLASSES. The slow "settings" part runs only on request, and includes DETR if
transformers is installed.
"""

import argparse
import importlib.util
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torchvision.ops import batched_nms

from benchmarks.detr import Detr
from rfcn3000 import Detector
from rfcn3000.data.dataset import DetectionDataset, Sample, Samples
from rfcn3000.data.formats.coco_results import convert_to_xywh
from rfcn3000.data.image_io import read_image
from rfcn3000.data.splits import read_dataset
from rfcn3000.data.transforms import rescale_image
from rfcn3000.detections import Detections
from rfcn3000.evaluation import SCORE_THRESHOLD, ImagePredictions, Metrics, compute_metrics
from rfcn3000.evaluation.coco_ap import AREA_RANGES
from rfcn3000.evaluation.confusion import FALSE_POSITIVE, match_predictions
from rfcn3000.evaluation.predictions import SortedPredictions, compute_iou_matrix, group_by_image, sort_predictions
from rfcn3000.inference import Precision
from rfcn3000.utils.geometry import compute_fit_scale
from rfcn3000.vocabulary.table import get_named_lists, get_synsets

CONFIDENCE, LONG_SIDE = 0.25, 512  # The defaults of predict.
SETTINGS = {f"image_size={side}": {"image_size": side} for side in (256, 320, 384)}
SETTINGS |= {"default": {}, "accurate=True": {"accurate": True}}
EVERYDAY_CLASSES = {  # By dataset.
    "doors": "door",
    "curtains": "curtain",
    "helmets": "hard hat",
    "faces": "face",
    "plates": "license plate",
    "cones": "traffic cone",
    "forklifts": "forklift",
    "wheelchairs": "wheelchair",
}
SCENE_CLASSES = {  # By dataset.
    "ade20k": [
        "bed",
        "couch",
        "chair",
        "table",
        "cabinet",
        "shelf",
        "lamp",
        "window",
        "door",
        "picture frame",
        "mirror",
        "curtain",
        "pillow",
        "rug",
    ],
    "workers": ["hard hat", "glove", "boot"],
}
SCENE_HYPONYMS = {"table": ["desk", "coffee table", "pool table"], "lamp": ["chandelier"]}  # ADE20K separates these.
OBJECT_OUTCOMES = ("detected", "misclassified", "mislocalized", "missed")
BOX_OUTCOMES = ("correct", "misclassified", "mislocalized", "duplicate", "background")


class TransformedImage(NamedTuple):
    """An image that contains a source image, scaled by ``scale_factor`` and with its corner at ``offset``."""

    image: Image.Image
    scale_factor: float = 1
    offset: tuple[int, int] = (0, 0)


class BenchmarkContext:
    """The detector and the datasets that all parts share."""

    def __init__(self, detector: Detector, data_directory: Path, image_count: int | None, accurate: bool) -> None:
        self.detector, self.predict = detector, partial(detector.predict, accurate=accurate)
        self.data_directory, self.accurate = data_directory, accurate
        self.coco, self.imagenet = (
            _read_subset(data_directory / name / "val.json", image_count) for name in ("coco", "imagenet-boxes")
        )
        if self.coco.classes != list(get_named_lists()["coco"]):
            raise ValueError("coco/val.json must list COCO's 80 classes in their standard order.")


def measure_coco(context: BenchmarkContext) -> None:
    """Print AP, then precision, recall and the error types at the default confidence."""
    dataset, samples = context.coco, context.coco.samples
    context.detector.set_classes("coco")
    results = [replace(context.predict(path, SCORE_THRESHOLD), image=None) for path in samples.paths]
    variants = {"Predicted labels": results}
    for score_field in ("confidence", "objectness"):
        relabel = partial(_assign_oracle_labels, context.detector.model.config.nms_iou, score_field)
        variants[f"Oracle labels, ranked by {score_field}"] = list(map(relabel, results, samples))
    rows = ([name, *_format_metrics(compute_metrics(dataset, values), True)] for name, values in variants.items())
    _print_table(["COCO", "AP", "AP50", *(f"AP, {size}" for size in AREA_RANGES)], rows)

    predictions = sort_predictions(samples, (result[result.confidence >= CONFIDENCE] for result in results))
    object_outcomes, box_outcomes, gt_indices = classify_errors(samples, predictions)
    objects_by_size = _group_by_size(samples.boxes, object_outcomes)
    people = np.flatnonzero((samples.labels == dataset.classes.index("person")) & (object_outcomes == "detected"))
    masks = {
        "Precision": box_outcomes[box_outcomes != ""] == "correct",
        "Recall of large objects": objects_by_size["large"] == "detected",
        "Detected people with a duplicate box": np.isin(people, gt_indices[box_outcomes == "duplicate"]),
    }
    rows = ([name, _format_percent(mask.sum(), len(mask)), len(mask)] for name, mask in masks.items())
    _print_table([f"COCO at {CONFIDENCE}", "%", "Count"], rows)
    _print_outcomes("Objects", OBJECT_OUTCOMES, objects_by_size)
    _print_outcomes("Boxes", BOX_OUTCOMES, _group_by_size(predictions.boxes, box_outcomes))


def measure_imagenet(context: BenchmarkContext) -> None:
    """Print AP with all ImageNet classes active: on the original images, enlarged, and pasted into a COCO scene."""
    dataset, coco_samples, rng = context.imagenet, context.coco.samples, np.random.default_rng(0)
    context.detector.set_classes("imagenet")
    label_of = {wnid: label for label, wnid in enumerate(dataset.wnids)}
    labels = np.array([label_of.get(wnid, -1) for wnid in get_named_lists()["imagenet"].values()])
    box_counts = np.bincount(coco_samples.image_indices, minlength=len(coco_samples))
    scene_paths = [coco_samples.paths[index] for index in np.flatnonzero(box_counts >= np.median(box_counts))]

    def enlarge_image(image: Image.Image) -> TransformedImage:
        scale_factor = LONG_SIDE / max(image.size)
        return TransformedImage(rescale_image(image, scale_factor), scale_factor)

    def paste_into_scene(image: Image.Image) -> TransformedImage:
        scene, reduced = enlarge_image(read_image(rng.choice(scene_paths))).image, rescale_image(image, 0.5)
        x, y = rng.integers(np.subtract(scene.size, reduced.size).clip(min=0) + 1).tolist()
        scene.paste(reduced, (x, y))
        return TransformedImage(scene, 0.5, (x, y))

    def predict_transformed(transform: Callable[[Image.Image], TransformedImage], path: str) -> ImagePredictions:
        image, scale_factor, offset = transform(read_image(path))
        detections = context.predict(image, SCORE_THRESHOLD)
        detections = detections[labels[detections.class_id] >= 0]
        boxes = (detections.xyxy - np.tile(offset, 2)) / scale_factor
        return ImagePredictions(boxes, detections.confidence, labels[detections.class_id])

    transforms = {
        "Original": TransformedImage,
        f"Enlarged to {LONG_SIDE}": enlarge_image,
        "Pasted at half size into a cluttered scene": paste_into_scene,
    }
    metrics = {
        name: compute_metrics(dataset, map(partial(predict_transformed, transform), dataset.samples.paths))
        for name, transform in transforms.items()
    }
    _print_table(["ImageNet", "AP", "AP50"], ([name, *_format_metrics(values)] for name, values in metrics.items()))


def measure_names(context: BenchmarkContext) -> None:
    """Print how often an ImageNet image's object is detected and classified, with the default classes active."""
    dataset, counts = context.imagenet, Counter()
    context.detector.set_classes(None)
    wnid_of = context.detector.model.config.all_classes
    for sample in dataset.samples:
        detections = context.predict(sample.path)
        pairs = np.argwhere(compute_iou_matrix(detections.xyxy, sample.boxes.numpy()) >= 0.5)
        distances = [
            compute_wordnet_distance(wnid_of[detections.class_name[index]], dataset.wnids[sample.labels[gt_index]])
            for index, gt_index in pairs
        ]
        counts["Any label"] += bool(distances)
        counts["A label within two WordNet edges"] += min(distances, default=3) <= 2
        counts["The exact label"] += 0 in distances
    rows = ([name, _format_percent(count, len(dataset.samples))] for name, count in counts.items())
    _print_table(["ImageNet images with a box on their object", "%"], rows)


def measure_everyday(context: BenchmarkContext) -> None:
    """Print the AP50 of each of ``EVERYDAY_CLASSES`` whose dataset exists. A class that the model lacks scores 0."""
    context.detector.set_classes(None)
    known_names, ap50 = set(context.detector.classes), {}
    for dataset_name, class_name in EVERYDAY_CLASSES.items():
        if (path := context.data_directory / dataset_name / "val.json").exists():
            ap50[class_name] = 0.0
            if class_name in known_names:
                metrics = context.detector.evaluate(path, classes=[class_name], accurate=context.accurate)
                ap50[class_name] = metrics.ap50
    if ap50:
        ap50["Mean"] = statistics.mean(ap50.values())
        _print_table(["Everyday class", "AP50"], ([name, _format_percent(value)] for name, value in ap50.items()))


def measure_scenes(context: BenchmarkContext) -> None:
    """Print the AP50 of ``SCENE_CLASSES`` in each dataset that exists, with all of its listed classes active."""
    for dataset_name, class_names in SCENE_CLASSES.items():
        if (path := context.data_directory / dataset_name / "val.json").exists():
            classes = {name: [name, *SCENE_HYPONYMS.get(name, [])] for name in class_names}
            metrics = context.detector.evaluate(path, classes=classes, accurate=context.accurate)
            ap50 = metrics.per_class_ap50 | {"Mean": metrics.ap50}
            _print_table([dataset_name, "AP50"], ([name, _format_percent(value)] for name, value in ap50.items()))


def measure_backgrounds(context: BenchmarkContext) -> None:
    """Print the false positives on images without objects, with the default classes and confidence."""
    context.detector.set_classes(None)
    box_counts = defaultdict(list)
    for category, pixels in generate_background_images():
        box_counts[category].append(len(context.predict(pixels.astype(np.uint8))))
    rows = ([category, len(counts), sum(counts)] for category, counts in box_counts.items())
    _print_table(["Background", "Images", "Boxes"], rows)


def measure_settings(context: BenchmarkContext) -> None:
    """Print COCO AP and the latency from decoded pixels to boxes. The settings are interleaved on each image."""
    context.detector.set_classes("coco")
    predict = partial(context.detector.predict, confidence=SCORE_THRESHOLD)
    predictors = {name: partial(predict, **arguments) for name, arguments in SETTINGS.items()}
    if importlib.util.find_spec("transformers"):
        predictors[f"DETR-R50, {LONG_SIDE} px"] = create_detr_predictor(context)
    results, durations = defaultdict(list), defaultdict(list)
    for image in map(read_image, context.coco.samples.paths):
        for name, predictor in predictors.items():
            start_time = time.perf_counter()
            detections = predictor(image)
            durations[name].append(1000 * (time.perf_counter() - start_time))
            results[name].append(ImagePredictions(detections.xyxy, detections.confidence, detections.class_id))
    rows = (
        [name, *_format_metrics(compute_metrics(context.coco, values)), round(statistics.median(durations[name]))]
        for name, values in results.items()
    )
    _print_table([f"Setting, on {torch.get_num_threads()} threads", "COCO AP", "AP50", "Median, ms"], rows)


PARTS = {
    "coco": measure_coco,
    "imagenet": measure_imagenet,
    "names": measure_names,
    "everyday": measure_everyday,
    "scenes": measure_scenes,
    "blanks": measure_backgrounds,
    "settings": measure_settings,
}


def create_detr_predictor(context: BenchmarkContext) -> Callable[[Image.Image], ImagePredictions]:
    """Load DETR on the CPU, with the dtype of the detector's convolutions."""
    detr = Detr(context.coco.classes, context.detector.model.backbone.precision)
    return lambda image: ImagePredictions(
        *(values.numpy() for values in detr(image, compute_fit_scale(image.size, LONG_SIDE)))
    )


def classify_errors(samples: Samples, predictions: SortedPredictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Assign an outcome to each ground-truth object and each prediction.

    A false positive is attributed to the object of its class with the highest IoU. It is a duplicate if that object
    was detected, and their IoU is at least 0.5 or one is 80% inside the other. Otherwise it is mislocalized if their
    IoU is at least 0.1.

    Returns:
        ``OBJECT_OUTCOMES`` [G], ``BOX_OUTCOMES`` [N], and each prediction's ground-truth index [N]. Crowds and the
        predictions that match them have the outcome "".
    """
    matches = match_predictions(samples, predictions)
    object_outcomes = np.where(samples.is_crowd, "", "missed").astype(object)
    box_outcomes = np.full(len(matches), "", object)
    for index in np.flatnonzero(matches >= 0):
        is_correct = predictions.labels[index] == samples.labels[matches[index]]
        object_outcomes[matches[index]] = "detected" if is_correct else "misclassified"
        box_outcomes[index] = "correct" if is_correct else "misclassified"
    for gt_indices, indices in group_by_image(samples, predictions):
        for index in indices[matches[indices] == FALSE_POSITIVE]:
            box_outcomes[index] = "background"
            is_candidate = (samples.labels[gt_indices] == predictions.labels[index]) & ~samples.is_crowd[gt_indices]
            candidates = gt_indices[is_candidate]
            if not (iou := compute_iou_matrix(predictions.boxes[[index]], samples.boxes[candidates])[0]).any():
                continue
            matches[index] = gt_index = candidates[iou.argmax()]
            pair = np.stack([predictions.boxes[index], samples.boxes[gt_index]])
            is_nested = compute_iou_matrix(pair, pair[::-1], is_crowd=True).diagonal().max() >= 0.8
            if object_outcomes[gt_index] == "detected" and (iou.max() >= 0.5 or is_nested):
                box_outcomes[index] = "duplicate"
            elif iou.max() >= 0.1:
                box_outcomes[index] = "mislocalized"
                if object_outcomes[gt_index] == "missed":
                    object_outcomes[gt_index] = "mislocalized"
    return object_outcomes, box_outcomes, matches


def compute_wordnet_distance(first_wnid: str, second_wnid: str) -> int:
    """Return the number of edges between two synsets through a common hypernym, capped at 3."""

    def get_hypernym_distances(wnid: str) -> dict[str, int]:
        synsets = get_synsets()
        parents = synsets[wnid].parents if wnid in synsets else []
        grandparents = [grandparent for parent in parents for grandparent in synsets[parent].parents]
        return dict.fromkeys(grandparents, 2) | dict.fromkeys(parents, 1) | {wnid: 0}

    first, second = get_hypernym_distances(first_wnid), get_hypernym_distances(second_wnid)
    return min([3, *(first[wnid] + second[wnid] for wnid in first.keys() & second.keys())])


def generate_background_images() -> Iterator[tuple[str, np.ndarray]]:
    """Yield the category and the pixels [384, 512, 3] of images without objects."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:384, :512][..., None]
    for color in ([0, 0, 0], [255, 255, 255], [128, 128, 128], [70, 130, 220]):
        yield "Blank", 0 * x + color
    for grain_size in (1, 2, 8, 32):
        noise = Image.fromarray(rng.integers(0, 256, (384 // grain_size, 512 // grain_size, 3), dtype=np.uint8))
        yield "Noise", np.asarray(noise.resize((512, 384), Image.Resampling.BICUBIC))
    for pattern in (x / 512, x // 8 % 2, (x // 32 + y // 32) % 2, np.sin((x + y) / 6) / 2 + 0.5):
        dark, light = rng.integers(0, 128, 3), rng.integers(128, 256, 3)
        yield "Pattern", dark + (light - dark) * pattern
    if importlib.util.find_spec("skimage"):
        from skimage import data

        for load_texture in (data.brick, data.grass, data.gravel):
            yield "Natural texture", load_texture()[:384, :, None].repeat(3, axis=2)


def _read_subset(path: Path, image_count: int | None) -> DetectionDataset:
    """Read a seeded random subset of ``image_count`` images, or all images."""
    dataset = read_dataset(path)
    ranks = np.random.default_rng(0).permutation(len(dataset.samples))
    return replace(dataset, samples=dataset.samples.select_images(ranks < (image_count or len(ranks))))


def _assign_oracle_labels(nms_iou: float, score_field: str, detections: Detections, sample: Sample) -> ImagePredictions:
    """Give each box the label of the object with the highest IoU, and rerun per-class NMS.

    Any positive IoU qualifies, so that the labels reveal nothing about localization quality.
    """
    labels, scores = detections.class_id, getattr(detections, score_field)
    if len(sample.boxes):
        iou = compute_iou_matrix(detections.xyxy, sample.boxes.numpy())
        labels = np.where(iou.any(axis=1), sample.labels.numpy()[iou.argmax(axis=1)], labels)
    keep = batched_nms(*map(torch.from_numpy, (detections.xyxy, scores, labels)), nms_iou).numpy()
    return ImagePredictions(detections.xyxy[keep], scores[keep], labels[keep])


def _group_by_size(boxes: np.ndarray, outcomes: np.ndarray) -> dict[str, np.ndarray]:
    areas = convert_to_xywh(boxes)[:, 2:].prod(axis=1)
    return {
        size: outcomes[(areas > min_area) & (areas <= max_area) & (outcomes != "")]
        for size, (min_area, max_area) in (AREA_RANGES | {"all": (0, np.inf)}).items()
    }


def _format_metrics(metrics: Metrics, include_sizes: bool = False) -> list[str]:
    values = [metrics.ap, metrics.ap50, *(metrics.ap_by_size.values() if include_sizes else ())]
    return ["-" if value is None else _format_percent(value) for value in values]


def _format_percent(numerator: float, denominator: float = 1) -> str:
    return f"{100 * numerator / denominator:.1f}" if denominator else "-"


def _print_outcomes(title: str, names: Sequence[str], outcomes_by_size: dict[str, np.ndarray]) -> None:
    rows = (
        [size, len(outcomes), *(_format_percent((outcomes == name).sum(), len(outcomes)) for name in names)]
        for size, outcomes in outcomes_by_size.items()
    )
    _print_table([f"{title} at {CONFIDENCE}", "Count", *(f"{name}, %" for name in names)], rows)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    print(*lines, "", sep="\n", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="a saved model's directory (default: the pretrained weights)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:-1], help="default: all but settings")
    parser.add_argument("--count", type=int, metavar="N", help="use only N images of each dataset")
    parser.add_argument("--accurate", action="store_true", help="use test-time augmentation in all parts but settings")
    parser.add_argument("--precision", default="auto", choices=get_args(Precision))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)
    detector = Detector(arguments.model, arguments.device, precision=arguments.precision)
    context = BenchmarkContext(detector, arguments.data, arguments.count, arguments.accurate)
    for part in arguments.parts:
        PARTS[part](context)


if __name__ == "__main__":
    main()

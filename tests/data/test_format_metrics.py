"""Metrics and COCO results for datasets read from each annotation format."""

import json
from collections import Counter

import numpy as np
import pytest

from rfcn3000.data.selection import unify_classes
from rfcn3000.data.splits import read_dataset
from rfcn3000.evaluation import ImagePredictions, compute_metrics

pytestmark = pytest.mark.filterwarnings("ignore:The annotations in")

BOX_A, BOX_B, DISTANT_BOX = (2, 4, 22, 20), (30, 2, 50, 30), (54, 20, 62, 30)
IMAGES = {"a": [("dog", *BOX_A), ("cat", *BOX_B)], "b": [("cat", *BOX_A), ("cat", 31, 3, 63, 17)], "c": []}


def create_predictions(dataset, images):
    """Convert {image stem: [(name, x1, y1, x2, y2)]} to predictions with descending confidence."""
    confidence = iter(np.linspace(1, 0.3, 1000))
    rows = {
        stem: [(dataset.classes.index(n), *box, next(confidence)) for n, *box in objects]
        for stem, objects in images.items()
    }
    tables = [np.array(rows.get(sample.path.stem, [])).reshape(-1, 6) for sample in dataset.samples]
    return [ImagePredictions(table[:, 1:5], table[:, 5], table[:, 0].astype(int)) for table in tables]


def evaluate_objects(dataset, images):
    return compute_metrics(dataset, create_predictions(dataset, images))


def save_and_load_results(metrics, builder):
    metrics.save_results(builder.root / "results.json")
    return [
        (row["image_id"], row["category_id"], row["bbox"])
        for row in json.loads((builder.root / "results.json").read_text())
    ]


@pytest.fixture
def datasets(builder):
    builder.write_coco(
        "coco/labels.json", {f"{stem}.jpg": objects for stem, objects in IMAGES.items()}, ("dog", "cat"), "coco"
    )
    builder.write_text("yolo/data.yaml", "names: {3: dog, 0: cat}")
    for stem, objects in IMAGES.items():
        builder.write_voc(f"voc/{stem}.xml", objects, f"voc/{stem}.jpg")
        builder.write_yolo(f"yolo/{stem}.txt", objects, f"yolo/{stem}.jpg", ("cat", "", "", "dog"))
    return {name: read_dataset(builder.root / name) for name in ("coco", "voc", "yolo")}


def test_compute_metrics_agrees_across_formats(datasets):
    predicted_objects = {
        "c": [("cat", *BOX_A)],
        "a": [("dog", 3, 5, 22, 21), ("cat", 33, 2, 51, 27)],
        "b": [("cat", *BOX_A)],
    }
    coco, voc, yolo = (evaluate_objects(dataset, predicted_objects).to_dict() for dataset in datasets.values())
    assert all(other[key] == pytest.approx(coco[key]) for other in (voc, yolo) for key in coco)
    assert 0.3 < coco["ap"] < coco["ap50"] < 0.9


def test_compute_metrics_is_one_for_perfect_predictions_in_each_format(datasets):
    for dataset in datasets.values():
        metrics = evaluate_objects(dataset, IMAGES)
        assert [metrics.ap, metrics.ap50, metrics.voc_map, metrics.voc07_map] == pytest.approx([1] * 4)


@pytest.mark.parametrize(("name", "ids"), [("coco", (1, 1)), ("voc", ("b.jpg", "dog")), ("yolo", ("b.jpg", 3))])
def test_save_results_uses_ids_of_each_format(datasets, builder, name, ids):
    assert save_and_load_results(evaluate_objects(datasets[name], {"b": [("dog", *BOX_A)]}), builder) == [
        (*ids, [2, 4, 20, 16])
    ]


def test_save_results_keeps_ids_after_class_and_image_selection(datasets, builder):
    [dataset] = unify_classes([datasets["coco"]], {"kitty": "cat"})
    assert dataset.samples.select_images(np.array([False, True, True])).ids == [1, 2]
    assert save_and_load_results(evaluate_objects(dataset, {"c": [("kitty", *BOX_A)]}), builder) == [
        (2, 2, [2, 4, 20, 16])
    ]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_save_results_converts_boxes_back_to_stored_frame(builder, get_objects, orientation):
    builder.write_image("a.jpg", orientation)
    dataset = read_dataset(builder.write_coco("labels.json", {"a.jpg": [("cat", *BOX_A)]}))
    assert save_and_load_results(evaluate_objects(dataset, get_objects(dataset)), builder) == [(0, 1, [2, 4, 20, 16])]


def test_read_dataset_ignores_results_file_next_to_annotations(builder, get_objects):
    builder.write_coco("labels.json", {"a.jpg": [("cat", *BOX_A)]}, image_directory=".")
    save_and_load_results(evaluate_objects(read_dataset(builder.root), {}), builder)
    assert get_objects(read_dataset(builder.root)) == {"a": [("cat", *BOX_A)]}


@pytest.fixture
def lvis_dataset(builder):
    """Class cat (id 1) is exhaustive, not exhaustive, negative and unverified. Dog (id 2) is negative in image 0."""
    images = {
        "exhaustive.jpg": [("cat", *BOX_A)],
        "not_exhaustive.jpg": [("cat", *BOX_A)],
        "negative.jpg": [],
        "unverified.jpg": [("dog", *BOX_A)],
    }
    path = builder.write_coco("lvis.json", images, image_directory=".")
    document = json.loads(path.read_text())
    for image, negative_ids, not_exhaustive_ids in zip(
        document["images"], ([2], [], [1, 99], []), ([], [1], [], []), strict=True
    ):
        image |= {"neg_category_ids": negative_ids, "not_exhaustive_category_ids": not_exhaustive_ids}
    path.write_text(json.dumps(document))
    return read_dataset(path)


def create_objects_with_false_positive(stem, name="cat"):
    predicted_objects = {stem: [(name, *DISTANT_BOX)]}
    for annotated_stem in ("exhaustive", "not_exhaustive"):
        predicted_objects.setdefault(annotated_stem, []).append((name, *BOX_A))
    return predicted_objects


@pytest.mark.parametrize(
    ("stem", "false_positive_count"), [("exhaustive", 1), ("not_exhaustive", 0), ("negative", 1), ("unverified", 0)]
)
def test_compute_metrics_counts_lvis_false_positive_only_for_exhaustive_class(lvis_dataset, stem, false_positive_count):
    metrics = evaluate_objects(lvis_dataset, create_objects_with_false_positive(stem))
    assert (metrics.per_class["cat"], 2 * metrics.voc_map) == pytest.approx([2 / 3 if false_positive_count else 1] * 2)
    assert metrics.confusion()[None, "cat"] == false_positive_count


def test_compute_metrics_allows_300_detections_for_lvis(lvis_dataset):
    assert evaluate_objects(lvis_dataset, {"unverified": [("dog", *DISTANT_BOX)] * 299 + [("dog", *BOX_A)]}).per_class[
        "dog"
    ] == pytest.approx(1 / 300)


def test_exhaustive_pairs_follow_relabel_and_select_images(lvis_dataset):
    assert lvis_dataset.samples.relabel([0, 0]).exhaustive_pairs.tolist() == [[0, 0]]
    assert lvis_dataset.samples.relabel([-1, 0]).exhaustive_pairs.tolist() == [[0, 0], [3, 0]]
    assert lvis_dataset.samples.select_images(np.array([False, False, True, True])).exhaustive_pairs.tolist() == [
        [0, 0],
        [1, 1],
    ]


def test_compute_metrics_limits_lvis_detections_per_image(lvis_dataset):
    predicted_objects = {"unverified": [("cat", *DISTANT_BOX)] * 300 + [("dog", *BOX_A)]}
    assert evaluate_objects(lvis_dataset, predicted_objects).per_class["dog"] == 0


@pytest.mark.parametrize(
    ("boxes", "expected_ap", "false_positive_count"),
    [([], 1, 0), ([BOX_B], 1, 0), ([BOX_B, BOX_B], 1 / 2, 0), ([(32, 4, 36, 8)], 1 / 2, 1)],
    ids=["missed", "matched", "matched twice", "inside"],
)
def test_compute_metrics_matches_ignored_box_once_by_iou(builder, boxes, expected_ap, false_positive_count):
    path = builder.write_coco("lvis.json", {"a.jpg": [("cat", *BOX_A), ("cat", *BOX_B)]}, image_directory=".")
    document = json.loads(path.read_text())
    document["images"][0]["neg_category_ids"], document["annotations"][1]["ignore"] = [], 1
    path.write_text(json.dumps(document))
    metrics = evaluate_objects(read_dataset(path), {"a": [("cat", *box) for box in (*boxes, BOX_A)]})
    assert (metrics.ap, metrics.ap_by_size["small"]) == pytest.approx([expected_ap] * 2)
    assert metrics.confusion() == Counter({("cat", "cat"): 1, (None, "cat"): false_positive_count})


def test_ap_by_frequency_averages_evaluated_classes_of_each_group(builder):
    categories = [{"name": name, "frequency": key} for name, key in zip("abcde", "rcrfr", strict=True)]
    objects = [(name, *BOX_A) for name in "acd"]
    dataset = read_dataset(builder.write_coco("lvis.json", {"a.jpg": objects}, categories, image_directory="."))
    metrics = evaluate_objects(dataset, {"a": objects[1:]})
    assert metrics.to_dict()["ap_by_frequency"] == pytest.approx({"rare": 0.5, "common": None, "frequent": 1})
    [selected] = unify_classes([dataset], {"merged": ["a", "d"], "renamed": "c"})
    metrics = evaluate_objects(selected, {"a": [("renamed", *BOX_A)]})
    assert metrics.ap_by_frequency == pytest.approx({"rare": 1, "common": None, "frequent": None})

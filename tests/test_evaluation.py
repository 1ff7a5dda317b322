import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rfcn3000.cli import main
from rfcn3000.data.dataset import DetectionDataset, Samples
from rfcn3000.data.formats.coco import read_coco
from rfcn3000.data.splits import read_splits
from rfcn3000.evaluation import ImagePredictions, compute_metrics, match_classes, plots
from rfcn3000.vocabulary.lookup import ClassNameResolver

BOX_A, BOX_B, DISTANT_BOX = (0, 0, 10, 10), (20, 0, 30, 10), (50, 50, 60, 60)


def create_dataset(*images, classes=("cat", "dog", "fox")):
    """Each image is a list of (box, label) or (box, label, is_crowd)."""
    rows = [(index, *box, label, any(crowd)) for index, boxes in enumerate(images) for box, label, *crowd in boxes]
    table = np.array(rows, float).reshape(-1, 7)
    columns = table[:, 0].astype(int), table[:, 1:5].astype(np.float32), table[:, 5].astype(int), table[:, 6] > 0
    return DetectionDataset(
        list(classes), [None] * len(classes), Samples([f"/{n}.jpg" for n in range(len(images))], *columns)
    )


def create_predictions(*rows):
    """Each row is (box, label, confidence)."""
    table = np.array([(*box, label, confidence) for box, label, confidence in rows], float).reshape(-1, 6)
    return ImagePredictions(table[:, :4], table[:, 5], table[:, 4].astype(int))


def run_pycocotools(annotation_path, results_path):
    ground_truth = COCO(annotation_path)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


@pytest.fixture(params=[lambda n: 3 * n + 100, "id-{:02}".format], ids=["numbers", "text"])
def annotation_path(request, tmp_path):
    """A COCO file with crowds, a background image, an unused class, and areas that differ from the box areas."""
    rng, convert_id = np.random.default_rng(0), request.param
    for index in range(13):
        Image.new("RGB", (300, 300)).save(tmp_path / f"{index}.jpg")
    annotations = [
        {"id": n + 1, "image_id": convert_id(rng.integers(12).item()), "category_id": convert_id(n % 3), "bbox": box}
        | {"area": 0.7 * box[2] * box[3], "iscrowd": int(n % 11 == 0)}
        for n, box in enumerate(rng.integers(10, 150, (60, 4)).tolist())
    ]
    images = [{"id": convert_id(n), "file_name": f"{n}.jpg"} for n in range(13)]
    categories = [{"id": convert_id(n), "name": name} for n, name in enumerate(["cat", "dog", "bird", "unused"])]
    document = {"images": images, "categories": categories[::-1], "annotations": annotations}
    (tmp_path / "val.json").write_text(json.dumps(document))
    return tmp_path / "val.json"


def test_compute_metrics_is_one_for_perfect_and_zero_for_no_predictions(annotation_path):
    dataset = read_coco(annotation_path)
    perfect = compute_metrics(
        dataset, [ImagePredictions(s.boxes.numpy(), np.ones(len(s.boxes)), s.labels.numpy()) for s in dataset.samples]
    )
    assert perfect.per_class == perfect.per_class_ap50 == pytest.approx({"cat": 1, "dog": 1, "bird": 1})
    assert [perfect.voc_map, perfect.voc07_map, *perfect.ap_by_size.values()] == pytest.approx([1] * 5)
    empty = compute_metrics(dataset, [create_predictions()] * len(dataset.samples))
    assert [empty.ap, empty.ap50, empty.voc_map, empty.voc07_map, *empty.ap_by_size.values()] == [0] * 7


def test_compute_metrics_matches_pycocotools_on_saved_results(annotation_path, tmp_path):
    dataset, rng, results = read_coco(annotation_path), np.random.default_rng(1), []
    for sample in dataset.samples:  # Duplicate each box and add false positives. Rounding creates ties.
        random_boxes = np.sort(rng.uniform(0, 300, (6, 2, 2)), axis=1).reshape(-1, 4)
        boxes = np.vstack([sample.boxes, sample.boxes, random_boxes])
        scores = rng.random(len(boxes)) * np.r_[np.ones(len(boxes) - 6), np.full(6, 0.6)]
        classes = np.r_[sample.labels, sample.labels, rng.integers(4, size=6)]
        results.append(ImagePredictions(boxes + rng.uniform(-4, 4, boxes.shape), scores.round(1), classes))
    metrics = compute_metrics(dataset, results)
    metrics.save_results(tmp_path / "out/results.json")
    evaluator = run_pycocotools(annotation_path, tmp_path / "out/results.json")
    assert [metrics.ap, metrics.ap50, metrics.ap75, *metrics.ap_by_size.values()] == pytest.approx(evaluator.stats[:6])
    assert metrics.per_class_ap50["dog"] == pytest.approx(evaluator.eval["precision"][0, :, 1, 0, 2].mean())
    assert 0.1 < metrics.ap < metrics.ap50 < 0.9


def test_save_results_rejects_existing_file(annotation_path):
    dataset, before = read_coco(annotation_path), annotation_path.read_bytes()
    with pytest.raises(FileExistsError, match=r"val\.json"):
        compute_metrics(dataset, [create_predictions()] * len(dataset.samples)).save_results(annotation_path)
    assert annotation_path.read_bytes() == before


def test_compute_metrics_keeps_100_predictions_per_image_and_class():
    false_positives = [(DISTANT_BOX, 0, 0.9)] * 100
    metrics = compute_metrics(
        create_dataset([(BOX_A, 0), (BOX_B, 1)]),
        [create_predictions(*false_positives, (BOX_A, 0, 0.5), (BOX_B, 1, 0.5))],
    )
    assert metrics.per_class == pytest.approx({"cat": 0, "dog": 1})


def test_ap_by_size_is_none_for_size_without_objects():
    metrics = compute_metrics(create_dataset([(BOX_A, 0), ((0, 0, 200, 200), 0)]), [create_predictions((BOX_A, 0, 1))])
    assert metrics.ap_by_size == {"small": pytest.approx(1), "medium": None, "large": 0}


def test_voc_maps_match_hand_computed_values():
    # TP, FP, duplicate, TP, with 3 objects: precision 1 up to recall 1/3, then 1/2 up to 2/3.
    results = [
        create_predictions((BOX_A, 0, 0.9), (DISTANT_BOX, 0, 0.8), (BOX_A, 0, 0.7)),
        create_predictions((BOX_B, 0, 0.6)),
    ]
    metrics = compute_metrics(create_dataset([(BOX_A, 0)], [(BOX_A, 0), (BOX_B, 0)]), results)
    assert (metrics.voc_map, metrics.voc07_map) == pytest.approx((1 / 3 + 1 / 6, (4 + 3 / 2) / 11))


@pytest.mark.parametrize(("y2", "expected"), [(5, 1), (4.9, 0)])
def test_voc_map_adds_no_pixel_to_zero_based_edges(y2, expected):
    # The devkit's IoU of the 1-based boxes (1, 1, 10, 10) and (1, 1, 10, 5) is exactly 0.5.
    assert (
        compute_metrics(create_dataset([(BOX_A, 0)]), [create_predictions(((0, 0, 10, y2), 0, 1))]).voc_map == expected
    )


def test_voc_map_matches_only_highest_iou_box():
    metrics = compute_metrics(
        create_dataset([(BOX_A, 0), ((2, 0, 12, 10), 0)]), [create_predictions((BOX_A, 0, 0.9), (BOX_A, 0, 0.8))]
    )
    assert (metrics.voc_map, metrics.ap50) == pytest.approx((0.5, 1))


def test_compute_metrics_ignores_difficult_objects_and_their_matches():
    dataset = create_dataset([(BOX_A, 0), (BOX_B, 0, True), (DISTANT_BOX, 0, True), (DISTANT_BOX, 1, True)])
    metrics = compute_metrics(dataset, [create_predictions((BOX_B, 0, 0.9), (BOX_B, 0, 0.8), (BOX_A, 0, 0.7))])
    assert (metrics.voc_map, metrics.voc07_map, metrics.per_class) == (1, 1, {"cat": pytest.approx(1)})


def test_confusion_counts_each_box_once_and_prefers_same_class():
    dataset = create_dataset([(BOX_A, 0), (BOX_B, 0), (DISTANT_BOX, 1)], [((0, 0, 40, 40), 0, True)], [])
    results = [
        create_predictions((BOX_A, 1, 0.9), (BOX_A, 0, 0.5), (BOX_B, 2, 0.5), (DISTANT_BOX, 1, 0.1)),
        create_predictions((BOX_A, 0, 0.9)),
        create_predictions((BOX_A, 2, 1)),
    ]
    metrics = compute_metrics(dataset, results)
    expected = {("cat", "cat"): 1, ("cat", "fox"): 1, (None, "dog"): 1, (None, "fox"): 1}
    assert metrics.confusion() == expected | {("dog", None): 1}
    assert metrics.confusion(0.1) == expected | {("dog", "dog"): 1}


def test_compute_metrics_separates_classes_with_duplicate_names():
    metrics = compute_metrics(
        create_dataset([(BOX_A, 0), (BOX_B, 1)], classes=["crane", "crane"]), [create_predictions((BOX_A, 0, 1))]
    )
    assert metrics.per_class == pytest.approx({"crane (0)": 1, "crane (1)": 0})


@pytest.mark.parametrize("count", [1, 3, 120])
@pytest.mark.filterwarnings("error")
def test_plots_have_bounded_size_and_render_names_literally(count):
    names = [rf"$\oops{{{n}$ _" + "long " * 20 * (n == 1) for n in range(count)]
    dataset = create_dataset(*([(BOX_A, n)] for n in range(count)), classes=names)
    metrics = compute_metrics(dataset, [create_predictions((BOX_A, n - n % 2, 0.9)) for n in range(count)])
    for image in (metrics.plot_precision_recall(), metrics.plot_confusion(), metrics.plot_confusion(1, names[0])):
        assert 500 < min(image.size) <= max(image.size) < 1800
    with pytest.raises(ValueError, match="'owl' is not among"):
        metrics.plot_precision_recall(["owl"])


def test_confusion_figure_shows_most_confused_classes_and_counts_all_boxes():
    names = [f"c{n}" for n in range(40)]
    counts = Counter({(name, name): 9 for name in names} | {("c39", "c30"): 2, ("c35", None): 5, (None, "c38"): 1})
    axes = plots.create_confusion_figure(counts, names, [], 0.25).axes[0]
    captions, matrix = [text.get_text() for text in axes.get_yticklabels()], {t.get_position(): t for t in axes.texts}
    assert captions[:4] + captions[-2:] == ["c39", "c30", "c35", "c38", "(16 others)", "(background)"]
    assert (matrix[1, 0].get_text(), sum(int(text.get_text()) for text in axes.texts)) == ("2", counts.total())


def test_match_classes_keeps_only_classes_of_trained_model():
    dataset = create_dataset([(BOX_A, 0), (BOX_B, 1)], classes=["Red_Tile", "disc", "unused"])
    with pytest.warns(UserWarning, match="not scored: disc"):
        matched, active_classes = match_classes(
            dataset, ClassNameResolver({"red tile": "own:0"}, open_vocabulary=False)
        )
    assert (matched.samples.labels.tolist(), active_classes[0]) == ([0], ("Red_Tile", "own:0"))
    with pytest.raises(ValueError, match=r"Unknown class 'Red_Tile'.*closed vocabulary: wedge"):
        match_classes(dataset, ClassNameResolver({"wedge": "own:0"}, open_vocabulary=False))
    with pytest.raises(ValueError, match="Unknown class 'girafe'"):
        match_classes(create_dataset([(BOX_A, 0), (BOX_B, 1)], classes=["zebra", "girafe"]), ClassNameResolver({}))


@pytest.fixture
def write_cat_dataset(sample_images, tmp_path):
    def write(name):
        shutil.copy(sample_images / "chelsea.png", tmp_path)
        box = {"id": 1, "image_id": "x", "category_id": 17, "bbox": [0, 0, 410, 300], "area": 9e4, "iscrowd": 0}
        images, categories = [{"id": "x", "file_name": "chelsea.png"}], [{"id": 17, "name": name}]
        (tmp_path / "val.json").write_text(
            json.dumps({"images": images, "categories": categories, "annotations": [box]})
        )
        return tmp_path / "val.json"

    return write


def test_evaluate_uses_one_class_when_active_class_is_objects(detector, write_cat_dataset):
    detector.set_classes("objects")
    assert detector.evaluate(write_cat_dataset("no such word")).per_class_ap50 == {"object": pytest.approx(1)}


@pytest.fixture
def pets_path(write_cat_dataset):
    path = write_cat_dataset("cat")
    content = json.loads(path.read_text())
    content["categories"] += [{"id": 1, "name": "dog"}, {"id": 2, "name": "no such word"}]
    content["annotations"] += [{"image_id": "x", "category_id": n, "bbox": [0, 0, 50, 50]} for n in (1, 2)]
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["dog", "cat"], ["dog", "cat"]),
        (["Dog"], ["dog"]),
        (["n02084071", "domestic dog"], ["dog"]),
        (["coco"], ["cat", "dog"]),
    ],
)
def test_evaluate_selects_classes_by_any_name_of_set_classes(detector, pets_path, classes, expected):
    assert list(detector.evaluate(pets_path, image_size=64, classes=classes).per_class) == expected


def test_evaluate_command_scores_only_listed_classes(pets_path, capsys):
    arguments = ["evaluate", str(pets_path), "--image-size", "64", "--json", "--classes"]
    for name, expected in (("dog", "dog"), ("objects", "object")):
        assert main([*arguments, name]) == 0
        output = json.loads(capsys.readouterr().out)
        assert (list(output["per_class"]), output["image_paths"]) == (
            [expected],
            [str(pets_path.parent / "chelsea.png")],
        )
    assert main([*arguments, "zebra"]) == 1
    assert "no class 'zebra'. Its classes are: cat, dog" in capsys.readouterr().err


def test_evaluate_command_prints_lvis_frequency_groups(write_cat_dataset, capsys):
    path = write_cat_dataset("cat")
    path.write_text(path.read_text().replace('"name"', '"frequency": "c", "name"'))
    assert main(["evaluate", str(path), "--image-size", "128"]) == 0
    assert re.fullmatch(r"AP (\S+) .*  APr -  APc \1  APf -", capsys.readouterr().out.splitlines()[-1])


def test_evaluate_command_writes_results_and_plots(write_cat_dataset, tmp_path, capsys):
    annotation_path, results = write_cat_dataset("cat"), tmp_path / "results.json"
    arguments = ["evaluate", str(annotation_path), "--results", str(results), "--plots", str(tmp_path / "plots")]
    assert main(arguments) == 0
    table = capsys.readouterr().out
    assert table.splitlines()[-1].startswith(f"AP {run_pycocotools(annotation_path, results).stats[0]:.3f}  AP50 1.000")
    assert {path.name for path in (tmp_path / "plots").iterdir()} == {"precision-recall.png", "confusion.png"}
    assert main(arguments) == 1
    assert "results.json already exists" in capsys.readouterr().err


def test_evaluate_held_out_split_equals_training_validation_set(detector, create_shapes_dataset, tmp_path):
    create_shapes_dataset(tmp_path / "data", {"train": 20}, size=(64, 48), sides=(12, 20))
    (tmp_path / "data/data.yaml").write_text("train: train/images\nnames: [disk, tile, wedge]")
    detector.set_classes("objects")
    detector.evaluate(tmp_path / "data", "held-out").save_results(tmp_path / "results.json")
    image_ids = {entry["image_id"] for entry in json.loads((tmp_path / "results.json").read_text())}
    assert image_ids == {Path(path).name for path in read_splits(tmp_path / "data").validation.samples.paths}
    assert 0 < len(image_ids) < 7

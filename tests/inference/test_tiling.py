"""Splitting of large images into tiles, and merging of their detections."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import batched_nms, box_area, box_iou

from rfcn3000.data.image_io import read_image
from rfcn3000.data.splits import read_dataset
from rfcn3000.data.transforms import rescale_image
from rfcn3000.inference import tiling
from rfcn3000.model.boxes import compute_intersection_areas
from rfcn3000.model.postprocess import Predictions, compute_overlap_mask

SIZES = st.tuples(st.integers(1, 700), st.integers(1, 700))


def contains_box(outer, box):
    return bool((outer[:2] <= box[:2]).all() and (box[2:] <= outer[2:]).all())


@given(size=SIZES, tile_size=st.integers(64, 200), fractions=st.tuples(*[st.floats(0, 1)] * 3))
def test_generate_tiles_contains_any_box_in_tile_of_similar_scale(size, tile_size, fractions):
    image, bounds = Image.new("L", size), torch.tensor(size)
    extent = (fractions[0] * bounds).clamp(min=1)
    corner = torch.tensor(fractions[1:]) * (bounds - extent)
    box = torch.cat([corner, corner + extent])
    tiles = [*tiling.generate_tiles(image, tile_size), tiling.create_full_image_tile(image, size)]
    finest = next(tile for tile in tiles if contains_box(tile.interior, box))
    assert (finest.window[2:] - finest.window[:2]).max() <= max(tile_size, 10 * extent.max())
    assert all(contains_box(torch.tensor([0, 0, *size]), tile.window) for tile in tiles)
    assert sum(np.prod(tile.full_size) for tile in tiles[:-1]) <= 6 * np.prod(size)


def test_generate_tiles_crops_pixels_of_each_window():
    image = Image.fromarray(np.uint8(np.add.outer(np.arange(131) // 2, np.arange(301) // 2)))
    for tile in tiling.generate_tiles(image, 64):
        expected = image.resize(tile.full_size, Image.Resampling.BOX, tile.window.tolist())
        np.testing.assert_allclose(np.float32(tile.image), expected, atol=2)


@pytest.fixture(scope="module")
def single_class_scorer(_pretrained_detector):
    model = _pretrained_detector.model
    return model.create_class_scorer(model.default_classes[:1])


def create_tile_predictions(size, box_count):
    """Return random predictions after NMS for each tile of an image, and the tiles' windows."""
    windows, parts = torch.stack([tile.window for tile in tiling.generate_tiles(Image.new("L", size), 64)]), []
    for window in windows:
        corners = window[:2] + torch.rand(box_count, 2) * (window[2:] - window[:2] - 20)
        boxes, scores = torch.cat([corners, corners + 20], 1), torch.rand(box_count)
        labels = torch.zeros(box_count, dtype=torch.long)
        predictions = Predictions(boxes, scores, labels, scores, labels[:, None], scores[:, None], boxes)
        parts.append(predictions.select(batched_nms(boxes, scores, labels, 0.3)))
    return parts, windows


@given(size=st.tuples(st.integers(65, 200), st.integers(40, 200)), box_count=st.integers(0, 8), seed=st.integers(0, 99))
def test_merge_predictions_equals_greedy_nms_over_all_tiles(single_class_scorer, size, box_count, seed):
    torch.manual_seed(seed)
    parts, windows = create_tile_predictions(size, box_count)
    combined = Predictions(*map(torch.cat, zip(*parts, strict=True)))
    expected = combined.select(batched_nms(combined.boxes, combined.scores, combined.labels, 0.3))
    actual = tiling.merge_predictions(parts, windows, single_class_scorer, 0.3, nested_iou=1)
    torch.testing.assert_close(actual, expected)


def test_merge_predictions_of_20000_boxes_compares_each_with_few(single_class_scorer, monkeypatch):
    comparison_counts = []

    def count_comparisons(first, second, *options):
        comparison_counts.append(len(second))
        return compute_overlap_mask(first, second, *options)

    monkeypatch.setattr(tiling, "compute_overlap_mask", count_comparisons)
    parts, windows = create_tile_predictions((2000, 2000), 16)
    tiling.merge_predictions(parts, windows, single_class_scorer, 0.3, nested_iou=1)
    assert sum(len(part.boxes) for part in parts) > 20_000
    assert max(comparison_counts) < 500


def test_stream_with_object_across_tile_edges_returns_one_complete_box(detector, sample_images, tmp_path):
    """Without tile_size, this JPEG would be decoded at a reduced size."""
    image, corner = Image.new("RGB", (1300, 256), "grey"), (420, 50)
    image.paste(rescale_image(read_image(sample_images / "motorcycle_left.png"), 0.3), corner)
    image.save(tmp_path / "a.jpg", quality=95)
    detector.set_classes(["motorcycle"])
    [detections] = detector.stream(tmp_path / "a.jpg", image_size=256, tile_size=256)
    gt_box = 0.3 * torch.tensor([[115, 75, 685, 450]]) + torch.tensor(2 * corner)
    boxes = torch.tensor(detections.xyxy)
    overlapping = boxes[compute_intersection_areas(boxes, gt_box)[:, 0] > 0.1 * box_area(gt_box)]
    assert len(overlapping) == 1
    assert box_iou(overlapping, gt_box) > 0.7


def test_predict_with_image_smaller_than_tile_equals_untiled_result(detector, sample_images):
    image = Image.open(sample_images / "coffee.png").reduce(4)
    assert detector.predict(image, 0.01, tile_size=512).to_dicts() == detector.predict(image, 0.01).to_dicts() != []


@pytest.fixture
def mosaic_dataset(data_directory, tmp_path):
    """A dataset of one image, which is eight COCO images in a row."""
    dataset = read_dataset(data_directory / "coco/val.json")
    mosaic, annotations = Image.new("RGB", (8 * 512, 512)), []
    for index, sample in enumerate(dataset.samples[::36][:8]):
        image = read_image(sample.path)
        mosaic.paste(rescale_image(image, scale := 512 / max(image.size)), (512 * index, 0))
        for (x1, y1, x2, y2), label in zip((scale * sample.boxes).tolist(), sample.labels.tolist(), strict=True):
            box = [x1 + 512 * index, y1, min(x2, 512) - x1, min(y2, 512) - y1]
            annotations.append({"image_id": 1, "category_id": label, "bbox": box})
    mosaic.save(tmp_path / "mosaic.jpg", quality=95)
    categories = [{"id": label, "name": name} for label, name in enumerate(dataset.classes)]
    document = {"images": [{"id": 1, "file_name": "mosaic.jpg"}], "categories": categories, "annotations": annotations}
    (tmp_path / "val.json").write_text(json.dumps(document))
    return tmp_path


def test_evaluate_with_tiles_triples_true_positives_in_mosaic(detector, mosaic_dataset):
    def count_true_and_false_positives(**options):
        counts = detector.evaluate(mosaic_dataset, **options).confusion().items()
        return (
            sum(count for (gt_name, name), count in counts if gt_name == name),
            sum(count for (gt_name, _), count in counts if gt_name is None),
        )

    untiled_true_positives, _ = count_true_and_false_positives()
    true_positives, false_positives = count_true_and_false_positives(tile_size=512)
    assert true_positives >= 3 * max(untiled_true_positives, 4)
    assert false_positives < true_positives

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from rfcn3000.training.config import TrainingOverrides, resolve_config
from rfcn3000.training.data_loader import TrainingDataset, compute_class_weights, create_data_loader
from rfcn3000.training.datasets import TrainingData


def create_items(count, size=(120, 80)):
    """Return (image, target) pairs, each with one white rectangle on black."""
    items = []
    for index in range(count):
        image, box = Image.new("RGB", size), [5 + 3 * index, 10 + index, 35 + 3 * index, 35 + index]
        image.paste("white", box)
        items.append((image, {"boxes": [box], "labels": [index % 2]}))
    return items


def create_dataset(model, items, **overrides):
    data = TrainingData(items, create_items(1, (60, 60)), ["even", "odd"])
    overrides = TrainingOverrides(**{"image_size": 120, "train_backbone": True} | overrides)  # No feature cache.
    return TrainingDataset(data, resolve_config(overrides, model, data))


def find_bright_pixels(image):
    return np.asarray(image.convert("L")) > 127


def draw_box_mask(boxes, size, margin):
    mask = Image.new("1", size)
    for box in (boxes + torch.tensor([-margin, -margin, margin, margin])).round().int().tolist():
        mask.paste(1, box)
    return np.asarray(mask)


@pytest.mark.parametrize(
    ("overrides", "max_object_count"),
    [({}, 1), ({"mosaic": 1}, 4), ({"copy_paste": 1}, 2), ({"mosaic": 1, "copy_paste": 1, "scale_jitter": 2}, 5)],
)
def test_training_dataset_keeps_boxes_on_their_pixels(detector, overrides, max_object_count):
    dataset = create_dataset(detector.model, create_items(8), **overrides)
    samples = [dataset[index] for index in range(32)]
    assert max(len(targets.boxes) for _, targets in samples) == max_object_count
    for image, targets in samples:
        is_bright, all_boxes = find_bright_pixels(image), torch.cat([targets.boxes, targets.ignore_boxes])
        assert tuple(targets.image_size) == image.size
        assert not (is_bright & ~draw_box_mask(all_boxes, image.size, margin=1)).any()
        # The border of a pasted patch may hold one row of its own background.
        assert is_bright[draw_box_mask(targets.boxes, image.size, margin=-1)].mean() > 0.9


@pytest.mark.parametrize("name", ["mosaic", "copy_paste"])
def test_training_dataset_applies_an_augmentation_with_its_probability(detector, name):
    dataset = create_dataset(detector.model, create_items(8), **{name: 0.25})
    box_counts = [len(targets.boxes) + len(targets.ignore_boxes) for _, targets in map(dataset.__getitem__, range(200))]
    assert np.mean(np.array(box_counts) > 1) == pytest.approx(0.25, abs=0.08)


@pytest.mark.parametrize(("scale_jitter", "expected_range"), [(1, (120, 120)), (2, (60, 240))])
def test_scale_jitter_bounds_the_sample_width(detector, scale_jitter, expected_range):
    dataset = create_dataset(detector.model, create_items(2), scale_jitter=scale_jitter)
    widths = [dataset[index].image.width for index in range(100)]
    assert expected_range[0] <= min(widths) <= max(widths) <= expected_range[1]
    assert (min(widths), max(widths)) == pytest.approx(expected_range, rel=0.1)


@pytest.mark.parametrize(("mirror", "expected"), [(True, [5, 85, 5]), (False, [5, 5, 5])])
def test_training_dataset_flips_every_other_epoch(detector, mirror, expected):
    dataset = create_dataset(detector.model, create_items(1), scale_jitter=1, mirror=mirror)
    assert [dataset[epoch].targets.boxes[0, 0] for epoch in range(3)] == expected


@pytest.fixture(scope="module")
def model(_pretrained_detector):
    return _pretrained_detector.model


@given(count=st.integers(1, 12), epoch=st.integers(0, 9))
def test_each_epoch_has_every_image_once(model, count, epoch):
    dataset = create_dataset(model, create_items(count))
    paths = [str(dataset.get_annotations(epoch * count + offset).path) for offset in range(count)]
    assert sorted(paths) == sorted(dataset.samples.paths)


def test_training_dataset_keeps_boxes_on_a_reduced_exif_rotated_jpeg(detector, tmp_path):
    (tmp_path / "data.yaml").write_text("train: images\nnames: [tile]")
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    (tmp_path / "labels/0.txt").write_text("0 0.3 0.4 0.2 0.4")
    image, exif = Image.new("L", (1500, 1000)), Image.Exif()
    image.paste(255, (300, 200, 600, 600))
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "images/0.jpg", exif=exif)
    data = TrainingData(tmp_path, None, None)
    config = resolve_config(TrainingOverrides(image_size=128, scale_jitter=1), detector.model, data)

    image, targets = TrainingDataset(data, config)[0]
    assert image.size == (128, 85)
    np.testing.assert_allclose(targets.boxes[0], Image.fromarray(find_bright_pixels(image)).getbbox(), atol=1)


def test_compute_class_weights_is_the_normalized_inverse_square_root_of_the_count():
    item = Image.new("RGB", (32, 32)), {"boxes": [[0, 0, 9, 9]] * 5, "labels": [0, 0, 0, 0, 1]}
    weights = compute_class_weights(TrainingData([item], None, ["common", "rare"]).splits.train)
    assert weights.tolist() == pytest.approx([0.833333, 1.666667])  # (1 / 2, 1) * 5 / (4 / 2 + 1)


def test_create_data_loader_yields_the_same_batch_from_any_start_step(detector):
    dataset = create_dataset(detector.model, create_items(5), mosaic=0.5, copy_paste=0.5)
    complete, resumed = (list(create_data_loader(dataset, range(start, 4), 3, torch.device("cpu"))) for start in (0, 3))
    assert [len(batch.images) for batch in complete] == [3] * 4
    torch.testing.assert_close(resumed, complete[3:], rtol=0, atol=0)

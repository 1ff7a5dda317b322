"""Boxes follow their pixels. Each object is a rectangle of its own color on black."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rfcn3000.model.targets import Targets
from rfcn3000.training import augmentation
from rfcn3000.training.augmentation import AugmentedSample

COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)]
BOXES = st.builds(lambda x, y: [x, y, x + 30, y + 20], st.integers(0, 110), st.integers(0, 70))
SEEDS = st.integers(0, 999)


def create_sample(box, label=0, size=(140, 90)):
    image = Image.new("RGB", size)
    image.paste(COLORS[label], box)
    targets = Targets.from_boxes(size, torch.tensor([box]).float(), torch.tensor([label]), torch.tensor([False]))
    return AugmentedSample(image, targets)


def find_color_box(image, label):
    is_color = ((np.asarray(image) > 127) == (np.array(COLORS[label]) > 0)).all(2)
    return Image.fromarray(is_color).getbbox()


@given(box=BOXES, scale_factor=st.floats(0.5, 2), flip=st.booleans(), side=st.integers(20, 200), seed=SEEDS)
def test_boxes_follow_their_pixels_through_flip_resize_and_crop(box, scale_factor, flip, side, seed):
    sample = augmentation.flip_sample(create_sample(box)) if flip else create_sample(box)
    size = round(140 * scale_factor), round(90 * scale_factor)
    center_box = sample.targets.resize(size).boxes[0].tolist()
    window = augmentation.sample_window(center_box, (side, side), size, random.Random(seed))
    image, targets = augmentation.resize_and_crop(sample, size, window)

    assert tuple(targets.image_size) == image.size
    [actual] = torch.cat([targets.boxes, targets.ignore_boxes])
    np.testing.assert_allclose(actual, find_color_box(image, 0), atol=1)


@pytest.mark.parametrize(("right", "expected_counts"), [(23, (1, 0)), (21, (0, 1)), (10, (0, 0))])
def test_crop_turns_an_object_with_less_than_40_percent_visible_into_an_ignore_box(right, expected_counts):
    targets = create_sample([10, 10, 40, 30]).targets.crop(0, 0, right, 90)  # 13 / 30, 11 / 30 and 0 / 30 are visible.
    assert (len(targets.boxes), len(targets.ignore_boxes)) == expected_counts
    assert targets.ignore_weights.tolist() == pytest.approx([0.15] * expected_counts[1])


@given(boxes=st.lists(BOXES, min_size=4, max_size=4), scale_factor=st.floats(0.5, 2), seed=SEEDS)
def test_boxes_follow_their_pixels_through_create_mosaic(boxes, scale_factor, seed):
    samples = [create_sample(box, label) for label, box in enumerate(boxes)]
    image, targets = augmentation.create_mosaic(samples, [scale_factor] * 4, (160, 120), random.Random(seed))

    assert tuple(targets.image_size) == image.size == (160, 120)
    labeled_boxes = dict(zip(targets.labels.tolist(), targets.boxes, strict=True))
    for label in range(4):
        expected = find_color_box(image, label)
        if label in labeled_boxes:
            np.testing.assert_allclose(labeled_boxes[label], expected, atol=1)
        elif expected:
            assert (targets.ignore_boxes - torch.tensor(expected)).abs().amax(1).min() <= 1


@given(box=BOXES, scale_factor=st.floats(0.5, 2), seed=SEEDS)
def test_boxes_follow_their_pixels_through_copy_paste(box, scale_factor, seed):
    sample = create_sample([0, 0, 140, 45])
    patch = augmentation.crop_object(create_sample(box, label=1), 0, scale_factor)
    image, targets = augmentation.paste_sample(sample, patch, random.Random(seed))

    assert targets.labels.tolist() == [0, 1]
    np.testing.assert_allclose(targets.boxes, [[0, 0, 140, 45], find_color_box(image, 1)], atol=1)
    assert find_color_box(sample.image, 1) is None


def test_paste_sample_turns_a_covered_object_into_an_ignore_box():
    sample, patch = create_sample([50, 30, 80, 50]), create_sample([0, 0, 120, 80], label=1, size=(120, 80))
    _, targets = augmentation.paste_sample(sample, patch, random.Random(0))
    assert (targets.labels.tolist(), targets.ignore_boxes.tolist()) == ([1], [[50, 30, 80, 50]])


def test_paste_sample_skips_a_patch_that_does_not_fit():
    sample = create_sample([50, 30, 80, 50])
    assert augmentation.paste_sample(sample, create_sample([0, 0, 9, 9], size=(141, 20)), random.Random(0)) is sample

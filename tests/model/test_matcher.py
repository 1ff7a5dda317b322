"""Assignment and sampling, against values that are calculated in the comments."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rfcn3000.model.boxes import decode_boxes, encode_boxes
from rfcn3000.model.matcher import (
    assign_anchors,
    compute_background_weights,
    match_boxes,
    sample_balanced,
    sample_indices,
)
from rfcn3000.model.targets import Targets

PADDING = [0, 0, 0, 0]


def create_batch(*rows):
    return torch.tensor([rows], dtype=torch.float32)


def create_anchors(*centers):
    return torch.tensor([[x - 16.0, y - 16, x + 16, y + 16] for x, y in centers])


def test_assign_anchors_scales_the_best_alignment_to_the_best_iou():
    anchors = create_anchors((40, 40), (60, 60), (80, 80), (120, 50))
    boxes = create_batch([0, 0, 100, 80], [0, 0, 100, 50], [0, 0, 100, 90], [0, 0, 100, 100])
    logits = create_batch(0.25, 0.64, 0.01, 0.99).logit()
    is_positive, gt_indices, targets = assign_anchors(anchors, logits, boxes, create_batch(PADDING, [0, 0, 100, 100]))

    assert is_positive.tolist() == [[True, True, True, False]]  # The last center is outside the object.
    assert gt_indices[0, :3].tolist() == [1, 1, 1]
    # The alignments are 0.5 * 0.8^4 = 0.2048, 0.8 * 0.5^4 = 0.05 and 0.1 * 0.9^4 = 0.06561. The scale is 0.9 / 0.2048.
    assert targets[0].tolist() == pytest.approx([0.9, 0.219727, 0.288325, 0], abs=1e-5)


def test_assign_anchors_selects_nine_anchors_per_object():
    boxes = create_batch(*([0, 0, 100, height] for height in range(40, 100, 5)))
    anchors = create_anchors(*[(50, 50)] * 12)
    is_positive, _, _ = assign_anchors(anchors, torch.zeros(1, 12), boxes, create_batch([0, 0, 100, 100]))
    assert is_positive.tolist() == [[False] * 3 + [True] * 9]


def test_assign_anchors_gives_a_shared_anchor_to_the_object_with_the_higher_iou():
    boxes, gt_boxes = create_batch([0, 0, 100, 60], [0, 0, 100, 90]), create_batch([0, 0, 100, 100], [0, 0, 100, 50])
    _, gt_indices, _ = assign_anchors(create_anchors((40, 20), (60, 20)), torch.zeros(1, 2), boxes, gt_boxes)
    assert gt_indices.tolist() == [[1, 0]]  # 60 / 100 < 50 / 60, and 90 / 100 > 50 / 90.


def test_assign_anchors_matches_a_box_that_contains_no_anchor_center():
    anchors = create_anchors((4, 4), (12, 4), (104, 104))
    is_positive, _, _ = assign_anchors(anchors, torch.zeros(1, 3), anchors[None], create_batch([6, 3, 9, 6]))
    assert is_positive.tolist() == [[True, False, False]]


def test_assign_anchors_has_no_positives_in_an_image_without_objects():
    anchors = create_anchors((4, 4), (12, 4))
    is_positive, _, targets = assign_anchors(anchors, torch.zeros(1, 2), anchors[None], create_batch(PADDING))
    assert (is_positive.tolist(), targets.tolist()) == ([[False, False]], [[0, 0]])


def test_match_boxes_returns_the_highest_iou_and_its_index():
    gt_boxes = create_batch([0, 0, 10, 10], PADDING, [10, 0, 30, 10])
    iou, gt_indices = match_boxes(create_batch([0, 0, 15, 10], [5, 0, 25, 10], [50, 50, 60, 60], PADDING), gt_boxes)
    assert iou[0].tolist() == pytest.approx([0.666667, 0.6, 0, 0], abs=1e-6)  # 100 / 150 and 150 / 250
    assert gt_indices[0, :2].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        pytest.param([20, 20, 30, 30], 0.15, id="inside an ignore box"),
        pytest.param([42, 42, 48, 48], 0, id="inside two ignore boxes"),
        pytest.param([44, 0, 54, 10], 0.15, id="60% inside an ignore box"),
        pytest.param([46, 0, 56, 10], 1, id="40% inside an ignore box"),
        pytest.param([2, 2, 6, 6], 1, id="inside an object"),
        pytest.param([0, 0, 30, 30], 1, id="around an object"),
        pytest.param([100, 100, 110, 110], 1, id="outside"),
    ],
)
def test_compute_background_weights_takes_the_lowest_weight_of_the_enclosing_ignore_boxes(box, expected):
    ignore_boxes, weights = create_batch([0, 0, 50, 50], [40, 40, 80, 80], PADDING), create_batch(0.15, 0, 0)
    targets = Targets(create_batch(128, 128), create_batch([0, 0, 9, 9]), torch.tensor([[0]]), ignore_boxes, weights)
    assert compute_background_weights(create_batch(box), targets).item() == pytest.approx(expected)


def test_sample_indices_repeats_entries_evenly_and_weights_them_by_the_true_count():
    indices, weights = sample_indices(torch.tensor([[1, 0, 1, 0, 0, 0], [1, 1, 1, 1, 1, 0], [0] * 6]).bool(), 4)
    assert sorted(indices[0].tolist()) == [0, 0, 2, 2]
    assert len(set(indices[1].tolist()) - {5}) == 4
    assert weights.tolist() == [[0.5], [1.25], [0]]  # 2 / 4, 5 / 4 and 0 / 4


def test_sample_indices_draws_each_true_entry_equally_often():
    indices, _ = sample_indices(torch.tensor([True, False, True, True, True]).expand(4000, 5), 1)
    assert (indices.flatten().bincount() / 4000).tolist() == pytest.approx([0.25, 0, 0.25, 0.25, 0.25], abs=0.03)


def test_sample_balanced_limits_the_positives_and_fills_up_with_negatives():
    columns = torch.arange(40)
    is_positive = columns < torch.tensor([[10], [1], [0], [10]])
    is_negative = columns >= torch.tensor([[20], [20], [20], [37]])
    is_sampled = sample_balanced(is_positive, is_negative, 8, positive_fraction=0.25)
    assert (is_sampled & is_positive).sum(1).tolist() == [2, 1, 0, 2]
    assert (is_sampled & is_negative).sum(1).tolist() == [6, 7, 8, 3]
    assert is_sampled.sum(1).tolist() == [8, 8, 8, 5]


@given(st.lists(st.floats(-2, 2), min_size=4, max_size=4))
def test_encode_boxes_inverts_decode_boxes(deltas):
    reference, deltas = torch.tensor([[10.0, 20, 50, 100]]), torch.tensor([deltas])
    torch.testing.assert_close(encode_boxes(reference, decode_boxes(reference, deltas)), deltas, atol=1e-4, rtol=0)

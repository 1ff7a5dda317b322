from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_area, box_iou, nms

from rfcn3000.ops import library
from rfcn3000.ops.nms import nms_from_matrix, nms_top_k

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_boxes(batch_size, box_count, min_side, seed):
    """Integer coordinates produce IoUs equal to the threshold, duplicates and, with min_side=0, empty boxes."""
    boxes = torch.randint(min_side, 12, (batch_size, box_count, 4), generator=torch.Generator().manual_seed(seed))
    boxes[..., 2:] += boxes[..., :2]
    return boxes.float()


def run_torchvision_nms(sorted_boxes, iou_threshold):
    return nms(sorted_boxes, -torch.arange(len(sorted_boxes)).float(), iou_threshold)


@pytest.mark.parametrize("use_kernel", [True, False])
@given(
    batch_size=st.integers(1, 3),
    box_count=st.integers(0, 300),
    max_count=st.integers(0, 200),
    iou_threshold=st.sampled_from([0, 0.25, 0.5, 0.8]),
    seed=st.integers(0, 99),
)
def test_nms_top_k_returns_first_non_empty_boxes_of_torchvision_then_padding(
    use_kernel, batch_size, box_count, max_count, iou_threshold, seed
):
    boxes = create_boxes(batch_size, box_count, 0, seed)
    with patch.object(library, "compiled_for", library.compiled_for if use_kernel else set()):
        actual = nms_top_k(boxes.to(DEVICE if use_kernel else "cpu"), iou_threshold, max_count)
    for image_boxes, indices in zip(boxes, actual, strict=True):
        kept = run_torchvision_nms(image_boxes, iou_threshold)
        assert indices.tolist() == (kept[box_area(image_boxes[kept]) > 0].tolist() + [-1] * max_count)[:max_count]


@given(st.integers(1, 3), st.integers(0, 200), st.sampled_from([0.0501, 0.5001]), st.integers(0, 99))
def test_nms_from_matrix_of_iou_matches_torchvision(batch_size, box_count, iou_threshold, seed):
    boxes = create_boxes(batch_size, box_count, 1, seed)
    matrix = torch.stack([(box_iou(image_boxes, image_boxes) > iou_threshold).triu(1) for image_boxes in boxes])
    for image_boxes, keep in zip(boxes, nms_from_matrix(matrix.to(DEVICE)), strict=True):
        assert keep.nonzero()[:, 0].tolist() == run_torchvision_nms(image_boxes, iou_threshold).tolist()

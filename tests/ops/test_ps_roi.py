"""Test PSRoI pooling against naive loops in exact arithmetic. Every test also runs on CUDA if it is available."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from rfcn3000 import ops
from rfcn3000.ops import library, reference

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
pytestmark = pytest.mark.parametrize("device", DEVICES)
parametrize_bins = pytest.mark.parametrize("bins", ["cells", "area"])
parametrize_op = pytest.mark.parametrize("op", [ops.ps_roi_pool, ops.ps_roi_vote])
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compute_exact_weights(low, high, bin_index, bin_count, pixel_count, bins):
    low, high = Fraction(low), Fraction(high)
    if bins == "cells":
        low, high = (int(math.copysign(math.floor(abs(v) + Fraction(1, 2)), v)) for v in (low, high))
        step = Fraction(max(high - low, 1), bin_count)
        begin, end = low + math.floor(bin_index * step), low + math.ceil((bin_index + 1) * step)
    else:
        begin, end = low + bin_index * (high - low) / bin_count, low + (bin_index + 1) * (high - low) / bin_count
    overlaps = [max(min(end, pixel + 1) - max(begin, pixel), 0) for pixel in range(pixel_count)]
    return torch.tensor([float(overlap / (sum(overlaps) or 1)) for overlap in overlaps], dtype=torch.float64)


def pool_naively(features, rois, size, scale, bins):
    rows, columns = size
    score_maps = features.cpu().double().unflatten(1, (-1, rows, columns))
    pooled = score_maps.new_zeros(len(rois), score_maps.shape[1], rows, columns) + 0 * score_maps.sum()
    for r, (batch_index, x1, y1, x2, y2) in enumerate(rois.tolist()):
        row_weights = [
            compute_exact_weights(y1 * scale, y2 * scale, i, rows, features.shape[2], bins) for i in range(rows)
        ]
        column_weights = [
            compute_exact_weights(x1 * scale, x2 * scale, j, columns, features.shape[3], bins) for j in range(columns)
        ]
        for i, j in itertools.product(range(rows), range(columns)):
            pooled[r, :, i, j] = score_maps[int(batch_index), :, i, j] @ column_weights[j] @ row_weights[i]
    return pooled


def create_random_rois(roi_count, batch_size, extent, device, dtype=torch.float32):
    corners = (torch.rand(roi_count, 2, 2, dtype=dtype) * extent).sort(1).values.flatten(1)
    return torch.cat([torch.randint(batch_size, (roi_count, 1)), corners], 1).to(device)


def run_reference(features, rois, size, scale=1.0, bins="cells"):
    return reference.pool_rois(features, rois, size, size, scale, bins == "area", vote=False)


@st.composite
def draw_pooling_inputs(draw):
    size = draw(st.tuples(st.integers(1, 4), st.integers(1, 4)) | st.sampled_from([(1, 1), (7, 7)]))
    batch_size, class_count = draw(st.integers(1, 3)), draw(st.integers(1, 21 if size == (1, 1) else 3))
    shape = (batch_size, class_count * size[0] * size[1], draw(st.integers(1, 20)), draw(st.integers(1, 20)))
    corner = st.integers(-24, 100).map(lambda quarters: quarters / 4)  # Includes outside, inverted and x.5 coordinates.
    rois = draw(st.lists(st.tuples(st.integers(0, batch_size - 1), corner, corner, corner, corner), max_size=12))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    return torch.randn(shape, generator=generator), torch.tensor(rois).reshape(-1, 5), size


def test_is_compiled_after_build_returns_true(device):
    assert ops.is_compiled(device)


def test_pool_and_vote_match_manually_computed_values(device):
    channel_scales = torch.tensor([1, 10, 100, 1000], device=device)[:, None, None]
    features = torch.arange(16.0, device=device).view(1, 1, 4, 4) * channel_scales
    box = torch.tensor([[0.0, 0, 0, 4, 4]], device=device)
    assert ops.ps_roi_pool(features, box, 2).flatten().tolist() == [2.5, 45, 1050, 12500]
    assert ops.ps_roi_vote(features, box, 2).item() == (2.5 + 45 + 1050 + 12500) / 4
    fractional_box = torch.tensor([[0, 1.5, 0, 3, 1]], device=device)  # Half of pixel 1, all of pixel 2.
    assert ops.ps_roi_vote(features[:, :1], fractional_box, 1, bins="area").item() == pytest.approx(2.5 / 1.5)


@parametrize_bins
@given(
    inputs=draw_pooling_inputs(),
    scale=st.sampled_from([1.0, 0.5, 0.125]),
    dtype=st.sampled_from(list(TOLERANCES)),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    vote=st.booleans(),
)
def test_kernels_and_reference_match_naive_values_and_gradients(
    device, bins, inputs, scale, dtype, memory_format, vote
):
    features, rois, size = inputs
    features, rois = features.to(device, dtype, memory_format=memory_format).requires_grad_(), rois.to(device)
    expected = pool_naively(features, rois, size, scale, bins)
    expected = (expected.mean((2, 3)) if vote else expected).to(device, dtype)
    grad = torch.randn_like(expected)
    tolerances = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype]}
    (expected_grad,) = torch.autograd.grad(expected, features, grad)
    compiled = (ops.ps_roi_vote if vote else ops.ps_roi_pool)(features, rois, size, scale, bins)
    for actual in compiled, reference.pool_rois(features, rois, *size, scale, bins == "area", vote):
        torch.testing.assert_close(actual, expected, **tolerances)
        torch.testing.assert_close(torch.autograd.grad(actual, features, grad)[0], expected_grad, **tolerances)


@pytest.mark.parametrize("scale", [1 / 16, 0.07])
def test_pool_with_interior_boxes_matches_torchvision(device, scale):
    features, rois = torch.randn(2, 3 * 49, 40, 40, device=device), create_random_rois(300, 2, 27 / scale, device)
    expected = torchvision.ops.ps_roi_pool(features, rois, 7, scale)
    torch.testing.assert_close(ops.ps_roi_pool(features, rois, 7, scale), expected)


def test_pool_with_full_image_box_reads_last_row_and_column(device):
    pooled = ops.ps_roi_pool(torch.ones(1, 4, 2, 2, device=device), torch.tensor([[0.0, 0, 0, 2, 2]]).to(device), 2)
    assert pooled.flatten().tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pool_with_rounding_sensitive_widths_has_exact_bin_edges(device, dtype):
    features = torch.randn(1, 49, 1, 130, device=device, dtype=dtype)
    rois = torch.tensor([[0, 0, 0, width, 1] for width in (29, 57, 58, 114, 121)], device=device, dtype=dtype)
    torch.testing.assert_close(
        ops.ps_roi_pool(features, rois, 7), pool_naively(features, rois, (7, 7), 1, "cells").to(features)
    )


@parametrize_op
@parametrize_bins
def test_ops_pass_gradcheck_and_gradgradcheck(device, op, bins):
    features = torch.randn(2, 8, 4, 5, dtype=torch.float64, device=device, requires_grad=True)
    rois = create_random_rois(4, 2, 6, device, torch.float64)
    assert torch.autograd.gradcheck(lambda x: op(x, rois, 2, bins=bins), features, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(lambda x: op(x, rois, 2, bins=bins), features, nondet_tol=1e-12, fast_mode=True)


@pytest.mark.parametrize(("area", "vote", "channels_last"), [(False, False, False), (True, True, True)])
def test_registered_ops_pass_opcheck(device, area, vote, channels_last):
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    features = torch.randn(2, 8, 6, 5, device=device).to(memory_format=memory_format).requires_grad_()
    rois, settings = create_random_rois(5, 2, 6, device), (2, 2, 1.0, area, vote)
    grad = library.pool(features, rois, *settings).detach().requires_grad_()
    torch.library.opcheck(library.pool, (features, rois, *settings))
    torch.library.opcheck(library.pool_no_grad, (features.detach(), rois, *settings))
    torch.library.opcheck(library.pool_backward, (grad, rois, list(features.shape), channels_last, *settings))


def test_vote_under_torch_compile_has_no_graph_break(device):
    features, rois = torch.randn(1, 8, 6, 5, device=device), create_random_rois(5, 1, 6, device)
    compiled_vote = torch.compile(ops.ps_roi_vote, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled_vote(features, rois, 2), ops.ps_roi_vote(features, rois, 2))


@parametrize_op
def test_ops_under_autocast_keep_boxes_in_float32(device, op):
    convolution = torch.nn.Conv2d(1, 4, 1).to(device)
    image = torch.randn(1, 1, 2, 1100, device=device)
    rois = torch.tensor([[0.0, 1025, 0, 1027, 2]], device=device)  # bfloat16 would make it empty.
    with torch.autocast(device, torch.bfloat16):
        features = convolution(image)
        pooled = op(features, rois, 2)
    torch.testing.assert_close(pooled, op(features.float(), rois, 2).bfloat16())
    pooled.sum().backward()
    assert convolution.weight.grad.abs().sum() > 0


def test_pool_with_box_list_and_strided_input_matches_reference(device):
    features = torch.randn(2, 16, 12, 9, device=device)[:, ::2, 1:].transpose(2, 3)
    boxes = [torch.tensor([[1, 2, 8, 7]], device=device), torch.tensor([[0, 0, 5, 5], [3, 1, 9, 4]], device=device)]
    rois = torch.tensor([[0.0, 1, 2, 8, 7], [1, 0, 0, 5, 5], [1, 3, 1, 9, 4]], device=device)
    torch.testing.assert_close(ops.ps_roi_pool(features, boxes, 2), run_reference(features, rois, 2))


@parametrize_bins
@given(corners=st.lists(st.tuples(*[st.floats(width=32) | st.floats(-9, 9, width=32)] * 4), min_size=1, max_size=8))
def test_pool_with_arbitrary_float_boxes_matches_reference(device, bins, corners):
    features = torch.randn(1, 9, 5, 6, device=device, requires_grad=True)
    rois = torch.tensor([(0, *box) for box in corners], device=device)
    pooled = ops.ps_roi_pool(features, rois, 3, bins=bins)
    torch.testing.assert_close(pooled, run_reference(features, rois, 3, bins=bins), atol=1e-3, rtol=0)
    assert not pooled[~rois.isfinite().all(1)].any()
    assert torch.autograd.grad(pooled.sum(), features)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(1, 4, 0, 3), (1, 4, 3, 0), (1, 0, 3, 3)])
def test_vote_with_empty_input_returns_zeros(device, shape):
    features = torch.ones(shape, device=device, requires_grad=True)
    pooled = ops.ps_roi_vote(features, create_random_rois(3, 1, 3, device), 2, bins="area")
    assert pooled.tolist() == [[0] * (shape[1] // 4)] * 3
    assert torch.autograd.grad(pooled.sum(), features)[0].shape == shape


@pytest.mark.parametrize("index", [-1, 2, 0.5, 1e30, math.nan])
def test_vote_with_invalid_batch_index_raises_on_cpu_and_returns_nan_on_cuda(device, index):
    features, rois = (
        torch.ones(2, 4, 3, 3, device=device),
        torch.tensor([[1, 0, 0, 2, 2], [index, 0, 0, 2, 2]]).to(device),
    )
    with pytest.raises(RuntimeError, match="Box 1 has the batch index"):
        run_reference(features, rois.float(), 2)
    if device == "cuda":
        assert ops.ps_roi_vote(features, rois, 2).isnan().tolist() == [[False], [True]]
    else:
        with pytest.raises(RuntimeError, match="Box 1 has the batch index"):
            ops.ps_roi_vote(features, rois, 2)


@parametrize_bins
@pytest.mark.parametrize("outlier", [math.nan, math.inf, 1e30])
def test_vote_with_outlier_pixel_affects_only_its_bins(device, bins, outlier):
    features = torch.ones(1, 1, 8, 8, device=device)
    features[0, 0, 0, 0] = outlier
    rois = torch.tensor([[0.0, 0, 0, 2, 2]] + [[0, 4, 4, 8, 8]] * 9, device=device)
    pooled = ops.ps_roi_vote(features.requires_grad_(), rois, 1, bins=bins)[:, 0]
    assert pooled.tolist() == pytest.approx([outlier / 4] + [1] * 9, nan_ok=True)
    pooled.backward(pooled.detach())
    assert features.grad[0, 0, 4:, 4:].unique().tolist() == [9 / 16]


def test_vote_with_large_input_avoids_cancellation_error(device):
    features = 1000 + torch.randn(1, 1, 400, 400, device=device)
    rois = torch.tensor([[0.0, 0, 0, 400, 400], [0, 399, 399, 400, 400]], device=device)
    assert ops.ps_roi_vote(features, rois, 1)[1].item() == pytest.approx(features[0, 0, -1, -1].item(), abs=1e-4)


@parametrize_bins
def test_pool_gradient_outside_all_boxes_is_exactly_zero(device, bins):
    features = torch.randn(1, 9, 30, 30, device=device, requires_grad=True)
    pooled = ops.ps_roi_pool(features, create_random_rois(200, 1, 20, device), 3, bins=bins)
    pooled.backward(torch.randn_like(pooled))
    assert features.grad[..., :20, :20].any()
    assert not features.grad[..., 22:, :].any()
    assert not features.grad[..., 22:].any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"output_size": 3}, "must divide"),
        ({"output_size": 0}, "positive"),
        ({"bins": "nearest"}, "'cells' or 'area'"),
        ({"spatial_scale": math.nan}, "spatial_scale"),
        ({"boxes": torch.zeros(2, 4)}, r"\[R, 5\]"),
        ({"boxes": [torch.zeros(2, 5)]}, r"\[R, 4\]"),
        ({"input": torch.zeros(4, 3, 3)}, r"\[B, C, H, W\]"),
        ({"input": torch.zeros(1, 4, 3, 3, dtype=torch.long)}, "floating-point"),
    ],
)
def test_pool_with_invalid_argument_raises_value_error(device, overrides, message):
    valid_arguments = {
        "input": torch.zeros(1, 4, 3, 3).to(device),
        "boxes": torch.zeros(2, 5).to(device),
        "output_size": 2,
    }
    with pytest.raises(ValueError, match=message):
        ops.ps_roi_pool(**valid_arguments | overrides)


def test_vote_without_kernels_uses_reference_and_warns_once(device, monkeypatch):
    features, rois = torch.randn(1, 8, 6, 5, device=device), create_random_rois(5, 1, 6, device)
    expected = ops.ps_roi_vote(features, rois, 2)
    monkeypatch.setitem(library._load_errors, device, "it was not built")
    monkeypatch.setattr(library, "compiled_for", set())
    monkeypatch.setattr(library, "_warned_device_types", set())
    with pytest.warns(RuntimeWarning, match="it was not built") as records:
        results = [ops.ps_roi_vote(features, rois, 2) for _ in range(2)]
    assert len(records) == 1
    torch.testing.assert_close(results, [expected] * 2)

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import LayerNorm2d
from timm.models.convnext import ConvNeXtBlock, ConvNeXtStage

from rfcn3000.ops import int8_block
from rfcn3000.ops.int8_block import Int8Block, Int8Downsample

pytestmark = pytest.mark.skipif(not int8_block.is_available(), reason="requires GCC and AVX2")
AVX512_OPTIONS = [False, True] if Int8Block.use_avx512 else [False]


def create_float_block(channels):
    block = ConvNeXtBlock(channels).requires_grad_(False)
    for parameter in (block.gamma, block.norm.weight, block.norm.bias, block.mlp.fc1.bias, block.mlp.fc2.bias):
        parameter.normal_()
    return block


def run_int8_block(float_block, features, use_avx512):
    block = Int8Block(float_block)
    block.use_avx512 = use_avx512
    return block(features)


@settings(max_examples=25)
@given(st.sampled_from([96, 192, 288]), st.integers(1, 3), st.integers(1, 15), st.integers(1, 21))
def test_int8_block_matches_float_block_at_every_pixel(channels, batch_size, height, width):
    float_block, features = create_float_block(channels), torch.randn(batch_size, channels, height, width)
    expected_residual = float_block(features) - features
    for use_avx512 in AVX512_OPTIONS:
        assert (
            (run_int8_block(float_block, features, use_avx512) - features - expected_residual).norm(dim=1)
            < 0.03 * expected_residual.norm(dim=1)
        ).all()


@pytest.mark.parametrize("use_avx512", AVX512_OPTIONS)
def test_int8_block_with_maximum_products_does_not_overflow(use_avx512):
    float_block, features = create_float_block(96), torch.randn(1, 96, 3, 3)
    float_block.mlp.fc1.weight.zero_(), float_block.mlp.fc1.bias.fill_(5), float_block.mlp.fc2.weight.fill_(1)
    torch.testing.assert_close(
        run_int8_block(float_block, features, use_avx512), float_block(features), rtol=0.02, atol=0.1
    )


@pytest.mark.parametrize("use_avx512", AVX512_OPTIONS)
def test_int8_block_with_zero_parameters_is_identity(use_avx512):
    float_block, features = create_float_block(96), torch.randn(1, 96, 4, 4)
    for parameter in float_block.parameters():
        parameter.zero_()
    assert torch.equal(run_int8_block(float_block, features, use_avx512), features)


def test_int8_block_output_is_independent_of_batch_size_and_thread_count():
    block, features, thread_count = (
        Int8Block(create_float_block(96)),
        torch.randn(3, 96, 13, 17),
        torch.get_num_threads(),
    )
    batched_output = block(features)
    torch.set_num_threads(3)
    try:
        assert torch.equal(torch.cat([block(image_features[None]) for image_features in features]), batched_output)
    finally:
        torch.set_num_threads(thread_count)


@settings(max_examples=15)
@given(st.sampled_from([96, 192]), st.integers(1, 3), st.integers(1, 12), st.integers(1, 15))
def test_int8_downsample_matches_float_layers_at_every_pixel(channels, batch_size, height, width):
    float_layers = ConvNeXtStage(channels, 2 * channels, depth=1, norm_layer=LayerNorm2d).downsample.requires_grad_(
        False
    )
    for parameter in float_layers[0].parameters():
        parameter.normal_()
    features, layer = torch.randn(batch_size, channels, 2 * height, 2 * width), Int8Downsample(*float_layers)
    expected = float_layers(features)
    for use_avx512 in AVX512_OPTIONS:
        layer.use_avx512 = use_avx512
        assert ((layer(features) - expected).norm(dim=1) < 0.03 * expected.norm(dim=1)).all()
    with pytest.raises(RuntimeError, match="even height and width"):
        layer(features[..., 1:])


def test_int8_block_with_wrong_channel_count_raises():
    with pytest.raises(RuntimeError, match="dtypes and sizes"):
        Int8Block(create_float_block(96))(torch.zeros(1, 192, 2, 2))


def test_int8_block_under_torch_compile_matches_eager():
    block, features = Int8Block(create_float_block(96)), torch.randn(1, 96, 5, 6)
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(features), block(features))

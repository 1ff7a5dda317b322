"""The ONNX equivalent of ``inference.prepare_image``.

It spells out Pillow's bilinear filter, because OpenVINO ignores the ``antialias`` attribute of ONNX's Resize. Like
Pillow, it resamples the width first, and rounds after each axis.
"""

import onnx

_GRAPH = """
resize ({signature}) => (float[batch, 3, rows, columns] pixels, float[2] image_size)
<float long_side = {{{long_side}}}, float max_scale_factor = {{{max_scale_factor}}}, float zero = {{0}},
 float half = {{0.5}}, float one = {{1}}, int64 index0 = {{0}}, int64 index1 = {{1}},
 int64[1] axis1 = {{1}}, int64[3] flat = {{0, 0, -1}}, int64[4] pixel_rows = {{0, 0, -1, 3}}>
{{
    {batching}
    shape = Shape<start = 1, end = 3>(images)
    image_size = Cast<to = 1>(shape)
    longest = ReduceMax(image_size)
    enlarged = Mul(image_size, long_side)
    fitted = Div(enlarged, longest)
    largest = Mul(image_size, max_scale_factor)
    scaled = Min(fitted, largest)
    rounded = Round(scaled)
    sizes = Max(rounded, one)
    transposed = Transpose<perm = [0, 2, 1, 3]>(images)
    {columns}
    narrowed = Transpose<perm = [0, 2, 1, 3]>(resampled1)
    {rows}
    pixels = Transpose<perm = [0, 3, 1, 2]>(resampled0)
}}
"""
# Resamples dimension 1 of {input} [B, length, other, 3]. An output row is a weighted sum of input rows, its taps.
_RESAMPLE = """
    length{axis} = Gather(image_size, index{axis})
    size{axis} = Gather(sizes, index{axis})
    step{axis} = Div(length{axis}, size{axis})
    radius{axis} = Max(step{axis}, one)
    diameter{axis} = Add(radius{axis}, radius{axis})
    positions{axis} = Range(half, size{axis}, one)
    position_column{axis} = Unsqueeze(positions{axis}, axis1)
    edge_centers{axis} = Mul(position_column{axis}, step{axis})
    centers{axis} = Sub(edge_centers{axis}, half)
    starts{axis} = Sub(centers{axis}, radius{axis})
    first_taps{axis} = Floor(starts{axis})
    tap_count{axis} = Ceil(diameter{axis})
    tap_stop{axis} = Add(tap_count{axis}, one)
    offsets{axis} = Range(one, tap_stop{axis}, one)
    taps{axis} = Add(first_taps{axis}, offsets{axis})
    last{axis} = Sub(length{axis}, one)
    clipped_taps{axis} = Clip(taps{axis}, zero, last{axis})
    is_inside{axis} = Equal(taps{axis}, clipped_taps{axis})
    differences{axis} = Sub(taps{axis}, centers{axis})
    distances{axis} = Abs(differences{axis})
    margins{axis} = Sub(radius{axis}, distances{axis})
    triangle{axis} = Relu(margins{axis})
    inside_weights{axis} = Where(is_inside{axis}, triangle{axis}, zero)
    totals{axis} = ReduceSum(inside_weights{axis}, axis1)
    weights{axis} = Div(inside_weights{axis}, totals{axis})
    weight_rows{axis} = Unsqueeze(weights{axis}, axis1)
    indices{axis} = Cast<to = 7>(clipped_taps{axis})
    lines{axis} = Reshape({input}, flat)
    gathered{axis} = Gather<axis = 1>(lines{axis}, indices{axis})
    values{axis} = Cast<to = 1>(gathered{axis})
    sums{axis} = MatMul(weight_rows{axis}, values{axis})
    biased{axis} = Add(sums{axis}, half)
    levels{axis} = Floor(biased{axis})
    resampled{axis} = Reshape(levels{axis}, pixel_rows)
"""


def create_resize_graph(long_side: int, max_scale_factor: float, batched: bool) -> onnx.GraphProto:
    """Return a graph from "image" [H, W, 3] or "images" [B, H, W, 3] to the inputs of the traced model."""
    text = _GRAPH.format(
        signature="uint8[batch, height, width, 3] images" if batched else "uint8[height, width, 3] image",
        batching="" if batched else "axis0 = Constant<value_ints = [0]>() images = Unsqueeze(image, axis0)",
        long_side=long_side,
        max_scale_factor=max_scale_factor,
        rows=_RESAMPLE.format(axis=0, input="narrowed"),
        columns=_RESAMPLE.format(axis=1, input="transposed"),
    )
    graph = onnx.parser.parse_graph(text)
    return onnx.compose.add_prefix_graph(graph, "resize/", rename_inputs=False, rename_outputs=False)

"""Dynamic int8 quantization of an ONNX model's linear layers."""

import math
import tempfile
from pathlib import Path

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic

_MIN_WEIGHT_COUNT = 2**15  # Smaller layers take little time or space, and their inputs have outliers.


def quantize_linear_layers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with int8 weights, whose activations are quantized at run time. It needs no calibration data."""
    large_names = {tensor.name for tensor in model.graph.initializer if math.prod(tensor.dims) >= _MIN_WEIGHT_COUNT}
    nodes = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in large_names]
    if not nodes:  # quantize_dynamic would take that to mean all nodes.
        return model
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        # Without reduce_range, the 16-bit partial sums saturate on x86 processors that lack VNNI.
        quantize_dynamic(
            model,
            path,
            ["MatMul"],
            per_channel=True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
            nodes_to_quantize=nodes,
        )
        return onnx.load(path)

"""Tracing of the model, with the resizing of the input image prepended."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

import onnx
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import nn

from rfcn3000 import checkpoint
from rfcn3000.checkpoint import PathLike
from rfcn3000.export import operators
from rfcn3000.export.quantization import quantize_linear_layers
from rfcn3000.export.resize import create_resize_graph
from rfcn3000.model.rfcn import RFCN
from rfcn3000.utils.file_io import write_atomically

ExportPrecision = Literal["float32", "int8"]
_FORMAT_VERSION = 1
_OUTPUT_NAMES = ["xyxy", "confidence", "class_id", "superclass_id", "objectness", "image_index"]


class _ExportWrapper(nn.Module):
    def __init__(self, model: RFCN, confidence: float, max_detections: int) -> None:
        super().__init__()
        self.model, self.confidence, self.max_detections = model, confidence, max_detections

    def forward(self, pixels: torch.Tensor, image_size: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Map resized pixels [B, 3, H, W] and the original height and width [2] to the ``_OUTPUT_NAMES``."""
        model, size = self.model, torch.tensor([pixels.shape[3], pixels.shape[2]]).float()
        sizes = size.expand(pixels.shape[0], 2)
        with operators.DecompositionMode():
            features, scorer = model.backbone(pixels), model.class_scorer
            batch = model.detect(features, sizes, scorer, self.confidence, None, object_count=self.max_detections)
        is_kept = (batch.scores > 0) & (batch.scores >= self.confidence)
        image_indices, ranks = (is_kept & (is_kept.cumsum(1) <= self.max_detections)).nonzero().unbind(1)
        columns = (values[image_indices, ranks] for values in batch.rescale(size, image_size.flip(0))[:4])
        boxes, scores, labels, objectness = columns
        return boxes, scores, labels, model.class_scorer.superclass_ids[labels], objectness, image_indices


def export_onnx(
    source: RFCN,
    backbone_directory: PathLike | None,
    path: PathLike,
    confidence: float,
    max_detections: int,
    image_size: int | None,
    precision: ExportPrecision,
    batched: bool,
) -> None:
    """Write, atomically, the ONNX equivalent of ``Detector.predict`` with these arguments."""
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ValueError(f"path must name a file that ends in .onnx, got {path}.")
    if precision not in get_args(ExportPrecision):
        raise ValueError(f"precision must be 'float32' or 'int8', got {precision!r}.")
    with write_atomically(path) as temporary_path:
        temporary_path.touch()  # An unwritable path fails before the tracing.
        model = checkpoint.copy_as_float32(source, backbone_directory).requires_grad_(False)
        model.set_precision(torch.float32)  # Done lazily, the conversion would record a grad mode switch in the trace.
        input_config = model.get_input_config(model.class_scorer)
        long_side = image_size or input_config.image_size
        traced = _trace_model(_ExportWrapper(model, confidence, max_detections))
        if precision == "int8":
            with _suppress_exporter_warnings():
                traced = quantize_linear_layers(traced)
        if not batched:
            traced.graph.output.pop()  # image_index
        graph = create_resize_graph(long_side, input_config.largest_zoom, batched)
        resize = onnx.helper.make_model(graph, ir_version=traced.ir_version, opset_imports=traced.opset_import)
        io_map = [(name, name) for name in ("pixels", "image_size")]
        merged = onnx.compose.merge_models(resize, traced, io_map, name="rfcn3000", producer_name="rfcn3000")
        for output in merged.graph.output:
            output.type.tensor_type.shape.dim[0].dim_param = "boxes"
        options = {"confidence": confidence, "max_detections": max_detections, "image_size": long_side}
        metadata = {"version": _FORMAT_VERSION, "classes": model.class_scorer.names, **options}
        onnx.helper.set_model_props(merged, {key: json.dumps(value) for key, value in metadata.items()})
        onnx.save_model(merged, temporary_path, "protobuf")


def _trace_model(wrapper: _ExportWrapper) -> onnx.ModelProto:
    example_inputs = torch.zeros(2, 3, 200, 300), torch.tensor([200.0, 300.0])
    dynamic_shapes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC), None
    with torch.no_grad(), _suppress_exporter_warnings():
        program = torch.export.export(wrapper.eval(), example_inputs, dynamic_shapes=dynamic_shapes)
        exported = torch.onnx.export(
            program,
            output_names=_OUTPUT_NAMES,
            opset_version=operators.OPSET,
            custom_translation_table=operators.get_translations(),
            verbose=False,
        )
    assert exported is not None
    ClearMetadataAndDocStringPass()(exported.model)  # They contain stack traces with the user's local paths.
    model: onnx.ModelProto = exported.model_proto
    return model


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter's warnings concern its own internals."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)

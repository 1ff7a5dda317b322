"""Export of a detector as one ONNX file. docs/how-to/export.md describes its inputs and outputs."""

from importlib.util import find_spec

if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
    raise ModuleNotFoundError('Exporting needs more packages. Run: pip install "rfcn3000[export]"')

from rfcn3000.export.onnx_file import export_onnx

__all__ = ["export_onnx"]

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rfcn3000 import Detector
from rfcn3000.cli import main
from rfcn3000.export.operators import OPSET
from rfcn3000.export.quantization import quantize_linear_layers
from rfcn3000.export.resize import create_resize_graph
from rfcn3000.inference import prepare_image
from rfcn3000.utils.geometry import compute_fit_scale, compute_scaled_size

OPTIONS = {"confidence": 0.1, "max_detections": 4}
TOLERANCES = {"xyxy": 1, "confidence": 0.01, "objectness": 0.01, "class_id": 0, "superclass_id": 0}


def load_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def load_openvino(path):
    sys.modules["openvino_telemetry"] = None  # Otherwise the import sends usage statistics.
    openvino = pytest.importorskip("openvino")
    return openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def assert_outputs_match(actual, expected, mask=slice(None)):
    for name, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(actual[name][mask], getattr(expected, name), atol=tolerance, rtol=0, strict=True)


@pytest.fixture(scope="module")
def images(sample_images):
    return [Image.open(sample_images / name).convert("RGB") for name in ("chelsea.png", "coffee.png", "astronaut.png")]


@pytest.fixture(scope="module")
def exported(images, tmp_path_factory):
    """A detector with active and few-shot classes, and its file."""
    detector, directory = Detector(precision="float32"), tmp_path_factory.mktemp("export")
    detector.set_classes(["coco", "alley cat", "tableware", "helmet"])
    detector.add_class("my thé", images[1])
    detector.save(directory)
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    assert main(["export", str(directory / "model.onnx"), "--model", str(directory), *arguments]) == 0
    return detector, directory / "model.onnx"


def test_file_has_the_classes_and_only_standard_operators(exported):
    detector, path = exported
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {entry.key: json.loads(entry.value) for entry in model.metadata_props}["classes"] == detector.classes
    assert [output.name for output in model.graph.output] == [
        "xyxy",
        "confidence",
        "class_id",
        "superclass_id",
        "objectness",
    ]
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.parametrize("load_runtime", [load_onnxruntime, load_openvino])
def test_file_matches_predict_at_any_image_size(exported, images, load_runtime):
    (detector, path), names = exported, []
    run = load_runtime(path)
    for image in [*images, images[2].resize((1300, 1100)), *(Image.new("RGB", size) for size in ((1, 1), (900, 2)))]:
        expected = detector.predict(image, **OPTIONS)
        assert_outputs_match(run({"image": np.array(image)}), expected)
        names.append(list(expected.class_name))
    assert list(map(bool, names)) == 4 * [True] + 2 * [False]
    assert "my thé" in names[1]


def test_int8_file_is_small_and_finds_the_same_top_box(exported, images, tmp_path):
    (detector, path), int8_path = exported, tmp_path / "int8.onnx"
    onnx.save(quantize_linear_layers(onnx.load(path)), int8_path)
    assert int8_path.stat().st_size <= 50_000_000
    expected = detector.predict(images[0], **OPTIONS)
    for load_runtime in (load_onnxruntime, load_openvino):
        actual = load_runtime(int8_path)({"image": np.array(images[0])})
        assert actual["class_id"][0] == expected.class_id[0]
        assert actual["confidence"][0] == pytest.approx(expected.confidence[0], abs=0.05)
        assert actual["xyxy"][0] == pytest.approx(expected.xyxy[0], abs=10)


@given(st.tuples(st.integers(1, 300), st.integers(1, 300)), st.integers(32, 128))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_resize_graph_matches_pillow(size, long_side):
    graph = create_resize_graph(long_side, 2, batched=False)
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    pixels = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    actual = load_onnxruntime(model.SerializeToString())({"image": pixels})["pixels"][0].transpose(1, 2, 0)
    scaled_size = compute_scaled_size(size, compute_fit_scale(size, long_side, 2))
    np.testing.assert_allclose(actual, Image.fromarray(pixels).resize(scaled_size, Image.Resampling.BILINEAR), atol=1)


def test_batched_export_of_preset_with_superclasses_and_tuned_deformable_backbone_matches_predict(images, tmp_path):
    detector = Detector.from_preset("rfcn", ["a", "b", "c"], resnet="resnet18", deformable=True, precision="float32")
    model, images = detector.model, [image.resize((128, 96)) for image in images]
    model.unfreeze_backbone()
    with torch.no_grad():  # Stands in for training: non-zero deformable offsets, and scores that do not tie.
        for name, parameter in model.named_parameters():
            if "offsets" in name or "score_maps" in name:
                parameter.normal_(std=0.02 if "offsets" in name else 0.2)
        model.heads.standardise.fit([model.backbone(prepare_image(model, images[0])[0])])
    options = {"confidence": 0, "max_detections": 3, "image_size": 128}
    detector.export(tmp_path / "model.onnx", **options, batched=True)
    run = load_onnxruntime(tmp_path / "model.onnx")
    for batch in (images, images[1:2]):
        actual = run({"images": np.stack(batch)})
        assert actual["image_index"].tolist() == np.arange(len(batch)).repeat(3).tolist()
        for index, image in enumerate(batch):
            assert_outputs_match(actual, detector.predict(image, **options), actual["image_index"] == index)


def test_export_rejects_existing_file_and_other_suffix(detector, tmp_path, capsys):
    (tmp_path / "model.onnx").write_text("original")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        detector.export(tmp_path / "model.onnx")
    assert main(["export", str(tmp_path / "model.onnx")]) == 1
    assert "--overwrite" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"ends in \.onnx"):
        detector.export(tmp_path / "rfcn3000.safetensors")
    with pytest.raises(ValueError, match="precision must be"):
        detector.export(tmp_path / "half.onnx", precision="float16")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]

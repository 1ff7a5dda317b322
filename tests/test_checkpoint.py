import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rfcn3000 import Detector, checkpoint
from rfcn3000.model.rfcn import RFCN
from rfcn3000.training.state import TrainerState

PRETRAINED_PATH = checkpoint.PRETRAINED_DIRECTORY / checkpoint.FILE_NAME
STORED_DIRECTORY = Path(__file__).with_name("stored")
TINY_MODEL_PATH = STORED_DIRECTORY / "model-3" / checkpoint.FILE_NAME


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["rfcn3000"])


@pytest.mark.parametrize(
    ("version", "box", "confidence"),
    [
        (1, [239.777, 0, 450.433, 235.848], 0.030746),
        (2, [167.640, 168.078, 318.882, 299.127], 0.028943),
        (3, [167.694, 168.019, 318.839, 299.131], 0.027777),
        (4, [0, 0, 449.888, 298.005], 0.041536),
    ],
)
def test_model_of_each_format_version_predicts_as_in_its_release(version, box, confidence, sample_images):
    """The files are tiny untrained models, written by the releases that had those formats.

    Release 0.4.0 wrote version 3. It has int8 matrices, and an adapter with both low-rank and full deltas.
    Version 4 has a closed vocabulary, two superclasses, and a few-shot class, which is the only active one.
    """
    directory = STORED_DIRECTORY / f"model-{version}"
    assert read_metadata(directory / checkpoint.FILE_NAME)["version"] == version
    detections = Detector(directory, precision="float32").predict(sample_images / "chelsea.png", 0, 1)
    assert detections.xyxy[0] == pytest.approx(box, abs=0.05)
    assert detections.confidence[0] == pytest.approx(confidence, rel=1e-3)


@pytest.mark.parametrize(("open_vocabulary", "expected"), [(True, 0.4), (False, 1)])
def test_version_3_model_gets_nested_iou_of_its_release(open_vocabulary, expected, tmp_path):
    source, path = STORED_DIRECTORY / "model-3" / checkpoint.FILE_NAME, tmp_path / checkpoint.FILE_NAME
    metadata = read_metadata(source)
    metadata["config"]["open_vocabulary"] = open_vocabulary
    save_file(load_file(source), path, {"rfcn3000": json.dumps(metadata)})
    assert checkpoint.read_model_file(path)[0].nested_iou == expected


def test_adapter_is_saved_with_model_and_added_to_pretrained_weights(tmp_path):
    config, *_ = checkpoint.read_model_file(TINY_MODEL_PATH)
    matrix_name, filter_name = "stages.1.blocks.0.mlp.fc1.weight", "stages.2.blocks.3.conv_dw.weight"
    adapter = {
        f"{matrix_name}.up": torch.ones(768, 2),
        f"{matrix_name}.down": torch.full((2, 192), 0.25),
        filter_name: torch.ones(384, 1, 7, 7),
    }
    checkpoint.save_model(RFCN(config, checkpoint.load_backbone(config.backbone, adapter=adapter)), tmp_path)
    expected = checkpoint.load_backbone(config.backbone).model.state_dict()
    expected |= {matrix_name: expected[matrix_name] + 0.5, filter_name: expected[filter_name] + 1}
    torch.testing.assert_close(checkpoint.load_model(tmp_path).backbone.model.state_dict(), expected)


def test_save_of_pretrained_model_keeps_values_and_dtypes(detector, tmp_path):
    detector.save(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / checkpoint.FILE_NAME), load_file(PRETRAINED_PATH), rtol=0, atol=0)


def test_pretrained_weights_are_under_50_mb():
    assert PRETRAINED_PATH.stat().st_size <= 50_000_000


def test_saved_model_keeps_active_classes_and_loads_with_local_backbone(detector, sample_images, tmp_path, monkeypatch):
    detector.set_classes(["tabby", "sofa", "alley cat"])
    detector.save(tmp_path / "new/model")
    config = detector.model.config.backbone
    cached_path = hf_hub_download(config.repository, "model.safetensors", revision=config.revision)
    (tmp_path / "model.safetensors").symlink_to(cached_path)
    monkeypatch.delattr(checkpoint, "hf_hub_download")
    loaded = Detector(tmp_path / "new/model", backbone=tmp_path)
    expected = detector.predict(sample_images / "chelsea.png", 0.01).to_dicts()
    assert loaded.predict(sample_images / "chelsea.png", 0.01).to_dicts() == expected != []
    loaded.set_classes(None)
    assert len(loaded.classes) > 3000


def test_save_of_float32_values_is_lossless(tmp_path):
    model = checkpoint.load_model(TINY_MODEL_PATH)
    for parameter in model.heads.fine_grained.classifier.parameters():
        parameter.data += 1e-5
    checkpoint.save_model(model, tmp_path)
    torch.testing.assert_close(checkpoint.load_model(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("file_name", [checkpoint.FILE_NAME, "quick.pt"])
def test_save_on_full_disk_names_cause_and_keeps_existing_file(file_name, detector, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / file_name
    path.write_text("original")

    def save_file_under_test():
        if file_name == checkpoint.FILE_NAME:
            detector.save(tmp_path, overwrite=True)
        else:
            TrainerState().save(path, detector.model.heads, [])

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Not enough disk space for {path}.*Free some space"):
            save_file_under_test()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def create_corrupt_writer(corrupt):
    """Return a function that writes the tiny model after ``corrupt(config, tensors)``."""

    def write_model(path):
        metadata, tensors = read_metadata(TINY_MODEL_PATH), load_file(TINY_MODEL_PATH)
        corrupt(metadata["config"], tensors)
        save_file(tensors, path, {"rfcn3000": json.dumps(metadata)})

    return write_model


@pytest.mark.parametrize(
    ("write_model", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.write_bytes(TINY_MODEL_PATH.read_bytes()[:-9]), "corrupt"),
        (lambda path: torch.save({}, path), "never opened"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "not a safetensors file"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "not an rfcn3000 model"),
        (lambda path: save_file({}, path, {"rfcn3000": json.dumps({"version": 99})}), "Upgrade"),
        (lambda path: save_file({}, path, {"rfcn3000": "{"}), "metadata is invalid"),
        (lambda path: save_file({}, path, {"rfcn3000": "[" * 10**6}), "metadata is invalid"),
        (create_corrupt_writer(lambda config, _: config.pop("bins")), "metadata is invalid"),
        (create_corrupt_writer(lambda config, _: config.update(bins=3)), "do not match"),
        (create_corrupt_writer(lambda _, tensors: tensors.pop("fine_grained.corrector.1.weight")), "do not match"),
        (create_corrupt_writer(lambda _, tensors: tensors.pop("fine_grained.corrector.1.weight.steps")), "is corrupt"),
        (
            create_corrupt_writer(lambda config, _: config["backbone"].update(architecture="local-dir:resnet18")),
            "timm lacks",
        ),
    ],
)
def test_load_of_invalid_model_file_names_cause(tmp_path, write_model, message):
    write_model(tmp_path / checkpoint.FILE_NAME)
    with pytest.raises((OSError, ValueError), match=message):
        Detector(tmp_path)


def test_load_offline_without_cached_backbone_gives_download_command(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=r"Cannot download timm/convnext.*hf download.*backbone=DIRECTORY"):
        Detector()


def test_load_rejects_backbone_with_other_weights(tmp_path):
    save_file({"x": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"not the backbone.*hf download"):
        Detector(backbone=tmp_path)


def test_save_replaces_another_model_only_with_overwrite(detector, tmp_path):
    shutil.copy(checkpoint.PRETRAINED_DIRECTORY / checkpoint.FILE_NAME, tmp_path)
    detector.set_classes("voc")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        detector.save(tmp_path)
    assert checkpoint.read_model_file(tmp_path)[2] is None
    detector.save(tmp_path, overwrite=True)
    detector.set_classes("coco")
    detector.save(tmp_path)  # It is now this detector's own file.
    assert len(checkpoint.read_model_file(tmp_path)[2]) == 80

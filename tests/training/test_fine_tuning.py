"""``Detector.train`` and ``rfcn3000 train`` on a dataset's files."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rfcn3000 import Detector, checkpoint
from rfcn3000.cli import main

CLASS_NAMES = ["Disc", "red_tile", "zz wedge"]
SHORT_RUN = {"epochs": 1, "image_size": 64}
EXECUTABLE = shutil.which("rfcn3000", path=os.path.dirname(sys.executable))


def read_weights(directory):
    return {name: values.float() for name, values in checkpoint.read_model_file(directory)[1].items()}


def create_arguments(data, output, *options):
    return ["train", *map(str, [data, "-o", output, "--device", "cpu", *options])]


@pytest.fixture(scope="module")
def trained_run(shapes_dataset, tmp_path_factory):
    detector = Detector(device="cpu")
    return detector, detector.train(shapes_dataset, tmp_path_factory.mktemp("run"), epochs=8, batch_size=4)


def test_train_learns_the_classes_and_loads_the_best_checkpoint(trained_run, shapes_dataset):
    (detector, result), image_path = trained_run, shapes_dataset / "valid/images/0.png"
    assert detector.classes == CLASS_NAMES
    assert detector.evaluate(shapes_dataset).ap50 == pytest.approx(result.ap50, abs=0.05)
    assert result.ap50 > 0.85
    detections = detector.predict(image_path)
    assert sorted(detections.class_name[:2]) == ["Disc", "red_tile"]
    assert Detector(result.folder, "cpu").predict(image_path).to_dicts() == detections.to_dicts()


def test_train_writes_history_curves_and_samples(trained_run):
    _, result = trained_run
    with (result.folder / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == [row["step"] for row in result.history]
    assert sum(bool(row["ap50"]) for row in rows) >= 2
    assert all(Image.open(result.folder / name).width > 500 for name in ("curves.png", "samples.jpg"))


def test_set_classes_of_a_trained_model_accepts_its_own_and_the_built_in_classes(trained_run, detector, sample_images):
    tuned, path = Detector(trained_run[1].folder), sample_images / "chelsea.png"
    assert len(tuned.predict(path)) == 0
    tuned.set_classes(["coco", "red tile"])
    detector.set_classes("coco")
    assert tuned.classes == [*detector.classes, "red tile"]
    assert tuned.predict(path).to_dicts() == detector.predict(path).to_dicts() != []


def test_train_never_overwrites_a_run_or_a_model(trained_run, shapes_dataset, small_detector, tmp_path):
    small_detector.save(tmp_path)
    for directory, resume, hint in ((trained_run[1].folder, False, "resume=True"), (tmp_path, True, "Choose another")):
        before = (directory / checkpoint.FILE_NAME).read_bytes()
        with pytest.raises(FileExistsError, match=hint):
            small_detector.train(shapes_dataset, directory, resume=resume)
        assert (directory / checkpoint.FILE_NAME).read_bytes() == before


def test_resume_requires_the_same_data_and_settings(trained_run, shapes_dataset, tmp_path):
    detector, result = Detector(device="cpu"), trained_run[1]
    with pytest.raises(ValueError, match="started with epochs=8, not 20"):
        detector.train(shapes_dataset, result.folder, epochs=20, resume=True)
    with pytest.raises(ValueError, match="started with mirror=False, not True"):
        detector.train(shapes_dataset, result.folder, mirror=True, resume=True)
    moved = shutil.copytree(shapes_dataset, tmp_path / "moved")
    assert detector.train(moved, result.folder, resume=True) == result
    (moved / "train/labels/0.txt").write_text("")
    with pytest.raises(ValueError, match="images, boxes or classes have changed"):
        detector.train(moved, result.folder, resume=True)


def test_resume_rejects_another_model_or_other_superclasses(trained_run, shapes_dataset):
    directory = trained_run[1].folder
    with pytest.raises(ValueError, match="another model or preset"):
        Detector.from_preset("rfcn", ["a"], resnet="resnet18").train(shapes_dataset, directory, resume=True)
    with pytest.raises(ValueError, match="other superclasses"):
        Detector(directory).train(shapes_dataset, directory, superclasses=2, resume=True)


def test_resume_keeps_a_class_that_was_added_to_the_run(trained_run, shapes_dataset, tmp_path):
    directory = shutil.copytree(trained_run[1].folder, tmp_path / "run")
    detector = Detector(directory)
    detector.add_class("extra", shapes_dataset / "valid/images/0.png")
    detector.save(directory)
    detector.train(shapes_dataset, directory, resume=True)
    assert Detector(directory).classes == detector.classes == [*CLASS_NAMES, "extra"]
    (directory / "checkpoints/quick.pt").unlink()  # The run now has steps left.
    with pytest.raises(FileExistsError, match="extra"):
        detector.train(shapes_dataset, directory, resume=True)


def test_killed_run_resumes_bit_for_bit(trained_run, shapes_dataset, tmp_path):
    arguments, checkpoint_path = create_arguments(shapes_dataset, tmp_path), tmp_path / "checkpoints/quick.pt"
    with subprocess.Popen([EXECUTABLE, *arguments, "--epochs", "8", "--batch-size", "4"]) as process:
        while process.poll() is None and not checkpoint_path.exists():
            time.sleep(0.01)
        process.kill()
    assert 0 < torch.load(checkpoint_path)["done"] < 32
    assert main([*arguments, "--resume"]) == 0
    for name in (checkpoint.FILE_NAME, "history.csv"):
        assert (tmp_path / name).read_bytes() == (trained_run[1].folder / name).read_bytes()


def test_torchrun_trains_one_model_in_two_processes(small_model_directory, shapes_dataset, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    options = ["--model", small_model_directory, "--epochs", "2", "--image-size", "64"]
    command = [*torchrun, "--nproc-per-node=2", "--no-python", EXECUTABLE]
    command += create_arguments(shapes_dataset, tmp_path, *options)
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 1), result.stderr
    assert "Warning" not in result.stderr
    assert "rfcn3000: " not in result.stderr  # The prefix of the warnings that the command prints.
    history = torch.load(tmp_path / "checkpoints/quick.pt")["history"]
    assert history[-1]["step"] == 8  # 2 epochs of 16 images, in batches of 4 over both processes
    assert history[-1]["roi_score"] < history[0]["roi_score"]
    assert Detector(tmp_path).classes == CLASS_NAMES


def test_known_class_names_start_from_their_pretrained_weights(detector, shapes_dataset, tmp_path):
    classes = {"Tiger": "Disc", "blue jay": "red_tile", "zz wedge": "zz wedge"}
    tuned = Detector()
    tuned.train(shapes_dataset, tmp_path, classes=classes, epochs=1, image_size=32)
    tiger, jay, unknown = read_weights(tmp_path / "checkpoints/start")["fine_grained.classifier.weight"]
    pretrained_weights = detector.model.heads.fine_grained.classifier.weight
    assert torch.equal(tiger, pretrained_weights[detector.classes.index("tiger")].cpu())
    assert jay.any()
    assert not unknown.any()
    assert list(tuned.evaluate(shapes_dataset, classes=classes).per_class) == tuned.classes == list(classes)


def test_train_command_selects_and_merges_classes(small_model_directory, shapes_dataset, tmp_path, capsys):
    options = ["--model", small_model_directory, "--epochs", "1", "--image-size", "32"]
    assert main(create_arguments(shapes_dataset, tmp_path, *options, "--classes", "zz wedge,flat=Disc+red_tile")) == 0
    assert capsys.readouterr().out.startswith(f"{tmp_path}  AP ")
    with pytest.warns(UserWarning, match="not scored: Disc, red_tile"):
        assert list(Detector(tmp_path).evaluate(shapes_dataset).per_class) == ["zz wedge"]


def test_train_command_passes_augmentation_early_stopping_validation_and_tensorboard_options(
    small_model_directory, shapes_dataset, create_shapes_dataset, tmp_path, capsys
):
    validation_data = create_shapes_dataset(tmp_path / "other", {"train": 1, "valid": 2})
    options = ["--model", small_model_directory, "--epochs", "9", "--image-size", "32", "--batch-size", "8"]
    options += ["--mosaic", "0.5", "--copy-paste", "0.25", "--scale-jitter", "2", "--validation-data", validation_data]
    options += ["--early-stopping-epochs", "2", "--rate", "1e-30", "--tensorboard", tmp_path / "logs"]
    assert main(create_arguments(shapes_dataset, tmp_path / "run", *options)) == 0

    messages = capsys.readouterr().err
    assert "Validating on 2 of 2 images" in messages
    assert "Stopped at step 6 of 18" in messages  # At this learning rate, AP never improves on the first epoch's.
    plan = json.loads((tmp_path / "run/run.json").read_text())["plan"]
    assert (plan["mosaic"], plan["copy_paste"], plan["scale_jitter"]) == (0.5, 0.25, 2)
    logs = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [row.step for row in logs.Scalars("validation/ap50")] == [2, 4, 6]
    assert [row.step for row in logs.Scalars("quick_loss/classification")] == [1, 2, 3, 4, 5, 6]


def test_should_stop_at_the_end_of_a_stage_skips_the_later_stages(small_detector, shapes_dataset, tmp_path):
    stages = []

    def stop_after_one_epoch(event):
        stages.append(event.stage)
        event.should_stop = event.epoch == 1

    options = {"epochs": 1, "image_size": 32, "batch_size": 16, "recipe": "four-step", "train_backbone": False}
    result = small_detector.train(shapes_dataset, tmp_path, callbacks=[stop_after_one_epoch], **options)
    assert (stages, result.ap50) == (["1-rpn"], None)
    small_detector.train(shapes_dataset, tmp_path, resume=True, callbacks=[lambda event: stages.append(event.stage)])
    assert stages == ["1-rpn", "2-detector", "3-rpn", "4-detector"]


@pytest.mark.parametrize("superclasses", [2, {"round": ["disc"], "angular": ["red tile", "zz wedge"]}])
def test_train_accepts_a_superclass_count_or_map(create_shapes_dataset, tmp_path, superclasses):
    root, detector = create_shapes_dataset(tmp_path / "data", {"train": 3, "valid": 1}), Detector()
    detector.train(root, tmp_path / "run", superclasses=superclasses, **SHORT_RUN)
    superclass_of = detector.model.config.superclass_of
    assert superclass_of == [0, 1, 1] if superclasses != 2 else set(superclass_of) == {0, 1}
    detections = detector.predict(root / "valid/images/0.png", confidence=0)
    assert detections.superclass_id.tolist() == [superclass_of[label] for label in detections.class_id] != []


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_trained_backbone_is_stored_in_full_and_the_source_is_unchanged(create_shapes_dataset, tmp_path, precision):
    root, detector = create_shapes_dataset(tmp_path / "data", {"train": 2, "valid": 1}), Detector(precision=precision)
    source = detector.model.backbone.model
    before = {name: values.clone() for name, values in source.state_dict().items()}
    detector.train(root, tmp_path / "run", epochs=1, image_size=32, batch_size=2, train_backbone=True)
    detector.save(tmp_path / "saved")

    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(read_weights(tmp_path / "saved"), read_weights(tmp_path / "run"), rtol=0, atol=0)
    after = Detector(tmp_path / "saved", backbone=tmp_path / "missing").model.backbone.model.state_dict()
    assert not torch.equal(after["stages.2.blocks.0.mlp.fc1.weight"], before["stages.2.blocks.0.mlp.fc1.weight"])


def test_train_needs_only_one_image_and_skips_a_corrupt_one(small_detector, create_shapes_dataset, tmp_path):
    root = create_shapes_dataset(tmp_path / "data", {"train": 2})
    (root / "data.yaml").write_text("train: train/images\nnames: [Disc, red_tile, zz wedge]")
    corrupt_path = root / "train/images/1.png"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:200])
    with pytest.warns(UserWarning, match=r"skips an image.*1\.png"):
        result = small_detector.train(root, tmp_path / "run", **SHORT_RUN)
    assert (result.ap50, Detector(result.folder).classes) == (None, CLASS_NAMES)


def test_diverging_run_raises_and_leaves_the_detector_unchanged(detector, shapes_dataset, tmp_path):
    model = detector.model
    with pytest.raises(FloatingPointError, match="lower rate"):
        detector.train(shapes_dataset, tmp_path, epochs=3, image_size=32, batch_size=4, rate=1e30)
    assert detector.model is model
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not (tmp_path / checkpoint.FILE_NAME).exists()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epochs": 0}, ValueError, "epochs must"),
        ({"rate": -1}, ValueError, "rate must"),
        ({"recipe": "joint"}, ValueError, "from_preset"),
        ({"superclasses": 4}, ValueError, "from 1 to"),
        ({"classes": ["dog"]}, ValueError, "no class 'dog'"),
        ({"callbacks": print}, TypeError, "callbacks must be a list"),
    ],
)
def test_train_rejects_an_invalid_option_and_creates_no_run(
    detector, shapes_dataset, tmp_path, options, error, message
):
    with pytest.raises(error, match=message):
        detector.train(shapes_dataset, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()

import json
from pathlib import Path

import pytest
from PIL import Image

from rfcn3000.data.splits import read_splits
from rfcn3000.training.config import TrainingConfig
from rfcn3000.training.run_directory import RunDirectory, hash_dataset

VERSION_1_DIRECTORY = Path(__file__).parents[1] / "stored/run-1"  # Written by 0.4.0, for shapes_dataset.


def test_resolve_numbers_new_directories_and_resumes_the_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [RunDirectory.resolve(None, resume).path.name for resume in (True, False, False, True)]
    assert names == ["train", "train-2", "train-3", "train-3"]


def test_train_rejects_a_directory_that_another_run_has_locked(detector, shapes_dataset, tmp_path):
    with RunDirectory(tmp_path).acquire_lock(resume=False), pytest.raises(FileExistsError, match="Another run"):
        detector.train(shapes_dataset, tmp_path, resume=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"version": 9}', "Upgrade"), ('{"vers', "Cannot read"), ("[" * 10**6, "Cannot read")],
    ids=["newer", "truncated", "nested"],
)
def test_train_rejects_newer_or_corrupt_metadata(detector, shapes_dataset, tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        detector.train(shapes_dataset, tmp_path, resume=True)


def test_read_metadata_migrates_version_1(shapes_dataset):
    metadata = RunDirectory(VERSION_1_DIRECTORY).read_metadata()
    assert metadata.dataset_hash == hash_dataset(read_splits(shapes_dataset), metadata.hash_version)
    assert metadata.config == TrainingConfig(
        epochs=12,
        image_size=128,
        batch_size=4,
        learning_rate=0.0025,
        recipe="quick",
        train_backbone=False,
        ohem=False,
        horizontal_flip=True,
        seed=0,
        mosaic=0,
        copy_paste=0,
        scale_jitter=2**0.35,
        early_stopping_epochs=None,
        max_scale_factor=1,
        feature_reuse_count=6,
    )


def write_voc_dataset(root, xmax=40):
    """Its boxes are 1-based, 0-based, duplicated and one pixel wide."""
    box = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    root.mkdir(exist_ok=True)
    for index in range(7):
        objects = [("cat", index, 0, xmax, 30), *[("dog", 9, 9, 20, 20)] * 2, ("cat", 5, 5, 5, 20), ("fox", 1, 1, 9, 9)]
        (root / f"{index}.xml").write_text(f"<annotation>{''.join(box.format(*row) for row in objects)}</annotation>")
        Image.new("RGB", (64, 32)).save(root / f"{index}.png")
    return root


@pytest.mark.filterwarnings("ignore:The annotations in")
def test_version_1_run_resumes_only_on_unchanged_voc_dataset(small_detector, tmp_path):
    data, run = write_voc_dataset(tmp_path / "data"), RunDirectory(tmp_path / "run")
    small_detector.reset_classes(["dog", "cat"])
    small_detector.save(run.initial_model_directory)
    content = json.loads((VERSION_1_DIRECTORY / "run.json").read_text())
    content["plan"] |= {"epochs": 1, "image_size": 32}
    content |= {"classes": ["dog", "cat"], "data": "44e4d6af5d5d3cc9"}  # The hash that 0.4.0 computes.
    run.metadata_path.write_text(json.dumps(content))
    assert small_detector.train(data, run.path, resume=True).history
    with pytest.raises(ValueError, match="boxes or classes have changed"):
        small_detector.train(write_voc_dataset(data, xmax=41), run.path, resume=True)


def test_write_metadata_round_trips_and_keeps_the_keys_of_version_1(tmp_path):
    old, new = RunDirectory(VERSION_1_DIRECTORY), RunDirectory(tmp_path)
    new.write_metadata(old.read_metadata())
    assert new.read_metadata() == old.read_metadata()
    old_plan, new_plan = (json.loads(run.metadata_path.read_text())["plan"] for run in (old, new))
    assert old_plan.items() < new_plan.items()

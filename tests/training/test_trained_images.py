"""A model's record of its training images, and their exclusion from validation and evaluation."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from rfcn3000 import Detector, checkpoint
from rfcn3000.cli import main
from rfcn3000.data.splits import read_dataset, read_splits
from rfcn3000.training.run_directory import RunDirectory

pytestmark = pytest.mark.filterwarnings("ignore:Scoring")
NAMES = "names: [Disc, red_tile, zz wedge]"
SHORT_RUN = {"epochs": 1, "image_size": 32}
SEEDED_HOLDOUT = ["4.png", "9.png"]  # What version 0.5 holds out of `data`.


@pytest.fixture(scope="module")
def data(create_shapes_dataset, tmp_path_factory):
    """As YoloWriter writes it, with the training images as the validation split."""
    root = create_shapes_dataset(tmp_path_factory.mktemp("unsplit"), {"train": 12})
    (root / "data.yaml").write_text(f"train: train/images\nval: train/images\n{NAMES}")
    return root


@pytest.fixture(scope="module")
def trained_directory(small_model_directory, data, tmp_path_factory):
    return Detector(small_model_directory, "cpu").train(data, tmp_path_factory.mktemp("run"), **SHORT_RUN).folder


@pytest.fixture(scope="module")
def trained_detector(trained_directory):
    return Detector(trained_directory, "cpu")


@pytest.fixture
def overlapping_data(data, shapes_dataset, tmp_path):
    """Its validation split has the 6 images of `shapes_dataset`'s, and 2 resized copies of training images."""
    root = shutil.copytree(data, tmp_path / "overlapping")
    shutil.copytree(shapes_dataset / "valid", root / "valid")
    for sample in read_splits(data).train.samples[:2]:
        Image.open(sample.path).resize((256, 192)).save(root / f"valid/images/copy{sample.path.stem}.jpg")
        shutil.copy(root / f"train/labels/{sample.path.stem}.txt", root / f"valid/labels/copy{sample.path.stem}.txt")
    (root / "data.yaml").write_text(f"train: train/images\nval: valid/images\n{NAMES}")
    return root


def test_evaluate_by_default_scores_only_holdout(trained_detector, data):
    train, validation = read_splits(data)
    with pytest.warns(UserWarning, match=f"Scoring {len(validation.samples)} of the 12 images in the split 'val'"):
        metrics = trained_detector.evaluate(data)
    assert (metrics.image_paths, metrics.excluded_image_count) == (validation.samples.paths, len(train.samples))
    assert metrics.ap == trained_detector.evaluate(data, "held-out").ap
    assert trained_detector.evaluate(data, classes=["Disc", "red_tile"]).image_paths == metrics.image_paths


def test_evaluate_scores_all_images_of_explicit_training_split(trained_detector, data):
    metrics = trained_detector.evaluate(data, "train")
    assert (metrics.split, metrics.image_count, metrics.excluded_image_count) == ("train", 12, 0)


def test_evaluate_command_excludes_and_counts_copies(trained_directory, overlapping_data, capsys):
    assert main(["evaluate", str(overlapping_data), "--model", str(trained_directory), "--split", "valid"]) == 0
    assert "Images: 6 of the split 'val', without 2 that the model was trained on\n" in capsys.readouterr().out


def test_evaluate_without_unseen_validation_images_uses_test_split_or_raises(trained_detector, overlapping_data):
    (overlapping_data / "copies.txt").write_text("\n".join(map(str, overlapping_data.glob("valid/images/copy*"))))
    (path := overlapping_data / "data.yaml").write_text(f"train: train/images\nval: copies.txt\n{NAMES}")
    with pytest.raises(ValueError, match=r"trained on every image .* 'val' .* pass split='train'"):
        trained_detector.evaluate(path)
    path.write_text(f"{path.read_text()}\ntest: valid/images")
    metrics = trained_detector.evaluate(path)
    assert (metrics.split, metrics.image_count) == ("test", 6)


def test_second_run_excludes_and_keeps_images_of_first_run(trained_directory, overlapping_data, data, tmp_path):
    (overlapping_data / "data.yaml").write_text(f"train: valid/images\nval: train/images\n{NAMES}")
    detector = Detector(trained_directory, "cpu")
    with pytest.warns(UserWarning, match="Validation excludes") as records:
        detector.train(overlapping_data, tmp_path / "run", **SHORT_RUN)
    assert any("trained on earlier" in str(record.message) for record in records)
    assert detector.evaluate(data).image_paths == read_splits(data).validation.samples.paths


def test_model_of_version_0_5_is_evaluated_on_its_own_holdout(trained_directory, data, tmp_path):
    with safe_open(trained_directory / checkpoint.FILE_NAME, "pt") as file:
        tensors, metadata = load_file(trained_directory / checkpoint.FILE_NAME), json.loads(file.metadata()["rfcn3000"])
    del metadata["config"]["trained_image_hashes"]
    save_file(tensors, tmp_path / checkpoint.FILE_NAME, {"rfcn3000": json.dumps(metadata | {"version": 4})})
    detector = Detector(tmp_path, "cpu")
    assert [Path(path).name for path in detector.evaluate(data, "held-out").image_paths] == SEEDED_HOLDOUT
    with pytest.warns(UserWarning, match="does not record its training images"):
        assert detector.evaluate(data).image_count == len(read_dataset(data).samples)


def test_run_of_version_0_5_resumes_with_its_own_holdout(trained_directory, data, tmp_path):
    source, run = RunDirectory(trained_directory), RunDirectory(tmp_path)
    shutil.copytree(source.initial_model_directory, run.initial_model_directory)
    content = json.loads(source.metadata_path.read_text()) | {"hash_version": 2, "data": "b910b38ad2ddacc7"}
    run.metadata_path.write_text(json.dumps(content))
    detector = Detector(run.initial_model_directory, "cpu")
    detector.train(data, run.path, resume=True)
    assert [Path(path).name for path in detector.evaluate(data).image_paths] == SEEDED_HOLDOUT

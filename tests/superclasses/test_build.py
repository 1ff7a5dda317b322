import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from rfcn3000 import Superclasses, build_superclasses
from rfcn3000.cli import main
from rfcn3000.data.splits import read_dataset, read_splits
from rfcn3000.superclasses import features
from rfcn3000.superclasses.class_means import read_class_means, write_class_means
from rfcn3000.superclasses.features import FeatureExtractor
from rfcn3000.superclasses.mapping import assign_dataset_superclasses

MODEL = "resnet18.a1_in1k"
SOURCE_IMAGES = {"bike": "motorcycle_left.png", "kitten": "chelsea.png", "moped": "motorcycle_right.png"}
SOURCE_IMAGES["n02121808"] = "chelsea.png"
EXPECTED_IDS = {"bike": 0, "kitten": 1, "moped": 0, "n02121808": 1}


@pytest.fixture(scope="module")
def template_directory(sample_images, tmp_path_factory):
    """A directory with tree/, which has three images per class, and its features file, means.h5."""
    directory = tmp_path_factory.mktemp("superclasses")
    for shift, (name, source) in enumerate(SOURCE_IMAGES.items()):
        (directory / "tree" / name).mkdir(parents=True)
        image = Image.open(sample_images / source).resize((360, 270))
        for index in range(3):
            image.crop((20 * index, 8 * shift, 300 + 20 * index, 240)).save(directory / "tree" / name / f"{index}.jpg")
    assert build_superclasses(directory / "tree", 2, MODEL, directory / "means.h5").superclass_of == EXPECTED_IDS
    return directory


@pytest.fixture(autouse=True)
def _working_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "copy"))


@pytest.fixture
def processed_class_indices(monkeypatch):
    """Records the class index of each crop that the model processes."""
    class_indices, extract_features = [], FeatureExtractor.extract_features

    def spy(self, crops):
        for batch in extract_features(self, crops):
            class_indices.extend(batch.class_indices)
            yield batch

    monkeypatch.setattr(FeatureExtractor, "extract_features", spy)
    return class_indices


def compute_cosine_similarity(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def test_class_mean_across_batches_matches_timm_features():
    model = timm.create_model(MODEL, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.inference_mode():
        outputs = model(torch.stack([transform(Image.open(path)) for path in Path("tree/moped").iterdir()]))
    expected, actual = outputs.mean(0).numpy(), read_class_means(Path("means.h5")).means[2]
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_build_with_cached_means_and_moved_images_skips_extraction(processed_class_indices):
    assert build_superclasses("tree", 2, "resnet18", "means.h5").superclass_of == EXPECTED_IDS
    assert list(build_superclasses("means.h5", 1).superclass_of.values()) == [0, 0, 0, 0]
    assert list(build_superclasses(None, 4, features="means.h5").superclass_of.values()) == [0, 1, 2, 3]
    assert not processed_class_indices


@pytest.mark.parametrize(
    ("modify_files", "options", "message"),
    [
        (lambda: shutil.copy("tree/bike/0.jpg", "tree/kitten/0.jpg"), {}, "from different images"),
        (lambda: os.rename("tree/bike", "tree/biker"), {}, "from different images"),
        (lambda: None, {"per_class": 2}, "per_class=50, not 2"),
        (lambda: None, {"model": "resnet50"}, f"with the model {MODEL}"),
        (lambda: None, {"data": "means.h5", "model": "resnet50"}, f"with the model {MODEL}"),
        (lambda: Path("means.h5").write_text("my notes"), {}, "not an HDF5 file of class means"),
        (lambda: os.truncate("means.h5", 5000), {}, "corrupt"),
        (lambda: h5py.File("means.h5", "r+").attrs.modify("version", 2), {}, "version 2. Upgrade"),
    ],
)
def test_build_with_mismatched_features_file_raises_and_preserves_file(modify_files, options, message):
    modify_files()
    original_bytes = Path("means.h5").read_bytes()
    with pytest.raises(ValueError, match=message):
        build_superclasses(**{"data": "tree", "k": 2, "model": MODEL, "features": "means.h5"} | options)
    assert Path("means.h5").read_bytes() == original_bytes


KILL_DURING_THIRD_WRITE_SCRIPT = f"""
import itertools, os, signal, h5py
from rfcn3000.superclasses import build_superclasses, features
features._CHECKPOINT_INTERVAL_BOUNDS = (0, 0)
writes, close = itertools.count(1), h5py.File.close
h5py.File.close = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(writes) == 3 else close(file)
build_superclasses("tree", 2, {MODEL!r}, "killed.h5", device="cpu")
"""


def test_build_killed_during_checkpoint_resumes_to_identical_means(processed_class_indices):
    assert subprocess.run([sys.executable, "-c", KILL_DURING_THIRD_WRITE_SCRIPT]).returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match="incomplete"):
        build_superclasses("killed.h5", 2)
    build_superclasses("tree", 2, MODEL, "killed.h5", device="cpu")
    assert processed_class_indices == [2, 3, 3, 3]
    build_superclasses("tree", 2, MODEL, "uninterrupted.h5", device="cpu")
    np.testing.assert_array_equal(
        read_class_means(Path("killed.h5")).means, read_class_means(Path("uninterrupted.h5")).means
    )


def test_build_with_unreadable_images_warns_on_every_call_and_keeps_all_classes():
    os.truncate("tree/bike/1.jpg", 2000)
    Path("tree/zebra").mkdir()
    Path("tree/zebra/0.jpg").write_text("<html>")
    for data in ("tree", "new.h5"):
        with pytest.warns(UserWarning, match="unreadable|no readable") as records:
            superclasses = build_superclasses(data, 2, MODEL, "new.h5")
        assert superclasses.superclass_of == EXPECTED_IDS | {"zebra": 0}
        text = "".join(str(warning.message) for warning in records)
        assert all(part in text for part in ("bike/1.jpg", "zebra/0.jpg", "largest group: 'zebra'"))
    assert read_class_means(Path("new.h5")).counts.tolist() == [2, 3, 3, 3, 0]


@pytest.fixture
def coco_path():
    """A COCO file with one image that shows the tree's four classes side by side."""
    image = Image.new("RGB", (1200, 200))
    for index, name in enumerate(SOURCE_IMAGES):
        image.paste(Image.open(f"tree/{name}/0.jpg").resize((300, 200)), (300 * index, 0))
    image.save("all.png")
    boxes = [{"category_id": n, "bbox": [300 * n, 0, 300 - trim, 200]} for n in range(4) for trim in (0, 10)]
    boxes.append({"category_id": 0, "bbox": [300, 0, 300, 200], "iscrowd": 1})
    annotations = {
        "images": [{"id": 1, "file_name": "all.png"}],
        "categories": [{"id": n, "name": name} for n, name in enumerate(SOURCE_IMAGES)],
        "annotations": [{"image_id": 1, **box} for box in boxes],
    }
    annotations["categories"][0]["wnid"] = "n03790512"
    Path("coco.json").write_text(json.dumps(annotations))
    return "coco.json"


def test_build_with_detection_dataset_clusters_non_crowd_crops(coco_path, processed_class_indices):
    superclasses = build_superclasses(coco_path, 2, MODEL)
    assert superclasses.superclass_of == EXPECTED_IDS
    assert processed_class_indices == [0, 0, 1, 1, 2, 2, 3, 3]
    assert superclasses.ids_for(["domestic cat", "motorbike"], [None, None]) == [1, 0]


def test_build_with_per_class_limits_images_and_crops(coco_path, processed_class_indices):
    for data in ("tree", read_dataset(coco_path)):
        assert build_superclasses(data, 2, MODEL, per_class=1).superclass_of == EXPECTED_IDS
    assert processed_class_indices == [0, 1, 2, 3] * 2


def test_build_limits_crops_by_default_unless_features_file_has_another_limit(monkeypatch, processed_class_indices):
    monkeypatch.setattr(features, "DEFAULT_CROPS_PER_CLASS", 1)
    assert build_superclasses("tree", 2, MODEL).superclass_of == EXPECTED_IDS
    assert build_superclasses("tree", 2, MODEL, "means.h5").superclass_of == EXPECTED_IDS
    assert processed_class_indices == [0, 1, 2, 3]


def test_build_reuses_features_file_of_version_0_5_with_its_split(create_shapes_dataset, processed_class_indices):
    data = create_shapes_dataset(Path("shapes"), {"train": 7})
    (data / "data.yaml").write_text("train: train/images\nnames: [a, b, c]")
    train = read_splits(data, hash_images=False).train
    assert train.samples.paths != read_splits(data).train.samples.paths
    expected = build_superclasses(train, 2, MODEL, "old.h5")
    class_means = read_class_means(Path("old.h5"))
    class_means.provenance["per_class"] = "None"
    del class_means.provenance["split"]
    write_class_means(class_means, Path("old.h5"))
    processed_class_indices.clear()
    assert (build_superclasses(data, 2, MODEL, "old.h5"), processed_class_indices) == (expected, [])


def test_training_assigns_class_that_imagenet_map_lacks_by_features(coco_path, detector):
    dataset, device = read_dataset(coco_path), torch.device("cpu")
    dataset.classes[1:3] = "Tibbles", "my ride"
    mapping = {"fruit": ["n07739125"], "pets": ["n02121808"], "vehicles": ["n04576211", "n03790512"]}
    with pytest.warns(UserWarning, match="'Tibbles to group pets', 'my ride to group vehicles'"):
        assignment = assign_dataset_superclasses(detector.model.config, dataset, mapping, device)
    assert assignment == ([1, 0, 1, 0], "given")
    with pytest.raises(ValueError, match="is missing 'Tibbles', 'my ride', 'n02121808'"):
        assign_dataset_superclasses(detector.model.config, dataset, {"bike": 0}, device)


def test_class_mean_of_large_exif_rotated_jpeg_matches_original_image():
    image, exif = Image.open("tree/bike/0.jpg"), Image.Exif()
    exif[0x0112] = 6
    for name in ("large", "small"):
        Path("sizes", name).mkdir(parents=True)
    image.save("sizes/small/0.png")
    image.resize((1500, 1200)).rotate(90, expand=True).save("sizes/large/0.jpg", exif=exif, quality=95)
    build_superclasses("sizes", 1, MODEL, "sizes.h5")
    assert compute_cosine_similarity(*read_class_means(Path("sizes.h5")).means) > 0.97


def test_build_with_external_features_file_requires_only_classes_and_means():
    with h5py.File("external.h5", "w") as file:
        file["classes"], file["means"] = ["a", "b", "c"], [[1, 0], [0, 1], [5, 1]]
    assert build_superclasses("external.h5", 2).superclass_of == {"a": 0, "b": 1, "c": 0}


GLOBAL_STATE_SCRIPT = f"""
import random, warnings
import numpy as np, timm, torch

def get_state():
    return dict(
        python_rng=random.getstate(), numpy_rng=repr(np.random.get_state()), torch_rng=torch.get_rng_state().tolist(),
        thread_count=torch.get_num_threads(), grad_mode=torch.is_grad_enabled(), warning_filters=list(warnings.filters),
    )

expected = get_state()
from rfcn3000 import build_superclasses
build_superclasses("tree", 2, {MODEL!r}, per_class=1)
print([name for name, value in get_state().items() if value != expected[name]])
"""


def test_first_build_in_new_process_preserves_global_state():
    assert subprocess.check_output([sys.executable, "-c", GLOBAL_STATE_SCRIPT], text=True) == "[]\n"


def test_contact_sheet_draws_each_class_in_its_superclass_row():
    colors = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
    for name, color in colors.items():
        Path("colors", name).mkdir(parents=True)
        Path("colors", name, "corrupt.png").touch()
        Image.new("RGB", (30, 20), color).save(f"colors/{name}/solid.png")
    sheet = Superclasses.from_dict({"cold": ["Green", "blue"], "warm": ["red", "orange"]}).contact_sheet("colors")
    sample_points = [(sheet.width * x // 4, sheet.height * y // 4) for y in (1, 3) for x in (1, 3)]
    assert list(map(sheet.getpixel, sample_points)) == [colors["green"], colors["blue"], colors["red"], (255, 255, 255)]


def test_command_prints_map_writes_outputs_and_requires_overwrite_option(capsys):
    expected_output = "0 (2): bike, moped\n1 (2): kitten, domestic cat\n"
    assert main(["superclasses", "means.h5", "-k", "2", "-o", "out/map.json"]) == 0
    assert main(["superclasses", "tree", "--map", "out/map.json", "--sheet", "out/sheet.jpg"]) == 0
    assert capsys.readouterr().out == expected_output * 2
    assert Image.open("out/sheet.jpg").format == "JPEG"
    assert main(["superclasses", "means.h5", "-k", "1", "-o", "out/map.json"]) == 1
    assert Superclasses.load("out/map.json").superclass_of == EXPECTED_IDS
    assert main(["superclasses", "means.h5", "-k", "1", "-o", "out/map.json", "--overwrite"]) == 0
    assert len(Superclasses.load("out/map.json").groups) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tree -k 5", "k must not exceed the number of classes, 4"),
        ("tree -k 0", "k must be an integer of at least 1, got 0"),
        ("tree -k 2 --per-class 0", "per_class must be"),
        ("tree -k 2 --model resnet5", "timm has no model 'resnet5'"),
        ("trees -k 2", "trees"),
        ("missing.h5 -k 2", "missing.h5"),
        ("-k 2 --model resnet18", "require `data`"),
        ("means.h5 -k 2 --sheet sheet.png", "--sheet requires images"),
        ("tree -k 2 -o means.h5/map.json", "not a writable directory"),
        ("means.h5 -k 2 -o means.h5 --overwrite", "must be different paths"),
    ],
)
def test_command_with_invalid_argument_prints_one_error_line(arguments, message, capsys):
    assert main(["superclasses", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_example_without_data_clusters_default_vocabulary(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["superclasses.py"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    superclasses = runpy.run_path(str(Path(__file__).parents[2] / "examples/superclasses.py"))["superclasses"]
    violin, cello, truck = superclasses.ids_for(["violin", "my cello", "fire_truck"], [None, "n02992211", None])
    assert violin == cello != truck

"""Tests for the `rfcn3000 check` command."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rfcn3000.cli import main

CAT, DOG = ("cat", 8, 4, 24, 20), ("dog", 32, 8, 60, 30)


@pytest.fixture
def run_check(capsys):
    def run(data, *options):
        status = main(["check", str(data), *map(str, options or ("--samples", "0"))])
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def pets_yaml(builder):
    """The YAML file of a YOLO dataset whose images all differ."""
    images = {"train/a": [CAT, DOG], "train/b": [CAT], "train/c": [], "val/d": [CAT], "test/e": [DOG]}
    for seed, (name, objects) in enumerate(images.items()):
        builder.write_yolo(f"{name}.txt", objects)
        noise = np.random.default_rng(seed).integers(0, 60, (32, 64, 3), dtype=np.uint8)
        Image.fromarray(noise).save(builder.root / f"{name}.jpg")
    return builder.write_text("data.yaml", "train: train\nval: val\ntest: test\nnames: [cat, dog]")


def test_check_counts_images_boxes_and_classes(pets_yaml, run_check):
    status, output = run_check(pets_yaml)
    rows = {title: list(map(int, counts)) for *counts, title in re.findall(r"(\d+) +(\d+) +(\d+)  (.*)", output)}
    assert (rows["cat"], rows["dog"], rows["boxes"]) == ([2, 1, 0], [1, 0, 1], [3, 1, 1])
    assert (rows["images"], rows["images without boxes"]) == ([3, 1, 1], [1, 0, 0])
    assert "val: classes without a box: 1\n  dog\n" in output
    assert (status, output.splitlines()[-1]) == (0, "Training would use 3 images, and validate on 1.")


def test_check_omits_validation_split_identical_to_training(pets_yaml, builder, run_check):
    builder.write_text("data.yaml", "train: train\nval: train\nnames: [cat, dog]")
    status, output = run_check(pets_yaml)
    assert (status, output.splitlines()[0].split()) == (0, ["train", "class"])
    assert "images in both" not in output


def test_check_counts_warnings_and_lists_first_locations(pets_yaml, builder, run_check):
    builder.write_yolo("train/b.txt", [CAT, *[("cat", 5, 5, 5, 9)] * 5])
    builder.write_yolo("train/missing.txt", [CAT])
    status, output = run_check(pets_yaml)
    locations = "".join(f"  {builder.root}/train/b.txt, line {number}\n" for number in (2, 3, 4))
    assert f"train: boxes without area, dropped: 5\n{locations}  and 2 more\n" in output
    assert f"train: annotation files without an image, skipped: 1\n  {builder.root}/train/missing.txt\n" in output
    assert status == 0


def test_check_lists_all_annotation_errors(pets_yaml, builder, run_check):
    builder.write_text("train/a.txt", "0 32 16 10 10")
    builder.write_text("train/b.jpg", "<html>")
    builder.write_text("val/d.txt", "\n7 0.5 0.5 0.1 0.1")
    status, output = run_check(pets_yaml)
    assert re.search(r"a\.txt, line 1.*not pixels.*\n.*b\.jpg.*\n.*\n.*d\.txt, line 2 has the class 7", output)
    assert (status, output.splitlines()[-1]) == (1, "Training would fail.")


@pytest.mark.parametrize("format_name", ["coco", "voc"])
def test_check_lists_all_missing_images(builder, run_check, format_name):
    builder.write_image("a.jpg")
    if format_name == "coco":
        builder.write_coco("labels.json", {f"{stem}.jpg": [CAT] for stem in ("missing", "a", "deleted")})
    for stem in ("missing", "a", "deleted") if format_name == "voc" else ():
        builder.write_voc(f"{stem}.xml", [CAT])
    status, output = run_check(builder.root)
    assert (status, "errors: 2" in output, "missing." in output, "deleted." in output, "1  cat" in output) == (
        1,
        *[True] * 4,
    )


@pytest.mark.parametrize(("image_name", "expected"), [("train/a.jpg", 1), ("test/e.jpg", 0)])
def test_check_fails_for_truncated_image_outside_test_split(pets_yaml, builder, run_check, image_name, expected):
    (builder.root / image_name).write_bytes((builder.root / image_name).read_bytes()[:-200])
    status, output = run_check(pets_yaml)
    assert re.search(f"images that cannot be decoded: 1\n.*{image_name}", output)
    assert (status, run_check(pets_yaml, "--quick", "--samples", 0)[0]) == (expected, 0)


def test_check_finds_duplicates_across_splits_by_content(pets_yaml, builder, run_check):
    shutil.copy(builder.root / "train/b.jpg", builder.root / "val/d.jpg")
    assert (
        f"train and val: images in both: 1\n  {builder.root}/train/b.jpg and {builder.root}/val/d.jpg"
        in run_check(pets_yaml)[1]
    )


def test_check_does_not_report_subset_of_all_as_duplicates(pets_yaml, builder, run_check):
    builder.write_text("data.yaml", "names: [cat, dog]")
    (builder.root / "train").rename(builder.root / "other")
    status, output = run_check(pets_yaml)
    assert (status, "in both" in output, "use 3 images" in output) == (0, False, True)


def test_check_counts_but_fails_dataset_without_training_split(builder, run_check):
    builder.write_coco("test.json", {"a.jpg": [CAT]}, image_directory=".")
    status, output = run_check(builder.root)
    assert (status, "1  cat" in output, "no training split" in output) == (1, True, True)


def test_check_draws_samples_without_overwriting(pets_yaml, builder, run_check):
    existing = builder.write_text("drawn/val-d.jpg", "original")
    run_check(pets_yaml, "--output", existing.parent, "--samples", 1)
    assert (existing.read_text(), len(list(existing.parent.iterdir()))) == ("original", 4)
    brightness = np.asarray(Image.open(existing.with_name("val-d-2.jpg"))).max(axis=2)
    rows, columns = np.nonzero(brightness[100:] > 150)  # Below the caption.
    assert [columns.min(), columns.max(), rows.max() + 100] == pytest.approx([8 * 16, 24 * 16, 20 * 16], abs=4)


def test_check_by_default_leaves_dataset_unchanged_and_imports_no_model(
    pets_yaml, builder, tmp_path_factory, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("temporary")))
    before = sorted(builder.root.rglob("*"))
    code = "import sys, rfcn3000.cli; rfcn3000.cli.main(['check', '.']); sys.exit('rfcn3000.model' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=builder.root, text=True)
    assert len(list(Path(output.split(" are in ")[-1].strip()).glob("*.jpg"))) == 4
    assert sorted(builder.root.rglob("*")) == before

"""The content hashes of images, and the hold-out that they select."""

import io
import shutil
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rfcn3000.data import fingerprints, holdout
from rfcn3000.data.dataset import Samples
from rfcn3000.data.fingerprints import append_hashes, compute_fingerprint, decode_hashes, find_copies
from rfcn3000.data.image_io import read_image
from rfcn3000.data.report import inspect_dataset
from rfcn3000.data.splits import read_splits

BOXES = np.array([[8, 4, 24, 20]], np.float32)
CAT = ("cat", 8, 4, 24, 20)


def create_scene(seed, offset=0):
    """A 64 x 32 view of a random texture, `offset` pixels from its left edge."""
    texture = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 50), dtype=np.uint8))
    return texture.resize((400, 32), Image.Resampling.BICUBIC).crop((offset, 0, offset + 64, 32))


@cache
def get_fingerprint(seed, offset=0):
    return compute_fingerprint(create_scene(seed, offset), BOXES, "")


def select_names(scenes, labels=None):
    """Return the held-out names of {name: (seed, offset)}."""
    count, records = len(scenes), np.stack([get_fingerprint(*scene) for scene in scenes.values()])
    columns = np.arange(count), BOXES.repeat(count, 0), np.array(labels or [0] * count), np.zeros(count, bool)
    samples = Samples(list(scenes), *columns, fingerprints=records)
    return set(samples.select_images(holdout.select_holdout(samples)).paths)


def compute_hashes(*images, boxes=BOXES):
    return np.stack([compute_fingerprint(image, boxes, "") for image in images])["hash"]


@settings(max_examples=25)
@given(st.integers(30, 80), st.integers(1, 20), st.integers(0, 200))
def test_adding_and_renaming_images_moves_no_training_image_to_holdout(count, added_count, first_seed):
    seeds = range(first_seed, first_seed + count + added_count)
    before = select_names({f"{seed}.jpg": (seed,) for seed in seeds[:count]})
    after = select_names({f"{seed}.jpg": (seed,) for seed in reversed(seeds)})
    assert after - {f"{seed}.jpg" for seed in seeds[count:]} <= before
    assert select_names({f"x{seed}.png": (seed,) for seed in seeds}) == {f"x{name[:-3]}png" for name in after}


@pytest.mark.parametrize(
    ("template", "step"),
    [
        ("{frame}-{video}.jpg", 1),  # Only the content relates these frames.
        ("{video}/{frame}.jpg", 2),
        ("{video}-{frame:06}.jpg", 64),  # Only the names relate these.
        ("{video}/frame_{frame}.jpg", 64),
        ("{video}_mp4-{frame}_jpg.rf.ab12.jpg", 64),
    ],
)
def test_frames_of_each_video_are_in_one_split(template, step):
    videos = [{template.format(video=v, frame=f): (v, step * f) for f in range(5)} for v in range(20)]
    held_out = select_names({name: scene for video in videos for name, scene in video.items()})
    assert {len(held_out & video.keys()) for video in videos} == {0, 5}


def test_single_video_holds_out_its_end():
    assert select_names({f"{n}.jpg": (0, n) for n in range(100)}) == {f"{n}.jpg" for n in range(85, 100)}


@pytest.mark.parametrize("is_same_scene", [False, True])
def test_one_video_per_class_holds_out_the_end_of_each(is_same_scene):
    scenes = {f"{name}{n}.jpg": (0 if is_same_scene else ord(name), n) for name in "abcd" for n in range(20)}
    expected = {f"{name}{n}.jpg" for name in "abcd" for n in (17, 18, 19)}
    assert select_names(scenes, [index // 20 for index in range(80)]) == expected


def test_holdout_size_is_limited(monkeypatch):
    monkeypatch.setattr(holdout, "_MAX_HOLDOUT_IMAGES", 10)
    assert len(select_names({f"{seed}.jpg": (seed,) for seed in range(200)})) == 10
    assert len(select_names({f"{n}.jpg": (0, n) for n in range(100)})) == 10


@pytest.mark.parametrize("name", ["chelsea.png", "rocket.jpg", "camera.png"])
@pytest.mark.parametrize(("scale", "image_format"), [(1, "JPEG"), (0.4, "WEBP"), (1.5, "JPEG")])
def test_find_copies_matches_reencoded_and_resized_image(sample_images, name, scale, image_format):
    image = read_image(sample_images / name)
    image.resize([round(scale * side) for side in image.size]).save(content := io.BytesIO(), image_format, quality=50)
    originals = compute_hashes(sample_images / "coffee.png", sample_images / name)
    assert find_copies(compute_hashes(content.getvalue(), boxes=BOXES * scale), originals).tolist() == [1]


def test_find_copies_distinguishes_small_objects_before_fixed_camera():
    hashes = []
    for left in (100, 104):
        image, box = create_scene(0).resize((640, 320)), (left, 50, left + 8, 58)
        image.paste(255, box)
        hashes.append(compute_hashes(image, boxes=np.array([box])))
    assert find_copies(*hashes).tolist() == [-1]


def test_find_copies_distinguishes_low_contrast_images():
    images = np.random.default_rng(0).integers(100, 120, (10, 64, 64), dtype=np.uint8)
    assert find_copies(compute_hashes(*images[4:]), compute_hashes(*images[:5])).tolist() == [4] + [-1] * 5


def test_append_hashes_round_trips_and_keeps_only_digests_beyond_limit(monkeypatch):
    hashes = compute_hashes(*map(create_scene, range(4)))
    assert decode_hashes(append_hashes(append_hashes([], hashes[:3]), hashes[1:])).tobytes() == hashes.tobytes()
    monkeypatch.setattr(fingerprints, "_MAX_COMPLETE_HASHES", 1)
    encoded = append_hashes([], hashes[:3])
    assert (list(map(len, encoded)), find_copies(hashes, decode_hashes(encoded)).tolist()) == (
        [72, 12, 12],
        [0, 1, 2, -1],
    )


@pytest.mark.parametrize("encoded", [["a"], [3]])
def test_decode_hashes_rejects_corrupt_list(encoded):
    with pytest.raises(ValueError, match="trained_image_hashes are corrupt"):
        decode_hashes(encoded)


def write_scenes(builder, directory, seeds, suffix=".png"):
    for seed in seeds:
        builder.write_yolo(f"{directory}/{seed}.txt", [CAT])
        create_scene(seed).save(builder.root / f"{directory}/{seed}{suffix}")


def get_stems(dataset):
    return {sample.path.stem for sample in dataset.samples}


def test_read_splits_keeps_copies_in_one_split(builder):
    write_scenes(builder, "a", range(30))
    write_scenes(builder, "b", range(30), ".jpg")
    train, validation = read_splits(builder.write_text("data.yaml", "train: [a, b]\nnames: [cat]"))
    assert len(validation.samples) == 2 * len(get_stems(validation)) == 60 - len(train.samples) > 0


def test_validation_excludes_and_check_lists_copies_of_training_images(builder):
    write_scenes(builder, "train", range(5))
    write_scenes(builder, "val", range(3, 7), ".jpg")
    with pytest.warns(UserWarning, match="excludes 2 of its 4 images"):
        train, validation = read_splits(builder.root)
    assert (len(train.samples), get_stems(validation)) == (5, {"5", "6"})
    assert len(inspect_dataset(builder.root).duplicates["train", "val"]) == 2


def test_validation_split_of_only_copies_is_replaced_by_holdout(builder):
    write_scenes(builder, "train", range(10))
    shutil.copytree(builder.root / "train", builder.root / "val")
    with pytest.warns(UserWarning, match="excludes 10 of its 10 images"):
        train, validation = read_splits(builder.root)
    assert 0 < len(validation.samples) == len(get_stems(validation) - get_stems(train)) == 10 - len(train.samples)

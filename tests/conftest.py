import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image, ImageDraw

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Inherited by the xdist workers, whose idle threads must not spin.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_directory():
    """The directory of annotated datasets that docs/how-to/develop.md describes."""
    if not os.environ.get("RFCN3000_TEST_DATA"):
        pytest.skip("RFCN3000_TEST_DATA is not set")
    return Path(os.environ["RFCN3000_TEST_DATA"])


@pytest.fixture(scope="session")
def sample_images():
    """The directory of real images bundled with scikit-image."""
    import skimage.data

    return Path(skimage.data.data_dir)


@pytest.fixture(scope="session")
def _pretrained_detector():
    from rfcn3000 import Detector

    return Detector()


@pytest.fixture
def detector(_pretrained_detector):
    """The session's pretrained detector. Its active classes are reset after each test."""
    yield _pretrained_detector
    _pretrained_detector.set_classes(None)


@pytest.fixture(scope="session")
def _float32_detector():
    from rfcn3000 import Detector

    return Detector(device="cpu", precision="float32")


@pytest.fixture
def float32_detector(_float32_detector):
    """Like ``detector``, but on the CPU and in float32."""
    yield _float32_detector
    _float32_detector.set_classes(None)


def write_shapes_dataset(root, counts, size=(128, 96), sides=(24, 44)):
    """Write a YOLO dataset of noise images with one randomly coloured disc, square or triangle in each half.

    Args:
        root: Output directory.
        counts: Image count of each split, by split name.
        size: Image (width, height) in pixels.
        sides: Range of a shape's side length in pixels.

    Returns:
        `root`.
    """
    rng, (width, height) = np.random.default_rng(0), size
    for split, image_count in counts.items():
        for subdirectory in ("images", "labels"):
            (root / split / subdirectory).mkdir(parents=True)
        for index in range(image_count):
            image, rows = Image.fromarray(rng.integers(90, 130, (height, width, 3), dtype=np.uint8)), []
            for half in range(2):
                label, side = (index + half) % 3, int(rng.integers(*sides))
                x, y = half * width // 2 + int(rng.integers(width // 2 - side)), int(rng.integers(height - side))
                canvas, color = ImageDraw.Draw(image), tuple(rng.integers(150, 256, 3).tolist())
                vertices = [(x, y + side), (x + side // 2, y), (x + side, y + side)]
                draw_shape = (canvas.ellipse, canvas.rectangle, canvas.polygon)[label]
                draw_shape(vertices if label == 2 else [x, y, x + side, y + side], color, "black")
                box = np.array([x + side / 2, y + side / 2, side, side]) / (size * 2)
                rows.append(" ".join(map(str, [label, *box])))
            image.save(root / split / f"images/{index}.png")
            (root / split / f"labels/{index}.txt").write_text("\n".join(rows))
    (root / "data.yaml").write_text("train: train/images\nval: valid/images\nnames: [Disc, red_tile, zz wedge]")
    return root


@pytest.fixture(scope="session")
def create_shapes_dataset():
    return write_shapes_dataset


@pytest.fixture(scope="session")
def shapes_dataset(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), {"train": 16, "valid": 6})

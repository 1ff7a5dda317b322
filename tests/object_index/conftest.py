import shutil

import av
import pytest
from PIL import Image

NAMES = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png"]


@pytest.fixture(scope="session")
def shared_library(sample_images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("library")
    (directory / "album").mkdir()
    images = [Image.open(sample_images / name).convert("RGB").resize((96, 64)) for name in NAMES]
    for name, image in zip(["astronaut.png", "cat.png", "album/coffee.png"], images, strict=False):
        image.save(directory / name)
    with av.open(directory / "clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 10, width=96, height=64, bit_rate=10**7)
        for index in range(61):  # The default frame_stride selects three frames.
            container.mux(stream.encode(av.VideoFrame.from_image(images[(index // 30 + 3) % 4])))
        container.mux(stream.encode())
    return directory


@pytest.fixture
def library(shared_library, tmp_path):
    """A directory with three small images and a video, which a test may change."""
    return shutil.copytree(shared_library, tmp_path / "library").resolve()


@pytest.fixture
def index_path(tmp_path):
    return tmp_path / "library.h5"

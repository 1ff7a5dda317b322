"""An index that release 0.6.0 built with its pretrained weights."""

import copy
import shutil
from pathlib import Path

import pytest

from rfcn3000 import ObjectIndex
from rfcn3000.object_index.fingerprint import compute_fingerprint
from rfcn3000.object_index.storage import read_index_file

STORED_PATH = Path(__file__).parents[1] / "stored/index-1/library.h5"  # Of chelsea.png and coffee.png.
EARLIER_WEIGHTS_WARNING = "pretrained weights of version 0.6"


def test_search_gives_the_hits_of_that_release(detector, sample_images, index_path):
    with pytest.warns(UserWarning, match=EARLIER_WEIGHTS_WARNING):
        index = ObjectIndex(shutil.copy(STORED_PATH, index_path), other := copy.copy(detector))
    [hit] = index.search("cup", limit=1)
    assert (Path(hit.source).name, hit.confidence) == ("coffee.png", pytest.approx(0.2607, abs=1e-3))
    assert Path(index.search(like=sample_images / "chelsea.png")[0].source).name == "chelsea.png"
    other.add_class("my cat", sample_images / "chelsea.png")
    with pytest.warns(UserWarning, match=EARLIER_WEIGHTS_WARNING):
        assert [Path(hit.source).name for hit in index.search("my cat")] == ["chelsea.png"]


def test_update_keeps_those_weights_until_the_index_is_overwritten(detector, shared_library, index_path):
    earlier_fingerprint = read_index_file(shutil.copy(STORED_PATH, index_path)).settings.model
    with pytest.warns(UserWarning, match=EARLIER_WEIGHTS_WARNING):
        assert detector.build_index(shared_library / "cat.png", index_path).indexed_count == 1
    assert read_index_file(index_path).settings.model == earlier_fingerprint
    detector.build_index(shared_library / "cat.png", index_path, overwrite=True)
    assert read_index_file(index_path).settings.model == compute_fingerprint(detector.model) != earlier_fingerprint

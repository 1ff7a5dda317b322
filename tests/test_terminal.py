"""Control characters in names are printed as text."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rfcn3000 import outputs
from rfcn3000.data.image_io import find_images, read_image, read_image_info
from rfcn3000.data.splits import read_splits
from rfcn3000.data.streaming import stream_images
from rfcn3000.data.video_io import read_frames
from rfcn3000.utils.terminal import emit_warning, escape_control_characters


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(categories=["Cs", "Lo"])))
def test_escape_control_characters_replaces_exactly_those(text):
    expected = "".join(ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text)
    assert escape_control_characters(text) == expected


@pytest.mark.parametrize(
    "function",
    [
        read_image,
        read_image_info,
        outputs.CsvWriter,
        lambda path: list(read_frames(path)),
        lambda path: find_images(f"{path}.missing"),
        lambda path: outputs.VideoWriter(f"{path}.txt"),
        lambda path: outputs.CocoWriter("unused.json", path),
    ],
)
def test_error_escapes_file_name(tmp_path, function):
    (path := tmp_path / "\x1b[2J.jpg").write_bytes(b"invalid \xff")
    with pytest.raises((OSError, ValueError), match=r"\\x1b\[2J"):
        function(str(path))


def test_stream_warning_escapes_file_name(tmp_path):
    (tmp_path / "\x1b[2J.jpg").write_text("invalid")
    with pytest.warns(UserWarning, match=r"\\x1b\[2J"):
        list(stream_images(tmp_path, None, False, None, False))


def test_dataset_error_escapes_control_characters(tmp_path):
    with pytest.raises(FileNotFoundError) as error:
        read_splits(tmp_path / "a\x1b[2Jb")
    assert r"a\x1b[2Jb" in str(error.value)


def test_emit_warning_escapes_control_characters_and_points_to_its_caller():
    with pytest.warns(UserWarning, match=r"a\\x1b") as records:
        emit_warning("a\x1b[2J")
    assert records[0].filename == __file__

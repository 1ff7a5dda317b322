import pytest

from rfcn3000.data.paths import read_text, walk_files

TEXTS = ["", "0", "cat", "猫", "é\n" * 500, "кот\r\n猫", "# coding: latin-1\né", "cat\n" * 5000 + "é"]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
@pytest.mark.parametrize(
    ("encoding", "prefix"), [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")]
)
def test_read_text_decodes_utf8_and_utf16_of_any_length(builder, encoding, prefix, text):
    assert read_text(builder.write_text("classes.txt", prefix + text, encoding)) == text


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("猫\n狗", "shift_jis")])
def test_read_text_rejects_other_encodings(builder, text, encoding):
    with pytest.raises(ValueError, match=r"classes\.txt.*Save it as UTF-8"):
        read_text(builder.write_text("classes.txt", text, encoding))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_read_text_decodes_utf16_without_byte_order_mark(builder, encoding):
    assert read_text(builder.write_text("classes.txt", "café\n猫", encoding)) == "café\n猫"


def test_read_text_rejects_invalid_byte_deep_inside_large_file(tmp_path):
    (tmp_path / "large.json").write_bytes(b"0, " * 4_000_000 + b"\xe9" + b"0, " * 100_000)
    with pytest.raises(ValueError, match=r"large\.json.*Save it as UTF-8"):
        read_text(tmp_path / "large.json")


def test_walk_files_lists_mutually_linked_directories_once(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.jpg").touch()
        (tmp_path / name / "link").symlink_to(tmp_path / other)
    assert list(walk_files(tmp_path, ".jpg")) == [str(tmp_path / name / "0.jpg") for name in "ab"]

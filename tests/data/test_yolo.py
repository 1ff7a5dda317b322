import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfcn3000.data.splits import read_dataset, read_splits

CAT, ROW = ("cat", 16, 8, 48, 24), "0 0.5 0.5 0.5 0.5"


def write_dataset(builder, rows=ROW, yaml_text="names: [cat, dog]", encoding="utf-8"):
    builder.write_image("images/val/a.jpg")
    builder.write_text("labels/val/a.txt", rows, encoding)
    return builder.write_text("data.yaml", f"val: images/val\n{yaml_text}", encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_yolo_reader_handles_boxes_and_polygons_with_any_whitespace(builder, get_objects, encoding):
    rows = f"{ROW} \r\n\r\n0.0\t.5  5e-1 .25 .5 0.93\r1 0.25 0.25 0.75 0.5 0.5 0.75 # A triangle."
    dataset = read_dataset(write_dataset(builder, f"class x y w h\n{rows}", encoding=encoding))
    assert get_objects(dataset) == {"a": [CAT, ("cat", 24, 8, 40, 24), ("dog", *CAT[1:])]}


def test_yolo_reader_ignores_keypoints_with_kpt_shape(builder, get_objects):
    yaml_path = write_dataset(builder, f"{ROW} 0.1 0.1 0.9 0.9", "names: [cat]\nkpt_shape: [2, 2]")
    assert get_objects(read_dataset(yaml_path)) == {"a": [CAT]}


def test_yolo_reader_keeps_names_as_strings_and_allows_id_gaps(builder, get_objects):
    dataset = read_dataset(write_dataset(builder, "7 0.5 0.5 0.5 0.5", "names: {7: on, 0: no, 1: 01, '2': null}"))
    assert (dataset.classes, get_objects(dataset)) == (["no", "01", "null", "on"], {"a": [("on", *CAT[1:])]})


def test_yolo_reader_executes_nothing_in_yaml(builder):
    marker_path = builder.root / "marker"
    yaml_text = f"names: [cat]\ndownload: touch {marker_path}\nmore: !!python/object/apply:os.mkdir ['{marker_path}']"
    assert read_dataset(write_dataset(builder, yaml_text=yaml_text)).classes == ["cat"]
    assert not marker_path.exists()


def test_yolo_reader_treats_empty_and_missing_files_as_background_unless_all_are_missing(builder, get_objects):
    yaml_path = write_dataset(builder, "")
    builder.write_image("images/val/b.jpg")
    with pytest.warns(UserWarning, match="without an annotation file, treated as background: 1"):
        assert get_objects(read_dataset(yaml_path)) == {"a": [], "b": []}
    (builder.root / "labels/val/a.txt").unlink()
    with pytest.raises(FileNotFoundError, match="No annotation file was found for any of 2 images"):
        read_dataset(yaml_path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 32 16 10 10", "not pixels"),
        ("2 0.5 0.5 0.5 0.5", "class 2, but .*data.yaml has ids from 0 to 1"),
        ("-1 0.5 0.5 0.5 0.5", "class -1"),
        ("0.5 0.5 0.5 0.5 1", "class 0.5"),
        ("cat 0.5 0.5 0.5 0.5", "expected 'class x y"),
        ("0 0.1,0.2 0.3,0.2 0.3,0.4 0.1,0.4", "expected 'class x y"),
        ("0,0,5,0,5,0,5,0,5", "value 5"),
        ("0 0.5 0.5 nan 0.5", "expected 'class x y"),
        ("0 0.5 0.5 0.5", "expected 'class x y"),
        (f"{ROW} 0.1 0.1 0.1", "expected 'class x y"),
        (f"{ROW} 0 0.5 0.5 0.5 0.5", "expected 'class x y"),
    ],
)
def test_yolo_reader_error_names_file_line_and_cause(builder, row, message):
    with pytest.raises(ValueError, match=rf"a\.txt, line 3.*{message}"):
        read_dataset(write_dataset(builder, f"{ROW}\n\n{row}"))


@pytest.mark.parametrize(
    ("yaml_text", "message"),
    [
        ("nc: two", "needs 'names:'"),
        ("names: cat, dog", "needs 'names:'"),
        ("nc: 3\nnames: [cat, dog]", "'nc: 3', but has 2 names"),
        ("names: {cat: 0}", "a map from id to name"),
        ("names: [cat", "line 2"),
        ("names: [cat]\ntest: [[a]]", "a list of paths, after 'test:'"),
        pytest.param("names: " + "[" * 600, "nested too deeply", id="deep"),
    ],
)
def test_yolo_reader_error_names_invalid_yaml_file(builder, yaml_text, message):
    with pytest.raises(ValueError, match=rf"data\.yaml.*{message}"):
        read_dataset(write_dataset(builder, yaml_text=yaml_text))


def test_yolo_reader_rejects_empty_line_in_names_file(builder):
    builder.write_yolo("a.txt", [CAT], "a.jpg")
    builder.write_text("classes.txt", "cat\n\ndog")
    with pytest.raises(ValueError, match=r"classes\.txt has an empty line in place of class 1"):
        read_dataset(builder.root)


def test_yolo_reader_rejects_missing_split_except_in_roboflow_export(builder, get_objects):
    builder.write_yolo("train/labels/a.txt", [CAT], "train/images/a.jpg")
    builder.write_image("images/other.jpg")
    yaml_text = "train: ../train/images\nval: ../valid/images\nnames: [cat]\n"
    with pytest.raises(FileNotFoundError, match=r"data\.yaml names '\.\./valid/images'"):
        read_splits(builder.write_text("data.yaml", yaml_text))
    assert get_objects(read_splits(builder.write_text("data.yaml", yaml_text + "roboflow:\n  version: 1")).train) == {
        "a": [CAT]
    }


def test_yolo_reader_resolves_roboflow_paths_inside_dataset(builder, get_objects):
    builder.write_yolo("valid/labels/other.txt", [CAT], "valid/images/other.jpg")
    builder.write_yolo("mine/valid/labels/a.txt", [CAT], "mine/valid/images/a.jpg")
    assert get_objects(read_dataset(builder.write_text("mine/data.yaml", "val: ../valid/images\nnames: [cat]"))) == {
        "a": [CAT]
    }


def test_yolo_reader_follows_symlinks_without_cycles(builder, get_objects):
    builder.write_yolo("set/labels/a.txt", [CAT], "elsewhere/a.jpg")
    (builder.root / "set/images").symlink_to(builder.root / "elsewhere")
    (builder.root / "set/loop").symlink_to(builder.root / "set")
    builder.write_text("set/classes.txt", "cat")
    dataset = read_dataset(builder.root / "set")
    assert (len(dataset.samples), get_objects(dataset)) == (1, {"a": [CAT]})


def test_yolo_reader_distinguishes_annotation_file_from_split_list(builder, get_objects):
    for stem in ("test", "train_01"):
        builder.write_yolo(f"{stem}.txt", [CAT], f"{stem}.JPG")
    builder.write_text("classes.txt", "cat")
    assert get_objects(read_dataset(builder.root)) == {"test": [CAT], "train_01": [CAT]}


@pytest.mark.parametrize(
    "row", ["0,0.5,0.5,0.5,0.5", "0, 0.5, 0.5, 0.5, 0.5", "0 0,5 0,5 0,5 0,5", "0;0,5;0,5;0,5;0,5"]
)
def test_yolo_reader_accepts_other_separators_and_decimal_commas(builder, get_objects, row):
    assert get_objects(read_dataset(write_dataset(builder, row))) == {"a": [CAT]}


def test_yolo_reader_warns_only_of_annotation_files_without_image_in_any_split(builder):
    for stem in "ab":
        builder.write_yolo(f"{stem}.txt", [CAT], f"{stem}.jpg")
    for name, text in (("val.txt", "a.jpg"), ("classes.txt", "cat"), ("README.txt", "Hello"), ("orphan.txt", ROW)):
        builder.write_text(name, text)
    with pytest.warns(UserWarning, match="without an image, skipped: 1"):
        read_dataset(builder.root)


def test_yolo_reader_error_names_line_with_null_character(builder):
    write_dataset(builder)
    builder.write_text("val.txt", "images/val/a.jpg\n~\0/b.jpg")
    with pytest.raises(FileNotFoundError, match=r"val\.txt, line 2"):
        read_dataset(builder.write_text("data.yaml", "val: val.txt\nnames: [cat]"))


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("nc: 2", ["0", "1"]),
        ("nc: 2.0\nnames:", ["0", "1"]),
        ("nc: '2'\nnames: [cat, '']", ["cat", "1"]),
        ("names: [old]\nnames:\t[cat]\ntest: NULL", ["cat"]),
        ("names: [cat]\ntest: []\nvalidation: missing\nval_images: 500", ["cat"]),
        ("names: [cat] # caf\xe9 \x1a", ["cat"]),
    ],
)
def test_yolo_reader_accepts_yaml_that_ultralytics_accepts(builder, get_objects, text, classes):
    write_dataset(builder, yaml_text=text, encoding="cp1252")
    dataset = read_dataset(builder.root)
    assert (dataset.classes, get_objects(dataset)) == (classes, {"a": [(classes[0], *CAT[1:])]})


@pytest.mark.parametrize(
    "entries",
    [
        "path: pets\nval: images/val",
        "path: datasets/pets\nval: [images/val/a.jpg, empty]",
        "val: ../work/datasets/pets/link",
        "val: list.txt",
    ],
)
def test_yolo_reader_resolves_paths_as_ultralytics_does(builder, get_objects, monkeypatch, entries):
    pets = builder.root / "work/datasets/pets"
    builder.write_yolo(pets / "labels/val/a.txt", [CAT], pets / "images/val/a.jpg")
    (pets / "empty").mkdir()
    (pets / "link").symlink_to(pets / "images/val")
    builder.write_text("config/list.txt", "datasets/pets/images/val/a.jpg")
    monkeypatch.chdir(builder.root / "work")
    assert get_objects(read_dataset(builder.write_text("config/pets.yaml", f"{entries}\nnames: [cat]"))) == {"a": [CAT]}


def test_yolo_reader_reads_dataset_without_classes_or_boxes(builder, get_objects):
    write_dataset(builder, "", "names: {}")
    assert get_objects(read_dataset(builder.root)) == {"a": []}


def test_yolo_reader_names_classes_by_id_without_class_list(builder):
    builder.write_image("Images/a.jpg")
    builder.write_text("Annotations/a.txt", f"7{ROW[1:]}\n2{ROW[1:]}")
    dataset = read_dataset(builder.root)
    assert (dataset.classes, dataset.samples.labels.tolist()) == (["2", "7"], [1, 0])


@pytest.mark.parametrize(
    "text",
    [
        "# my classes\ncat\n# large\ndog # and puppy",
        "// exported\n\ncat\ndog",
        "Classes:\ncat\ndog",
        "Pets\n====\ncat\ndog",
        "Pet dataset v2\n\nclass_name\ncat\ndog",
        "name\ncat\ndog",
        "id,name\n0,cat\n1,dog",
        "cat\n\ndog",
        'sep=,\n"cat",\n"dog",\n,,',
    ],
)
def test_yolo_reader_skips_titles_headers_and_comments_in_class_list(builder, get_objects, text):
    builder.write_yolo("a.txt", [CAT, ("dog", *CAT[1:])], "a.jpg")
    builder.write_text("classes.txt", text)
    dataset = read_dataset(builder.root)
    assert (dataset.classes, dataset.samples.labels.tolist()) == (["cat", "dog"], [0, 1])


@pytest.mark.parametrize("first_line", ["reef survey", "Aquarium"])
def test_yolo_reader_rejects_possible_title_unless_last_id_is_used(builder, first_line):
    builder.write_yolo("a.txt", [CAT], "a.jpg")
    builder.write_text("classes.txt", f"{first_line}\nfish")
    with pytest.raises(ValueError, match=f"starts with '{first_line}', which may be a title"):
        read_dataset(builder.root)
    builder.write_yolo("b.txt", [("dog", *CAT[1:])], "b.jpg")
    assert read_dataset(builder.root).classes == [first_line, "fish"]


def test_yolo_reader_keeps_header_word_that_is_a_class(builder):
    builder.write_yolo("a.txt", [("dog", *CAT[1:])], "a.jpg")
    assert read_dataset(builder.write_text("classes.txt", "label\nbottle")).classes == ["label", "bottle"]


def test_yolo_reader_rejects_class_name_in_legacy_encoding(builder):
    with pytest.raises(ValueError, match=r"data\.yaml: class 0 .*UTF-8"):
        read_dataset(write_dataset(builder, yaml_text="names: [café]", encoding="cp1252"))


@pytest.mark.parametrize(
    "rows",
    [
        "0 0.5 0.5 0.2 0.21 0.3 0.3 0.1 0.1",
        "0 0.500000 0.500000 0.200000 0.2000000 0.700000 0.300000 0.100000 0.1000001 0.2 0.8 0.1 0.1",
        "0 0.5 0.5 0.2 0.2 1 0.3 0.3 0.1 0.1 0 0.7 0.7 0.1 0.1",
        "0 0.5 0.5 0.2 0.21 0.3 0.3 0.1 0.1\n0 0.25 0.25 0.75 0.5 0.5 0.75",
    ],
)
def test_yolo_reader_rejects_joined_rows(builder, rows):
    with pytest.raises(ValueError, match=r"a\.txt, line 1 .*joined without a line break"):
        read_dataset(write_dataset(builder, rows))


box_row_strategy = st.tuples(st.integers(0, 1), *[st.integers(20, 80)] * 2, *[st.integers(1, 40)] * 2).map(
    lambda row: " ".join(map(str, [row[0], *(value / 100 for value in row[1:])]))
)


@settings(max_examples=40)
@given(st.lists(box_row_strategy, min_size=2, max_size=5), st.sampled_from(["", " "]))
def test_yolo_reader_rejects_any_joined_rows_among_boxes(create_builder, rows, separator):
    with pytest.raises(ValueError, match=r"a\.txt, line 2"):
        read_dataset(write_dataset(create_builder(), f"{ROW}\n{separator.join(rows)}"))


@pytest.mark.parametrize("vertex_count", [4, 6, 7, 20])
def test_yolo_reader_accepts_polygons_that_split_into_boxes_by_chance(builder, vertex_count):
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 7, (30, 1)) + np.arange(vertex_count) * 2 * np.pi / vertex_count
    polygons = 0.4 + np.stack([np.cos(angles), np.sin(angles)], axis=2) * rng.uniform(0.05, 0.2, (30, 1, 2))
    rows = "\n".join(" ".join(["3", *map("{:.6f}".format, polygon.ravel())]) for polygon in polygons)
    expected = np.hstack([polygons.min(axis=1), polygons.max(axis=1)]) * [64, 32, 64, 32]
    np.testing.assert_allclose(read_dataset(write_dataset(builder, rows, "nc: 10")).samples.boxes, expected, atol=1e-3)


def test_yolo_reader_rejects_joined_keypoint_rows(builder):
    with pytest.raises(ValueError, match=r"a\.txt, line 1.*kpt_shape"):
        read_dataset(write_dataset(builder, f"{ROW} 0.1 0.1" * 2, "names: [cat]\nkpt_shape: [1, 2]"))

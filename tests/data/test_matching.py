"""Match annotations to images only where that is certain, whatever else the directory holds."""

import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfcn3000.data.report import inspect_dataset
from rfcn3000.data.splits import read_dataset, read_splits

CAT, DOG = ("cat", 8, 4, 24, 20), ("dog", 32, 8, 64, 32)


def write_coco(builder, names):
    builder.write_coco("labels.json", {f"images/{name}.jpg": [CAT] for name in names}, image_directory=".")


def write_voc(builder, names):
    for name in names:
        builder.write_voc(f"Annotations/{name}.xml", [CAT], f"images/{name}.jpg")


def write_yolo(builder, names):
    builder.write_text("classes.txt", "cat\ndog")
    for name in names:
        builder.write_yolo(f"labels/{name}.txt", [CAT], f"images/{name}.jpg")


def write_yolo_list(builder, names):
    write_yolo(builder, names)
    builder.write_text("val.txt", "\n".join(f"images/{name}.jpg" for name in names))


def write_yolo_yaml(builder, names):
    write_yolo(builder, names)
    builder.write_text("classes.txt", "stale")
    builder.write_text("pets.yaml", "val: images\nnames: [cat, dog]")


WRITERS = [write_coco, write_voc, write_yolo, write_yolo_list, write_yolo_yaml]


@pytest.mark.parametrize("write_dataset", [write_coco, write_voc, write_yolo_list])
@settings(max_examples=15)
@given(st.permutations([f"{directory}{stem}" for directory in ("", "day/", "night/", "day/night/") for stem in "ab"]))
def test_missing_image_never_resolves_to_another_of_its_name(create_builder, write_dataset, names):
    write_dataset(builder := create_builder(), names[:3])
    for name in names[3:]:
        builder.write_image(f"images/{name}.jpg")
    (builder.root / f"images/{names[0]}.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=names[0] + r"\.(jpg|xml)"):
        read_dataset(builder.root)


@pytest.mark.parametrize(
    ("annotation_path", "listed_names", "existing_names"),
    [
        ("labels.json", "night/a.jpg b.jpg", "a.jpg b.jpg"),
        ("labels.json", "night/a.jpg", "a.jpg night/b.jpg"),
        ("labels.json", "/old/night/a.jpg /old/day/b.jpg", "a.jpg day/b.jpg"),
        ("annotations/instances_val.json", "a.jpg b.jpg", "val/b.jpg images/a.jpg images/b.jpg"),
    ],
)
def test_coco_reader_rejects_image_from_another_directory(builder, annotation_path, listed_names, existing_names):
    builder.write_coco(annotation_path, dict.fromkeys(listed_names.split(), (CAT,)))
    for name in existing_names.split():
        builder.write_image(name)
    with pytest.raises(FileNotFoundError, match=f"lists the image '{listed_names.split()[0]}'"):
        read_dataset(builder.root)


@pytest.mark.parametrize("names", [("x/a.jpg", "y/a.jpg"), ("a.jpg", "A.JPG")])
def test_coco_reader_rejects_two_entries_for_one_file(builder, names):
    builder.write_image("images/a.jpg")
    with pytest.raises(ValueError, match=rf"'{names[0]}' \(id 0\) and '{names[1]}' \(id 1\) both match"):
        read_dataset(builder.write_coco("result.json", dict.fromkeys(names, (CAT,))))


def test_voc_reader_rejects_image_from_another_split_or_directory(builder):
    builder.write_voc("train/a.xml", [CAT], "val/a.jpg")
    with pytest.raises(FileNotFoundError, match=r"a\.xml has no image"):
        read_dataset(builder.root)
    builder.write_voc("voc/Annotations/b.xml", [CAT], "voc/JPEGImages/b.jpg")
    builder.write_voc("voc/Annotations/c.xml", [CAT], "voc/JPEGImages/c.jpg")
    builder.write_text("voc/ImageSets/Main/val.txt", "c\nnight/b")
    with pytest.raises(FileNotFoundError, match=r"val\.txt, line 2"):
        read_dataset(builder.root / "voc")


@pytest.mark.parametrize("splits", ["train: images", "train: images/a.jpg\nval: images/a.png"])
def test_yolo_reader_rejects_one_file_for_two_images(builder, splits):
    write_yolo(builder, "a")
    builder.write_image("images/a.png")
    builder.write_text("data.yaml", f"{splits}\nnames: [cat, dog]")
    with pytest.raises(ValueError, match=r"a\.txt could annotate .*a\.jpg or .*a\.png"):
        read_splits(builder.root)
    builder.write_yolo("labels/a.png.txt", [DOG])
    assert [label for split in read_splits(builder.root) for label in split.samples.labels] == [0, 1]


def test_yolo_reader_reads_adjacent_rows_but_not_captions(builder, get_objects):
    write_yolo(builder, "a")
    builder.write_yolo("images/b.txt", [DOG], "images/b.jpg")
    builder.write_image("images/c.jpg")
    builder.write_text("images/c.txt", "An empty street")
    with pytest.warns(UserWarning, match="treated as background: 1"):
        assert get_objects(read_dataset(builder.root)) == {"a": [CAT], "b": [DOG], "c": []}


@pytest.mark.parametrize("heading", ["# a.jpg", "filename", "image_id", "Validation images, May 2024\n---", "val:"])
@pytest.mark.parametrize(
    ("write_dataset", "list_path", "entry"),
    [
        (write_yolo, "val.txt", "images/b.jpg"),
        (write_voc, "val.txt", "b 1"),
        (write_voc, "ImageSets/Main/val.txt", "b"),
    ],
)
def test_split_list_skips_titles_headers_and_comments(builder, get_objects, write_dataset, list_path, entry, heading):
    write_dataset(builder, "ab")
    builder.write_text(list_path, f"{heading}\n{entry}\n# fin, déjà", "cp1252")
    assert get_objects(read_dataset(builder.root)) == {"b": [CAT]}


def test_split_list_with_extra_column_is_not_taken_for_an_unrelated_file(builder):
    write_yolo(builder, "ab")
    builder.write_text("val.txt", "images/b.jpg,checked")
    with pytest.raises(FileNotFoundError, match=r"val\.txt, line 1"):
        read_dataset(builder.root)


@pytest.mark.parametrize("text", ["My labels\ndog\ncat", "Reef survey\ndog:1,2,3::\ncat:4,5,6::"])
def test_voc_reader_skips_title_in_label_map(builder, text):
    write_voc(builder, "a")
    builder.write_text("labelmap.txt", text)
    assert read_dataset(builder.root).classes == ["dog", "cat"]


UNRELATED_FILES = {
    "notes.yaml": "team:\n  names: [Zoë]",
    "metadata.yaml": "names: [Zoë]",
    "coco8.yaml": "train: images/train2017\nnames: [Zoë]",
    "template.yml": "{{ Zoë",
    "model.yaml": "nc: 80",
    "config.json": '{"author": "Zoë"}',
    "val.json": '{"images": [{"url": "Zoë"}]}',
    "train_log.json": '{"loss": 1}\n{"loss": "Zoë"}',
    "project.xml": "<project>Zoë<annotation/></project>",
    "images/a.jpg.aux.xml": "<PAMDataset>Zoë",
    "images/a.xml": "<metadata>Zoë</metadata>",
    "docs/classes.txt": "Zoë",
    "test.txt": "Ask Zoë",
    "images/README.txt": "Zoë",
}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("write_dataset", WRITERS)
@pytest.mark.filterwarnings("error")
def test_unrelated_files_neither_block_nor_override_dataset(builder, get_objects, write_dataset, encoding):
    write_dataset(builder, "ab")
    for name, text in UNRELATED_FILES.items():
        builder.write_text(name, text, encoding)
        assert get_objects(read_dataset(builder.root)) == {"a": [CAT], "b": [CAT]}, name


@pytest.mark.parametrize(
    ("write_stray", "write_dataset", "names", "choice"),
    [
        (write_voc, write_yolo, "VOC and YOLO", "classes.txt"),
        (write_voc, write_coco, "VOC and COCO", "labels.json"),
        (write_yolo, write_coco, "YOLO and COCO", "labels.json"),
    ],
)
def test_format_that_would_hide_another_is_rejected(builder, get_objects, write_stray, write_dataset, names, choice):
    write_dataset(builder, "ab")
    write_stray(builder, "a")
    with pytest.raises(ValueError, match=rf"both {names} annotations.*b\.jpg\. To choose, pass"):
        read_dataset(builder.root)
    assert get_objects(read_dataset(builder.root / choice)) == {"a": [CAT], "b": [CAT]}
    write_stray(builder, "b")
    assert get_objects(read_dataset(builder.root)) == {"a": [CAT], "b": [CAT]}


def test_truncated_coco_split_is_not_taken_for_an_unrelated_file(builder):
    path = builder.write_coco("train.json", {"a.jpg": [CAT]}, image_directory=".")
    builder.write_text("val.json", path.read_text()[:8])
    with pytest.raises(ValueError, match=r"Cannot read .*val\.json"):
        read_splits(builder.root)


@pytest.mark.parametrize("format_name", ["coco", "voc", "yolo", "yaml"])
def test_directories_in_no_split_are_reported(builder, format_name):
    for directory in ("train", "val", "train_extra"):
        if format_name == "coco":
            builder.write_coco(f"{directory}/_annotations.coco.json", {"a.jpg": [CAT]}, image_directory=directory)
        else:
            write, suffix = (builder.write_voc, "xml") if format_name == "voc" else (builder.write_yolo, "txt")
            write(f"{directory}/a.{suffix}", [CAT], f"{directory}/a.jpg")
    for name in ("backgrounds/a.jpg", "test/a.jpg", "SegmentationClass/a.png"):
        builder.write_image(name)
    data = builder.write_text("data.yaml", "train: train\nval: val\nnc: 1") if format_name == "yaml" else builder.root
    with warnings.catch_warnings(record=True, action="always") as caught:
        read_splits(data)
    assert ["in no split, skipped: 2" in str(warning.message) for warning in caught] == [True]
    [locations] = inspect_dataset(data, decode_images=False).splits["train"].warnings.locations.values()
    assert locations == [str(builder.root / "backgrounds"), str(builder.root / "train_extra")]

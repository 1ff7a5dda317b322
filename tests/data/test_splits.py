import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfcn3000.data.splits import read_splits


def create_objects(*names):
    return [(name, 8, 4, 24 + names[:index].count(name), 20) for index, name in enumerate(names)]


def write_training_set(builder, images, classes=("cat", "dog")):
    return builder.write_coco(
        "train.json",
        {f"{n}.jpg": create_objects(*names) for n, names in enumerate(images)},
        classes,
        image_directory="images",
    )


def get_annotated_classes(dataset):
    return {dataset.classes[label] for sample in dataset.samples for label in sample.labels}


@settings(max_examples=30)
@given(st.lists(st.lists(st.sampled_from("abcdefgh"), max_size=3), min_size=1, max_size=25).filter(any))
def test_holdout_keeps_every_image_and_a_training_image_per_class(create_builder, get_objects, images):
    train, validation = read_splits(write_training_set(create_builder(), images, "abcdefgh"))
    assert get_objects(train) | get_objects(validation) == {
        str(n): create_objects(*names) for n, names in enumerate(images)
    }
    assert len(train.samples) + len(validation.samples) == len(images)
    assert get_annotated_classes(train) == set().union(*images)
    assert get_annotated_classes(validation) or not validation.samples


@pytest.mark.parametrize(("image_count", "minimum", "maximum"), [(3, 0, 0), (4, 1, 1), (400, 45, 75)])
def test_holdout_is_about_15_percent(builder, image_count, minimum, maximum):
    assert (
        minimum <= len(read_splits(write_training_set(builder, [["cat"]] * image_count)).validation.samples) <= maximum
    )


def test_holdout_is_unchanged_when_dataset_moves(builder, tmp_path_factory, get_objects):
    write_training_set(builder, [["cat"]] * 40)
    moved = shutil.copytree(builder.root, tmp_path_factory.mktemp("moved") / "data")
    assert get_objects(read_splits(builder.root).validation) == get_objects(read_splits(moved).validation)


@pytest.mark.parametrize(
    ("split_entries", "expected_train", "expected_validation"),
    [
        ("train: a\nval: a", "a" * 5, "aa"),
        ("train: a\nval: link\ntest: a", "a" * 5, "aa"),
        ("train: [a, b]\nval: b", "a" * 7, "bb"),
        ("train: [a, b, c]\nval: [b, c]\ntest: c", "a" * 7, "bb"),
        ("train: a\nval: b\ntest: b", "a" * 5, "aa"),
        ("train: a\nval: b\ntest: missing", "a" * 7, "bb"),
    ],
)
def test_read_splits_returns_disjoint_splits(builder, split_entries, expected_train, expected_validation):
    for name, count in (("a", 7), ("b", 2), ("c", 1)):
        for index in range(count):
            builder.write_yolo(f"{name}/{index}.txt", create_objects("cat"), f"{name}/{index}.jpg")
    (builder.root / "link").symlink_to(builder.root / "a")
    splits = read_splits(builder.write_text("data.yaml", f"{split_entries}\nnames: [cat]"))
    assert ["".join(sample.path.parent.name for sample in split.samples) for split in splits] == [
        expected_train,
        expected_validation,
    ]


def test_read_splits_holds_out_from_single_json_file(builder, get_objects):
    builder.write_coco("val.json", {"other.jpg": create_objects("cat")}, image_directory=".")
    annotation_path = write_training_set(builder, [["cat"]] * 7)
    assert list(get_objects(read_splits(builder.root).validation)) == ["other"]
    assert [len(split.samples) for split in read_splits(annotation_path)] == [5, 2]


@pytest.fixture
def pets_directory(builder):
    cat = {"name": "cat", "wnid": "n02121620"}
    builder.write_coco(
        "train.json",
        {"a.jpg": create_objects("dog", "cat"), "b.jpg": create_objects("fox")},
        ["dog", cat, "fox"],
        image_directory=".",
    )
    builder.write_coco(
        "val.json", {"c.jpg": create_objects("cat", "owl", "fox")}, ["owl", "fox", "cat"], image_directory="."
    )
    return builder.root


def test_read_splits_matches_classes_by_name(pets_directory, get_objects):
    train, validation = read_splits(pets_directory)
    assert train.classes == validation.classes == ["dog", "cat", "fox", "owl"]
    assert get_objects(validation) == {"c": create_objects("cat", "owl", "fox")}


def test_read_splits_selects_and_orders_classes_from_list(pets_directory, get_objects):
    train, validation = read_splits(pets_directory, ["cat", "dog"])
    assert (train.classes, train.wnids) == (["cat", "dog"], ["n02121620", None])
    assert (get_objects(train), get_objects(validation)) == (
        {"a": create_objects("dog", "cat"), "b": []},
        {"c": create_objects("cat")},
    )


def test_read_splits_merges_and_renames_classes_from_mapping(pets_directory, get_objects):
    train, validation = read_splits(pets_directory, {"canine": ["dog", "fox"], "kitty": "cat"})
    assert (validation.classes, validation.wnids) == (["canine", "kitty"], [None, "n02121620"])
    assert get_objects(train) == {"a": create_objects("canine", "kitty"), "b": create_objects("canine")}


def test_read_splits_ignores_validation_split_without_selected_classes(pets_directory):
    assert len(read_splits(pets_directory, ["dog"]).validation.samples) == 0


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["Cat"], "no class 'Cat'. Its classes are: dog, cat, fox, owl"),
        ({"a": "cat", "b": ["dog", "cat"]}, "uses 'cat' twice"),
        (["owl"], "no boxes of the selected classes to train on"),
    ],
)
def test_read_splits_rejects_invalid_class_selection(pets_directory, classes, message):
    with pytest.raises(ValueError, match=message):
        read_splits(pets_directory, classes)


def test_unknown_class_error_suggests_names_from_long_class_list(builder):
    annotation_path = write_training_set(builder, [["zebra"]], [*map(str, range(40)), "zebra"])
    with pytest.raises(ValueError, match="closest of its 41 names are: zebra"):
        read_splits(annotation_path, ["Zebras"])


def test_read_splits_merges_duplicate_names_unless_wnids_differ(builder):
    cranes = [{"name": "crane", "wnid": wnid} for wnid in ("n02012849", "n03126707")]
    train, _ = read_splits(write_training_set(builder, [["crane", "cat"]], ["cat", *cranes, "cat"]))
    assert train.classes == ["cat", "crane (n02012849)", "crane (n03126707)"]
    assert train.samples[0].labels.tolist() == [2, 0]


def test_read_splits_rejects_dataset_with_only_test_split(builder):
    builder.write_coco("test.json", {"a.jpg": create_objects("cat")}, image_directory=".")
    with pytest.raises(FileNotFoundError, match="no training split"):
        read_splits(builder.root)


def test_samples_indexing_returns_copies(builder):
    samples = read_splits(write_training_set(builder, [["cat"], [], ["dog", "dog"]])).train.samples
    samples[-1].boxes.zero_()
    assert [sample.boxes.sum() for sample in samples[1:]] == [0, 113]


def test_read_splits_excludes_test_images_despite_errors_in_test_split(builder, get_objects):
    for name in ("all/a", "all/test/b", "all/test/corrupt"):
        builder.write_yolo(f"{name}.txt", create_objects("cat"), f"{name}.jpg")
    builder.write_text("test.txt", "all/test/b.jpg\nall/test/corrupt.jpg\nmissing.jpg")
    data = builder.write_text("data.yaml", "train: all\ntest: test.txt\nnames: [cat]")
    assert list(get_objects(read_splits(data).train)) == ["a"]

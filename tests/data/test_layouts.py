"""Read one dataset in the directory layout of each export tool."""

import pytest

from rfcn3000.data.splits import read_dataset, read_splits

CAT, DOG = ("cat", 8, 4, 24, 20), ("dog", 32, 8, 64, 32)
TRAIN, VAL, TEST = {"a": [CAT, DOG], "b": [DOG]}, {"c": [CAT]}, {"d": [DOG]}
ALL = TRAIN | VAL | TEST
SPLIT_LAYOUTS, UNSPLIT_LAYOUTS = [], []


def list_splits(train="train", val="val", test="test"):
    return ((train, TRAIN), (val, VAL), (test, TEST))


def format_image_names(images, pattern="{}.jpg"):
    return {pattern.format(stem): objects for stem, objects in images.items()}


def write_each(write, images, annotation_pattern, image_pattern):
    for stem, objects in images.items():
        write(annotation_pattern.format(stem), objects, image_pattern.format(stem))


@SPLIT_LAYOUTS.append
def write_coco_2017(builder):
    for split, images in list_splits("train2017", "val2017", "test2017"):
        builder.write_coco(f"annotations/instances_{split}.json", format_image_names(images), image_directory=split)
        builder.write_text(f"annotations/captions_{split}.json", "{}")
        builder.write_text(f"annotations/person_keypoints_{split}.json", "{}")


@SPLIT_LAYOUTS.append
def write_lvis(builder):
    for split, images in list_splits():  # Some LVIS validation images are among COCO's training images.
        builder.write_coco(
            f"lvis_v1_{split}.json", format_image_names(images, "http://host.invalid/train2017/{}.jpg"), key="coco_url"
        )
    builder.write_text("lvis_v1_image_info_test_dev.json", "{}")
    for stem in ALL:
        builder.write_image(f"train2017/{stem}.jpg")


@SPLIT_LAYOUTS.append
def write_roboflow_coco(builder):
    classes = [{"name": "pets", "supercategory": "none"}] + [
        {"name": n, "supercategory": "pets"} for n in ("cat", "dog")
    ]
    for split, images in list_splits(val="valid"):
        builder.write_coco(
            f"{split}/_annotations.coco.json", format_image_names(images), classes, image_directory=split
        )


@SPLIT_LAYOUTS.append
def write_cvat_coco(builder):
    for split, images in list_splits("Train", "Validation", "Test"):
        builder.write_coco(
            f"annotations/instances_{split}.json", format_image_names(images), image_directory=f"images/{split}"
        )


@SPLIT_LAYOUTS.append
def write_coco_with_other_json_files(builder):
    for split, images in list_splits():
        builder.write_coco(f"{split}.json", format_image_names(images), image_directory=split)
    builder.write_text("val_results.json", "[]")
    builder.write_text("runs/config.json", "{}")


@SPLIT_LAYOUTS.append
def write_voc_devkit(builder):
    for year, images in (("VOC2007", {"a": TRAIN["a"]} | VAL | TEST), ("VOC2012", {"b": TRAIN["b"]})):
        base_directory = f"VOCdevkit/{year}"
        write_each(
            builder.write_voc, images, base_directory + "/Annotations/{}.xml", base_directory + "/JPEGImages/{}.jpg"
        )
        builder.write_image(f"{base_directory}/SegmentationClass/a.png")
        for split, members in (*list_splits(), ("trainval", TRAIN | VAL)):
            stems = [stem for stem in members if stem in images]
            builder.write_text(f"{base_directory}/ImageSets/Main/{split}.txt", "\n".join(stems))
            builder.write_text(
                f"{base_directory}/ImageSets/Main/train_{split}.txt", "\n".join(f"{stem} -1" for stem in stems)
            )
    builder.write_image("VOCdevkit/VOC2012/JPEGImages/unpublished.jpg")
    builder.write_text("VOCdevkit/VOC2012/ImageSets/Main/test.txt", "unpublished")
    builder.write_text("README.md")


@SPLIT_LAYOUTS.append
def write_voc_with_only_class_lists(builder):
    write_each(builder.write_voc, ALL, "Annotations/{}.xml", "JPEGImages/{}.jpg")
    for split, images in list_splits():
        for name in ("cat", "dog"):
            builder.write_text(f"ImageSets/Main/{name}_{split}.txt", "".join(f"{stem}  1\n" for stem in images))


@SPLIT_LAYOUTS.append
def write_voc_with_only_trainval_and_val(builder):
    write_each(builder.write_voc, ALL, "annotations/{}.XML", "jpegimages/{}.JPG")
    for split, images in (("TrainVal", TRAIN | VAL), ("Val", VAL), ("Test", TEST), ("train", {})):
        builder.write_text(f"imagesets/main/{split}.TXT", "".join(f"{stem}.jpg \r\n\r\n" for stem in images), "utf-16")


@SPLIT_LAYOUTS.append
def write_voc_with_lists_at_root(builder):
    write_each(builder.write_voc, ALL, "Annotations/{}.xml", "images/{}.jpg")
    for split, images in list_splits():
        builder.write_text(f"{split}.txt", "\n".join(format_image_names(images, "D:\\pets\\images\\{}.jpg")))


@SPLIT_LAYOUTS.append
def write_roboflow_voc(builder):
    for split, images in list_splits(val="valid"):
        write_each(builder.write_voc, images, split + "/{}.xml", split + "/{}.jpg")
        builder.write_text(f"{split}/._a.xml", "\0\5\26\7")
        builder.write_text(f"__MACOSX/{split}/a.xml", "\0\5\26\7")


@SPLIT_LAYOUTS.append
def write_roboflow_yolo(builder):
    for split, images in list_splits(val="valid"):
        write_each(builder.write_yolo, images, split + "/labels/{}.txt", split + "/images/{}.jpg")
    builder.write_text("data.yaml", "train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['cat', 'dog']")


def write_ultralytics_files(builder, base_directory="."):
    for split, images in list_splits():
        write_each(
            builder.write_yolo,
            images,
            f"{base_directory}/labels/{split}/{{}}.txt",
            f"{base_directory}/images/{split}/{{}}.png",
        )


@SPLIT_LAYOUTS.append
def write_ultralytics(builder):
    write_ultralytics_files(builder, "datasets/pets")
    split_entries = "train: images/train\nval: images/val\ntest: images/test"
    builder.write_text("pets.yaml", f"path: datasets/pets\n{split_entries}\nnames:\n  1: dog\n  0: cat\n")
    builder.write_text("model.yaml", "nc: 80")


@SPLIT_LAYOUTS.append
def write_ultralytics_from_another_machine(builder):
    write_ultralytics_files(builder, "pets-1")
    split_entries = "train: C:\\pets\\Images\\Train\nval: /content/pets/images/val/\ntest: images\\test"
    builder.write_text("pets-1/data.YML", f"path: ../datasets/pets\n{split_entries}\nnames: [cat, dog]", "utf-16")


@SPLIT_LAYOUTS.append
def write_ultralytics_with_lists(builder):
    write_ultralytics_files(builder)
    builder.write_text("first.txt", "./images/train/a.png\n")
    builder.write_text("lists/second.txt", "data/images/train/b.png\n\ndata/images/train/a.png")
    split_entries = "train: [first.txt, lists/second.txt]\nval:\n- images/val\ntest: images/test"
    builder.write_text("data.yaml", f"path: ./\n{split_entries}\nnames: [cat, dog]")


@SPLIT_LAYOUTS.append
def write_yaml_with_only_names(builder):
    write_ultralytics_files(builder)
    builder.write_text("data.yaml", "names: [cat, dog]\ntest:")


@SPLIT_LAYOUTS.append
def write_cvat_yolo(builder):
    for split, images in list_splits(val="valid"):
        write_each(builder.write_yolo, images, f"obj_{split}_data/{{}}.txt", f"obj_{split}_data/{{}}.jpg")
        builder.write_text(f"{split}.txt", "\n".join(format_image_names(images, f"data/obj_{split}_data/{{}}.jpg")))
    builder.write_text("obj.names", "cat\ndog\n")


@SPLIT_LAYOUTS.append
def write_darknet(builder):
    write_each(builder.write_yolo, ALL, "obj/{}.txt", "obj/{}.jpg")
    for split, images in list_splits():
        builder.write_text(f"{split}.txt", "\n".join(format_image_names(images, "data/obj/{}.jpg")))
    builder.write_text("obj.names", "cat \r\ndog\r\n\r\n", "utf-8-sig")


@SPLIT_LAYOUTS.append
def write_roboflow_darknet(builder):
    for split, images in list_splits(val="valid"):
        write_each(builder.write_yolo, images, split + "/{}.txt", split + "/{}.jpg")
        builder.write_text(f"{split}/_darknet.labels", "cat\ndog")


@UNSPLIT_LAYOUTS.append
def write_label_studio_coco(builder):
    builder.write_coco("result.json", format_image_names(ALL, "\\data\\upload\\1\\{}.jpg"))
    for stem in ALL:
        builder.write_image(f"images/{stem}.JPG")


@UNSPLIT_LAYOUTS.append
def write_label_studio_yolo(builder):
    write_each(builder.write_yolo, ALL, "labels/{}.txt", "images/{}.jpg")
    builder.write_text("classes.txt", "cat\ndog\n")
    builder.write_text("notes.json", '{"categories": []}')
    builder.write_image("runs/curves.png")


@UNSPLIT_LAYOUTS.append
def write_label_studio_voc(builder):
    write_each(builder.write_voc, ALL, "Annotations/{}.xml", "images/{}.jpg")


@UNSPLIT_LAYOUTS.append
def write_cvat_voc(builder):
    write_each(builder.write_voc, ALL, "Annotations/my clip/{}.xml", "JPEGImages/my clip/{}.PNG")
    builder.write_text("ImageSets/Main/default.txt", "\n".join(format_image_names(ALL, "my clip/{}")))
    builder.write_text(
        "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,2,3::\ndog:4,5,6::\n"
    )


@UNSPLIT_LAYOUTS.append
def write_voc_in_arbitrary_directories(builder):
    write_each(builder.write_voc, ALL, "boxes/{}.xml", "shots/{}.jpg")


@UNSPLIT_LAYOUTS.append
def write_voc_in_class_directories(builder):
    for name, images in list_splits("train", "bus", "test tubes"):
        write_each(builder.write_voc, images, name + "/{}.xml", name + "/{}.jpg")


@UNSPLIT_LAYOUTS.append
def write_yolo_next_to_images(builder):
    write_each(builder.write_yolo, ALL, "{}.TXT", "{}.jpeg")
    builder.write_text("classes.txt", "cat\ndog")
    builder.write_text("._a.jpeg", "\0\5\26\7")


@pytest.mark.parametrize("write_layout", SPLIT_LAYOUTS)
def test_read_splits_finds_splits_in_each_layout(write_layout, builder, get_objects):
    write_layout(builder)
    train, validation = read_splits(builder.root)
    test = read_dataset(builder.root, "test")
    assert (get_objects(train), get_objects(validation), get_objects(test)) == (TRAIN, VAL, TEST)
    assert train.classes == validation.classes == test.classes == ["cat", "dog"]
    assert get_objects(read_dataset(builder.root)) == get_objects(read_dataset(builder.root, "Validation")) == VAL


@pytest.mark.parametrize("write_layout", UNSPLIT_LAYOUTS)
def test_read_dataset_reads_all_images_in_layout_without_splits(write_layout, builder, get_objects):
    write_layout(builder)
    dataset, (train, validation) = read_dataset(builder.root), read_splits(builder.root)
    assert (get_objects(dataset), dataset.classes) == (ALL, ["cat", "dog"])
    assert (len(train.samples), len(validation.samples), get_objects(train) | get_objects(validation)) == (3, 1, ALL)


def test_read_splits_keeps_ilsvrc_wnids_and_skips_unannotated_images(builder, get_objects):
    tench = ("n01440764", 1, 2, 3, 4)
    for name in ("train/n01440764/a", "val/b"):
        builder.write_voc(f"ILSVRC/Annotations/CLS-LOC/{name}.xml", [tench], f"ILSVRC/Data/CLS-LOC/{name}.JPEG")
    builder.write_image("ILSVRC/Data/CLS-LOC/train/n01440764/unannotated.JPEG")
    builder.write_text("ILSVRC/ImageSets/CLS-LOC/train_cls.txt", "n01440764/a 1\nn01440764/unannotated 2")
    train, validation = read_splits(builder.root)
    assert (get_objects(train), get_objects(validation)) == ({"a": [tench]}, {"b": [tench]})
    assert train.classes == train.wnids == ["n01440764"]

    builder.write_voc("ILSVRC/Annotations/DET/val/c.xml", [tench], "ILSVRC/Data/DET/val/c.JPEG")
    with pytest.raises(ValueError, match=r"several tasks.*Annotations/DET"):
        read_dataset(builder.root)
    assert get_objects(read_dataset(builder.root / "ILSVRC/Annotations/DET")) == {"c": [tench]}


def test_read_dataset_assigns_wnids_to_lvis_classes(builder):
    classes = [{"name": "aerosol_can", "synset": "aerosol.n.02", "frequency": "c"}]
    assert read_dataset(builder.write_coco("lvis_v1_val.json", {}, classes)).wnids == ["n02682922"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "no file or directory"), (".", "No annotations were found"), ("a.jpg", "not a JSON or YAML")],
)
def test_read_dataset_rejects_path_without_dataset(builder, name, message):
    builder.write_image("a.jpg")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_dataset(builder.root / name)


@pytest.mark.filterwarnings("ignore:The annotations in")
@pytest.mark.parametrize(
    ("name", "image_counts", "class_count"),
    [("aquarium", [448, 127, 63], 7), ("bccd", [205, 87, 72], 3), ("imagenet-boxes", [1455, 282], 1000)],
)
def test_read_splits_counts_images_and_classes_of_real_datasets(data_directory, name, image_counts, class_count):
    datasets = [
        *read_splits(data_directory / name),
        *(read_dataset(data_directory / name, "test") for _ in image_counts[2:]),
    ]
    assert [len(dataset.samples) for dataset in datasets] == image_counts
    assert {len(set(dataset.classes)) for dataset in datasets} == {class_count}

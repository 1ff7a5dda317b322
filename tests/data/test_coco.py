import json
from pathlib import Path

import pytest
from PIL import Image

from rfcn3000.data.formats.coco import read_coco
from rfcn3000.data.image_io import find_images
from rfcn3000.data.splits import read_dataset
from rfcn3000.outputs import CocoWriter

pytestmark = pytest.mark.filterwarnings("ignore:The annotations in")


def create_document(**changes):
    return {
        "images": [{"id": "a", "file_name": "a.jpg"}, {"id": 0, "file_name": "b.jpg"}],
        "categories": [{"id": 7, "name": "café"}, {"id": 0, "name": "dog", "wnid": "n02084071"}],
        "annotations": [
            {"image_id": "a", "category_id": 0, "bbox": [1, 2, 3, 4]},
            {"image_id": "a", "category_id": 7, "bbox": [0, 0, 9.5, 9], "iscrowd": 1},
            {"image_id": "a", "category_id": 7, "bbox": [5, 5, 0, 3]},
        ],
    } | changes


def write_dataset(root, annotation_path="val.json", image_directory=".", encoding="utf-8", **changes):
    for path in (root / image_directory / "a.jpg", root / image_directory / "b.jpg", root / annotation_path):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 32)).save(path, "JPEG")
    (root / annotation_path).write_text(json.dumps(create_document(**changes), ensure_ascii=False), encoding)
    return root / annotation_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_coco_reads_mixed_ids_crowds_and_background_images(tmp_path, encoding):
    dataset = read_coco(write_dataset(tmp_path, encoding=encoding))
    first, second = dataset.samples
    assert (dataset.classes, dataset.wnids) == (["café", "dog"], [None, "n02084071"])
    assert first.boxes.tolist() == [[1, 2, 4, 6], [0, 0, 9.5, 9]]
    assert (first.labels.tolist(), first.is_crowd.tolist()) == ([1, 0], [False, True])
    assert second.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("annotation_path", "image_directory"),
    [
        ("val.json", "."),
        ("valid/_annotations.coco.json", "valid"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images"),
        ("result.json", "images"),
        ("labels.json", "data"),
        ("validation/labels.json", "validation/data"),
        ("annotations/person_keypoints_val2017.json", "val2017"),
    ],
)
def test_read_dataset_finds_annotations_and_images_in_common_layouts(tmp_path, annotation_path, image_directory):
    write_dataset(tmp_path, annotation_path, image_directory)
    assert read_dataset(tmp_path).samples[0].path == tmp_path / image_directory / "a.jpg"


def test_read_dataset_prefers_validation_then_test(tmp_path):
    for split in ("train", "test", "valid"):
        write_dataset(tmp_path, f"{split}/labels.json", split)
        assert read_dataset(tmp_path).samples[0].path.parent.name == split
    assert read_dataset(tmp_path, "train").samples[0].path.parent.name == "train"
    with pytest.raises(FileNotFoundError, match="'holdout'"):
        read_dataset(tmp_path, "holdout")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"annotations": [{"image_id": "z", "category_id": 0, "bbox": [0, 0, 1, 1]}]}, "unknown image_id 'z'"),
        ({"annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 1]}]}, "annotation 1 has the bbox"),
        ({"annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, None, 1, 1]}]}, "annotation 1 has the bbox"),
        ({"annotations": [{"image_id": 0, "category_id": 0}]}, "annotation 1 has no 'bbox'"),
        ({"categories": [{"id": 1, "name": "a"}] * 2}, "share the id 1"),
        ({"categories": [{"id": 7, "name": None}, {"id": 0, "name": "dog"}]}, "category 7 has no name"),
        ({"annotations": [{"category_id": 0}]}, "annotation 1 has no 'image_id'"),
        ({"annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 5, 5], "iscrowd": 2}]}, "1 has iscrowd 2"),
        ({"images": None}, "not in COCO format"),
    ],
)
def test_read_coco_error_names_file_and_cause(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"val\.json.*{message}"):
        read_coco(write_dataset(tmp_path, **changes))


def test_read_dataset_reads_annotation_file_once(tmp_path, monkeypatch):
    annotation_path, read_paths, read_bytes = write_dataset(tmp_path), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_paths.append(path) or read_bytes(path))
    assert len(read_dataset(tmp_path).samples) == 2
    assert read_paths == [annotation_path]


@pytest.mark.parametrize("text", ["{", "[]", '{"images": [{}], "categories": [], "annotations": []}'])
def test_reader_and_writer_report_same_error(tmp_path, text):
    (path := tmp_path / "val.json").write_text(text)
    with pytest.raises(ValueError, match=r"val\.json") as reader_error:
        read_coco(path)
    with pytest.raises(ValueError, match=r"val\.json") as writer_error:
        CocoWriter(tmp_path / "results.json", path)
    assert str(reader_error.value) == str(writer_error.value)


def test_read_coco_error_names_missing_image(tmp_path):
    annotation_path = write_dataset(tmp_path)
    (tmp_path / "b.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.jpg"):
        read_coco(annotation_path)


def test_find_images_expands_directories_and_globs(tmp_path):
    directory = tmp_path / "trip [2]"
    for name in ("b.JPG", "a.png", "notes.txt", "._a.png", "more/c.webp", ".cache/d.png"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    assert [path.name for path in find_images(directory)] == ["a.png", "b.JPG", "c.webp"]
    assert [path.name for path in find_images(tmp_path / "*/*.png")] == ["a.png"]


def test_read_coco_matches_ids_across_types_and_keeps_declared_ones(tmp_path, get_objects):
    annotations = [
        {"image_id": image, "category_id": category, "bbox": ["1", 2, 3, height], "iscrowd": crowd}
        for image, category, crowd, height in ((0.0, "7", "false", 4), ("0", 7.0, True, 5), (0, 7, None, 6))
    ]
    dataset = read_coco(write_dataset(tmp_path, annotations=annotations))
    assert get_objects(dataset) == {"a": [], "b": [("café", 1, 2, 4, y2) for y2 in (6, 7, 8)]}
    assert (dataset.samples.ids, dataset.class_ids) == (["a", 0], [7, 0])
    assert dataset.samples.is_crowd.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("annotated_class", "classes"), [("dog", ["person", "dog"]), ("animal", ["person", "dog", "animal"])]
)
def test_read_coco_keeps_supercategory_only_if_it_has_boxes(builder, annotated_class, classes):
    categories = [{"name": "person", "supercategory": "person"}, {"name": "dog", "supercategory": "animal"}, "animal"]
    annotation_path = builder.write_coco(
        "labels.json", {"a.jpg": [(annotated_class, 1, 2, 9, 9)]}, categories, image_directory="."
    )
    assert read_coco(annotation_path).classes == classes


def test_read_coco_sanitizes_boxes_without_declared_size(builder, get_objects):
    images = {"a.jpg": [("cat", 50, 2, 90, 9), ("cat", 70, 2, 90, 9)]}
    annotation_path = builder.write_coco("labels.json", images, image_directory=".", size=(None, None))
    assert get_objects(read_coco(annotation_path)) == {"a": [("cat", 50, 2, 64, 9)]}


@pytest.mark.parametrize(
    ("rotation", "expected"),
    [(90, [18, 6, 22, 26]), (-30, [10.3397, 9.2679, 29.6603, 22.7321]), (180, [10, 14, 30, 18])],
)
def test_read_coco_encloses_rotated_box(tmp_path, rotation, expected):
    annotation = {"image_id": 0, "category_id": 0, "bbox": [10, 14, 20, 4], "attributes": {"rotation": rotation}}
    dataset = read_coco(write_dataset(tmp_path, annotations=[annotation]))
    assert dataset.samples.boxes[0] == pytest.approx(expected, abs=1e-4)
    assert dataset.warnings.counts.total() == (rotation != 180)


@pytest.mark.parametrize("depth", [10**4, 3 * 10**4, 10**6])
@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_read_dataset_rejects_deeply_nested_json(tmp_path, depth, opening):
    path, nested = write_dataset(tmp_path), opening * depth + "0" + ("]" if opening == "[" else "}") * depth
    path.write_text(path.read_text().replace('"image_id": "a"', f'"image_id": {nested}', 1))
    with pytest.raises(ValueError, match=r"val\.json.*(nested too deeply|unknown image_id .{80}\.$)"):
        read_dataset(tmp_path)

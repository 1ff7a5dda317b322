"""Converting detections to images, and writing them to files."""

import csv
import io
import json
import shutil
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from rfcn3000 import outputs
from rfcn3000.data.image_io import read_image
from rfcn3000.data.splits import read_dataset, read_splits
from rfcn3000.data.video_io import read_frames
from rfcn3000.evaluation import compute_metrics
from rfcn3000.outputs.output_paths import sanitize_file_name
from tests.detection_factories import BOX, create_detections, create_image


def test_crops_match_box_pixels_and_are_never_empty(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    detections = replace(create_detections("abc"), xyxy=np.array([BOX, [9.5, 20.2, 10.1, 20.3], [100, 60, 100, 60]]))
    full_crop, thin_crop, corner_crop = detections.crops()
    np.testing.assert_array_equal(full_crop, np.full((10, 30, 3), 255))
    assert (np.asarray(thin_crop)[..., 0].tolist(), corner_crop.size) == ([[0, 255]], (1, 1))
    assert create_detections([]).crops() == []


def test_repr_jpeg_limits_size_and_scales_boxes():
    detections = replace(
        create_detections(image=Image.new("RGB", (3600, 1800))), xyxy=np.array([[400, 400, 3200, 1600]])
    )
    preview = Image.open(io.BytesIO(detections._repr_jpeg_()))
    assert preview.size == (900, 450)
    np.testing.assert_allclose(preview.convert("L").point(lambda value: value > 60).getbbox()[2:], (800, 400), atol=2)


@pytest.mark.parametrize("names", [[], ["cat", "dog"]])
def test_to_supervision_copies_boxes_and_classes(names):
    detections = create_detections(names)
    converted = detections.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, detections.xyxy)
    assert (converted["class_name"].tolist(), converted.class_id.tolist()) == (names, detections.class_id.tolist())


@pytest.mark.parametrize("writer_name", ["JsonLines", "Csv", "Coco", "Video", "Yolo"])
def test_writers_reject_existing_output(tmp_path, writer_name):
    (tmp_path / "existing.mp4").write_text("original")
    with pytest.raises(FileExistsError, match="already exists"):
        getattr(outputs, f"{writer_name}Writer")(tmp_path if writer_name == "Yolo" else tmp_path / "existing.mp4")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_json_lines_writer_writes_one_line_per_result(tmp_path):
    results = [create_detections(source="a.jpg"), create_detections([], "b.mp4", frame=3, time=0.12)]
    outputs.JsonLinesWriter(tmp_path / "new/a.jsonl").write_all(results)
    image_line, frame_line = map(json.loads, (tmp_path / "new/a.jsonl").read_text().splitlines())
    assert image_line == {
        "source": "a.jpg",
        "width": 100,
        "height": 60,
        "drawn": None,
        "detections": results[0].to_dicts(),
    }
    assert (frame_line["frame"], frame_line["time"], frame_line["detections"]) == (3, 0.12, [])


def test_csv_writer_escapes_text_that_spreadsheets_would_parse(tmp_path):
    escaped_names = ["=1+1", "+a", "-a", "@a", " =a", "\ta", "007", "1-2", "1e5", "50%", "MARCH1", "True", "'quoted"]
    plain_names = ["cat", 'a, "b"\nc', "猫", "mayfly", "7up", "e", "route 66"]
    outputs.CsvWriter(tmp_path / "a.csv").write_all(create_detections(escaped_names + plain_names, "=caf\udce9.jpg"))
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open(tmp_path / "a.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class_name"] for row in rows] == [f"'{name}" for name in escaped_names] + plain_names
    assert list(rows[-7].values()) == [r"'=caf\udce9.jpg", "", "", "cat", "713", "0.5", "10.0", "20.0", "40.0", "30.0"]


def test_coco_writer_identifies_images_by_path_and_stays_valid_after_error(tmp_path):
    def generate_results():
        yield from (create_detections([], "a.jpg"), create_detections(source="b.jpg"))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        outputs.CocoWriter(tmp_path / "a.json").write_all(generate_results())
    entry = {"image_id": "b.jpg", "category_id": 700, "bbox": [10, 20, 30, 10], "score": 0.5}
    assert json.loads((tmp_path / "a.json").read_text()) == [entry | {"file_name": "b.jpg", "category_name": "cat"}]


def test_coco_writer_without_ids_writes_none_that_score_against_numbered_images(tmp_path):
    results = [create_detections(source="1.jpg"), create_detections(), create_detections(source="a.mp4", frame=1)]
    outputs.CocoWriter(tmp_path / "a.json").write_all(results)
    image_ids = [entry["image_id"] for entry in json.loads((tmp_path / "a.json").read_text())]
    assert image_ids == ["1.jpg", "image#2", "a.mp4#1"]


@pytest.mark.parametrize(
    ("file_name", "source", "is_match"),
    [
        ("night/a.jpg", "day/a.jpg", False),
        ("C:\\data\\night\\a.jpg", "day/a.jpg", False),
        ("C:\\data\\day\\a.jpg", "day/a.jpg", True),
        ("../day/a.jpg", "day/a.jpg", True),
        ("b.jpg", "day/b.jpg", False),
        ("b.jpg", "copy/b.jpg", True),
    ],
)
def test_coco_writer_gives_no_image_the_id_of_another_with_same_name(tmp_path, file_name, source, is_match):
    for name, size in {"day/a.jpg": 50, "day/b.jpg": 50, "x/y/b.jpg": 60, "copy/b.jpg": 60}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        create_image((size, size)).save(tmp_path / name)
    (tmp_path / "x/y/ids.json").write_text(json.dumps({"images": [{"id": 5, "file_name": file_name}]}))
    with nullcontext() if is_match else pytest.raises(ValueError, match="only another image"):
        outputs.CocoWriter(tmp_path / "a.json", tmp_path / "x/y/ids.json").write_all(
            create_detections(source=tmp_path / source)
        )
    assert [entry["image_id"] for entry in json.loads((tmp_path / "a.json").read_text())] == [5] * is_match


@pytest.mark.parametrize("depth", [5, 5000, 1_000_000])
def test_coco_writer_rejects_nested_ids(tmp_path, depth):
    (tmp_path / "ids.json").write_text(f'{{"images": [{{"file_name": "a.jpg", "id": {"[" * depth}{"]" * depth}}}]}}')
    with pytest.raises(ValueError, match=r"ids\.json.*(nested too deeply|an id is an array)"):
        outputs.CocoWriter(tmp_path / "a.json", tmp_path / "ids.json")


@pytest.fixture
def ids_path(tmp_path):
    names = {0: "left/a.jpg", "007": "right\\a.jpg", 2**60: "B.jpg"}
    images = [{"id": key, "file_name": name} for key, name in names.items()] + [{"id": 9, "coco_url": "val/c.jpg"}]
    categories = [{"id": 0, "name": "Fire_Truck"}, {"id": "x", "name": "cat"}]
    (tmp_path / "ids.json").write_text(json.dumps({"info": {}, "images": images, "categories": categories}))
    return tmp_path / "ids.json"


def test_coco_writer_uses_ids_of_any_type_from_file(tmp_path, ids_path):
    results = [create_detections(source=name) for name in ("x/right/a.jpg", "left/a.jpg", "b.jpg")]
    with pytest.warns(UserWarning, match="no category 'dog'"):
        outputs.CocoWriter(tmp_path / "a.json", ids_path).write_all(
            [*results, create_detections(["dog", "fire truck"], "c.jpg")]
        )
    entries = COCO(ids_path).loadRes(str(tmp_path / "a.json")).dataset["annotations"]
    assert [(e["image_id"], e["category_id"]) for e in entries] == [("007", "x"), (0, "x"), (2**60, "x"), (9, 0)]


@pytest.mark.parametrize(
    ("source", "message"), [("d.jpg", "no images"), ("a.jpg", "2 images"), ("x/c.jpg", "both"), (None, "own file")]
)
def test_coco_writer_rejects_missing_or_ambiguous_image(tmp_path, ids_path, source, message):
    with pytest.raises(ValueError, match=message):
        outputs.CocoWriter(tmp_path / "a.json", ids_path).write_all(
            [create_detections(source="val/c.jpg"), create_detections(source=source)]
        )


@pytest.mark.filterwarnings("ignore:The annotations in")
@pytest.mark.parametrize("is_ground_truth_moved", [False, True])
@pytest.mark.parametrize("is_stored_frame", [False, True])
def test_coco_writer_and_save_results_both_use_ground_truth_frame(tmp_path, is_stored_frame, is_ground_truth_moved):
    # Orientation 3 comes first: its frame can be inferred only from the later images.
    orientations, bbox, exif, images = [3, 1, 6, 5, 8], [10, 20, 30, 10], Image.Exif(), []
    (tmp_path / "images").mkdir()
    for orientation in orientations:
        exif[ExifTags.Base.Orientation] = orientation
        create_image().save(tmp_path / f"images/{orientation}.jpg", exif=exif)
        width, height = (100, 60) if is_stored_frame or orientation < 5 else (60, 100)
        images.append({"id": orientation, "file_name": f"{orientation}.jpg", "width": width, "height": height})
    annotations = [{"image_id": orientation, "category_id": 7, "bbox": bbox} for orientation in orientations]
    ids_path = tmp_path / "val.json"
    document = {"images": images, "categories": [{"id": 7, "name": "cat"}], "annotations": annotations}
    ids_path.write_text(json.dumps(document))
    dataset = read_dataset(ids_path)
    assert len(dataset.stored_frame_images) == 4 * is_stored_frame
    results = [
        replace(create_detections(source=sample.path), xyxy=sample.boxes.numpy(), class_id=sample.labels.numpy())
        for sample in dataset.samples
    ]
    if is_ground_truth_moved:
        (tmp_path / "a/b").mkdir(parents=True)
        ids_path = shutil.move(ids_path, tmp_path / "a/b")

    compute_metrics(dataset, results).save_results(tmp_path / "metrics.json")
    outputs.CocoWriter(tmp_path / "writer.json", ids_path).write_all(results)
    expected = [annotation | {"score": 0.5} for annotation in annotations]
    for name in ("metrics.json", "writer.json"):
        entries = json.loads((tmp_path / name).read_text())
        assert [{key: entry[key] for key in expected[0]} for entry in entries] == expected


def test_yolo_writer_creates_dataset_with_consistent_images_and_boxes(tmp_path):
    exif, results = Image.Exif(), []
    exif[ExifTags.Base.Orientation] = 6
    files = {"a.jpg": ["no"], "a.png": ["猫", "no"], "x/A.jpg": [], ".b.gif": ["1: 2"], "rotated.jpg": ["猫"]}
    (tmp_path / "x").mkdir()
    for name, classes in files.items():
        path = tmp_path / name
        create_image().rotate(90, expand=True).save(path, exif=exif) if "rotated" in name else create_image().save(path)
        results.append(create_detections(classes, path, read_image(path)))
    results += [create_detections(["no"], "clip.mp4", frame=7, time=0.7), create_detections(["no"])]
    outputs.YoloWriter(tmp_path / "out").write_all(results)

    with warnings.catch_warnings(action="error"):
        dataset, splits = read_dataset(tmp_path / "out"), read_splits(tmp_path / "out")
    assert (len(splits.train.samples), len(splits.validation.samples)) == (7, 0)  # They are copies of one image.
    assert {sample.path.name: [dataset.classes[label] for label in sample.labels] for sample in dataset.samples} == {
        **{"a.jpg": ["no"], "a-2.png": ["猫", "no"], "A-3.jpg": [], "b.jpg": ["1: 2"], "rotated.jpg": ["猫"]},
        **{"clip-000007.jpg": ["no"], "image.jpg": ["no"]},
    }
    np.testing.assert_allclose(dataset.samples.boxes, [BOX] * 7, atol=1e-3)
    for sample in dataset.samples:  # Read the images as a tool that ignores EXIF would.
        assert list(Image.open(sample.path).convert("L").point(lambda value: value > 128).getbbox()) == BOX
    assert (tmp_path / "out/images/a.jpg").read_bytes() == (tmp_path / "a.jpg").read_bytes()
    assert (tmp_path / "out/labels/A-3.txt").read_text() == ""


def test_yolo_writer_without_boxes_creates_readable_dataset(tmp_path):
    outputs.YoloWriter(tmp_path).write_all([create_detections([])] * 2)
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, len(dataset.samples), len(dataset.samples.boxes)) == (["object"], 2, 0)


def test_yolo_writer_keeps_order_of_given_classes(tmp_path):
    outputs.YoloWriter(tmp_path, ["dog", "cat"]).write_all(create_detections(["cat", "cow"]))
    assert yaml.safe_load((tmp_path / "data.yaml").read_text())["names"] == {0: "dog", 1: "cat", 2: "cow"}
    assert (tmp_path / "labels/image.txt").read_text().splitlines()[0] == "1 0.250000 0.416667 0.300000 0.166667"


def test_crop_writer_allocates_unique_paths_inside_directory(tmp_path):
    outputs.CropWriter(tmp_path / "crops").write_all(
        [create_detections(["cat", "cat", "../a"], "a.jpg"), create_detections(source="x/a.png")]
    )
    written = {path.relative_to(tmp_path / "crops").as_posix() for path in tmp_path.rglob("*.jpg")}
    assert written == {"cat/a.jpg", "cat/a-2.jpg", "cat/a-3.jpg", "_a/a.jpg"}


@given(st.text(st.characters(), max_size=400))
def test_sanitize_file_name_returns_one_visible_component(text):
    name = sanitize_file_name(text)
    assert Path(name).parts == (name,)
    assert name[0] != "."
    assert len(name.encode()) < 240


def test_drawing_writer_uses_png_above_jpeg_size_limit(tmp_path):
    path = outputs.DrawingWriter(tmp_path).write(create_detections(image=Image.new("RGB", (70000, 2))))
    assert Image.open(path).size == (70000, 2)


def create_frames(source, times, fps, size=(101, 61)):
    image = Image.new("RGB", size, (200, 40, 90))
    return [create_detections(source=source, image=image, frame=n, time=time, fps=fps) for n, time in enumerate(times)]


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
def test_video_writer_preserves_frame_rate_and_colors_at_odd_size(tmp_path, suffix):
    path, fps = tmp_path / f"a{suffix}", 30000 / 1001
    outputs.VideoWriter(path).write_all(create_frames("a.mp4", np.arange(20) / fps, fps))
    decoded_frames = list(read_frames(str(path)))
    assert (len(decoded_frames), decoded_frames[0].image.size, decoded_frames[0].fps) == (
        20,
        (102, 62),
        pytest.approx(fps, abs=0.01),
    )
    np.testing.assert_allclose(decoded_frames[5].image.getpixel((80, 50)), (200, 40, 90), atol=4)
    with av.open(path) as container:
        assert container.duration / 1e6 == pytest.approx(20 / fps, abs=0.002)


def test_video_writer_preserves_timestamps_unless_fps_is_given(tmp_path):
    for fps, expected in ((None, [0, 0.1, 0.5, 0.55]), (2, [0, 0.5, 1, 1.5])):
        path = tmp_path / f"{fps}.mp4"
        outputs.VideoWriter(path, fps).write_all(create_frames("a.mp4", [0, 0.1, 0.5, 0.55], 10))
        assert [frame.time for frame in read_frames(str(path))] == pytest.approx(expected)


def test_video_writer_fits_images_to_first_size(tmp_path):
    outputs.VideoWriter(tmp_path / "a.mp4").write_all(
        [create_detections(), create_detections(image=create_image((50, 300)))]
    )
    assert [(f.image.size, f.time) for f in read_frames(str(tmp_path / "a.mp4"))] == [((100, 60), t) for t in (0, 0.04)]


def test_drawing_writer_creates_one_video_per_source(tmp_path):
    clip = create_frames("a.mov", [0, 0.1, 0.2], 10)
    outputs.DrawingWriter(tmp_path).write_all(
        [*clip, *clip[:2], create_detections(source="a.png"), *create_frames("x/a.mov", [0], 10)]
    )
    lengths = {path.name: len(list(read_frames(str(path)))) for path in tmp_path.glob("*.mp4")}
    assert lengths == {"a.mp4": 3, "a-2.mp4": 2, "a-3.mp4": 1}
    assert (tmp_path / "a.jpg").exists()


def test_repr_shows_control_characters_as_text():
    lines = repr(create_detections(["\x1b[2Ja\nb", "\x9b猫"])).split("\n")
    assert [line.split()[0] for line in lines] == ["class", r"\x1b[2Ja\nb", r"\x9b猫"]

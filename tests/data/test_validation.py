import warnings

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from rfcn3000.data.image_io import read_image, read_image_info
from rfcn3000.data.splits import read_dataset


def write_coco_dataset(builder, images):
    builder.write_coco("labels.json", {f"{stem}.jpg": objects for stem, objects in images.items()}, image_directory=".")


def write_voc_dataset(builder, images):
    for stem, objects in images.items():
        builder.write_voc(f"{stem}.xml", objects, f"{stem}.jpg")


def write_yolo_dataset(builder, images):
    builder.write_text("classes.txt", "cat\ndog")
    for stem, objects in images.items():
        builder.write_yolo(f"{stem}.txt", objects, f"{stem}.jpg")


FORMAT_WRITERS = (write_coco_dataset, write_voc_dataset, write_yolo_dataset)
x_strategy, y_strategy = (st.integers(-8, 2 * side + 8).map(lambda half_pixels: half_pixels / 2) for side in (64, 32))
objects_strategy = st.lists(
    st.tuples(st.sampled_from(["cat", "dog"]), x_strategy, y_strategy, x_strategy, y_strategy), max_size=4
)


@settings(max_examples=30)
@given(st.dictionaries(st.sampled_from(["a", "b.2", "ç d"]), objects_strategy, min_size=1))
def test_read_dataset_clips_boxes_identically_in_all_formats(create_builder, get_objects, images):
    expected = {stem: [] for stem in images}
    for stem, objects in images.items():
        for name, *corners in dict.fromkeys(objects):
            (x1, x2), (y1, y2) = sorted(np.clip(corners[::2], 0, 64)), sorted(np.clip(corners[1::2], 0, 32))
            expected[stem] += [(name, x1, y1, x2, y2)] if x1 < x2 and y1 < y2 else []
    assume(not any(expected.values()) or any(max(row[1:]) > 2 for rows in images.values() for row in rows))
    # In 1-based corners, a swapped side of up to 2 pixels cannot be told from an ordered one.
    assume(not any(0 < row[i] - row[i + 2] <= 2 for rows in images.values() for row in rows for i in (1, 2)))
    for write_dataset in FORMAT_WRITERS:
        write_dataset(builder := create_builder(), images)
        with warnings.catch_warnings(action="ignore"):
            assert get_objects(read_dataset(builder.root)) == expected


@pytest.mark.parametrize("write_dataset", FORMAT_WRITERS)
def test_read_dataset_emits_one_warning_with_all_counts(builder, write_dataset):
    corners = [(5, 5, 5, 9), (1, 2, 9, 2), (70, 0, 80, 9), (9, 9, 1, 1), (-5, 0, 9, 9), (0, 0, 64.5, 32)]
    write_dataset(builder, {"a": [("cat", *box) for box in corners]})
    counts = "without area, dropped: 2; .*outside the image, dropped: 1; .*swapped corners, reordered: 1; .*clipped: 1"
    with pytest.warns(UserWarning, match=counts) as caught:
        read_dataset(builder.root)
    assert len(caught) == 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_read_image_info_matches_decoded_size(builder, suffix, orientation):
    path = builder.write_image(f"a.{suffix}", orientation)
    assert read_image_info(str(path)).size == read_image(path).size == ((32, 64) if orientation == 6 else (64, 32))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_read_dataset_transposes_stored_frame_boxes(builder, get_objects, orientation):
    stored, exif = Image.new("L", (64, 32)), Image.Exif()
    stored.paste(255, (2, 5, 40, 11))
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(builder.root / "a.png", exif=exif)
    with pytest.warns(UserWarning, match="boxes transposed: 1"):
        dataset = read_dataset(builder.write_coco("labels.json", {"a.png": [("cat", 2, 5, 40, 11)]}))
    assert get_objects(dataset) == {"a": [("cat", *read_image(builder.root / "a.png").getbbox())]}


def test_read_dataset_scales_yolo_boxes_by_display_size(builder, get_objects):
    builder.write_image("a.jpg", orientation=6)
    builder.write_text("a.txt", "0 0.5 0.75 1 0.5")
    builder.write_text("classes.txt", "cat")
    assert get_objects(read_dataset(builder.root)) == {"a": [("cat", 0, 32, 32, 64)]}


@pytest.mark.parametrize(
    ("orientation", "size", "box"),
    [(1, (10, 10), (1, 2, 50, 30)), (1, (32, 64), (1, 2, 20, 30)), (6, (64, 32), (1, 2, 20, 60))],
)
def test_read_dataset_keeps_boxes_despite_wrong_declared_size(builder, get_objects, orientation, size, box):
    builder.write_image("a.jpg", orientation)
    builder.write_voc(
        "a.xml", [("cat", *box)], extra_xml="<size><width>{}</width><height>{}</height></size>".format(*size)
    )
    with pytest.warns(UserWarning, match="differs from the declared size"):
        assert get_objects(read_dataset(builder.root)) == {"a": [("cat", *box)]}


@pytest.mark.parametrize("write_dataset", FORMAT_WRITERS)
def test_read_dataset_error_names_file_that_is_not_an_image(builder, write_dataset):
    write_dataset(builder, {"a": []})
    builder.write_text("a.jpg", "<html>")
    with pytest.raises(ValueError, match=r"Cannot read the image .*a\.jpg"):
        read_dataset(builder.root)


@pytest.mark.parametrize("write_dataset", FORMAT_WRITERS)
def test_read_dataset_rejects_normalized_coordinates_in_pixel_fields(builder, write_dataset):
    write_dataset(builder, {"a": [("cat", 0.1, 0.2, 0.5, 0.9)]})
    with pytest.raises(ValueError, match=r"(labels\.json, annotation|a\.xml, object|a\.txt, line) 1.*divided by"):
        read_dataset(builder.root)


def test_read_dataset_rejects_images_resized_after_annotation(builder):
    images = {f"{stem}.jpg": [("cat", 20, 10, 500, 300)] for stem in "ab"}
    with pytest.raises(ValueError, match=r"labels\.json.* 640 by 320 .*a\.jpg is 64 by 32.*resized"):
        read_dataset(builder.write_coco("labels.json", images, image_directory=".", size=(640, 320)))


@pytest.mark.parametrize("orientation", [2, 3, 4])
@pytest.mark.parametrize("declared_size", [(64, 32), (32, 64)])
@pytest.mark.filterwarnings("ignore:The annotations in")
def test_read_dataset_uses_split_default_frame_for_flipped_images(builder, get_objects, orientation, declared_size):
    stored, exif, box = Image.new("L", (64, 32)), Image.Exif(), (2, 5, 30, 11)
    stored.paste(255, box)
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(builder.root / "a.png", exif=exif)
    builder.write_voc("a.xml", [("cat", *box)])
    builder.write_image("b.jpg", orientation=6)
    builder.write_voc(
        "b.xml", [("cat", *box)], extra_xml="<size><width>{}</width><height>{}</height></size>".format(*declared_size)
    )
    expected = read_image(builder.root / "a.png").getbbox() if declared_size == (64, 32) else box
    assert get_objects(read_dataset(builder.root))["a"] == [("cat", *expected)]


def test_read_dataset_transposes_box_that_slightly_overflows_stored_frame(builder, get_objects):
    builder.write_image("a.jpg", orientation=6)
    with pytest.warns(UserWarning, match="boxes transposed: 1"):
        dataset = read_dataset(builder.write_coco("labels.json", {"a.jpg": [("cat", 40, 20, 60, 35)]}))
    assert get_objects(dataset) == {"a": [("cat", 0, 40, 12, 60)]}


@pytest.mark.parametrize("write_dataset", FORMAT_WRITERS)
def test_read_dataset_drops_and_counts_duplicate_boxes(builder, get_objects, write_dataset):
    cat, dog = ("cat", 8, 4, 24, 20), ("dog", 8, 4, 24, 20)
    write_dataset(builder, {"a": [cat, dog, cat, cat], "b": [cat]})
    with pytest.warns(UserWarning, match="Duplicate boxes, dropped: 2"):
        assert get_objects(read_dataset(builder.root)) == {"a": [cat, dog], "b": [cat]}

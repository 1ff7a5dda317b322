import io
import json
import posixpath
from functools import cache

import pytest
from PIL import ExifTags, Image

WIDTH, HEIGHT = 64, 32


@cache
def encode_black_image(suffix, orientation):
    exif, content = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (WIDTH, HEIGHT)).save(content, Image.registered_extensions()[suffix.lower()], exif=exif)
    return content.getvalue()


class DatasetBuilder:
    """Write the files of a dataset under ``root``. An object is a tuple (class name, x1, y1, x2, y2)."""

    def __init__(self, root):
        self.root = root

    def write_text(self, name, text="", encoding="utf-8"):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    def write_image(self, name, orientation=1):
        """The stored size is 64 by 32 for every EXIF orientation."""
        path = self.write_text(name)
        path.write_bytes(encode_black_image(path.suffix, orientation))
        return path

    def write_coco(
        self,
        name,
        objects_by_image,
        classes=("cat", "dog"),
        image_directory=None,
        key="file_name",
        size=(WIDTH, HEIGHT),
    ):
        """Write the annotations and, if ``image_directory`` is given, the images."""
        categories = [
            {"id": index + 1} | (entry if isinstance(entry, dict) else {"name": entry})
            for index, entry in enumerate(classes)
        ]
        ids = {category["name"]: category["id"] for category in categories}
        images = [
            {"id": index, key: image_name, "width": size[0], "height": size[1]}
            for index, image_name in enumerate(objects_by_image)
        ]
        annotations = [
            {"image_id": index, "category_id": ids[class_name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index, objects in enumerate(objects_by_image.values())
            for class_name, x1, y1, x2, y2 in objects
        ]
        for image_name in objects_by_image if image_directory else ():
            self.write_image(posixpath.join(image_directory, image_name))
        document = {"images": images, "categories": categories, "annotations": annotations}
        return self.write_text(name, json.dumps(document))

    def write_voc(self, name, objects, image_name=None, extra_xml=""):
        box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        elements = []
        for label, x1, y1, x2, y2 in objects:
            corners = x1 + (x1 <= x2), y1 + (y1 <= y2), x2 + (x1 > x2), y2 + (y1 > y2)  # The lower one is 1-based.
            elements.append(f"<object><name>{label}</name>{box.format(*corners)}</object>")
        if image_name:
            self.write_image(image_name)
        return self.write_text(name, f"<annotation>{extra_xml}{''.join(elements)}</annotation>")

    def write_yolo(self, name, objects, image_name=None, classes=("cat", "dog")):
        rows = [
            (classes.index(label), (x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT)
            for label, x1, y1, x2, y2 in objects
        ]
        if image_name:
            self.write_image(image_name)
        return self.write_text(name, "".join(" ".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture(scope="session")
def create_builder(tmp_path_factory):
    return lambda: DatasetBuilder(tmp_path_factory.mktemp("data"))


@pytest.fixture
def builder(tmp_path):
    return DatasetBuilder(tmp_path)


@pytest.fixture(scope="session")
def get_objects():
    """A function that converts a DetectionDataset to {image stem: objects}."""

    def list_objects(sample, classes):
        return [(classes[label], *box) for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)]

    return lambda dataset: {sample.path.stem: list_objects(sample, dataset.classes) for sample in dataset.samples}

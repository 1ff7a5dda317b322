"""A corrupt annotation file must yield a valid dataset, or an error that names a file."""

import json
import re
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rfcn3000.data.splits import read_dataset

pytestmark = pytest.mark.filterwarnings("error", "ignore:The annotations in")
FUZZ_SETTINGS = settings(max_examples=100, deadline=timedelta(seconds=20))

COCO = {
    "images": [
        {"id": 1, "file_name": "a.jpg", "width": 64, "height": 32, "neg_category_ids": [2]},
        {"id": "b", "file_name": "b.jpg", "not_exhaustive_category_ids": [2]},
    ],
    "categories": [
        {"id": 1, "name": "cat", "supercategory": "pet", "wnid": "n02121620"},
        {"id": 2, "name": "dog", "synset": "dog.n.01", "frequency": "f"},
    ],
    "annotations": [
        {"image_id": 1, "category_id": 1, "bbox": [1, 2.5, 20, 10], "area": 200, "iscrowd": 0},
        {"image_id": "b", "category_id": 2, "bbox": [3, 4, 20, 10]},
    ],
}
XML = """<?xml version="1.0" encoding="utf-8"?>
<annotation><filename>a.jpg</filename><size><width>64</width><height>32</height></size>
<object><name>cat</name><difficult>0</difficult>
<bndbox><xmin>1</xmin><ymin>2.5</ymin><xmax>20</xmax><ymax>30</ymax></bndbox></object></annotation>"""
YOLO_FILES = {"media/a.txt": "0 0.5 0.5 0.25 0.5\n1 0.1 0.1 0.9 0.2 0.5 0.8\n", "media/b.txt": "1 0.5 0.5 0.5 0.5"}
DATASETS = {
    "coco": {"media/labels.json": json.dumps(COCO)},
    "voc": {"media/a.xml": XML, "ImageSets/Main/val.txt": "media/a\nmedia/b 1", "labelmap.txt": "cat:0,0,0::\ndog"},
    "yaml": YOLO_FILES | {"data.yaml": "path: here\nval: [media]\nnc: 2\nnames:\n  0: cat\n  1: dog\n"},
    "darknet": YOLO_FILES | {"classes.txt": "cat\ndog\n", "val.txt": "media/a.jpg\nmedia/b.jpg\n"},
}
# A mutated file may itself be valid. The error may then name another file that is inconsistent with it.
EXPECTED_ERROR_PATTERNS = {"data.yaml": r"data\.yaml|[ab]\.txt|No annotation", "classes.txt": r"classes\.txt|[ab]\.txt"}
EXPECTED_ERROR_PATTERNS |= {
    "media/labels.json": r"labels\.json|No annotations were found",
    "media/a.xml": r"a\.xml|No annotations were found",
}
VALUE_TOKENS = [
    "",
    "-1",
    "0",
    "2",
    "1e308",
    "-1e308",
    "1e-320",
    "nan",
    "9" * 5000,
    "²",
    "null",
    "é",
    "x" * 300,
    "~\0",
    "\\ud800",
]
SYNTAX_TOKENS = [*"\0\n\r\t ,;:\"'[]{}<>&*#-\\\ufeff", "&a ", "*a", "[" * 2000, "&#0;", "utf-16", "big5"]
token_strategy = st.sampled_from([text.encode() for text in VALUE_TOKENS + SYNTAX_TOKENS] + [b"\xff", b"\xc3"])
json_value_strategy = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.sampled_from([*VALUE_TOKENS, "\ud800", 0, -1, 2, 10**400, 1e308, "a.jpg"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["id", "name"]), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def read_mutated(create_builder):
    builders = {name: create_builder() for name in DATASETS}
    for builder in builders.values():
        builder.write_image("media/a.jpg")
        builder.write_image("media/b.jpg", orientation=6)

    def read(name, file, content):
        for path, text in DATASETS[name].items():
            builders[name].write_text(path, text)
        (builders[name].root / file).write_bytes(content)
        try:
            samples = read_dataset(builders[name].root).samples
        except (ValueError, OSError) as error:
            message = str(error)
        else:
            assert (np.diff(samples.boxes.reshape(-1, 2, 2), axis=1) > 0).all()
            assert ((samples.boxes >= 0) & (samples.boxes <= 64)).all()
            return samples
        assert re.search(EXPECTED_ERROR_PATTERNS.get(file, re.escape(file)), message), message

    return read


FILES = [(name, file) for name, files in DATASETS.items() for file in files if file != "media/b.txt"]


@pytest.mark.parametrize(("name", "file"), FILES)
def test_read_dataset_reads_unmutated_files(read_mutated, name, file):
    assert len(read_mutated(name, file, DATASETS[name][file].encode())) == 2


@pytest.mark.parametrize(("name", "file"), FILES)
@FUZZ_SETTINGS
@given(data=st.data())
def test_read_dataset_is_valid_or_names_file_after_text_mutation(read_mutated, name, file, data):
    tokens = re.findall(rb"[\w.]+|\W", DATASETS[name][file].encode())
    for _ in range(data.draw(st.integers(1, 3))):
        index = data.draw(st.sampled_from(range(len(tokens))))
        tokens[index : index + data.draw(st.sampled_from([1, 0, 2, 999]))] = [data.draw(token_strategy)]
    read_mutated(name, file, b"".join(tokens))


def iterate_json_slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iterate_json_slots(value[key])


@settings(FUZZ_SETTINGS, max_examples=300)
@given(data=st.data())
def test_read_dataset_is_valid_or_names_file_after_json_mutation(read_mutated, data):
    document = json.loads(json.dumps(COCO))
    for _ in range(data.draw(st.integers(1, 2))):
        slots = list(iterate_json_slots(document))
        parent, key = slots[data.draw(st.sampled_from(range(len(slots))))]
        if data.draw(st.integers(0, 4)):
            parent[key] = data.draw(json_value_strategy)
        else:
            del parent[key]
    read_mutated("coco", "media/labels.json", json.dumps(document).encode())

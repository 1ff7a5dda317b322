import pytest

from rfcn3000.data.splits import read_dataset

CAT = ("cat", 8, 4, 24, 20)
BOX = "<bndbox><xmin>9</xmin><ymin>5</ymin><xmax>24</xmax><ymax>20</ymax></bndbox>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "iso-8859-1"])
def test_voc_reader_handles_parts_floats_and_difficult_objects(builder, get_objects, encoding):
    builder.write_image("a.jpg")
    text = f"""<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>\r
    <annotation xmlns="urn:labels"><size><width>0</width><height/></size>
      <object><part><name>paw</name>{BOX}</part><Name> café </Name><difficult>1</difficult>
        <bndbox><ymax>9.5</ymax><xmax> 7.25 </xmax><ymin>1e0</ymin><xmin>0</xmin></bndbox></object>
      <object><name>cat</name><difficult/>{BOX}</object>
    </annotation>"""
    builder.write_text("a.xml", text, encoding)
    dataset = read_dataset(builder.root)
    assert get_objects(dataset) == {"a": [("café", 0, 0, 7.25, 9.5), CAT]}
    assert dataset.samples[0].is_crowd.tolist() == [True, False]


def test_voc_reader_matches_image_by_stem_then_by_filename_element(builder, get_objects):
    builder.write_voc("a.xml", [CAT], "a.jpg", "<filename>b.jpg</filename>")
    builder.write_voc("renamed.xml", [], "b.jpg", "<filename>C:\\old\\B.jpg</filename>")
    assert get_objects(read_dataset(builder.root)) == {"a": [CAT], "b": []}
    builder.write_voc("orphan.xml", [CAT], extra_xml="<filename>a.jpg</filename>")
    with pytest.raises(FileNotFoundError, match=r"orphan\.xml has no image"):
        read_dataset(builder.root)


def test_voc_reader_disambiguates_images_by_directory_and_filename_element(builder):
    for clip in ("one", "two"):
        builder.write_voc(f"Annotations/{clip}/0.xml", [CAT], f"JPEGImages/{clip}/0.jpg")
    builder.write_image("JPEGImages/two/0.png")
    with pytest.raises(ValueError, match=r"two/0\.xml could annotate any of"):
        read_dataset(builder.root)
    builder.write_voc("Annotations/two/0.xml", [CAT], extra_xml="<filename>0.png</filename>")
    paths = [sample.path for sample in read_dataset(builder.root).samples]
    assert paths == [builder.root / "JPEGImages/one/0.jpg", builder.root / "JPEGImages/two/0.png"]


def test_voc_reader_treats_empty_and_missing_xml_as_background(builder, get_objects):
    builder.write_voc("a.xml", [CAT], "a.jpg")
    builder.write_text("b.xml")
    for name in ("b.jpg", "c.jpg"):
        builder.write_image(name)
    with pytest.warns(UserWarning, match="without an annotation file, treated as background: 2"):
        assert get_objects(read_dataset(builder.root)) == {"a": [CAT], "b": [], "c": []}


def test_voc_reader_orders_classes_of_all_splits_by_name_or_label_map(builder):
    builder.write_voc("train/a.xml", [("zebra", 1, 1, 5, 5), ("ant", 1, 1, 5, 5)], "train/a.jpg")
    builder.write_voc("val/a.xml", [CAT], "val/a.jpg")
    assert read_dataset(builder.root).classes == read_dataset(builder.root, "train").classes == ["ant", "cat", "zebra"]
    builder.write_text("labelmap.txt", "background:0,0,0::\nzebra:1,1,1::\nunused\ncat:2,2,2::")
    assert read_dataset(builder.root).classes == ["zebra", "unused", "cat", "ant"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"<object>{BOX}</object>", "object 1 has no name"),
        ("<object><name>cat</name></object>", "object 1 has 0 <bndbox>"),
        (f"<object><name>cat</name>{BOX * 2}</object>", "object 1 has 2 <bndbox>"),
        (f"<object><name>cat</name>{BOX.replace('24', '2,4')}</object>", "object 1 has the corners.*2,4"),
        (f"<object><name>cat</name>{BOX.replace('24', 'nan')}</object>", "object 1 has the corners.*nan"),
        (f"<object><name>cat</name>{BOX}<difficult>very</difficult></object>", "<difficult> 'very'"),
        ("\n<object>", "line 2"),
    ],
)
def test_voc_reader_error_names_file_and_cause(builder, body, message):
    builder.write_voc("a.xml", [], "a.jpg", body)
    with pytest.raises(ValueError, match=rf"a\.xml.*{message}"):
        read_dataset(builder.root)


def test_voc_reader_rejects_two_xml_files_with_one_stem(builder):
    builder.write_voc("Annotations/a.xml", [CAT])
    builder.write_voc("images/a.xml", [], "images/a.jpg")
    with pytest.raises(ValueError, match="annotate the same image"):
        read_dataset(builder.root)


def test_voc_reader_error_names_missing_listed_image(builder):
    builder.write_voc("Annotations/a.xml", [CAT], "JPEGImages/a.jpg")
    builder.write_text("ImageSets/Main/val.txt", "a\nb\n")
    with pytest.raises(FileNotFoundError, match=r"val\.txt, line 2.*'b'"):
        read_dataset(builder.root)


def test_voc_reader_merges_names_with_invisible_differences(builder):
    names = ("caf\u00e9 table", "cafe\u0301\u00a0table", "caf\u00e9\n  table")
    builder.write_voc("a.xml", [(name, 1, 1, 5, 5) for name in names], "a.jpg")
    assert read_dataset(builder.root).classes == [names[0]]


def write_corners(builder, corners, name="cat", extra_xml="", prolog="", encoding="utf-8"):
    builder.write_image("a.jpg")
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*corners)
    text = f"{prolog}<annotation><object><name>{name}</name>{box}{extra_xml}</object></annotation>"
    return builder.write_text("a.xml", text, encoding).parent


@pytest.mark.parametrize(
    ("corners", "expected"),
    [((1, 1, 64, 32), (0, 0, 64, 32)), ((0, 0, 63, 31), (0, 0, 63, 31)), ((30, 11, 30, 20), (29, 10, 30, 20))],
)
@pytest.mark.filterwarnings("error")
def test_voc_reader_converts_one_based_inclusive_corners(builder, get_objects, corners, expected):
    assert get_objects(read_dataset(write_corners(builder, corners))) == {"a": [("cat", *expected)]}


@pytest.mark.parametrize(
    ("name", "encoding"), [("猫", "gb2312"), ("貓", "big5"), ("ねこ", "shift_jis"), ("кот", "cp1251")]
)
def test_voc_reader_decodes_declared_encoding(builder, name, encoding):
    prolog = f'<?xml version="1.0" encoding="{encoding}"?>'
    assert read_dataset(write_corners(builder, (1, 1, 9, 9), name, "", prolog, encoding)).classes == [name]


def test_voc_reader_encloses_rotated_box(builder, get_objects):
    rotation = "<attributes><attribute><name>rotation</name><value>270.0</value></attribute></attributes>"
    with pytest.warns(UserWarning, match="replaced by their enclosing boxes: 1"):
        dataset = read_dataset(write_corners(builder, (11, 15, 30, 18), extra_xml=rotation))
    assert get_objects(dataset) == {"a": [("cat", 18, 6, 22, 26)]}


def test_voc_reader_does_not_read_external_entities(builder):
    prolog = f'<!DOCTYPE annotation [<!ENTITY x SYSTEM "{builder.write_text("name.txt", "cat").as_uri()}">]>'
    with pytest.raises(ValueError, match=r"Cannot read .*a\.xml"):
        read_dataset(write_corners(builder, (1, 1, 9, 9), "&x;", prolog=prolog))


def test_voc_reader_ignores_extra_and_nested_elements(builder, get_objects):
    extras = "<attributes><attribute><name>color</name><difficult>1</difficult></attribute></attributes><!-- note -->"
    extra_xml = f"<owner><name>me</name></owner><objects><object>{extras}<name>cat</name>{BOX}</object></objects>"
    builder.write_voc("a.xml", [], "a.jpg", extra_xml)
    dataset = read_dataset(builder.root)
    assert (get_objects(dataset), dataset.samples.is_crowd.tolist()) == ({"a": [CAT]}, [False])


def test_voc_reader_ignores_tensorflow_label_map(builder):
    builder.write_voc("a.xml", [CAT], "a.jpg")
    builder.write_text("labelmap.txt", "item {\n  id: 1\n  name: 'cat'\n}")
    assert read_dataset(builder.root).classes == ["cat"]


def test_voc_reader_rejects_two_xml_files_with_one_filename_element(builder):
    builder.write_image("image.jpg")
    for stem in "ab":
        builder.write_voc(f"{stem}.xml", [CAT], extra_xml="<filename>image.jpg</filename>")
    with pytest.raises(ValueError, match=r"a\.xml and .*b\.xml annotate the same image"):
        read_dataset(builder.root)


def test_voc_reader_fails_only_for_split_with_corrupt_file(builder, get_objects):
    builder.write_voc("val/a.xml", [CAT], "val/a.jpg")
    builder.write_text("test/b.xml", "<annotation>")
    assert get_objects(read_dataset(builder.root)) == {"a": [CAT]}
    with pytest.raises(ValueError, match=r"b\.xml"):
        read_dataset(builder.root, "test")


def test_voc_reader_warns_of_names_that_differ_only_in_case(builder):
    builder.write_voc("a.xml", [CAT, ("Cat", *CAT[1:])], "a.jpg")
    with pytest.warns(UserWarning, match="differ only in case or spacing, not merged: 1"):
        assert read_dataset(builder.root).classes == ["Cat", "cat"]

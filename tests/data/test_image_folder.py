import pytest
from PIL import Image

from rfcn3000.data.formats.image_folder import list_class_directories
from rfcn3000.data.splits import is_image_folder


def write_files(root, files):
    """Write {path: text, or None for an image}."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (4, 4)).save(root / name, "PNG")
        else:
            (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("image_names", "expected"),
    [
        ("dog/a.jpg cat/a.JPEG loose.jpg", "cat dog"),
        ("cat/images/a.jpg dog/old/2020/a.jpg", "cat dog"),
        ("cat/a.jpg dog/a.jpg .cache/a.jpg __MACOSX/cat/._a.jpg", "cat dog"),
        ("train/cat/a.jpg train/dog/a.jpg val/cat/a.jpg", "train/cat train/dog"),
        ("Train/cat/a.jpg Train/dog/a.jpg test/a.jpg devkit/a.png", "Train/cat Train/dog"),
        ("val/cat/a.jpg val/dog/a.jpg", "val/cat val/dog"),
        ("pets/train/cat/a.jpg pets/train/dog/a.jpg pets/val/dog/a.jpg", "pets/train/cat pets/train/dog"),
        ("bus/a.jpg train/a.jpg", "bus train"),
        ("bus/images/a.jpg train/images/a.jpg", "bus train"),
    ],
)
def test_list_class_directories_finds_classes_in_common_layouts(image_names, expected, tmp_path):
    write_files(tmp_path, dict.fromkeys(image_names.split()))
    assert list_class_directories(tmp_path) == [tmp_path / name for name in expected.split()]


def test_list_class_directories_follows_symlinks(tmp_path):
    write_files(tmp_path, {"all/n01/a.jpg": None, "some/dog/a.jpg": None})
    (tmp_path / "some/cat").symlink_to(tmp_path / "all/n01")
    assert [path.name for path in list_class_directories(tmp_path / "some")] == ["cat", "dog"]


def test_list_class_directories_warns_of_directory_without_images(tmp_path):
    write_files(tmp_path, {"cat/a.jpg": None, "dog/.a.jpg": None, "dog/Thumbs.db": ""})
    with pytest.warns(UserWarning, match="no images: dog"):
        assert list_class_directories(tmp_path) == [tmp_path / "cat"]


@pytest.mark.parametrize("image_names", ["a.jpg b.jpg", "train/a.jpg val/a.jpg"])
def test_list_class_directories_rejects_images_without_class_directories(image_names, tmp_path):
    with pytest.raises(ValueError, match="neither a directory of images for each class"):
        list_class_directories(write_files(tmp_path, dict.fromkeys(image_names.split())))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("groups.json", '{"pets": ["cat", "dog"]}', True),
        ("imagenet_class_index.json", '{"0": ["n01440764", "tench"]}', True),
        ("train.txt", "cat/a.jpg 0", True),
        ("authors.yaml", "names: [Ann, Bo]", True),
        ("manifest.json", '{"images": [{"url": "a.jpg"}]}', True),
        ("cat/a.txt", "2 cats on a sofa", True),
        ("cat/a.txt", "0 0.5 0.5 0.2 1e-1", False),
        ("cat/a.xml", '<?xml version="1.0"?>\n<annotation>', False),
        ("annotations/instances.json", '{"info": {}, "images": [], "annotations": []}', False),
    ],
)
def test_is_image_folder_is_false_only_with_box_annotations(name, text, expected, tmp_path):
    assert is_image_folder(write_files(tmp_path, {"cat/a.jpg": None, "dog/a.jpg": None, name: text})) == expected


def test_is_image_folder_classifies_real_datasets(data_directory):
    names = ("imagenet-folders", "imagenet-boxes", "coco", "bccd", "aquarium")
    assert [name for name in names if is_image_folder(data_directory / name)] == ["imagenet-folders"]

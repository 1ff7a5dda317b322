"""Training on a torch ``Dataset``."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from rfcn3000 import Detector, checkpoint
from rfcn3000.data.splits import read_dataset
from rfcn3000.training.config import TrainingOverrides, resolve_config
from rfcn3000.training.datasets import TrainingData

CLASS_NAMES = ["Disc", "red_tile", "zz wedge"]
IMAGE, TARGET = Image.new("RGB", (64, 64)), {"boxes": [[0, 0, 32, 32]], "labels": [0]}
RANDOM_TRANSFORM = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop((80, 112)), v2.SanitizeBoundingBoxes()])


class ShapesDataset(Dataset):
    def __init__(self, root, split, transform=lambda image, target: (image, target)):
        self.samples, self.transform = read_dataset(root, split).samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        return self.transform(Image.open(sample.path), {"boxes": sample.boxes, "labels": sample.labels})


def convert_to_tv_tensors(image, target):
    boxes = tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=image.size[::-1])
    return tv_tensors.Image(image), target | {"boxes": boxes}


def apply_random_transform(image, target):
    """Uses the global RNGs of torch, NumPy and Python."""
    offset = random.randrange(9) + np.random.randint(9)
    image = image.point(lambda value: value + offset)
    return RANDOM_TRANSFORM(*convert_to_tv_tensors(image, target))


def read_weights(directory):
    """Without the configuration, in which a file and its pixels have different digests."""
    return {name: values.numpy().tobytes() for name, values in checkpoint.read_model_file(directory)[1].items()}


@pytest.mark.parametrize(
    "transform",
    [
        lambda image, target: (image, {name: values.tolist() for name, values in target.items()}),
        lambda image, target: (np.asarray(image), {name: values.numpy() for name, values in target.items()}),
        lambda image, target: (pil_to_tensor(image), target),
        lambda image, target: (to_tensor(image), target),
        convert_to_tv_tensors,
    ],
    ids=["PIL", "NumPy", "uint8 tensor", "float tensor", "tv_tensors"],
)
def test_load_sample_of_a_torch_dataset_equals_that_of_the_files(shapes_dataset, transform):
    sources = shapes_dataset, ShapesDataset(shapes_dataset, "train", transform)
    (expected_image, expected), (image, actual) = (
        data.load_sample(data.splits.train.samples[3], None)
        for data in (TrainingData(source, shapes_dataset, CLASS_NAMES) for source in sources)
    )
    assert image.image.tobytes() == expected_image.image.tobytes()
    torch.testing.assert_close((actual.boxes, actual.labels), (expected.boxes, expected.labels))


def test_train_on_a_torch_dataset_equals_train_on_its_files(small_model_directory, shapes_dataset, tmp_path):
    train, validation = (ShapesDataset(shapes_dataset, split) for split in ("train", "valid"))
    options = {"epochs": 1, "image_size": 64, "classes": CLASS_NAMES}
    expected = Detector(small_model_directory, "cpu").train(shapes_dataset, tmp_path / "files", **options)
    detector = Detector(small_model_directory, "cpu")
    actual = detector.train(train, tmp_path / "dataset", validation_data=validation, **options)
    assert (detector.classes, actual.history) == (CLASS_NAMES, expected.history)
    assert "ap50" in actual.history[-1]
    assert read_weights(actual.folder) == read_weights(expected.folder)


def test_random_transforms_depend_only_on_the_seed_and_preserve_the_global_rngs(shapes_dataset):
    data = TrainingData(ShapesDataset(shapes_dataset, "train", apply_random_transform), None, CLASS_NAMES)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, same, other = (data.load_sample(data.splits.train.samples[0], None, seed) for seed in (1, 1, 2))
    assert first[0].image.tobytes() == same[0].image.tobytes() != other[0].image.tobytes()
    assert first[1].boxes.tolist() == same[1].boxes.tolist() != other[1].boxes.tolist()
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == states


def test_stopped_run_with_random_transforms_and_a_trained_backbone_resumes_to_the_same_result(
    small_model_directory, shapes_dataset, tmp_path
):
    def train(name, **options):
        dataset = ShapesDataset(shapes_dataset, "valid", apply_random_transform)
        return Detector(small_model_directory, "cpu").train(dataset, tmp_path / name, **options)

    def stop(event):
        event.should_stop = event.step == 2

    options = {"classes": CLASS_NAMES, "epochs": 2, "image_size": 48, "batch_size": 2, "train_backbone": True}
    options |= {"mosaic": 0.5, "copy_paste": 0.5, "scale_jitter": 1.5}
    expected = train("complete", **options)
    assert train("stopped", callbacks=[stop], **options).history == expected.history[:2]
    assert train("stopped", resume=True).history == expected.history
    assert read_weights(tmp_path / "stopped") == read_weights(expected.folder)


def test_train_on_a_torch_dataset_clusters_superclasses(small_detector, shapes_dataset, tmp_path):
    dataset = ShapesDataset(shapes_dataset, "valid", convert_to_tv_tensors)
    small_detector.train(dataset, tmp_path, epochs=1, image_size=32, classes=CLASS_NAMES, superclasses=2)
    assert set(small_detector.model.config.superclass_of) == {0, 1}


def test_validation_split_is_held_out_by_default(shapes_dataset):
    train, validation = TrainingData(ShapesDataset(shapes_dataset, "train"), None, CLASS_NAMES).splits
    assert 0 < len(validation.samples) == 16 - len(train.samples) <= 5
    assert set(train.samples.paths).isdisjoint(validation.samples.paths)


def test_validation_excludes_items_that_are_copies_of_training_files(shapes_dataset):
    items = [*ShapesDataset(shapes_dataset, "valid", convert_to_tv_tensors), ShapesDataset(shapes_dataset, "train")[5]]
    with pytest.warns(UserWarning, match="excludes 1 of its 7 images"):
        train, validation = TrainingData(shapes_dataset, items, CLASS_NAMES).splits
    assert (len(train.samples), len(validation.samples)) == (16, 6)


def test_validation_path_is_matched_to_the_classes_of_a_torch_dataset_by_name(shapes_dataset):
    train, validation = TrainingData([(IMAGE, TARGET)], shapes_dataset, CLASS_NAMES[::-1]).splits
    assert train.classes == validation.classes == CLASS_NAMES[::-1]
    assert validation.samples.labels.tolist() == (2 - read_dataset(shapes_dataset).samples.labels).tolist()


def test_validation_dataset_indexes_the_selected_classes_of_a_path(shapes_dataset):
    classes = {"wedge": "zz wedge", "flat": ["Disc", "red_tile"]}
    train, validation = TrainingData(shapes_dataset, [(IMAGE, TARGET)], classes).splits
    assert train.classes == validation.classes == ["wedge", "flat"]
    assert (len(train.samples), validation.samples.labels.tolist()) == (16, [0])


def test_class_names_of_a_torch_dataset_are_normalized_like_those_of_files():
    data = TrainingData([(IMAGE, TARGET)], None, ["cafe\N{COMBINING ACUTE ACCENT}", "red  tile\n"])
    assert data.splits.train.classes == ["café", "red tile"]


def test_boxes_without_area_in_a_torch_dataset_are_dropped(detector):
    """A random crop leaves such a box for each object outside it."""
    items = [(IMAGE, {"boxes": [[0, 0, 32, 32], [64, 5, 64, 20]], "labels": [0, 1]})]
    data = TrainingData(items, items, CLASS_NAMES)
    assert resolve_config(TrainingOverrides(), detector.model, data).image_size == 64
    assert [split.samples.labels.tolist() for split in data.splits] == [[0], [0]]


class StreamingDataset(IterableDataset):
    def __iter__(self):
        yield IMAGE, TARGET


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        ([(IMAGE, TARGET)], {"classes": None}, ValueError, "classes must list the name of each label, got None"),
        ([(IMAGE, TARGET)], {"classes": {"a": "b"}}, ValueError, "classes must list"),
        ([], {}, ValueError, "data is empty"),
        (StreamingDataset(), {}, TypeError, "map-style torch Dataset, got StreamingDataset"),
        (torch.utils.data.DataLoader([0]), {}, TypeError, "map-style torch Dataset, got DataLoader"),
        ([(IMAGE, TARGET), IMAGE], {}, TypeError, r"data\[1\] must be a pair"),
        ([(IMAGE, [TARGET])], {}, ValueError, r"data\[0\] must be a dict"),
        ([(IMAGE, TARGET | {"labels": [3]})], {}, ValueError, r"labels of data\[0\].*0 to 2.*got 3"),
        ([(IMAGE, TARGET)], {"validation_data": [(IMAGE, {})]}, ValueError, r"validation_data\[0\] must be a dict"),
        ([(IMAGE, {"boxes": [], "labels": []})], {}, ValueError, "no boxes"),
        ([(None, TARGET)], {"image_size": 64}, TypeError, r"image of data\[0\].*got NoneType"),
        ([(torch.linspace(-2, 2, 192).view(3, 8, 8), TARGET)], {}, ValueError, r"image of data\[0\].*-2"),
    ],
)
def test_train_rejects_an_invalid_dataset_and_creates_no_run(detector, tmp_path, data, options, error, message):
    with pytest.raises(error, match=message):
        detector.train(data, tmp_path / "run", **{"classes": CLASS_NAMES, "epochs": 1} | options)
    assert not (tmp_path / "run").exists()

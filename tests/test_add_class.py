import copy

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.ops import box_area

from rfcn3000 import Detector
from rfcn3000.cli import main

CUP_BOX = [85, 9, 205, 152]


@pytest.fixture(scope="module")
def images(sample_images):
    names = {"cat": "chelsea.png", "cup": "coffee.png", "person": "astronaut.png", "bike": "motorcycle_left.png"}
    return {key: Image.open(sample_images / name).reduce(2) for key, name in names.items()}


@pytest.fixture(scope="module")
def few_shot_detector(_pretrained_detector, images):
    detector = copy.copy(_pretrained_detector)  # add_class replaces the model of the copy only.
    detector.add_class("my cup", images["cup"], CUP_BOX)
    detector.add_class("Chelsea", [images["cat"], np.asarray(images["cat"].rotate(10))])
    return detector


def test_few_shot_classes_are_active_and_detected_only_in_their_images(few_shot_detector, images):
    assert few_shot_detector.classes[-2:] == ["my cup", "Chelsea"]
    names = {
        key: set(few_shot_detector.predict(ImageOps.mirror(image)).class_name) & {"my cup", "Chelsea"}
        for key, image in images.items()
    }
    assert names == {"cat": {"Chelsea"}, "cup": {"my cup"}, "person": set(), "bike": set()}


def test_add_class_leaves_pretrained_scores_unchanged(few_shot_detector, detector, images):
    detectors = few_shot_detector, detector
    assert "my cup" not in detector.classes
    actual, expected = (each.predict(images["bike"], runner_ups=0).to_dicts() for each in detectors)
    assert actual == expected != []
    for each in detectors:
        each.set_classes(["cup"])
    actual, expected = (each.predict(images["cup"], 0.01).to_dicts() for each in detectors)
    few_shot_detector.set_classes(None)
    assert actual == expected != []


def test_few_shot_classes_after_save_and_load_score_the_same_and_can_be_selected(few_shot_detector, images, tmp_path):
    few_shot_detector.save(tmp_path)
    loaded = Detector(tmp_path)
    assert loaded.predict(images["cup"]).to_dicts() == few_shot_detector.predict(images["cup"]).to_dicts()
    loaded.set_classes(["dog", "chelsea"])
    assert loaded.predict(images["cat"]).class_id[0] == 1


def test_add_class_without_boxes_learns_object_common_to_all_images(detector, images):
    collages = []
    for distractor in ("person", "bike", "cat"):
        collage = Image.new("RGB", (480, 200), "grey")
        collage.paste(images["cup"].resize((240, 160)), (0, 20))
        collage.paste(ImageOps.contain(images[distractor], (240, 200)), (240, 0))
        collages.append(collage)
    detector = copy.copy(detector)
    detector.set_classes(["dog"])
    detector.add_class("shared", collages)
    assert detector.classes == ["dog", "shared"]
    assert [key for key, image in images.items() if "shared" in detector.predict(image).class_name] == ["cup"]


def test_add_class_rejects_the_look_alikes_in_counterexamples(detector, images):
    red_cup = images["cup"]
    blue_cup = Image.merge("RGB", red_cup.split()[::-1])
    for counterexamples, expected in (([], True), (blue_cup, False)):
        extended = copy.copy(detector)
        extended.add_class("red cup", red_cup, CUP_BOX, counterexamples=counterexamples)
        assert "red cup" in extended.predict(ImageOps.mirror(red_cup)).class_name
        assert ("red cup" in extended.predict(ImageOps.mirror(blue_cup)).class_name) == expected


def test_add_class_with_an_example_as_counterexample_raises(detector, images):
    with pytest.raises(ValueError, match="counterexamples cannot be told from the examples"):
        detector.add_class("my cat", images["cat"], counterexamples=images["cat"])


def test_add_class_of_a_part_does_not_label_the_whole_object(detector, images):
    detector, head_box = copy.copy(detector), [75, 10, 150, 95]
    detector.add_class("my part", images["person"], head_box)
    detector.set_classes(["my part"])
    detections = detector.predict(ImageOps.mirror(images["person"]), confidence=0.1)
    assert box_area(torch.tensor(detections.xyxy)).le(3 * box_area(torch.tensor([head_box]))).all()
    detector.set_classes(["my part", "person"])
    assert "person" in detector.predict(images["person"]).class_name


@pytest.mark.parametrize("boxes", [[CUP_BOX], [[CUP_BOX]], np.array([CUP_BOX]), torch.tensor(CUP_BOX)])
def test_add_class_with_any_format_of_one_box_learns_same_weights(few_shot_detector, detector, images, boxes):
    detector = copy.copy(detector)
    detector.add_class("my cup", [images["cup"]], boxes)
    torch.testing.assert_close(detector.model.heads.added.weight[0], few_shot_detector.model.heads.added.weight[0])


@pytest.mark.parametrize(
    ("name", "image_count", "boxes", "message"),
    [
        ("Dog", 1, None, "already a class.*'my Dog'"),
        (" ", 1, None, "non-empty string"),
        ("new", 0, None, "at least one"),
        ("new", 2, [CUP_BOX], "each of the 2 images"),
        ("new", 2, [None, [0.1, 0.1, 0.5, 0.5]], r"boxes\[1\] must be x1"),
        ("new", 1, [500, 500, 600, 600], r"boxes\[0\] must be x1"),
        ("new", 1, [1, 2, 3], r"boxes\[0\] must be x1"),
        ("new", 1, [], r"boxes\[0\] must be x1"),
    ],
)
def test_add_class_with_invalid_argument_raises_and_keeps_classes(detector, images, name, image_count, boxes, message):
    expected = detector.classes
    with pytest.raises(ValueError, match=message):
        detector.add_class(name, [images["cup"]] * image_count, boxes)
    assert detector.classes == expected


def test_add_class_command_overwrites_only_its_input_model(images, tmp_path, capsys):
    images["cat"].save(tmp_path / "cat.png")
    arguments = [str(tmp_path / "cat.png"), "--output", str(tmp_path / "model")]
    images["cup"].save(tmp_path / "cup.png")
    assert main(["add-class", "first", *arguments, "--counterexamples", str(tmp_path / "cup.png")]) == 0
    assert main(["add-class", "second", *arguments]) == 1
    assert "already exists. To add the class to that model" in capsys.readouterr().err
    assert main(["add-class", "second", *arguments, "--model", str(tmp_path / "model")]) == 0
    assert Detector(tmp_path / "model").classes[-2:] == ["first", "second"]

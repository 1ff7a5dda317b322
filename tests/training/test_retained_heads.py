"""What a fine-tuned model keeps: the built-in classes, which also reject other objects, and the user's earlier ones."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_tensor

from rfcn3000 import Detector
from rfcn3000.model.rejector import Rejector
from rfcn3000.superclasses.mapping import assign_superclasses
from rfcn3000.training.transfer import replace_classes

CAT_TARGET = {"boxes": [[2, 2, 200, 148]], "labels": [0]}


@pytest.fixture(scope="module")
def images(sample_images):
    names = {"cat": "chelsea.png", "cup": "coffee.png", "person": "astronaut.png", "bike": "motorcycle_left.png"}
    return {key: ImageOps.contain(Image.open(sample_images / name), (225, 225)) for key, name in names.items()}


@pytest.fixture(scope="module")
def _cat_detector(_float32_detector, images, tmp_path_factory):
    """A detector with an added class, which is then trained on one class."""
    detector, dataset = copy.copy(_float32_detector), [(images["cat"], CAT_TARGET)]
    detector.add_class("my cup", images["cup"], [64, 7, 154, 114])
    options = {"classes": ["Cat"], "validation_data": [(ImageOps.mirror(images["cat"]), CAT_TARGET)]}
    detector.train(dataset, tmp_path_factory.mktemp("run"), epochs=6, batch_size=1, rate=5e-4, **options)
    return detector


@pytest.fixture
def cat_detector(_cat_detector):
    yield copy.copy(_cat_detector)
    _cat_detector.set_classes(["Cat"])


def find_images_with_boxes(detector, images):
    return [key for key, image in images.items() if len(detector.predict(ImageOps.mirror(image)))]


def test_one_trained_class_gets_no_boxes_on_other_objects(cat_detector, images, monkeypatch):
    assert cat_detector.classes == ["Cat"]
    assert find_images_with_boxes(cat_detector, images) == ["cat"]
    monkeypatch.setattr(cat_detector.model.heads, "rejector", None)
    assert len(find_images_with_boxes(cat_detector, images)) > 1


def test_compute_losses_in_a_user_loop_fits_the_rejector(float32_detector, images):
    detector = copy.copy(float32_detector)
    detector.reset_classes(["mascot"])
    assert find_images_with_boxes(detector, images) == list(images)
    detector.model.train().compute_losses([to_tensor(images["cat"])], [CAT_TARGET])
    assert find_images_with_boxes(detector, images) == ["cat"]


@pytest.mark.parametrize("options", [{}, {"accurate": True}, {"tile_size": 160}])
def test_built_in_classes_score_as_before_training(cat_detector, float32_detector, images, options):
    for detector in (cat_detector, float32_detector):
        detector.set_classes(["person", "alley cat", "vehicle"])
    actual, expected = (each.predict(images["bike"], 0.05, **options) for each in (cat_detector, float32_detector))
    assert actual.to_dicts() == expected.to_dicts() != []


@pytest.mark.parametrize("options", [{}, {"accurate": True}])
def test_trained_class_takes_the_box_of_the_built_in_class_that_it_is(cat_detector, images, options):
    cat_detector.set_classes(["coco", "cat"])
    assert cat_detector.predict(images["cat"], **options).class_id.tolist() == [80]


def test_only_the_heads_of_active_classes_run(cat_detector, images, monkeypatch):
    monkeypatch.setattr(cat_detector.model.retained_heads[0], "forward", None)
    assert len(cat_detector.predict(images["cat"])) == 1


def test_added_and_earlier_classes_survive_further_training_and_save(cat_detector, images, tmp_path):
    expected = cat_detector.predict(images["cat"]).to_dicts()
    cat_detector.reset_classes(["wheel"])
    assert cat_detector.classes == ["wheel"]
    cat_detector.save(tmp_path)
    loaded = Detector(tmp_path, device="cpu", precision="float32")
    loaded.set_classes(None)
    assert loaded.classes == ["wheel", "Cat", "my cup"]
    loaded.set_classes(["Cat"])
    assert loaded.predict(images["cat"]).to_dicts() == expected
    loaded.set_classes(["my cup"])
    assert find_images_with_boxes(loaded, images) == ["cup"]


def test_training_on_the_same_classes_drops_the_replaced_heads(cat_detector):
    cat_detector.reset_classes(["dog", "cat"])
    assert [config.open_vocabulary for config in cat_detector.model.config.retained] == [True]


def test_add_class_to_a_trained_model_finds_an_object_outside_its_dataset(cat_detector, images):
    cat_detector.add_class("my bike", images["bike"])
    assert cat_detector.classes == ["Cat", "my bike"]
    assert cat_detector.predict(ImageOps.mirror(images["bike"])).class_name[0] == "my bike"


def test_compute_losses_treats_the_classes_of_retained_heads_as_background(cat_detector, images):
    cat_detector.set_classes(["person", "Cat"])
    losses = cat_detector.model.compute_losses([to_tensor(images["cat"])], [CAT_TARGET])
    assert [name for name, loss in losses.items() if loss] == ["rpn_score", "roi_score"]
    cat_detector.set_classes(["person"])
    with pytest.raises(ValueError, match="frozen heads"):
        cat_detector.model.compute_losses([to_tensor(images["cat"])], [CAT_TARGET])


def test_several_superclasses_start_with_the_detections_of_one(float32_detector, images):
    names, pixels = ["cat", "dog", "cup", "person"], [to_tensor(images["cup"])]
    models = [replace_classes(float32_detector.model, names, [None] * 4, assign_superclasses(k, names)) for k in (1, 3)]
    expected, actual = (model(pixels, confidence=0.05) for model in models)
    assert len(expected[0]["scores"])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@given(st.lists(st.integers(-1, 2), min_size=1, max_size=12), st.integers(1, 4))
def test_rejector_prototypes_depend_on_neither_batch_size_nor_padding(labels, batch_size):
    embeddings = torch.randn(1, len(labels), 8, generator=torch.Generator().manual_seed(0))
    masks, whole, batched = torch.tensor([labels])[..., None] == torch.arange(3), Rejector(8, 3), Rejector(8, 3)
    whole.update_statistics(embeddings, embeddings, masks)
    for own_embeddings, own_masks in zip(embeddings.split(batch_size, 1), masks.split(batch_size, 1), strict=True):
        batched.update_statistics(own_embeddings, own_embeddings, own_masks)
    assert batched.sample_counts.tolist() == [labels.count(label) for label in range(3)]
    torch.testing.assert_close(batched.prototypes, whole.prototypes)


def test_rejector_tests_a_box_against_the_class_that_it_is_labeled_as():
    rejector, embeddings, logits = Rejector(4, 2), 20 * torch.eye(4)[None, :2], torch.full((1, 2, 1), 10.0)
    rejector.update_statistics(embeddings, logits, torch.eye(2, dtype=torch.bool)[None])
    assert rejector(embeddings, logits, torch.eye(2)[None]).min() > 0.99
    assert rejector(embeddings, logits, torch.eye(2).flip(1)[None]).max() < 0.01

"""The recipe for the pretrained weights, on two images."""

import json

import numpy as np
import pytest
import torch

from recipes.shipped.__main__ import parse_arguments, train_model
from recipes.shipped.batch_cache import create_schedule
from recipes.shipped.convert_ade20k import convert_mask
from recipes.shipped.label_scenes import read_queries, select_varied_images
from recipes.shipped.losses import _weigh_background
from recipes.shipped.model import blend_locator, compress_model, create_config, create_model
from recipes.shipped.model_labels import ModelLabels, add_model_labels
from recipes.shipped.sources import read_corpus
from rfcn3000 import Detector, checkpoint
from rfcn3000.data.dataset import Samples
from rfcn3000.model.targets import Targets
from rfcn3000.vocabulary.table import ANY_OBJECT, get_default_classes, get_hyponyms


@pytest.fixture(scope="module")
def corpus_directory(sample_images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    datasets = {
        "coco": ("coffee.png", {"name": "cup"}, [170, 15, 245, 280]),
        "imagenet": ("chelsea.png", {"name": "tabby", "wnid": "n02123045"}, [0, 0, 410, 300]),
    }
    for name, (file_name, category, box) in datasets.items():
        content = {
            "images": [{"id": 1, "file_name": str(sample_images / file_name)}],
            "categories": [{"id": 1, **category}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": box}],
        }
        (directory / name).mkdir()
        (directory / name / "train.json").write_text(json.dumps(content))
    return directory


def run_recipe(corpus_directory, output, *options):
    paths = [corpus_directory, "--work", output, "--output", output]
    train_model(parse_arguments([*map(str, [*paths, *options]), "--batch-size", "8", "--device", "cpu"]))
    return Detector(output)


def test_new_heads_learn_to_localize_the_training_object(corpus_directory, tmp_path):
    options = "--steps", 24, "--epochs", 2, "--image-size", 128, "--freeze-backbone"
    detector = run_recipe(corpus_directory, tmp_path, *options)
    assert len(list((tmp_path / "batches").iterdir())) == 12
    assert detector.model.config == create_config()
    assert detector.evaluate(corpus_directory / "coco/train.json", image_size=128).ap50 > 0.9


def test_each_epoch_uses_every_batch_once_in_a_new_order():
    first, second, third = np.split(create_schedule(29, 3), [10, 20])
    assert sorted(first) == sorted(second) == list(range(10))
    assert first.tolist() != second.tolist()
    assert len(set(third)) == len(third) == 9


def test_continuing_from_the_packaged_weights_does_not_repeat_the_rpn_offset():
    model = create_model(checkpoint.PRETRAINED_DIRECTORY, None)
    actual = compress_model(model, model.heads.state_dict(), model.backbone, None).heads.locator.rpn.state_dict()
    torch.testing.assert_close(actual, Detector().model.heads.locator.rpn.state_dict(), atol=5e-3, rtol=0)


def test_blend_interpolates_only_the_layers_that_localize():
    model = create_model(checkpoint.PRETRAINED_DIRECTORY, None)
    state = model.heads.state_dict()
    blended = blend_locator(model, {name: torch.zeros_like(values) for name, values in state.items()}, 0.75)
    for name, factor in (("locator.neck.lateral.0.weight", 0.75), ("fine_grained.classifier.weight", 1)):
        torch.testing.assert_close(blended[name], factor * state[name])


def test_preferred_classes_select_the_images_to_label():
    boxes, labels = np.zeros((4, 4), np.float32), np.array([0, 1, 2, 2])
    samples = Samples(["a.jpg", "b.jpg", "c.jpg"], np.array([0, 1, 1, 2]), boxes, labels, np.zeros(4, bool))
    assert select_varied_images(samples, 2) == ["a.jpg", "b.jpg"]
    assert select_varied_images(samples, 2, [2]) == ["b.jpg", "c.jpg"]


def test_trained_backbone_is_stored_as_int8_difference(corpus_directory, tmp_path):
    options = "--steps", 1, "--image-size", 64, "--initial-model", checkpoint.PRETRAINED_DIRECTORY
    backbone = run_recipe(corpus_directory, tmp_path, *options).model.backbone
    assert backbone.adapter["stages.2.blocks.0.mlp.fc1.weight"].any()
    assert not any(name.startswith(("stem", "stages.0", "head")) for name in backbone.adapter)
    assert (tmp_path / checkpoint.FILE_NAME).stat().st_size <= 45_000_000


def test_object_centric_labels_are_not_trained(corpus_directory):
    classes = create_config().classes
    assert read_corpus(corpus_directory, classes).class_ids == [classes["cup"], ANY_OBJECT]


def test_missing_datasets_are_reported(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"sources\.toml"):
        read_corpus(tmp_path, create_config().classes)


def test_background_weight_is_scaled_only_for_boxes_on_a_distrusted_region():
    image = torch.tensor([[[0.0, 0, 100, 100]]])
    targets = Targets(image[:, 0, 2:], 0 * image, torch.zeros(1, 1).long(), image, torch.tensor([[0.5]]))
    boxes = torch.tensor([[[10.0, 10, 30, 32], [60, 60, 80, 80]]])
    weights = _weigh_background(boxes, targets, torch.tensor([[[10.0, 10, 30, 30]]]), torch.tensor([[0.2]]))
    assert weights[0].tolist() == pytest.approx([0.5 * 0.2, 0.5])


def test_model_labels_join_only_where_they_neither_repeat_nor_contradict_the_dataset():
    queries, hard_hat = read_queries(), [10, 10, 30, 40]
    samples = Samples(["a.jpg", "b.jpg"], np.array([1]), np.float32([hard_hat]), np.array([0]), np.array([False]))
    detections = [  # Query, box, score, and the expected is_crowd, or None if it is dropped.
        ("hard hat", [60, 10, 80, 40], 0.9, None),  # The dataset would have boxed it.
        ("helmet", [10, 10, 30, 22], 0.9, None),  # The same object under a hypernym.
        ("human face", [10, 26, 30, 40], 0.9, False),
        ("balloon", [10, 10, 30, 41], 0.9, None),
        ("window", [100, 0, 150, 50], 0.3, False),
        ("door", [100, 0, 150, 120], 0.11, None),  # Ignoring it would weaken the window.
        ("door", [200, 0, 250, 120], 0.11, True),
        ("door", [400, 0, 450, 120], 0.15, False),  # A rare class needs a lower score.
        ("plate", [300, 0, 350, 50], 0.9, True),
    ]
    texts, boxes, scores, _ = map(np.array, zip(*detections, strict=True))
    class_ids, indices = np.array([queries[text] for text in texts]), np.arange(len(texts))
    labels = ModelLabels(np.array(["b.jpg"]), class_ids, 0 * indices, np.float32(boxes), indices, scores)
    merged, is_labeled = add_model_labels(samples, [queries["hard hat"]], labels, is_exhaustive=True)
    expected = {0: False} | {1 + index: row[3] for index, row in enumerate(detections) if row[3] is not None}
    assert dict(zip(merged[1].labels.tolist(), merged[1].is_crowd.tolist(), strict=True)) == expected
    assert is_labeled.tolist() == [False, True]


def test_ade20k_mask_gives_one_box_per_object():
    mask = np.ones((300, 400), np.uint8)  # A wall.
    regions = [
        (37, [20, 20, 60, 50]),  # A lampshade,
        (37, [35, 54, 45, 110]),  # and its base.
        (23, [100, 20, 150, 60]),
        (23, [170, 20, 220, 60]),
        (23, [240, 20, 248, 28]),  # Perhaps a fragment.
        (9, [300, 20, 380, 120]),
        (13, [100, 150, 160, 300]),  # People.
    ]
    for class_index, (x1, y1, x2, y2) in regions:
        mask[y1:y2, x1:x2] = class_index
    assert sorted((name, box.tolist(), is_crowd) for name, box, is_crowd in convert_mask(mask)) == [
        ("lamp", [20, 20, 60, 110], False),
        ("object", [100, 150, 160, 300], True),
        ("picture frame", [100, 20, 150, 60], False),
        ("picture frame", [170, 20, 220, 60], False),
        ("picture frame", [240, 20, 248, 28], True),
        ("window", [300, 20, 380, 120], False),
    ]
    mask[:15] = 3  # The sky.
    assert convert_mask(mask) == []


def test_every_query_has_a_classifier_output():
    default_ids = set(get_default_classes().values())
    assert not [
        text for text, key in read_queries().items() if key != ANY_OBJECT and default_ids.isdisjoint(get_hyponyms(key))
    ]

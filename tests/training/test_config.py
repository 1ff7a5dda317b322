import pytest
from PIL import Image

from rfcn3000.training.config import TrainingOverrides, resolve_config
from rfcn3000.training.datasets import TrainingData


@pytest.mark.parametrize(
    ("size", "sides", "expected_size", "is_enlarged"),
    [
        ((2000, 1500), (300, 600), 512, False),
        ((2000, 1500), (16, 20), 2016, False),
        ((320, 240), (40, 80), 320, False),  # Inference reduces larger images to the training scale.
        ((320, 240), (6, 7), 640, True),
        ((160, 120), (16, 17), 256, True),
    ],
)
def test_resolve_config_derives_image_size_from_the_objects(detector, size, sides, expected_size, is_enlarged):
    items = [(Image.new("RGB", size), {"boxes": [[0, 0, side, side] for side in sides], "labels": [0, 0]})]
    config = resolve_config(TrainingOverrides(), detector.model, TrainingData(items, None, ["tile"]))
    assert (config.image_size, config.max_scale_factor > 1) == (expected_size, is_enlarged)


@pytest.mark.parametrize("names", [["left", "right"], ["links", "rechts"], ["dog", "cat"]])
def test_resolve_config_flips_only_on_request_whatever_the_class_names(detector, shapes_dataset, names):
    data = TrainingData(shapes_dataset, None, dict(zip(names, ["Disc", "red_tile"], strict=True)))
    assert not resolve_config(TrainingOverrides(), detector.model, data).horizontal_flip
    assert resolve_config(TrainingOverrides(mirror=True), detector.model, data).horizontal_flip


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epochs", 1.5, "an integer of at least 1"),
        ("early_stopping_epochs", 0, "an integer of at least 1"),
        ("mosaic", 1.5, "a number from 0 to 1"),
        ("copy_paste", "yes", "a number from 0 to 1"),
        ("scale_jitter", 0.5, "a number from 1 to 4"),
        ("recipe", "slow", "one of quick"),
    ],
)
def test_training_overrides_rejects_an_invalid_value(name, value, message):
    with pytest.raises(ValueError, match=f"{name} must be {message}.*got {value!r}"):
        TrainingOverrides(**{name: value})

"""The pretrained model, on real images."""

import copy
import io
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import box_iou
from torchvision.transforms.v2.functional import pil_to_tensor

from rfcn3000 import Detector, checkpoint
from rfcn3000.model.rfcn import RFCN
from rfcn3000.ops import int8_block
from rfcn3000.vocabulary.table import get_default_classes, get_hypernyms

# Model-labelled main objects of scikit-image's images.
MAIN_OBJECTS = {
    "astronaut.png": ("person", [20, 15, 365, 512]),
    "chelsea.png": ("cat", [0, 0, 410, 300]),
    "coffee.png": ("espresso", [170, 18, 410, 305]),
    "motorcycle_left.png": ("motorcycle", [115, 75, 685, 450]),
}


@pytest.fixture
def small_image(sample_images):
    return Image.open(sample_images / "coffee.png").reduce(2)


@pytest.fixture
def single_object_image(sample_images):
    return Image.open(sample_images / "motorcycle_left.png").resize((300, 200))


def assert_same_detections(actual, expected):
    assert actual.class_name.tolist() == expected.class_name.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-2)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)


@pytest.mark.parametrize("file_name", MAIN_OBJECTS)
def test_predict_detects_and_classifies_main_object_once(detector, sample_images, file_name):
    name, box = MAIN_OBJECTS[file_name]
    detections = detector.predict(sample_images / file_name)
    class_id, class_ids = get_default_classes()[name], detector.model.config.classes
    is_hyponym = np.array([class_id in get_hypernyms(class_ids[label]) for label in detections.class_name], dtype=bool)
    assert (box_iou(torch.tensor(detections.xyxy[is_hyponym]), torch.tensor([box])) > 0.5).sum() == 1


def test_predict_suppresses_nested_box_on_portrait(detector, sample_images):
    assert detector.predict(sample_images / "astronaut.png").class_name.tolist().count("person") == 1


def test_predict_returns_parallel_arrays_sorted_by_confidence(detector, small_image):
    detections = detector.predict(small_image, confidence=0.001, max_detections=7)
    assert len(detections) == 7
    assert (np.diff(detections.confidence) <= 0).all()
    assert (detections.confidence <= detections.objectness).all()
    assert [detector.classes[index] for index in detections.class_id] == detections.class_name.tolist()
    assert ((detections.xyxy >= 0) & (detections.xyxy <= small_image.size * 2)).all()
    top_two = detections[detections.confidence > detections.confidence[2]]
    assert top_two.to_dicts() == [*detections[0].to_dicts(), *detections[1].to_dicts()]
    assert json.loads(json.dumps(detections.to_dicts()))[0]["class_name"] in str(detections)


def test_predict_with_any_input_type_or_autocast_returns_same_detections(detector, small_image, tmp_path):
    small_image.save(tmp_path / "a.png")
    expected = detector.predict(small_image)
    assert len(expected)
    for image in (str(tmp_path / "a.png"), np.asarray(small_image), pil_to_tensor(small_image) / 255):
        assert_same_detections(detector.predict(image), expected)
    assert_same_detections(detector.predict(np.asarray(small_image)[..., ::-1], bgr=True), expected)
    with torch.autocast("cpu"):
        assert_same_detections(detector.predict(small_image), expected)


def test_predict_on_downscaled_image_returns_original_coordinates(detector, single_object_image):
    detections = detector.predict(single_object_image.resize((1500, 1000)), image_size=300)
    np.testing.assert_allclose(detections.xyxy[0] / 5, detector.predict(single_object_image).xyxy[0], atol=6)


def test_predict_on_large_jpeg_with_exif_rotation_returns_transposed_coordinates(
    detector, single_object_image, tmp_path
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    single_object_image.resize((1501, 1001)).rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    detections = detector.predict(tmp_path / "a.jpg", image_size=160)
    expected = detector.predict(np.asarray(detections.image), image_size=160)
    assert detections.plot().size == (1501, 1001)
    np.testing.assert_allclose(detections.xyxy[0], expected.xyxy[0], atol=15)


def test_predict_with_higher_confidence_only_truncates_detections(detector, small_image):
    unfiltered = detector.predict(small_image, confidence=0)
    for confidence in (0.02, 0.25):
        expected = unfiltered[unfiltered.confidence >= confidence]
        assert_same_detections(detector.predict(small_image, confidence), expected)


def test_predict_scores_are_independent_of_other_active_classes(detector, small_image):
    cups = []
    for classes in (["cup"], ["dog", "cup", "demitasse", "animal"], "coco"):
        detector.set_classes(classes)
        detections = detector.predict(small_image)
        cups.append(detections[detections.class_name == "cup"])
    assert len(cups[0])
    assert_same_detections(cups[1], cups[0])
    assert_same_detections(cups[2], cups[0])


def test_set_classes_with_hypernym_detects_its_hyponyms(detector, sample_images):
    detector.set_classes(["vehicle", "animal"])
    assert detector.predict(sample_images / "chelsea.png").class_id[0] == 1
    detector.set_classes(None)
    assert len(detector.classes) >= 3000


def test_set_classes_with_unscorable_class_warns_and_keeps_its_index(detector):
    with pytest.warns(UserWarning, match=r"no classifier weights for \d+ .*no boxes: \w") as records:
        detector.set_classes("lvis")
    assert ", ".join(detector.model.class_scorer.unscorable_names) in str(records[-1].message)
    assert len(detector.classes) == 1203
    with warnings.catch_warnings(action="error"):
        for list_name in ("coco", "voc", "imagenet"):
            detector.set_classes(list_name)


def test_set_classes_with_unknown_class_raises_and_keeps_classes(detector):
    detector.set_classes(["dog"])
    with pytest.raises(ValueError, match="Unknown class"):
        detector.set_classes(["cat", "dgo"])
    assert detector.classes == ["dog"]


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (300, 200)])
def test_predict_on_blank_image_of_any_size_returns_nothing(detector, size):
    detections = detector.predict(Image.new("RGB", size, "white"))
    assert (detections.xyxy.shape, str(detections), detections.plot().size) == ((0, 4), "no detections", size)


def test_predict_on_noise_patterns_and_textures_returns_nothing(detector, sample_images):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:192, :256][..., None]
    images = {name: Image.open(sample_images / f"{name}.png").reduce(2) for name in ("brick", "grass", "gravel")}
    images |= {color: Image.new("RGB", (256, 192), color) for color in ("black", "grey", "royalblue")}
    for grain in (1, 2, 8, 32):
        noise = Image.fromarray(rng.integers(0, 256, (192 // grain, 256 // grain, 3), dtype=np.uint8))
        images[f"noise {grain}"] = noise.resize((256, 192), Image.Resampling.BICUBIC)
    for index, pattern in enumerate((x / 256, x // 8 % 2, (x // 32 + y // 32) % 2, np.sin((x + y) / 6) / 2 + 0.5)):
        dark, light = rng.integers(0, 128, 3), rng.integers(128, 256, 3)
        images[f"pattern {index}"] = np.uint8(dark + (light - dark) * pattern)
    assert [name for name, image in images.items() if len(detector.predict(image))] == []


def test_plot_leaves_source_image_unchanged(detector, small_image):
    detections, original_pixels = detector.predict(small_image), np.array(small_image)
    assert (np.asarray(detections.plot()) != original_pixels).any()
    np.testing.assert_array_equal(detections.image, original_pixels)


@pytest.mark.parametrize(
    "option", [{"confidence": 25}, {"max_detections": -1}, {"image_size": 0}, {"tile_size": True}, {"runner_ups": 1.5}]
)
def test_predict_with_invalid_option_names_it_in_error(detector, small_image, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        detector.predict(small_image, **option)


def test_stream_of_directory_matches_predict_in_threads(detector, small_image, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    small_image.save(paths[0])
    small_image.rotate(20).save(paths[1])
    with ThreadPoolExecutor(2) as pool:
        results = zip(detector.stream(tmp_path), pool.map(detector.predict, paths), paths, strict=True)
        for streamed, predicted, path in results:
            assert streamed.source == str(path)
            assert_same_detections(streamed, predicted)


def test_stream_converts_bgr_frames_and_validates_options_eagerly(detector, small_image):
    [detections] = detector.stream([np.asarray(small_image)[..., ::-1]], image_size=64, bgr=True)
    np.testing.assert_array_equal(detections.image, small_image)
    with pytest.raises(ValueError, match="confidence"):
        detector.stream([], confidence=2)


def test_add_class_during_predict_does_not_affect_that_call(detector, small_image):
    detector, image = copy.copy(detector), small_image.reduce(3)
    expected = detector.predict(image, confidence=0.01)

    class ClassAddingFile(io.BytesIO):
        def seek(self, *arguments):
            if "my cup" not in detector.classes:
                detector.add_class("my cup", image)
            return super().seek(*arguments)

    file = io.BytesIO()
    image.save(file, "BMP")
    assert_same_detections(detector.predict(ClassAddingFile(file.getvalue()), confidence=0.01), expected)
    assert detector.model.default_classes[-1].name == detector.classes[-1] == "my cup"


@pytest.mark.parametrize("precision", ["auto", "bfloat16"])
def test_predict_in_lower_precision_matches_float32(detector, float32_detector, small_image, precision):
    detector = detector if precision == "auto" else Detector(precision=precision)
    actual, expected = (each.predict(small_image, image_size=160) for each in (detector, float32_detector))
    assert box_iou(torch.tensor(actual.xyxy), torch.tensor(expected.xyxy[:1])).max() > 0.9
    assert actual.confidence[0] == pytest.approx(expected.confidence[0], abs=0.05)


def test_int8_is_default_where_supported_and_rejected_elsewhere(detector):
    stages = torch.nn.ModuleList(detector.model.backbone.get_stages())
    uses_int8 = any(isinstance(module, int8_block.Int8Block) for module in stages.modules())
    assert uses_int8 == (detector.device.type == "cpu" and int8_block.is_available())
    with pytest.raises(ValueError, match="needs device='cpu'"):
        Detector(device="meta", precision="int8")


@pytest.mark.parametrize("options", [{}, {"accurate": True}, {"tile_size": 96}])
def test_stream_with_batches_matches_single_images_in_order(float32_detector, small_image, options):
    image = small_image.resize((128, 96))
    images = [image, image.resize((96, 96)), image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), image.rotate(20)]
    batched = float32_detector.stream(images, 0.05, batch_size=3, **options)
    for actual, expected in zip(batched, float32_detector.stream(images, 0.05, **options), strict=True):
        assert actual.class_name.tolist() == expected.class_name.tolist() != []
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.05)


def test_predict_with_two_superclasses_multiplies_superclass_and_class_probabilities(detector, small_image, tmp_path):
    """Both superclasses get the same score maps, so the only class of one scores half the objectness."""
    model, map_count = detector.model, detector.model.config.bins**2
    superclass_of = [int(name == "person") for name in model.config.classes]
    split_model = RFCN(replace(model.config, superclass_of=superclass_of), model.backbone)
    state = model.heads.state_dict()
    for name in [name for name in state if "score_maps" in name]:
        background, foreground, deltas = state[name].split([map_count, map_count, 4 * map_count])
        state[name] = torch.cat([background, foreground, foreground, deltas])
    split_model.heads.load_state_dict(state)
    checkpoint.save_model(split_model, tmp_path)
    loaded = Detector(tmp_path)
    loaded.set_classes(["person"])
    detections = loaded.predict(small_image, confidence=0.1)
    assert set(detections.superclass_id) == {1}
    np.testing.assert_allclose(detections.confidence, detections.objectness / 2, rtol=1e-4)


def test_evaluate_resolves_dataset_names_and_keeps_active_classes(detector, sample_images, tmp_path):
    _, (x1, y1, x2, y2) = MAIN_OBJECTS["motorcycle_left.png"]
    document = {
        "images": [{"id": 1, "file_name": str(sample_images / "motorcycle_left.png")}],
        "categories": [{"id": 0, "name": "my-project"}, {"id": 5, "name": "Motorbike"}],
        "annotations": [{"image_id": 1, "category_id": 5, "bbox": [x1, y1, x2 - x1, y2 - y1]}],
    }
    (tmp_path / "val.json").write_text(json.dumps(document))
    detector.set_classes(["dog"])
    with warnings.catch_warnings(action="error"):  # The unused parent category must not cause a warning.
        metrics = detector.evaluate(tmp_path)
    assert (metrics.ap50, list(metrics.per_class), detector.classes) == (pytest.approx(1), ["Motorbike"], ["dog"])


@pytest.mark.parametrize(("name", "min_ap50"), [("coco", 0.39), ("imagenet-boxes", 0.66)])
def test_evaluate_on_held_out_subset_reaches_minimum_ap50(detector, data_directory, tmp_path, name, min_ap50):
    """This uses every fourth image. benchmarks/accuracy.py measures the complete sets."""
    document = json.loads((data_directory / name / "val.json").read_text())
    document["images"] = document["images"][::4]
    image_ids = {image["id"] for image in document["images"]}
    document["annotations"] = [box for box in document["annotations"] if box["image_id"] in image_ids]
    (tmp_path / "val").symlink_to(data_directory.resolve() / name / "val")
    (tmp_path / "val.json").write_text(json.dumps(document))
    assert detector.evaluate(tmp_path / "val.json").ap50 >= min_ap50

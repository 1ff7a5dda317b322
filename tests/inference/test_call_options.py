"""The options that apply to one call: classes, iou_threshold and embeddings."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from rfcn3000 import cli, inference
from rfcn3000.inference import execution
from rfcn3000.model.rfcn import RFCN

MERGING_OPTIONS = [{}, {"accurate": True, "image_size": 96}, {"image_size": [64, 96]}]


@pytest.fixture(scope="module")
def image(sample_images):
    return Image.open(sample_images / "motorcycle_left.png").resize((128, 86))


def test_classes_match_set_classes_and_leave_detector_unchanged(detector, image):
    detector.set_classes(["motorcycle", "wheel"])
    expected = detector.predict(image, 0.01).to_dicts()
    detector.set_classes("cat")
    actual = [detector.predict(image, 0.01, classes=["motorcycle", "wheel"], iou_threshold=None)]
    actual += detector.stream([image, image], 0.01, classes=iter(["motorcycle", "wheel"]))
    assert expected
    assert [detections.to_dicts() for detections in actual] == 3 * [expected]
    assert detector.classes == ["cat"]


def test_concurrent_calls_with_different_options_match_sequential_results(detector, image):
    def detect(options):
        return detector.predict(image, 0.001, **options).to_dicts()

    cases = [{"classes": "wheel"}, {"classes": ["vehicle"], "iou_threshold": 0.1}, {"iou_threshold": 0.9}, {}]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(detect, 2 * cases))
    assert actual == 2 * list(map(detect, cases))
    assert len(set(map(json.dumps, actual))) == len(cases)


def test_scorer_cache_reuses_scorers_and_keeps_neither_old_ones_nor_the_model(detector):
    model = RFCN(detector.model.config, detector.model.backbone)
    first = weakref.ref(inference.get_scorer(model, ["dog"]))
    assert inference.get_scorer(model, "dog") is first()
    scorers = [weakref.ref(inference.get_scorer(model, name)) for name in list(model.config.classes)[:20]]
    assert first() is None
    assert scorers[-1]() is not None
    del model
    gc.collect()
    assert scorers[-1]() is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"classes": ["dogg xyz"]}, ValueError, "dogg xyz"),
        ({"classes": []}, ValueError, "empty"),
        ({"classes": 0}, TypeError, "must be names"),
        ({"classes": [["dog"]]}, TypeError, "must be names"),
        ({"iou_threshold": 45}, ValueError, "iou_threshold must be between 0 and 1"),
        ({"iou_threshold": float("nan")}, ValueError, "iou_threshold must be between 0 and 1"),
    ],
)
def test_invalid_option_raises_before_iteration(detector, image, options, error, message):
    for method in (detector.predict, detector.stream):
        with pytest.raises(error, match=message):
            method(image, **options)


@pytest.mark.parametrize("options", MERGING_OPTIONS)
def test_iou_threshold_bounds_overlap(detector, image, options):
    for iou_threshold, lower_bound in ((0.1, 0), (0.75, 0.6)):
        detections = detector.predict(image, 0, 999, classes="objects", iou_threshold=iou_threshold, **options)
        boxes = torch.from_numpy(detections.xyxy)
        assert lower_bound < box_iou(boxes, boxes).triu(1).max() <= iou_threshold + 0.02  # TTA clips after NMS.


def test_iou_threshold_of_model_equals_default(detector, image):
    actual = detector.predict(image, 0.01, iou_threshold=detector.model.config.nms_iou)
    assert actual.to_dicts() == detector.predict(image, 0.01).to_dicts()


def test_cuda_graph_key_differs_for_each_option_inside_the_graph(detector, image, monkeypatch):
    keys = []

    def record_key(*arguments):
        keys.append(arguments[-2:])
        return execution.run_network(*arguments)

    monkeypatch.setattr(inference.predictor, "run_network", record_key)
    cases = [{}, {"iou_threshold": 0.3}, {"classes": "dog"}, {"embeddings": True}, {"runner_ups": 0}]
    for options in 2 * cases:
        detector.predict(image, image_size=32, **options)
    assert len(set(keys)) == len(cases)


@pytest.mark.parametrize("options", [{}, {"tile_size": 96}])
def test_embeddings_reproduce_confidence(detector, image, options):
    detections = detector.predict(image, 0.001, classes="moped", embeddings=True, **options)
    with torch.no_grad():
        logits = detector.model.heads.fine_grained.classifier(torch.tensor(detections.embeddings).to(detector.device))
    expected = detections.objectness * logits.softmax(1)[:, detector.classes.index("moped")].cpu().numpy()
    assert len(detections)
    np.testing.assert_allclose(detections.confidence, expected, rtol=1e-3)


def test_embeddings_are_omitted_by_default_and_keep_their_width_without_boxes(detector, image):
    assert detector.predict(image).embeddings is None
    assert detector.predict(image, 1, embeddings=True, accurate=True).embeddings.shape == (0, 768)


def test_detect_command_applies_iou_threshold(detector, image, tmp_path, capsys):
    image.save(path := tmp_path / "image.png")
    assert cli.main(["detect", str(path), "--json", "--confidence", "0.01", "--iou-threshold", "0.05"]) == 0
    actual_count = len(json.loads(capsys.readouterr().out)["detections"])
    assert actual_count == len(detector.predict(path, 0.01, iou_threshold=0.05)) < len(detector.predict(path, 0.01))


def test_name_of_an_active_class_keeps_its_sense(detector):
    blank = Image.new("RGB", (32, 32))
    detector.set_classes("coco")
    assert not len(detector.predict(blank, classes=["mouse"]))
    detector.set_classes(None)
    with pytest.raises(ValueError, match="several senses"):
        detector.predict(blank, classes=["mouse"])


def test_warning_about_a_class_points_to_the_calling_line(detector):
    with pytest.warns(UserWarning, match="same class|no classifier weights") as records:
        detector.predict(Image.new("RGB", (32, 32)), classes=["lvis", "dogs"])
    assert [record.filename for record in records] == 2 * [__file__]

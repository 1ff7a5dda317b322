"""Top-k alternative classes (``runner_ups``), from predict to the CLI. tests/model/test_scoring.py has their rules."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rfcn3000.cli import main
from rfcn3000.vocabulary.table import get_hypernyms


@pytest.fixture
def small_image(sample_images):
    return Image.open(sample_images / "chelsea.png").reduce(2)


def test_alternatives_exclude_hypernyms_and_are_indexed_with_their_box(detector, small_image):
    detections, class_ids = detector.predict(small_image, 0, 6, runner_ups=4), detector.model.config.classes
    assert detections.runner_up_confidence.shape == (6, 4)
    assert (np.array(detector.classes)[detections.runner_up_id] == detections.runner_up_name).all()
    for name, alternatives in zip(detections.class_name, detections.runner_up_name, strict=True):
        assert not {class_ids[other] for other in alternatives} & set(get_hypernyms(class_ids[name]))
    assert detections[[4, 1]].to_dicts() == [detections.to_dicts()[index] for index in (4, 1)]
    assert detections[2].runner_up_name.tolist() == detections.runner_up_name[2:3].tolist()


def test_alternatives_with_two_classes_are_padded_and_score_as_if_active_alone(detector, small_image):
    detector.set_classes(["cat", "dog"])
    best = detector.predict(small_image)[0]
    assert (best.runner_up_id.tolist(), best.runner_up_name.tolist()) == ([[1, -1, -1]], [["dog", "", ""]])
    detector.set_classes(["dog"])
    dogs = detector.predict(small_image, 0)
    [confidence] = dogs.confidence[np.isclose(dogs.xyxy, best.xyxy, atol=1e-3).all(1)]
    expected = {"class_id": 1, "class_name": "dog", "confidence": pytest.approx(confidence, rel=1e-3)}
    assert best.to_dicts()[0]["runner_ups"] == [expected]


def test_detections_without_alternatives_support_indexing(detector, small_image):
    detections = detector.predict(small_image, 0, 3, runner_ups=0)
    constructed = replace(detections, runner_up_id=np.zeros((0, 0), int))
    assert detections[1:].runner_up_id.shape == constructed[1:].runner_up_id.shape == (2, 0)
    assert constructed.to_dicts()[0]["runner_ups"] == []


def test_detect_command_with_alternatives_tta_and_tiles_matches_predict(detector, small_image, tmp_path, capsys):
    small_image.save(path := tmp_path / "a.png")
    options = ["--runner-ups", "2", "--accurate", "--tile-size", "200", "--image-size", "128", "--confidence", "0.01"]
    assert main(["detect", str(path), "--json", *options]) == 0
    expected = detector.predict(path, 0.01, image_size=128, accurate=True, tile_size=200, runner_ups=2).to_dicts()
    assert json.loads(capsys.readouterr().out)["detections"] == expected
    assert len(expected[0]["runner_ups"]) == 2

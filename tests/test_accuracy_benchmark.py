import numpy as np
import pytest

from benchmarks import accuracy
from rfcn3000.data.dataset import Samples
from rfcn3000.evaluation import ImagePredictions
from rfcn3000.evaluation.predictions import sort_predictions
from rfcn3000.vocabulary.table import get_default_classes


def test_classify_errors_distinguishes_each_outcome():
    gt_boxes = np.float32([[x, 0, x + 100, 100] for x in range(0, 1000, 200)])
    samples = Samples(["a.jpg"], np.zeros(5, int), gt_boxes, np.zeros(5, int), np.arange(5) == 4)
    boxes = np.float32([gt_boxes[0], [10, 10, 60, 60], gt_boxes[1], [450, 0, 550, 100], [0, 500, 9, 509], gt_boxes[4]])
    predictions = sort_predictions(samples, [ImagePredictions(boxes, -np.arange(6.0), np.array([0, 0, 1, 0, 0, 0]))])
    object_outcomes, box_outcomes, _ = accuracy.classify_errors(samples, predictions)
    assert object_outcomes.tolist() == ["detected", "misclassified", "mislocalized", "missed", ""]
    assert box_outcomes.tolist() == ["correct", "duplicate", "misclassified", "mislocalized", "background", ""]


@pytest.mark.parametrize(("name", "expected"), [("beagle", 0), ("hound", 1), ("basset", 2), ("dog", 3), ("cat", 3)])
def test_wordnet_distance_counts_edges_up_to_three(name, expected):
    wnid_of = get_default_classes()
    assert accuracy.compute_wordnet_distance(wnid_of["beagle"], wnid_of[name]) == expected


def test_main_prints_a_table_for_every_part(data_directory, capsys, monkeypatch):
    monkeypatch.setattr(accuracy, "create_detr_predictor", lambda context: context.predict)  # Avoids a large download.
    images = {category: pixels[:64, :64] for category, pixels in accuracy.generate_background_images()}
    monkeypatch.setattr(accuracy, "generate_background_images", images.items)
    accuracy.main([str(data_directory), "--count", "1", "--parts", *accuracy.PARTS])
    output = capsys.readouterr().out
    for row in ("Predicted labels", "Pasted", "The exact label", "Noise", "accurate=True"):
        assert f"| {row}" in output

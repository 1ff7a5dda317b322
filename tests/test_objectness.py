import numpy as np


def test_predict_with_only_objects_class_scores_by_objectness(detector, sample_images):
    classified = detector.predict(sample_images / "coffee.png", image_size=256)
    detector.set_classes("objects")
    detections = detector.predict(sample_images / "coffee.png", image_size=256)
    assert detector.classes == ["object"] == list(set(detections.class_name))
    np.testing.assert_allclose(detections.confidence, detections.objectness, atol=1e-4)
    assert len(detections) >= len(classified) > 0
    assert set(detections.superclass_id) == {-1}


def test_predict_with_objects_and_cat_labels_everything_else_as_object(detector, sample_images):
    detector.set_classes(["cat", "objects"])
    names = detector.predict(sample_images / "chelsea.png", image_size=256).class_name.tolist()
    assert (names[0], names.count("cat")) == ("cat", 1)
    assert set(detector.predict(sample_images / "coffee.png", image_size=256).class_name) == {"object"}

"""The optional per-box fields of Detections."""

import numpy as np
import pytest

from tests.detection_factories import create_detections

NAMES = ("cat", "dog", "cow")


@pytest.mark.parametrize("index", [1, slice(1, None), [2, 0], np.array([True, False, True]), slice(0)])
def test_indexing_and_to_supervision_keep_optional_fields(index):
    tracker_ids, embeddings = np.array([7, 8, 9]), np.arange(12, dtype=np.float32).reshape(3, 4)
    selected = create_detections(NAMES, tracker_id=tracker_ids, embeddings=embeddings)[index]
    rows, converted = np.atleast_1d(np.arange(3)[index]), selected.to_supervision()
    assert selected.tracker_id.tolist() == converted.tracker_id.tolist() == tracker_ids[rows].tolist()
    assert selected.embeddings.tolist() == converted.data["embeddings"].tolist() == embeddings[rows].tolist()


def test_optional_fields_default_to_none():
    selected = create_detections(NAMES)[1:]
    assert selected.tracker_id is selected.embeddings is selected.to_supervision().tracker_id is None
    assert "embeddings" not in selected.to_supervision().data


@pytest.mark.parametrize("name", ["tracker_id", "embeddings"])
def test_optional_field_with_wrong_row_count_raises(name):
    with pytest.raises(ValueError, match=f"{name} must .* 3 boxes, got 2"):
        create_detections(NAMES, **{name: np.zeros(2)})

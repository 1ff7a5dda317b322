"""Queries, against ``predict`` and against exhaustive scoring."""

import copy
import json
import os
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rfcn3000 import ObjectIndex, cli, inference
from rfcn3000.data.video_io import read_frames
from rfcn3000.object_index import queries, ranking
from rfcn3000.object_index.storage import read_index_file
from rfcn3000.superclasses.mapping import SuperclassAssignment
from rfcn3000.training.transfer import replace_classes

MIN_SCORE, TOLERANCE = 0.02, 0.02
# A leaf, one with hyponyms, a broad class, two that only the backbone has, and the class-agnostic name.
NAMES = ["person", "cat", "cup", "animal", "vehicle", "fern", "n02123045", "objects"]


@pytest.fixture(scope="module")
def built_path(_pretrained_detector, shared_library, tmp_path_factory):
    path = tmp_path_factory.mktemp("index") / "library.h5"
    _pretrained_detector.build_index(shared_library, path, min_objectness=MIN_SCORE)
    return path


@pytest.fixture(scope="module")
def index(built_path, _pretrained_detector):
    return ObjectIndex(built_path, _pretrained_detector)


def stream_library(detector, library, **options):
    """Run the detector on the images and frames that an index has."""
    for path in sorted(library.rglob("*.png")):
        yield str(path.resolve()), None, detector.predict(path, **options)
    for frame in read_frames(path := str((library / "clip.mp4").resolve()), 30):
        yield path, frame.frame, detector.predict(frame.image, **options)


def assert_search_matches_predict(index, detector, library, classes):
    """Each side's boxes that clear the threshold by the tolerance must be on the other side."""
    hits = index.search(classes, limit=None, confidence=MIN_SCORE)
    actual = {(hit.source, hit.frame, hit.class_name, *np.round(hit.xyxy, 1)): hit.confidence for hit in hits}
    expected = {
        (source, frame, box["class_name"], *np.round(box["xyxy"], 1)): box["confidence"]
        for source, frame, detections in stream_library(detector, library, confidence=MIN_SCORE, classes=classes)
        for box in detections.to_dicts()
    }
    assert expected
    assert [hit.confidence for hit in hits] == sorted(actual.values(), reverse=True)
    for key in actual | expected:
        assert actual.get(key, MIN_SCORE) == pytest.approx(expected.get(key, MIN_SCORE), abs=TOLERANCE), key


@pytest.mark.parametrize("classes", ["animal", ["person", "cup", "cat", "vehicle", "fern"]])
def test_search_by_name_matches_predict(index, detector, shared_library, classes):
    assert_search_matches_predict(index, detector, shared_library, classes)


def test_search_finds_class_added_after_indexing(built_path, detector, shared_library):
    index = ObjectIndex(built_path, extended := copy.copy(detector))
    extended.add_class("my pet", shared_library / "cat.png")
    assert_search_matches_predict(index, extended, shared_library, ["my pet", "animal"])
    assert index.count_objects(confidence=MIN_SCORE)["my pet"] >= 1


def test_search_with_retained_heads_and_several_superclasses_matches_predict(detector, shared_library, index_path):
    other, names = copy.copy(detector), ["cat", "cup", "motorcycle", "dog"]
    other._model = replace_classes(
        detector.model, names, [None] * 4, SuperclassAssignment([0, 1, 2, 0], "given"), image_size=64
    )
    other.build_index(shared_library, index_path, min_objectness=MIN_SCORE)
    index = ObjectIndex(index_path, other)
    for classes in (names, "person"):  # Each set of heads runs at its own image size.
        assert_search_matches_predict(index, other, shared_library, classes)
    [hit] = index.search(like=shared_library / "cat.png", limit=1)
    assert hit.source.endswith("cat.png") or hit.frame == 60


def test_search_across_two_sets_of_heads_matches_predict(detector, shared_library, index_path):
    other = copy.copy(detector)
    other.reset_classes(["cat", "cup"])
    other.build_index(shared_library, index_path, min_objectness=MIN_SCORE)
    index = ObjectIndex(index_path, other)
    assert_search_matches_predict(index, other, shared_library, ["cat", "animal", "person"])
    assert (
        index.count_objects(["cat", "animal"], MIN_SCORE)["animal"] < index.count_objects("animal", MIN_SCORE)["animal"]
    )


def test_search_leaves_model_trainable_and_notices_training(detector, shared_library, index_path):
    other = copy.copy(detector)
    other.reset_classes(["cat", "cup"])
    other.build_index(shared_library / "cat.png", index_path, min_objectness=0)
    other.set_classes(["cup", "cat"])
    index = ObjectIndex(index_path, other)
    assert index.count_objects(confidence=0)
    losses = other.model.compute_losses([torch.rand(3, 64, 64)], [{"boxes": [[2, 2, 50, 50]], "labels": [0]}])
    sum(losses.values()).backward()
    torch.optim.SGD(other.model.heads.parameters(), lr=0.01).step()
    with pytest.raises(ValueError, match="another model"):
        index.search("cat")


def test_counts_match_search_and_follow_active_classes(index, detector):
    def count_hits(names):
        return Counter(hit.class_name for hit in index.search(names, limit=None, confidence=0.1))

    counts = index.count_objects(confidence=0.1)
    assert counts == count_hits(detector.classes[::-1])  # In another order, the stored labels are not used.
    assert list(counts.values()) == sorted(counts.values(), reverse=True)
    assert counts.total() >= 4
    detector.set_classes(["animal", "vehicle"])
    assert index.count_objects(confidence=0.1) == count_hits(["animal", "vehicle"])


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=3, unique=True),
    st.integers(1, 12),
    st.sampled_from([0, 0.001, 0.1]),
    st.sampled_from([None, 1, 2]),
)
def test_pruned_search_equals_exhaustive_search(index, names, limit, confidence, max_per_file):
    file_counts, expected = Counter(), []
    for hit in index.search(names, limit=None, confidence=0):
        file_counts[hit.source] += 1
        if hit.confidence >= confidence and file_counts[hit.source] <= (max_per_file or len(index)):
            expected.append(hit)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_FIRST_CANDIDATE_COUNT", 1)
        actual = index.search(names, limit=limit, confidence=confidence, max_per_file=max_per_file)
    assert [hit.xyxy for hit in actual] == [hit.xyxy for hit in expected[:limit]]


@pytest.mark.parametrize("name", NAMES)
@torch.inference_mode()
def test_query_equals_class_scorer_and_stays_below_its_bound(built_path, detector, name):
    model, objects = detector.model, read_index_file(built_path).objects
    scorer = inference.get_scorer(model, name)
    embeddings = torch.tensor(objects["embedding"] * objects["scale"][:, None], device=model.device)
    logits = model.heads.fine_grained.classifier(embeddings)
    expected = objects["objectness"] * scorer(logits.softmax(1), embeddings, logits)[:, 0].cpu().numpy()
    query = queries.create_class_query(model, 0, scorer, objects)
    actual, _ = query.compute_scores(np.arange(len(expected)))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert (actual <= query.compute_upper_bounds(0)).all()


def test_search_by_example_ranks_the_same_object_first(index, sample_images):
    [cup] = index.search("cup", limit=1)
    first, second = index.search(like=cup.source, box=cup.xyxy, limit=2, confidence=0)
    assert (first.source, first.xyxy) == (cup.source, cup.xyxy)
    assert first.confidence > 0.99 > second.confidence
    crop = Image.open(sample_images / "chelsea.png").crop((20, 0, 400, 280)).reduce(4).transpose(0)
    hits = index.search(like=crop, limit=2, max_per_file=1)
    assert {(os.path.basename(hit.source), hit.frame, hit.time and round(hit.time, 3)) for hit in hits} == {
        ("cat.png", None, None),
        ("clip.mp4", 60, 6),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either name"),
        ({"name": "dog", "like": "cat.png"}, "either name"),
        ({"name": "dog", "box": [0, 0, 9, 9]}, "needs like"),
        ({"name": "dogg xyz"}, "dogg xyz"),
        ({"name": "dog", "limit": 0}, "limit must"),
        ({"name": "dog", "confidence": 25}, "confidence must"),
        ({"like": Image.new("RGB", (40, 40)), "box": [0.1, 0.1, 0.9, 0.9]}, "40 x 40 pixels"),
        ({"like": Image.new("RGB", (40, 40)), "box": [[0, 0, 9, 9]] * 2}, "must be one"),
    ],
)
def test_invalid_query_raises(index, options, message):
    with pytest.raises(ValueError, match=message):
        index.search(**options)


def test_contact_sheet_shows_each_hit_from_its_frame_and_grays_changed_files(detector, library, index_path):
    def read_center(sheet, column):
        return np.asarray(sheet.crop((42 + 118 * column, 52, 82 + 118 * column, 72)), float)

    detector.build_index([library / "cat.png", library / "clip.mp4"], index_path)
    index = ObjectIndex(index_path, detector)
    [hit] = index.search("objects", limit=1)
    locations = [("cat.png", None), ("clip.mp4", 60), ("clip.mp4", 0)]
    hits = [replace(hit, source=str(library / name), frame=frame, xyxy=(0, 0, 96, 64)) for name, frame in locations]
    cat, cat_frame, other_frame = (read_center(index.draw_contact_sheet(hits), column) for column in range(3))
    assert np.abs(cat - cat_frame).mean() < 10 < np.abs(cat - other_frame).mean()
    shutil.copy(library / "astronaut.png", library / "cat.png")
    with pytest.warns(UserWarning, match="changed since"):
        assert (read_center(index.draw_contact_sheet(hits), 0) == 211).all()
    assert index.draw_contact_sheet([]).height > 0


def test_commands_index_search_count_and_draw(detector, library, index_path, tmp_path, monkeypatch, capsys):
    def run(*arguments, status=0):
        assert cli.main(list(map(str, arguments))) == status
        return capsys.readouterr()

    for command in (cli.index, cli.search):
        monkeypatch.setattr(command, "load_detector", lambda _: detector)
    (library / "cat.png").rename(library / "cat\x1b[2J.png")
    (library / "clip.mp4").write_text("not a video")
    output, errors = run("index", library, "-o", index_path, status=1)
    assert output == "Files: 3 indexed, 0 unchanged, 1 unreadable, 0 removed.\n"
    assert "clip.mp4" in errors

    sheet_path, index = tmp_path / "sheet.png", ObjectIndex(index_path, detector)
    assert run("search", index_path, "cat", "--limit", 1, "--sheet", sheet_path).out.endswith("cat\\x1b[2J.png\n")
    assert Image.open(sheet_path).tobytes() == index.draw_contact_sheet(index.search("cat", limit=1)).tobytes()
    assert "--overwrite" in run("search", index_path, "cat", "--sheet", sheet_path, status=1).err
    output = run("search", index_path, "--like", library / "astronaut.png", "--box", "9,0,70,64", "--json").out
    assert json.loads(output.splitlines()[0])["source"] == str(library / "astronaut.png")
    rows = map(json.loads, run("search", index_path, "cat, person", "--count", "--json").out.splitlines())
    assert {row["class_name"]: row["count"] for row in rows} == index.count_objects(["cat", "person"])
    assert "lower --confidence" in run("search", index_path, "zebra").err
    assert "either" in run("search", index_path, status=1).err
    assert "rfcn3000 index" in run("search", tmp_path / "missing.h5", "cat", status=1).err

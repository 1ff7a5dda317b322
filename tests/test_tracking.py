"""Association, class voting and counting, and the outputs and command that use them."""

import csv
import json
import re
import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from trackers import load_mot_file

from rfcn3000 import ObjectCounter, outputs
from rfcn3000.cli import detect, main
from rfcn3000.cli import track as track_command
from rfcn3000.data.video_io import read_frames
from rfcn3000.tracking import ObjectTracker, TrackingConfig
from tests.detection_factories import create_detections
from tests.stream_server import SECRETS, run_server

NAMES = ["car", "suitcase", "backpack", "bag", "dog", "beagle", "poodle", "person"]
IMAGE_SIZE = 160


@pytest.fixture(scope="module")
def scorer(_pretrained_detector):
    _pretrained_detector.set_classes(NAMES)
    scorer = _pretrained_detector.model.class_scorer
    _pretrained_detector.set_classes(None)
    return scorer


def create_frame(index, objects, fps=10, source="a.mp4"):
    """Create the detections of a frame from (name, x) or (name, x, confidence) for each object."""
    names, lefts, scores = ([(*entry, 0.5)[column] for entry in objects] for column in range(3))
    return replace(
        create_detections(names, source, frame=index, time=index / fps, fps=fps),
        xyxy=np.float32([[x, 10, x + 40, 50] for x in lefts]).reshape(-1, 4),
        confidence=np.float32(scores),
        class_id=np.int64([NAMES.index(name) for name in names]),
        runner_up_id=np.full((len(names), 2), -1),
    )


def track_objects(scorer, frames, fps=10, **options):
    tracker = ObjectTracker(scorer, TrackingConfig(**options))
    return [tracker.update(create_frame(index, objects, fps)) for index, objects in enumerate(frames)]


def list_ids(results):
    return [detections.tracker_id.tolist() for detections in results]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["suitcase", "backpack", "bag", "suitcase", "backpack", "bag", "suitcase"], "bag"),
        (["beagle", "poodle", "dog", "beagle", "poodle"], "dog"),
        (["beagle", "dog", "beagle", "beagle", "poodle"], "beagle"),
        (["car", "car", "car", "suitcase", "person"], "car"),
        (["beagle", "car", "beagle", "suitcase", "person"], "beagle"),  # No class has a majority.
    ],
)
def test_track_takes_most_specific_class_with_majority(scorer, names, expected):
    results = track_objects(scorer, [[(name, 3 * index)] for index, name in enumerate(names)])
    assert list_ids(results) == [[1]] * len(names)
    assert (results[-1].class_name.tolist(), results[-1].class_id.tolist()) == ([expected], [NAMES.index(expected)])
    assert ObjectCounter(results).counts == {expected: 1}


def test_votes_are_weighted_by_confidence_and_give_mean_scores(scorer):
    *_, last = track_objects(scorer, [[("beagle", 0, 0.9)], [("dog", 0, 0.3)], [("car", 0, 0.3)]])
    [box] = last.to_dicts()
    assert (box["class_name"], box["confidence"], box["tracker_id"]) == ("beagle", pytest.approx(0.3), 1)
    assert box["runner_ups"] == [{"class_id": 0, "class_name": "car", "confidence": pytest.approx(0.1)}]


@given(
    st.lists(st.lists(st.tuples(st.sampled_from(NAMES), st.integers(0, 200), st.floats(0, 1)), max_size=4), max_size=9)
)
def test_results_are_consistent_for_any_boxes(scorer, frames):
    results, name_by_id = track_objects(scorer, frames, fps=2, min_frames=2), {}
    for objects, detections in zip(frames, results, strict=True):
        assert len(set(detections.tracker_id)) == len(detections)
        assert set(detections.xyxy[:, 0]) <= {x for _, x, _ in objects}
        assert (np.diff(detections.confidence) <= 0).all()
        assert detections.class_name.tolist() == [NAMES[label] for label in detections.class_id]
        name_by_id.update(zip(detections.tracker_id.tolist(), detections.class_name.tolist(), strict=True))
    names = list(name_by_id.values())
    assert sorted(name_by_id) == list(range(1, len(names) + 1))
    assert ObjectCounter(results).counts == {name: names.count(name) for name in names}


def test_ids_follow_objects_whose_order_changes(scorer):
    frames = [[("car", 9 * n), ("dog", 500 - 9 * n)][:: (-1) ** n] for n in range(12)]
    pairs = {(box["tracker_id"], box["class_name"]) for d in track_objects(scorer, frames) for box in d.to_dicts()}
    assert pairs == {(1, "car"), (2, "dog")}


@pytest.mark.parametrize(
    ("min_frames", "expected"), [(2, [[], [], [1], [1], []]), (3, [[], [], [], [1], []]), (4, [[]] * 5)]
)
def test_object_needs_min_frames_to_get_id(scorer, min_frames, expected):
    assert list_ids(track_objects(scorer, [[], *[[("car", 0)]] * 3, []], min_frames=min_frames)) == expected


@pytest.mark.parametrize(
    ("names", "lost_timeout", "expected"),
    [
        (["poodle"] * 3, 2, [[1], [1], [1]]),
        (["poodle"] * 3, 0.5, [[], [], [2]]),
        (["car"] * 3, 2, [[], [], [2]]),
        (["car", "beagle", "car"], 2, [[], [1], [1]]),
    ],
)
def test_lost_track_is_resumed_only_within_timeout_and_by_related_class(scorer, names, lost_timeout, expected):
    frames = [[("beagle", 0)]] * 3 + [[]] * 10 + [[(name, 0)] for name in names]
    assert list_ids(track_objects(scorer, frames, lost_timeout=lost_timeout))[-3:] == expected


def test_tracks_survive_frame_interval_above_lost_timeout(scorer):
    assert list_ids(track_objects(scorer, [[("car", 0)]] * 4, fps=0.1)) == [[1]] * 4


def test_each_video_starts_new_tracks_with_new_ids(scorer):
    tracker = ObjectTracker(scorer, TrackingConfig())
    frames = [create_frame(index, [("car", 0)], source=source) for source in "aab" for index in range(2)]
    assert list_ids(map(tracker.update, frames)) == [[1], [1], [2], [2], [3], [3]]


def test_counter_rejects_untracked_detections():
    with pytest.raises(ValueError, match=r"results of track\(\)"):
        ObjectCounter([create_detections()])


def test_writers_include_ids(scorer, tmp_path):
    results = track_objects(scorer, [[("car", 0), ("dog", 55)], [], [("dog", 57)]])
    for writer in (outputs.CsvWriter(tmp_path / "a.csv"), outputs.MotWriter(tmp_path / "a.txt")):
        writer.write_all(results)
    rows = csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert [(row["frame"], row["tracker_id"]) for row in rows] == [("0", "1"), ("0", "2"), ("2", "2")]
    assert (tmp_path / "a.txt").read_text().splitlines()[-1] == "3,2,58.00,11.00,40.00,40.00,0.5000,-1,-1,-1"
    assert {frame: data.ids.tolist() for frame, data in load_mot_file(tmp_path / "a.txt").items()} == {
        1: [1, 2],
        3: [2],
    }
    assert [line.split()[:2] for line in repr(results[-1]).splitlines()] == [["id", "class"], ["2", "dog"]]
    assert results[-1].plot() != replace(results[-1], tracker_id=np.array([7])).plot()


def test_writers_reject_results_that_would_lose_or_mix_ids(scorer, tmp_path):
    [tracked], untracked = track_objects(scorer, [[("car", 0)]]), create_detections()
    with pytest.raises(ValueError, match="no tracker_id column"):
        outputs.CsvWriter(tmp_path / "a.csv").write_all([untracked, tracked])
    with pytest.raises(ValueError, match=r"results of track\(\)"):
        outputs.MotWriter(tmp_path / "a.txt").write_all([untracked])
    with pytest.raises(ValueError, match="one video"):
        outputs.MotWriter(tmp_path / "b.txt").write_all([tracked, replace(tracked, source="b.mp4", frame=1)])


@pytest.fixture(scope="module")
def cat_frames(sample_images):
    """Six frames in which a cat moves to the right."""
    cat = Image.open(sample_images / "chelsea.png").reduce(3)
    return [cat.crop((-5 * index, 0, 190 - 5 * index, 100)) for index in range(6)]


@pytest.fixture
def pet_detector(detector, monkeypatch):
    """The session's detector with two classes. The commands reuse it."""
    detector.set_classes(["dog", "cat"])
    for module in (detect, track_command):
        monkeypatch.setattr(module, "load_detector_with_classes", lambda _: detector)
    return detector


def test_track_passes_stream_options_and_numbers_frames(pet_detector, cat_frames):
    results = list(pet_detector.track(iter(cat_frames), frame_stride=2, max_detections=1, image_size=IMAGE_SIZE))
    assert [(d.frame, *d.tracker_id, *d.class_name) for d in results] == [(n, 1, "cat") for n in (0, 2, 4)]


def test_track_votes_among_classes_of_one_call(pet_detector, cat_frames):
    results = pet_detector.track(cat_frames[:2], classes=iter(["cat"]), embeddings=True, image_size=IMAGE_SIZE)
    *_, last = results
    assert (last.class_name[0], last.class_id[0], last.tracker_id[0]) == ("cat", 0, 1)
    assert len(last.embeddings) == len(last)


def test_track_raises_when_classes_change(pet_detector, cat_frames):
    results = pet_detector.track(cat_frames, image_size=IMAGE_SIZE)
    next(results)
    pet_detector.set_classes(["cat"])
    with pytest.raises(ValueError, match="classes changed"):
        next(results)


@pytest.mark.parametrize("options", [{"min_frames": 1}, {"lost_timeout": 0}, {"frame_stride": 0}, {"confidence": 2}])
def test_track_rejects_invalid_option_before_iteration(pet_detector, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pet_detector.track([], **options)


def test_track_error_names_missing_extra(pet_detector, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackers", None)
    with pytest.raises(ValueError, match=r'pip install "rfcn3000\[track\]"'):
        pet_detector.track([])


def test_numbered_images_are_drawn_as_images(pet_detector, tmp_path):
    images = [Image.new("RGB", size) for size in ((32, 32), (40, 20))]
    outputs.DrawingWriter(tmp_path).write_all(pet_detector.stream(images, image_size=32))
    assert {path.name for path in tmp_path.iterdir()} == {"image.jpg", "image-2.jpg"}


def run_command(command_line):
    return main([*command_line.split(), "--image-size", str(IMAGE_SIZE), "--max-detections", "1"])


@pytest.mark.usefixtures("pet_detector")
def test_command_writes_video_csv_and_mot_and_prints_counts(cat_frames, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    outputs.VideoWriter("clip.mp4").write_all(create_detections([], image=frame) for frame in cat_frames)
    assert run_command("track clip.mp4 --frame-stride 2 -o drawn --csv a.csv --mot a.txt") == 0
    assert capsys.readouterr().out == "Distinct objects in 3 frames: 1\n      1  cat\n"
    assert [frame.time for frame in read_frames("drawn/clip.mp4")] == pytest.approx([0, 0.08, 0.16])
    assert [line[:3] for line in Path("a.txt").read_text().splitlines()] == ["1,1", "3,1", "5,1"]
    assert [line.split(",")[-1] for line in Path("a.csv").read_text().splitlines()] == ['"tracker_id"', *"111"]


@pytest.mark.usefixtures("pet_detector")
def test_command_tracks_image_files_in_numeric_order(cat_frames, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number, frame in zip((8, 9, 10), cat_frames, strict=False):
        frame.save(f"{number}.png")
    assert run_command("track 10.png 8.png 9.png --json") == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    actual = [(line["source"], line["frame"], line["detections"][0]["tracker_id"], line["counts"]) for line in lines]
    assert actual == [(f"{8 + index}.png", index, 1, {"cat": 1}) for index in range(3)]


@pytest.mark.parametrize("command", ["detect", "track"])
@pytest.mark.usefixtures("pet_detector")
def test_command_on_stream_url_leaks_no_credentials(command, tmp_path, monkeypatch, capsys):
    def respond(connection):
        if connection.index == 0:
            connection.start_mjpeg_stream()
            connection.send_jpegs(range(5))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = (
        "--json --confidence 0 --reconnect-timeout 0.1 -o drawn --csv a.csv --coco a.json --crops crops --yolo yolo"
    )
    with run_server(respond) as url:
        assert run_command(f"{command} {url} {options}") == 1
    stdout, stderr = capsys.readouterr()
    source = json.loads(stdout.splitlines()[0])["source"]
    assert f"Cannot read {source}: " in stderr
    assert source in Path("a.csv").read_text()
    assert [path.name for path in Path("drawn").iterdir()] == [f"127.0.0.1_{source.split(':')[-1]}.mp4"]
    contents = [path.read_text("latin-1") for path in Path().rglob("*.*") if path.is_file()]
    assert not re.search("|".join(SECRETS), "".join([stdout, stderr, *contents, *map(str, Path().rglob("*"))]))


@pytest.mark.usefixtures("pet_detector")
def test_command_creates_no_output_if_first_connection_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with run_server(lambda _: None) as url:
        assert main(["track", url, "--csv", str(tmp_path / "a.csv")]) == 1
    assert not list(tmp_path.iterdir())


def test_number_is_camera_index_unless_it_is_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("1").touch()
    assert (detect.find_sources(["0"]), detect.find_sources(["1"])) == (0, [Path("1")])
    with pytest.raises(ValueError, match="only source"):
        detect.find_sources(["0", "1"])


def test_command_rejects_mot_file_for_several_videos(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("a.mp4", "b.mp4"):
        Path(name).touch()
    assert run_command("track a.mp4 b.mp4 --mot a.txt") == 1
    assert "--mot holds one video" in capsys.readouterr().err


def test_example_counts_two_flowers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    runpy.run_path(str(Path(__file__).parents[1] / "examples/track.py"), run_name="__main__")
    assert "{'flower': 2}" in capsys.readouterr().out

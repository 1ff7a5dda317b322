"""Outputs stay valid after a signal, an interrupt or a full disk."""

import csv
import itertools
import json
import os
import resource
import signal
import sys
from contextlib import contextmanager, suppress

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from rfcn3000 import outputs
from rfcn3000.data.image_io import read_image
from rfcn3000.data.splits import read_dataset
from rfcn3000.data.video_io import read_frames
from tests.detection_factories import create_detections


def read_json_lines_names(path):
    text = path.read_text()
    assert not text or text.endswith("\n")
    return [json.loads(line)["detections"][0]["class_name"] for line in text.splitlines()]


def read_yolo_names(path):
    if not any(path.glob("images/[!.]*")):
        return []
    dataset = read_dataset(path)
    assert all(read_image(sample.path).size == (64, 48) for sample in dataset.samples)
    return [dataset.classes[sample.labels[0]] for sample in dataset.samples]


def read_csv_names(path):
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert path.read_bytes().endswith(b"\r\n")
    assert all(row["y2"] == "30.0" for row in rows)
    return [row["class_name"] for row in rows]


def read_crop_names(path):
    return [crop.parent.name for crop in sorted(path.glob("*/*.jpg")) if read_image(crop).size == (30, 10)]


def read_video_names(path):
    """Each frame's class number is its brightness in the bottom right corner."""
    frames = list(read_frames(str(path)))
    assert frames
    assert [frame.time for frame in frames] == pytest.approx(np.arange(len(frames)) / 10)
    return [f"c{round(frame.image.getpixel((60, 44))[0] / 20):02}" for frame in frames]


# For each output name, the writer and a function that validates the output and returns each result's class name.
OUTPUTS = {
    "a.jsonl": (outputs.JsonLinesWriter, read_json_lines_names),
    "a.csv": (outputs.CsvWriter, read_csv_names),
    "a.json": (outputs.CocoWriter, lambda path: [entry["category_name"] for entry in json.loads(path.read_text())]),
    "yolo": (outputs.YoloWriter, read_yolo_names),
    "crops": (outputs.CropWriter, read_crop_names),
    **dict.fromkeys(["a.mp4", "a.mov", "a.mkv"], (outputs.VideoWriter, read_video_names)),
}
NAMES = [f"c{index:02}" for index in range(6)]


def create_numbered_frames():
    for index, name in enumerate(NAMES):
        image = Image.new("RGB", (64, 48), (20 * index,) * 3)
        yield create_detections([name], "a.mp4", image, frame=index, time=index / 10, fps=10)


def count_valid_results(path):
    """Check that an output is absent or holds the first results, and return their number."""
    names = OUTPUTS[path.name][1](path) if path.exists() else []
    assert names == NAMES[: len(names)]
    return len(names)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", OUTPUTS)
def test_writer_leaves_valid_output_after_sigterm(tmp_path, name):
    if (process_id := os.fork()) == 0:
        try:
            writer = OUTPUTS[name][0](tmp_path / name)
            for detections in create_numbered_frames():
                writer.write(detections)
            signal.raise_signal(signal.SIGTERM)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGTERM
    assert count_valid_results(tmp_path / name) == len(NAMES) - 2 * (OUTPUTS[name][0] is outputs.VideoWriter)


@pytest.mark.parametrize("name", OUTPUTS)
def test_writer_leaves_valid_output_when_disk_is_full(tmp_path, name):
    for byte_count in np.geomspace(8, 6000, 24).astype(int).tolist():
        path, message = tmp_path / str(byte_count) / name, ""
        try:
            with limit_file_size(byte_count):
                OUTPUTS[name][0](path).write_all(create_numbered_frames())
        except OSError as error:
            message = str(error)
        assert ("Not enough disk space" in message) == (count_valid_results(path) < len(NAMES))
        assert not list(path.parent.rglob("*.partial"))
        assert len(list(path.glob("labels/*"))) == len(list(path.glob("images/*")))
    assert not message


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:The annotations in")
@pytest.mark.parametrize("name", OUTPUTS)
@settings(max_examples=25)
@given(event_index=st.integers(0, 500))
def test_writer_leaves_valid_output_after_interrupt_at_any_line(tmp_path_factory, name, event_index):
    path, event_indices = tmp_path_factory.mktemp("interrupt") / name, itertools.count()

    def interrupt(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith(("rfcn3000.outputs", "rfcn3000.utils.file_io")):
            return None
        if event == "line" and next(event_indices) == event_index:
            raise KeyboardInterrupt
        return interrupt

    writer, previous_trace, written_count = OUTPUTS[name][0](path), sys.gettrace(), 0
    sys.settrace(interrupt)
    try:
        with suppress(KeyboardInterrupt), writer:
            for detections in create_numbered_frames():
                writer.write(detections)
                written_count += 1
    finally:
        sys.settrace(previous_trace)
    assert count_valid_results(path) >= written_count - 2 * isinstance(writer, outputs.VideoWriter)


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_video_writer_closes_to_regular_file(tmp_path, name):
    outputs.VideoWriter(tmp_path / name).write_all(create_numbered_frames())
    with av.open(tmp_path / name) as container:
        assert container.duration == 600_000
    assert b"moof" not in (tmp_path / name).read_bytes()

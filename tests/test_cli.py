import gc
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest
import yaml
from PIL import Image

from rfcn3000.cli import detect, main
from rfcn3000.data.splits import read_dataset
from rfcn3000.data.video_io import read_frames
from rfcn3000.outputs import VideoWriter


def test_detect_with_classes_prints_table(sample_images, capsys):
    assert main(["detect", str(sample_images / "chelsea.png"), "--classes", "dog, cat"]) == 0
    assert capsys.readouterr().out.splitlines()[2].startswith("cat ")


def test_detect_with_corrupt_file_continues_and_overwrites_no_input(sample_images, tmp_path, capsys):
    (tmp_path / "more").mkdir()
    for name in ("cat.jpg", "more/cat.jpg"):
        Image.open(sample_images / "chelsea.png").save(tmp_path / name)
    (tmp_path / "bad.jpg").write_text("not an image")
    original_bytes = (tmp_path / "cat.jpg").read_bytes()

    assert main(["detect", str(tmp_path), "--json", "--classes", "voc", "--output", str(tmp_path)]) == 1
    stdout, stderr = capsys.readouterr()
    results = [json.loads(line) for line in stdout.splitlines()]
    assert "bad.jpg" in stderr
    assert [result["detections"][0]["class_name"] for result in results] == ["cat", "cat"]
    assert [result["drawn"] for result in results] == [str(tmp_path / f"cat-{n}.jpg") for n in (2, 3)]
    assert (tmp_path / "cat.jpg").read_bytes() == original_bytes


def test_detect_with_all_output_options_writes_every_format(sample_images, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("listed.png", "unlisted.png"):
        shutil.copy(sample_images / "chelsea.png", name)
    coco_ids = {"images": [{"id": "a", "file_name": "listed.png"}], "categories": [{"id": 17, "name": "cat"}]}
    Path("ids.json").write_text(json.dumps(coco_ids))
    output_options = "--crops crops --yolo yolo --csv a.csv --coco a.json --coco-ids ids.json"
    assert main(f"detect . -q --classes dog,cat --image-size 160 --precision float32 {output_options}".split()) == 1
    stdout, stderr = capsys.readouterr()
    (error_line,) = stderr.splitlines()
    assert stdout == ""
    assert error_line.startswith("rfcn3000: ")
    assert "ids.json" in error_line
    assert "unlisted.png" in error_line
    dataset = read_dataset("yolo")
    assert (dataset.classes, dataset.samples.labels.tolist()) == (["dog", "cat"], [1, 1])
    assert sorted(os.listdir("crops/cat")) == ["listed.jpg", "unlisted.jpg"]
    assert Path("a.csv").read_text("utf-8").count('"cat"') == 2
    assert [(box["image_id"], box["category_id"]) for box in json.loads(Path("a.json").read_text())] == [("a", 17)]


def test_detect_on_video_writes_annotated_video_and_yolo_names_of_detected_classes(
    detector, sample_images, tmp_path, capsys
):
    empty_detections = detector.predict(Image.open(sample_images / "chelsea.png").reduce(3), max_detections=0)
    VideoWriter(tmp_path / "clip.mp4", fps=4).write_all([empty_detections] * 2)
    assert main(["detect", f"{tmp_path}/clip.mp4", "--json", "-o", str(tmp_path), "--yolo", f"{tmp_path}/yolo"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["frame"], line["time"]) for line in lines] == [(0, 0), (1, 0.25)]
    assert lines[0]["drawn"] == str(tmp_path / "clip-2.mp4")
    assert [frame.time for frame in read_frames(lines[0]["drawn"])] == [0, 0.25]
    names = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"]
    assert set(names.values()) == {box["class_name"] for line in lines for box in line["detections"]} != set()


def test_detect_with_ascii_stdout_escapes_file_names(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / os.fsdecode("猫".encode() + b"\xe9.png"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["detect", str(tmp_path)]) == 0
    assert rb"\u732b\udce9.png" in sys.stdout.buffer.getvalue()


@pytest.fixture
def short_video(detector, tmp_path, monkeypatch):
    """A video of 4 frames. The command reuses the session's detector."""
    monkeypatch.setattr(detect, "load_detector_with_classes", lambda _: detector)
    VideoWriter(tmp_path / "clip.mp4").write_all([detector.predict(Image.new("RGB", (32, 32)), max_detections=0)] * 4)
    return str(tmp_path / "clip.mp4")


def test_detect_closes_outputs_on_sigterm_and_restores_handler(short_video, tmp_path, monkeypatch):
    def terminate_at_third_frame(detections, *_):
        assert callable(signal.getsignal(signal.SIGTERM))
        if detections.frame == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(detect, "_print_detections", terminate_at_third_frame)
    with pytest.raises(SystemExit, match="143"):
        main(["detect", short_video, "-o", f"{tmp_path}/drawn", "--yolo", f"{tmp_path}/yolo"])
    assert len(list(read_frames(f"{tmp_path}/drawn/clip.mp4"))) == len(read_dataset(tmp_path / "yolo").samples) == 3
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_detect_with_redirected_json_leaves_whole_lines_when_disk_is_full(short_video, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open(tmp_path / "a.jsonl", "w") as file, redirect_stdout(file):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(2.5 * (len(short_video) + 105)), limits[1]))
        try:
            exit_status = main(["detect", short_video, "--json", "--max-detections", "0"])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert exit_status == 1
    assert "Not enough disk space for standard output" in capsys.readouterr().err
    assert [json.loads(line)["frame"] for line in (tmp_path / "a.jsonl").read_text().splitlines()] == [0, 1]


@pytest.mark.parametrize("arguments", [["detect", "NAME.png"], ["check", "."], ["check", "NAME"], ["classes", "-NAME"]])
@pytest.mark.usefixtures("short_video")
def test_main_prints_terminal_escapes_as_text(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = "\x1b]0;title\x07\x9b2J"
    Image.new("RGB", (8, 8)).save(f"{name}.png")
    Path(f"{name}.txt").write_text("0 0.5 0.5 0.5 0.5")
    Path("classes.txt").write_text(name, encoding="utf-8")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with suppress(SystemExit):
        main([argument.replace("NAME", name) for argument in arguments])
    text = "".join(capsys.readouterr())
    assert r"\x1b]0;title\x07\x9b2J" in text
    assert not set(text) & set("\x1b\x07\x9b")


def test_evaluate_with_json_option_prints_metrics(sample_images, tmp_path, capsys):
    shutil.copy(sample_images / "chelsea.png", tmp_path)
    labels = {
        "images": [{"id": 1, "file_name": "chelsea.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 410, 300]}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    assert main(["evaluate", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ap50"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "expected_prefix"),
    [(["fire", "truck"], "n03345487  fire engine"), (["voc"], "n02691156  aeroplane"), ([], "n00007846  person")],
)
def test_classes_with_query_list_or_no_argument_prints_matches(arguments, expected_prefix, capsys):
    assert main(["classes", *arguments]) == 0
    assert capsys.readouterr().out.startswith(expected_prefix)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["classes", "girafe"], "Did you mean 'giraffe'"),
        (["detect", "missing.jpg"], "missing.jpg"),
        (["detect", ".", "--confidence", "25"], "25"),
        (["detect", "missing.mp4"], "missing.mp4"),
        (["detect", "file:///clip.mp4"], "file:///clip.mp4"),
        (["detect", ".", "--image-size", ","], "image_size"),
        (["detect", ".", "--csv", __file__], "test_cli.py"),
        (["detect", ".", "--coco-ids", "ids.json"], "--coco-ids"),
        (["evaluate", ".", "--device", "gpu"], "'gpu'"),
    ],
)
def test_main_with_invalid_argument_prints_one_error_line(arguments, expected_text, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_text in line


def test_detect_with_non_integer_image_size_exits_with_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["detect", ".", "--image-size", "400,large"])
    assert "comma-separated integers, got '400,large'" in capsys.readouterr().err


@pytest.mark.parametrize("is_gc_enabled", [True, False])
def test_main_after_failed_detector_load_restores_process_state(is_gc_enabled):
    def get_state():
        return gc.isenabled(), gc.get_freeze_count(), list(warnings.filters), warnings.showwarning

    (gc.enable if is_gc_enabled else gc.disable)()
    try:
        expected = get_state()
        assert main(["evaluate", ".", "--device", "gpu"]) == 1
        assert get_state() == expected
    finally:
        gc.enable()


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [["classes", "dog"], ["--help"], ["detect", "--help"]])
def test_help_and_classes_do_not_import_torch(arguments):
    code = "import atexit, sys, rfcn3000.cli; atexit.register(lambda: print('torch' in sys.modules))"
    assert run_python(f"{code}; rfcn3000.cli.main({arguments})").stdout.endswith("\nFalse\n")


def test_detect_offline_without_cached_backbone_prints_download_command(sample_images, tmp_path):
    code = f"import rfcn3000.cli; rfcn3000.cli.main(['detect', {str(sample_images / 'chelsea.png')!r}])"
    assert "hf download timm/convnext_tiny" in run_python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)).stderr

"""Packaging, the examples and the GPU script."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rfcn3000 import ops
from scripts import check_model, check_op

ROOT = Path(__file__).parents[1]


def run_python(*arguments, cwd, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.skipif(not (shutil.which("nvcc") and torch.version.cuda), reason="needs nvcc and a CUDA build of torch")
def test_cuda_library_is_built_and_loads():
    assert ops.is_compiled("cuda")


def test_sdist_installs_and_detects_without_compiler(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "*.so")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    no_compiler = {"CC": "false", "CXX": "false", "PATH": "", "CUDA_HOME": "none"}
    run_python("-m", "build", "--no-isolation", "--skip-dependency-check", "-o", tmp_path, cwd=source, **no_compiler)
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert {path.name for path in (site / "rfcn3000/ops/csrc").iterdir()} >= {"cpu.cpp", "cuda.cu", "bins.h"}
    result = run_python(ROOT / "examples/demo.py", cwd=tmp_path, PYTHONPATH=str(site), TMPDIR=str(tmp_path))
    assert result.stderr.count("slower reference") == 1
    assert "\ndahlia " in result.stdout


def run_example(name, directory, monkeypatch, capsys):
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "expected"),
    [("choose_classes.py", "\nflower "), ("add_class.py", "\nmy find "), ("search_library.py", "\nflower ")],
)
def test_example_prints_expected_class(name, expected, tmp_path, monkeypatch, capsys):
    assert expected in run_example(name, tmp_path, monkeypatch, capsys)


def test_fine_tuning_example_reaches_high_ap50(tmp_path, monkeypatch, capsys):
    output = run_example("fine_tune.py", tmp_path, monkeypatch, capsys)
    assert float(re.search(r"AP50 of (\d\.\d+)", output)[1]) > 0.8


def test_op_check_passes_on_cpu():
    check_op.check_values_and_gradients(torch.device("cpu"))


def test_model_check_rejects_shifted_boxes_and_cpu_device(detector, sample_images, monkeypatch):
    expected = detector.predict(sample_images / "chelsea.png", 0.01, image_size=128)
    check_model.assert_similar([expected], [expected])
    with pytest.raises(AssertionError):
        check_model.assert_similar([replace(expected, xyxy=expected.xyxy + 2)], [expected])
    monkeypatch.setattr(sys, "argv", ["check_model", "cpu"])
    with pytest.raises(SystemExit):
        check_model.main()


def test_importing_detector_loads_no_training_only_dependency():
    code = "import sys, rfcn3000.detector, scripts.check_training; print({'sklearn', 'matplotlib'} & set(sys.modules))"
    assert run_python("-c", code, cwd=ROOT).stdout == "set()\n"

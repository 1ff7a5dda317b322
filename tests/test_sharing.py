"""A detector inside a host program: its threads, its worker processes and its global state."""

import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

STAGES = ["import", "construct", "predict", "stream", "add_class"]
THREAD_COUNT = 2  # With 1, there is no OpenMP pool for a fork to break, and no worker pool in stream.


@pytest.fixture(scope="module")
def host_report(sample_images):
    """The observations of host_program.py, which runs once in a fresh process."""
    if sys.platform != "linux":
        pytest.skip("host_program.py needs fork and /proc")
    script, image_path = Path(__file__).with_name("host_program.py"), sample_images / "chelsea.png"
    result = subprocess.run(
        [sys.executable, script, image_path, str(THREAD_COUNT)],
        env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("stage", STAGES)
def test_global_state_after_each_stage_is_unchanged(host_report, stage):
    assert host_report[stage]["changed_settings"] == []


@pytest.mark.parametrize("stage", STAGES)
def test_thread_started_during_or_after_each_stage_has_host_thread_count(host_report, stage):
    assert host_report[stage]["new_thread_counts"] == [THREAD_COUNT]


@pytest.mark.parametrize("stage", STAGES)
def test_child_forked_after_each_stage_keeps_thread_count_and_runs_parallel_op(host_report, stage):
    assert host_report[stage]["child_thread_count"] == THREAD_COUNT


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The mmap threshold is glibc's")
@pytest.mark.parametrize("stage", STAGES)
def test_800_mb_freed_after_each_stage_returns_to_system(host_report, stage):
    assert host_report[stage]["retained_megabytes"] < 200


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_used_detector_in_worker_process_matches_parent(host_report, start_method):
    actual, expected = host_report[start_method], host_report["parent"]
    assert (actual["class_name"], actual["image_size"]) == (["cat"], [451, 300])
    assert actual["xyxy"] == pytest.approx(expected["xyxy"], abs=2)
    assert expected["thread_count"] == THREAD_COUNT


def test_predict_in_concurrent_threads_matches_sequential_results(detector, sample_images):
    def detect(name):
        return detector.predict(sample_images / name, 0.02, image_size=128).to_dicts()

    names = ["chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg"]
    expected = list(map(detect, names))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detect, 2 * names)) == 2 * expected
    assert all(expected[:3])

"""Measure ``Detector.track`` on a 720p video, decoding included: python -m benchmarks.tracking [--video FILE]"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

import av
import numpy as np
import skimage.data
import torch
from PIL import Image

from rfcn3000 import Detector, outputs
from rfcn3000.data.streaming import stream_images
from rfcn3000.data.video_io import read_frames
from rfcn3000.tracking import ObjectTracker, TrackingConfig

SETTINGS = [(512, 1, 1), (512, 4, 1), (512, 4, 2), (384, 3, 1), (384, 3, 2), (320, 2, 1), (320, 2, 2), (320, 3, 1)]
FRAME_COUNT, FPS, BIT_RATE = 120, 30, 4_000_000


def write_test_video(path: Path) -> None:
    """Write a 1280x720 H.264 video that pans across a photo, with sensor-like noise."""
    scene = np.asarray(Image.fromarray(skimage.data.stereo_motorcycle()[0]).resize((1280 + 3 * FRAME_COUNT, 1000)))
    rng = np.random.default_rng(0)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", FPS, {"preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate = 1280, 720, BIT_RATE
        for index in range(FRAME_COUNT):
            pixels = scene[140:860, 3 * index : 3 * index + 1280].clip(0, 249)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels + rng.integers(0, 7, (720, 1280, 1), "u1"))))
        container.mux(stream.encode())


def time_iteration(create_results: Callable[[], Iterable[object]], round_count: int) -> tuple[float, float]:
    """Return the median wall-clock and CPU seconds that it takes to exhaust an iterable."""
    samples = []
    for _ in range(round_count):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        for _ in create_results():
            pass
        samples.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    wall_times, cpu_times = zip(*samples, strict=True)
    return statistics.median(wall_times), statistics.median(cpu_times)


def measure_setting(detector: Detector, video: Path, setting: tuple[int, int, int], round_count: int) -> list[float]:
    """Return video frames and detected frames a second, then the CPU ms of each stage per detected frame."""
    image_size, frame_stride, batch_size = setting
    options = {"image_size": image_size, "frame_stride": frame_stride, "batch_size": batch_size, "progress": False}
    results = list(detector.stream(video, **options))  # Also the warm-up.
    frame_count = sum(1 for _ in read_frames(str(video)))

    def run_tracker() -> Iterable[object]:
        return map(ObjectTracker(detector.model.class_scorer, TrackingConfig()).update, results)

    def write_video() -> Iterable[object]:
        with tempfile.TemporaryDirectory() as directory, closing(outputs.VideoWriter(f"{directory}/a.mp4")) as writer:
            yield from map(writer.write, results)

    run_tracker()  # Imports the trackers package.
    wall_time, total = time_iteration(partial(detector.track, video, **options), round_count)
    decode = partial(stream_images, video, image_size, False, None, False, frame_stride=frame_stride)
    stages = [time_iteration(stage, round_count)[1] for stage in (decode, run_tracker, write_video)]
    return [frame_count / wall_time, len(results) / wall_time, *(1000 * t / len(results) for t in (total, *stages))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", type=Path, help="a few seconds of video (default: a generated one)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--setting",
        type=int,
        nargs=3,
        action="append",
        metavar=("IMAGE_SIZE", "FRAME_STRIDE", "BATCH_SIZE"),
        help="may be repeated",
    )
    arguments = parser.parse_args()
    detector = Detector(device=arguments.device)
    with tempfile.TemporaryDirectory() as directory:
        if (video := arguments.video) is None:
            write_test_video(video := Path(directory, "720p.mp4"))
        print(f"{torch.get_num_threads()} threads. CPU ms are per detected frame; the total has no video output.\n")
        columns = ["`image_size`", "`frame_stride`", "`batch_size`", "Video frames/s", "Detected frames/s"]
        columns += [f"{stage}, CPU ms" for stage in ("Total", "Decoding", "Tracker", "Video output")]
        print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
        for setting in arguments.setting or SETTINGS:
            values = measure_setting(detector, video, setting, arguments.rounds)
            print(f"| {' | '.join([*map(str, setting), *(f'{value:.1f}' for value in values)])} |", flush=True)


if __name__ == "__main__":
    main()

"""Time file input, streaming and the CLI: python -m benchmarks.interfaces IMAGES

Requires the video extra.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.timing import read_memory_mb, time_interleaved
from rfcn3000 import Detector
from rfcn3000.data.image_io import find_images, read_image
from rfcn3000.outputs import VideoWriter

TILE_SIZE, GRID_SIDE = (600, 400), 10  # A 10 x 10 grid has 24 megapixels.
TIMED_COUNT = 8
IMPORT_STATEMENT, STREAMED_COUNT, BATCH_SIZE = "import torch, torchvision, timm", 10_000, 32


def compare_latency(title: str, baseline: object, candidate: object, image_count: int = 1) -> None:
    baseline_ms, candidate_ms = time_interleaved([baseline, candidate], torch.device("cpu"), 0)
    ratio = candidate_ms / baseline_ms
    print(
        f"| {title} | {candidate_ms / image_count:,.0f} | {baseline_ms / image_count:,.0f} | {ratio:.2f} |", flush=True
    )


def time_files(detector: Detector, images: list[Image.Image], directory: Path) -> None:
    images, mosaic = (
        [image.resize(TILE_SIZE) for image in images],
        Image.new("RGB", [GRID_SIDE * side for side in TILE_SIZE]),
    )
    for tile in range(GRID_SIDE**2):
        mosaic.paste(images[tile % len(images)], (tile % GRID_SIDE * TILE_SIZE[0], tile // GRID_SIDE * TILE_SIZE[1]))
    large, small, clip = directory / "large.jpg", directory / "small.jpg", directory / "clip.mp4"
    mosaic.save(large, quality=92)
    mosaic.resize((640, 427)).save(small, quality=92)
    for index, image in enumerate(images):
        image.save(directory / f"image{index}.jpg", quality=92)
    VideoWriter(clip).write_all(detector.stream(images, max_detections=0))

    def predict_arrays() -> object:
        return [detector.predict(pixels) for pixels in arrays]

    def consume_stream(batch_size: int, side: int) -> object:
        return list(detector.stream(list(islice(cycle(arrays), BATCH_SIZE)), image_size=side, batch_size=batch_size))

    def create_command_runner(*command: object) -> object:
        return lambda: subprocess.run(command, check=True, capture_output=True)

    arrays, count = list(map(np.asarray, images)), len(images)
    compare_latency(
        "A 24-megapixel JPEG, against one of 640 px", *(lambda p=p: detector.predict(p) for p in (small, large))
    )
    for title, source in (("JPEGs", directory / "image*.jpg"), ("a video", clip)):
        compare_latency(
            f"`stream` over {title}, against arrays", predict_arrays, lambda s=source: list(detector.stream(s)), count
        )
    for side in (512, 256):
        compare_latency(
            f"`stream` with `batch_size={BATCH_SIZE}` at {side} px, against one at a time",
            *(partial(consume_stream, size, side) for size in (1, BATCH_SIZE)),
            BATCH_SIZE,
        )
    run_imports = create_command_runner(sys.executable, "-c", IMPORT_STATEMENT)
    compare_latency(
        "`rfcn3000 detect`, against importing torch, torchvision and timm",
        run_imports,
        create_command_runner("rfcn3000", "detect", small),
    )
    compare_latency(
        "`rfcn3000 --help`, against starting Python",
        create_command_runner(sys.executable, "-c", ""),
        create_command_runner("rfcn3000", "--help"),
    )


def measure_memory(detector: Detector, paths: list[Path]) -> None:
    def measure_peak_mb(code: str) -> float:
        report = "from benchmarks.timing import read_memory_mb; print(read_memory_mb('VmHWM'))"
        return float(subprocess.check_output([sys.executable, "-c", f"{code}; {report}", paths[0]]).split()[-1])

    baseline_mb = measure_peak_mb(IMPORT_STATEMENT)
    detect_mb = measure_peak_mb("import sys; from rfcn3000.cli import main; main(['detect', sys.argv[1]])")
    print(f"\nThe peak RSS of `rfcn3000 detect` was {detect_mb - baseline_mb:.0f} MB above that of those imports.")
    stream = detector.stream(list(islice(cycle(paths), STREAMED_COUNT)), image_size=64, progress=False)
    interval = STREAMED_COUNT // 10
    rss_mb = [read_memory_mb("VmRSS") for _ in islice(stream, interval - 1, None, interval)]
    print(f"From streamed image {interval:,} to {STREAMED_COUNT:,}, RSS grew by {rss_mb[-1] - rss_mb[0]:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="a directory or a glob")
    parser.add_argument("--count", type=int, default=100, help="the number of images to use")
    arguments = parser.parse_args()
    paths = find_images(arguments.images)[: arguments.count]
    images = list(map(read_image, paths))
    print("| Case | Median, ms per image | Baseline, ms | Ratio |\n" + "| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as directory:
        time_files(Detector(device="cpu"), images[:TIMED_COUNT], Path(directory))
    measure_memory(Detector(device="cpu"), paths)


if __name__ == "__main__":
    main()

"""Measure an object index: python -m benchmarks.object_index {rate,agreement,queries} IMAGE_DIRECTORY

rate: indexing against ``stream``. agreement: search scores against ``predict``'s. queries: time and memory on a
synthetic index, which repeats the objects of the real images with randomly reduced objectness.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import read_memory_mb, time_interleaved
from rfcn3000 import Detector, ObjectIndex
from rfcn3000.data.image_io import find_images
from rfcn3000.object_index.storage import merge_index_files, read_index_file, write_shard

BATCH_SIZE, MIN_SCORE = 8, 0.1
NAMES = ["person", "dog", "chair", "raccoon", "animal", "vehicle", "snake", "fern", "objects"]


def measure_rate(detector: Detector, paths: list[Path], directory: Path) -> None:
    def run_stream() -> None:
        for _ in detector.stream(paths, batch_size=BATCH_SIZE, progress=False):
            pass

    def run_index() -> None:
        (directory / "index.h5").unlink(missing_ok=True)
        detector.build_index(paths, directory / "index.h5", batch_size=BATCH_SIZE, progress=False)

    stream_ms, index_ms = time_interleaved([run_stream, run_index], detector.device, 0)
    size, object_count = (directory / "index.h5").stat().st_size, len(ObjectIndex(directory / "index.h5", detector))
    print(f"stream: {1000 * len(paths) / stream_ms:.2f} images/s")
    print(f"build_index: {1000 * len(paths) / index_ms:.2f} images/s, {stream_ms / index_ms:.0%} of stream's rate")
    print(f"Per image: {object_count / len(paths):.1f} objects, {size / len(paths) / 1000:.1f} kB")


def measure_agreement(detector: Detector, paths: list[Path], directory: Path) -> None:
    detector.build_index(paths, directory / "index.h5", min_objectness=MIN_SCORE)
    index = ObjectIndex(directory / "index.h5", detector)
    print("| Classes | Boxes | Largest score difference | Boxes on one side only, at 0.02 above the threshold |")
    print("| --- " * 4 + "|")
    for classes in (["person"], ["animal", "vehicle", "furniture"], ["lvis"], detector.classes):
        scores: dict[tuple, list[float]] = defaultdict(lambda: [0, 0])
        for hit in index.search(classes, limit=None, confidence=MIN_SCORE):
            scores[Path(hit.source).name, *np.round(hit.xyxy, 1)][0] = hit.confidence
        for detections in detector.stream(paths, MIN_SCORE, classes=classes, batch_size=BATCH_SIZE):
            for box in detections.to_dicts():
                scores[Path(detections.source).name, *np.round(box["xyxy"], 1)][1] = box["confidence"]
        pairs = np.array(list(scores.values()))
        is_matched = pairs.all(1)
        difference = np.abs(np.diff(pairs[is_matched])).max()
        unmatched_count = (pairs[~is_matched].max(1) > MIN_SCORE + 0.02).sum()
        title = ", ".join(classes) if len(classes) < 9 else "all"
        print(f"| {title} | {is_matched.sum():,} | {difference:.3f} | {unmatched_count} |", flush=True)


def create_synthetic_index(real_path: Path, object_count: int, path: Path) -> None:
    real, rng = read_index_file(real_path), np.random.default_rng(0)
    shards, all_records = [], {}
    for copy_index in range(-(-object_count // len(real.objects["xyxy"]))):
        root = str(path.with_name("unmounted"))  # An update keeps missing files only if their root is missing too.
        records = {f"{name}.{copy_index}": own._replace(root=root) for name, own in real.get_file_records().items()}
        factors = rng.uniform(0.9, 1, len(real.objects["xyxy"])).astype(np.float32)
        objects = real.objects | {"objectness": real.objects["objectness"] * factors}
        shards.append(path.with_name(f"{copy_index}.h5"))
        write_shard(shards[-1], real.settings, records, real.images, objects)
        all_records |= records
    merge_index_files(path, shards, real.settings, all_records)


def print_duration(title: str, function: Callable[[], object], run_count: int = 3) -> None:
    durations = []
    for _ in range(run_count):
        start_times = time.perf_counter(), time.process_time()
        function()
        durations.append((time.perf_counter() - start_times[0], time.process_time() - start_times[1]))
    seconds, cpu_seconds = map(statistics.median, zip(*durations, strict=True))
    print(f"| {title} | {seconds:.2f} | {cpu_seconds:.2f} |", flush=True)


def time_queries(path: Path, example: Path) -> None:
    detector = Detector()
    print_duration("Open", partial(ObjectIndex, path, detector))
    index = ObjectIndex(path, detector)
    for name in NAMES:
        print_duration(f"`search({name!r})`", partial(index.search, name))
    for name in ("raccoon", "snake"):
        print_duration(f"`search({name!r}, confidence=0)`", partial(index.search, name, confidence=0))
    print_duration("`search(like=image)`", partial(index.search, like=example))
    print_duration("`count_objects()`", index.count_objects)
    print_duration("`count_objects(['person', 'dog'])`", partial(index.count_objects, ["person", "dog"]))
    print(f"\n{index}, {path.stat().st_size / 1e6:.0f} MB. Peak resident memory: {read_memory_mb('VmHWM'):.0f} MB")


def measure_queries(detector: Detector, paths: list[Path], directory: Path, object_count: int) -> None:
    detector.build_index(paths, directory / "real.h5")
    create_synthetic_index(directory / "real.h5", object_count, path := directory / "synthetic.h5")
    print("| Operation | Seconds | CPU seconds |\n" + "| --- " * 3 + "|")
    with warnings.catch_warnings(action="ignore"):
        print_duration("Add one image", partial(detector.build_index, paths[0], path), run_count=1)
    assert len(ObjectIndex(path, detector)) >= object_count
    # In a new process, whose peak memory is that of the queries.
    process = multiprocessing.get_context("spawn").Process(target=time_queries, args=(path, paths[0]))
    process.start()
    process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["rate", "agreement", "queries"])
    parser.add_argument("images", type=Path)
    parser.add_argument("--image-count", type=int, default=96)
    parser.add_argument("--object-count", type=int, default=10**6)
    arguments = parser.parse_args()
    queries = partial(measure_queries, object_count=arguments.object_count)
    measurements = {"rate": measure_rate, "agreement": measure_agreement, "queries": queries}
    with tempfile.TemporaryDirectory() as directory:
        paths = find_images(arguments.images)[: arguments.image_count]
        measurements[arguments.measurement](Detector(), paths, Path(directory))


if __name__ == "__main__":
    main()

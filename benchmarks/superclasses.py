"""Time build_superclasses: python -m benchmarks.superclasses [DIRECTORY]"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.preprocessing import normalize

from rfcn3000 import Detector, build_superclasses, checkpoint
from rfcn3000.superclasses.class_means import ClassMeans, read_class_means, write_class_means

CLASS_COUNT, FEATURE_COUNT = 21_841, 2048  # ImageNet-22k classes, and ResNet-50 features.


def _create_synthetic_means() -> ClassMeans:
    """Tile the pretrained class weights to ``CLASS_COUNT`` rows, add noise, and project to ``FEATURE_COUNT``."""
    rng = np.random.default_rng(0)
    _, tensors, _ = checkpoint.read_model_file(checkpoint.PRETRAINED_DIRECTORY)
    weights = normalize(tensors["fine_grained.classifier.weight"].float().numpy())
    weights = weights[np.arange(CLASS_COUNT) % len(weights)]
    weights += normalize(rng.standard_normal(weights.shape, np.float32))
    means = np.maximum(weights @ rng.standard_normal((weights.shape[1], FEATURE_COUNT), np.float32), 0)
    return ClassMeans(list(map(str, range(CLASS_COUNT))), [None] * CLASS_COUNT, means, np.ones(CLASS_COUNT, np.int64))


def _run_case(title: str, data: Path | None, k: int, **options: object) -> None:
    """Time one call of ``build_superclasses``, and print its table row."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    build_superclasses(data, k, **options)
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"| {title} | {k} | {wall_seconds:.1f} | {cpu_seconds:.1f} | {peak_gib:.1f} |", flush=True)


def _time_training(data: Path, device: str) -> None:
    """Time ``build_superclasses`` with K = 3 and two epochs with its map, and print both."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    superclasses = build_superclasses(data, 3, device=device)
    print(f"{superclasses}\nMap: {time.perf_counter() - wall_start:.0f} s, {time.process_time() - cpu_start:.0f} CPU s")
    with tempfile.TemporaryDirectory() as directory:
        result = Detector(device=device).train(data, directory, epochs=2, superclasses=superclasses)
    print(f"With two epochs: {time.perf_counter() - wall_start:.0f} s, {time.process_time() - cpu_start:.0f} CPU s")
    print(f"AP50 {result.ap50:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, help="also time ResNet-50 on this data (25 or more classes)")
    parser.add_argument("--k", type=int, nargs="+", default=[25, 300, 1000, 5000], help="for the synthetic means")
    parser.add_argument("--train", type=Path, metavar="DATA", help="time only a map and two epochs on this dataset")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads\n")
    if arguments.train:
        _time_training(arguments.train, arguments.device)
        return
    print("| Case | K | Seconds | CPU seconds | Peak memory so far, GiB |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        features_path = Path(temporary_directory) / "means.h5"
        if directory := arguments.directory:
            _run_case(f"ResNet-50 on {directory.name}", directory, 25, features=features_path, device=arguments.device)
            crop_count = read_class_means(features_path).counts.sum()
            _run_case(f"Cached means of those {crop_count:,} crops", features_path, 10)
        _run_case("The default vocabulary", None, 25)
        write_class_means(_create_synthetic_means(), features_path)
        for k in arguments.k:
            _run_case(f"{CLASS_COUNT:,} cached synthetic means of {FEATURE_COUNT:,} features", features_path, k)


if __name__ == "__main__":
    main()

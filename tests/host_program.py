"""A program that embeds rfcn3000, and prints what it observes as JSON. test_sharing.py runs it in a fresh process.

Usage: host_program.py IMAGE_PATH THREAD_COUNT
"""

import gc
import json
import logging
import multiprocessing
import os
import random
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

# The dependencies are imported first, because their own import side effects are not this package's.
import numpy as np
import timm  # noqa: F401
import torch
import torchvision  # noqa: F401
from PIL import Image

TIMEOUT_SECONDS = 120
worker_state = {}


def get_settings():
    """Return the repr of each global setting by name. That of a function includes its address."""
    settings = {
        "thread counts": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "default dtype": torch.get_default_dtype(),
        "matmul precision": torch.get_float32_matmul_precision(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "backends": (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32, torch.backends.mkldnn.enabled),
        "torch RNG": torch.get_rng_state().tolist(),
        "NumPy RNG": (np.random.get_state()[1].tolist(), np.random.get_state()[2:]),
        "Python RNG": random.getstate(),
        "logging": (logging.root.level, logging.root.handlers, logging.root.manager.disable),
        "warnings": (warnings.filters, warnings.showwarning),
        "environment": dict(os.environ),
        "garbage collector": (gc.isenabled(), gc.get_threshold()),
    }
    namespaces = {name: module for name, module in sys.modules.items() if name.startswith("PIL.")}
    for prefix, namespace in (namespaces | {"PIL.Image.Image": Image.Image}).items():
        settings |= {f"{prefix}.{name}": value for name, value in vars(namespace).items() if not name.startswith("__")}
    return {name: repr(value) for name, value in settings.items()}


def get_new_thread_count():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.get_num_threads).result()


def run_parallel_op():
    """Return the thread count after an op that is large enough to use OpenMP."""
    torch.ones(2**18).exp().sum()
    return torch.get_num_threads()


def get_resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure_retained_megabytes():
    """Free forty 20 MB buffers. If they are on the heap instead of mapped, a later allocation keeps them resident."""
    initial_megabytes = get_resident_megabytes()
    buffers = [np.ones(20_000_000, np.uint8) for _ in range(41)]
    del buffers[:40]
    return get_resident_megabytes() - initial_megabytes


def run_in_child(start_method, function, *arguments, detector=None):
    with multiprocessing.get_context(start_method).Pool(1, set_worker_detector, [detector]) as pool:
        return pool.apply_async(function, arguments).get(TIMEOUT_SECONDS)


def set_worker_detector(detector):
    worker_state["detector"] = detector


def detect_in_worker(image_path):
    detector = worker_state["detector"]
    detector.set_classes(["cat", "alley cat", "cup"])
    detections = detector.predict(image_path, image_size=160)
    return {
        "class_name": detections.class_name.tolist(),
        "xyxy": detections.xyxy.ravel().tolist(),
        "image_size": detections.image.size,
        "thread_count": torch.get_num_threads(),
    }


def main(image_path, thread_count):
    torch.set_num_threads(int(thread_count))
    Image.init()
    image, report = Image.open(image_path).reduce(3), {}
    initial_settings = get_settings()

    @contextmanager
    def observe_stage(name):
        thread_counts = set()  # The hook samples them while a worker pool is running the model.
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda *_: thread_counts.add(get_new_thread_count())
        ):
            yield
        settings = get_settings()
        if name != "import":  # Until a model exists there is no fork handler, and plain torch deadlocks on this.
            run_parallel_op()  # Starts the OpenMP threads that a forked child lacks.
        report[name] = {
            "changed_settings": [key for key, value in initial_settings.items() if settings.get(key) != value],
            "new_thread_counts": sorted({*thread_counts, get_new_thread_count()}),
            "child_thread_count": run_in_child("fork", run_parallel_op),
            # In a child, because freeing a mapped buffer raises the mmap threshold.
            "retained_megabytes": run_in_child("fork", measure_retained_megabytes),
        }

    with observe_stage("import"):
        from rfcn3000 import Detector, build_superclasses, ops  # noqa: F401
    with observe_stage("construct"):
        detector = Detector(device="cpu")
    with observe_stage("predict"):
        detector.predict(image_path)
    with observe_stage("stream"):
        list(detector.stream([image] * 4, batch_size=4))
    with observe_stage("add_class"):
        detector.add_class("my cat", [image] * 2)

    set_worker_detector(detector)
    for start_method in ("fork", "forkserver", "spawn"):
        report[start_method] = run_in_child(start_method, detect_in_worker, image_path, detector=detector)
    report["parent"] = detect_in_worker(image_path)
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Extract pooled features with a timm model and average them per class, with checkpoints for resuming."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from timm.data.config import resolve_model_data_config
from tqdm import tqdm

from rfcn3000.checkpoint import hash_weights
from rfcn3000.inference import get_fastest_dtype
from rfcn3000.superclasses.class_means import ClassMeans, read_class_means, write_class_means
from rfcn3000.superclasses.crops import ClassCrop, CropSource, decode_crops

DEFAULT_MODEL = "resnet50.a1_in1k"
DEFAULT_CROPS_PER_CLASS = 50  # As many as ImageNet's validation set has.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 32  # On a CPU, the activations of larger batches exceed the cache.
_MAX_DECODE_THREADS = 16
_CHECKPOINT_INTERVAL_BOUNDS = (2, 600)  # Seconds. Within these bounds, the interval is 10% of the elapsed time.
_UNCOMPRESSED_SUFFIXES = {".bmp", ".ppm", ".tif", ".tiff"}


class CropBatch(NamedTuple):
    """The N readable crops of a batch, and the errors of the others."""

    class_indices: list[int]  # [N]
    values: np.ndarray  # Pixels [N, H, W, 3] after decoding; features [N, D] after the forward pass.
    errors: list[str]  # One message per unreadable crop.


class FeatureExtractor:
    """A pretrained timm model without its classifier.

    Args:
        model_name: A timm model name, ``hf-hub:user/name`` or ``local-dir:DIRECTORY``.
        device: The device that runs the model.
        keep_classifier: Whether the features are the classifier's logits instead.
    """

    def __init__(self, model_name: str, device: torch.device, keep_classifier: bool = False) -> None:
        model = _load_timm_model(model_name, keep_classifier)
        self.model_name, self.weights_hash = model_name, hash_weights(model.state_dict())
        self._model = model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._device, self._dtype = device, get_fastest_dtype(device)
        config = resolve_model_data_config(model)
        _, height, width = config["input_size"]
        self._input_size, self._crop_fraction = (width, height), min(config["crop_pct"], 1)
        self._mean, self._std = (
            255 * torch.tensor(config[key], device=device)[:, None, None] for key in ("mean", "std")
        )
        self.feature_count = self._run_model(np.zeros((1, height, width, 3), np.uint8)).shape[1]

    def extract_features(self, crops: Iterator[ClassCrop]) -> Iterator[CropBatch]:
        """Run the model on crops while a thread pool prefetches the next batches.

        Args:
            crops: The crops to process.

        Yields:
            Batches in input order, with float32 features [N, D] as ``values``.
        """
        thread_count = min(os.cpu_count() or 1, _MAX_DECODE_THREADS)
        batch_size = _CPU_BATCH_SIZE if self._device.type == "cpu" else _GPU_BATCH_SIZE
        with ThreadPoolExecutor(thread_count) as pool:
            futures = (pool.submit(self._decode_batch, chunk) for chunk in batched(crops, batch_size))
            prefetch_queue: deque[Future[CropBatch]] = deque(islice(futures, thread_count))
            while prefetch_queue:
                batch = prefetch_queue.popleft().result()
                prefetch_queue.extend(islice(futures, 1))
                yield batch._replace(values=self._run_model(batch.values)) if batch.class_indices else batch

    def _decode_batch(self, crops: tuple[ClassCrop, ...]) -> CropBatch:
        class_indices, images, errors = [], [], []
        for crop, result in zip(crops, decode_crops(crops, self._input_size, self._crop_fraction), strict=True):
            if isinstance(result, str):
                errors.append(result)
            else:
                class_indices.append(crop.class_index)
                images.append(np.asarray(result))
        return CropBatch(class_indices, np.array(images), errors)

    @torch.inference_mode()
    def _run_model(self, pixels: np.ndarray) -> np.ndarray:
        """Map uint8 pixels [N, H, W, 3] to float32 features [N, D]."""
        inputs = (torch.from_numpy(pixels).to(self._device).permute(0, 3, 1, 2) - self._mean) / self._std
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            features: np.ndarray = self._model(inputs).float().cpu().numpy()
        return features


def _load_timm_model(name: str, keep_classifier: bool) -> torch.nn.Module:
    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise ValueError(f"timm has no model {name!r}. Pass a name such as resnet101, or hf-hub:user/name.")
    try:
        with torch.random.fork_rng(devices=[]):  # Weight initialization must not advance the caller's RNG.
            return timm.create_model(name, pretrained=True, num_classes=None if keep_classifier else 0)
    except Exception as error:  # The hub client's network errors have no common base class.
        reason = str(error).partition("\n")[0]
        hint = "Offline, pass local-dir:DIRECTORY, where DIRECTORY contains config.json and model.safetensors."
        raise OSError(f"Cannot load the timm model {name!r}: {reason} {hint}") from error


def compute_class_means(
    source: CropSource, extractor: FeatureExtractor, max_per_class: int | None, path: Path | None
) -> ClassMeans:
    """Average the features of each class.

    Args:
        source: The crops.
        extractor: The model.
        max_per_class: The maximum number of crops per class, or None for all.
        path: The features file for checkpoints and the result, or None. An existing file is validated and resumed.

    Returns:
        The complete class means.
    """
    crop_count, data_hash = _count_and_hash_crops(source.iterate_crops(max_per_class), source.classes)
    provenance = {
        "model": extractor.model_name,
        "weights": extractor.weights_hash,
        "per_class": str(max_per_class),
        "photos": data_hash,
        "split": "hashed",
    }
    if path and path.exists():
        class_means = read_class_means(path)
        validate_provenance(class_means, provenance, path)
        class_means.wnids = source.wnids
    else:
        class_count = len(source.classes)
        means, counts = np.zeros((class_count, extractor.feature_count), np.float32), np.zeros(class_count, np.int64)
        class_means = ClassMeans(source.classes, source.wnids, means, counts, provenance, remaining_count=crop_count)
        if path:
            write_class_means(class_means, path)  # Fail before feature extraction if the path is not writable.
    if class_means.remaining_count:
        remaining_crops = islice(source.iterate_crops(max_per_class), crop_count - class_means.remaining_count, None)
        _accumulate_features(class_means, extractor.extract_features(remaining_crops), crop_count, path)
    return class_means


def read_crop_options(path: Path | None) -> tuple[int | None, bool]:
    """Get the options that select the crops, so that an existing features file is resumed with its own.

    Args:
        path: The features file, which need not exist, or None.

    Returns:
        The default ``per_class``, where None is all crops, and ``hash_images`` for ``open_crop_source``.
    """
    if not (path and path.exists()):
        return DEFAULT_CROPS_PER_CLASS, True
    provenance = read_class_means(path).provenance
    per_class = str(provenance.get("per_class"))
    return int(per_class) if per_class.isdecimal() else None, "split" in provenance


def validate_provenance(class_means: ClassMeans, expected: Mapping[str, str], path: Path) -> None:
    """Check that stored means come from the requested model and data. Models are compared by weights hash.

    Args:
        class_means: The stored means.
        expected: The requested provenance. Absent keys are not compared.
        path: The features file, for the error message.

    Raises:
        ValueError: ``weights``, ``per_class`` or ``photos`` differs.
    """
    actual = class_means.provenance
    mismatch_descriptions = {
        "weights": f"with the model {actual.get('model')}, whose weights differ from those of {expected.get('model')}",
        "per_class": f"with per_class={actual.get('per_class')}, not {expected.get('per_class')}",
        "photos": "from different images, boxes or classes",
    }
    for key, description in mismatch_descriptions.items():
        if key in expected and expected[key] != actual.get(key):
            raise ValueError(
                f"{path} was computed {description if actual else 'by another program'}. "
                "Pass a different `features` path, or pass only this file as `data` to cluster it unchanged."
            )


def _count_and_hash_crops(crops: Iterator[ClassCrop], classes: list[str]) -> tuple[int, str]:
    """Return the crop count and a hash of the classes, boxes and file signatures. Features files store the hash."""
    digest, crop_count, previous_path = hashlib.sha256(ascii(classes).encode()), 0, None
    for class_index, path, box in tqdm(crops, "list", unit=" crops", disable=None, leave=False, delay=1):
        signature = _read_file_signature(path) if path != previous_path else None
        digest.update(ascii((class_index, box, signature)).encode())
        crop_count, previous_path = crop_count + 1, path
    return crop_count, digest.hexdigest()


def _read_file_signature(path: Path) -> tuple[str, int | str | None]:
    """Identify a file by name and size, so that moving the dataset does not invalidate a features file."""
    try:
        if path.suffix.lower() in _UNCOMPRESSED_SUFFIXES:  # Their size does not depend on the pixel values.
            return path.name, hashlib.sha256(path.read_bytes()).hexdigest()
        return path.name, path.stat().st_size
    except OSError:  # Decoding reports the error later.
        return path.name, None


def _accumulate_features(
    class_means: ClassMeans, batches: Iterator[CropBatch], crop_count: int, path: Path | None
) -> None:
    """Add the remaining batches to ``class_means``, and checkpoint it to ``path`` periodically and at the end."""
    start_time = checkpoint_time = time.monotonic()
    processed_count = crop_count - class_means.remaining_count
    with tqdm(
        desc="features", total=crop_count, initial=processed_count, unit=" crops", disable=None, leave=False
    ) as progress_bar:
        for batch in batches:
            class_means.add_batch(*batch)
            progress_bar.update(len(batch.class_indices) + len(batch.errors))
            now = time.monotonic()
            interval = np.clip((now - start_time) / 10, *_CHECKPOINT_INTERVAL_BOUNDS)
            if path and class_means.remaining_count > 0 and now - checkpoint_time >= interval:
                write_class_means(class_means, path)
                checkpoint_time = time.monotonic()
    if class_means.remaining_count:
        raise ValueError("Images were added or removed during feature extraction. Restart with a new `features` path.")
    if path:
        write_class_means(class_means, path)

"""Identify images by their content, so that a renamed, re-encoded or resized copy is recognized."""

import base64
import hashlib
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.data.image_io import decode_image

_THUMBNAIL_SIDE, _DECODE_LONG_SIDE = 12, 96
# What identifies an image and its copies. Model files store it: docs/reference/formats.md.
_HASH = np.dtype([("digest", "<u8"), ("mean_box", "<f2", 4), ("luminance", "u1", (_THUMBNAIL_SIDE // 2) ** 2)])
_FINGERPRINT = np.dtype([("hash", _HASH), ("thumbnail", "u1", (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))])
_MAX_LUMINANCE_DIFFERENCE = 3  # Re-encoding and resizing change a cell by 1 or 2.
_MIN_CONTRAST_PER_DIFFERENCE = 12  # Low-contrast images are all alike, so their tolerance is lower.
_MIN_MEAN_BOX_IOU = 0.7
_MAX_COMPLETE_HASHES = 500_000  # Later ones keep only the digest, because a safetensors header is limited to 100 MB.
_MAX_THREADS, _IMAGES_PER_TASK = 16, 32


def compute_fingerprint(image: Any, boxes: np.ndarray, name: str) -> np.ndarray:
    """Summarize one image.

    Args:
        image: A path, whose bytes are hashed, or any other input of ``decode_image``, whose pixels are.
        boxes: Its annotations [G, 4].
        name: What is hashed instead if the image is unreadable, which training reports, or has a single color. The
            black frames of two videos are not copies of one image.

    Returns:
        A record with the fields "hash", for ``find_copies``, and "thumbnail", of 12 x 12 gray pixels.
    """
    fingerprint, digest = np.zeros((), _FINGERPRINT), hashlib.sha256(os.fsencode(name))
    with suppress(OSError, TypeError, ValueError):
        decoded = decode_image(image, _DECODE_LONG_SIDE)
        gray = decoded.reduced.convert("L")
        if len(set(gray.getextrema())) > 1:
            digest = (
                _hash_file(image) if isinstance(image, str | os.PathLike) else hashlib.sha256(decoded.reduced.tobytes())
            )
        thumbnail = gray.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR)
        fingerprint["thumbnail"], fingerprint["hash"]["luminance"] = thumbnail, np.asarray(thumbnail.reduce(2)).ravel()
        fingerprint["hash"]["mean_box"] = boxes.mean(0) / (decoded.image.size * 2) if len(boxes) else (0, 0, 1, 1)
    fingerprint["hash"]["digest"] = int.from_bytes(digest.digest()[:8], "little")
    return fingerprint


def add_fingerprints(dataset: DetectionDataset) -> DetectionDataset:
    """Read every image, unless the dataset already has fingerprints.

    Args:
        dataset: A split, before any class selection, because the boxes are part of a fingerprint.

    Returns:
        The dataset with ``samples.fingerprints``.
    """
    samples = dataset.samples
    if samples.fingerprints is not None:
        return dataset
    fingerprints = np.zeros(len(samples), _FINGERPRINT)
    offsets = samples.image_indices.searchsorted(np.arange(len(samples) + 1))

    def process_batch(indices: Sequence[int]) -> int:
        for index in indices:
            path, boxes = samples.paths[index], samples.boxes[offsets[index] : offsets[index + 1]]
            fingerprints[index] = compute_fingerprint(path, boxes, "/".join(path.split(os.sep)[-2:]))
        return len(indices)

    with (
        tqdm(desc="hash images", total=len(samples), unit="image", disable=None, leave=False, delay=1) as progress_bar,
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as executor,
    ):
        for image_count in executor.map(process_batch, batched(range(len(samples)), _IMAGES_PER_TASK)):
            progress_bar.update(image_count)
    return replace(dataset, samples=replace(samples, fingerprints=fingerprints))


def find_copies(hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Match images to those with the same digest, or with nearly the same luminance and mean box.

    The boxes distinguish the images of a fixed camera, which may differ only in a small object.

    Args:
        hashes: N hashes of fingerprints.
        reference_hashes: The hashes to search.

    Returns:
        [N]: the index of a copy in ``reference_hashes``, or -1.
    """
    if not len(hashes):
        return np.zeros(0, np.int64)
    with warnings.catch_warnings():  # SciPy is slow to import, and adds warning filters.
        from scipy.spatial import KDTree

    index_by_digest = {digest: index for index, digest in enumerate(reference_hashes["digest"].tolist())}
    matches = np.array([index_by_digest.get(digest, -1) for digest in hashes["digest"].tolist()], np.int64)
    tree, luminance = KDTree(reference_hashes["luminance"]), hashes["luminance"]
    tolerances = np.minimum(np.ptp(luminance, axis=1) // _MIN_CONTRAST_PER_DIFFERENCE, _MAX_LUMINANCE_DIFFERENCE)
    for index in np.flatnonzero((matches < 0) & (tolerances > 0)):
        if candidates := tree.query_ball_point(luminance[index], tolerances[index], p=np.inf):
            iou = _compute_iou(hashes["mean_box"][index], reference_hashes["mean_box"][candidates])
            matches[index] = candidates[iou.argmax()] if iou.max() >= _MIN_MEAN_BOX_IOU else -1
    return matches


def append_hashes(encoded_hashes: Sequence[str], hashes: np.ndarray) -> list[str]:
    """Extend a model's ``trained_image_hashes``.

    Args:
        encoded_hashes: The current list.
        hashes: The hashes of more images.

    Returns:
        The union, as base64 strings.
    """
    all_hashes = dict.fromkeys(
        record.tobytes() for array in (decode_hashes(encoded_hashes), hashes) for record in array
    )
    return [
        base64.b64encode(content if index < _MAX_COMPLETE_HASHES else content[: _HASH["digest"].itemsize]).decode()
        for index, content in enumerate(all_hashes)
    ]


def decode_hashes(encoded_hashes: Sequence[str]) -> np.ndarray:
    """Parse a model's ``trained_image_hashes``.

    Args:
        encoded_hashes: The result of ``append_hashes``.

    Returns:
        Hashes for ``find_copies``. The fields that a string omits are zero.
    """
    try:
        return np.array(list(map(base64.b64decode, encoded_hashes)), f"S{_HASH.itemsize}").view(_HASH)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model's trained_image_hashes are corrupt: {error}. Copy or save it again.") from None


def _hash_file(path: str | os.PathLike[str]) -> Any:
    with open(os.path.expanduser(path), "rb") as file:
        return hashlib.file_digest(file, "sha256")


def _compute_iou(box: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the IoU [M] of ``box`` [4] with ``boxes`` [M, 4]."""
    box, boxes = box.astype(float), boxes.astype(float)
    intersections = (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)
    unions = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - intersections
    return intersections / unions.clip(1e-12)

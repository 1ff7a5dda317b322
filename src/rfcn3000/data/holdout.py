"""Select validation images from a training split. docs/reference/datasets.md states the rules."""

import os
import re
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from rfcn3000.data.dataset import Samples
from rfcn3000.data.image_io import VIDEO_SUFFIXES

_HOLDOUT_FRACTION, _MAX_HOLDOUT_FRACTION = 0.15, 1 / 3
_MAX_HOLDOUT_IMAGES = 1000
# Correlations of thumbnail gradients. Unrelated images rarely reach 0.7 in any pair, or 0.5 in a given pair.
_MIN_CORRELATION, _MIN_CONSECUTIVE_CORRELATION = 0.8, 0.55
_MAX_PAIRS_PER_BLOCK = 4_000_000
# Such as "clip-000007", which YoloWriter writes, "frame_0007" or Roboflow's "clip_mp4-7_jpg". Group 1 names the video.
_VIDEO_FORMATS = "|".join(suffix[1:] for suffix in VIDEO_SUFFIXES)
_FRAME_NAME = re.compile(rf"(?i)(.*?(?:[._](?:{_VIDEO_FORMATS})[-_#]|frame[-_ ]?|-(?=\d{{6}}\.)))\d")


def select_holdout(samples: Samples) -> np.ndarray:
    """Select groups of similar images by their hash, so that adding images leaves the other groups' split unchanged.

    Args:
        samples: The training split, with fingerprints.

    Returns:
        A mask over the images. It selects an image with boxes, or nothing, and never all images of a class.
    """
    is_held_out = np.zeros(len(samples), bool)
    if not round(_HOLDOUT_FRACTION * len(samples)):
        return is_held_out
    max_count = min(_MAX_HOLDOUT_FRACTION * len(samples), _MAX_HOLDOUT_IMAGES)
    order = np.array(sorted(range(len(samples)), key=lambda index: _get_natural_sort_key(samples.paths[index])))
    groups: list[np.ndarray] = []
    for group in _group_indices(order, _find_similar_groups(samples, order)):
        groups += _split_by_name_prefix(samples, group) if len(group) > max_count else [group]
    groups.sort(key=partial(_compute_hash_fraction, samples))
    small_groups = [group for group in groups if len(group) <= max_count]
    # The end of a long video adjoins the rest at only one frame.
    tail_fraction = min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_IMAGES / len(samples))
    tails = [group[len(group) - round(tail_fraction * len(group)) :] for group in groups]
    candidates = [tail for tail, group in zip(tails, groups, strict=True) if len(group) > max_count]
    candidates += [group for group in small_groups if _compute_hash_fraction(samples, group) < _HOLDOUT_FRACTION]

    selector = _HoldoutSelector(samples)
    for group in candidates:
        if selector.image_count + len(group) <= max_count:
            selector.try_select(group)
    for group in small_groups:  # AP is undefined without boxes.
        if not selector.has_boxes and selector.get_labels(group).size:
            selector.try_select(group)
    if not selector.has_boxes:  # Each group has all images of a class, such as one video per class.
        for tail in tails:
            selector.try_select(tail)
    return selector.is_selected if selector.has_boxes else is_held_out


def sample_seeded_holdout(samples: Samples) -> np.ndarray:
    """Sample images by index with a fixed seed, as version 0.5 did. Its runs and models depend on this selection.

    Args:
        samples: The training split.

    Returns:
        As for ``select_holdout``.
    """
    selector = _HoldoutSelector(samples)
    target_count = min(round(_HOLDOUT_FRACTION * len(samples)), _MAX_HOLDOUT_IMAGES)
    for group in np.random.RandomState(0).permutation(len(samples))[:, None]:  # Stable across NumPy versions.
        if selector.image_count == target_count:
            break
        if selector.has_boxes or selector.get_labels(group).size:
            selector.try_select(group)
    return selector.is_selected


class _HoldoutSelector:
    """Accumulates groups of image indices, and keeps at least one training image for each class."""

    def __init__(self, samples: Samples) -> None:
        class_count = samples.labels.max() + 1
        pair_keys = np.unique((samples.image_indices * class_count + samples.labels)[~samples.is_crowd])
        image_indices, labels = np.divmod(pair_keys, class_count)
        self._labels_by_image = np.split(labels, image_indices.searchsorted(range(1, len(samples))))
        self._remaining_image_counts = np.bincount(labels)
        self.is_selected, self.image_count, self.has_boxes = np.zeros(len(samples), bool), 0, False

    def get_labels(self, group: np.ndarray) -> np.ndarray:
        """Return each label once for each of the images that has a non-crowd box of it."""
        return np.array([label for index in group for label in self._labels_by_image[index]], np.int64)

    def try_select(self, group: np.ndarray) -> None:
        """Select the images, unless they are the last of a class."""
        labels, image_counts = np.unique(self.get_labels(group), return_counts=True)
        if (self._remaining_image_counts[labels] > image_counts).all():
            self._remaining_image_counts[labels] -= image_counts
            self.is_selected[group] = True
            self.image_count += len(group)
            self.has_boxes |= len(labels) > 0


def _get_natural_sort_key(path: str) -> list[str | int]:
    """Order "2.jpg" before "10.jpg"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))]


def _compute_hash_fraction(samples: Samples, group: np.ndarray) -> float:
    """Return a value in 0..1 from the group's smallest digest. Its low bits are uniform for any group size."""
    return int(samples.get_hashes()["digest"][group].min()) % 2**32 / 2**32


def _group_indices(indices: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Partition ``indices`` [N] by ``keys`` [N], preserving their order within each group."""
    order = np.argsort(keys, kind="stable")
    return np.split(indices[order], np.unique(keys[order], return_index=True)[1][1:])


def _split_by_name_prefix(samples: Samples, group: np.ndarray) -> list[np.ndarray]:
    """Separate a fixed camera's images by directory and name before the first digit, which often name a class."""
    paths = (os.path.split(samples.paths[index]) for index in group)
    return _group_indices(group, np.array([directory + re.sub(r"\d.*", "", name) for directory, name in paths]))


def _find_similar_groups(samples: Samples, order: np.ndarray) -> np.ndarray:
    """Return the connected component [N] of each image of ``order`` [N] in the graph of ``_find_similar_pairs``."""
    with warnings.catch_warnings():  # SciPy is slow to import, and adds warning filters.
        from scipy.sparse import coo_array, csgraph

    components = np.arange(len(order))
    for first, second in _find_similar_pairs(samples, order):
        if (is_new := components[first] != components[second]).any():
            edges = components[first[is_new]], components[second[is_new]]
            graph = coo_array((np.ones(is_new.sum(), bool), edges), shape=(len(order), len(order)))
            components = csgraph.connected_components(graph, directed=False)[1][components]
    return components


def _find_similar_pairs(samples: Samples, order: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of pairs of indices into ``order``: copies, consecutive video frames, and views of one scene."""
    assert samples.fingerprints is not None
    _, first_indices, inverse = np.unique(samples.get_hashes()["digest"][order], return_index=True, return_inverse=True)
    yield np.arange(len(order)), first_indices[inverse]

    descriptors = _compute_descriptors(samples.fingerprints["thumbnail"][order])
    videos = [_parse_video_name(samples.paths[index]) for index in order]
    is_same_video = np.array([first is not None and first == second for first, second in pairwise(videos)])
    is_similar = np.vecdot(descriptors[:-1], descriptors[1:]) >= _MIN_CONSECUTIVE_CORRELATION
    indices = np.flatnonzero(is_same_video | is_similar)
    yield indices, indices + 1

    block_size = max(64, _MAX_PAIRS_PER_BLOCK // len(order))
    for start in range(0, len(order), block_size):
        correlations = descriptors[start : start + block_size] @ descriptors[start:].T
        rows, columns = np.divmod(np.flatnonzero(correlations >= _MIN_CORRELATION), correlations.shape[1])
        yield start + rows, start + columns


def _parse_video_name(path: str) -> tuple[str, str] | None:
    directory, name = os.path.split(path)
    return (directory, match[1]) if (match := _FRAME_NAME.match(name)) else None


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Map thumbnails [N, S, S] to unit vectors of gradients [N, D]. The square root keeps one edge from dominating."""
    pixels = thumbnails.astype(np.float32)
    gradients = np.hstack([np.diff(pixels, axis=axis).reshape(len(pixels), -1) for axis in (1, 2)])
    descriptors = np.sign(gradients) * np.sqrt(abs(gradients))
    descriptors -= descriptors.mean(1, keepdims=True)
    return descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True).clip(1e-6)

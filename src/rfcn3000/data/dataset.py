"""The in-memory form of an annotated dataset, independent of its file format."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from rfcn3000.data.decoding import ImageInfo

MAX_WARNING_LOCATIONS = 3


@dataclass(frozen=True)
class Sample:
    """One image and its G annotated boxes."""

    path: Path
    boxes: torch.Tensor  # [G, 4] as x1, y1, x2, y2, in pixels of the EXIF-transposed image.
    labels: torch.Tensor  # [G], indices into DetectionDataset.classes.
    is_crowd: torch.Tensor  # [G], true for crowds and difficult objects, which training and evaluation ignore.


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Sequence[Sample]):
    """The B boxes of all images in flat arrays. Indexing builds a ``Sample`` from copies."""

    paths: list[str]
    image_indices: np.ndarray  # [B] int64, ascending: each box's index into paths.
    boxes: np.ndarray  # [B, 4] float32
    labels: np.ndarray  # [B] int64
    is_crowd: np.ndarray  # [B] bool
    areas: np.ndarray | None = None  # [B] float32: COCO's "area", which may be a mask's. NaN where it is missing.
    ids: list[Any] | None = None  # Each image's id in the COCO file.
    # [K, 2] int64: the (image index, label) pairs that are exhaustively annotated, as in LVIS. None if all are.
    exhaustive_pairs: np.ndarray | None = None
    is_ignored: np.ndarray | None = None  # [B] bool: LVIS's "ignore". These are in is_crowd, but are matched by IoU.
    # The same images before build_dataset's corrections, if it made any. Older run.json files have a hash of these.
    uncorrected: "Samples | None" = None
    fingerprints: np.ndarray | None = None  # One record per image, from add_fingerprints.

    def __len__(self) -> int:
        return len(self.paths)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[image_index] for image_index in selection]
        box_range = slice(*self.image_indices.searchsorted([selection, selection + 1]))
        columns = (torch.from_numpy(column[box_range].copy()) for column in (self.boxes, self.labels, self.is_crowd))
        return Sample(Path(self.paths[selection]), *columns)

    def get_hashes(self) -> np.ndarray:
        """Get the content hashes, which require ``fingerprints``.

        Returns:
            One record per image, for ``find_copies``.
        """
        assert self.fingerprints is not None
        return self.fingerprints["hash"]

    def select_images(self, keep: np.ndarray) -> "Samples":
        """Select a subset of the images.

        Args:
            keep: Boolean mask with one entry per image.

        Returns:
            The selected images and their boxes, with image indices renumbered from 0.
        """
        kept_indices, new_indices = np.flatnonzero(keep), keep.cumsum() - 1
        samples, pairs = self._select_boxes(keep[self.image_indices]), self.exhaustive_pairs
        if pairs is not None:
            image_indices, labels = pairs.T  # mypy takes minutes on deeply nested NumPy indexing.
            is_kept = keep[image_indices]
            pairs = np.stack([new_indices[image_indices], labels], axis=1)[is_kept]
        return replace(
            samples,
            paths=[self.paths[index] for index in kept_indices],
            image_indices=new_indices[samples.image_indices],
            ids=self.ids and [self.ids[index] for index in kept_indices],
            exhaustive_pairs=pairs,
            uncorrected=self.uncorrected and self.uncorrected.select_images(keep),
            fingerprints=None if self.fingerprints is None else self.fingerprints[keep],
        )

    def relabel(self, new_labels: Sequence[int]) -> "Samples":
        """Map the labels to new ones.

        Args:
            new_labels: The new label for each current label, or -1 to drop its boxes.

        Returns:
            The same images with relabeled boxes.
        """
        label_map, pairs = np.array(new_labels, np.int64), self.exhaustive_pairs
        if pairs is not None:  # A merged class is exhaustively annotated only where all its members are.
            pairs = np.stack([pairs[:, 0], label_map[pairs[:, 1]]], axis=1)
            pairs, member_counts = np.unique(pairs[pairs[:, 1] >= 0], axis=0, return_counts=True)
            class_sizes, merged_labels = np.bincount(label_map[label_map >= 0]), pairs[:, 1]
            is_exhaustive = member_counts == class_sizes[merged_labels]
            pairs = pairs[is_exhaustive]
        labels, uncorrected = label_map[self.labels], self.uncorrected and self.uncorrected.relabel(new_labels)
        return replace(self, labels=labels, exhaustive_pairs=pairs, uncorrected=uncorrected)._select_boxes(labels >= 0)

    def _select_boxes(self, keep: np.ndarray) -> "Samples":
        names = ("image_indices", "boxes", "labels", "is_crowd", "areas", "is_ignored")
        return replace(self, **{name: column[keep] for name in names if (column := getattr(self, name)) is not None})


class AnnotationWarnings:
    """The count and first few locations of each kind of problem that a reader corrected or skipped."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.locations: dict[str, list[str]] = defaultdict(list)

    def add(self, description: str, locations: Iterable[str], count: int = 1) -> None:
        """Record occurrences of a problem.

        Args:
            description: The problem and the action taken.
            locations: Where it occurs. At most ``MAX_WARNING_LOCATIONS`` are consumed.
            count: Number of occurrences. With 0, nothing is recorded.
        """
        if count:
            self.counts[description] += count
            self.locations[description] += islice(locations, MAX_WARNING_LOCATIONS - len(self.locations[description]))


@dataclass(frozen=True)
class DetectionDataset:
    """Class names and annotations. The images stay on disk."""

    classes: list[str]
    wnids: list[str | None]  # Each class's WordNet id, if the annotations give one.
    samples: Samples
    warnings: AnnotationWarnings = field(default_factory=AnnotationWarnings)
    class_ids: list[Any] | None = None  # Each class's id in the COCO or YOLO files.
    # By path, the images whose annotation file is in the stored frame. Their samples are in the display frame.
    stored_frame_images: dict[str, ImageInfo] = field(default_factory=dict)
    frequencies: dict[str, str] = field(default_factory=dict)  # By class name, LVIS's "r", "c" or "f".


def clean_class_name(name: str) -> str:
    """Remove invisible differences from a class name.

    Args:
        name: Class name as written.

    Returns:
        The name in Unicode form NFC, stripped, with each run of whitespace replaced by one space.
    """
    return " ".join(unicodedata.normalize("NFC", name).split())

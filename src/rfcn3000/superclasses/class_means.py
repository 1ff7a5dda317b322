"""The mean feature vector of each class, and its HDF5 format."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np

from rfcn3000.utils.file_io import write_atomically

FORMAT_VERSION = 1
_MAX_STORED_ERRORS = 1000


@dataclass
class ClassMeans:
    """The result of feature extraction, or the state needed to resume it."""

    classes: list[str]
    wnids: list[str | None]
    means: np.ndarray  # float32 [C, D]
    counts: np.ndarray  # int64 [C]: the number of crops in each mean.
    provenance: dict[str, str] = field(default_factory=dict)  # The attributes of the HDF5 group "origin".
    remaining_count: int = 0  # Crops not processed yet.
    skipped_count: int = 0  # Crops that could not be read.
    errors: list[str] = field(default_factory=list)  # The first _MAX_STORED_ERRORS distinct error messages.

    def add_batch(self, class_indices: list[int], features: np.ndarray, errors: list[str]) -> None:
        """Update the running means and the counters with one batch.

        Args:
            class_indices: The class of each of the N decoded crops.
            features: Their features [N, D].
            errors: One message for each crop of the batch that could not be read.
        """
        for index in set(class_indices):
            class_features = features[np.equal(class_indices, index)]
            self.counts[index] += len(class_features)
            self.means[index] += (class_features - self.means[index]).sum(0) / int(self.counts[index])
        self.remaining_count -= len(class_indices) + len(errors)
        self.skipped_count += len(errors)
        if errors:
            self.errors = list(dict.fromkeys(self.errors + errors))[:_MAX_STORED_ERRORS]


def is_class_means_file(path: Path) -> bool:
    """Test whether a path refers to a features file.

    Args:
        path: Any path. It need not exist.

    Returns:
        True if it has an HDF5 suffix or the HDF5 file signature.
    """
    return path.suffix.lower() in (".h5", ".hdf5") or h5py.is_hdf5(path)


def write_class_means(class_means: ClassMeans, path: Path) -> None:
    """Replace a features file atomically, because a killed in-place update can corrupt an HDF5 file.

    Args:
        class_means: The state to store.
        path: The output file. A symbolic link is followed.
    """
    string_datasets = {
        "classes": class_means.classes,
        "wnids": [wnid or "" for wnid in class_means.wnids],
        "problems": class_means.errors,
    }
    with write_atomically(path.resolve()) as temporary_path, temporary_path.open("w+b") as stream:
        with h5py.File(stream, "w") as file:
            file.attrs.update(
                version=FORMAT_VERSION, remaining=class_means.remaining_count, skipped=class_means.skipped_count
            )
            file.create_group("origin").attrs.update(class_means.provenance)
            file["means"], file["counts"] = class_means.means, class_means.counts
            for name, values in string_datasets.items():
                file[name] = np.array([value.encode(errors="replace") for value in values], h5py.string_dtype())
        stream.flush()
        os.fsync(stream.fileno())


def read_class_means(path: Path) -> ClassMeans:
    """Read a features file.

    Args:
        path: An HDF5 file. Only ``classes`` and ``means`` are required, so that other programs can write one.

    Returns:
        The stored state.

    Raises:
        ValueError: The file is corrupt, or its format version is newer than ``FORMAT_VERSION``.
    """
    with path.open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                version = int(file.attrs.get("version", FORMAT_VERSION))
                class_means = _parse_class_means(file) if version <= FORMAT_VERSION else None
        except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{path} is corrupt or not an HDF5 file of class means: {error}") from error
    if class_means is None:
        raise ValueError(f"{path} has format version {version}. Upgrade rfcn3000 to open it.")
    return class_means


def _parse_class_means(file: h5py.File) -> ClassMeans:
    def read_strings(name: str) -> list[str]:
        return list(file[name].asstr("utf-8")[:])

    classes, means = read_strings("classes"), np.asarray(file["means"], np.float32)
    wnids = [wnid or None for wnid in (read_strings("wnids") if "wnids" in file else [""] * len(classes))]
    counts = np.asarray(file.get("counts", np.ones(len(classes))), np.int64)
    if means.ndim != 2 or not len(set(classes)) == len(classes) == len(means) == len(wnids) == len(counts):
        raise ValueError(f"`classes` has {len(set(classes))} distinct names, but `means` has shape {means.shape}.")
    return ClassMeans(
        classes,
        wnids,
        means,
        counts,
        provenance=dict(file["origin"].attrs) if "origin" in file else {},
        remaining_count=int(file.attrs.get("remaining", 0)),
        skipped_count=int(file.attrs.get("skipped", 0)),
        errors=read_strings("problems") if "problems" in file else [],
    )

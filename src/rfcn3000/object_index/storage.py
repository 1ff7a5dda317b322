"""The HDF5 file of an object index. docs/reference/formats.md describes the format.

HDF5 does not survive a crash during a write, so a file is written once, renamed into place, and never modified.
"""

import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from rfcn3000.utils.file_io import write_atomically

_FORMAT_NAME, _FORMAT_VERSION = "rfcn3000 object index", 1
_COPY_ROW_COUNT = 2**14
_ALIGNMENT = 64  # Bytes. NumPy copies a whole unaligned array to read a few of its rows.
Columns = dict[str, np.ndarray]


class IndexSettings(NamedTuple):
    """What determines an image's stored objects."""

    model: str  # The model's fingerprint.
    image_size: int
    min_objectness: float
    frame_stride: int


class FileRecord(NamedTuple):
    """The state of one image or video file."""

    root: str  # The directory whose absence means that the file is unavailable, not deleted.
    size: int
    mtime_ns: int
    image_count: int = 0  # The number of images or frames that are indexed.
    is_complete: bool = False

    @property
    def signature(self) -> tuple[int, int]:
        """Differs when the file's content does."""
        return self.size, self.mtime_ns


# {column: (dtype kind, dimension count)} for each table.
_SCHEMA = {
    "files": {"path": ("S", 1), "root": ("S", 1), "is_complete": ("b", 1)}
    | dict.fromkeys(("size", "mtime_ns", "image_count"), ("i", 1)),
    "images": {"file_index": ("i", 1), "frame": ("i", 1), "time": ("f", 1)},
    "objects": dict.fromkeys(("image_index", "head_index", "label"), ("i", 1))
    | dict.fromkeys(("objectness", "scale", "norm", "log_normalizer", "label_probability"), ("f", 1))
    | dict.fromkeys(("embedding", "top_classes"), ("i", 2))
    | dict.fromkeys(("xyxy", "log_offsets", "top_probabilities"), ("f", 2)),
}


class IndexFile(NamedTuple):
    """The tables of a file. They are memory-mapped, and stay valid if the file is replaced."""

    settings: IndexSettings
    files: Columns
    images: Columns
    objects: Columns  # Empty if there are no images.

    def get_file_records(self) -> dict[str, FileRecord]:
        """Return {path: record}, in the order of ``files``."""
        rows = zip(*(self.files[name].tolist() for name in ("path", *FileRecord._fields)), strict=True)
        return {os.fsdecode(path): FileRecord(os.fsdecode(root), *rest) for path, root, *rest in rows}


def read_index_file(path: Path) -> IndexFile:
    """Open an index or a shard, and validate its structure."""
    hint = "Pass another path, or delete it and build the index again."
    with path.open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                is_index, version = file.attrs.get("format") == _FORMAT_NAME.encode(), file.attrs.get("version")
                if is_index and version <= _FORMAT_VERSION:
                    return _read_tables(file, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, OverflowError, AttributeError) as error:
            raise ValueError(f"{path} is corrupt or not an object index ({error}). {hint}") from error
    if is_index:
        raise ValueError(f"{path} has format version {version}. Upgrade rfcn3000 to open it.")
    raise ValueError(f"{path} is an HDF5 file, but not an object index. Pass another path.")


def write_shard(
    path: Path, settings: IndexSettings, records: Mapping[str, FileRecord], images: Columns, objects: Columns
) -> None:
    """Write tables that fit in memory, atomically."""
    with _create_index_file(path, settings, records, images) as group:
        for name, values in objects.items():
            group[name] = values


def merge_index_files(
    path: Path, parts: Sequence[Path], settings: IndexSettings, records: Mapping[str, FileRecord]
) -> None:
    """Write one index atomically, with one part open at a time.

    Args:
        path: The output file.
        parts: An index and its shards. An image that occurs in several is taken from the first.
        settings: Those of all parts.
        records: The files to keep. Images of other files, or of other versions of these, are dropped.
    """
    file_indices = {(name, record.signature): index for index, (name, record) in enumerate(records.items())}
    time_of_image: dict[tuple[int, int], float] = {}  # By (file index, frame), in the order of the output.
    image_maps, object_count = [], 0  # For each part, the output index of each image, or -1.
    for part in map(read_index_file, parts):
        file_map = [file_indices.get((name, record.signature)) for name, record in part.get_file_records().items()]
        image_map = np.full(len(part.images["frame"]), -1)
        rows = zip(*(part.images[name].tolist() for name in _SCHEMA["images"]), strict=True)
        for index, (old_file_index, frame, time) in enumerate(rows):
            if (file_index := file_map[old_file_index]) is not None and (file_index, frame) not in time_of_image:
                image_map[index] = len(time_of_image)
                time_of_image[file_index, frame] = time
        image_maps.append(image_map)
        object_count += int((image_map[part.objects["image_index"]] >= 0).sum()) if part.objects else 0

    images = create_image_columns([(*key, time) for key, time in time_of_image.items()])
    with _create_index_file(path, settings, records, images) as group:
        offset = 0
        for part, image_map in zip(map(read_index_file, parts), image_maps, strict=True):
            if not part.objects:
                continue
            for name, values in part.objects.items():
                group.require_dataset(name, (object_count, *values.shape[1:]), values.dtype, exact=True)
            kept_rows = np.flatnonzero(image_map[part.objects["image_index"]] >= 0)
            for start in range(0, len(kept_rows), _COPY_ROW_COUNT):
                chunk = kept_rows[start : start + _COPY_ROW_COUNT]
                for name, values in part.objects.items():
                    selected = image_map[values[chunk]] if name == "image_index" else values[chunk]
                    group[name][offset : offset + len(chunk)] = selected
                offset += len(chunk)
                release_pages(part.objects)


def release_pages(objects: Columns) -> None:
    """Unmap the pages that were read, so that a scan's resident memory is bounded. They stay in the system's cache."""
    if isinstance(content := objects["embedding"].base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        content.madvise(mmap.MADV_DONTNEED)


def concatenate_columns(tables: Sequence[Columns]) -> Columns:
    """Join the rows of tables that have the same columns."""
    return {name: np.concatenate([table[name] for table in tables]) for name in (tables[0] if tables else ())}


def create_image_columns(rows: Sequence[tuple[int, int, float]]) -> Columns:
    """Convert rows of (file index, frame, time) to the images table."""
    table = np.array(rows, [("file_index", np.int64), ("frame", np.int64), ("time", np.float64)])
    return {name: table[name] for name in _SCHEMA["images"]}


@contextmanager
def _create_index_file(
    path: Path, settings: IndexSettings, records: Mapping[str, FileRecord], images: Columns
) -> Iterator[h5py.Group]:
    """Write all but the objects table, and yield its group."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb+") as stream,
        h5py.File(stream, "w", alignment_interval=_ALIGNMENT) as file,
    ):
        for name, value in {"format": _FORMAT_NAME, "version": _FORMAT_VERSION, **settings._asdict()}.items():
            file.attrs[name] = np.bytes_(value) if isinstance(value, str) else value
        file["files/path"] = np.array([os.fsencode(name) for name in records], "S")
        file["files/root"] = np.array([os.fsencode(record.root) for record in records.values()], "S")
        for name in FileRecord._fields[1:]:
            dtype = bool if name == "is_complete" else np.int64
            file[f"files/{name}"] = np.array([getattr(record, name) for record in records.values()], dtype)
        for name, values in images.items():
            file[f"images/{name}"] = values
        yield file.create_group("objects")


def _read_tables(file: h5py.File, content: mmap.mmap) -> IndexFile:
    tables = []
    for table, schema in _SCHEMA.items():
        is_omitted = table == "objects" and not len(file[table]) and not len(file["images/frame"])
        columns = {} if is_omitted else {name: _map_dataset(file[table][name], content) for name in schema}
        for name, values in columns.items():
            if (values.dtype.kind, values.ndim) != schema[name] or len(values) != len(columns[next(iter(schema))]):
                raise ValueError(f"{table}/{name} has the type {values.dtype} and the shape {values.shape}")
        tables.append(columns)
    files, images, objects = tables
    for indices, targets in ((images["file_index"], files["path"]), (objects.get("image_index", ()), images["frame"])):
        if len(indices) and not 0 <= np.min(indices) <= np.max(indices) < len(targets):
            raise ValueError("a row refers to a missing file or image")
    model, image_size, min_objectness, frame_stride = (file.attrs[name] for name in IndexSettings._fields)
    return IndexFile(IndexSettings(model.decode(), int(image_size), float(min_objectness), int(frame_stride)), *tables)


def _map_dataset(dataset: h5py.Dataset, content: mmap.mmap) -> np.ndarray:
    """Return a view of the file's ``content``. A dataset that another tool has repacked is read instead."""
    offset = dataset.id.get_offset()
    if offset is None or offset % dataset.dtype.alignment or dataset.dtype.hasobject:
        return np.asarray(dataset)
    return np.ndarray(dataset.shape, dataset.dtype, content, offset)

"""Find the files to index, and tell a deleted file from one on a disk that is not mounted."""

import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from rfcn3000.checkpoint import PathLike
from rfcn3000.data.image_io import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_images
from rfcn3000.data.paths import walk_files
from rfcn3000.object_index.storage import FileRecord

_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)


def list_source_files(source: PathLike | Iterable[PathLike]) -> dict[str, FileRecord]:
    """Expand files, directories and globs to {absolute path: record}. Each must match at least one file."""
    records = {}
    find_root = cache(_find_root)
    for item in source if isinstance(source, Iterable) and not isinstance(source, str | bytes) else [source]:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"source must be files, directories or globs, got {type(item).__name__}.")
        if not os.fspath(item):
            raise ValueError("source is an empty string. Pass '.' for the working directory.")
        if os.path.isdir(directory := os.path.realpath(os.path.expanduser(item))):
            paths = {path: find_root(os.path.dirname(path), directory) for path in walk_files(directory, _SUFFIXES)}
            if not paths:
                raise FileNotFoundError(f"{item} has no images or videos. If it is on another disk, mount that.")
        else:
            parents = ((path.parent.resolve(), path.name) for path in find_images(item))
            paths = {str(parent / name): str(parent) for parent, name in parents}
        for path, root in paths.items():
            with suppress(FileNotFoundError):  # A broken link, or a file that was deleted since the listing.
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    records[path] = FileRecord(root, status.st_size, status.st_mtime_ns)
    return records


def find_missing_files(records: Mapping[str, FileRecord]) -> tuple[list[str], list[str]]:
    """Return the paths that are deleted, and those that are missing along with all others under their root."""
    is_available = cache(lambda root: any(walk_files(root, _SUFFIXES)))
    deleted: list[str] = []
    unavailable: list[str] = []
    for path, record in records.items():
        try:
            os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            is_deleted = is_available(record.root) and not os.path.islink(path)  # A link's target may be unmounted.
            (deleted if is_deleted else unavailable).append(path)
        except OSError:
            unavailable.append(path)
    return deleted, unavailable


def _find_root(directory: str, source_directory: str) -> str:
    """Return the last mount point or link on the way from ``source_directory`` to ``directory``, else the former."""
    ancestors = map(str, (directory, *Path(directory).parents))
    return next(path for path in ancestors if path == source_directory or os.path.islink(path) or os.path.ismount(path))

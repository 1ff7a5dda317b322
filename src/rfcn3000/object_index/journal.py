"""The directory in which an unfinished update keeps its lock and its results."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from rfcn3000.object_index.storage import (
    Columns,
    FileRecord,
    IndexSettings,
    concatenate_columns,
    create_image_columns,
    merge_index_files,
    write_shard,
)
from rfcn3000.utils.file_io import remove_temporary_files

_SHARD_INTERVAL = 10  # Seconds: the most work that a kill loses.


class Journal:
    """Buffers indexed images, and writes them as shards, which have the format of an index."""

    def __init__(self, index_path: Path) -> None:
        self._index_path, self.directory = index_path, index_path.with_name(f"{index_path.name}.partial")
        self._records: dict[str, FileRecord] = {}
        self._images: list[tuple[str, int, float, Columns]] = []
        self._flush_time = time.monotonic()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers. Afterwards, remove the directory unless it has shards."""
        lock = FileLock(self.directory / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise FileExistsError(f"Another process is updating {self._index_path}. Wait until it ends.") from None
        try:
            remove_temporary_files(self.directory)
            (self.directory / "merged.h5").unlink(missing_ok=True)
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
                self.directory.rmdir()
            lock.release()

    def list_shards(self) -> list[Path]:
        """Return the shards, oldest first."""
        return sorted(self.directory.glob(f"{'[0-9]' * 8}.h5"))

    def add_image(self, path: str, record: FileRecord, frame: int, seconds: float, objects: Columns) -> None:
        """Buffer an image or frame, with the record of its file that includes it."""
        self._images.append((path, frame, seconds, objects))
        self.set_record(path, record)

    def set_record(self, path: str, record: FileRecord) -> None:
        self._records[path] = record

    def flush_if_due(self, settings: IndexSettings) -> None:
        if time.monotonic() - self._flush_time >= _SHARD_INTERVAL:
            self.flush(settings)

    def flush(self, settings: IndexSettings) -> None:
        """Write the buffer as a shard."""
        if not self._records:
            return
        file_indices = {path: index for index, path in enumerate(self._records)}
        buffered = [image for image in self._images if image[0] in file_indices]  # In case add_image was interrupted.
        images = create_image_columns([(file_indices[path], frame, seconds) for path, frame, seconds, _ in buffered])
        tables = [
            objects | {"image_index": np.full(len(objects["xyxy"]), index, np.int32)}
            for index, (*_, objects) in enumerate(buffered)
        ]
        objects = concatenate_columns(tables)
        shard_index = max((int(shard.stem) + 1 for shard in self.list_shards()), default=0)
        write_shard(self.directory / f"{shard_index:08}.h5", settings, self._records, images, objects)
        self._records, self._images, self._flush_time = {}, [], time.monotonic()

    def commit(self, parts: Sequence[Path], settings: IndexSettings, records: Mapping[str, FileRecord]) -> None:
        """Replace the index with ``merge_index_files`` of these arguments, then delete the shards."""
        merge_index_files(merged_path := self.directory / "merged.h5", parts, settings, records)
        with suppress(OSError):  # There is no index yet, or the file system has no permissions.
            shutil.copymode(self._index_path, merged_path)
        merged_path.replace(self._index_path)
        for shard in self.list_shards():  # Oldest first, so that any that a kill leaves have the latest records.
            shard.unlink()

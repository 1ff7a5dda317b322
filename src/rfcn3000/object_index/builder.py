"""Creation and incremental update of an index."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, islice
from numbers import Integral
from pathlib import Path
from typing import Any

from rfcn3000.checkpoint import PathLike
from rfcn3000.data.image_io import is_video
from rfcn3000.data.streaming import OnError, stream_images
from rfcn3000.inference import InferenceConfig
from rfcn3000.model.rfcn import RFCN
from rfcn3000.object_index.earlier_weights import select_index_model
from rfcn3000.object_index.extraction import ObjectExtractor, get_default_image_size
from rfcn3000.object_index.fingerprint import compute_fingerprint, require_same_model
from rfcn3000.object_index.journal import Journal
from rfcn3000.object_index.sources import find_missing_files, list_source_files
from rfcn3000.object_index.storage import FileRecord, IndexSettings, read_index_file
from rfcn3000.utils.terminal import emit_warning, escape_error_messages

_DEFAULT_MIN_OBJECTNESS, _DEFAULT_FRAME_STRIDE = 0.1, 30


@dataclass(frozen=True)
class IndexUpdate:
    """What one call of ``Detector.build_index`` did, in numbers of files."""

    indexed_count: int  # New, changed or resumed.
    unchanged_count: int  # In the source, and already in the index.
    failed_count: int  # Unreadable, wholly or in part. The next call tries them again.
    removed_count: int  # No longer on the disk.


@escape_error_messages()
def build_index(
    model: RFCN,
    source: PathLike | Iterable[PathLike],
    path: PathLike,
    *,
    image_size: int | None,
    min_objectness: float | None,
    frame_stride: int | None,
    batch_size: int,
    overwrite: bool,
    remove_missing: bool,
    on_error: OnError | None,
    progress: bool,
) -> IndexUpdate:
    """Create or update an index. ``Detector.build_index`` describes the arguments."""
    requested = {"image_size": image_size, "min_objectness": min_objectness, "frame_stride": frame_stride}
    _validate_options(image_size, min_objectness, frame_stride, batch_size)
    index_path, listed = Path(path).expanduser().resolve(), list_source_files(source)
    if index_path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Pass the path of the index file, such as library.h5.")
    journal = Journal(index_path)
    with journal.lock():
        stored = {
            part: read_index_file(part).settings for part in [index_path, *journal.list_shards()] if part.exists()
        }
        if stored and not overwrite:
            model = select_index_model(model, index_path, next(iter(stored.values())).model)
        settings = _resolve_settings(model, requested, stored, index_path, overwrite)
        for shard in journal.list_shards():
            if stored[shard] != settings:
                shard.unlink()
        base = [index_path] if stored.get(index_path) == settings else []
        committed = read_index_file(index_path).get_file_records() if base else None
        records = dict(committed or {})
        for shard in journal.list_shards():
            records |= read_index_file(shard).get_file_records()

        removed_count = _remove_missing_files(records, listed, remove_missing)
        for name, record in listed.items():
            is_unchanged = name in records and records[name].signature == record.signature
            records[name] = records[name]._replace(root=record.root) if is_unchanged else record
        pending = [name for name in listed if not records[name].is_complete]
        indexer = _FileIndexer(model, settings, journal, records, batch_size, on_error, progress)
        try:
            indexer.index_files(pending)
        finally:
            journal.flush(settings)

        failed_count = sum(not records[name].is_complete for name in pending)
        records = {name: record for name, record in records.items() if record.image_count or record.is_complete}
        if records != committed or journal.list_shards():
            journal.commit([*base, *journal.list_shards()], settings, records)
    return IndexUpdate(len(pending) - failed_count, len(listed) - len(pending), failed_count, removed_count)


class _FileIndexer:
    """Runs the network on files, adds the results to the journal, and updates ``records``."""

    def __init__(
        self,
        model: RFCN,
        settings: IndexSettings,
        journal: Journal,
        records: dict[str, FileRecord],
        batch_size: int,
        on_error: OnError | None,
        progress: bool,
    ) -> None:
        self._extractor, self._settings = ObjectExtractor(model, settings), settings
        self._journal, self._records, self._batch_size, self._progress = journal, records, batch_size, progress
        self._on_error = on_error or (lambda error: emit_warning(f"Skipping an unreadable file. {error}"))

    def index_files(self, paths: list[str]) -> None:
        self._index_stream([path for path in paths if not is_video(path)])
        for path in filter(is_video, paths):  # One at a time, because only the end of its stream completes a video.
            if not self._index_stream([path], skip_count=self._records[path].image_count):
                self._records[path] = self._records[path]._replace(is_complete=True)
                self._journal.set_record(path, self._records[path])

    def _index_stream(self, paths: list[str], skip_count: int = 0) -> int:
        """Index all but the first ``skip_count`` images or frames of these files. Returns the number of errors."""
        error_count, settings, batch_size = 0, self._settings, self._batch_size

        def handle_error(error: Exception) -> None:
            nonlocal error_count
            error_count += 1
            self._on_error(error)

        images = stream_images(
            paths,
            settings.image_size,
            False,
            handle_error,
            self._progress,
            batch_size,
            frame_stride=settings.frame_stride,
        )
        with closing(images):
            for batch in batched(islice(images, skip_count, None), batch_size):
                for image, objects in zip(batch, self._extractor.extract_objects(batch), strict=True):
                    path, is_frame = str(image.source), is_video(image.source)
                    record = self._records[path]
                    record = record._replace(image_count=record.image_count + 1, is_complete=not is_frame)
                    self._records[path] = record
                    frame = (image.frame or 0) if is_frame else -1
                    self._journal.add_image(path, record, frame, image.time or 0, objects)
                self._journal.flush_if_due(settings)
        return error_count


def _validate_options(
    image_size: int | None, min_objectness: float | None, frame_stride: int | None, batch_size: int
) -> None:
    if image_size is not None and not isinstance(image_size, Integral):
        raise ValueError(f"image_size must be one long side in pixels, got {image_size!r}.")
    InferenceConfig(image_size=image_size, batch_size=batch_size)
    if min_objectness is not None and not 0 <= min_objectness <= 1:
        raise ValueError(f"min_objectness must be between 0 and 1, got {min_objectness}.")
    if frame_stride is not None and not (isinstance(frame_stride, Integral) and frame_stride >= 1):
        raise ValueError(f"frame_stride must be an integer of at least 1, got {frame_stride!r}.")


def _resolve_settings(
    model: RFCN, requested: Mapping[str, Any], stored: Mapping[Path, IndexSettings], index_path: Path, overwrite: bool
) -> IndexSettings:
    """Take each setting from ``requested``, else from this model's latest stored part, else from the defaults."""
    fingerprint = compute_fingerprint(model)
    defaults = IndexSettings(fingerprint, get_default_image_size(model), _DEFAULT_MIN_OBJECTNESS, _DEFAULT_FRAME_STRIDE)
    settings = next((other for other in reversed(list(stored.values())) if other.model == fingerprint), defaults)
    settings = settings._replace(**{name: value for name, value in requested.items() if value is not None})
    for other in () if overwrite else stored.values():
        require_same_model(index_path, other.model, fingerprint)
        for name, stored_value, value in zip(IndexSettings._fields, other, settings, strict=True):
            if stored_value != value:
                raise ValueError(
                    f"{index_path} has {name}={stored_value}, not {value}. Omit {name}, or index all files again with "
                    "overwrite=True (--overwrite on the command line)."
                )
    return settings


def _remove_missing_files(records: dict[str, FileRecord], listed: Mapping[str, FileRecord], remove_all: bool) -> int:
    """Remove the deleted files from ``records``, or with ``remove_all`` every missing file. Returns their count."""
    deleted, unavailable = find_missing_files({name: records[name] for name in records if name not in listed})
    if remove_all:
        deleted += unavailable
    elif unavailable:
        emit_warning(
            f"Keeping {len(unavailable):,} missing files in the index, such as {unavailable[0]}, because their disk "
            "may be unmounted. To remove them, pass remove_missing=True (--remove-missing on the command line)."
        )
    for name in deleted:
        del records[name]
    return len(deleted)

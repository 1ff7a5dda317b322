"""Search results, and their contact sheet."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

from PIL import Image

from rfcn3000.data.image_io import read_image
from rfcn3000.data.video_io import read_frames
from rfcn3000.object_index.storage import FileRecord
from rfcn3000.utils.contact_sheet import MAX_ROWS, THUMBNAIL_SIZE, Cell, draw_thumbnail_rows
from rfcn3000.utils.terminal import emit_warning

_COLUMN_COUNT = 8


@dataclass(frozen=True)
class Hit:
    """One object that ``ObjectIndex.search`` found."""

    source: str  # The absolute path of the image or video file.
    xyxy: tuple[float, ...]  # x1, y1, x2, y2, in pixels of the EXIF-transposed image
    confidence: float  # For a name, the score that predict gives. For an example, the correlation of the embeddings.
    class_name: str  # For an example, the label among all of the model's classes.
    frame: int | None = None  # Video only: frame index, from 0.
    time: float | None = None  # Video only: seconds since the first frame.


def draw_hits(hits: Sequence[Hit], records: Mapping[str, FileRecord]) -> Image.Image:
    """Draw each hit's crop, captioned with its rank, its confidence and its file's name."""
    visible = hits[: MAX_ROWS * _COLUMN_COUNT]
    hits_by_source: dict[str, list[Hit]] = defaultdict(list)
    for hit in visible:
        hits_by_source[hit.source].append(hit)
    thumbnails: dict[Hit, Image.Image] = {}
    for source, file_hits in hits_by_source.items():
        try:
            status = os.stat(source)
            if source in records and records[source].signature != (status.st_size, status.st_mtime_ns):
                raise ValueError(f"{source} has changed since it was indexed. Update the index.")
            for frame, image in _read_images(source, {hit.frame for hit in file_hits}):
                thumbnails |= {hit: _create_thumbnail(image, hit.xyxy) for hit in file_hits if hit.frame == frame}
        except (OSError, ValueError) as error:
            emit_warning(f"Drawing a gray thumbnail. {error}")
    cells = [
        Cell(f"{rank}. {hit.confidence:.2f} {hit.class_name}\n{_format_location(hit)}", thumbnails.get(hit))
        for rank, hit in enumerate(visible, start=1)
    ]
    omitted_count = len(hits) - len(visible)
    footer = "No hits" if not hits else f"{omitted_count} more hits are not shown" if omitted_count else ""
    return draw_thumbnail_rows([("", row) for row in batched(cells, _COLUMN_COUNT)], footer)


def _read_images(source: str, frames: set[int | None]) -> Iterator[tuple[int | None, Image.Image]]:
    """Yield an image file's image, or these frames of a video, which is decoded once."""
    frame_indices = {frame for frame in frames if frame is not None}
    if not frame_indices:
        yield None, read_image(source)
        return
    for decoded in read_frames(source, math.gcd(*frame_indices) or 1):
        if decoded.frame in frame_indices:
            yield decoded.frame, decoded.image
            frame_indices.remove(decoded.frame)
        if not frame_indices:
            return


def _create_thumbnail(image: Image.Image, xyxy: Sequence[float]) -> Image.Image:
    x1, y1, x2, y2 = xyxy
    scale = THUMBNAIL_SIZE / max(x2 - x1, y2 - y1)
    size = max(1, round((x2 - x1) * scale)), max(1, round((y2 - y1) * scale))
    return image.resize(size, box=(x1, y1, x2, y2), reducing_gap=3)


def _format_location(hit: Hit) -> str:
    name = os.path.basename(hit.source)
    return name if hit.time is None else f"{hit.time:.1f} s {name}"

"""Write detections as JSON Lines, CSV or MOTChallenge text."""

import csv
import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable

from rfcn3000.detections import Detections, is_later_frame
from rfcn3000.outputs.output_paths import PathLike
from rfcn3000.outputs.writer import Writer
from rfcn3000.utils.file_io import append_atomically

_CSV_COLUMNS = ("source", "frame", "time", "class_name", "class_id", "confidence", "x1", "y1", "x2", "y2")
_MONTH_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# Text that a spreadsheet parses as a formula, boolean, number or date, even if it is quoted.
_NEEDS_ESCAPING = re.compile(
    rf"\s*[-=+@'].*|[\t\r].*|true|false|(?=.*\d)[\d\s.,:/%$()+-]*(e|[ap]m|{_MONTH_PATTERN})?[\d\s.,:/%()+-]*",
    re.IGNORECASE | re.DOTALL,
)


def format_json_line(detections: Detections, drawn_path: str | None = None, **extra_fields: object) -> str:
    """Serialize one image's detections.

    Args:
        detections: The detections in one image or frame.
        drawn_path: Path of the copy with the boxes drawn, if there is one.
        extra_fields: More keys for the object.

    Returns:
        A JSON object, without a line break.
    """
    frame_fields = {} if detections.frame is None else {"frame": detections.frame, "time": detections.time}
    size = {"width": detections.image.width, "height": detections.image.height}
    image_fields = {"source": detections.source, **frame_fields, **size, "drawn": drawn_path}
    return json.dumps({**image_fields, "detections": detections.to_dicts(), **extra_fields})


class JsonLinesWriter(Writer):
    """Write one line of JSON per image or frame.

    Args:
        path: New file.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self._file = self._create_file(path, b"")

    def write(self, detections: Detections) -> None:
        append_atomically(self._file, f"{format_json_line(detections)}\n".encode())


class CsvWriter(Writer):
    """Write one CSV row per box. If the first result is from ``track``, the last column is tracker_id.

    Args:
        path: New file.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self._file = self._create_file(path, BOM_UTF8 + _encode_rows([_CSV_COLUMNS]))  # Excel needs the BOM.
        self._has_id_column: bool | None = None

    def write(self, detections: Detections) -> None:
        has_ids = detections.tracker_id is not None
        if self._has_id_column is None:
            if has_ids:
                append_atomically(self._file, b',"tracker_id"', trailer=b"\r\n")
            self._has_id_column = has_ids
        if has_ids and not self._has_id_column:
            raise ValueError("This CSV file has no tracker_id column. Write the results of track() to a new file.")
        image_cells = [
            _escape_cell(detections.source or ""),
            detections.frame,
            detections.time and round(detections.time, 4),
        ]
        rows = []
        for box in detections.to_dicts():
            class_cells = [_escape_cell(box["class_name"]), box["class_id"], round(box["confidence"], 4)]
            id_cells = [box.get("tracker_id")] if self._has_id_column else []
            rows.append([*image_cells, *class_cells, *(round(value, 2) for value in box["xyxy"]), *id_cells])
        append_atomically(self._file, _encode_rows(rows))


class MotWriter(Writer):
    """Write the tracks of one video as a MOTChallenge results file, with one line per box.

    Args:
        path: New file.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self._file = self._create_file(path, b"")
        self._previous: Detections | None = None

    def write(self, detections: Detections) -> None:
        if detections.tracker_id is None or detections.frame is None:
            raise ValueError("MotWriter needs tracker_id and frame. Pass it the results of track().")
        if self._previous is not None and not is_later_frame(self._previous, detections):
            raise ValueError("A MOT file holds one video, in frame order. Use a new MotWriter for each video.")
        lines = []
        for box in detections.to_dicts():
            x1, y1, x2, y2 = box["xyxy"]
            xywh = f"{x1 + 1:.2f},{y1 + 1:.2f},{x2 - x1:.2f},{y2 - y1:.2f}"  # Pixels and frames are counted from 1.
            lines.append(f"{detections.frame + 1},{box['tracker_id']},{xywh},{box['confidence']:.4f},-1,-1,-1\n")
        append_atomically(self._file, "".join(lines).encode())
        self._previous = detections


def _encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _escape_cell(cell: str) -> str:
    return f"'{cell}" if _NEEDS_ESCAPING.fullmatch(cell) else cell

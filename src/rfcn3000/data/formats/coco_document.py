"""Load a COCO JSON file, for both the dataset reader and ``outputs.CocoWriter``."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rfcn3000.data.paths import read_text
from rfcn3000.data.validation import parse_finite_numbers, parse_size

type JsonObject = dict[str, Any]
SECTIONS = ("images", "categories", "annotations")


class CocoImage(NamedTuple):
    id: Any
    file_name: str  # The coco_url if there is no file_name, or "" if there is neither.
    declared_size: tuple[float, float] | None
    entry: JsonObject


class CocoDocument(NamedTuple):
    """The sections of a file. Every image and category has an id, which keeps its JSON type."""

    images: list[CocoImage]
    categories: list[JsonObject]
    annotations: list[JsonObject]


def load_coco_document(path: Path, text: str | None = None, optional_sections: Collection[str] = ()) -> CocoDocument:
    """Parse a file and validate its structure, or raise a ValueError.

    Args:
        path: JSON file.
        text: Its content, if the caller has read it.
        optional_sections: Those of ``SECTIONS`` that count as empty if they are missing.

    Returns:
        Its sections.
    """
    with wrap_recursion_error(path):
        try:
            content = json.loads(read_text(path, "replace") if text is None else text)
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: {error}") from None
        sections = []
        for name in SECTIONS:
            entries = content.get(name) if isinstance(content, dict) else None
            entries = [] if entries is None and name in optional_sections else entries
            if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
                raise ValueError(f"{path} is not in COCO format: it needs {name!r}, a list of objects.")
            sections.append(entries)
        images, categories, annotations = sections
        for entry_type, entries in (("image", images), ("category", categories)):
            for number, entry in enumerate(entries, start=1):
                if entry.get("id") is None:
                    raise ValueError(f"{path}, {entry_type} {number} has no 'id'.")
        return CocoDocument(list(map(_parse_image, images)), categories, annotations)


@contextmanager
def wrap_recursion_error(path: Path) -> Iterator[None]:
    """Raise a ValueError for nesting that the parser rejects, or that it accepts but ``str`` does not.

    Args:
        path: The file that the message names.
    """
    try:
        yield
    except RecursionError:
        raise ValueError(f"Cannot read {path}: its JSON is nested too deeply.") from None


def normalize_id(coco_id: object) -> str:
    """Normalize an image or category id for comparison.

    Args:
        coco_id: Id of any JSON type.

    Returns:
        A key that is the same for 7, 7.0 and "7".
    """
    return str(int(coco_id) if isinstance(coco_id, float) and coco_id.is_integer() else coco_id)


def parse_bbox(annotation: JsonObject) -> tuple[float, float, float, float] | None:
    """Parse an annotation's "bbox".

    Args:
        annotation: An entry of "annotations".

    Returns:
        x1, y1, x2, y2, or None unless it is a list of four finite numbers.
    """
    bbox = annotation.get("bbox")
    values = parse_finite_numbers(bbox) if isinstance(bbox, list) else None
    if values is None or len(values) != 4:
        return None
    x, y, width, height = values
    return x, y, x + width, y + height


def _parse_image(entry: JsonObject) -> CocoImage:
    file_name = str(entry.get("file_name") or entry.get("coco_url") or "").strip()
    return CocoImage(entry["id"], file_name, parse_size(entry.get("width"), entry.get("height")), entry)

"""The layout of a contact sheet: rows of captioned thumbnails."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from rfcn3000.utils.terminal import escape_control_characters

THUMBNAIL_SIZE, _LINE_HEIGHT, _MARGIN = 112, 18, 6  # Pixels.
MAX_ROWS = 400  # A JPEG's height is limited to 65,500 pixels.
_ROW_HEIGHT = THUMBNAIL_SIZE + 2 * _LINE_HEIGHT + _MARGIN
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


class Cell(NamedTuple):
    caption: str  # One line, or two in a row without a heading. Long lines are truncated.
    thumbnail: Image.Image | None  # At most THUMBNAIL_SIZE on each side. None is drawn as a gray square.


def get_sheet_format(path: Path) -> str:
    """Return Pillow's name for the format of a ``--sheet`` path."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--sheet must end in .png or .jpg, got {path}.")
    return _FORMATS[path.suffix.lower()]


def draw_thumbnail_rows(rows: Sequence[tuple[str, Sequence[Cell]]], footer: str) -> Image.Image:
    """Draw a contact sheet.

    Args:
        rows: At most ``MAX_ROWS`` pairs of a heading, which may be empty, and the cells under it.
        footer: A line below the last row.

    Returns:
        An RGB image.
    """
    width = _MARGIN + max([2, *(len(cells) for _, cells in rows)]) * (THUMBNAIL_SIZE + _MARGIN)
    sheet = Image.new("RGB", (width, len(rows) * _ROW_HEIGHT + _LINE_HEIGHT + _MARGIN), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row_index, (heading, cells) in enumerate(rows):
        top = _MARGIN + row_index * _ROW_HEIGHT
        draw.text((_MARGIN, top), heading, "navy", font)
        top += _LINE_HEIGHT if heading else 0
        for column_index, (caption, thumbnail) in enumerate(cells):
            left = _MARGIN + column_index * (THUMBNAIL_SIZE + _MARGIN)
            thumbnail = thumbnail or Image.new("RGB", (THUMBNAIL_SIZE, THUMBNAIL_SIZE), "lightgrey")
            x_offset, y_offset = ((THUMBNAIL_SIZE - side) // 2 for side in thumbnail.size)
            sheet.paste(thumbnail, (left + x_offset, top + y_offset))
            for line_index, line in enumerate(map(escape_control_characters, caption.split("\n", 1))):
                while draw.textlength(line, font) > THUMBNAIL_SIZE:
                    line = line.removesuffix("...")[:-1] + "..."
                draw.text((left, top + THUMBNAIL_SIZE + 1 + line_index * _LINE_HEIGHT), line, "black", font)
    draw.text((_MARGIN, len(rows) * _ROW_HEIGHT), footer, "navy", font)
    return sheet

"""Draw boxes and captions on an image, with font fallback for non-ASCII text."""

import colorsys
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from numbers import Integral
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rfcn3000.utils.terminal import emit_warning, escape_control_characters

Box = tuple[float, float, float, float]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
_MIN_FONT_SIZE = 11
_MAX_PIXEL_SIZE = 1000
_MAX_COVERAGE, _MIN_FONT_SCALE = 0.12, 0.5  # In a crowd, the font shrinks to limit the captions' share of the image.
_CHARACTER_AREA = 0.7  # The area of a caption for each character, in units of font_size ** 2.
# Applied in order. The first splits ASCII from other text, which keeps right-to-left words in one run; the second
# splits at spaces.
_RUN_PATTERNS = (r"[ -~]+|[^ -~]+(?: +[^ -~]+)*", r" |[^ ]+")
_FONT_STYLE_PATTERN = re.compile("bold|italic|oblique|mono|condensed|light|thin|black", re.IGNORECASE)


class FontRun(NamedTuple):
    """A substring that is rendered in one font."""

    text: str
    font: Font | None  # None if no installed font has all its glyphs.


class _Caption(NamedTuple):
    runs: list[tuple[str, Font]]
    font_size: int

    @property
    def padding(self) -> int:
        return _compute_line_width(self.font_size)

    @property
    def size(self) -> tuple[float, float]:
        text_width = sum(font.getlength(text) for text, font in self.runs)
        return text_width + 2 * self.padding, self.font_size + 2 * self.padding


def draw_boxes(
    image: Image.Image,
    boxes: Sequence[Box],
    captions: Sequence[str],
    class_ids: Sequence[int],
    line_width: int | None = None,
    font_size: int | None = None,
) -> Image.Image:
    """Draw captioned boxes. In a crowd, captions are smaller, and one that would overlap another is omitted.

    Args:
        image: An RGB image. It is not modified.
        boxes: (x1, y1, x2, y2) in pixels. Earlier boxes are drawn on top, and their captions have priority.
        captions: The text for each box, or "" for none.
        class_ids: The id that selects the color of each box. It also replaces text that no installed font can render.
        line_width: The width of a box's outline in pixels. The default scales with the image.
        font_size: The height of a caption's text in pixels. The default scales with the image and the caption count.

    Returns:
        An annotated copy of ``image``.
    """
    _validate_pixel_size("line_width", line_width)
    _validate_pixel_size("font_size", font_size)
    canvas = image.copy()
    draw = ImageDraw.Draw(canvas)
    default_font_size = max(_MIN_FONT_SIZE, round(min(sum(image.size) / 80, min(image.size) / 10)))
    line_width = line_width or _compute_line_width(default_font_size)
    for box, class_id in zip(boxes[::-1], class_ids[::-1], strict=True):
        draw.rectangle(box, outline=_compute_color(class_id), width=line_width)
    font_size = font_size or _reduce_font_size(default_font_size, captions, image.size)
    for caption_box, caption, class_id in _lay_out_captions(boxes, captions, class_ids, font_size, image.size):
        draw.rectangle(caption_box, fill=_compute_color(class_id))
        left, baseline = caption_box[0] + caption.padding, caption_box[1] + caption.padding + 0.84 * caption.font_size
        for text, font in caption.runs:
            draw.text((left, baseline), text, "black", font, anchor="ls")
            left += font.getlength(text)
    return canvas


def _validate_pixel_size(name: str, value: int | None) -> None:
    if value is not None and not (isinstance(value, Integral) and 1 <= value <= _MAX_PIXEL_SIZE):
        raise ValueError(f"{name} must be None or an integer from 1 to {_MAX_PIXEL_SIZE}, got {value!r}.")


def _reduce_font_size(font_size: int, captions: Sequence[str], image_size: tuple[int, int]) -> int:
    """Reduce ``font_size`` until the captions are estimated to cover at most ``_MAX_COVERAGE`` of the image."""
    area = _CHARACTER_AREA * font_size**2 * sum(map(len, captions))
    scale_factor = math.sqrt(_MAX_COVERAGE * math.prod(image_size) / max(area, 1))
    return max(_MIN_FONT_SIZE, round(font_size * min(1, max(_MIN_FONT_SCALE, scale_factor))))


def _lay_out_captions(
    boxes: Sequence[Box], captions: Sequence[str], class_ids: Sequence[int], font_size: int, image_size: tuple[int, int]
) -> list[tuple[Box, _Caption, int]]:
    """Position each caption that has a free position. Return its box, its rendering and its class id."""
    # The first box of each class goes first, so that a box without a caption can be identified by its color.
    first_indices = {class_id: index for index, class_id in reversed(list(enumerate(class_ids)))}
    layout = []
    caption_boxes = np.empty((0, 4))
    for index in sorted(range(len(boxes)), key=lambda index: index != first_indices[class_ids[index]]):
        if not captions[index].strip():
            continue
        caption = _fit_caption(captions[index], class_ids[index], font_size, image_size[0])
        if caption_box := _find_free_caption_box(boxes[index], caption.size, image_size, caption_boxes):
            layout.append((caption_box, caption, class_ids[index]))
            caption_boxes = np.vstack([caption_boxes, caption_box])
    return layout


def _compute_line_width(font_size: int) -> int:
    return max(2, font_size // 6)


def _compute_color(class_id: int) -> str:
    """Return a light hex color. A golden-ratio hue step makes consecutive ids distinguishable."""
    rgb = colorsys.hsv_to_rgb((0.3 + 0.618034 * class_id) % 1, 0.6, 1)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in rgb)


def _fit_caption(text: str, class_id: int, font_size: int, image_width: int) -> _Caption:
    """Create a caption, with a smaller font if it would be wider than the image."""
    caption = _create_caption(text, class_id, font_size)
    max_font_size = max(_MIN_FONT_SIZE, int(font_size * image_width / caption.size[0]))
    return _create_caption(text, class_id, max_font_size) if max_font_size < font_size else caption


def _create_caption(text: str, class_id: int, font_size: int) -> _Caption:
    runs = []
    for run_text, font in split_font_runs(escape_control_characters(" ".join(text.split())), font_size):
        if font is None:
            emit_warning(
                f"No installed font has glyphs for {run_text!r}, so it is drawn as #{class_id}. Install one: on Debian "
                "or Ubuntu, apt-get install fonts-noto-core fonts-noto-cjk."
            )
        runs.append((run_text, font) if font else (f"#{class_id}", _load_default_font(font_size)))
    return _Caption(runs, font_size)


def _find_free_caption_box(
    box: Box, caption_size: tuple[float, float], image_size: tuple[int, int], occupied_boxes: np.ndarray
) -> Box | None:
    """Find the first position at a corner of ``box``, inside the image, that avoids ``occupied_boxes`` [N, 4]."""
    width, height = caption_size
    tops = (box[1] - height, box[1], box[3] - height, box[3], box[1] + height)
    corners = np.array([(left, top) for left in (box[0], box[2] - width) for top in tops])
    corners = np.minimum(corners, np.subtract(image_size, caption_size)).clip(0)
    candidates, occupied = np.hstack([corners, corners + caption_size]), occupied_boxes[:, None]
    overlap_sizes = np.minimum(candidates[:, 2:], occupied[..., 2:]) - np.maximum(candidates[:, :2], occupied[..., :2])
    free_boxes = candidates[(overlap_sizes.min(2) < 1).all(0)]
    return tuple(free_boxes[0].tolist()) if len(free_boxes) else None


def split_font_runs(text: str, font_size: int, patterns: tuple[str, ...] = _RUN_PATTERNS) -> list[FontRun]:
    """Select fonts for a text. Several may be required, because many non-Latin fonts have no digits.

    Args:
        text: One line of text.
        font_size: The font size in pixels.
        patterns: Regular expressions that split ``text`` into successively shorter runs while no font covers a run.

    Returns:
        The runs in order: a single one if any font has all the glyphs.
    """
    font = _select_font(text, font_size)
    if font or not patterns:
        return [FontRun(text, font)]
    return [run for part in re.findall(patterns[0], text) for run in split_font_runs(part, font_size, patterns[1:])]


def _select_font(text: str, font_size: int) -> Font | None:
    if text.isascii():
        return _load_default_font(font_size)
    # All digits map to 0, so captions that differ only in their score have the same cache key.
    path = _find_font_path(frozenset(re.sub("[0-9]", "0", text)))
    return _load_font(path, font_size) if path else None


@lru_cache(maxsize=16)
def _load_default_font(font_size: int) -> Font:
    """Load Pillow's bundled font, which covers little more than ASCII."""
    return ImageFont.load_default(font_size)


@lru_cache(maxsize=16)
def _load_font(path: str, font_size: int) -> Font:
    return ImageFont.truetype(path, font_size)


@lru_cache(maxsize=4096)
def _find_font_path(characters: frozenset[str]) -> str | None:
    from matplotlib.ft2font import FT2Font

    for path in _list_font_paths():
        with suppress(OSError, RuntimeError):
            font = FT2Font(path)
            if font.scalable and all(font.get_char_index(ord(character)) for character in characters):
                return path
    return None


@cache
def _list_font_paths() -> list[str]:
    """List matplotlib's bundled DejaVu Sans, then the system fonts, with regular sans-serif fonts first."""
    from matplotlib import font_manager, get_data_path

    def get_sort_key(path: str) -> tuple[bool, bool, str]:
        name = os.path.basename(path).lower()
        return bool(_FONT_STYLE_PATTERN.search(name)), "sans" not in name, name

    # A last-resort font maps every character to a placeholder glyph.
    system_paths = [path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower()]
    return [os.path.join(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), *sorted(system_paths, key=get_sort_key)]

"""Draw a contact sheet: one row of captioned thumbnails per superclass."""

from collections.abc import Mapping

from PIL import Image

from rfcn3000.superclasses.crops import ClassCrop, CropSource, decode_crops
from rfcn3000.utils.contact_sheet import MAX_ROWS, THUMBNAIL_SIZE, Cell, draw_thumbnail_rows

_CANDIDATES_PER_CLASS = 4


def draw_contact_sheet(rows: Mapping[str, list[tuple[str, int]]], source: CropSource, columns: int) -> Image.Image:
    """Draw the first ``MAX_ROWS`` rows. A class with no readable crop gets a gray thumbnail.

    Args:
        rows: {row title: [(caption, class index in ``source``)]}.
        source: The crops to select thumbnails from.
        columns: The maximum number of thumbnails per row.

    Returns:
        An RGB image.
    """
    if columns < 1:
        raise ValueError(f"columns must be at least 1, got {columns}.")
    if not rows:
        raise ValueError("Cannot draw a contact sheet: `data` contains none of the classes in the superclass map.")
    visible_rows = {title: row[:columns] for title, row in list(rows.items())[:MAX_ROWS]}
    thumbnails = _load_thumbnails(source, {class_index for row in visible_rows.values() for _, class_index in row})
    sheet_rows = []
    for title, row in visible_rows.items():
        omitted_count = len(rows[title]) - len(row)
        heading = f"Superclass {title}" + (f", {omitted_count} not shown" if omitted_count else "")
        sheet_rows.append((heading, [Cell(caption, thumbnails.get(class_index)) for caption, class_index in row]))
    omitted_count = len(rows) - len(visible_rows)
    return draw_thumbnail_rows(sheet_rows, f"{omitted_count} more groups are not shown" if omitted_count else "")


def _load_thumbnails(source: CropSource, class_indices: set[int]) -> dict[int, Image.Image]:
    """For each class, decode the largest readable crop among ``_CANDIDATES_PER_CLASS`` candidates."""
    candidates = [crop for crop in source.iterate_crops(_CANDIDATES_PER_CLASS) if crop.class_index in class_indices]
    thumbnails: dict[int, Image.Image] = {}
    for crop in sorted(candidates, key=_compute_short_side, reverse=True):
        if crop.class_index not in thumbnails:
            (result,) = decode_crops([crop], (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            if not isinstance(result, str):
                thumbnails[crop.class_index] = result
    return thumbnails


def _compute_short_side(crop: ClassCrop) -> float:
    return min(crop.box[2] - crop.box[0], crop.box[3] - crop.box[1]) if crop.box else 0

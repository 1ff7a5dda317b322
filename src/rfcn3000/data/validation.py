"""Validate and sanitize parsed annotations.

A warning is a problem that is corrected or skipped, and counted. An error is one that stops the reader.
"""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from rfcn3000.data import orientation
from rfcn3000.data.dataset import AnnotationWarnings, DetectionDataset, Samples, clean_class_name
from rfcn3000.data.decoding import ImageInfo
from rfcn3000.vocabulary.lookup import normalize_class_name

MAX_NORMALIZED_COORDINATE = 2  # A normalized box may cross the image edge, but a larger value must be in pixels.
WNID = re.compile(r"n\d{8}")
_FLAG_VALUES = dict.fromkeys(("", "0", "0.0", "false", "no", "none", "unspecified"), False)
_FLAG_VALUES |= dict.fromkeys(("1", "1.0", "true", "yes"), True)

# Readers parse each image and each COCO annotation in this context. If it suppresses an error, they skip that item.
type ErrorHandler = AbstractContextManager[object]
type SplitReaders = dict[str, Callable[[ErrorHandler], DetectionDataset]]  # A lazy reader for each split name.
RAISE_ERRORS: ErrorHandler = nullcontext()


class ErrorCollector(AbstractContextManager[object]):
    """An error handler that suppresses ValueError and OSError, and records their messages."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if is_collected := isinstance(error, ValueError | OSError):
            self.messages.append(str(error))
        return is_collected


class BoxAnnotation(NamedTuple):
    """One box in pixels, before sanitizing."""

    x1: float
    y1: float
    x2: float
    y2: float
    label: int
    is_crowd: bool = False
    is_ignored: bool = False
    rotation: float = 0  # Degrees, about the center.
    record_number: int = 0  # The 1-based number of its line, object or annotation in the file.
    area: float = math.nan


class ImageAnnotation(NamedTuple):
    """One image's annotations, before sanitizing."""

    path: str
    info: ImageInfo
    boxes: Sequence[BoxAnnotation] = ()
    annotation_path: str | None = None
    declared_size: tuple[float, float] | None = None  # Width and height according to the annotation file.
    id: Any = None


def parse_finite_numbers(values: Any) -> list[float] | None:
    """Parse numbers from an annotation file.

    Args:
        values: Iterable of numbers or strings.

    Returns:
        The values as floats, or None unless all are finite numbers.
    """
    with suppress(TypeError, ValueError, OverflowError):
        numbers = [float(value) for value in values]
        if all(map(math.isfinite, numbers)):
            return numbers
    return None


def parse_flag(value: object, field_name: str, location: str) -> bool:
    """Parse a boolean from an annotation file, or raise a ValueError.

    Args:
        value: Such as 1, "0", "true" or None.
        field_name: The field, for the error message.
        location: The file and record, for the error message.

    Returns:
        The flag. A missing value is False.
    """
    flag = _FLAG_VALUES.get(str(value).strip().lower())
    if flag is None:
        raise ValueError(f"{location} has {field_name} {value!r:.80}; expected 0 or 1.")
    return flag


def parse_class_name(value: object, location: str) -> str:
    """Parse a class name from an annotation file, or raise a ValueError.

    Args:
        value: The name as written.
        location: The file and record, for the error message.

    Returns:
        The result of ``clean_class_name``.
    """
    name = clean_class_name(str(value)) if isinstance(value, str | int | float) else ""
    if not name:
        raise ValueError(f"{location} has no name.")
    if re.search("[\0\ufffd]", name):
        raise ValueError(f"{location} has the name {name[:80]!r}, which is not valid text. Save the file as UTF-8.")
    return name


def parse_size(width: object, height: object) -> tuple[float, float] | None:
    """Parse an image size from an annotation file.

    Args:
        width: Declared width.
        height: Declared height.

    Returns:
        Width and height, or None if either is missing or a placeholder such as 0.
    """
    size = parse_finite_numbers((width, height))
    return (size[0], size[1]) if size and min(size) > 0 else None


def build_dataset(
    classes: list[str],
    annotations: Iterable[ImageAnnotation],
    record_name: str,
    wnids: list[str] | None = None,
    is_one_based: bool = False,
) -> DetectionDataset:
    """Correct and sanitize parsed annotations, and store them in flat arrays.

    Args:
        classes: Class names, indexed by label.
        annotations: One entry per image.
        record_name: What messages call a box's record: "line", "object" or "annotation".
        wnids: Each class's declared WordNet id, or "". A name such as "n01440764" is its own id.
        is_one_based: Whether the corners are 1-based, inclusive pixel indices.

    Returns:
        A dataset whose boxes are distinct, are in the display frame, have positive area and lie inside their images.
    """
    images, values, box_counts = [], array("d"), array("q")
    for image in tqdm(annotations, "read annotations", unit="image", delay=2, disable=None, leave=False):
        images.append(image._replace(boxes=()))
        box_counts.append(len(image.boxes))
        first_boxes: dict[object, BoxAnnotation] = {}  # By all fields but record_number and area.
        for box in image.boxes:
            values.extend((*box, first_boxes.setdefault(box[:-2], box) is not box))
    table = np.asarray(values).reshape(-1, len(BoxAnnotation._fields) + 1)
    labels, is_crowd, is_ignored, rotations, record_numbers, areas, is_duplicate = table[:, 4:].T
    paths, image_indices = [image.path for image in images], np.repeat(np.arange(len(images)), box_counts)

    def format_locations(box_mask: np.ndarray) -> Iterator[str]:
        for index in np.flatnonzero(box_mask):
            yield f"{images[image_indices[index]].annotation_path}, {record_name} {record_numbers[index]:.0f}"

    annotation_warnings, written = AnnotationWarnings(), table[:, :4].clip(-1e18, 1e18)
    box_pairs = np.stack([_correct_boxes(written, rotations, is_one_based), written], axis=1)
    boxes_by_image = list(zip(images, np.split(box_pairs.reshape(-1, 4), 2 * np.cumsum(box_counts))[:-1], strict=True))
    stored_frame_images = _convert_stored_frame_boxes(boxes_by_image, annotation_warnings)
    _reject_resized_images(
        [pair for pair in boxes_by_image if len(pair[1]) and pair[0].path not in stored_frame_images]
    )
    image_sizes = np.array([image.info.size for image in images]).reshape(-1, 2)[image_indices]
    boxes, keep, warning_masks = _sanitize_boxes(box_pairs[:, 0], image_sizes)
    if keep.any() and written.max() <= MAX_NORMALIZED_COORDINATE and (written % 1).any():
        raise ValueError(
            f"{next(format_locations(keep))} and all other boxes lie within {MAX_NORMALIZED_COORDINATE} pixels of the "
            "origin. Their coordinates appear to have been divided by the image size once too often."
        )
    warning_masks["rotated boxes, replaced by their enclosing boxes"] = keep & (rotations % 180 != 0)
    warning_masks["duplicate boxes, dropped"] = keep & (is_duplicate != 0)
    for description, box_mask in warning_masks.items():
        annotation_warnings.add(description, format_locations(box_mask), int(box_mask.sum()))
    declared = zip(classes, wnids or [""] * len(classes), strict=True)
    class_wnids = [wnid or (name if WNID.fullmatch(name) else None) for name, wnid in declared]
    similar = _find_similar_names([name for name, wnid in zip(classes, class_wnids, strict=True) if not wnid])
    annotation_warnings.add("class names that differ only in case or spacing, not merged", similar, len(similar))

    def create_samples(boxes: np.ndarray, is_crowd: np.ndarray, keep: np.ndarray, **fields: Any) -> Samples:
        return Samples(paths, image_indices[keep], boxes[keep], labels[keep].astype(int), is_crowd[keep] != 0, **fields)

    uncorrected, ids, keep = None, [image.id for image in images], keep & (is_duplicate == 0)
    if is_one_based or rotations.any() or is_duplicate.any() or is_ignored.any():
        written_boxes, written_keep, _ = _sanitize_boxes(box_pairs[:, 1], image_sizes)
        uncorrected = create_samples(written_boxes, is_crowd, written_keep)
    samples = create_samples(
        boxes,
        is_crowd + is_ignored,
        keep,
        areas=None if np.isnan(areas).all() else areas[keep].astype(np.float32),
        ids=None if None in ids else ids,
        is_ignored=(is_ignored > is_crowd)[keep] if is_ignored.any() else None,
        uncorrected=uncorrected,
    )
    return DetectionDataset(classes, class_wnids, samples, annotation_warnings, stored_frame_images=stored_frame_images)


def _correct_boxes(boxes: np.ndarray, rotations: np.ndarray, is_one_based: bool) -> np.ndarray:
    """Convert boxes [B, 4] to 0-based edges, and enclose them after rotation by ``rotations`` [B] degrees."""
    is_swapped = boxes[:, :2] - 1 > boxes[:, 2:]
    boxes = boxes - is_one_based * np.hstack([~is_swapped, is_swapped])
    centers, half_sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, abs(boxes[:, 2:] - boxes[:, :2]) / 2
    angles = np.radians(rotations[:, None] % 180)
    extents = half_sizes * abs(np.cos(angles)) + half_sizes[:, ::-1] * np.sin(angles)
    return np.where(angles != 0, np.hstack([centers - extents, centers + extents]), boxes)


def _convert_stored_frame_boxes(
    boxes_by_image: list[tuple[ImageAnnotation, np.ndarray]], annotation_warnings: AnnotationWarnings
) -> dict[str, ImageInfo]:
    """Convert stored-frame boxes to the display frame in place, and return the affected images by path."""
    frames = [orientation.is_in_stored_frame(boxes, image.info, image.declared_size) for image, boxes in boxes_by_image]
    is_default, stored_frame_images = orientation.is_stored_frame_default(frames), {}
    for (image, boxes), is_stored in zip(boxes_by_image, frames, strict=True):
        if image.annotation_path is None:
            annotation_warnings.add("images without an annotation file, treated as background", [image.path])
        elif is_stored or (is_default and image.info.orientation != 1):
            annotation_warnings.add("images annotated before EXIF transposition, boxes transposed", [image.path])
            boxes[:], stored_frame_images[image.path] = (
                orientation.convert_to_display_frame(boxes, image.info),
                image.info,
            )
        elif len(boxes) and image.declared_size not in (None, image.info.size):
            annotation_warnings.add("images whose size differs from the declared size, boxes unchanged", [image.path])
    return stored_frame_images


def _reject_resized_images(boxes_by_image: list[tuple[ImageAnnotation, np.ndarray]]) -> None:
    """Raise if most images have boxes that fit only the declared size. A single mismatch is tolerated."""
    mismatches = [
        (image, size)
        for image, boxes in boxes_by_image
        if (size := image.declared_size) and size != image.info.size
        if orientation.compute_box_overflow(boxes, size) <= 1 < orientation.compute_box_overflow(boxes, image.info.size)
    ]
    if len(mismatches) > max(1, len(boxes_by_image) / 2):
        image, (width, height) = mismatches[0]
        raise ValueError(
            f"{image.annotation_path} has boxes for an image of {width:g} by {height:g} pixels, but {image.path} is "
            f"{' by '.join(map(str, image.info.size))}. {len(mismatches):,} images appear to have been resized or "
            "rotated after annotation. Use the original images, or scale the annotations."
        )


def _find_similar_names(names: list[str]) -> list[str]:
    spellings_by_name = defaultdict(list)
    for name in dict.fromkeys(names):
        spellings_by_name[normalize_class_name(name)].append(repr(name))
    return [" and ".join(spellings) for spellings in spellings_by_name.values() if len(spellings) > 1]


def _sanitize_boxes(raw_boxes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Order boxes [B, 4] and clip them to image sizes [B, 2]. Return them, a keep mask and each warning's mask [B]."""
    ordered = np.sort(raw_boxes.reshape(-1, 2, 2), axis=1)  # [B, corner, axis]
    clipped = ordered.clip(0, sizes[:, None]).astype(np.float32)
    has_area, keep = ((corners[:, 0] < corners[:, 1]).min(axis=1) for corners in (ordered, clipped))
    warning_masks = {
        "boxes without area, dropped": ~has_area,
        "boxes outside the image, dropped": has_area & ~keep,
        "boxes with swapped corners, reordered": keep & (raw_boxes[:, :2] > raw_boxes[:, 2:]).any(axis=1),
        # An overflow of up to 1 pixel is a rounding error, and is clipped silently.
        "boxes crossing the image edge, clipped": keep & (abs(ordered - clipped) > 1.001).any(axis=(1, 2)),
    }
    return clipped.reshape(-1, 4), keep, warning_masks

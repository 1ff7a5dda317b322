"""Convert boxes between the two coordinate frames of an image with an EXIF orientation.

The stored frame is that of the pixels in the file. The display frame is that of the EXIF-transposed image, and is the
one that the rest of the package uses. Annotation tools differ in which they write.
"""

from collections.abc import Iterable

import numpy as np

from rfcn3000.data.decoding import ImageInfo

_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_FLIPPED_AXES = {2: (0,), 3: (0, 1), 4: (1,), 6: (0,), 7: (0, 1), 8: (1,)}  # Display-frame axes, by orientation.


def is_in_stored_frame(boxes: np.ndarray, info: ImageInfo, declared_size: tuple[float, float] | None) -> bool | None:
    """Infer the coordinate frame of one image's annotations.

    Args:
        boxes: Annotated boxes [G, 4] as x1, y1, x2, y2.
        info: The image's metadata.
        declared_size: Width and height according to the annotation file.

    Returns:
        True for the stored frame and False for the display frame. None if ``declared_size`` cannot distinguish them.
    """
    width, height = info.size
    stored_size = (height, width)
    if info.orientation not in _AXIS_SWAPPING_ORIENTATIONS or width == height:
        return None
    if declared_size not in (info.size, stored_size):
        return None
    # Some tools declare the stored size but annotate the displayed image, so the boxes must fit too.
    fits_stored_size = compute_box_overflow(boxes, stored_size) <= compute_box_overflow(boxes, info.size)
    return declared_size == stored_size and fits_stored_size


def is_stored_frame_default(inferred_frames: Iterable[bool | None]) -> bool:
    """Choose the coordinate frame for the images of a split where it cannot be inferred.

    Args:
        inferred_frames: The result of ``is_in_stored_frame`` for each image of the split.

    Returns:
        True if at least one image is in the stored frame and none is in the display frame.
    """
    return set(inferred_frames) - {None} == {True}


def compute_box_overflow(boxes: np.ndarray, size: tuple[float, float]) -> float:
    """Measure how far boxes extend beyond the right or bottom edge of an image.

    Args:
        boxes: [G, 4] as x1, y1, x2, y2.
        size: Width and height.

    Returns:
        The maximum overflow in pixels, but at least 1, which is the rounding tolerance.
    """
    return float((boxes.reshape(-1, 2) - size).max(initial=1))


def convert_to_display_frame(boxes: np.ndarray, info: ImageInfo) -> np.ndarray:
    """Apply an image's EXIF orientation to boxes.

    Args:
        boxes: [G, 4] as x1, y1, x2, y2 in the stored frame.
        info: The image's metadata.

    Returns:
        New boxes [G, 4] in the display frame.
    """
    return _flip_axes(_swap_axes(boxes, info), info)


def convert_to_stored_frame(boxes: np.ndarray, info: ImageInfo) -> np.ndarray:
    """Invert ``convert_to_display_frame``.

    Args:
        boxes: [G, 4] as x1, y1, x2, y2 in the display frame.
        info: The image's metadata.

    Returns:
        New boxes [G, 4] in the stored frame.
    """
    return _swap_axes(_flip_axes(boxes, info), info)


def _swap_axes(boxes: np.ndarray, info: ImageInfo) -> np.ndarray:
    return boxes[:, [1, 0, 3, 2]] if info.orientation in _AXIS_SWAPPING_ORIENTATIONS else boxes


def _flip_axes(boxes: np.ndarray, info: ImageInfo) -> np.ndarray:
    boxes = boxes.copy()
    for axis in _FLIPPED_AXES.get(info.orientation, ()):
        boxes[:, [axis, axis + 2]] = info.size[axis] - boxes[:, [axis + 2, axis]]
    return boxes

"""Write the COCO results format, for both ``outputs.CocoWriter`` and ``Metrics.save_results``."""

import json
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from rfcn3000.data.decoding import ImageInfo
from rfcn3000.data.orientation import convert_to_stored_frame


def convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert boxes to COCO's format.

    Args:
        boxes: [N, 4] as x1, y1, x2, y2.

    Returns:
        Float64 [N, 4] as x, y, width, height.
    """
    corners = boxes.astype(np.float64)
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


class CocoResultsEncoder:
    """Stream detections to a JSON array. Values are not rounded, so that the file reproduces the AP exactly.

    Args:
        file: Open text file. The caller closes it, after ``finish``.
    """

    def __init__(self, file: IO[str]) -> None:
        self._file, self._separator = file, ""
        file.write("[")

    def write_image(
        self,
        image_id: Any,
        boxes: np.ndarray,
        scores: np.ndarray,
        category_ids: Sequence[Any],
        stored_frame: ImageInfo | None = None,
        **extra_fields: Sequence[Any],
    ) -> None:
        """Append one image's N detections.

        Args:
            image_id: Id of any JSON type.
            boxes: [N, 4] as x1, y1, x2, y2 in the display frame.
            scores: [N].
            category_ids: N ids of any JSON type. A detection whose id is None is omitted.
            stored_frame: The image's metadata, if its ground truth is in the stored frame. The boxes are then
                converted to that frame.
            extra_fields: N values for each additional JSON key.
        """
        boxes = convert_to_stored_frame(boxes, stored_frame) if stored_frame else boxes
        columns = {"category_id": category_ids, "bbox": convert_to_xywh(boxes).tolist(), "score": scores.tolist()}
        columns |= extra_fields
        for values in zip(*columns.values(), strict=True):
            entry = {"image_id": image_id} | dict(zip(columns, values, strict=True))
            if entry["category_id"] is not None:
                self._file.write(f"{self._separator}\n{json.dumps(entry)}")
                self._separator = ","

    def finish(self) -> None:
        """Terminate the JSON array."""
        self._file.write("\n]\n")

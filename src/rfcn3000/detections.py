"""The detections in one image or video frame."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from rfcn3000.drawing import draw_boxes
from rfcn3000.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    import supervision

_COLUMNS = ("xyxy", "confidence", "class_id", "class_name", "superclass_id", "objectness")
_RUNNER_UP_COLUMNS = {"runner_up_id": "class_id", "runner_up_name": "class_name", "runner_up_confidence": "confidence"}
_OPTIONAL_COLUMNS = ("tracker_id", "embeddings")
_MAX_PREVIEW_SIDE = 900


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """Parallel arrays with one entry for each of N boxes, sorted by descending confidence."""

    xyxy: np.ndarray  # [N, 4] as x1, y1, x2, y2, in pixels of the EXIF-transposed image
    confidence: np.ndarray  # [N], P(superclass) * P(class | superclass)
    class_id: np.ndarray  # [N], indices into Detector.classes
    class_name: np.ndarray  # [N]
    superclass_id: np.ndarray  # [N]
    objectness: np.ndarray  # [N], the probability that the box is any object
    image: Image.Image  # EXIF-transposed, at full resolution.
    source: str | None = None  # Path of the image or video file, if there is one.
    frame: int | None = None  # Video only: frame index, from 0.
    time: float | None = None  # Video only: seconds since the first frame.
    fps: float | None = None  # Video only: frame rate.
    # [N, k] each: the top-k alternative classes by descending confidence, padded with -1, "" and 0.
    runner_up_id: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.int64))
    runner_up_name: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), str))
    runner_up_confidence: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    tracker_id: np.ndarray | None = None  # [N], from Detector.track: the same id for one object in every frame.
    embeddings: np.ndarray | None = None  # [N, E], the vectors from which the class probabilities are computed.

    def __post_init__(self) -> None:
        for name in _RUNNER_UP_COLUMNS:
            if len(values := getattr(self, name)) != len(self):  # Omitted, or stale after replace() changed N.
                object.__setattr__(self, name, np.zeros((len(self), 0), values.dtype))
        for name, values in self._get_optional_columns().items():
            if len(values) != len(self):
                raise ValueError(
                    f"{name} must be None or have one row for each of {len(self)} boxes, got {len(values)}."
                )

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> "Detections":
        """Select boxes by index, slice, index array or boolean mask."""
        indices = np.atleast_1d(np.arange(len(self))[index])
        names = (*_COLUMNS, *_RUNNER_UP_COLUMNS, *self._get_optional_columns())
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def __iter__(self) -> Iterator["Detections"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        """Format the boxes as a table."""
        if not len(self):
            return "no detections"
        names = list(map(escape_control_characters, self.class_name))
        width = max(map(len, [*names, "class"]))
        lines = [f"{'class':<{width}}  confidence" + "".join(f"{value:>7}" for value in ("x1", "y1", "x2", "y2"))]
        for name, confidence, box in zip(names, self.confidence, self.xyxy, strict=True):
            lines.append(f"{name:<{width}}  {confidence:>10.2f}" + "".join(f"{value:>7.0f}" for value in box))
        return "\n".join(lines)

    def to_dicts(self) -> list[dict[str, Any]]:
        """Convert to JSON-serializable values.

        Returns:
            One dict per box, with its alternative classes under "runner_ups".
        """
        boxes = _convert_to_records({name: getattr(self, name) for name in _COLUMNS})
        for index, box in enumerate(boxes):
            alternatives = _convert_to_records(
                {key: getattr(self, name)[index] for name, key in _RUNNER_UP_COLUMNS.items()}
            )
            box["runner_ups"] = [alternative for alternative in alternatives if alternative["class_id"] >= 0]
        return boxes

    def plot(self) -> Image.Image:
        """Draw the boxes and their captions.

        Returns:
            A copy of ``image``.
        """
        return self._draw_boxes(self.image)

    def crops(self) -> list[Image.Image]:
        """Crop each box from ``image``. Coordinates are rounded outwards, so no crop is empty.

        Returns:
            One full-resolution image per box.
        """
        top_left = np.floor(self.xyxy[:, :2]).clip(0, np.subtract(self.image.size, 1))
        bottom_right = np.ceil(self.xyxy[:, 2:]).clip(top_left + 1, self.image.size)
        boxes = np.hstack([top_left, bottom_right]).astype(int).tolist()
        # Unlike crop(), this is not subject to Pillow's pixel limit.
        return [
            self.image.resize((x2 - x1, y2 - y1), Image.Resampling.NEAREST, (x1, y1, x2, y2))
            for x1, y1, x2, y2 in boxes
        ]

    def to_supervision(self) -> "supervision.Detections":
        """Convert to the supervision package's type.

        Returns:
            A copy whose ``data`` contains class_name, superclass_id, objectness and, if there are any, embeddings.
        """
        try:
            import supervision
        except ImportError as error:
            raise ImportError("to_supervision() needs a package: pip install supervision") from error
        columns = {name: getattr(self, name).copy() for name in (*_COLUMNS, *self._get_optional_columns())}
        arguments = {name: columns.pop(name, None) for name in ("xyxy", "confidence", "class_id", "tracker_id")}
        return supervision.Detections(**arguments, data=columns)

    def _get_optional_columns(self) -> dict[str, np.ndarray]:
        return {name: values for name in _OPTIONAL_COLUMNS if (values := getattr(self, name)) is not None}

    def _repr_jpeg_(self) -> bytes:
        """Render the preview that a notebook displays."""
        file = io.BytesIO()
        downscale_factor = max(1, max(self.image.size) / _MAX_PREVIEW_SIDE)
        width, height = (max(1, round(side / downscale_factor)) for side in self.image.size)
        preview = self.image.resize((width, height), reducing_gap=2)
        self._draw_boxes(preview).save(file, "JPEG", quality=90)
        return file.getvalue()

    def _draw_boxes(self, canvas: Image.Image) -> Image.Image:
        """Draw on a copy of ``canvas``, which is ``image`` at any scale."""
        boxes = self.xyxy * np.tile(np.divide(canvas.size, self.image.size), 2)
        captions = [f"{name} {score:.2f}" for name, score in zip(self.class_name, self.confidence, strict=True)]
        return draw_boxes(canvas, boxes.tolist(), captions, self.class_id.tolist())


def _convert_to_records(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]

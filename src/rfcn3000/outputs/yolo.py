"""Write detections as a YOLO dataset, for pre-labeling."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import yaml

from rfcn3000.data.image_io import read_image_info
from rfcn3000.detections import Detections
from rfcn3000.outputs.images import choose_image_suffix, encode_image
from rfcn3000.outputs.output_paths import PathLike, UniquePathAllocator, get_frame_stem
from rfcn3000.outputs.writer import Writer
from rfcn3000.utils.file_io import require_new_path, write_atomically, write_new_file

_PLACEHOLDER_CLASS = "object"  # Named until there is a class, because readers reject a dataset without one.


class YoloWriter(Writer):
    """Write images/, labels/ and data.yaml.

    Args:
        folder: New or empty output directory.
        classes: Class names in id order. Other names get the following ids, in order of first detection.
    """

    def __init__(self, folder: PathLike, classes: Iterable[str] = ()) -> None:
        super().__init__()
        if isinstance(classes, str):
            raise ValueError(f"classes must be a list of names, such as detector.classes, got {classes!r}.")
        self._directory = require_new_path(folder)
        self._id_by_name = _assign_ids(classes)
        self._allocator = UniquePathAllocator(self._directory / "labels")
        (self._directory / "images").mkdir()
        self._write_yaml(self._id_by_name)

    def write(self, detections: Detections) -> None:
        # Each file precedes those that depend on it. An image without its label file would train as background.
        names, image = detections.class_name.tolist(), detections.image
        if not self._id_by_name.keys() >= set(names):
            id_by_name = _assign_ids([*self._id_by_name, *names])
            self._write_yaml(id_by_name)
            self._id_by_name = id_by_name
        corners = detections.xyxy.reshape(-1, 2, 2) / image.size
        boxes = np.hstack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]])
        lines = [
            f"{self._id_by_name[name]} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
            for name, (x, y, width, height) in zip(names, boxes, strict=True)
        ]
        label_path = self._allocator.allocate_path(get_frame_stem(detections), ".txt")
        source_path = _get_copyable_source(detections)
        suffix = source_path.suffix.lower() if source_path else choose_image_suffix(image)
        image_path = self._directory / "images" / (label_path.stem + suffix)
        content = source_path.read_bytes() if source_path else encode_image(image, suffix)
        try:
            write_new_file(label_path, "".join(lines).encode())
            write_new_file(image_path, content)
        except BaseException:
            if not image_path.exists():
                label_path.unlink(missing_ok=True)
            raise

    def _write_yaml(self, names: Iterable[str]) -> None:
        # Ultralytics requires a validation split. If it equals the training split, Detector.train holds out its own.
        config = {"train": "images", "val": "images", "names": dict(enumerate(names)) or {0: _PLACEHOLDER_CLASS}}
        with write_atomically(self._directory / "data.yaml") as temporary_path:
            temporary_path.write_text(yaml.safe_dump(config, allow_unicode=True, sort_keys=False), encoding="utf-8")


def _assign_ids(names: Iterable[str]) -> dict[str, int]:
    return {name: class_id for class_id, name in enumerate(dict.fromkeys(map(str, names)))}


def _get_copyable_source(detections: Detections) -> Path | None:
    """Return the source if it is a JPEG or PNG without an EXIF orientation, which annotation tools treat variously."""
    path = Path(detections.source or "").expanduser()
    is_jpeg_or_png = path.suffix.lower() in (".jpg", ".jpeg", ".png") and path.is_file()
    return path if is_jpeg_or_png and read_image_info(str(path)) == (detections.image.size, 1) else None

"""Write detections as COCO results, optionally with the ids and coordinate frame of a ground-truth file."""

import filecmp
import io
import operator
import os
from collections import defaultdict
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from rfcn3000.data.decoding import ImageInfo
from rfcn3000.data.formats.coco import list_image_directories
from rfcn3000.data.formats.coco_document import (
    CocoImage,
    load_coco_document,
    normalize_id,
    parse_bbox,
    wrap_recursion_error,
)
from rfcn3000.data.formats.coco_results import CocoResultsEncoder
from rfcn3000.data.image_io import read_image_info
from rfcn3000.data.orientation import is_in_stored_frame, is_stored_frame_default
from rfcn3000.data.paths import PathResolver, normalize_path_name
from rfcn3000.detections import Detections
from rfcn3000.outputs.output_paths import PathLike
from rfcn3000.outputs.writer import Writer
from rfcn3000.utils.file_io import append_atomically
from rfcn3000.utils.terminal import emit_warning, escape_control_characters, escape_error_messages
from rfcn3000.vocabulary.lookup import normalize_class_name

_TRAILER = b"\n]\n"


class CocoWriter(Writer):
    """Write one JSON array with an entry per box.

    Args:
        path: New file.
        ids: A COCO annotation or image-info file that gives the ids by file name and class name. Where it annotates
            an image before EXIF transposition, the boxes are written in that frame too. Without it, image_id is the
            source path, which no scorer can take for another image's id, and category_id is class_id.
    """

    def __init__(self, path: PathLike, ids: PathLike | None = None) -> None:
        super().__init__()
        self._ground_truth = None if ids is None else _GroundTruthIndex(Path(ids).expanduser())
        self._image_count = 0
        self._separator = ""
        self._file = self._create_file(path, b"[" + _TRAILER)

    def write(self, detections: Detections) -> None:
        self._image_count += 1
        names, category_ids = detections.class_name.tolist(), detections.class_id.tolist()
        image_id, stored_frame = detections.source or f"image#{self._image_count}", None
        if detections.source and detections.frame is not None:
            image_id += f"#{detections.frame}"
        if self._ground_truth:
            image = self._ground_truth.find_image(detections)
            image_id, stored_frame = image.id, self._ground_truth.get_stored_frame(image, str(detections.source))
            category_ids = list(map(self._ground_truth.find_category_id, names, category_ids))
        CocoResultsEncoder(text := io.StringIO()).write_image(
            image_id,
            detections.xyxy.reshape(-1, 4),
            detections.confidence,
            category_ids,
            stored_frame,
            file_name=[detections.source] * len(names),
            category_name=names,
        )
        if entries := text.getvalue().removeprefix("["):
            append_atomically(self._file, (self._separator + entries).encode(), _TRAILER)
            self._separator = ","


class _GroundTruthIndex:
    """Look up images and categories in a COCO file. Ids keep their JSON type."""

    @escape_error_messages()
    def __init__(self, path: Path) -> None:
        self._name = escape_control_characters(path)
        self._image_directories = list_image_directories(Path(os.path.abspath(path)))
        self._resolver = PathResolver(*self._image_directories)
        self._images_by_name: dict[str, list[CocoImage]] = defaultdict(list)
        self._boxes_by_id: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        self._source_by_id: dict[str, str] = {}
        self._is_stored_frame_default: bool | None = None  # Computed on first use, because it reads every header.
        images, categories, annotations = load_coco_document(path, optional_sections=("categories", "annotations"))
        if any(isinstance(entry["id"], list | dict) for entry in (*(image.entry for image in images), *categories)):
            raise ValueError(f"Cannot take ids from {path}: an id is an array or an object.")
        for image in images:
            self._images_by_name[normalize_path_name(_split_path_reversed(image.file_name)[0])].append(image)
        with wrap_recursion_error(path):
            for annotation in annotations:
                if box := parse_bbox(annotation):
                    self._boxes_by_id[normalize_id(annotation.get("image_id"))].append(box)
            # The later of two categories with one name wins, because Roboflow's unused supercategory comes first.
            self._id_by_name = {str(category.get("name")): category["id"] for category in categories}
        self._id_by_normalized_name = {_normalize_category_name(name): id_ for name, id_ in self._id_by_name.items()}

    def find_image(self, detections: Detections) -> CocoImage:
        """Return the image whose file name shares the longest suffix with the source path, or raise a ValueError."""
        source = detections.source
        if source is None or detections.frame is not None:
            raise ValueError(f"Only an image that was read from its own file can be looked up in {self._name}.")
        source_parts = _split_path_reversed(os.path.abspath(source))
        images_by_rank = defaultdict(list)
        for image in self._images_by_name.get(normalize_path_name(source_parts[0]), []):
            parts = _split_path_reversed(image.file_name)
            matches = map(operator.eq, map(normalize_path_name, source_parts), map(normalize_path_name, parts))
            length = sum(takewhile(bool, matches))
            images_by_rank[length, parts[:length] == source_parts[:length], length == len(parts)].append(image)
        best_rank = max(images_by_rank, default=(0, False, False))
        if len(best_images := images_by_rank[best_rank]) != 1:
            raise ValueError(f"{self._name} has {len(best_images) or 'no'} images that could be {source!r}.")
        [image] = best_images
        if not self._is_same_image(image, source, matching_part_count=best_rank[0]):
            raise ValueError(f"{self._name} does not list {source!r}, only another image, {image.file_name!r}.")
        if (first_source := self._source_by_id.setdefault(str(image.id), source)) != source:
            raise ValueError(f"{self._name} has one image for both {first_source!r} and {source!r}.")
        return image

    def find_category_id(self, name: str, class_id: int) -> Any:
        """Return a class's category id, None if the file lacks the class, or ``class_id`` if it has no categories."""
        if not self._id_by_name:
            return class_id
        category_id = self._id_by_name.get(name, self._id_by_normalized_name.get(_normalize_category_name(name)))
        if category_id is None:
            emit_warning(f"{self._name} has no category {name!r}, so its boxes are omitted.")
        return category_id

    def get_stored_frame(self, image: CocoImage, source: str) -> ImageInfo | None:
        """Return the image's metadata if ``read_coco`` would take its annotations to be in the stored frame."""
        path = os.path.abspath(os.path.expanduser(source))
        if not os.path.isfile(path) or (info := read_image_info(path)).orientation == 1:
            return None
        is_stored = self._infer_frame(image, info)
        if is_stored is None:
            if self._is_stored_frame_default is None:
                self._is_stored_frame_default = self._infer_default_frame(Path(path))
            is_stored = self._is_stored_frame_default
        return info if is_stored else None

    def _is_same_image(self, image: CocoImage, source: str, matching_part_count: int) -> bool:
        """Reject a source that shares only its base name with the listed image."""
        listed_path, source = self._resolver.resolve(image.file_name), os.path.expanduser(source)
        if listed_path and os.path.isfile(source):
            return filecmp.cmp(listed_path, source, shallow=False)
        if not image.entry.get("file_name"):  # The base name of a coco_url is unique across all of COCO's splits.
            return True
        if PureWindowsPath(image.file_name).root or "://" in image.file_name:  # From another machine.
            return matching_part_count >= 2  # The base name and the parent directory.
        return matching_part_count >= sum(part not in (".", "..") for part in _split_path_reversed(image.file_name))

    def _infer_frame(self, image: CocoImage, info: ImageInfo) -> bool | None:
        """Return the result of ``is_in_stored_frame`` for the image's valid boxes."""
        boxes = np.reshape(self._boxes_by_id[normalize_id(image.id)], (-1, 4))
        return is_in_stored_frame(boxes, info, image.declared_size)

    def _infer_default_frame(self, source_path: Path) -> bool:
        """Examine all listed images, which may be next to ``source_path`` instead of next to the COCO file."""
        resolver = PathResolver(*self._image_directories, *source_path.parents)
        inferred_frames = []
        for images in self._images_by_name.values():
            for image in images:
                if path := resolver.resolve(image.file_name):
                    with suppress(ValueError):  # An unreadable image is reported when it is decoded for detection.
                        inferred_frames.append(self._infer_frame(image, read_image_info(path)))
        return is_stored_frame_default(inferred_frames)


def _split_path_reversed(path: str) -> list[str]:
    return path.strip().replace("\\", "/").split("/")[::-1]


def _normalize_category_name(name: str) -> str:
    return normalize_class_name(normalize_path_name(name))

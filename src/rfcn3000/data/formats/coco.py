"""Read COCO and LVIS JSON annotations."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rfcn3000.data import paths, validation
from rfcn3000.data.dataset import DetectionDataset, Samples
from rfcn3000.data.formats.coco_document import (
    SECTIONS,
    CocoDocument,
    CocoImage,
    JsonObject,
    load_coco_document,
    normalize_id,
    parse_bbox,
    wrap_recursion_error,
)
from rfcn3000.data.image_io import read_image_info
from rfcn3000.data.paths import list_directory, normalize_path_name, parse_split_name
from rfcn3000.data.validation import RAISE_ERRORS, BoxAnnotation, ErrorHandler, ImageAnnotation, SplitReaders
from rfcn3000.vocabulary.table import get_named_lists

_LVIS_FIELDS = ("neg_category_ids", "not_exhaustive_category_ids")
# The official COCO download also has files without boxes, and files whose boxes are for another task.
_ANNOTATION_FILE_PATTERN = r"(?!captions_|panoptic_|.*image_info_).*\.json"
_CONVENTIONAL_STEM = re.compile(r"instances_.*|_?annotations(\.coco)?|labels|result")
_OTHER_TASK_PREFIX = "person_keypoints_|stuff_"


def find_coco_splits(root: Path) -> SplitReaders:
    """Find the COCO files in a directory and its immediate subdirectories.

    Args:
        root: Dataset directory.

    Returns:
        A reader for each file, under both its subset name, such as "val2017", and its split name.
    """
    directories = (root, *filter(Path.is_dir, list_directory(root)))
    files = [file for directory in directories for file in list_directory(directory, _ANNOTATION_FILE_PATTERN)]
    files = [file for file in files if not re.match(_OTHER_TASK_PREFIX, file.name)] or files
    matches: dict[str, dict[tuple[int, bool], dict[Path, str | None]]] = {}  # File texts by split name and priority.
    for file in files:
        section_count, text = _count_sections(file)
        if section_count:
            is_shared_directory = file.parent == root or normalize_path_name(file.parent.name) == "annotations"
            name = _get_subset_name(file) if is_shared_directory else normalize_path_name(file.parent.name)
            split = parse_split_name(name) or parse_split_name(file.stem, allow_other_words=True) or "all"
            for key in {name, split}:  # val.json takes precedence over val_old.json, and a.json over runs/b.json.
                is_exact = key in (name, parse_split_name(name)) or (key == "all" and is_shared_directory)
                matches.setdefault(key, {}).setdefault((section_count, is_exact), {})[file] = text
    if "train" in matches:
        matches.pop("all", None)
    return {name: partial(_read_split, groups[max(groups)], root) for name, groups in sorted(matches.items())}


def read_coco(path: Path, error_handler: ErrorHandler = RAISE_ERRORS, text: str | None = None) -> DetectionDataset:
    """Read one COCO or LVIS file.

    Args:
        path: JSON file.
        error_handler: Context in which each image and annotation is parsed.
        text: The file's content, if the caller has read it.

    Returns:
        The dataset, with classes in the file's order.
    """
    path = Path(os.path.abspath(path))
    with wrap_recursion_error(path):
        return _convert_document(load_coco_document(path, text), path, error_handler)


def list_image_directories(annotation_path: Path) -> list[Path]:
    """List the directories against which a COCO file's image names are resolved.

    Args:
        annotation_path: Absolute path of the JSON file.

    Returns:
        In and then next to the file's directory: the split's (val2017, images/val), the root, images and data.
    """
    split, subset = parse_split_name(annotation_path.stem, allow_other_words=True), _get_subset_name(annotation_path)
    directories = []
    for base in (annotation_path.parent, annotation_path.parent.parent):
        parents = [base, *list_directory(base, paths.IMAGE_DIRECTORY_PATTERN)]
        entries = [path for parent in parents for path in list_directory(parent, "[^.]*")]
        matches = [path for path in entries if normalize_path_name(path.name) == subset]
        for match in matches + [path for path in entries if split and parse_split_name(path.name) == split]:
            directories += [match, *list_directory(match, paths.IMAGE_DIRECTORY_PATTERN)]
        directories += parents
    return directories


def _count_sections(file: Path) -> tuple[int, str | None]:
    """Return a file's number of COCO sections, 0 for other JSON or 1 if it is corrupt but may be COCO, and its text."""
    count, text = 0, None
    try:
        text = paths.read_text(file, "replace") if file.is_file() else "[]"
        count = sum(bool(re.search(rf'"{name}"\s*:\s*\[\s*[{{\]]', text)) for name in SECTIONS)
        if count < 2 and not re.match(r"\s*\[", text):
            json.loads(text)
    except (OSError, ValueError, RecursionError):
        has_coco_name = parse_split_name(_get_subset_name(file)) or _CONVENTIONAL_STEM.fullmatch(file.stem)
        return count or int(bool(has_coco_name)), text
    return count if count > 1 else 0, text


def _read_split(text_by_file: dict[Path, str | None], root: Path, error_handler: ErrorHandler) -> DetectionDataset:
    files = list(text_by_file)
    if len(files) > 1:
        raise ValueError(f"{root} has several annotation files: {', '.join(map(str, files[:5]))}. Pass the one to use.")
    return read_coco(files[0], error_handler, text_by_file[files[0]])


def _convert_document(document: CocoDocument, path: Path, error_handler: ErrorHandler) -> DetectionDataset:
    images, categories = [image.entry for image in document.images], _select_categories(document)
    image_index_by_id, label_by_id = _index_by_id(images, "image", path), _index_by_id(categories, "category", path)
    names = [validation.parse_class_name(c.get("name"), f"{path}: category {c['id']!r:.80}") for c in categories]
    boxes_by_image: list[list[BoxAnnotation]] = [[] for _ in images]
    for number, annotation in enumerate(document.annotations, start=1):
        with error_handler:
            location = f"{path}, annotation {number}"
            image_index = _look_up_id(annotation, "image_id", image_index_by_id, location)
            label = _look_up_id(annotation, "category_id", label_by_id, location)
            boxes_by_image[image_index].append(_parse_box(annotation, label, number, location))
    annotations = _resolve_images(document.images, boxes_by_image, path, error_handler)
    dataset = validation.build_dataset(names, annotations, "annotation", list(map(_get_wnid, categories, names)))
    kept_images = [images[image_index_by_id[normalize_id(image_id)]] for image_id in dataset.samples.ids or ()]
    pairs = _find_exhaustive_pairs(dataset.samples, kept_images, label_by_id, path)
    samples, class_ids = replace(dataset.samples, exhaustive_pairs=pairs), [entry["id"] for entry in categories]
    frequencies = {name: str(entry.get("frequency")) for name, entry in zip(names, categories, strict=True)}
    return replace(dataset, samples=samples, class_ids=class_ids, frequencies=frequencies)


def _select_categories(document: CocoDocument) -> list[JsonObject]:
    """Drop parent categories without boxes, such as the one that Roboflow exports for the whole project."""
    _, categories, annotations = document
    used_ids = {normalize_id(annotation.get("category_id")) for annotation in annotations}
    pairs = {(str(category.get("name")), str(category.get("supercategory") or "")) for category in categories}
    parents = {parent for _, parent in pairs if parent and (parent, parent) not in pairs}
    return [c for c in categories if normalize_id(c.get("id")) in used_ids or str(c.get("name")) not in parents]


def _index_by_id(entries: list[JsonObject], entry_type: str, path: Path) -> dict[str, int]:
    index_by_id: dict[str, int] = {}
    for index, entry_id in enumerate(entry["id"] for entry in entries):
        if (first := index_by_id.setdefault(normalize_id(entry_id), index)) != index:
            raise ValueError(f"{path}: {entry_type} entries {first + 1} and {index + 1} share the id {entry_id!r:.80}.")
    return index_by_id


def _look_up_id(annotation: JsonObject, field: str, index_by_id: dict[str, int], location: str) -> int:
    if field in annotation and (index := index_by_id.get(normalize_id(annotation[field]))) is not None:
        return index
    actual = f"the unknown {field} {annotation[field]!r:.80}" if field in annotation else f"no {field!r}"
    raise ValueError(f"{location} has {actual}.")


def _get_wnid(category: JsonObject, name: str) -> str:
    is_lvis = "synset" in category and "frequency" in category  # LVIS gives synset names, but no ids.
    wnid = get_named_lists()["lvis"].get(name, "") if is_lvis else ""
    return str(category.get("wnid") or "").strip() or (wnid if validation.WNID.fullmatch(wnid) else "")


def _parse_box(annotation: JsonObject, label: int, number: int, location: str) -> BoxAnnotation:
    corners, attributes = parse_bbox(annotation), annotation.get("attributes")
    if corners is None:
        actual = f"the bbox {annotation['bbox']!r:.80}" if "bbox" in annotation else "no 'bbox'"
        raise ValueError(f"{location} has {actual}; expected [x, y, width, height].")
    [area] = validation.parse_finite_numbers([annotation.get("area")]) or [0]
    [rotation] = validation.parse_finite_numbers([isinstance(attributes, dict) and attributes.get("rotation")]) or [0]
    is_crowd, is_ignored = (validation.parse_flag(annotation.get(key), key, location) for key in ("iscrowd", "ignore"))
    area = area if 0 < area < 1e18 else math.nan
    return BoxAnnotation(*corners, label, is_crowd, is_ignored, rotation, number, area)


def _resolve_images(
    images: list[CocoImage], boxes_by_image: list[list[BoxAnnotation]], path: Path, error_handler: ErrorHandler
) -> Iterator[ImageAnnotation]:
    names = [image.file_name for image in images]
    image_paths, annotation_path = paths.PathResolver(*list_image_directories(path)).resolve_all(names), str(path)
    entry_by_path: dict[str, str] = {}
    for image, boxes, name, image_path in zip(images, boxes_by_image, names, image_paths, strict=True):
        with error_handler:
            entry = f"{name!r} (id {image.id!r:.80})" if name else f"{image.id!r:.80} without a 'file_name'"
            if image_path is None or not os.path.isfile(image_path):
                raise FileNotFoundError(f"{path} lists the image {entry}, which is not in or next to {path.parent}.")
            if (first_entry := entry_by_path.setdefault(image_path, entry)) != entry:
                raise ValueError(f"{path}: the images {first_entry} and {entry} both match the file {image_path}.")
            info = read_image_info(image_path)
            yield ImageAnnotation(image_path, info, boxes, annotation_path, image.declared_size, image.id)


def _find_exhaustive_pairs(
    samples: Samples, images: list[JsonObject], label_by_id: dict[str, int], path: Path
) -> np.ndarray | None:
    """In LVIS, an image's positive and negative classes are exhaustively annotated, unless listed as not exhaustive."""
    if not any(field in image for image in images for field in _LVIS_FIELDS):
        return None
    labels_by_image = np.split(samples.labels, samples.image_indices.searchsorted(range(1, len(samples))))
    pairs = []
    for index, (image, positive) in enumerate(zip(images, labels_by_image, strict=True)):
        negative, not_exhaustive = (_parse_category_list(image, field, label_by_id, path) for field in _LVIS_FIELDS)
        verified = negative.union(positive.tolist()) if "neg_category_ids" in image else set(label_by_id.values())
        pairs.append(np.array([(index, label) for label in verified - not_exhaustive], np.int64).reshape(-1, 2))
    return np.concatenate(pairs)


def _parse_category_list(image: JsonObject, field: str, label_by_id: dict[str, int], path: Path) -> set[int]:
    ids = image.get(field) or []
    if not isinstance(ids, list):
        raise ValueError(f"{path}: image {image['id']!r:.80} has the {field} {ids!r:.80}; expected a list.")
    # A subset of LVIS may still list the categories that it removed.
    return {label_by_id[key] for key in map(normalize_id, ids) if key in label_by_id}


def _get_subset_name(annotation_path: Path) -> str:
    return re.sub(f"^(instances_|{_OTHER_TASK_PREFIX})", "", normalize_path_name(annotation_path.stem))

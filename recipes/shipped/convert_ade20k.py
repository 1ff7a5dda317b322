"""Derive boxes from ADE20K's indoor masks: python -m recipes.shipped.convert_ade20k ADEChallengeData2016 DATA/ade20k

It writes train.json and val.json, which refer to the images where they are. The masks are semantic, so a box is a
connected component: touching objects of one class share a box, and an occluded object can have two.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from tqdm import tqdm

from rfcn3000.data.formats.coco_results import convert_to_xywh

# By their index in objectInfo150.txt.
CLASSES = {
    8: "bed", 9: "window", 11: "cabinet", 15: "door", 16: "table", 19: "curtain", 20: "chair", 23: "picture frame",
    24: "couch", 25: "shelf", 28: "mirror", 29: "rug", 31: "chair", 34: "desk", 36: "wardrobe", 37: "lamp",
    38: "bathtub", 40: "pillow", 42: "box", 44: "sign", 45: "chest of drawers", 48: "sink", 50: "fireplace",
    51: "refrigerator", 57: "pool table", 58: "pillow", 64: "window blind", 65: "coffee table", 66: "toilet",
    76: "chair", 82: "towel", 86: "chandelier", 90: "tv", 98: "ottoman", 100: "cabinet", 101: "poster", 111: "stool",
    113: "basket", 125: "microwave", 130: "dishwasher", 133: "sculpture", 135: "lamp", 136: "vase", 140: "fan",
    147: "radiator", 149: "clock",
}  # fmt: skip
# These become crowds: objects that often touch, that other datasets box differently, or that are reserved for
# measuring classes with no training box.
_CROWD_INDICES = (
    13, 18, 21, 32, 46, 56, 59, 63, 67, 68, 70, 72, 74, 75, 80, 83, 93, 99, 108, 109, 116, 118, 119, 120, 121, 126, 127,
    128, 131, 132, 134, 138, 139, 142, 143, 144, 145, 148, 150,
)  # fmt: skip
CROWD_NAME = "object"
_OUTDOOR_INDICES, _UNLABELED_INDEX, _CHAIR_INDEX, _RUG_INDEX, _LAMP_INDEX = [2, 3, 7], 0, 20, 29, 37
_MAX_OUTDOOR_FRACTION, _MAX_UNLABELED_FRACTION = 0.02, 0.2
_MAX_CHAIR_FRACTION = 0.06  # More than this is usually a group of chairs.
_MIN_IMAGE_SIDE, _MIN_BOX_COUNT = 250, 4
_MIN_PIXEL_COUNT, _MIN_BOX_SIDE = 12, 6
_MIN_RELATIVE_SIZE = 0.08  # A smaller component, relative to the largest of its class, may be a fragment.


def find_objects(mask: np.ndarray, class_index: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield each object's box [4], and whether it is too small to be trusted, from class indices [H, W]."""
    components, _ = ndimage.label(mask == class_index)
    windows = ndimage.find_objects(components)
    pixel_counts = [np.count_nonzero(components[window] == label) for label, window in enumerate(windows, 1)]
    boxes, sizes = [], []
    for pixel_count, (rows, columns) in sorted(zip(pixel_counts, windows, strict=True), key=lambda pair: -pair[0]):
        if pixel_count < _MIN_PIXEL_COUNT:
            break
        box = np.array([columns.start, rows.start, columns.stop, rows.stop])
        for index, parent in enumerate(boxes):
            union = np.concatenate([np.minimum(box[:2], parent[:2]), np.maximum(box[2:], parent[2:])])
            if _is_part(box, parent, union, pixel_count / sizes[index], class_index):
                boxes[index] = union
                break
        else:
            boxes.append(box)
            sizes.append(pixel_count)
    for box, size in zip(boxes, sizes, strict=True):
        yield box, bool((box[2:] - box[:2]).min() < _MIN_BOX_SIDE or size < _MIN_RELATIVE_SIZE * sizes[0])


def _is_part(box: np.ndarray, parent: np.ndarray, union: np.ndarray, relative_size: float, class_index: int) -> bool:
    """Whether a component is a small fragment beside ``parent``, the base under a lampshade, or more of one rug."""
    size, parent_size, union_size = (corners[2:] - corners[:2] for corners in (box, parent, union))
    overlap = size + parent_size - union_size  # Negative for a gap.
    if class_index == _RUG_INDEX:
        return bool(overlap.min() > -15)
    if class_index == _LAMP_INDEX and overlap[0] > 0.7 * min(size[0], parent_size[0]) and overlap[1] > -8:
        return True
    return bool(relative_size < 0.3 and overlap.min() > -6 and union_size.prod() < 1.6 * parent_size.prod())


def convert_mask(mask: np.ndarray) -> list[tuple[str, np.ndarray, bool]]:
    """Return each object's name, box and crowd flag. An outdoor, small or sparsely labeled image has none."""
    fractions = np.bincount(mask[::2, ::2].ravel(), minlength=151) / mask[::2, ::2].size
    is_outdoor = fractions[_OUTDOOR_INDICES].sum() > _MAX_OUTDOOR_FRACTION
    if is_outdoor or min(mask.shape) < _MIN_IMAGE_SIDE or fractions[_UNLABELED_INDEX] > _MAX_UNLABELED_FRACTION:
        return []
    crowd_indices = set(_CROWD_INDICES)
    if fractions[_CHAIR_INDEX] > _MAX_CHAIR_FRACTION:
        crowd_indices.add(_CHAIR_INDEX)
    objects = [
        (CLASSES.get(index, CROWD_NAME), box, is_small or index in crowd_indices)
        for index in (*CLASSES, *_CROWD_INDICES)
        if fractions[index]
        for box, is_small in find_objects(mask, index)
    ]
    return objects if sum(not is_crowd for *_, is_crowd in objects) >= _MIN_BOX_COUNT else []


def convert_split(root: Path, split: str, count: int | None) -> dict[str, list[dict[str, object]]]:
    """Return the COCO document of up to ``count`` images of ``split``, in a seeded random order."""
    names, images, annotations = [*dict.fromkeys(CLASSES.values()), CROWD_NAME], [], []
    for path in tqdm(np.random.default_rng(0).permutation(sorted((root / "annotations" / split).glob("*.png")))):
        if len(images) == count:
            break
        with Image.open(path) as mask:
            objects = convert_mask(np.asarray(mask))
        if objects:
            file_name = str((root / "images" / split / path.name).with_suffix(".jpg").resolve())
            images.append({"id": len(images) + 1, "file_name": file_name, "width": mask.width, "height": mask.height})
        for name, box, is_crowd in objects:
            fields = {"category_id": names.index(name) + 1, "bbox": convert_to_xywh(box[None])[0].tolist()}
            annotations.append({"id": len(annotations) + 1, "image_id": len(images), "iscrowd": int(is_crowd)} | fields)
    categories = [{"id": index, "name": name} for index, name in enumerate(names, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the directory of ADE20K's scene parsing benchmark")
    parser.add_argument("output", type=Path, help="the directory of the two files")
    parser.add_argument("--count", type=int, help="the maximum number of training images")
    parser.add_argument("--validation-count", type=int, default=150, help="the maximum number of validation images")
    arguments = parser.parse_args(argv)
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, split, count in (
        ("val", "validation", arguments.validation_count),
        ("train", "training", arguments.count),
    ):
        (arguments.output / f"{name}.json").write_text(json.dumps(convert_split(arguments.source, split, count)))


if __name__ == "__main__":
    main()

"""Time each operation at a base size and at ten times that: python -m benchmarks.scaling DATA

DATA contains coco/ and imagenet-folders/. A ratio above 10 indicates superlinear growth.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from rfcn3000 import Detector, build_superclasses
from rfcn3000.data.image_io import find_images


def create_coco_subset(data: Path, image_count: int, directory: Path) -> Path:
    annotations = json.loads((data / "coco/train.json").read_text())
    images = annotations["images"][:image_count]
    for image in images:
        image["file_name"] = str(data.resolve() / "coco/train" / Path(image["file_name"]).name)
    ids = {image["id"] for image in images}
    boxes = [box for box in annotations["annotations"] if box["image_id"] in ids]
    path = directory / "annotations.json"
    path.write_text(json.dumps(annotations | {"images": images, "annotations": boxes}))
    return path


def create_image_folder_subset(data: Path, image_count: int, directory: Path) -> Path:
    for source in sorted((data / "imagenet-folders").iterdir())[: image_count // 5]:
        (directory / source.name).symlink_to(source.resolve())
    return directory


def time_operation(title: str, base_size: int, operation: Callable[[Detector, int, Path], object]) -> None:
    seconds = []
    for size in (base_size, base_size, 10 * base_size):  # The first run is a warm-up.
        with tempfile.TemporaryDirectory() as directory:
            detector, start_time = Detector(), time.perf_counter()
            operation(detector, size, Path(directory))
            seconds.append(time.perf_counter() - start_time)
    _, base_seconds, scaled_seconds = seconds
    ratio = scaled_seconds / base_seconds
    print(f"| {title.format(base_size)} | {base_seconds:.2f} | {scaled_seconds:.2f} | {ratio:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    ids, examples = Detector().model.backbone.class_ids, find_images(data / "imagenet-folders")
    print("| Operation | Seconds | At ten times the size | Ratio |\n" + "| --- " * 4 + "|")
    time_operation("`set_classes`, {:,} classes", 2000, lambda detector, count, _: detector.set_classes(ids[:count]))
    time_operation("`add_class`, {} images", 5, lambda detector, count, _: detector.add_class("mine", examples[:count]))
    time_operation(
        "`evaluate`, {} images",
        50,
        lambda detector, count, path: detector.evaluate(create_coco_subset(data, count, path)),
    )
    time_operation(
        "`train`, 2 epochs of {} images",
        40,
        lambda detector, count, path: detector.train(create_coco_subset(data, count, path), path / "run", epochs=2),
    )
    time_operation(
        "`build_superclasses`, {} images",
        100,
        lambda _, count, path: build_superclasses(create_image_folder_subset(data, count, path), 5),
    )


if __name__ == "__main__":
    main()

"""Read ImageNet-style classification datasets: one directory of images per class, and no boxes."""

from pathlib import Path

from rfcn3000.data.image_io import IMAGE_SUFFIXES
from rfcn3000.data.paths import list_directory, parse_split_name, walk_files
from rfcn3000.utils.terminal import emit_warning

_SPLIT_NAMES = ("train", "trainval", "val", "test")  # In order of preference.


def list_class_directories(root: Path) -> list[Path]:
    """List the class directories of a classification dataset. Those without images are skipped with a warning.

    Args:
        root: Dataset directory. If it has splits, the training split is used.

    Returns:
        The subdirectories that contain images at any depth, sorted by name.
    """
    has_images = {directory: any(walk_files(directory, IMAGE_SUFFIXES)) for directory in _list_subdirectories(root)}
    directories = [directory for directory in has_images if has_images[directory]]
    if not directories:
        raise ValueError(f"{root} has neither a directory of images for each class, nor COCO, VOC or YOLO annotations.")
    if nested_root := _find_nested_root(directories):
        return list_class_directories(nested_root)
    if empty_names := [directory.name for directory in has_images if not has_images[directory]]:
        summary = ", ".join(empty_names[:10]) + (f" and {len(empty_names) - 10:,} more" if empty_names[10:] else "")
        emit_warning(f"Skipped the subdirectories of {root} with no images: {summary}.")
    return directories


def _find_nested_root(directories: list[Path]) -> Path | None:
    """Return the split or extracted archive that contains the class directories. "train" may also be a class."""
    splits = [path for name in _SPLIT_NAMES for path in directories if parse_split_name(path.name) == name]
    if splits and (len(splits) == len(directories) or (len(splits) > 1 and len(_list_subdirectories(splits[0])) > 1)):
        return splits[0]
    return directories[0] if len(directories) == 1 and _list_subdirectories(directories[0]) else None


def _list_subdirectories(directory: Path) -> list[Path]:
    return list(filter(Path.is_dir, list_directory(directory)))

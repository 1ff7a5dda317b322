"""Read YOLO annotations: one text file per image, with class names in a YAML file or a class list."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import dropwhile, groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rfcn3000.data import paths, validation
from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.data.image_io import IMAGE_SUFFIXES, read_image_info
from rfcn3000.data.paths import PathResolver, list_directory, parse_split_name, walk_files
from rfcn3000.data.validation import BoxAnnotation, ErrorHandler, ImageAnnotation, SplitReaders, parse_finite_numbers

YAML_SUFFIXES = (".yaml", ".yml")
CONFIG_FILE_PATTERN = r".*\.(ya?ml|names)|classes\.txt|_darknet\.labels"
_CONVENTIONAL_NAME = re.compile(r"(?i)(data|dataset|classes|obj|_darknet)\.\w+")
_ANNOTATION_DIRECTORY_NAMES = ("labels", "annotations", "label", "annotation")  # In order of preference.
_NULL_VALUES = ("", "~", "null", "Null", "NULL", "None")


def find_yolo_splits(root: Path) -> tuple[Path | None, SplitReaders]:
    """Find the YOLO annotations under a directory.

    Args:
        root: Dataset directory.

    Returns:
        The YAML file or class list, if any, and a reader for each split. Without names, classes are named by id.
    """
    has_labels = any(_read_class_ids(path) or not os.lstat(path).st_size for path in walk_files(root, ".txt"))
    directories = (root, *filter(Path.is_dir, list_directory(root))) if has_labels else (root,)
    files = [file for directory in directories for file in list_directory(directory, CONFIG_FILE_PATTERN)]
    ranks = {file: rank for file in filter(Path.is_file, files) if (rank := _rank_config(file, root, has_labels))}
    if not ranks:
        names = {class_id: str(class_id) for class_id in sorted(_collect_class_ids(root))}
        return None, _YoloReader(root, root, names).infer_splits() if names else {}
    files = [file for file, rank in ranks.items() if rank == max(ranks.values())]
    if len({tuple(filter(None, paths.read_lines(file).values())) for file in files}) > 1:
        raise ValueError(f"{root} has several dataset files: {', '.join(map(str, files[:5]))}. Pass the one to use.")
    return files[0], read_yolo_config(files[0], root)


def read_yolo_config(path: Path, root: Path | None = None) -> SplitReaders:
    """Read an Ultralytics YAML file or a class list.

    Args:
        path: The file. If it names no splits, they are inferred from the directory layout.
        root: The directory in which to infer them. By default the file's, or the parent of labels/.

    Returns:
        A reader for each split.
    """
    root = root or (path.parent.parent if (path.parent.name.lower() in _ANNOTATION_DIRECTORY_NAMES) else path.parent)
    if path.suffix.lower() not in YAML_SUFFIXES:
        return _YoloReader(root, path, _read_names_file(path, root)).infer_splits()
    config = _load_yaml(path)
    declared_root, sources = _resolve_sources(config, path)
    root = declared_root if sources or "path" in config else root
    shape = parse_finite_numbers(config.get("kpt_shape", ())) or [0]
    reader = _YoloReader(root, path, _parse_yaml_names(config, path), shape[0] * shape[-1])
    return {split: partial(reader.read_sources, files) for split, files in sources.items()} or reader.infer_splits()


@dataclass(frozen=True)
class _YoloReader:
    root: Path
    config_path: Path  # For error messages.
    names: dict[int, str]
    keypoint_value_count: float = 0  # Per row.
    image_by_annotation: dict[str, str] = field(default_factory=dict)  # Of all the splits that have been read.

    def infer_splits(self) -> SplitReaders:
        """Use lists such as train.txt, else directory names. Directories without any annotation file are excluded."""
        files = _find_annotation_files(list(walk_files(self.root, IMAGE_SUFFIXES)))
        directories = {os.path.dirname(image_path) for image_path, path in files.items() if path}
        groups = paths.group_by_split((path for path in files if os.path.dirname(path) in directories), self.root)
        readers: SplitReaders = {split: partial(self._read_images, members) for split, members in groups.items()}
        for split, path in paths.find_split_lists(self.root, list(files)).items():
            readers[split] = partial(self.read_sources, {path.name: str(path)})
        return readers if directories else {}

    def read_sources(self, sources: dict[str, str | None], error_handler: ErrorHandler) -> DetectionDataset:
        """Read directories, images and image lists, given as {path as written: existing path}."""
        image_paths: list[str] = []
        for source, path in sources.items():
            if path is None:
                raise FileNotFoundError(f"{self.config_path} names {source!r}, which is not in {self.root}.")
            if os.path.isdir(path):
                image_paths += walk_files(path, IMAGE_SUFFIXES)
            elif path.lower().endswith(IMAGE_SUFFIXES):
                image_paths.append(path)
            else:
                resolver = PathResolver(Path(path).parent, self.root, self.config_path.parent, Path.cwd())
                image_paths += paths.read_split_list(Path(path), resolver.resolve_all, error_handler)
        if not image_paths:
            raise FileNotFoundError(f"{self.config_path} names {', '.join(sources)}, which has no images.")
        return self._read_images(image_paths, error_handler)

    def _read_images(self, image_paths: list[str], error_handler: ErrorHandler) -> DetectionDataset:
        files = _find_annotation_files(image_paths)
        if not any(files.values()):
            raise FileNotFoundError(
                f"No annotation file was found for any of {len(files)} images, such as {image_paths[0]}. Each "
                "belongs next to its image, or at the same path under labels/ as the image has under images/."
            )
        dataset = validation.build_dataset(list(self.names.values()), self._parse_files(files, error_handler), "line")
        orphaned_paths = list(_find_orphaned_files(files))
        dataset.warnings.add("annotation files without an image, skipped", orphaned_paths, len(orphaned_paths))
        return replace(dataset, class_ids=list(self.names))

    def _parse_files(self, files: dict[str, str | None], error_handler: ErrorHandler) -> Iterator[ImageAnnotation]:
        label_by_id, id_pattern = {key: label for label, key in enumerate(self.names)}, "|".join(map(str, self.names))
        box_count, polygon_count, joined_rows = 0, 0, {}
        for image_path, path in files.items():
            with error_handler:
                if path and (first_path := self.image_by_annotation.setdefault(path, image_path)) != image_path:
                    raise ValueError(f"{path} could annotate {first_path} or {image_path}. Rename or remove one.")
                info, boxes = read_image_info(image_path), []
                for number, fields in _read_rows(path) if path else ():
                    class_id, *values = self._parse_row(fields, location := f"{path}, line {number}")
                    if len(values) == 4:
                        (x, y, width, height), box_count = values, box_count + 1
                        xs, ys = [x - width / 2, x + width / 2], [y - height / 2, y + height / 2]
                    else:
                        xs, ys, polygon_count = sorted(values[::2]), sorted(values[1::2]), polygon_count + 1
                        if _splits_into_boxes(fields, id_pattern):
                            joined_rows[location] = _is_zigzag(values)
                    corners = xs[0] * info.size[0], ys[0] * info.size[1], xs[-1] * info.size[0], ys[-1] * info.size[1]
                    boxes.append(BoxAnnotation(*corners, label_by_id[int(class_id)], record_number=number))
                yield ImageAnnotation(image_path, info, boxes, path)
        # Some true polygons split into boxes by chance, so the decision is made for the split as a whole.
        locations = [location for location, is_zigzag in joined_rows.items() if box_count or is_zigzag]
        for location in locations if 2 * len(locations) >= polygon_count else ():
            with error_handler:
                hint = "Put each box on its own line or, if it is a polygon, repeat its last point."
                raise ValueError(f"{location} appears to be several rows joined without a line break. {hint}")

    def _parse_row(self, fields: list[str], location: str) -> list[float]:
        """Return the class id, then a box or a polygon."""
        values = parse_finite_numbers(fields) or []
        if values and len(values) in (5, 6, 5 + self.keypoint_value_count):  # A sixth is a confidence or a track id.
            values = values[:5]
        elif len(values) < 7 or len(values) % 2 == 0 or self.keypoint_value_count:
            other = "and the keypoints of kpt_shape" if self.keypoint_value_count else "or a class and a polygon"
            raise ValueError(f"{location} is {' '.join(fields)[:80]!r}; expected 'class x y width height', {other}.")
        if values[0] not in self.names:
            ids = f"ids from {min(self.names)} to {max(self.names)}" if self.names else "no names"
            raise ValueError(f"{location} has the class {values[0]:g}, but {self.config_path} has {ids}.")
        if abs(max_value := max(values[1:], key=abs)) > validation.MAX_NORMALIZED_COORDINATE:
            raise ValueError(f"{location} has the value {max_value:g}; expected normalized coordinates, not pixels.")
        return values


def _load_yaml(path: Path) -> dict[str, Any]:
    text = yaml.reader.Reader.NON_PRINTABLE.sub("", paths.read_text(path, "replace")).expandtabs()
    try:
        document = yaml.load(text, yaml.BaseLoader)  # Every scalar is a string, so that "no" stays "no".
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).replace('in "<unicode string>",', "at") if isinstance(error, yaml.YAMLError) else ""
        raise ValueError(f"Cannot read {path}: {' '.join(cause.split()) or 'it is nested too deeply.'}") from None
    entries = document.items() if isinstance(document, dict) else ()
    return {key.lower(): value for key, value in entries if value not in _NULL_VALUES}


def _rank_config(path: Path, root: Path, has_labels: bool) -> tuple[bool, ...] | None:
    """Return a sort key by which a dataset's own file exceeds stray ones, or None for an unrelated file."""
    is_conventional, has_images = bool(_CONVENTIONAL_NAME.fullmatch(path.name)), False
    if is_yaml := path.suffix.lower() in YAML_SUFFIXES:
        try:
            sources = _resolve_sources(config := _load_yaml(path), path)[1]
            has_images = any(any(files.values()) for files in sources.values())
            is_related = "names" in config or ("nc" in config and (has_images or is_conventional))
        except ValueError:  # A dataset's own file raises the error again when it is read.
            is_related = bool(re.search(r"(?im)^[\"']?(names|nc)\W*:", paths.read_text(path, "replace")))
        if not is_related:
            return None
    is_near_labels = path.parent == root or any(map(_read_class_ids, walk_files(path.parent, ".txt")))
    rank = is_near_labels, has_images, path.stem == root.name, is_conventional and not has_images, is_yaml
    return rank if has_labels or has_images else None


def _resolve_sources(config: dict[str, Any], yaml_path: Path) -> tuple[Path, dict[str, dict[str, str | None]]]:
    """Return the dataset directory, and each split's {path as written: existing path}."""
    entries = {parse_split_name(key): value for key, value in config.items() if not isinstance(value, dict)}
    entries |= {key: config[key] for key in ("path", "train", "val", "test", "minival") if key in config}
    lists = {key: value if isinstance(value, list) else [value] for key, value in entries.items() if key and value}
    if invalid := [key for key, values in lists.items() if not all(isinstance(v, str) and v for v in values)]:
        raise ValueError(f"{yaml_path} needs a path, or a list of paths, after '{invalid[0]}:'.")
    # Ultralytics resolves `path` in the working directory, then in its datasets directory.
    bases = product((yaml_path.parent, Path.cwd(), Path.cwd().parent), (".", "datasets"), lists.pop("path", ()))
    roots = filter(None, (PathResolver(base / name).resolve(value) for base, name, value in bases))
    sources, candidates = [source for values in lists.values() for source in values], {}
    for root in (*map(Path, roots), yaml_path.parent):
        # Roboflow writes ../train/images for a directory in the dataset. The literal path may be another dataset.
        written = [text[3:] if text.startswith("../") and os.path.exists(root / text[3:]) else text for text in sources]
        candidates[root] = dict(zip(sources, PathResolver(root).resolve_all(written), strict=True))
    root, found = max(candidates.items(), key=lambda item: sum(map(bool, item[1].values())))
    splits = {split: {source: found[source] for source in values} for split, values in lists.items()}
    if "roboflow" in config:  # Roboflow exports name all three splits, even those that do not exist.
        splits = {split: files for split, files in splits.items() if any(files.values())}
    test_path = PathResolver(root).resolve("test/images")  # Older ones omit a test split that does exist.
    if "val" in splits and test_path and not test_path.startswith(tuple(filter(None, found.values()))):
        splits.setdefault("test", {"test/images": test_path})
    return root, splits


def _parse_yaml_names(config: dict[str, Any], yaml_path: Path) -> dict[int, str]:
    match = re.fullmatch(r"(\d{1,6})(\.0*)?", config["nc"]) if isinstance(config.get("nc"), str) else None
    entries = config.get("names", match and [""] * int(match[1]))
    if isinstance(entries, str) and os.path.isfile(names_path := PathResolver(yaml_path.parent).resolve(entries) or ""):
        entries = _read_names_file(Path(names_path), yaml_path.parent)
    entries = dict(enumerate(entries)) if isinstance(entries, list) else entries
    if not isinstance(entries, dict) or not all(re.fullmatch(r"\d{1,9}", str(key)) for key in entries):
        raise ValueError(f"{yaml_path} needs 'names:' with a list of class names or a map from id to name, or 'nc:'.")
    if "nc" in config and not (match and int(match[1]) == len(entries)):
        raise ValueError(f"{yaml_path} declares 'nc: {match[0] if match else '...'}', but has {len(entries)} names.")
    keys = sorted(entries, key=int)
    return {int(key): validation.parse_class_name(entries[key] or key, f"{yaml_path}: class {key}") for key in keys}


def _read_names_file(path: Path, root: Path) -> dict[int, str]:
    get_class_ids = cache(partial(_collect_class_ids, root))  # It reads every annotation file, so only on demand.
    lines = paths.read_class_list(path, lambda names: len(names) - 1 in get_class_ids()) or [""]
    names = list(filter(None, lines))
    for pattern in (r"\S+\s", "[A-Z]"):  # A title without a marker differs in style, and leaves the last id unused.
        is_match = [bool(re.match(pattern, name)) for name in names]
        if names[1:] and is_match[0] and not any(is_match[1:]) and len(names) - 1 not in get_class_ids():
            hint = "Start it with '#' if it is a title, or list the names in a data.yaml."
            raise ValueError(f"{path} starts with {names[0][:80]!r}, which may be a title or class 0. {hint}")
    if not names or (names != lines and get_class_ids() != set(range(len(names)))):
        raise ValueError(f"{path} has an empty line in place of class {lines.index('')}. Remove it, or add a name.")
    numbered = [re.fullmatch(rf"{index}\s*[\s:,;]\s*(.+)", name) for index, name in enumerate(names)]
    names = [match[1] for match in numbered if match] if all(numbered) else names
    return {index: validation.parse_class_name(name, f"{path}: class {index}") for index, name in enumerate(names)}


def _find_annotation_files(image_paths: list[str]) -> dict[str, str | None]:
    """Match images to their text files. A directory of images has one directory of annotations."""
    resolver, files = PathResolver(), dict.fromkeys(image_paths)

    def find_file(directory: str, image_path: str) -> str | None:
        stems = (name := os.path.basename(image_path)), os.path.splitext(name)[0]
        return next(filter(None, (resolver.join_existing(directory, f"{stem}.txt") for stem in stems)), None)

    for image_directory, group in groupby(sorted(files, key=os.path.dirname), os.path.dirname):
        members, candidates = list(group), filter(None, _list_annotation_directories(Path(image_directory), resolver))
        directory = next((one for one in candidates if any(find_file(one, path) for path in members)), image_directory)
        for path in members:  # If there is another directory, a text file next to the image may be a caption.
            files[path] = find_file(directory, path)
            if not files[path] and (adjacent := find_file(image_directory, path)) and _read_class_ids(adjacent):
                files[path] = adjacent
    return files


def _list_annotation_directories(image_directory: Path, resolver: PathResolver) -> Iterator[str | None]:
    for parts in (image_directory.parts, image_directory.resolve().parts):
        for index, name in product(reversed(range(1, len(parts))), _ANNOTATION_DIRECTORY_NAMES):
            if re.fullmatch(paths.IMAGE_DIRECTORY_PATTERN, parts[index].lower()):
                yield resolver.join_existing(os.path.join(*parts[:index]), name, *parts[index + 1 :])
    yield from (resolver.join_existing(str(image_directory), name) for name in _ANNOTATION_DIRECTORY_NAMES)


def _find_orphaned_files(files: dict[str, str | None]) -> Iterator[str]:
    """Yield the annotation files, in the directories of ``files``, that have no image in any split."""
    directories = {os.path.dirname(path) for pair in files.items() for path in pair if path}
    entries = [str(path) for directory in sorted(directories) for path in list_directory(Path(directory))]
    matched = set(_find_annotation_files([path for path in entries if path.lower().endswith(IMAGE_SUFFIXES)]).values())
    return (path for path in entries if path.lower().endswith(".txt") and path not in matched and _read_class_ids(path))


def _collect_class_ids(root: Path) -> set[int]:
    return set().union(*map(_read_class_ids, walk_files(root, ".txt")))


def _read_class_ids(path: str) -> set[int]:
    """Return the class ids of a file's rows. The result is empty for an unrelated text file."""
    with suppress(OSError):
        rows = (parse_finite_numbers(fields) for _, fields in _read_rows(path))
        return {int(row[0]) for row in rows if row and len(row) >= 5 and row[0] >= 0}
    return set()


def _read_rows(path: str) -> list[tuple[int, list[str]]]:
    """Return the line number and fields of each row, after any title or header."""
    lines = [(number, line) for number, line in paths.read_lines(path).items() if line]
    rows = list(dropwhile(lambda row: row[1][0].isalpha() and len(re.findall(r"[\d.]+", row[1])) < 4, lines)) or lines
    return [(number, _split_fields(line)) for number, line in rows]


def _split_fields(line: str) -> list[str]:
    """Treat commas as separators only if the line has no other separator, and otherwise as decimal commas."""
    if "," not in line and ";" not in line:
        return line.split()
    fields = re.split(r"\s*;\s*|\s*,\s+|\s+", line)
    return line.split(",") if len(fields) == 1 else [field.replace(",", ".") for field in fields]


def _splits_into_boxes(fields: list[str], id_pattern: str) -> bool:
    """Test for boxes inside the image, each after a class id that is a field (stride 5) or a height's last digits."""
    for stride in (stride for stride in (4, 5) if (len(fields) - 5) % stride == 0):
        pattern = rf"\d*\.\d+({id_pattern})" if stride == 4 else id_pattern
        if all(re.fullmatch(pattern, text) for text in fields[stride:-1:stride]):
            boxes = np.array([[*map(float, fields[start : start + 4])] for start in range(1, len(fields), stride)])
            if boxes.min() > 0 and (abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2).max() < 0.55:
                return True
    return False


def _is_zigzag(values: list[float]) -> bool:
    """Test whether points alternate between two regions, as centers and sizes do. For a square the ratio is 0.71."""
    points = np.reshape(values, (-1, 2))
    edges, diagonals = (np.hypot(*(points - np.roll(points, shift, axis=0)).T).sum() for shift in (1, 2))
    return bool(edges > 0.75 * diagonals)

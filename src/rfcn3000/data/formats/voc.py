"""Read Pascal VOC and ImageNet XML annotations."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath

from lxml import etree

from rfcn3000.data import paths, validation
from rfcn3000.data.dataset import DetectionDataset, clean_class_name
from rfcn3000.data.image_io import IMAGE_SUFFIXES, read_image_info
from rfcn3000.data.paths import list_directory, normalize_path_name, parse_split_name
from rfcn3000.data.validation import BoxAnnotation, ErrorHandler, ImageAnnotation, SplitReaders

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ANNOTATION_DIRECTORY_PATTERN = "annotations?|labels?|xmls?"
_LAYOUT_DIRECTORY_NAMES = f"{paths.IMAGE_DIRECTORY_PATTERN}|{_ANNOTATION_DIRECTORY_PATTERN}"
_LAYOUT_DIRECTORY = re.compile(f"(?<=/)(?:{_LAYOUT_DIRECTORY_NAMES})/")
_VOC_ROOT = re.compile(r"(?is)(?:[^<]++|<!--.*?-->|<[?!])*+<(?:\w+:)?annotation\b(?![.-])")


def find_voc_splits(root: Path) -> SplitReaders:
    """Find the VOC annotations under a directory.

    Args:
        root: Dataset directory.

    Returns:
        A reader for each split. Empty if there is no VOC XML file.
    """
    xml_paths = list(filter(os.path.isfile, paths.walk_files(root, ".xml")))
    voc_paths = {path for path in xml_paths if _VOC_ROOT.match(paths.read_text(path, "replace"))}
    reader = _VocReader(root, xml_paths, voc_paths) if voc_paths else None
    return {split: partial(reader.read_split, split) for split in reader.split_names} if reader else {}


class _VocReader:
    """Match the XML files under ``root`` to their images and splits. ``voc_paths`` have the root <annotation>."""

    def __init__(self, root: Path, xml_paths: list[str], voc_paths: set[str]) -> None:
        task_matches = (re.match(r".*Annotations.(DET|CLS-LOC|VID)\b", path) for path in voc_paths)
        if len(tasks := {match[0] for match in task_matches if match}) > 1:
            raise ValueError(f"{root} has annotations for several tasks. Pass one of {', '.join(sorted(tasks))}.")
        images = [path for top in _list_image_directories(root) for path in paths.walk_files(top, IMAGE_SUFFIXES)]
        self._root, self._images_by_key, voc_keys = root, _group_by_key(images), set(map(_get_match_key, voc_paths))
        # Another XML file is unrelated, unless it stands where an image's annotation file would, and is then corrupt.
        open_keys = self._images_by_key.keys() - voc_keys
        xml_paths = [path for path in xml_paths if path in voc_paths or _get_match_key(path) in open_keys]
        self._xml_by_key, self._xml_by_split = _group_by_key(xml_paths), paths.group_by_split(xml_paths, root)
        self._images_by_stem = defaultdict(list)  # Only for a layout whose directories do not correspond at all.
        for path in images if voc_keys.isdisjoint(self._images_by_key) else ():
            if not re.search("/segmentation(class|object)/", key := _get_match_key(path)):
                self._images_by_stem[os.path.basename(key)].append(path)
        self._image_sets = _find_image_sets(root, xml_paths) or {
            split: [(root, file)] for split, file in paths.find_split_lists(root, images).items()
        }
        self.split_names = list(self._xml_by_split | self._image_sets)

    def read_split(self, split: str, error_handler: ErrorHandler) -> DetectionDataset:
        annotations = self._read_annotations(self._list_files(split, error_handler), error_handler)
        return validation.build_dataset(list(self._label_by_name), annotations, "object", is_one_based=True)

    @cached_property
    def _label_by_name(self) -> dict[str, int]:
        """The class names of all splits, in the order of CVAT's labelmap.txt or else sorted."""
        used_names: set[str] = set()
        for path in self._xml_by_split["all"]:
            with suppress(ValueError, OSError):  # The error is reported when the file's split is read.
                used_names.update(name for _, name, _ in _iterate_objects(_parse_xml(path), path))
        files = filter(Path.is_file, list_directory(self._root, r"labelmap\.txt"))
        lines = [line for file in files for line in paths.read_class_list(file, lambda names: names[0] in used_names)]
        start = next((index for index, line in enumerate(lines) if ":" in line), 0)  # CVAT's lines follow any title.
        names = [clean_class_name(line.rsplit(":", 3)[0]) for line in lines[start:]]
        if used_names.isdisjoint(names):  # TensorFlow uses the same file name for a different format.
            names = []
        names = [name for name in names if name not in ("", "background") or name in used_names]
        return {name: label for label, name in enumerate(dict.fromkeys(names + sorted(used_names)))}

    def _list_files(self, split: str, error_handler: ErrorHandler) -> list[str]:
        """Return a split's XML files, and its images that have none."""
        if split not in self._image_sets:
            directories = {os.path.dirname(_get_match_key(path)) for path in self._xml_by_split[split]}
            keys = (key for key in self._images_by_key if os.path.dirname(key) in directories)
            images = [path for key in keys if key not in self._xml_by_key for path in self._images_by_key[key]]
            return self._xml_by_split[split] + images
        files = []
        for base, list_path in self._image_sets[split]:
            listed = list(paths.read_split_list(list_path, partial(self._find_listed_files, base), error_handler))
            if any(map(_is_xml, listed)):  # VOC 2012 lists test images whose annotations are unpublished.
                files += [file for path in listed for file in self._xml_by_key.get(_get_match_key(path), [path])]
        if not files:
            raise FileNotFoundError(f"No image that {self._image_sets[split][0][1]} lists has an XML file.")
        return list(dict.fromkeys(files))

    def _find_listed_files(self, base: Path, lines: list[str]) -> list[str | None]:
        """Return the XML file, or else the image, of each id or path."""
        entries = [paths.SECOND_COLUMN.sub("", line) for line in lines]
        resolved = paths.PathResolver(base, *list_directory(base, _LAYOUT_DIRECTORY_NAMES)).resolve_all(entries)
        files: list[str | None] = []
        for line, entry, path in zip(lines, entries, resolved, strict=True):
            names = (os.path.join(base, name) for name in (f"{line}.xml", f"{entry}.xml", path or entry))
            keys = (_get_match_key(os.path.normpath(name.replace("\\", "/"))) for name in names)
            matches = (self._xml_by_key.get(key) or self._images_by_key.get(key) for key in keys)
            files.append(next((match[0] for match in matches if match), None))
        return files

    def _find_image(self, xml_path: str, declared_name: str) -> str:
        """Return the image with the XML file's stem, else the unannotated one with the stem of ``declared_name``."""
        key, declared_key = _get_match_key(xml_path), _get_match_key(f"{os.path.dirname(xml_path)}/{declared_name}")
        candidates: list[str] = []
        for own_key in (key,) if declared_key in self._xml_by_key else (key, declared_key):
            other_images = [  # An image in another split has the same name by coincidence.
                path
                for path in self._images_by_stem.get(os.path.basename(own_key), ())
                if len(paths.group_by_split([xml_path, path], self._root)) < 3
            ]
            candidates = candidates or self._images_by_key.get(own_key) or other_images
        if not candidates:
            raise FileNotFoundError(f"{xml_path} has no image: none in its directory matches its name or <filename>.")
        matches = [path for path in candidates if normalize_path_name(os.path.basename(path)) == declared_name]
        if len(matches or candidates) > 1:
            raise ValueError(f"{xml_path} could annotate any of {', '.join(candidates[:5])}. Keep one of them.")
        return (matches or candidates)[0]

    def _read_annotations(self, files: list[str], error_handler: ErrorHandler) -> Iterator[ImageAnnotation]:
        xml_by_image: dict[str, str] = {}
        for xml_path in filter(_is_xml, files):
            with error_handler:
                annotation = _parse_xml(xml_path)
                declared_name = PureWindowsPath(annotation.findtext("filename", "").strip()).name
                image_path = self._find_image(xml_path, normalize_path_name(declared_name))
                if (first_path := xml_by_image.setdefault(image_path, xml_path)) != xml_path:
                    raise ValueError(f"{first_path} and {xml_path} annotate the same image, {image_path}. Keep one.")
                boxes = [
                    _parse_box(element, self._label_by_name[name], number, xml_path)
                    for element, name, number in _iterate_objects(annotation, xml_path)
                ]
                size = validation.parse_size(annotation.findtext("size/width"), annotation.findtext("size/height"))
                annotation_path = xml_path if os.path.getsize(xml_path) else None
                yield ImageAnnotation(image_path, read_image_info(image_path), boxes, annotation_path, size)
        # ImageNet annotates only some of its images, so the others must not be treated as background.
        for path in () if any(map(validation.WNID.fullmatch, self._label_by_name)) else files:
            if not _is_xml(path) and path not in xml_by_image:
                with error_handler:
                    yield ImageAnnotation(path, read_image_info(path))


def _is_xml(path: str) -> bool:
    return path.lower().endswith(".xml")


def _get_match_key(path: str) -> str:
    """Strip the suffix and directories such as Annotations and images, so that an image and its XML file are equal."""
    return _LAYOUT_DIRECTORY.sub("", normalize_path_name(os.path.splitext(path)[0]).replace(os.sep, "/"))


def _group_by_key(files: Iterable[str]) -> dict[str, list[str]]:
    files_by_key: dict[str, list[str]] = {}
    for file in files:
        files_by_key.setdefault(_get_match_key(file), []).append(file)
    return files_by_key


def _is_annotation_directory(directory: Path) -> bool:
    return bool(re.fullmatch(_ANNOTATION_DIRECTORY_PATTERN, normalize_path_name(directory.name)))


def _list_image_directories(root: Path) -> list[Path]:
    """Return ``root`` and, if it is a directory such as Annotations or Annotations/DET, the parallel image ones."""
    for directory in filter(_is_annotation_directory, (root, root.parent)):
        siblings = list_directory(directory.parent, paths.IMAGE_DIRECTORY_PATTERN)
        return [root, *(sibling / root.relative_to(directory) for sibling in siblings)]
    return [root]


def _find_image_sets(root: Path, xml_paths: list[str]) -> dict[str, list[tuple[Path, Path]]]:
    """Return the (base directory, list file) pairs of each split. VOCdevkit has one base directory per year."""
    bases = {base for directory in set(map(os.path.dirname, xml_paths)) for base in Path(directory).parents}
    bases = {root.parent if _is_annotation_directory(root) else root} | {b for b in bases if b.is_relative_to(root)}
    image_sets: dict[str, list[tuple[Path, Path]]] = {}
    for base in sorted(bases):
        for sets_directory in list_directory(base, "imagesets"):
            directories = (sets_directory, *list_directory(sets_directory, "main"))
            files = [file for directory in directories for file in list_directory(directory, r".*\.txt")]
            names = {file: parse_split_name(file.stem) or normalize_path_name(file.stem) for file in files}
            for file, name in names.items():
                # A per-class list such as dog_val.txt covers the whole split, so it can replace a missing val.txt.
                split = parse_split_name(name.rpartition("_")[2])
                if (split == name or split not in names.values()) and any(paths.read_lines(file).values()):
                    image_sets.setdefault(split or name, []).append((base, file))
    return image_sets


def _parse_xml(path: str) -> etree._Element:
    parser = etree.XMLParser(remove_comments=True, remove_pis=True, resolve_entities="internal")
    try:
        annotation = etree.fromstring(Path(path).read_bytes().lstrip() or b"<annotation/>", parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"Cannot read {path}: {error.msg}.") from None
    for element in annotation.iter("*"):
        if (tag := str(element.tag).rpartition("}")[2].lower()) != element.tag:  # Assignment is slow.
            element.tag = tag
    if annotation.tag != "annotation":
        raise ValueError(f"{path} is not in Pascal VOC format: its root is <{annotation.tag!s}>, not <annotation>.")
    return annotation


def _iterate_objects(annotation: etree._Element, path: str) -> Iterator[tuple[etree._Element, str, int]]:
    """Yield each <object> element with its class name and 1-based number."""
    for number, element in enumerate(annotation.iter("object"), start=1):
        yield element, validation.parse_class_name(element.findtext("name"), f"{path}, object {number}"), number


def _parse_box(element: etree._Element, label: int, number: int, path: str) -> BoxAnnotation:
    box_elements, location = element.findall("bndbox"), f"{path}, object {number}"
    if len(box_elements) != 1:
        raise ValueError(f"{location} has {len(box_elements)} <bndbox> elements; expected one.")
    texts = [box_elements[0].findtext(tag) for tag in _CORNER_TAGS]
    corners = validation.parse_finite_numbers(texts)
    if corners is None:
        raise ValueError(f"{location} has the corners {texts}; expected a number in each of {', '.join(_CORNER_TAGS)}.")
    x1, y1, x2, y2 = corners
    is_difficult = validation.parse_flag(element.findtext("difficult"), "<difficult>", location)
    rotation_text = element.findtext("attributes/attribute[name='rotation']/value")  # CVAT writes it.
    [rotation] = validation.parse_finite_numbers([rotation_text]) or [0]
    return BoxAnnotation(x1, y1, x2, y2, label, is_difficult, rotation=rotation, record_number=number)

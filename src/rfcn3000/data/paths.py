"""Find and read the files of a dataset, ignoring letter case and path separator style."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from rfcn3000.data.image_io import IMAGE_SUFFIXES
from rfcn3000.data.validation import ErrorHandler
from rfcn3000.utils.directories import is_visible, walk_directories

IMAGE_DIRECTORY_PATTERN = "jpegimages|images?|imgs?|data"
SECOND_COLUMN = re.compile(r"\s+(-?\d+|\S+\.xml)$")  # In an image list: a class flag, or the annotation file.
_ANCHOR = re.compile("|~.*|.*:")  # The first component of an absolute path or a URL.
_COMMENT = re.compile(r"^(#|//\s|;\s|```|sep=.?$).*|\s#\s.*")
_CELL = re.compile(r'(?=..)("?)(.*?)\1[,;]*')  # A spreadsheet adds quotes and trailing separators.
_HEADER_WORD = "(?:class(?:es)?|labels?|names?|categor(?:y|ies)|objects?|id|index)"
_CLASS_LIST_HEADER = re.compile(rf"(?i){_HEADER_WORD}\n+")  # It may also be a class name.
_CLASS_LIST_TITLE = re.compile(
    rf"(?i)\A(?:(?:(?:.*\n)?[-=*]{{3,}}.*|[^:\n]+:|\[.*]|{_HEADER_WORD}(?:[ _,;\t]*{_HEADER_WORD})+"
    r"|(?=.* ).*\b(?:classes|labels|names|categories|data ?set|(?:class|label) list)\b.*)\n+)+"
)
_SPLIT_LIST_HEADING = re.compile(
    r"(?i)(?!\S*\d\S*(\s+-?\d+)?$)(\W+|.*:|.*\b((image|file)?_?(id|name|path)|image|file|list|split|set)s?\b.*"
    r"|\W*(train|val|test)(ing|id|idation)?\W*)"
)
_SPLIT_WORD = r"(trainval|train|val|test)(?:ing|id|idation)?"
_SPLIT_NAME = re.compile(rf"(?:obj_)?{_SPLIT_WORD}[-_ ]?(?:\d+|set|data|images|labels|annotations)?")
_SPLIT_IN_NAME = re.compile(rf"(?:.*?[^a-z])??{_SPLIT_WORD}(?![a-z]).*")


def normalize_path_name(name: str) -> str:
    """Normalize a file name or path for comparison.

    Args:
        name: File name or path.

    Returns:
        The name in lower case and Unicode form NFC.
    """
    return unicodedata.normalize("NFC", name).lower()


def parse_split_name(name: str, allow_other_words: bool = False) -> str | None:
    """Recognize a split name such as "Valid", "train2017" or "obj_train_data".

    Args:
        name: Directory name, file stem or YAML key.
        allow_other_words: Whether to accept a split word inside a longer name, such as "lvis_v1_val".

    Returns:
        "train", "val", "trainval", "test" or None.
    """
    match = (_SPLIT_IN_NAME if allow_other_words else _SPLIT_NAME).fullmatch(normalize_path_name(name))
    return match[1] if match else None


def group_by_split(files: Iterable[str], root: Path) -> dict[str, list[str]]:
    """Group files by the first directory in their path that has a split name.

    Args:
        files: Paths under ``root``.
        root: Dataset directory. Its own name and those of its parents are ignored.

    Returns:
        The files of each split, and every file under the key "all".
    """
    groups: dict[str, list[str]] = {"all": list(files)}
    for file in groups["all"]:
        directory_names = file.removeprefix(str(root)).split(os.sep)[:-1]
        if split := next(filter(None, map(parse_split_name, directory_names)), None):
            groups.setdefault(split, []).append(file)
    if groups.keys() == {"all", "train"} and groups["train"] != groups["all"]:
        del groups["train"]  # Next to directories such as "bus", "train" is a class name.
    return groups


def find_split_lists(directory: Path, image_paths: list[str]) -> dict[str, Path]:
    """Find the image lists such as train.txt. A text file that names no image is not one.

    Args:
        directory: Directory to search, non-recursively.
        image_paths: The dataset's images, which a list may name without their suffix.

    Returns:
        The list file of each split.
    """
    stems = {os.path.splitext(os.path.basename(path))[0] for path in image_paths}
    return {
        split: file
        for file in filter(Path.is_file, list_directory(directory, r"[a-z]+\.txt"))
        if (split := parse_split_name(file.stem))
        for entry in (SECOND_COLUMN.sub("", re.split("[,;\t]", line)[0]) for line in read_lines(file).values())
        if entry.lower().endswith((*IMAGE_SUFFIXES, ".xml")) or PureWindowsPath(entry).name in stems
    }


def read_split_list(
    path: Path, find_files: Callable[[list[str]], list[str | None]], error_handler: ErrorHandler
) -> Iterator[str]:
    """Read a list of image paths or ids, without its titles and headers.

    Args:
        path: Text file.
        find_files: Maps all entries to their files, or to None.
        error_handler: Context in which a missing file raises a FileNotFoundError.

    Yields:
        The file of each entry.
    """
    lines = {number: line for number, line in read_lines(path).items() if line}
    has_suffixes = any(line.lower().endswith(IMAGE_SUFFIXES) for line in lines.values())
    for (number, line), file in zip(lines.items(), find_files(list(lines.values())), strict=True):
        with error_handler:
            if file and os.path.isfile(file):
                yield file
            elif re.search(r"\w\.[A-Za-z]\w\w+", line) or not (has_suffixes or _SPLIT_LIST_HEADING.fullmatch(line)):
                raise FileNotFoundError(f"{path}, line {number}: the image {line[:200]!r} was not found.")


def read_class_list(path: Path, is_first_a_class: Callable[[list[str]], bool]) -> list[str]:
    """Read a file with one class per line, without its titles and headers.

    Args:
        path: Text file.
        is_first_a_class: Given the non-empty lines, decides for a first line such as "name" or "label".

    Returns:
        The lines from the first class to the last.
    """
    text = _CLASS_LIST_TITLE.sub("", "\n".join(read_lines(path).values()).strip())
    header = _CLASS_LIST_HEADER.match(text)
    return text[header.end() if header and not is_first_a_class(re.findall(".+", text)) else 0 :].splitlines()


def list_directory(directory: Path, pattern: str = ".*") -> list[Path]:
    """List a directory, without hidden entries.

    Args:
        directory: Directory to list. One that is missing or unreadable counts as empty.
        pattern: Regular expression that the normalized name must match in full.

    Returns:
        The matching entries, sorted by name.
    """
    names = filter(is_visible, _list_names(directory))
    return [directory / name for name in names if re.fullmatch(pattern, normalize_path_name(name))]


def walk_files(root: str | Path, suffixes: str | tuple[str, ...]) -> Iterator[str]:
    """Search a directory recursively, following symbolic links to each directory once, and skipping hidden entries.

    Args:
        root: Directory to search.
        suffixes: Lower-case file suffixes to match.

    Yields:
        File paths, sorted by name within each directory.
    """
    for directory in walk_directories(root):
        paths = (os.path.join(directory, name) for name in _list_names(directory) if is_visible(name))
        yield from (path for path in paths if path.lower().endswith(suffixes) and not os.path.isdir(path))


def read_lines(path: str | Path) -> dict[int, str]:
    """Read a text file without its comments. Invalid bytes become U+FFFD.

    Args:
        path: Text file.

    Returns:
        The stripped lines by 1-based line number, including the empty ones.
    """
    texts = map(str.strip, read_text(path, "replace").splitlines())
    lines = enumerate((cell[2] if (cell := _CELL.fullmatch(text)) else text for text in texts), start=1)
    return {number: text for number, line in lines if (text := _COMMENT.sub("", line).strip()) or not line}


def read_text(path: str | Path, errors: str = "strict") -> str:
    """Read a file in UTF-8, UTF-16 or UTF-32.

    Args:
        path: Text file.
        errors: As for ``bytes.decode``. By default, invalid bytes raise a ValueError.

    Returns:
        Its text, without a byte order mark.
    """
    content = Path(path).read_bytes()
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None


class PathResolver:
    """Resolve the paths in annotation files, ignoring letter case and separator style. Listings are cached.

    Args:
        base_directories: Where to look for relative paths, in order.
    """

    def __init__(self, *base_directories: Path) -> None:
        self._base_directories = [str(directory) for directory in base_directories]
        self._listings: dict[str, dict[str, str]] = {}

    def resolve(self, path: str) -> str | None:
        """Find one file or directory.

        Args:
            path: Path as written.

        Returns:
            As for ``resolve_all``.
        """
        return self.resolve_all([path])[0]

    def resolve_all(self, paths: Sequence[str]) -> list[str | None]:
        """Find files or directories. Paths from another machine lose the shortest prefix that lets them match.

        Paths that share a directory resolve to one directory, and no path loses a longer prefix than another path
        with that prefix does. A missing file therefore never resolves to another file of the same name.

        Args:
            paths: All paths of one annotation file, as written.

        Returns:
            Each existing path, or None.
        """
        parts = [path.replace("\\", "/").removeprefix("./").rstrip("/").split("/") for path in paths]
        names_by_directory = defaultdict(list)
        for *directory, name in parts:
            names_by_directory[tuple(directory)].append(name)
        matches = {key: match for key, names in names_by_directory.items() if (match := self._match(key, names))}
        prefixes = {key[:length] for key, (length, _) in matches.items()}
        directories = {
            key: directory
            for key, (length, directory) in matches.items()
            if prefixes.isdisjoint(key[:shorter] for shorter in range(bool(key and _ANCHOR.fullmatch(key[0])), length))
        }
        return [(found := directories.get(tuple(key))) and self.join_existing(found, name) for *key, name in parts]

    def join_existing(self, directory: str, *names: str) -> str | None:
        """Join path components, matching each against the directory's entries.

        Args:
            directory: Starting directory.
            names: Path components, in any letter case.

        Returns:
            The path with its actual spelling, or None if it does not exist.
        """
        path = directory
        for name in names:
            if name in ("", ".", ".."):
                path = os.path.normpath(os.path.join(path, name))
                continue
            if path not in self._listings:
                entries = _list_names(path)
                normalized_entries = {normalize_path_name(entry): entry for entry in entries}
                self._listings[path] = normalized_entries | {entry: entry for entry in entries}
            listing = self._listings[path]
            if not (entry := listing.get(name) or listing.get(normalize_path_name(name))):
                return None
            path = os.path.join(path, entry)
        return path

    def _match(self, names: tuple[str, ...], file_names: list[str]) -> tuple[int, str] | None:
        """Return the number of leading ``names`` to strip, and the existing directory that holds ``file_names``."""
        written = "/".join((*names, ""))
        if "\0" in written:
            return None
        if os.path.isabs(path := os.path.expanduser(written)) and self._count_files(path, file_names):
            return 1, os.path.normpath(path)
        # A split name is never stripped, or a missing valid/images would resolve to images.
        max_length = max((index for index, name in enumerate(names) if parse_split_name(name)), default=len(names))
        for length in range(max_length + 1):
            candidates = filter(None, (self.join_existing(base, *names[length:]) for base in self._base_directories))
            counts = {candidate: self._count_files(candidate, file_names) for candidate in candidates}
            if max_count := max(counts.values(), default=0):
                directory = next(candidate for candidate, count in counts.items() if 2 * count >= max_count)
                is_stripped = 0 < length == len(names) and names[-1].strip(".")
                return None if is_stripped and self.join_existing(directory, names[-1]) else (length, directory)
        return None

    def _count_files(self, directory: str, names: list[str]) -> int:
        return sum(self.join_existing(directory, name) is not None for name in names)


def _list_names(directory: str | Path) -> list[str]:
    with suppress(OSError, ValueError):  # Callers probe candidate directories.
        return sorted(os.listdir(directory))
    return []

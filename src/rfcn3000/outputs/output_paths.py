"""Choose output paths, so that no file is overwritten and no two inputs share an output."""

import os
import re
from collections import Counter
from pathlib import Path

from rfcn3000.data.paths import normalize_path_name
from rfcn3000.data.urls import get_url_scheme
from rfcn3000.detections import Detections
from rfcn3000.utils.file_io import require_new_path

type PathLike = str | os.PathLike[str]
_MAX_STEM_BYTES = 230  # The usual file name limit is 255 bytes, and counters and a suffix are appended.


def prepare_output_path(path: PathLike) -> Path:
    """Create the parent directory of a new file, or raise FileExistsError if the path is in use.

    Args:
        path: Output file.

    Returns:
        The path, with ``~`` expanded.
    """
    path = require_new_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def sanitize_file_name(text: str) -> str:
    """Convert text to a file or directory name.

    Args:
        text: Any string.

    Returns:
        A single non-empty path component that is not hidden and has no reserved characters.
    """
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]', "_", text).strip(". ")
    return name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore") or "_"


def get_source_stem(detections: Detections) -> str:
    """Derive an output name for a whole image or video.

    Args:
        detections: The detections in one image or frame.

    Returns:
        The sanitized stem of the source file, the host and port of a stream, or "image" if there is no source.
    """
    if detections.source and get_url_scheme(detections.source):
        return sanitize_file_name(detections.source.partition("://")[2])
    return sanitize_file_name(Path(detections.source or "image").stem)


def get_frame_stem(detections: Detections) -> str:
    """Derive an output name for one image or frame.

    Args:
        detections: The detections in one image or frame.

    Returns:
        The source stem, followed by the frame index for a video frame.
    """
    return get_source_stem(detections) + ("" if detections.time is None else f"-{detections.frame:06}")


class UniquePathAllocator:
    """Allocate unused paths, appending a counter to a name that exists or was allocated in any letter case.

    Args:
        directory: Output directory, which is created if necessary.
    """

    def __init__(self, directory: PathLike) -> None:
        self._directory = Path(directory).expanduser()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._name_counts: Counter[str] = Counter()

    def allocate_path(self, stem: str, suffix: str) -> Path:
        """Allocate a path and create its parent directory.

        Args:
            stem: File stem, optionally preceded by a subdirectory.
            suffix: File suffix, with its dot.

        Returns:
            A path that does not exist yet.
        """
        key = normalize_path_name(stem + suffix)
        while True:
            self._name_counts[key] += 1
            counter = f"-{self._name_counts[key]}" if self._name_counts[key] > 1 else ""
            if not os.path.lexists(path := self._directory / f"{stem}{counter}{suffix}"):
                return prepare_output_path(path)

"""Search directories through symbolic links, without following cycles."""

import glob
import os
from collections import deque
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def is_visible(name: str) -> bool:
    """Return whether a file or directory name is neither hidden nor macOS archive metadata."""
    return not name.startswith(".") and name != "__MACOSX"


def walk_directories(root: str | os.PathLike[str]) -> Iterator[str]:
    """List a directory and its descendants, following symbolic links and skipping hidden directories.

    Args:
        root: Directory to search. A link to one of its ancestors is not followed.

    Yields:
        Each directory once, by the path that has the fewest links.
    """
    visited = {str(parent) for path in (Path(root).absolute(), Path(root).resolve()) for parent in path.parents}
    visited.discard(os.path.realpath(root))
    linked_directories = deque([os.fspath(root)])
    while linked_directories:
        for directory, names, _ in os.walk(linked_directories.popleft()):
            if (real_path := os.path.realpath(directory)) in visited:
                names.clear()
                continue
            visited.add(real_path)
            names[:] = sorted(name for name in names if is_visible(name))
            linked_directories += filter(os.path.islink, (os.path.join(directory, name) for name in names))
            yield directory


def expand_glob(pattern: Path) -> Iterator[Path]:
    """Match a pattern as a recursive ``glob.glob`` does, but expand ``**`` with ``walk_directories``.

    Args:
        pattern: Absolute or relative glob.

    Yields:
        The matching paths, in any order.
    """
    if "**" not in pattern.parts:
        yield from map(Path, glob.glob(str(pattern)))
        return
    index = pattern.parts.index("**")
    resolve, first_parents = cache(os.path.realpath), dict[str, Path]()
    for root in glob.glob(str(Path(*pattern.parts[:index]))):
        for directory in walk_directories(root):
            for path in expand_glob(Path(glob.escape(directory), *(pattern.parts[index + 1 :] or ["*"]))):
                # The rest of the pattern may reach the same directory again through a link.
                if first_parents.setdefault(resolve(path.parent), path.parent) == path.parent:
                    yield path

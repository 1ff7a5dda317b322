"""Atomic file writes and appends, and protection against overwriting."""

import errno
import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rfcn3000.utils.terminal import escape_control_characters

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OVERWRITE_HINT = "Pass another path, or overwrite=True."


def require_new_path(path: str | os.PathLike[str], hint: str = "Remove it, or choose another path.") -> Path:
    """Check that writing to a path overwrites nothing.

    Args:
        path: An output file or directory.
        hint: The last sentence of the error message.

    Returns:
        ``path``, with ``~`` expanded.

    Raises:
        FileExistsError: ``path`` is a file, a broken symbolic link or a non-empty directory.
    """
    path = Path(path).expanduser()
    if any(path.iterdir()) if path.is_dir() else os.path.lexists(path):
        raise FileExistsError(f"{escape_control_characters(path)} already exists. {hint}")
    return path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replace a file if the ``with`` block succeeds, and leave it unchanged otherwise.

    Args:
        path: The output file. Missing parent directories are created.

    Yields:
        A temporary path in the same directory, which the block must write.
    """
    with _create_temporary_path(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # Without it, a power failure can persist the rename but not the content.
        temporary_path.replace(path)


def save_bytes(path: Path, content: bytes, overwrite: bool) -> None:
    """Write a file atomically.

    Args:
        path: The output file.
        content: The whole file.
        overwrite: Whether to replace a file that has other content.
    """
    if not overwrite and not (path.is_file() and path.read_bytes() == content):
        require_new_path(path, OVERWRITE_HINT)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_new_file(path: Path, content: bytes) -> None:
    """Create a file with all of its content, or not at all, even if the process is killed.

    Args:
        path: The output file. Missing parent directories are created.
        content: The whole file.

    Raises:
        FileExistsError: ``path`` exists.
    """
    with _create_temporary_path(path) as temporary_path:
        temporary_path.write_bytes(content)
        try:
            os.link(temporary_path, path)  # Unlike a rename, this cannot replace a concurrent writer's file.
        except OSError:  # The path exists, or the file system has no hard links.
            temporary_path.rename(require_new_path(path))


def append_atomically(file: io.FileIO, content: bytes | bytearray, trailer: bytes = b"") -> None:
    """Append to a file in one system call, and restore it if that fails or is interrupted.

    Args:
        file: An unbuffered regular file.
        content: Whole records.
        trailer: The bytes with which the file ends, before and after the call. ``content`` is inserted before them.
    """
    offset, remaining = file.seek(-len(trailer), os.SEEK_END), memoryview(content + trailer)
    with _explain_disk_full(file.name):
        try:
            while remaining:  # After a short write, the next one raises the error.
                remaining = remaining[file.write(remaining) :]
        except BaseException:
            file.truncate(offset + len(trailer))
            file.seek(offset)
            file.write(trailer)
            raise


def remove_temporary_files(directory: Path) -> None:
    """Delete the stale temporary files that killed processes left in ``write_atomically``.

    Args:
        directory: The directory to clean, not recursively. It must have no concurrent writer.
    """
    for temporary_path in directory.glob(f".{'[0-9a-f]' * 32}.partial"):
        temporary_path.unlink()


@contextmanager
def _create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path next to ``path``, and delete it afterwards. Errors name ``path``."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with _explain_disk_full(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
    except OSError as error:
        if error.filename == str(temporary_path):
            raise OSError(error.errno, f"Cannot write {escape_control_characters(path)}: {error.strerror}.") from error
        raise
    finally:
        with suppress(OSError):  # It was renamed, or never created.
            temporary_path.unlink()


@contextmanager
def _explain_disk_full(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        hint = "Free some space, or choose another disk. An existing file at that path is unchanged."
        message = f"Not enough disk space for {escape_control_characters(path)}: {error.strerror}. {hint}"
        raise OSError(error.errno, message) from error

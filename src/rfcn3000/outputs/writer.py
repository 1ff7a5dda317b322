"""The base class of all writers."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

from rfcn3000.detections import Detections
from rfcn3000.outputs.output_paths import PathLike
from rfcn3000.utils.file_io import require_new_path, write_new_file


class Writer(ABC):
    """A context manager that writes incrementally. Its files are valid after each write, even a failed one."""

    def __init__(self) -> None:
        self._exit_stack = ExitStack()

    @abstractmethod
    def write(self, detections: Detections) -> object:
        """Write one result.

        Args:
            detections: The detections in one image or frame.

        Returns:
            None, unless the subclass documents a value.
        """

    def write_all(self, results: Iterable[Detections]) -> None:
        """Write every result, then close the writer.

        Args:
            results: The detections in each image or frame, or a single ``Detections``.
        """
        with self:
            for detections in [results] if isinstance(results, Detections) else results:
                self.write(detections)

    def close(self) -> None:
        """Finish and close the output files."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_file(self, path: PathLike, content: bytes) -> io.FileIO:
        """Create a file with valid initial content, and open it for ``append_atomically`` until the writer closes."""
        write_new_file(path := require_new_path(path), content)
        return self._exit_stack.enter_context(io.FileIO(path, "r+"))

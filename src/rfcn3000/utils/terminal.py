"""Print text that contains names from files and datasets, without letting it control the terminal."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

# C0 except tab and line feed, DEL, C1, bidirectional embeddings and isolates, and the surrogates of undecodable paths.
_CONTROL_CHARACTERS = "\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff"
# The frames of the package, and of the decorators that wrap its functions.
_INTERNAL_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}", contextmanager.__code__.co_filename.removesuffix(".py"))


def escape_control_characters(value: object, multiline: bool = False) -> str:
    """Replace each control character with its Python escape sequence. A second call changes nothing.

    Args:
        value: A name, path or message.
        multiline: Whether to keep line feeds and tabs.

    Returns:
        The escaped ``str(value)``.
    """
    pattern = f"[{_CONTROL_CHARACTERS}]" if multiline else f"[{_CONTROL_CHARACTERS}\t\n]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], str(value))


def emit_warning(message: str) -> None:
    """Issue a UserWarning with its control characters escaped, from the line that called the package.

    Args:
        message: Any number of lines.
    """
    warnings.warn(escape_control_characters(message, multiline=True), skip_file_prefixes=_INTERNAL_PREFIXES)


@contextmanager
def escape_error_messages() -> Iterator[None]:
    """Escape the message of a ValueError or OSError that leaves the block or the decorated function."""
    try:
        yield
    except (ValueError, OSError) as error:
        if len(error.args) == 1:  # An OSError with an errno formats its file name with repr.
            error.args = (escape_control_characters(error, multiline=True),)
        raise


class EscapingStream:
    """A text stream that escapes control characters, and the characters that its encoding lacks.

    Args:
        stream: The stream to write to.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Write escaped text.

        Args:
            text: Any number of lines.

        Returns:
            The length of ``text``.
        """
        encoding = self._stream.encoding or "utf-8"
        escaped = escape_control_characters(text, multiline=True)
        self._stream.write(escaped.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

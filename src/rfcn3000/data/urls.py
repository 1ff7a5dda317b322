"""Recognize URLs, and remove their credentials."""

import os
import re

from rfcn3000.utils.terminal import escape_control_characters

_SCHEME_PATTERN = re.compile(r"\s*([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# A later "@" may end a password that contains "/", "?" or "#", whose start would then be taken for the host.
_HOST_PATTERN = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?)(?:[/?#][^@]*)?\s*", re.IGNORECASE)


def get_url_scheme(source: object) -> str | None:
    """Get the scheme of a URL.

    Args:
        source: Any image or video source.

    Returns:
        The scheme in lower case, or None if ``source`` is not a string that starts with one.
    """
    match = _SCHEME_PATTERN.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None


def redact_url(url: str) -> str:
    """Remove the user name and password from a URL, and the path and query, where services put keys and tokens.

    Args:
        url: A string for which ``get_url_scheme`` returns a scheme.

    Returns:
        "scheme://host:port", or "scheme://***" if the host cannot be told from the credentials.
    """
    match = _HOST_PATTERN.fullmatch(url.partition("://")[2])
    return f"{get_url_scheme(url)}://{match[1] if match else '***'}"


def reject_url(path: str | os.PathLike[str]) -> None:
    """Raise a FileNotFoundError, whose message has no credentials, if a path is a URL.

    Args:
        path: A path that is about to be opened as a local file.
    """
    url = re.sub("://?", "://", os.fsdecode(path), count=1)  # pathlib removes the second slash.
    scheme = get_url_scheme(url)
    if scheme == "file":
        raise FileNotFoundError(f"Only local files are read, by path and not by URL: {escape_control_characters(path)}")
    if scheme and not os.path.exists(path):
        raise FileNotFoundError(
            f"Only local files are read here: download the file from {redact_url(url)} first. "
            "For a video stream, pass its URL as a string and as the only source of stream() or track()."
        )

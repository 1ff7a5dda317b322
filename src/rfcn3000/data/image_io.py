"""Find images, and read every supported input type as EXIF-transposed 8-bit RGB."""

import glob
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from rfcn3000.data.decoding import ImageInfo, decode_file, decode_pil_image
from rfcn3000.data.pixels import convert_array_to_image
from rfcn3000.data.urls import reject_url
from rfcn3000.utils.directories import expand_glob
from rfcn3000.utils.terminal import escape_control_characters

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".j2c", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpf"),
    *(".jpg", ".jpx", ".mpo", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4"),
    *(".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv"),
)

BytesLike = bytes | bytearray | memoryview  # isinstance rejects an alias made with the type statement.
type ImageLike = str | os.PathLike[str] | BytesLike | IO[bytes] | Image.Image | np.ndarray | torch.Tensor


class DecodedImage(NamedTuple):
    """An image or video frame as EXIF-transposed RGB."""

    image: Image.Image  # Full resolution. If ``reduced`` is smaller, these pixels are decoded on first use.
    reduced: Image.Image  # Either ``image``, or a copy downscaled to the requested long side.
    source: str | None = None  # Path of the image or video file, or the name of a live source.
    frame: int | None = None  # Index in the video or sequence, from 0.
    time: float | None = None  # Video only: seconds since the first frame.
    fps: float | None = None


@contextmanager
def wrap_decoding_errors(source_name: object) -> Iterator[None]:
    """Re-raise any decoding failure as a ValueError.

    Args:
        source_name: The path or description that the message names.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # The exceptions that decoders raise for corrupt files share no base class.
        cause = "not an image in a supported format." if isinstance(error, Image.UnidentifiedImageError) else str(error)
        raise ValueError(escape_control_characters(f"Cannot read {source_name}: {' '.join(cause.split())}")) from error


def read_image(image: ImageLike) -> Image.Image:
    """Read an image at full resolution.

    Args:
        image: Path, encoded bytes, binary file, PIL image, array or tensor.

    Returns:
        A new EXIF-transposed RGB image.
    """
    return decode_image(image).image


def decode_image(image: ImageLike, long_side: int | None = None, bgr: bool = False) -> DecodedImage:
    """Read an image, decoding a large JPEG at reduced resolution.

    Args:
        image: Path, encoded bytes, binary file, PIL image, array or tensor.
        long_side: The long side to which the caller will downscale, or None for full resolution.
        bgr: Whether an array or tensor is in BGR order.

    Returns:
        The image at full and at reduced resolution, with its path if it has one.
    """
    if isinstance(image, str | os.PathLike):
        return _read_path(image, long_side)
    if isinstance(image, BytesLike):
        return _read_file(io.BytesIO(image), "the bytes", long_side)
    if isinstance(image, Image.Image):
        with wrap_decoding_errors(getattr(image, "filename", None) or "the PIL image"):
            rgb = decode_pil_image(image)
    elif isinstance(image, torch.Tensor):
        pixels = (image.float() if image.is_floating_point() else image).numpy(force=True)
        rgb = convert_array_to_image(pixels, prefer_channels_first=True, bgr=bgr)
    elif isinstance(image, np.ndarray):
        rgb = convert_array_to_image(image, prefer_channels_first=False, bgr=bgr)
    elif hasattr(image, "read") and not isinstance(image, io.TextIOBase):
        return _read_file(image, getattr(image, "name", "the file"), long_side)
    else:
        expected = "one image (a path, bytes, binary file, PIL image, array or tensor)"
        raise TypeError(f"Expected {expected}, got {type(image).__name__}. For several images, use stream().")
    return DecodedImage(rgb, rgb)


def read_image_info(path: str) -> ImageInfo:
    """Read an image's metadata, without decoding its pixels.

    Args:
        path: Image file.

    Returns:
        The size of the image that ``read_image`` returns, and the file's EXIF orientation.
    """
    with wrap_decoding_errors(f"the image {path}"), open(path, "rb") as file:
        return decode_file(file, info_only=True)[0]


def is_video(source: object) -> bool:
    """Test whether a source is a video path.

    Args:
        source: Any image or video source.

    Returns:
        True for a path that ends in one of ``VIDEO_SUFFIXES``.
    """
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(VIDEO_SUFFIXES)


def find_images(source: str | os.PathLike[str]) -> list[Path]:
    """Expand a path to image files.

    Args:
        source: A file, a directory to search recursively, or a glob. A glob with a video suffix matches videos.

    Returns:
        At least one path, in sorted order.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    reject_url(source)
    name = escape_control_characters(source)
    pattern = Path(glob.escape(str(path)), "**") if path.is_dir() else path
    media_type, suffixes = ("video", VIDEO_SUFFIXES) if is_video(pattern) else ("image", IMAGE_SUFFIXES)
    files = sorted({entry for entry in expand_glob(pattern) if entry.suffix.lower() in suffixes and entry.is_file()})
    if not files:
        raise FileNotFoundError(f"{name} has no images." if path.is_dir() else f"No {media_type} matches {name}.")
    return files


def expand_source(source: ImageLike | Iterable[ImageLike]) -> Iterable[ImageLike]:
    """Normalize an image source to an iterable, without decoding anything.

    Args:
        source: One image, an iterable or batch of images, a directory or a glob.

    Returns:
        The individual images. An iterator is returned unconsumed.
    """
    if isinstance(source, str | os.PathLike):
        return find_images(source)
    if isinstance(source, np.ndarray | torch.Tensor):
        return [source] if source.ndim in (2, 3) else source
    is_single_image = isinstance(source, BytesLike | Image.Image) or hasattr(source, "read")
    return cast(Iterable[ImageLike], [source] if is_single_image else source)


def list_images(source: ImageLike | Iterable[ImageLike]) -> Sequence[ImageLike]:
    """Normalize an image source to a list, without decoding anything.

    Args:
        source: One image, an iterable or batch of images, a directory or a glob.

    Returns:
        The individual images.
    """
    return list(expand_source(source))


def _read_path(path: str | os.PathLike[str], long_side: int | None) -> DecodedImage:
    reject_url(path)
    name = escape_control_characters(os.fspath(path))
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return _read_file(file, file.name, long_side)._replace(source=os.fspath(path))
    except IsADirectoryError as error:
        raise IsADirectoryError(f"Expected one image, but {name} is a directory. Use stream().") from error
    except ValueError as error:
        if is_video(path):
            raise ValueError(f"Expected one image, but {name} is a video. Use stream() or track().") from error
        raise


def _read_file(file: IO[bytes], source_name: object, long_side: int | None) -> DecodedImage:
    with wrap_decoding_errors(source_name):
        try:
            file.seek(0)
        except (AttributeError, OSError):  # Pipes and network responses are not seekable.
            file = io.BytesIO(file.read())
        info, reduced = decode_file(file, long_side)
        file.seek(0)
        return DecodedImage(reduced if reduced.size == info.size else _LazyImage(file.read(), info.size), reduced)


class _LazyImage(Image.Image):
    """An RGB image of known size whose pixels are decoded on first use, like the result of ``Image.open``."""

    _encoded: bytes | None = None

    def __init__(self, encoded: bytes, size: tuple[int, int]) -> None:
        super().__init__()
        self._encoded, self._mode, self._size = encoded, "RGB", size

    def load(self) -> Any:
        if encoded := self._encoded:
            self.im, self._encoded = read_image(encoded).im, None
        return super().load()

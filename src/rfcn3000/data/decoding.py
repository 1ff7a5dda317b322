"""Decode image files with Pillow, tifffile and imagecodecs, within the ``RFCN3000_MAX_PIXELS`` limit.

Pillow's own limit, ``Image.MAX_IMAGE_PIXELS``, belongs to the host program and has no per-call override, so a file that
only it rejects is decoded in a subprocess. That subprocess imports this module, so it must not import torch.
"""

import io
import os
import pickle
import re
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from rfcn3000.data.pixels import convert_to_rgb, convert_to_uint8
from rfcn3000.utils.extras import import_extra
from rfcn3000.utils.geometry import Size, compute_scaled_size

_MAX_PIXELS_VARIABLE = "RFCN3000_MAX_PIXELS"
_HEIC_SIGNATURE = re.compile(rb"....ftyp(....)*?(hei[cxms]|hev[cx])", re.DOTALL)
_JPEG_2000_ALPHA = re.compile(rb"cdef..(.{6}){1,3}..\0[\1\2]", re.DOTALL)  # A channel definition of type opacity.
_JPEG_FORMATS = ("JPEG", "MPO")
_DRAFT_MARGIN = 1.4  # Minimum ratio of draft size to target size, so that the final resize still antialiases.


class ImageInfo(NamedTuple):
    """The metadata of an image file."""

    size: Size  # Width and height after EXIF transposition.
    orientation: int  # EXIF orientation, 1 to 8. Values 5 to 8 swap width and height.


type _OpenImage = tuple[ImageInfo, Callable[[], Image.Image]]  # The function decodes the pixels.


def check_pixel_limit(size: Size, band_count: int = 1) -> None:
    """Raise a ValueError if an image has more pixels than ``RFCN3000_MAX_PIXELS``.

    Args:
        size: Width and height.
        band_count: Samples per pixel. Above 4, a pixel counts as ``band_count / 4`` pixels.
    """
    if size[0] * size[1] * max(1, band_count / 4) > _get_max_pixels():
        raise _create_pixel_limit_error(f"{size[0]} x {size[1]} pixels" + f" in {band_count} bands" * (band_count > 4))


def decode_file(file: IO[bytes], long_side: int | None = None, info_only: bool = False) -> tuple[ImageInfo, Any]:
    """Decode an image file. Truncated data is an error.

    Args:
        file: Seekable binary file.
        long_side: If given, a JPEG that is at least 2.8 times as large is downscaled to it while decoding.
        info_only: Whether to skip the pixels.

    Returns:
        The metadata at full resolution, and the EXIF-transposed RGB image or None.
    """
    try:
        info, decode_pixels = _open_image(file, long_side)
        return info, None if info_only else decode_pixels()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # A filter may turn the warning to an error.
        if _get_max_pixels() <= (Image.MAX_IMAGE_PIXELS or 0):
            raise _create_pixel_limit_error("the image size") from None
    process = subprocess.run(
        [sys.executable, "-P", "-Wignore", "-c", f"import {__name__} as decoding; decoding._serve_request()"],
        input=pickle.dumps((io.BytesIO(_read_bytes(file)), long_side, info_only)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if process.returncode:
        raise OSError(process.stderr.decode(errors="replace")[-300:] or f"decoder exit status {process.returncode}.")
    return pickle.loads(process.stdout)


def decode_pil_image(image: Any) -> Image.Image:
    """Load a PIL image, if it is still lazy, and convert it.

    Args:
        image: PIL image in any mode.

    Returns:
        An EXIF-transposed RGB copy.
    """
    is_lazy = getattr(image, "tile", None) and image.fp
    if is_lazy and image.format == "TIFF" and not image.tell() and (tiff := _open_tiff(image.fp)):
        return tiff[1]()
    samples = _read_samples(image) if is_lazy and not image.tell() else None
    _load_strictly(image)  # Also reads the metadata after a PNG's pixels, and transposes a TIFF.
    source = image if samples is None else Image.fromarray(convert_to_uint8(samples))
    return convert_to_rgb(source, _get_orientation(image), image.info.get("icc_profile"))


def _get_max_pixels() -> int:
    text = os.environ.get(_MAX_PIXELS_VARIABLE) or "3e8"
    with suppress(ValueError, OverflowError):
        return int(float(text))
    raise ValueError(f"{_MAX_PIXELS_VARIABLE} must be a number of pixels, such as 1e9, got {text!r}.")


def _create_pixel_limit_error(subject: str) -> ValueError:
    hint = f"To raise the limit, set the environment variable {_MAX_PIXELS_VARIABLE}."
    return ValueError(f"{subject} exceeds the limit of {_get_max_pixels():,} pixels. {hint}")


def _serve_request() -> None:
    """Entry point of the subprocess: call ``decode_file`` with the arguments on stdin."""
    Image.MAX_IMAGE_PIXELS = _get_max_pixels()
    try:
        pickle.dump(decode_file(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except Exception as error:
        sys.exit(str(error))


def _read_bytes(file: IO[bytes], byte_count: int = -1) -> bytes:
    file.seek(0)
    return file.read(byte_count)


def _open_image(file: IO[bytes], long_side: int | None) -> _OpenImage:
    prefix = _read_bytes(file, 32)
    if _HEIC_SIGNATURE.match(prefix):
        heic = import_extra("pi_heif", "heic").open_heif(_read_bytes(file))  # libheif applies the file's rotation.
        check_pixel_limit(heic.size)
        return ImageInfo(heic.size, 1), lambda: convert_to_rgb(heic.to_pillow(), 1, heic.info.get("icc_profile"))
    if prefix.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")) and (tiff := _open_tiff(file)):
        return tiff
    image = Image.open(file)
    if image.format == "EPS":  # Pillow would execute it in Ghostscript.
        raise Image.UnidentifiedImageError
    check_pixel_limit(image.size)
    # Pillow would find an eXIf chunk that follows the pixels only by decoding them.
    if image.format == "PNG" and (exif := file.read().partition(b"eXIf")[2]).startswith((b"II*\0", b"MM\0*", b"Exif")):
        image.info.setdefault("exif", exif)
    orientation = _get_orientation(image)
    swaps_axes = orientation >= 5 and image.format != "TIFF"  # Pillow reports the transposed size of a TIFF.
    info = ImageInfo(image.size[::-1] if swaps_axes else image.size, orientation)
    if long_side and image.format in _JPEG_FORMATS and max(image.size) >= 2 * _DRAFT_MARGIN * long_side:
        return info, lambda: convert_to_rgb(_load_reduced(image, long_side), orientation, image.info.get("icc_profile"))
    return info, lambda: decode_pil_image(image)


def _open_tiff(file: IO[bytes]) -> _OpenImage | None:
    """Open a grayscale, RGB or multiband TIFF. Return None for the other forms, which Pillow converts."""
    import tifffile

    tiff: Any = tifffile.TiffFile(file, name="TIFF", offset=0)
    page, tags = tiff.pages.first, tiff.pages.first.tags
    if page.photometric > tifffile.PHOTOMETRIC.RGB or page.bitspersample not in range(8, 65):
        return None
    # By default, tifffile writes a multiband [H, W, C] array as H pages of W x C pixels.
    shape: Any = tiff.series[0].shape if tiff.is_shaped and page.ndim == 2 and page.imagewidth <= 32 else ()
    has_page_per_row = shape[1:] == page.shape and shape[0] > shape[2]
    height, width, band_count = map(int, shape if has_page_per_row else (*page.shaped[2:4], page.samplesperpixel))
    check_pixel_limit((width, height), band_count * int(page.imagedepth))
    check_pixel_limit((int(page.tilewidth), int(page.tilelength)), band_count * int(page.tiledepth))
    orientation = int(tags.valueof("Orientation")) if tags.valueof("Orientation") in range(1, 9) else 1
    extra_bands = enumerate(page.extrasamples, band_count - len(page.extrasamples))
    alpha = next(({band: "aA"[kind - 1]} for band, kind in extra_bands if kind in (1, 2)), {})  # "a" is premultiplied.
    mode = "RGB" if min(alpha, default=band_count) >= 3 else "L"

    def decode_pixels() -> Image.Image:
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > tiff.filehandle.size:
            raise OSError("the file is truncated.")
        samples = tiff.asarray() if has_page_per_row else np.dstack(page.asarray(squeeze=False)[:, 0])
        pixels = convert_to_uint8(samples[..., [*range(len(mode)), *alpha]], float(tags.valueof("GDAL_NODATA", "nan")))
        if tags.valueof("PhotometricInterpretation") == tifffile.PHOTOMETRIC.MINISWHITE:
            np.atleast_3d(pixels)[..., : len(mode)] ^= 255
        image = Image.frombytes(mode + "".join(alpha.values()), (width, height), pixels.tobytes())
        return convert_to_rgb(image, orientation, page.iccprofile)

    return ImageInfo((height, width) if orientation >= 5 else (width, height), orientation), decode_pixels


def _read_samples(image: Any) -> np.ndarray | None:
    """Decode the files of which Pillow would keep only the high bytes, or take any fourth band for alpha."""
    codec_name, _, offset, arguments = image.tile[0]
    if codec_name == "ppm" and arguments == ("RGB", 65535):
        return np.ndarray((image.height, image.width, 3), ">u2", _read_bytes(image.fp), offset)
    if image.format == "PNG" and ";16" in arguments:
        return import_module("imagecodecs").png_decode(_read_bytes(image.fp))
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA", "LA"):
        boxes, _, codestream = (content := _read_bytes(image.fp)).partition(b"\xff\x4f\xff\x51")
        if image.mode != "RGB" or codestream[38] > 7:  # The first component's bit depth, minus 1.
            samples = import_module("imagecodecs").jpeg2k_decode(content, planar=False)
            return samples if _JPEG_2000_ALPHA.search(boxes) else samples[..., : 1 if image.mode == "LA" else 3]
    return None


def _get_orientation(image: Image.Image) -> int:
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # Corrupt EXIF data leaves the pixels usable.
        # Call the base class, because PngImageFile.getexif decodes the pixels.
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(orientation)
    return 1


def _load_reduced(jpeg: Image.Image, long_side: int) -> Image.Image:
    """Decode at 1/2, 1/4 or 1/8 scale, which is several times faster, and then resize to ``long_side``."""
    size = compute_scaled_size(jpeg.size, long_side / max(jpeg.size))
    draft = jpeg.draft(None, compute_scaled_size(size, _DRAFT_MARGIN))
    _load_strictly(jpeg)
    source_box = draft[1] if draft else None  # The draft's last row and column extend beyond the image.
    return jpeg.resize(size, Image.Resampling.BILINEAR, source_box)


def _load_strictly(image: Any) -> None:
    """Load the pixels, and raise on truncated data even if the host program has set ``LOAD_TRUNCATED_IMAGES``."""
    # With that setting, the JPEG plugin's load_read appends an end-of-image marker.
    plugin_read = None if image.format in _JPEG_FORMATS else getattr(image, "load_read", None)

    def read_or_raise(byte_count: int) -> bytes:
        with suppress(IndexError, struct.error):
            if data := (plugin_read or image.fp.read)(byte_count):
                return data
        raise OSError("the file is truncated.")

    if getattr(image, "tile", None):
        image.load_read = read_or_raise
    try:
        image.load()
    finally:
        vars(image).pop("load_read", None)

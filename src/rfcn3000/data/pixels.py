"""Convert pixels of any mode, layout, bit depth and color space to 8-bit sRGB."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

# For each conventional white level, the minimum span of values that is not stretched. 14-bit data spans up to 16383.
_MIN_SPAN_BY_WHITE_LEVEL = {1: 1 / 32, 255: 64, 65535: 16384}
_OUTLIER_FRACTION = 0.001  # Clipped at each end of a stretch, so that defective pixels do not set the range.


def convert_to_rgb(image: Image.Image, orientation: int = 1, profile: bytes | None = None) -> Image.Image:
    """Convert an image to 8-bit sRGB, composite it over white and apply an EXIF orientation.

    Args:
        image: Image in any mode. It is not modified.
        orientation: EXIF orientation, 1 to 8.
        profile: The image's ICC profile.

    Returns:
        A new RGB image without metadata, so that a second conversion changes nothing.
    """
    if 0 in image.size:
        raise ValueError(f"The image is empty: its size is {image.size}.")
    if image.mode.startswith(("I", "F")):  # Image.convert would clip these at 255.
        image = Image.fromarray(convert_to_uint8(np.asarray(image)))
    if has_alpha := image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    transform = _build_srgb_transform(profile, image.mode) if profile else None
    rgb = transform.apply(image) if transform else image.convert("RGB")
    if has_alpha:
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, "white"), image)
    rgb.info = {}  # exif_transpose re-serializes the metadata, which fails if it is corrupt.
    if orientation != 1:
        rgb.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(rgb, in_place=True)
    return rgb


def convert_array_to_image(pixels: np.ndarray, prefer_channels_first: bool, bgr: bool) -> Image.Image:
    """Convert an array to an RGB image.

    Args:
        pixels: [H, W], [H, W, C] or [C, H, W] with up to 4 channels, optionally in a batch of one. Floats are in 0..1.
        prefer_channels_first: Whether a shape that fits both layouts is [C, H, W].
        bgr: Whether the channel order is BGR or BGRA.

    Returns:
        A new RGB image.
    """
    shape, pixels = pixels.shape, pixels[0] if pixels.ndim == 4 and len(pixels) == 1 else pixels
    if pixels.ndim == 3 and len(pixels) in (1, 3, 4) and (prefer_channels_first or pixels.shape[2] not in (1, 3, 4)):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.size == 0 or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise ValueError(f"Expected one image as [H, W], [H, W, C] or [C, H, W] with C up to 4, got shape {shape}.")
    if pixels.dtype.kind in "fb":
        if not (pixels.min() >= -0.3 and pixels.max() < 1.5):  # Bicubic resizing leaves floats slightly out of range.
            raise ValueError(
                f"Pixel values range from {pixels.min():g} to {pixels.max():g}, but floats must be in 0..1. Divide "
                "0..255 values by 255, and apply no mean and standard deviation normalization."
            )
        pixels = np.rint(pixels.astype(np.float32) * 255).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(convert_to_uint8(pixels))
    if bgr and image.mode in ("RGB", "RGBA"):
        blue, green, red, *alpha = image.split()
        image = Image.merge(image.mode, [red, green, blue, *alpha])
    return image if image.mode == "RGB" else convert_to_rgb(image)  # Image.fromarray already copies RGB arrays.


def convert_to_uint8(samples: np.ndarray, nodata: float = np.nan) -> np.ndarray:
    """Rescale samples to 0..255, stretching those that would otherwise lose their contrast.

    Args:
        samples: [H, W] or [H, W, C]. The last of 2 or 4 channels is alpha.
        nodata: The value of missing samples. Like NaN, they become 0 and do not affect the range.

    Returns:
        uint8 [H, W], or [H, W, C] for several channels.
    """
    samples = samples[..., 0] if samples.shape[2:] == (1,) else samples
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype.kind not in "iuf":
        raise ValueError(f"Pixel values must be real numbers, got {samples.dtype}.")
    with np.errstate(all="ignore"):
        values = np.atleast_3d(samples).astype(np.result_type(samples.dtype, np.float32))
        color, alpha = np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)  # Views. alpha may be empty.
        color[(color == nodata) | (alpha == 0).any(axis=2, keepdims=True)] = np.nan
        black, white = _select_range(color[np.isfinite(color)], samples.dtype.kind != "f")
        color -= black
        color *= 255 / (white - black)
        alpha *= 255 / alpha.max(initial=1)
        return np.nan_to_num(values, copy=False).clip(0, 255).round().astype(np.uint8).reshape(samples.shape)


def _select_range(values: np.ndarray, is_integer: bool) -> tuple[float, float]:
    """Return the values that become black and white."""
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if is_integer and low >= 0 and high <= 255:
        return 0, 255
    subset = values[:: 1 + 6 * (values.size >> 22)]  # The stride is coprime with the channel count.
    if low < high and np.ptp(quantiles := np.quantile(subset, (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION))):
        low, high = quantiles
    for white, min_span in _MIN_SPAN_BY_WHITE_LEVEL.items():
        if low >= -0.02 * white and high <= 1.02 * white:
            is_widened_8_bit = is_integer and not (subset % 257).any()
            return (low, high) if 0 < high - low < min_span and not is_widened_8_bit else (0, white)
    return low, high


@lru_cache(maxsize=8)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for an sRGB profile and, as image viewers do, for one that is corrupt or does not match ``mode``."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode in ("RGB", "RGBA", "CMYK") and not ImageCms.getProfileDescription(source).startswith("sRGB"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None

"""Sample depths, ranges and bands, in arrays, TIFF and JPEG 2000."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rfcn3000.data.image_io import find_images, read_image, read_image_info
from tests.data.image_factories import GRAY_ALPHA, RGBA, encode_image, encode_tiff

GRADIENT = np.tile(np.arange(0, 256, 5, dtype=np.uint8), (40, 1))  # 52 x 40, from 0 to 255.
COLORS = np.dstack([GRADIENT, GRADIENT[:, ::-1], GRADIENT // 2])
DEEP_ENCODERS = {
    "array": lambda samples: samples,
    "PNG": imagecodecs.png_encode,
    "TIFF": lambda samples: encode_tiff(samples, photometric="rgb" if samples.ndim == 3 else None, byteorder=">"),
    "JP2": imagecodecs.jpeg2k_encode,
    "J2K": lambda samples: imagecodecs.jpeg2k_encode(samples, codecformat="j2k"),
    "PNM": lambda samples: b"P%d 52 40 65535 " % (samples.ndim + 3) + samples.astype(">u2").tobytes(),
}


def expand_to_rgb(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))


@pytest.mark.parametrize("file_format", DEEP_ENCODERS)
@pytest.mark.parametrize("pixels", [GRADIENT, COLORS], ids=["gray", "color"])
def test_read_image_gives_16_bit_samples_full_contrast(file_format, pixels):
    for gain, offset in [(1, 0), (4, 0), (16, 0), (64, 0), (257, 0), (4, 29000)]:  # 8 to 16 bits, and a thermal range.
        source = DEEP_ENCODERS[file_format](pixels.astype(np.uint16) * gain + offset)
        np.testing.assert_array_equal(read_image(source), expand_to_rgb(pixels))
        if file_format != "array":
            np.testing.assert_array_equal(read_image(Image.open(io.BytesIO(source))), expand_to_rgb(pixels))


@pytest.mark.parametrize("samples", [GRADIENT // 8 * np.uint16(257), GRADIENT // 2 * np.uint16(257) + 1])
def test_read_image_keeps_exposure_of_widened_and_wide_range_16_bit_samples(samples):
    np.testing.assert_array_equal(read_image(imagecodecs.png_encode(samples)), expand_to_rgb(samples // 257))


def test_read_image_stretches_despite_defective_pixels_and_on_uniform_background():
    samples = GRADIENT * np.uint16(4) + 7000
    samples[0, :2] = 0, 65535
    np.testing.assert_array_equal(np.asarray(read_image(samples))[1:, :, 0], GRADIENT[1:])
    samples = np.full((100, 100), 7000, np.uint16)
    samples[0, 0] = 7050
    assert np.asarray(read_image(samples))[0, :2, 0].tolist() == [255, 0]


@given(st.integers(0, 255), st.sampled_from([np.float16, np.float32, np.float64]))
def test_read_image_scales_float_array_independently_of_its_content(max_value, dtype):
    pixels = np.minimum(COLORS, max_value)
    np.testing.assert_array_equal(read_image((pixels / 255).astype(dtype)), pixels)


INFRARED = GRADIENT[:, ::-1] // 3
FOUR_BANDS = np.dstack([COLORS, INFRARED])
TIFF_FORMS = {
    "float 0..1": (np.float32(COLORS / 255), {"photometric": "rgb"}, COLORS),
    "dark float": (np.float32(COLORS // 4 / 255), {"photometric": "rgb"}, COLORS // 4),
    "float 0..255": (np.float64(COLORS), {"photometric": "rgb", "compression": "lzw", "predictor": True}, COLORS),
    "half float": (np.float16(COLORS / 255), {"photometric": "rgb", "bigtiff": True}, COLORS),
    "temperatures": (np.float32(GRADIENT / 10 - 5), {}, GRADIENT),
    "signed": (np.int16(GRADIENT) * 8 - 1000, {"compression": "zlib"}, GRADIENT),
    "32-bit": (np.uint32(GRADIENT) * 2**24, {}, GRADIENT),
    "12-bit": (np.uint16(GRADIENT) * 16, {"bitspersample": 12}, GRADIENT),
    "white is 0": (255 - GRADIENT, {"photometric": "miniswhite"}, GRADIENT),
    "16-bit, white is 0": (np.uint16(255 - GRADIENT) * 257, {"photometric": "miniswhite"}, GRADIENT),
    "float, white is 0": (np.float32(1 - GRADIENT / 255), {"photometric": "miniswhite"}, GRADIENT),
    "1-bit, white is 0": (GRADIENT < 128, {"photometric": "miniswhite"}, (GRADIENT >= 128) * 255),
    "planar": (COLORS.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, COLORS),
    "infrared": (FOUR_BANDS, {"photometric": "rgb", "extrasamples": ["unspecified"], "tile": (16, 16)}, COLORS),
    "2 bands": (FOUR_BANDS[..., [0, 3]], {"photometric": "minisblack", "planarconfig": "contig"}, GRADIENT),
    "8 bands": (
        np.tile(FOUR_BANDS, 2) * np.uint16(16),
        {"photometric": "minisblack", "planarconfig": "contig"},
        COLORS,
    ),
    "page per row": (np.tile(FOUR_BANDS, 2), {"photometric": "minisblack"}, COLORS),
    "page per frame": (np.stack([GRADIENT] + [INFRARED] * 59), {"photometric": "minisblack"}, GRADIENT),
    "palette": (GRADIENT, {"colormap": np.tile(np.arange(255, -1, -1, np.uint16) * 257, (3, 1))}, 255 - GRADIENT),
}


@pytest.mark.parametrize("form", TIFF_FORMS)
def test_read_image_and_info_support_tiff_form(tmp_path, form):
    samples, options, expected = TIFF_FORMS[form]
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), expand_to_rgb(expected))
    assert read_image_info(str(tmp_path / "a.tif")) == ((52, 40), 1)


def test_read_image_takes_no_undeclared_band_for_alpha():
    tiff = encode_tiff(FOUR_BANDS, photometric="rgb").replace(struct.pack("<HH", 338, 3), struct.pack("<HH", 65000, 3))
    for source in (tiff, imagecodecs.jpeg2k_encode(FOUR_BANDS, codecformat="j2k")):
        np.testing.assert_array_equal(read_image(source), COLORS)


@pytest.mark.parametrize(
    "source",
    [
        encode_tiff(RGBA, photometric="rgb", extrasamples=["unassalpha"]),
        encode_tiff(np.float32(RGBA / 255), photometric="rgb", extrasamples=["unassalpha"]),
        encode_tiff(np.uint16(GRAY_ALPHA) * 257, photometric="minisblack", extrasamples=["unassalpha"]),
        encode_tiff(np.asarray(Image.fromarray(RGBA).convert("RGBa")), photometric="rgb", extrasamples=["assocalpha"]),
        encode_tiff(RGBA[..., [0, 1, 2, 0, 3]], photometric="rgb", planarconfig="contig", extrasamples=[0, 2]),
        encode_image(Image.fromarray(RGBA), "JPEG2000"),
        encode_image(Image.fromarray(GRAY_ALPHA), "JPEG2000"),
    ],
    ids=range(7),
)
def test_read_image_composites_declared_alpha_band(source):
    np.testing.assert_allclose(np.asarray(read_image(source))[0], [[255] * 3, [100] * 3, [177] * 3], atol=1)


@pytest.mark.parametrize("nodata", [np.nan, -9999])
def test_read_image_excludes_missing_tiff_samples_from_range(nodata):
    samples = np.float32(GRADIENT) + 500
    samples[:10] = nodata
    actual = np.asarray(read_image(encode_tiff(samples, extratags=[("GDAL_NODATA", "s", 0, str(nodata), True)])))
    np.testing.assert_array_equal(actual[..., 0], np.vstack([0 * GRADIENT[:10], GRADIENT[10:]]))


def test_pixel_limit_applies_to_tiff_tiles(monkeypatch):
    monkeypatch.setenv("RFCN3000_MAX_PIXELS", str(GRADIENT.size))
    with pytest.raises(ValueError, match="64 x 64 pixels exceeds"):
        read_image(encode_tiff(GRADIENT, tile=(64, 64)))


def test_pixel_limit_counts_tiff_bands(monkeypatch):
    monkeypatch.setenv("RFCN3000_MAX_PIXELS", str(GRADIENT.size))
    with pytest.raises(ValueError, match="52 x 40 pixels in 8 bands exceeds"):
        read_image(encode_tiff(np.tile(FOUR_BANDS, 2), photometric="minisblack", planarconfig="contig"))


@pytest.mark.parametrize("suffix", [".jp2", ".j2k", ".jpf", ".jpx"])
def test_find_images_finds_jpeg_2000(tmp_path, suffix):
    Image.fromarray(COLORS).save(tmp_path / f"a{suffix}")
    [path] = find_images(tmp_path)
    np.testing.assert_array_equal(read_image(path), COLORS)

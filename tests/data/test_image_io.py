import io
import os
import pickle
import struct
import subprocess
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from rfcn3000.data.image_io import decode_image, find_images, read_image, read_image_info
from rfcn3000.data.transforms import rescale_image
from rfcn3000.utils.geometry import compute_fit_scale
from tests.data.image_factories import GRAY, GRAY_ALPHA, PIXELS, RGBA, encode_image, encode_tiff

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 300, 3), dtype=np.uint8))
# Four colored quadrants, 96 x 64. heic/N.heic is this image, stored with orientation N by libheif.
QUADRANTS = (
    np.array([[[230, 30, 30], [30, 230, 30]], [[30, 30, 230], [230, 230, 30]]], np.uint8).repeat(32, 0).repeat(48, 1)
)
HEIC_DIRECTORY = Path(__file__).parent / "heic"
# The stored pixels for each EXIF orientation.
STORED_PIXELS = {
    1: QUADRANTS,
    2: QUADRANTS[:, ::-1],
    3: QUADRANTS[::-1, ::-1],
    4: QUADRANTS[::-1],
    5: QUADRANTS.transpose(1, 0, 2),
    6: np.rot90(QUADRANTS),
    7: QUADRANTS[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(QUADRANTS, -1),
}


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def create_png_chunk(chunk_type, data):
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def encode_16_bit_png(pixels, color_type, extra=b"", size=None):
    """Pillow cannot write 16-bit PNGs of most color types."""
    header = struct.pack(">IIBBBBB", *(size or pixels.shape[1::-1]), 16, color_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return (
        b"\x89PNG\r\n\x1a\n"
        + create_png_chunk(b"IHDR", header)
        + extra
        + create_png_chunk(b"IDAT", rows)
        + create_png_chunk(b"IEND", b"")
    )


def assert_close(image, pixels, max_mean_error=6):
    assert np.shape(image) == np.shape(pixels)
    assert np.abs(np.asarray(image, int) - np.asarray(pixels)).mean() < max_mean_error


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS / 255,
        (PIXELS / 255).astype(np.float32),
        PIXELS.astype(np.uint16),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        (PIXELS.astype(np.uint16) * 257).astype(">u2"),
        (PIXELS / 255).astype(np.float16),
        np.asfortranarray(PIXELS),
        PIXELS[:, ::-1].copy()[:, ::-1],
        PIXELS.transpose(2, 0, 1),
        np.dstack([PIXELS, np.full_like(GRAY, 255)]),
        torch.tensor(PIXELS),
        (torch.tensor(PIXELS).permute(2, 0, 1)[None] / 255).requires_grad_(),
        Image.fromarray(PIXELS),
        Image.fromarray(PIXELS).convert("CMYK"),
        torch.tensor(PIXELS / 255).half(),
        encode_image(Image.fromarray(PIXELS), "BMP"),
        encode_image(Image.fromarray(PIXELS), "GIF"),
        encode_image(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"),
        encode_16_bit_png(PIXELS.astype(int) * 257, 2),
        bytearray(encode_image(Image.fromarray(PIXELS))),
        memoryview(encode_image(Image.fromarray(PIXELS))),
    ],
    ids=lambda source: type(source).__name__,
)
def test_read_image_gives_same_pixels_for_every_input_type(source):
    np.testing.assert_array_equal(read_image(source), PIXELS)


@pytest.mark.parametrize(
    "source", [GRAY, GRAY[..., None], encode_image(Image.fromarray(GRAY.astype(np.uint16) * 257))], ids=type
)
def test_read_image_rescales_gray_and_16_bit_values(source):
    np.testing.assert_array_equal(read_image(source), np.dstack([GRAY] * 3))


def test_read_image_rewinds_file_and_reads_pipe():
    file = io.BytesIO()
    Image.fromarray(PIXELS).save(file, "PNG")
    np.testing.assert_array_equal(read_image(file), PIXELS)
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, file.getvalue())
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        np.testing.assert_array_equal(read_image(pipe), PIXELS)


@pytest.mark.parametrize("name", ["é 猫 [1]*.JPG", "no suffix", os.fsdecode(b"caf\xe9.png")], ids=ascii)
def test_read_image_accepts_unusual_file_names(tmp_path, name):
    (tmp_path / name).write_bytes(encode_image(Image.fromarray(PIXELS)))
    np.testing.assert_array_equal(read_image(tmp_path / name), PIXELS)


def test_decode_image_applies_bgr_only_to_arrays_and_tensors():
    bgr = PIXELS[..., ::-1]
    for source in (
        bgr,
        np.dstack([bgr, np.full_like(GRAY, 255)]),
        torch.tensor(bgr / 255),
        encode_image(Image.fromarray(PIXELS)),
    ):
        np.testing.assert_array_equal(decode_image(source, bgr=True).image, PIXELS)


@pytest.mark.parametrize(
    "source",
    [
        RGBA,
        GRAY_ALPHA,
        Image.fromarray(RGBA).convert("RGBa"),
        Image.fromarray(GRAY_ALPHA).convert("La"),
        encode_image(Image.fromarray(GRAY_ALPHA)),
        encode_image(Image.fromarray(RGBA).quantize()),
        encode_image(Image.fromarray(RGBA), "WEBP", lossless=True),
        encode_16_bit_png(GRAY_ALPHA.astype(int) * 257, 4),
        encode_16_bit_png(RGBA.astype(int) * 257, 6),
    ],
    ids=type,
)
def test_read_image_composites_alpha_over_white(source):
    np.testing.assert_allclose(np.asarray(read_image(source))[0], [[255] * 3, [100] * 3, [177] * 3], atol=1)


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (2, 3)])
def test_read_image_maps_16_bit_color_key_to_white(color_type, channels):
    pixels = np.array([[[0x3210] * channels, [0x1010] * channels]])
    source = encode_16_bit_png(pixels, color_type, create_png_chunk(b"tRNS", b"\x32\x10" * channels))
    assert np.asarray(read_image(source))[0, :, 0].tolist() == [255, 16]


def test_read_image_preserves_cmyk_jpeg_colors():
    assert_close(read_image(encode_image(Image.fromarray(QUADRANTS).convert("CMYK"), "JPEG")), QUADRANTS)


def test_read_image_applies_icc_profile_once_and_ignores_corrupt_one():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "xBGR".encode("utf-16-be"))
    image = read_image(encode_image(Image.fromarray(QUADRANTS), icc_profile=swapped))
    assert_close(image, QUADRANTS[..., ::-1], 1)
    assert_close(read_image(image), image, 0.001)
    assert_close(read_image(encode_image(Image.fromarray(QUADRANTS), icc_profile=b"broken")), QUADRANTS, 0.001)


@pytest.mark.parametrize("orientation", STORED_PIXELS)
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "PNG with late EXIF", "WEBP", "TIFF", "TIFF in LZW", "HEIC"])
def test_read_image_and_info_apply_exif_orientation(tmp_path, file_format, orientation):
    stored, exif, path = Image.fromarray(STORED_PIXELS[orientation]), create_exif(orientation), tmp_path / "image"
    if file_format == "HEIC":
        path = HEIC_DIRECTORY / f"{orientation}.heic"
    elif "late" in file_format:
        path.write_bytes(
            encode_image(stored)[:-12] + create_png_chunk(b"eXIf", exif.tobytes()[6:]) + create_png_chunk(b"IEND", b"")
        )
    else:
        stored.save(path, file_format[:4].strip(), exif=exif, compression="tiff_lzw" if "LZW" in file_format else None)
    assert read_image_info(str(path)).size == (96, 64)
    assert_close(read_image(read_image(path)), QUADRANTS)
    assert_close(decode_image(path, long_side=32).image, QUADRANTS)
    if file_format != "HEIC":
        with path.open("rb") as file, Image.open(file) as opened:
            assert_close(read_image(opened), QUADRANTS)
            assert_close(read_image(opened), QUADRANTS)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    "exif", [create_exif(0), create_exif(9), b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff"], ids=range(4)
)
@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_read_image_ignores_corrupt_exif(file_format, exif):
    assert_close(read_image(encode_image(Image.fromarray(QUADRANTS), file_format, exif=exif)), QUADRANTS)


def test_read_image_error_names_missing_heic_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(ValueError, match=r'1\.heic.*pip install "rfcn3000\[heic\]"'):
        read_image(HEIC_DIRECTORY / "1.heic")


@pytest.mark.parametrize("content", [b"", b"text", encode_image(NOISE, "EPS")], ids=len)
def test_read_image_error_names_file_that_is_not_an_image(tmp_path, content):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(ValueError, match=r"Cannot read .*bad\.jpg: not an image"):
        read_image(tmp_path / "bad.jpg")


ENCODED_FILES = {
    file_format: encode_image(NOISE, file_format) for file_format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
} | {
    "progressive": encode_image(NOISE, "JPEG", progressive=True),
    "float TIFF": encode_tiff(np.float32(NOISE)[:40] / 255, photometric="rgb", compression="lzw", predictor=True),
    "JPEG in TIFF": encode_tiff(np.asarray(NOISE), photometric="rgb", compression="jpeg", tile=(64, 64)),
    "16-bit PNG": encode_16_bit_png(np.asarray(NOISE, int)[:40] * 16, 2),
    "JPEG 2000": imagecodecs.jpeg2k_encode(np.asarray(NOISE, np.uint16)[:16] * 16),
    "HEIC": (HEIC_DIRECTORY / "1.heic").read_bytes(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("load_truncated", [False, True])
@pytest.mark.parametrize("file_format", ENCODED_FILES)
def test_decode_image_rejects_truncated_file_regardless_of_pillow_setting(
    tmp_path, monkeypatch, file_format, load_truncated
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated)
    content, path = ENCODED_FILES[file_format], tmp_path / "truncated.jpg"
    second_png_chunk = ENCODED_FILES["PNG"].index(b"IDAT", 100) - 4
    for length in {20, len(content) // 2, len(content) - 40, min(second_png_chunk, len(content) - 40)}:
        path.write_bytes(content[:length])
        for long_side in (None, 32):
            with pytest.raises(ValueError, match=r"Cannot read .*truncated\.jpg"):
                decode_image(path, long_side)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is load_truncated


def test_read_image_rejects_truncated_file_opened_by_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    (tmp_path / "truncated.jpg").write_bytes(ENCODED_FILES["JPEG"][:9000])
    with (
        Image.open(tmp_path / "truncated.jpg") as image,
        pytest.raises(ValueError, match=r"truncated\.jpg: .*truncated"),
    ):
        read_image(image)


@pytest.mark.filterwarnings("ignore")
@given(
    file_format=st.sampled_from(list(ENCODED_FILES)),
    changes=st.dictionaries(st.integers(0, 300), st.integers(0, 255), max_size=4),
)
def test_read_image_returns_rgb_or_raises_value_error_for_corrupt_file(file_format, changes):
    content = bytearray(ENCODED_FILES[file_format])
    for offset, value in changes.items():
        content[offset] = value
    with pytest.MonkeyPatch.context() as patch, suppress(ValueError):
        patch.setenv("RFCN3000_MAX_PIXELS", "1e6")
        assert read_image(content).mode == "RGB"


def test_default_pixel_limit_accepts_250_and_rejects_300_megapixels_from_header(tmp_path):
    path = tmp_path / "header only.png"
    path.write_bytes(encode_16_bit_png(GRAY, 0, size=(20000, 12500)))
    with warnings.catch_warnings(action="error"):
        assert read_image_info(str(path)).size == (20000, 12500)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(path)
    path.write_bytes(encode_16_bit_png(GRAY, 0, size=(20000, 15001)))
    with pytest.raises(ValueError, match=r"only\.png: 20000 x 15001 .*300,000,000.*RFCN3000_MAX_PIXELS"):
        read_image(path)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "JPEG 2000", "HEIC"])
def test_pixel_limit_is_configurable_and_independent_of_pillow(monkeypatch, file_format):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings(action="error"):
        width, height = read_image(ENCODED_FILES[file_format]).size
    monkeypatch.setenv("RFCN3000_MAX_PIXELS", str(width * height - 1))
    with pytest.raises(ValueError, match="exceeds the limit"):
        read_image(ENCODED_FILES[file_format])


def test_import_and_read_image_leave_pillow_globals_unchanged():
    script = """
import io, warnings, torch
from PIL import Image, ImageFile

def get_state():
    globals_ = [(module, name, value) for module in (Image, ImageFile) for name, value in vars(module).items()]
    return globals_, dict(Image.OPEN), list(warnings.filters)

Image.new("RGB", (20, 20)).save(file := io.BytesIO(), "JPEG")
Image.MAX_IMAGE_PIXELS = 100
before = get_state()
from rfcn3000.data.image_io import read_image
assert read_image(file).size == (20, 20)
assert get_state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pillow_limit_stays_active_during_read_image(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)

    class ObservedFile(io.BytesIO):
        def read(self, *arguments):
            with pytest.raises(Image.DecompressionBombError):
                Image.open(io.BytesIO(ENCODED_FILES["PNG"]))
            return super().read(*arguments)

    np.testing.assert_array_equal(read_image(ObservedFile(ENCODED_FILES["PNG"])), NOISE)


def test_decode_image_above_pillow_limit_checks_truncation_and_applies_orientation(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="Cannot read the bytes: the file is truncated"):
        read_image(ENCODED_FILES["JPEG"][:9000])
    decoded = decode_image(encode_image(NOISE, "JPEG", exif=create_exif(6)), long_side=30)
    assert (decoded.reduced.size, np.shape(decoded.image)) == ((20, 30), (300, 200, 3))


def test_read_image_info_does_not_decode_png_without_exif(tmp_path):
    (tmp_path / "a.png").write_bytes(ENCODED_FILES["PNG"][:9000])
    assert read_image_info(str(tmp_path / "a.png")) == ((300, 200), 1)


def test_decode_image_downscales_large_jpeg_and_decodes_full_size_lazily(tmp_path):
    path = tmp_path / "large.jpg"
    NOISE.resize((1001, 667)).save(path, exif=create_exif(6))
    expected = ImageOps.exif_transpose(Image.open(path))
    results = [decode_image(path, long_side=64) for _ in range(4)]
    path.write_text("replaced")
    assert (results[0].reduced.size, results[0].image.size) == ((43, 64), (667, 1001))
    assert_close(results[0].reduced, rescale_image(expected, 64 / 1001), 3)
    accessors = (
        np.asarray,
        Image.Image.copy,
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: read_image(encode_image(image)),
    )
    for decoded, accessor in zip(results, accessors, strict=True):
        np.testing.assert_array_equal(accessor(decoded.image), expected)


@pytest.mark.parametrize("size", [(1, 1), (10000, 3), (3, 10000)])
def test_read_image_accepts_extreme_aspect_ratios(size):
    image = Image.new("RGB", size, "red")
    assert (
        decode_image(encode_image(image, "JPEG"), long_side=512).image.size
        == read_image(np.asarray(image)).size
        == size
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((2, 3, 8, 8)), "one image"),
        (np.zeros((0, 8, 3)), "shape"),
        (np.full((8, 8, 3), np.nan), "Pixel values"),
        (PIXELS.astype(np.float32), "Divide 0..255 values by 255"),
        (torch.full((3, 8, 8), 2.0), "Divide 0..255 values by 255"),
        ((PIXELS / 255 - 0.45) / 0.22, "normalization"),
    ],
)
def test_read_image_rejects_invalid_arrays(source, message):
    with pytest.raises(ValueError, match=message):
        read_image(source)


@given(width=st.integers(1, 900), height=st.integers(1, 900), long_side=st.integers(32, 600))
def test_compute_fit_scale_caps_long_side_and_never_upscales(width, height, long_side):
    downscaled = rescale_image(Image.new("L", (width, height)), compute_fit_scale((width, height), long_side))
    assert max(downscaled.size) == min(long_side, max(width, height))
    assert abs(downscaled.width * height - downscaled.height * width) <= max(width, height)


@pytest.mark.parametrize("pattern", ["", "**", "**/*.jpg", "**/**/*.jpg"])
def test_find_images_follows_directory_links_once(tmp_path, pattern):
    for name in ("root/real/a.jpg", "root/.hidden/b.jpg", "first/c.jpg", "second/d.jpg", "unrelated.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"root/alias": "root/real", "root/real/loop": "root", "root/parent": "", "root/broken": "missing"}
    links |= {"root/first": "first", "first/second": "second", "second/first": "first"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    names = [path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path / "root" / pattern)]
    assert names == ["root/first/c.jpg", "root/first/second/d.jpg", "root/real/a.jpg"]

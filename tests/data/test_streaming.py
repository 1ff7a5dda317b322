"""Streaming and prefetching of directories, lists and videos."""

import itertools
import sys
import threading
import weakref
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rfcn3000.data.streaming import stream_images
from rfcn3000.data.video_io import read_frames


def write_video(path, frame_count=30, codec="h264", rate=10, matrix=None, options=None, audio_seconds=0, pixel_ratio=1):
    """Write noise frames. The top left corner of frame N has the brightness 8 N."""
    rng = np.random.default_rng(0)
    with av.open(path, "w", options=options) as container:
        video = container.add_stream(codec, rate)
        video.codec_context.width, video.codec_context.height = 64, 48
        audio = container.add_stream("aac", 8000) if audio_seconds else None
        video.codec_context.sample_aspect_ratio = Fraction(pixel_ratio)
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            video.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for index in range(frame_count):
            pixels = rng.integers(100, 160, (48, 64, 3), dtype=np.uint8)
            pixels[:16, :16] = 8 * index
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(video.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return str(path)


def create_stream(source, on_error=None):
    return stream_images(source, 64, False, on_error, True)


def list_reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rfcn3000-")]


@pytest.fixture
def image_directory(tmp_path):
    for name in ("a.png", "c.png", "d.png"):
        Image.new("RGB", (8, 6)).save(tmp_path / name)
    return tmp_path


def test_stream_reports_unreadable_file_and_continues(image_directory):
    (image_directory / "b.png").write_text("not an image")
    with pytest.warns(UserWarning, match=r"b\.png"):
        assert [image.source[-5] for image in create_stream(image_directory)] == ["a", "c", "d"]
    errors = []
    assert (
        len(
            list(
                create_stream(
                    [image_directory / "missing.png", image_directory / "b.png", image_directory / "a.png"],
                    errors.append,
                )
            )
        )
        == 1
    )
    assert [type(error) for error in errors] == [FileNotFoundError, ValueError]


@pytest.mark.parametrize("batch_size", [2, 3, 32])
def test_stream_keeps_order_of_images_frames_and_errors_in_batches(image_directory, batch_size):
    items = [
        image_directory / "a.png",
        write_video(image_directory / "clip.mp4", 5),
        image_directory / "missing.png",
        np.zeros((4, 4)),
        image_directory / "c.png",
    ]

    def collect_events(size):
        events = []
        for image in stream_images(items, 64, False, lambda error: events.append(type(error)), False, size):
            events.append((image.source, image.frame))
        return events

    assert collect_events(batch_size) == collect_events(1)
    assert len(collect_events(batch_size)) == 9


def test_stream_raises_for_single_unreadable_file_or_invalid_array(image_directory):
    (image_directory / "b.png").write_text("not an image")
    for source in (image_directory / "b.png", [np.zeros((0, 3))]):
        with pytest.raises(ValueError, match=r"b\.png|shape"):
            list(create_stream(source))


def test_stream_prefetches_next_image(image_directory):
    was_read = threading.Event()

    class ObservedPath:
        def __fspath__(self):
            was_read.set()
            return str(image_directory / "c.png")

    images = create_stream([image_directory / "a.png", ObservedPath()])
    next(images)
    assert was_read.wait(60)


def test_stream_stops_thread_when_abandoned(image_directory):
    for _ in create_stream(image_directory):
        assert list_reader_threads()
        break
    assert not list_reader_threads()


def test_stream_retains_at_most_three_images(image_directory):
    references = []
    for decoded in create_stream([image_directory / "a.png"] * 50):
        references.append(weakref.ref(decoded.image))
        assert sum(reference() is not None for reference in references) <= 3


def test_stream_does_not_prefetch_from_iterator():
    counter = itertools.count()
    next(create_stream(np.full((8, 8), index, np.uint8) for index in counter))
    assert next(counter) == 1


def test_stream_shows_progress_only_in_terminal(image_directory, capsys, monkeypatch):
    list(create_stream(image_directory))
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(create_stream([image_directory / "a.png", write_video(image_directory / "clip.mp4", 4)]))
    assert "0/5" in capsys.readouterr().err


FORMATS = [("a.mp4", "h264"), ("a.mkv", "h264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4"), ("a.ts", "h264")]


@pytest.mark.parametrize(("name", "codec"), FORMATS)
def test_stream_gives_frame_index_and_time(tmp_path, name, codec):
    frames = list(create_stream(write_video(tmp_path / name, codec=codec, rate=Fraction(30000, 1001))))
    assert [frame.frame for frame in frames] == list(range(30))
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(30) / 29.97, atol=1e-3)
    np.testing.assert_allclose([frame.image.getpixel((8, 8))[0] for frame in frames], np.arange(30) * 8, atol=7)
    assert frames[0].fps == pytest.approx(29.97, abs=0.01)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_frame_stride_skips_video_frames_but_no_image_file(image_directory, batch_size):
    items = [image_directory / "a.png", image_directory / "c.png", write_video(image_directory / "clip.mp4", 10)]
    _, _, *frames = images = list(stream_images(items, 64, False, None, False, batch_size, frame_stride=3))
    assert [image.frame for image in images] == [None, None, 0, 3, 6, 9]
    np.testing.assert_allclose([frame.time for frame in frames], [0, 0.3, 0.6, 0.9], atol=1e-3)
    np.testing.assert_allclose([frame.image.getpixel((8, 8))[0] for frame in frames], [0, 24, 48, 72], atol=7)


@pytest.mark.parametrize("frame_stride", [0, -1, 1.5, None])
def test_invalid_frame_stride_raises_before_iteration(frame_stride):
    with pytest.raises(ValueError, match="frame_stride must be an integer of at least 1"):
        stream_images([], 64, False, None, False, frame_stride=frame_stride)


# A matrix (a, b, c, d) maps (x, y) to (a x + c y, b x + d y). The stored frame's top left corner is dark.
@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
@pytest.mark.parametrize(
    ("matrix", "size", "corner"),
    [
        ((-1, 0, 0, 1), (64, 48), (56, 8)),
        ((1, 0, 0, -1), (64, 48), (8, 40)),
        ((-1, 0, 0, -1), (64, 48), (56, 40)),
        ((0, 1, 1, 0), (48, 64), (8, 8)),
        ((0, 1, -1, 0), (48, 64), (40, 8)),
        ((0, -1, 1, 0), (48, 64), (8, 56)),
        ((0, -1, -1, 0), (48, 64), (40, 56)),
    ],
)
def test_read_frames_applies_display_matrix(tmp_path, name, matrix, size, corner):
    for frame in read_frames(write_video(tmp_path / name, 2, matrix=matrix)):
        assert frame.image.size == size
        assert frame.image.getpixel(corner)[0] < 30


@pytest.mark.parametrize(("name", "codec"), FORMATS)
@pytest.mark.parametrize("pixel_ratio", [2, 0.75])
def test_read_frames_makes_pixels_square(tmp_path, name, codec, pixel_ratio):
    frame = next(read_frames(write_video(tmp_path / name, 5, codec, pixel_ratio=pixel_ratio)))
    assert frame.image.size == (64 * pixel_ratio, 48)
    assert (np.asarray(frame.image)[8, :, 0] < 60).sum() == 16 * pixel_ratio


def test_read_frames_scales_before_rotating(tmp_path):
    [frame] = read_frames(write_video(tmp_path / "a.mp4", 1, matrix=(0, 1, -1, 0), pixel_ratio=2))
    assert frame.image.size == (48, 128)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "h264"), ("a.m2ts", "h264"), ("a.mpg", "mpeg2video")])
def test_read_frames_reads_concatenated_streams_with_increasing_times(tmp_path, name, codec):
    path = Path(write_video(tmp_path / name, 25, codec, rate=25))
    path.write_bytes(path.read_bytes() * 3)
    frames = list(read_frames(str(path)))
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(75) / 25, atol=1e-3)
    np.testing.assert_allclose([frame.image.getpixel((8, 8))[0] for frame in frames], np.arange(75) % 25 * 8, atol=7)


def test_read_frames_reports_lost_transport_stream_packet(tmp_path):
    path = Path(write_video(tmp_path / "a.ts", codec="mpeg2video", rate=25))
    with av.open(path) as container:
        offset = [packet.pos for packet in container.demux() if packet.is_keyframe][1] + 188
    path.write_bytes(path.read_bytes()[:offset] + path.read_bytes()[offset + 188 :])
    with pytest.raises(ValueError, match="corrupt"):
        list(read_frames(str(path)))


SIZED_FORMATS = [*FORMATS[:4], ("a.flv", "h264"), ("a.wmv", "wmv2")]


@pytest.mark.parametrize(("name", "codec"), SIZED_FORMATS)
def test_read_frames_reports_video_that_lacks_only_its_last_frame(tmp_path, name, codec):
    path = Path(write_video(tmp_path / name, codec=codec, options={"movflags": "faststart"} if "mp4" in name else None))
    assert len(list(read_frames(str(path)))) == 30
    with av.open(path) as container:
        offset = max(packet.pos or 0 for packet in container.demux())
    path.write_bytes(path.read_bytes()[:offset])
    with pytest.raises(ValueError, match="truncated"):
        list(read_frames(str(path)))


@pytest.fixture(scope="module")
def video_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [Path(write_video(directory / name, 4, codec)) for name, codec in [*SIZED_FORMATS, FORMATS[-1]]]


@given(data=st.data(), changes=st.dictionaries(st.integers(-800, 800), st.integers(0, 255), min_size=1, max_size=4))
def test_read_frames_yields_rgb_or_raises_value_error_for_corrupt_file(video_paths, data, changes):
    path = data.draw(st.sampled_from(video_paths))
    content, mutated_path = bytearray(path.read_bytes()), path.with_stem("mutated")
    for offset, value in changes.items():
        content[offset] = value
    mutated_path.write_bytes(content)
    with pytest.MonkeyPatch.context() as patch, suppress(ValueError):
        patch.setenv("RFCN3000_MAX_PIXELS", "1e6")
        assert all(frame.image.mode == "RGB" for frame in read_frames(str(mutated_path)))


@pytest.mark.parametrize("fraction", [0, 0.5, 0.8])
@pytest.mark.parametrize(("name", "codec"), [*FORMATS[:4], ("fast.mp4", "h264")])
def test_stream_error_names_truncated_video(tmp_path, name, codec, fraction):
    path = tmp_path / name
    write_video(path, codec=codec, options={"movflags": "faststart"} if "fast" in name else None)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*truncated"):
        list(create_stream(path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_stream_accepts_audio_longer_than_video(tmp_path, name):
    assert len(list(create_stream(write_video(tmp_path / name, 5, audio_seconds=3)))) == 5


def test_read_frames_follows_no_playlist_or_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mp4", 2)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    for name in ("list.mp4", "file:other.mp4", f"file://{tmp_path}/other.mp4"):
        with pytest.raises((FileNotFoundError, ValueError), match=r"\.mp4"):
            list(read_frames(name))
    with pytest.raises(FileNotFoundError, match="Only local files"):
        create_stream(f"file://{tmp_path}/other.mp4")


def test_stream_finds_videos_by_glob_but_not_in_directory(image_directory):
    write_video(image_directory / "clip.mp4", 2)
    assert [image.frame for image in create_stream(image_directory / "*.mp4")] == [0, 1]
    assert [image.frame for image in create_stream(image_directory)] == [None] * 3


def test_stream_error_names_missing_video_extra(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 1)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match=r'pip install "rfcn3000\[video\]"'):
        list(create_stream(path))

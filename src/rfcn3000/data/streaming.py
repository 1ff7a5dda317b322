"""Stream images and video frames, with prefetching on a background thread."""

import math
import os
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby, islice
from numbers import Integral, Real
from typing import NamedTuple, cast

from tqdm import tqdm

from rfcn3000.data.image_io import DecodedImage, ImageLike, decode_image, expand_source, is_video
from rfcn3000.data.live_video import DEFAULT_RECONNECT_TIMEOUT, is_live_source, read_live_frames
from rfcn3000.data.video_io import count_frames, read_frames
from rfcn3000.utils.terminal import emit_warning

_DECODER_THREAD_COUNT = 8
type OnError = Callable[[Exception], object]
type Source = ImageLike | Iterable[ImageLike] | int | FrameSequence
type _Results = Generator[DecodedImage | Exception, None, None]


@dataclass(frozen=True, repr=False)
class FrameSequence:
    """Wraps a source whose image files are frames: they are numbered in each directory, and frame_stride skips some."""

    source: Source


class _Item(NamedTuple):
    source: ImageLike
    frame: int | None  # None for an image file that is not part of a FrameSequence, and for a video.


def stream_images(
    source: Source,
    long_side: int | None,
    bgr: bool,
    on_error: OnError | None,
    progress: bool,
    batch_size: int = 1,
    *,
    frame_stride: int = 1,
    reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
) -> Generator[DecodedImage, None, None]:
    """Decode images and video frames in order. An image in memory gets its index in ``source`` as ``frame``.

    Args:
        source: One image or video, an iterable or batch of them, a directory, a glob, a camera index or a stream URL.
        long_side: The long side to which the caller will downscale, or None for full resolution.
        bgr: Whether arrays and tensors are in BGR order.
        on_error: Called with the exception of each unreadable file or live source. By default, the exception is raised
            if ``source`` is a single file or live, and otherwise becomes a warning.
        progress: Whether to show a progress bar in a terminal or notebook.
        batch_size: Number of images to prefetch and decode in parallel.
        frame_stride: Only frames whose index is a multiple of it are used. An image without an index is never skipped.
        reconnect_timeout: For how many seconds to retry after losing a live source.

    Returns:
        A generator. Closing it stops the background threads.
    """
    validate_stream_options(frame_stride, reconnect_timeout)
    is_sequence = isinstance(source, FrameSequence)
    source = source.source if isinstance(source, FrameSequence) else source
    items: Iterable[_Item] = ()
    if is_live := is_live_source(source):  # Not prefetched, because the frame would be stale when it is used.
        results = _catch_errors(read_live_frames(cast(int | str, source), frame_stride, long_side, reconnect_timeout))
    else:
        items = _list_items(cast(ImageLike, source), is_sequence, frame_stride)
        decode = partial(_decode_items, long_side=long_side, bgr=bgr, frame_stride=frame_stride)
        results = decode(items)
        # A caller's iterator is not prefetched: it may reuse its buffer, or depend on the previous result.
        if isinstance(items, list):
            results = _decode_in_parallel(items, decode, batch_size) if batch_size > 1 else results
            results = _prefetch_results(results, batch_size)
    shows_progress = progress and ("ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()))
    is_single_file = isinstance(source, str | os.PathLike) and os.path.isfile(os.path.expanduser(source))

    def generate_images() -> Generator[DecodedImage, None, None]:
        with closing(results):
            for result in _show_progress(results, items, frame_stride) if shows_progress else results:
                if not isinstance(result, Exception):
                    yield result
                elif on_error:
                    on_error(result)
                elif is_single_file or is_live:
                    raise result
                else:
                    emit_warning(f"Skipping an unreadable file. {result}")

    return generate_images()


def validate_stream_options(frame_stride: int, reconnect_timeout: float) -> None:
    """Raise a ValueError if an option of ``stream_images`` is out of range."""
    if not isinstance(frame_stride, Integral) or frame_stride < 1:
        raise ValueError(f"frame_stride must be an integer of at least 1, got {frame_stride!r}.")
    if not isinstance(reconnect_timeout, Real) or not reconnect_timeout >= 0:
        raise ValueError(f"reconnect_timeout must be at least 0 seconds, got {reconnect_timeout!r}.")


def sort_frame_paths[T: ImageLike](paths: Iterable[T]) -> list[T]:
    """Sort paths by directory and then by name, with numbers compared by value, so that 2.jpg precedes 10.jpg."""

    def split_numbers(text: str) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]

    return sorted(paths, key=lambda path: list(map(split_numbers, os.path.split(str(path)))))


def get_sequence_key(source: ImageLike) -> str | None:
    """Return the directory of an image file, the path of a video, or None for an image in memory."""
    if not isinstance(source, str | os.PathLike):
        return None
    return os.fspath(source) if is_video(source) else os.path.dirname(source)


def _list_items(source: ImageLike | Iterable[ImageLike], is_sequence: bool, frame_stride: int) -> Iterable[_Item]:
    """Number the frames, and omit those that ``frame_stride`` skips. An iterator is returned unconsumed."""
    sources = expand_source(source)
    if is_sequence and isinstance(source, str | os.PathLike):
        sources = sort_frame_paths(sources)

    def generate_items() -> Iterator[_Item]:
        for group in (group for _, group in groupby(sources, get_sequence_key)) if is_sequence else [sources]:
            for index, item in enumerate(group):
                if is_video(item) or (isinstance(item, str | os.PathLike) and not is_sequence):
                    yield _Item(item, None)
                elif index % frame_stride == 0:
                    yield _Item(item, index)

    return list(generate_items()) if isinstance(sources, list | tuple) else generate_items()


def _decode_items(items: Iterable[_Item], long_side: int | None, bgr: bool, frame_stride: int) -> _Results:
    def decode_item(source: ImageLike, frame: int | None) -> Generator[DecodedImage, None, None]:
        if is_video(source):
            yield from read_frames(os.fspath(cast(str, source)), frame_stride, long_side)
        else:
            yield decode_image(source, long_side, bgr)._replace(frame=frame)

    for item in items:
        # The error of an image in memory is raised, because no path would identify the skipped item.
        is_path = isinstance(item.source, str | os.PathLike)
        yield from _catch_errors(decode_item(*item)) if is_path else decode_item(*item)


def _catch_errors(images: Iterator[DecodedImage]) -> _Results:
    try:
        yield from images
    except (OSError, ValueError) as error:
        yield error


def _decode_in_parallel(items: list[_Item], decode: Callable[..., _Results], batch_size: int) -> _Results:
    """Decode ``batch_size`` image files at a time in a thread pool. Video frames are decoded sequentially."""

    def decode_item(item: _Item) -> Iterable[DecodedImage | Exception]:
        is_image_file = isinstance(item.source, str | os.PathLike) and not is_video(item.source)
        return list(decode([item])) if is_image_file else decode([item])

    with ThreadPoolExecutor(_DECODER_THREAD_COUNT, "rfcn3000-decoder") as executor:
        for batch in batched(items, batch_size):
            for results in executor.map(decode_item, batch):
                yield from results


def _prefetch_results(results: _Results, batch_size: int) -> _Results:
    with closing(results), ThreadPoolExecutor(1, "rfcn3000-reader") as executor:
        next_batch = executor.submit(list, islice(results, batch_size))
        while batch := next_batch.result():
            next_batch = executor.submit(list, islice(results, batch_size))
            yield from batch


def _show_progress(results: _Results, items: Iterable[_Item], frame_stride: int) -> Iterable[DecodedImage | Exception]:
    sources = [item.source for item in items] if isinstance(items, list) else []
    counts = [math.ceil(count_frames(str(source)) / frame_stride) if is_video(source) else 1 for source in sources]
    total = sum(counts) if counts and all(counts) else None
    return tqdm(results, "detect", total, leave=False, unit="image", disable=total == 1)

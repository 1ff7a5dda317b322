"""Decode the frames of video files with PyAV."""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from PIL import ImageOps

from rfcn3000.data.decoding import check_pixel_limit
from rfcn3000.data.image_io import DecodedImage, wrap_decoding_errors
from rfcn3000.utils.extras import import_extra

# FFmpeg detects formats by content, and would follow a playlist with a video suffix to other files and hosts.
_CONTAINER_OPTIONS = {"format_whitelist": "asf,avi,flv,matroska,mov,mpeg,mpegts,ogg", "protocol_whitelist": "none"}
_DURATION_TOLERANCE = 0.25  # Seconds by which a valid file may be shorter than its header declares.
_JOINABLE_FORMATS = ("mpeg", "mpegts")  # Files are joined by concatenation, which restarts counters and timestamps.
_FILE_SIZE_FIELDS = {  # FFmpeg ignores these fields: a pattern, a struct format, and whether it counts from its end.
    "asf": (rb"\xa1\xdc\xab\x8c.{36}(.{8})", "<Q", False),
    "avi": (rb"^RIFF(?!\xff{4})(.{4})", "<I", True),
    "flv": (rb"filesize\0(.{8})", ">d", False),
    "matroska,webm": (rb"\x18\x53\x80\x67(\x01\0.{6})", ">Q", True),  # The high byte is a length marker.
}


def count_frames(path: str) -> int:
    """Read the frame count from a video's header.

    Args:
        path: Video file.

    Returns:
        The frame count, or 0 if the header lacks it or the file is unreadable.
    """
    with suppress(OSError, ValueError), _open_video(path) as (stream, _):
        return int(stream.frames)
    return 0


def read_frames(path: str, frame_stride: int = 1) -> Iterator[DecodedImage]:
    """Decode a video. A truncated or corrupt file raises a ValueError after its last valid frame.

    Args:
        path: Video file.
        frame_stride: Only frames whose index is a multiple of it are converted and yielded.

    Yields:
        Each frame, with square pixels and the file's display matrix applied.
    """
    with _open_video(path) as (stream, header):
        fps, is_joinable = float(stream.guessed_rate or 25), stream.container.format.name in _JOINABLE_FORMATS
        time, previous_timestamp = -1 / fps, None
        for frame_index, frame in enumerate(_decode_frames(stream, header, fps, is_joinable)):
            if is_joinable and frame.is_corrupt:  # A join marks packets as corrupt too, but leaves the frames intact.
                raise ValueError(f"the video is truncated or corrupt at frame {frame_index}.")
            interval = 1 / fps if None in (frame.time, previous_timestamp) else frame.time - previous_timestamp
            is_join = is_joinable and not 0 < interval <= 10  # Seconds, as in the ffmpeg command.
            time, previous_timestamp = time + (1 / fps if is_join else interval), frame.time
            if frame_index % frame_stride:
                continue
            check_pixel_limit(size := (max(1, round(frame.width * (stream.sample_aspect_ratio or 1))), frame.height))
            image = frame.to_image(width=size[0], height=size[1])
            if matrix := frame.side_data.get("DISPLAYMATRIX"):
                a, b, _, c, d = struct.unpack_from("5i", matrix)
                # frame.rotation is the direction of the x axis. A negative determinant also reverses the y axis.
                image = (ImageOps.flip(image) if a * d < b * c else image).rotate(frame.rotation, expand=True)
            yield DecodedImage(image, image, path, frame_index, time, fps)


@contextmanager
def _open_video(path: str) -> Iterator[tuple[Any, bytes]]:
    """Yield the video stream and the first bytes. FFmpeg gets a file object, so it cannot treat a path as a URL."""
    with open(os.path.expanduser(path), "rb") as file, wrap_decoding_errors(path):
        av, header = import_extra("av", "video"), file.peek()
        try:
            with av.open(file, container_options=dict(_CONTAINER_OPTIONS)) as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise ValueError("it has no video stream in a supported format.")
                check_pixel_limit((stream.codec_context.width, stream.codec_context.height))
                yield stream, header
        except (av.FFmpegError, OSError) as error:
            raise ValueError(f"it is truncated, corrupt or not a video ({error.strerror}).") from error


def _decode_frames(stream: Any, header: bytes, fps: float, is_joinable: bool) -> Iterator[Any]:
    """FFmpeg treats truncation as the end of the file, so compare the file with its declared size and duration."""
    container, end_time = stream.container, 0.0
    for packet in container.demux():
        if packet.is_corrupt and not is_joinable:
            yield from stream.decode(None)
            raise ValueError(f"the video is truncated or corrupt at {end_time:.1f} s.")
        for timestamp in filter(None, (packet.pts, packet.dts)):
            end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            yield from packet.decode()
    declared_size = max((entry.pos + entry.size for entry in stream.index_entries), default=0)
    if (field := _FILE_SIZE_FIELDS.get(container.format.name)) and (match := re.search(field[0], header, re.DOTALL)):
        declared_size = struct.unpack(field[1], match[1])[0] % 2**56 + field[2] * match.end()
    # FFmpeg reduces container.duration to match a truncated AVI file, whose size field covers only the first GiB.
    duration = stream.frames * stream.time_base if container.format.name == "avi" else (container.duration or 0) / 1e6
    if container.size < declared_size or (end_time < duration - max(_DURATION_TOLERANCE, 2 / fps) and not is_joinable):
        raise ValueError(f"the video is truncated: it ends at {end_time:.2f} s, before its container says.")

"""Read cameras and stream URLs. A thread decodes every frame and retains only the latest, so no backlog builds up."""

import itertools
import ssl
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any, NamedTuple

from rfcn3000.data.image_io import DecodedImage
from rfcn3000.data.urls import get_url_scheme, redact_url
from rfcn3000.data.video_io import FILE_FORMATS, FrameConverter, StreamInfo, read_recording, select_video_stream
from rfcn3000.utils.extras import import_extra
from rfcn3000.utils.terminal import emit_warning

STREAM_SCHEMES = ("http", "https", "rtmp", "rtmps", "rtsp", "rtsps", "tcp", "udp")
DEFAULT_RECONNECT_TIMEOUT = 60.0
_URL_OPTIONS = {
    "format_whitelist": f"{FILE_FORMATS},aac,h264,hevc,hls,live_flv,mjpeg,mpjpeg,rtsp",
    "protocol_whitelist": f"{','.join(STREAM_SCHEMES)},crypto,httpproxy,rtp,tls",  # A playlist cannot open local files.
    "analyzeduration": "1000000",  # Microseconds. The default delays the first frame by up to 5 s.
}
# All in seconds.
_READ_TIMEOUT = 10.0
_FRAME_TIMEOUT = 30.0  # For a connection that sends data but no frame. It exceeds any usual keyframe interval.
_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.1, 5.0
_JOIN_TIMEOUT = 1.0  # A thread that is blocked in FFmpeg ends by itself within _READ_TIMEOUT.


class _ReceivedFrame(NamedTuple):
    frame: Any
    info: StreamInfo
    frame_index: int
    time: float


def is_live_source(source: object) -> bool:
    """Test whether a source is a camera index or a stream URL.

    Args:
        source: Any image or video source.

    Returns:
        True for an integer, or a URL with one of ``STREAM_SCHEMES``.
    """
    return (isinstance(source, Integral) and not isinstance(source, bool)) or get_url_scheme(source) in STREAM_SCHEMES


def read_live_frames(
    source: int | str,
    frame_stride: int = 1,
    long_side: int | None = None,
    reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
) -> Generator[DecodedImage, None, None]:
    """Decode a camera or a stream. A URL of a video of finite length is read once, like a file.

    Args:
        source: A camera index or a stream URL.
        frame_stride: As for ``read_frames``.
        long_side: As for ``read_frames``.
        reconnect_timeout: For how many seconds to retry after losing the source.

    Yields:
        The latest frame that was not yielded yet. ``frame`` counts dropped frames too, and ``time`` is that of arrival.

    Raises:
        ConnectionError: The first connection failed, or ``reconnect_timeout`` expired.
    """
    converter = FrameConverter(_get_source_name(source), long_side)
    with _redact_errors(source):
        stream = _open_stream(source)
        if isinstance(source, str) and _is_recording(stream):
            with stream.container:
                yield from read_recording(stream, converter, frame_stride)
            return
        receiver = _FrameReceiver(source, frame_stride, reconnect_timeout)
        thread = threading.Thread(target=receiver.run, args=(stream,), name="rfcn3000-receiver", daemon=True)
        thread.start()
        try:
            while True:
                yield converter.convert_frame(*receiver.take_frame())
        finally:
            receiver.stop_event.set()
            thread.join(_JOIN_TIMEOUT)


class _FrameReceiver:
    """Passes the latest frame of a source from the thread that calls ``run`` to the one that calls ``take_frame``."""

    def __init__(self, source: int | str, frame_stride: int, reconnect_timeout: float) -> None:
        self._source, self._frame_stride, self._reconnect_timeout = source, frame_stride, reconnect_timeout
        self._av = import_extra("av", "video")
        self.stop_event = threading.Event()
        self._condition = threading.Condition()
        self._latest: _ReceivedFrame | None = None
        self._error: Exception | None = None
        self._frame_count = 0
        self._start_time = 0.0

    def take_frame(self) -> _ReceivedFrame:
        """Wait for a new frame. After the last one, raise the error that ended ``run``."""
        with self._condition:
            while self._latest is None:
                if self._error:
                    raise self._error
                self._condition.wait(1)  # On Windows, Ctrl-C does not interrupt a wait without a timeout.
            latest, self._latest = self._latest, None
            return latest

    def run(self, stream: Any) -> None:
        """Receive frames from an open stream, and from each reconnection, until ``stop_event`` is set."""
        try:
            self._receive_with_retries(stream)
        except Exception as error:
            with self._condition:
                self._error = error
                self._condition.notify()

    def _receive_with_retries(self, stream: Any) -> None:
        deadline, retry_delay = None, _MIN_RETRY_DELAY
        while True:
            previous_frame_count, cause = self._frame_count, "the stream ended"
            try:
                stream = stream or _open_stream(self._source)
                with stream.container:
                    self._receive_frames(stream)
            except (self._av.FFmpegError, OSError, ValueError) as error:
                cause = _describe_error(error)
            if self.stop_event.is_set():
                return
            if deadline is None or self._frame_count > previous_frame_count:
                deadline, retry_delay = time.monotonic() + self._reconnect_timeout, _MIN_RETRY_DELAY
                if self._reconnect_timeout:
                    emit_warning(f"Lost {_get_source_name(self._source)}: {cause}. Reconnecting.")
            if (remaining_time := deadline - time.monotonic()) <= 0:
                raise ConnectionError(f"{cause}, and reconnect_timeout={self._reconnect_timeout:g} seconds expired")
            if self.stop_event.wait(min(retry_delay, remaining_time)):
                return
            stream, retry_delay = None, min(2 * retry_delay, _MAX_RETRY_DELAY)

    def _receive_frames(self, stream: Any) -> None:
        info, frames = StreamInfo.from_stream(stream), self._decode_frames(stream)
        for frame in self._pace_frames(frames, info.fps) if stream.container.format.name == "hls" else frames:
            now = time.monotonic()
            if self._frame_count == 0:
                self._start_time = now
            if self._frame_count % self._frame_stride == 0:
                with self._condition:
                    self._latest = _ReceivedFrame(frame, info, self._frame_count, now - self._start_time)
                    self._condition.notify()
            self._frame_count += 1

    def _decode_frames(self, stream: Any) -> Iterator[Any]:
        last_frame_time = time.monotonic()
        for packet in stream.container.demux():
            if self.stop_event.is_set():
                return
            if time.monotonic() - last_frame_time > _FRAME_TIMEOUT:
                raise TimeoutError(f"no frame was decoded for {_FRAME_TIMEOUT:g} seconds")
            with suppress(self._av.InvalidDataError):  # After packet loss, decoding resumes at the next keyframe.
                for frame in packet.decode() if packet.stream is stream else ():
                    yield frame
                    last_frame_time = time.monotonic()

    def _pace_frames(self, frames: Iterator[Any], fps: float) -> Iterator[Any]:
        """Delay frames to their playback time. HLS delivers a segment at once, and all but one would be dropped."""
        due_time = time.monotonic()
        for frame, next_frame in itertools.pairwise(frames):
            yield frame
            interval = (next_frame.time or 0) - (frame.time or 0)
            due_time += interval if 0 < interval < _READ_TIMEOUT else 1 / fps
            self.stop_event.wait(due_time - time.monotonic())


def _get_source_name(source: int | str) -> str:
    return redact_url(source) if isinstance(source, str) else f"camera {source}"


def _open_stream(source: int | str) -> Any:
    """Connect, and return the video stream. The caller must close its container."""
    av = import_extra("av", "video")
    name, format_name, options = (
        _get_url_arguments(source) if isinstance(source, str) else _get_camera_arguments(av, int(source))
    )
    try:
        container = av.open(name, format=format_name, container_options=options, timeout=_READ_TIMEOUT)
    except (av.InvalidDataError, av.ArgumentError):
        raise ValueError("it is not a video in a supported format. An image must be downloaded first") from None
    try:
        return select_video_stream(container)
    except ValueError:
        container.close()
        raise


def _is_recording(stream: Any) -> bool:
    """Test whether a stream declares its size or its duration."""
    container = stream.container
    has_size = container.format.name != "hls" and (container.size or 0) > 0  # For HLS, it is the playlist's size.
    is_fragmented_mp4 = "mp4" in container.format.name and not stream.frames  # Its duration is that received so far.
    return has_size or ((container.duration or 0) > 0 and not is_fragmented_mp4)


def _get_url_arguments(url: str) -> tuple[str, None, dict[str, str]]:
    """Return FFmpeg's URL, format and options for a stream."""
    scheme, options = get_url_scheme(url) or "", dict(_URL_OPTIONS)
    if scheme.startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"  # Over UDP, a busy CPU loses packets.
    if scheme.endswith("s") and (ca_file := ssl.get_default_verify_paths().cafile):
        options["ca_file"] = ca_file  # PyAV's Linux wheels look only at Red Hat's path.
    return f"{scheme}://{url.partition('://')[2].strip()}", None, options


def _get_camera_arguments(av: Any, index: int) -> tuple[str, str, dict[str, str]]:
    """Return FFmpeg's device name, format and options for a camera."""
    if index < 0:
        raise ValueError("a camera index must be at least 0")
    if sys.platform == "darwin":
        return f"{index}:none", "avfoundation", {"framerate": "30"}  # Most cameras reject the default, 29.97.
    if sys.platform == "win32":
        names = [device.name for device in av.enumerate_input_devices("dshow") if "video" in device.media_types]
        if index >= len(names):
            raise ValueError(f"the number of cameras is {len(names)}")
        return f"video={names[index]}", "dshow", {}
    return f"/dev/video{index}", "v4l2", {}


def _describe_error(error: Exception) -> str:
    """Return the cause without the URL, which ``str`` of an FFmpeg error includes."""
    return str(getattr(error, "strerror", None) or error).rstrip(".")


@contextmanager
def _redact_errors(source: int | str) -> Iterator[None]:
    """Replace an error with a ConnectionError that has no reference to the URL."""
    av, name = import_extra("av", "video"), _get_source_name(source)
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:
        hint = " Percent-encode any /, ? or # in the password." if name.endswith("***") else ""
        redacted_error = ConnectionError(f"Cannot read {name}: {_describe_error(error)}.{hint}")
        try:
            raise redacted_error from None
        finally:
            redacted_error.__context__ = None

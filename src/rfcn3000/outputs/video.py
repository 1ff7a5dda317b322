"""Write frames with their detections drawn as a video.

A regular MP4 is unreadable until its index is written at the end. So each frame is appended as a self-contained
fragment, and closing the writer replaces the fragmented file with a regular, seekable one.
"""

from fractions import Fraction
from types import SimpleNamespace
from typing import Any

from PIL import Image, ImageOps

from rfcn3000.detections import Detections, is_later_frame
from rfcn3000.outputs.output_paths import PathLike, prepare_output_path
from rfcn3000.outputs.writer import Writer
from rfcn3000.utils.extras import import_extra
from rfcn3000.utils.file_io import DISK_FULL_ERRNOS, append_atomically, write_atomically, write_new_file

_TIME_BASE = Fraction(1, 120_000)  # Divides the frame duration of every common rate, including 29.97 and 23.976.
_CONTAINER_FORMATS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_MP4_OPTIONS = {"movflags": "frag_every_frame+empty_moov+default_base_moof+skip_trailer", "flush_packets": "1"}
_MATROSKA_OPTIONS = {"cluster_size_limit": "0", "flush_packets": "1"}
# The encoder buffers one frame, the minimum for its macroblock tree, without which files are several times as large.
_ENCODER_OPTIONS = {"preset": "veryfast", "tune": "zerolatency", "crf": "20", "x264-params": "mbtree=1:rc-lookahead=1"}
_BT601 = 6  # FFmpeg's default color matrix. Without this tag, players infer one from the frame size.


class VideoWriter(Writer):
    """Write an H.264 video without audio, preserving the frame timestamps.

    Args:
        path: New .mp4, .mov or .mkv file.
        fps: Constant frame rate that overrides the timestamps. Still images default to 25.
    """

    def __init__(self, path: PathLike, fps: float | None = None) -> None:
        super().__init__()
        self._av, self.path, self._fps = import_extra("av", "video"), prepare_output_path(path), fps
        if self.path.suffix.lower() not in _CONTAINER_FORMATS:
            raise ValueError(f"path must end in one of {', '.join(_CONTAINER_FORMATS)}, got {str(self.path)!r}.")
        if fps is not None and not fps > 0:
            raise ValueError(f"fps must be greater than 0, got {fps}.")
        self._format = _CONTAINER_FORMATS[self.path.suffix.lower()]
        self._stream: Any = None
        self._has_file = False
        self._muxed_bytes = bytearray()  # Whole fragments that are not in the file yet.
        self._is_append_unfinished = False
        self._previous: Detections | None = None
        self._pts = self._packet_count = 0

    def is_next_frame(self, detections: Detections) -> bool:
        """Test whether a frame continues the video that was last written.

        Args:
            detections: The detections in one image or frame.

        Returns:
            True for a later frame of the same source.
        """
        return is_later_frame(self._previous, detections)

    def write(self, detections: Detections) -> None:
        if self._previous is None:
            self._open_stream(detections)
        else:
            self._pts += round(self._compute_frame_interval(self._previous, detections) / _TIME_BASE)
        self._previous = detections
        frame = self._av.VideoFrame.from_image(self._pad_frame(detections.plot()))
        frame.pts, frame.time_base = self._pts, _TIME_BASE
        self._stream.container.mux(packets := self._stream.encode(frame))
        self._packet_count += len(packets)
        if self._packet_count > 1:  # The muxer emits a packet when it gets the next, and a header alone is not a video.
            self._append_fragments()

    def _open_stream(self, first: Detections) -> None:
        # A built-in method runs no Python code, so a KeyboardInterrupt cannot be raised inside FFmpeg's callback.
        sink = SimpleNamespace(write=self._muxed_bytes.extend)
        options = _MATROSKA_OPTIONS if self._format == "matroska" else _MP4_OPTIONS
        container = self._av.open(sink, "w", self._format, container_options=dict(options))
        self._frame_rate = Fraction(self._fps or first.fps or 25).limit_denominator(1001)
        self._size = first.image.size
        self._stream = container.add_stream("h264", self._frame_rate, dict(_ENCODER_OPTIONS))
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in self._size)  # yuv420p needs even sizes.
        codec.pix_fmt, codec.colorspace = "yuv420p", _BT601
        codec.time_base = self._stream.time_base = _TIME_BASE
        self._exit_stack.callback(self._finish_file)

    def _compute_frame_interval(self, previous: Detections, detections: Detections) -> float:
        uses_timestamps = self._fps is None and self.is_next_frame(detections)
        interval = (detections.time or 0) - (previous.time or 0) if uses_timestamps else 0
        return interval if interval > _TIME_BASE else float(1 / self._frame_rate)

    def _pad_frame(self, image: Image.Image) -> Image.Image:
        encoded_size = self._stream.codec_context.width, self._stream.codec_context.height
        if image.size == self._size == encoded_size:
            return image
        canvas = Image.new("RGB", encoded_size)
        canvas.paste(image if image.size == self._size else ImageOps.pad(image, self._size))
        return canvas

    def _append_fragments(self) -> None:
        self._is_append_unfinished = True
        if self._has_file:
            with self.path.open("r+b", buffering=0) as file:
                append_atomically(file, self._muxed_bytes)
        else:
            write_new_file(self.path, bytes(self._muxed_bytes))
        self._muxed_bytes.clear()
        self._has_file, self._is_append_unfinished = True, False

    def _finish_file(self) -> None:
        with self._stream.container as container:
            if not self._stream.codec_context.is_open:  # The first write failed.
                return
            container.mux(self._stream.encode())
        if not self._is_append_unfinished:
            self._append_fragments()
            self._remux_file()

    def _remux_file(self) -> None:
        try:
            with (
                write_atomically(self.path) as temporary_path,
                self._av.open(f"file:{self.path}") as source,
                self._av.open(f"file:{temporary_path}", "w", self._format) as target,
            ):
                stream = target.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        packet.stream = stream
                        target.mux(packet)
        except OSError as error:
            if error.errno not in DISK_FULL_ERRNOS:  # Without space for a copy, keep the complete fragmented file.
                raise

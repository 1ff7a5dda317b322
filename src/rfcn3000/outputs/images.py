"""Write drawn copies and crops."""

import io
from pathlib import Path

from PIL import Image

from rfcn3000.detections import Detections
from rfcn3000.outputs.output_paths import (
    PathLike,
    UniquePathAllocator,
    get_frame_stem,
    get_source_stem,
    sanitize_file_name,
)
from rfcn3000.outputs.video import VideoWriter
from rfcn3000.outputs.writer import Writer
from rfcn3000.utils.file_io import write_new_file

_MAX_JPEG_SIDE = 65500


def choose_image_suffix(image: Image.Image) -> str:
    """Choose the file format for an output image.

    Args:
        image: Image to save.

    Returns:
        ".jpg", or ".png" if a side exceeds JPEG's limit.
    """
    return ".jpg" if max(image.size) <= _MAX_JPEG_SIDE else ".png"


def encode_image(image: Image.Image, suffix: str) -> bytes:
    """Encode an output image.

    Args:
        image: Image to encode.
        suffix: ".jpg" or ".png".

    Returns:
        The content of the file.
    """
    image.save(file := io.BytesIO(), "PNG" if suffix == ".png" else "JPEG", quality=92)
    return file.getvalue()


def save_image(image: Image.Image, path: Path) -> None:
    """Save an image atomically, or raise FileExistsError.

    Args:
        image: Image to save.
        path: New .jpg or .png file.
    """
    write_new_file(path, encode_image(image, path.suffix))


class DrawingWriter(Writer):
    """Write a copy of each image and video with its boxes drawn, named after the source.

    Args:
        folder: Output directory.
    """

    def __init__(self, folder: PathLike) -> None:
        super().__init__()
        self._allocator = UniquePathAllocator(folder)
        self._video_writer: VideoWriter | None = None

    def write(self, detections: Detections) -> str:
        """Write one drawn image, or append one drawn frame to its video.

        Args:
            detections: The detections in one image or frame.

        Returns:
            The path of the output image or video.
        """
        if self._video_writer and not self._video_writer.is_next_frame(detections):
            self.close()
            self._video_writer = None
        if detections.time is None:
            path = self._allocator.allocate_path(get_source_stem(detections), choose_image_suffix(detections.image))
            save_image(detections.plot(), path)
            return str(path)
        if self._video_writer is None:
            path = self._allocator.allocate_path(get_source_stem(detections), ".mp4")
            self._video_writer = self._exit_stack.enter_context(VideoWriter(path))
        self._video_writer.write(detections)
        return str(self._video_writer.path)


class CropWriter(Writer):
    """Write a crop of each box, in one subdirectory per class.

    Args:
        folder: Output directory.
    """

    def __init__(self, folder: PathLike) -> None:
        super().__init__()
        self._allocator = UniquePathAllocator(folder)

    def write(self, detections: Detections) -> None:
        for class_name, crop in zip(detections.class_name, detections.crops(), strict=True):
            stem = f"{sanitize_file_name(class_name)}/{get_frame_stem(detections)}"
            save_image(crop, self._allocator.allocate_path(stem, choose_image_suffix(crop)))

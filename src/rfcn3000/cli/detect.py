"""rfcn3000 detect"""

import io
import os
import signal
import stat
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rfcn3000.cli.options import (
    add_detection_options,
    add_threshold_options,
    load_detector_with_classes,
    print_diagnostic,
)
from rfcn3000.utils.file_io import append_atomically, require_new_path
from rfcn3000.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from rfcn3000.detections import Detections
    from rfcn3000.detector import Detector
    from rfcn3000.outputs import Writer

HELP = "detect objects in images and videos"


def add_arguments(parser: ArgumentParser, tracks: bool = False) -> None:
    """Add the command's arguments.

    Args:
        parser: The command's subparser.
        tracks: Whether to add the output that only ``rfcn3000 track`` has.
    """
    add_detection_options(parser)
    parser.add_argument("sources", nargs="+", help="images, videos, directories or globs; or one camera index or URL")
    add_threshold_options(parser)
    parser.add_argument(
        "--iou-threshold",
        type=float,
        metavar="IOU",
        help="overlap above which NMS drops the lower-scoring box (default: the model's)",
    )
    parser.set_defaults(embeddings=False)
    parser.add_argument(
        "--runner-ups",
        type=int,
        default=3,
        metavar="K",
        help="alternative classes per box, in --json (default: %(default)s)",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=1,
        metavar="N",
        help="images per batch; 16 or 32 is faster (default: %(default)s)",
    )
    parser.add_argument(
        "--frame-stride", type=int, default=1, metavar="N", help="use every Nth frame (default: %(default)s)"
    )
    parser.add_argument(
        "--reconnect-timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to retry after losing a camera or stream; inf never stops (default: %(default)s)",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print no table")
    add_output = parser.add_argument_group("output files, which are never overwritten").add_argument
    add_output("-o", "--output", type=Path, metavar="DIR", help="copies with the boxes drawn")
    add_output("--crops", type=Path, metavar="DIR", help="a crop of each box, in a subdirectory per class")
    add_output("--yolo", type=Path, metavar="DIR", help="a YOLO dataset, to correct and train on")
    add_output("--csv", type=Path, metavar="FILE", help="a row for each box")
    add_output("--coco", type=Path, metavar="FILE", help="COCO results")
    add_output("--coco-ids", type=Path, metavar="FILE", help="COCO annotations that give --coco its ids")
    parser.set_defaults(mot=None)
    if tracks:
        add_output("--mot", type=Path, metavar="FILE", help="MOTChallenge results for one video")


def run(arguments: Namespace) -> int:
    """Detect objects in each source, and print and write the results.

    Args:
        arguments: The parsed command line.

    Returns:
        Exit status: 1 if any file could not be read or written, otherwise 0.
    """
    options, source = parse_stream_options(arguments), find_sources(arguments.sources)
    detector = load_detector_with_classes(arguments)
    stream = partial(detector.stream, source, **options)
    return write_results(stream, lambda result, path: _print_detections(result, path, arguments), detector, arguments)


def parse_stream_options(arguments: Namespace) -> dict[str, Any]:
    """Validate the inference and output options, so that a mistake is reported before the model is loaded.

    Args:
        arguments: The parsed command line.

    Returns:
        Keyword arguments for ``Detector.stream``.
    """
    from rfcn3000.data.streaming import validate_stream_options
    from rfcn3000.inference import InferenceConfig

    settings = {field.name: getattr(arguments, field.name) for field in fields(InferenceConfig)}
    InferenceConfig(**settings)
    frame_options = {"frame_stride": arguments.frame_stride, "reconnect_timeout": arguments.reconnect_timeout}
    validate_stream_options(**frame_options)
    _check_outputs(arguments)
    return settings | frame_options


def find_sources(texts: Sequence[str]) -> int | str | list[Path]:
    """Interpret the positional arguments. A number is a camera index, unless a file or directory has that name.

    Args:
        texts: The arguments.

    Returns:
        A camera index, a stream URL, or the paths of all images and videos.
    """
    from rfcn3000.data.image_io import find_images
    from rfcn3000.data.live_video import is_live_source

    sources = [int(text) if text.isdecimal() and not os.path.exists(text) else text for text in texts]
    if not any(map(is_live_source, sources)):
        return [path for text in texts for path in find_images(text)]
    if len(sources) > 1:
        raise ValueError("A camera index or a URL must be the only source. Run one command for each.")
    return sources[0]


def write_results(
    stream: Callable[..., Generator["Detections", None, None]],
    print_result: Callable[["Detections", str | None], None],
    detector: "Detector",
    arguments: Namespace,
) -> int:
    """Write each result to the outputs that the command line names.

    Args:
        stream: Takes ``on_error``, and returns the results.
        print_result: Receives each result, and the path of its drawn copy.
        detector: The source of the class names.
        arguments: The parsed command line.

    Returns:
        Exit status: 1 if any file could not be read or written, otherwise 0.
    """
    from tqdm import tqdm

    from rfcn3000.outputs import DrawingWriter

    exit_status = 0

    def handle_error(error: Exception) -> None:
        nonlocal exit_status
        exit_status = 1
        with tqdm.external_write_mode():
            print_diagnostic(error)

    with _exit_on_sigterm(), ExitStack() as stack:
        results = stack.enter_context(closing(stream(on_error=handle_error)))
        first_results = list(islice(results, 1))
        if exit_status and not first_results:  # Create no output, so that the corrected command can be rerun.
            return exit_status
        writers = [stack.enter_context(writer) for writer in _create_writers(arguments, detector)]
        drawing_writer = arguments.output and stack.enter_context(DrawingWriter(arguments.output))
        for detections in chain(first_results, results):
            drawn_path = drawing_writer.write(detections) if drawing_writer else None
            for writer in writers:
                try:
                    writer.write(detections)
                except ValueError as error:  # For example, an image that --coco-ids does not list.
                    handle_error(error)
            with tqdm.external_write_mode():
                print_result(detections, drawn_path)
    return exit_status


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into a SystemExit, so that the writers close and a video gets its last frames and its index."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _check_outputs(arguments: Namespace) -> None:
    """Validate the output options before creating any file, so that the corrected command can be rerun."""
    if arguments.coco_ids and not arguments.coco:
        raise ValueError("--coco-ids needs --coco.")
    for path in filter(None, (arguments.coco, arguments.csv, arguments.mot, arguments.yolo)):
        require_new_path(path)


def _create_writers(arguments: Namespace, detector: "Detector") -> Iterator["Writer"]:
    from rfcn3000 import outputs

    if arguments.coco:
        yield outputs.CocoWriter(arguments.coco, arguments.coco_ids)
    if arguments.yolo:
        config = detector.model.config
        uses_full_vocabulary = config.open_vocabulary and set(config.classes) <= set(detector.classes)
        yield outputs.YoloWriter(arguments.yolo, () if uses_full_vocabulary else detector.classes)
    if arguments.csv:
        yield outputs.CsvWriter(arguments.csv)
    if arguments.mot:
        yield outputs.MotWriter(arguments.mot)
    if arguments.crops:
        yield outputs.CropWriter(arguments.crops)


def _print_detections(detections: "Detections", drawn_path: str | None, arguments: Namespace) -> None:
    from rfcn3000.outputs.tables import format_json_line

    if arguments.json:
        print_atomically(f"{format_json_line(detections, drawn_path)}\n")
    elif not arguments.quiet:
        frame_text = "" if detections.frame is None else f", frame {detections.frame} at {detections.time:.2f} s"
        drawn_text = f" -> {drawn_path}" if drawn_path else ""
        title = escape_control_characters(f"{detections.source}{frame_text}{drawn_text}")
        print(f"{title}\n{detections}\n", flush=True)


def print_atomically(line: str) -> None:
    """Print an ASCII line. If stdout is redirected to a file, a full disk leaves no partial line in it."""
    with suppress(io.UnsupportedOperation):  # The stream has no file descriptor.
        if stat.S_ISREG(os.fstat(descriptor := sys.stdout.fileno()).st_mode):
            with io.FileIO(descriptor, "w", closefd=False) as file:
                file.name = "standard output"
                append_atomically(file, line.encode())
            return
    print(line, end="", flush=True)

"""rfcn3000 track"""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from rfcn3000.cli import detect
from rfcn3000.cli.options import load_detector_with_classes
from rfcn3000.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from rfcn3000.detections import Detections

HELP = "track and count objects in a video, a camera or a stream"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments, which include those of ``rfcn3000 detect``.

    Args:
        parser: The command's subparser.
    """
    detect.add_arguments(parser, tracks=True)
    parser.add_argument(
        "--min-frames",
        type=int,
        default=3,
        metavar="N",
        help="consecutive frames that an object needs to get an id (default: %(default)s)",
    )
    parser.add_argument(
        "--lost-timeout",
        type=float,
        default=2.0,
        metavar="SECONDS",
        help="how long a track can be resumed after its last box (default: %(default)s)",
    )


def run(arguments: Namespace) -> int:
    """Track the objects in each source, write the results, and print the number of distinct objects of each class.

    Args:
        arguments: The parsed command line.

    Returns:
        Exit status: 1 if any source could not be read or any file written, otherwise 0.
    """
    from rfcn3000.data.streaming import get_sequence_key, sort_frame_paths
    from rfcn3000.outputs.tables import format_json_line
    from rfcn3000.tracking import ObjectCounter, TrackingConfig

    options = detect.parse_stream_options(arguments) | vars(
        TrackingConfig(arguments.min_frames, arguments.lost_timeout)
    )
    source = detect.find_sources(arguments.sources)
    if isinstance(source, list):
        source = sort_frame_paths(source)  # A shell expands a glob with 10.jpg before 2.jpg.
        if arguments.mot and (video_count := len(set(map(get_sequence_key, source)))) > 1:
            raise ValueError(f"--mot holds one video, but the sources are {video_count}. Run one command for each.")
    detector, counter = load_detector_with_classes(arguments), ObjectCounter()
    frame_count = 0

    def count_objects(detections: "Detections", drawn_path: str | None) -> None:
        nonlocal frame_count
        frame_count += 1
        counter.update(detections)
        if arguments.json:
            detect.print_atomically(f"{format_json_line(detections, drawn_path, counts=counter.counts)}\n")

    try:
        return detect.write_results(partial(detector.track, source, **options), count_objects, detector, arguments)
    finally:  # Ctrl-C is the usual end of a live source.
        if frame_count and not (arguments.json or arguments.quiet):
            print(_format_counts(counter.counts, frame_count))


def _format_counts(counts: dict[str, int], frame_count: int) -> str:
    rows = [f"{count:>7}  {escape_control_characters(name)}" for name, count in counts.items()]
    return "\n".join([f"Distinct objects in {frame_count} frames: {sum(counts.values())}", *rows])

"""Options and helpers that several subcommands share."""

import gc
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

import rfcn3000
from rfcn3000.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from rfcn3000.detector import Detector

CLASSES_HELP = "class names, WordNet ids, or coco, voc, imagenet, lvis or objects"


def add_device_option(parser: ArgumentParser) -> None:
    """Add ``--device``.

    Args:
        parser: The parser of a subcommand.
    """
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: cuda if available)")


def add_model_options(parser: ArgumentParser) -> None:
    """Add the options that ``load_detector`` reads.

    Args:
        parser: The parser of a subcommand.
    """
    parser.add_argument("--model", help="a model directory, or hf-hub:user/name (default: the pretrained model)")
    parser.add_argument("--backbone", metavar="DIRECTORY", help="local backbone weights, for offline use")
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16", "int8"),
        default="auto",
        help="backbone precision (default: the fastest that the hardware supports)",
    )
    add_device_option(parser)


def add_detection_options(parser: ArgumentParser) -> None:
    """Add the model options, the inference options, ``--classes`` and ``--json``.

    Args:
        parser: The parser of a subcommand.
    """
    add_model_options(parser)
    parser.add_argument(
        "--image-size",
        type=_parse_image_sizes,
        metavar="PIXELS",
        help="maximum long side, or several sizes such as 400,600,800 (default: the model's)",
    )
    parser.add_argument("--accurate", action="store_true", help="test-time augmentation with three views (slower)")
    parser.add_argument(
        "--tile-size",
        type=int,
        metavar="PIXELS",
        help="also detect in tiles of this size, such as 512, in large images",
    )
    add_classes_option(parser, CLASSES_HELP)
    parser.add_argument("--json", action="store_true", help="print one JSON line per result instead of a table")


def add_threshold_options(parser: ArgumentParser) -> None:
    """Add ``--confidence`` and ``--max-detections``.

    Args:
        parser: The parser of a subcommand.
    """
    parser.add_argument("--confidence", type=float, default=0.25, help="score threshold (default: %(default)s)")
    parser.add_argument("--max-detections", type=int, default=100, metavar="N", help="per image (default: %(default)s)")


def add_classes_option(parser: ArgumentParser, help_text: str) -> None:
    """Add ``--classes``, a repeatable comma-separated list.

    Args:
        parser: The parser of a subcommand.
        help_text: The description of the option in ``--help``.
    """
    parser.add_argument("--classes", action="extend", type=split_comma_list, metavar="A,B", help=help_text)


def load_detector(arguments: Namespace) -> "Detector":
    """Load the detector that the model options select.

    Args:
        arguments: Parsed options from ``add_model_options``.

    Returns:
        The detector, with its default active classes.
    """
    was_gc_enabled = gc.isenabled()
    gc.disable()  # Importing torch and loading the model would trigger repeated collections of long-lived objects.
    try:
        detector: Detector = rfcn3000.Detector(
            arguments.model, arguments.device, backbone=arguments.backbone, precision=arguments.precision
        )
    finally:
        if was_gc_enabled:
            gc.enable()
    return detector


def load_detector_with_classes(arguments: Namespace) -> "Detector":
    """Load the detector that the model options select, and apply ``--classes``.

    Args:
        arguments: Parsed options from ``add_model_options`` and ``add_classes_option``.

    Returns:
        The detector, with the requested active classes.
    """
    detector = load_detector(arguments)
    if arguments.classes is not None:
        detector.set_classes(arguments.classes)
    return detector


def print_diagnostic(message: object) -> None:
    """Print a message to stderr, prefixed with the program name, with its control characters escaped.

    Args:
        message: An exception, a warning or a string.
    """
    print(f"rfcn3000: {escape_control_characters(message, multiline=True)}", file=sys.stderr)


def _parse_image_sizes(text: str) -> int | list[int]:
    try:
        return [int(item) for item in split_comma_list(text)] if "," in text else int(text)
    except ValueError:
        raise ArgumentTypeError(f"expected one or more comma-separated integers, got {text!r}") from None


def split_comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]

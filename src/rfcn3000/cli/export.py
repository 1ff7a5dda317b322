"""The ``rfcn3000 export`` subcommand."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Final

from rfcn3000.cli.options import (
    CLASSES_HELP,
    add_classes_option,
    add_model_options,
    add_threshold_options,
    load_detector_with_classes,
)
from rfcn3000.utils.file_io import require_new_path

HELP = "export one ONNX file, including preprocessing and postprocessing"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="output path, such as model.onnx")
    add_model_options(parser)
    add_classes_option(parser, CLASSES_HELP)
    add_threshold_options(parser)
    parser.add_argument("--image-size", type=int, metavar="PIXELS", help="maximum long side (default: the model's)")
    parser.add_argument("--int8", action="store_true", help="quantize the file, which makes it smaller and faster")
    parser.add_argument("--batched", action="store_true", help="take a batch of images of one size as the input")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")


def run(arguments: Namespace) -> int:
    if not arguments.overwrite:
        require_new_path(arguments.file, "Pass another path, or --overwrite.")
    detector = load_detector_with_classes(arguments)
    options = arguments.confidence, arguments.max_detections, arguments.image_size
    precision: Final = "int8" if arguments.int8 else "float32"
    detector.export(
        arguments.file, *options, precision=precision, batched=arguments.batched, overwrite=arguments.overwrite
    )
    print(arguments.file)
    return 0

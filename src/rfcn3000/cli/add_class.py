"""The ``rfcn3000 add-class`` subcommand."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rfcn3000.cli.options import add_model_options, load_detector

HELP = "add a few-shot class from example images"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", help="name of the new class")
    parser.add_argument("images", nargs="+", help="files, directories or globs; the object must be prominent in each")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIRECTORY", help="output model directory")
    parser.add_argument(
        "--counterexamples", nargs="+", default=[], metavar="IMAGES", help="images of similar objects of other classes"
    )
    add_model_options(parser)


def run(arguments: Namespace) -> int:
    from rfcn3000.checkpoint import get_model_path
    from rfcn3000.data.image_io import find_images

    output_path = get_model_path(arguments.output)
    if output_path.exists() and not (arguments.model and get_model_path(arguments.model) == output_path):
        raise FileExistsError(f"{output_path} already exists. To add the class to that model, also pass it as --model.")
    image_paths = [path for pattern in arguments.images for path in find_images(pattern)]
    counterexample_paths = [path for pattern in arguments.counterexamples for path in find_images(pattern)]
    detector = load_detector(arguments)
    detector.add_class(arguments.name, image_paths, counterexamples=counterexample_paths)
    detector.save(arguments.output)
    print(arguments.output)
    return 0

"""The ``rfcn3000 superclasses`` subcommand."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

import rfcn3000
from rfcn3000.cli.options import add_device_option
from rfcn3000.utils.contact_sheet import get_sheet_format
from rfcn3000.utils.file_io import write_atomically

HELP = "cluster visually similar classes into superclasses"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        help="a directory of class directories, a detection dataset or a features file (default: the vocabulary)",
    )
    map_source = parser.add_mutually_exclusive_group(required=True)
    map_source.add_argument("-k", "--k", type=int, help="number of superclasses")
    map_source.add_argument("--map", metavar="FILE", help="load this JSON map instead of clustering")
    parser.add_argument("--model", help="a timm model, such as resnet101 (default: ResNet-50)")
    parser.add_argument("--features", type=_parse_path, metavar="FILE", help="cache the class means in this HDF5 file")
    parser.add_argument("--per-class", type=int, metavar="N", help="maximum images or crops per class (default: 50)")
    parser.add_argument("--seed", type=int, default=0, help="K-means seed (default: %(default)s)")
    add_device_option(parser)
    parser.add_argument("-o", "--output", type=_parse_path, metavar="FILE", help="save the map as JSON")
    parser.add_argument("--sheet", type=_parse_path, metavar="FILE", help="save a contact sheet as PNG or JPEG")
    parser.add_argument("--overwrite", action="store_true", help="let --output and --sheet replace existing files")


def run(arguments: Namespace) -> int:
    _validate_output_paths(arguments)
    if arguments.map:
        superclasses = rfcn3000.Superclasses.load(arguments.map)
    else:
        options = {name: getattr(arguments, name) for name in ("model", "features", "per_class", "device", "seed")}
        superclasses = rfcn3000.build_superclasses(arguments.data, arguments.k, **options)
    if arguments.output:
        superclasses.save(arguments.output, arguments.overwrite)
    if arguments.sheet:
        image_format = get_sheet_format(arguments.sheet)
        with write_atomically(arguments.sheet) as temporary_path:
            superclasses.contact_sheet(arguments.data).save(temporary_path, image_format)
    print(superclasses)  # After the files are written, because a closed pipe ends the command.
    return 0


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _validate_output_paths(arguments: Namespace) -> None:
    """Reject invalid output paths before feature extraction, which can take hours."""
    from rfcn3000.superclasses.class_means import is_class_means_file

    output_paths = [path for path in (arguments.output, arguments.sheet) if path]
    all_paths = [_parse_path(path).resolve() for path in (*output_paths, arguments.features or arguments.data) if path]
    if len(set(all_paths)) < len(all_paths):
        raise ValueError("--output, --sheet and the features file must be different paths.")
    for path in output_paths:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a directory. Pass a file path.")
        if os.path.lexists(path) and not arguments.overwrite:
            raise FileExistsError(f"{path} already exists. Pass another path, or --overwrite.")
        ancestor = next(parent for parent in path.absolute().parents if parent.exists())
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise OSError(f"Cannot write {path}: {ancestor} is not a writable directory.")
    if arguments.sheet:
        get_sheet_format(arguments.sheet)
    if arguments.sheet and (not arguments.data or is_class_means_file(_parse_path(arguments.data))):
        raise ValueError("--sheet requires images as the data argument. Pass cached class means as --features.")

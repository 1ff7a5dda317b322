"""The ``rfcn3000 index`` subcommand."""

from argparse import ArgumentParser, Namespace

from rfcn3000.cli.options import add_model_options, load_detector, print_diagnostic

HELP = "store the objects in images and videos, to search them later"
_OPTIONS = ("image_size", "min_objectness", "frame_stride", "batch_size", "overwrite", "remove_missing")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", help="images, videos, directories or globs")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the index to create, update or resume")
    add_model_options(parser)
    add_setting = parser.add_argument_group("settings, which an existing index keeps").add_argument
    add_setting("--image-size", type=int, metavar="PIXELS", help="maximum long side (default: the model's)")
    add_setting("--min-objectness", type=float, metavar="SCORE", help="omit boxes below this (default: 0.1)")
    add_setting("--frame-stride", type=int, metavar="N", help="index every Nth frame of a video (default: 30)")
    parser.add_argument(
        "--batch-size", type=int, default=8, metavar="N", help="images per batch (default: %(default)s)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an index of another model or other settings")
    parser.add_argument(
        "--remove-missing", action="store_true", help="also remove missing files whose disk seems to be unmounted"
    )


def run(arguments: Namespace) -> int:
    from tqdm import tqdm

    def print_error(error: Exception) -> None:
        with tqdm.external_write_mode():
            print_diagnostic(error)

    options = {name: getattr(arguments, name) for name in _OPTIONS}
    update = load_detector(arguments).build_index(arguments.sources, arguments.output, **options, on_error=print_error)
    print(
        f"Files: {update.indexed_count:,} indexed, {update.unchanged_count:,} unchanged, "
        f"{update.failed_count:,} unreadable, {update.removed_count:,} removed."
    )
    return 1 if update.failed_count else 0

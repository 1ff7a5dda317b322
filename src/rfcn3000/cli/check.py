"""rfcn3000 check"""

import tempfile
from argparse import ArgumentParser, Namespace
from itertools import islice
from pathlib import Path

HELP = "count and validate a dataset's annotations, and draw samples"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments.

    Args:
        parser: The command's subparser.
    """
    parser.add_argument("data", help="dataset directory, or its JSON or YAML file")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="directory for drawn samples (default: a temporary one)"
    )
    parser.add_argument("--samples", type=int, default=6, metavar="N", help="samples per split (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="read only image headers; misses truncation and copies")


def run(arguments: Namespace) -> int:
    """Print the dataset report and save drawn samples.

    Args:
        arguments: The parsed command line.

    Returns:
        Exit status: 1 if training would fail or skip an image, otherwise 0.
    """
    from rfcn3000.data.report import draw_samples, format_report, inspect_dataset
    from rfcn3000.outputs.images import save_image
    from rfcn3000.outputs.output_paths import UniquePathAllocator, sanitize_file_name

    if arguments.samples < 0:
        raise ValueError(f"--samples must be 0 or more, got {arguments.samples}.")
    report = inspect_dataset(arguments.data, decode_images=not arguments.quick)
    print(format_report(report))
    if arguments.samples and any(len(dataset.samples.boxes) for dataset in report.splits.values()):
        output_directory = arguments.output or tempfile.mkdtemp(prefix="rfcn3000-check-")
        allocator = UniquePathAllocator(output_directory)
        for split, dataset in report.splits.items():
            for path, image in islice(draw_samples(dataset), arguments.samples):
                save_image(image, allocator.allocate_path(sanitize_file_name(f"{split}-{path.stem}"), ".jpg"))
        print(f"Samples with their boxes are in {output_directory}")
    return 0 if report.is_valid else 1

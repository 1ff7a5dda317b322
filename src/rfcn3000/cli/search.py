"""The ``rfcn3000 search`` subcommand."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import rfcn3000
from rfcn3000.cli.options import CLASSES_HELP, add_model_options, load_detector, print_diagnostic, split_comma_list
from rfcn3000.utils.contact_sheet import get_sheet_format
from rfcn3000.utils.file_io import require_new_path, write_atomically
from rfcn3000.utils.terminal import escape_control_characters

if TYPE_CHECKING:
    from rfcn3000.object_index import Hit

HELP = "search an index by class name or by example, or count its objects"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("index", help="a file that `rfcn3000 index` wrote")
    parser.add_argument("names", nargs="?", metavar="A,B", help=CLASSES_HELP)
    parser.add_argument("--like", metavar="IMAGE", help="find objects that resemble this example")
    parser.add_argument("--box", type=_parse_box, metavar="X1,Y1,X2,Y2", help="the example in --like (default: all)")
    parser.add_argument("--count", action="store_true", help="count each named class, or with no names every class")
    parser.add_argument("--limit", type=int, default=20, metavar="N", help="hits, or 0 for all (default: %(default)s)")
    parser.add_argument("--max-per-file", type=int, metavar="N", help="hits in one image or video (default: no limit)")
    parser.add_argument("--confidence", type=float, default=0.25, help="score threshold (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print one JSON line per result instead of a table")
    parser.add_argument("--sheet", type=Path, metavar="FILE", help="save a contact sheet as PNG or JPEG")
    parser.add_argument("--overwrite", action="store_true", help="let --sheet replace an existing file")
    add_model_options(parser)


def run(arguments: Namespace) -> int:
    _validate_arguments(arguments)
    names = None if arguments.names is None else split_comma_list(arguments.names)
    index = rfcn3000.ObjectIndex(arguments.index, load_detector(arguments))
    if arguments.count:
        counts = index.count_objects(names, arguments.confidence)
        for name, count in counts.items():
            row = f"{count:>9,}  {escape_control_characters(name)}"
            print(json.dumps({"class_name": name, "count": count}) if arguments.json else row)
        is_empty = not counts
    else:
        options = {name: getattr(arguments, name) for name in ("like", "box", "confidence", "max_per_file")}
        hits = index.search(names, limit=arguments.limit or None, **options)
        if arguments.sheet:  # Before printing, because a closed pipe ends the command.
            with write_atomically(arguments.sheet.expanduser()) as temporary_path:
                index.draw_contact_sheet(hits).save(temporary_path, get_sheet_format(arguments.sheet))
        for line in (json.dumps(asdict(hit)) for hit in hits) if arguments.json else _format_table(hits):
            print(line)
        is_empty = not hits
    if is_empty:
        print_diagnostic(f"No object scores {arguments.confidence} or more. A lower --confidence may find some.")
    return 0


def _validate_arguments(arguments: Namespace) -> None:
    """Reject invalid combinations before the model loads."""
    if arguments.count and (arguments.like or arguments.sheet or arguments.max_per_file is not None):
        raise ValueError("--count cannot be combined with --like, --sheet or --max-per-file.")
    if not arguments.count and (arguments.names is None) == (arguments.like is None):
        raise ValueError("Pass either a class name, --like IMAGE or --count.")
    if arguments.box and not arguments.like:
        raise ValueError("--box needs --like.")
    if arguments.sheet:
        get_sheet_format(arguments.sheet)
        if not arguments.overwrite:
            require_new_path(arguments.sheet, "Pass another path, or --overwrite.")


def _format_table(hits: Sequence["Hit"]) -> list[str]:
    names = [escape_control_characters(hit.class_name) for hit in hits]
    width = max(map(len, [*names, "class"]))
    lines = [
        f"rank  {'class':<{width}}  confidence" + "".join(f"{key:>7}" for key in ("x1", "y1", "x2", "y2")) + "  file"
    ]
    for rank, (name, hit) in enumerate(zip(names, hits, strict=True), start=1):
        box = "".join(f"{value:>7.0f}" for value in hit.xyxy)
        frame_text = "" if hit.frame is None else f", frame {hit.frame} at {hit.time:.2f} s"
        location = escape_control_characters(hit.source) + frame_text
        lines.append(f"{rank:>4}  {name:<{width}}  {hit.confidence:>10.2f}{box}  {location}")
    return lines if hits else []


def _parse_box(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected four comma-separated numbers, got {text!r}") from None

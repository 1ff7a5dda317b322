"""The ``rfcn3000 evaluate`` subcommand."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from rfcn3000.cli.options import add_detection_options, load_detector, print_diagnostic

if TYPE_CHECKING:
    from rfcn3000.evaluation import Metrics

HELP = "measure average precision on an annotated dataset"


def add_arguments(parser: ArgumentParser) -> None:
    add_detection_options(parser)
    parser.add_argument("data", help="a dataset's root directory, or its JSON or YAML file")
    parser.add_argument(
        "--split",
        help="such as test, or train to score the training images (default: validation, else test, else all)",
    )
    parser.add_argument("--results", type=Path, metavar="FILE", help="write COCO results, with the dataset's ids")
    parser.add_argument("--plots", type=Path, metavar="DIRECTORY", help="write precision-recall and confusion plots")


def run(arguments: Namespace) -> int:
    from rfcn3000.outputs.images import save_image
    from rfcn3000.outputs.output_paths import UniquePathAllocator, prepare_output_path
    from rfcn3000.vocabulary.lookup import normalize_class_name

    # Invalid output paths must fail before the evaluation starts.
    results_path = arguments.results and prepare_output_path(arguments.results)
    plot_paths = arguments.plots and UniquePathAllocator(arguments.plots)
    options = {name: getattr(arguments, name) for name in ("split", "image_size", "accurate", "tile_size")}
    detector, classes = load_detector(arguments), arguments.classes
    if list(map(normalize_class_name, classes or ())) == ["objects"]:
        detector.set_classes(classes)
        classes = None
    metrics = detector.evaluate(arguments.data, classes=classes, **options)
    if arguments.json:
        print(json.dumps(metrics.to_dict() | {"split": metrics.split, "image_paths": metrics.image_paths}))
    else:
        print(_format_metrics(metrics))
    if results_path:
        metrics.save_results(results_path)
    if plot_paths:
        for name, plot in (("precision-recall", metrics.plot_precision_recall), ("confusion", metrics.plot_confusion)):
            save_image(plot(), path := plot_paths.allocate_path(name, ".png"))
            print_diagnostic(f"Wrote {path}")
    return 0


def _format_ap(ap: float | None) -> str:
    return "-" if ap is None else f"{ap:.3f}"


def _format_metrics(metrics: "Metrics") -> str:
    class_lines = [f"{ap:6.3f} {metrics.per_class_ap50[name]:6.3f}  {name}" for name, ap in metrics.per_class.items()]
    size_fields = [f"{size} {_format_ap(ap)}" for size, ap in metrics.ap_by_size.items()]
    image_line = f"Images: {metrics.image_count:,} of the split {metrics.split!r}"
    if metrics.excluded_image_count:
        image_line += f", without {metrics.excluded_image_count:,} that the model was trained on"
    summary_lines = [
        image_line,
        f"VOC mAP {metrics.voc_map:.3f}, VOC2007 11-point mAP {metrics.voc07_map:.3f}",
        f"AP by size: {', '.join(size_fields)}",
        f"AP {metrics.ap:.3f}  AP50 {metrics.ap50:.3f}  AP75 {metrics.ap75:.3f}",
    ]
    if any(ap is not None for ap in metrics.ap_by_frequency.values()):
        summary_lines[-1] += "".join(f"  AP{name[0]} {_format_ap(ap)}" for name, ap in metrics.ap_by_frequency.items())
    return "\n".join(["    AP   AP50  class", *class_lines, "", *summary_lines])

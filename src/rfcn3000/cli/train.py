"""rfcn3000 train"""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields

import rfcn3000
from rfcn3000.cli.options import add_classes_option, add_model_options, load_detector

HELP = "fine-tune on the classes of a labeled dataset"


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Settings without a default follow from the data and the device."
    parser.add_argument("data", help="a COCO, VOC or YOLO dataset's root, or its JSON or YAML file")
    parser.add_argument(
        "-o", "--output", metavar="DIRECTORY", help="the run directory (default: a new one under runs/)"
    )
    parser.add_argument("--resume", action="store_true", help="resume the run in that directory, or the last run")
    parser.add_argument("--validation-data", metavar="PATH", help="validate on this dataset instead")
    add_model_options(parser)
    add_classes_option(parser, "the classes to keep; NEW=OLD+OLD merges (default: all)")
    parser.add_argument(
        "--superclasses", type=_parse_count_or_path, metavar="K|FILE", help="a number of groups, or a map"
    )
    parser.add_argument("--epochs", type=int, metavar="N")
    parser.add_argument("--image-size", type=int, metavar="PIXELS", help="the long side")
    parser.add_argument("--batch-size", type=int, metavar="N", help="images per step, over all processes")
    parser.add_argument("--rate", type=float, help="the peak learning rate")
    parser.add_argument("--train-backbone", action=BooleanOptionalAction, help="slower, and more accurate")
    parser.add_argument("--ohem", action=BooleanOptionalAction, help="train on the hardest RoIs")
    parser.add_argument("--mirror", action=BooleanOptionalAction, help="flip images horizontally in every other epoch")
    parser.add_argument("--mosaic", type=float, metavar="P", help="the probability of tiling four images (default: 0)")
    parser.add_argument("--copy-paste", type=float, metavar="P", help="the probability of pasting objects (default: 0)")
    parser.add_argument("--scale-jitter", type=float, metavar="FACTOR", help="the maximum rescaling (default: 1.3)")
    parser.add_argument(
        "--early-stopping-epochs", type=int, metavar="N", help="stop after N epochs without improvement"
    )
    parser.add_argument("--tensorboard", metavar="DIRECTORY", help="write TensorBoard logs there")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    papers = parser.add_argument_group("the papers' detectors")
    papers.add_argument("--preset", choices=["rfcn3000", "rfcn"], help="start from untrained heads, not from --model")
    papers.add_argument("--resnet", metavar="NAME", help="timm's name for the backbone (default: resnet50)")
    papers.add_argument("--deformable", action="store_true", help="deformable convolutions in conv5")
    papers.add_argument("--recipe", choices=["quick", "joint", "four-step"], help="default: quick")


def run(arguments: Namespace) -> int:
    from rfcn3000.training import distributed
    from rfcn3000.training.config import TrainingOverrides

    if arguments.preset and arguments.model:
        raise ValueError("Pass --model or --preset, not both.")
    if arguments.preset:
        detector = rfcn3000.Detector.from_preset(
            arguments.preset,
            ["object"],  # Training replaces it with the data's classes.
            resnet=arguments.resnet or "resnet50",
            deformable=arguments.deformable,
            device=arguments.device,
            backbone=arguments.backbone,
            precision=arguments.precision,
        )
    elif arguments.resnet or arguments.deformable:
        raise ValueError("--resnet and --deformable need --preset.")
    else:
        detector = load_detector(arguments)
    result = detector.train(
        arguments.data,
        arguments.output,
        classes=arguments.classes and _parse_class_selection(arguments.classes),
        superclasses=arguments.superclasses,
        resume=arguments.resume,
        validation_data=arguments.validation_data,
        callbacks=[rfcn3000.TensorBoardLogger(arguments.tensorboard)] if arguments.tensorboard else [],
        **{option.name: getattr(arguments, option.name) for option in fields(TrainingOverrides)},
    )
    if distributed.get_rank() == 0:
        scores = "" if result.ap is None else f"  AP {result.ap:.3f}  AP50 {result.ap50:.3f}"
        print(f"{result.folder}{scores}")
    return 0


def _parse_count_or_path(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _parse_class_selection(entries: list[str]) -> dict[str, list[str]]:
    selection: dict[str, list[str]] = {}
    for entry in entries:
        new, separator, old = (part.strip() for part in entry.partition("="))
        selection.setdefault(new, []).extend([name.strip() for name in old.split("+")] if separator else [new])
    return selection

"""A run's reports: its history as a table and as curves, and detections on sample images."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from rfcn3000.training.state import METRIC_TITLES, MetricValues
from rfcn3000.utils.file_io import write_atomically

_TILE_SIZE, _COLUMN_COUNT = 480, 3


def write_history(history: list[MetricValues], path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*dict.fromkeys([*history[0], *METRIC_TITLES])])
        writer.writeheader()
        writer.writerows({name: round(value, 5) for name, value in row.items()} for row in history)


def draw_curves(history: list[MetricValues], path: Path) -> None:
    from matplotlib.figure import Figure  # Slow to import, and inference never needs it.

    figure = Figure((10, 3.6), layout="constrained")
    loss_axes, metric_axes = figure.subplots(1, 2, sharex=True)
    for name in (name for name in history[0] if name not in ("step", *METRIC_TITLES)):
        loss_axes.plot([row["step"] for row in history], [row[name] for row in history], label=name)
    for name, title in METRIC_TITLES.items():
        rows = [row for row in history if name in row]
        metric_axes.plot([row["step"] for row in rows], [row[name] for row in rows], "o-", label=title)
    for axes, title, upper_limit in ((loss_axes, "Training losses", None), (metric_axes, "Validation", 1)):
        axes.set(title=title, xlabel="step", xlim=0, ylim=(0, upper_limit))
        axes.grid(alpha=0.3)
        axes.legend()
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png")


def draw_samples(images: Sequence[Image.Image], path: Path) -> None:
    column_count, row_count = min(_COLUMN_COUNT, len(images)), math.ceil(len(images) / _COLUMN_COUNT)
    grid = Image.new("RGB", (_TILE_SIZE * column_count, _TILE_SIZE * row_count), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, _COLUMN_COUNT)
        tile = ImageOps.pad(image, (_TILE_SIZE - 4, _TILE_SIZE - 4), color="white")
        grid.paste(tile, (_TILE_SIZE * column, _TILE_SIZE * row))
    with write_atomically(path) as temporary_path:
        grid.save(temporary_path, "JPEG", quality=90)

"""Plot precision-recall curves and confusion matrices, for any number of classes."""

import io
from collections import Counter
from collections.abc import Iterable

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text
from PIL import Image, ImageFont

from rfcn3000.drawing import split_font_runs
from rfcn3000.evaluation.coco_ap import RECALL_THRESHOLDS

ConfusionCounts = Counter[tuple[str | None, str | None]]

_MAX_LEGEND_CURVES, _MAX_MATRIX_CLASSES, _MAX_NAME_LENGTH = 10, 24, 32


def create_precision_recall_figure(curves: dict[str, np.ndarray], selected_classes: list[str]) -> Figure:
    """Plot each class's precision-recall curve and their mean.

    Args:
        curves: Each class's precision at ``RECALL_THRESHOLDS``, most frequent class first.
        selected_classes: The classes in the legend; the others are gray. If empty, the 10 most frequent.

    Returns:
        The figure.
    """
    legend_classes = sorted(
        selected_classes or list(curves)[:_MAX_LEGEND_CURVES], key=lambda name: -curves[name].mean()
    )
    figure = Figure((9, 5.2), layout="constrained")
    axes = figure.subplots()
    if other_curves := [
        np.column_stack([RECALL_THRESHOLDS, curves[name]]) for name in curves if name not in legend_classes
    ]:
        alpha = float(np.clip(10 / len(other_curves), 0.04, 0.4))
        axes.add_collection(LineCollection(other_curves, colors="gray", linewidths=0.7, alpha=alpha))
    mean = np.mean(list(curves.values()), axis=0)
    lines = axes.plot(RECALL_THRESHOLDS, mean, "black", linewidth=3, zorder=3)
    lines += [axes.plot(RECALL_THRESHOLDS, curves[name], linewidth=1.5)[0] for name in legend_classes]
    captions = [f"{mean.mean():.3f}  mean of {len(curves):,}"]
    captions += [f"{curves[name].mean():.3f}  {_truncate_name(name)}" for name in legend_classes]
    title = "AP50" if selected_classes or not other_curves else f"AP50 of the {len(legend_classes)} most frequent"
    _configure_literal_text(
        figure.legend(lines, captions, loc="outside right upper", title=title, alignment="left").get_texts()
    )
    axes.set(title="Precision and recall at IoU 0.5", xlabel="recall", ylabel="precision", xlim=(0, 1))
    axes.set_ylim(-0.01, 1.01)
    axes.grid(alpha=0.3)
    return figure


def create_confusion_figure(
    counts: ConfusionCounts, classes: list[str], selected_classes: list[str], confidence: float
) -> Figure:
    """Plot a confusion matrix with ground-truth classes as rows and predicted classes as columns.

    Args:
        counts: Box counts by (ground-truth class, predicted class). None is the background.
        classes: All class names, in display order.
        selected_classes: The classes with their own row; the others share one. If empty, the 24 most confused.
        confidence: The score threshold of ``counts``, for the title.

    Returns:
        The figure.
    """
    counted_classes = {name for pair in counts for name in pair}
    classes = [name for name in classes if name in counted_classes]
    displayed = selected_classes or (classes if len(classes) <= _MAX_MATRIX_CLASSES else _select_most_confused(counts))
    other_count = len(set(classes).difference(displayed))
    captions = [
        *map(_truncate_name, displayed),
        *([f"({other_count:,} other{'s' * (other_count > 1)})"] if other_count else []),
        "(background)",
    ]
    index_by_name = {name: index for index, name in enumerate(displayed)} | {None: len(captions) - 1}
    matrix = np.zeros((len(captions), len(captions)), int)
    for (actual, predicted), count in counts.items():
        matrix[index_by_name.get(actual, len(displayed)), index_by_name.get(predicted, len(displayed))] += count
    row_fractions = matrix / matrix.sum(axis=1, keepdims=True).clip(1)

    cell_inches = 0.1 + 0.075 * max(3, len(str(matrix.max())))
    side_inches = max(4, cell_inches * len(captions)) + 0.075 * max(map(len, captions))
    figure = Figure((side_inches + 1.6, side_inches + 0.8), layout="compressed")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1), label="fraction of the row", aspect=40)
    for row, column in np.argwhere(matrix).tolist():
        color = "white" if row_fractions[row, column] > 0.55 else "black"
        axes.text(column, row, str(matrix[row, column]), color=color, ha="center", va="center", size=9)
    axes.set_xticks(range(len(captions)), captions, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(captions)), captions)
    _configure_literal_text(axes.get_xticklabels() + axes.get_yticklabels())
    subtitle = f"\nThe {len(displayed)} most confused classes" if other_count and not selected_classes else ""
    axes.set(
        title=f"Boxes at confidence {confidence:g} and IoU 0.5{subtitle}", xlabel="predicted", ylabel="ground truth"
    )
    return figure


def render_figure(figure: Figure) -> Image.Image:
    """Rasterize a figure.

    Args:
        figure: Matplotlib figure.

    Returns:
        An RGB image.
    """
    figure.savefig(file := io.BytesIO(), format="png", dpi=120, bbox_inches="tight")
    return Image.open(file).convert("RGB")


def _select_most_confused(counts: ConfusionCounts) -> list[str]:
    """Order by confusions between classes, keeping pairs adjacent, then by background errors, then by matches."""
    pairs = sorted(counts, key=lambda pair: (pair[0] == pair[1], None in pair, -counts[pair]))
    return list(dict.fromkeys(name for pair in pairs for name in pair if name is not None))[:_MAX_MATRIX_CLASSES]


def _truncate_name(name: str) -> str:
    """Elide the middle, because the end may distinguish two names."""
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 12]}…{name[-11:]}"


def _configure_literal_text(texts: Iterable[Text]) -> None:
    """Disable math parsing, and add fallback fonts for non-ASCII text."""
    for text in texts:
        fonts = [run.font for run in split_font_runs(text.get_text(), 10) if not run.text.isascii()]
        families = [_register_font(font) for font in fonts if isinstance(font, ImageFont.FreeTypeFont)]
        text.set(parse_math=False, usetex=False, fontfamily=[*text.get_fontfamily(), *families])


def _register_font(font: ImageFont.FreeTypeFont) -> str:
    family = str(font.getname()[0])
    if family not in fontManager.get_font_names():  # matplotlib's font cache may be stale.
        fontManager.addfont(str(font.path))
    return family

"""Splitting of a large image into overlapping tiles, and merging of the detections from tiles or scales.

An object no larger than the overlap lies entirely in some tile. For larger objects, the image is halved and tiled again
until one tile holds it. The halved images have a third of the pixels in total, so the work is linear in the pixels.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image

from rfcn3000.model.boxes import compute_intersection_areas, compute_iou
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.postprocess import DUPLICATE_IOU, Predictions, compute_overlap_mask
from rfcn3000.utils.geometry import Size

_MIN_OVERLAP_FRACTION = 0.25
_MARGIN_FRACTION = 0.02  # Of a tile's side. The box of a truncated object may end slightly before the tile's edge.


class Tile(NamedTuple):
    image: Image.Image
    full_size: Size  # The size of ``image``, unless that was decoded reduced.
    window: torch.Tensor  # [4], in the pixels of the whole image
    interior: torch.Tensor  # [4], in the same pixels. A box that extends beyond this may be truncated.

    def map_to_image(self, predictions: Predictions) -> Predictions:
        """Map detections from ``full_size`` to the whole image, and drop those that the tile truncates.

        They are dropped only after NMS, so that they have suppressed the boxes on their own parts.
        """
        offset, extent = self.window[:2], self.window[2:] - self.window[:2]
        boxes = predictions.rescale(torch.tensor(self.full_size), extent).boxes + offset.tile(2)
        is_inside = ((boxes[:, :2] >= self.interior[:2]) & (boxes[:, 2:] <= self.interior[2:])).all(1)
        return predictions._replace(boxes=boxes).select(is_inside)


def create_full_image_tile(image: Image.Image, full_size: Size) -> Tile:
    return Tile(image, full_size, torch.tensor([0.0, 0, *full_size]), torch.tensor([-1, -1, 1, 1]) * math.inf)


def generate_tiles(image: Image.Image, tile_size: int) -> Iterator[Tile]:
    """Yield the tiles of each pyramid level, finest first. There are none if the image fits in one tile."""
    level, downscale, bounds = image, 1, torch.tensor(image.size * 2)
    while max(level.size) > tile_size:
        width, height = (min(tile_size, length) for length in level.size)
        for top in _compute_offsets(level.height, tile_size):
            for left in _compute_offsets(level.width, tile_size):
                box = (left, top, left + width, top + height)
                window = (downscale * torch.tensor(box)).minimum(bounds).float()
                is_inner_edge = torch.cat([window[:2] > 0, window[2:] < bounds[2:]])
                margins = torch.where(is_inner_edge, _MARGIN_FRACTION * tile_size * downscale, -math.inf)
                yield Tile(level.crop(box), (width, height), window, window + margins * torch.tensor([1, 1, -1, -1]))
        level, downscale = level.reduce(2), 2 * downscale


def merge_predictions(
    parts: Sequence[Predictions], windows: torch.Tensor, scorer: ClassScorer, iou_threshold: float, nested_iou: float
) -> Predictions:
    """Run greedy NMS across T tiles or scales, whose boxes lie inside ``windows`` [T, 4].

    Only parts whose windows intersect are compared, and the suppression matrix is a sparse list of pairs. A dense one
    would take memory quadratic in the image area.
    """
    merged = Predictions(*map(torch.cat, zip(*parts, strict=True)))
    order = merged.scores.argsort(descending=True, stable=True)
    merged, part_ranks = merged.select(order), order.argsort().split([len(part.boxes) for part in parts])
    pairs = [torch.zeros(0, 2, dtype=torch.long)]
    for index, ranks in enumerate(part_ranks):
        intersects = compute_intersection_areas(windows[index, None], windows[index + 1 :])[0] > 0
        others = torch.cat(
            [ranks[:0], *(part_ranks[index + 1 + later] for later in intersects.nonzero()[:, 0].tolist())]
        )
        first, second = merged.boxes[ranks], merged.boxes[others]
        is_related = scorer.compute_relation_mask(merged.labels[ranks], merged.labels[others])
        is_related |= compute_iou(first, second) > DUPLICATE_IOU
        rows, columns = (is_related & compute_overlap_mask(first, second, iou_threshold, nested_iou)).nonzero().T
        pairs.append(torch.stack([ranks[rows], others[columns]], dim=1))
    keep = [True] * len(order)
    for higher, lower in sorted(torch.cat(pairs).sort(1).values.tolist()):
        keep[lower] &= not keep[higher]
    return merged.select(torch.tensor(keep, dtype=torch.bool))


def _compute_offsets(length: int, tile_size: int) -> list[int]:
    """Space the tiles evenly, so that the last ends at the image's edge."""
    remainder = max(0, length - tile_size)
    step_count = math.ceil(remainder / (tile_size * (1 - _MIN_OVERLAP_FRACTION)))
    return [remainder * step // max(step_count, 1) for step in range(step_count + 1)]

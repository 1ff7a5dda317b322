"""Selection of the best stored objects, with the NMS that ``predict`` applies within each image."""

from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import numpy as np
import torch

from rfcn3000.config import ModelConfig
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.postprocess import PRECEDENCE_SCORE, Predictions, compute_nms_mask, merge_head_predictions
from rfcn3000.model.rfcn import RFCN
from rfcn3000.object_index.queries import Query, create_class_query
from rfcn3000.object_index.storage import Columns, IndexFile

_FIRST_CANDIDATE_COUNT, _GROWTH_FACTOR = 256, 4
_MAX_PAIR_COUNT = 2**17  # Box pairs in one batch of NMS.


class ScoredObjects(NamedTuple):
    rows: np.ndarray  # [N], in the objects table
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N]

    def select(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(values[index] for values in self))


def select_detections(
    model: RFCN,
    scorer: ClassScorer,
    index: IndexFile,
    min_score: float,
    limit: int | None = None,
    max_per_file: int | None = None,
) -> ScoredObjects:
    """Do for stored objects what ``RFCN.label_regions`` does. ``select_top_objects`` describes the arguments."""
    has_one_head, parts = len(scorer.head_indices) == 1, []
    for head_index, own_scorer in zip(scorer.head_indices, [*scorer.retained_scorers, scorer], strict=False):
        query = create_class_query(model, head_index, cast(ClassScorer, own_scorer), index.objects)
        config = model.config.head_configs[head_index]
        if has_one_head:
            return select_top_objects(query, index, config, min_score, limit, max_per_file)
        parts.append(select_top_objects(query, index, config, min(min_score, PRECEDENCE_SCORE)))
    merged = _merge_heads(parts, index.objects)
    return _limit_per_file(merged.select(merged.scores >= min_score), index, max_per_file).select(slice(limit))


def select_top_objects(
    query: Query,
    index: IndexFile,
    config: ModelConfig,
    min_score: float,
    limit: int | None = None,
    max_per_file: int | None = None,
) -> ScoredObjects:
    """Score candidates by descending upper bound, until no other can be among the best. The result is exact.

    Args:
        query: Scores the objects of ``index``.
        index: The tables.
        config: Has the NMS thresholds.
        min_score: The minimum score.
        limit: The maximum number of objects, or None for no limit.
        max_per_file: The same for each file.

    Returns:
        The objects, by descending score, then by row.
    """
    upper_bounds = query.compute_upper_bounds(min_score)
    rows = np.flatnonzero(upper_bounds >= min_score)
    candidates = ScoredObjects(rows, upper_bounds[rows], np.full(len(rows), -1))  # A label of -1 marks a bound.
    top_count = batch_size = len(rows) if limit is None else max(_FIRST_CANDIDATE_COUNT, 2 * limit)
    while True:
        top = candidates.select(_find_largest(candidates.scores, top_count))
        if (top.labels < 0).any():
            unscored = np.flatnonzero(candidates.labels < 0)
            batch = unscored[_find_largest(candidates.scores[unscored], batch_size)]
            candidates.scores[batch], candidates.labels[batch] = query.compute_scores(rows[batch])
            batch_size *= _GROWTH_FACTOR
            continue
        # No other candidate can outrank or suppress these.
        valid = top.select((top.scores >= min_score) & (top.scores > 0))
        kept = _apply_nms(valid.select((-valid.scores).argsort(kind="stable")), index.objects, config, query.scorer)
        kept = _limit_per_file(kept, index, max_per_file)
        if top_count >= len(rows) or len(valid.rows) < len(top.rows) or len(kept.rows) >= (limit or 0):
            return kept.select(slice(limit))
        top_count *= _GROWTH_FACTOR


def _find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the ascending indices of the ``count`` largest values [N], and of any that equal the smallest of them."""
    cutoff = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    return np.flatnonzero(~(values < cutoff))


def _apply_nms(
    scored: ScoredObjects, objects: Columns, config: ModelConfig, scorer: ClassScorer | None
) -> ScoredObjects:
    """Run NMS in each image on objects sorted by descending score. Without ``scorer``, it ignores their labels."""
    order, starts, counts = _group_by_key(objects["image_index"][scored.rows])
    keep = np.ones(len(order), bool)
    for count in np.unique(counts[counts > 1]).tolist():  # Images with equal counts form a batch without padding.
        indices = torch.from_numpy(order[starts[counts == count, None] + np.arange(count)])
        for batch in map(torch.Tensor.numpy, indices.split(max(1, _MAX_PAIR_COUNT // count**2))):
            is_related = torch.tensor(True)
            if scorer is not None:
                labels = torch.as_tensor(scored.labels[batch], device=scorer.depths.device)
                is_related = scorer.compute_relation_mask(labels).cpu()
            boxes = torch.from_numpy(objects["xyxy"][scored.rows[batch]])
            keep[batch] = compute_nms_mask(boxes, is_related, config).numpy()
    return scored.select(keep)


def _merge_heads(parts: Sequence[ScoredObjects], objects: Columns) -> ScoredObjects:
    """Run ``merge_head_predictions`` on each image. Returns the objects by descending score."""
    joined = ScoredObjects(*map(np.concatenate, zip(*parts, strict=True)))
    if sum(len(part.rows) > 0 for part in parts) > 1:
        image_ids, images = np.unique(objects["image_index"][joined.rows], return_inverse=True)
        tables = []  # For each part, [images, most objects] indices into joined, padded with -1.
        for indices in np.split(np.arange(len(images)), np.cumsum([len(part.rows) for part in parts])[:-1]):
            ranks = _rank_within_key(images[indices])
            tables.append(np.full((len(image_ids), ranks.max(initial=0) + 1), -1))
            tables[-1][images[indices], ranks] = indices
        boxes, scores = torch.from_numpy(objects["xyxy"][joined.rows]), torch.from_numpy(joined.scores)
        batch_size = max(1, _MAX_PAIR_COUNT // max(table.shape[1] for table in tables) ** 2)
        kept = []
        for batch in zip(*(torch.from_numpy(table).split(batch_size) for table in tables), strict=True):
            # The indices take the place of the labels, and of every field that the merge only reorders.
            padded = [Predictions(boxes[own], scores[own] * (own >= 0), own, own, own, own, own) for own in batch]
            merged = merge_head_predictions(padded, None)
            kept.append(merged.labels[merged.scores > 0])
        joined = joined.select(torch.cat(kept).numpy())
    return joined.select(np.lexsort((joined.rows, -joined.scores)))


def _limit_per_file(scored: ScoredObjects, index: IndexFile, max_count: int | None) -> ScoredObjects:
    if max_count is None:
        return scored
    file_indices = index.images["file_index"][index.objects["image_index"][scored.rows]]
    return scored.select(_rank_within_key(file_indices) < max_count)


def _rank_within_key(keys: np.ndarray) -> np.ndarray:
    """Return, for each of keys [N], the number of equal ones before it."""
    order, starts, counts = _group_by_key(keys)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - starts.repeat(counts)
    return ranks


def _group_by_key(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the stable sort order [N] of keys [N], and each group's start and length in it."""
    counts = np.unique(keys, return_counts=True)[1]
    return keys.argsort(kind="stable"), counts.cumsum() - counts, counts

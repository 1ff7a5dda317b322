"""Scores of stored objects, for class names and for an example's embedding."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.fine_grained import normalize_embeddings
from rfcn3000.model.heads import DetectionHeads
from rfcn3000.model.rfcn import RFCN
from rfcn3000.object_index.storage import Columns, release_pages

_CHUNK_SIZE = 4096  # Rows that are scored at once.
_CONVERSION_SIZE = 256  # Embeddings whose float32 copy stays in the CPU's cache.
_BLOCK_SIZE = 2**18  # Rows whose pages are resident at once.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2e-3, 1e-7  # These exceed the rounding of top_probabilities to float16.


class ClassQuery:
    """Computes ``ClassScorer``'s probabilities from only the classifier outputs that its classes sum.

    The stored normalizers stand for all other outputs. That is what makes a query cheaper than the classifier.
    """

    def __init__(self, heads: DetectionHeads, scorer: ClassScorer, objects: Columns, objectness: np.ndarray) -> None:
        self.scorer, self._objects, self._objectness, self._device = scorer, objects, objectness, scorer.depths.device
        branch, (output_mask, oov_mask) = heads.fine_grained, (mask.cpu() for mask in scorer.output_masks)
        class_count = branch.classifier.out_features
        class_mask, few_shot_mask = output_mask[:, :class_count], output_mask[:, class_count:]
        self._is_summed = class_mask.any(0)  # [C]
        self._weight, self._bias, self._superclass_of = (
            values.cpu()[self._is_summed]
            for values in (branch.classifier.weight, branch.classifier.bias, branch.superclass_of)
        )
        self._oov_weight, self._oov_bias = (v.cpu() for v in scorer.oov_head.get_class_weights(branch.classifier))
        self._few_shot_head = heads.added if few_shot_mask.any() else None
        self._class_sums, self._few_shot_sums, self._oov_sums = (
            mask.float().to_sparse() for mask in (class_mask[:, self._is_summed], few_shot_mask, oov_mask)
        )

    def compute_scores(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the confidence [N] and the label [N] that ``predict`` gives ascending rows [N], before NMS."""
        scores, labels = np.empty(len(rows), np.float32), np.empty(len(rows), np.int64)
        for chunk in _generate_chunks(self._objects, rows):
            logits = self._compute_logits(rows[chunk], self._weight, self._bias)
            logits += self._read_column("log_offsets", rows[chunk])[:, self._superclass_of]
            probabilities = self._add_other_classes((self._class_sums @ logits.exp_().T).T, rows[chunk])
            chunk_labels, label_probabilities = self.scorer.select_labels(probabilities.to(self._device))
            scores[chunk], labels[chunk] = label_probabilities.cpu().numpy(), chunk_labels.cpu().numpy()
        return scores * self._objectness[rows], labels

    def compute_upper_bounds(self, min_score: float) -> np.ndarray:
        """Bound each object's confidence [N] by its objectness, or above ``min_score`` by its top-k probabilities."""
        objectness, is_summed = self._objectness, self._is_summed.float()
        rows, bounds = np.flatnonzero(objectness >= min_score), objectness.copy()
        for chunk in _generate_chunks(self._objects, rows):
            top_probabilities = self._read_column("top_probabilities", rows[chunk]).float()
            top_classes = self._read_column("top_classes", rows[chunk])
            is_top_summed = is_summed.index_select(0, top_classes.flatten()).view_as(top_classes)
            # Each other class has at most the k-th probability, and together they have at most the remainder.
            others = len(self._bias) * (top_probabilities[:, -1] + _ABSOLUTE_TOLERANCE)
            others = others.minimum(1 + _RELATIVE_TOLERANCE - top_probabilities.sum(1))
            total = (is_top_summed * top_probabilities).sum(1) + others
            total = self._add_other_classes(total[:, None], rows[chunk]).amax(1) * (1 + _RELATIVE_TOLERANCE)
            bounds[rows[chunk]] *= total.numpy()
        return bounds

    def _add_other_classes(self, probabilities: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """Add the few-shot and out-of-vocabulary outputs to the classifier's sums [N, L], or to their bound [N, 1]."""
        if self._few_shot_head is not None:
            quantized, scale, log_normalizer = (
                self._read_column(name, rows).to(self._device) for name in ("embedding", "scale", "log_normalizer")
            )
            outputs = self._few_shot_head.compute_probabilities(quantized * scale[:, None], log_normalizer[:, None])
            probabilities = probabilities + (self._few_shot_sums @ outputs.cpu().T).T
        if len(self._oov_bias):
            log_odds = self._compute_logits(rows, self._oov_weight, self._oov_bias)
            log_odds -= self._read_column("log_normalizer", rows)[:, None]
            odds = (self._oov_sums @ log_odds.clamp_(max=30).exp_().T).T
            probabilities = (probabilities + odds) / (1 + odds)
        return probabilities.clamp(max=1)

    def _compute_logits(self, rows: np.ndarray, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        parts = self._read_column("embedding", rows).split(_CONVERSION_SIZE)
        products = torch.cat([F.linear(part.float(), weight) for part in parts])
        return torch.addcmul(bias, products, self._read_column("scale", rows)[:, None])

    def _read_column(self, name: str, rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self._objects[name].take(rows, axis=0))


class PrecomputedQuery(NamedTuple):
    """A query that has the score [N] of every object, and their stored labels [N]."""

    scorer: ClassScorer | None
    scores: np.ndarray
    labels: np.ndarray

    def compute_upper_bounds(self, min_score: float) -> np.ndarray:
        return self.scores

    def compute_scores(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.scores[rows], self.labels[rows]


type Query = ClassQuery | PrecomputedQuery


def create_class_query(model: RFCN, head_index: int, scorer: ClassScorer, objects: Columns) -> Query:
    """Score the objects of one set of heads as ``predict`` does. Those of other heads get a negative bound."""
    objectness = np.where(objects["head_index"] == head_index, objects["objectness"], np.float32(-1))
    if scorer.entries != list(model.config.head_configs[head_index].classes.items()):
        return ClassQuery(model.all_heads[head_index], scorer, objects, objectness)
    return PrecomputedQuery(scorer, objectness * objects["label_probability"], objects["label"])


def create_example_query(embeddings: torch.Tensor, objects: Columns) -> Query:
    """Score objects by the correlation of their embeddings with an example's [sets of heads, E]."""
    directions, stored = normalize_embeddings(embeddings).cpu(), objects["embedding"]
    products, buffer = torch.empty(len(directions), len(stored)), torch.empty(_CONVERSION_SIZE, stored.shape[1])
    for chunk in _generate_chunks(objects, rows := np.arange(len(stored)), len(buffer)):
        values = buffer[: len(stored[chunk])]
        np.copyto(values.numpy(), stored[chunk])
        for index, direction in enumerate(directions):  # Each has zero mean, so values need no centering.
            torch.mv(values, direction, out=products[index, chunk])
    scores = products.numpy()[objects["head_index"], rows] / np.maximum(objects["norm"], 1e-6)
    return PrecomputedQuery(None, scores.clip(max=1), objects["label"])


def _generate_chunks(objects: Columns, rows: np.ndarray, chunk_size: int = _CHUNK_SIZE) -> Iterator[slice]:
    """Split ascending rows [N] into slices, and release the file's pages after each block of the table."""
    block_starts = np.arange(0, len(objects["embedding"]) + _BLOCK_SIZE, _BLOCK_SIZE)
    for first, last in pairwise(np.unique(rows.searchsorted(block_starts)).tolist()):
        yield from (slice(start, min(start + chunk_size, last)) for start in range(first, last, chunk_size))
        release_pages(objects)

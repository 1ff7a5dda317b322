"""From classifier outputs to the scores of the active classes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, compress
from typing import Literal

import torch
from torch import nn
from torch.nn import functional as F

from rfcn3000.config import ModelConfig, get_custom_class_id
from rfcn3000.model.backbone import Backbone
from rfcn3000.utils.terminal import emit_warning
from rfcn3000.vocabulary.lookup import ClassEntry
from rfcn3000.vocabulary.table import ANY_OBJECT, PERSON, get_hypernyms, get_hyponyms

_FEW_SHOT_DEPTH = 100  # Deeper than any WordNet class.


class _SegmentReduce(nn.Module):
    """Reduces [..., columns] to [..., L] over a list of columns for each class, in time linear in their total."""

    columns: torch.Tensor
    offsets: torch.Tensor

    def __init__(self, segments: Sequence[Sequence[int]], mode: Literal["sum", "max"] = "sum") -> None:
        super().__init__()
        self.mode = mode
        columns = torch.tensor([column for segment in segments for column in segment], dtype=torch.long)
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("offsets", torch.tensor([0, *accumulate(map(len, segments))][:-1]), persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        reduced = F.embedding_bag(self.columns, values.flatten(0, -2).T.contiguous(), self.offsets, mode=self.mode)
        return reduced.T.unflatten(0, values.shape[:-1])

    def build_mask(self, column_count: int) -> torch.Tensor:
        """Return the segments as a boolean matrix [L, column_count]."""
        mask = self.columns.new_zeros(len(self.offsets), column_count, dtype=torch.bool)
        lengths = F.pad(self.offsets, (0, 1), value=len(self.columns)).diff()
        mask[torch.repeat_interleave(lengths), self.columns] = True
        return mask


class OutOfVocabularyHead(nn.Module):
    """Logits for classes that only the backbone's classifier has.

    Each is offset by as much as training changed the logit of its nearest hypernym in the model's classifier.
    """

    weight: torch.Tensor
    bias: torch.Tensor
    hypernym_indices: torch.Tensor  # [X], -1 for a class that has no hypernym in the classifier

    def __init__(self, class_ids: Sequence[str], config: ModelConfig, backbone: Backbone) -> None:
        super().__init__()
        index_of = {key: index for index, key in enumerate(config.classes.values()) if key != PERSON}
        hypernyms = [next((other for other in get_hypernyms(key) if other in index_of), "") for key in class_ids]
        with torch.no_grad():
            weight, bias = backbone.get_class_weights(class_ids)
            hypernym_weight, hypernym_bias = backbone.get_class_weights(hypernyms)
        indices = torch.tensor([index_of.get(key, -1) for key in hypernyms], dtype=torch.long, device=bias.device)
        self.register_buffer("weight", weight.sub_(hypernym_weight), persistent=False)
        self.register_buffer("bias", bias - hypernym_bias, persistent=False)
        self.register_buffer("hypernym_indices", indices, persistent=False)

    def forward(self, embeddings: torch.Tensor, class_logits: torch.Tensor) -> torch.Tensor:
        """Map embeddings [..., E] and class logits [..., C] to logits [..., X]."""
        hypernym_logits = F.pad(class_logits, (1, 0)).index_select(-1, self.hypernym_indices + 1)
        return F.linear(embeddings, self.weight, self.bias) + hypernym_logits

    def get_class_weights(self, classifier: nn.Linear) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weights [X, E] and biases [X] of the equivalent linear layer."""
        indices, has_hypernym = self.hypernym_indices, self.hypernym_indices >= 0
        weight = self.weight + classifier.weight[indices] * has_hypernym[:, None]
        return weight, self.bias + classifier.bias[indices] * has_hypernym


class ClassScorer(nn.Module):
    """Scores the active classes, and selects a label for each box. It has no parameters and no stored state.

    A class's probability is the sum over its own classifier output and its hyponyms'. An out-of-vocabulary class is
    scored as if it alone had joined the softmax, so no score depends on which other classes are active.

    A class of retained heads has a score of 0 here. Each set of retained heads with an active class has its own scorer,
    with the same labels.
    """

    depths: torch.Tensor  # [L], in the hierarchy
    superclass_ids: torch.Tensor  # [L], -1 for "any object"
    hypernym_labels: torch.Tensor  # [L, D]: the first label of the same class, then its active hypernyms, then -1
    is_retained: torch.Tensor  # [L], whether retained heads detect the class

    def __init__(self, entries: Sequence[ClassEntry], config: ModelConfig, backbone: Backbone) -> None:
        super().__init__()
        self.entries, self.names = list(entries), [entry.name for entry in entries]
        ids, few_shot_ids = [entry.id for entry in entries], list(map(get_custom_class_id, config.added))
        index_of = {key: index for index, key in enumerate([*config.classes.values(), *few_shot_ids])}
        indices_under = defaultdict(list, {ANY_OBJECT: list(range(len(config.classes)))})
        for index, key in enumerate([*config.classes.values(), *few_shot_ids]):
            for hypernym in get_hypernyms(key):
                indices_under[hypernym].append(index)
        self.output_count = len(config.classes) + len(few_shot_ids)

        backbone_ids = set(backbone.class_ids if config.open_vocabulary else ())
        missing = [[] if key in index_of else [key] if indices_under[key] else get_hyponyms(key) for key in ids]
        oov_index_of: dict[str, int] = {}
        oov_segments = [
            [oov_index_of.setdefault(key, len(oov_index_of)) for key in keys if key in backbone_ids] for keys in missing
        ]
        segments = [indices_under[key] for key in ids]
        self.is_scorable = list(map(any, zip(segments, oov_segments, strict=True)))
        self.sum_outputs, self.sum_oov = _SegmentReduce(segments), _SegmentReduce(oov_segments)
        self.oov_head = OutOfVocabularyHead(list(oov_index_of), config, backbone)

        hypernym_labels = _find_hypernym_labels(ids)
        self.max_over_hyponyms = _SegmentReduce(_invert_hypernym_labels(hypernym_labels), "max")
        max_depth, superclass_of = max(map(len, hypernym_labels)), [*config.superclass_of, *[0] * len(few_shot_ids)]

        def find_superclass(key: str) -> int:
            indices = (index_of.get(h, indices_under[h][0]) for h in get_hypernyms(key) if indices_under[h])
            return -1 if key == ANY_OBJECT else superclass_of[next(indices, 0)]

        def get_depth(key: str) -> int:
            return _FEW_SHOT_DEPTH if key in few_shot_ids else 0 if key == ANY_OBJECT else len(get_hypernyms(key))

        self.superclasses = list(map(find_superclass, ids))  # A host copy of superclass_ids.

        head_indices = config.find_head_indices(ids)
        self.head_indices = sorted(set(head_indices))  # Those in ``config.head_configs`` that have an active class.
        self.retained_scorers = nn.ModuleList()
        for head_index in self.head_indices:
            if head_index < len(config.retained):
                self._add_retained_scorer(
                    [index == head_index for index in head_indices], config.retained[head_index], backbone
                )
        buffers = {
            "is_retained": [index < len(config.retained) for index in head_indices],
            "depths": list(map(get_depth, ids)),
            "superclass_ids": self.superclasses,
            "hypernym_labels": [labels + [-1] * (max_depth - len(labels)) for labels in hypernym_labels],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.to(backbone.mean.device)

    @property
    def unscorable_names(self) -> list[str]:
        """The active classes that have no classifier weights."""
        return [name for name, is_scorable in zip(self.names, self.is_scorable, strict=True) if not is_scorable]

    @cached_property
    def output_masks(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The outputs that each class sums: [L, C + few-shot classes] and [L, X]. Only training needs them."""
        return self.sum_outputs.build_mask(self.output_count), self.sum_oov.build_mask(len(self.oov_head.bias))

    def forward(self, probabilities: torch.Tensor, embeddings: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Score the active classes.

        Args:
            probabilities: P(output | object) [..., C + few-shot classes].
            embeddings: [..., E]
            logits: The classifier's, [..., C].

        Returns:
            P(class | object) [..., L].
        """
        scores: torch.Tensor = self.sum_outputs(probabilities)
        if len(self.oov_head.bias):
            log_odds = self.oov_head(embeddings, logits) - logits.logsumexp(-1, keepdim=True)
            odds = self.sum_oov(log_odds.clamp(max=30).exp())
            scores = (scores + odds) / (1 + odds)
        return scores.clamp(max=1)

    def select_labels(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Select the most specific class with a probability above 0.5, or else the most probable class.

        Args:
            scores: P(class | object) [..., L].

        Returns:
            The labels [...] and their probabilities [...].
        """
        labels = torch.where(scores > 0.5, scores + self.depths, scores).argmax(-1)
        return labels, scores.gather(-1, labels[..., None])[..., 0]

    def select_alternatives(
        self, scores: torch.Tensor, labels: torch.Tensor, count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Select the top-k classes other than each label and its hypernyms.

        A class is skipped if one of its active hyponyms has more than half of its probability.

        Args:
            scores: P(class | object) [..., L].
            labels: [...]
            count: k

        Returns:
            Labels [..., k] padded with -1, and their probabilities [..., k] padded with 0.
        """
        is_first_label = self.hypernym_labels[:, 0] == torch.arange(len(self.names), device=scores.device)
        scores = scores * (is_first_label & (scores >= 2 * self.max_over_hyponyms(scores)))
        # Column 0 receives the padding of hypernym_labels. The trailing zeros let topk return k values.
        scores = F.pad(scores, (1, count)).scatter(-1, self.hypernym_labels[labels] + 1, 0)
        top_scores, columns = scores.topk(count)
        return torch.where(top_scores > 0, columns - 1, -1), top_scores

    def compute_relation_mask(self, labels: torch.Tensor, others: torch.Tensor | None = None) -> torch.Tensor:
        """Mark the pairs [..., N, M] of labels [..., N] and [..., M] that are equal, or a hyponym and its hypernym."""
        if others is None:
            is_hyponym = self._compute_hyponym_mask(labels, labels)
            return is_hyponym | is_hyponym.mT
        return self._compute_hyponym_mask(labels, others) | self._compute_hyponym_mask(others, labels).mT

    def _add_retained_scorer(self, is_member: Sequence[bool], config: ModelConfig, backbone: Backbone) -> None:
        entries = [entry if own else entry._replace(id="") for entry, own in zip(self.entries, is_member, strict=True)]
        scorer = ClassScorer(entries, config, backbone)
        self.retained_scorers.append(scorer)
        for label in compress(range(len(entries)), is_member):
            self.is_scorable[label], self.superclasses[label] = scorer.is_scorable[label], scorer.superclasses[label]

    def _compute_hyponym_mask(self, labels: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        hypernyms = self.hypernym_labels[labels].to(others.device)
        return (hypernyms.unsqueeze(-1) == others[..., None, None, :]).any(-2)


def warn_about_unscorable_classes(names: Sequence[str]) -> None:
    if names:
        emit_warning(
            f"The model has no classifier weights for {len(names)} of the requested classes. They keep their class_id, "
            f"but get no boxes: {', '.join(names)}."
        )


def _find_hypernym_labels(class_ids: Sequence[str]) -> list[list[int]]:
    label_of = {key: label for label, key in reversed(list(enumerate(class_ids)))}
    return [[label_of[other] for other in (*get_hypernyms(key), ANY_OBJECT) if other in label_of] for key in class_ids]


def _invert_hypernym_labels(hypernym_labels: Sequence[Sequence[int]]) -> list[list[int]]:
    hyponym_labels: list[list[int]] = [[] for _ in hypernym_labels]
    for label, *hypernyms in hypernym_labels:
        for hypernym in hypernyms:
            hyponym_labels[hypernym].append(label)
    return hyponym_labels

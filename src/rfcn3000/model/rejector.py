"""Rejection of the boxes that a built-in class explains better than any fine-tuned class.

Fine-tuned heads have seen no objects but the dataset's, so they detect many others. The frozen pretrained classifier
can tell those apart. Each fine-tuned class joins its softmax as a prototype, the mean of its embeddings. A box's margin
is that prototype's log odds against all built-in classes. It is compared with the margins of the class's own training
boxes, so a class that is a built-in one, and always shares the probability with it, is not rejected.
"""

import torch
from torch import nn

from rfcn3000.model.fine_grained import compute_margins, convert_margins_to_probabilities, normalize_embeddings

_THRESHOLD_STD_COUNT = 1.4  # A class's threshold is this many standard deviations below its mean margin.
_MAX_THRESHOLD = -2.5  # The margins of few or uniform images underestimate the spread of new ones.
_MAX_SAMPLE_COUNT = 1000  # Per class. Beyond it the averages are exponential, and so follow a backbone in training.


class Rejector(nn.Module):
    """Its state is running statistics, like a batch norm's. A class without any accepts every box."""

    sample_counts: torch.Tensor  # [C]
    prototypes: torch.Tensor  # [C, E]
    margin_moments: torch.Tensor  # [C, 2]: the mean margin, and the mean squared margin

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("sample_counts", torch.zeros(class_count))
        self.register_buffer("prototypes", torch.zeros(class_count, width))
        self.register_buffer("margin_moments", torch.zeros(class_count, 2))

    def forward(
        self, embeddings: torch.Tensor, built_in_logits: torch.Tensor, class_probabilities: torch.Tensor
    ) -> torch.Tensor:
        """Map the pretrained heads' embeddings [B, N, E] and logits to P(any fine-tuned class) [B, N].

        Each class's test is weighted by the fine-tuned ``class_probabilities`` [B, N, C], so that a box cannot pass on
        the threshold of a class that it is not labeled as.
        """
        mean, mean_square = self.margin_moments.unbind(1)
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        thresholds = (mean - _THRESHOLD_STD_COUNT * std).clamp(max=_MAX_THRESHOLD)
        margins = compute_margins(embeddings, self.prototypes, built_in_logits.logsumexp(2, keepdim=True))
        probabilities = convert_margins_to_probabilities(margins, thresholds)
        return (torch.where(self.sample_counts > 0, probabilities, 1) * class_probabilities).sum(2)

    @torch.no_grad()
    def update_statistics(self, embeddings: torch.Tensor, built_in_logits: torch.Tensor, masks: torch.Tensor) -> None:
        """Average in training boxes. ``masks`` [B, N, C] marks each one's class, and nothing for padding."""
        weights = masks.flatten(0, 1).float()
        batch_counts = weights.sum(0)
        self.sample_counts.clamp_(max=_MAX_SAMPLE_COUNT).add_(batch_counts)

        def update_mean(means: torch.Tensor, sums: torch.Tensor) -> None:
            means += (sums - batch_counts[:, None] * means) / self.sample_counts.clamp(min=1)[:, None]

        update_mean(self.prototypes, weights.T @ normalize_embeddings(embeddings).flatten(0, 1))
        margins = compute_margins(embeddings, self.prototypes, built_in_logits.logsumexp(2, keepdim=True)).flatten(0, 1)
        update_mean(self.margin_moments, torch.stack([(weights * margins**power).sum(0) for power in (1, 2)], dim=1))

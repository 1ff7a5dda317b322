"""Distillation from the pretrained classifier, which sees each region as a crop."""

import math

import torch
from torch.nn import functional as F
from torchvision.ops import roi_align

from rfcn3000.model.backbone import ConvNeXt
from rfcn3000.model.boxes import clip_boxes, scale_boxes
from rfcn3000.vocabulary.table import PERSON

_CROP_MARGIN = 1.15
_SHARPNESS = 1.25


class CropTeacher:
    """The frozen pretrained backbone, with its classifier restricted to ``output_ids``.

    Args:
        backbone: The pretrained backbone.
        output_ids: The class id of each of the student's C outputs.
        crop_size: The side of the crops.
    """

    def __init__(self, backbone: ConvNeXt, output_ids: list[str], crop_size: int) -> None:
        self.backbone, self.crop_size = backbone, crop_size
        known_ids = set(backbone.class_ids) - {PERSON}
        self.is_known = torch.tensor([key in known_ids for key in output_ids], device=backbone.mean.device)
        self.classifier = backbone.get_class_weights(output_ids)

    @torch.no_grad()
    def embed_crops(self, images: torch.Tensor, image_sizes: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """Return the embeddings [B, N, E] of boxes [B, N, 4] in images [B, 3, H, W]."""
        windows = clip_boxes(scale_boxes(boxes, _CROP_MARGIN), image_sizes)
        batch_indices = torch.arange(len(boxes), device=boxes.device)[:, None, None].expand(-1, boxes.shape[1], 1)
        rois = torch.cat([batch_indices, windows], dim=2).flatten(0, 1)
        crops = roi_align(images.float().contiguous(), rois, self.crop_size, aligned=True)
        return self.backbone.embed_images(crops).unflatten(0, boxes.shape[:2])

    def compute_divergences(
        self, embeddings: torch.Tensor, log_probs: torch.Tensor, allowed: torch.Tensor, own_masks: torch.Tensor
    ) -> torch.Tensor:
        """Return the KL divergence [B, N] of the student from the teacher's classes for its ``embeddings``.

        The student's ``log_probs`` [B, N, C] are conditional on the ``allowed`` classes. The teacher's probability
        outside those moves to the label's own output, in ``own_masks``.
        """
        logits = _SHARPNESS * F.linear(embeddings, *self.classifier)
        target = logits.masked_fill(~self.is_known, -math.inf).softmax(2) * allowed
        target = F.normalize(target + (1 - target.sum(2, keepdim=True)).clamp(min=0) * own_masks, p=1, dim=2)
        return (target.xlogy(target) - target * log_probs).sum(2)

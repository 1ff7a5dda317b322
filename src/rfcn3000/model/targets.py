"""The ground truth of an image or a batch, and the validation of targets that users pass."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.nn import functional as F

from rfcn3000.model.boxes import clip_boxes, compute_areas, flip_boxes

MIN_VISIBLE_FRACTION = 0.4  # A box with less of its area visible becomes an ignore box.
OCCLUDED_WEIGHT = 0.15  # The background weight of such a box.


class Targets(NamedTuple):
    """One image's ground truth. In a batch, each field has a leading B dimension and padding boxes have no area."""

    image_size: torch.Tensor  # [2]
    boxes: torch.Tensor  # [G, 4]
    labels: torch.Tensor  # [G], indices of the active classes
    ignore_boxes: torch.Tensor  # [U, 4]: regions that may contain unlabeled objects
    ignore_weights: torch.Tensor  # [U]: the weight of the background loss there, which is 0 for a crowd

    @classmethod
    def from_boxes(
        cls, image_size: Sequence[int], boxes: torch.Tensor, labels: torch.Tensor, is_crowd: torch.Tensor
    ) -> Self:
        """Clip boxes [G, 4] to the image, drop the empty ones, and turn crowds into ignore boxes."""
        size = boxes.new_tensor(image_size)
        boxes = clip_boxes(boxes, size)
        is_object, crowd_boxes = ~is_crowd & (compute_areas(boxes) > 0), boxes[is_crowd]
        return cls(size, boxes[is_object], labels[is_object], crowd_boxes, boxes.new_zeros(len(crowd_boxes)))

    @classmethod
    def collate(cls, batch: Sequence["Targets"]) -> Self:
        """Stack the targets of B images, padded with zeros to a common G and U of at least 1."""
        fields = []
        for tensors in zip(*batch, strict=True):
            length = max(1, *map(len, tensors))
            fields.append(torch.stack([F.pad(x, (0, 0) * (x.ndim - 1) + (0, length - len(x))) for x in tensors]))
        return cls(*fields)

    @property
    def is_valid(self) -> torch.Tensor:
        """The mask [..., G] of the boxes that are not padding."""
        return compute_areas(self.boxes) > 0

    def to(self, device: torch.device) -> Self:
        return type(self)(*(values.to(device, non_blocking=True) for values in self))

    def resize(self, image_size: Sequence[float]) -> Self:
        """Return the targets of the image resized to (width, height)."""
        size = self.image_size.new_tensor(image_size)
        scale = (size / self.image_size).tile(2)
        return self._replace(image_size=size, boxes=self.boxes * scale, ignore_boxes=self.ignore_boxes * scale)

    def flip(self) -> Self:
        """Return the targets of the horizontally flipped image."""
        width = float(self.image_size[0])
        return self._replace(boxes=flip_boxes(self.boxes, width), ignore_boxes=flip_boxes(self.ignore_boxes, width))

    def crop(self, left: int, top: int, right: int, bottom: int) -> Self:
        """Return the targets of a crop, in its own pixels."""
        offset = self.image_size.new_tensor([left, top])
        size = self.image_size.minimum(offset.new_tensor([right, bottom])) - offset
        boxes, ignore_boxes = (clip_boxes(values - offset.tile(2), size) for values in (self.boxes, self.ignore_boxes))
        cropped = self._replace(image_size=size, boxes=boxes, ignore_boxes=ignore_boxes)
        return cropped.ignore(compute_areas(boxes) < MIN_VISIBLE_FRACTION * compute_areas(self.boxes))

    def ignore(self, mask: torch.Tensor) -> Self:
        """Turn the boxes in ``mask`` [G] into ignore boxes."""
        boxes = torch.cat([self.ignore_boxes, self.boxes[mask]])
        weights = F.pad(self.ignore_weights, (0, len(boxes) - len(self.ignore_boxes)), value=OCCLUDED_WEIGHT)
        has_area = compute_areas(boxes) > 0
        return type(self)(self.image_size, self.boxes[~mask], self.labels[~mask], boxes[has_area], weights[has_area])

    def merge(self, other: "Targets", left: int, top: int) -> Self:
        """Add the targets of an image that was pasted at (left, top)."""
        offset = self.boxes.new_tensor([left, top] * 2)
        other = other._replace(boxes=other.boxes + offset, ignore_boxes=other.ignore_boxes + offset)
        return type(self)(self.image_size, *map(torch.cat, zip(self[1:], other[1:], strict=True)))


def parse_target(target: Mapping[str, Any], class_count: int, name: str) -> tuple[torch.Tensor, ...]:
    """Validate a target in torchvision's format.

    Args:
        target: "boxes" [G, 4] as (x1, y1, x2, y2) in pixels, "labels" [G], and optionally "iscrowd" [G].
        class_count: L
        name: Identifies the target in error messages.

    Returns:
        Float32 boxes [G, 4], int64 labels [G] and boolean crowd flags [G], on the CPU.
    """
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
        raise ValueError(
            f'{name} must be a dict with "boxes" and "labels", got {type(target).__name__} {target!r:.80}.'
        )
    if (box_format := getattr(target["boxes"], "format", None)) is not None and box_format.name != "XYXY":
        raise ValueError(f"The boxes of {name} must have the format XYXY, got {box_format.name}.")
    try:
        boxes = torch.as_tensor(target["boxes"], dtype=torch.float32).detach().cpu().as_subclass(torch.Tensor)
        labels = torch.as_tensor(target["labels"]).cpu()
        is_crowd = torch.as_tensor(target.get("iscrowd", [0] * labels.numel())).cpu().bool()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"The boxes, labels and iscrowd of {name} must be arrays of numbers ({error}).") from error
    boxes = boxes if boxes.numel() else boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4 or not labels.shape == is_crowd.shape == boxes.shape[:1]:
        shapes = ", ".join(str(list(values.shape)) for values in (boxes, labels, is_crowd))
        raise ValueError(f"The boxes, labels and iscrowd of {name} must be [G, 4], [G] and [G], got {shapes}.")
    if (is_invalid := ~(boxes.isfinite().all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1))).any():
        raise ValueError(f"The boxes of {name} must be (x1, y1, x2, y2), got {boxes[is_invalid][0].tolist()}.")
    if boxes.numel() and 0 < boxes.max() <= 1 and (boxes != boxes.round()).any():
        raise ValueError(f"The boxes of {name} must be in pixels, not normalized to 0..1, got {boxes[0].tolist()}.")
    if (is_invalid := (labels < 0) | (labels >= class_count) | (labels != labels.long())).any():
        raise ValueError(
            f"The labels of {name} must be class indices from 0 to {class_count - 1}, with no background class, "
            f"got {labels[is_invalid][0].item()}."
        )
    return boxes, labels.long(), is_crowd

"""The options of a prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from rfcn3000.config import ModelConfig
from rfcn3000.inference.tta import MAX_TTA_SCALE_FACTOR
from rfcn3000.utils.geometry import Size, compute_fit_scale

ImageSize = int | Sequence[int] | None  # A maximum long side, several exact long sides, or the model's maximum.
_MAX_OBJECTS_PER_TILE = 300


@dataclass(frozen=True)
class InferenceConfig:
    """The validated arguments of ``Detector.predict`` and ``Detector.stream``."""

    confidence: float = 0.25
    max_detections: int = 100
    image_size: ImageSize = None
    accurate: bool = False
    tile_size: int | None = None
    runner_ups: int = 3
    batch_size: int = 1
    iou_threshold: float | None = None
    embeddings: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.confidence <= 1:
            raise ValueError(f"confidence must be between 0 and 1, got {self.confidence}.")
        if self.iou_threshold is not None and not 0 <= self.iou_threshold <= 1:
            raise ValueError(f"iou_threshold must be between 0 and 1, got {self.iou_threshold}.")
        for name, minimum in (("max_detections", 0), ("runner_ups", 0), ("batch_size", 1)):
            if not _is_integer_at_least(count := getattr(self, name), minimum):
                raise ValueError(f"{name} must be an integer of at least {minimum}, got {count}.")
        size = self.image_size
        sides = size if isinstance(size, Sequence) and size else [size]
        if size is not None and not all(_is_integer_at_least(side, 32) for side in sides):
            raise ValueError(f"image_size must be a long side of at least 32 pixels, or a list of them, got {size}.")
        if self.tile_size is not None and not _is_integer_at_least(self.tile_size, 64):
            raise ValueError(f"tile_size must be a side of at least 64 pixels, such as 512, got {self.tile_size}.")

    @property
    def needs_merging(self) -> bool:
        """Whether an image's boxes come from several tiles or scales."""
        return self.tile_size is not None or isinstance(self.image_size, Sequence)

    @property
    def max_detections_per_input(self) -> int | None:
        """The limit for each tile or scale. If they are merged, the limit applies afterwards."""
        return None if self.needs_merging else self.max_detections

    @property
    def objects_per_input(self) -> int:
        """The number of objects in each image or tile for which the proposals must suffice."""
        return min(self.max_detections, _MAX_OBJECTS_PER_TILE) if self.tile_size else self.max_detections

    def apply_iou_threshold(self, model_config: ModelConfig) -> ModelConfig:
        """Return ``model_config`` with this call's NMS thresholds.

        Above the model's ``nms_iou``, ``nested_iou`` rises in proportion, so that both reach 1 together.
        """
        if self.iou_threshold is None:
            return model_config
        nms_iou, nested_iou = model_config.nms_iou, model_config.nested_iou
        if self.iou_threshold > nms_iou:
            nested_iou = 1 - (1 - nested_iou) * (1 - self.iou_threshold) / (1 - nms_iou)
        return replace(model_config, nms_iou=float(self.iou_threshold), nested_iou=float(nested_iou))

    def get_scale_factors(self, model_config: ModelConfig, size: Size) -> list[float]:
        """Return the scale factors at which the network runs on an image or tile of this size."""
        if isinstance(self.image_size, Sequence):
            return [side / max(size) for side in self.image_size]
        return [compute_fit_scale(size, self.image_size or model_config.image_size, model_config.largest_zoom)]

    def get_decode_size(self, model_config: ModelConfig) -> int | None:
        """Return the long side at which it suffices to decode an image, or None for its full size."""
        if self.tile_size:
            return None
        size = self.image_size or model_config.image_size
        side = max(size) if isinstance(size, Sequence) else size
        return round(side * MAX_TTA_SCALE_FACTOR) if self.accurate else side


def _is_integer_at_least(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and int(value) >= minimum

"""The whole network, as one ``nn.Module``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional as F

from rfcn3000.config import ModelConfig
from rfcn3000.model.backbone import Backbone
from rfcn3000.model.batching import get_image_sizes, group_by_padded_size, pad_to_batch
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.heads import DetectionHeads
from rfcn3000.model.losses import Losses, compute_detection_losses, count_training_proposals
from rfcn3000.model.paper_losses import compute_paper_roi_losses, compute_paper_rpn_losses
from rfcn3000.model.postprocess import (
    PRECEDENCE_SCORE,
    Predictions,
    RoiPredictions,
    merge_head_predictions,
    postprocess_detections,
    predict_regions,
)
from rfcn3000.model.rpn import count_proposals
from rfcn3000.model.targets import Targets, parse_target
from rfcn3000.utils.geometry import compute_fit_scale, compute_scaled_size
from rfcn3000.vocabulary.lookup import ClassEntry, ClassNameResolver, normalize_class_name

_RANGE_TOLERANCE = 0.5  # Resampling and noise can take pixel values slightly outside 0..1.


class RFCN(nn.Module):
    """R-FCN-3000: a backbone, an RPN, a position-sensitive objectness branch and a fine-grained classifier.

    A fine-tuned model also holds its earlier heads, frozen. They run only while one of their classes is active.

    Only ``heads`` are trainable until ``unfreeze_backbone`` is called. The model applies its own mixed precision and
    ignores a surrounding ``torch.autocast``, which would round the box coordinates.
    """

    def __init__(
        self, config: ModelConfig, backbone: Backbone, active_classes: Sequence[ClassEntry] | None = None
    ) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        with torch.random.fork_rng(devices=[]):  # The initialization is fixed, and preserves the caller's RNG state.
            torch.default_generator.manual_seed(0)
            all_heads = [
                DetectionHeads(own, backbone.channels, backbone.strides, index > 0 and config.retains_built_in_classes)
                for index, own in enumerate(config.head_configs)
            ]
        self.heads = all_heads[-1].to(self.device)
        self.retained_heads = nn.ModuleList(all_heads[:-1]).to(self.device).requires_grad_(False)
        for heads in self.all_heads:
            heads.locator.neck.precision = backbone.precision
        self.class_scorer = self.create_class_scorer(active_classes)
        self.eval()

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.backbone.mean.device

    @property
    def all_heads(self) -> list[DetectionHeads]:
        """The retained heads, oldest first, and then ``heads``. They correspond to ``config.head_configs``."""
        return cast(list[DetectionHeads], [*self.retained_heads, self.heads])

    @property
    def default_classes(self) -> list[ClassEntry]:
        """The classifier's classes, followed by the few-shot classes and those of earlier fine-tunings."""
        return [ClassEntry(*entry) for entry in self.config.all_classes.items()]

    def forward(
        self, images: Sequence[torch.Tensor], confidence: float = 0.25, max_detections: int = 100
    ) -> list[dict[str, torch.Tensor]]:
        """Detect objects, in training mode and evaluation mode alike. The outputs have no gradients.

        Args:
            images: Float RGB tensors [3, H, W] in 0..1, of any sizes. They are resized as ``Detector.predict`` does.
            confidence: The minimum score.
            max_detections: The maximum number of boxes per image.

        Returns:
            For each image, by descending score: "boxes" [N, 4] as (x1, y1, x2, y2) in its own pixels, "scores" [N], and
            "labels" [N], which index ``Detector.classes``.
        """
        scorer, results = self.class_scorer, {}
        with torch.no_grad(), self.disable_autocast():
            resized = self._resize_images(images, self.get_input_config(scorer))
            input_sizes, original_sizes = (get_image_sizes(x).to(self.device) for x in (resized, images))
            for indices in group_by_padded_size(resized, self.backbone.strides[-1]):
                features = self.backbone(pad_to_batch([resized[index] for index in indices]), input_sizes[indices])
                batch = self.detect(features, input_sizes[indices], scorer, confidence, max_detections)
                for index, predictions in zip(indices, batch.unbatch(confidence), strict=True):
                    boxes, scores, labels, *_ = predictions.rescale(input_sizes[index], original_sizes[index])
                    results[index] = {"boxes": boxes, "scores": scores, "labels": labels}
        return [results[index] for index in range(len(images))]

    def compute_losses(self, images: Sequence[torch.Tensor], targets: Sequence[Mapping[str, Any]]) -> Losses:
        """Compute the training losses of a batch. Dropout is active in training mode.

        Args:
            images: As for ``forward``.
            targets: For each image: "boxes" [G, 4] as (x1, y1, x2, y2) in its own pixels, "labels" [G], which index
                ``Detector.classes``, and optionally "iscrowd" [G], which marks regions to ignore. G may be 0.
                Objects of a class that retained heads detect are background to ``heads``.

        Returns:
            The scalar losses "rpn_score", "rpn_box", "roi_score", "roi_box" and "classification". Minimize their sum.
        """
        if not len(images) or len(images) != len(targets):
            raise ValueError(f"images and targets must have one positive length, got {len(images)} and {len(targets)}.")
        if self.class_scorer.head_indices[-1] != len(self.retained_heads):
            raise ValueError("All active classes belong to frozen heads. Call reset_classes to train them.")
        with self.disable_autocast():
            resized, image_targets = self._resize_images(images, self.config), []
            sizes = zip(get_image_sizes(images).tolist(), get_image_sizes(resized).tolist(), strict=True)
            for index, (target, (original_size, input_size)) in enumerate(zip(targets, sizes, strict=True)):
                fields = parse_target(target, len(self.class_scorer.names), f"targets[{index}]")
                image_targets.append(Targets.from_boxes(original_size, *fields).resize(input_size))
            batch = Targets.collate(image_targets).to(self.device)
            batch = batch._replace(boxes=batch.boxes * ~self.class_scorer.is_retained[batch.labels][..., None])
            return self.compute_head_losses(self.backbone(pad_to_batch(resized), batch.image_size), batch)

    def unfreeze_backbone(self) -> None:
        """Train the backbone too, except its stem, first stage and batch norms. ``Detector.save`` then stores it."""
        self.backbone.unfreeze()

    def predict_regions(
        self,
        features: Sequence[torch.Tensor],
        image_sizes: torch.Tensor,
        score_threshold: float = 0,
        object_count: int = 0,
        head_index: int = -1,
    ) -> RoiPredictions:
        """Run one set of heads on a batch of backbone features, up to the step that depends on the active classes.

        Args:
            features: The backbone's outputs.
            image_sizes: [B, 2]
            score_threshold: Regions with a lower objectness may be omitted.
            object_count: The number of objects per image for which the proposals must suffice.
            head_index: Indexes ``all_heads``.

        Returns:
            The classified regions. The objectness of fine-tuned heads includes their rejector's probability.
        """
        heads, config = self.all_heads[head_index], self.config.head_configs[head_index]
        outputs = heads(features, image_sizes, max(config.proposals, count_proposals(object_count)))
        regions = predict_regions(heads, outputs, config, score_threshold)
        if heads.rejector is None:
            return regions
        built_in_outputs = self.all_heads[0].classify_regions(outputs, regions.boxes)
        return regions.scale_objectness(heads.rejector(*built_in_outputs, regions.class_probabilities))

    def label_regions(
        self,
        predict: Callable[[int, float], RoiPredictions],
        scorer: ClassScorer,
        score_threshold: float,
        max_detections: int | None,
        alternative_count: int = 0,
        head_configs: Sequence[ModelConfig] | None = None,
    ) -> Predictions:
        """Run ``postprocess_detections``, which describes the arguments, for each set of heads with an active class.

        ``predict`` maps an index into ``all_heads`` and a score threshold to the regions of those heads.
        ``head_configs`` replaces the model's, to change the NMS thresholds.
        """
        if len(scorer.head_indices) > 1:  # A box below the threshold may replace one above it.
            score_threshold = min(score_threshold, PRECEDENCE_SCORE)
        parts, limit = [], max_detections if len(scorer.head_indices) == 1 else None
        for index, own_scorer in zip(scorer.head_indices, [*scorer.retained_scorers, scorer], strict=False):
            heads, config = self.all_heads[index], (head_configs or self.config.head_configs)[index]
            regions, own_scorer = predict(index, score_threshold), cast(ClassScorer, own_scorer)
            parts.append(
                postprocess_detections(regions, heads, own_scorer, config, score_threshold, limit, alternative_count)
            )
        return parts[0] if len(parts) == 1 else merge_head_predictions(parts, max_detections)

    def detect(
        self,
        features: Sequence[torch.Tensor],
        image_sizes: torch.Tensor,
        scorer: ClassScorer,
        score_threshold: float,
        max_detections: int | None,
        alternative_count: int = 0,
        object_count: int | None = None,
    ) -> Predictions:
        """Run ``predict_regions`` and ``label_regions``. ``object_count`` defaults to ``max_detections``."""

        def predict(head_index: int, threshold: float) -> RoiPredictions:
            count = object_count or max_detections or 0
            return self.predict_regions(features, image_sizes, threshold, count, head_index)

        return self.label_regions(predict, scorer, score_threshold, max_detections, alternative_count)

    def compute_head_losses(
        self,
        features: Sequence[torch.Tensor],
        targets: Targets,
        class_weights: torch.Tensor | None = None,
        ohem: bool = False,
    ) -> Losses:
        """Compute the losses from a batch of backbone features, with no host synchronization.

        A model that fuses the RPN's scores needs the IoU-aware losses. Any other uses the papers', which take no
        ``class_weights``. ``compute_detection_losses`` describes the arguments.
        """
        heads, scorer = self.heads, self.class_scorer
        if self.config.blend:
            built_in_heads = self.all_heads[0]
            return compute_detection_losses(
                heads, scorer, self.config, features, targets, class_weights, ohem, built_in_heads
            )
        proposal_count = count_training_proposals(targets, heads.proposal_count)
        outputs = heads(features, targets.image_size, proposal_count, targets.boxes)
        roi_losses = compute_paper_roi_losses(heads, scorer, outputs, targets, ohem)
        return compute_paper_rpn_losses(outputs.rpn, targets) | roi_losses

    def create_class_scorer(self, entries: Sequence[ClassEntry] | None = None) -> ClassScorer:
        """Build a scorer for these classes, or for ``default_classes``."""
        return ClassScorer(entries or self.default_classes, self.config, self.backbone)

    def create_class_resolver(self) -> ClassNameResolver:
        """Build a resolver for the classes of all heads. A user's class hides a built-in class of the same name.

        The name of an active class also keeps its sense, such as COCO's "mouse".
        """
        config, classes = self.config, self.config.all_classes
        active_classes = dict(self.class_scorer.entries)
        if not config.retains_built_in_classes:
            return ClassNameResolver(active_classes | classes, config.open_vocabulary)
        hidden_names, built_in = set(map(normalize_class_name, classes)), config.retained[0].classes
        visible = {name: key for name, key in built_in.items() if normalize_class_name(name) not in hidden_names}
        return ClassNameResolver(active_classes | classes | visible)

    def get_input_config(self, scorer: ClassScorer) -> ModelConfig:
        """Return the configuration by which images are prepared for the heads that the classes of ``scorer`` need.

        That is the latest of those heads', with the largest image size and scale factor among them.
        """
        configs = [self.config.head_configs[index] for index in scorer.head_indices]
        image_size, largest_zoom = max(own.image_size for own in configs), max(own.largest_zoom for own in configs)
        return replace(configs[-1], image_size=image_size, largest_zoom=largest_zoom)

    def set_precision(self, dtype: torch.dtype, use_int8: bool = False) -> None:
        """Run the convolutions in ``dtype``, and with ``use_int8`` a frozen ConvNeXt's blocks in int8."""
        self.backbone.set_precision(dtype, use_int8)
        for heads in self.all_heads:
            heads.locator.neck.precision = dtype

    def disable_autocast(self) -> torch.autocast:
        """Return a context without the caller's autocast, and without the weight cache that a CUDA graph outlives."""
        return torch.autocast(self.device.type, enabled=False, cache_enabled=False)

    def _resize_images(self, images: Sequence[torch.Tensor], config: ModelConfig) -> list[torch.Tensor]:
        """Return the images at the network's input size, in 0..255 and on its device."""
        resized = []
        for index, image in enumerate(images):
            if not (torch.is_tensor(image) and image.is_floating_point() and image.ndim == 3 and len(image) == 3):
                actual = f"{image.dtype} {list(image.shape)}" if torch.is_tensor(image) else type(image).__name__
                raise ValueError(f"images[{index}] must be a float tensor [3, H, W] in 0..1, got {actual}.")
            low, high = torch.stack(image.aminmax()).tolist()
            if not -_RANGE_TOLERANCE <= low <= high <= 1 + _RANGE_TOLERANCE:
                raise ValueError(f"images[{index}] must be in 0..1 and not normalized, got {low:.3g} to {high:.3g}.")
            size = image.shape[2], image.shape[1]
            scale = compute_fit_scale(size, config.image_size, config.largest_zoom)
            width, height = compute_scaled_size(size, scale)
            pixels = 255 * image.as_subclass(torch.Tensor).to(self.device, torch.float32)
            resized.append(F.interpolate(pixels[None], (height, width), mode="bilinear", antialias=True)[0])
        return resized

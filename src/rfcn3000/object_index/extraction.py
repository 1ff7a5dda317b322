"""From images to the rows of the objects table: everything in a prediction that does not depend on the query."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch.nn import functional as F

from rfcn3000.checkpoint import quantize_int8
from rfcn3000.config import ModelConfig
from rfcn3000.data.image_io import DecodedImage
from rfcn3000.inference import InferenceConfig
from rfcn3000.inference.execution import distribute_images, run_network
from rfcn3000.inference.preprocess import ScaledImage
from rfcn3000.model.batching import get_image_sizes
from rfcn3000.model.boxes import clip_boxes
from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.fine_grained import FineGrainedBranch, normalize_embeddings
from rfcn3000.model.postprocess import RoiPredictions, compute_confusion_mask, compute_nms_mask
from rfcn3000.model.rfcn import RFCN
from rfcn3000.object_index.storage import Columns, IndexSettings, concatenate_columns
from rfcn3000.utils.geometry import Size
from rfcn3000.vocabulary.lookup import ClassEntry

_TOP_CLASS_COUNT = 16


class ObjectRows(NamedTuple):
    """Columns of the objects table, for a batch. docs/reference/formats.md describes them."""

    head_index: torch.Tensor  # [B, N]
    xyxy: torch.Tensor  # [B, N, 4]
    objectness: torch.Tensor  # [B, N], 0 for a suppressed region
    embedding: torch.Tensor  # [B, N, E]
    scale: torch.Tensor  # [B, N]
    norm: torch.Tensor  # [B, N]
    log_normalizer: torch.Tensor  # [B, N]
    log_offsets: torch.Tensor  # [B, N, K]
    top_classes: torch.Tensor  # [B, N, k]
    top_probabilities: torch.Tensor  # [B, N, k]
    label: torch.Tensor  # [B, N]
    label_probability: torch.Tensor  # [B, N]


class ObjectExtractor:
    """Runs each of a model's sets of heads, and encodes the regions that some query could return."""

    def __init__(self, model: RFCN, settings: IndexSettings) -> None:
        self._model, self.settings = model, settings
        self._scorers = [
            ClassScorer([ClassEntry(*entry) for entry in config.classes.items()], config, model.backbone)
            for config in model.config.head_configs
        ]

    @torch.inference_mode()
    def extract_objects(self, images: Sequence[DecodedImage]) -> list[Columns]:
        """Return each image's objects, in its own pixels."""
        model = self._model
        head_groups = defaultdict(list)  # Heads that take the images at the same scales share the backbone's pass.
        for head_index, config in enumerate(model.config.head_configs):
            factors = tuple(_get_scale_factor(model, config, self.settings, image.image.size) for image in images)
            head_groups[factors].append(head_index)
        results = []
        for factors, head_indices in head_groups.items():
            inputs = [
                ScaledImage(image.reduced, image.image.size, factor)
                for image, factor in zip(images, factors, strict=True)
            ]
            results.append(distribute_images(partial(self._extract_in_batches, head_indices), inputs, model.device))
        return [concatenate_columns(tables) for tables in zip(*results, strict=True)]

    def _extract_in_batches(self, head_indices: list[int], images: Sequence[ScaledImage]) -> list[Columns]:
        model, threshold, object_count = self._model, self.settings.min_objectness, InferenceConfig().objects_per_input

        def run_heads(features: Sequence[torch.Tensor], sizes: torch.Tensor) -> list[torch.Tensor]:
            parts = [
                self._encode_regions(model.predict_regions(features, sizes, threshold, object_count, index), index)
                for index in head_indices
            ]
            return [torch.cat(column, dim=1) for column in zip(*parts, strict=True)]

        with model.disable_autocast():
            results = run_network(model, images, run_heads, self._scorers[-1], graph_key=tuple(head_indices))
        tables = []
        for image, (input_size, outputs) in zip(images, results, strict=True):
            rows, image_size = ObjectRows(*outputs), torch.tensor(image.full_size)
            rows = rows._replace(xyxy=clip_boxes(rows.xyxy * (image_size / input_size).tile(2), image_size))
            is_kept = ((rows.objectness > 0) & (rows.objectness >= threshold)).numpy()
            tables.append({name: values.numpy()[is_kept] for name, values in rows._asdict().items()})
        return tables

    def _encode_regions(self, regions: RoiPredictions, head_index: int) -> ObjectRows:
        """Quantize the embeddings, and summarize the class probabilities that the quantized ones give."""
        configs, scorer, objectness = self._model.config.head_configs, self._scorers[head_index], regions.objectness
        if configs[head_index].open_vocabulary:
            is_confused = compute_confusion_mask(regions.class_probabilities)
            objectness = objectness * compute_nms_mask(regions.boxes, is_confused, configs[head_index])
            if objectness.is_cpu:  # About half are suppressed. CUDA graphs need fixed shapes.
                is_needed = (objectness > 0).any(0)
                is_needed[0] = True
                regions = RoiPredictions(*(values[:, is_needed] for values in regions))
                objectness = objectness[:, is_needed]
        quantized, scale = (
            values.unflatten(0, objectness.shape) for values in quantize_int8(regions.embeddings.flatten(0, 1))
        )
        embeddings, branch = quantized * scale, self._model.all_heads[head_index].fine_grained
        logits = branch.classifier(embeddings)
        log_normalizer = logits.logsumexp(2)
        if branch.superclass_count == 1:
            log_offsets = -log_normalizer[..., None]
        else:
            log_offsets = _compute_log_offsets(branch, logits, regions.class_probabilities)
        probabilities = (logits + log_offsets.index_select(2, branch.superclass_of)).exp()
        top_probabilities, top_classes = probabilities.topk(min(_TOP_CLASS_COUNT, logits.shape[2]))
        labels, label_probabilities = scorer.select_labels(scorer(probabilities, embeddings, logits))
        return ObjectRows(
            head_index=torch.full_like(labels, head_index, dtype=torch.int16),
            xyxy=regions.boxes,
            objectness=objectness,
            embedding=quantized,
            scale=scale[..., 0],
            norm=(normalize_embeddings(quantized.float()) * quantized).sum(2),
            log_normalizer=log_normalizer,
            log_offsets=_pad_columns(log_offsets, max(config.superclasses for config in configs)),
            top_classes=_pad_columns(top_classes.int(), _TOP_CLASS_COUNT),
            top_probabilities=_pad_columns(top_probabilities.half(), _TOP_CLASS_COUNT),
            label=labels.int(),
            label_probability=label_probabilities,
        )


def embed_box(model: RFCN, settings: IndexSettings, image: Image.Image, box: torch.Tensor) -> torch.Tensor:
    """Return the embedding [sets of heads, E] of a box [4], at the scale at which the image would be indexed."""
    embeddings = []
    for heads, config in zip(model.all_heads, model.config.head_configs, strict=True):
        pixels = ScaledImage(image, image.size, _get_scale_factor(model, config, settings, image.size)).to_tensor()
        features, sizes = model.backbone(pixels[None].to(model.device)), get_image_sizes([pixels])
        boxes = (box * (sizes / torch.tensor(image.size)).tile(2))[None].to(model.device)
        embeddings.append(
            heads.fine_grained(features, heads.standardise(features), boxes, sizes.to(model.device))[0, 0]
        )
    return torch.stack(embeddings)


def get_default_image_size(model: RFCN) -> int:
    """Return the largest image size of the model's heads. As a setting, it lets each use its own, as in predict."""
    return max(config.image_size for config in model.config.head_configs)


def _get_scale_factor(model: RFCN, config: ModelConfig, settings: IndexSettings, size: Size) -> float:
    image_size = None if settings.image_size == get_default_image_size(model) else settings.image_size
    return InferenceConfig(image_size=image_size).get_scale_factors(config, size)[0]


def _compute_log_offsets(branch: FineGrainedBranch, logits: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """Return the offsets [B, N, K] with which exp(logits) [B, N, C] sums as ``probabilities`` in each superclass."""
    groups, zeros = branch.superclass_of.expand_as(logits), logits.new_zeros(*logits.shape[:2], branch.superclass_count)
    maxima = zeros.scatter_reduce(2, groups, logits, "amax", include_self=False)
    totals = zeros.scatter_add(2, groups, (logits - maxima.gather(2, groups)).exp())
    return (zeros.scatter_add(2, groups, probabilities) / totals).log() - maxima


def _pad_columns(values: torch.Tensor, width: int) -> torch.Tensor:
    return F.pad(values, (0, width - values.shape[-1]))

"""Few-shot learning of one more class.

The class is a direction in embedding space: towards its examples, and away from the negatives that resemble them. Those
are the other objects in their images, the objects of which they are a part, and the counterexamples. The examples'
cross-validated similarity sets the threshold. ``FewShotHead`` also lets the built-in classes compete for each box.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from rfcn3000.config import get_custom_class_id
from rfcn3000.data.image_io import ImageLike, read_image
from rfcn3000.inference import parse_boxes, prepare_image
from rfcn3000.model.boxes import compute_areas, compute_intersection_areas, compute_iou
from rfcn3000.model.fine_grained import normalize_embeddings
from rfcn3000.model.rfcn import RFCN
from rfcn3000.ops.nms import nms_top_k
from rfcn3000.utils.threads import create_thread_pool
from rfcn3000.vocabulary.lookup import ClassEntry

_MAX_CANDIDATES, _MIN_OBJECTNESS, _CANDIDATE_IOU = 30, 0.03, 0.55
_CONSISTENCY_WEIGHT = 8.0  # In selecting an image's object: the weight of similarity to the others', against saliency.
_MAX_NEGATIVE_OVERLAP, _MIN_ENCLOSED_FRACTION = 0.3, 0.7
# Similarities are correlations of embeddings.
_HARD_NEGATIVE_SIMILARITY = 0.2  # A negative below this hardly affects the direction.
_MAX_UNBOXED_NEGATIVE_SIMILARITY = 0.4  # Without boxes, an object above this may belong to the class.
_PRIOR_THRESHOLD, _THRESHOLD_RANGE = 0.24, (0.21, 0.45)  # The similarity that gives a probability of 0.5.
_UNBOXED_THRESHOLD_RATIO = 0.85  # Selecting the objects by similarity overstates that of new ones.
_COUNTEREXAMPLE_GAP = 0.06  # The threshold is at least this far above every counterexample.
_LOGIT_SCALE = 20.0
_MARGIN_THRESHOLD = -6.0  # See FewShotHead.
_ITERATION_COUNT, _FOLD_COUNT = 12, 5


class _Candidates(NamedTuple):
    """The boxes of one image, from one set of heads."""

    boxes: torch.Tensor  # [N, 4]: the given boxes, or else the whole image; then the detected regions
    embeddings: torch.Tensor  # [N, E], normalized
    saliency: torch.Tensor  # [N], a log score for being the image's subject
    given_count: int
    objectness: float  # The highest of a region on a given box, or else of any region.


def add_few_shot_class(
    model: RFCN,
    name: str,
    images: Sequence[ImageLike],
    boxes: Sequence[Any] | None,
    counterexamples: Sequence[ImageLike] = (),
) -> RFCN:
    """Learn a class from a few images. Of a fine-tuned model's heads, it joins those that localize it best.

    Args:
        model: It is not modified.
        name: The new class's.
        images: Each shows the class.
        boxes: For each image: None, one box or several.
        counterexamples: Images that do not show the class.

    Returns:
        A model that shares the backbone, and whose active classes end with the new one.
    """
    if not images:
        raise ValueError("photos must contain at least one image.")
    if boxes is None:
        boxes = [None] * len(images)
    elif len(images) == 1 and len(boxes) != 1:  # The boxes of a single image need no outer list.
        boxes = [boxes]
    if len(boxes) != len(images):
        raise ValueError(f"boxes must have one entry for each of the {len(images)} images, got {len(boxes)}.")
    all_images, all_boxes = [*images, *counterexamples], [*boxes, *[None] * len(counterexamples)]
    with create_thread_pool(model.device) as map_in_pool:
        by_image = map_in_pool(partial(_extract_candidates, model), all_images, all_boxes, range(len(all_images)))
        by_heads = list(zip(*by_image, strict=True))
    head_index = max(range(len(by_heads)), key=lambda i: sum(own.objectness for own in by_heads[i][: len(images)]))
    weight, bias = _fit_class(by_heads[head_index][: len(images)], by_heads[head_index][len(images) :])
    return _append_class(model, head_index, name, weight, bias)


def _append_class(model: RFCN, head_index: int, name: str, weight: torch.Tensor, bias: torch.Tensor) -> RFCN:
    configs = model.config.head_configs
    configs[head_index] = replace(configs[head_index], added=[*configs[head_index].added, name])
    active_classes = [*model.class_scorer.entries, ClassEntry(name, get_custom_class_id(name))]
    extended = RFCN(replace(configs[-1], retained=configs[:-1]), model.backbone, active_classes)
    states = [heads.state_dict() for heads in model.all_heads]
    margin_threshold = torch.tensor(_MARGIN_THRESHOLD if configs[head_index].open_vocabulary else -math.inf)
    for key, values in {
        "added.weight": weight,
        "added.bias": bias,
        "added.margin_thresholds": margin_threshold,
    }.items():
        previous = states[head_index].get(key, values[None][:0])
        states[head_index][key] = torch.cat([previous.cpu(), values[None]])
    for heads, state in zip(extended.all_heads, states, strict=True):
        heads.load_state_dict(state)
    return extended


@torch.no_grad()
def _extract_candidates(model: RFCN, source: ImageLike, boxes: Any, index: int) -> list[_Candidates]:
    """Return the candidates from each of ``model.all_heads``."""
    image = read_image(source)
    pixels, sizes = prepare_image(model, image)
    given = parse_boxes([0, 0, *image.size] if boxes is None else boxes, image.size, f"boxes[{index}]")
    given = given.to(model.device) * (sizes / sizes.new_tensor(image.size)).tile(2)
    with model.disable_autocast():
        features = model.backbone(pixels)
        return [
            _find_candidates(model, head_index, features, sizes, given, boxes is not None)
            for head_index in range(len(model.all_heads))
        ]


def _find_candidates(
    model: RFCN,
    head_index: int,
    features: Sequence[torch.Tensor],
    sizes: torch.Tensor,
    given: torch.Tensor,
    has_boxes: bool,
) -> _Candidates:
    heads, regions = model.all_heads[head_index], model.predict_regions(features, sizes, _MIN_OBJECTNESS, 0, head_index)
    kept = nms_top_k(
        regions.boxes * (regions.objectness >= _MIN_OBJECTNESS)[..., None], _CANDIDATE_IOU, _MAX_CANDIDATES
    )
    kept = kept[kept >= 0]
    given_embeddings = heads.fine_grained(features, heads.standardise(features), given[None], sizes)[0]
    embeddings = normalize_embeddings(torch.cat([given_embeddings, regions.embeddings[0, kept]]))
    boxes = torch.cat([given, regions.boxes[0, kept]])
    objectness = F.pad(regions.objectness[0, kept], (len(given), 0), value=_MIN_OBJECTNESS)
    center_distances = ((boxes[:, :2] + boxes[:, 2:]) / sizes - 1).square().sum(1)
    saliency = objectness.log() + 0.5 * compute_areas(boxes).log() - center_distances
    if has_boxes:
        objectness = objectness * (compute_iou(given, boxes).amax(0) > _CANDIDATE_IOU)
    return _Candidates(boxes.cpu(), embeddings.cpu(), saliency.cpu(), has_boxes * len(given), float(objectness.max()))


def _fit_class(
    images: Sequence[_Candidates], counterexamples: Sequence[_Candidates]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the class's weights [E] and bias."""
    selected = _select_positives(images)
    positives = torch.stack([image.embeddings[rows].mean(0) for image, rows in zip(images, selected, strict=True)])
    negatives = list(map(_select_negatives, images, selected))
    counter_embeddings = torch.cat([positives[:0], *(image.embeddings for image in counterexamples)])

    def fit_images(indices: list[int]) -> torch.Tensor:
        surroundings = torch.cat([negatives[index] for index in indices])
        weights = F.pad(torch.ones(len(surroundings)) / len(indices), (0, len(counter_embeddings)), value=1)
        return _fit_direction(positives[indices].mean(0), torch.cat([surroundings, counter_embeddings]), weights)

    thresholds = [torch.tensor([_PRIOR_THRESHOLD])]
    ratios = torch.tensor([1 if image.given_count else _UNBOXED_THRESHOLD_RATIO for image in images])
    for fold in range(min(len(images), _FOLD_COUNT) if len(images) > 1 else 0):
        other_indices = [index for index in range(len(images)) if index % _FOLD_COUNT != fold]
        thresholds.append((ratios * (positives @ fit_images(other_indices)))[fold::_FOLD_COUNT])
    threshold = torch.cat(thresholds).mean().clamp(*_THRESHOLD_RANGE)
    direction = fit_images(list(range(len(images))))
    if counterexamples:
        threshold = threshold.maximum((counter_embeddings @ direction).max() + _COUNTEREXAMPLE_GAP)
        if (positives @ direction).max() < threshold:
            raise ValueError("The counterexamples cannot be told from the examples. Remove any that shows the class.")
    return _LOGIT_SCALE * direction, -_LOGIT_SCALE * threshold


def _fit_direction(positive: torch.Tensor, negatives: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return a unit vector towards ``positive`` [E], and away from the ``negatives`` [N, E] that it would accept."""
    direction = positive = F.normalize(positive, dim=0)
    for _ in range(_ITERATION_COUNT):
        errors = weights * (_LOGIT_SCALE * (negatives @ direction - _HARD_NEGATIVE_SIMILARITY)).sigmoid()
        target = F.normalize(positive - errors @ negatives / (errors.sum() + 1), dim=0)
        direction = F.normalize(direction + target, dim=0)  # A full step would oscillate.
    return direction


def _select_positives(images: Sequence[_Candidates]) -> list[slice]:
    """Select each image's given boxes, or else its salient box that is most similar to the other images'."""

    def select_boxes(image: _Candidates, others: torch.Tensor) -> slice:
        best = int((image.saliency + _CONSISTENCY_WEIGHT * image.embeddings @ F.normalize(others, dim=0)).argmax())
        return slice(image.given_count) if image.given_count else slice(best, best + 1)

    selected = [select_boxes(image, torch.zeros_like(image.embeddings[0])) for image in images]
    for _ in range(3):
        means = torch.stack([image.embeddings[rows].mean(0) for image, rows in zip(images, selected, strict=True)])
        selected = list(map(select_boxes, images, means.sum(0) - means))
    return selected


def _select_negatives(image: _Candidates, positives: slice) -> torch.Tensor:
    """Return the embeddings [N, E] of the objects beside the positives, and of those that enclose a given box."""
    areas, boxes = compute_areas(image.boxes), image.boxes
    intersections, own_areas = compute_intersection_areas(boxes[positives], boxes), areas[positives, None]
    is_negative = (intersections / areas.minimum(own_areas)).amax(0) < _MAX_NEGATIVE_OVERLAP
    if image.given_count:
        is_enclosing = (intersections / own_areas).amax(0) > _MIN_ENCLOSED_FRACTION
        is_negative |= is_enclosing & (compute_iou(boxes[positives], boxes).amax(0) < _MAX_NEGATIVE_OVERLAP)
    else:
        is_negative &= image.embeddings @ image.embeddings[positives][0] < _MAX_UNBOXED_NEGATIVE_SIMILARITY
    return image.embeddings[is_negative]

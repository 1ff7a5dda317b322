"""Transfer of a model's weights to a new set of classes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rfcn3000.config import get_custom_class_id
from rfcn3000.data.transforms import convert_to_batch
from rfcn3000.model.class_scorer import OutOfVocabularyHead
from rfcn3000.model.rfcn import RFCN
from rfcn3000.model.rpn import count_proposals
from rfcn3000.superclasses.mapping import SuperclassAssignment
from rfcn3000.training.data_loader import TrainingDataset
from rfcn3000.vocabulary.lookup import ClassEntry, ClassNameResolver, normalize_class_name

_STATISTICS_IMAGE_COUNT = 6


@torch.no_grad()
def initialize_from_pretrained(source: RFCN, dataset: TrainingDataset, assignment: SuperclassAssignment) -> RFCN:
    """Return the model from which a run starts: ``source``, adapted to the dataset's classes and image size."""
    train, config = dataset.data.splits.train, dataset.config
    object_count = np.quantile(np.bincount(train.samples.image_indices), 0.95)  # In a crowded image.
    model = replace_classes(
        source,
        train.classes,
        train.wnids,
        assignment,
        image_size=config.image_size,
        largest_zoom=config.max_scale_factor,
        proposals=max(source.config.proposals, count_proposals(object_count)),
        blend=config.recipe == "quick",  # The papers' losses give the RPN no score that is worth fusing.
    )
    if not model.heads.standardise.is_fitted:
        images = (convert_to_batch(dataset[index].image) for index in range(_STATISTICS_IMAGE_COUNT))
        model.heads.standardise.fit([model.backbone(pixels.to(model.device)) for pixels in images])
    return model


@torch.no_grad()
def replace_classes(
    source: RFCN,
    names: Sequence[str],
    wnids: Sequence[str | None],
    assignment: SuperclassAssignment,
    **config_changes: Any,
) -> RFCN:
    """Build a model whose classifier has exactly these classes. A class that ``source`` knows keeps its weights.

    Args:
        source: It is not modified.
        names: The new classes.
        wnids: Their WordNet ids, where those are known.
        assignment: Their superclasses.
        config_changes: Other fields of ``ModelConfig``.

    Returns:
        A model that shares the backbone of ``source`` and retains its heads. These classes are the active ones.
    """
    classes = {name: get_custom_class_id(name) for name in names}
    retained_indices = _select_retained_heads(source, names)
    retained = [source.config.head_configs[index] for index in retained_indices]
    config = replace(
        source.config,
        classes=classes,
        superclass_of=assignment.superclass_of,
        grouping=assignment.origin,
        open_vocabulary=False,
        nested_iou=1,
        added=[],
        joint_softmax=source.config.design == "pyramid",
        retained=[replace(own, retained=[], trained_image_hashes=[]) for own in retained],
        **config_changes,
    )
    model = RFCN(config, source.backbone, [ClassEntry(*entry) for entry in classes.items()])
    for heads, index in zip(model.retained_heads, retained_indices, strict=True):
        heads.load_state_dict(source.all_heads[index].state_dict())
    state, source_state = model.heads.state_dict(), source.heads.state_dict()
    is_same_classifier = list(classes) == list(source.config.classes)
    state |= {
        name: source_state[name]
        for name in state
        if name in source_state and (is_same_classifier or not name.startswith("rejector."))
    }
    resolver = ClassNameResolver(source.config.classes, source.config.open_vocabulary)
    class_ids = [entry.id if entry else "" for entry in map(resolver.find_class, names, wnids)]
    state["fine_grained.classifier.weight"], state["fine_grained.classifier.bias"] = get_class_weights(
        source, class_ids
    )
    if (config.classes, config.superclass_of) != (source.config.classes, source.config.superclass_of):
        level_count = len(model.heads.locator.objectness.score_maps)
        for name in (name for name in state if ".score_maps." in name):
            state[name] = _convert_score_maps(state[name], config.bins, config.superclasses, level_count)
    model.heads.load_state_dict(state)
    return model.train(source.training)


def get_class_weights(source: RFCN, class_ids: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return weights [C, E] and biases [C]: the source's or its backbone's where they have the class, else zeros."""
    classifier = source.heads.fine_grained.classifier
    weight, bias = OutOfVocabularyHead(class_ids, source.config, source.backbone).get_class_weights(classifier)
    index_of = {class_id: index for index, class_id in enumerate(source.config.classes.values())}
    labels = [label for label, class_id in enumerate(class_ids) if class_id in index_of]
    indices = [index_of[class_ids[label]] for label in labels]
    weight[labels], bias[labels] = classifier.weight[indices], classifier.bias[indices]
    return weight, bias


def _select_retained_heads(source: RFCN, names: Sequence[str]) -> list[int]:
    """Return the indices in ``source.all_heads`` of the trained heads with a class that no later heads replace."""
    later_names, indices = set(map(normalize_class_name, names)), []
    for index, config in reversed(list(enumerate(source.config.head_configs))):
        own_names = set(map(normalize_class_name, [*config.classes, *config.added]))
        if source.all_heads[index].standardise.is_fitted and (config.open_vocabulary or own_names - later_names):
            indices.append(index)
        later_names |= own_names
    return indices[::-1]


def _convert_score_maps(values: torch.Tensor, bin_count: int, superclass_count: int, level_count: int) -> torch.Tensor:
    """Convert the weights or biases of score maps to another K. Each superclass gets 1 / K of the objectness."""
    maps = values.unflatten(0, (-1, bin_count**2))
    background, objects, deltas = maps[:1], maps[1:-4], maps[-4:]
    shared = objects.mean(0, keepdim=True)
    if values.ndim == 1:
        shared = shared + math.log(len(objects) / superclass_count) / level_count  # The levels' votes are summed.
    return torch.cat([background, shared.expand(superclass_count, *shared.shape[1:]), deltas]).flatten(0, 1)

"""The training datasets that sources.toml describes."""

import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path

from recipes.shipped.model_labels import FILE_NAME, ModelLabels, add_model_labels
from rfcn3000.data.dataset import Samples
from rfcn3000.data.formats.coco import read_coco
from rfcn3000.training.data_loader import compute_class_weights
from rfcn3000.vocabulary.lookup import ClassNameResolver
from rfcn3000.vocabulary.table import ANY_OBJECT, PERSON, get_hypernyms

_GT_WEIGHT_RANGE = 0.8, 2.5
_MODEL_LABELED_SHARE = 0.6  # The minimum share of a source's samples that its model-labeled images get.


@dataclass(frozen=True)
class SourceConfig:
    probability: float
    long_side: tuple[int, int]
    background_weight: float
    exhaustive: bool = True
    object_centric: bool = False
    classes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    name: str
    config: SourceConfig
    samples: Samples  # Its labels index Corpus.class_ids.
    labels: range  # Those of its own classes.
    query_labels: range = range(0)  # Those of its model-labeled classes.


@dataclass(frozen=True)
class Corpus:
    sources: list[Source]
    class_ids: list[str]  # For each class of each source in turn: its own, then its model-labeled ones.
    class_weights: list[float]


def read_source_configs(data_directory: Path) -> dict[str, SourceConfig]:
    """Return the entries of sources.toml whose dataset exists in ``data_directory``."""
    entries = tomllib.loads(Path(__file__).with_name("sources.toml").read_text())
    return {name: SourceConfig(**entries[name]) for name in entries if (data_directory / name / "train.json").exists()}


def read_corpus(data_directory: Path, model_classes: dict[str, str]) -> Corpus:
    """Read the datasets of sources.toml that exist in ``data_directory``, for a model with these {name: id} classes."""
    resolver, corpus = ClassNameResolver(model_classes), Corpus([], [], [])
    for name, config in read_source_configs(data_directory).items():
        dataset = read_coco(data_directory / name / "train.json")
        pairs = zip(dataset.classes, dataset.wnids, strict=True)
        class_ids = [_resolve_class_id(resolver, config, class_name, wnid) for class_name, wnid in pairs]
        labels = range(len(corpus.class_ids), len(corpus.class_ids) + len(class_ids))
        samples = dataset.samples.relabel([label if key else -1 for label, key in zip(labels, class_ids, strict=True)])
        weights = compute_class_weights(dataset).sqrt().clamp(*_GT_WEIGHT_RANGE)
        corpus.class_ids.extend(key or ANY_OBJECT for key in class_ids)
        corpus.class_weights.extend([1.0] * len(labels) if config.object_centric else weights.tolist())
        source, path = Source(name, config, samples, labels), data_directory / name / FILE_NAME
        corpus.sources.extend(_merge_model_labels(source, path, corpus) if path.exists() else [source])
    kinds = {source.config.object_centric for source in corpus.sources}
    if kinds != {False, True}:
        raise FileNotFoundError(
            f"{data_directory} must hold a scene dataset and an object-centric one from sources.toml."
        )
    return corpus


def _merge_model_labels(source: Source, path: Path, corpus: Corpus) -> list[Source]:
    """Split a source into its images with model-labeled boxes and the rest, and add their classes to ``corpus``."""
    model_labels, config = ModelLabels.load(path), source.config
    samples, is_labeled = add_model_labels(source.samples, corpus.class_ids, model_labels, config.exhaustive)
    query_labels = range(len(corpus.class_ids), len(corpus.class_ids) + len(model_labels.class_ids))
    corpus.class_ids.extend(model_labels.class_ids.tolist())
    corpus.class_weights.extend(model_labels.class_weights.tolist())
    share = max(_MODEL_LABELED_SHARE, float(is_labeled.mean()))
    labeled = replace(source, name=f"{source.name}, model-labeled", query_labels=query_labels)
    return [
        replace(
            part, config=replace(config, probability=weight * config.probability), samples=samples.select_images(mask)
        )
        for part, mask, weight in ((labeled, is_labeled, share), (source, ~is_labeled, 1 - share))
        if mask.any()
    ]


def _resolve_class_id(resolver: ClassNameResolver, config: SourceConfig, name: str, wnid: str | None) -> str:
    if config.object_centric:  # The teacher has no class for people.
        return PERSON if wnid and PERSON in get_hypernyms(wnid) else ANY_OBJECT
    if name in config.classes:
        return config.classes[name]
    return (resolver.find_class(name) or resolver.resolve_name(name)).id

"""The packaged class table: the WordNet synsets that the backbone and the named lists use."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

PERSON = "n00007846"
ANY_OBJECT = "any"  # The class id that set_classes("objects") activates. Every class is its hyponym.


class Synset(NamedTuple):
    """One row of classes.tsv."""

    id: str  # The WordNet id.
    tier: str  # "default": in the default vocabulary; "people": a hyponym of person; otherwise "extra".
    is_in_backbone: bool  # Whether the pretrained backbone has classifier weights for it.
    name: str  # Unique among the default classes.
    lemmas: list[str]
    parents: list[str]  # The ids of the direct hypernyms.


@cache
def get_synsets() -> dict[str, Synset]:
    """Get the class table, which is parsed on the first call.

    Returns:
        {WordNet id: synset}. Callers share the dict and must not modify it.
    """
    synsets = {}
    for line in read_resource("classes.tsv").splitlines()[1:]:
        wnid, tier, is_in_backbone, name, lemma_field, parent_field = line.split("\t")
        lemmas, parents = lemma_field.split("|"), parent_field.split(",") if parent_field else []
        synsets[wnid] = Synset(wnid, tier, is_in_backbone == "1", name or lemmas[0], lemmas, parents)
    return synsets


def get_default_classes() -> dict[str, str]:
    """Get the default vocabulary.

    Returns:
        {class name: WordNet id}, in order of id.
    """
    return {synset.name: wnid for wnid, synset in get_synsets().items() if synset.tier == "default"}


@cache
def get_named_lists() -> dict[str, dict[str, str]]:
    """Get the class lists of COCO, VOC, ImageNet and LVIS.

    Returns:
        {list name: {class name: WordNet id}}, in each dataset's order. Callers share the dict and must not modify it.
    """
    named_lists: dict[str, dict[str, str]] = json.loads(read_resource("lists.json"))
    return named_lists


@cache
def get_hypernyms(wnid: str) -> tuple[str, ...]:
    """Get the transitive hypernyms of a class.

    Args:
        wnid: A class id. An id that is not in the table has no hypernyms.

    Returns:
        ``wnid``, followed by the ids of its hypernyms from most to least specific.
    """
    parents = get_synsets()[wnid].parents if wnid in get_synsets() else []
    hypernyms = dict.fromkeys(hypernym for parent in parents for hypernym in get_hypernyms(parent))
    return wnid, *sorted(hypernyms, key=lambda hypernym: -len(get_hypernyms(hypernym)))


def get_hyponyms(wnid: str) -> list[str]:
    """Get the transitive hyponyms of a class.

    Args:
        wnid: A class id. An id that is not in the table has no hyponyms.

    Returns:
        ``wnid``, followed by the ids of its hyponyms in breadth-first order.
    """
    queue = [wnid]
    for parent in queue:
        queue.extend(_get_children_index().get(parent, []))
    return list(dict.fromkeys(queue))


def collect_hypernyms(wnids: Iterable[str]) -> set[str]:
    """Collect the transitive hypernyms of many classes, in time linear in the size of the result.

    Args:
        wnids: Class ids.

    Returns:
        ``wnids`` and the ids of their hypernyms.
    """
    synsets, collected = get_synsets(), set(wnids)
    frontier = collected & synsets.keys()
    while frontier := {parent for wnid in frontier for parent in synsets[wnid].parents} - collected:
        collected |= frontier
    return collected


@cache
def get_scorable_ids() -> frozenset[str]:
    """Get the ids of the backbone's classes and their hypernyms, which every open-vocabulary model can score."""
    return frozenset(collect_hypernyms(wnid for wnid, synset in get_synsets().items() if synset.is_in_backbone))


@cache
def _get_children_index() -> dict[str, list[str]]:
    children_by_parent = defaultdict(list)
    for wnid, synset in get_synsets().items():
        for parent in synset.parents:
            children_by_parent[parent].append(wnid)
    return children_by_parent


def read_resource(file_name: str) -> str:
    """Read one of this package's data files."""
    return (files("rfcn3000.vocabulary") / file_name).read_text(encoding="utf-8")

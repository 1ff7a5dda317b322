"""From class names to scorers, with a cache for the ``classes`` argument of a single call."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import cast
from weakref import WeakKeyDictionary, proxy

import torch

from rfcn3000.model.class_scorer import ClassScorer, warn_about_unscorable_classes
from rfcn3000.model.rfcn import RFCN

_MAX_CACHED_SCORERS = 8  # For each model. On CUDA, each scorer keeps its own graphs and their memory.
_Names = tuple[str, ...]
_SCORER_CACHES: WeakKeyDictionary[RFCN, Callable[[_Names, torch.device, ClassScorer], ClassScorer]] = (
    WeakKeyDictionary()
)


def parse_classes(classes: str | Iterable[str] | None) -> _Names | None:
    """Convert a ``classes`` argument to a tuple, which is hashable and can be iterated again."""
    if classes is None:
        return None
    names = tuple(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else (classes,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"classes must be names or WordNet ids, such as ['person', 'dog'], got {name!r}.")
    return names


def create_scorer(model: RFCN, classes: str | Iterable[str] | None) -> ClassScorer:
    """Resolve class names as ``Detector.set_classes`` describes, and build their scorer. None selects all classes."""
    resolver = model.create_class_resolver()
    scorer = model.create_class_scorer(None if classes is None else resolver.resolve_names(classes))
    warn_about_unscorable_classes(scorer.unscorable_names)
    return scorer


def get_scorer(model: RFCN, classes: str | Iterable[str] | None) -> ClassScorer:
    """Return the cached scorer of these classes, or for None the model's active one. Threads may call it at once."""
    if (names := parse_classes(classes)) is None:
        return model.class_scorer
    if (cache := _SCORER_CACHES.get(model)) is None:
        weak_model = cast(RFCN, proxy(model))  # A strong reference from the value would keep the key alive.
        cache = lru_cache(_MAX_CACHED_SCORERS)(lambda names, *_: create_scorer(weak_model, names))
        cache = _SCORER_CACHES.setdefault(model, cache)
    return cache(names, model.device, model.class_scorer)  # The active classes affect the sense of a name.

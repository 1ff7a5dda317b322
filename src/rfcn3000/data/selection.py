"""Map splits to one class list, and select, rename or merge its classes."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rfcn3000.data.dataset import DetectionDataset, clean_class_name

# The names to keep, or {new name: old name or names}.
type ClassSelection = Sequence[str] | Mapping[str, str | Sequence[str]]
type _ClassGroups = list[tuple[str, list[str]]]  # Each output class's name and the names of its members.

_MAX_LISTED_NAMES = 30


def unify_classes(
    datasets: Sequence[DetectionDataset], selection: ClassSelection | None = None
) -> list[DetectionDataset]:
    """Relabel datasets to one list of unique class names.

    Args:
        datasets: Datasets whose classes are matched by name.
        selection: The names to keep, or a mapping from each new name to the names that it replaces. By default, all
            names in order of first appearance.

    Returns:
        The relabeled datasets, without the boxes of unselected classes.
    """
    names_by_dataset = _disambiguate_names(datasets)
    wnid_by_name: dict[str, str | None] = {}
    for dataset, names in zip(datasets, names_by_dataset, strict=True):
        for name, wnid in zip(names, dataset.wnids, strict=True):
            wnid_by_name[name] = wnid_by_name.get(name) or wnid

    groups = _parse_selection(list(wnid_by_name) if selection is None else selection)
    label_by_name: dict[str, int] = {}
    for label, (_, members) in enumerate(groups):
        for name in members:
            if name not in wnid_by_name:
                raise ValueError(_format_unknown_class_error(name, list(wnid_by_name)))
            if label_by_name.setdefault(name, label) != label:
                raise ValueError(f"classes uses {name!r} twice.")
    classes = [name for name, _ in groups]
    wnids = [wnid_by_name[members[0]] if len(members) == 1 else None for _, members in groups]
    known_frequencies = {name: value for dataset in datasets for name, value in dataset.frequencies.items()}
    frequencies = {name: known_frequencies.get(members[0], "") for name, members in groups if len(members) == 1}
    fields: dict[str, Any] = {"classes": classes, "wnids": wnids, "frequencies": frequencies}
    unified = []
    for dataset, names in zip(datasets, names_by_dataset, strict=True):
        samples = dataset.samples.relabel([label_by_name.get(name, -1) for name in names])
        class_ids = dataset.class_ids and _get_group_ids(groups, names, dataset.class_ids)
        unified.append(replace(dataset, samples=samples, class_ids=class_ids, **fields))
    return unified


def _disambiguate_names(datasets: Sequence[DetectionDataset]) -> list[list[str]]:
    """Return each dataset's class names, appending the WordNet id to a name that has several, such as "crane"."""
    pairs_by_dataset = [list(zip(dataset.classes, dataset.wnids, strict=True)) for dataset in datasets]
    wnid_counts = Counter(name for name, wnid in {pair for pairs in pairs_by_dataset for pair in pairs} if wnid)
    ambiguous = {name for name, count in wnid_counts.items() if count > 1}
    return [[f"{n} ({wnid})" if wnid and n in ambiguous else n for n, wnid in pairs] for pairs in pairs_by_dataset]


def _get_group_ids(groups: _ClassGroups, names: list[str], ids: list[Any]) -> list[Any]:
    """Return the id of each group's first member in this dataset, or None if only another split has the class."""
    id_by_name = dict(zip(names[::-1], ids[::-1], strict=True))
    return [next((id_by_name[name] for name in members if name in id_by_name), None) for _, members in groups]


def _parse_selection(selection: ClassSelection) -> _ClassGroups:
    if isinstance(selection, Mapping):
        return [(new_name, _clean_names(old_names)) for new_name, old_names in selection.items()]
    return [(name, [name]) for name in _clean_names(selection)]


def _clean_names(names: str | Sequence[str]) -> list[str]:
    return [clean_class_name(str(name)) for name in ([names] if isinstance(names, str) else names)]


def _format_unknown_class_error(name: str, known_names: list[str]) -> str:
    if len(known_names) <= _MAX_LISTED_NAMES:
        return f"The dataset has no class {name!r}. Its classes are: {', '.join(known_names)}."
    by_lower_case = {known_name.lower(): known_name for known_name in known_names}
    closest = [by_lower_case[match] for match in difflib.get_close_matches(name.lower(), by_lower_case, 5, 0)]
    return f"The dataset has no class {name!r}. The closest of its {len(known_names)} names are: {', '.join(closest)}."

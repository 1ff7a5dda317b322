"""Parse and serialize superclass maps: the two handwritten forms, and the versioned JSON format."""

import json
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

from rfcn3000.vocabulary.lookup import normalize_class_name

FORMAT_VERSION = 1
Groups = dict[str, list[str]]  # {group name: class names}
_EXPECTED_FORMS = 'Expected {"group": ["class", ...], ...} or {"class": group name or index, ...}'


def encode_json(groups: Groups, aliases: Mapping[str, str]) -> str:
    """Serialize a map in the current format version.

    Args:
        groups: {group name: class names}.
        aliases: {class name: alias}, for the classes that have one.

    Returns:
        JSON text with one class and its alias per line.
    """
    members = {group: {name: aliases.get(name) for name in classes} for group, classes in groups.items()}
    return json.dumps({"version": FORMAT_VERSION, "groups": members}, indent=2, ensure_ascii=False) + "\n"


def decode_json(content: bytes) -> Any:
    """Decode a map file, and check its format version.

    Args:
        content: JSON in UTF-8, UTF-16 or UTF-32.

    Returns:
        The input for ``parse_mapping``, without the ``version`` and ``groups`` envelope.
    """
    try:
        document = json.loads(content, object_pairs_hook=_build_unique_dict)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("The file is empty.") from None
        excerpt = error.doc[max(0, error.pos - 20) : error.pos + 20]
        hint = "JSON requires double quotes, and allows no comments or trailing commas."
        raise ValueError(f"{error}, near {excerpt!r}. {hint}") from None
    if not isinstance(document, dict):
        return document
    if str(document.get("version")).replace(".", "", 1).isdecimal():
        version = document.pop("version")
        if float(version) > FORMAT_VERSION:
            raise ValueError(f"The file has format version {version}. Upgrade rfcn3000 to open it.")
    return document["groups"] if isinstance(document.get("groups"), dict) else document


def parse_mapping(mapping: Any) -> tuple[Groups, dict[str, str]]:
    """Validate a map and convert it to groups.

    Args:
        mapping: {class: group name or index}, {group: [classes]} or {group: {class: alias}}.

    Returns:
        The groups in order of superclass id, and {class name: alias}.
    """
    if not isinstance(mapping, Mapping):
        raise ValueError(f"{_EXPECTED_FORMS}, got a {type(mapping).__name__}.")
    class_lists = {
        key: value for key, value in mapping.items() if isinstance(value, Collection) and not isinstance(value, str)
    }
    if class_lists and (scalar_keys := [key for key in mapping if key not in class_lists]):
        raise ValueError(
            f"The value of {next(iter(class_lists))!r} is a list of classes, but the value of {scalar_keys[0]!r} "
            f"is not. {_EXPECTED_FORMS}."
        )
    pairs = (
        [(name, group) for group, names in class_lists.items() for name in names] if class_lists else mapping.items()
    )

    group_by_class: dict[str, str] = {}
    group_by_normalized_name: dict[str, str] = {}  # The first spelling of a group name is kept.
    for raw_name, raw_group in pairs:
        name, group = _parse_name(raw_name, "a class"), _parse_name(raw_group, f"the group of {raw_name!r}").strip()
        group = group_by_normalized_name.setdefault(normalize_class_name(group), group)
        if group_by_class.setdefault(name, group) != group:
            raise ValueError(f"The class {name!r} is in two groups, {group_by_class[name]!r} and {group!r}.")
    if not group_by_class:
        raise ValueError(f"The map has no classes. {_EXPECTED_FORMS}.")

    group_names = list(group_by_normalized_name.values())
    if "".join(group_names).isdecimal():
        group_names.sort(key=int)
    groups: Groups = {group: [] for group in group_names}
    for name, group in group_by_class.items():
        groups[group].append(name)
    alias_pairs = [pair for names in class_lists.values() if isinstance(names, Mapping) for pair in names.items()]
    return groups, {name: _parse_name(alias, f"the alias of {name!r}") for name, alias in alias_pairs if alias}


def _parse_name(value: Any, description: str) -> str:
    if isinstance(value, str) and value.strip():
        return str(value)
    if isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0 and float(value).is_integer():
        return str(int(float(value)))
    raise ValueError(f"Expected a name or a non-negative integer for {description}, got {value!r:.80}.")


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"Duplicate key {key!r}.")
        entries[key] = value
    return entries

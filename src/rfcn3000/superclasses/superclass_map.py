"""The map from classes to superclasses, with lookup by WordNet id, name or synonym."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from PIL import Image

from rfcn3000.checkpoint import PathLike
from rfcn3000.data.dataset import DetectionDataset
from rfcn3000.data.paths import normalize_path_name
from rfcn3000.superclasses.contact_sheet import draw_contact_sheet
from rfcn3000.superclasses.crops import open_crop_source
from rfcn3000.superclasses.hierarchy import find_related_superclass
from rfcn3000.superclasses.map_format import decode_json, encode_json, parse_mapping
from rfcn3000.utils.file_io import save_bytes
from rfcn3000.utils.terminal import escape_control_characters, escape_error_messages
from rfcn3000.vocabulary.lookup import ClassNameResolver, normalize_class_name
from rfcn3000.vocabulary.table import get_named_lists, get_synsets

_MAX_NAMES_IN_MESSAGE = 10


@dataclass(frozen=True, repr=False)
class Superclasses:
    """A partition of classes into superclasses. Create one with ``build_superclasses``, ``load`` or ``from_dict``.

    Attributes:
        groups: {group name: class names}. The index of a group is its superclass id.
        aliases: {class name: its WordNet id}, or {WordNet id: its name} for a class that is named by id.
    """

    groups: dict[str, list[str]]
    aliases: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, mapping: Mapping[Any, Any]) -> Self:
        """Create a map from a dict.

        Args:
            mapping: {class: superclass id or group name}, or {group name: [classes]}.

        Returns:
            The map. Numbered groups are sorted by number, and named groups keep their input order.
        """
        groups, aliases = parse_mapping(mapping)
        classes = [name for members in groups.values() for name in members]
        return cls(groups, build_aliases(classes, [None] * len(classes)) | aliases)

    @classmethod
    @escape_error_messages()
    def load(cls, path: PathLike) -> Self:
        """Read a map from a JSON file.

        Args:
            path: A file written by ``save``, or one in either form that ``from_dict`` accepts.

        Returns:
            The map.
        """
        try:
            return cls.from_dict(decode_json(Path(path).expanduser().read_bytes()))
        except (ValueError, RecursionError) as error:
            cause = "It is nested too deeply." if isinstance(error, RecursionError) else error
            raise ValueError(f"Cannot read {path} as a JSON map of superclasses: {cause}") from None

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the map as JSON.

        Args:
            path: The output file.
            overwrite: Whether to replace a file that has other content.
        """
        save_bytes(Path(path).expanduser(), encode_json(self.groups, self.aliases).encode(), overwrite)

    @property
    def superclass_of(self) -> dict[str, int]:
        """{class name as spelled in the data: superclass id, from 0 to K - 1}."""
        return {name: index for index, classes in enumerate(self.groups.values()) for name in classes}

    def ids_for(self, classes: Sequence[str], wnids: Sequence[str | None] | None = None) -> list[int]:
        """Look up the superclass of each class by WordNet id, name or synonym, then by its hyponyms or hypernyms.

        Args:
            classes: Class names. Case, spaces, hyphens and underscores are ignored.
            wnids: The WordNet id of each class, or None where it is unknown.

        Returns:
            One superclass id per class. The superclasses that occur are renumbered consecutively from 0.

        Raises:
            ValueError: A class is missing from the map, or matches classes in different groups.
        """
        return renumber_superclasses(classes, find_superclass_ids(self, classes, wnids))

    def contact_sheet(self, data: PathLike | DetectionDataset, columns: int = 10) -> Image.Image:
        """Draw one row per superclass, with one thumbnail per class.

        Args:
            data: The source of the thumbnails: a directory with one subdirectory per class, or a detection dataset.
            columns: The maximum number of classes per row.

        Returns:
            An RGB image. Classes that ``data`` does not contain are omitted.
        """
        source = open_crop_source(data, hash_images=False)  # Any image may be a thumbnail.
        name_index = ClassNameIndex(self.superclass_of, self.aliases)
        class_indices = {
            match: class_index
            for class_index, (name, wnid) in enumerate(zip(source.classes, source.wnids, strict=True))
            for match in name_index.find_matches(name, wnid)
        }
        rows = {
            title: [(self._get_display_name(name), class_indices[name]) for name in classes if name in class_indices]
            for title, classes in zip(self._format_titles(), self.groups.values(), strict=True)
        }
        return draw_contact_sheet({title: row for title, row in rows.items() if row}, source, columns)

    def __repr__(self) -> str:
        return f"Superclasses({len(self.groups)} groups of {len(self.superclass_of)} classes)"

    def __str__(self) -> str:
        """List the classes of each group."""
        lines = []
        for title, classes in zip(self._format_titles(), self.groups.values(), strict=True):
            # Non-breaking spaces prevent a line break inside a name.
            names = ", ".join(self._get_display_name(name).replace(" ", "\xa0") for name in classes)
            lines += textwrap.wrap(f"{title}: {names}", 120, subsequent_indent="    ", break_on_hyphens=False)
        return "\n".join(map(escape_control_characters, lines)).replace("\xa0", " ")

    def _format_titles(self) -> list[str]:
        return [
            f"{index}{'' if group == str(index) else f' {group}'} ({len(classes)})"
            for index, (group, classes) in enumerate(self.groups.items())
        ]

    def _get_display_name(self, name: str) -> str:
        is_wnid = re.fullmatch(r"n\d{8}", _normalize_name(name))
        return self.aliases.get(name, name) if is_wnid else name


def find_superclass_ids(
    superclasses: Superclasses, classes: Sequence[str], wnids: Sequence[str | None] | None
) -> list[int | None]:
    """Look up classes as ``Superclasses.ids_for`` does.

    Args:
        superclasses: The map.
        classes: Class names.
        wnids: The WordNet id of each class, or None where it is unknown.

    Returns:
        For each class, the index of its group, or None if the map has neither it nor a hyponym or hypernym of it.
    """
    superclass_of, superclass_by_wnid = superclasses.superclass_of, index_by_wnid(superclasses)
    name_index, resolver = ClassNameIndex(superclass_of, superclasses.aliases), ClassNameResolver({})
    superclass_ids: list[int | None] = []
    for name, wnid in zip(classes, wnids or [None] * len(classes), strict=True):
        matches = name_index.find_matches(name, wnid)
        if len({superclass_of[match] for match in matches}) > 1:
            raise ValueError(
                f"{name!r} is ambiguous in the superclass map: it matches {format_names(matches)}. "
                "Add it to the map with this exact spelling."
            )
        if matches:
            superclass_ids.append(superclass_of[matches[0]])
        else:
            entry = resolver.find_class(name, wnid)
            superclass_ids.append(find_related_superclass(entry.id, superclass_by_wnid) if entry else None)
    return superclass_ids


def index_by_wnid(superclasses: Superclasses) -> dict[str, int]:
    """Index a map by WordNet id.

    Args:
        superclasses: The map.

    Returns:
        {WordNet id: group index}, for the classes whose name or alias is in the class table.
    """
    return {
        key: superclass_id
        for name, superclass_id in superclasses.superclass_of.items()
        for key in map(_normalize_name, (name, superclasses.aliases.get(name, name)))
        if key in get_synsets()
    }


def renumber_superclasses(classes: Sequence[str], superclass_ids: Sequence[int | None]) -> list[int]:
    """Drop the unused groups, or raise a ValueError if a class has no group.

    Args:
        classes: Class names.
        superclass_ids: The result of ``find_superclass_ids``.

    Returns:
        Consecutive ids from 0, in the order of the groups.
    """
    if missing_names := [name for name, index in zip(classes, superclass_ids, strict=True) if index is None]:
        raise ValueError(
            f"The superclass map is missing {format_names(missing_names)}. Add each to a group, or build a new map."
        )
    used_ids = sorted({index for index in superclass_ids if index is not None})
    consecutive_ids: dict[int | None, int] = {superclass_id: index for index, superclass_id in enumerate(used_ids)}
    return [consecutive_ids[superclass_id] for superclass_id in superclass_ids]


class ClassNameIndex:
    """An index of the classes of a map by normalized name, WordNet id and synonym.

    Args:
        classes: The class names in the map.
        aliases: {class name: alias}, for the classes that have one.
    """

    def __init__(self, classes: Iterable[str], aliases: Mapping[str, str]) -> None:
        self._classes_by_name: dict[str, list[str]] = defaultdict(list)  # The keys include WordNet ids.
        self._classes_by_synonym: dict[str, list[str]] = defaultdict(list)
        for name in classes:
            for key in {_normalize_name(name), _normalize_name(aliases.get(name, name))}:
                self._classes_by_name[key].append(name)
        synsets = filter(None, map(get_synsets().get, self._classes_by_name))
        synonyms = [(lemma, synset.id) for synset in synsets for lemma in (synset.name, *synset.lemmas)]
        synonyms += [entry for named_list in get_named_lists().values() for entry in named_list.items()]
        for synonym, wnid in synonyms:
            self._classes_by_synonym[_normalize_name(synonym)] += self._classes_by_name.get(wnid, [])

    def find_matches(self, name: str, wnid: str | None) -> list[str]:
        """Look up a class by WordNet id, then by name, then by synonym.

        Args:
            name: The class name in the dataset.
            wnid: Its WordNet id, or None.

        Returns:
            The matching class names of the map: none if it is missing, and several if it is ambiguous.
        """
        key = _normalize_name(name)
        matches = self._classes_by_name.get(_normalize_name(wnid or name)) or self._classes_by_name.get(key, [])
        if not matches and not wnid:  # If the map lacks a known wnid, a synonym match is a different word sense.
            matches = self._classes_by_synonym.get(key, [])
        return [name] if name in matches else list(dict.fromkeys(matches))


def build_aliases(classes: Iterable[str], wnids: Iterable[str | None]) -> dict[str, str]:
    """Derive the ``aliases`` of a map.

    Args:
        classes: Class names, which may be WordNet ids.
        wnids: The WordNet id of each class, or None where it is unknown.

    Returns:
        {WordNet id: synset name} for classes named by id, and {name: WordNet id} for the others that have an id.
    """
    aliases = {}
    for name, wnid in zip(classes, wnids, strict=True):
        if synset := get_synsets().get(_normalize_name(name)):
            aliases[name] = synset.name
        elif wnid and wnid != name:
            aliases[name] = wnid
    return aliases


def format_names(names: list[str]) -> str:
    """Format class names for an error message.

    Args:
        names: Any number of names.

    Returns:
        The first ``_MAX_NAMES_IN_MESSAGE`` names in quotes, followed by the count of the rest.
    """
    omitted_count = len(names) - _MAX_NAMES_IN_MESSAGE
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, names[:_MAX_NAMES_IN_MESSAGE])) + suffix


def _normalize_name(name: str) -> str:
    return normalize_class_name(normalize_path_name(name))

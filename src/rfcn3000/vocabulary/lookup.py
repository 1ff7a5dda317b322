"""Resolve class names, everyday words and WordNet ids to a model's classes."""

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from rfcn3000.utils.terminal import emit_warning
from rfcn3000.vocabulary.lexicon import (
    PERSON_HYPONYM,
    find_lemma_synsets,
    find_qualified_senses,
    generate_spellings,
    get_senses,
)
from rfcn3000.vocabulary.search import format_suggestions, format_synset
from rfcn3000.vocabulary.spelling import normalize_class_name
from rfcn3000.vocabulary.table import (
    ANY_OBJECT,
    Synset,
    collect_hypernyms,
    get_named_lists,
    get_scorable_ids,
    get_synsets,
)

_MAX_WORD_LENGTH = 200  # Bounds the run time of the search for a name that is not one of the model's.
_ID_PATTERN = re.compile(r"(n\d{8})|.* \((n\d{8})\)")  # "n02129604" or "tiger (n02129604)"
_NEW_CLASS_HINT = "`add_class` learns a new class from a few images, and `train` from a dataset."


class ClassEntry(NamedTuple):
    """One active class: its display name and its class id."""

    name: str
    id: str


class ClassNameResolver:
    """Resolves class names for one model. It builds its indexes on first use, so it is cheap to construct.

    Args:
        classes: The model's classes, as {name: class id}. They take precedence over other senses of a name.
        open_vocabulary: Whether names outside ``classes`` are looked up in the lexicon and the class table.
    """

    def __init__(self, classes: Mapping[str, str], open_vocabulary: bool = True) -> None:
        self.open_vocabulary = open_vocabulary
        self._id_by_name = classes

    def resolve_names(self, names: str | Iterable[str]) -> list[ClassEntry]:
        """Resolve the argument of ``set_classes``. A duplicate class keeps its index, with a warning.

        Args:
            names: One or more inputs of ``resolve_name``, named lists such as "coco", or "objects".

        Returns:
            The classes in input order. A named list expands to those of its classes that are not yet included.
        """
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"Classes must be names or WordNet ids, got {name!r}.")
        dataset_ids = self._find_dataset_ids(set(names))
        active_classes: list[ClassEntry] = []
        first_name_by_id: dict[str, str] = {}
        for name in names:
            normalized_name = normalize_class_name(name)
            if name not in self._id_by_name and normalized_name in get_named_lists():
                members = get_named_lists()[normalized_name].items()
                entries = [self.find_class(member, wnid) or ClassEntry(member, wnid) for member, wnid in members]
                entries = [entry for entry in entries if entry.id not in first_name_by_id]
            elif normalized_name == "objects" and not self._get_own_id(name):
                entries = [ClassEntry("object", ANY_OBJECT)]
            else:
                entries = [ClassEntry(name, dataset_ids[name]) if name in dataset_ids else self.resolve_name(name)]
                if entries[0].id in first_name_by_id:
                    first_name = first_name_by_id[entries[0].id]
                    emit_warning(
                        f"{name!r} is the same class as {first_name!r}, so its detections are labeled {first_name!r}."
                    )
            active_classes += entries
            for entry in entries:
                first_name_by_id.setdefault(entry.id, entry.name)
        if not active_classes:
            raise ValueError("The class list is empty. Pass None for the whole vocabulary.")
        return active_classes

    def resolve_name(self, name: str) -> ClassEntry:
        """Resolve one name that a user typed.

        Args:
            name: A class name, a WordNet id, or an English noun in any common spelling, singular or plural.

        Returns:
            The class. A word keeps the caller's spelling, and a WordNet id is replaced by the name of its class.

        Raises:
            ValueError: ``name`` is unknown or ambiguous, is a kind of person, or could only score 0. The message gives
                the reason and the alternatives.
        """
        if class_id := self._get_own_id(name):
            return ClassEntry(name.strip(), class_id)
        if len(name) > _MAX_WORD_LENGTH:
            raise ValueError(f"Unknown class {name[:40]!r}..., which is longer than {_MAX_WORD_LENGTH} characters.")
        word = normalize_class_name(name)
        if self.open_vocabulary and (synset := _find_synset_by_id(word)):
            if not self._is_scorable(synset.id):
                raise ValueError(self._format_unscorable_error(name))
            return self._create_entry(synset)
        senses = self._find_senses(word)
        if senses is None:
            raise ValueError(self._format_unknown_error(name))
        if len(senses) > 1:
            candidates = _format_synset_list(get_synsets()[wnid] for wnid in senses)
            raise ValueError(f"{name!r} has several senses. Pass one or more of these WordNet ids:{candidates}")
        if senses and self._is_kind_of_person(senses[0]):
            raise ValueError(
                f"{name!r} is a kind of person. The model does not tell kinds of people apart, because appearance does "
                f"not reliably show age, gender, origin or role. Use 'person'.{self._format_other_senses(word)}"
            )
        if not senses or not self._is_scorable(senses[0]):
            raise ValueError(self._format_unscorable_error(name))
        return ClassEntry(name.strip(), senses[0])

    def find_class(self, name: str, wnid: str | None = None) -> ClassEntry | None:
        """Look up one of a dataset's class names, which may be a class that the model cannot score.

        Plurals and informal words do not match, since many datasets have an empty category "cars" beside "car". A name
        from COCO has its sense in COCO.

        Args:
            name: A class name, a synonym or a WordNet id.
            wnid: The WordNet id of the class, if known. With an open vocabulary, it determines the sense.

        Returns:
            The class, named as by ``resolve_name``, or None if ``name`` is unknown or ambiguous.
        """
        if self.open_vocabulary and wnid and normalize_class_name(wnid) in get_synsets():
            return ClassEntry(name.strip(), normalize_class_name(wnid))
        if class_id := self._get_own_id(name):
            return ClassEntry(name.strip(), class_id)
        if not self.open_vocabulary or wnid:
            return None
        word = normalize_class_name(name)
        if synset := _find_synset_by_id(word):
            return self._create_entry(synset)
        if class_id := get_named_lists()["coco"].get(word):
            return ClassEntry(name.strip(), class_id)
        senses = get_senses(word) or []
        if len(senses) == 1 and (synset := get_synsets().get(senses[0])):
            is_synonym = word in map(normalize_class_name, (synset.name, *synset.lemmas))
            return ClassEntry(name.strip(), synset.id) if is_synonym else None
        return None

    @cached_property
    def _id_by_normalized_name(self) -> dict[str, str]:
        return {normalize_class_name(name): class_id for name, class_id in self._id_by_name.items()}

    @cached_property
    def _name_by_id(self) -> dict[str, str]:
        return {class_id: name for name, class_id in self._id_by_name.items()}

    @cached_property
    def _own_and_hypernym_ids(self) -> set[str]:
        return collect_hypernyms(self._name_by_id)

    def _get_own_id(self, name: str) -> str | None:
        return self._id_by_name.get(name) or self._id_by_normalized_name.get(normalize_class_name(name))

    def _find_dataset_ids(self, names: set[str]) -> dict[str, str]:
        """Return {name: id} from each named list that ``names`` contains in full, except for the model's own names."""
        named_lists = get_named_lists().values() if self.open_vocabulary else ()
        members = [member for named_list in named_lists if named_list.keys() <= names for member in named_list.items()]
        return {name: wnid for name, wnid in members if not self._get_own_id(name)}

    def _find_senses(self, word: str) -> list[str] | None:
        """Find the class ids that a normalized word commonly means. None means that it is unknown."""
        for spelling in generate_spellings(word):
            if class_id := self._id_by_normalized_name.get(spelling):
                return [class_id]
            if self.open_vocabulary and (senses := get_senses(spelling)) is not None:
                return senses
        if not self.open_vocabulary:
            return None
        senses = list(filter(self._is_scorable, find_qualified_senses(word)))
        return [wnid for wnid in senses if wnid in self._name_by_id] or senses or None

    def _is_scorable(self, class_id: str) -> bool:
        return class_id in self._name_by_id or class_id in get_scorable_ids() or class_id in self._own_and_hypernym_ids

    def _is_kind_of_person(self, class_id: str) -> bool:
        synset = get_synsets().get(class_id)
        return class_id == PERSON_HYPONYM or (synset is not None and synset.tier == "people")

    def _create_entry(self, synset: Synset) -> ClassEntry:
        """Name a class. Append its id if the name alone would not resolve to it."""
        if name := self._name_by_id.get(synset.id):
            return ClassEntry(name, synset.id)
        word = normalize_class_name(synset.name)
        is_unique = (
            synset.tier != "people" and word not in self._id_by_normalized_name and get_senses(word) == [synset.id]
        )
        return ClassEntry(synset.name if is_unique else f"{synset.name} ({synset.id})", synset.id)

    def _format_unknown_error(self, name: str) -> str:
        if self.open_vocabulary:
            search_hint = "`rfcn3000 classes WORD` searches the vocabulary."
            return f"Unknown class {name!r}. {format_suggestions(name)}{search_hint} {_NEW_CLASS_HINT}"
        closest_names = difflib.get_close_matches(name, self._id_by_name, n=30, cutoff=0)
        return f"Unknown class {name!r}. This model has a closed vocabulary: {', '.join(closest_names)}."

    def _format_unscorable_error(self, name: str) -> str:
        other_senses = self._format_other_senses(normalize_class_name(name))
        reason = f"The model has no classifier weights for {name!r}, so it would always score 0."
        return f"{reason} {_NEW_CLASS_HINT}{other_senses}"

    def _format_other_senses(self, word: str) -> str:
        synsets = [
            synset for synset in find_lemma_synsets(word) if synset.tier != "people" and self._is_scorable(synset.id)
        ]
        return f" For another sense of the word, pass its WordNet id:{_format_synset_list(synsets)}" if synsets else ""


def _find_synset_by_id(word: str) -> Synset | None:
    match = _ID_PATTERN.fullmatch(word)
    return get_synsets().get(match[1] or match[2]) if match else None


def _format_synset_list(synsets: Iterable[Synset]) -> str:
    return "".join(f"\n  {format_synset(synset)}" for synset in synsets)

"""Search the class table, and format classes and suggestions for display."""

import difflib
from functools import cache

from rfcn3000.vocabulary.lexicon import get_lemma_index
from rfcn3000.vocabulary.spelling import derive_singular_forms, normalize_class_name
from rfcn3000.vocabulary.table import Synset, get_named_lists, get_scorable_ids, get_synsets

_MIN_SIMILARITY = 0.8  # Accepts a typing error, but not another word with the same ending.
_MAX_SUGGESTION_COUNT = 5


def format_synset(synset: Synset) -> str:
    """Format a synset for display.

    Args:
        synset: A row of the class table.

    Returns:
        One line with its id, name, synonyms and direct hypernym.
    """
    synonyms = [lemma for lemma in synset.lemmas if normalize_class_name(lemma) != normalize_class_name(synset.name)]
    details = [f"synonyms: {', '.join(synonyms)}"] if synonyms else []
    details += [f"hypernym: {get_synsets()[parent].lemmas[0]}" for parent in synset.parents[-1:]]
    return f"{synset.id}  {synset.name}  [{'; '.join(details)}]"


def search_synsets(query: str) -> list[Synset]:
    """Search the class table, excluding hyponyms of person and classes that the pretrained model cannot score.

    Args:
        query: A WordNet id, or a substring of a name or synonym.

    Returns:
        The matches, ranked by id or name, whole synonym, whole word, then substring. Ties list default classes first.
    """
    query, synsets = normalize_class_name(query), get_synsets()
    sort_keys: dict[str, tuple[int, bool]] = {query: (0, False)} if query in synsets else {}
    for lemma, senses in get_lemma_index().items():
        if query in lemma:
            lemma_rank = 1 if lemma == query else 2 if f" {query} " in f" {lemma} " else 3
            for synset in senses:
                sort_key = (0 if normalize_class_name(synset.name) == query else lemma_rank, synset.tier != "default")
                sort_keys[synset.id] = min(sort_key, sort_keys.get(synset.id, sort_key))
    return [synsets[wnid] for wnid in sorted(sort_keys, key=sort_keys.__getitem__) if _is_searchable(synsets[wnid])]


def format_suggestions(name: str) -> str:
    """Suggest default classes and named lists for an unknown name.

    Args:
        name: The unknown name.

    Returns:
        A sentence with up to five suggestions and a trailing space, or "" if no name is similar.
    """
    query, display_names = normalize_class_name(name), _get_display_names()
    # The last word of a phrase is usually its head noun, so it comes first.
    words = [form for word in query.split()[::-1] for form in (word, *derive_singular_forms(word))]
    matches = difflib.get_close_matches(query, display_names, cutoff=_MIN_SIMILARITY)
    matches += [word for word in words if word in display_names and display_names[word].lower() == word]
    matches += [other for other in display_names if f" {query} " in f" {other} "]
    suggestions = list(dict.fromkeys(display_names[match] for match in matches))[:_MAX_SUGGESTION_COUNT]
    return f"Did you mean {', '.join(map(repr, suggestions))}? " if suggestions else ""


def _is_searchable(synset: Synset) -> bool:
    return synset.tier == "default" or (synset.tier != "people" and synset.id in get_scorable_ids())


@cache
def _get_display_names() -> dict[str, str]:
    """Get {normalized name or lemma: name} for the default classes and the named lists."""
    display_names = {list_name: list_name for list_name in get_named_lists()}
    display_names |= {
        lemma: synset.name
        for lemma, senses in get_lemma_index().items()
        for synset in senses
        if synset.tier == "default"
    }
    return display_names | {normalize_class_name(name): name for name in display_names.values()}

"""Normalize the spelling and the grammatical number of class names."""

import unicodedata

# The detachment rules of WordNet's morphy, and those for -ves, as (plural suffix, singular suffix).
_PLURAL_SUFFIXES = (
    *(("s", ""), ("ses", "s"), ("xes", "x"), ("zes", "z"), ("ches", "ch"), ("shes", "sh"), ("oes", "o")),
    *(("men", "man"), ("ies", "y"), ("ves", "f"), ("ves", "fe")),
)
_MIN_SINGULAR_LENGTH = 2


def normalize_class_name(name: str) -> str:
    """Convert a class name to the form in which names are compared.

    Args:
        name: A class name or a WordNet id.

    Returns:
        The case-folded name, with each run of whitespace, hyphens and underscores replaced by one space, and stripped.
    """
    return " ".join(name.casefold().replace("-", " ").replace("_", " ").split())


def derive_singular_forms(word: str) -> list[str]:
    """Undo each regular plural suffix that a word ends in.

    Args:
        word: A normalized name.

    Returns:
        The candidates, most probable first. Not all of them are English words.
    """
    if word.endswith("ss"):
        return []
    forms = (word.removesuffix(plural) + singular for plural, singular in _PLURAL_SUFFIXES if word.endswith(plural))
    return [form for form in forms if len(form) >= _MIN_SINGULAR_LENGTH]


def compact_word(word: str) -> str:
    """Remove the spaces, punctuation and accents from a normalized name."""
    return (
        word if word.isascii() and word.isalnum() else "".join(filter(str.isalnum, unicodedata.normalize("NFKD", word)))
    )

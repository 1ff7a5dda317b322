"""The packaged lexicon: the senses that a word commonly has when it names something in an image."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from rfcn3000.vocabulary.spelling import compact_word, derive_singular_forms, normalize_class_name
from rfcn3000.vocabulary.table import Synset, get_hypernyms, get_synsets, read_resource

PERSON_HYPONYM = "person-hyponym"  # The sense of a word for a kind of person that the class table lacks.
_ARTICLES = ("a", "an", "the")
_COLORS = {"black", "blue", "brown", "gray", "green", "grey", "orange", "pink", "purple", "red", "white", "yellow"}


def get_senses(word: str) -> list[str] | None:
    """Look up a word in the lexicon, exactly as it is spelled.

    Args:
        word: A normalized name.

    Returns:
        The WordNet ids of its common senses, most common first, or None for an unknown word. The list is empty if the
        class table lacks its main sense.
    """
    senses = _get_lexicon().get(word)
    return None if senses is None else senses.split()


def generate_spellings(word: str) -> Iterator[str]:
    """Generate the forms under which to look up a word.

    Args:
        word: A normalized name.

    Yields:
        The word, its singular forms, then the lexicon's words that differ from those only in spaces, punctuation and
        accents. The same follows for the word without its article, if it has one.
    """
    forms = [word, *derive_singular_forms(word)]
    yield from forms
    first_token, _, remainder = word.partition(" ")
    if first_token in _ARTICLES and remainder:
        yield from generate_spellings(remainder)
    if not _starts_with_color(word):
        yield from filter(None, map(_get_compact_index().get, map(compact_word, forms)))


def find_qualified_senses(phrase: str) -> list[str]:
    """Interpret a phrase as a name followed by one of its hypernyms, such as "crane bird" or "bat (animal)".

    Args:
        phrase: A normalized name.

    Returns:
        The WordNet ids of the senses of the name that have that hypernym.
    """
    if _starts_with_color(phrase):
        return []
    name, _, qualifier = " ".join(phrase.replace("(", " ").replace(")", " ").split()).rpartition(" ")
    hypernym_ids = {synset.id for synset in find_lemma_synsets(qualifier)}
    return [
        synset.id
        for synset in get_lemma_index().get(name, [])
        if (normalize_class_name(synset.lemmas[0]) == name or synset.id in (get_senses(name) or []))
        and hypernym_ids.intersection(get_hypernyms(synset.id)[1:])
    ]


def find_lemma_synsets(word: str) -> list[Synset]:
    """Find every synset of the class table, however rare, that has a normalized word or its singular as a lemma."""
    return [synset for form in (word, *derive_singular_forms(word)) for synset in get_lemma_index().get(form, [])]


@cache
def get_lemma_index() -> dict[str, list[Synset]]:
    """Get {normalized name or lemma: its synsets}. Callers share the dict and must not modify it."""
    synsets_by_lemma = defaultdict(list)
    for synset in get_synsets().values():
        for lemma in dict.fromkeys(map(normalize_class_name, (synset.name, *synset.lemmas))):
            synsets_by_lemma[lemma].append(synset)
    return dict(synsets_by_lemma)


def _starts_with_color(phrase: str) -> bool:
    """Whether a phrase describes an object's color: a "blue bottle" is no bluebottle, and a "pink flower" no pink."""
    first_token, _, remainder = phrase.partition(" ")
    return first_token in _COLORS and remainder[:1].isalpha()


@cache
def _get_lexicon() -> dict[str, str]:
    return dict(line.partition("\t")[::2] for line in read_resource("words.tsv").splitlines()[1:])


@cache
def _get_compact_index() -> dict[str, str]:
    return {compact_word(word): word for word in _get_lexicon()}

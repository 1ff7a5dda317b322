"""Score how probably a word has each of its senses when it names something in an image.

A score is the product of two priors: that the word has the sense in text (WordNet's sense counts and order), and that
the sense is an object in an image (LVIS's synonyms and frequencies, and ImageNet's class lists).
"""

import json
from collections import Counter, defaultdict
from pathlib import Path

from timm.data import ImageNetInfo

from recipes.vocabulary.class_table import PERSON, TableBuilder
from rfcn3000.vocabulary.spelling import derive_singular_forms, normalize_class_name

_PHYSICAL_ENTITY = "n00001930"
_OBJECT_LEXICAL_FILES = {3, 5, 6, 8, 13, 17, 18, 20}  # Tops, animal, artifact, body, food, object, person and plant.

# The image prior of a sense, by the strongest evidence for it.
_LVIS_PRIORS = {"f": 40, "c": 12, "r": 5}  # By LVIS's frequency group.
_HEAD_NOUN_FACTOR = 0.5  # For the sense of "bat" that is a hypernym of LVIS's "baseball bat".
_BROAD_SENSE_PRIOR, _MIN_BROAD_SENSE_HYPONYMS = 12, 20  # For a hypernym of this many default classes ("vehicle").
_DEFAULT_CLASS_PRIOR, _FREQUENT_IMAGENET_PRIOR, _IMAGENET_PRIOR = 4, 1.6, 1
_PERSON_PRIOR, _OBJECT_PRIOR, _NON_OBJECT_PRIOR, _ABSTRACT_PRIOR = 2, 0.8, 0.3, 0.06

# The text prior of a sense.
_COUNT_EXPONENT, _RANK_EXPONENT = 0.4, 0.6  # WordNet's counts come from a small, old corpus, so they are flattened.
_SECONDARY_LEMMA_FACTOR = 0.3  # For a word that is not the usual name of the sense.
_PROPER_NOUN_FACTOR = 0.3
_PLURAL_LEMMA_FACTOR = 3  # For a word that is a lemma itself ("glasses"), against the plural of another ("glass").


class SenseScorer:
    """Scores the senses of every WordNet noun and LVIS synonym.

    Args:
        table: The class table.
        lvis_path: An LVIS v1 annotation file. Only its "categories" are read.
        irregular_plurals: {plural: its singular forms}.

    Attributes:
        senses: {normalized word: the ids of its senses, in WordNet's order, followed by those that datasets add}.
        scorable_ids: The ids of the classes with classifier weights, and of their hypernyms.
    """

    def __init__(self, table: TableBuilder, lvis_path: Path, irregular_plurals: dict[str, list[str]]) -> None:
        self._table, self._irregular_plurals = table, irregular_plurals
        self._frequent_ids = set(ImageNetInfo("imagenet-12k").label_names())
        self._default_counts = Counter(other for wnid in table.default_ids for other in table.get_hypernyms(wnid))
        self.scorable_ids = set().union(*map(table.get_hypernyms, table.ids_with_weights))
        self.senses: dict[str, list[str]] = defaultdict(list)
        for word, wnids in table.senses.items():
            for wnid in wnids:
                self._add_sense(normalize_class_name(word), wnid)

        self._lvis_priors: dict[tuple[str, str], float] = defaultdict(float)  # By (word, WordNet id).
        for category in json.loads(lvis_path.read_text())["categories"]:
            self._add_lvis_category(table.lvis[category["name"]], category["synonyms"], category["frequency"])
        dataset_names = [entry for entries in table.build_named_lists().values() for entry in entries.items()]
        self._dataset_names = {(_remove_qualifier(name), wnid) for name, wnid in dataset_names}
        for name, wnid in dataset_names:
            self._add_sense(normalize_class_name(name), wnid)

    def score_senses(self, word: str) -> dict[str, float]:
        """Score the senses of a normalized word and of its singular forms. Return them by descending score."""
        singulars = [form for form in self._irregular_plurals.get(word) or derive_singular_forms(word) if form != word]
        scores: dict[str, float] = defaultdict(float)
        for form in [word, *singulars]:
            for rank, wnid in enumerate(self.senses.get(form, []), 1):
                score = self._compute_text_prior(form, wnid, rank) * self._compute_image_prior(form, wnid)
                scores[wnid] += score * (_PLURAL_LEMMA_FACTOR if form == word else 1)
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    def get_tag_count(self, word: str, wnid: str) -> int:
        """Return how often WordNet's tagged text uses a normalized word in this sense."""
        tag_counts = self._table.synsets[wnid].tag_counts
        return sum(count for lemma, count in tag_counts.items() if normalize_class_name(lemma) == word)

    def has_lvis_evidence(self, word: str, wnid: str) -> bool:
        """Whether LVIS uses a normalized word for this sense or for one of its hyponyms."""
        return (word, wnid) in self._lvis_priors

    def _add_sense(self, word: str, wnid: str) -> None:
        if wnid not in self.senses[word]:
            self.senses[word].append(wnid)

    def _add_lvis_category(self, wnid: str, synonyms: list[str], frequency: str) -> None:
        hypernyms, prior = self._table.get_hypernyms(wnid) - {wnid}, _LVIS_PRIORS[frequency]
        for word in map(_remove_qualifier, synonyms):
            # Some synonyms are hyponyms: LVIS lists "sneaker" for "shoe", but WordNet's narrower sense is the meaning.
            senses = self.senses.get(word, [])
            if wnid not in senses and any(
                sense in self.scorable_ids and wnid in self._table.get_hypernyms(sense) for sense in senses
            ):
                continue
            self._add_sense(word, wnid)
            priors = {(word.split()[-1], hypernym): _HEAD_NOUN_FACTOR * prior for hypernym in hypernyms}
            for key, value in (priors | {(word, wnid): prior}).items():
                self._lvis_priors[key] = max(value, self._lvis_priors[key])

    def _compute_text_prior(self, word: str, wnid: str, rank: int) -> float:
        synset, count = self._table.synsets[wnid], self.get_tag_count(word, wnid)
        lemmas = [lemma for lemma in synset.lemmas if normalize_class_name(lemma) == word]
        prior = (1 + count) ** _COUNT_EXPONENT / rank**_RANK_EXPONENT
        if synset.lemmas[0] not in lemmas and (word, wnid) not in self._dataset_names and count < 2:
            prior *= _SECONDARY_LEMMA_FACTOR
        if lemmas and not any(map(str.islower, lemmas)) and wnid not in self._table.ids_with_weights:
            prior *= _PROPER_NOUN_FACTOR
        return prior

    def _compute_image_prior(self, word: str, wnid: str) -> float:
        synset, hypernyms = self._table.synsets[wnid], self._table.get_hypernyms(wnid)
        is_physical = _PHYSICAL_ENTITY in hypernyms
        if PERSON in hypernyms:
            return _PERSON_PRIOR if wnid in self._frequent_ids or self.get_tag_count(word, wnid) else _OBJECT_PRIOR
        if self.has_lvis_evidence(word, wnid):
            return self._lvis_priors[word, wnid]
        if wnid in self._table.default_ids or (self._default_counts[wnid] and is_physical):
            is_broad = self._default_counts[wnid] >= _MIN_BROAD_SENSE_HYPONYMS
            return _BROAD_SENSE_PRIOR if is_broad and synset.lemmas[0] == word else _DEFAULT_CLASS_PRIOR
        if wnid in self._table.ids_with_weights and is_physical:
            return _FREQUENT_IMAGENET_PRIOR if wnid in self._frequent_ids else _IMAGENET_PRIOR
        if synset.lexical_file in _OBJECT_LEXICAL_FILES:
            return _OBJECT_PRIOR
        return _NON_OBJECT_PRIOR if is_physical or wnid in self.scorable_ids else _ABSTRACT_PRIOR


def _remove_qualifier(name: str) -> str:
    return normalize_class_name(name.partition("(")[0])

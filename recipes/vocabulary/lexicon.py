"""Build the lexicon, which maps each word to the senses that it commonly has when it names something in an image."""

import tomllib
from collections import defaultdict
from pathlib import Path

from recipes.vocabulary.class_table import PERSON, TableBuilder
from recipes.vocabulary.senses import SenseScorer
from recipes.vocabulary.wordnet import read_irregular_plurals
from rfcn3000.vocabulary.lexicon import PERSON_HYPONYM
from rfcn3000.vocabulary.spelling import derive_singular_forms, normalize_class_name

_FOOD_IDS, _PLANT = {"n00021265", "n07555863"}, "n00017222"
_ORGANISM_LEXICAL_FILES, _PERSON_LEXICAL_FILE = {5, 20}, 18
_PERSON_FACTOR = 0.6  # For a word that names both a person and an object, since only the object can be detected.
_MIN_USAGE_FRACTION = 0.07  # A sense with less of a word's uses in text is never selected, unless LVIS has it.
_MIN_COMMON_SENSE_RATIO = 0.4  # A second sense with this fraction of the best score makes a word ambiguous.


class LexiconBuilder:
    """Selects the senses of every word by their scores, and applies the overrides in words.toml.

    Args:
        table: The class table.
        lvis_path: An LVIS v1 annotation file. Only its "categories" are read.
        wordnet_directory: The WordNet 3.0 dict directory.
    """

    def __init__(self, table: TableBuilder, lvis_path: Path, wordnet_directory: Path) -> None:
        irregular_plurals = read_irregular_plurals(wordnet_directory)
        self._table, self._synsets, self._get_hypernyms = table, table.synsets, table.get_hypernyms
        self._scorer, self._lvis_ids = SenseScorer(table, lvis_path, irregular_plurals), set(table.lvis.values())
        self._plurals_by_singular = defaultdict(list)
        for plural, singulars in irregular_plurals.items():
            for singular in set(singulars) - set(derive_singular_forms(plural)):
                self._plurals_by_singular[singular].append(normalize_class_name(plural))

    def build_files(self) -> dict[str, str]:
        """Build the resource of ``rfcn3000.vocabulary``.

        Returns:
            {file name: content} for words.tsv.
        """
        lexicon, overrides = self.build_lexicon(), _read_overrides()
        names = {normalize_class_name(name): [wnid] for wnid, name in self._table.assign_default_names().items()}
        if conflicts := sorted(names.keys() & overrides.keys()):
            raise ValueError(f"words.toml overrides the default classes {conflicts}. Rename them in edits.toml.")
        lexicon |= names | overrides
        for word, senses in list(lexicon.items()):
            for plural in self._derive_irregular_plurals(word):
                if names.keys().isdisjoint(derive_singular_forms(plural)):  # "syringes" is not the plural of "syrinx".
                    lexicon.setdefault(plural, senses)
        rows = [("word", "senses"), *((word, " ".join(senses)) for word, senses in sorted(lexicon.items()))]
        return {"words.tsv": "".join(f"{word}\t{senses}\n" for word, senses in rows)}

    def build_lexicon(self) -> dict[str, list[str]]:
        """Select the senses of each word that has any sense in the class table, or that is a kind of person.

        Returns:
            {normalized word: WordNet ids}. The list is empty if the word's main sense is outside the class table.
        """
        lexicon = {}
        for word in self._scorer.senses:
            scores = self._scorer.score_senses(word)
            if next(iter(scores)) not in self._scorer.senses[word]:  # It is mainly a plural, so its singular decides.
                continue
            senses = [wnid for wnid in self._select_senses(scores) if not self._is_rare_sense(word, wnid)]
            if senses or self._table.table_ids & set(scores):
                lexicon[word] = senses
        return lexicon

    def _select_senses(self, scores: dict[str, float]) -> list[str]:
        """Select the best sense, followed by the unrelated, scorable senses that have a comparable score."""
        person_ids = [wnid for wnid in scores if self._is_person_hyponym(wnid)]
        person_score = sum(scores[wnid] for wnid in person_ids)
        scores = {wnid: score for wnid, score in scores.items() if wnid not in person_ids}
        if _PERSON_FACTOR * person_score > max(scores.values(), default=0):
            return [person_ids[0] if self._table.get_tier(person_ids[0]) == "people" else PERSON_HYPONYM]
        min_score = _MIN_COMMON_SENSE_RATIO * max(scores.values())
        best, *others = (wnid for wnid, score in scores.items() if score >= min_score)
        for other in filter(self._is_scorable, scores):
            if self._are_related(best, other) and self._is_preferred(other, best, scores[other] >= min_score):
                best = other
        if not self._is_scorable(best):
            return [best] if best in self._table.table_ids else []
        senses = [best]
        for other in filter(self._is_scorable, others):
            if other not in self._table.duplicate_ids and not any(self._are_related(other, sense) for sense in senses):
                senses.append(other)
        return senses

    def _is_rare_sense(self, word: str, wnid: str) -> bool:
        """Whether text almost never uses a word in this scorable sense or a related one, and LVIS does not either."""
        senses = [sense for sense in self._scorer.senses.get(word, []) if not self._is_person_hyponym(sense)]
        if wnid not in senses or not self._is_scorable(wnid) or self._scorer.has_lvis_evidence(word, wnid):
            return False
        counts = {sense: self._scorer.get_tag_count(word, sense) + 1 / rank for rank, sense in enumerate(senses, 1)}
        related_count = sum(count for sense, count in counts.items() if self._are_related(sense, wnid))
        return related_count < _MIN_USAGE_FRACTION * sum(counts.values())

    def _is_preferred(self, wnid: str, related_id: str, is_common: bool) -> bool:
        """Whether a scorable sense replaces a related one that has a higher score."""
        hypernyms, related_hypernyms = self._get_hypernyms(wnid), self._get_hypernyms(related_id)
        if not self._is_scorable(related_id):
            is_synonym = self._synsets[wnid].lemmas[0] == self._synsets[related_id].lemmas[0]
            return (is_common or is_synonym) and wnid not in related_hypernyms
        if related_id in self._table.duplicate_ids:
            return wnid in self._table.default_ids
        if wnid in related_hypernyms:  # It detects both senses.
            return is_common
        if related_id in self._lvis_ids:
            return False
        return is_common and bool(hypernyms & _FOOD_IDS) and _PLANT in related_hypernyms

    def _are_related(self, wnid: str, other_id: str) -> bool:
        """Whether two senses are a class and its hypernym, holonym or sibling, or a food and its source."""
        for first, second in ((wnid, other_id), (other_id, wnid)):
            first_hypernyms = self._get_hypernyms(first)
            if second in first_hypernyms or second in self._synsets[first].holonyms:
                return True
            if first_hypernyms & _FOOD_IDS and self._synsets[second].lexical_file in _ORGANISM_LEXICAL_FILES:
                return True
        return bool(set(self._synsets[wnid].parents) & set(self._synsets[other_id].parents))

    def _is_person_hyponym(self, wnid: str) -> bool:
        return wnid != PERSON and (
            PERSON in self._get_hypernyms(wnid) or self._synsets[wnid].lexical_file == _PERSON_LEXICAL_FILE
        )

    def _is_scorable(self, wnid: str) -> bool:
        return wnid in self._scorer.scorable_ids and not self._is_person_hyponym(wnid)

    def _derive_irregular_plurals(self, word: str) -> list[str]:
        modifier, _, head = word.rpartition(" ")
        return [f"{modifier} {plural}".strip() for plural in self._plurals_by_singular.get(head, [])]


def _read_overrides() -> dict[str, list[str]]:
    """Read words.toml as {word: senses}."""
    sections = tomllib.loads(Path(__file__).with_name("words.toml").read_text())
    overrides = {word: wnids.split() for word, wnids in sections["senses"].items()}
    for section_name, senses in (("any_person", [PERSON]), ("kind_of_person", [PERSON_HYPONYM]), ("no_class", [])):
        overrides |= dict.fromkeys(sections[section_name], senses)
    return overrides

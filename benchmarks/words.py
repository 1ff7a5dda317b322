"""Measure how everyday words resolve to classes: python -m benchmarks.words [WORDS]

WORDS is a TSV file of words and their acceptable outcomes, separated by "|": WordNet 3.0 ids, "ambiguous", "kind of
person" or "no class". The default, everyday_words.tsv, is model-labelled.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path
from typing import Literal

from rfcn3000.vocabulary.lookup import ClassNameResolver
from rfcn3000.vocabulary.table import (
    collect_hypernyms,
    get_default_classes,
    get_hyponyms,
    get_scorable_ids,
    get_synsets,
)

type Outcome = Literal["right class", "right refusal", "wrong refusal", "wrong class"]
WORDS_PATH = Path(__file__).with_name("everyday_words.tsv")
OUTCOMES = ("right class", "right refusal", "wrong refusal", "wrong class")
_REASONS = {"several senses": "ambiguous", "kind of person": "kind of person"}  # By a substring of the error message.


def evaluate_words(path: Path = WORDS_PATH) -> dict[str, tuple[Outcome, str]]:
    """Resolve each word for the pretrained model. Return {word: (outcome, the class or the reason for refusal)}."""
    resolver = ClassNameResolver(get_default_classes())
    scorable_ids = get_scorable_ids() | collect_hypernyms(get_default_classes().values())
    results: dict[str, tuple[Outcome, str]] = {}
    for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
        word, expected = row["word"], set(row["expected"].split("|"))
        if not expected & {*scorable_ids, *_REASONS.values()}:  # The model has no class for this meaning.
            expected.add("no class")
        try:
            wnid = resolver.resolve_name(word).id
        except ValueError as error:
            reason = next((reason for text, reason in _REASONS.items() if text in str(error)), "no class")
            results[word] = "right refusal" if reason in expected else "wrong refusal", reason
        else:
            is_right = any(is_equivalent(wnid, expected_id) for expected_id in expected)
            results[word] = "right class" if is_right else "wrong class", f"{wnid} {get_synsets()[wnid].name}"
    return results


def is_equivalent(wnid: str, other_id: str) -> bool:
    """Whether two classes are equal, or sum the same default classes."""
    default_ids = set(get_default_classes().values())
    first, second = (default_ids.intersection(get_hyponyms(class_id)) for class_id in (wnid, other_id))
    return wnid == other_id or bool(first and first == second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", type=Path, nargs="?", default=WORDS_PATH)
    results = evaluate_words(parser.parse_args().words)
    for word, (outcome, actual) in results.items():
        if outcome.startswith("wrong"):
            print(f"{outcome}: {word!r} -> {actual}")
    counts = Counter(outcome for outcome, _ in results.values())
    for outcome in OUTCOMES:
        print(f"{outcome:<14}{counts[outcome]:>5}{counts[outcome] / len(results):>8.1%}")


if __name__ == "__main__":
    main()

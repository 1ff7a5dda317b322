"""Parse the noun files of WordNet 3.0, whose byte offsets are the ImageNet ids."""

from dataclasses import dataclass, field
from pathlib import Path

_HYPERNYM_POINTERS = ("@", "@i")
_HOLONYM_POINTERS = ("#p", "#s")


@dataclass
class Synset:
    """One WordNet noun synset."""

    lemmas: list[str]
    parents: list[str]  # The ids of its direct hypernyms.
    holonyms: list[str] = field(default_factory=list)  # The ids of the synsets that it is a part or substance of.
    lexical_file: int = 6  # The number of its semantic category in lexnames(5). 6 is noun.artifact.
    tag_counts: dict[str, int] = field(default_factory=dict)  # {lemma: its frequency in this sense in tagged text}


def read_noun_synsets(directory: Path) -> dict[str, Synset]:
    """Parse ``data.noun`` and ``cntlist.rev``.

    Args:
        directory: The WordNet dict directory.

    Returns:
        {WordNet id: synset}.
    """
    count_by_sense_key = {sense_key: int(count) for sense_key, _, count in _read_records(directory / "cntlist.rev")}
    synsets = {}
    for fields in _read_records(directory / "data.noun"):
        lemmas_end = 4 + 2 * int(fields[3], 16)
        pointer_fields = fields[lemmas_end + 1 : lemmas_end + 1 + 4 * int(fields[lemmas_end])]
        pointers = list(zip(pointer_fields[::4], pointer_fields[1::4], strict=True))
        sense_keys = {
            lemma.replace("_", " "): f"{lemma.lower()}%1:{fields[1]}:{int(lexical_id, 16):02}::"
            for lemma, lexical_id in zip(fields[4:lemmas_end:2], fields[5:lemmas_end:2], strict=True)
        }
        synsets[f"n{fields[0]}"] = Synset(
            lemmas=list(sense_keys),
            parents=[f"n{offset}" for symbol, offset in pointers if symbol in _HYPERNYM_POINTERS],
            holonyms=[f"n{offset}" for symbol, offset in pointers if symbol in _HOLONYM_POINTERS],
            lexical_file=int(fields[1]),
            tag_counts={lemma: count_by_sense_key.get(sense_key, 0) for lemma, sense_key in sense_keys.items()},
        )
    return synsets


def read_noun_senses(directory: Path) -> dict[str, list[str]]:
    """Parse ``index.noun``.

    Args:
        directory: The WordNet dict directory.

    Returns:
        {lowercase lemma: the WordNet ids of its senses, by descending frequency}.
    """
    records = _read_records(directory / "index.noun")
    return {fields[0].replace("_", " "): [f"n{offset}" for offset in fields[-int(fields[2]) :]] for fields in records}


def read_irregular_plurals(directory: Path) -> dict[str, list[str]]:
    """Parse ``noun.exc``.

    Args:
        directory: The WordNet dict directory.

    Returns:
        {plural: its singular forms}.
    """
    return {plural: singulars for plural, *singulars in _read_records(directory / "noun.exc")}


def _read_records(path: Path) -> list[list[str]]:
    """Split each line into fields, skipping the indented license header."""
    return [line.split() for line in path.read_text().splitlines() if not line.startswith(" ")]

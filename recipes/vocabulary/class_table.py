"""Build the class table and the named lists."""

import csv
import json
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

from timm.data import ImageNetInfo

from recipes.vocabulary.wordnet import Synset, read_noun_senses, read_noun_synsets

PERSON, BODY_PART, ARTIFACT = "n00007846", "n05220461", "n00021939"


class TableBuilder:
    """Combines WordNet, the class lists of the datasets, and the overrides in edits.toml.

    Args:
        classes_directory: The directory that contains lvis.tsv and imagenet-with-boxes.tsv.
        wordnet_directory: The WordNet 3.0 dict directory.

    Attributes:
        synsets: {WordNet id: synset}, with the edits applied.
        senses: {lowercase lemma: the ids of its senses, by descending frequency}.
        lvis: {LVIS class name: WordNet id}.
        ids_with_weights: The WordNet ids that the pretrained model or its backbone has classifier weights for.
        default_ids: The WordNet ids of the default vocabulary.
        duplicate_ids: The WordNet ids that are excluded from it for looking identical to a default class.
        table_ids: The WordNet ids of all rows of the table.
    """

    def __init__(self, classes_directory: Path, wordnet_directory: Path) -> None:
        self._edits = tomllib.loads(Path(__file__).with_name("edits.toml").read_text())
        self.synsets, self.senses = read_noun_synsets(wordnet_directory), read_noun_senses(wordnet_directory)
        self.synsets |= {wnid: Synset(**fields) for wnid, fields in self._edits["new_synsets"].items()}
        self._hypernyms: dict[str, frozenset[str]] = {}
        self._coco = self._edits["coco"]
        self._named_ids = self._coco | self._edits["added"]
        self._backbone_ids = set(ImageNetInfo("imagenet-22k").label_names())
        self.ids_with_weights = {*self._backbone_ids, *self._named_ids.values()}
        self.lvis = {row["name"]: self._get_lvis_id(row) for row in _read_tsv(classes_directory / "lvis.tsv")}
        ids_with_boxes = {row["wnid"] for row in _read_tsv(classes_directory / "imagenet-with-boxes.tsv")}
        self._candidate_ids = {
            *ids_with_boxes,
            *self.lvis.values(),
            *self._named_ids.values(),
        } & self.ids_with_weights

        for wnid, parents in self._edits["parents"].items():
            self.synsets[wnid].parents = parents
        for coco_name, hyponyms in self._edits["extra_hyponyms"].items():
            for hyponym in hyponyms:
                self.synsets[self._resolve_reference(hyponym)].parents.append(self._coco[coco_name])
        self._hypernyms.clear()  # The parents have changed.
        self.duplicate_ids = set(self._edits["duplicates"])
        excluded_ids = {*map(self._resolve_reference, self._edits["excluded"]), *self.duplicate_ids}
        excluded_roots = {PERSON, *self._edits["excluded_with_hyponyms"]}
        self.default_ids = {PERSON} | {
            wnid for wnid in self._candidate_ids - excluded_ids if not self.get_hypernyms(wnid) & excluded_roots
        }
        referenced_ids = self.ids_with_weights | ids_with_boxes | set(self.lvis.values())
        self.table_ids = set().union(*map(self.get_hypernyms, referenced_ids))

    def build_files(self) -> dict[str, str]:
        """Build the resources of ``rfcn3000.vocabulary``.

        Returns:
            {file name: content} for classes.tsv and lists.json.
        """
        named_lists = self.build_named_lists()
        rows = [["id", "tier", "in_backbone", "name", "words", "parents"], *self._build_rows(named_lists)]
        table = "".join("\t".join(row) + "\n" for row in rows)
        return {"classes.tsv": table, "lists.json": json.dumps(named_lists, indent=0) + "\n"}

    def get_tier(self, wnid: str) -> str | None:
        """Return "default", "people" or "extra", or None for a synset outside the table."""
        if wnid not in self.table_ids:
            return None
        return "default" if wnid in self.default_ids else "people" if self._is_person(wnid) else "extra"

    def build_named_lists(self) -> dict[str, dict[str, str]]:
        imagenet_lemmas = {wnid: self._get_first_lemma(wnid) for wnid in ImageNetInfo("imagenet-1k").label_names()}
        lemma_counts = Counter(map(str.lower, imagenet_lemmas.values()))
        return {
            "coco": self._coco,
            "voc": {name: self._coco[coco_name] for name, coco_name in self._edits["voc"].items()},
            "imagenet": {
                lemma if lemma_counts[lemma.lower()] == 1 else self._format_qualified_name(wnid): wnid
                for wnid, lemma in imagenet_lemmas.items()
            },
            "lvis": self.lvis,
        }

    def _build_rows(self, named_lists: dict[str, dict[str, str]]) -> list[list[str]]:
        names = self.assign_default_names()
        dataset_names = defaultdict(list)
        for name, wnid in [*named_lists["voc"].items(), *named_lists["lvis"].items()]:
            dataset_names[wnid].append(name.replace("_", " "))
        rows = []
        for wnid in sorted(self.table_ids):
            synset = self.synsets[wnid]
            lemmas = "|".join(dict.fromkeys([*synset.lemmas, *dataset_names[wnid]]))
            tier = self.get_tier(wnid)
            parents = ",".join(dict.fromkeys(synset.parents))
            rows.append([wnid, tier, str(int(wnid in self._backbone_ids)), names.get(wnid, ""), lemmas, parents])
        return rows

    def assign_default_names(self) -> dict[str, str]:
        """Name each default class by its first lemma, unless that is a duplicate or a secondary sense."""
        names = {wnid: name for name, wnid in self._named_ids.items()}
        names |= {wnid: self._get_first_lemma(wnid) for wnid in self._edits["primary_senses"]}
        names |= {wnid: name for wnid, name in self._edits["names"].items() if wnid in self.default_ids}
        unnamed_ids = sorted(self.default_ids - set(names))
        name_counts = Counter(map(str.lower, [*names.values(), *map(self._get_first_lemma, unnamed_ids)]))
        for wnid in unnamed_ids:
            lemma, *synonyms = self.synsets[wnid].lemmas
            if name_counts[lemma.lower()] == 1 and not self._is_secondary_sense(wnid, lemma):
                names[wnid] = lemma
                continue
            unambiguous_compounds = (
                synonym
                for synonym in synonyms
                if lemma.lower() in synonym.lower().split() and self.senses[synonym.lower()] == [wnid]
            )
            names[wnid] = next(unambiguous_compounds, self._format_qualified_name(wnid))
        if duplicates := [name for name, count in Counter(map(str.lower, names.values())).items() if count > 1]:
            raise ValueError(f"Duplicate class names: {duplicates}. Rename them under [names] in edits.toml.")
        return names

    def _is_secondary_sense(self, wnid: str, lemma: str) -> bool:
        """Whether an artifact's lemma more often means a person, a body part or an unrelated class (chess "king")."""
        if ARTIFACT not in self.get_hypernyms(wnid):
            return False
        senses = self.senses[lemma.lower()]
        for other_id in senses[: senses.index(wnid)]:
            other_hypernyms = self.get_hypernyms(other_id)
            if other_hypernyms & {PERSON, BODY_PART}:
                if self._get_first_lemma(other_id) == lemma:
                    return True
            elif other_id in self.default_ids and not (wnid in other_hypernyms or other_id in self.get_hypernyms(wnid)):
                return True
        return False

    def _resolve_reference(self, reference: str) -> str:
        """Resolve a WordNet id or a first lemma from edits.toml to a WordNet id."""
        if reference in self.synsets:
            return reference
        matches = [
            wnid
            for wnid in self._candidate_ids
            if self._get_first_lemma(wnid) == reference and not self._is_person(wnid)
        ]
        if len(matches) != 1:
            raise ValueError(f"edits.toml: {reference!r} must match one class, got {matches}. Use a WordNet id.")
        return matches[0]

    def get_hypernyms(self, wnid: str) -> frozenset[str]:
        """Return ``wnid`` and its transitive hypernyms."""
        if wnid not in self._hypernyms:
            self._hypernyms[wnid] = frozenset([wnid]).union(*map(self.get_hypernyms, self.synsets[wnid].parents))
        return self._hypernyms[wnid]

    def _get_first_lemma(self, wnid: str) -> str:
        return self.synsets[wnid].lemmas[0]

    def _get_lvis_id(self, row: dict[str, str]) -> str:
        return self._edits["lvis"].get(row["name"]) or self._coco.get(row["name"].replace("_", " ")) or row["wnid"]

    def _is_person(self, wnid: str) -> bool:
        return PERSON in self.get_hypernyms(wnid)

    def _format_qualified_name(self, wnid: str) -> str:
        return f"{self._get_first_lemma(wnid)} ({self._get_first_lemma(self.synsets[wnid].parents[0])})"


def _read_tsv(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))

import csv
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipes.vocabulary.__main__ import WORDNET_DIRECTORY
from recipes.vocabulary.class_table import TableBuilder
from recipes.vocabulary.lexicon import LexiconBuilder
from rfcn3000.vocabulary.lookup import ClassNameResolver
from rfcn3000.vocabulary.search import format_suggestions, search_synsets
from rfcn3000.vocabulary.spelling import normalize_class_name
from rfcn3000.vocabulary.table import (
    PERSON,
    collect_hypernyms,
    get_default_classes,
    get_hypernyms,
    get_hyponyms,
    get_named_lists,
    get_synsets,
    read_resource,
)

DEFAULT_CLASSES = get_default_classes()
RESOLVER = ClassNameResolver(DEFAULT_CLASSES)
TIGER = "n02129604"


def test_default_classes_have_at_least_3000_unique_plain_names():
    default_synsets = [synset for synset in get_synsets().values() if synset.tier == "default"]
    assert len({normalize_class_name(synset.name) for synset in default_synsets}) == len(default_synsets) >= 3000
    assert not [name for name in DEFAULT_CLASSES if re.search(r"_|,|n\d{8}", name)]


def test_default_classes_exclude_hyponyms_of_person():
    assert [name for name, wnid in DEFAULT_CLASSES.items() if PERSON in get_hypernyms(wnid)] == ["person"]


def test_default_classes_exclude_offensive_and_general_names():
    offensive_words = {
        "ass",
        "bitch",
        "brassiere",
        "cock",
        "condom",
        "cur",
        "homo",
        "nipple",
        "pussy",
        "tit",
        "underwear",
    }
    assert not [name for name in DEFAULT_CLASSES if offensive_words & set(name.lower().split())]
    assert not {"animal", "artifact", "device", "equipment", "food", "mammal", "structure"} & set(DEFAULT_CLASSES)


def test_search_and_suggestions_exclude_hyponyms_of_person():
    assert {synset.tier for synset in search_synsets("man")} == {"default", "extra"}
    assert "ballplayer" not in format_suggestions("ballplayr")


def test_resolver_with_default_name_or_id_returns_that_class():
    assert RESOLVER.resolve_names(list(DEFAULT_CLASSES)) == list(DEFAULT_CLASSES.items())
    wordnet_classes = [entry for entry in DEFAULT_CLASSES.items() if entry[0] != "stop sign"]
    assert RESOLVER.resolve_names([wnid for _, wnid in wordnet_classes]) == wordnet_classes


@given(
    name=st.sampled_from(sorted(DEFAULT_CLASSES)),
    change_case=st.sampled_from([str.upper, str.title]),
    separator=st.sampled_from("_- "),
)
def test_resolver_ignores_case_and_separators(name, change_case, separator):
    assert RESOLVER.resolve_name(f" {change_case(name).replace(' ', separator)}\r\n").id == DEFAULT_CLASSES[name]


@pytest.mark.parametrize(
    ("synonym", "name"),
    [("fire truck", "fire engine"), ("sofa", "couch"), ("aeroplane", "airplane"), ("cellphone", "cell phone")],
)
def test_resolver_with_synonym_keeps_requested_spelling(synonym, name):
    assert RESOLVER.resolve_name(synonym) == (synonym, DEFAULT_CLASSES[name])


def test_resolver_with_out_of_vocabulary_ids_returns_unique_names_that_resolve_to_them():
    out_of_vocabulary_ids = [
        wnid for wnid, synset in get_synsets().items() if synset.is_in_backbone and synset.tier != "default"
    ]
    names = [normalize_class_name(entry.name) for entry in RESOLVER.resolve_names(out_of_vocabulary_ids)]
    assert len(set(names)) == len(names)
    assert not set(names) & set(map(normalize_class_name, DEFAULT_CLASSES))
    assert [entry.id for entry in RESOLVER.resolve_names(names)] == out_of_vocabulary_ids


@pytest.mark.parametrize(
    ("list_name", "class_count", "first_name", "last_name"),
    [
        ("coco", 80, "person", "toothbrush"),
        ("voc", 20, "aeroplane", "tvmonitor"),
        ("imagenet", 1000, "tench", "toilet tissue"),
        ("lvis", 1203, "aerosol_can", "zucchini"),
    ],
)
def test_resolver_with_named_list_preserves_dataset_indices(list_name, class_count, first_name, last_name):
    names, ids = zip(*RESOLVER.resolve_names(list_name), strict=True)
    assert (len(set(names)), len(set(ids)), names[0], names[-1]) == (class_count, class_count, first_name, last_name)


def test_resolver_with_overlapping_lists_and_ids_skips_duplicates():
    active_classes = RESOLVER.resolve_names([TIGER, "voc", "coco"])
    assert [entry.name for entry in active_classes[:2]] == ["tiger", "aeroplane"]
    assert len(active_classes) == 81


def test_resolver_with_duplicate_class_warns_and_keeps_its_index():
    with pytest.warns(UserWarning, match="'couch' is the same class as 'sofa'"):
        assert len(RESOLVER.resolve_names(["sofa", "couch"])) == 2


def test_default_classes_have_at_most_one_coco_hypernym():
    coco_ids = set(get_named_lists()["coco"].values())
    assert not [name for name, wnid in DEFAULT_CLASSES.items() if len(coco_ids & set(get_hypernyms(wnid))) > 1]


def test_get_hyponyms_and_get_hypernyms_are_consistent():
    assert DEFAULT_CLASSES["beagle"] in get_hyponyms(DEFAULT_CLASSES["dog"])
    assert DEFAULT_CLASSES["dog"] in get_hypernyms(DEFAULT_CLASSES["beagle"])
    assert DEFAULT_CLASSES["lion"] not in get_hyponyms(DEFAULT_CLASSES["cat"])


@given(wnids=st.lists(st.sampled_from([*get_synsets(), "own:widget"]), max_size=5))
def test_collect_hypernyms_equals_union_of_get_hypernyms(wnids):
    assert collect_hypernyms(wnids) == {hypernym for wnid in wnids for hypernym in get_hypernyms(wnid)}


def test_resolver_with_several_senses_selects_only_a_broad_sense():
    assert RESOLVER.resolve_name("vehicle").id == "n04524313"
    with pytest.raises(ValueError, match="several senses"):
        RESOLVER.resolve_name("bass")


def test_resolver_with_unknown_ambiguous_or_empty_input_raises_with_hint():
    with pytest.raises(ValueError, match="Did you mean 'giraffe'"):
        RESOLVER.resolve_name("girafe")
    with pytest.raises(ValueError, match=r"(?s)n03126707.*lifting device.*n02012849.*wading bird"):
        RESOLVER.resolve_name("crane")
    with pytest.raises(ValueError, match="empty"):
        RESOLVER.resolve_names([])


def test_search_synsets_ranks_exact_match_first():
    assert [search_synsets(text)[0].name for text in ("dog", "Fire_Truck", TIGER)] == ["dog", "fire engine", "tiger"]


def test_class_table_covers_lvis_and_imagenet_classes_with_boxes(data_directory):
    def read_column(file_name, column_name):
        lines = (data_directory / "classes" / file_name).read_text().splitlines()
        return [row[column_name] for row in csv.DictReader(lines, delimiter="\t")]

    assert list(get_named_lists()["lvis"]) == read_column("lvis.tsv", "name")
    ids_with_boxes = set(read_column("imagenet-with-boxes.tsv", "wnid"))
    assert ids_with_boxes <= set(get_synsets())
    assert len(ids_with_boxes & set(DEFAULT_CLASSES.values())) > 0.9 * len(ids_with_boxes)


@pytest.fixture(scope="module")
def table_builder(data_directory):
    if not WORDNET_DIRECTORY.exists():
        pytest.skip("Debian's wordnet-base is not installed")
    return TableBuilder(data_directory / "classes", WORDNET_DIRECTORY)


def test_table_builder_reproduces_packaged_files(table_builder):
    for name, text in table_builder.build_files().items():
        assert read_resource(name).splitlines() == text.splitlines()


def test_lexicon_builder_reproduces_packaged_file(table_builder, data_directory):
    if not (lvis_path := data_directory / "classes/lvis.json").exists():
        pytest.skip(f"{lvis_path} does not exist")
    for name, text in LexiconBuilder(table_builder, lvis_path, WORDNET_DIRECTORY).build_files().items():
        assert read_resource(name).splitlines() == text.splitlines()


def test_lexicon_builder_selects_sense_by_lvis_frequency_and_applies_overrides(table_builder, tmp_path):
    categories = [
        {"name": "bicycle", "synonyms": ["bicycle", "two_wheeler_(informal)"], "frequency": "f"},
        {"name": "baseball_bat", "synonyms": ["baseball_bat"], "frequency": "f"},
    ]
    (tmp_path / "lvis.json").write_text(json.dumps({"categories": categories}))
    text = LexiconBuilder(table_builder, tmp_path / "lvis.json", WORDNET_DIRECTORY).build_files()["words.tsv"]
    lexicon = dict(line.split("\t") for line in text.splitlines())
    assert lexicon["two wheeler"] == DEFAULT_CLASSES["bicycle"]
    assert lexicon["bat"].split() == ["n02806379", DEFAULT_CLASSES["bat (mammal)"]]  # "baseball bat" ranks it first.
    assert (lexicon["geese"], lexicon["people"], lexicon["fire"]) == (DEFAULT_CLASSES["goose"], PERSON, "")

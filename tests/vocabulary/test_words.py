"""Everyday words, as set_classes and `rfcn3000 classes` resolve them."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.words import evaluate_words
from rfcn3000.cli import main
from rfcn3000.vocabulary.lexicon import PERSON_HYPONYM
from rfcn3000.vocabulary.lookup import ClassNameResolver
from rfcn3000.vocabulary.table import get_default_classes, get_hypernyms, get_named_lists, get_synsets, read_resource

DEFAULT_CLASSES = get_default_classes()
RESOLVER = ClassNameResolver(DEFAULT_CLASSES)
LEXICON = dict(line.split("\t") for line in read_resource("words.tsv").splitlines()[1:])


@pytest.mark.parametrize(
    ("word", "class_name"),
    [
        ("cars", "car"),
        ("Wine-Glasses", "wine glass"),
        ("butterflies", "butterfly"),
        ("knives", "knife"),
        ("geese", "goose"),
        ("syringes", "syringe"),
        ("glasses", "eyeglasses"),
        ("tshirts", "T-shirt"),
        ("tooth brush", "toothbrush"),
        ("canoë", "canoe"),
        ("a dog", "dog"),
        ("phone", "telephone"),
        ("smartphones", "cell phone"),
        ("bike", "bicycle"),
        ("ball", "sports ball"),
        ("monitor", "tv"),
        ("faces", "face"),
        ("crane bird", "crane (wading bird)"),
        ("mouse (animal)", "mouse (rodent)"),
        *((word, "person") for word in ("people", "pedestrians", "Humans", "passers-by", "someone")),
    ],
)
def test_resolve_name_with_everyday_word_selects_class_and_keeps_spelling(word, class_name):
    assert RESOLVER.resolve_name(word) == (word, DEFAULT_CLASSES[class_name])


@pytest.mark.parametrize("word", ["bat", "cranes", "mouse", "mice"])
def test_resolve_name_with_ambiguous_word_lists_ids_that_resolve(word):
    with pytest.raises(ValueError, match="several senses") as error:
        RESOLVER.resolve_name(word)
    wnids = [line.split()[0] for line in str(error.value).splitlines()[1:]]
    assert len({entry.id for entry in RESOLVER.resolve_names(wnids)}) == 2


@pytest.mark.parametrize("word", ["man", "women", "children", "kids", "doctor", "police officers", "jogger", "driver"])
def test_resolve_name_with_kind_of_person_raises_with_reason(word):
    with pytest.raises(ValueError, match=r"does not tell kinds of people apart.*Use 'person'"):
        RESOLVER.resolve_name(word)


@pytest.mark.parametrize("name", ["fire", "pallets", "wall socket", "n04548771"])
def test_resolve_name_with_unscorable_class_offers_add_class_and_train(name):
    with pytest.raises(ValueError, match=r"always score 0.*add_class.*train"):
        RESOLVER.resolve_name(name)


def test_resolve_name_with_unscorable_word_lists_its_other_senses():
    with pytest.raises(ValueError, match=r"(?s)another sense.*n03343560  fire \(fireplace\)"):
        RESOLVER.resolve_name("fire")


@pytest.mark.parametrize("phrase", ["red cars", "blue bottle", "pink flower"])
def test_resolve_name_with_color_suggests_head_noun(phrase):
    with pytest.raises(ValueError, match=f"Unknown class.*'{phrase.split()[1].removesuffix('s')}'"):
        RESOLVER.resolve_name(phrase)


def test_resolve_name_with_unknown_word_suggests_no_class_that_only_shares_its_ending():
    with pytest.raises(ValueError, match=r"Unknown class 'smartifone'\. `rfcn3000.*add_class"):
        RESOLVER.resolve_name("smartifone")


def test_resolve_name_with_stored_model_keeps_its_names_and_checks_its_classes():
    lizard_id = DEFAULT_CLASSES["monitor lizard"]
    resolver = ClassNameResolver({"monitor": lizard_id, "pallet": "own:pallet"})
    assert resolver.resolve_name("monitor").id == resolver.resolve_name("monitor lizard").id == lizard_id
    assert resolver.resolve_name("pallets").id == "own:pallet"
    with pytest.raises(ValueError, match="always score 0"):
        resolver.resolve_name("stop sign")  # Only the pretrained heads have it, and this model lacks them.


def test_resolve_name_with_closed_vocabulary_accepts_only_its_classes_and_their_plurals():
    resolver = ClassNameResolver({"man": "own:man", "red tile": "own:red tile"}, open_vocabulary=False)
    assert [entry.id for entry in resolver.resolve_names(["men", "Red_Tiles"])] == ["own:man", "own:red tile"]
    for name in ("people", "crane bird", "n02084071"):
        with pytest.raises(ValueError, match="closed vocabulary"):
            resolver.resolve_name(name)


@pytest.mark.parametrize("list_name", ["coco", "voc", "imagenet", "lvis"])
@pytest.mark.filterwarnings("ignore:.*is the same class")
def test_resolve_names_with_all_names_of_a_dataset_accepts_them_in_its_senses(list_name):
    named_list = get_named_lists()[list_name]
    entries = dict(RESOLVER.resolve_names(iter(named_list)))
    assert list(entries) == list(named_list)
    own_names = {name.lower().replace("-", " ") for name in DEFAULT_CLASSES}
    other_names = [name for name in named_list if name.lower().replace("-", " ").replace("_", " ") not in own_names]
    assert [entries[name] for name in other_names] == [named_list[name] for name in other_names]


def test_find_class_keeps_dataset_conventions():
    assert RESOLVER.find_class("mouse").id == DEFAULT_CLASSES["computer mouse"]
    assert RESOLVER.find_class("sofa").id == DEFAULT_CLASSES["couch"]
    assert RESOLVER.find_class("wall socket").id == "n04548771"
    assert [RESOLVER.find_class(name) for name in ("cars", "people", "bat", "fire")] == [None] * 4


def test_lexicon_refers_only_to_class_table():
    assert {wnid for senses in LEXICON.values() for wnid in senses.split()} - set(get_synsets()) == {PERSON_HYPONYM}


@pytest.fixture(scope="module")
def lexicon_entries():
    """The classes of all the lexicon's unambiguous words that resolve."""
    entries = []
    for word, senses in LEXICON.items():
        if len(senses.split()) == 1:
            with suppress(ValueError):
                entries.append(RESOLVER.resolve_name(word))
    return entries


def test_no_word_selects_a_kind_of_person_or_a_class_that_the_model_cannot_score(lexicon_entries, detector):
    assert len(lexicon_entries) > 30000
    assert not [entry for entry in lexicon_entries if get_synsets()[entry.id].tier == "people"]
    unique_entries = list({entry.id: entry for entry in lexicon_entries}.values())
    assert detector.model.create_class_scorer(unique_entries).unscorable_names == []


@given(name=st.text(max_size=20) | st.sampled_from(["s", "a", "a a s", "()", "(n02084071)", "a " * 99, "x" * 10**6]))
def test_resolve_name_with_any_text_returns_known_class_or_raises_value_error(name):
    try:
        wnid = RESOLVER.resolve_name(name).id
    except ValueError as error:
        assert len(str(error)) < 5000  # noqa: PT017
    else:
        assert wnid in get_synsets()


def test_everyday_words_benchmark_does_not_regress():
    counts = Counter(outcome for outcome, _ in evaluate_words().values())
    assert counts.total() == 300
    assert counts["right class"] + counts["right refusal"] >= 290
    assert counts["wrong class"] <= 3


def test_set_classes_with_person_word_detects_person(detector, sample_images):
    detector.set_classes(["pedestrians", "cars"])
    assert detector.predict(sample_images / "astronaut.png", image_size=256).class_name[0] == "pedestrians"
    with pytest.raises(ValueError, match="add_class"):
        detector.set_classes(["dog", "wall socket"])
    assert detector.classes == ["pedestrians", "cars"]


def test_classes_command_prints_selected_class_first(capsys):
    assert main(["classes", "monitor"]) == 0
    first_line, *other_lines = capsys.readouterr().out.splitlines()
    assert first_line.startswith("n04405907  tv")
    assert first_line.endswith("<- 'monitor' selects this class")
    assert any("monitor lizard" in line for line in other_lines)


@pytest.mark.parametrize(
    ("word", "expected_status", "expected_reason"),
    [("bat", 0, "several senses"), ("fire", 0, "always score 0"), ("firefighters", 1, "kind of person")],
)
def test_classes_command_with_refused_word_prints_reason(word, expected_status, expected_reason, capsys):
    assert main(["classes", word]) == expected_status
    output = capsys.readouterr()
    assert expected_reason in output.err
    assert "selects" not in output.out


@pytest.mark.parametrize("kind", ["table lamp", "floor lamp", "streetlight"])
def test_lamp_includes_lamps_that_are_furniture(kind):
    classes = get_default_classes()
    assert classes["lamp"] in get_hypernyms(classes[kind])

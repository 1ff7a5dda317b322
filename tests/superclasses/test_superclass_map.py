import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rfcn3000 import Superclasses

SUPERCLASS_IDS = {"cat": 0, "dog": 0, "fire truck": 1}


@pytest.fixture
def load_map(tmp_path):
    """A function that writes text to map.json and loads it."""

    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "map.json").write_text(text, encoding=encoding)
        return Superclasses.load(tmp_path / "map.json")

    return write_and_load


@pytest.mark.parametrize(
    "mapping",
    [
        SUPERCLASS_IDS,
        {"fire truck": 10, "cat": "2", "dog": 2.0},
        {"cat": "pets", "dog": "Pets ", "fire truck": "vehicles"},
        {"pets": ["cat", "dog", "cat"], "none": [], "vehicles": ["fire truck"]},
        {"1": ["fire truck"], "0": ["cat", "dog"]},
    ],
)
def test_from_dict_and_load_with_any_map_form_return_same_ids(mapping, load_map):
    assert Superclasses.from_dict(mapping).superclass_of == SUPERCLASS_IDS
    assert load_map(json.dumps(mapping)).superclass_of == SUPERCLASS_IDS
    assert load_map(json.dumps({"version": 1, **mapping})).superclass_of == SUPERCLASS_IDS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_with_windows_encoding_decodes_names(encoding, load_map):
    assert load_map('{"sweet":\r\n["crème brûlée"]}\r\n', encoding).superclass_of == {"crème brûlée": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"pets": ["cat"], "wild": ["cat"]}', "'cat' is in two groups, 'pets' and 'wild'"),
        ('{"pets": ["cat"], "pets": ["dog"]}', "Duplicate key 'pets'"),
        ('{"cat": 0, "cat": 1}', "Duplicate key 'cat'"),
        ('{"pets": ["cat"], "birds": "crow"}', "'birds' is not"),
        ('{"cat": 0, "dog": null}', "the group of 'dog', got None"),
        ('{"cat": -1}', "the group of 'cat', got -1"),
        ('{"pets": [["cat"]]}', r"a class, got \['cat'\]"),
        ('[["cat"], ["dog"]]', "got a list"),
        ("{}", "no classes"),
        ('{"pets": ["cat"]\n "wild": ["lynx"]}', "line 2"),
        ('// mine\n{"cat": 0}', "near '// mine.*no comments"),
        ("\n", "The file is empty"),
        ('{"version": 2, "tree": []}', "version 2. Upgrade"),
    ],
)
def test_load_with_invalid_map_reports_path_and_cause(text, message, load_map):
    with pytest.raises(ValueError, match=f"map.json.*{message}"):
        load_map(text)


CLASS_NAMES = st.sampled_from(["version", "groups", "n02084071"]) | st.text(min_size=1).filter(str.strip)


@given(mapping=st.dictionaries(CLASS_NAMES, st.integers(0, 12), min_size=1))
def test_save_then_load_returns_equal_map(mapping, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "saved.json"
    superclasses = Superclasses.from_dict(mapping)
    superclasses.save(path, overwrite=True)
    assert Superclasses.load(path) == superclasses
    assert Superclasses.load(path).superclass_of == superclasses.superclass_of


@given(ids=st.lists(st.integers(0, 6), min_size=1), data=st.data())
def test_ids_for_class_subset_preserves_partition_with_consecutive_ids(ids, data):
    selected_indices = data.draw(st.lists(st.integers(0, len(ids) - 1), min_size=1))
    superclasses = Superclasses.from_dict({f"class {index}": group for index, group in enumerate(ids)})
    actual_ids = superclasses.ids_for([f" Class_{index}" for index in selected_indices], [None] * len(selected_indices))
    pairs = {(ids[index], actual_id) for index, actual_id in zip(selected_indices, actual_ids, strict=True)}
    assert sorted(actual_id for _, actual_id in pairs) == list(range(len({ids[index] for index in selected_indices})))


def test_map_of_wordnet_ids_prints_names_and_matches_synonyms(load_map):
    superclasses = load_map('{"pets": ["n02084071", "n99999999"], "vehicles": ["n02691156", "n03345487"]}')
    assert str(superclasses) == "0 pets (2): dog, n99999999\n1 vehicles (2): airplane, fire engine"
    classes = ["Dog", "aeroplane", "fire_truck", "my pet", "n02691156"]
    assert superclasses.ids_for(classes, [None, None, None, "n99999999", None]) == [0, 1, 1, 0, 1]


def test_ids_for_conflicting_wordnet_id_and_name_uses_id():
    superclasses = Superclasses.from_dict({"birds": {"crane": "n02012849"}, "machines": {"hoist": "n03126707"}})
    assert superclasses.ids_for(["crane", "crane"], ["n03126707", None]) == [1, 0]
    with pytest.raises(ValueError, match="is missing 'mouse'"):
        Superclasses.from_dict({"desk": {"pointer": "n03793489"}}).ids_for(["mouse"], ["n02330245"])


def test_ids_for_follows_hyponyms_and_hypernyms():
    domestic_cat, dog, goldfish, ray, shark = "n02121808", "n02084071", "n01443537", "n01495701", "n01482330"
    superclasses = Superclasses.from_dict({"a": [domestic_cat, goldfish], "b": [dog], "c": [ray, shark]})
    assert superclasses.ids_for(["Cat", "poodle", "fish", "stingray"]) == [0, 1, 2, 2]
    assert superclasses.ids_for(["Rex", "tabby", "ray"], ["n02099601", "n02123045", ray]) == [1, 0, 2]
    with pytest.raises(ValueError, match="is missing 'bus'"):
        superclasses.ids_for(["cat", "bus"])


def test_ids_for_ambiguous_name_requires_exact_spelling():
    superclasses = Superclasses.from_dict({"Ab": 0, "ab": 1})
    assert superclasses.ids_for(["ab", "Ab"], [None, None]) == [1, 0]
    with pytest.raises(ValueError, match=r"'AB' is ambiguous.*'Ab', 'ab'"):
        superclasses.ids_for(["AB"], [None])


def test_ids_for_missing_classes_reports_their_names():
    with pytest.raises(ValueError, match="is missing 'lynx', 'bus'"):
        Superclasses.from_dict(SUPERCLASS_IDS).ids_for(["cat", "lynx", "bus"], [None, None, "n02924116"])


@pytest.mark.parametrize("depth", [10**4, 3 * 10**4, 10**6])
def test_load_rejects_deeply_nested_json(load_map, depth):
    with pytest.raises(ValueError, match=r"(nested too deeply|Expected a name .{,160})\.$"):
        load_map(f'{{"pets": {"[" * depth}{"]" * depth}}}')


def test_save_replaces_another_map_only_with_overwrite(tmp_path):
    first = Superclasses.from_dict({"cat": 0})
    for _ in range(2):
        first.save(tmp_path / "map.json")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        Superclasses.from_dict({"dog": 0}).save(tmp_path / "map.json")
    assert Superclasses.load(tmp_path / "map.json") == first

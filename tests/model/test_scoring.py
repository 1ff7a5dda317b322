"""The scoring and suppression rules, on given probabilities."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from rfcn3000.model.class_scorer import ClassScorer
from rfcn3000.model.fine_grained import FineGrainedBranch
from rfcn3000.model.postprocess import Predictions, compute_confusion_mask, compute_nms_mask, merge_head_predictions
from rfcn3000.model.presets import create_preset_config
from rfcn3000.vocabulary.lookup import ClassNameResolver
from rfcn3000.vocabulary.table import get_default_classes

CLASS_IDS = get_default_classes()
RESOLVER = ClassNameResolver(CLASS_IDS)
CLASSES = ["dog", "beagle", "pug", "cat", "person", "bicycle"]
ACTIVE_CLASS_LISTS = st.lists(st.sampled_from([*CLASSES, "lion", "animal"]), min_size=1, unique=True)


def create_scorer(active_names):
    """The classifier has the six CLASSES. The backbone also has "lion", with a logit of 0."""
    classes = {name: CLASS_IDS[name] for name in CLASSES}
    config = replace(create_preset_config("rfcn3000", None, CLASSES, bins=1), classes=classes, open_vocabulary=True)
    backbone = SimpleNamespace(
        class_ids=[CLASS_IDS["lion"]],
        mean=torch.zeros(1),
        get_class_weights=lambda ids: (torch.zeros(len(ids), 1), torch.zeros(len(ids))),
    )
    return ClassScorer(RESOLVER.resolve_names(active_names), config, backbone)


def compute_scores(scorer, probabilities, softmax_denominator=99.0):
    probabilities = torch.tensor([probabilities])
    return scorer(probabilities, torch.zeros(1, 1), (probabilities * softmax_denominator).log())


def select_label(active_names, probabilities, softmax_denominator=99.0):
    scorer = create_scorer(active_names)
    labels, scores = scorer.select_labels(compute_scores(scorer, probabilities, softmax_denominator))
    return scorer.names[labels[0]], scores[0].item()


def select_alternatives(active_names, probabilities, count):
    """Return the label's name, the alternatives' names (None for padding), and their probabilities."""
    scorer = create_scorer(active_names)
    scores, names = compute_scores(scorer, probabilities), [*scorer.names, None]
    labels, _ = scorer.select_labels(scores)
    alternatives, alternative_scores = scorer.select_alternatives(scores, labels, count)
    return names[labels[0]], [names[label] for label in alternatives[0]], alternative_scores[0].tolist()


def sample_probabilities(seed):
    return (3 * torch.randn(6, generator=torch.Generator().manual_seed(seed))).softmax(0).tolist()


@pytest.mark.parametrize(
    ("active_names", "probabilities", "name", "score"),
    [
        (CLASSES, [0.1, 0.7, 0.1, 0.1, 0, 0], "beagle", 0.7),
        (CLASSES, [0.1, 0.4, 0.3, 0.2, 0, 0], "dog", 0.8),
        (CLASSES, [0.1, 0.1, 0.2, 0.3, 0.3, 0], "dog", 0.4),
        (["cat", "dog"], [0.1, 0.7, 0.1, 0.1, 0, 0], "dog", 0.9),
        (["cat"], [0.1, 0.7, 0.1, 0.1, 0, 0], "cat", 0.1),
        (["animal", "dog"], [0.1, 0.1, 0.2, 0.5, 0.1, 0], "animal", 0.9),
    ],
)
def test_select_labels_returns_most_specific_majority_class_or_most_probable(active_names, probabilities, name, score):
    assert select_label(active_names, probabilities) == (name, pytest.approx(score))


def test_out_of_vocabulary_class_scores_as_if_it_alone_joined_softmax():
    assert select_label(["lion"], [0, 0, 0, 0, 1.0, 0], 3) == ("lion", pytest.approx(1 / 4))
    assert select_label(["lion", "animal"], [0, 0, 0, 0.4, 0.6, 0], 3) == ("animal", pytest.approx(0.4))


@given(active_names=ACTIVE_CLASS_LISTS, seed=st.integers(0, 99))
def test_class_score_is_independent_of_other_active_classes(active_names, seed):
    probabilities = sample_probabilities(seed)
    name, score = select_label(active_names, probabilities, 2)
    assert select_label([name], probabilities, 2) == (name, pytest.approx(score))


@pytest.mark.parametrize(
    ("active_names", "probabilities", "names", "scores"),
    [
        # "dog" is a hypernym of the label "beagle".
        (CLASSES, [0.05, 0.7, 0.15, 0.1, 0, 0], ["pug", "cat", None], [0.15, 0.1, 0]),
        # The hyponyms of the label "dog" are alternatives.
        (CLASSES, [0.1, 0.4, 0.3, 0.2, 0, 0], ["beagle", "pug", "cat"], [0.4, 0.3, 0.2]),
        # "dog" is skipped only if "beagle" has more than half of its probability.
        (CLASSES, [0, 0.3, 0.1, 0.6, 0, 0], ["beagle", "pug", None], [0.3, 0.1, 0]),
        (CLASSES, [0.25, 0.1, 0.05, 0.6, 0, 0], ["dog", "beagle", "pug"], [0.4, 0.1, 0.05]),
        (["cat", "dog"], [0.1, 0.7, 0.1, 0.1, 0, 0], ["cat", None, None], [0.1, 0, 0]),
        (["objects", "cat"], [0, 0, 0, 0.9, 0.1, 0], [None] * 3, [0] * 3),
    ],
)
def test_select_alternatives_skips_redundant_hypernyms(active_names, probabilities, names, scores):
    assert select_alternatives(active_names, probabilities, 3)[1:] == (names, pytest.approx(scores))


def test_select_alternatives_with_duplicate_classes_returns_each_once():
    with pytest.warns(UserWarning, match="same class"):
        assert select_alternatives(["dog", "Dog", "cat", "Cat"], [0.7, 0, 0, 0.3, 0, 0], 2)[1] == ["cat", None]


@given(active_names=ACTIVE_CLASS_LISTS, seed=st.integers(0, 99))
def test_alternatives_are_unique_sorted_and_score_as_if_active_alone(active_names, seed):
    probabilities = sample_probabilities(seed)
    name, alternatives, scores = select_alternatives(active_names, probabilities, 4)
    assert scores == sorted(scores, reverse=True)
    assert len({name, *alternatives} - {None}) == 5 - alternatives.count(None)
    for alternative, score in zip(alternatives, scores, strict=True):
        assert score == (pytest.approx(select_label([alternative], probabilities)[1]) if alternative else 0)


def test_unscorable_names_lists_classes_without_weights():
    assert create_scorer(["dog", "toaster", "lion"]).unscorable_names == ["toaster"]


def test_compute_relation_mask_marks_hyponyms_but_not_siblings():
    is_related = create_scorer(CLASSES).compute_relation_mask(torch.tensor([0, 1, 2, 3]))
    assert is_related.int().tolist() == [[1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]]


@given(superclass_of=st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_apply_superclass_softmax_normalizes_within_each_superclass(superclass_of):
    logits = 200 * torch.randn(2, 3, len(superclass_of))
    probabilities = FineGrainedBranch([2], [8], superclass_of).apply_superclass_softmax(logits)
    for superclass in set(superclass_of):
        is_member = torch.tensor(superclass_of) == superclass
        torch.testing.assert_close(probabilities[..., is_member], logits[..., is_member].softmax(2))


def test_nms_with_confusion_mask_merges_near_synonyms_but_keeps_rider_and_bicycle():
    boxes = torch.tensor([[0.0, 0, 100, 100], [0, 0, 100, 70]]).expand(2, -1, -1)
    synonyms = [[0, 0.6, 0.4, 0, 0, 0], [0, 0.3, 0.7, 0, 0, 0]]
    rider_and_bicycle = [[0, 0, 0, 0, 0.95, 0.05], [0, 0, 0, 0, 0.3, 0.7]]
    is_confused = compute_confusion_mask(torch.tensor([synonyms, rider_and_bicycle]))
    keep = compute_nms_mask(boxes, is_confused, SimpleNamespace(nms_iou=0.55, nested_iou=0.4))
    assert keep.tolist() == [[True, False], [True, True]]


@given(shifts=st.lists(st.integers(0, 200), max_size=30))
def test_compute_nms_mask_with_all_pairs_related_equals_greedy_nms(shifts):
    boxes = torch.tensor([[x, 0, x + 101.0, 100] for x in shifts]).reshape(-1, 4)
    overlaps, expected = box_iou(boxes, boxes) > 0.55, []
    for index in range(len(boxes)):
        if not overlaps[index, expected].any():
            expected.append(index)
    config = SimpleNamespace(nms_iou=0.55, nested_iou=1)
    [keep] = compute_nms_mask(boxes[None], torch.ones_like(overlaps)[None], config)
    assert keep.nonzero()[:, 0].tolist() == expected


def create_predictions(score, label, box=(0.0, 0, 10, 10)):
    fields = {"boxes": [[box]], "scores": [[score]], "labels": [[label]], "objectness": [[score]]}
    return Predictions(*(torch.tensor(fields.get(name, [[[]]])) for name in Predictions._fields))


@pytest.mark.parametrize(
    ("earlier_score", "later_score", "later_box", "expected_labels"),
    [
        (0.3, 0.4, (0.0, 0, 10, 11), [1]),
        (0.9, 0.6, (0.0, 0, 10, 11), [1]),
        (0.9, 0.3, (0.0, 0, 10, 11), [0, 1]),
        (0.6, 0.9, (0.0, 0, 10, 30), [1, 0]),
    ],
)
def test_merge_head_predictions_never_drops_the_later_box(earlier_score, later_score, later_box, expected_labels):
    parts = create_predictions(earlier_score, 0), create_predictions(later_score, 1, later_box)
    assert merge_head_predictions(parts, None).unbatch()[0].labels.tolist() == expected_labels
    assert merge_head_predictions(parts, 1).labels.tolist() == [expected_labels[:1]]

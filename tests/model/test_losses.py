"""Both sets of losses, against values that are calculated in the comments."""

from dataclasses import replace

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rfcn3000.config import BackboneConfig
from rfcn3000.model import losses
from rfcn3000.model.backbone import ResNet
from rfcn3000.model.heads import HeadOutputs
from rfcn3000.model.paper_losses import compute_paper_roi_losses, compute_paper_rpn_losses
from rfcn3000.model.presets import create_preset_config
from rfcn3000.model.rfcn import RFCN
from rfcn3000.model.rpn import RpnOutput
from rfcn3000.model.targets import Targets
from rfcn3000.ops import library
from rfcn3000.vocabulary.lookup import ClassEntry

OBJECT, BACKGROUND, PADDING = [10, 10, 110, 110], [150, 150, 190, 190], [0, 0, 0, 0]
DISTANT_OBJECTS = [[300, top, 340, top + 40] for top in (200, 250, 300)]
CLASSES = {"dog": "n02084071", "cat": "n02121620", "car": "n02958343"}


def approx(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def create_batch(*rows):
    return torch.tensor([rows], dtype=torch.float32)


def create_image_targets(boxes, crowd_boxes=(), size=(400, 400)):
    all_boxes = torch.tensor([*boxes, *crowd_boxes], dtype=torch.float32).reshape(-1, 4)
    indices = torch.arange(len(all_boxes))
    return Targets.from_boxes(size, all_boxes, 0 * indices, indices >= len(boxes))


def create_targets(boxes, crowd_boxes=()):
    return Targets.collate([create_image_targets(boxes, crowd_boxes)])


def create_roi_logits(*object_probabilities):
    return create_batch(*([1 - probability, probability] for probability in object_probabilities)).log()


def create_rpn_output():
    """Two anchors in OBJECT whose boxes have IoUs of 0.8 and 0.5, one on BACKGROUND, and one outside the image."""
    anchors = torch.tensor([[30.0, 30, 70, 70], [50, 50, 90, 90], BACKGROUND, [410, 0, 450, 40]])
    boxes = create_batch([10, 10, 110, 90], [10, 10, 110, 60], BACKGROUND, [410, 0, 450, 40])
    return RpnOutput(anchors, create_batch(0.25, 0.64, 0.5, 0.9).logit(), boxes)


def create_outputs(rois, roi_logits, boxes, proposal_count):
    features, proposal_logits = [torch.zeros(1, 512, 25, 25)], torch.zeros(1, proposal_count)
    sizes = create_batch(400, 400)
    return HeadOutputs(sizes, features, features, create_rpn_output(), [], rois, proposal_logits, roi_logits, boxes)


def get_values(loss_by_name):
    return {name: loss.item() for name, loss in loss_by_name.items()}


@pytest.fixture(scope="module")
def create_model():
    """Builds small models whose classifier gives every region the probabilities 0.1, 0.3 and 0.6."""
    backbone = ResNet(timm.create_model("resnet18", output_stride=16), {}, is_tuned=False)
    config = create_preset_config("rfcn3000", BackboneConfig("resnet18", "", "", "", False, False), CLASSES, bins=3)
    config = replace(config, classes=CLASSES, neck_widths=[8, 8], superclass_of=[0, 0, 1])

    def create(active_classes=None, **changes):
        model = RFCN(replace(config, **changes), backbone, active_classes)
        state = {"weight": torch.zeros(3, 512), "bias": torch.tensor([0.1, 0.3, 0.6]).log()}
        model.heads.fine_grained.classifier.load_state_dict(state)
        return model

    return create


def test_compute_rpn_losses_equals_the_calculated_values():
    score_losses, box_losses = losses.compute_rpn_losses(create_rpn_output(), create_targets([OBJECT]), create_batch(2))
    # The targets are 0.8, and 0.8 * (0.8 * 0.5^4) / (0.5 * 0.8^4) = 0.195313. The object's weight is 2.
    # -2 (0.8 ln 0.25 + 0.2 ln 0.75); -2 (0.195313 ln 0.64 + 0.804687 ln 0.36); -ln 0.5
    assert score_losses[0].tolist() == approx([2.333144, 1.818551, 0.693147, 0])
    # 2 (1 - 0.8) (0.8 + 0.1); 2 (1 - 0.5) (0.195313 + 0.1)
    assert box_losses[0].tolist() == approx([0.36, 0.295313, 0, 0])


def test_compute_roi_losses_equals_the_calculated_values():
    rois = create_batch([10, 10, 110, 70], [10, 10, 110, 50], BACKGROUND, PADDING)  # IoUs of 0.6 and 0.4
    boxes = create_batch([10, 10, 110, 100], [10, 10, 110, 67.5], BACKGROUND, PADDING)  # IoUs of 0.9 and 0.575
    score_losses, box_losses = losses.compute_roi_losses(
        rois, create_roi_logits(*[0.8] * 4), boxes, create_targets([OBJECT]), torch.tensor([[0]]), create_batch(2)
    )
    # The targets are 1, (0.575 - 0.35) / (0.8 - 0.35) = 0.5, and 0. The object's weight is 2.
    # -2 ln 0.8; -2 (0.5 ln 0.8 + 0.5 ln 0.2); -ln 0.2
    assert score_losses[0].tolist() == approx([0.446287, 1.832581, 1.609438, 0])
    assert box_losses[0].tolist() == approx([0.2, 0, 0, 0])  # 2 (1 - 0.9). An RoI below 0.45 is not regressed.


@pytest.mark.parametrize(
    ("gt_box", "box", "expected"),
    [
        pytest.param([0, 10, 100, 110], [-50, 10, 100, 110], 0, id="overshoots a side on the border"),
        pytest.param(OBJECT, [-40, 10, 110, 110], 0.333333, id="overshoots another side"),  # 1 - 100 / 150
        pytest.param(OBJECT, [210, 10, 310, 110], 1.333333, id="disjoint"),  # 1 - 0 + (300 - 200) / 300
    ],
)
def test_compute_roi_losses_clips_only_the_sides_whose_target_is_on_the_border(gt_box, box, expected):
    rois, logits, targets = create_batch(gt_box), create_roi_logits(0.5), create_targets([gt_box])
    _, box_losses = losses.compute_roi_losses(rois, logits, create_batch(box), targets, targets.labels, create_batch(1))
    assert box_losses.item() == approx(expected)


def test_score_losses_are_zero_inside_a_crowd():
    targets, rois = create_targets([OBJECT], crowd_boxes=[[140, 140, 200, 200]]), create_batch(BACKGROUND)
    rpn_losses, _ = losses.compute_rpn_losses(create_rpn_output(), targets, create_batch(1))
    roi_losses, _ = losses.compute_roi_losses(
        rois, create_roi_logits(0.8), rois, targets, targets.labels, create_batch(1)
    )
    assert (rpn_losses[0, 2].item(), roi_losses.item()) == (0, 0)


def test_compute_superclass_losses_uses_the_union_for_an_unknown_superclass():
    logits = create_batch(*[[0.2, 0.5, 0.3]] * 3).log()
    actual = losses.compute_superclass_losses(logits, create_batch(0.75, 0.75, 0), torch.tensor([[1, -1, 0]]))
    # -(0.25 ln 0.2 + 0.75 ln 0.3); -(0.25 ln 0.2 + 0.75 ln 0.8); -ln 0.2
    assert actual[0].tolist() == approx([1.305339, 0.569717, 1.609438])


def test_compute_localization_losses_weights_and_normalizes_the_terms():
    rois = create_batch([10, 10, 110, 50], BACKGROUND, PADDING, [10, 10, 110, 70])
    boxes = create_batch([10, 10, 110, 67.5], BACKGROUND, PADDING, [10, 10, 110, 100])
    outputs = create_outputs(rois, create_roi_logits(*[0.8] * 4), boxes, proposal_count=3)
    targets = create_targets([OBJECT, *DISTANT_OBJECTS])
    actual = losses.compute_localization_losses(outputs, targets, targets.labels, torch.ones(1, 4))
    # With 4 objects, the normalizer is 20 sqrt(4) = 40, and the last RoI, which is jittered, weighs 2 * 4 / 32 = 0.25.
    expected = {
        "rpn_score": 0.069225,  # (1.166572 + 0.909275 + 0.693147) / 40
        "rpn_box": 0.040957,  # 5 (0.18 + 0.147656) / 40
        "roi_score": 0.032269,  # 0.5 (0.916291 + 1.609438 + 0.25 * 0.223144) / 40
        "roi_box": 0.00125,  # 2 * 0.25 * 0.1 / 40
    }
    assert get_values(actual) == approx(expected)


def compute_class_losses(model, labels, smoothing=0):
    embeddings, labels = torch.randn(1, len(labels), 512), torch.tensor([labels])
    return losses.compute_class_losses(model.heads, model.class_scorer, embeddings, labels, smoothing)[0].tolist()


@pytest.mark.parametrize(
    ("smoothing", "expected"),
    [
        (0, [1.386294, 0.287682, 0]),  # -ln (0.1 / 0.4); -ln (0.3 / 0.4); -ln (0.6 / 0.6)
        (0.1, [1.331364, 0.342613, 0]),  # 0.9 of the above + 0.1 (1.386294 + 0.287682) / 2
    ],
)
def test_compute_class_losses_normalizes_within_the_superclass(create_model, smoothing, expected):
    assert compute_class_losses(create_model(), [0, 1, 2], smoothing) == approx(expected)


def test_compute_class_losses_with_a_joint_softmax_normalizes_over_all_superclasses(create_model):
    assert compute_class_losses(create_model(joint_softmax=True), [0, 2]) == approx([2.302585, 0.510826])


def test_compute_class_losses_sums_the_hyponyms_of_a_hypernym(create_model):
    model = create_model([ClassEntry("car", CLASSES["car"]), ClassEntry("animal", "n00015388")], superclass_of=[0] * 3)
    assert compute_class_losses(model, [0, 1]) == approx([0.510826, 0.916291])  # -ln 0.6; -ln (0.1 + 0.3)


def test_compute_class_losses_adds_the_binary_cross_entropy_of_a_few_shot_class(create_model):
    model = create_model(added=["mascot"])
    model.heads.added.load_state_dict(
        {"weight": torch.zeros(1, 512), "bias": torch.tensor([0.2]).logit()}, strict=False
    )
    assert compute_class_losses(model, [0, 3]) == approx([1.609438, 1.609438])  # -ln 0.25 - ln 0.8; -ln 0.2
    assert compute_class_losses(model, [1]) == approx([0.510826])  # -ln 0.75 - ln 0.8


@pytest.mark.parametrize(
    ("class_weights", "expected"),
    [(None, 0.887576), (torch.tensor([5.0, 1, 1]), 4.43788)],  # 2 * 4 * 1.331364 / (6 sqrt(4)), and 5 times that
)
def test_compute_detection_losses_weights_the_classification_loss_per_object(create_model, class_weights, expected):
    model, targets = create_model(blend=True), create_targets([OBJECT, *DISTANT_OBJECTS])
    features = [torch.randn(1, channels, 25, 25) for channels in model.backbone.channels]
    assert model.compute_head_losses(features, targets, class_weights)["classification"].item() == approx(expected)


def test_select_hard_examples_marks_the_largest_losses_of_each_image():
    mask = losses.select_hard_examples(torch.tensor([[1.0, 4, 2, 3], [9, 8, 7, 6]]), 2)
    assert mask.tolist() == [[False, True, False, True], [True, True, False, False]]


def test_compute_paper_rpn_losses_ignores_anchors_with_an_iou_between_the_thresholds():
    anchors = torch.tensor([*([0.0, 0, 100, height] for height in (100, 75, 50, 25)), [390, 0, 450, 40]])
    logits = create_batch(0.8, 0.5, 0.5, 0.4, 0.5).logit().requires_grad_()
    actual = compute_paper_rpn_losses(RpnOutput(anchors, logits, anchors[None]), create_targets([[0, 0, 100, 100]]))
    expected = {
        "rpn_score": 0.00557467,  # -(ln 0.8 + ln 0.5 + ln 0.6) / 256
        "rpn_box": 0.00134077,  # ((12.5 / 75 - 1 / 18) + (ln (100 / 75) - 1 / 18)) / 256
    }
    assert get_values(actual) == approx(expected)
    actual["rpn_score"].backward()
    assert logits.grad.sign().tolist() == [[-1, -1, 0, 1, 0]]  # The last center is outside the image.


def test_compute_paper_rpn_losses_makes_the_closest_anchor_positive_at_any_iou():
    anchors, logits = torch.tensor([[0.0, 0, 100, 20], [0, 0, 100, 10]]), torch.zeros(1, 2, requires_grad=True)
    actual = compute_paper_rpn_losses(RpnOutput(anchors, logits, anchors[None]), create_targets([[0, 0, 100, 100]]))
    actual["rpn_score"].backward()
    assert logits.grad.sign().tolist() == [[-1, 1]]


@pytest.mark.parametrize("ohem", [False, True])
def test_compute_paper_roi_losses_equals_the_calculated_values(create_model, ohem):
    model = create_model(superclass_of=[0] * 3)
    rois = create_batch([10, 10, 110, 90], [10, 10, 110, 55], PADDING)  # IoUs of 0.8 and 0.45
    outputs = create_outputs(rois, create_roi_logits(*[0.8] * 3), rois, proposal_count=3)
    actual = compute_paper_roi_losses(model.heads, model.class_scorer, outputs, create_targets([OBJECT]), ohem)
    expected = {
        "roi_score": 0.014317,  # -(ln 0.8 + ln 0.2) / 128
        "roi_box": 0.0106697,  # ((10 / 80 / 0.1 - 0.5) + (ln (100 / 80) / 0.2 - 0.5)) / 128
        "classification": 2.302585,  # -ln 0.1
    }
    assert get_values(actual) == approx(expected)


def test_compute_paper_roi_losses_with_ohem_takes_the_hardest_rois_and_classifies_no_background(create_model):
    model, rois, targets = create_model(), create_batch(*[BACKGROUND] * 256), create_targets([OBJECT])
    outputs = create_outputs(rois, create_roi_logits(*[0.2, 0.8] * 128), rois, proposal_count=256)
    mined, sampled = (
        get_values(compute_paper_roi_losses(model.heads, model.class_scorer, outputs, targets, ohem))
        for ohem in (True, False)
    )
    assert mined == approx({"roi_score": 1.609438, "roi_box": 0, "classification": 0})  # -ln 0.2
    assert sampled["roi_score"] == pytest.approx(0.916291, abs=0.2)  # -(ln 0.2 + ln 0.8) / 2


def sample_boxes(count):
    corners = 60 * torch.rand(count, 2)
    return torch.cat([corners, corners + 10 + 26 * torch.rand(count, 2)], dim=1).tolist()


@settings(max_examples=15)
@given(
    counts=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2)), min_size=2, max_size=3),
    blend=st.booleans(),
    seed=st.integers(0, 99),
)
def test_deterministic_losses_of_a_padded_batch_are_the_mean_over_its_images(create_model, counts, blend, seed):
    """These images have fewer anchors and RoIs than the papers' losses sample, so their sampling is exhaustive."""
    torch.manual_seed(seed)
    model = create_model(blend=blend, anchor_sizes=[[[24, 24], [40, 40]]], proposals=16)
    features = [torch.randn(len(counts), channels, 6, 6) for channels in model.backbone.channels]
    targets = [
        create_image_targets(sample_boxes(object_count), sample_boxes(crowd_count), (96 - 10 * index, 76 + 10 * index))
        for index, (object_count, crowd_count) in enumerate(counts)
    ]

    def compute_losses(rows):
        batch_features, batch = [level[rows] for level in features], Targets.collate(targets[rows])
        values = model.compute_head_losses(batch_features, batch, ohem=not blend)
        if not blend:
            return torch.stack(list(values.values()))
        outputs = model.heads(batch_features, batch.image_size)  # Without the jittered RoIs, which are random.
        values = losses.compute_localization_losses(outputs, batch, batch.labels, batch.is_valid.float())
        return torch.stack(list(values.values()))

    separate = torch.stack([compute_losses(slice(index, index + 1)) for index in range(len(counts))])
    torch.testing.assert_close(compute_losses(slice(None)), separate.mean(0), rtol=1e-4, atol=1e-6)


class HostSynchronizationError(AssertionError):
    pass


class RejectSynchronizingOperators(TorchDispatchMode):
    """Rejects the operators that block on a GPU: their result or its shape depends on values, or they upload data."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            synchronizes = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            synchronizes = name == "lift_fresh" or not tags.isdisjoint(operator.tags)
        if synchronizes:
            raise HostSynchronizationError(operator)
        return operator(*args, **kwargs or {})


class RejectHostCopies(TorchFunctionMode):
    """Rejects the methods that dispatch no operator for a CPU tensor."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            raise HostSynchronizationError(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "synchronize",
    [lambda x: x.sum().item(), lambda x: bool(x[0]), lambda x: x[x > 0], torch.nonzero, lambda x: x.tolist()],
)
def test_synchronization_modes_reject_each_kind_of_synchronization(synchronize):
    values = torch.ones(3)
    with pytest.raises(HostSynchronizationError), RejectHostCopies(), RejectSynchronizingOperators():
        synchronize(values)


@pytest.mark.skipif("cpu" not in library.compiled_for, reason="The fallback NMS synchronizes")
@pytest.mark.parametrize("ohem", [False, True])
@pytest.mark.parametrize("variant", ["pyramid", "paper heads", "paper losses"])
def test_compute_head_losses_and_its_backward_pass_do_not_synchronize(create_model, variant, ohem):
    model = create_model(blend=variant != "paper losses", added=["mascot"])
    if variant == "pyramid":
        backbone = torch.nn.Module()  # The heads read only these attributes of a backbone.
        vars(backbone).update(channels=(8, 8, 16), strides=(8, 16, 32), mean=torch.zeros(1), precision=torch.float32)
        backbone.get_class_weights = lambda ids: (torch.zeros(len(ids), 16), torch.zeros(len(ids)))
        layers = {"neck_widths": [8] * 3, "neck_dilations": [[1]] * 3, "anchor_sizes": [[[32, 32]]] * 3}
        model = RFCN(replace(model.config, design="pyramid", naming_width=8, **layers), backbone)
    levels = zip(model.backbone.channels, model.backbone.strides, strict=True)
    features = [torch.randn(2, channels, 96 // stride, 96 // stride, requires_grad=True) for channels, stride in levels]
    targets = Targets.collate([create_image_targets(sample_boxes(n), sample_boxes(1), (96, 96)) for n in (3, 0)])
    class_weights = torch.ones(4)
    model.train().compute_head_losses(features, targets)  # The first call builds the class masks.

    with RejectHostCopies(), RejectSynchronizingOperators():
        sum(model.compute_head_losses(features, targets, class_weights, ohem).values()).backward()
    assert all(level.grad.any() for level in features)

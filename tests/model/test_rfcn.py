"""``Detector.model`` in a user's own inference and training loops."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision import tv_tensors
from torchvision.transforms.functional import to_tensor

from rfcn3000 import Detector

LOSS_NAMES = ["rpn_score", "rpn_box", "roi_score", "roi_box", "classification"]
CAT_BOX = [2.0, 2, 130, 98]
EMPTY_TARGET = {"boxes": [], "labels": []}


@pytest.fixture(scope="module")
def shared_detector():
    return Detector(device="cpu", precision="float32")


@pytest.fixture
def detector(shared_detector):
    """A detector with its own heads and a shared backbone, which a test must not train."""
    detector, model = Detector.__new__(Detector), shared_detector.model
    shared = {id(model.backbone): model.backbone, id(model.config): model.config}
    vars(detector).update(copy.deepcopy(vars(shared_detector), shared))
    return detector


@pytest.fixture(scope="module")
def cat_image(sample_images):
    return to_tensor(Image.open(sample_images / "chelsea.png").resize((150, 100)))


def compute_losses(detector, image, class_name):
    torch.manual_seed(0)
    return detector.model.compute_losses(
        [image], [{"boxes": [CAT_BOX], "labels": [detector.classes.index(class_name)]}]
    )


def assert_finite_gradients(model, losses):
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.heads.parameters())
    assert all(parameter.grad is None for parameter in model.retained_heads.parameters())


def test_forward_equals_predict_for_mixed_sizes_in_both_modes(detector, sample_images):
    model = detector.model
    model.config = replace(model.config, image_size=160)  # The first image is reduced. The next two share a batch.
    sizes = {"astronaut.png": (240, 320), "chelsea.png": (150, 100), "coffee.png": (140, 110), "rocket.jpg": (96, 64)}
    images = [np.array(Image.open(sample_images / name).resize(size)) for name, size in sizes.items()]
    tensors = list(map(to_tensor, images))
    results = model.eval()(tensors, confidence=0, max_detections=2)

    torch.testing.assert_close(model.train()(tensors, confidence=0, max_detections=2), results, rtol=0, atol=0)
    for image, result in zip(images, results, strict=True):
        expected = detector.predict(image, confidence=0, max_detections=2)
        assert result["labels"].tolist() == expected.class_id.tolist() != []
        np.testing.assert_allclose(result["boxes"], expected.xyxy, atol=1)
        np.testing.assert_allclose(result["scores"], expected.confidence, atol=0.01)


def test_forward_returns_empty_tensors_when_nothing_is_detected(detector):
    [result] = detector.model([torch.zeros(3, 32, 48)], confidence=0.99)
    shapes = {name: values.shape for name, values in result.items()}
    assert shapes == {"boxes": (0, 4), "scores": (0,), "labels": (0,)}


def test_forward_and_compute_losses_ignore_the_autocast_of_the_caller(detector, cat_image):
    expected = detector.model([cat_image], confidence=0), compute_losses(detector, cat_image, "cat")
    with torch.autocast("cpu", torch.bfloat16):
        actual = detector.model([cat_image], confidence=0), compute_losses(detector, cat_image, "cat")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_compute_losses_with_the_default_classes_trains_only_the_heads(detector, cat_image):
    correct, incorrect = (compute_losses(detector, cat_image, name) for name in ("cat", "bus"))
    assert {name: loss.shape for name, loss in correct.items()} == dict.fromkeys(LOSS_NAMES, ())
    assert correct["classification"] < incorrect["classification"]
    assert_finite_gradients(detector.model, correct)
    assert all(parameter.grad is None for parameter in detector.model.backbone.parameters())


def test_compute_losses_after_set_classes_indexes_the_active_classes(detector, cat_image):
    expected = compute_losses(detector, cat_image, "cat")
    detector.set_classes(["vehicle", "animal", "cat"])
    vehicle, animal, cat = (compute_losses(detector, cat_image, name) for name in detector.classes)
    torch.testing.assert_close(cat, expected)
    assert animal["classification"] < cat["classification"] < vehicle["classification"]


def test_compute_losses_trains_an_out_of_vocabulary_class(detector, cat_image):
    model = detector.model
    class_id = next(key for key in model.backbone.class_ids[1000:] if is_out_of_vocabulary(detector, key))
    detector.set_classes([class_id])
    optimizer = torch.optim.SGD(model.heads.fine_grained.parameters(), lr=1e-3)
    before = compute_losses(detector, cat_image, detector.classes[0])
    assert_finite_gradients(model, before)
    optimizer.step()
    assert 0 < compute_losses(detector, cat_image, detector.classes[0])["classification"] < before["classification"]


def is_out_of_vocabulary(detector, class_id):
    detector.set_classes([class_id])
    return len(detector.model.class_scorer.oov_head.bias) > 0


def test_compute_losses_for_any_object_has_only_localization_losses(detector, cat_image):
    detector.set_classes("objects")
    losses = compute_losses(detector, cat_image, detector.classes[0])
    assert losses["classification"].item() == pytest.approx(0, abs=1e-5)
    assert all(losses[name] > 0 for name in LOSS_NAMES[:-1])
    assert_finite_gradients(detector.model, losses)


def test_compute_losses_after_add_class_trains_the_few_shot_head(detector, cat_image):
    detector.add_class("my mascot", cat_image, CAT_BOX)
    few_shot_bias = detector.model.heads.added.bias
    for name, expected_sign in (("my mascot", -1), ("cat", 1)):
        detector.model.zero_grad()
        assert_finite_gradients(detector.model, compute_losses(detector, cat_image, name))
        assert few_shot_bias.grad.sign().item() == expected_sign


@pytest.mark.parametrize("name", ["rfcn3000", "rfcn"])
def test_compute_losses_of_a_preset_decrease_under_gradient_descent(name, cat_image):
    detector = Detector.from_preset(name, ["dog", "cat"], resnet="resnet18", device="cpu", precision="float32")
    model = detector.model
    model.config = replace(model.config, image_size=128)
    optimizer, totals = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(3):
        losses = compute_losses(detector, cat_image, "cat")
        assert_finite_gradients(model, losses)
        optimizer.step()
        optimizer.zero_grad()
        totals.append(sum(losses[key].item() for key in ("rpn_score", "rpn_box")))  # Anchors are fixed, unlike RoIs.
    assert list(losses) == LOSS_NAMES
    assert totals[2] < totals[1] < totals[0]

    losses = model.compute_losses([cat_image], [EMPTY_TARGET])
    assert [name for name, loss in losses.items() if loss] == ["rpn_score", "roi_score"]
    assert_finite_gradients(model, losses)


@pytest.mark.parametrize(
    "target",
    [
        EMPTY_TARGET,
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.long)},
        {"boxes": [[5, 5, 5, 20], [200, 0, 300, 50]], "labels": [0, 0]},  # No area, and outside the image.
        {"boxes": np.array([[0, 0, 9, 9]]), "labels": np.array([0]), "iscrowd": np.array([1])},
    ],
)
def test_compute_losses_without_objects_has_only_score_losses(detector, cat_image, target):
    losses = detector.model.train().compute_losses([cat_image[:, :64, :64]], [target])
    assert [name for name, loss in losses.items() if loss] == ["rpn_score", "roi_score"]
    assert_finite_gradients(detector.model, losses)


def test_compute_losses_scales_the_boxes_with_a_reduced_image(detector, cat_image):
    model = detector.model
    model.config = replace(model.config, image_size=150)
    enlarged = cat_image.repeat_interleave(4, 1).repeat_interleave(4, 2)
    reduced = torch.nn.functional.interpolate(enlarged[None], (100, 150), mode="bilinear", antialias=True)[0]
    expected = compute_losses(detector, reduced, "cat")
    torch.manual_seed(0)
    target = {"boxes": 4 * torch.tensor([CAT_BOX]), "labels": [detector.classes.index("cat")]}
    torch.testing.assert_close(model.compute_losses([enlarged], [target]), expected, rtol=1e-3, atol=1e-5)


def test_compute_losses_applies_dropout_only_in_training_mode(detector, cat_image):
    def compute_rpn_loss():  # Dropout is the only randomness in this loss.
        return detector.model.compute_losses([cat_image[:, :64, :64]], [EMPTY_TARGET])["rpn_score"]

    assert compute_rpn_loss() == compute_rpn_loss()
    detector.model.train()
    assert compute_rpn_loss() != compute_rpn_loss()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([[0, 0, 9, 9]], r'targets\[1\] must be a dict with "boxes" and "labels", got list'),
        ({"boxes": [[0, 0, 9, 9]]}, 'must be a dict with "boxes" and "labels"'),
        ({"boxes": [0, 0, 9, 9], "labels": [0]}, r"must be \[G, 4\], \[G\] and \[G\], got \[4\], \[1\]"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [0, 1]}, r"got \[1, 4\], \[2\]"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [0], "iscrowd": [0, 0]}, r"got \[1, 4\], \[1\], \[2\]"),
        ({"boxes": [[20, 20, 9, 9]], "labels": [0]}, r"must be \(x1, y1, x2, y2\), got \[20"),
        ({"boxes": [[0, 0, 9, float("nan")]], "labels": [0]}, "nan"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]], "labels": [0]}, "in pixels, not normalized"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [10**6]}, "class indices from 0 to .*got 1000000"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [-1]}, "class indices.*got -1"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [0.5]}, "class indices.*got 0.5"),
        ({"boxes": [[0, 0, 9, 9]], "labels": ["cat"]}, r"targets\[1\] must be arrays of numbers"),
        ({"boxes": [[0, 0, 9, 9], [0, 0]], "labels": [0, 0]}, r"targets\[1\] must be arrays of numbers"),
        (
            {"boxes": tv_tensors.BoundingBoxes([[0, 0, 9, 9]], format="XYWH", canvas_size=(32, 32)), "labels": [0]},
            "format XYXY, got XYWH",
        ),
    ],
)
def test_compute_losses_rejects_an_invalid_target(shared_detector, target, message):
    with pytest.raises(ValueError, match=message):
        shared_detector.model.compute_losses(torch.zeros(2, 3, 32, 32), [EMPTY_TARGET, target])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "one positive length, got 0 and 1"),
        (torch.zeros(2, 3, 32, 32), "one positive length, got 2 and 1"),
        ([torch.zeros(3, 32, 32, dtype=torch.uint8)], r"images\[0\] must be a float tensor.*torch.uint8"),
        ([torch.zeros(32, 32, 3)], r"got torch.float32 \[32, 32, 3\]"),
        ([Image.new("RGB", (32, 32))], "got Image"),
        ([torch.full((3, 32, 32), 200.0)], "must be in 0..1 and not normalized, got 200 to 200"),
        ([torch.full((3, 32, 32), -2.1)], "must be in 0..1 and not normalized, got -2.1"),
    ],
)
def test_compute_losses_rejects_invalid_images(shared_detector, images, message):
    with pytest.raises(ValueError, match=message):
        shared_detector.model.compute_losses(images, [EMPTY_TARGET])


@pytest.mark.parametrize("method", ["unfreeze_backbone", "requires_grad_"])
def test_save_keeps_a_backbone_that_a_user_loop_trained(method, cat_image, tmp_path):
    detector = Detector(device="cpu")  # Its frozen backbone may run a copy in a lower precision.
    detector.reset_classes(["cat", "mascot"])
    model, image = detector.model, cat_image[:, :64, :96]
    before = {name: values.clone() for name, values in model.backbone.model.state_dict().items()}
    getattr(model, method)()
    sum(compute_losses(detector, image, "mascot").values()).backward()
    torch.optim.SGD(model.parameters(), lr=1e-2).step()
    detector.save(tmp_path)

    saved = Detector(tmp_path, device="cpu").model
    after = saved.backbone.model.state_dict()
    assert not torch.equal(after["stages.2.blocks.0.mlp.fc1.weight"], before["stages.2.blocks.0.mlp.fc1.weight"])
    assert torch.equal(after["stem.0.weight"], before["stem.0.weight"]) == (method == "unfreeze_backbone")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    model.requires_grad_(False)  # The copy is rebuilt from the trained weights.
    torch.testing.assert_close(saved([image], confidence=0), model([image], confidence=0), rtol=0, atol=0)


def create_grid_of_discs(count_per_side, pitch=20):
    """Return an image [3, H, W] and its boxes."""
    image = Image.new("RGB", (count_per_side * pitch,) * 2, "white")
    corners = torch.cartesian_prod(*[torch.arange(count_per_side) * pitch + 3.0] * 2)
    boxes = torch.cat([corners, corners + pitch - 6], dim=1)
    for box in boxes.tolist():
        ImageDraw.Draw(image).ellipse(box, "red")
    return to_tensor(image), boxes


@pytest.mark.parametrize("options", [{}, {"accurate": True}, {"image_size": [160]}])
def test_proposals_follow_max_detections(detector, options):
    detector.model.config = replace(detector.model.config, proposals=10)
    detector.set_classes("objects")
    assert len(detector.predict(create_grid_of_discs(8)[0], confidence=0, max_detections=50, **options)) > 35


@pytest.mark.parametrize(("count_per_side", "expected"), [(2, 128), (10, 300)])
def test_compute_losses_has_proposals_for_every_object(detector, count_per_side, expected):
    (image, boxes), counts = create_grid_of_discs(count_per_side), []
    detector.model.heads.register_forward_hook(lambda *call: counts.append(call[2].proposal_logits.shape[1]))
    detector.model.compute_losses([image], [{"boxes": boxes, "labels": [0] * len(boxes)}])
    assert counts == [expected]

"""The papers' detectors. The tests use ResNet-18 where the depth does not matter."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from rfcn3000 import Detector, checkpoint
from rfcn3000.cli import main
from rfcn3000.ops import ps_roi_vote

CLASS_NAMES = ["Disc", "red_tile", "zz wedge"]


def create_preset(name="rfcn3000", classes=CLASS_NAMES, superclasses=None, **options):
    return Detector.from_preset(name, classes, superclasses, **{"resnet": "resnet18", "precision": "float32"} | options)


@pytest.mark.parametrize(
    ("name", "superclasses", "superclass_count"),
    [("rfcn3000", None, 1), ("rfcn3000", 5, 5), ("rfcn", None, 20)],
)
def test_from_preset_builds_the_published_shapes(name, superclasses, superclass_count):
    model = create_preset(name, "voc", superclasses, resnet="resnet50", device="cpu").model
    conv4, conv5 = features = model.backbone(torch.zeros(1, 3, 64, 96))
    assert (conv4.shape, conv5.shape) == ((1, 1024, 4, 6), (1, 2048, 4, 6))
    locator = model.heads.locator
    levels = locator.neck(features)
    assert locator.objectness.score_maps[0].weight.shape[:2] == (49 * (superclass_count + 1 + 4), 1024)
    sides = locator.rpn(levels).anchors[:9].view(9, 2, 2).diff(dim=1)[:, 0]
    assert sides.prod(1).sqrt().round().tolist() == [64] * 3 + [128] * 3 + [256] * 3
    assert (sides[:, 1] / sides[:, 0]).tolist() == pytest.approx([0.5, 1, 2] * 3)


def test_fine_grained_branch_equals_pooling_c_class_maps():
    branch, conv5 = create_preset(device="cpu").model.heads.fine_grained, torch.randn(1, 512, 6, 8)
    boxes = torch.tensor([[5.0, 9, 100, 70]])
    class_maps = branch.classifier(conv5.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    logits = branch.classifier(branch([conv5], [conv5], boxes[None], torch.tensor([[128, 96]])))[0]
    torch.testing.assert_close(logits, ps_roi_vote(class_maps, [boxes], 1, 1 / 16, "area"), atol=1e-4, rtol=0)


def test_deformable_conv5_is_initialized_to_the_plain_convolution():
    pixels = torch.randint(256, (1, 3, 64, 64))
    plain, deformable = (create_preset(deformable=flag, device="cpu").model.backbone(pixels) for flag in (False, True))
    torch.testing.assert_close(plain, deformable, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def trained_run(create_shapes_dataset, tmp_path_factory):
    data = create_shapes_dataset(tmp_path_factory.mktemp("data"), {"train": 24, "valid": 6}, (192, 96), (50, 80))
    detector = create_preset("rfcn", ["anything"])
    return detector, detector.train(data, tmp_path_factory.mktemp("run"), epochs=12, batch_size=2), data


def test_rfcn_learns_and_keeps_a_superclass_for_each_class(trained_run):
    detector, result, data = trained_run
    detections = detector.predict(data / "valid/images/0.png")
    assert result.ap50 > 0.8
    assert detections.superclass_id.tolist() == detections.class_id.tolist() != []


def test_predict_at_several_sizes_returns_one_box_per_object(trained_run):
    detector, _, data = trained_run
    image_path = data / "valid/images/0.png"
    single, merged = (detector.predict(image_path, 0.5, image_size=size) for size in (192, [160, 192, 224]))
    overlaps = box_iou(torch.tensor(single.xyxy), torch.tensor(merged.xyxy)) > 0.6
    assert (overlaps.numpy() & (single.class_id[:, None] == merged.class_id)).sum(1).tolist() == [1, 1]
    assert merged.confidence[0] >= single.confidence[0]


def test_plot_score_maps_is_redder_on_an_object_than_on_background(trained_run, detector, sample_images):
    tuned, _, data = trained_run
    on_object, blank = data / "valid/images/0.png", Image.new("RGB", (192, 96), (110, 110, 110))
    box = tuned.predict(on_object).xyxy[0]
    object_color, background_color = (
        np.asarray(tuned.plot_score_maps(image, box), float).mean((0, 1)) for image in (on_object, blank)
    )
    assert object_color[0] - object_color[2] > background_color[0] - background_color[2]
    assert max(detector.plot_score_maps(sample_images / "chelsea.png").size) > 900
    with pytest.raises(ValueError, match="box must be"):
        tuned.plot_score_maps(blank, [300, 300, 400, 400])


def test_train_keeps_a_given_superclass_map(shapes_dataset, tmp_path):
    detector = create_preset(superclasses={"Disc": 1, "red_tile": 0, "zz wedge": 1})
    detector.train(shapes_dataset, tmp_path, epochs=1, image_size=32)
    assert Detector(tmp_path).model.config.superclass_of == [1, 0, 1]


def find_changed_parts(before, after):
    parts = ("layer1", "layer3", "conv2.offsets", "rpn_hidden", "reduction", "score_maps", "classifier", "bn")
    return {part for part in parts for name in after if part in name and not torch.equal(before[name], after[name])}


def test_each_recipe_trains_the_parts_that_the_papers_do(create_shapes_dataset, tmp_path):
    root = create_shapes_dataset(tmp_path / "data", {"train": 4, "valid": 1})
    rpn, detector = {"rpn_hidden"}, {"reduction", "score_maps", "classifier"}
    states = {}
    for recipe in ("joint", "four-step"):
        options = ["--resnet", "resnet18", "--deformable", "--recipe", recipe, "--device", "cpu"]
        options += ["--epochs", "1", "--image-size", "64", "--batch-size", "2", "--classes", "Disc,red_tile"]
        assert main(["train", str(root), "--preset", "rfcn3000", "-o", str(tmp_path / recipe), *options]) == 0
        states |= {path.stem: torch.load(path)["model"] for path in (tmp_path / recipe).glob("checkpoints/*.pt")}
    start = checkpoint.load_model(tmp_path / "joint/checkpoints/start").state_dict()

    assert find_changed_parts(start, states["joint"]) == {"layer3", "conv2.offsets"} | rpn | detector
    assert find_changed_parts(start, states["1-rpn"]) == {"layer3"} | rpn
    assert find_changed_parts(start, states["2-detector"]) == {"layer3", "conv2.offsets"} | detector
    assert find_changed_parts(states["2-detector"], states["3-rpn"]) == rpn
    assert find_changed_parts(states["3-rpn"], states["4-detector"]) == detector
    assert Detector(tmp_path / "four-step").model.backbone.model.layer4[0].conv2.offsets.weight.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "yolo"}, "one of the presets"),
        ({"classes": []}, "list of names"),
        ({"classes": ["a", "a"]}, "'a' twice"),
        ({"name": "rfcn", "superclasses": 2}, "its own superclass"),
        ({"superclasses": {"Disc": 0}}, "is missing 'red_tile'"),
        ({"resnet": "vit_base_patch16_224"}, "timm's ResNets"),
        ({"resnet": "resnet50.none"}, "none"),
    ],
)
def test_from_preset_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        create_preset(**arguments)


def test_deformable_backbone_runs_in_bfloat16():
    pixels = torch.randint(256, (1, 3, 64, 64), generator=torch.Generator().manual_seed(0))
    bfloat16, float32 = (
        create_preset(deformable=True, precision=name).model.backbone(pixels) for name in ("bfloat16", "float32")
    )
    assert torch.cosine_similarity(bfloat16[-1].flatten(), float32[-1].flatten(), dim=0) > 0.99

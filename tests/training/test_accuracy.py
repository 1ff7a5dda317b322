"""Accuracy on held-out real images, after a short training on a part of BCCD."""

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from rfcn3000 import Detector
from rfcn3000.data.splits import read_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*without area")


@pytest.fixture(scope="module")
def bccd_subset(data_directory, tmp_path_factory):
    source, root = data_directory / "bccd", tmp_path_factory.mktemp("bccd")
    for name in ("Annotations", "JPEGImages"):
        (root / name).symlink_to(source / name)
    (root / "ImageSets/Main").mkdir(parents=True)
    for split, image_count in {"train": 80, "val": 6, "test": 24}.items():
        path = f"ImageSets/Main/{split}.txt"
        (root / path).write_text("\n".join((source / path).read_text().split()[:image_count]))
    return root


def test_train_learns_bccd(bccd_subset, tmp_path):
    detector = Detector()
    detector.train(bccd_subset, tmp_path, epochs=2, image_size=320, batch_size=4)
    assert detector.evaluate(bccd_subset, "test").ap50 > 0.75


def test_user_loop_learns_bccd_and_save_keeps_the_result(bccd_subset, tmp_path):
    dataset = read_dataset(bccd_subset, "train")
    images = [to_tensor(Image.open(sample.path).resize((256, 192))) for sample in dataset.samples]  # From 640 x 480.
    targets = [{"boxes": 0.4 * sample.boxes, "labels": sample.labels} for sample in dataset.samples]

    detector = Detector()
    detector.reset_classes(dataset.classes)
    model = detector.model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for start in range(0, len(images), 2):
        losses = model.compute_losses(images[start : start + 2], targets[start : start + 2])
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
    detector.save(tmp_path)

    saved = Detector(tmp_path)
    assert saved.predict(images[0]).to_dicts() == detector.predict(images[0]).to_dicts() != []
    assert saved.evaluate(bccd_subset, "test", image_size=256).ap50 > 0.5

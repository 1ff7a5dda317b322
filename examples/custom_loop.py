"""Train detector.model in a loop of your own: python examples/custom_loop.py DATA [EPOCHS]

DATA is a COCO, VOC or YOLO dataset.
"""

import sys

import torch
from torchvision.transforms.functional import to_tensor

from rfcn3000 import Detector
from rfcn3000.data.image_io import read_image
from rfcn3000.data.splits import read_splits

if not sys.argv[1:]:
    sys.exit(__doc__)
data, epoch_count = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 2
dataset = read_splits(data).train

detector = Detector()
detector.reset_classes(dataset.classes)
model = detector.model.train()
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-3)
for _ in range(epoch_count):
    for samples in torch.utils.data.DataLoader(dataset.samples, batch_size=4, shuffle=True, collate_fn=list):
        images = [to_tensor(read_image(sample.path)) for sample in samples]
        targets = [{"boxes": sample.boxes, "labels": sample.labels, "iscrowd": sample.is_crowd} for sample in samples]
        optimizer.zero_grad()
        sum(model.compute_losses(images, targets).values()).backward()
        optimizer.step()

print(f"AP50 after {epoch_count} epochs: {detector.evaluate(data, 'held-out').ap50:.3f}")

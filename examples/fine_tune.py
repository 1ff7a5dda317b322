"""Train on a dataset: python examples/fine_tune.py [DATA]

With no dataset, it generates a small one in YOLO's format: rings and crosses on a scikit-learn sample image.
"""

import random
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image

from rfcn3000 import Detector

SIDE = 128


def create_dataset(root: Path) -> Path:
    rng, scene = random.Random(0), Image.fromarray(load_sample_image("china.jpg"))
    for name in ("images", "labels"):
        (root / name).mkdir(parents=True)
    (root / "classes.txt").write_text("ring\ncross\n")
    for index in range(40):
        left, top = rng.randrange(scene.width - SIDE), rng.randrange(scene.height - SIDE)
        image, label, size = scene.crop((left, top, left + SIDE, top + SIDE)), index % 2, rng.randint(28, 60)
        x, y, draw = rng.randrange(SIDE - size), rng.randrange(SIDE - size), ImageDraw.Draw(image)
        if label == 0:
            draw.ellipse([x, y, x + size, y + size], outline="yellow", width=6)
        else:
            draw.line([x, y, x + size, y + size], "yellow", width=6)
            draw.line([x + size, y, x, y + size], "yellow", width=6)
        image.save(root / f"images/{index}.png")
        box = [(x + size / 2) / SIDE, (y + size / 2) / SIDE, size / SIDE, size / SIDE]
        (root / f"labels/{index}.txt").write_text(" ".join(map(str, [label, *box])))
    return root


detector = Detector()
if sys.argv[1:]:
    result = detector.train(sys.argv[1])
else:
    output_directory = Path(tempfile.mkdtemp(prefix="rfcn3000-"))
    result = detector.train(create_dataset(output_directory / "data"), output_directory / "run", epochs=6)
print(f"Trained on {', '.join(detector.classes)}, with an AP50 of {result.ap50}.")
print(f"The model, its curves and sample detections are in {result.folder}")

"""Add a class from a few images, and detect it: python examples/add_class.py [EXAMPLES IMAGE]"""

import sys
import tempfile

from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from rfcn3000 import Detector

flower, scene = (Image.fromarray(load_sample_image(name)) for name in ("flower.jpg", "china.jpg"))
scene.paste(ImageOps.mirror(flower).reduce(2), (300, 190))
examples, image = sys.argv[1:] or ([flower], scene)

detector = Detector()
detector.add_class("my find", examples)
model_directory = tempfile.mkdtemp(prefix="rfcn3000-")
detector.save(model_directory)
print(
    f"Saved with {len(detector.classes):,} classes in {model_directory}\n\n{Detector(model_directory).predict(image)}"
)

"""Detect only a few classes, and save that selection with the model: python examples/choose_classes.py"""

import tempfile
from importlib.resources import files

from rfcn3000 import Detector

image_path = files("sklearn") / "datasets/images/flower.jpg"

detector = Detector()
try:
    detector.set_classes(["flower", "crane"])
except ValueError as error:  # The message lists the senses of "crane".
    print(error)

detector.set_classes(["flower", "people", "bikes", "n02012849"])  # A hypernym, two everyday words and a WordNet id.
print(detector.classes, detector.predict(image_path), sep="\n")

with tempfile.TemporaryDirectory() as model_directory:
    detector.save(model_directory)
    print("Reloaded:", Detector(model_directory))

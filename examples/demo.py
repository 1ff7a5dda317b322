"""Detect the objects in an image, and draw them: python examples/demo.py [IMAGE]"""

import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from rfcn3000 import Detector

image_path = sys.argv[1] if len(sys.argv) > 1 else files("sklearn") / "datasets/images/flower.jpg"

detector = Detector()
detections = detector.predict(image_path)
print(f"Looked for {len(detector.classes):,} classes in {image_path}\n\n{detections}\n")

output_path = Path(tempfile.mkdtemp(prefix="rfcn3000-")) / "demo.jpg"
detections.plot().save(output_path)
print(f"Saved the annotated image to {output_path}")
